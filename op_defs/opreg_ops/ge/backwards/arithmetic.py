"""Elementwise arithmetic, casts and sums."""

import torch
from torch import Tensor

from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_formats import TensorOrFormatted, from_logical, get_format, to_logical
from opreg_ops._common.torch_gradients import Gradients, Shape, cast_gradient, reduce_gradient
from opreg_ops.ge.torch_kernels.arithmetic import apply_promoted, get_summed_axes


def add(
    grad_y: Tensor,
    x1_shape: Shape,
    x1_dtype: torch.dtype,
    x2_shape: Shape,
    x2_dtype: torch.dtype,
    needs_grad: frozenset[str],
) -> Gradients:
    types = {"x1": (x1_shape, x1_dtype), "x2": (x2_shape, x2_dtype)}
    return {name: reduce_gradient(grad_y, *types[name]) for name in needs_grad}


def mul(grad_y: Tensor, x1: Tensor, x2: Tensor, needs_grad: frozenset[str]) -> Gradients:
    return {
        name: reduce_gradient(
            apply_promoted(torch.mul, grad_y, widen_tensor(other).conj()), own.shape, own.dtype
        )
        for name, own, other in (("x1", x1, x2), ("x2", x2, x1))
        if name in needs_grad
    }


def cast(grad_y: TensorOrFormatted | None, x_dtype: torch.dtype) -> Gradients:
    if grad_y is None:
        return {"x": None}
    return {"x": from_logical(cast_gradient(to_logical(grad_y), x_dtype), get_format(grad_y))}


def reduce_sum(
    grad_y: Tensor, x_shape: Shape, axes: Tensor, *, noop_with_empty_axes: bool
) -> Gradients:
    summed = get_summed_axes(len(x_shape), axes, noop_with_empty_axes)
    kept_shape = [1 if axis in summed else size for axis, size in enumerate(x_shape)]
    return {"x": grad_y.reshape(kept_shape).expand(x_shape)}
