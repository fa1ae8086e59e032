"""SMT terms with constant folding, and their serialization as SMT-LIB.

The z3 API takes about 50 microseconds to build a term, and binds it to one context. These terms
are cheaper, and their text can be loaded into a new context for each reproducible search.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

type Sort = Literal["Bool", "Int", "Real"]
type Boolean = Term | bool
type Number = Term | int | float

_LINEAR_DIVISORS = (4, 3, 2, 1)


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """An SMT-LIB function applied to `arguments`, or a variable if there are none.

    `low` and `high` bound the value of a number. For a variable, the script asserts them.
    """

    function: str
    arguments: tuple[Number, ...]
    sort: Sort
    low: float = -math.inf
    high: float = math.inf


def get_sort(value: Number) -> Sort:
    if isinstance(value, Term):
        return value.sort
    return "Bool" if isinstance(value, bool) else "Real" if isinstance(value, float) else "Int"


def get_range(value: Number) -> tuple[float, float]:
    return (value.low, value.high) if isinstance(value, Term) else (value, value)


def _join_sorts(*values: Number) -> Sort:
    return "Real" if "Real" in map(get_sort, values) else "Int"


def negate(condition: Boolean) -> Boolean:
    return Term("not", (condition,), "Bool") if isinstance(condition, Term) else not condition


def _connect(function: str, absorbing: bool, conditions: Iterable[Boolean]) -> Boolean:
    terms: dict[Term, None] = {}
    for condition in conditions:
        if isinstance(condition, Term):
            terms[condition] = None
        elif condition == absorbing:
            return absorbing
    if len(terms) > 1:
        return Term(function, tuple(terms), "Bool")
    return next(iter(terms), not absorbing)


def conjoin(*conditions: Boolean) -> Boolean:
    return _connect("and", False, conditions)


def disjoin(*conditions: Boolean) -> Boolean:
    return _connect("or", True, conditions)


def imply(premise: Boolean, conclusion: Boolean) -> Boolean:
    return disjoin(negate(premise), conclusion)


def select(condition: Boolean, if_true: Number, if_false: Number) -> Number:
    if not isinstance(condition, Term):
        return if_true if condition else if_false
    if if_true == if_false:
        return if_true
    if get_sort(if_true) == "Bool":
        return Term("ite", (condition, if_true, if_false), "Bool")
    lows, highs = zip(get_range(if_true), get_range(if_false), strict=True)
    sort = _join_sorts(if_true, if_false)
    return Term("ite", (condition, if_true, if_false), sort, min(lows), max(highs))


def is_at_most(left: Number, right: Number) -> Boolean:
    (left_low, left_high), (right_low, right_high) = get_range(left), get_range(right)
    if left is right or left_high <= right_low:
        return True
    return left_low <= right_high and Term("<=", (left, right), "Bool")


def is_less(left: Number, right: Number) -> Boolean:
    return negate(is_at_most(right, left))


def is_between(low: Number, value: Number, high: Number) -> Boolean:
    return conjoin(is_at_most(low, value), is_at_most(value, high))


def is_equal(left: Number, right: Number) -> Boolean:
    if left == right:
        return True
    (left_low, left_high), (right_low, right_high) = get_range(left), get_range(right)
    return left_low <= right_high and right_low <= left_high and Term("=", (left, right), "Bool")


def add(left: Number, right: Number) -> Number:
    if not isinstance(left, Term) and not isinstance(right, Term):
        return left + right
    if 0 in (left, right):
        return right if left == 0 else left
    low, high = map(sum, zip(get_range(left), get_range(right), strict=True))
    return Term("+", (left, right), _join_sorts(left, right), low, high)


def multiply(left: Number, right: Number) -> Number:
    if not isinstance(left, Term) and not isinstance(right, Term):
        return left * right
    if 1 in (left, right):
        return right if left == 1 else left
    corners = [a * b if a and b else 0 for a in get_range(left) for b in get_range(right)]
    return Term("*", (left, right), _join_sorts(left, right), min(corners), max(corners))


def subtract(left: Number, right: Number) -> Number:
    return add(left, multiply(-1, right))


def divide(left: Number, right: Number) -> Number:
    return Term("/", (_convert_to_real(left), _convert_to_real(right)), "Real")


def _convert_to_real(value: Number) -> Number:
    if not isinstance(value, Term):
        return float(value)
    return value if value.sort == "Real" else Term("to_real", (value,), "Real")


def round_down(value: Number) -> Number:
    if not isinstance(value, Term):
        return math.floor(value)
    return value if value.sort == "Int" else Term("to_int", (value,), "Int")


def _split_divisor(function: str, left: Number, right: Number, low: float) -> Number:
    """Apply `div` or `mod`. Small divisors get cases of their own, which are linear."""
    result: Number = Term(function, (left, right), "Int", low)
    for divisor in _LINEAR_DIVISORS:
        linear = Term(function, (left, divisor), "Int", low)
        result = select(is_equal(right, divisor), linear, result)
    return result


def floor_divide(left: Number, right: Number) -> Number:
    """Divide as Python does. SMT-LIB's `div` rounds up if the divisor is negative."""
    if _join_sorts(left, right) == "Real":
        return round_down(divide(left, right))
    low = 0 if min(get_range(left)[0], get_range(right)[0]) >= 0 else -math.inf
    mirrored = Term("div", (multiply(-1, left), multiply(-1, right)), "Int")
    return select(is_at_most(0, right), _split_divisor("div", left, right, low), mirrored)


