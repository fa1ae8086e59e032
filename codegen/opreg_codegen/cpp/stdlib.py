"""The constants, functions and container methods of the C++ standard library that are supported."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from opreg.support.messages import truncate_repr
from opreg_codegen.cpp.algorithms import ALGORITHMS, load_range
from opreg_codegen.cpp.arithmetic import (
    ARITHMETIC_TYPES,
    UNSIGNED_TYPES,
    EnumValue,
    Int64,
    SizeType,
)
from opreg_codegen.cpp.strings import STRING_FUNCTIONS, STRING_METHODS, ConsoleStream
from opreg_codegen.cpp.symbolic import Symbolic
from opreg_codegen.cpp.values import (
    Map,
    NativeCall,
    NativeFunction,
    Pointer,
    Reference,
    Set,
    check_length,
    copy_value,
    find_element,
    get_element,
    get_element_reference,
    make_element,
    make_pair,
)

type Functions = dict[str, Callable[..., object]]

SEQUENCE_TYPES = ("vector", "array", "initializer_list", "list", "deque")
SET_TYPES = ("set", "unordered_set")
MAP_TYPES = ("map", "unordered_map")
_DEFAULT_ELEMENT = EnumValue(0)

STANDARD_CONSTANTS: dict[str, object] = {
    **dict.fromkeys(["INT_MAX", "INT32_MAX"], 2**31 - 1),
    **dict.fromkeys(["INT_MIN", "INT32_MIN"], -(2**31)),
    **dict.fromkeys(["LONG_MAX", "LLONG_MAX", "INT64_MAX"], Int64(2**63 - 1)),
    **dict.fromkeys(["LONG_MIN", "LLONG_MIN", "INT64_MIN"], Int64(-(2**63))),
    **dict.fromkeys(["SIZE_MAX", "UINT64_MAX", "npos"], SizeType(-1)),
    **dict.fromkeys(["UINT_MAX", "UINT32_MAX"], UNSIGNED_TYPES[32](-1)),
    "FLT_MAX": (2 - 2**-23) * 2.0**127,
    "FLT_MIN": 2.0**-126,
    "FLT_EPSILON": 2.0**-23,
    "DBL_EPSILON": sys.float_info.epsilon,
    "DBL_MAX": sys.float_info.max,
    "DBL_MIN": sys.float_info.min,
    "INFINITY": math.inf,
    "NAN": math.nan,
    "true": True,
    "false": False,
    "nullptr": None,
    "NULL": None,
    "endl": "\n",
    **dict.fromkeys(["cout", "cerr", "clog"], ConsoleStream()),
}


def make_vector(*arguments: object) -> list[object]:
    """Return the elements that `std::vector(arguments...)` has."""
    match arguments:
        case [Pointer() as start, Pointer() as end]:
            return load_range(start, end)
        case [list(items), Pointer() as end] if items is end.container:
            return load_range(Pointer(items, 0), end)
        case [list(items)]:
            return items
        case [int() | Symbolic() as length, *value] if len(value) < 2:
            return [value[0] if value else _DEFAULT_ELEMENT] * check_length(length)
        case []:
            return []
    raise ValueError(
        f"opreg knows no constructor of std::vector that takes {truncate_repr(arguments)}"
    )


def elide_braces(items: list[object]) -> list[object]:
    """Remove braces around a whole vector or an iterator range, which add no level of nesting."""
    match items:
        case [list()] | [Pointer(), Pointer()]:
            return elide_braces(make_vector(*items))
    return items


def make_enum_vector(items: list[object]) -> list[object]:
    """Return the elements of `std::vector<Enum>{items...}`.

    An integer does not convert to an enum, so `{3, X}` selects the constructor that repeats X.
    """
    match items := elide_braces(items):
        case [int(length), EnumValue()] if not isinstance(length, EnumValue):
            return make_vector(*items)
    return list(items)


def _replace_range(items: list[object], start: int, end: int, values: list[object]) -> None:
    items[start:end] = [make_element(items, value) for value in values]
    check_length(len(items))


def _insert_elements(items: list[object], position: Pointer, *arguments: object) -> None:
    is_single = len(arguments) == 1 and not isinstance(arguments[0], list)
    values = list(arguments) if is_single else make_vector(*arguments)
    _replace_range(items, position.offset, position.offset, values)


def _resize_vector(items: list[object], length: int, value: object = _DEFAULT_ELEMENT) -> None:
    padding = [value] * (check_length(length) - len(items))
    _replace_range(items, min(length, len(items)), len(items), padding)


def _erase_elements(items: list[object], start: Pointer, end: Pointer | None = None) -> Pointer:
    end = end or Pointer(items, start.offset + 1)
    del items[start.offset : start.offset + len(load_range(start, end))]
    return start


def _append_element(items: list[object], *arguments: object) -> None:
    value = arguments[0] if len(arguments) == 1 else list(arguments)
    _replace_range(items, len(items), len(items), [value])


def _insert_pair(pairs: Map, *arguments: Any) -> None:
    pair = arguments[0] if len(arguments) == 1 else arguments
    pairs.insert_pair(*(pair.values() if isinstance(pair, dict) else pair))


def _get_mapped_value(pairs: Map, key: object) -> Reference:
    return Reference(pairs.get_pair(key), "second")


def _count_key(pairs: Map, key: object) -> int:
    return SizeType(pairs.has_key(key))


_COMMON_METHODS: Functions = {
    **dict.fromkeys(["begin", "cbegin"], lambda items: Pointer(items, 0)),
    **dict.fromkeys(["end", "cend"], lambda items: Pointer(items, len(items))),
    "size": lambda items: SizeType(len(items)),
    "data": lambda items: Pointer(items, 0) if items else None,
    "empty": operator.not_,
    "clear": list.clear,
    "reserve": lambda items, length: None,
}
_SEQUENCE_METHODS: Functions = _COMMON_METHODS | {
    **dict.fromkeys(["push_back", "emplace_back"], _append_element),
    "at": get_element_reference,
    "front": lambda items: get_element_reference(items, 0),
    "back": lambda items: get_element_reference(items, len(items) - 1),
    "pop_back": lambda items: _erase_elements(items, Pointer(items, len(items) - 1)),
    "erase": _erase_elements,
    "insert": _insert_elements,
    "assign": lambda items, *values: _replace_range(items, 0, len(items), make_vector(*values)),
    "fill": lambda items, value: _replace_range(items, 0, len(items), [value] * len(items)),
    "resize": _resize_vector,
}
_MAP_METHODS: Functions = {
    **_COMMON_METHODS,
    "insert": _insert_pair,
    "emplace": _insert_pair,
    "find": Map.find_key,
    "at": _get_mapped_value,
    "count": _count_key,
}
_SET_METHODS: Functions = {
    **_COMMON_METHODS,
    "insert": Set.insert_element,
    "emplace": Set.insert_element,
    "find": lambda items, key: find_element(items, items, key),
    "count": lambda items, key: SizeType(key in items),
}


def find_method(owner: object, name: str) -> Callable[..., object] | None:
    """Return a method of a string or container, as a function that takes `owner` first.

    The function may return a `Reference`, for an lvalue.
    """
    if isinstance(owner, Map | Set):
        return (_MAP_METHODS if isinstance(owner, Map) else _SET_METHODS).get(name)
    if isinstance(owner, list):
        return _SEQUENCE_METHODS.get(name)
    return STRING_METHODS.get(name) if isinstance(owner, str) else None


_LIMIT_FUNCTIONS = ("min", "max", "lowest", "epsilon", "infinity", "quiet_NaN")


def _get_numeric_limit(call: NativeCall) -> object:
    function, number_type = call.name.rpartition(":")[2], ARITHMETIC_TYPES[call.type_names[0]]
    if isinstance(number_type(0), float):
        prefix = "DBL" if number_type is float else "FLT"
        limits: list[Any] = [STANDARD_CONSTANTS[f"{prefix}_{n}"] for n in ("MIN", "MAX", "EPSILON")]
        limits = [*limits[:2], -limits[1], limits[2], math.inf, math.nan]
        return number_type(limits[_LIMIT_FUNCTIONS.index(function)])
    bits = getattr(number_type, "bits", 32)
    low = -(1 << bits - 1) if number_type(-1) < 0 else 0
    return number_type({"min": low, "lowest": low, "max": low + (1 << bits) - 1}[function])


STANDARD_FUNCTIONS: dict[str, Callable[..., object] | NativeFunction] = {
    **{f"numeric_limits::{name}": NativeFunction(_get_numeric_limit) for name in _LIMIT_FUNCTIONS},
    **{name: _COMMON_METHODS[name] for name in ("begin", "cbegin", "end", "cend", "size")},
    **ALGORITHMS,
    **STRING_FUNCTIONS,
    "make_pair": lambda first, second: copy_value(make_pair(first, second)),
    "make_tuple": lambda *items: copy_value(list(items)),
    "get": NativeFunction(lambda call: _get_tuple_item(call.arguments[0], call.type_names[0])),
    "forward": lambda value: value,
}


def _get_tuple_item(items: object, index: str) -> object:
    return get_element(list(items.values()) if isinstance(items, dict) else items, int(index))
