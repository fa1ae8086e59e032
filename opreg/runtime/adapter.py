"""Converts a call's inputs to what its kernel takes, and checks its refs."""

# The first call of an op does not need these (PEP 810; Python 3.12 imports them eagerly).
__lazy_modules__ = ["opreg.device.overlap"]

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg.device.arrays import Arrays
from opreg.device.backend import REFERENCE, Backend, Kernel
from opreg.device.overlap import find_overlaps
from opreg.device.tensors import copy_tensor, get_named_tensors
from opreg.infer.checker import Checker
from opreg.model.formats import ND
from opreg.model.ir_types import Opaque
from opreg.model.spec import OpSpec, Port
from opreg.model.tensor_type import TensorType
from opreg.numerics.cast import convert_array
from opreg.numerics.formatted import Formatted, get_storage, map_storage, to_format
from opreg.numerics.storage import get_compute_dtype
from opreg.support.arguments import (
    flatten_argument,
    flatten_arguments,
    map_argument,
    pack_results,
)


class Conversion(NamedTuple):
    """How the caller's tensors differ from the kernel's."""

    caller_arrays: Arrays
    kernel_arrays: Arrays
    changes_family: bool
    is_reference: bool
    """Whether the kernel is a reference, which takes and returns tensors in format ND."""
    widens_dtypes: bool
    """Whether inputs are widened to their working dtype, and results are rounded back."""

    @classmethod
    def from_backend(cls, spec: OpSpec, backend: Backend, caller_arrays: Arrays) -> "Conversion":
        kernel_arrays = backend.arrays or caller_arrays
        is_reference = backend.name == REFERENCE
        return cls(
            caller_arrays,
            kernel_arrays,
            changes_family=kernel_arrays is not caller_arrays,
            is_reference=is_reference,
            widens_dtypes=is_reference and not spec.moves_data,
        )

    def changes_tensor(self, tensor_type: TensorType) -> bool:
        """Return whether an input of `tensor_type` must be converted."""
        dtype = tensor_type.dtype or ""
        is_plain = tensor_type.format == ND and dtype != "string"
        return (
            self.changes_family
            or (self.is_reference and not is_plain)
            or (self.widens_dtypes and get_compute_dtype(dtype) != dtype)
        )

    def convert_input(self, tensor: Any) -> object:
        if isinstance(tensor, Opaque):
            return tensor
        if self.changes_family:
            tensor = map_storage(self.caller_arrays.to_host, tensor)
            tensor = map_storage(self.kernel_arrays.from_host, tensor)
        if not self.is_reference:
            return tensor
        if type(tensor) is Formatted:
            tensor = to_format(tensor, ND)
        dtype = self.kernel_arrays.dtype_name(tensor.dtype)
        if dtype == "string":  # A fixed-width array would truncate the strings written to it.
            return tensor.astype(np.dtypes.StringDType(), copy=False)
        wide_dtype = get_compute_dtype(dtype) if self.widens_dtypes else dtype
        return tensor if wide_dtype == dtype else convert_array(tensor, dtype, wide_dtype)


def takes_device_tensors(port: Port) -> bool:
    """Return False for ports of scalars and opaque values, which stay on the host."""
    return port.holds in ("tensor", "any")


def check_writable(checker: Checker, arrays: Arrays, port: Port, ref: object) -> None:
    """Raise CallError if `ref`, a tensor of the input `port`, cannot be updated in place."""
    if reason := arrays.get_write_error(get_storage(ref)):
        raise checker.make_call_error(f"input {port.name!r} is updated in place, but {reason}")


class KernelAdapter:
    """Calls a kernel that has refs, or whose inputs need a conversion."""

    def __init__(
        self, checker: Checker, kernel: Kernel, conversion: Conversion, converts_inputs: bool
    ) -> None:
        spec = checker.spec
        self._checker = checker
        self._kernel = kernel
        self._arrays = conversion.caller_arrays
        self._convert_input = conversion.convert_input
        self._ref_indices = list(spec.refs.values())
        self._has_only_ref_outputs = bool(spec.refs) and len(spec.refs) == len(spec.outputs)
        # An op with an effect may have a ref only to order the graph, and never write it.
        self._written_indices = self._ref_indices if spec.effect is None else []
        self._tensor_indices = [
            index for index, port in enumerate(spec.inputs) if takes_device_tensors(port)
        ]
        self._converted_indices = self._tensor_indices if converts_inputs else []
        self._has_single_tensors = all(
            port.kind == "required" and port.holds == "tensor" and not port.undefined
            for port in spec.inputs
        )

    def call_kernel(self, /, *inputs: object, **keywords: object) -> object:
        arguments = list(inputs)
        if self._ref_indices:
            self._check_refs(arguments)
        for index in self._converted_indices:
            arguments[index] = map_argument(self._convert_input, arguments[index])
        results = self._kernel(*arguments, **keywords)
        if results is None and self._has_only_ref_outputs:
            return pack_results([arguments[index] for index in self._ref_indices])
        return results

    def _check_refs(self, arguments: list[object]) -> None:
        """Refuse refs that cannot be written, and copy other inputs that overlap a ref."""
        checker, arrays = self._checker, self._arrays
        if self._has_single_tensors and Formatted not in map(type, arguments):
            for index in self._written_indices:
                if arrays.get_write_error(arguments[index]):
                    break
            else:
                if len({None, *map(arrays.memory, arguments)}) > len(arguments):
                    return  # The typical call: writable refs, and one allocation for each input.
        for index in self._written_indices:
            for ref in flatten_argument(arguments[index]):
                check_writable(checker, arrays, checker.spec.inputs[index], ref)
        allocations = [
            arrays.memory(tensor.data if type(tensor) is Formatted else tensor)
            for tensor in flatten_arguments(map(arguments.__getitem__, self._tensor_indices))
            if not isinstance(tensor, Opaque)
        ]
        if None in allocations or len(set(allocations)) < len(allocations):
            self._resolve_overlaps(arguments)

    def _get_named_arrays(
        self, arguments: Sequence[object], indices: Sequence[int]
    ) -> dict[str, object]:
        ports = [self._checker.spec.inputs[index] for index in indices]
        tensors = get_named_tensors(ports, [arguments[index] for index in indices])
        return {
            name: get_storage(tensor)
            for name, tensor in tensors.items()
            if self._arrays.accepts(type(get_storage(tensor)))
        }

    def _resolve_overlaps(self, arguments: list[object]) -> None:
        """Make the result independent of the order in which the kernel reads and writes."""
        read_indices = [index for index in self._tensor_indices if index not in self._ref_indices]
        refs = self._get_named_arrays(arguments, self._ref_indices)
        named_arrays = refs | self._get_named_arrays(arguments, read_indices)
        names, arrays = list(named_arrays), list(named_arrays.values())
        overlapping_ids = set()
        for first, second in find_overlaps(self._arrays, arrays, len(refs)):
            if second < len(refs):
                raise self._checker.make_call_error(
                    f"inputs {names[first]!r} and {names[second]!r} are both updated in place, "
                    "but share memory; pass a copy for one of them"
                )
            overlapping_ids.add(id(arrays[second]))

        def copy_if_overlapping(tensor: object) -> object:
            return copy_tensor(tensor) if id(get_storage(tensor)) in overlapping_ids else tensor

        for index in read_indices:
            arguments[index] = map_argument(copy_if_overlapping, arguments[index])
