"""Sums and products whose rounding error does not grow with the number of terms."""

import numpy as np

from opreg.numerics.storage import NDArray

ignore_float_errors = np.errstate(all="ignore")
"""Decorator for references: infinity and NaN are ordinary results, as they are on a device."""

BLOCK_SIZE = 1024
"""The most terms that a dot product accumulates in float32. Blocks are summed in float64."""


def sum_axes(x: NDArray, axes: tuple[int, ...], keepdims: bool = True) -> NDArray:
    """Sum `x` over `axes`, and return the result in the dtype of `x`."""
    # NumPy uses pairwise summation only along contiguous memory.
    is_pairwise = x.flags.c_contiguous and all(a % x.ndim >= x.ndim - len(axes) for a in axes)
    needs_float64 = not is_pairwise and x.dtype.kind in "fc"
    accumulator = np.promote_types(x.dtype, np.float64) if needs_float64 else x.dtype
    return np.asarray(np.add.reduce(x, axes, accumulator, keepdims=keepdims), x.dtype)


def sum_squares(rows: NDArray) -> NDArray:
    """Return the sum of squares of each row of a real matrix, in its dtype or in float64."""
    rows = np.ascontiguousarray(rows)  # The BLAS kernel for strided rows has one accumulator.
    row_count, width = rows.shape
    if width <= BLOCK_SIZE:
        return np.asarray(np.vecdot(rows, rows))
    block_count, tail_size = divmod(width, BLOCK_SIZE)
    blocks = rows[:, : width - tail_size].reshape(row_count, block_count, BLOCK_SIZE)
    sums: NDArray = np.add.reduce(np.vecdot(blocks, blocks), 1, np.float64)
    if tail_size:
        sums += sum_squares(rows[:, -tail_size:])
    return sums


def multiply_matrices(left: NDArray, right: NDArray) -> NDArray:
    """Return `left @ right` for real operands of rank 2 or more, in their dtype or in float64."""
    result: NDArray = left[..., :BLOCK_SIZE] @ right[..., :BLOCK_SIZE, :]
    for start in range(BLOCK_SIZE, left.shape[-1], BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        result = result.astype(np.float64, copy=False)
        result += left[..., block] @ right[..., block, :]
    return result
