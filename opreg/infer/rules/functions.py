"""The built-in functions of the rule language. See Note [rule values]."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, Literal

from opreg.infer.rules.nodes import (
    BOOL,
    INT,
    INT_LIST,
    IS_ANYTHING,
    IS_BOOL,
    IS_BOOL_LIST,
    IS_INDEX_MAP,
    IS_INT,
    IS_INT_OR_LIST,
    IS_LIST,
    IS_NUMBER,
    IS_NUMBER_OR_LIST,
    IS_SIZED,
    RuleType,
    TypeConstraint,
)
from opreg.infer.rules.operators import (
    Items,
    check_list_length,
    check_value_limits,
    count_steps,
    get_step_counter,
    is_any_true,
    merge_equal_values,
)
from opreg.infer.rules.record import Record
from opreg.model import dims
from opreg.model.dims import SYMBOLIC_TYPES, UNKNOWN, Dim, Size, Truth, Unknown
from opreg.model.index_map import IndexMap
from opreg.model.limits import MAX_LIST_LENGTH
from opreg.model.tensor_type import format_shape
from opreg.numerics.remap import check_injective
from opreg.support.errors import UndecidedError

_MAX_INJECTIVITY_CHECK_ELEMENTS = 1 << 16  # A larger index map is checked when it is applied.

type _Shape = tuple[Size, ...]
type _Axes = Size | _Shape
type _ResultRule = RuleType | Literal["first_argument", "element"]


class BuiltinFunction(Record):
    implementation: Callable[..., object]
    parameters: tuple[TypeConstraint, ...]
    is_variadic: bool
    """Whether the only parameter repeats."""
    result: _ResultRule
    """A type, or else that of the first argument, or that of the arguments' elements."""


FUNCTIONS: dict[str, BuiltinFunction] = {}


def _register_function[Function: Callable[..., object]](
    name: str,
    parameters: tuple[TypeConstraint, ...],
    result: _ResultRule,
    is_variadic: bool = False,
    strict_count: int | None = None,
) -> Callable[[Function], Function]:
    """Make a decorator that adds a function to FUNCTIONS.

    The registered function returns UNKNOWN if it raises UndecidedError, or if one of its first
    `strict_count` arguments (by default, any argument) is UNKNOWN.
    """

    def register_function(function: Function) -> Function:
        def call_function(*arguments: object) -> object:
            try:
                value = UNKNOWN if UNKNOWN in arguments[:strict_count] else function(*arguments)
            except UndecidedError:
                return UNKNOWN
            if (counter := get_step_counter()) is not None:
                count_steps(counter, value, *arguments)
            return value

        FUNCTIONS[name] = BuiltinFunction(call_function, parameters, is_variadic, result)
        return function

    return register_function


def _require_concrete[Value](value: Value | Dim | Unknown) -> Value:
    """Return `value`, or raise UndecidedError if it is symbolic or unknown."""
    if isinstance(value, SYMBOLIC_TYPES):
        raise UndecidedError
    return value


@_register_function("as_list", (IS_INT_OR_LIST,), INT_LIST)
def _to_list(value: _Axes) -> _Shape:
    return value if isinstance(value, tuple) else (value,)


@_register_function("is_list", (IS_ANYTHING,), BOOL)
def _is_list(value: object) -> bool:
    return isinstance(value, tuple)


def _get_length(items: Items | str | Unknown) -> int | Unknown:
    if isinstance(items, tuple):
        return len(items)
    if isinstance(items, Unknown):
        return UNKNOWN
    # For None or a number, `len` raises TypeError, which is reported as a failed rule.
    return len(items.encode(errors="replace") if isinstance(items, str) else items)


# It takes constant time and is never undecided, so it needs no wrapper.
FUNCTIONS["len"] = BuiltinFunction(_get_length, (IS_SIZED,), False, INT)


@_register_function("wrap", (IS_INT, IS_INT), INT)
def _normalize_axis(axis: Size, rank: Size) -> int:
    if isinstance(axis, SYMBOLIC_TYPES) or isinstance(rank, SYMBOLIC_TYPES):
        raise UndecidedError
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return int(axis % rank)


def _normalize_axes(axes: _Axes, rank: int) -> list[int]:
    normalized = [_normalize_axis(axis, rank) for axis in _to_list(axes)]
    if len(set(normalized)) < len(normalized):
        raise ValueError(f"axes {list(_to_list(axes))} name one axis twice")
    return normalized


@_register_function("ones", (IS_INT,), INT_LIST)
def _make_ones(length: int) -> _Shape:
    return (1,) * check_list_length(_require_concrete(length), MAX_LIST_LENGTH)


@_register_function("range", (IS_INT,), INT_LIST, is_variadic=True)
def _make_range(*arguments: int) -> _Shape:
    numbers = range(*[_require_concrete(argument) for argument in arguments])
    check_list_length(len(numbers), MAX_LIST_LENGTH)
    return tuple(numbers)


@_register_function("take", (IS_LIST, IS_INT_OR_LIST), "first_argument")
def _take_axes(shape: _Shape, axes: _Axes) -> _Shape:
    return tuple([shape[axis] for axis in _normalize_axes(axes, len(shape))])


@_register_function("remove", (IS_LIST, IS_INT_OR_LIST), "first_argument")
def _remove_axes(shape: _Shape, axes: _Axes) -> _Shape:
    if UNKNOWN in (axis_list := _to_list(axes)):
        return (UNKNOWN,) * (len(shape) - len(axis_list))
    removed = _normalize_axes(axes, len(shape))
    return tuple([dim for axis, dim in enumerate(shape) if axis not in removed])


