"""The tolerance standards that other projects publish, each named for its source."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from opreg.model.dtypes import DTYPES
from opreg.numerics import small_floats
from opreg.numerics.cast import cast
from opreg.numerics.storage import NDArray
from opreg.testing.float64_reference import is_inexact, widen_floats
from opreg.testing.golden import ExpectedOutput, is_equal


class Tolerance(NamedTuple):
    """A profile: each element must be within `atol + rtol * |golden|` of the rounded golden.

    Attributes:
        rtol: The relative tolerance, finite and at least 0.
        atol: The absolute tolerance, finite and at least 0.
    """

    rtol: float = 0
    atol: float = 0


class Difference:
    """An output and its golden, as float64 or complex128."""

    def __init__(self, expected: ExpectedOutput, original: NDArray, actual: NDArray) -> None:
        """`original` is the output in its own dtype."""
        self.expected, self.actual, self._original = expected, actual, original

    @cached_property
    def rounded(self) -> NDArray:
        """The golden after rounding to the output's dtype."""
        return to_float64(cast(self.expected.golden, self.expected.dtype))

    @cached_property
    def error(self) -> NDArray:
        """The absolute error against `rounded`; infinite where only one of them is not finite."""
        if is_inexact(self.expected.dtype):
            return compute_error(self.actual, self.rounded)
        # Different large integers can be equal as float64.
        distance = np.fmax(np.abs(self.actual - self.rounded), 1)
        return np.asarray(np.where(self._original == self.expected.golden, 0, distance))


class Evaluation(NamedTuple):
    ratios: NDArray
    """The ratio of each element's error to its error bound."""
    failure: str | None = None
    """The violated criterion, if it is one on the tensor as a whole."""


type Criterion = Callable[[Difference], Evaluation]


class _MixedTolerance(NamedTuple):
    """A tolerance for 99% of the elements, and a limit on the error of every element."""

    tolerance: Tolerance
    max_error: float


class _ErrorRatios(NamedTuple):
    """A number for each statistic of the errors in a cross-check."""

    maximum_relative: float
    mean_relative: float
    root_mean_square: float


_TORCH_TOLERANCES = {
    **dict.fromkeys(["float16", "complex32"], Tolerance(1e-3, 1e-5)),
    "bfloat16": Tolerance(1.6e-2, 1e-5),
    **dict.fromkeys(["float32", "complex64"], Tolerance(1.3e-6, 1e-5)),
    **dict.fromkeys(["float64", "complex128"], Tolerance(1e-7, 1e-7)),
}
_CANN_THRESHOLDS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_CANN_DEFAULT_THRESHOLD = 2.0**-13
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7}
# ops-test-kit allows the larger of a fixed error and 32 ULP, which it measures at 1.0.
_TTK_MIXED_TOLERANCES = {
    "float16": _MixedTolerance(Tolerance(2.0**-9, 2.0**-9), 0.1),
    "bfloat16": _MixedTolerance(Tolerance(2.0**-6, 2.0**-6), 1),
    "float32": _MixedTolerance(Tolerance(2.0**-10, 2.0**-16), 0.01),
    "float8_e4m3fn": _MixedTolerance(Tolerance(2.0**-2, 2.0**-4), 4),
    "float8_e5m2": _MixedTolerance(Tolerance(2.0**-1, 2.0**-3), 8),
}
# The magnitude below which a golden is small, and the error that counts against such an element.
_TTK_SMALL_VALUES = {
    "float16": (2.0**-11, 2.0**-16),
    "bfloat16": (2.0**-8, 2.0**-16),
    "float32": (2.0**-14, 2.0**-30),
}


def to_float64(array: NDArray) -> NDArray:
    wide = widen_floats(array)
    return wide if wide.dtype.kind in "fc" else cast(wide, "float64")


def compute_error(left: NDArray, right: NDArray) -> NDArray:
    error = np.asarray(np.abs(left - right))
    if np.isnan(error.max(initial=0)):
        error = np.where(is_equal(left, right), 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))
    return error


def compute_ratios(error: NDArray, bound: NDArray | float) -> NDArray:
    ratios = np.asarray(error / bound)
    if np.isnan(ratios.max(initial=0)):
        ratios = np.where(error == 0, 0, np.nan_to_num(ratios, nan=np.inf, posinf=np.inf))
    return ratios


def evaluate_tolerance(tolerance: Tolerance, difference: Difference) -> Evaluation:
    bound = tolerance.atol + tolerance.rtol * np.abs(difference.rounded)
    return Evaluation(compute_ratios(difference.error, bound))


def _evaluate_torch(difference: Difference) -> Evaluation:
    tolerance = _TORCH_TOLERANCES.get(difference.expected.dtype, Tolerance())
    return evaluate_tolerance(tolerance, difference)


def _evaluate_onnx(difference: Difference) -> Evaluation:
    dtype = difference.expected.dtype
    tolerance = Tolerance(2.0**-6 if dtype == "bfloat16" else 1e-3, 1e-7)
    return evaluate_tolerance(tolerance if is_inexact(dtype) else Tolerance(), difference)


def _evaluate_steps(difference: Difference) -> Evaluation:
    """Allow one step in a quantized integer or a float of up to 8 bits, and none elsewhere."""
    expected, error = difference.expected, difference.error
    if not is_inexact(expected.dtype):
        return Evaluation(compute_ratios(error, float(expected.error_model is not None)))
    values = np.unique(small_floats.get_decode_table(expected.dtype))
    steps = np.searchsorted(values, difference.actual) - np.searchsorted(values, difference.rounded)
    return Evaluation(np.where(np.isinf(error), np.inf, np.abs(steps)))


