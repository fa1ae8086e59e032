"""The run-time implementation of the rule operators. See Note [rule values].

opreg_rules.h.jinja in the GE writer implements the same operators, under the same names, in C++.
"""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum
from typing import Any

from opreg.model import dims
from opreg.model.dims import SYMBOLIC_TYPES, UNKNOWN, Dim, Truth, Unknown
from opreg.model.limits import INT64_MAX, MAX_NESTING, MAX_RANK, MAX_RULE_STEPS, MAX_TENSORS
from opreg.model.tensor_type import format_shape
from opreg.support.errors import CallError

RULE_FAILURES = (ArithmeticError, CallError, LookupError, TypeError, ValueError)
"""The exceptions that a rule raises if it does not hold or cannot be evaluated."""

type Items = tuple[object, ...]
type Number = int | float | Dim | Unknown


class ConstraintError(ValueError):
    """A requirement or shape pattern was evaluated and does not hold."""


class StepLimitError(ValueError):
    """A comprehension exceeded MAX_RULE_STEPS."""


_step_counter: ContextVar[list[int] | None] = ContextVar("opreg_rule_steps", default=None)
"""Inside a comprehension, a one-element list with the number of list items processed so far."""
get_step_counter = _step_counter.get


def count_steps(counter: list[int], *values: object) -> None:
    """Add the lengths of the lists among `values` to `counter`, and enforce MAX_RULE_STEPS."""
    counter[0] += sum([len(value) for value in values if type(value) is tuple])
    if counter[0] > MAX_RULE_STEPS:
        raise StepLimitError(f"a comprehension takes more than {MAX_RULE_STEPS:,} steps")


def check_list_length(length: int, limit: int) -> int:
    if not 0 <= length <= limit:
        raise ValueError(f"a list of {length} items is outside the limits, 0 to {limit}")
    return int(length)


def logical_not(condition: Truth) -> Truth:
    return UNKNOWN if condition is UNKNOWN else not condition


def is_any_true(conditions: tuple[Truth, ...]) -> Truth:
    return True if True in conditions else UNKNOWN if UNKNOWN in conditions else False


def is_less(left: Number, right: Number) -> Truth:
    if isinstance(left, SYMBOLIC_TYPES) or isinstance(right, SYMBOLIC_TYPES):
        return logical_not(dims.compare_less_equal(right, left))
    return bool(left < right)


def is_contained(element: object, items: Items | Unknown) -> Truth:
    if isinstance(items, Unknown):
        return UNKNOWN
    return is_any_true(tuple([dims.compare_equal(element, item) for item in items]))


def evaluate_or_unknown(evaluate: Callable[[], object]) -> object:
    """Call `evaluate`, and return UNKNOWN if it fails."""
    try:
        return evaluate()
    except RULE_FAILURES:
        return UNKNOWN


def select_branch(
    condition: Truth, if_true: Callable[[], object], if_false: Callable[[], object]
) -> object:
    """Evaluate one branch or, for an unknown condition, return what both have in common."""
    if condition is not UNKNOWN:
        return if_true() if condition else if_false()
    return _join_branches(evaluate_or_unknown(if_true), evaluate_or_unknown(if_false))


def _join_branches(left: object, right: object) -> object:
    if isinstance(left, tuple) and isinstance(right, tuple) and len(left) == len(right):
        return tuple(map(_join_branches, left, right))
    return left if left == right else UNKNOWN


def get_item(items: Items | Unknown, index: int | Dim | Unknown) -> object:
    if isinstance(items, Unknown) or isinstance(index, SYMBOLIC_TYPES):
        return UNKNOWN
    if not -len(items) <= index < len(items):
        raise ValueError(f"index {index} is out of range for {format_shape(items)}")
    return items[index]


def get_slice(items: Items | Unknown, *bounds: Any) -> Items | Unknown:
    if isinstance(items, Unknown) or any(isinstance(bound, SYMBOLIC_TYPES) for bound in bounds):
        return UNKNOWN
    return items[slice(*bounds)]


def list_indices(items: Items | Unknown) -> Items | Unknown:
    return items if isinstance(items, Unknown) else tuple(range(len(items)))


def map_items(
    items: Items | Unknown,
    transform: Callable[[object], object],
    predicate: Callable[[object], Truth] | None = None,
) -> Items | Unknown:
    """Evaluate a comprehension."""
    if isinstance(items, Unknown):
        return UNKNOWN
    if (counter := get_step_counter()) is None:
        token = _step_counter.set([0])
        try:
            return map_items(items, transform, predicate)
        finally:
            _step_counter.reset(token)
    count_steps(counter, items)
    if predicate is None:
        return tuple(map(transform, items))
    mask = list(map(predicate, items))
    if UNKNOWN in mask:
        return UNKNOWN
    return tuple([transform(item) for item, is_kept in zip(items, mask, strict=True) if is_kept])


