"""Validation of a dialect's declarations, and construction of its DialectSpec."""

import ast
import os
import re
from collections.abc import Sequence
from typing import Any

from opreg.define import schema
from opreg.define.attr_builder import AttrError, build_attr
from opreg.define.consistency import find_function_error, find_name_error
from opreg.define.located_data import RawDefinition
from opreg.model.assembly import IDENTIFIER, get_default_format, parse_format
from opreg.model.attrs import KINDS, Attr
from opreg.model.declared import RESERVED_PARAMETERS, EnumCase, EnumSpec, ParametricSpec
from opreg.model.dialect import (
    DECLARATION_SECTIONS,
    METHOD_TYPES,
    Declaration,
    DialectSpec,
    Function,
    InterfaceSpec,
    Method,
)
from opreg.model.dtypes import NAMED_SETS, find_dtype
from opreg.model.limits import INT64_MAX, INT64_MIN
from opreg.model.names import (
    get_declaration_class_name,
    make_unique_names,
    to_function_name,
    to_python_name,
)
from opreg.model.syntax import parse_expression
from opreg.support.errors import Problem
from opreg.support.messages import format_unknown_name, join_words

type _Path = tuple[str, ...]
"""A section, the name of a declaration, and then any keys inside that declaration."""

_PARAMETER_KINDS = ("int", "float", "bool", "str", "dtype", "type")
_RESERVED_METHOD_NAMES = ("node", "of", "spec", "verify")


def build_dialect(
    definition: RawDefinition, depends: Sequence[DialectSpec], problems: list[Problem]
) -> DialectSpec:
    """Build the declarations of a dialect.

    Args:
        definition: The dialect's definition, whose data conforms to `schema.DialectData`.
        depends: The dialects whose declarations it may name.
        problems: Receives every error.

    Returns:
        The dialect, without the declarations that have errors.
    """
    return _DialectSpecBuilder(definition, depends, problems).build()


