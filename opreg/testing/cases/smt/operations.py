"""The operators and built-in functions of the rule language, on symbolic values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

from opreg.infer.rules.functions import FUNCTIONS
from opreg.infer.rules.operators import OPERATOR_FUNCTIONS, RULE_FAILURES
from opreg.model.dims import UNKNOWN
from opreg.testing.cases.smt import terms
from opreg.testing.cases.smt.symbolic_values import (
    Choice,
    SymbolicList,
    compare_values,
    concatenate_lists,
    conjoin_truths,
    convert_constant,
    disjoin_truths,
    filter_items,
    get_item,
    is_false,
    is_identical,
    list_alternatives,
    make_list,
    merge_values,
    negate_truth,
    select_value,
)
from opreg.testing.cases.smt.terms import (
    Boolean,
    Number,
    Term,
    add,
    conjoin,
    disjoin,
    imply,
    is_at_most,
    is_between,
    is_equal,
    is_less,
    multiply,
    negate,
    select,
    subtract,
)

_MAX_EXPONENT = 20
_CONCRETE_FUNCTIONS = {
    **OPERATOR_FUNCTIONS,
    **{name: function.implementation for name, function in FUNCTIONS.items()},
}


class _OperandTypeError(Exception):
    """An operand has a type on which the concrete operation fails too."""


def _as_list(value: object) -> SymbolicList:
    if not isinstance(value, SymbolicList):
        raise _OperandTypeError
    return value


def _as_number(value: object) -> Number:
    if not isinstance(value, Term | int | float):
        raise _OperandTypeError
    return select(value, 1, 0) if isinstance(value, Term) and value.sort == "Bool" else value


def _wrap_in_list(value: object) -> SymbolicList:
    return value if isinstance(value, SymbolicList) else make_list([value])


def _get_constant(value: object) -> object:
    """Return the concrete rule value of `value`. Raise LookupError if it is symbolic."""
    if isinstance(value, SymbolicList) and isinstance(value.length, int):
        return tuple(map(_get_constant, value.items[: value.length]))
    if isinstance(value, Term | Choice | SymbolicList):
        raise LookupError
    return value


def _select_minimum(left: Number, right: Number) -> Number:
    return select(is_at_most(left, right), left, right)


def _select_maximum(left: Number, right: Number) -> Number:
    return select(is_at_most(left, right), right, left)


class SymbolicOperations:
    """Applies operations, and collects the conditions under which they do not fail.

    Attributes:
        max_length: The capacity of a list whose length is computed.
    """

    def __init__(self, max_length: int) -> None:
        self._requirements: list[Boolean] = []
        self.max_length = max_length
        self._path: Boolean = True
        self._free_variable_count = 0
        self._handlers = self._make_number_handlers() | self._make_list_handlers()

    def require(self, condition: Boolean) -> None:
        """Record that evaluation fails on the current path unless `condition` holds."""
        self._requirements.append(imply(self._path, condition))

    def take_requirements(self) -> Boolean:
        """Return the conjunction of the conditions that were recorded since the last call."""
        requirements, self._requirements = self._requirements, []
        return conjoin(*requirements)

    def require_equal(self, left: object, right: object) -> None:
        self.require(negate(is_false(compare_values(left, right))))

    @contextmanager
    def enter_path(self, guard: Boolean) -> Iterator[None]:
        """Evaluate code that runs only if `guard` holds."""
        outer, self._path = self._path, conjoin(self._path, guard)
        try:
            yield
        finally:
            self._path = outer

    def apply(self, name: str, *operands: object) -> object:
        """Apply a strict operator or a built-in function to each combination of alternatives."""
        results = []
        for combination in product(*map(list_alternatives, operands)):
            guard = conjoin(*[guard for guard, _ in combination])
            with self.enter_path(guard):
                try:
                    results.append((guard, self._apply_once(name, [v for _, v in combination])))
                except _OperandTypeError:
                    self.require(False)
        return merge_values(results)

    def _apply_once(self, name: str, operands: list[object]) -> object:
        if any(operand is UNKNOWN for operand in operands):
            return UNKNOWN
        try:
            function, constants = _CONCRETE_FUNCTIONS[name], list(map(_get_constant, operands))
        except LookupError:
            return self._handlers[name](*operands) if name in self._handlers else UNKNOWN
        try:
            return convert_constant(function(*constants))
        except RULE_FAILURES:
            raise _OperandTypeError from None

    def get_number(self, value: object) -> Number:
        """Return `value` as a term, which is unconstrained where `value` is not a number."""
        if isinstance(value, Term | int | float):
            return value
        self._free_variable_count += 1
        result: Number = Term(f"free{self._free_variable_count}", (), "Int")
        for guard, part in list_alternatives(value):
            if isinstance(part, Term | int | float):
                result = select(guard, _as_number(part), result)
        return result

    def _make_number_handlers(self) -> dict[str, Callable[..., object]]:
        def divide_by(function: Callable[[Number, Number], Number], a: Number, b: Number) -> Number:
            self.require(negate(is_equal(b, 0)))
            return function(a, b)

        functions: dict[str, Callable[..., object]] = {
            "add": add,
            "subtract": subtract,
            "multiply": multiply,
            "negative": partial(multiply, -1),
            "divide": partial(divide_by, terms.divide),
            "floor_divide": partial(divide_by, terms.floor_divide),
            "modulo": partial(divide_by, terms.compute_remainder),
            "ceil_div": lambda a, b: multiply(
                -1, divide_by(terms.floor_divide, multiply(-1, a), b)
            ),
            "power": self._raise_to_power,
            "less": is_less,
            "less_equal": is_at_most,
            "abs": lambda number: _select_maximum(number, multiply(-1, number)),
            "floor": terms.round_down,
            "wrap": self._normalize_index,
            "range": self._make_range,
            "ones": lambda length: self._generate_list(length, lambda _: 1),
            "check_number": lambda number: number,
        }
        return {
            name: partial(lambda f, *operands: f(*map(_as_number, operands)), function)
            for name, function in functions.items()
        }

    def _make_list_handlers(self) -> dict[str, Callable[..., object]]:
        return {
            "len": lambda items: _as_list(items).length,
            "as_list": _wrap_in_list,
            "is_list": lambda value: isinstance(value, SymbolicList),
            "concatenate": lambda *lists: concatenate_lists(*map(_as_list, lists)),
            "contains": lambda element, items: disjoin_truths(
                (guard, compare_values(element, item))
                for guard, item in _as_list(items).iter_items()
            ),
            "all": lambda items: conjoin_truths(_as_list(items).iter_items()),
            "any": lambda items: disjoin_truths(_as_list(items).iter_items()),
            "logical_not": negate_truth,
            "get_item": self._get_item,
            "get_slice": self._get_slice,
            "get_only_element": self._get_only_element,
            "list_indices": lambda items: self._make_range(_as_list(items).length),
            "check_shape": self._check_shape,
            "sum": partial(self._accumulate, "add", 0),
            "prod": partial(self._accumulate, "multiply", 1),
            "min": partial(self._find_extremum, _select_minimum),
            "max": partial(self._find_extremum, _select_maximum),
            "sorted": self._sort_items,
            "take": self._take_axes,
            "remove": self._remove_axes,
            "replace": self._replace_axes,
            "insert": self._insert_axes,
            "reduce": lambda shape, axes, keep_dims: select_value(
                keep_dims, self._replace_axes(shape, axes, 1), self._remove_axes(shape, axes)
            ),
            "broadcast": self._broadcast_shapes,
            "common": self._get_common_item,
        }

    def _raise_to_power(self, base: Number, exponent: Number) -> object:
        self.require(is_between(0, exponent, 63))
        powers: list[Number] = [1]
        for _ in range(_MAX_EXPONENT):
            powers.append(multiply(powers[-1], base))
        return select_value(is_less(_MAX_EXPONENT, exponent), UNKNOWN, get_item(powers, exponent))

    def _normalize_index(self, index: Number, length: Number) -> Number:
        self.require(conjoin(is_at_most(multiply(-1, length), index), is_less(index, length)))
        return select(is_less(index, 0), add(index, length), index)

    def _generate_list(self, length: Number, make_item: Callable[[int], object]) -> object:
        self.require(is_at_most(0, length))
        capacity = int(min(terms.get_range(length)[1], 2 * self.max_length))
        items = SymbolicList(length, tuple(map(make_item, range(capacity))))
        return select_value(is_at_most(length, capacity), items, UNKNOWN)

    def _make_range(self, *arguments: Number) -> object:
        start, stop, step = (0, *arguments, 1) if len(arguments) == 1 else (*arguments, 1)[:3]
        self.require(negate(is_equal(step, 0)))
        length = subtract(stop, start)
        if step != 1:
            length = multiply(-1, terms.floor_divide(multiply(-1, length), step))
        length = _select_maximum(0, length)
        return self._generate_list(length, lambda index: add(start, multiply(index, step)))

    def _get_item(self, items: object, index: object) -> object:
        values = _as_list(items)
        return get_item(values.items, self._normalize_index(_as_number(index), values.length))

    def _get_only_element(self, items: object) -> object:
        self.require(is_equal(_as_list(items).length, 1))
        return self._get_item(items, 0)

    def _get_slice(self, items: object, start: object, stop: object, step: object) -> object:
        values, step = _as_list(items), 1 if step is None else step
        if not isinstance(step, int) or not step:
            return UNKNOWN
        ends = [0, values.length] if step > 0 else [-1, subtract(values.length, 1)]

        def clamp_bound(bound: object, default: Number) -> Number:
            if bound is None:
                return default
            index = _as_number(bound)
            index = select(is_less(index, 0), add(index, values.length), index)
            return _select_maximum(ends[0], _select_minimum(index, ends[1]))

        first, last = map(clamp_bound, (start, stop), ends if step > 0 else ends[::-1])
        span = _select_maximum(0, subtract(last, first) if step > 0 else subtract(first, last))
        if abs(step) > 1:
            span = self.get_number(self.apply("ceil_div", span, abs(step)))
        capacity = int(min(terms.get_range(span)[1], len(values.items)))
        indices = [add(first, index * step) for index in range(capacity)]
        padded = [get_item(values.items, index) for index in indices]
        # An index that is out of range for every length is not part of the slice.
        return SymbolicList(span, tuple([item for item in padded if item is not UNKNOWN]))

    def _check_shape(self, shape: object) -> object:
        for guard, size in _as_list(shape).iter_items():
            with self.enter_path(guard):
                self.require(negate(is_false(self.apply("less_equal", 0, size))))
        return shape

    def _accumulate(self, name: str, identity: int, items: object) -> object:
        result: object = identity
        for guard, item in _as_list(items).iter_items():
            with self.enter_path(guard):
                result = select_value(guard, self.apply(name, result, item), result)
        return result

    def _find_extremum(
        self, select_extremum: Callable[[Number, Number], Number], *arguments: object
    ) -> object:
        values = _as_list(arguments[0]) if len(arguments) == 1 else make_list(arguments)
        self.require(is_less(0, values.length))
        result = self.get_number(values.items[0]) if values.items else 0
        for guard, item in values.iter_items():
            result = select(guard, select_extremum(result, self.get_number(item)), result)
        return result

    def _sort_items(self, items: object) -> object:
        values = _as_list(items)
        numbers = list(map(self.get_number, values.items))
        for end in range(1, len(numbers)):
            for index in range(end, 0, -1):
                left, right = numbers[index - 1 : index + 1]
                swap = conjoin(is_less(end, values.length), is_less(right, left))
                numbers[index - 1 : index + 1] = (
                    select(swap, right, left),
                    select(swap, left, right),
                )
        return SymbolicList(values.length, tuple(numbers))

    def _normalize_axes(self, axes: object, rank: Number) -> list[tuple[Boolean, Number]]:
        normalized: list[tuple[Boolean, Number]] = []
        for guard, item in _wrap_in_list(axes).iter_items():
            with self.enter_path(guard):
                axis = self._normalize_index(self.get_number(item), rank)
                self.require(conjoin(*[negate(is_equal(axis, other)) for _, other in normalized]))
            normalized.append((guard, axis))
        return normalized

    def _make_axis_mask(self, axes: object, rank: Number, capacity: int) -> list[Boolean]:
        normalized = self._normalize_axes(axes, rank)
        return [
            disjoin(*[conjoin(guard, is_equal(axis, index)) for guard, axis in normalized])
            for index in range(capacity)
        ]

    def _take_axes(self, shape: object, axes: object) -> object:
        sizes = _as_list(shape)
        items = [
            get_item(sizes.items, axis) for _, axis in self._normalize_axes(axes, sizes.length)
        ]
        return SymbolicList(_wrap_in_list(axes).length, tuple(items))

    def _remove_axes(self, shape: object, axes: object) -> object:
        sizes = _as_list(shape)
        mask = self._make_axis_mask(axes, sizes.length, len(sizes.items))
        pairs = zip(sizes.iter_items(), mask, strict=True)
        return filter_items((conjoin(guard, negate(bit)), size) for (guard, size), bit in pairs)

    def _replace_axes(self, shape: object, axes: object, new_size: object) -> object:
        sizes = _as_list(shape)
        mask = self._make_axis_mask(axes, sizes.length, len(sizes.items))
        pairs = zip(mask, sizes.items, strict=True)
        return SymbolicList(sizes.length, tuple(select_value(b, new_size, s) for b, s in pairs))

    def _insert_axes(self, shape: object, axes: object, new_size: object) -> object:
        sizes, added = _as_list(shape), _wrap_in_list(axes)
        rank, items = add(sizes.length, added.length), []
        source_index: Number = 0
        for is_new in self._make_axis_mask(axes, rank, len(sizes.items) + len(added.items)):
            items.append(select_value(is_new, new_size, get_item(sizes.items, source_index)))
            source_index = add(source_index, select(is_new, 0, 1))
        return SymbolicList(rank, tuple(items))

    def _broadcast_shapes(self, *arguments: object) -> object:
        shapes = make_list(arguments)
        if len(arguments) == 1 and (first := _as_list(arguments[0])).items:
            is_nested = not isinstance(first.items[0], Term | int)
            shapes = first if is_nested else shapes
        rank: Number = 0
        sizes: list[Number] = []  # From the last dim to the first.
        is_unknown: Boolean = False
        for outer_guard, value in shapes.iter_items():
            is_unknown = disjoin(is_unknown, conjoin(outer_guard, is_identical(value, UNKNOWN)))
            for inner_guard, shape in list_alternatives(value):
                if isinstance(shape, SymbolicList):
                    length = select(conjoin(outer_guard, inner_guard), shape.length, 0)
                    self._broadcast_into(sizes, SymbolicList(length, shape.items))
                    rank = _select_maximum(rank, length)
        items = [get_item(sizes, subtract(rank, index + 1)) for index in range(len(sizes))]
        return select_value(is_unknown, UNKNOWN, SymbolicList(rank, tuple(items)))

    def _broadcast_into(self, reversed_sizes: list[Number], shape: SymbolicList) -> None:
        reversed_sizes += [1] * (len(shape.items) - len(reversed_sizes))
        for index, old in enumerate(reversed_sizes[: len(shape.items)]):
            item = self.get_number(get_item(shape.items, subtract(shape.length, index + 1)))
            size = select(is_less(index, shape.length), item, 1)
            self.require(disjoin(is_equal(size, 1), is_equal(old, 1), is_equal(size, old)))
            reversed_sizes[index] = select(is_equal(old, 1), size, old)

    def _get_common_item(self, items: object) -> object:
        values = _as_list(items)
        for guard, item in values.iter_items():
            with self.enter_path(guard):
                self.require_equal(item, values.items[0])
        return select_value(is_less(0, values.length), next(iter(values.items), 0), UNKNOWN)