def _evaluate_cann(evaluate_floats: Criterion, difference: Difference) -> Evaluation:
    dtype = difference.expected.dtype
    is_stepped = not is_inexact(dtype) or (DTYPES[dtype].bits or 0) <= 8
    return (_evaluate_steps if is_stepped else evaluate_floats)(difference)


def _evaluate_cann_relative(difference: Difference) -> Evaluation:
    threshold = _CANN_THRESHOLDS.get(difference.expected.dtype, _CANN_DEFAULT_THRESHOLD)
    ratios = compute_ratios(difference.error, 10 * threshold * (np.abs(difference.rounded) + 1e-7))
    if (mean := ratios.mean() * 10 * threshold) >= threshold:
        return Evaluation(ratios, f"the mean relative error is {mean:.3g}, over {threshold:.3g}")
    return Evaluation(ratios)


def _evaluate_mixed(
    tolerance: Tolerance, max_error: NDArray | float, difference: Difference
) -> Evaluation:
    ratios = compute_ratios(difference.error, max_error)
    if (match_rate := np.mean(evaluate_tolerance(tolerance, difference).ratios <= 1)) < 0.99:
        return Evaluation(ratios, f"{match_rate:.1%} of the elements match, and 99% must")
    return Evaluation(ratios)


def _evaluate_cann_mixed(difference: Difference) -> Evaluation:
    dtype = difference.expected.dtype
    threshold = _CANN_THRESHOLDS.get(dtype, _CANN_DEFAULT_THRESHOLD)
    ulp = 2.0 ** (np.floor(np.log2(np.abs(difference.rounded))) - _MANTISSA_BITS.get(dtype, 23))
    max_error = np.fmax(0.1 if dtype in _CANN_THRESHOLDS else 0.01, 32 * ulp)
    return _evaluate_mixed(Tolerance(threshold, threshold), max_error, difference)


def _evaluate_ttk_mixed(difference: Difference) -> Evaluation:
    dtype = difference.expected.dtype
    if dtype in _TTK_MIXED_TOLERANCES or (is_inexact(dtype) and (DTYPES[dtype].bits or 0) > 8):
        limits = _TTK_MIXED_TOLERANCES.get(dtype, _TTK_MIXED_TOLERANCES["float32"])
        return _evaluate_mixed(*limits, difference)
    if dtype == "hifloat8":
        return _evaluate_steps(difference)
    return (
        _evaluate_steps(difference)
        if "int" in dtype
        else evaluate_tolerance(Tolerance(), difference)
    )


def _measure_errors(error: NDArray, golden: NDArray) -> _ErrorRatios:
    relative = error / (np.abs(golden) + 1e-7)
    return _ErrorRatios(relative.max(), relative.mean(), np.sqrt(np.square(error).mean()))


def _evaluate_ttk_cross_check(limits: _ErrorRatios, difference: Difference) -> Evaluation:
    """Bound the errors by multiples of those of the reference at the op's own dtypes."""
    expected, actual = difference.expected, difference.actual
    if expected.dtype not in _TTK_SMALL_VALUES:
        return _evaluate_ttk_mixed(difference)
    small_value, small_error = _TTK_SMALL_VALUES[expected.dtype]
    golden, other = expected.golden, to_float64(expected.reference)
    is_finite = np.isfinite(actual) & np.isfinite(golden) & np.isfinite(other)
    is_mismatch = ~(is_finite | is_equal(actual, other) | is_equal(actual, golden))
    error, other_error = (np.where(is_finite, np.abs(x - golden), 0) for x in (actual, other))
    is_large = is_finite & (np.abs(golden) >= small_value)
    ratios, failures = np.where(is_mismatch, np.inf, 0), []
    if is_large.any():
        own, others = (_measure_errors(x[is_large], golden[is_large]) for x in (error, other_error))
        floors = _ErrorRatios(*(max(value, small_value) for value in others))
        bound = limits.maximum_relative * floors.maximum_relative * (np.abs(golden) + 1e-7)
        ratios = np.where(is_large, error / bound, ratios)
        failures += [
            f"the {name.replace('_', ' ')} error is {value / floor:.3g} times the reference's, "
            f"over {limit}"
            for name, value, floor, limit in zip(limits._fields, own, floors, limits, strict=True)
            if value > limit * floor
        ]
    count, other_count = (np.sum(~is_large & (x > small_error)) for x in (error, other_error))
    if count > 2 * max(other_count, 1):
        failures.append(f"{count} small elements are wrong, and {other_count} of the reference's")
    return Evaluation(ratios, next(iter(failures), None))


STANDARDS: dict[str, Criterion] = {
    "torch": _evaluate_torch,
    "onnx": _evaluate_onnx,
    "cann_relative": partial(_evaluate_cann, _evaluate_cann_relative),
    "cann_mixed": partial(_evaluate_cann, _evaluate_cann_mixed),
    "ttk_mixed": _evaluate_ttk_mixed,
    "ttk_cross_check_l0": partial(_evaluate_ttk_cross_check, _ErrorRatios(10, 2, 2)),
    "ttk_cross_check_l1": partial(_evaluate_ttk_cross_check, _ErrorRatios(5, 1.5, 1.5)),
    "ttk_cross_check_l2": partial(_evaluate_ttk_cross_check, _ErrorRatios(2, 1.2, 1.2)),
}
