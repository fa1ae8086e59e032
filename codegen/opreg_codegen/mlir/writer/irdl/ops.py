"""Writes one op as an `irdl.operation`."""

import re
from collections.abc import Container, Iterator, Sequence

from opreg.ir.text.cursor import quote_string
from opreg.ir.text.irdl import to_irdl_name
from opreg.model.dialect import DialectSpec
from opreg.model.dtypes import ALL_DTYPES
from opreg.model.spec import OpSpec, Port
from opreg_codegen.mlir.writer.common import find_unsupported_features
from opreg_codegen.mlir.writer.irdl.constraints import ConstraintEmitter

_VARIADICITY_BY_KIND = {"required": "", "optional": "optional ", "dynamic": "variadic "}
_STRUCTURAL_TRAITS = {
    "terminator",
    "no_terminator",
    "isolated",
    "symbol",
    "symbol_table",
    "constant",
}


class OpWriter:
    """Emits an op on construction, as `lines`. `unsupported` lists what IRDL cannot express."""

    def __init__(self, spec: OpSpec, scope: DialectSpec, dialects: Container[str]) -> None:
        self._spec, self._scope = spec, scope
        self._body = ConstraintEmitter(dialects, "@types::@attributes::")
        self._names: set[str] = set()
        self._shared_constraints: dict[object, tuple[str, list[str]]] = {}
        self._unchecked_ports: list[str] = []
        tables = [spec.rows, *(target.rows for target in spec.targets)]
        self._has_formats = any(cell.format for rows in tables for row in rows for cell in row)
        self.lines = self._emit_lines()
        self.unsupported = [
            *self._iter_unsupported(),
            *self._body.unsupported,
            *find_unsupported_features(spec),
        ]

    def _emit_lines(self) -> list[str]:
        spec, body, lines = self._spec, self._body, []
        for keyword, ports in (("operands", spec.inputs), ("results", spec.outputs)):
            if items := [
                f"{self._make_unique_name(p.name)}: "
                f"{_VARIADICITY_BY_KIND[p.kind]}{self._emit_port(p)}"
                for p in ports
            ]:
                lines.append(f"irdl.{keyword}({', '.join(items)})")
        # IRDL has no optional attributes. Those with a default are always in opreg's text.
        printed = [
            a for a in spec.attrs if (a.required or a.default is not None) and a.storage != "unit"
        ]
        if items := [f"{quote_string(attr.name)} = {body.emit_attr(attr)}" for attr in printed]:
            lines.append(f"irdl.attributes {{{', '.join(items)}}}")
        if omitted := [attr.name for attr in spec.attrs if attr not in printed]:
            body.unsupported.append(f"the optional {', '.join(omitted)}")
        regions = [
            f"{self._make_unique_name(r.name)}: {body.emit_value('region with size 1')}"
            for r in spec.regions
        ]
        if regions:
            lines.append(f"irdl.regions({', '.join(regions)})")
        return body.lines + lines

    def _make_unique_name(self, name: str) -> str:
        """Return an IRDL name that is unique among the op's operands, results and regions."""
        unique_name = re.sub(r"^(?=\d)", "x", to_irdl_name(name))
        while unique_name in self._names:
            unique_name += "2"
        self._names.add(unique_name)
        return unique_name

    def _emit_port(self, port: Port) -> str:
        """Return the constraint of `port`, shared with ports of the same dtype and shape."""
        is_shared = (
            isinstance(port.dtype, str)
            and not self._spec.get_type_variable(port.dtype).per_tensor
            and port.shape is not None
            and not re.search(r"\b[_i]\b", port.shape)
            and not (port.declared or port.formats or self._has_formats)
            and port.holds == "tensor"
        )
        key = (port.dtype, port.shape) if is_shared else len(self._shared_constraints)
        if key not in self._shared_constraints:
            self._shared_constraints[key] = self._emit_constraint(port), []
        self._shared_constraints[key][1].append(port.name)
        return self._shared_constraints[key][0]

    def _emit_constraint(self, port: Port) -> str:
        body, dtypes = self._body, self._spec.dtypes_of(port)
        if "." in port.holds:
            return body.emit_declared(self._scope.find(port.holds))
        if port.holds == "index":
            return body.emit_value("is index")
        if port.holds == "tensor":
            has_formats = port.formats or self._has_formats
            if not has_formats and (exact := body.emit_static_tensor(dtypes, port.shape)):
                return exact
            if dtypes != ALL_DTYPES or port.shape is not None:
                self._unchecked_ports.append(port.name)
            return body.emit_tensor()
        scalar = body.emit_scalar(dtypes, has_index=port.holds == "any" and "int64" in dtypes)
        if dtypes != ALL_DTYPES and (scalar is None or port.holds == "any"):
            self._unchecked_ports.append(port.name)
        if scalar is None:
            return body.emit_value("any")
        return scalar if port.holds == "scalar" else body.emit_any_of([scalar, body.emit_tensor()])

    def _iter_unsupported(self) -> Iterator[str]:
        spec = self._spec
        ports: Sequence[Port] = spec.inputs + spec.outputs
        if self._unchecked_ports:
            yield f"the dtypes and shapes of {', '.join(dict.fromkeys(self._unchecked_ports))}"
        for names in (dict.fromkeys(names) for _, names in self._shared_constraints.values()):
            if len(names) > 1:
                yield f"that a ? matches a size, so it requires one type for {', '.join(names)}"
        if lists := [
            port.name for port in ports if port.kind == "dynamic" and port.holds != "index"
        ]:
            yield f"lists of several types, so it requires one type within {', '.join(lists)}"
        if spec.rows or any(isinstance(p.dtype, str) and p.holds != "tensor" for p in ports):
            yield "the allowed combinations of dtypes"
        if spec.regions:
            yield "terminators, so mlir-opt needs --allow-unregistered-dialect for core.yield"
        if any(region.kind == "dynamic" for region in spec.regions):
            yield "lists of regions, so it requires one in each"
        if structure := [*sorted(_STRUCTURAL_TRAITS.intersection(spec.traits)), *spec.interfaces]:
            yield f"the traits and interfaces {', '.join(structure)}"
        if spec.parents:
            yield "the parent"
