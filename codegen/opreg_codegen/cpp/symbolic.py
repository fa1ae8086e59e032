"""Symbolic execution: numbers that are not known, and the enumeration of the paths they select.

Note [execution paths]: a condition that the symbols leave undecided is a choice. The code is run
once for each sequence of choices, from the start, so the evaluator never copies its state. A path
may be infeasible. A fact that holds on every path therefore holds for all values of the symbols.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from opreg.model import dims
from opreg.model.dims import UNKNOWN, Atom, Dim, Size, Unknown
from opreg_codegen.cpp.arithmetic import (
    COMPARISONS,
    Float32,
    NumberType,
    Unsigned,
    convert_number,
    get_common_type,
)
from opreg_codegen.cpp.errors import CppExecutionError, SymbolicValueError

MAX_PATH_CHOICES = 64
"""It ends a loop whose bound is symbolic."""


class Condition(NamedTuple):
    """`left == right` or `left <= right`."""

    left: Size
    operator: str
    right: Size


class Decision(NamedTuple):
    """One choice of a path."""

    subject: object
    """What was decided: a `Condition`, or a key of the caller's."""
    option: int
    option_count: int


class ExecutionPath:
    """The choices of one run. See Note [execution paths].

    Args:
        prefix: The options to take at the first choices. Later ones take option 0.
    """

    def __init__(self, prefix: list[int] | None = None) -> None:
        self.decisions: list[Decision] = []
        self._prefix = prefix or []
        self._option_by_subject: dict[object, int] = {}

    def choose(self, subject: object, option_count: int) -> int:
        """Return an option from 0. It is the same each time for a `subject` other than None."""
        if (option := self._option_by_subject.get(subject)) is None:
            if (index := len(self.decisions)) >= MAX_PATH_CHOICES:
                raise SymbolicValueError(f"a path has more than {MAX_PATH_CHOICES} choices")
            option = self._prefix[index] if index < len(self._prefix) else 0
            self.decisions.append(Decision(subject, option, option_count))
            if subject is not None:
                self._option_by_subject[subject] = option
        return option

    def decide(self, condition: Condition) -> bool:
        """Return the truth of `condition` on this path."""
        left, symbol, right = condition
        truth = (dims.compare_equal if symbol == "==" else dims.compare_less_equal)(left, right)
        if isinstance(truth, bool):
            return truth
        is_identifiable = not (isinstance(left, Unknown) or isinstance(right, Unknown))
        return bool(self.choose(condition if is_identifiable else None, 2))


def iter_paths(max_count: int) -> Iterator[ExecutionPath]:
    """Yield each path, depth first. The caller runs the code on one before it takes the next.

    Raises:
        SymbolicValueError: There are more than `max_count` paths.
    """
    prefix: list[int] = []
    for _ in range(max_count):
        yield (path := ExecutionPath(prefix))
        decisions = list(path.decisions)
        while decisions and decisions[-1].option + 1 >= decisions[-1].option_count:
            decisions.pop()
        if not decisions:
            return
        prefix = [decision.option for decision in decisions]
        prefix[-1] += 1
    raise SymbolicValueError(f"the code has more than {max_count} execution paths")


def make_signed_symbol(name: str) -> Dim:
    """Create a symbol that, unlike a size, may be negative."""
    return Dim({(Atom(name, low=-math.inf),): 1})


def _make_comparison(symbol: str) -> Callable[[Symbolic, object], bool]:
    return lambda left, right: bool(apply_symbolic_operator(symbol, left, right))


