"""Gather and in-place scatter. Every index is checked before anything is written."""

import math

import numpy as np

import opreg
from opreg.numerics.storage import NDArray
from opreg_ops._common.numpy_indexing import (
    flatten_slice_indices,
    normalize_indices,
    take_rows,
)


@opreg.checks_values
def gather_v2(
    x: NDArray,
    indices: NDArray,
    axis: NDArray,
    *,
    batch_dims: int,
    negative_index_support: bool,
    **_: object,
) -> NDArray:
    axis_index = axis.item() % x.ndim
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    positions = normalize_indices(indices, x.shape[axis_index], wrap=negative_index_support)
    if not batch and positions.ndim and x.size:
        return np.asarray(x.take(positions, axis_index, mode="wrap"))
    # One row of x for each leading position, and each of the indices of its batch.
    starts = (np.arange(math.prod(x.shape[:axis_index])) * x.shape[axis_index]).reshape(
        x.shape[:axis_index]
    )
    index_shape = indices.shape[:batch] + (1,) * (axis_index - batch) + indices.shape[batch:]
    starts = starts.reshape(starts.shape + (1,) * (indices.ndim - batch))
    return take_rows(x, starts + positions.reshape(index_shape), axis_index + 1)


@opreg.checks_values
def scatter_nd_update(var: NDArray, indices: NDArray, updates: NDArray, **_: object) -> NDArray:
    indexed_shape = var.shape[: indices.shape[-1]]
    positions = flatten_slice_indices(indexed_shape, indices, wrap=False).reshape(-1)
    rows = updates.reshape(positions.size, *var.shape[len(indexed_shape) :])
    if np.may_share_memory(var, rows):
        rows = rows.copy()
    if var.flags.c_contiguous:
        var.reshape(math.prod(indexed_shape), *rows.shape[1:])[positions] = rows
    else:
        var[np.unravel_index(positions, indexed_shape)] = rows
    return var
