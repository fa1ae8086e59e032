"""Queries torch's global state. Nothing here imports torch: until then, no such state exists."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opreg.device.tensors import move_like, read_values
from opreg.model.dims import UNKNOWN
from opreg.model.ir_types import Opaque
from opreg.numerics.formatted import Formatted, get_storage
from opreg.numerics.storage import NDArray
from opreg.support.arguments import flatten_arguments

_modules = sys.modules


def is_capturing() -> bool:
    """Return whether the current stream is capturing a CUDA graph.

    Device tensors have no values during capture, and waiting for the device invalidates it.
    """
    torch = _modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    return bool(torch.cuda.is_current_stream_capturing())


def is_being_captured(tensor: object) -> bool:
    """Return whether `tensor` is on a CUDA device, and so has no values during this capture."""
    return getattr(get_storage(tensor), "is_cuda", False) and is_capturing()


def read_available_values(tensor: object) -> Any:
    """Return `read_values(tensor)`, or UNKNOWN for a torch tensor that has none to read now."""
    if type(tensor) is not np.ndarray and (is_being_captured(tensor) or needs_dispatcher([tensor])):
        return UNKNOWN
    return read_values(tensor)


def move_literal(array: NDArray, peers: Sequence[object], is_read_by_rules: bool) -> object:
    """Move a number argument to the device of `peers`. A capture cannot copy from the host."""
    like = next(map(get_storage, filter(is_being_captured, peers)), None)
    if like is None:
        return move_like(array, peers)
    host_tensor = move_like(array, [like.new_empty(0, device="cpu")])
    if is_read_by_rules:
        return host_tensor
    return like.new_empty((), dtype=host_tensor.dtype).fill_(host_tensor.item())


def needs_dispatcher(inputs: Iterable[object]) -> bool:
    """Return whether torch traces or transforms this call, so that no kernel can run on it."""
    torch = _modules.get("torch")
    if torch is None:
        return False
    items = flatten_arguments(inputs)
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    if not tensors or any(isinstance(item, Formatted | Opaque) for item in items):
        return False
    native, plain_dispatch = torch._C, torch.Tensor.__torch_dispatch__  # noqa: SLF001
    mode_keys = native._TorchDispatchModeKey  # noqa: SLF001
    return bool(
        any(t.is_meta or type(t).__torch_dispatch__ is not plain_dispatch for t in tensors)
        or native._are_functorch_transforms_active()  # noqa: SLF001
        or native._get_dispatch_mode(mode_keys.FAKE)  # noqa: SLF001
        or native._get_dispatch_mode(mode_keys.PROXY)  # noqa: SLF001
    )
