"""Normalizations."""

import math

import numpy as np

from opreg.numerics.storage import NDArray
from opreg_ops._common.numpy_math import (
    ignore_float_errors,
    sum_axes,
    sum_squares,
)

_SAFE_MEAN_SQUARES = (2.0**-100, 2.0**100)


def _compute_mean_square(x: NDArray, first_axis: int) -> NDArray:
    """Average `x ** 2` over the dims from `first_axis`, keeping them with size 1."""
    width = math.prod(x.shape[first_axis:])
    rows = x.reshape(math.prod(x.shape[:first_axis]), width)
    result = sum_squares(rows) / width
    low, high = _SAFE_MEAN_SQUARES
    if result.size and not (low < result.min() and result.max() < high):
        # The squares may have overflowed or underflowed float32.
        result = sum_squares(rows.astype(np.float64)) / width
    return np.reshape(result, x.shape[:first_axis] + (1,) * (x.ndim - first_axis))


@ignore_float_errors
def rms_norm(x: NDArray, gamma: NDArray, *, epsilon: float) -> tuple[NDArray, NDArray]:
    rstd = (1 / np.sqrt(_compute_mean_square(x, x.ndim - gamma.ndim) + epsilon)).astype(
        x.dtype, copy=False
    )
    y = x * rstd
    y *= gamma
    return y, rstd


@ignore_float_errors
def add_rms_norm(
    x1: NDArray, x2: NDArray, gamma: NDArray, *, epsilon: float
) -> tuple[NDArray, NDArray, NDArray]:
    x = x1 + x2
    return *rms_norm(x, gamma, epsilon=epsilon), x


@ignore_float_errors
def layer_norm(
    x: NDArray, gamma: NDArray, beta: NDArray, *, begin_norm_axis: int, epsilon: float, **_: object
) -> tuple[NDArray, NDArray, NDArray]:
    first_axis = begin_norm_axis % x.ndim
    mean = sum_axes(x, tuple(range(first_axis, x.ndim))) / math.prod(x.shape[first_axis:])
    y = x - mean
    variance = _compute_mean_square(y, first_axis)
    y /= np.sqrt(variance + epsilon).astype(x.dtype, copy=False)
    y *= gamma
    y += beta
    return y, mean, variance
