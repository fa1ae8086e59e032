"""Writes one op as a record."""

import re
from collections.abc import Iterator, Mapping

from opreg.define.output import Output
from opreg.ir.text.segments import needs_segment_sizes
from opreg.model.dtypes import ALL_DTYPES
from opreg.model.spec import OpSpec, Port
from opreg_codegen.cpp.formatting import CPP_KEYWORDS
from opreg_codegen.mlir.writer.common import find_unsupported_features
from opreg_codegen.mlir.writer.ods.attrs import make_attr_constraint
from opreg_codegen.mlir.writer.ods.ports import PortTypes, format_element_type
from opreg_codegen.mlir.writer.ods.text import (
    format_doc,
    format_list,
    format_record,
    format_string,
    format_strings,
    get_record_prefix,
    make_doc_fields,
)
from opreg_codegen.yaml import serialize_attr, serialize_op

_TRAITS = {
    "terminator": "Terminator",
    "no_terminator": "NoTerminator",
    "isolated": "IsolatedFromAbove",
    "symbol": "Symbol",
    "symbol_table": "SymbolTable",
    "constant": "ConstantLike",
    "elementwise": "Elementwise",
    "commutative": "Commutative",
}
_SECTIONS = ("inputs", "attrs", "regions", "outputs")
_PORT_KEYS = ("formats", "format", "values", "valid", "ties", "count", "declared", "undefined")
_UNCONSTRAINED_SHAPE = re.compile(r"\[((_|\*_)(, )?)*\]")
# Every op has these accessors and builder arguments already.
_RESERVED_ACCESSORS = {
    *("attributes", "operands", "regions", "type", "operation", "operationname", "context", "loc"),
    *("properties", "attributenames", "odsbuilder", "odsstate", "resulttypes", "location"),
    *("operandsegmentsizes", "resultsegmentsizes", "effects"),
}


def _normalize_accessor(name: str) -> str:
    return name.replace("_", "").lower()


