"""Allocates outputs for kernels that write to a destination."""

import math
from contextvars import ContextVar
from typing import Any

import numpy as np

from opreg.device.arrays import AllocationHook, Arrays, compute_contiguous_strides
from opreg.device.tensors import get_array_family
from opreg.model.formats import ND
from opreg.model.tensor_type import TensorType
from opreg.numerics.formatted import Formatted, get_storage
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.errors import BackendError

allocation_hook: ContextVar[AllocationHook | None] = ContextVar("opreg_allocation", default=None)
"""Set by conformance tests, to poison new arrays and surround them with guard regions."""


def empty(tensor_type: TensorType, like: object = None) -> Any:
    """Allocate an uninitialised tensor.

    Args:
        tensor_type: Its dtype, shape and format, as a kernel gets them in `output_types`.
        like: An array whose family and device the tensor has. With None it is a NumPy array.

    Returns:
        An array, or a `Formatted` if the format is not ND.

    Raises:
        BackendError: `tensor_type` is not static.
    """
    return allocate_tensor(tensor_type, like)


def allocate_tensor(tensor_type: TensorType, like: object, alignment: int = 1) -> Any:
    """Implement `empty`. The address is a multiple of `alignment` bytes."""
    if not tensor_type.is_static:
        raise BackendError(f"cannot allocate {tensor_type}; the op needs a complete shape rule")
    shape: Any = tensor_type.storage_shape
    array = allocate_array(shape, tensor_type.dtype or "", get_storage(like), alignment)
    if tensor_type.format == ND:
        return array
    logical_shape: Any = tensor_type.shape
    return Formatted(array, tensor_type.format, logical_shape)


def allocate_array(shape: tuple[int, ...], dtype: str, like: object, alignment: int) -> Any:
    """Allocate a row-major array beside `like`, at a multiple of `alignment` bytes."""
    arrays = get_array_family(like)
    if arrays is None or arrays.accepts(np.ndarray):
        array = allocate_host_array(shape, numpy_dtype(dtype), alignment)
    else:
        array = arrays.empty(shape, dtype, like)
        if not _is_aligned(array, alignment):
            array = _allocate_aligned_view(arrays, array, alignment)
    if (hook := allocation_hook.get()) is None:
        return array
    replacement = hook(array, False)
    return replacement if _is_aligned(replacement, alignment) else array


def _is_aligned(array: object, alignment: int) -> bool:
    """Return False only if the address of `array` is known and is no multiple of `alignment`."""
    arrays = get_array_family(array) if alignment > 1 else None
    layout = arrays and arrays.get_layout(array)
    return not layout or layout.address % alignment == 0


def _allocate_aligned_view(arrays: Arrays, template: Any, alignment: int) -> Any:
    """Allocate an array like `template`, for an `alignment` above that of the allocator."""
    shape, dtype = tuple(template.shape), arrays.dtype_name(template.dtype)
    buffer = arrays.empty((math.prod(shape) + alignment,), dtype, template)
    layout = arrays.get_layout(buffer)
    assert layout is not None
    offset = -layout.address % alignment // layout.item_size
    return arrays.make_view(buffer, shape, compute_contiguous_strides(shape), offset)


def allocate_host_array(shape: tuple[int, ...], dtype: np.dtype[Any], alignment: int) -> NDArray:
    """Allocate an uninitialised NumPy array whose address is a multiple of `alignment` bytes."""
    if alignment == 1 or dtype.hasobject:
        return np.empty(shape, dtype)
    buffer = np.empty(math.prod(shape) * dtype.itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % alignment)
