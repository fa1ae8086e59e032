"""`reg_op`: REG_OP's clauses as a chain of method calls that ends in a decorator."""

from __future__ import annotations

import inspect
import os
import types
import typing
import warnings
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from sys import _getframe
from typing import TYPE_CHECKING, Any, Self

from opreg.define.builder import build_spec
from opreg.define.key_table import Key
from opreg.define.keys import OP_KEYS
from opreg.define.loader import DefinitionLoader
from opreg.define.located_data import LocatedDict, LocatedList, RawDefinition
from opreg.define.python_reader import get_active_loader
from opreg.model.dialect import Function
from opreg.runtime.kernels import check_kernel_signature
from opreg.runtime.operator import Op, Operator
from opreg.runtime.registry import find_dialect, register_operator
from opreg.support.errors import DefinitionError, DefinitionWarning, Location, Problem
from opreg.support.private_modules import PRIVATE_PREFIX, unload_modified_modules

type PortType = str | Sequence[str] | type
"""A port's type as in YAML, a list of dtypes, or the class of a dialect's type."""

_NO_DEFAULT = object()
_ATTR_KINDS_BY_CLASS_NAME = {"NoneType": "None", "ndarray": "tensor", "dict": "named_attrs"}


class OpBuilder:
    """The definition of an op in progress, which `reg_op` returns.

    Each clause returns the builder, and takes as keywords the keys that the item has in YAML.
    Clauses are validated together, when the builder decorates a function or `register` is called.

    Besides the methods below, each op key with a simple value has a clause of its name, such as
    `doc(text)`, `effect(name)`, `moves_data()`, `splits(*dims)`, `sums(*dims)`, `traits(*names)`,
    `verify(function)`, `infer(function)` and `backward(function)`.
    """

    def __init__(self, qualified_name: str, location: Location) -> None:
        dialect, _, name = str(qualified_name).partition(".")
        if not dialect or not name:
            message = (
                f"reg_op takes a name such as 'acme.{name or dialect}', got {qualified_name!r}"
            )
            raise DefinitionError(Problem(location, message))
        self._definition = RawDefinition(dialect, name, LocatedDict(), location)
        self._problems: list[Problem] = []
        self._reference_arrays = "numpy"

    def _add_item(self, section: str, name: str, item: object) -> Self:
        if problem := self._definition.add(section, name, item, _get_clause_line()):
            self._problems.append(problem)
        return self

    def _set_value(self, key: str, value: object) -> Self:
        self._definition.data.put(key, value, _get_clause_line())
        return self

    def _append_value(self, key: str, value: object) -> Self:
        line = _get_clause_line()
        self._definition.data.lines.setdefault(key, line)
        self._definition.data.setdefault(key, LocatedList()).put(value, line)
        return self

    if TYPE_CHECKING:  # The clauses that `_make_clause` generates.

        def __getattr__(self, key_name: str) -> Callable[..., Self]: ...

    def input(self, name: str, type: PortType | None = None, **keys: object) -> Self:
        """Add a required input.

        Args:
            name: The input's name.
            type: Its dtypes and shape, such as "T[*B, N]". None allows any, or inherits them.
            **keys: Further port keys, such as `formats` and `doc`.
        """
        return self._add_item("inputs", name, _add_type(keys, type))

    def optional_input(self, name: str, type: PortType | None = None, **keys: object) -> Self:
        """Add an input that may be None. The arguments are those of `input`."""
        return self._add_item("inputs", name, _add_type(keys, type) | {"optional": True})

    def dynamic_input(self, name: str, type: PortType | None = None, **keys: object) -> Self:
        """Add an input that is a list of tensors. The arguments are those of `input`."""
        return self._add_item("inputs", name, _add_type(keys, type) | {"dynamic": True})

    def output(self, name: str, type: PortType | None = None, **keys: object) -> Self:
        """Add an output.

        Args:
            name: The output's name. The name of an input makes it a ref, updated in place.
            type: Its dtypes and shape, such as "T[*B, N]". None allows any, or inherits them.
            **keys: Further port keys, such as `optional` and `doc`.
        """
        return self._add_item("outputs", name, _add_type(keys, type))

    def dynamic_output(self, name: str, type: PortType | None = None, **keys: object) -> Self:
        """Add an output that is a list of tensors. The arguments are those of `output`."""
        return self._add_item("outputs", name, _add_type(keys, type) | {"dynamic": True})

    def attr(
        self, name: str, type: object = None, default: object = _NO_DEFAULT, **keys: object
    ) -> Self:
        """Add an attr.

        Args:
            name: The attr's name.
            type: Text as in YAML, a Python type such as `list[int] | None`, or the class of an enum
                or attribute. None inherits the type.
            default: Its default. Without one, the attr is required.
            **keys: Further attr keys, such as `min` and `choices`.
        """
        if default is not _NO_DEFAULT:
            keys["default"] = default
        return self._add_item("attrs", name, _add_type(keys, type and format_type(type)))

    def required_attr(self, name: str, type: object, **keys: object) -> Self:
        """Add an attr that every call must pass. The arguments are those of `attr`."""
        return self._add_item("attrs", name, keys | {"type": format_type(type), "required": True})

    def graph(self, name: str, **keys: object) -> Self:
        """Add a region.

        Args:
            name: The region's name.
            **keys: Region keys, such as `arguments` and `results`.
        """
        return self._add_item("regions", name, keys)

    def dynamic_graph(self, name: str, **keys: object) -> Self:
        """Add a list of regions. The arguments are those of `graph`."""
        return self._add_item("regions", name, keys | {"dynamic": True})

    def datatype(
        self, name: str, dtypes: str | Sequence[str] | None = None, **keys: object
    ) -> Self:
        """Declare a type variable.

        Args:
            name: The variable's name, such as "T".
            dtypes: The allowed dtypes, or "promote(A, B)". None allows any.
            **keys: Further keys of a type variable, such as `attr` and `rule`.
        """
        return self._add_item("types", name, keys if dtypes is None else keys | {"dtypes": dtypes})

    def let(self, name: str, rule: str) -> Self:
        """Name an expression that other rules can use.

        Args:
            name: The name.
            rule: The expression.
        """
        return self._add_item("let", name, rule)

    def require(self, rule: str, message: str = "") -> Self:
        """Add a condition that every call must meet.

        Args:
            rule: The condition.
            message: The error for a call that violates it.
        """
        return self._append_value("require", {"rule": rule, "message": message})

    def row(self, cells: Mapping[str, str] | None = None, /, **more_cells: str) -> Self:
        """Add an allowed combination, such as `row(x="int8 FRACTAL_NZ", y="float16")`.

        Args:
            cells: "dtype" or "dtype FORMAT" by port, for names that cannot be keywords.
            **more_cells: The same, as keywords.
        """
        return self._append_value("rows", {**(cells or {}), **more_cells})

    def target(self, name: str, **keys: object) -> Self:
        """Add a supported chip.

        Args:
            name: The chip's name.
            **keys: Its restrictions: `types`, `rows` and `require`.
        """
        return self._add_item("targets", name, keys)

    def extends(self, *paths: str | os.PathLike[str]) -> Self:
        """Inherit from the op of the same name in other files.

        Args:
            *paths: The files, relative to the file that calls `reg_op`.
        """
        return self._set_value("extends", [os.fspath(path) for path in paths])

    def alias(self, ecosystem: str, name: str) -> Self:
        """Record the op's name in another ecosystem.

        Args:
            ecosystem: A name such as "tvm".
            name: The op's name there.
        """
        return self._add_item("aliases", ecosystem, name)

    def parent(self, *parents: object) -> Self:
        """Require that the op is nested in one of `parents`.

        Args:
            *parents: Ops or interfaces, or their names.
        """
        return self._set_value("parent", list(map(_get_qualified_name, parents)))

    def implements(self, interface: str | type, /, **methods: Function) -> Self:
        """Implement an op interface.

        Args:
            interface: The interface's class or name.
            **methods: The function for each method. Each takes the node first.
        """
        return self._add_item("interfaces", _get_qualified_name(interface), methods)

    def kernel(self, backend: str, function: Function) -> Self:
        """Add a kernel.

        Args:
            backend: The backend's name.
            function: The kernel, or its name as "module:function".
        """
        return self._add_item("kernels", backend, function)

    def reference_arrays(self, library: str) -> Self:
        """Name the array library in which the decorated function is written.

        Args:
            library: "numpy", the default, or "torch".
        """
        self._reference_arrays = library
        return self

    def __call__(self, reference: Callable[..., object]) -> Op[..., Any]:
        """Define the op, with the decorated function as its reference.

        Args:
            reference: The implementation, by default in NumPy. Its docstring is the default doc.

        Returns:
            The op function.

        Raises:
            DefinitionError: A clause is invalid, or `reference` does not take the op's arguments.
        """
        self._definition.data["reference"] = {
            "function": reference,
            "arrays": self._reference_arrays,
        }
        if inspect.isfunction(reference) and reference.__doc__:
            self._definition.data.setdefault("doc", inspect.cleandoc(reference.__doc__))
        return self.register(getattr(reference, "__module__", ""))

    def register(self, module: str = "") -> Op[..., Any]:
        """Define the op. Call it instead of decorating, for an op without a reference.

        Args:
            module: The name of the defining module, if known.

        Returns:
            The op function.

        Raises:
            DefinitionError: A clause is invalid.
        """
        definition, problems = self._definition, self._problems.copy()
        loader = get_active_loader(definition.location.file)
        operator = self._build_operator(loader, problems)
        if loader is not None:  # The loader reports all diagnostics of the file together.
            loader.problems += problems
            if operator is None:
                reference = definition.data.get("reference", {}).get("function")
                return typing.cast("Op[..., Any]", reference)
            loader.add_operator(operator)
            return operator.call
        if operator is None:
            raise DefinitionError(*[problem for problem in problems if not problem.warning])
        for problem in problems:
            warnings.warn(str(problem), DefinitionWarning, stacklevel=3)
        # A generated module imports the defining file privately for its reference, and must
        # remain the registered op.
        if not module.startswith(PRIVATE_PREFIX):
            if str in map(type, operator.spec.functions):
                unload_modified_modules()
            register_operator(operator)
        return operator.call

    def _build_operator(
        self, loader: DefinitionLoader | None, problems: list[Problem]
    ) -> Operator[Any] | None:
        definition, paths = self._definition, self._definition.data.get("extends")
        bases = (
            (loader or DefinitionLoader()).resolver.resolve_bases(definition, paths, problems)
            if paths
            else ()
        )
        if bases is None:
            return None
        spec = build_spec(definition, problems, {}, bases, find_dialect(definition.dialect))
        if spec is None or (problems and not all(problem.warning for problem in problems)):
            return None
        operator: Operator[Any] = Operator(spec)
        try:
            if callable(spec.reference):
                check_kernel_signature(spec.reference, operator.signature)
        except ValueError as error:
            problems.append(definition.make_diagnostic((), f"the decorated function {error}"))
            return None
        return operator


