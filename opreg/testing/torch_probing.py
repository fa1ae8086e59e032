"""Finds calls that an imported op accepts, since a schema states neither shapes nor dtypes."""

import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from opreg.backends.torch import TorchArrays
from opreg.device.backend import REFERENCE, find_backend
from opreg.device.tensors import get_tensor_type
from opreg.interop.torch.fake_inference import FakeInference, has_fake
from opreg.interop.torch.live_op import TorchOpKernel
from opreg.model.attrs import Attr
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec, Port
from opreg.numerics.cast import cast
from opreg.numerics.storage import NDArray, get_compute_dtype
from opreg.process.serialization import format_error
from opreg.support.arguments import (
    flatten_argument,
    flatten_arguments,
    map_argument,
    unpack_results,
)
from opreg.testing.cases.records import Call

MAX_PROBES = 2_000
"""The number of combinations of shapes, dtypes and attrs that one search tries."""
FLOAT = "T"
"""The type variable of the floating-point inputs."""
FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")
SIZES = {"L": 4, "M": 8, "K": 16, "N": 64}

_MAX_DISAGREEMENTS = 12
_PADDING_ELEMENTS = 2**16  # A kernel may assume larger tensors than a probe passes.
_MAIN_SHAPES = ("M, N", "N", "L, M, N", "L, M, K, N")
_OTHER_SHAPES = ("N", "M", "N, K", "K, N", "M, K", "K", "M, N // 2", "M, 2 * N", "N // 2", "N, N")
_UNIT_SHAPES = ("M, 1", "1", "")
_VECTOR_NAME = re.compile(r"^[wb]$|weight|gamma|beta|bias|scale", re.IGNORECASE)
_INTEGER_NAME = re.compile(r"ind(ex|ices)|idx|ids?$|position|slot|lens?$|length|label|target")
_ATTR_SAMPLES: list[object] = [0.5, 0.001, 2.5, 2, 1, 0, -1, 3, 16, False, True, None]
_ATTR_SAMPLES += [*FLOAT_DTYPES, [1], [0], [-1], [0, 1], [0.5], []]
_ARRAYS = TorchArrays()


class PortGuess(NamedTuple):
    """A possible type of one input."""

    shape: str
    """The entries of a shape pattern, such as "M, N // 2"."""
    dtype: str
    """FLOAT, or the name of a dtype."""

    def __str__(self) -> str:
        return f"{self.dtype}[{self.shape}]"


class Guess(NamedTuple):
    """A possible call."""

    ports: Mapping[str, PortGuess]
    """By input name. An optional input without an entry is absent."""
    attrs: Mapping[str, object]
    float_dtype: str = "float32"
    sizes: Mapping[str, int] = SIZES
    batch: tuple[int, ...] = ()
    """The sizes of `*B`."""


class Verdict(IntEnum):
    """How far a call got."""

    REJECTED = 0
    KERNEL_RAISED = 1
    OTHER_SHAPES = 2
    OTHER_VALUES = 3
    AGREES = 4


class Probe(NamedTuple):
    """The result of trying a guess."""

    guess: Guess
    verdict: Verdict
    output_dtypes: tuple[str | None, ...] = ()
    error: str = ""

    @property
    def has_run(self) -> bool:
        return self.verdict > Verdict.KERNEL_RAISED


def list_attr_samples(attr: Attr) -> list[Any]:
    """Return the values to try for `attr`, its default first."""
    samples = [value for value in _ATTR_SAMPLES if type(value) is not int or attr.type != "float"]
    samples = [value for value in samples if not isinstance(value, str) or "dtype" in attr.type]
    values = {}
    for value in [attr.default] * (not attr.required) + list(
        attr.examples or attr.choices or samples
    ):
        try:
            values[repr(attr.validate_value(value))] = attr.validate_value(value)
        except ValueError:
            continue
    return list(values.values())


def _list_port_guesses(port: Port, main_shape: str | None) -> list[tuple[int, PortGuess]]:
    """Return the guesses for `port` with their costs. `main_shape` is None for the main input."""
    dtypes = [FLOAT, "int64", "int32", "bool", "float32"]
    shapes = list(
        _MAIN_SHAPES if main_shape is None else [main_shape, *_OTHER_SHAPES, *_UNIT_SHAPES]
    )
    if "mask" in port.name:
        dtypes.insert(0, "bool")
    elif _INTEGER_NAME.search(port.name):
        dtypes[:0], shapes[:0] = ["int64", "int32"], ["M"]
    elif _VECTOR_NAME.search(port.name) and main_shape is not None:
        shapes[:0] = ["N", "K"]
    return sorted(
        (shape_index + 4 * dtype_index, PortGuess(shape, dtype))
        for shape_index, shape in enumerate(dict.fromkeys(shapes))
        for dtype_index, dtype in enumerate(dict.fromkeys(dtypes))
    )


