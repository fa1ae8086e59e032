"""Ops that read by index."""

import math

import torch
from torch import Tensor

import opreg
from opreg_ops._common.torch_dtypes import (
    run_on_bits,
)
from opreg_ops._common.torch_indexing import (
    flatten_slice_indices,
    make_arange,
    normalize_indices,
    take_rows,
)


@opreg.checks_values
@run_on_bits
def gather_elements(data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return data.gather(axis, normalize_indices(indices, data.shape[axis]))


def locate_gathered_rows(
    shape: tuple[int, ...], indices: Tensor, batch_dims: int
) -> tuple[Tensor, int]:
    """Return gather_nd's flat indices into the leading dims of `shape`, and the number of those."""
    leading_rank, batch = batch_dims + indices.shape[-1], shape[:batch_dims]
    positions = flatten_slice_indices(shape[batch_dims:leading_rank], indices)
    starts = make_arange(math.prod(batch), 0, indices) * math.prod(shape[batch_dims:leading_rank])
    return positions + starts.view(batch + (1,) * (positions.ndim - batch_dims)), leading_rank


@opreg.checks_values
@run_on_bits
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    return take_rows(data, *locate_gathered_rows(data.shape, indices, batch_dims))


@run_on_bits
def reverse_sequence(
    data: Tensor, seq_lengths: Tensor, *, seq_axis: int, batch_axis: int
) -> Tensor:
    steps = make_arange(data.shape[seq_axis], 0, data)
    lengths = seq_lengths.long().clamp(0, len(steps))[:, None]
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    sources += make_arange(len(lengths), 1, data) * len(steps)
    axes = (batch_axis, seq_axis)
    return take_rows(data.movedim(axes, (0, 1)), sources, 2).movedim((0, 1), axes)
