"""`opreg.load`: the ops of a file or directory, as callable functions."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple

from opreg.define.diagnostics import make_duplicate_diagnostic
from opreg.define.loader import DefinitionLoader
from opreg.graph.interfaces import get_python_class
from opreg.model.dialect import DialectSpec
from opreg.model.names import get_declaration_class_name
from opreg.model.spec import OpSpec
from opreg.runtime.generate.modules import assign_module_names
from opreg.runtime.operator import Op, Operator
from opreg.runtime.registry import get_defined_ops, register_lazy_operator, register_operator
from opreg.support.errors import DefinitionError, DefinitionWarning, Problem, UnknownOpError
from opreg.support.messages import format_unknown_name, join_words, truncate_repr
from opreg.support.name_folding import fold_name

_MAX_NAMES_IN_REPR = 8
_MAX_EAGER_OP_COUNT = 16
"""In a larger library, the op of an op directory is completed when it is first looked up."""


class _Entry(NamedTuple):
    """An op of a library. That of an op directory is completed when it is first looked up."""

    spec: OpSpec
    get_operator: Callable[[], Operator[Any]]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the completed op, and not the loader."""
        return _make_complete_entry, (self.get_operator(),)


def _make_complete_entry(operator: Operator[Any]) -> _Entry:
    return _Entry(operator.spec, lambda: operator)


class _Member(NamedTuple):
    """What an attribute name of a library stands for."""

    operator: _Entry
    is_node_class: bool


class Library:
    """The ops that `opreg.load` read, by name.

    `library["AddRmsNorm"]` and `library.add_rms_norm` are the op function. `library.AddRmsNorm` is
    the op class; declared enums, attributes, types and interfaces have classes too. Iteration gives
    each op's name, qualified by its dialect if the name is ambiguous. The library has no public
    attribute of its own, so none can shadow an op.

    A lookup raises `DefinitionError` if the name is unknown or ambiguous, or if the op's definition
    is invalid. That error is also a `KeyError` and an `AttributeError`.
    """

    def __init__(
        self,
        operators: Sequence[_Entry],
        errors: Sequence[Problem],
        dialects: Iterable[DialectSpec] = (),
    ) -> None:
        self.__declarations = {
            get_declaration_class_name(declaration): declaration
            for dialect in dialects
            for declaration in dialect.declarations
        }
        self.__operators = operators
        self.__errors = errors
        self.__operators_by_name: dict[str, list[_Entry]] = {}
        for operator in operators:
            for name in (operator.spec.name, operator.spec.qualified_name):
                self.__operators_by_name.setdefault(name, []).append(operator)

    @cached_property
    def _members(self) -> dict[str, list[_Member]]:
        members: dict[str, list[_Member]] = {}
        for dialect in {operator.spec.dialect for operator in self.__operators}:
            operators = [op for op in self.__operators if op.spec.dialect == dialect]
            python_names = assign_module_names([op.spec for op in operators], self.__declarations)
            for operator, names in zip(operators, python_names, strict=True):
                members.setdefault(names.function, []).append(_Member(operator, False))
                members.setdefault(names.node, []).append(_Member(operator, True))
        return members

    def __get_unique_match(
        self, name: str, matches: Sequence[_Entry], known_names: Iterable[str]
    ) -> Operator[Any]:
        if len(matches) == 1:
            return matches[0].get_operator()
        if matches:
            choices = join_words(repr(operator.spec.qualified_name) for operator in matches)
            raise UnknownOpError(f"{name!r} is in several dialects; index with {choices}")
        folded_name = fold_name(name.rpartition(".")[2])
        errors = [e for e in self.__errors if fold_name(e.op or "") == folded_name]
        if errors:
            raise UnknownOpError(*errors)
        raise UnknownOpError(format_unknown_name("op", name, known_names))

    def __getitem__(self, name: str) -> Op[..., Any]:
        return self.__get_unique_match(name, self.__operators_by_name.get(name, []), self).call

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Library__")):
            raise AttributeError(name)
        if name in self.__declarations:
            return get_python_class(self.__declarations[name])
        members = self._members.get(name, [])
        operator = self.__get_unique_match(name, [m.operator for m in members], self._members)
        vars(self)[name] = value = (
            operator.node_class if members[0].is_node_class else operator.call
        )
        return value

    def __contains__(self, name: object) -> bool:
        return name in self.__operators_by_name

    def __iter__(self) -> Iterator[str]:
        for spec in (operator.spec for operator in self.__operators):
            is_unique = len(self.__operators_by_name[spec.name]) == 1
            yield spec.name if is_unique else spec.qualified_name

    def __len__(self) -> int:
        return len(self.__operators)

    def __dir__(self) -> list[str]:
        return [*self._members, *self.__declarations]

    def __repr__(self) -> str:
        names = list(self)
        if len(names) > _MAX_NAMES_IN_REPR:
            names[_MAX_NAMES_IN_REPR:] = ["..."]
        return f"<Library of {len(self)}: {', '.join(names)}>"


