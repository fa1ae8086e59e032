"""Normalizations."""

import math

from torch import Tensor

from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_gradients import Gradients, reduce_gradient
from opreg_ops.ge.torch_kernels.norms import compute_moments


def compute_rms_norm_gradients(
    grad_y: Tensor, grad_rstd: Tensor | float, x: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradient of the float32 `x` in float32, and that of `gamma` in its own dtype."""
    axes, count = tuple(range(-gamma.ndim, 0)), max(gamma.numel(), 1)
    gradient, normalized = widen_tensor(grad_y), x * rstd
    grad_normalized = gradient * gamma
    projection = (grad_normalized * normalized).sum(axes, keepdim=True) + grad_rstd * rstd
    grad_x = (grad_normalized - normalized * (projection / count)) * rstd
    return grad_x, reduce_gradient(gradient * normalized, gamma.shape, gamma.dtype)


def rms_norm(
    grad_y: Tensor, grad_rstd: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor
) -> Gradients:
    grad_x, grad_gamma = compute_rms_norm_gradients(grad_y, grad_rstd, widen_tensor(x), gamma, rstd)
    return {"x": grad_x.to(x.dtype), "gamma": grad_gamma}


def add_rms_norm(
    grad_y: Tensor,
    grad_rstd: Tensor,
    grad_x: Tensor,
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    rstd: Tensor,
) -> Gradients:
    x = widen_tensor(x1) + x2  # The output `x` is rounded, and may have overflowed.
    grad_sum, grad_gamma = compute_rms_norm_gradients(grad_y, grad_rstd, x, gamma, rstd)
    grad_sum = (grad_sum + grad_x).to(x1.dtype)
    return {"x1": grad_sum, "x2": grad_sum, "gamma": grad_gamma}


def layer_norm(
    grad_y: Tensor,
    grad_mean: Tensor,
    grad_variance: Tensor,
    x: Tensor,
    gamma: Tensor,
    *,
    begin_norm_axis: int,
    epsilon: float,
) -> Gradients:
    first_axis, values = begin_norm_axis % x.ndim, widen_tensor(x)
    axes, count = tuple(range(first_axis, x.ndim)), max(math.prod(x.shape[first_axis:]), 1)
    mean, variance = compute_moments(values, first_axis)
    centered, rstd = values - mean, (variance + epsilon).rsqrt().float()
    gradient, normalized = widen_tensor(grad_y), centered * rstd
    grad_normalized = gradient * gamma
    projection = (grad_normalized * normalized).mean(axes, keepdim=True)
    grad_x = (
        grad_normalized - grad_normalized.mean(axes, keepdim=True) - normalized * projection
    ) * rstd + (grad_mean + 2 * centered * grad_variance) / count
    return {
        "x": grad_x.to(x.dtype),
        "gamma": reduce_gradient(gradient * normalized, gamma.shape, gamma.dtype),
        "beta": reduce_gradient(gradient, gamma.shape, gamma.dtype),
    }
