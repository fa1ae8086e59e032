"""The SMT variables that stand for the search variables, and the values that they should have."""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from random import Random
from typing import Any, NamedTuple, Protocol

from opreg.model.attrs import Attr, AttrType
from opreg.testing.cases.smt.symbolic_values import SymbolicList, convert_constant, merge_values
from opreg.testing.cases.smt.terms import (
    Boolean,
    Term,
    conjoin,
    disjoin,
    is_at_most,
    is_between,
    is_equal,
)
from opreg.testing.cases.space import filter_valid_values, list_samples

type Model = Callable[[Term], int]
"""Returns the value of an integer variable."""


class Priority(IntEnum):
    """Of preferences that conflict, the one with the lowest priority is dropped."""

    EXACT_SIZE = 0
    SEVERAL_ELEMENTS = 1
    EXACT_NUMBER = 2
    NEAR = 3
    LENGTH = 4
    REQUIREMENT = 5
    MODERATE = 6
    MODE = 7
    DTYPE = 8
    AFFORDABLE = 9
    NOT_EMPTY = 10


class Preference(NamedTuple):
    priority: Priority
    condition: Boolean


_DISTANCES = (
    (Priority.SEVERAL_ELEMENTS, 4),
    (Priority.NEAR, 16),
    (Priority.NEAR, 64),
    (Priority.MODERATE, 256),
    (Priority.AFFORDABLE, 4096),
    (Priority.AFFORDABLE, 2**17),
)


class EncodedVariable(Protocol):
    @property
    def value(self) -> object:
        """The symbolic value that rules read."""

    def has_value(self, value: Any) -> Boolean:
        """Return the condition that the variable equals `value`."""

    def decode(self, model: Model) -> Any:
        """Return the value in `model`."""

    def iter_scalars(self, preferred: Any, model: Model | None) -> Iterator["PreferredScalar"]:
        """Yield the scalars that are in use in `model`, or else in `preferred`."""


class PreferredScalar(NamedTuple):
    """An integer variable with its preferred value, or None for any."""

    term: Term
    preferred: int | None
    priority: Priority

    def list_fallbacks(self, random: Random) -> list[Preference]:
        """Return the preferences for a variable that does not have its preferred value."""
        term, is_size = self.term, self.priority == Priority.EXACT_SIZE
        if self.priority in (Priority.MODE, Priority.DTYPE):
            return []
        center = random.randint(2, 3) if self.preferred is None else self.preferred
        if self.priority == Priority.LENGTH:
            return [
                Preference(Priority.LENGTH, is_at_most(term, max(center, 2))),
                Preference(Priority.REQUIREMENT, is_at_most(term, max(center, 4))),
            ]
        preferences = [
            Preference(priority, is_between(-distance, term, abs(center) + distance))
            for priority, distance in _DISTANCES
        ]
        if self.preferred is None:
            preferences.append(Preference(Priority.EXACT_SIZE, is_equal(term, center)))
        if is_size and center > 1:
            preferences.append(Preference(Priority.SEVERAL_ELEMENTS, is_at_most(2, term)))
        if is_size and center:
            preferences.append(Preference(Priority.NOT_EMPTY, is_at_most(1, term)))
        return preferences


class FiniteVariable:
    """One of a list of values."""

    def __init__(self, name: str, options: Sequence[object], priority: Priority) -> None:
        self._options, self._priority = options, priority
        self._indices = {repr(option): index for index, option in enumerate(options)}
        self._index = Term(name, (), "Int", 0, len(options) - 1)
        self.value = merge_values(
            (is_equal(self._index, index), convert_constant(option))
            for index, option in enumerate(options)
        )

    def has_value(self, value: object) -> Boolean:
        return is_equal(self._index, self._indices.get(repr(value), -1))

    def decode(self, model: Model) -> object:
        return self._options[model(self._index)]

    def iter_scalars(self, preferred: object, model: Model | None) -> Iterator[PreferredScalar]:
        yield PreferredScalar(self._index, self._indices.get(repr(preferred)), self._priority)


