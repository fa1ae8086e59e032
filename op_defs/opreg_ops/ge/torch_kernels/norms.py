"""Normalizations."""

from torch import Tensor

from opreg_ops._common.torch_dtypes import widen_tensor


def _compute_mean_square(x: Tensor, first_axis: int) -> Tensor:
    """Average `x ** 2` in float64, where the squares neither overflow nor underflow."""
    return x.double().square().mean(tuple(range(first_axis, x.ndim)), keepdim=True)


def compute_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the `y` and `rstd` of RmsNorm in float32, before rounding to the output dtype."""
    rstd = (_compute_mean_square(x, x.ndim - gamma.ndim) + epsilon).rsqrt().float()
    return x * rstd * widen_tensor(gamma), rstd


def rms_norm(x: Tensor, gamma: Tensor, *, epsilon: float) -> tuple[Tensor, Tensor]:
    y, rstd = compute_rms_norm(widen_tensor(x), gamma, epsilon)
    return y.to(x.dtype), rstd


def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, *, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    x = widen_tensor(x1) + widen_tensor(x2)
    y, rstd = compute_rms_norm(x, gamma, epsilon)
    return y.to(x1.dtype), rstd, x.to(x1.dtype)


def compute_moments(values: Tensor, first_axis: int) -> tuple[Tensor, Tensor]:
    """Return the mean, and the variance in float64, over the dims from `first_axis`."""
    mean = values.mean(tuple(range(first_axis, values.ndim)), keepdim=True)
    return mean, _compute_mean_square(values - mean, first_axis)


def layer_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, *, begin_norm_axis: int, epsilon: float, **_: object
) -> tuple[Tensor, Tensor, Tensor]:
    values = widen_tensor(x)
    mean, variance = compute_moments(values, begin_norm_axis % x.ndim)
    normalized = (values - mean) / (variance + epsilon).sqrt().float()
    y = normalized * widen_tensor(gamma) + widen_tensor(beta)
    return y.to(x.dtype), mean.to(gamma.dtype), variance.to(gamma.dtype)
