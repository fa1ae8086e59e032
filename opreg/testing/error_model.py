"""The errors that a correct kernel can have. docs/tolerances.md derives the formula.

Note [lazy error bounds]
    Most of the bound comes from further runs of the reference, and each run can only raise it. So
    a model yields criteria in order of cost, and an output that meets any of them meets the last.
    A correct kernel usually meets the first, which needs no run.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.spec import Port
from opreg.numerics.cast import cast
from opreg.numerics.formatted import get_storage
from opreg.numerics.storage import NDArray
from opreg.support.arguments import flatten_arguments
from opreg.testing.float64_reference import (
    Float64Reference,
    InputTransform,
    is_inexact,
    make_inexact_sum_class,
    widen_floats,
)

# For 16-bit floats, the relative error of one rounding. For wider ones, that of a whole
# computation with sums of up to _SHORT_SUM_LENGTH terms and polynomial approximations.
_ERROR_UNITS = {
    "float16": 2.0**-11,
    "complex32": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float64": 2.0**-41,
    "complex128": 2.0**-41,
}
FLOAT32_UNIT = 2.0**-18
_SHORT_SUM_LENGTH, MAX_AXIS_LENGTH = 4096, 131_072
ALLOWED_UNITS = 4
MAX_MEAN_RATIO = 0.2
_RUN_COUNTS = (2, 6, 16)
"""The number of perturbed runs of the reference at each stage."""
_EXTRA_MISMATCHES = 3
_FLOAT32_MIN_NORMAL = 2.0**-126  # A device may flush smaller values to zero.
_FLOAT16_MIN_SUBNORMAL = 2.0**-24
LINEAR_PERTURBATION, LINEAR_GAIN = 2.0**-44, 2.0**22
"""A perturbation that no op saturates on, and the factor that scales it to 4 float32 roundings."""


class Criteria(NamedTuple):
    """What the errors of one output must meet under the default profile."""

    error_bound: NDArray
    """The allowed absolute error of each element."""
    max_mismatches: int = 0
    """For quantized integers, how many elements may differ from the golden."""
    max_mean_ratio: float = MAX_MEAN_RATIO
    """For floats, the allowed mean of error / bound."""
    max_growth: float = math.inf
    """A multiple of `error_bound` that the model's later bounds are very unlikely to exceed."""


class Exemption(IntEnum):
    """What an element whose golden is not finite may be, besides that golden."""

    NONE = 0
    ANYTHING = 1
    NAN = 2
    ZERO_OR_INFINITY = 3


class ErrorModel(Protocol):
    """The allowed errors of one output. See Note [lazy error bounds]."""

    def iter_criteria(self) -> Iterator[Criteria]:
        """Yield at least one set of criteria, each as loose as the previous one or looser."""

    def find_exemptions(self) -> NDArray | None:
        """Return the `Exemption` of each element, or None if no element has one."""


class StoredErrorModel(NamedTuple):
    """The final criteria of a model, for a bundle or another process."""

    criteria: Criteria
    exemptions: NDArray | None = None

    def iter_criteria(self) -> Iterator[Criteria]:
        yield self.criteria

    def find_exemptions(self) -> NDArray | None:
        return self.exemptions


def get_error_unit(dtype: str) -> float:
    return _ERROR_UNITS.get(dtype, FLOAT32_UNIT)


def get_sum_growth(length: int) -> float:
    """Return the factor by which sums of `length` terms raise the unit of a wide float."""
    return math.sqrt(max(length / _SHORT_SUM_LENGTH, 1))


def get_underflow_bound(dtypes: list[str]) -> float:
    """Return the absolute error that underflow causes in a call with tensors of `dtypes`."""
    return 3 * (_FLOAT16_MIN_SUBNORMAL if "float16" in dtypes else _FLOAT32_MIN_NORMAL)


def is_quantized(dtype: str) -> bool:
    return "int" in dtype and (DTYPES[dtype].bits or 0) <= 8


def compute_scale(values: NDArray) -> NDArray:
    """Return the magnitude of each element plus the mean magnitude of its row.

    An element outside the range of float32, or not finite, does not raise the mean.
    """
    scale = np.array(np.abs(values), np.float64, copy=None)
    if not scale.ndim or not scale.size:
        return np.asarray(np.nan_to_num(2 * scale, posinf=0))
    row_sums = np.einsum("...i->...", scale)[..., None]
    if not row_sums.max() < 2.0**128:
        row_sums = np.where(scale < 2.0**128, scale, 0).sum(-1, keepdims=True)
        scale = np.nan_to_num(scale, posinf=0)
    scale += row_sums / scale.shape[-1]
    return scale