class IntegerVariable:
    def __init__(
        self, name: str, priority: Priority, low: float = -math.inf, high: float = math.inf
    ) -> None:
        self.value, self._priority = Term(name, (), "Int", low, high), priority

    def has_value(self, value: object) -> Boolean:
        return type(value) is int and is_equal(self.value, value)

    def decode(self, model: Model) -> int:
        return model(self.value)

    def iter_scalars(self, preferred: object, model: Model | None) -> Iterator[PreferredScalar]:
        number = preferred if type(preferred) is int else None
        yield PreferredScalar(self.value, number, self._priority)


class ListVariable:
    def __init__(self, name: str, elements: Sequence[EncodedVariable], min_length: int = 0) -> None:
        self._elements = elements
        self._length = Term(name, (), "Int", min_length, len(elements))
        self.value = SymbolicList(self._length, tuple([element.value for element in elements]))

    def has_value(self, value: object) -> Boolean:
        if not isinstance(value, tuple):
            return False
        pairs = zip(self._elements, value, strict=False)
        items = [element.has_value(item) for element, item in pairs]
        return conjoin(is_equal(self._length, len(value)), *items)

    def decode(self, model: Model) -> tuple[object, ...]:
        return tuple([element.decode(model) for element in self._elements[: model(self._length)]])

    def iter_scalars(self, preferred: object, model: Model | None) -> Iterator[PreferredScalar]:
        items = preferred if isinstance(preferred, tuple) else ()
        yield PreferredScalar(self._length, len(items), Priority.LENGTH)
        for index, element in enumerate(
            self._elements[: model(self._length) if model else len(items)]
        ):
            yield from element.iter_scalars(items[index] if index < len(items) else None, model)


class UnionVariable:
    def __init__(self, name: str, parts: Sequence[EncodedVariable]) -> None:
        self._parts = parts
        self._index = Term(name, (), "Int", 0, len(parts) - 1)
        self.value = merge_values((is_equal(self._index, i), p.value) for i, p in enumerate(parts))

    def has_value(self, value: object) -> Boolean:
        parts = enumerate(self._parts)
        return disjoin(*[conjoin(is_equal(self._index, i), p.has_value(value)) for i, p in parts])

    def decode(self, model: Model) -> object:
        return self._parts[model(self._index)].decode(model)

    def iter_scalars(self, preferred: object, model: Model | None) -> Iterator[PreferredScalar]:
        matches = [part.has_value(preferred) is not False for part in self._parts]
        index = matches.index(True) if any(matches) else 0
        yield PreferredScalar(self._index, index, Priority.MODE)
        yield from self._parts[model(self._index) if model else index].iter_scalars(
            preferred, model
        )


class AttrEncoder(NamedTuple):
    """Makes the variable of an attr.

    Attributes:
        attr: The attr.
        candidates: Values for the parts of its type that are neither integers nor lists.
        max_length: The capacity of a list.
    """

    attr: Attr
    candidates: Sequence[object]
    max_length: int

    def encode_type(self, name: str, attr_type: AttrType) -> EncodedVariable:
        attr = self.attr
        if attr_type.name == "union":
            parts = enumerate(attr_type.parts)
            return UnionVariable(name, [self.encode_type(f"{name}_{i}", p) for i, p in parts])
        if attr_type.name == "list":
            names = [f"{name}_{index}" for index in range(self.max_length)]
            return ListVariable(name, [self.encode_type(n, attr_type.parts[0]) for n in names])
        if attr_type.name == "int" and not attr.choices:
            low = -math.inf if attr.min is None else math.ceil(attr.min)
            high = math.inf if attr.max is None else math.floor(attr.max)
            return IntegerVariable(name, Priority.EXACT_NUMBER, low, high)
        candidates = [*list_samples(attr_type, attr.choices), *self.candidates]
        options = filter_valid_values(attr._replace(type=attr_type.name), candidates)
        is_mode = attr.choices or attr_type.name != "float"
        return FiniteVariable(name, options, Priority.MODE if is_mode else Priority.EXACT_NUMBER)
