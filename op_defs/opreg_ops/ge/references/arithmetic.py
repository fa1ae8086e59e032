"""Elementwise arithmetic, casts and sums."""

import numpy as np

import opreg
from opreg.model.dtypes import DTYPE_BY_CODE
from opreg.numerics.storage import NDArray
from opreg_ops._common.numpy_math import ignore_float_errors, sum_axes


@ignore_float_errors
def add(x1: NDArray, x2: NDArray) -> NDArray:
    return np.asarray(np.add(x1, x2))


@ignore_float_errors
def mul(x1: NDArray, x2: NDArray) -> NDArray:
    return np.asarray(np.multiply(x1, x2))


def cast(x: NDArray, *, dst_type: int) -> NDArray:
    return opreg.cast(x, DTYPE_BY_CODE[dst_type])


@ignore_float_errors
def reduce_sum(
    x: NDArray, axes: NDArray, *, keep_dims: bool, noop_with_empty_axes: bool
) -> NDArray:
    if not x.ndim:
        return x.copy()
    summed = axes.reshape(-1).tolist() if axes.size or noop_with_empty_axes else range(x.ndim)
    return sum_axes(x, tuple(summed), keep_dims)
