"""Checks a kernel's results against the inferred types, and converts them for the caller."""

# The first call of an op does not need these (PEP 810; Python 3.12 imports them eagerly).
__lazy_modules__ = ["opreg.runtime.generate.result_guard"]

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from opreg.infer.checker import ResolvedCall
from opreg.model.dims import UNKNOWN, compare_equal
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.ir_types import Opaque, Undefined
from opreg.model.spec import Port
from opreg.model.tensor_type import format_shape
from opreg.numerics.cast import convert_array
from opreg.numerics.formatted import Formatted, get_storage, map_storage, to_format
from opreg.numerics.storage import NDArray
from opreg.runtime.adapter import Conversion, check_writable
from opreg.runtime.generate.result_guard import ResultGuard, make_result_guard
from opreg.support.arguments import flatten_argument, flatten_arguments, pack_results
from opreg.support.errors import BackendError, CallError
from opreg.support.messages import format_count, join_words


class _ExpectedTensor(NamedTuple):
    """What the contract requires of one output tensor."""

    name: str
    dtypes: tuple[str, ...]
    format: str
    shape: Any
    """A tuple in which dims may be UNKNOWN, or UNKNOWN."""
    ref: object
    """The input that the output updates, or None."""


class ResultChecker:
    """Finishes the calls of one binding whose results the generated guard does not accept."""

    def __init__(self, call: ResolvedCall, backend_name: str, conversion: Conversion) -> None:
        spec = call.checker.spec
        self._checker = call.checker
        self._ports = spec.outputs
        self._refs = spec.refs
        self._ref_indices = [spec.refs[index] for index in sorted(spec.refs)]
        self._has_only_refs = len(spec.refs) == len(spec.outputs)
        self._selections = call.output_selections
        self._conversion = conversion
        self._arrays = conversion.caller_arrays
        self._get_memory = conversion.caller_arrays.memory
        self.description = f"{call.checker.title}: on backend {backend_name!r}"
        self._has_host_inputs = any(
            port.holds != "tensor" or port.undefined for port in spec.inputs
        )
        self._has_plain_outputs = (
            not spec.refs
            and not conversion.changes_family
            and all(
                port.kind == "required" and selection.format == ND
                for port, selection in zip(spec.outputs, call.output_selections, strict=True)
            )
        )
        self._may_have_guard = (
            bool(spec.outputs)
            and not self._has_host_inputs
            and all(port.kind != "dynamic" for port in spec.inputs)
        )
        self._guard: ResultGuard | None = None
        """Made when a second call has results that need no conversion."""
        self._accepted_types: set[tuple[int, type, object]] = set()
        """The output index, array type and dtype of earlier results that needed no conversion."""

    def make_backend_error(self, reason: str) -> BackendError:
        return BackendError(f"{self.description}, {reason}")

    def finish_call(self, returned: Any, inputs: Sequence[object], shapes: Sequence[Any]) -> Any:
        """Return what the kernel `returned` as the caller gets it: bare, or as a tuple."""
        if (guard := self._guard) is not None:
            try:
                if guard(returned, inputs, shapes):
                    return returned
            except RuntimeError:  # The code below reports it.
                pass
        output_count = len(self._ports)
        if output_count == 1:
            returned = (returned,)
        elif returned is None and not output_count:
            return None
        elif not isinstance(returned, (tuple, list)) or len(returned) != output_count:
            is_sequence = isinstance(returned, tuple | list)
            actual = len(returned) if is_sequence else type(returned).__name__
            expected = format_count(output_count, "output")
            raise self.make_backend_error(f"the kernel must return {expected}, got {actual}")
        if self._has_only_refs and all(
            map(is_, returned, map(inputs.__getitem__, self._ref_indices))
        ):
            return returned[0] if output_count == 1 else tuple(returned)
        input_arrays = [
            tensor.data if type(tensor) is Formatted else tensor
            for tensor in flatten_arguments(inputs)
        ]
        if self._has_host_inputs:
            input_arrays = [array for array in input_arrays if self._arrays.accepts(type(array))]
        get_memory = self._get_memory
        try:
            used_memory = {None, *map(get_memory, input_arrays)}
        except RuntimeError as error:  # torch raises this for a sparse tensor.
            raise self._checker.make_call_error(f"inputs must be dense arrays: {error}") from None

        # This loop is the whole check of a typical call that has no guard.
        accepted_types, result_memory, index = self._accepted_types, [], 0
        for result in returned:
            if (
                (index, type(result), getattr(result, "dtype", None)) not in accepted_types
                or result.shape != shapes[index]
                or (memory := get_memory(result)) in used_memory
                or memory in result_memory
            ):
                like = input_arrays[0] if input_arrays else None
                return self._convert_results(returned, inputs, shapes, like, used_memory)
            result_memory.append(memory)
            index += 1  # noqa: SIM113
        if guard is None and self._may_have_guard and Formatted not in map(type, inputs):
            present = [index for index, tensor in enumerate(inputs) if tensor is not None]
            self._guard = make_result_guard(returned, present, get_memory)
        return returned[0] if output_count == 1 else tuple(returned)

    def _convert_results(
        self,
        returned: Sequence[Any],
        inputs: Sequence[object],
        shapes: Sequence[object],
        like: object,
        used_memory: set[Hashable | None],
    ) -> object:
        to_caller = partial(self._make_unshared_array, like, used_memory)
        # Copy aliasing results before any ref is written: one may be a view of its old contents.
        results = []
        for index, (port, result) in enumerate(zip(self._ports, returned, strict=True)):
            ref = inputs[self._refs[index]] if index in self._refs else None
            convert_array = self._copy_to_host if port.holds in ("index", "scalar") else to_caller
            results.append(self._check_output(index, shapes[index], result, ref, convert_array))
        for index, input_index in self._refs.items():
            self._write_refs(self._ports[index], inputs[input_index], results[index])
            results[index] = inputs[input_index]
        if self._has_plain_outputs and all(map(is_, results, returned)):
            self._accepted_types.update(
                (index, type(result), result.dtype)
                for index, result in enumerate(returned)
                if not isinstance(result, Opaque)
            )
        return pack_results(results)

    def _make_unshared_array(
        self, like: object, used_memory: set[Hashable | None], array: object
    ) -> object:
        """Convert `array` to the caller's family, copying it if its memory is in `used_memory`."""
        if self._conversion.changes_family:
            host = self._conversion.kernel_arrays.to_host(array)
            # Conversions can share memory, and the caller's family cannot trace a view through one.
            array = self._arrays.from_host(host if host.base is None else host.copy(), like)
        memory = self._get_memory(array)
        if memory in used_memory:
            return self._arrays.copy(array)
        used_memory.add(memory)
        return array

    def _copy_to_host(self, scalar: object) -> NDArray:
        return self._conversion.kernel_arrays.to_host(scalar).copy()

    def _write_refs(self, port: Port, argument: object, results: object) -> None:
        for ref, result in zip(flatten_argument(argument), flatten_argument(results), strict=True):
            if result is not ref:
                check_writable(self._checker, self._arrays, port, ref)
                self._arrays.write(get_storage(ref), get_storage(result))

    def _check_output(
        self,
        index: int,
        shape: Any,
        result: object,
        ref: Any,
        convert_array: Callable[[object], object],
    ) -> object:
        """Check and convert the result for the output port `index`."""
        port, selection = self._ports[index], self._selections[index]

        def check_tensor(
            name: str, item: int, shape: object, tensor: object, ref: object
        ) -> object:
            if _is_allowed_opaque(port, tensor) or (ref is not None and tensor is ref):
                return tensor
            format = ref.format if type(ref) is Formatted else selection.format
            expected = _ExpectedTensor(name, selection.get_tensor_dtypes(item), format, shape, ref)
            return map_storage(convert_array, self._check_tensor(expected, tensor))

        if port.kind != "dynamic":
            if shape is None or (result is None and ref is None and port.kind == "optional"):
                return None
            return check_tensor(port.name, 0, shape, result, ref)
        if not isinstance(result, tuple | list):
            raise self.make_backend_error(
                f"output {port.name!r} must be a list of tensors, got {type(result).__name__}"
            )
        shapes = (UNKNOWN,) * len(result) if shape is UNKNOWN else shape
        for expected_count in (len(shapes), len(selection.per_tensor or shapes)):
            if len(result) != expected_count:
                raise self.make_backend_error(
                    f"output {port.name!r} must have {format_count(expected_count, 'tensor')}, "
                    f"got {len(result)}"
                )
        return tuple(
            check_tensor(f"{port.name}[{item}]", item, shapes[item], tensor, ref and ref[item])
            for item, tensor in enumerate(result)
        )

    def _check_tensor(self, expected: _ExpectedTensor, result: Any) -> object:
        """Return `result` in the expected dtype and format, still in the kernel's family."""
        name, shape = expected.name, expected.shape
        arrays, is_reference = self._conversion.kernel_arrays, self._conversion.is_reference
        if not arrays.accepts(type(get_storage(result))):
            is_python_scalar = is_reference and isinstance(result, int | float | complex | str)
            if not is_python_scalar and not isinstance(result, np.generic):
                actual = type(result).__name__
                raise self.make_backend_error(f"output {name!r} must be an array, got {actual}")
            result = arrays.from_host(np.asarray(result))
        if not is_reference or type(result) is Formatted:
            result = self._attach_format(expected, result)
        if result.shape != shape and compare_equal(tuple(result.shape), shape) is False:
            raise self.make_backend_error(
                f"output {name!r} must have shape {format_shape(shape)}, "
                f"got {format_shape(result.shape)}"
            )
        try:
            result = map_storage(partial(self._round_to_dtype, expected), result)
            if expected.format != ND and type(result) is not Formatted:
                result = to_format(result, expected.format, c0=getattr(expected.ref, "c0", None))
        except CallError as error:
            raise self._checker.make_call_error(f"output {name!r}: {error}") from None
        return result

    def _attach_format(self, expected: _ExpectedTensor, result: object) -> object:
        """Wrap a device kernel's result, which is storage in the expected format, in Formatted."""
        name, format, shape = expected.name, expected.format, expected.shape
        actual = result.format if type(result) is Formatted else ND
        if actual == format:
            return result
        if actual != ND:
            raise self.make_backend_error(
                f"output {name!r} must be in format {format}, got {actual}"
            )
        try:
            return Formatted(result, format, None if shape is UNKNOWN else shape)
        except CallError as error:
            raise self.make_backend_error(f"output {name!r}: {error}") from None

    def _round_to_dtype(self, expected: _ExpectedTensor, array: Any) -> object:
        name, dtypes = expected.name, expected.dtypes
        try:
            dtype = self._conversion.kernel_arrays.dtype_name(array.dtype)
        except ValueError as error:
            raise self.make_backend_error(f"output {name!r}: {error}") from None
        if dtype in dtypes:
            return array
        may_round = self._conversion.widens_dtypes and len(dtypes) == 1
        if not may_round or not _is_rounding_cast(array, dtype, dtypes[0]):
            raise self.make_backend_error(
                f"output {name!r} must be {join_words(dtypes)}, got {dtype}"
            )
        return convert_array(array, dtype, dtypes[0])


def _is_allowed_opaque(port: Port, result: object) -> bool:
    """Return whether `result` is an opaque or undefined value that `port` allows."""
    if isinstance(result, Undefined):
        return port.undefined
    declaration = getattr(result.type, "spec", None) if isinstance(result, Opaque) else None
    return declaration is not None and port.holds in ("any", declaration.qualified_name)


def _is_rounding_cast(values: NDArray, source_dtype: str, target_dtype: str) -> bool:
    """Return whether the cast only rounds or wraps, and drops no fraction or imaginary part."""
    source_kind, target_kind = DTYPES[source_dtype].kind, DTYPES[target_dtype].kind
    if source_kind == target_kind:
        return True
    if {"string", "opaque"} & {source_kind, target_kind} or target_kind == "bool":
        return False
    if source_kind == "float" and target_kind != "complex":
        wide = convert_array(values, source_dtype, "float64")
        return bool(((wide == np.trunc(wide)) | np.isnan(wide)).all())
    return source_kind != "complex"
