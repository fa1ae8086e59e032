"""The ccl collectives on torch tensors.

Tensors stay on their device if the engine has a process group for it, such as NCCL for CUDA.
Otherwise they go through the reference on the host, which does not copy a CPU tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import opreg
from opreg.backends.torch import TorchArrays
from opreg.comm.channel import Ranks
from opreg.numerics.storage import NDArray
from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops.ccl.references import collectives as reference
from opreg_ops.ccl.references.collectives import get_participants

_ARRAYS = TorchArrays()
_REDUCE_OP_NAMES = {"sum": "SUM", "avg": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_REDUCIBLE_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
}


def _run_on_host(function: Callable[..., NDArray], x: Tensor, **attrs: object) -> Tensor:
    result: Tensor = _ARRAYS.from_host(function(_ARRAYS.to_host(x), **attrs), x)
    return result


def _find_process_group(members: Ranks, x: Tensor, call: str) -> Any:
    """Return the process group for the device of `x`, or None. Check that all members agree."""
    communicator = opreg.communicator()
    group = communicator.channel.get_device_group(members, x.device) if x.numel() else None
    if group is not None:
        description = f"{_ARRAYS.dtype_name(x.dtype)}{list(x.shape)} on {x.device.type}"
        communicator.barrier(members, call=f"ccl.{call} of {description}")
    return group


def _copy_contiguous(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _view_as_bytes(x: Tensor) -> Tensor:
    """Flatten `x` to uint8, which every library supports. A contiguous `x` is not copied."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous().as_strided([x.numel()], [1])
    return flat.view(torch.uint8)


def _gather_stacked(group: Any, x: Tensor) -> Tensor:
    result = x.new_empty((group.size(), *x.shape))
    group.allgather([list(_view_as_bytes(result).chunk(group.size()))], [_view_as_bytes(x)]).wait()
    return result


def allreduce(x: Tensor, *, op_type: str, in_group: bool) -> Tensor:
    call = f"allreduce({op_type=}, {in_group=})"
    group = (
        _find_process_group(get_participants(in_group), x, call)
        if x.dtype in _REDUCIBLE_DTYPES
        else None
    )
    if group is None:
        return _run_on_host(reference.allreduce, x, op_type=op_type, in_group=in_group)
    if (
        op_type in ("min", "max") and x.is_floating_point()
    ):  # The library's min and max may drop NaN.
        return (torch.amin if op_type == "min" else torch.amax)(_gather_stacked(group, x), 0)
    result = _copy_contiguous(widen_tensor(x))
    group.allreduce(
        [result.view(-1)], getattr(torch.distributed.ReduceOp, _REDUCE_OP_NAMES[op_type])
    ).wait()
    return (result / group.size() if op_type == "avg" else result).to(x.dtype)


def allgather(x: Tensor, *, num_workers: int, in_group: bool) -> Tensor:
    group = _find_process_group(
        get_participants(in_group, num_workers), x, f"allgather({in_group=})"
    )
    if group is None:
        return _run_on_host(reference.allgather, x, num_workers=num_workers, in_group=in_group)
    return _gather_stacked(group, x).flatten(0, 1)


def scatter_from_worker0(x: Tensor, *, num_workers: int, axis: int) -> Tensor:
    call = f"scatter_from_worker0(axis={axis % x.ndim})"
    group = _find_process_group(get_participants(num_workers=num_workers), x, call)
    if group is None:
        return _run_on_host(reference.scatter_from_worker0, x, num_workers=num_workers, axis=axis)
    chunks = x.chunk(num_workers, axis)
    result = x.new_empty(chunks[0].shape)
    scatter_lists = [[_view_as_bytes(chunk) for chunk in chunks]] if group.rank() == 0 else []
    options = torch.distributed.distributed_c10d.ScatterOptions()
    options.rootRank = 0
    group.scatter([_view_as_bytes(result)], scatter_lists, options).wait()
    return result


def broadcast_from_worker0(x: Tensor) -> Tensor:
    group = _find_process_group(get_participants(), x, "broadcast_from_worker0()")
    if group is None:
        return _run_on_host(reference.broadcast_from_worker0, x)
    result = _copy_contiguous(x)
    group.broadcast(_view_as_bytes(result), 0).wait()
    return result