def limit_to_valid(port: Port, original: NDArray, changed: NDArray) -> NDArray:
    """Return `changed`, or as much of the change as the `valid` rules of `port` surely allow."""
    if not (valid := port.valid) or not original.size:
        return changed
    if valid.sorted or valid.unique or valid.first or valid.last or valid.sentinels:
        return original
    return np.asarray(np.clip(changed, original.min(), original.max()))


def make_perturbation(unit: float, by_row: bool, random: np.random.Generator) -> InputTransform:
    """Return a transform that gives each element a random relative error of up to `unit`.

    With `by_row`, the elements of a row also share such an error, as they do after a product with
    one rounded factor.
    """

    def perturb_array(port: Port, array: NDArray) -> NDArray:
        errors: NDArray = np.asarray(random.uniform(-unit, unit, array.shape))
        if by_row:
            errors += random.uniform(-unit, unit, (*array.shape[:-1], 1)[: array.ndim])
        return limit_to_valid(port, array, np.asarray(array * (1 + errors)))

    return perturb_array


def make_linear_perturbation(random: np.random.Generator) -> InputTransform:
    """Return a transform that perturbs the inputs and all sums by LINEAR_PERTURBATION."""
    perturb_array = make_perturbation(LINEAR_PERTURBATION, False, random)
    array_class = make_inexact_sum_class(LINEAR_PERTURBATION, random)
    return lambda port, array: perturb_array(port, array).view(array_class)


def clip_to_unit_range(port: Port, array: NDArray) -> NDArray:
    """Clip finite values to [-1, 1], where functions such as tanh and softmax do not saturate."""
    if port.valid or array.dtype.kind == "c":
        return array
    return np.asarray(np.where(np.isinf(array), array, np.clip(array, -1, 1)))


