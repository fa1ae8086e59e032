"""torch's allocations and CUDA streams, as conformance tests control them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey, _dispatch_keys, _dispatch_keyset_full_after
from torch.utils._python_dispatch import TorchDispatchMode

from opreg.device.arrays import AllocationHook
from opreg.support.arguments import flatten_arguments
from opreg.support.errors import BackendError

_UNINITIALIZED = ["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"]
_UNINITIALIZED += ["new_empty_strided"]
_INITIALIZED = ["zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full"]
_INITIALIZED += ["ones", "ones_like", "new_ones"]
_INITIALIZES = {
    getattr(torch.ops.aten, name).default: name in _INITIALIZED
    for name in _UNINITIALIZED[1:] + _INITIALIZED
} | {torch.ops.aten.empty.memory_format: False}
_RESIZES = (torch.ops.aten.resize_.default, torch.ops.aten.resize_as_.default)
_BUILTIN_NAMESPACES = frozenset(["aten", "prim", "prims", "c10d", "_c10d_functional", "profiler"])
_KEYS_AFTER_PYTHON = _dispatch_keyset_full_after(DispatchKey.Python)
_CLOCK_HERTZ = 2e9  # About the clock rate of a GPU. Delays need not be exact.


class AllocationMode(TorchDispatchMode):
    """Passes the tensors from `torch.empty` and its kin through a hook, also inside custom ops."""

    supports_higher_order_operators = True

    def __init__(self, hook: AllocationHook) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hook = hook
        self._replaced_addresses: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # False would make torch.compile run a kernel eagerly.

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if (initializes := _INITIALIZES.get(func)) is not None:
            return self._replace_tensor(func(*args, **kwargs), initializes)
        if func in _RESIZES and args[0].data_ptr() in self._replaced_addresses:
            args[0].set_(args[0].clone())  # A guarded storage cannot grow.
        elif func.namespace not in _BUILTIN_NAMESPACES and not types:
            return self._run_custom_op(func, args, kwargs)
        return func(*args, **kwargs)

    def _run_custom_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Keep the mode active in the op's implementation, where torch would suspend it."""
        tensors = [item for item in flatten_arguments(args) if isinstance(item, torch.Tensor)]
        if not tensors or not isinstance(op, torch._ops.OpOverload):  # noqa: SLF001
            return op(*args, **kwargs)
        keys = _dispatch_keys(tensors[0])
        for tensor in tensors[1:]:
            keys = keys | _dispatch_keys(tensor)
        with self:
            return op.redispatch(keys & _KEYS_AFTER_PYTHON, *args, **kwargs)

    def _replace_tensor(self, tensor: torch.Tensor, is_initialized: bool) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        # An empty tensor is the usual `out=` argument, which an op resizes.
        if not is_plain or tensor.is_meta or tensor.is_nested or not tensor.numel():
            return tensor
        if torch.cuda.is_initialized() and (  # type: ignore[no-untyped-call]
            torch.cuda.is_current_stream_capturing() or tensor.is_pinned()
        ):
            return tensor
        view: torch.Tensor = self._hook(tensor, is_initialized)
        if view is tensor:
            return tensor
        self._replaced_addresses.add(view.data_ptr())
        # A kernel may rely on the storage offset of a new tensor, which is 0.
        storage = view.untyped_storage()[view.storage_offset() * view.itemsize :]
        tensor.set_(storage, 0, view.shape, view.stride())
        return tensor


def get_free_device_bytes(device: torch.device) -> int:
    """Return what torch could still allocate on a CUDA device, or 0 for another device."""
    if device.type != "cuda":
        return 0
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for each device: the allocator caches memory separately for each."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextmanager
def use_side_stream(device: torch.device) -> Iterator[None]:
    """Select a stream that does not synchronise with the default one; wait for both at the end."""
    stream = _get_side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:  # CUDA reports a kernel's fault at the next synchronisation.
        raise BackendError(f"the device failed: {error}") from error


def delay_stream(device: torch.device, seconds: float, *, default: bool) -> None:
    """Enqueue a busy wait on the current stream of `device`, or on its default stream."""
    get_stream = torch.cuda.default_stream if default else torch.cuda.current_stream
    with torch.cuda.stream(get_stream(device)):
        torch.cuda._sleep(int(seconds * _CLOCK_HERTZ))  # type: ignore[no-untyped-call]  # noqa: SLF001
