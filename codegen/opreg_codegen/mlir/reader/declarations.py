"""Reads the enums, attributes, types and interfaces of a dialect."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from opreg.define.dialect_builder import build_dialect
from opreg.define.located_data import RawDefinition
from opreg.model.assembly import parse_format
from opreg.model.attrs import KINDS, Attr
from opreg.model.declared import RESERVED_PARAMETERS
from opreg.model.dialect import DialectSpec
from opreg.model.dtypes import NAMED_SETS, find_dtype
from opreg.model.names import make_unique_name, to_function_name
from opreg.support.errors import Location, Problem
from opreg.support.messages import truncate_repr
from opreg_codegen.mlir.cpp import CPP_BODY_REFERENCE, strip_qualifiers, translate_cpp_type
from opreg_codegen.mlir.keys import apply_overrides
from opreg_codegen.mlir.reader.records import Record, RecordDump
from opreg_codegen.mlir.reader.unsupported import UnsupportedFeatures
from opreg_codegen.mlir.reader.values import get_case_spelling, parse_default

_SUFFIXES = {"enums": "Enum", "attributes": "Attr", "types": "Type", "interfaces": "Interface"}
_UNSUPPORTED_PARAMETER_TYPE = re.compile(r"(?<![\w.])(tensor|value|use|node|block)(?![\w.])|None\]")
_RESERVED_METHODS = ("node", "of", "spec")


class DeclarationReader:
    """Reads the declarations of one dialect. An unsupported one is skipped with a warning."""

    def __init__(self, name: str, records: Sequence[Record], dump: RecordDump) -> None:
        self.name = name
        self.records = records
        self.spec = DialectSpec(name)
        self.diagnostics: list[Problem] = []
        self.locations: dict[tuple[str, str], Location] = {}
        self._dump = dump
        self._names: dict[Record, str | None] = {}
        self._wrappers = {
            record["enum"]: record for record in reversed(records) if record.is_a("EnumAttr")
        }
        """The first `EnumAttr` that wraps each enum."""

    def read_declarations(self, depends: Sequence[DialectSpec]) -> None:
        """Read every record into `spec`, which may refer to the dialects in `depends`."""
        self.spec = self.spec._replace(depends=tuple(depends))
        for record in self.records:
            self.get_qualified_name(record)

    def get_qualified_name(self, record: Record) -> str | None:
        """Return the qualified name of a record's declaration, reading it on first use."""
        if record.is_a("EnumAttr") and self._wrappers.get(record["enum"]) is record:
            record = record["enum"]
        if record not in self._names:
            self._names[record] = None  # Ends the recursion for a self-referential attribute.
            unsupported = UnsupportedFeatures()
            try:
                self._names[record] = f"{self.name}.{self._read_declaration(record, unsupported)}"
                self.diagnostics += unsupported.make_warnings(record.location, record.name)
            except ValueError as error:
                message = f"left out: {error}"
                self.diagnostics.append(
                    Problem(record.location, message, record.name, warning=True)
                )
        return self._names[record]

    def _read_declaration(self, record: Record, unsupported: UnsupportedFeatures) -> str:
        if record.is_a("EnumInfo"):
            section, name, data = "enums", record["className"], self._read_enum(record, unsupported)
        elif record.is_a("OpInterface"):
            section, name = "interfaces", record["cppInterfaceName"]
            data = _read_interface(record, unsupported)
        else:
            section = "types" if record.is_a("TypeDef") else "attributes"
            name = record.opreg_keys.get("name") or record["cppClassName"].removesuffix(
                _SUFFIXES[section]
            )
            data = self._read_parametric(record, section, unsupported)
        name = name[:1].upper() + name[1:]
        used_names = {other.name for other in self.spec.declarations}
        if name in used_names or name in KINDS or name in NAMED_SETS or find_dtype(name):
            name = make_unique_name(name + _SUFFIXES[section], used_names)
        if section != "interfaces" and not data.get("mnemonic"):
            used = {other.get_text("mnemonic") for other in self.records}
            data["mnemonic"] = make_unique_name(to_function_name(name), used)
        self._add_declaration(section, name, data | {"doc": record.doc})
        self.locations[section, name] = record.location
        return str(name)

    def _add_declaration(self, section: str, name: str, data: dict[str, object]) -> None:
        """Build one declaration. The earlier ones are passed as a dependency, not rebuilt."""
        diagnostics: list[Problem] = []
        definition = RawDefinition(self.name, "", {section: {name: data}}, Location(""))
        built = build_dialect(
            definition, [self.spec._replace(name=""), *self.spec.depends], diagnostics
        )
        if diagnostics:
            raise ValueError(diagnostics[0].message)
        extended: Any = {section: getattr(self.spec, section) + getattr(built, section)}
        self.spec = self.spec._replace(**extended)

    def _read_enum(self, record: Record, unsupported: UnsupportedFeatures) -> dict[str, Any]:
        cases: dict[str, Any] = {}
        seen: set[object] = set()
        for case in record["enumerants"]:
            symbol = case["symbol"].lstrip("_")
            name = make_unique_name(symbol if symbol[:1].isalpha() else f"x{symbol}", cases)
            while to_function_name(name).upper() in seen:
                name += "_"
            spelling = get_case_spelling(case) or name
            identities = {to_function_name(name).upper(), (case["value"],), (spelling,)}
            if identities & seen:
                unsupported.add_names("the repeated case(s)", case["symbol"])
                continue
            seen |= identities
            cases[name] = {"value": case["value"], "spelling": spelling}
        keys = record.opreg_keys
        data = {
            "cases": apply_overrides(cases, keys.get("cases", {})),
            "flags": record.is_a("BitEnumBase"),
        }
        if (wrapper := self._wrappers.get(record)) and wrapper.get_text("mnemonic"):
            data |= _read_syntax(wrapper, [Attr("value", "int")], unsupported)
            unsupported.add_cpp_bodies(wrapper)
            if data["flags"] and "|" in record.get_text("separator"):
                unsupported.add_feature("the `|` between flags, which opreg writes as a comma")
        return data

    def _read_parametric(
        self, record: Record, section: str, unsupported: UnsupportedFeatures
    ) -> dict[str, Any]:
        overrides = record.opreg_keys.get("parameters", {})
        parameters: dict[str, Any] = {}
        for parameter, name in record["parameters"]:
            parameters[name] = {"doc": "" if isinstance(parameter, str) else parameter.doc}
            if "type" not in overrides.get(name, {}):
                parameters[name] |= self._read_parameter(name, parameter, unsupported)
        parameters = apply_overrides(parameters, overrides)
        placeholders = [
            Attr(
                name,
                "int",
                parameter.get("required", "default" not in parameter),
                parameter.get("default"),
            )
            for name, parameter in parameters.items()
        ]
        data = _read_syntax(record, placeholders, unsupported)
        for name in [n for n in parameters if n in RESERVED_PARAMETERS and section == "types"]:
            parameters = apply_overrides(parameters, {name: {"name": f"{name}_"}})
            if "format" in data:
                data["format"] = re.sub(rf"\${name}\b", f"${name}_", data["format"])
        for trait in record["traits"]:
            name = trait.get_text("cppInterfaceName") or trait.get_text("trait") or trait.name
            unsupported.add_names("the trait(s)", name)
        unsupported.add_cpp_bodies(record)
        return data | {"parameters": parameters}

    def _read_parameter(
        self, name: str, parameter: str | Record, unsupported: UnsupportedFeatures
    ) -> dict[str, Any]:
        cpp_type = parameter if isinstance(parameter, str) else parameter.get_text("cppType")
        resolved_records: list[Record] = []

        def resolve_name(identifier: str) -> str | None:
            for record in self.records:
                if identifier in (record["className"], record["cppClassName"]):
                    resolved_records.append(record)
                    return "type" if record.is_a("TypeDef") else self.get_qualified_name(record)
            return self._resolve_alias(identifier)

        type_name = translate_cpp_type(cpp_type, resolve_name)
        if type_name is None or _UNSUPPORTED_PARAMETER_TYPE.search(type_name):
            unsupported.add_feature(
                f"that {name} is {truncate_repr(cpp_type.strip())}, which is read as str"
            )
            is_optional = not isinstance(parameter, str) and parameter.get_text("defaultValue")
            return {"type": "str", "required": not is_optional}
        data: dict[str, Any] = {"type": type_name.removesuffix(" | None")}
        if not isinstance(parameter, str) and (default := parameter.get_text("defaultValue")):
            data["required"] = False
            enum = next(
                (candidate for candidate in resolved_records if candidate.is_a("EnumInfo")), None
            )
            try:
                data["default"] = _parse_parameter_default(default, data["type"], enum)
            except ValueError:
                unsupported.add_feature(f"the default {truncate_repr(default)} of {name}")
        elif type_name.endswith(" | None"):
            data["required"] = False
        return data

    def _resolve_alias(self, identifier: str) -> str | None:
        """Translate a C++ alias, such as a dialect's name for a dense array, by its record."""
        if "<" in identifier:
            return None
        for record in self._dump.get_records("Attr"):
            if record.name.endswith(f"_{identifier}"):
                return translate_cpp_type(record.get_text("storageType"))
        return None


