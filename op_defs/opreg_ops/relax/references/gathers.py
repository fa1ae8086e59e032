"""Ops that read by index."""

import math

import numpy as np

import opreg
from opreg.numerics.storage import NDArray
from opreg_ops._common.numpy_indexing import (
    flatten_element_indices,
    flatten_slice_indices,
    take_rows,
)

_MIN_SLICE_COPY_SIZE = 128  # Elements per sequence above which slicing beats indexing.


@opreg.checks_values
def gather_elements(data: NDArray, indices: NDArray, *, axis: int) -> NDArray:
    return take_rows(data, flatten_element_indices(data.shape, indices, axis), data.ndim)


@opreg.checks_values
def gather_nd(data: NDArray, indices: NDArray, *, batch_dims: int) -> NDArray:
    leading_rank = batch_dims + indices.shape[-1]
    positions = flatten_slice_indices(data.shape[batch_dims:leading_rank], indices)
    if batch_dims:
        batch = data.shape[:batch_dims]
        starts = np.arange(math.prod(batch)) * math.prod(data.shape[batch_dims:leading_rank])
        positions = positions + starts.reshape(batch + (1,) * (positions.ndim - batch_dims))
    return take_rows(data, positions, leading_rank)


def reverse_sequence(
    data: NDArray, seq_lengths: NDArray, *, seq_axis: int, batch_axis: int
) -> NDArray:
    if data.size > _MIN_SLICE_COPY_SIZE * seq_lengths.size:
        result = data.copy()
        source, target = (
            np.moveaxis(array, (batch_axis, seq_axis), (0, 1)) for array in (data, result)
        )
        for batch, length in enumerate(seq_lengths.tolist()):
            if length > 1:
                target[batch, :length] = source[batch, length - 1 :: -1]
        return result
    steps = np.arange(data.shape[seq_axis])
    lengths = np.minimum(seq_lengths, steps.size)[:, None]
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    sources += (np.arange(lengths.size) * steps.size)[:, None]
    if (batch_axis % data.ndim, seq_axis % data.ndim) == (0, 1):
        return take_rows(data, sources, 2)
    axes = (batch_axis, seq_axis)
    return np.moveaxis(take_rows(np.moveaxis(data, axes, (0, 1)), sources, 2), (0, 1), axes).copy()
