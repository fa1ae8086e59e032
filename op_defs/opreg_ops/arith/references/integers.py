"""Integer arithmetic, shifts and bitwise ops."""

from collections.abc import Sequence
from functools import partial

import numpy as np

import opreg
from opreg.numerics.storage import NDArray
from opreg_ops.arith.references.common import (
    BinaryFunction,
    Reference,
    make_binary_reference,
    view_as_unsigned,
)


def _make_unsigned(function: BinaryFunction) -> BinaryFunction:
    def apply_unsigned(lhs: NDArray, rhs: NDArray) -> NDArray:
        return np.asarray(function(view_as_unsigned(lhs), view_as_unsigned(rhs))).view(lhs.dtype)

    return apply_unsigned


def _make_division(function: BinaryFunction) -> Reference:
    def divide_checked(lhs: NDArray, rhs: NDArray) -> NDArray:
        if not rhs.all():
            raise opreg.CallError("division by zero")
        return function(lhs, rhs)

    return make_binary_reference(divide_checked)


def _make_shift(function: BinaryFunction) -> Reference:
    def shift_checked(lhs: NDArray, rhs: NDArray) -> NDArray:
        if (view_as_unsigned(rhs) >= lhs.itemsize * 8).any():
            raise opreg.CallError(f"a shift must be by 0 to {lhs.itemsize * 8 - 1} bits")
        return function(lhs, rhs)

    return make_binary_reference(shift_checked)


add = make_binary_reference(np.add)
subtract = make_binary_reference(np.subtract)
multiply = make_binary_reference(np.multiply)
divide_signed = _make_division(lambda lhs, rhs: (lhs - np.fmod(lhs, rhs)) // rhs)
divide_unsigned = _make_division(_make_unsigned(np.floor_divide))
floor_divide = _make_division(np.floor_divide)
ceil_divide = _make_division(lambda lhs, rhs: lhs // rhs + (lhs % rhs != 0))
remainder_signed = _make_division(np.fmod)
remainder_unsigned = _make_division(_make_unsigned(np.remainder))
minimum = make_binary_reference(np.minimum)
maximum = make_binary_reference(np.maximum)
minimum_unsigned = make_binary_reference(_make_unsigned(np.minimum))
maximum_unsigned = make_binary_reference(_make_unsigned(np.maximum))
shift_left = _make_shift(np.left_shift)
shift_right = _make_shift(np.right_shift)
shift_right_unsigned = _make_shift(_make_unsigned(np.right_shift))
bitwise_and = make_binary_reference(np.bitwise_and)
bitwise_or = make_binary_reference(np.bitwise_or)
bitwise_xor = make_binary_reference(np.bitwise_xor)


def _fold_identity(
    node: opreg.Node, constants: Sequence[NDArray | None], identity: int
) -> list[opreg.Value] | None:
    """Fold to one operand if the other is a constant equal to the op's `identity` element."""
    for index in (1, 0) if "commutative" in node.spec.traits else (1,):
        if constants[index] is not None and np.all(constants[index] == identity):
            return [node.operands[1 - index]]
    return None


fold_zero_operand = partial(_fold_identity, identity=0)
fold_one_operand = partial(_fold_identity, identity=1)
