"""Activations and position embeddings."""

import math
from collections.abc import Sequence

import numpy as np

from opreg.numerics.storage import NDArray
from opreg_ops._common.numpy_math import (
    ignore_float_errors,
    sum_axes,
)


def _multiply_by_sigmoid(value: NDArray, negated_logit: NDArray) -> NDArray:
    """Return `value * sigmoid(logit)`, overwriting `negated_logit`."""
    result = np.asarray(negated_logit)
    np.exp(result, out=result)
    result += 1
    return np.divide(value, result, out=result)


@ignore_float_errors
def gelu(x: NDArray) -> NDArray:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision where x is negative.
    scale = -2 * math.sqrt(2 / math.pi)
    logit = x * x
    logit *= 0.044715 * scale
    logit += scale
    logit *= x
    return _multiply_by_sigmoid(x, logit)


@ignore_float_errors
def swi_glu(x: NDArray, *, dim: int) -> NDArray:
    leading_slices, half = (slice(None),) * (dim % x.ndim), x.shape[dim] // 2
    gate = x[(*leading_slices, slice(half))]
    result = _multiply_by_sigmoid(gate, -gate)
    result *= x[(*leading_slices, slice(half, None))]
    return result


@ignore_float_errors
def sigmoid(x: NDArray) -> NDArray:
    return _multiply_by_sigmoid(np.ones((), x.dtype), -x)


@ignore_float_errors
def softmax_v2(x: NDArray, *, axes: Sequence[int], **_: object) -> NDArray:
    result: NDArray = x - np.maximum.reduce(x, tuple(axes), keepdims=True, initial=-np.inf)
    np.exp(result, out=result)
    result /= sum_axes(result, tuple(axes))
    return result


@ignore_float_errors
def rotary_position_embedding(x: NDArray, cos: NDArray, sin: NDArray, *, mode: int) -> NDArray:
    width = x.shape[-1]
    if mode == 3:
        x = np.concatenate([x[..., 0::2], x[..., 1::2]], -1)
    # View the last dim as (blocks, 2, run_length); elements pair up across the middle axis.
    run_length = {1: 1, 2: width // 4}.get(mode, width // 2) or 1
    pairs = x.reshape(*x.shape[:-1], width // (2 * run_length), 2, run_length)
    partners = np.empty(pairs.shape, x.dtype)
    np.negative(pairs[..., 1, :], out=partners[..., 0, :])
    partners[..., 1, :] = pairs[..., 0, :]
    rotated = partners.reshape(x.shape)
    rotated *= sin
    result: NDArray = x * cos
    result += rotated
    return result
