"""The torch backend, whose kernels keep tensors on their device.

This module imports torch only when it handles a tensor: before torch has been imported, no value
can be one of its tensors.
"""

__lazy_modules__ = ["opreg.backends.host_memory"]

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from opreg.backends.host_memory import get_free_host_bytes, reserve_host_array
from opreg.device.arrays import (
    AllocationHook,
    Arrays,
    CallHook,
    CallSite,
    MemoryLayout,
    get_self_overlap_error,
)
from opreg.device.backend import Backend
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.numerics.storage import NDArray, is_native, numpy_dtype
from opreg.support.errors import CallError, UnsupportedError

if TYPE_CHECKING:
    import torch

TORCH_MISSING_MESSAGE = "torch is not installed; install opreg with its extra `torch`"


@cache
def get_torch_dtype(name: str) -> "torch.dtype":
    """Return torch's dtype for opreg's dtype `name`; raise UnsupportedError if it has none."""
    import torch

    # torch's quantised and sub-byte dtypes have the same names, but other representations.
    is_plain = DTYPES[name].kind != "quantized" and (DTYPES[name].bits or 0) >= 8
    dtype = getattr(torch, name, None) if is_plain else None
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"torch has no dtype {name}")
    return dtype


@cache
def _get_dtype_name(dtype: object) -> str:
    name = get_dtype_name(dtype)
    try:
        get_torch_dtype(name)
    except UnsupportedError:
        raise ValueError(f"tensors of {dtype} are not supported") from None
    return name


def _get_device(like: object) -> "torch.device":
    import torch

    return like.device if isinstance(like, torch.Tensor) else torch.get_default_device()


class TorchArrays(Arrays):
    """torch's tensors, on any device."""

    def accepts(self, array_type: type) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and issubclass(array_type, torch.Tensor)

    def dtype_name(self, dtype: object) -> str:
        return _get_dtype_name(dtype)

    def to_host(self, array: "torch.Tensor") -> NDArray:
        name = _get_dtype_name(array.dtype)
        if is_native(name):
            return array.numpy(force=True)
        resolved = array.detach().resolve_conj().resolve_neg()
        bits = resolved.view(get_torch_dtype(f"int{8 * array.itemsize}"))
        return self.to_host(bits).view(numpy_dtype(name))

    def from_host(self, array: NDArray, like: object = None) -> "torch.Tensor":
        import torch

        name = get_dtype_name(array.dtype)
        dtype = get_torch_dtype(name)
        has_valid_strides = all(step >= 0 and not step % array.itemsize for step in array.strides)
        if not array.flags.writeable or not has_valid_strides:
            array = array.copy()
        tensor = torch.from_numpy(array if is_native(name) else array.view(f"i{array.itemsize}"))
        return tensor.view(dtype).to(_get_device(like))

    def empty(self, shape: tuple[int, ...], dtype: str, like: object = None) -> "torch.Tensor":
        import torch

        return torch.empty(shape, dtype=get_torch_dtype(dtype), device=_get_device(like))

    def write(self, destination: "torch.Tensor", source: "torch.Tensor") -> None:
        # Recording a source without history would make its gradient zero, and hide that it is lost.
        (destination if source.requires_grad else destination.detach()).copy_(source)

    def copy(self, array: "torch.Tensor") -> "torch.Tensor":
        import torch

        return array.clone(memory_format=torch.contiguous_format)

    def memory(self, array: "torch.Tensor") -> int | None:
        # This is the storage's address, without the cost of creating a storage object. An empty or
        # meta tensor has none.
        address, offset = array.data_ptr(), array.storage_offset()
        if offset and address:
            address -= int(offset) * array.itemsize
        return address or None

    def get_layout(self, array: "torch.Tensor") -> MemoryLayout | None:
        if self.memory(array) is None:
            return None
        strides = tuple(stride * array.itemsize for stride in array.stride())
        return MemoryLayout(array.data_ptr(), tuple(array.shape), strides, array.itemsize)

    def make_view(
        self, buffer: "torch.Tensor", shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> "torch.Tensor":
        if min(strides, default=0) < 0:
            raise UnsupportedError("torch has no negative strides")
        return buffer.as_strided(shape, strides, buffer.storage_offset() + offset).detach()

    def reserve_buffer(self, count: int, dtype: str, like: object = None) -> "torch.Tensor":
        if self.is_on_host(like):
            return self.from_host(reserve_host_array(count, dtype), like)
        buffer: torch.Tensor = super().reserve_buffer(count, dtype, like)
        return buffer

    def get_free_bytes(self, like: object = None) -> int:
        from opreg.backends.torch_memory import get_free_device_bytes

        if self.is_on_host(like):
            return get_free_host_bytes()
        return get_free_device_bytes(_get_device(like))

    def is_on_host(self, like: object = None) -> bool:
        return _get_device(like).type == "cpu"

    def find_device(self, name: str) -> "torch.Tensor":
        import torch

        try:
            return torch.zeros(1, device=name).cpu().to(name)  # "meta" holds no values.
        except (AssertionError, ImportError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise CallError(f"cannot select device {name!r}: {reason}") from None

    def intercept_allocations(self, hook: AllocationHook) -> AbstractContextManager[object]:
        from opreg.backends.torch_memory import AllocationMode

        return AllocationMode(hook)

    def use_side_stream(self, like: object = None) -> AbstractContextManager[object]:
        from opreg.backends.torch_memory import use_side_stream

        device = _get_device(like)
        return use_side_stream(device) if device.type == "cuda" else nullcontext()

    def delay_stream(self, like: object, seconds: float, *, default: bool = False) -> bool:
        from opreg.backends.torch_memory import delay_stream

        if has_streams := (device := _get_device(like)).type == "cuda":
            delay_stream(device, seconds, default=default)
        return has_streams

    def get_write_error(self, array: "torch.Tensor") -> str | None:
        return get_self_overlap_error(array.shape, array.stride())

    def is_out_of_memory(self, error: Exception) -> bool:
        import torch

        # The CPU allocator raises a plain RuntimeError.
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        return is_typed or "can't allocate memory" in str(error)

    def make_call_hook(self, site: CallSite) -> CallHook:
        from opreg.backends.torch_hook import TorchCallHook

        return TorchCallHook(site)

    def block_gradients(
        self,
        description: str,
        inputs: Sequence[object],
        outputs: Sequence[object],
        mutated: Sequence[object],
    ) -> list[object]:
        from opreg.backends.torch_autograd import block_gradients

        return block_gradients(description, inputs, outputs, mutated)


class TorchBackend(Backend):
    def unavailable(self) -> str | None:
        return None if sys.modules.get("torch") or find_spec("torch") else TORCH_MISSING_MESSAGE


BACKEND = TorchBackend("torch", TorchArrays())
