"""Overload resolution and the deduction of template arguments, from the values of a call."""

from collections.abc import Callable, Iterator

from opreg_codegen.cpp.arithmetic import TYPE_NAMES, EnumValue
from opreg_codegen.cpp.environment import Environment
from opreg_codegen.cpp.nodes import AUTO, ENUM_TYPE, Type
from opreg_codegen.cpp.parser import parse_type_argument
from opreg_codegen.cpp.scopes import Class, Function, Overloads, Scope
from opreg_codegen.cpp.stdlib import MAP_TYPES, SEQUENCE_TYPES, SET_TYPES
from opreg_codegen.cpp.symbolic import get_number_type
from opreg_codegen.cpp.values import (
    NUMBER_CLASSES,
    Instance,
    NativeObject,
    Pointer,
    Reference,
    TypedList,
)

type TypeResolver = Callable[[Type, Scope], tuple[Type, Class | None]]

# How well an argument matches a parameter.
_MISMATCH, _CONVERSION, _GENERIC, _EXACT = range(4)


def _peek_pointee(value: object) -> object:
    """Return the first value that a pointer or an array gives access to, or None."""
    items = value.container if isinstance(value, Pointer) else value
    if isinstance(value, Pointer) and isinstance(items, dict):
        return items[value.offset]
    return (items[0] if items else None) if isinstance(items, list) else value


def deduce_types(parameter: Type, value: object) -> Iterator[tuple[str, Type]]:
    """Yield each name in the type of `parameter` with the type that `value` gives it.

    That is `auto` for anything but a number.
    """
    if parameter.is_pointer:
        value = _peek_pointee(value)
    if parameter.arguments and isinstance(value, list):
        if not value and isinstance(value, TypedList) and value.convert_element:
            value = [value.convert_element([])]
        yield from deduce_types(parse_type_argument(parameter.arguments[0]), _peek_pointee(value))
    number_type = get_number_type(value)
    name = ENUM_TYPE if number_type is EnumValue else TYPE_NAMES.get(number_type, AUTO.name)
    yield parameter.name, Type(name)


def select_overload(
    overloads: Overloads,
    arguments: list[Reference],
    resolve_type: TypeResolver,
    environment: Environment,
) -> Function | None:
    """Return the overload that `arguments` select, or None if none accepts them.

    Raises:
        ValueError: No overload matches every argument at least as well as all the others.
    """
    candidates = [function for function in overloads if _accepts_count(function, len(arguments))]
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    ranked = []
    for function in candidates:
        ranks = [
            _rank_argument(argument.load(), *resolve_type(p.type, function.scope), environment)
            for p, argument in zip(function.parameters, arguments, strict=False)
        ]
        ranks += [_GENERIC] * (len(arguments) - len(ranks))
        if _MISMATCH not in ranks:
            ranked.append((function, ranks))
    best = [
        function
        for function, ranks in ranked
        if all(own >= other for _, rival in ranked for own, other in zip(ranks, rival, strict=True))
    ]
    if len(best) > 1:
        best = [function for function in best if not _is_variadic(function)]
    if len(best) != 1 and ranked:
        raise ValueError(
            f"opreg cannot tell which overload is called: {len(ranked)} of {len(overloads)} "
            f"accept these {len(arguments)} arguments"
        )
    return best[0] if best else None


def _is_variadic(function: Function) -> bool:
    return bool(function.parameters) and function.parameters[-1].type.is_pack


def _accepts_count(function: Function, count: int) -> bool:
    required_count = sum(p.initializer is None and not p.type.is_pack for p in function.parameters)
    return required_count <= count and (count <= len(function.parameters) or _is_variadic(function))


def _rank_argument(
    value: object, target: Type, definition: Class | None, environment: Environment
) -> int:
    name = target.name
    if target.is_pointer:
        if value is not None and not isinstance(value, Pointer | list | NativeObject | Instance):
            return _MISMATCH
        if (value := _peek_pointee(value)) is None:
            return _GENERIC
    if name in environment.number_types:
        if get_number_type(value) is environment.number_types[name]:
            return _EXACT
        return (
            _CONVERSION
            if isinstance(value, NUMBER_CLASSES) and not target.is_pointer
            else _MISMATCH
        )
    if name in environment.string_types or name == "char":
        return _EXACT if isinstance(value, str) else _MISMATCH
    if name in (*SEQUENCE_TYPES, *MAP_TYPES, *SET_TYPES):
        return _EXACT if isinstance(value, list) else _MISMATCH
    if definition is not None or name in environment.classes:
        if isinstance(value, Instance):
            return (
                _EXACT if definition and value.definition.table is definition.table else _MISMATCH
            )
        if type(value) is environment.classes.get(name):
            return _EXACT
        return _CONVERSION if type(value) is list else _MISMATCH
    return _EXACT if type(value).__name__ == name else _GENERIC
