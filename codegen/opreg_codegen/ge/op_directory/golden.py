"""Calls the golden and the input hook of an op directory as ops-test-kit does."""

import inspect
import math
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from importlib.machinery import ModuleSpec
from inspect import Parameter
from typing import Any

import numpy as np

from opreg.backends.golden_files import GoldenCall, GoldenFile
from opreg.device.tensors import to_host
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.formats import ND
from opreg.model.spec import OpSpec
from opreg.model.tensor_type import TensorType
from opreg.numerics.cast import cast
from opreg.numerics.packing import compute_packed_size, pack, unpack
from opreg.numerics.storage import NDArray
from opreg.support.arguments import flatten_argument, flatten_arguments
from opreg.support.errors import BackendError, Location
from opreg.support.messages import format_count
from opreg.support.name_folding import fold_name
from opreg.support.private_modules import create_private_package, execute_script
from opreg_codegen.ge.infershape.discovery import read_source
from opreg_codegen.ge.op_directory.golden_index import Registration, find_registrations

_DEFAULT_CHIP = "ascend950"
_DEFAULT_RANGE = (-2, 2)
_TITLES = {"golden": "golden", "inputs": "input hook"}


class TestKitGolden(GoldenFile):
    """The golden that a file registers under `op_name`. The file is imported at the first call."""

    __test__ = False

    def __init__(self, path: str, op_name: str, spec: OpSpec) -> None:
        self._path, self._op_name, self._spec = path, op_name, spec

    @cached_property
    def _registrations(self) -> dict[str, Registration]:
        """The op's functions by role. An input hook may be in a sibling file."""
        directory = os.path.dirname(self._path)
        siblings = sorted(name for name in os.listdir(directory) if name.endswith(".py"))
        paths = dict.fromkeys([self._path, *(os.path.join(directory, name) for name in siblings)])
        matches = [
            registration
            for path in paths
            for registration in find_registrations(path)
            if fold_name(registration.op_name) == fold_name(self._op_name)
        ]
        return {registration.role: registration for registration in reversed(matches)}

    def compute_outputs(self, call: GoldenCall) -> list[object]:
        if (golden := self._registrations.get("golden")) is None:
            raise BackendError(f"{self._path} registers no golden for {self._op_name!r}")
        with _report_errors(golden):
            arrays = _flatten_results(self._call_function(golden, call))
        outputs: list[object] = []
        for index, (port, expected) in enumerate(
            zip(self._spec.outputs, call.outputs, strict=True)
        ):
            if port.kind == "dynamic":
                later_count = len(flatten_arguments(call.outputs[index + 1 :]))
                count = len(flatten_argument(expected)) or len(arrays) - later_count
                types = flatten_argument(expected) or [None] * count
                outputs.append(list(map(_fit_output, arrays[:count], types)))
                del arrays[:count]
                continue
            array = arrays.pop(0) if arrays else None
            if array is None and port.kind == "required":
                raise BackendError(f"{golden.location}: the golden returns no {port.name!r}")
            outputs.append(_fit_output(array, expected))
        return outputs

    def repair_inputs(self, call: GoldenCall) -> Sequence[object]:
        if (hook := self._registrations.get("inputs")) is None:
            return call.inputs
        originals = [item for arg in call.inputs for item in flatten_argument(arg) or [None]]
        with _report_errors(hook):
            results = self._call_function(hook, call)
            if results is None:  # The hook has changed the arrays in place.
                return call.inputs
            arrays = _flatten_results(results)
        if len(arrays) == sum(item is not None for item in originals) < len(originals):
            present = iter(arrays)
            arrays = [None if item is None else next(present) for item in originals]
        if len(arrays) < len(originals):
            raise BackendError(
                f"{hook.location}: the input hook returns {format_count(len(arrays), 'array')} "
                f"for {format_count(len(originals), 'input')}"
            )
        repaired = map(_fit_input, arrays, originals)
        return [
            tuple(next(repaired) for _ in argument or [None])[: len(argument)]
            if isinstance(argument, list | tuple)
            else next(repaired)
            for argument in call.inputs
        ]

    def _call_function(self, registration: Registration, call: GoldenCall) -> object:
        function = _import_function(registration, [port.name for port in self._spec.inputs])
        keywords = self._describe_call(call) | {
            attr.name: _convert_attr(value, attr.type)
            for attr, value in zip(self._spec.attrs, call.attrs, strict=False)
            if value is not None
        }
        if inspect.isclass(function):
            function = _call_with_accepted(function, [], keywords)
        return _call_with_accepted(function, list(map(_present_input, call.inputs)), keywords)

    def _describe_call(self, call: GoldenCall) -> dict[str, object]:
        """Return the keyword arguments that ops-test-kit passes besides the attrs."""
        chips = [target.name for target in self._spec.targets]
        chip = call.target or (_DEFAULT_CHIP if _DEFAULT_CHIP in chips or not chips else chips[0])
        version = chip[:6].capitalize() + chip[6:].upper()
        keywords: dict[str, object] = {
            "short_soc_version": version,
            "full_soc_version": version,
            "testcase_name": call.name or self._op_name,
            "input_ranges": tuple(
                value_range or _DEFAULT_RANGE
                for value_range in call.value_ranges or [None] * len(call.inputs)
            ),
        }
        for side, types in (("input", call.input_types), ("output", call.outputs)):
            shapes = _map_types(lambda type_: type_.shape, types)
            formats = _map_types(_get_logical_format, types)
            keywords[f"{side}_dtypes"] = _map_types(lambda type_: type_.dtype, types)
            keywords |= {f"{side}_shapes": shapes, f"{side}_ori_shapes": shapes}
            keywords |= {f"{side}_formats": formats, f"{side}_ori_formats": formats}
        return keywords


