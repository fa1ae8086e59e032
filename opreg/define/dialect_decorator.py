"""`reg_dialect`: a dialect's declarations, written in Python."""

from __future__ import annotations

import builtins
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from opreg.define import schema
from opreg.define.consistency import find_name_error
from opreg.define.decorator import format_type, get_caller_location
from opreg.define.dialect_builder import build_dialect
from opreg.define.located_data import LocatedDict, RawDefinition
from opreg.define.python_reader import get_active_loader
from opreg.define.schema_errors import describe_errors
from opreg.define.type_strings import TYPE_NAME
from opreg.graph.interfaces import get_python_class
from opreg.model.dialect import METHOD_TYPES, DialectSpec
from opreg.runtime import registry
from opreg.support.errors import DefinitionError, Location, Problem

_METHOD_TYPES_BY_CLASS_NAME = {text.rpartition(".")[2]: name for name, text in METHOD_TYPES.items()}


class DialectBuilder:
    """The declarations of a dialect in progress, which `reg_dialect` returns.

    Each method takes as keywords the keys that the item has in YAML. It registers the dialect
    again, so ops that are defined afterwards can use the new declaration.

    Attributes:
        spec: The declarations so far.
    """

    def __init__(
        self, name: str, depends: Sequence[DialectSpec], location: Location, **keys: object
    ) -> None:
        self._depends = depends
        self._definition = RawDefinition(name, name, LocatedDict(), location)
        self._definition.data.update(keys)
        self.spec = self._register_dialect()

    def _register_dialect(self) -> DialectSpec:
        definition, problems = self._definition, list[Problem]()
        try:
            schema.get_validator(schema.DialectData)(definition.data)
        except ValidationError as error:
            entries = describe_errors(error, schema.DialectData)
            raise DefinitionError(
                *[definition.make_diagnostic(*entry) for entry in entries]
            ) from None
        self.spec = build_dialect(definition, self._depends, problems)
        if problems:
            raise DefinitionError(*problems)
        if (loader := get_active_loader(definition.location.file)) is not None:
            loader.dialects[definition.dialect] = self.spec
        registry.register_dialect(self.spec)
        return self.spec

    def _add_declaration(self, section: str, name: str, data: object) -> Any:
        if problem := self._definition.add(section, name, data, get_caller_location(2).line):
            raise DefinitionError(problem)
        try:
            return get_python_class(
                self._register_dialect().find(f"{self._definition.dialect}.{name}")
            )
        except DefinitionError:
            del self._definition.data[section][name]
            raise

    def enum(self, name: str, cases: Mapping[str, object], **keys: object) -> Any:
        """Declare an enum.

        Args:
            name: The enum's name, which starts with a capital.
            cases: Each case's value, or a mapping with `value`, `spelling` and `doc`.
            **keys: Further keys, such as `flags` and `mnemonic`.

        Returns:
            The enum's class.

        Raises:
            DefinitionError: The declaration is invalid.
        """
        return self._add_declaration("enums", name, {"cases": dict(cases), **keys})

    def attribute(
        self, name: str, parameters: Mapping[str, object] | None = None, **keys: object
    ) -> Any:
        """Declare an attribute.

        Args:
            name: The attribute's name, which starts with a capital.
            parameters: Each parameter's type, or a mapping with the keys of an attr.
            **keys: Further keys, such as `format` and `mnemonic`.

        Returns:
            The attribute's class.

        Raises:
            DefinitionError: The declaration is invalid.
        """
        data = {"parameters": _make_parameter_data(parameters), **keys}
        return self._add_declaration("attributes", name, data)

    def type(
        self, name: str, parameters: Mapping[str, object] | None = None, **keys: object
    ) -> Any:
        """Declare a type.

        Args:
            name: The type's name, which starts with a capital.
            parameters: Each parameter's type, or a mapping with the keys of an attr.
            **keys: Further keys, such as `format` and `mnemonic`.

        Returns:
            The type's class.

        Raises:
            DefinitionError: The declaration is invalid.
        """
        data = {"parameters": _make_parameter_data(parameters), **keys}
        return self._add_declaration("types", name, data)

    def interface(self, declaration: builtins.type) -> Any:
        """Declare an op interface. Use it as a class decorator.

        Args:
            declaration: A class whose functions take the node first. Each op must implement those
                marked `abc.abstractmethod`, the others are defaults, and `verify` is the verifier.

        Returns:
            The interface's class.

        Raises:
            DefinitionError: The declaration is invalid.
        """
        functions = {n: f for n, f in vars(declaration).items() if inspect.isfunction(f)}
        data: dict[str, object] = {"doc": inspect.cleandoc(declaration.__doc__ or "")}
        if "verify" in functions:
            data["verify"] = functions.pop("verify")
        data["methods"] = {name: _make_method_data(f) for name, f in functions.items()}
        return self._add_declaration("interfaces", declaration.__name__, data)

    def materializer[Function: Callable[..., object]](self, function: Function) -> Function:
        """Set the dialect's constant materializer. Use it as a decorator.

        Args:
            function: Takes a folded array and its type, adds a constant node, and returns its
                result, or None to decline.

        Returns:
            `function`, unchanged.
        """
        self._definition.data["materializer"] = function
        self._register_dialect()
        return function


def reg_dialect(
    name: str, *, doc: str = "", depends: Sequence[str] = (), properties: bool = False
) -> DialectBuilder:
    """Start the declaration of a dialect. Its ops are then defined with `reg_op`.

    Args:
        name: The dialect's name.
        doc: Its description.
        depends: The installed or loaded dialects whose declarations it may name.
        properties: Whether IR text has its ops' attrs in `<{...}>`.

    Returns:
        A builder with a method for each kind of declaration.

    Raises:
        DefinitionError: `name` is invalid, or a dialect in `depends` is unknown.
    """
    location = get_caller_location(1)
    try:
        if message := find_name_error("a dialect", str(name)):
            raise DefinitionError(message)
        names = [depends] if isinstance(depends, str) else depends
        dependencies = list(map(registry.dialect, names))
    except DefinitionError as error:
        raise DefinitionError(Problem(location, str(error))) from None
    return DialectBuilder(name, dependencies, location, doc=doc, properties=properties)


def _make_parameter_data(parameters: Mapping[str, object] | None) -> dict[str, object]:
    def format_types(item: object) -> object:
        if not isinstance(item, Mapping):
            return format_type(item)
        return {key: format_type(value) if key == "type" else value for key, value in item.items()}

    return {name: format_types(item) for name, item in (parameters or {}).items()}


def _make_method_data(function: Callable[..., object]) -> dict[str, object]:
    def format_annotation(name: str) -> str:
        try:
            text = format_type(typing.get_type_hints(function).get(name, Any))
        except NameError:
            return "any"
        return TYPE_NAME.sub(lambda match: _to_method_type(match[0]), text)

    _, *arguments = inspect.signature(function).parameters or [""]
    data: dict[str, object] = {
        "doc": inspect.cleandoc(function.__doc__ or ""),
        "arguments": {name: format_annotation(name) for name in arguments},
        "returns": format_annotation("return"),
    }
    is_abstract = getattr(function, "__isabstractmethod__", False)
    return data if is_abstract else data | {"default": function}


def _to_method_type(name: str) -> str:
    if name == "list" or name in METHOD_TYPES:
        return name
    return _METHOD_TYPES_BY_CLASS_NAME.get(name, "any")