class CallAnalysis:
    """The further runs of the reference for one call. Its outputs share them."""

    def __init__(
        self,
        reference: Float64Reference,
        golden: Mapping[str, NDArray],
        seed: int,
        reduce_and: Callable[[bool], bool] | None = None,
    ) -> None:
        """For a collective, `reduce_and` is the logical AND over all ranks."""
        self.golden, self.output_dtypes = golden, reference.output_dtypes
        self._reference, self._seed, self._reduce_and = reference, seed, reduce_and
        tensors = map(get_storage, flatten_arguments(reference.inputs))
        self.float_inputs = [array for array in tensors if is_inexact(get_dtype_name(array.dtype))]
        self.input_dtypes = [get_dtype_name(array.dtype) for array in self.float_inputs]
        self.input_unit = max(map(get_error_unit, self.input_dtypes), default=0)
        self.rounding_count = 2 if reference.operator.spec.has_golden_file else 1
        """A vendor's golden computes at the call's dtypes, so it has errors as a kernel does."""
        self.is_collective = reduce_and is not None
        self._deviations: dict[tuple[str, int], _Deviations] = {}

    def run_on_all_ranks(self) -> None:
        """Make the runs of a collective now, as all ranks must make the same ones together."""
        with np.errstate(all="ignore"):
            self.measure_deviations("rows", _RUN_COUNTS[1])
            _ = self.exemptions

    def try_run(
        self, transform: InputTransform, attrs: Mapping[str, object] | None = None
    ) -> Mapping[str, NDArray]:
        """Return the outputs on changed inputs; the golden for any that cannot be computed."""
        reference = self._reference
        compute = reference.compute_outputs if self.is_collective else reference.try_compute_outputs
        if (outputs := compute(transform, attrs)) is None:
            return self.golden
        return {
            name: outputs[name] if outputs[name].shape == golden.shape else golden
            for name, golden in self.golden.items()
        }

    def measure_deviations(self, mode: str, run_count: int) -> "_Deviations":
        """Return how the outputs change over `run_count` runs.

        Args:
            mode: "elements" or "rows" for `make_perturbation`, or "linear".
            run_count: The number of runs. Each is made once, whichever output asks for it.
        """
        if (mode, run_count) not in self._deviations:
            earlier = [
                count for key, count in self._deviations if key == mode and count < run_count
            ]
            start = max(earlier, default=0)
            deviations = self._deviations.get((mode, start), _Deviations({}, {}))
            for index in range(start, run_count):
                deviations = deviations.add_run(self.golden, self._run_perturbed(mode, index))
            self._deviations[mode, run_count] = deviations
        return self._deviations[mode, run_count]

    def _run_perturbed(self, mode: str, index: int) -> Mapping[str, NDArray]:
        random = np.random.default_rng([self._seed, index])
        if mode == "linear":
            return self.try_run(make_linear_perturbation(random))
        # A kernel with float64 inputs and a narrower output may compute in float32.
        output_units = map(get_error_unit, filter(is_inexact, self.output_dtypes.values()))
        unit = max(self.input_unit, min(FLOAT32_UNIT, max(output_units, default=FLOAT32_UNIT)))
        attrs = self._reference.attrs
        if any(map(is_quantized, self.output_dtypes.values())):
            # An offset attr can put a quantized output on a rounding boundary.
            attrs = {
                name: value + (-1) ** index * (2 * unit * abs(value) + 3 * _FLOAT16_MIN_SUBNORMAL)
                if type(value) is float
                else value
                for name, value in attrs.items()
            }
        return self.try_run(
            make_perturbation(unit * self.rounding_count, mode == "rows", random), attrs
        )

    @cached_property
    def unsaturated_outputs(self) -> Mapping[str, NDArray]:
        return self.try_run(clip_to_unit_range)

    def _holds_on_any_rank(self, condition: bool) -> bool:
        return not self._reduce_and(not condition) if self._reduce_and else condition

    @cached_property
    def exemptions(self) -> dict[str, NDArray]:
        """The `Exemption` of each element of each float output; empty if all of them are finite."""
        floats = {name: array for name, array in self.golden.items() if array.dtype.kind in "fc"}
        if not self._holds_on_any_rank(not all(np.isfinite(x).all() for x in floats.values())):
            return {}
        specials = [wide[~np.isfinite(wide)] for wide in map(widen_floats, self.float_inputs)]
        if not self._holds_on_any_rank(any(array.size for array in specials)):
            # A NaN that no values avoid comes from the structure, such as a fully masked row.
            outputs = self.try_run(_move_into_common_domain)
            if outputs is self.golden:
                return {}
            return {
                name: Exemption.ZERO_OR_INFINITY * (np.isnan(array) & np.isnan(outputs[name]))
                for name, array in floats.items()
            }
        # With -inf as the only special value, a call without NaN has no invalid operation.
        has_invalid_operation = self._holds_on_any_rank(
            any((array != -np.inf).any() for array in specials)
            or any(np.isnan(array).any() for array in floats.values())
        )
        first, second = (self.try_run(_make_nan_replacement(value)) for value in (1.5, -0.75))
        exemptions = {}
        for name, array in floats.items():
            depends_on_nan = (first[name] != second[name]) & ~np.isnan(first[name] + second[name])
            # torch's attention, for one, takes a row of NaN scores for a fully masked row.
            is_nan_row = array.ndim > 1 and np.isnan(array).all(-1, keepdims=True)
            exemptions[name] = np.select(
                [np.isnan(array) & ~depends_on_nan, is_nan_row, np.isinf(array)],
                [
                    Exemption.ANYTHING,
                    Exemption.ZERO_OR_INFINITY,
                    Exemption.NAN * has_invalid_operation,
                ],
            )
        return exemptions


def _move_into_common_domain(port: Port, array: NDArray) -> NDArray:
    values = np.random.default_rng(0).uniform(0.25, 0.99, array.shape)
    return array if port.valid else np.asarray(values, array.dtype)


def _make_nan_replacement(value: float) -> InputTransform:
    return lambda _, array: np.where(np.isnan(array), value, array)


