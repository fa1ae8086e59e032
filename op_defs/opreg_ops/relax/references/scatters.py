"""Ops that write by index. Every index is checked before anything is written."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

import opreg
from opreg.model.dtypes import get_dtype_name
from opreg.numerics.storage import NDArray, get_compute_dtype
from opreg_ops._common.numpy_indexing import (
    flatten_element_indices,
    flatten_slice_indices,
    normalize_indices,
)
from opreg_ops._common.numpy_math import (
    ignore_float_errors,
)

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}

MAX_FLOAT32_UPDATES = 64
"""The most updates of one element that accumulate in float32. More accumulate in float64."""


def _scatter_rows(data: NDArray, positions: NDArray, updates: NDArray, reduction: str) -> NDArray:
    """Return a copy of `data`, viewed as rows, with one row of `updates` applied per position."""
    if not updates.size:
        return data.copy()
    width = updates.size // positions.size
    positions = positions.reshape(-1)
    if reduction == "update":
        result = data.copy()
        row_shape = (-1, width) if width > 1 else (-1,)
        result.reshape(row_shape)[positions] = updates.reshape(row_shape)
        return result
    # These ops declare `moves_data`, so opreg neither widens their inputs nor rounds their results.
    dtype = _get_dtype_name(data.dtype)
    accumulator = _select_accumulator(dtype, positions, reduction)
    if width > 1:  # `ufunc.at` is several times faster on single elements than on rows.
        positions = ((positions * width)[:, None] + np.arange(width)).reshape(-1)
    updates = updates.reshape(-1)
    if accumulator == dtype:
        return _reduce_elements(data, positions, updates, reduction)
    data, updates = opreg.cast(data, accumulator), opreg.cast(updates, accumulator)
    return opreg.cast(_reduce_elements(data, positions, updates, reduction), dtype)


_get_dtype_name = lru_cache(maxsize=64)(get_dtype_name)
_DOUBLE_PRECISION = {"float32": "float64", "complex64": "complex128"}


def _select_accumulator(dtype: str, positions: NDArray, reduction: str) -> str:
    """Return the dtype in which to reduce the updates of a tensor of `dtype`."""
    accumulator = get_compute_dtype(dtype)
    is_inexact = reduction in ("add", "mul") and accumulator in _DOUBLE_PRECISION
    if is_inexact and _has_many_duplicates(positions):
        return _DOUBLE_PRECISION[accumulator]
    return accumulator


def _has_many_duplicates(positions: NDArray) -> bool:
    """Return True if a position occurs more than MAX_FLOAT32_UPDATES times."""
    if positions.size <= MAX_FLOAT32_UPDATES:
        return False
    return bool(np.bincount(positions).max() > MAX_FLOAT32_UPDATES)


@ignore_float_errors
def _reduce_elements(
    data: NDArray, positions: NDArray, updates: NDArray, reduction: str
) -> NDArray:
    if reduction == "mean":
        return _average_elements(data, positions, updates)
    result = data.copy()
    _REDUCTIONS[reduction].at(result.reshape(-1), positions, updates)
    return result


def _average_elements(data: NDArray, positions: NDArray, updates: NDArray) -> NDArray:
    counts = np.bincount(positions, minlength=data.size).reshape(data.shape) + 1
    if data.dtype.kind in "fc":
        accumulator = np.result_type(data.dtype, np.float64)
        sums = _reduce_elements(
            data.astype(accumulator), positions, updates.astype(accumulator), "add"
        )
        return np.array(np.where(counts > 1, sums / counts, data), data.dtype)
    # The high and low 32 bits are summed separately to avoid overflow.
    accumulator = np.dtype(np.uint64 if data.dtype == np.uint64 else np.int64)
    halves = [
        [half.astype(np.int64) for half in np.divmod(array.astype(accumulator), 2**32)]
        for array in (data, updates)
    ]
    high, low = (
        _reduce_elements(initial, positions, addends, "add")
        for initial, addends in zip(*halves, strict=True)
    )
    quotient, carry = np.divmod(high, counts)
    return np.array((quotient << 32) + ((carry << 32) + low) // counts).astype(data.dtype)


@opreg.checks_values
def scatter_elements(
    data: NDArray, indices: NDArray, updates: NDArray, *, axis: int, reduction: str
) -> NDArray:
    return _scatter_rows(
        data, flatten_element_indices(data.shape, indices, axis), updates, reduction
    )


@opreg.checks_values
def scatter_nd(data: NDArray, indices: NDArray, updates: NDArray, *, reduction: str) -> NDArray:
    positions = flatten_slice_indices(data.shape[: indices.shape[-1]], indices)
    return _scatter_rows(data, positions, updates, reduction)


@opreg.checks_values
def index_put(
    data: NDArray, indices: Sequence[NDArray], values: NDArray, *, accumulate: bool
) -> NDArray:
    positions: NDArray = np.zeros((), np.intp)
    for dim, (index, size) in enumerate(zip(indices, data.shape, strict=True)):
        positions = positions * size + normalize_indices(index, size, f"indices[{dim}]")
    updates = (
        np.broadcast_to(values, positions.shape) if values.shape != positions.shape else values
    )
    return _scatter_rows(data, positions, updates, "add" if accumulate else "update")


def slice_scatter(
    input_tensor: NDArray, src: NDArray, start: NDArray, end: NDArray, step: NDArray, *, axis: int
) -> NDArray:
    result = input_tensor.copy()
    leading_slices = (slice(None),) * (axis % result.ndim)
    result[(*leading_slices, slice(start.item(), end.item(), step.item()))] = src
    return result


def one_hot(
    indices: NDArray, on_value: NDArray, off_value: NDArray, *, depth: int, axis: int
) -> NDArray:
    axis %= indices.ndim + 1
    result = np.empty((*indices.shape[:axis], depth, *indices.shape[axis:]), on_value.dtype)
    result[...] = off_value
    inner_size = math.prod(indices.shape[axis:])
    flat = indices.reshape(-1)
    (hits,) = ((flat >= 0) & (flat < depth)).nonzero()
    if inner_size == 1:
        positions = hits * depth + flat[hits].astype(np.intp)
    else:
        outer_index, inner_index = np.divmod(hits, max(inner_size, 1))
        positions = (outer_index * depth + flat[hits].astype(np.intp)) * inner_size + inner_index
    result.reshape(-1)[positions] = on_value
    return result
