"""Writes an op's REG_OP header."""

from collections.abc import Iterator

from opreg.model.attrs import Attr
from opreg.model.dtypes import ALL_DTYPES
from opreg.model.spec import OpSpec, Port, TypeVariable
from opreg_codegen.ge.comments import format_doc_comment
from opreg_codegen.ge.spellings import DTYPE_SETS, SPELLING_BY_ATTR_TYPE, TOKEN_BY_DTYPE
from opreg_codegen.ge.writer.interface import is_required
from opreg_codegen.ge.writer.text import (
    LINE_WIDTH,
    format_attr_literal,
    format_braced_list,
    list_includes,
    wrap_line,
)

_SET_NAMES = {frozenset(dtypes): name for name, dtypes in DTYPE_SETS.items() if len(dtypes) > 5}
_PREFIXES = {"required": "", "optional": "OPTIONAL_", "dynamic": "DYNAMIC_"}


def render_prototype(spec: OpSpec, stem: str) -> str:
    """Return the source of OP_proto.h. `stem` is the op's name in file names."""
    guard = f"OPREG_{stem.upper()}_PROTO_H"
    clauses = "\n".join(_render_clauses(spec))
    lines = [
        f"#ifndef {guard}",
        f"#define {guard}\n",
        *list_includes(clauses),
        '#include "graph/operator_reg.h"\n',
        "namespace ge {",
        format_doc_comment(spec),
        f"REG_OP({spec.name})",
        *filter(None, [clauses]),
        f"    .OP_END_FACTORY_REG({spec.name})",
        "}  // namespace ge\n",
        f"#endif  // {guard}\n",
    ]
    return "\n".join(lines)


def _render_clauses(spec: OpSpec) -> Iterator[str]:
    symbols = _assign_dtype_symbols(spec)
    for section, ports in (("INPUT", spec.inputs), ("OUTPUT", spec.outputs)):
        for port in ports:
            lacks_clause = (section, port.kind) == ("OUTPUT", "optional")
            clause_name = section if lacks_clause else _PREFIXES[port.kind] + section
            yield from _render_port(clause_name, port, spec, symbols)
    yield from map(_render_attr, spec.attrs)
    yield from (f"    .{_PREFIXES[region.kind]}GRAPH({region.name})" for region in spec.regions)
    bound_variables = {port.dtype for port in spec.inputs + spec.outputs}
    for variable in (variable for variable in spec.types if variable.name in symbols):
        is_unconstrained = variable.dtypes == ALL_DTYPES and not (
            variable.promotes or variable.per_tensor
        )
        # A symbol without a DATATYPE clause allows every dtype.
        if not (is_unconstrained and variable.name in bound_variables):
            symbol_range = _format_symbol_range(variable, symbols)
            yield from wrap_line(f"    .DATATYPE({symbols[variable.name]}, {symbol_range})")


def _assign_dtype_symbols(spec: OpSpec) -> dict[str, str]:
    """Map type variables to DATATYPE symbols.

    GE reads a symbol that no input binds from the attr of the same name, and has no dtype rules.
    """
    used_names = {variable.name for variable in spec.types}
    promoted = {name for variable in spec.types for name in variable.promotes}
    symbols = {}
    for variable in spec.types:
        if variable.attr and variable.attr not in used_names:
            used_names.add(variable.attr)
            symbols[variable.name] = variable.attr
        elif not variable.rule or variable.name in promoted:
            symbols[variable.name] = variable.name
    return symbols


def _format_dtype_set(dtypes: tuple[str, ...]) -> str:
    if name := _SET_NAMES.get(frozenset(dtypes)):
        return f"TensorType::{name}()"
    return f"TensorType({format_braced_list(TOKEN_BY_DTYPE[dtype] for dtype in dtypes)})"


def _format_symbol_range(variable: TypeVariable, symbols: dict[str, str]) -> str:
    if variable.promotes:
        return "Promote({})".format(
            format_braced_list(f'"{symbols[name]}"' for name in variable.promotes)
        )
    text = _format_dtype_set(variable.dtypes)
    return f"ListTensorType({text})" if variable.per_tensor else text


def _render_port(clause_name: str, port: Port, spec: OpSpec, symbols: dict[str, str]) -> list[str]:
    symbol = symbols.get(port.dtype) if isinstance(port.dtype, str) else None
    port_type = f'"{symbol}"' if symbol else _format_dtype_set(spec.dtypes_of(port))
    lines = wrap_line(f"    .{clause_name}({port.name}, {port_type})")
    if port.shape and len(lines[-1]) + len(port.shape) < LINE_WIDTH + 40:
        lines[-1] += f"  // {port.shape}"
    return lines


def _render_attr(attr: Attr) -> str:
    spelling = SPELLING_BY_ATTR_TYPE[attr.type]
    if is_required(attr):
        return f"    .REQUIRED_ATTR({attr.name}, {spelling})"
    is_object = spelling in ("Tensor", "NamedAttrs")
    default = f"{spelling}()" if is_object else format_attr_literal(attr.default, attr.type)
    return f"    .ATTR({attr.name}, {spelling}, {default})"
