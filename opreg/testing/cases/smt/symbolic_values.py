"""Symbolic counterparts of the values of the rule language. See Note [rule values].

A value is a term, a `SymbolicList`, a `Choice` among values of different kinds, or a concrete
scalar. UNKNOWN also stands for whatever is not encoded. It passes every check, so an encoding may
allow more than the contract does, but never less.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from opreg.model.dims import UNKNOWN
from opreg.testing.cases.smt import terms
from opreg.testing.cases.smt.terms import Boolean, Number, Term, conjoin, disjoin, negate

type Alternative = tuple[Boolean, object]
"""A guard, and the value that applies if it holds."""


@dataclass(frozen=True, slots=True, eq=False)
class SymbolicList:
    """The first `length` of `items`."""

    length: Number
    items: tuple[object, ...]

    def iter_items(self) -> Iterator[Alternative]:
        """Yield each item, with the condition that it is part of the list."""
        for index, item in enumerate(self.items):
            yield terms.is_less(index, self.length), item


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    """Alternatives of different kinds, of which exactly one applies."""

    alternatives: tuple[Alternative, ...]


def make_list(items: Iterable[object]) -> SymbolicList:
    elements = tuple(items)
    return SymbolicList(len(elements), elements)


def convert_constant(value: object) -> object:
    return make_list(map(convert_constant, value)) if isinstance(value, tuple) else value


def list_alternatives(value: object) -> Sequence[Alternative]:
    return value.alternatives if isinstance(value, Choice) else ((True, value),)


def _get_kind(value: object) -> str:
    """Return a key that is equal for values that merge into one."""
    if isinstance(value, Term | int):
        return terms.get_sort(value)
    return "list" if isinstance(value, SymbolicList) else repr(value)


def merge_values(alternatives: Iterable[Alternative]) -> object:
    """Return the value that equals each alternative under its guard. Guards are disjoint."""
    groups: dict[str, list[Alternative]] = {}
    for outer_guard, value in alternatives:
        for inner_guard, part in list_alternatives(value):
            if (guard := conjoin(outer_guard, inner_guard)) is not False:
                groups.setdefault(_get_kind(part), []).append((guard, part))
    merged = [
        (disjoin(*[guard for guard, _ in group]), _merge_group(group)) for group in groups.values()
    ]
    return Choice(tuple(merged)) if len(merged) > 1 else merged[0][1] if merged else UNKNOWN


def _merge_group(group: Sequence[Alternative]) -> object:
    result = group[-1][1]
    if all(value is result for _, value in group):
        return result
    if lists := [(guard, value) for guard, value in group if isinstance(value, SymbolicList)]:
        length = _merge_group([(guard, value.length) for guard, value in lists])
        assert isinstance(length, Term | int)
        items = [
            merge_values((guard, v.items[index]) for guard, v in lists if index < len(v.items))
            for index in range(max(len(value.items) for _, value in lists))
        ]
        return SymbolicList(length, tuple(items))
    for guard, value in reversed(group[:-1]):
        if isinstance(value, Term | int) and isinstance(result, Term | int):
            result = terms.select(guard, value, result)
    return result


def select_value(condition: Boolean, if_true: object, if_false: object) -> object:
    return merge_values([(condition, if_true), (negate(condition), if_false)])


def _list_booleans(value: object) -> list[tuple[Boolean, Boolean]]:
    return [
        (guard, part)
        for guard, part in list_alternatives(value)
        if isinstance(part, bool) or (isinstance(part, Term) and part.sort == "Bool")
    ]


def is_true(value: object) -> Boolean:
    return disjoin(*[conjoin(guard, part) for guard, part in _list_booleans(value)])


def is_false(value: object) -> Boolean:
    return disjoin(*[conjoin(guard, negate(part)) for guard, part in _list_booleans(value)])


def is_identical(value: object, singleton: object) -> Boolean:
    """Return the condition that `value` is None, or that it is UNKNOWN."""
    return disjoin(*[guard for guard, part in list_alternatives(value) if part is singleton])


def negate_truth(value: object) -> object:
    return select_value(is_identical(value, UNKNOWN), UNKNOWN, is_false(value))


def conjoin_truths(conditions: Iterable[Alternative]) -> object:
    """Return the three-valued AND of those conditions whose guards hold."""
    pairs = list(conditions)
    has_false = disjoin(*[conjoin(guard, is_false(value)) for guard, value in pairs])
    has_unknown = disjoin(*[conjoin(guard, is_identical(v, UNKNOWN)) for guard, v in pairs])
    return select_value(conjoin(has_unknown, negate(has_false)), UNKNOWN, negate(has_false))


def disjoin_truths(conditions: Iterable[Alternative]) -> object:
    return negate_truth(conjoin_truths((guard, negate_truth(v)) for guard, v in conditions))


def compare_values(left: object, right: object) -> object:
    """Return the three-valued result of `left == right`."""
    return merge_values(
        (conjoin(left_guard, right_guard), _compare_parts(left_part, right_part))
        for (left_guard, left_part), (right_guard, right_part) in product(
            list_alternatives(left), list_alternatives(right)
        )
    )


def _compare_parts(left: object, right: object) -> object:
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if left is right:
        return True
    if isinstance(left, SymbolicList) and isinstance(right, SymbolicList):
        pairs = zip(left.iter_items(), right.items, strict=False)
        comparisons = [(guard, compare_values(item, other)) for (guard, item), other in pairs]
        return conjoin_truths([(True, terms.is_equal(left.length, right.length)), *comparisons])
    if isinstance(left, Term | int | float) and isinstance(right, Term | int | float):
        if (terms.get_sort(left) == "Bool") == (terms.get_sort(right) == "Bool"):
            return terms.is_equal(left, right)
        return UNKNOWN
    return (left == right) is True


def get_item(items: Sequence[object], index: Number) -> object:
    """Return the item at a non-negative index that is in range."""
    return merge_values((terms.is_equal(index, i), item) for i, item in enumerate(items))


def concatenate_lists(*lists: SymbolicList) -> SymbolicList:
    result = make_list(())
    for right in lists:
        columns = [[alternative] for alternative in result.iter_items()]
        columns += [[] for _ in right.items]
        for offset in range(len(result.items) + 1):
            starts_here = terms.is_equal(result.length, offset)
            for index, item in enumerate(right.items, offset):
                columns[index].append((starts_here, item))
        items = map(merge_values, columns)
        result = SymbolicList(terms.add(result.length, right.length), tuple(items))
    return result


def filter_items(items: Iterable[Alternative]) -> SymbolicList:
    """Return the list of the items whose guards hold."""
    count: Number = 0
    columns: list[list[Alternative]] = []
    for guard, item in items:
        if guard is not False:
            columns.append([])
            for index, column in enumerate(columns):
                column.append((conjoin(guard, terms.is_equal(count, index)), item))
            count = terms.add(count, terms.select(guard, 1, 0))
    return SymbolicList(count, tuple(map(merge_values, columns)))
