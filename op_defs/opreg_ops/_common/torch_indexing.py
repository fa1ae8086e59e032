"""Bounds checks and flat indices for the torch gathers and scatters.

Indices are checked before use, because one that is out of range triggers a device assertion.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import opreg
from opreg.runtime.torch_state import is_capturing
from opreg_ops._common.torch_dtypes import assert_on_device


def normalize_indices(
    indices: Tensor, size: int, name: str = "indices", wrap: bool = True
) -> Tensor:
    """Return `indices` as int64 values in [0, size), or raise CallError."""
    positions = indices.long()
    if not positions.numel():
        return positions
    if is_capturing():
        lowest = -size if wrap and indices.dtype.is_signed else 0
        assert_on_device((positions >= lowest) & (positions < size), f"{name} is out of range")
        return positions + (positions < 0) * size
    low, high = torch.stack(positions.aminmax()).tolist()
    # A uint64 index that is negative as int64 is at least 2**63.
    if high >= size or low < (-size if wrap and indices.dtype.is_signed else 0):
        invalid = high if high >= size else low if indices.dtype.is_signed else low + 2**64
        raise opreg.CallError(f"{name} has {invalid}, which is out of range for size {size}")
    return positions if low >= 0 else positions + (positions < 0) * size


def make_arange(size: int, trailing_rank: int, like: Tensor) -> Tensor:
    """Return `arange(size)` with `trailing_rank` more dims of size 1, on the device of `like`."""
    return torch.arange(size, device=like.device).view((size,) + (1,) * trailing_rank)


def flatten_slice_indices(shape: Sequence[int], indices: Tensor, wrap: bool = True) -> Tensor:
    """Convert each tuple along the last axis of `indices` to a flat index into `shape`."""
    positions = torch.zeros(indices.shape[:-1], dtype=torch.int64, device=indices.device)
    for dim, size in enumerate(shape):
        positions = positions * size + normalize_indices(
            indices[..., dim], size, f"indices[..., {dim}]", wrap
        )
    return positions


def flatten_element_indices(shape: Sequence[int], indices: Tensor, axis: int) -> Tensor:
    """Convert each index along `axis`, with its own other coordinates, to a flat index."""
    axis_indices = normalize_indices(indices, shape[axis])
    positions = torch.zeros_like(axis_indices)
    for dim, size in enumerate(shape):
        coordinates = make_arange(indices.shape[dim], len(shape) - dim - 1, indices)
        positions = positions * size + (axis_indices if dim == axis % len(shape) else coordinates)
    return positions


def flatten_coordinates(data: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Broadcast one index tensor for each dim of `data` to flat indices."""
    positions = torch.zeros((), dtype=torch.int64, device=data.device)
    for dim, (index, size) in enumerate(zip(indices, data.shape, strict=True)):
        positions = positions * size + normalize_indices(index, size, f"indices[{dim}]")
    return positions


def take_rows(data: Tensor, positions: Tensor, leading_rank: int) -> Tensor:
    """Gather slices by in-range flat indices into the first `leading_rank` dims of `data`."""
    rows = data.reshape(math.prod(data.shape[:leading_rank]), *data.shape[leading_rank:])
    return rows.index_select(0, positions.flatten()).view(positions.shape + rows.shape[1:])


def resolve_duplicate_updates(positions: Tensor, rows: Tensor, count: int) -> Tensor:
    """Replace each row by the last row with its position, so that write order is irrelevant."""
    order = make_arange(len(positions), 0, positions)
    last = order.new_empty(count).scatter_reduce_(0, positions, order, "amax", include_self=False)
    return rows[last[positions]]
