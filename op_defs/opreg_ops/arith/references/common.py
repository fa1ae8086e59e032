"""Helpers that the families of the arith dialect share."""

from collections.abc import Callable

import numpy as np

from opreg.numerics.storage import NDArray
from opreg_ops._common.numpy_math import ignore_float_errors

type BinaryFunction = Callable[[NDArray, NDArray], NDArray]
type Reference = Callable[..., NDArray]


def make_binary_reference(function: BinaryFunction) -> Reference:
    """Wrap `function` as a reference that ignores the op's attrs, which are compiler hints."""

    @ignore_float_errors
    def run_reference(lhs: NDArray, rhs: NDArray, **_: object) -> NDArray:
        return np.asarray(function(lhs, rhs))

    return run_reference


def view_as_unsigned(array: NDArray) -> NDArray:
    return array.view(f"u{array.itemsize}")


def to_signed(array: NDArray) -> NDArray:
    """Read booleans as MLIR's signed i1, in which true is -1. Return other arrays unchanged."""
    return np.asarray(-array.view(np.int8)) if array.dtype == bool else array
