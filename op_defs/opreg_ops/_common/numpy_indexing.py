"""Bounds checks and flat indices for the NumPy gathers and scatters."""

import math

import numpy as np

import opreg
from opreg.numerics.storage import NDArray

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def normalize_indices(
    indices: NDArray, size: int, name: str = "indices", wrap: bool = True
) -> NDArray:
    """Return `indices` as intp values in [0, size), or raise CallError.

    With `wrap`, a negative index counts from the end.
    """
    if not indices.size:
        return indices.astype(np.intp)
    # Viewed as unsigned, a negative index exceeds the limit, so one pass checks both bounds.
    limit = min(size, np.iinfo(indices.dtype).max + 1) if indices.itemsize < 4 else min(size, 2**31)
    if np.maximum.reduce(indices.view(_UNSIGNED[indices.itemsize]), None) < limit:
        return indices.astype(np.intp, copy=False)
    lowest = -size if wrap else 0
    if int(indices.min()) < lowest or int(indices.max()) >= size:
        index = tuple(np.argwhere((indices < lowest) | (indices >= size))[0].tolist())
        raise opreg.CallError(
            f"{name} has {indices[index]} at {list(index)}, which is out of range for size {size}"
        )
    positions = indices.astype(np.intp)
    positions += (positions < 0) * size
    return positions


def flatten_element_indices(shape: tuple[int, ...], indices: NDArray, axis: int) -> NDArray:
    """Convert `indices` along `axis` to flat indices into a tensor of `shape`."""
    axis %= len(shape)
    positions = normalize_indices(indices, shape[axis])
    offsets: NDArray | None = None
    stride = 1
    for dim in reversed(range(len(shape))):
        if dim == axis and stride != 1:
            positions = positions * stride
        elif dim != axis and indices.shape[dim] > 1:
            steps = np.arange(indices.shape[dim]).reshape((-1,) + (1,) * (len(shape) - dim - 1))
            offsets = steps * stride if offsets is None else offsets + steps * stride
        stride *= shape[dim]
    if offsets is None:
        return positions
    result: NDArray = np.add(positions, offsets, out=None if positions is indices else positions)
    return result


def flatten_slice_indices(shape: tuple[int, ...], indices: NDArray, wrap: bool = True) -> NDArray:
    """Convert each tuple along the last axis of `indices` to a flat index into `shape`."""
    if len(shape) == 1:
        return normalize_indices(indices, shape[0], wrap=wrap).reshape(indices.shape[:-1])
    positions = np.zeros(indices.shape[:-1], np.intp)
    for dim, size in enumerate(shape):
        positions *= size
        positions += normalize_indices(indices[..., dim], size, f"indices[..., {dim}]", wrap)
    return positions


def take_rows(data: NDArray, positions: NDArray, leading_rank: int) -> NDArray:
    """Gather slices by in-range flat indices into the first `leading_rank` dims of `data`."""
    rows = data.reshape(math.prod(data.shape[:leading_rank]), *data.shape[leading_rank:])
    if not positions.ndim:  # NumPy would return a scalar.
        return rows[int(positions), ...].copy()
    if not rows.size:
        return np.empty(positions.shape + rows.shape[1:], data.dtype)
    return rows.take(positions, 0, mode="wrap")
