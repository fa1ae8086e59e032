"""Floating-point arithmetic."""

import numpy as np

from opreg.numerics.storage import NDArray
from opreg_ops.arith.references.common import BinaryFunction, Reference, make_binary_reference


def _make_extremum(function: BinaryFunction, combine_sign_bits: BinaryFunction) -> Reference:
    """Make a minimum or maximum that orders -0 below 0. NumPy returns either zero."""

    def select_extremum(lhs: NDArray, rhs: NDArray) -> NDArray:
        is_negative = combine_sign_bits(np.signbit(lhs), np.signbit(rhs))
        return np.where(lhs == rhs, np.where(is_negative, -abs(lhs), abs(lhs)), function(lhs, rhs))

    return make_binary_reference(select_extremum)


add = make_binary_reference(np.add)
subtract = make_binary_reference(np.subtract)
multiply = make_binary_reference(np.multiply)
divide = make_binary_reference(np.divide)
remainder_float = make_binary_reference(np.fmod)
minimum_float = _make_extremum(np.minimum, np.logical_or)
maximum_float = _make_extremum(np.maximum, np.logical_and)


def negative(operand: NDArray, *, fastmath: object) -> NDArray:
    return np.asarray(-operand)