class OpWriter:
    """Formats one op. After `format_record`, `unsupported` lists what ODS cannot express."""

    def __init__(
        self, spec: OpSpec, classes: Mapping[str, str], types: PortTypes, output: Output
    ) -> None:
        """`classes` has the C++ class of each op in the file, by qualified name."""
        self.unsupported = find_unsupported_features(spec)
        self._spec, self._classes, self._types = spec, classes, types
        self._data = serialize_op(spec.map_functions(lambda _: None), output)
        self._keys: dict[str, dict[str, dict[str, object]]] = {}
        self._used_accessors = _RESERVED_ACCESSORS | {
            _normalize_accessor(attr.name) for attr in spec.attrs
        }
        self._inputs = {self._make_unique_name("inputs", port.name): port for port in spec.inputs}
        self._outputs = {
            self._make_unique_name("outputs", port.name): port for port in spec.outputs
        }
        self._ports = self._inputs | self._outputs

    def _make_unique_name(self, section: str, name: str) -> str:
        """Return a name that is unique in the op. Only attr names appear in IR text."""
        unique_name = name
        while (
            _normalize_accessor(unique_name) in self._used_accessors
            or unique_name in CPP_KEYWORDS
            or not _normalize_accessor(unique_name)
        ):
            unique_name += {"inputs": "_in", "outputs": "_out", "regions": "_region"}[section]
        self._used_accessors.add(_normalize_accessor(unique_name))
        if unique_name != name:
            self._store_keys(section, unique_name, {"name": name})
        return unique_name

    def _store_keys(self, section: str, name: str, keys: Mapping[str, object]) -> None:
        """Store `keys` of an item in `opregKeys`."""
        if keys:
            self._keys.setdefault(section, {}).setdefault(name, {}).update(keys)

    def format_record(self) -> str:
        """Return the op's `def`."""
        spec = self._spec
        arguments = [*self._iter_port_items("inputs", self._inputs), *self._iter_attr_items()]
        dags = {
            "arguments": ("ins", arguments),
            "results": ("outs", list(self._iter_port_items("outputs", self._outputs))),
            "regions": ("region", list(self._iter_region_items())),
        }
        fields = make_doc_fields(spec.doc)
        for field, (operator, items) in dags.items():
            if items:
                fields[field] = format_list(f"({operator} ", items, ")")
        if "constant" in spec.traits:
            fields["hasFolder"] = "1"  # MLIR gets a constant's value by folding it.
        traits = [
            *self._iter_structural_traits(),
            *self._iter_sharing_traits(),
            *self._iter_row_traits(),
        ]
        record_prefix = get_record_prefix(spec.dialect)
        parent = format_list(
            f"Op<{record_prefix}_Dialect, {format_string(spec.name)}, [", traits, "]>", ""
        )
        return format_record(
            f"{record_prefix}_{self._classes[spec.qualified_name]}",
            parent,
            fields,
            self._collect_keys(),
        )

    def _collect_keys(self) -> dict[str, object]:
        """Return the content of `opregKeys`."""
        spec, skipped = self._spec, (*_SECTIONS, "doc", "types", "interfaces")
        used = {port.dtype for port in self._ports.values()}
        types = {
            variable.name: self._data["types"][variable.name]
            for variable in spec.types
            if variable.name not in used or variable[2:] != type(variable)("")[2:]
        }
        keys = {"types": types, **self._keys, "interfaces": spec.interfaces}
        keys |= {key: value for key, value in self._data.items() if key not in skipped}
        return {key: value for key, value in keys.items() if value}

    def _iter_port_items(self, section: str, ports: Mapping[str, Port]) -> Iterator[str]:
        for name, port in ports.items():
            data = self._data[section][port.name]
            data = data if isinstance(data, dict) else {"type": data}
            keys = {key: data[key] for key in _PORT_KEYS if key in data}
            if "." in port.holds and not port.holds.startswith(f"{self._spec.dialect}."):
                keys = {key: value for key, value in data.items() if key != "doc"}
            elif isinstance(port.dtype, str):
                keys["variable"] = port.dtype
            if port.holds == "scalar" and self._spec.dtypes_of(port) == ALL_DTYPES:
                keys["holds"] = port.holds
            if port.shape and port.holds in ("tensor", "any"):
                keys["shape"] = port.shape
            self._store_keys(section, name, keys)
            constraint = self._types.format_constraint(self._spec, port)
            yield _format_item("Arg" if section == "inputs" else "Res", constraint, port.doc, name)

    def _iter_attr_items(self) -> Iterator[str]:
        for attr in self._spec.attrs:
            constraint, is_lossless, unsupported = make_attr_constraint(attr, self._spec.dialect)
            self.unsupported += unsupported
            if attr.name in CPP_KEYWORDS:
                self.unsupported.append(f"the attr name {attr.name}, which is a C++ keyword")
            if not is_lossless:
                data = serialize_attr(attr._replace(doc=""))
                self._store_keys(
                    "attrs", attr.name, data if isinstance(data, dict) else {"type": data}
                )
            yield _format_item("Arg", constraint, attr.doc, attr.name)

    def _iter_region_items(self) -> Iterator[str]:
        regions = self._spec.regions
        for region in regions:
            name = self._make_unique_name("regions", region.name)
            keys = dict(self._data["regions"][region.name])
            constraint = "SizedRegion<1>"
            if region.kind == "dynamic" and region is regions[-1]:
                constraint = f"VariadicRegion<{constraint}>"
                del keys["dynamic"]
            elif region.kind == "dynamic":
                self.unsupported.append(
                    f"that {region.name} is a list, as another region follows it"
                )
            self._store_keys("regions", name, keys)
            yield f"{constraint}:${name}"

    def _iter_structural_traits(self) -> Iterator[str]:
        spec = self._spec
        yield from (_TRAITS[trait] for trait in spec.traits if trait in _TRAITS)
        if "no_terminator" in spec.traits:
            yield "SingleBlock"
        if "pure" in spec.traits or (
            not (spec.effect or spec.refs or spec.regions) and spec.outputs
        ):
            yield "RecursiveMemoryEffects" if spec.regions else "NoMemoryEffect"
        for port_role, ports in (("Operand", spec.inputs), ("Result", spec.outputs)):
            if needs_segment_sizes(ports):
                yield f"AttrSized{port_role}Segments"
        if all(parent in self._classes for parent in spec.parents) and spec.parents:
            yield f"ParentOneOf<{format_strings(self._classes[parent] for parent in spec.parents)}>"
        elif spec.parents:
            self.unsupported.append(f"the parent {' or '.join(spec.parents)}")
        for owner, _, name in (interface.partition(".") for interface in spec.interfaces):
            if owner == spec.dialect:
                yield f"DeclareOpInterfaceMethods<{get_record_prefix(owner)}_{name}Interface>"
            else:
                self.unsupported.append(f"the interface {owner}.{name}")

    def _iter_sharing_traits(self) -> Iterator[str]:
        ranges = {name: f"getODSOperands({index})" for index, name in enumerate(self._inputs)}
        ranges |= {name: f"getODSResults({index})" for index, name in enumerate(self._outputs)}
        for variable in self._spec.types:
            sharing_ports = {
                name: port for name, port in self._ports.items() if port.dtype == variable.name
            }
            kinds = {port.kind for port in sharing_ports.values()}
            if variable.per_tensor:
                if len(sharing_ports) > 1:
                    self.unsupported.append(f"that {', '.join(sharing_ports)} have the same dtypes")
            elif kinds == {"required"} and len(sharing_ports) > 1:
                yield f"AllElementTypesMatch<{format_strings(sharing_ports)}>"
            elif len(sharing_ports) > 1 or "dynamic" in kinds:
                port_ranges = format_strings(ranges[name] for name in sharing_ports)
                yield f"Opreg_SameElementType<{format_strings(sharing_ports)}, {port_ranges}>"
        shapes = {port.shape for port in self._ports.values() if port.holds in ("tensor", "any")}
        is_uniform = all(
            port.shape in shapes and port.holds in ("tensor", "any") and port.kind == "required"
            for port in self._ports.values()
        )
        shape = next(iter(shapes), None) or ""
        is_one_symbol = len(shapes) == 1 and re.fullmatch(r"\[\*?[A-Z]\w*\]", shape)
        if is_uniform and is_one_symbol and self._inputs and self._outputs:
            yield "SameOperandsAndResultShape"
            shapes.discard(shape)
        if any(shape and not _UNCONSTRAINED_SHAPE.fullmatch(shape) for shape in shapes):
            self.unsupported.append("the shape rules, except for ranks")

    def _iter_row_traits(self) -> Iterator[str]:
        # A ref is in a row under its input's name.
        names = {port.name: name for name, port in reversed(self._ports.items())}
        required_names = {port.name for port in self._ports.values() if port.kind == "required"}
        rows = [
            tuple(
                f"Opreg_Is<{format_string(names[c.port])}, {format_element_type(c.dtype)}>"
                for c in row
                if c.port in required_names
            )
            for row in self._spec.rows
        ]
        if any(cell.port not in required_names for row in self._spec.rows for cell in row):
            self.unsupported.append("the rows of optional and dynamic ports")
        if rows and all(rows):
            items = [f"[{', '.join(row)}]" for row in dict.fromkeys(rows)]
            yield format_list("Opreg_OneRowOf<[", items, "]>")


def _format_item(wrapper: str, constraint: str, doc: str, name: str) -> str:
    return f"{wrapper}<{constraint}, {format_doc(doc)}>:${name}" if doc else f"{constraint}:${name}"
