"""Validation of the interfaces that an op implements, and resolution of its parents."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from opreg.define.consistency import find_function_error
from opreg.define.value_types import ParseContext
from opreg.graph.interfaces import find_signature_error
from opreg.model.dialect import CORE, DialectSpec, Function, InterfaceSpec
from opreg.runtime import registry
from opreg.support.messages import format_unknown_name, join_words


class InterfaceImplementations(NamedTuple):
    """The values of `OpSpec.interfaces` and `OpSpec.methods`."""

    interfaces: tuple[str, ...]
    methods: dict[str, Function]


def add_core_dependency(scope: DialectSpec) -> DialectSpec:
    """Return `scope` with a dependency on the core dialect, whose interfaces every op may use."""
    if any(dialect.name == CORE for dialect in scope.iter_visible_dialects()):
        return scope
    return scope._replace(depends=(*scope.depends, registry.dialect(CORE)))


def qualify_parent_name(name: str, scope: DialectSpec) -> str:
    """Qualify `name` as an interface in `scope`, or else as an op of the same dialect."""
    if isinstance(declaration := scope.find(name), InterfaceSpec):
        return declaration.qualified_name
    return name if "." in name else f"{scope.name}.{name}"


def resolve_interfaces(
    data: Mapping[str, Mapping[str, Function]], scope: DialectSpec, context: ParseContext
) -> InterfaceImplementations:
    """Resolve the `interfaces` key of an op, and report unknown, invalid and missing methods."""
    names: set[str] = set()
    methods: dict[str, Function] = {}
    for name, functions in data.items():
        interface = scope.find(name)
        if not isinstance(interface, InterfaceSpec):
            candidates = [
                item.name
                for dialect in scope.iter_visible_dialects()
                for item in dialect.interfaces
            ]
            context.report_error(
                ("interfaces", name), format_unknown_name("interface", name, candidates)
            )
            continue
        names.add(interface.qualified_name)
        for method_name, function in functions.items():
            methods[f"{interface.qualified_name}.{method_name}"] = function
        for method_name, message in _check_methods(interface, functions):
            context.report_error(("interfaces", name, method_name), message)
    return InterfaceImplementations(tuple(sorted(names)), methods)


def _check_methods(
    interface: InterfaceSpec, functions: Mapping[str, Function]
) -> Iterator[tuple[str, str]]:
    """Yield a method name and a message for each error."""
    methods = {method.name: method for method in interface.methods}
    for name, function in functions.items():
        if name not in methods:
            yield name, f"{interface.name}: {format_unknown_name('method', name, methods)}"
        elif message := find_function_error(name, function or ""):
            yield name, message
        elif callable(function) and (message := find_signature_error(function, methods[name])):
            yield name, f"{interface.name}.{name} {message}"
    if missing := [m.name for m in interface.methods if m.name not in functions and not m.default]:
        yield "", f"implements {interface.name}, but lacks {join_words(map(repr, missing), 'and')}"
