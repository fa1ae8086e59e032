"""Writes an op's OpDef."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from opreg.define.source_formats import get_source
from opreg.model.attrs import Attr
from opreg.model.formats import ND
from opreg.model.names import make_unique_names
from opreg.model.spec import OpSpec, Port, Target
from opreg.support.messages import join_words
from opreg_codegen.combinations import Table, build_dtype_table
from opreg_codegen.cpp.formatting import format_string_literal
from opreg_codegen.ge.sources import OP_DEF
from opreg_codegen.ge.spellings import OP_DEF_ATTR_TYPES, SPELLING_BY_ATTR_TYPE, TOKEN_BY_DTYPE
from opreg_codegen.ge.writer.interface import WarningCallback
from opreg_codegen.ge.writer.text import (
    format_attr_literal,
    format_braced_list,
    list_includes,
    wrap_line,
)

_INDENT = " " * 8
_VALUE_DEPEND_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def render_op_def(
    spec: OpSpec, stem: str, data_dependent_outputs: Collection[int], warn: WarningCallback
) -> str | None:
    """Return the source of OP_def.cpp, or None if an OpDef cannot express the op."""
    try:
        body = "\n".join(_render_constructor(spec, stem, data_dependent_outputs, warn))
    except ValueError as error:
        warn(f"no OpDef is generated: {error}")
        return None
    if not spec.targets:
        warn("it lists no targets, so its OpDef is for no chip")
    lines = [
        *list_includes(body),
        '#include "register/op_def_registry.h"\n',
        "namespace ops {",
        f"class {spec.name} : public OpDef {{",
        "public:",
        f"    explicit {spec.name}(const char* name) : OpDef(name)",
        "    {",
        body,
        "    }",
        "};\n",
        f"OP_ADD({spec.name});",
        "}  // namespace ops\n",
    ]
    return "\n".join(lines)


def _render_constructor(
    spec: OpSpec, stem: str, data_dependent_outputs: Collection[int], warn: WarningCallback
) -> Iterator[str]:
    if spec.regions:
        raise ValueError("an OpDef cannot have regions")
    attrs = list(map(_render_attr, spec.attrs))
    if spec.doc:
        yield f"{_INDENT}this->Comment(CommentSection::BRIEF, {format_string_literal(spec.doc)});"
    base_table = _build_table(spec, None)
    narrowing_targets = [t for t in spec.targets if t.rows or t.types or t.require]
    tables = {target.name: _build_table(spec, target) for target in narrowing_targets}
    value_inputs = _select_value_depend_inputs(spec, [base_table, *tables.values()], warn)
    flags = {("Input", name): ".ValueDepend(OPTIONAL)" for name in value_inputs}
    for position in data_dependent_outputs:
        flags["Output", spec.outputs[position].name] = ".OutputShapeDependOnCompute()"
    base = _render_ports(spec, base_table, flags, with_docs=True)
    yield from (f"{_INDENT}this->{statement}" for statement in base)
    yield from attrs
    if spec.effect == "collective":
        yield from _render_hccl_groups(spec, warn)
    if names := [p.name for p in spec.inputs if p.name in value_inputs and set(p.formats) - {ND}]:
        warn(f"GE keeps {join_words(names, 'and')} in ND, as the host reads the values")

    configs = make_unique_names(
        "config_" + re.sub(r"\W", "_", t.name, flags=re.A) for t in spec.targets
    )
    for config, target in zip(configs, spec.targets, strict=True):
        yield f"\n{_INDENT}OpAICoreConfig {config}({format_string_literal(target.name)});"
        if target.name in tables:
            overrides = _render_ports(spec, tables[target.name], flags, with_docs=False)
            if overrides != base:
                yield from (f"{_INDENT}{config}.{statement}" for statement in overrides)
    yield ""
    yield f"{_INDENT}// Build settings, such as the tiling function and each config's flags."
    yield f'#if __has_include("{stem}_settings.inc")\n#include "{stem}_settings.inc"\n#endif'
    for config, target in zip(configs, spec.targets, strict=True):
        yield f"{_INDENT}this->AICore().AddConfig({format_string_literal(target.name)}, {config});"


def _render_hccl_groups(spec: OpSpec, warn: WarningCallback) -> Iterator[str]:
    string_attrs = [attr.name for attr in spec.attrs if attr.type == "str"]
    if groups := [format_string_literal(name) for name in string_attrs if "group" in name.lower()]:
        argument = format_braced_list(groups) if len(groups) > 1 else groups[0]
        yield f"{_INDENT}this->MC2().HcclGroup({argument});"
    else:
        warn("it is a collective, but no string attr has 'group' in its name for HcclGroup")


def _build_table(spec: OpSpec, target: Target | None) -> Table:
    table = build_dtype_table(spec, target)
    coupled = [cell.port for row in table.rows[:1] for cell in row]
    # Beside other columns, a port with one dtype is clearer as a column than as a list.
    fixed = [name for name, dtypes in table.dtypes.items() if len(dtypes) == 1]
    return (
        build_dtype_table(spec, target, fixed) if coupled and set(fixed) - set(coupled) else table
    )


def _select_value_depend_inputs(
    spec: OpSpec, tables: Collection[Table], warn: WarningCallback
) -> list[str]:
    """Return the inputs with `values: true` for which CANN's aclnn generator takes ValueDepend.

    It passes such an input as an array of float32, bool or int64. Other integers are accepted only
    if each row has a counterpart in which all such inputs are int64. An op that was read from
    an OpDef keeps its flags, because its build already accepts them.
    """
    if get_source(spec).name == OP_DEF.name:
        return [port.name for port in spec.inputs if port.values]
    selected: list[str] = []
    integer_inputs: list[str] = []
    for name in (port.name for port in spec.inputs if port.values):
        dtypes = {dtype for table in tables for dtype in _list_port_dtypes(table, name)}
        if dtypes in ({"float32"}, {"bool"}):
            selected.append(name)
        elif dtypes <= _VALUE_DEPEND_INTEGERS and all(
            _has_int64_rows(table, [*integer_inputs, name]) for table in tables
        ):
            selected.append(name)
            integer_inputs.append(name)
        else:
            warn(
                f"input {name} is not declared ValueDepend, so tiling cannot read its values: CANN "
                "requires float32 alone, bool alone, or integers with an int64 variant of each row"
            )
    return selected


def _list_port_dtypes(table: Table, name: str) -> Sequence[str]:
    column = [cell.dtype for row in table.rows for cell in row if cell.port == name]
    return column or table.dtypes[name]


def _has_int64_rows(table: Table, names: Collection[str]) -> bool:
    rows = {tuple((cell.port, cell.dtype) for cell in row) for row in table.rows}
    return all("int64" in _list_port_dtypes(table, name) for name in names) and all(
        tuple((port, "int64" if port in names else dtype) for port, dtype in row) in rows
        for row in rows
    )


def _render_ports(
    spec: OpSpec, table: Table, flags: Mapping[tuple[str, str], str], with_docs: bool
) -> list[str]:
    """Return a statement for each port, without its receiver. `flags` is by section and name."""
    statements = []
    for section, ports in (("Input", spec.inputs), ("Output", spec.outputs)):
        for port in ports:
            calls = [
                f".ParamType({port.kind.upper()})",
                *_render_dtypes_and_formats(spec, port, table),
            ]
            calls += filter(None, [flags.get((section, port.name))])
            lines = [f'{section}("{port.name}")']
            lines += [line for call in calls for line in wrap_line(f"{_INDENT}    {call}")]
            if port.doc and with_docs:
                lines.append(f"{_INDENT}    .Comment({format_string_literal(port.doc)})")
            statements.append("\n".join(lines) + ";")
    return statements


def _render_dtypes_and_formats(spec: OpSpec, port: Port, table: Table) -> Iterator[str]:
    cells = [cell for row in table.rows for cell in row if cell.port == port.name]
    dtypes = [cell.dtype for cell in cells] or table.dtypes[port.name]
    ref_input = next((p for p in spec.inputs if p.name == port.name and p is not port), None)
    if ref_input and not (cells and all(cell.format for cell in cells)):
        if cells or spec.dtypes_of(ref_input) == spec.dtypes_of(port):
            yield f'.Follow("{port.name}")'  # A second list would multiply the combinations.
            return
        dtypes = spec.dtypes_of(port)
    if not dtypes or (table.has_coupled_ports and not table.rows):
        raise ValueError("no combination of dtypes meets its requirements")
    tokens = format_braced_list(f"ge::{TOKEN_BY_DTYPE[dtype]}" for dtype in dtypes)
    yield f".DataType({tokens})" if cells else f".DataTypeList({tokens})"

    formats = table.formats[port.name]
    if cells and (len(formats) == 1 or all(cell.format for cell in cells)):
        column = format_braced_list(f"ge::FORMAT_{cell.format or formats[0]}" for cell in cells)
        yield from (f".Format({column})", f".UnknownShapeFormat({column})")
    elif any(cell.format for cell in cells):
        raise ValueError(f"some rows give {port.name} a format, and others leave it open")
    elif len(formats) > 1 and _follows_first_input(spec, port, bool(cells)):
        yield f'.Follow("{spec.inputs[0].name}", FollowType::FORMAT)'
    else:
        yield f".FormatList({format_braced_list(f'ge::FORMAT_{format}' for format in formats)})"


def _follows_first_input(spec: OpSpec, port: Port, is_coupled: bool) -> bool:
    """Return True if `port` is an output that keeps the format of the first input."""
    is_output = all(port is not other for other in spec.inputs)
    has_same_formats = bool(spec.inputs) and spec.inputs[0].formats == port.formats
    has_rows = bool(spec.rows) or any(target.rows for target in spec.targets)
    # An OpDef with free lists, and rows on some chips, must be written back as it was read.
    return is_output and has_same_formats and not port.format and (is_coupled or not has_rows)


def _render_attr(attr: Attr) -> str:
    spelling = SPELLING_BY_ATTR_TYPE[attr.type.replace("dtype", "int")]
    if spelling not in OP_DEF_ATTR_TYPES:
        raise ValueError(f"attr {attr.name} is {attr.type}, and an OpDef has no such type")
    default = "" if attr.default is None else format_attr_literal(attr.default, attr.type, "ge::")
    option = "REQUIRED" if attr.required else "OPTIONAL"
    comment = f"\n{_INDENT}    .Comment({format_string_literal(attr.doc)})" if attr.doc else ""
    return f'{_INDENT}this->Attr("{attr.name}").AttrType({option}).{spelling}({default}){comment};'
