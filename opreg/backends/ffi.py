"""The ffi backend: C, C++ and CUDA kernels in shared libraries, called through apache-tvm-ffi.

A kernel takes the inputs, the outputs that are not refs, and the attrs. It fills the outputs.
"""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np

from opreg.device.backend import Backend, Kernel
from opreg.device.tensors import get_array_family
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.index_map import IndexMap
from opreg.model.spec import OpSpec
from opreg.numerics.formatted import get_storage
from opreg.numerics.packing import compute_packed_size, pack, unpack
from opreg.numerics.storage import NDArray, is_native
from opreg.runtime.allocation import allocate_host_array, allocate_tensor
from opreg.runtime.operator import Op
from opreg.runtime.requirements import LayoutRequirements
from opreg.support.arguments import flatten_arguments, map_argument, pack_results, unpack_results
from opreg.support.errors import BackendError, Location, UnsupportedError

__all__ = ["load"]

_MISSING_MESSAGE = "apache-tvm-ffi is not installed; install opreg with its extra `ffi`"

# Code that TVM compiles assumes this alignment (kAllocAlignment), and uses aligned vector loads.
_ALIGNMENT_BYTES = 64
_REQUIREMENTS = LayoutRequirements(contiguous=True, alignment=_ALIGNMENT_BYTES)

# DLPack's type codes. A dtype that has none is passed as an integer of its width.
_DLPACK_INT, _DLPACK_UINT = 0, 1
_DLPACK_TYPE_CODES = {
    "bfloat16": 4,
    "complex32": 5,
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
    "float8_e8m0fnu": 14,
    "float6_e2m3fn": 15,
    "float6_e3m2fn": 16,
    "float4_e2m1fn": 17,
}


class _DLTensorHeader(ctypes.Structure):
    """The fields of DLTensor up to its dtype's width."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_get_dtype_name = cache(get_dtype_name)


def _export_dlpack(array: NDArray) -> object:
    """Return a DLPack capsule for the memory of `array`."""
    name = _get_dtype_name(array.dtype)
    if DTYPES[name].bits is None:
        raise UnsupportedError(f"DLPack has no dtype {name}")
    view = array if is_native(name) else array.view(f"u{array.itemsize}")
    if not view.flags.writeable:  # NumPy refuses these, as unversioned DLPack has no such flag.
        interface = view.__array_interface__
        writable = interface | {"data": (interface["data"][0], False)}
        view = np.asarray(SimpleNamespace(__array_interface__=writable, owner=view))
    capsule = view.__dlpack__()
    if not is_native(name):
        header = _DLTensorHeader.from_address(_get_capsule_pointer(capsule, b"dltensor"))
        integer_code = _DLPACK_INT if name.startswith(("int", "qint")) else _DLPACK_UINT
        header.code = _DLPACK_TYPE_CODES.get(name, integer_code)
        header.bits = DTYPES[name].bits
    return capsule


def _needs_packing(array: object) -> bool:
    return type(array) is np.ndarray and (DTYPES[_get_dtype_name(array.dtype)].bits or 8) < 8


def _make_kernel_buffer(array: Any) -> Any:
    """Return `array` or a copy: row-major, aligned, and with sub-byte elements packed."""
    if not _needs_packing(array):
        return _REQUIREMENTS.provide_array(array)
    buffer = allocate_host_array(array.shape, array.dtype, _ALIGNMENT_BYTES)
    packed, buffer_bytes = pack(array), buffer.reshape(-1).view(np.uint8)
    buffer_bytes[: packed.size], buffer_bytes[packed.size :] = packed, 0
    return buffer


def _write_back(array: Any, buffer: Any) -> None:
    """Copy to `array` what the kernel wrote to its `_make_kernel_buffer`."""
    if _needs_packing(array):
        byte_count = compute_packed_size(array.size, array.dtype)
        buffer = unpack(buffer.reshape(-1).view(np.uint8)[:byte_count], array.dtype, array.shape)
    family = get_array_family(array)
    assert family is not None
    family.write(array, buffer)


def _detach(array: Any) -> Any:
    """Keep autograd from recording the copies around a kernel that it cannot record."""
    return array.detach() if getattr(array, "requires_grad", False) else array


def _convert_attr(value: object) -> object:
    return str(value) if isinstance(value, IndexMap) else value


def load(op: Op[..., Any] | OpSpec, library: str | os.PathLike[str], symbol: str) -> Kernel:
    """Load a function from a shared library as a kernel.

    Args:
        op: The op function, or its definition.
        library: The path of the shared library.
        symbol: The function's name, without the prefix `__tvm_ffi_`.

    Returns:
        A kernel to register with `op.kernel("ffi")`.

    Raises:
        BackendError: apache-tvm-ffi is not installed, or the function cannot be loaded.
    """
    spec = op if isinstance(op, OpSpec) else op.spec
    if not find_spec("tvm_ffi"):
        raise BackendError(_MISSING_MESSAGE)
    import tvm_ffi

    try:
        function = tvm_ffi.load_module(os.path.abspath(library))[symbol]
    except (AttributeError, OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise BackendError(f"{spec.name}: cannot load {symbol} from {library}: {reason}") from None
    refs = spec.refs

    def call_function(*inputs: object, output_types: object, **attrs: object) -> object:
        like = next(iter(flatten_arguments(inputs)), None)
        results = [
            inputs[refs[index]]
            if index in refs
            else map_argument(lambda type_: allocate_tensor(type_, like, _ALIGNMENT_BYTES), types)
            for index, types in enumerate(unpack_results(spec.outputs, output_types))
        ]
        arguments = [*inputs, *(item for index, item in enumerate(results) if index not in refs)]
        arrays = {
            id(array): _detach(array) for array in map(get_storage, flatten_arguments(arguments))
        }
        buffers = {key: _make_kernel_buffer(array) for key, array in arrays.items()}

        def export_tensor(tensor: object) -> object:
            buffer = buffers[id(get_storage(tensor))]
            is_numpy = type(buffer) is np.ndarray
            return tvm_ffi.from_dlpack(_export_dlpack(buffer)) if is_numpy else buffer

        exported = [map_argument(export_tensor, argument) for argument in arguments]
        function(*exported, *map(_convert_attr, attrs.values()))
        for key in map(id, map(get_storage, flatten_arguments(results))):
            if buffers[key] is not arrays[key]:
                _write_back(arrays[key], buffers[key])
        return pack_results(results)

    return call_function


class FfiBackend(Backend):
    """The backend for kernels that a definition names as "library:symbol"."""

    def unavailable(self) -> str | None:
        return None if find_spec("tvm_ffi") else _MISSING_MESSAGE

    def kernel(self, spec: OpSpec) -> Kernel | None:
        """Load the kernel that `spec` names. The library's path is relative to the definition."""
        declared = spec.kernels.get(self.name)
        if not isinstance(declared, str):
            return declared
        library, _, symbol = declared.rpartition(":")
        return load(spec, Location.beside(spec.location.file, library, 0).file, symbol)


BACKEND = FfiBackend("ffi")
