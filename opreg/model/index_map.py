"""Index maps, such as (i, j) -> (i, j // 4, j % 4): quasi-affine functions of tensor indices."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

from opreg.model.dims import Atom, Dim, compute_maximum, evaluate_size_expression, make_symbol
from opreg.model.syntax import parse_expression
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name, truncate_repr


class Digit(NamedTuple):
    """One term `scale * (base % upper // lower)` of output `axis`: a mixed-radix digit of `base`.

    `upper` is None for the most significant digit.
    """

    axis: int
    scale: int
    base: Dim
    lower: int
    upper: int | None


class IndexMap:
    """A map from the indices of a tensor to the indices of another.

    Args:
        definition: Text such as "(i) -> (i // 4, i % 4)", or the equivalent lambda. Each output
            is built from the indices with `+` and `-`, and with `*`, `//` and `%` by integers.

    Raises:
        CallError: `definition` is not such a map.
    """

    __slots__ = ("indices", "outputs", "text")

    indices: tuple[str, ...]
    outputs: tuple[Any, ...]
    text: str

    def __new__(cls, definition: str | Callable[..., object] | IndexMap) -> IndexMap:
        try:
            return as_index_map(definition)
        except ValueError as error:
            raise CallError(f"IndexMap: {error}") from None

    @classmethod
    def from_expressions(cls, indices: Sequence[str], outputs: Sequence[object]) -> IndexMap:
        """Create a map from index names and output expressions, without validating them."""
        index_map = object.__new__(cls)
        index_map.indices, index_map.outputs = tuple(indices), tuple(outputs)
        index_map.text = f"({', '.join(indices)}) -> ({', '.join(map(str, outputs))})"
        return index_map

    def __reduce__(self) -> tuple[type[IndexMap], tuple[str]]:
        return IndexMap, (self.text,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexMap) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"IndexMap({self.text!r})"

    def __call__(self, *index: Any) -> tuple[Any, ...]:
        """Apply the map to an index.

        Args:
            *index: One integer, or one array of integers, for each input axis.

        Returns:
            The index on each output axis.

        Raises:
            CallError: The number of indices differs from the map's rank.
        """
        values = self._bind_indices(index)
        return tuple(
            output.substitute(values) if isinstance(output, Dim) else output
            for output in self.outputs
        )

    def _bind_indices(self, items: Sequence[Any]) -> dict[str, Any]:
        if len(items) != len(self.indices):
            raise CallError(f"{self} is for rank {len(self.indices)}, not {len(items)}")
        return dict(zip(self.indices, items, strict=True))

    def output_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """Compute the shape of the tensor that the map produces.

        Args:
            shape: The input shape. Its dims may be symbolic.

        Returns:
            The maximum index plus one on each output axis. `e % k` always has size `k`.

        Raises:
            CallError: The rank of `shape` differs from the map's.
        """
        max_indices = self._bind_indices([dim - 1 for dim in shape])
        return tuple(
            compute_maximum(_compute_maximum(output, max_indices) + 1, 0) for output in self.outputs
        )

    def check_is_layout(self) -> None:
        """Check that the map only permutes, splits and fuses axes.

        Raises:
            CallError: An output shifts, strides or reverses an axis.
        """
        for output in self.outputs:
            terms = output.terms if isinstance(output, Dim) else {(): output}
            starts_at_zero = not terms.get(()) and (output == 0 or min(terms.values()) == 1)
            if not starts_at_zero or not _is_monotonic(output):
                raise CallError(
                    f"unsupported index map {self}: {output} shifts, strides or reverses an axis, "
                    "and a layout only permutes, splits and fuses them"
                )

    def find_digits(self, shape: Sequence[int]) -> dict[Dim, list[Digit]] | None:
        """Return the digits of each base, least significant first, or None if any is missing."""
        max_indices = self._bind_indices([dim - 1 for dim in shape])
        return _decompose_into_digits(list(self.outputs), max_indices)

    def inverse(self, shape: Sequence[int]) -> IndexMap:
        """Compute the inverse map for tensors of one shape.

        Args:
            shape: The input shape.

        Returns:
            The map from output indices to input indices. Padding maps outside `shape`.

        Raises:
            CallError: The outputs do not contain every digit of every index.
        """
        max_indices = self._bind_indices([dim - 1 for dim in shape])
        names = [f"j{axis}" for axis in range(len(self.outputs))]
        solved: dict[str, Any] = {name: 0 for name, largest in max_indices.items() if largest <= 0}
        equations = list(zip(self.outputs, map(make_symbol, names), strict=True))
        while equations:
            digits_by_base = _decompose_into_digits([left for left, _ in equations], max_indices)
            values = digits_by_base and _solve_bases(digits_by_base, equations, max_indices)
            equations = []
            for base, value in (values or {}).items():
                if base.text in max_indices:
                    solved[base.text] = value
                else:
                    equations.append((base, value))
        if missing := [name for name in self.indices if name not in solved]:
            raise CallError(
                f"{self} has no inverse on {list(shape)}: {missing[0]} cannot be recovered"
            )
        return IndexMap.from_expressions(names, [solved[name] for name in self.indices])


def as_index_map(definition: Any) -> IndexMap:
    """Like `IndexMap(definition)`, but raise ValueError."""
    if isinstance(definition, IndexMap):
        return definition
    if isinstance(definition, str):
        return _parse_index_map(definition)
    try:
        parameters = inspect.signature(definition).parameters.values()
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            raise TypeError("it must name each index")
        names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        outputs = definition(*map(make_symbol, names))
    except Exception as error:
        raise ValueError(
            f"cannot trace {truncate_repr(definition)} as an index map: {error}"
        ) from None
    return _make_validated_map(names, outputs if isinstance(outputs, tuple | list) else [outputs])


@lru_cache(maxsize=256)
def _parse_index_map(text: str) -> IndexMap:
    left, arrow, right = text.partition("->")
    if not arrow:
        raise ValueError(
            f"expected text such as '(i) -> (i // 4, i % 4)', got {truncate_repr(text)}"
        )
    sides = [parse_expression(side) for side in (left, right)]
    indices, outputs = (side.elts if isinstance(side, ast.Tuple) else [side] for side in sides)
    names = [getattr(node, "id", "") for node in indices]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"the indices of {truncate_repr(text)} must be distinct names")

    def lookup_index(name: str) -> Dim:
        if name not in names:
            raise ValueError(format_unknown_name("index", name, names))
        return make_symbol(name)

    try:
        return _make_validated_map(
            names, [evaluate_size_expression(node, lookup_index) for node in outputs]
        )
    except ZeroDivisionError:
        raise ValueError(f"{truncate_repr(text)} divides by zero") from None


def _make_validated_map(names: Sequence[str], outputs: Sequence[object]) -> IndexMap:
    for output in outputs:
        if not _is_quasi_affine(output, names):
            raise ValueError(
                f"{truncate_repr(output)} must be made of indices, "
                "sums, and *, // and % by integers"
            )
    return IndexMap.from_expressions(names, outputs)


def _iter_atoms(expression: object) -> Iterator[tuple[int, Atom]]:
    """Yield the coefficient and the atom of each non-constant term."""
    for factors, scale in expression.terms.items() if isinstance(expression, Dim) else ():
        yield from ((scale, atom) for atom in factors)


def _is_quasi_affine(expression: object, names: Sequence[str]) -> bool:
    if not isinstance(expression, Dim):
        return type(expression) is int
    is_linear = all(len(factors) < 2 for factors in expression.terms)
    return is_linear and all(
        _is_quasi_affine_atom(atom, names) for _, atom in _iter_atoms(expression)
    )


def _is_quasi_affine_atom(atom: Atom, names: Sequence[str]) -> bool:
    if not atom.operation:
        return atom.text in names
    if atom.operation not in ("//", "%"):
        return False
    dividend, divisor = atom.operands
    return type(divisor) is int and divisor > 0 and _is_quasi_affine(dividend, names)


def _is_monotonic(expression: object) -> bool:
    return all(
        scale > 0 and (not atom.operation or _is_monotonic(atom.operands[0]))
        for scale, atom in _iter_atoms(expression)
    )


def _compute_maximum(expression: Any, max_indices: Mapping[str, object]) -> Any:
    """Return the maximum of a monotonic expression, given the maximum of each index."""
    if not isinstance(expression, Dim):
        return expression
    total: Any = 0
    for factors, scale in expression.terms.items():
        term: Any = scale
        for atom in factors:
            if atom.operation and _uses_index(atom, max_indices):
                inner, divisor = atom.operands
                term *= (
                    divisor - 1
                    if atom.operation == "%"
                    else _compute_maximum(inner, max_indices) // divisor
                )
            else:
                term *= max_indices.get(atom.text, Dim({(atom,): 1}))
        total += term
    return total


def _uses_index(atom: Atom, indices: Mapping[str, object]) -> bool:
    inner = (inner_atom for operand in atom.operands for _, inner_atom in _iter_atoms(operand))
    return atom.text in indices or any(_uses_index(inner_atom, indices) for inner_atom in inner)


def _parse_digit(atom: Atom) -> tuple[Dim, int, int | None]:
    """Return the base, lower and upper of an atom of the form `base % upper // lower`."""
    if not atom.operation:
        return make_symbol(atom.text), 1, None
    base, divisor = cast("tuple[Dim, int]", atom.operands)
    lower, upper = 1, None
    if [*base.terms.values()] == [1]:
        inner_base, inner_lower, inner_upper = _parse_digit(next(_iter_atoms(base))[1])
        if inner_upper is None or inner_upper % (inner_lower * divisor) == 0:
            base, lower, upper = inner_base, inner_lower, inner_upper
    if atom.operation == "//":
        return base, lower * divisor, upper
    return base, lower, lower * divisor


def _decompose_into_digits(
    outputs: Sequence[object], max_indices: Mapping[str, int]
) -> dict[Dim, list[Digit]] | None:
    """Group the terms of `outputs` by base. Return None unless each base is complete."""
    digits_by_base: dict[Dim, list[Digit]] = {}
    for axis, output in enumerate(outputs):
        for scale, atom in _iter_atoms(output):
            digit = Digit(axis, scale, *_parse_digit(atom))
            digits_by_base.setdefault(digit.base, []).append(digit)
    for base, digits in digits_by_base.items():
        digits.sort(key=lambda digit: digit.lower)
        if [digit.lower for digit in digits] != [1, *(digit.upper for digit in digits[:-1])]:
            return None
        if digits[-1].upper is not None and _compute_maximum(base, max_indices) >= digits[-1].upper:
            return None
    return digits_by_base


def get_digit_extent(digit: Digit, max_indices: Mapping[str, int]) -> int:
    """Return the number of values that `digit` takes."""
    if digit.upper is not None:
        return digit.upper // digit.lower
    return int(_compute_maximum(digit.base, max_indices) // digit.lower + 1)


def _solve_bases(
    digits_by_base: Mapping[Dim, list[Digit]],
    equations: Sequence[tuple[Any, Any]],
    max_indices: Mapping[str, int],
) -> dict[Dim, Any] | None:
    """Solve `equations` for each base. Return None if the digits of one equation can overlap."""
    values: dict[Dim, Any] = dict.fromkeys(digits_by_base, 0)
    for axis, (left, remainder) in enumerate(equations):
        remainder -= left.terms.get((), 0) if isinstance(left, Dim) else left
        digits = [
            digit
            for base_digits in digits_by_base.values()
            for digit in base_digits
            if digit.axis == axis and get_digit_extent(digit, max_indices) > 1
        ]
        digits.sort(key=lambda digit: digit.scale)
        while digits:
            digit = digits.pop()
            lower_maximum = sum(
                other.scale * (get_digit_extent(other, max_indices) - 1) for other in digits
            )
            if lower_maximum >= digit.scale:
                return None
            values[digit.base] += remainder // digit.scale * digit.lower
            remainder %= digit.scale
    return values
