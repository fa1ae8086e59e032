"""Symbolic sizes: polynomials in a normal form, with three-valued comparisons.

Every symbol is a non-negative integer. `==` compares structure, so False proves nothing.
`compare_equal` and `compare_less_equal` return True, False or UNKNOWN.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from opreg.model.syntax import parse_expression
from opreg.support.errors import UndecidedError

# A size past either limit becomes UNKNOWN, because products of sums grow without bound.
_MAX_TEXT_LENGTH = 1_000
_MAX_COEFFICIENT_BITS = 256


def raise_undecided(subject: object, *_: object) -> NoReturn:
    """Raise UndecidedError for `subject`. Also serves as a special method."""
    raise UndecidedError(f"the value of {subject} is not known until the op runs")


class Unknown:
    """A size, shape or truth value that is not known yet. Arithmetic on it stays unknown."""

    def _propagate_unknown(self, *_: object) -> Unknown:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _propagate_unknown
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _propagate_unknown
    __truediv__ = __rtruediv__ = _propagate_unknown
    __bool__ = raise_undecided

    def __repr__(self) -> str:
        return "?"


UNKNOWN = Unknown()


class Atom(NamedTuple):
    """An irreducible factor, with its bounds: a symbol, quotient, remainder, min or max."""

    text: str
    low: float = 0
    high: float = math.inf
    operation: str = ""
    operands: tuple[Size, ...] = ()


type _Monomial = tuple[Atom, ...]
type _Terms = dict[_Monomial, int]
"""The coefficient of each monomial. The empty monomial is the constant term."""


def _make_operator_methods(combine: Callable[[_Terms, _Terms], Size]) -> tuple[Any, Any]:
    """Return a binary operator method and its reflected form."""

    def apply_operator(left: object, right: object) -> object:
        if isinstance(left, int | Dim) and isinstance(right, int | Dim):
            return combine(_to_terms(left), _to_terms(right))
        return UNKNOWN if float in (type(left), type(right)) else NotImplemented

    return apply_operator, lambda right, left: apply_operator(left, right)


def _to_terms(size: int | Dim) -> _Terms:
    if isinstance(size, Dim):
        return size.terms
    return {(): size} if size else {}


def _to_size(terms: _Terms) -> Size:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get((), 0)
    if max(map(abs, terms.values())).bit_length() > _MAX_COEFFICIENT_BITS:
        return UNKNOWN
    dim = Dim(terms)
    return dim if len(dim.text) <= _MAX_TEXT_LENGTH else UNKNOWN


def _add_terms(left: _Terms, right: _Terms, sign: int = 1) -> Size:
    sums = {
        monomial: left.get(monomial, 0) + sign * coefficient
        for monomial, coefficient in right.items()
    }
    return _to_size(left | sums)


def _multiply_terms(left: _Terms, right: _Terms) -> Size:
    product: _Terms = {}
    for left_monomial, left_coefficient in left.items():
        for right_monomial, right_coefficient in right.items():
            monomial = tuple(sorted(left_monomial + right_monomial))
            product[monomial] = product.get(monomial, 0) + left_coefficient * right_coefficient
    return _to_size(product)


def _divide_monomial(dividend: _Monomial, divisor: _Monomial) -> _Monomial | None:
    """Return the exact quotient, or None if `divisor` does not divide `dividend`."""
    remaining = list(dividend)
    for atom in divisor:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


def _divide_with_remainder(dividend: _Terms, divisor: _Terms) -> tuple[Size, Size]:
    """Return (quotient, remainder) such that dividend = quotient * divisor + remainder."""
    if not divisor:
        raise ZeroDivisionError("division by zero")
    if dividend == divisor:
        return 1, 0
    if len(divisor) > 1:
        return 0, _to_size(dividend)
    ((divisor_monomial, divisor_coefficient),) = divisor.items()
    quotient: _Terms = {}
    remainder: _Terms = {}
    for monomial, coefficient in dividend.items():
        reduced = _divide_monomial(monomial, divisor_monomial)
        if reduced is not None and (coefficient % divisor_coefficient == 0 or not monomial):
            quotient[reduced], remainder[monomial] = divmod(coefficient, divisor_coefficient)
        else:
            remainder[monomial] = coefficient
    return _to_size(quotient), _to_size(remainder)


def _divide_terms(operation: str, dividend: _Terms, divisor_terms: _Terms) -> Size:
    """Compute `//` or `%`. The part that does not simplify becomes an atom."""
    quotient, remainder = _divide_with_remainder(dividend, divisor_terms)
    divisor = _to_size(divisor_terms)
    if remainder == 0 or (
        compare_less_equal(0, remainder) is True
        and compare_less_equal(remainder + 1, divisor) is True
    ):
        return quotient if operation == "//" else remainder
    if isinstance(remainder, Unknown) or isinstance(divisor, Unknown):
        return UNKNOWN
    (low, high), (divisor_low, divisor_high) = compute_bounds(remainder), compute_bounds(divisor)
    text = f"{_format_operand(remainder)} {operation} {_format_operand(divisor)}"
    if divisor_low < 0:
        low, high = -math.inf, math.inf
    elif operation == "%":
        low, high = 0, divisor_high - 1
    else:
        smallest_divisor = max(divisor_low, 1)
        low, high = min(low, 0), high if high == math.inf else max(high, 0) // smallest_divisor
    atom = _to_size({(Atom(text, low, high, operation, (remainder, divisor)),): 1})
    return quotient + atom if operation == "//" else atom


def _format_operand(size: int | Dim) -> str:
    text = str(size)
    return text if text.isidentifier() or text.isdigit() else f"({text})"


def _format_term(monomial: _Monomial, coefficient: int) -> str:
    """Format a term without its sign."""
    is_single_atom = len(monomial) == 1 and coefficient == 1
    factors = [
        f"({atom.text})" if atom.operation in ("//", "%") and not is_single_atom else atom.text
        for atom in monomial
    ]
    if abs(coefficient) != 1 or not factors:
        factors.insert(0, str(abs(coefficient)))
    return "*".join(factors)


class Dim:
    """A size that depends on symbols, such as `2*N + 1`. `TensorType` creates it from text.

    It supports `+ - * // %`, and it equals and hashes as its text. Ordering it, or converting it
    to `bool` or `int`, raises `TypeError`.

    Attributes:
        text: The expression in normal form.
    """

    __slots__ = ("terms", "text")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        ordered = sorted(terms.items(), key=lambda term: (-len(term[0]), term[1] < 0, term[0]))
        text = "".join(
            (" - " if coefficient < 0 else " + ") + _format_term(monomial, coefficient)
            for monomial, coefficient in ordered
        )
        self.text = text[3:] if text[1] == "+" else f"-{text[3:]}"

    __add__, __radd__ = _make_operator_methods(_add_terms)
    __sub__, __rsub__ = _make_operator_methods(lambda left, right: _add_terms(left, right, -1))
    __mul__, __rmul__ = _make_operator_methods(_multiply_terms)
    __floordiv__, __rfloordiv__ = _make_operator_methods(lambda *pair: _divide_terms("//", *pair))
    __mod__, __rmod__ = _make_operator_methods(lambda *pair: _divide_terms("%", *pair))
    __truediv__, __rtruediv__ = _make_operator_methods(lambda left, right: UNKNOWN)
    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __int__ = raise_undecided

    def __neg__(self) -> Size:
        return _add_terms({}, self.terms, -1)

    def __eq__(self, other: object) -> bool:
        return self.text == (other.text if isinstance(other, Dim) else other)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def substitute(self, values: Mapping[str, object], **operations: Callable[..., object]) -> Any:
        """Replace symbols by values.

        Args:
            values: The value of each symbol, by name. Other symbols remain.
            **operations: The functions `min` and `max`, if the values are of another library's
                symbolic type.

        Returns:
            The value of the expression: an int if every symbol was given an int.

        Raises:
            ZeroDivisionError: A divisor is zero for these values.
        """

        def evaluate_atom(atom: Atom) -> Any:
            if not atom.operation:
                return values.get(atom.text, make_symbol(atom.text))
            operands = (
                operand.substitute(values, **operations) if isinstance(operand, Dim) else operand
                for operand in atom.operands
            )
            return operations.get(atom.operation, _OPERATIONS[atom.operation])(*operands)

        return sum(
            math.prod(map(evaluate_atom, monomial), start=coefficient)
            for monomial, coefficient in self.terms.items()
        )


type Size = int | Dim | Unknown
type Truth = bool | Unknown

SYMBOLIC_TYPES = (Dim, Unknown)  # `Dim | Unknown` would be built again in every call.


def make_symbol(name: str, high: float = math.inf) -> Dim:
    """Create the symbol `name`, which ranges from 0 to `high` inclusive."""
    return Dim({(Atom(name, high=high),): 1})


def compute_bounds(size: int | Dim) -> tuple[float, float]:
    """Return a lower and an upper bound of `size` by interval arithmetic; they may not be tight."""
    total_low: float = 0
    total_high: float = 0
    for monomial, coefficient in _to_terms(size).items():
        low: float = coefficient
        high: float = coefficient
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
            low, high = min(corners), max(corners)
        total_low += low
        total_high += high
    return total_low, total_high


def compare_less_equal(left: Any, right: Any) -> Truth:
    """Return whether left <= right, or UNKNOWN if that depends on the symbols."""
    if not isinstance(left, SYMBOLIC_TYPES) and not isinstance(right, SYMBOLIC_TYPES):
        return bool(left <= right)
    difference = right - left
    if isinstance(difference, Unknown):
        return UNKNOWN
    low, high = compute_bounds(difference)
    return True if low >= 0 else False if high < 0 else UNKNOWN


def compare_equal(left: object, right: object) -> Truth:
    """Return whether two sizes or tuples of sizes are equal, or UNKNOWN if that is undecided."""
    if isinstance(left, Unknown) or isinstance(right, Unknown):
        return UNKNOWN
    if isinstance(left, tuple) and isinstance(right, tuple):
        comparisons = list(map(compare_equal, left, right))
        if len(left) != len(right) or False in comparisons:
            return False
        return UNKNOWN if UNKNOWN in comparisons else True
    if not isinstance(left, Dim) and not isinstance(right, Dim):
        return bool(left == right)
    if not isinstance(left, int | float | Dim) or not isinstance(right, int | float | Dim):
        return False
    difference = left - right
    if not isinstance(difference, Dim):
        return UNKNOWN if isinstance(difference, Unknown) else bool(difference == 0)
    low, high = compute_bounds(difference)
    terms = difference.terms
    divisor = math.gcd(*(coefficient for monomial, coefficient in terms.items() if monomial))
    return False if low > 0 or high < 0 or terms.get((), 0) % divisor else UNKNOWN


def _compute_extremum(select: Callable[[float, float], float], left: object, right: object) -> Any:
    for smaller, larger in ((left, right), (right, left)):
        if compare_less_equal(smaller, larger) is True:
            return smaller if select is min else larger
    if not isinstance(left, int | Dim) or not isinstance(right, int | Dim):
        return UNKNOWN
    operands = tuple(sorted((left, right), key=lambda size: (isinstance(size, int), str(size))))
    low, high = map(select, compute_bounds(left), compute_bounds(right))
    name = "min" if select is min else "max"  # torch.export replaces both by nameless objects.
    text = f"{name}({operands[0]}, {operands[1]})"
    return _to_size({(Atom(text, low, high, name, operands),): 1})


def compute_minimum(left: object, right: object) -> Any:
    """Return the smaller of two sizes, as a `min` atom if that is undecided."""
    return _compute_extremum(min, left, right)


def compute_maximum(left: object, right: object) -> Any:
    """Return the larger of two sizes, as a `max` atom if that is undecided."""
    return _compute_extremum(max, left, right)


_OPERATIONS: dict[object, Callable[..., object]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": compute_minimum,
    "max": compute_maximum,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def evaluate_size_expression(
    node: ast.expr, value_of: Callable[[str], object] = make_symbol
) -> Any:
    """Evaluate an integer expression, in which `value_of` gives the value of each name."""
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return value
        case ast.Name(id=name):
            return value_of(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate_size_expression(operand, value_of)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATIONS:
            return _OPERATIONS[type(op)](
                evaluate_size_expression(left, value_of), evaluate_size_expression(right, value_of)
            )
        case ast.Call(ast.Name(id="min" | "max" as name), args=[left, right], keywords=[]):
            return _OPERATIONS[name](
                evaluate_size_expression(left, value_of), evaluate_size_expression(right, value_of)
            )
    raise ValueError(f"{ast.unparse(node)!r} is not made of names, integers, + - * // %, min, max")


def parse_size(text: str) -> Size:
    """Parse a size such as "N" or "2*N + 1". "?" gives UNKNOWN."""
    if text.strip() == "?":
        return UNKNOWN
    try:
        size: Size = evaluate_size_expression(parse_expression(text))
    except ZeroDivisionError:
        raise ValueError(f"{text!r} divides by zero") from None
    return size
