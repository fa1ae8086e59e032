"""The NumPy backend, whose kernels are the ops' references."""

# A call does not need these (PEP 810; Python 3.12 imports them eagerly).
__lazy_modules__ = ["opreg.backends.host_memory"]

from contextlib import AbstractContextManager
from functools import lru_cache

import numpy as np

from opreg.backends.host_memory import get_free_host_bytes, intercept_numpy, reserve_host_array
from opreg.device.arrays import AllocationHook, Arrays, MemoryLayout, get_self_overlap_error
from opreg.device.backend import REFERENCE, Backend, Kernel, find_backend
from opreg.infer.importing import resolve_function
from opreg.model.dtypes import get_dtype_name
from opreg.model.spec import OpSpec
from opreg.numerics.storage import NDArray
from opreg.support.errors import BackendError, CallError


@lru_cache(maxsize=256)
def _get_dtype_name(dtype: object) -> str:
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        raise ValueError(f"dtype {dtype} is not in this machine's byte order; use astype")
    return get_dtype_name(dtype)


class HostArrays(Arrays):
    """NumPy's arrays."""

    def accepts(self, array_type: type) -> bool:
        return array_type is np.ndarray

    def dtype_name(self, dtype: object) -> str:
        return _get_dtype_name(dtype)

    def to_host(self, array: NDArray) -> NDArray:
        return array

    def from_host(self, array: NDArray, like: object = None) -> NDArray:
        return array

    def write(self, destination: NDArray, source: NDArray) -> None:
        destination[...] = source

    def copy(self, array: NDArray) -> NDArray:
        return array.copy()

    def memory(self, array: NDArray) -> int | None:
        if array.base is None:
            return id(array)
        owner: object = array
        while (base := getattr(owner, "base", None)) is not None:
            owner = base
        return id(owner) if isinstance(owner, np.ndarray) else None

    def get_layout(self, array: NDArray) -> MemoryLayout:
        return MemoryLayout(array.ctypes.data, array.shape, array.strides, array.itemsize)

    def make_view(
        self, buffer: NDArray, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> NDArray:
        size = buffer.itemsize
        byte_strides = tuple(stride * size for stride in strides)
        return np.ndarray(shape, buffer.dtype, buffer.view(np.uint8), offset * size, byte_strides)

    def reserve_buffer(self, count: int, dtype: str, like: object = None) -> NDArray:
        return reserve_host_array(count, dtype)

    def get_free_bytes(self, like: object = None) -> int:
        return get_free_host_bytes()

    def is_on_host(self, like: object = None) -> bool:
        return True

    def find_device(self, name: str) -> NDArray:
        if name != "cpu":
            raise CallError(
                f"cannot select device {name!r} for NumPy arrays; if the kernel takes torch "
                "tensors, pass arrays='torch'"
            )
        return np.empty(0)

    def intercept_allocations(self, hook: AllocationHook) -> AbstractContextManager[object]:
        return intercept_numpy(hook)

    def get_write_error(self, array: NDArray) -> str | None:
        if not array.flags.writeable:
            return "is read-only"
        return get_self_overlap_error(array.shape, array.strides)


class ReferenceBackend(Backend):
    def __init__(self) -> None:
        super().__init__(REFERENCE, HostArrays())

    def kernel(self, spec: OpSpec) -> Kernel | None:
        if not spec.reference:
            return super().kernel(spec)
        if spec.has_golden_file:
            from opreg.backends.golden_files import make_golden_kernel  # Deferred for start-up.

            return make_golden_kernel(spec)
        reference = resolve_function(spec.reference, spec)
        if spec.reference_arrays is None:
            return reference
        if reason := find_backend(spec.reference_arrays).unavailable():
            raise BackendError(f"{spec.name}: its reference is written in torch, but {reason}")
        from opreg.backends.torch_reference import adapt_reference

        return adapt_reference(spec, reference)