def _make_clause(key: Key) -> Callable[..., OpBuilder]:
    """Return the OpBuilder method for a key with a simple value."""

    def apply_clause(self: OpBuilder, /, *arguments: object) -> OpBuilder:
        try:
            data = key.type.make_clause_data(arguments, self._definition.data.get(key.name))
        except TypeError as error:
            raise TypeError(f"{key.name}() {error}") from None
        return self._set_value(key.name, data)

    apply_clause.__name__, apply_clause.__qualname__ = key.name, f"OpBuilder.{key.name}"
    apply_clause.__doc__ = f"Set `{key.name}`. {key.description} {key.type.clause_help}"
    return apply_clause


for _key in OP_KEYS:
    if _key.type.has_clause and _key.name != "reference":  # That is the decorated function.
        setattr(OpBuilder, _key.name, _make_clause(_key))


def reg_op(name: str) -> OpBuilder:
    """Start the definition of an op.

    Args:
        name: The qualified name, "dialect.Name".

    Returns:
        A builder. Chain its clauses, and use the result to decorate the op's reference.

    Raises:
        DefinitionError: `name` has no dialect.
    """
    return OpBuilder(name, get_caller_location(1))


def get_caller_location(depth: int) -> Location:
    """Return the location of the call `depth` frames above the calling function."""
    frame = _getframe(depth + 1)
    return Location(frame.f_code.co_filename, frame.f_lineno)


def _get_clause_line() -> int:
    """Return the line of the user's clause, from a private method that the clause calls."""
    return _getframe(3).f_lineno


def _get_qualified_name(value: Any) -> Any:
    """Return the qualified name of an op or a declaration's class, or else `value` itself."""
    return getattr(getattr(value, "spec", None), "qualified_name", value)


def _add_type(keys: dict[str, object], type: object) -> dict[str, object]:
    if type is not None:
        keys["type"] = _get_qualified_name(type)
    return keys


def format_type(annotation: object) -> str:
    """Return the definition text of a type given as text, a Python type or a declared class."""
    if isinstance(annotation := _get_qualified_name(annotation), str):
        return annotation
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " | ".join(map(format_type, arguments))
    if origin in (list, abc.Sequence) or (origin is tuple and arguments[1:] == (...,)):
        return f"list[{format_type(arguments[0])}]" if arguments else "list"
    name = getattr(annotation, "__name__", repr(annotation))
    return _ATTR_KINDS_BY_CLASS_NAME.get(name, name)