def raise_to_power(base: Any, exponent: Number) -> object:
    if isinstance(exponent, SYMBOLIC_TYPES):
        return UNKNOWN
    if not isinstance(exponent, int) or not 0 <= exponent < 64:
        raise ValueError(f"the exponent {exponent} is not an integer from 0 to 63")
    return check_value_limits(math.prod([base] * exponent))


def check_number(value: object) -> Number:
    if not isinstance(value, int | float | Dim | Unknown):
        raise ValueError(f"{value!r} is not a number")
    return value


def check_value_limits[Value](value: Value) -> Value:
    """Bound the magnitude, size and nesting of a value, which a chain of lets could multiply."""
    level: Items | list[object] = (value,)
    item_count = 0
    for _ in range(MAX_NESTING):
        children: list[object] = []
        for item in level:
            if isinstance(item, tuple):
                item_count += check_list_length(len(item), MAX_TENSORS)
                if item_count > MAX_RULE_STEPS:
                    raise ValueError(f"nested lists hold more than {MAX_RULE_STEPS:,} items")
                children += item
            elif isinstance(item, int) and abs(item) > INT64_MAX:
                raise ValueError("the value does not fit in 64 bits")
        if not children:
            return value
        level = children
    raise ValueError(f"lists are nested more than {MAX_NESTING} deep")


def merge_equal_values(left: Any, right: Any) -> Any:
    """Return the most specific form of two sizes or shapes that are known to be equal."""
    if left is UNKNOWN or right is UNKNOWN:
        return right if left is UNKNOWN else left
    if isinstance(left, tuple):
        return tuple(map(merge_equal_values, left, right))
    return right if isinstance(right, int) else left


def unify_shapes(left: object, right: object) -> Any:
    """Merge two sizes or shapes. Raise ConstraintError if they provably differ."""
    if dims.compare_equal(left, right) is False:
        raise ConstraintError
    return merge_equal_values(left, right)


def get_enum_spelling(value: object) -> object:
    """Replace each enum member in `value` by its spelling."""
    if type(value) is tuple:
        return tuple(map(get_enum_spelling, value))
    return str(value) if isinstance(value, Enum) else value


def get_member(owner: object, name: str) -> object:
    """Return an attr of a symbol or a parameter of an attribute. None in a list is UNKNOWN."""
    members = getattr(owner, "parameters", None) or getattr(owner, "attrs", {})
    if name not in members:
        raise ValueError(f"{owner} has no {name!r}")
    value = get_enum_spelling(members[name])
    if type(value) is tuple:
        return tuple([UNKNOWN if item is None else item for item in value])
    return value


def get_only_element(values: Items | Unknown) -> object:
    if not isinstance(values, Unknown) and len(values) != 1:
        raise ValueError(f"the input has {len(values)} elements, not one")
    return get_item(values, 0)


def check_shape(shape: Any) -> object:
    if shape is UNKNOWN:
        return shape
    if len(shape) > MAX_RANK:
        raise ValueError(f"the rank would be {len(shape)}; the limit is {MAX_RANK}")
    for dim in shape:
        if type(dim) is int and 0 <= dim <= INT64_MAX:
            continue
        if not isinstance(dim, SYMBOLIC_TYPES) or dims.compare_less_equal(0, dim) is False:
            raise ValueError(
                f"{format_shape(shape)} is no shape, as dim {dim} is not an integer "
                "from 0 to 2**63 - 1"
            )
    return shape


def list_tensor_indices(tensor_count: int | Dim | Unknown) -> range:
    """Return the indices of the tensors of a dynamic output."""
    if isinstance(tensor_count, SYMBOLIC_TYPES):
        raise ValueError("the number of tensors must be known when the op is called or traced")
    return range(check_list_length(tensor_count, MAX_TENSORS))


OPERATOR_FUNCTIONS: dict[str, Callable[..., object]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "modulo": operator.mod,
    "power": raise_to_power,
    "negative": operator.neg,
    "equal": dims.compare_equal,
    "less": is_less,
    "less_equal": dims.compare_less_equal,
    "contains": is_contained,
    "logical_not": logical_not,
    "conditional": select_branch,
    "get_item": get_item,
    "get_slice": get_slice,
    "list_indices": list_indices,
    "get_only_element": get_only_element,
    "get_member": get_member,
    "get_enum_spelling": get_enum_spelling,
    "check_number": check_number,
    "check_value_limits": check_value_limits,
    "check_shape": check_shape,
}
"""By `nodes.Operator`. The operators that are not here are plain Python syntax."""