@_register_function("replace", (IS_LIST, IS_INT_OR_LIST, IS_INT), "first_argument", strict_count=1)
def _replace_axes(shape: _Shape, axes: _Axes, new_dim: Size) -> _Shape:
    if UNKNOWN in _to_list(axes):
        return (UNKNOWN,) * len(shape)
    replaced = _normalize_axes(axes, len(shape))
    return tuple([new_dim if axis in replaced else dim for axis, dim in enumerate(shape)])


@_register_function("insert", (IS_LIST, IS_INT_OR_LIST, IS_INT), "first_argument", strict_count=2)
def _insert_axes(shape: _Shape, axes: _Axes, new_dim: Size) -> _Shape:
    rank = len(shape) + len(_to_list(axes))
    if UNKNOWN in _to_list(axes):
        return (UNKNOWN,) * rank
    inserted, old_dims = set(_normalize_axes(axes, rank)), iter(shape)
    return tuple([new_dim if axis in inserted else next(old_dims) for axis in range(rank)])


@_register_function("reduce", (IS_LIST, IS_INT_OR_LIST, IS_BOOL), "first_argument")
def _reduce_axes(shape: _Shape, axes: _Axes, keep_dims: bool) -> _Shape:
    return _replace_axes(shape, axes, 1) if keep_dims else _remove_axes(shape, axes)


@_register_function("broadcast", (IS_LIST,), INT_LIST, is_variadic=True)
def _broadcast_shapes(*shapes: Any) -> _Shape | Unknown:
    if len(shapes) == 1 and shapes[0] and isinstance(shapes[0][0], tuple | Unknown):
        shapes = shapes[0]
    if UNKNOWN in shapes:
        return UNKNOWN
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            current = result[axis]
            if current == 1:
                result[axis] = dim
            elif dim != 1 and dim != current:
                result[axis] = _broadcast_dims(current, dim, shapes)
    return tuple(result)


def _broadcast_dims(left: Size, right: Size, shapes: Iterable[_Shape]) -> Size:
    non_unit_dims = [dim for dim in (left, right) if dims.compare_equal(dim, 1) is False]
    if len(non_unit_dims) < 2:
        return non_unit_dims[0] if non_unit_dims else UNKNOWN
    if dims.compare_equal(left, right) is False:
        raise ValueError(f"shapes {' and '.join(map(format_shape, shapes))} do not broadcast")
    merged: Size = merge_equal_values(left, right)
    return merged


@_register_function("common", (IS_LIST,), "element")
def _get_common_shape(shapes: tuple[_Shape, ...]) -> object:
    merged: Any = UNKNOWN
    for shape in shapes:
        if shape != merged:
            if dims.compare_equal(shape, merged) is False:
                raise ValueError(f"shapes {format_shape(merged)} and {format_shape(shape)} differ")
            merged = merge_equal_values(merged, shape)
    return merged


@_register_function("remap", (IS_LIST, IS_INDEX_MAP), "first_argument")
def _remap_shape(shape: tuple[int, ...], index_map: IndexMap) -> _Shape:
    index_map.check_is_layout()
    output_shape = index_map.output_shape(shape)
    is_static = all(type(dim) is int for dim in shape)
    if is_static and math.prod(shape) <= _MAX_INJECTIVITY_CHECK_ELEMENTS:
        check_injective(index_map, shape)
    return output_shape


@_register_function("sum", (IS_LIST,), "element")
def _sum_items(items: tuple[int, ...]) -> int:
    return sum(items)


@_register_function("prod", (IS_LIST,), "element")
def _multiply_items(items: tuple[int, ...]) -> int:
    return check_value_limits(math.prod(items))


def _find_extremum(select: Callable[[Size, Size], Size], arguments: tuple[Any, ...]) -> Size:
    items: _Shape = arguments[0] if len(arguments) == 1 else arguments
    if not items:
        raise ValueError("an empty list has no minimum or maximum")
    return reduce(select, items)


@_register_function("min", (IS_NUMBER_OR_LIST,), "element", is_variadic=True)
def _find_minimum(*arguments: object) -> Size:
    return _find_extremum(dims.compute_minimum, arguments)


@_register_function("max", (IS_NUMBER_OR_LIST,), "element", is_variadic=True)
def _find_maximum(*arguments: object) -> Size:
    return _find_extremum(dims.compute_maximum, arguments)


@_register_function("abs", (IS_NUMBER,), "first_argument")
def _get_absolute_value(number: Size) -> object:
    return dims.compute_maximum(number, -number)


@_register_function("ceil_div", (IS_INT, IS_INT), INT)
def _divide_rounding_up(dividend: int, divisor: int) -> int:
    if dims.compare_less_equal(0, divisor) is True:  # This form keeps symbolic results readable.
        return (dividend + divisor - 1) // divisor
    return -(-dividend // divisor)


@_register_function("floor", (IS_NUMBER,), INT)
def _round_down(number: float | Dim) -> Size:
    return number if isinstance(number, Dim) else math.floor(number)


@_register_function("sorted", (IS_LIST,), "first_argument")
def _sort_items(items: tuple[int, ...]) -> _Shape:
    return tuple(sorted([_require_concrete(item) for item in items]))


@_register_function("all", (IS_BOOL_LIST,), BOOL)
def _are_all_true(conditions: tuple[Truth, ...]) -> Truth:
    return False if False in conditions else UNKNOWN if UNKNOWN in conditions else True


_register_function("any", (IS_BOOL_LIST,), BOOL)(is_any_true)
