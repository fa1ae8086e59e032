"""Encodes what the `valid` rules of an input demand of the sizes and attrs."""

from itertools import product

from opreg.infer.validity import ElementBounds
from opreg.model.spec import Port
from opreg.testing.cases.smt.operations import SymbolicOperations
from opreg.testing.cases.smt.symbolic_values import (
    Alternative,
    SymbolicList,
    compare_values,
    is_false,
    list_alternatives,
)
from opreg.testing.cases.smt.terms import conjoin, imply, is_equal, is_less, negate


def require_valid_elements(
    operations: SymbolicOperations,
    port: Port,
    shape: SymbolicList,
    elements: object,
    bounds: ElementBounds,
) -> None:
    """Require that a tensor of `shape` can have valid elements, and that `elements` are valid."""
    assert port.valid is not None
    sizes = [imply(guard, is_less(0, operations.get_number(s))) for guard, s in shape.iter_items()]
    with operations.enter_path(negate(conjoin(*sizes))):
        operations.require_equal(bounds.last, 0)
    low, high, last, first = bounds
    with operations.enter_path(conjoin(*sizes)):
        for pair in ((low, high), (low, last), (last, high), (low, first), (first, high)):
            _require_ordered(operations, *pair)
        if port.valid.sorted:
            _require_ordered(operations, first, last)
        if port.valid.unique and not port.valid.sentinels and not isinstance(low, SymbolicList):
            stop = operations.apply("add", low, operations.apply("prod", shape))
            _require_ordered(operations, operations.apply("subtract", stop, 1), high)
    for guard, items in list_alternatives(elements):
        if isinstance(items, SymbolicList):
            with operations.enter_path(guard):
                _constrain_elements(operations, port, items, bounds)


def _constrain_elements(
    operations: SymbolicOperations, port: Port, elements: SymbolicList, bounds: ElementBounds
) -> None:
    assert port.valid is not None
    has_lists = any(isinstance(bound, SymbolicList) for bound in bounds)
    for index, (guard, item) in enumerate(elements.iter_items()):
        with operations.enter_path(guard):
            if not has_lists:
                _require_ordered(operations, bounds.min, item)
                _require_ordered(operations, item, bounds.max)
            for earlier in elements.items[:index]:
                if port.valid.sorted:
                    _require_ordered(operations, earlier, item)
                if port.valid.unique:
                    operations.require(is_false(compare_values(earlier, item)))
            if not index:
                operations.require_equal(item, bounds.first)
            with operations.enter_path(is_equal(elements.length, index + 1)):
                operations.require_equal(item, bounds.last)


def _require_ordered(operations: SymbolicOperations, low: object, high: object) -> None:
    """Require `low <= high`. Either may be a list with one bound for each last index."""
    lows, highs = _list_bounds(low), _list_bounds(high)
    has_two_lists = isinstance(low, SymbolicList) and isinstance(high, SymbolicList)
    pairs = zip(lows, highs, strict=False) if has_two_lists else product(lows, highs)
    for (low_guard, low_item), (high_guard, high_item) in pairs:
        with operations.enter_path(conjoin(low_guard, high_guard)):
            is_ordered = operations.apply("less_equal", low_item, high_item)
            operations.require(negate(is_false(is_ordered)))


def _list_bounds(bound: object) -> list[Alternative]:
    bounds: list[Alternative] = []
    for guard, part in list_alternatives(bound):
        items = part.iter_items() if isinstance(part, SymbolicList) else [(True, part)]
        bounds += [(conjoin(guard, is_item), item) for is_item, item in items]
    return bounds
