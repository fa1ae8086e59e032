"""Converts the record of one op to an op spec."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

from opreg.define.attr_builder import AttrError, build_attr
from opreg.define.builder import build_spec
from opreg.define.consistency import find_inconsistencies
from opreg.define.interface_checks import add_core_dependency
from opreg.define.located_data import RawDefinition
from opreg.define.source_formats import NATIVE_SOURCE, Origin, Source
from opreg.model.dialect import DialectSpec, InterfaceSpec
from opreg.model.names import make_unique_name
from opreg.model.spec import OpSpec
from opreg.support.errors import Problem
from opreg.support.messages import truncate_repr
from opreg_codegen.mlir.cpp import CPP_BODY_REFERENCE, strip_qualifiers, to_identifier
from opreg_codegen.mlir.keys import apply_overrides
from opreg_codegen.mlir.reader.attrs import AttrReader
from opreg_codegen.mlir.reader.constraints import ConstraintEvaluator
from opreg_codegen.mlir.reader.ports import (
    DraftPort,
    assign_shape_rules,
    assign_type_variables,
    read_port,
)
from opreg_codegen.mlir.reader.records import Record
from opreg_codegen.mlir.reader.traits import OpTraits
from opreg_codegen.mlir.reader.unsupported import UnsupportedFeatures

_CPP_ONLY_ASPECTS = {"shapes", "values", "formats", "require", "targets", "limits", "combinations"}
TABLEGEN = Source("TableGen", frozenset({*_CPP_ONLY_ASPECTS, "effect", "traits", "unions"}))


class RecordResolver(Protocol):
    """Resolves an op's references to other records, as seen from the dialect `user_dialect`."""

    constraints: ConstraintEvaluator

    def resolve_declaration(self, user_dialect: str, record: Record) -> str | None: ...
    def resolve_type(self, user_dialect: str, cpp_type: str) -> str | None: ...
    def resolve_interface(self, user_dialect: str, record: Record) -> str | None: ...
    def resolve_op_class(self, user_dialect: str, cpp_class: str) -> str | None: ...


def get_op_name(record: Record) -> str:
    """Return the op's name with each component made an identifier, such as `mfma._16x16`."""
    parts = map(to_identifier, record["opName"].split("."))
    return ".".join(part if part.isidentifier() else f"_{part}" for part in parts)