def compute_remainder(left: Number, right: Number) -> Number:
    """Return `left % right` as Python defines it."""
    if _join_sorts(left, right) == "Real":
        return subtract(left, multiply(right, floor_divide(left, right)))
    mirrored = multiply(-1, Term("mod", (multiply(-1, left), multiply(-1, right)), "Int"))
    return select(is_at_most(0, right), _split_divisor("mod", left, right, 0), mirrored)


class Script:
    """Serializes terms. Each distinct term is defined once, also with respect to `base`."""

    def __init__(self, base: "Script | None" = None) -> None:
        self._names: dict[Term | str, str] = dict(base._names) if base else {}  # noqa: SLF001
        self._lines: list[str] = []

    def take_text(self) -> str:
        """Return the commands that were added since the last call."""
        text, self._lines = "\n".join(self._lines), []
        return text

    def add_assertion(self, condition: Boolean) -> None:
        self._lines.append(f"(assert {self.define_term(condition)})")

    def add_assumption(self, name: str, condition: Boolean) -> None:
        """Declare the literal `name`, which implies `condition`."""
        self.add_assertion(imply(Term(name, (), "Bool"), condition))
        self.define_term(Term(name, (), "Bool"))

    def define_term(self, root: Number) -> str:
        """Define `root` and its subterms, without recursion, and return its name."""
        pending = [root] if isinstance(root, Term) else []
        while pending:
            term = pending[-1]
            missing = [a for a in term.arguments if isinstance(a, Term) and a not in self._names]
            if missing:
                pending += missing
            elif pending.pop() not in self._names:
                self._names[term] = self._emit_definition(term)
        return self._format_value(root)

    def _emit_definition(self, term: Term) -> str:
        text = " ".join([term.function, *map(self._format_value, term.arguments)])
        if text in self._names:
            return self._names[text]
        name = self._names[text] = f"t{len(self._names)}" if term.arguments else text
        if term.arguments:
            self._lines.append(f"(define-fun {name} () {term.sort} ({text}))")
            return name
        self._lines.append(f"(declare-const {name} {term.sort})")
        for relation, bound in ((">=", term.low), ("<=", term.high)):
            if math.isfinite(bound):
                self._lines.append(f"(assert ({relation} {name} {self._format_value(bound)}))")
        return name

    def _format_value(self, value: Number) -> str:
        if isinstance(value, Term):
            return self._names[value]
        if isinstance(value, bool):
            return str(value).lower()
        if value < 0:
            return f"(- {self._format_value(-value)})"
        if isinstance(value, int):
            return str(value)
        fraction = Fraction(value if math.isfinite(value) else 1e300)
        return f"(/ {fraction.numerator}.0 {fraction.denominator}.0)"