class _OneElementArray(np.ndarray[Any, Any]):
    """Converts to a number whatever its rank, as arrays did in the NumPy of most goldens."""

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())


def _present_input(argument: Any) -> object:
    """Follow ops-test-kit, which gives a scalar the shape [1] and packs a bit mask into bytes."""
    if isinstance(argument, list | tuple):
        return list(map(_present_input, argument))
    if argument is None:
        return None
    if get_dtype_name(argument.dtype) == "uint1":
        return pack(argument)
    return np.atleast_1d(argument).view(_OneElementArray) if argument.size == 1 else argument


def _unpack_mask(array: NDArray, dtype: str | None, shape: Any) -> NDArray:
    is_packed = dtype == "uint1" and array.dtype == np.uint8
    is_packed = is_packed and array.size == compute_packed_size(math.prod(shape), dtype)
    return unpack(array.reshape(-1), dtype, shape) if is_packed else array


def _map_types(get_field: Callable[[TensorType], object], types: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        tuple(map(get_field, item)) if isinstance(item, tuple) else item and get_field(item)
        for item in types
    )


def _get_logical_format(tensor_type: TensorType) -> str:
    """A reference receives a tensor of a blocked format, such as FRACTAL_NZ, in logical order."""
    return tensor_type.format if tensor_type.format.isalpha() else ND


def _convert_attr(value: object, attr_type: str) -> object:
    if isinstance(value, tuple):
        return [_convert_attr(item, attr_type) for item in value]
    return DTYPES[value].code if isinstance(value, str) and "dtype" in attr_type else value


def _import_function(registration: Registration, input_names: Sequence[str]) -> Callable[..., Any]:
    path = registration.location.file
    directory, file_name = os.path.split(path)
    module_name = f"{create_private_package(directory)}.{file_name.removesuffix('.py')}"
    if module_name not in sys.modules:
        execute_script(path, read_source(path))
        # The import system and tracebacks read `__spec__` too, and expect a ModuleSpec.
        loader: Any = sys.modules[module_name].__loader__
        sys.modules[module_name].__spec__ = ModuleSpec(module_name, loader, origin=path)
    module = sys.modules[module_name]
    function: Any = reduce(getattr, registration.attribute.split("."), module)
    if isinstance(function, str):
        function = getattr(module, function, None) or pkgutil.resolve_name(function)
    elif "." in registration.attribute and _takes_instance(function, input_names):
        function = partial(function, getattr(module, registration.attribute.partition(".")[0])())
    return function  # type: ignore[no-any-return]


def _takes_instance(function: object, input_names: Sequence[str]) -> bool:
    """Return whether `function` is a method. Many ops name their first input `self`."""
    names = function.__code__.co_varnames if inspect.isfunction(function) else ()
    return names[:1] == ("self",) and (
        names[1:2] == tuple(input_names[:1]) or "self" not in input_names[:1]
    )


def _call_with_accepted(
    function: Callable[..., Any], inputs: list[object], keywords: Mapping[str, object]
) -> Any:
    """Call `function` with `inputs`, and with those of `keywords` that it has parameters for."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A compiled function, such as numpy.abs.
        return function(*inputs)
    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [name for name, item in parameters.items() if item.kind < Parameter.VAR_POSITIONAL]
    # A golden need not have parameters for the absent inputs at the end.
    while inputs and inputs[-1] is None and Parameter.VAR_POSITIONAL not in kinds:
        if len(inputs) <= len(positional) and positional[len(inputs) - 1] not in keywords:
            break
        inputs = inputs[:-1]
    accepted = {
        name: value
        for name, value in keywords.items()
        if (Parameter.VAR_KEYWORD in kinds or name in parameters)
        and name not in positional[: len(inputs)]
    }
    return function(*inputs, **accepted)


@contextmanager
def _report_errors(registration: Registration) -> Iterator[None]:
    """Convert an exception of the vendor's code to a BackendError with its line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        directory = os.path.dirname(registration.location.file)
        frames = [
            Location(frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename.startswith(directory)
        ]
        cause = f"raised {type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name:
            cause = f"needs the module {error.name!r}, which is not installed"
        location = frames[-1] if frames else registration.location
        raise BackendError(f"{location}: the {_TITLES[registration.role]} {cause}") from error


def _flatten_results(results: object) -> list[NDArray | None]:
    if isinstance(results, list | tuple):
        return [array for item in results for array in _flatten_results(item)]
    if results is None:
        return [None]
    return [np.asarray(to_host(results.detach()) if hasattr(results, "detach") else results)]


def _fit_output(array: NDArray | None, expected: Any) -> NDArray | None:
    """Apply the conversions that cannot change a value. ops-test-kit compares flattened arrays."""
    if array is None or expected is None:
        return array
    if expected.is_static:
        array = _unpack_mask(array, expected.dtype, expected.shape)
    if expected.is_static and array.size == math.prod(expected.shape):
        sizes = [size for size in array.shape if size != 1]
        if len(sizes) < 2 or sizes == [size for size in expected.shape if size != 1]:
            array = array.reshape(expected.shape)
    if expected.dtype == "bool" and array.dtype.kind in "iuf" and np.isin(array, (0, 1)).all():
        return array.astype(bool)
    return array


def _fit_input(array: NDArray | None, original: Any) -> NDArray | None:
    if array is None or original is None:
        return original  # type: ignore[no-any-return]
    dtype = get_dtype_name(original.dtype)
    array = cast(_unpack_mask(array, dtype, original.shape), dtype)
    return np.array(array.reshape(original.shape) if array.size == original.size else array)