class Symbolic:
    """A number of type `number_type` whose value is an expression of symbols, or is unknown.

    A symbolic value is assumed to fit each integer type to which it is converted, its sign aside.
    With `str` as its type, it is a string that is not known.
    """

    __slots__ = ("number_type", "path", "size")

    def __init__(self, size: Size, number_type: NumberType, path: ExecutionPath) -> None:
        self.size, self.number_type, self.path = size, number_type, path

    def check_defined(self) -> None:
        """Raise an error if the value must not be used."""

    def convert(self, target: NumberType) -> Symbolic | float:
        """Return `static_cast<target>(self)`."""
        if target is self.number_type:
            return self
        if target is bool:
            return bool(self)
        return _make_number(self.size, target, self.path)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> NoReturn:
        self.check_defined()
        raise SymbolicValueError(f"the value of {self} is not known")

    def __repr__(self) -> str:
        return str(self.size)

    __float__ = __hash__ = __index__
    __eq__, __ne__ = _make_comparison("=="), _make_comparison("!=")
    __lt__, __le__ = _make_comparison("<"), _make_comparison("<=")
    __gt__, __ge__ = _make_comparison(">"), _make_comparison(">=")


class Indeterminate(Symbolic):
    """The result of an invalid read. It may be copied, and any other use raises `error`."""

    __slots__ = ("error",)

    def __init__(self, number_type: NumberType, error: CppExecutionError) -> None:
        super().__init__(UNKNOWN, number_type, ExecutionPath())
        self.error = error

    def check_defined(self) -> None:
        raise self.error

    def convert(self, target: NumberType) -> Symbolic:
        return Indeterminate(target, self.error)


def get_number_type(number: object) -> NumberType:
    return number.number_type if isinstance(number, Symbolic) else type(number)


def cast_number(number: Symbolic | float, target: NumberType) -> Symbolic | float:
    """Return `static_cast<target>(number)` for a concrete or symbolic number."""
    if isinstance(number, Symbolic):
        return number.convert(target)
    return convert_number(number, target)


def _is_non_negative(size: Size) -> bool:
    return dims.compare_less_equal(0, size) is True


def _make_number(size: Size, number_type: NumberType, path: ExecutionPath) -> Symbolic | float:
    if isinstance(size, int):
        return convert_number(size, number_type)
    is_unsigned = isinstance(number_type, type) and issubclass(number_type, Unsigned)
    if number_type in (float, Float32) or (is_unsigned and not _is_non_negative(size)):
        size = UNKNOWN
    return Symbolic(size, number_type, path)


def _get_size(number: Any, number_type: NumberType) -> Size:
    if isinstance(number, Symbolic):
        number.check_defined()
    elif not isinstance(number, int | float):
        return UNKNOWN
    converted = cast_number(number, number_type)
    if isinstance(converted, Symbolic):
        return converted.size
    return UNKNOWN if isinstance(converted, float) else int(converted)


_RING_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_DIVISIONS = {"/": operator.floordiv, "%": operator.mod}


def apply_symbolic_operator(symbol: str, left: object, right: object) -> Symbolic | float:
    """Apply a binary operator to operands of which at least one is `Symbolic`."""
    path = next(operand.path for operand in (left, right) if isinstance(operand, Symbolic))
    right_type = int if symbol in ("<<", ">>") else get_number_type(right)
    common_type = get_common_type(get_number_type(left), right_type)
    left_size, right_size = _get_size(left, common_type), _get_size(right, common_type)
    if symbol in ("==", "!="):
        return path.decide(Condition(left_size, "==", right_size)) == (symbol == "==")
    if symbol in COMPARISONS:
        low, high = (left_size, right_size) if symbol in ("<=", ">") else (right_size, left_size)
        return path.decide(Condition(low, "<=", high)) == symbol.endswith("=")
    size: Size = UNKNOWN
    if symbol in _RING_OPERATORS:
        size = _RING_OPERATORS[symbol](left_size, right_size)
    elif symbol in _DIVISIONS and _is_non_negative(left_size) and _is_non_negative(right_size):
        # C++ rounds towards zero, which is Python's rounding only for these signs.
        size = UNKNOWN if right_size == 0 else _DIVISIONS[symbol](left_size, right_size)
    return _make_number(size, common_type, path)