class _Deviations(NamedTuple):
    """How the outputs of some runs differ from the golden, by output name."""

    largest: Mapping[str, NDArray]
    """The largest finite change of each element."""
    change_counts: Mapping[str, int]
    """For quantized outputs, the number of changed elements, summed over the runs."""

    def add_run(
        self, golden: Mapping[str, NDArray], outputs: Mapping[str, NDArray]
    ) -> "_Deviations":
        largest, change_counts = {}, {}
        for name, array in golden.items():
            if array.dtype.kind in "fc":
                change = np.nan_to_num(np.abs(outputs[name] - array), posinf=0)
            elif is_quantized(get_dtype_name(array.dtype)):
                change = np.abs(cast(outputs[name], "float64") - cast(array, "float64"))
                count = int(np.count_nonzero(change))
                change_counts[name] = self.change_counts.get(name, 0) + count
            else:
                continue
            largest[name] = np.maximum(self.largest.get(name, 0), change)
        return _Deviations(largest, change_counts)


class ReferenceErrorModel(NamedTuple):
    """The model of a float or quantized output, which runs the reference as needed."""

    analysis: CallAnalysis
    name: str

    def find_exemptions(self) -> NDArray | None:
        with np.errstate(all="ignore"):
            return self.analysis.exemptions.get(self.name)

    def iter_criteria(self) -> Iterator[Criteria]:
        if is_quantized(self.analysis.output_dtypes[self.name]):
            return self._iter_quantized_criteria()
        return self._iter_float_criteria()

    def _iter_quantized_criteria(self) -> Iterator[Criteria]:
        yield Criteria(np.array(1.0), _EXTRA_MISMATCHES)
        for run_count in _RUN_COUNTS[1 : 2 if self.analysis.is_collective else None]:
            largest, change_counts = self.analysis.measure_deviations("rows", run_count)
            mismatches = _EXTRA_MISMATCHES + 6 * int(change_counts[self.name]) // run_count
            yield Criteria(1 + ALLOWED_UNITS * largest[self.name], mismatches)

    def _iter_float_criteria(self) -> Iterator[Criteria]:
        analysis, name = self.analysis, self.name
        dtype, scale = analysis.output_dtypes[name], compute_scale(analysis.golden[name])
        unit = self._get_output_unit() * analysis.rounding_count
        floor = get_underflow_bound([dtype, *analysis.input_dtypes])
        yield Criteria(ALLOWED_UNITS * unit * scale + floor)
        if analysis.is_collective:
            sensitivity = analysis.measure_deviations("rows", _RUN_COUNTS[1]).largest[name]
            yield Criteria(ALLOWED_UNITS * (unit * scale + sensitivity) + floor)
        if analysis.is_collective or not analysis.float_inputs:
            return
        # A wider output is judged by its own precision: only the elements of inputs may be rounded.
        mode = (
            "elements"
            if get_error_unit(dtype) < analysis.input_unit and _is_wide(dtype)
            else "rows"
        )
        for stage, run_count in enumerate(_RUN_COUNTS):
            sensitivity = analysis.measure_deviations(mode, run_count).largest[name]
            if stage == 1:
                scale = np.maximum(scale, compute_scale(analysis.unsaturated_outputs[name]))
            if stage and unit >= FLOAT32_UNIT:
                linear = analysis.measure_deviations("linear", 2 * stage).largest[name]
                sensitivity = np.maximum(sensitivity, LINEAR_GAIN * linear)
            bound = ALLOWED_UNITS * (unit * scale + sensitivity) + floor
            yield Criteria(bound, max_growth=(math.inf, 30, 1)[stage])

    def _get_output_unit(self) -> float:
        """Return the relative error of the arithmetic that produces this output."""
        analysis = self.analysis
        dtype, size = analysis.output_dtypes[self.name], analysis.golden[self.name].size
        unit = get_error_unit(dtype)
        if not _is_wide(dtype):  # A float of 8 bits or less is rounded from the inputs' precision.
            return unit if dtype in _ERROR_UNITS else max(unit, analysis.input_unit)
        if not 0 < analysis.input_unit < FLOAT32_UNIT:
            unit = max(unit, FLOAT32_UNIT)
        sum_lengths = [
            max(array.size // max(size, 1), min(max(array.shape, default=1), MAX_AXIS_LENGTH))
            for array in analysis.float_inputs
        ]
        return unit * get_sum_growth(max(sum_lengths, default=0))


def _is_wide(dtype: str) -> bool:
    return dtype in ("float32", "float64", "complex64", "complex128")


def store_error_model(model: ErrorModel) -> StoredErrorModel:
    """Make every run of the reference that `model` can need, and return the result."""
    with np.errstate(all="ignore"):
        *_, criteria = model.iter_criteria()
        return StoredErrorModel(criteria, model.find_exemptions())
