"""C++'s arithmetic types and operators, for the LP64 data model.

The Python type of a number gives its C++ type: `int` is int32_t, `float` is double, and the other
types are the subclasses that are defined here.
"""

import math
import operator
import struct
from collections.abc import Callable
from typing import Any, Self

from opreg_codegen.cpp.errors import ExecutionError

type NumberType = Callable[[Any], Any]
"""The Python type of a C++ number."""


class EnumValue(int):
    """An enumerator. Unlike a plain integer, it is never taken for the length of a vector."""


class Unsigned(int):
    """An unsigned integer, which wraps to `bits` bits on construction."""

    bits: int

    def __new__(cls, value: float) -> Self:
        return super().__new__(cls, int(value) % (1 << cls.bits))


class Signed(int):
    """A signed integer other than int32_t, which wraps to `bits` bits on construction."""

    bits: int

    def __new__(cls, value: float) -> Self:
        return super().__new__(cls, _wrap_signed(cls.bits, value))


class Float32(float):
    """A C++ float. It is rounded when used, so that a default such as `1e-6f` keeps its digits."""


def _wrap_signed(bits: int, value: float) -> int:
    sign_bit = 1 << bits - 1
    return (int(value) + sign_bit) % (2 * sign_bit) - sign_bit


UNSIGNED_TYPES: dict[int, type[Unsigned]] = {
    bits: type(f"Unsigned{bits}", (Unsigned,), {"bits": bits}) for bits in (8, 16, 32, 64)
}
_SIGNED_TYPES: dict[int, type[Signed]] = {
    bits: type(f"Signed{bits}", (Signed,), {"bits": bits}) for bits in (8, 16, 64)
}
SizeType, Int64 = UNSIGNED_TYPES[64], _SIGNED_TYPES[64]

ARITHMETIC_TYPES: dict[str, NumberType] = {
    **{f"uint{bits}_t": unsigned_type for bits, unsigned_type in UNSIGNED_TYPES.items()},
    **{f"int{bits}_t": signed_type for bits, signed_type in _SIGNED_TYPES.items()},
    **dict.fromkeys(["int32_t", "int"], int),
    **dict.fromkeys(["long", "ssize_t", "ptrdiff_t"], Int64),
    "unsigned": UNSIGNED_TYPES[32],
    "size_t": SizeType,
    "float": Float32,
    "double": float,
    "bool": bool,
}
TYPE_NAMES: dict[NumberType, str] = {
    number_type: name for name, number_type in reversed(ARITHMETIC_TYPES.items())
}
STRUCT_CODES: dict[NumberType, str] = {
    **dict(zip(UNSIGNED_TYPES.values(), "BHIQ", strict=True)),
    **dict(zip(_SIGNED_TYPES.values(), "bhq", strict=True)),
    int: "i",
    EnumValue: "i",
    Float32: "f",
    float: "d",
    bool: "?",
}
"""The format character of the `struct` module for each type."""

_CONVERSION_RANKS: dict[NumberType, int] = {
    number_type: rank
    for rank, number_type in enumerate([UNSIGNED_TYPES[32], Int64, SizeType, Float32, float], 1)
}
"""The order of the usual arithmetic conversions. Every other type is promoted to int."""


def get_common_type(left: NumberType, right: NumberType) -> NumberType:
    """Return the type to which a binary operator converts its operands."""
    left_rank, right_rank = _CONVERSION_RANKS.get(left, 0), _CONVERSION_RANKS.get(right, 0)
    return right if right_rank > left_rank else left if left_rank else int


def round_number(number: float) -> float:
    """Return the value that C++ stores for `number`, which differs only for a `Float32`."""
    if type(number) is not Float32:
        return number
    try:
        return float(struct.unpack("<f", struct.pack("<f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def convert_number(number: float, target: NumberType) -> float:
    """Return `static_cast<target>(number)`."""
    if type(number) is target:
        return number
    if isinstance(number, float):
        number = round_number(number)
        if target not in (float, Float32, bool) and not math.isfinite(number):
            raise ExecutionError(f"{number} is converted to an integer")
    converted: float = _wrap_signed(32, number) if target is int else target(number)
    return converted


def _divide(left: float, right: float) -> float:
    if not right:
        raise ExecutionError("division by zero")
    if isinstance(left, int) and isinstance(right, int):  # C++ rounds towards zero.
        return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    return left / right


COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_OPERATORS: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - _divide(left, right) * right,
    "<<": lambda left, right: left << min(right, 65),
    ">>": operator.rshift,
    "|": operator.or_,
    "&": operator.and_,
    "^": operator.xor,
    **COMPARISONS,
}


def apply_binary_operator(symbol: str, left: float, right: float) -> float:
    is_shift = symbol in ("<<", ">>")
    common_type = get_common_type(type(left), int if is_shift else type(right))
    if common_type is not int and common_type is not Int64:
        left = round_number(convert_number(left, common_type))
        right = right if is_shift else round_number(convert_number(right, common_type))
    result = _OPERATORS[symbol](left, right)
    if symbol in COMPARISONS:
        return result
    if common_type is int or common_type is Int64:
        if not -(2**63) <= result < 2**63:
            raise ExecutionError(f"the result of {left} {symbol} {right} does not fit in 64 bits")
        if common_type is int:
            return int(result)
    converted: float = common_type(result)
    return converted


def apply_unary_operator(symbol: str, operand: float) -> float:
    """Apply `+`, `-` or `~`."""
    if symbol == "~":
        return apply_binary_operator("^", -1, operand)
    if isinstance(operand, float):  # `0 - x` would lose the sign of zero.
        return type(operand)(-operand) if symbol == "-" else operand
    return apply_binary_operator(symbol, 0, operand)
