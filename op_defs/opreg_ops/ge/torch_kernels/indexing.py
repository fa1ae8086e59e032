"""Gather and in-place scatter. Every index is checked before anything is written."""

import math

from torch import Tensor

import opreg
from opreg_ops._common.torch_dtypes import (
    run_on_bits,
    view_as_bits,
)
from opreg_ops._common.torch_indexing import (
    flatten_slice_indices,
    make_arange,
    normalize_indices,
    resolve_duplicate_updates,
    take_rows,
)


def locate_gathered_rows(
    shape: tuple[int, ...], indices: Tensor, axis: Tensor, batch_dims: int, wrap: bool
) -> tuple[Tensor, int]:
    """Return GatherV2's flat indices into the leading dims of `shape`, and the number of those."""
    axis_index = int(axis.item()) % len(shape)
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    positions = normalize_indices(indices, shape[axis_index], wrap=wrap)
    index_shape = indices.shape[:batch] + (1,) * (axis_index - batch) + indices.shape[batch:]
    starts = make_arange(math.prod(shape[:axis_index]), 0, indices) * shape[axis_index]
    starts = starts.view(shape[:axis_index] + (1,) * (indices.ndim - batch))
    return starts + positions.reshape(index_shape), axis_index + 1


@opreg.checks_values
@run_on_bits
def gather_v2(
    x: Tensor,
    indices: Tensor,
    axis: Tensor,
    *,
    batch_dims: int,
    negative_index_support: bool,
    **_: object,
) -> Tensor:
    return take_rows(
        x, *locate_gathered_rows(x.shape, indices, axis, batch_dims, negative_index_support)
    )


@opreg.checks_values
def scatter_nd_update(var: Tensor, indices: Tensor, updates: Tensor, **_: object) -> Tensor:
    indexed_shape = var.shape[: indices.shape[-1]]
    positions = flatten_slice_indices(indexed_shape, indices, wrap=False).flatten()
    if updates.numel():
        rows = view_as_bits(updates).reshape(len(positions), *var.shape[len(indexed_shape) :])
        coordinates = indices.reshape(len(positions), len(indexed_shape)).long().unbind(1)
        view_as_bits(var)[coordinates] = resolve_duplicate_updates(
            positions, rows, math.prod(indexed_shape)
        )
    return var