class OpReader:
    """Reads a record on construction, and builds its spec later.

    The steps are separate because the declarations that ops use determine their dialect's
    dependencies.
    """

    def __init__(self, record: Record, dialect: str, resolver: RecordResolver) -> None:
        self._record, self._dialect, self._resolver = record, dialect, resolver
        self._unsupported = UnsupportedFeatures()
        self._attrs: dict[str, Any] = {}
        self._ports: list[DraftPort] = []
        self._used_names = {name for field in ("arguments", "results") for _, name in record[field]}
        self._has_effects = False
        for constraint, name in record["arguments"]:
            self._read_variable(constraint, name, is_input=True)
        for constraint, name in record["results"]:
            self._read_variable(constraint, name, is_input=False)
        self._data: dict[str, Any] = {"doc": record.doc, "regions": dict(self._iter_regions())}
        self._traits = OpTraits(
            record,
            self._get_port_names(is_input=True),
            self._get_port_names(is_input=False),
            self._unsupported,
        )
        if not record.is_generated:
            self._read_shared_types()
            self._read_structure()

    def _get_port_names(self, is_input: bool) -> list[str]:
        return [port.name for port in self._ports if port.is_input == is_input]

    def _read_variable(self, constraint: Record, name: str | None, is_input: bool) -> None:
        doc, dialect, resolver = "", self._dialect, self._resolver
        if constraint.is_a("OpVariable"):
            self._has_effects |= any(item.is_a("SideEffect") for item in constraint["decorators"])
            doc, constraint = constraint.doc, constraint["constraint"]
        if not constraint.is_a("TypeConstraint"):
            reader = AttrReader(
                name or "",
                lambda record: resolver.resolve_declaration(dialect, record),
                self._unsupported.add_feature,
            )
            self._attrs[name or ""] = reader.read_attr(constraint) | {"doc": doc}
            return
        if not name or any(port.name == name for port in self._ports):
            name = make_unique_name(name or ("operand" if is_input else "result"), self._used_names)
            self._used_names.add(name)
        port = read_port(
            name,
            is_input,
            constraint,
            resolver.constraints,
            lambda cpp_type: resolver.resolve_type(dialect, cpp_type),
            self._unsupported,
        )
        port.keys["doc"] = doc
        self._ports.append(port)

    def _iter_regions(self) -> Iterator[tuple[str, dict[str, bool]]]:
        for index, (constraint, name) in enumerate(self._record["regions"]):
            if (constraint["blocks"] or 1) != 1:
                self._unsupported.add_feature(f"the blocks of {name} after the first")
            yield name or f"region{index}", {"dynamic": constraint.is_a("VariadicRegion")}

    def _read_shared_types(self) -> None:
        traits, unsupported = self._traits, self._unsupported
        self._data["types"] = assign_type_variables(self._ports, traits.same_dtype, unsupported)
        assign_shape_rules(self._ports, traits.same_shape, unsupported)
        is_constant = "constant" in traits.structural_traits
        for port in (port for port in self._ports if not port.is_input):
            if port.keys.get("holds") == "any" and (port.type_name is None or is_constant):
                port.keys["declared"] = True  # Inference cannot choose tensor or scalar.
        storage_types = {
            name: strip_qualifiers(constraint.get_text("storageType"))
            for constraint, name in self._record["arguments"]
        }
        if is_constant and storage_types.get("value") == "TypedAttr":
            self._attrs["value"] |= {"type": "tensor", "storage": "result"}

    def _read_structure(self) -> None:
        record, traits = self._record, self._traits
        unsupported, data = self._unsupported, self._data
        # By default an op has effects in MLIR, and has none in opreg.
        is_pure = traits.has_no_effect or (traits.has_only_inner_effects and data["regions"])
        if not is_pure or traits.has_effects or self._has_effects:
            data["effect"] = "stateful"
        elif data["regions"]:
            traits.structural_traits.append("pure")
        parents = [self._resolver.resolve_op_class(self._dialect, name) for name in traits.parents]
        if all(parents) and parents:
            data["parent"] = parents
        elif parents:
            unsupported.add_feature(f"the parent {' or '.join(traits.parents)}")
        data["interfaces"] = []
        for interface in traits.interfaces:
            if name := self._resolver.resolve_interface(self._dialect, interface):
                data["interfaces"].append(name)
            else:
                unsupported.add_names("the interface(s)", interface["cppInterfaceName"])
        if get_op_name(record) != record["opName"]:
            data["aliases"] = {"mlir": f"{self._dialect}.{record['opName']}"}
            unsupported.add_feature(f"the name {truncate_repr(record['opName'])}")
        unsupported.add_names("the successor(s)", *(name for _, name in record["successors"]))
        unsupported.add_cpp_bodies(record)

    def build_op(self, scope: DialectSpec, diagnostics: list[Problem]) -> OpSpec | None:
        """Return the op's spec, or None after adding its errors to `diagnostics`."""
        record, keys = self._record, self._record.opreg_keys
        for name, attr in self._attrs.items():
            self._drop_invalid_default(name, attr, scope)
        ports = {port.name: port for port in self._ports}
        variables = self._data.pop("types", {})
        for section in ("inputs", "outputs"):
            for name, overrides in keys.get(section, {}).items():
                if "variable" in overrides:
                    ports[name].type_name = overrides.pop("variable")
                    variables.setdefault(ports[name].type_name, list(ports[name].dtypes))
                ports[name].shape = overrides.pop("shape", None)
        sections = {
            "inputs": {port.name: port.to_data() for port in self._ports if port.is_input},
            "attrs": self._attrs,
            "regions": self._data["regions"],
            "outputs": {port.name: port.to_data() for port in self._ports if not port.is_input},
        }
        data = self._data | keys
        for section, items in sections.items():
            data[section] = apply_overrides(items, keys.get(section, {}))
        data["types"] = variables | keys.get("types", {})
        if interface_names := data.pop("interfaces", None):
            data["interfaces"] = {
                name: _make_method_stubs(add_core_dependency(scope).find(name))
                for name in interface_names
            }
        source = NATIVE_SOURCE if record.is_generated else TABLEGEN
        origin = Origin.of(*record.location[:2], source, data)
        definition = RawDefinition(self._dialect, get_op_name(record), data, origin)
        spec = build_spec(definition, diagnostics, scope=scope)
        if spec is not None and not record.is_generated:
            spec = self._add_traits(spec)
            diagnostics += self._unsupported.make_warnings(origin, definition.name)
        return spec

    def _drop_invalid_default(self, name: str, attr: dict[str, Any], scope: DialectSpec) -> None:
        try:
            if attr.get("default") is not None:
                build_attr(name, attr, None, scope)
        except AttrError:
            self._unsupported.add_feature(
                f"the default {truncate_repr(attr.pop('default'))} of {name}"
            )

    def _add_traits(self, spec: OpSpec) -> OpSpec:
        """Add the traits whose requirements `spec` meets. opreg's are stricter than MLIR's."""
        kept = []
        for trait in sorted(set(self._traits.structural_traits)):
            if any(find_inconsistencies(replace(spec, traits=(trait,)), check_rules=False)):
                self._unsupported.add_names("the trait(s)", trait)
            else:
                kept.append(trait)
        return replace(spec, traits=tuple(kept))


def _make_method_stubs(interface: object) -> dict[str, str]:
    methods = interface.methods if isinstance(interface, InterfaceSpec) else ()
    return {method.name: CPP_BODY_REFERENCE for method in methods if not method.default}