def _iter_cheapest(axes: Sequence[Sequence[tuple[int, Any]]]) -> Iterator[tuple[int, list[Any]]]:
    """Yield each combination of one option per axis with its total cost, cheapest first."""
    start = (0,) * len(axes)
    queue, seen = [(0, start)] if all(axes) else [], {start}
    while queue:
        cost, indices = heapq.heappop(queue)
        yield cost, [axis[index][1] for axis, index in zip(axes, indices, strict=True)]
        for position, (axis, index) in enumerate(zip(axes, indices, strict=True)):
            successor = (*indices[:position], index + 1, *indices[position + 1 :])
            if index + 1 < len(axis) and successor not in seen:
                seen.add(successor)
                heapq.heappush(queue, (cost + axis[index + 1][0] - axis[index][0], successor))


class Prober:
    """Tries calls on the reference, the fake and then the kernel, on the device of `like`."""

    def __init__(self, spec: OpSpec, like: object) -> None:
        kernel = spec.kernels["torch"]
        assert isinstance(kernel, TorchOpKernel)
        self.spec = spec
        self.attrs = dict(list(build_signature(spec).keywords.items())[: len(spec.attrs)])
        self.fake = FakeInference(kernel) if has_fake(kernel) else None
        """Calls that it rejects do not reach the kernel."""
        self.disagreement: Guess | None = None
        """A likelier call than the one found, on which kernel and reference disagree."""
        self.kernel, self.like = kernel, like
        self._reference = find_backend(REFERENCE).kernel(spec)
        ports = [port for port in spec.inputs if port.kind != "optional"]
        refs = [spec.inputs[index] for index in spec.refs.values()]
        self._ports = sorted(
            ports,
            key=lambda port: (
                bool(_INTEGER_NAME.search(port.name)),
                bool(_VECTOR_NAME.search(port.name)),
                port in refs,
            ),
        )
        """The inputs that every call has. The first is the main one."""

    def find_first_call(self) -> Probe:
        """Search for a call with only the required inputs."""
        attr_axes = [
            list(enumerate(list_attr_samples(attr)[: None if attr.required else 1]))
            for attr in self.attrs.values()
        ]

        def iter_guesses(main_cost: int, main: PortGuess) -> Iterator[tuple[int, Guess]]:
            axes = [_list_port_guesses(port, main.shape) for port in self._ports[1:]]
            for cost, values in _iter_cheapest([*axes, *attr_axes]):
                names = [port.name for port in self._ports]
                ports = dict(zip(names, [main, *values], strict=False))
                attrs = dict(zip(self.attrs, values[len(axes) :], strict=True))
                yield 3 * main_cost + cost, Guess(ports, attrs)

        mains = (
            _list_port_guesses(self._ports[0], None) if self._ports else [(0, PortGuess("", ""))]
        )
        merged = heapq.merge(*(iter_guesses(*main) for main in mains), key=lambda item: item[0])
        return self._separate_dims(self._select_best(guess for _, guess in merged))

    def _separate_dims(self, probe: Probe) -> Probe:
        """Rename M to K in an input whose size the reference does not tie to the main input's."""
        ports = probe.guess.ports
        if self._reference and probe.has_run and not any("K" in x.shape for x in ports.values()):
            for name, port_guess in list(ports.items())[1:]:
                renamed = {name: port_guess._replace(shape=port_guess.shape.replace("M", "K"))}
                guess = probe.guess._replace(ports={**probe.guess.ports, **renamed})
                if (other := self.try_guess(guess)).verdict >= probe.verdict:
                    probe = other
        return probe

    def find_optional_input(self, guess: Guess, port: Port) -> Probe:
        """Search for a type with which `port` can be added to `guess`."""
        main_shape = guess.ports[self._ports[0].name].shape if self._ports else None
        return self._select_best(
            guess._replace(ports={**guess.ports, port.name: port_guess})
            for _, port_guess in _list_port_guesses(port, main_shape)
        )

    def _select_best(self, guesses: Iterator[Guess]) -> Probe:
        """Return the first call on which kernel and reference agree, or else the first that ran."""
        best, disagreement_count = Probe(Guess({}, {}), Verdict.REJECTED), 0
        for guess in islice(guesses, MAX_PROBES):
            if best.verdict == Verdict.OTHER_VALUES and not _is_alternative(guess, best.guess):
                continue
            probe = self._try_float_dtypes(guess)
            if probe.verdict == Verdict.AGREES:
                if best.verdict == Verdict.OTHER_VALUES:
                    self.disagreement = best.guess
                return probe
            if probe.verdict > best.verdict or not (best.verdict or best.error):
                best = probe
            disagreement_count += probe.has_run
            if disagreement_count > _MAX_DISAGREEMENTS:
                break
        return best

    def _try_float_dtypes(self, guess: Guess) -> Probe:
        first = self.try_guess(guess)
        if first.verdict == Verdict.KERNEL_RAISED or "fake" in first.error.split()[:2]:
            for dtype in FLOAT_DTYPES[1:]:
                if (probe := self.try_guess(guess._replace(float_dtype=dtype))).has_run:
                    return probe
        return first

    def make_call(self, guess: Guess) -> Call:
        """Return the arguments that `guess` describes. Integers are valid indices of every dim."""
        random = np.random.default_rng(0)

        def make_array(port_guess: PortGuess) -> NDArray:
            shape = _evaluate_shape(port_guess.shape, guess)
            if port_guess.dtype not in (FLOAT, *FLOAT_DTYPES):
                values = random.integers(min(guess.sizes.values()), size=shape)
                return np.asarray(
                    values % 2 if port_guess.dtype == "bool" else values, port_guess.dtype
                )
            dtype = guess.float_dtype if port_guess.dtype == FLOAT else port_guess.dtype
            return cast(np.asarray(random.uniform(0.1, 1, shape)), dtype)

        inputs: list[Any] = []
        for port in self.spec.inputs:
            if (port_guess := guess.ports.get(port.name)) is None:
                inputs.append(None)
            elif port.kind == "dynamic":
                inputs.append((make_array(port_guess), make_array(port_guess)))
            else:
                inputs.append(make_array(port_guess))
        return Call(inputs, dict(guess.attrs))

    def try_guess(self, guess: Guess) -> Probe:
        call = self.make_call(guess)
        try:
            expected = self._run_reference(call)
        except Exception as error:
            return Probe(
                guess, Verdict.REJECTED, error=f"the reference raised {format_error(error)}"
            )
        try:
            if self.fake:
                self.fake(*[map_argument(get_tensor_type, x) for x in call.inputs], **call.attrs)
        except Exception as error:
            return Probe(guess, Verdict.REJECTED, error=str(error))
        try:
            outputs = self._run_kernel(call)
        except Exception as error:
            message = f"the kernel raised {format_error(error)}"
            return Probe(guess, Verdict.KERNEL_RAISED, error=message)
        dtypes = [{get_tensor_type(x).dtype for x in flatten_argument(item)} for item in outputs]
        output_dtypes = tuple(item.pop() if len(item) == 1 else None for item in dtypes)
        verdict = Verdict.AGREES if expected is None else _compare_outputs(outputs, expected)
        return Probe(guess, verdict, output_dtypes)

    def _run_reference(self, call: Call) -> Sequence[object] | None:
        def widen_array(array: NDArray) -> NDArray:
            return cast(array, get_compute_dtype(_get_dtype_name(array))).copy()

        if self._reference is None:
            return None
        inputs = [map_argument(widen_array, argument) for argument in call.inputs]
        with np.errstate(all="ignore"):
            results = self._reference(*inputs, **call.attrs)
        if results is None:
            return [inputs[index] for index in self.spec.refs.values()]
        return unpack_results(self.spec.outputs, results)

    def _run_kernel(self, call: Call) -> list[Any]:
        def make_padded_tensor(array: NDArray) -> torch.Tensor:
            padded = np.concatenate([array.reshape(-1), np.zeros(_PADDING_ELEMENTS, array.dtype)])
            return _ARRAYS.from_host(padded, self.like)[: array.size].view(array.shape)

        inputs = [map_argument(make_padded_tensor, argument) for argument in call.inputs]
        arguments = self.kernel.bind_arguments(inputs, call.attrs)
        outputs = self.kernel.collect_outputs(arguments, self.kernel.call_overload(arguments))
        return [map_argument(_ARRAYS.to_host, output) for output in outputs]


