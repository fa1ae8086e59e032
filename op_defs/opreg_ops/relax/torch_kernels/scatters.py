"""Ops that write by index. Every index is checked before anything is written."""

import torch
from torch import Tensor

import opreg
from opreg.model.dtypes import get_dtype_name
from opreg.runtime.torch_state import is_capturing
from opreg_ops._common.torch_dtypes import cast_tensor, view_as_bits, view_as_dtype, widen_tensor
from opreg_ops._common.torch_indexing import (
    flatten_coordinates,
    flatten_element_indices,
    flatten_slice_indices,
    make_arange,
    resolve_duplicate_updates,
)
from opreg_ops.relax.references.scatters import MAX_FLOAT32_UPDATES

_REDUCTIONS = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}
_SIGN_BIT = -(2**63)


def _scatter_rows(data: Tensor, positions: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if not updates.numel():
        return data
    positions = positions.flatten()
    width = updates.numel() // len(positions)
    if reduction == "update":
        result = view_as_bits(data).clone(memory_format=torch.contiguous_format)
        rows = result.view(-1, width)
        rows[positions] = resolve_duplicate_updates(
            positions, view_as_bits(updates).reshape(-1, width), len(rows)
        )
        return view_as_dtype(result, data.dtype)
    needs_float64 = (
        reduction in ("add", "mul")
        and (data.is_floating_point() or data.is_complex())
        and len(positions) > MAX_FLOAT32_UPDATES
        and (is_capturing() or int(positions.bincount().max()) > MAX_FLOAT32_UPDATES)
    )
    positions = (positions[:, None] * width + make_arange(width, 0, positions)).flatten()
    initial, addends = widen_tensor(data).flatten(), widen_tensor(updates).flatten()
    if needs_float64:
        accumulator = torch.promote_types(initial.dtype, torch.float64)
        initial, addends = initial.to(accumulator), addends.to(accumulator)
    if reduction == "mean":
        reduced = _average_elements(initial, positions, addends, data.dtype == torch.uint64)
    elif data.dtype == torch.uint64 and reduction in ("min", "max"):
        reduced = (
            _reduce_elements(initial ^ _SIGN_BIT, positions, addends ^ _SIGN_BIT, reduction)
            ^ _SIGN_BIT
        )
    else:
        reduced = _reduce_elements(initial, positions, addends, reduction)
    return cast_tensor(reduced.view(data.shape), get_dtype_name(data.dtype))


def _reduce_elements(initial: Tensor, positions: Tensor, addends: Tensor, reduction: str) -> Tensor:
    if initial.dtype == torch.bool:
        logical_reduction = "max" if reduction in ("add", "max") else "min"
        return _reduce_elements(initial.byte(), positions, addends.byte(), logical_reduction).bool()
    return initial.scatter_reduce(0, positions, addends, _REDUCTIONS[reduction])


def _average_elements(
    initial: Tensor, positions: Tensor, addends: Tensor, is_uint64: bool
) -> Tensor:
    counts = positions.new_ones(len(initial)).index_add_(0, positions, torch.ones_like(positions))
    if initial.is_floating_point() or initial.is_complex():
        accumulator = torch.promote_types(initial.dtype, torch.float64)
        sums = _reduce_elements(initial.to(accumulator), positions, addends.to(accumulator), "add")
        return torch.where(counts > 1, sums / counts, initial).to(initial.dtype)
    # The high and low 32 bits are summed separately to avoid overflow.
    initial, addends, mask = initial.long(), addends.long(), 0xFFFFFFFF if is_uint64 else -1
    high = _reduce_elements(initial >> 32 & mask, positions, addends >> 32 & mask, "add")
    low = _reduce_elements(initial & 0xFFFFFFFF, positions, addends & 0xFFFFFFFF, "add")
    return (high // counts << 32) + ((high % counts << 32) + low) // counts


@opreg.checks_values
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str
) -> Tensor:
    positions = flatten_element_indices(data.shape, indices, axis)
    return _scatter_rows(data, positions, updates, reduction)


@opreg.checks_values
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    positions = flatten_slice_indices(data.shape[: indices.shape[-1]], indices)
    return _scatter_rows(data, positions, updates, reduction)


@opreg.checks_values
def index_put(
    data: Tensor, indices: tuple[Tensor, ...], values: Tensor, *, accumulate: bool
) -> Tensor:
    positions = flatten_coordinates(data, indices)
    return _scatter_rows(
        data, positions, values.expand(positions.shape), "add" if accumulate else "update"
    )


def view_slice(tensor: Tensor, start: Tensor, end: Tensor, step: Tensor, axis: int) -> Tensor:
    """Return the view `start:end:step` along `axis`."""
    size = tensor.shape[axis]
    bounds = slice(start.item(), end.item(), min(step.item(), size + 1)).indices(size)
    return tensor.movedim(axis, 0)[slice(*bounds)].movedim(0, axis)


def slice_scatter(
    input_tensor: Tensor, src: Tensor, start: Tensor, end: Tensor, step: Tensor, *, axis: int
) -> Tensor:
    result = view_as_bits(input_tensor).clone()
    view_slice(result, start, end, step, axis).copy_(view_as_bits(src))
    return view_as_dtype(result, src.dtype)


def make_one_hot_mask(indices: Tensor, depth: int, axis: int) -> Tensor:
    axis %= indices.ndim + 1
    return indices.long().unsqueeze(axis) == make_arange(depth, indices.ndim - axis, indices)


def one_hot(
    indices: Tensor, on_value: Tensor, off_value: Tensor, *, depth: int, axis: int
) -> Tensor:
    hits = make_one_hot_mask(indices, depth, axis)
    return view_as_dtype(
        torch.where(hits, view_as_bits(on_value), view_as_bits(off_value)), on_value.dtype
    )
