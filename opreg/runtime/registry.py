"""Looks up ops and dialects by name.

An op is *installed* if a dialect entry point provides it, and *user-defined* if it was loaded,
decorated or imported from a generated module. One name can have an op of each kind.
"""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from opreg.model.dialect import DialectSpec
from opreg.model.names import to_python_name
from opreg.runtime.operator import Op, Operator
from opreg.support.errors import DefinitionError
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg.support.plugins import find_plugins, load_plugin
from opreg.support.private_modules import unload_modified_modules

type AnyOperator = Operator[Any]

_defined: dict[str, AnyOperator] = {}
# An installed op registers itself when it is imported, which may be after a user's op of its name.
_previously_defined: dict[str, AnyOperator] = {}
_lazy_loaders: dict[str, Callable[[], AnyOperator]] = {}
_dialects: dict[str, DialectSpec] = {}


def register_dialect(dialect: DialectSpec, *operators: AnyOperator) -> None:
    """Register a dialect's declarations and ops. Generated modules call this when imported.

    Args:
        dialect: The declarations, for IR text and for other dialects.
        *operators: Ops to register for `opreg.get`.
    """
    if operators:  # A reloaded generated module must import edited references again.
        unload_modified_modules()
    if not dialect.is_bare or dialect.name not in _dialects:
        _dialects[dialect.name] = dialect
    for operator in operators:
        register_operator(operator)


def find_dialect(name: str) -> DialectSpec | None:
    """Return the dialect `name`, or None. An installed dialect takes precedence."""
    if name in find_plugins("dialects"):
        installed = getattr(load_plugin("dialects", name, DefinitionError), "DIALECT", None)
        if isinstance(installed, DialectSpec):
            return installed
    return _dialects.get(name)


def dialect(name: str, beside: str | None = None) -> DialectSpec:
    """Return the declarations of an installed, loaded or declared dialect.

    Args:
        name: The dialect's name.
        beside: The name of a generated module. A sibling module of the dialect takes precedence.

    Returns:
        The dialect's spec.

    Raises:
        DefinitionError: There is no such dialect.
    """
    if beside is not None:
        module_name = ".".join([*beside.split(".")[:-1], to_python_name(name)])
        if find_spec(module_name) is not None:
            sibling = getattr(import_module(module_name), "DIALECT", None)
            if isinstance(sibling, DialectSpec):
                return sibling
    if (spec := find_dialect(name)) is None:
        raise DefinitionError(
            format_unknown_name("dialect", name, {**find_plugins("dialects"), **_dialects})
        )
    return spec


def register_operator(operator: AnyOperator) -> None:
    """Register an op, replacing any user-defined op of the same name."""
    name = operator.spec.qualified_name
    previous = _defined.get(name, operator)
    if previous is not operator and operator.spec.dialect in find_plugins("dialects"):
        _previously_defined[name] = previous
    _defined[name] = operator


def register_lazy_operator(name: str, load: Callable[[], AnyOperator]) -> None:
    """Register a function that loads the op `name` on first lookup, unless it is defined first."""
    _lazy_loaders[name] = load


def get_defined_ops() -> Mapping[str, AnyOperator]:
    """Return the ops that were loaded, decorated or imported, by qualified name."""
    return _defined | {name: op for name in _previously_defined if (op := find_user_operator(name))}


def get_defined_dialects() -> Mapping[str, DialectSpec]:
    """Return the dialects that were loaded, declared or imported, by name."""
    return _dialects


@cache
def load_installed_ops(dialect: str) -> Mapping[str, AnyOperator]:
    """Return the ops of an installed dialect by qualified name, or none if it is not installed."""
    if dialect not in find_plugins("dialects"):
        return {}
    module = load_plugin("dialects", dialect, DefinitionError)
    # A dialect that loads its op families lazily lists them in a lazy mapping.
    lazy_operators: Mapping[str, AnyOperator] | None = getattr(module, "OPERATORS", None)
    if isinstance(lazy_operators, Mapping):
        return lazy_operators
    operators = (getattr(member, "operator", None) for member in vars(module).values())
    return {op.spec.qualified_name: op for op in operators if isinstance(op, Operator)}


def load_all_installed_ops(errors: list[str] | None = None) -> dict[str, AnyOperator]:
    """Return the ops of every installed dialect that loads, and append each failure to `errors`."""
    operators: dict[str, AnyOperator] = {}
    for dialect in find_plugins("dialects"):
        try:
            operators |= load_installed_ops(dialect)
        except DefinitionError as error:
            if errors is not None:
                errors.append(str(error))
    return operators


@lru_cache(maxsize=4096)
def find_installed_operator(name: str) -> AnyOperator | None:
    """Return the installed op of a qualified name, or None."""
    return load_installed_ops(name.partition(".")[0]).get(name)


def is_installed(operator: AnyOperator) -> bool:
    """Return whether `operator` itself, and not just an op of its name, is installed."""
    return find_installed_operator(operator.spec.qualified_name) is operator


def find_user_operator(name: str) -> AnyOperator | None:
    """Return the latest user-defined op of a qualified name, or None."""
    installed = find_installed_operator(name)
    for operator in (_defined.get(name), _previously_defined.get(name)):
        if operator is not None and operator is not installed:
            return operator
    if name not in _lazy_loaders:
        return None
    _defined[name] = _lazy_loaders[name]()
    return _defined[name]


def get(name: str) -> Op[..., Any]:
    """Look up an op function by name.

    An installed op takes precedence, so loading a vendor's header replaces none of them. Otherwise
    the latest definition of the name is returned.

    Args:
        name: The qualified name, such as "ge.Add".

    Returns:
        The op function.

    Raises:
        DefinitionError: There is no such op.
    """
    if not isinstance(name, str):
        raise DefinitionError(f"an op's name is text such as 'ge.Add', got {truncate_repr(name)}")
    operator = find_installed_operator(name) or find_user_operator(name)
    if operator is not None:
        return operator.call
    names = [*_defined, *load_all_installed_ops()]
    if qualified := [candidate for candidate in names if candidate.partition(".")[2] == name]:
        raise DefinitionError(f"unknown op {name!r}; did you mean {qualified[0]!r}?")
    prefix = f"{name.partition('.')[0]}."
    in_dialect = [candidate for candidate in names if candidate.startswith(prefix)]
    raise DefinitionError(format_unknown_name("op", name, in_dialect or names))
