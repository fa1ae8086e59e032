"""The supported functions of <algorithm>, <numeric>, <utility> and <cmath>."""

import math
from collections.abc import Callable
from functools import cmp_to_key
from itertools import groupby
from typing import Any

from opreg.model.dims import UNKNOWN, compute_maximum, compute_minimum
from opreg_codegen.cpp.arithmetic import ARITHMETIC_TYPES, Float32, Int64, round_number
from opreg_codegen.cpp.symbolic import Symbolic, cast_number, get_number_type
from opreg_codegen.cpp.values import (
    NativeCall,
    NativeFunction,
    Pointer,
    Reference,
    apply_operator,
    check_length,
    copy_value,
    is_true,
    make_element,
)


def get_range(start: Pointer, end: Pointer) -> list[Reference]:
    """Return the elements from `start` up to `end`."""
    count = check_length(apply_operator("-", end, start))
    return [Pointer(start.container, start.offset + i).dereference() for i in range(count)]


def load_range(start: Pointer, end: Pointer) -> list[Any]:
    return [element.load() for element in get_range(start, end)]


def store_range(start: Pointer, values: list[Any]) -> Pointer:
    """Overwrite the elements from `start`, and return the iterator after the last of them."""
    end = Pointer(start.container, start.offset + len(values))
    for element, value in zip(get_range(start, end), values, strict=True):
        element.store(make_element(start.container, value))
    return end


def _apply_predicate(call: NativeCall) -> object:
    """Implement the algorithms that take a range and a function of one element."""
    start, end, function = call.arguments
    results = (is_true(call.call_function(function, [item])) for item in get_range(start, end))
    if call.name in ("count_if", "for_each"):
        return Int64(sum(results))
    if call.name == "find_if":
        offsets = (offset for offset, result in enumerate(results, start.offset) if result)
        return Pointer(start.container, next(offsets, end.offset))
    return all(results) if call.name == "all_of" else any(results) == (call.name == "any_of")


def _find_value(start: Pointer, end: Pointer, value: object) -> Pointer:
    items = enumerate(load_range(start, end), start.offset)
    offsets = (offset for offset, item in items if apply_operator("==", item, value))
    return Pointer(start.container, next(offsets, end.offset))


def _call_binary(call: NativeCall, function: object, left: object, right: object) -> Any:
    if isinstance(function, str):  # The operator of a function object such as std::multiplies.
        return apply_operator(function, left, right)
    return call.call_function(function, [Reference([left]), Reference([right])])


def _sort_range(call: NativeCall) -> None:
    start, end, is_less, *_ = *call.arguments, "<"
    key = cmp_to_key(lambda left, right: -1 if _call_binary(call, is_less, left, right) else 0)
    store_range(start, sorted(load_range(start, end), key=key))


def _accumulate_range(call: NativeCall) -> object:
    start, end, total, combine, *_ = *call.arguments, "+"
    for item in load_range(start, end):
        total = cast_number(_call_binary(call, combine, total, item), get_number_type(total))
    return total


def _fill_sequence(start: Pointer, end: Pointer, first: object) -> None:
    store_range(start, [apply_operator("+", first, i) for i in range(len(get_range(start, end)))])


def _transform_range(call: NativeCall) -> Pointer:
    start, end, output, function = call.arguments
    return store_range(
        output, [call.call_function(function, [item]) for item in get_range(start, end)]
    )


def _swap_values(call: NativeCall) -> None:
    for reference, value in zip(call.references, call.arguments[::-1], strict=True):
        reference.store(copy_value(value))


def _select_extremum(call: NativeCall) -> object:
    """Implement std::min and std::max. Symbolic operands give an expression, and no choice."""
    items = call.arguments[0] if len(call.references) == 1 else call.arguments
    if call.type_names and (target := ARITHMETIC_TYPES.get(call.type_names[0])):
        items = [cast_number(item, target) for item in items]
    symbols = [item for item in items if isinstance(item, Symbolic)]
    if not symbols or len(items) != 2:
        return min(items) if call.name == "min" else max(items)
    for symbol in symbols:
        symbol.check_defined()
    sizes = [item.size if isinstance(item, Symbolic) else int(item) for item in items]
    size = (compute_minimum if call.name == "min" else compute_maximum)(*sizes)
    return Symbolic(size, symbols[0].number_type, symbols[0].path)


def _wrap_math_function(function: Callable[..., float]) -> Callable[..., object]:
    def apply_function(*numbers: Any) -> object:
        result_type = Float32 if {*map(get_number_type, numbers)} == {Float32} else float
        for number in numbers:
            if isinstance(number, Symbolic):
                number.check_defined()
                return Symbolic(UNKNOWN, result_type, number.path)
        return result_type(function(*map(round_number, numbers)))

    return apply_function


def _round_half_away(number: float) -> float:
    magnitude = math.floor(abs(number))
    return math.copysign(magnitude + (abs(number) - magnitude >= 0.5), number)


_MATH_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt", "pow", "fabs")},
    "log2": math.log2,
    "round": _round_half_away,
}
_FUNCTION_OBJECTS = {"multiplies": "*", "plus": "+", "less": "<", "greater": ">"}

ALGORITHMS: dict[str, Callable[..., object] | NativeFunction] = {
    **{name: _wrap_math_function(function) for name, function in _MATH_FUNCTIONS.items()},
    **dict.fromkeys(_FUNCTION_OBJECTS, NativeFunction(lambda call: _FUNCTION_OBJECTS[call.name])),
    **dict.fromkeys(
        ["any_of", "all_of", "none_of", "find_if", "count_if", "for_each"],
        NativeFunction(_apply_predicate),
    ),
    **dict.fromkeys(["min", "max"], NativeFunction(_select_extremum)),
    **dict.fromkeys(["abs", "llabs"], lambda x: apply_operator("-", 0, x) if x < 0 else x),
    "isnan": math.isnan,
    "isinf": math.isinf,
    "isfinite": math.isfinite,
    "sort": NativeFunction(_sort_range),
    "accumulate": NativeFunction(_accumulate_range),
    "swap": NativeFunction(_swap_values),
    "iota": _fill_sequence,
    "transform": NativeFunction(_transform_range),
    "equal": lambda start, end, other: (
        (items := load_range(start, end))
        == load_range(other, Pointer(other.container, other.offset + len(items)))
    ),
    "max_element": lambda start, end: _find_value(
        start, end, max(load_range(start, end), default=None)
    ),
    "min_element": lambda start, end: _find_value(
        start, end, min(load_range(start, end), default=None)
    ),
    "unique": lambda start, end: store_range(
        start, [item for item, _ in groupby(load_range(start, end))]
    ),
    "find": _find_value,
    "count": lambda start, end, value: Int64(load_range(start, end).count(value)),
    "distance": lambda start, end: apply_operator("-", end, start),
    "copy": lambda start, end, output: store_range(output, load_range(start, end)),
    "reverse": lambda start, end: store_range(start, load_range(start, end)[::-1]),
    "fill": lambda start, end, value: store_range(start, [value] * len(get_range(start, end))),
    "fill_n": lambda start, count, value: store_range(start, [value] * check_length(count)),
}
