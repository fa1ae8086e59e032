"""Elementwise arithmetic, casts and sums."""

from collections.abc import Callable

import torch
from torch import Tensor

import opreg
from opreg.model.dtypes import DTYPE_BY_CODE
from opreg_ops._common.output_types import get_dtype
from opreg_ops._common.torch_dtypes import cast_tensor, widen_tensor
from opreg_ops._common.torch_formats import TensorOrFormatted, from_logical, to_logical


def apply_promoted(function: Callable[[Tensor, Tensor], Tensor], x1: Tensor, x2: Tensor) -> Tensor:
    """Apply `function` in the widened common dtype of `x1` and `x2`."""
    left, right = widen_tensor(x1), widen_tensor(x2)
    # Promote explicitly: torch's operators ignore the width of a rank-0 operand.
    promoted = torch.promote_types(left.dtype, right.dtype)
    return function(left.to(promoted), right.to(promoted))


def add(x1: Tensor, x2: Tensor, *, output_types: opreg.TensorType) -> Tensor:
    return cast_tensor(apply_promoted(torch.add, x1, x2), get_dtype(output_types))


def mul(x1: Tensor, x2: Tensor, *, output_types: opreg.TensorType) -> Tensor:
    return cast_tensor(apply_promoted(torch.mul, x1, x2), get_dtype(output_types))


def cast(
    x: TensorOrFormatted, *, dst_type: int, output_types: opreg.TensorType
) -> TensorOrFormatted:
    return from_logical(cast_tensor(to_logical(x), DTYPE_BY_CODE[dst_type]), output_types.format)


def get_summed_axes(rank: int, axes: Tensor, noop_with_empty_axes: bool) -> list[int]:
    """Return the axes that ReduceSum sums over, counted from the front."""
    if not rank or (not axes.numel() and noop_with_empty_axes):
        return []
    return [axis % rank for axis in axes.flatten().tolist()] or list(range(rank))


def reduce_sum(
    x: Tensor,
    axes: Tensor,
    *,
    keep_dims: bool,
    noop_with_empty_axes: bool,
    output_types: opreg.TensorType,
) -> Tensor:
    if not (summed := get_summed_axes(x.ndim, axes, noop_with_empty_axes)):
        return x
    return cast_tensor(widen_tensor(x).sum(summed, keepdim=keep_dims), get_dtype(output_types))
