"""The adjoints of casts, broadcasts, gathers and scatters, which the backward functions share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opreg.model.dtypes import get_dtype_name
from opreg_ops._common.torch_dtypes import cast_tensor, widen_tensor
from opreg_ops._common.torch_formats import TensorOrFormatted
from opreg_ops._common.torch_indexing import make_arange, resolve_duplicate_updates

type Shape = tuple[int, ...]
type Gradients = dict[str, TensorOrFormatted | Sequence[Tensor] | None]
"""By input name. None is a gradient of zero, or one that is not needed."""


def cast_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to an input's `dtype`. A real input gets the real part."""
    if gradient.is_complex() == dtype.is_complex and dtype != torch.complex32:
        return gradient.to(dtype)
    return cast_tensor(gradient, get_dtype_name(dtype))


def reduce_gradient(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Sum over the dims along which an input of `shape` was broadcast, and round to its `dtype`."""
    if gradient.shape != tuple(shape):
        gradient = widen_tensor(gradient).sum_to_size(tuple(shape))
    return cast_gradient(gradient, dtype)


def add_rows(gradient: Tensor, positions: Tensor, shape: Shape, leading_rank: int) -> Tensor:
    """Return the gradient of `take_rows(data, positions, leading_rank)` for `data` of `shape`."""
    positions, row_shape = positions.flatten(), shape[leading_rank:]
    rows = widen_tensor(gradient).reshape(len(positions), *row_shape)
    sums = rows.new_zeros(math.prod(shape[:leading_rank]), *row_shape)
    # Each of the two is deterministic only on the device for which it is used.
    if sums.is_cpu:
        sums.index_add_(0, positions, rows)
    else:
        sums.index_put_((positions,), rows, accumulate=True)
    return cast_gradient(sums.view(shape), gradient.dtype)


def split_overwritten_gradient(
    gradient: Tensor, positions: Tensor, updates_shape: Shape
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the data and of the updates of a scatter that replaces rows.

    Of several updates to one of the flat row `positions`, only the last has a gradient.
    """
    if not math.prod(updates_shape):
        return gradient, gradient.new_zeros(updates_shape)
    positions = positions.flatten()
    rows = widen_tensor(gradient).reshape(-1, math.prod(updates_shape) // len(positions))
    order = make_arange(len(positions), 0, positions)
    is_last = resolve_duplicate_updates(positions, order, len(rows)) == order
    grad_updates = torch.where(is_last[:, None], rows[positions], 0).view(updates_shape)
    grad_data = rows.index_fill(0, positions, 0).reshape(gradient.shape)
    return cast_gradient(grad_data, gradient.dtype), cast_gradient(grad_updates, gradient.dtype)