def _parse_parameter_default(code: str, type_name: str, enum: Record | None) -> object:
    zeros: dict[str, object] = {"int": 0, "float": 0.0, "bool": False, "str": ""}
    if re.fullmatch(
        r"(u?int\w*|unsigned|float|double|bool|string|StringRef)\(\)", strip_qualifiers(code)
    ):
        return zeros[type_name]
    return parse_default(code, type_name, enum)


def _read_syntax(
    record: Record, parameters: Sequence[Attr], unsupported: UnsupportedFeatures
) -> dict[str, Any]:
    """Return the mnemonic and assembly format. An unsupported format is omitted."""
    data = {"mnemonic": record.get_text("mnemonic")}
    text = re.sub(
        r"qualified\((\$\w+)\)", r"\1", " ".join(record.get_text("assemblyFormat").split())
    )
    placeholders = tuple(
        parameter._replace(default=None if parameter.default is None else 0)  # Each is an int.
        for parameter in parameters
    )
    with suppress(ValueError):
        parse_format(text, placeholders)
        return data | {"format": text}
    if not record["hasCustomAssemblyFormat"]:
        unsupported.add_feature(f"the format {truncate_repr(text)}")
    return data


def _read_interface(record: Record, unsupported: UnsupportedFeatures) -> dict[str, Any]:
    methods: dict[str, Any] = {}
    with_bodies, untyped = [], []
    for method in record["methods"]:
        name = make_unique_name(
            to_function_name(method["name"]).lstrip("_"), [*methods, *_RESERVED_METHODS]
        )
        argument_types = {
            make_unique_name(identifier or f"arg{index}", ["self"]): translate_cpp_type(cpp_type)
            for index, (cpp_type, identifier) in enumerate(method["arguments"])
        }
        returns = translate_cpp_type(method["returnType"])
        arguments = {
            identifier: type_name or "any" for identifier, type_name in argument_types.items()
        }
        methods[name] = {"doc": method.doc, "arguments": arguments, "returns": returns or "any"}
        if not (returns and all(argument_types.values())):
            untyped.append(method["name"])
        if method.get_text("body") or method.get_text("defaultBody"):
            with_bodies.append(method["name"])
            methods[name]["default"] = CPP_BODY_REFERENCE
    unsupported.add_cpp_bodies(record)
    unsupported.add_names("the C++ code of", *with_bodies)
    if not record.is_generated:
        unsupported.add_names("the C++ types of", *untyped)
    unsupported.add_names(
        "the base(s)", *(base["cppInterfaceName"] for base in record["baseInterfaces"] or ())
    )
    overrides = {
        name: {key: value for key, value in keys.items() if key != "default"}
        for name, keys in record.opreg_keys.get("methods", {}).items()
    }
    return {"methods": apply_overrides(methods, overrides)}