def _get_dtype_name(array: NDArray) -> str:
    return str(get_tensor_type(array).dtype)


def _evaluate_shape(pattern: str, guess: Guess) -> tuple[int, ...]:
    size = guess.sizes["N"]
    sizes = {**guess.sizes, "1": 1, "N // 2": size // 2, "2 * N": 2 * size}
    entries = filter(None, pattern.split(", "))
    return tuple(n for entry in entries for n in (guess.batch if entry == "*B" else [sizes[entry]]))


def _is_alternative(guess: Guess, disagreeing: Guess) -> bool:
    """Return whether agreement on `guess` would show that only the shapes were wrong.

    On fewer elements, or with other attrs or dtypes, a wrong kernel may agree too.
    """
    return guess.attrs == disagreeing.attrs and all(
        own == other or (index and own.dtype == other.dtype and own.shape not in _UNIT_SHAPES)
        for index, (own, other) in enumerate(
            zip(guess.ports.values(), disagreeing.ports.values(), strict=True)
        )
    )


def _compare_outputs(outputs: Sequence[object], expected: Sequence[object]) -> Verdict:
    """Compare loosely: this only selects a contract, on which the cases then test the kernel."""
    actual_arrays = flatten_arguments(outputs)
    arrays = flatten_arguments(tuple(x) if isinstance(x, list) else x for x in expected)
    if list(map(np.shape, actual_arrays)) != list(map(np.shape, arrays)):
        return Verdict.OTHER_SHAPES
    wide_arrays = [
        [cast(np.asarray(x), "complex128") for x in side] for side in (actual_arrays, arrays)
    ]
    are_close = map(partial(np.allclose, rtol=0.02, atol=0.02, equal_nan=True), *wide_arrays)
    return Verdict.AGREES if all(are_close) else Verdict.OTHER_VALUES