class _DialectSpecBuilder:
    def __init__(
        self, definition: RawDefinition, depends: Sequence[DialectSpec], problems: list[Problem]
    ) -> None:
        self._definition = definition
        self._problems = problems
        # Functions are imported relative to the file on first use, when the cwd may have changed.
        location = definition.location._replace(file=os.path.abspath(definition.location.file))
        self._dialect = DialectSpec(definition.dialect, depends=tuple(depends), location=location)

    def build(self) -> DialectSpec:
        data = schema.get_validator(schema.DialectData)(self._definition.data, extra="ignore")
        for section in DECLARATION_SECTIONS:
            for name, item_data in data.get(section, {}).items():
                self._add_declaration(section, name, item_data)
        return self._dialect._replace(
            doc=data.get("doc", "").strip(),
            materializer=self._check_function(("materializer",), data.get("materializer")),
            properties=data.get("properties", False),
        )

    def _report_error(self, path: _Path, message: str) -> None:
        self._problems.append(self._definition.make_diagnostic(path, message)._replace(op=None))

    def _add_declaration(self, section: str, name: str, data: Any) -> None:
        """Build a declaration, and add it to the dialect unless it has an error."""
        path, problem_count = (section, name), len(self._problems)
        self._check_name(path)
        declaration: Declaration
        match section:
            case "enums":
                declaration = self._build_enum(path, data)
            case "interfaces":
                declaration = self._build_interface(path, data)
            case _:
                declaration = self._build_parametric(path, data)
        if len(self._problems) > problem_count:
            return
        class_name = get_declaration_class_name(declaration)
        if class_name in map(get_declaration_class_name, self._dialect.declarations):
            self._report_error(path, f"two declarations have the class {class_name}")
            return
        fields: schema.ItemData = {section: (*getattr(self._dialect, section), declaration)}
        self._dialect = self._dialect._replace(**fields)

    def _check_name(self, path: _Path) -> None:
        name = path[1]
        if message := find_name_error("a declaration", name):
            self._report_error(path, message)
        elif name in KINDS or name in NAMED_SETS or find_dtype(name) or not name[0].isupper():
            self._report_error(path, f"{name!r} must start with a capital, and not name a dtype")
        elif any(declaration.name == name for declaration in self._dialect.declarations):
            self._report_error(path, f"{name!r} is declared twice")

    def _check_function(self, path: _Path, function: Function | None) -> Function | None:
        if message := find_function_error(path[-1], function):
            self._report_error(path, message)
        return function

    def _get_mnemonic(self, path: _Path, data: schema.EnumData | schema.ParametricData) -> str:
        mnemonic = data.get("mnemonic", to_function_name(path[1]))
        namespace = self._dialect.types if path[0] == "types" else self._dialect.attr_declarations
        if not re.fullmatch(IDENTIFIER, mnemonic):
            self._report_error((*path, "mnemonic"), f"the mnemonic {mnemonic!r} is no identifier")
        elif other := next((item for item in namespace if item.mnemonic == mnemonic), None):
            self._report_error(path, f"{other.name} already has the mnemonic {mnemonic!r}")
        return mnemonic

    def _check_format(self, path: _Path, declaration: EnumSpec | ParametricSpec) -> None:
        try:
            parse_format(declaration.format, declaration.parameters)
        except ValueError as error:
            self._report_error((*path, "format"), f"the format of {declaration.name}: {error}")

    def _build_enum(self, path: _Path, data: schema.EnumData) -> EnumSpec:
        cases: list[EnumCase] = []
        is_flags = data.get("flags", False)
        for name, case_data in data["cases"].items():
            case = EnumCase(
                to_function_name(re.sub(r"\W", "_", name)).upper(),
                case_data["value"],
                case_data.get("spelling", name),
                case_data.get("doc", "").strip(),
            )
            if message := _find_case_error(name, case, cases, is_flags):
                self._report_error((*path, "cases", name), message)
            cases.append(case)
        if not cases:
            self._report_error(path, f"{path[1]} has no cases")
        single_bits = sum(case.value for case in cases if case.value.bit_count() == 1)
        for case in cases if is_flags else ():
            if case.value & ~single_bits:
                self._report_error(path, f"{case.name} has a bit that is no case of its own")
        enum = EnumSpec(
            self._dialect.name,
            path[1],
            tuple(cases),
            self._get_mnemonic(path, data),
            data.get("format", "`<` $value `>`").strip(),
            is_flags,
            data.get("doc", "").strip(),
        )
        self._check_format(path, enum)
        return enum

    def _build_parametric(self, path: _Path, data: schema.ParametricData) -> ParametricSpec:
        problem_count = len(self._problems)
        parameters = tuple(
            self._build_parameter((*path, "parameters", name), parameter_data)
            for name, parameter_data in data.get("parameters", {}).items()
        )
        declaration = ParametricSpec(
            self._dialect.name,
            path[1],
            "type" if path[0] == "types" else "attribute",
            self._get_mnemonic(path, data),
            data.get("format", get_default_format(parameters)).strip(),
            parameters,
            data.get("doc", "").strip(),
        )
        if len(self._problems) == problem_count:
            self._check_format(path, declaration)
        return declaration

    def _build_parameter(self, path: _Path, data: schema.ItemData) -> Attr:
        name = path[-1]
        if message := find_name_error("a parameter", name):
            self._report_error(path, message)
        elif to_python_name(name) in RESERVED_PARAMETERS and path[0] == "types":
            self._report_error(path, f"every type has a {name!r}; rename the parameter")
        elif name in ("spec", "parameters"):
            self._report_error(path, f"{name!r} is reserved; rename the parameter")
        try:
            parameter = build_attr(name, data, None, self._dialect)
        except AttrError as error:
            self._report_error((*path, error.key), f"parameter {name!r} {error}")
            return Attr(name, "int")
        kinds = parameter.kinds - {"None"}
        is_union = len(kinds) != 1 or "|" in parameter.type.removesuffix(" | None")
        if is_union or not kinds.intersection(KINDS) <= set(_PARAMETER_KINDS):
            expected = join_words([*_PARAMETER_KINDS, "an enum", "an attribute"])
            self._report_error(path, f"parameter {name!r} must be {expected}, or a list of those")
        is_always_set = parameter.required or parameter.default is not None
        if parameter.type.endswith("None") and is_always_set:
            self._report_error(path, f"parameter {name!r} can be None only with `required: false`")
        return parameter

    def _build_interface(self, path: _Path, data: schema.InterfaceData) -> InterfaceSpec:
        methods = tuple(
            self._build_method((*path, "methods", name), method_data)
            for name, method_data in data.get("methods", {}).items()
        )
        verify = self._check_function((*path, "verify"), data.get("verify"))
        doc = data.get("doc", "").strip()
        return InterfaceSpec(self._dialect.name, path[1], methods, verify, doc)

    def _build_method(self, path: _Path, data: schema.MethodData) -> Method:
        name, arguments = path[-1], data.get("arguments", {})
        for identifier in (name, *arguments):
            if message := find_name_error("a method or argument", identifier):
                self._report_error(path, message)
        if name in _RESERVED_METHOD_NAMES or name.startswith("_"):
            self._report_error(path, f"{name!r} is reserved; rename the method")
        python_names = list(map(to_python_name, arguments))
        if make_unique_names(python_names, ["self"]) != python_names:
            self._report_error(path, f"the arguments of {name!r} collide as Python names")
        return Method(
            name,
            tuple((key, self._parse_method_type(path, text)) for key, text in arguments.items()),
            self._parse_method_type(path, data.get("returns", "any")),
            self._check_function((*path, "default"), data.get("default")),
            data.get("doc", "").strip(),
        )

    def _parse_method_type(self, path: _Path, text: str) -> str:
        try:
            return _format_method_type(parse_expression(text))
        except ValueError as error:
            self._report_error(path, str(error))
            return "any"


def _find_case_error(
    name: str, case: EnumCase, previous_cases: Sequence[EnumCase], is_flags: bool
) -> str | None:
    """Return the error message for an enum case whose key in the definition is `name`, or None."""
    if message := find_name_error("a case", case.name):
        return message
    if name.startswith("_"):
        return f"{name!r} must not start with an underscore"
    if not (0 if is_flags else INT64_MIN) <= case.value <= INT64_MAX:
        return f"the value of {name!r} is out of range"
    if not case.spelling or (is_flags and "," in case.spelling):
        return f"{case.spelling!r} is not a valid spelling for case {name!r}"
    for other in previous_cases:
        if case.name == other.name or case.value == other.value or case.spelling == other.spelling:
            return f"{name!r} has the name, value or spelling of {other.name}"
    return None


def _format_method_type(node: ast.expr) -> str:
    """Return the canonical text of a type in a method's signature, or raise ValueError."""
    match node:
        case ast.Subscript(value=ast.Name(id="list"), slice=element):
            return f"list[{_format_method_type(element)}]"
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return f"{_format_method_type(left)} | {_format_method_type(right)}"
    if (text := ast.unparse(node)) not in METHOD_TYPES:
        raise ValueError(format_unknown_name("type", text, METHOD_TYPES))
    return text