def load(
    path: str | os.PathLike[str],
    *,
    dialect: str | None = None,
    exclude: Sequence[str] = (),
    include: Sequence[str | os.PathLike[str]] = (),
    defines: Mapping[str, str | int | None] | None = None,
    on_duplicate: Literal["first", "last"] | None = None,
) -> Library:
    """Read the definitions in a file or under a directory, and register them for `opreg.get`.

    An op directory of a CANN tree gives one op, with its InferShape, golden and case tables.
    In a vendor's file, a repair gives a `DefinitionWarning`, and an invalid op raises only when it
    is looked up. A Python file is executed, and only if it is `path` itself.

    Args:
        path: The file or directory.
        dialect: The dialect of ops from headers. The default is "ge".
        exclude: Globs of files and directories to skip.
        include: The directories in which TableGen files find their includes.
        defines: C preprocessor macros by name. None marks a macro as undefined.
        on_duplicate: Which definition to use of an op that has several. By default, looking up
            such an op raises.

    Returns:
        The ops and declarations, by name.

    Raises:
        DefinitionError: An argument is invalid, a YAML or Python definition is invalid, or no op
            could be read. It lists every error.
    """
    if not isinstance(path, str | os.PathLike):
        raise DefinitionError(f"path must name a file or directory, got {truncate_repr(path)}")
    if on_duplicate not in (None, "first", "last"):
        raise DefinitionError(f"on_duplicate must be 'first' or 'last', got {on_duplicate!r}")
    directories = [include] if isinstance(include, str | os.PathLike) else include
    loader = DefinitionLoader(
        dialect, include=[os.fspath(d) for d in directories], defines=_normalize_defines(defines)
    )
    loader.read(os.fspath(path), [exclude] if isinstance(exclude, str) else exclude)
    if (errors := loader.errors) and (
        not loader.specs or any(error.location.file not in loader.vendor_files for error in errors)
    ):
        raise DefinitionError(*errors)

    loader.register_dialects()
    operators = _register_operators(loader, on_duplicate)
    if loader.specs and not operators:
        raise DefinitionError(*loader.errors)
    if loader.problems:
        warnings.warn(loader.format_summary(), DefinitionWarning, stacklevel=2)
    return Library(operators, loader.errors, loader.dialects.values())


def _register_operators(loader: DefinitionLoader, on_duplicate: str | None) -> list[_Entry]:
    """Register one operator for each name, and report the duplicates that remain unresolved."""
    operators, defined_names = [], get_defined_ops().keys()
    is_large = len(loader.specs) > _MAX_EAGER_OP_COUNT
    for specs in loader.group_specs_by_name().values():
        if len(specs) > 1 and on_duplicate is None:
            error = make_duplicate_diagnostic(specs)
            loader.problems.append(error._replace(message=f"{error.message}; pass on_duplicate"))
        else:
            spec = specs[-1 if on_duplicate == "last" else 0]
            get_operator = cache(partial(loader.get_operator, spec))
            operators.append(_Entry(spec, get_operator))
            if loader.is_complete(spec) or not is_large or spec.qualified_name in defined_names:
                register_operator(get_operator())
            else:
                register_lazy_operator(spec.qualified_name, get_operator)
    return operators


def _normalize_defines(defines: object) -> dict[str, str | None]:
    """Validate `defines`, and convert each value to the macro's replacement text."""
    if defines is None:
        return {}
    if not isinstance(defines, Mapping):
        raise DefinitionError(
            f"defines must map macro names to values, got {truncate_repr(defines)}"
        )
    for name, value in defines.items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise DefinitionError(
                f"a key of defines must be a C identifier, got {truncate_repr(name)}"
            )
        if not isinstance(value, str | int | None):
            raise DefinitionError(
                f"defines[{name!r}] must be a str, an int or None, got {truncate_repr(value)}"
            )
    return {
        name: str(int(value)) if isinstance(value, int) else value
        for name, value in defines.items()
    }
