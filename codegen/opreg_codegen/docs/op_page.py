"""The reference page of one op."""

from collections.abc import Iterator, Mapping, Sequence

from opreg.graph.builtin_ops import EVALUATE_INTERFACE
from opreg.infer.selection import Selector
from opreg.model.dtypes import ALL_DTYPES, NAMED_SETS
from opreg.model.formats import ND
from opreg.model.formatting import describe_port, format_type_variable, port_type_text
from opreg.model.signature import Signature, build_signature, is_yielded
from opreg.model.spec import OpSpec, Port, Region, Requirement, Row, Target
from opreg_codegen.combinations import get_ports_by_name
from opreg_codegen.docs.attr_table import Links, format_attr_table, format_value
from opreg_codegen.docs.backends import format_function_name
from opreg_codegen.docs.markdown import (
    format_cell,
    format_code,
    format_code_block,
    format_code_list,
    format_inline,
    format_paragraphs,
    format_section,
    format_table,
)

_EFFECTS = {
    "collective": "It is a collective: every rank of the group must call it, in the same order.",
    "stateful": "It has state.",
}
_NO_BACKEND_TEXT = "None: the op can be checked and inferred, but not run."
_SHAPED_KINDS = ("tensor", "any")
_MAX_CELL_LENGTH = 40
_MAX_SIGNATURE_WIDTH = 80
_DTYPE_SET_NAMES = {ALL_DTYPES: "any", NAMED_SETS["storable"]: "any that arrays can hold"}


def format_op_sections(
    spec: OpSpec, function: str, backends: Mapping[str, str], links: Links
) -> list[str]:
    """Format the sections of a page. `backends` is the result of `describe_backends`."""
    signature = build_signature(spec)
    refs = {spec.outputs[index].name for index in spec.refs}
    effect = f"{_EFFECTS.get(spec.effect or '', '')} It is never folded, dropped or reordered."
    output_keywords = list(signature.keywords.values())[len(spec.attrs) + len(spec.regions) :]
    is_structural = (
        spec.regions or "terminator" in spec.traits or EVALUATE_INTERFACE in spec.interfaces
    )
    no_backend = "None: it is part of a graph's structure." if is_structural else _NO_BACKEND_TEXT
    return [
        format_paragraphs(spec.doc),
        format_code_block(_format_signature(spec, signature, function), "python"),
        effect.strip() if spec.effect else "",
        format_section("Inputs", _format_ports(spec.inputs, refs, links)),
        format_section("Attrs", format_attr_table([*spec.attrs, *output_keywords], links)),
        format_section("Subgraphs", _format_regions(spec.regions)),
        format_section("Outputs", _format_ports(spec.outputs, refs, links)),
        format_section("Shape rule", *_format_shape_rule(spec)),
        format_section("Dtypes and formats", *_format_targets(spec, signature)),
        format_section("Properties", _format_properties(spec, links)),
        format_section(
            "Backends",
            format_table(
                ["Backend", "Runs"],
                ([format_code(name), description] for name, description in backends.items()),
            )
            or no_backend,
        ),
    ]


def _format_regions(regions: Sequence[Region]) -> str:
    def format_notes(region: Region) -> str:
        notes = {
            "dynamic": region.kind == "dynamic",
            f"takes {format_code(region.arguments)}": region.arguments,
            f"yields {format_code(region.results)}": region.results,
            "yields its next arguments": region.loop,
        }
        return "<br>".join(note for note, applies in notes.items() if applies)

    return format_table(
        ["Name", "Notes", "Description"],
        ([format_code(r.name), format_notes(r), format_cell(r.doc)] for r in regions),
    )


def _format_properties(spec: OpSpec, links: Links) -> str:
    properties = {
        "Traits": format_code_list(spec.traits),
        "Interfaces": ", ".join(map(links.format_link, spec.interfaces)),
        "Only inside": ", ".join(map(links.format_link, spec.parents)),
        "Also checked by": format_code(format_function_name(spec.verify)) if spec.verify else "",
        "Can be split along": format_code_list(spec.splits),
        "Can be split into partial sums along": format_code_list(spec.sums),
        **{f"In {format_inline(ecosystem)}": format_code(name) for ecosystem, name in spec.aliases},
    }
    return "\n".join(f"- {title}: {value}" for title, value in properties.items() if value)


def _format_signature(spec: OpSpec, signature: Signature, function: str) -> list[str]:
    parameters = list(signature.inputs)
    for index in range(signature.first_omittable_index, len(parameters)):
        parameters[index] += "=()" if spec.inputs[index].kind == "dynamic" else "=None"
    if signature.keywords:
        parameters.append("*")
    for name, attr in signature.keywords.items():
        parameters.append(name if attr.required else f"{name}={format_value(attr.default)}")
    outputs = ", ".join(port.name for port in spec.outputs)
    head, tail = f"{spec.dialect}.{function}(", f") -> {outputs or None}"
    line = head + ", ".join(parameters) + tail
    if len(line) <= _MAX_SIGNATURE_WIDTH:
        return [line]
    return [head, *(f"    {parameter}," for parameter in parameters), tail]


def _format_ports(ports: Sequence[Port], refs: set[str], links: Links) -> str:
    def format_notes(port: Port) -> str:
        # The formats have a section of their own.
        items = describe_port(port._replace(formats=()), port.name in refs)
        if port.values:
            items.append("the rules read its values")
        if port.ties:
            items.append(f"of equal {port.ties}, either index may come first")
        return "<br>".join(map(format_inline, items))

    def format_type(port: Port) -> str:
        """Abbreviate a long shape or dtype list, which has its own section."""
        if "." in port.holds:
            return links.format_link(port.holds)
        if len(port.shape or "") > _MAX_CELL_LENGTH:
            port = port._replace(shape="[see below]")
        if len(port_type_text(port._replace(shape=None))) > _MAX_CELL_LENGTH:
            port = port._replace(dtype=f"{len(port.dtype)} dtypes")
        return format_code(port_type_text(port))

    rows = [
        [format_code(port.name), format_type(port), format_notes(port), format_cell(port.doc)]
        for port in ports
    ]
    return format_table(["Name", "Type", "Notes", "Description"], rows)


def _format_requirements(requirements: Sequence[Requirement]) -> str:
    rows = [
        [format_code(requirement.rule), format_cell(requirement.message)]
        for requirement in requirements
    ]
    return format_table(["Requires", "Error message"], rows)


def _format_shape_rule(spec: OpSpec) -> Iterator[str]:
    refs = spec.refs
    results = [
        p for index, p in enumerate(spec.outputs) if index not in refs and p.holds in _SHAPED_KINDS
    ]
    tensors = [port for port in spec.inputs if port.holds in _SHAPED_KINDS]
    lines = [f"{port.name}: {port.shape}" for port in tensors if port.shape]
    lines += [f"{name} = {rule}" for name, rule in spec.let]
    lines += [f"-> {port.name}: {port.shape}" for port in results if port.shape]
    yield format_code_block(lines, "text") if lines else ""
    if spec.infer:
        yield f"{format_code(format_function_name(spec.infer))} infers the output shapes."
    elif names := [port.name for port in results if _lacks_shape_rule(spec, port)]:
        yield f"No rule gives the shape of {format_code_list(names)}."
    yield _format_requirements(spec.require)


def _lacks_shape_rule(spec: OpSpec, output: Port) -> bool:
    is_supplied = output.declared or is_yielded(spec, output)
    return output.shape is None and not is_supplied


def _get_typed_ports(spec: OpSpec) -> dict[str, Port]:
    """Return the ports that have a dtype, by name."""
    ports = get_ports_by_name(spec).items()
    return {name: port for name, port in ports if port.holds in (*_SHAPED_KINDS, "scalar")}


def _format_targets(spec: OpSpec, signature: Signature) -> Iterator[str]:
    if not _get_typed_ports(spec):
        return
    derived = [v for v in spec.types if v.promotes or v.attr or v.rule or v.per_tensor or v.default]
    yield "\n".join(
        f"- {format_code(v.name)} is {format_inline(format_type_variable(v))}." for v in derived
    )
    yield from _format_dtype_tables(spec, signature, None)
    equal_targets: dict[tuple[object, ...], list[Target]] = {}
    for target in spec.targets:
        equal_targets.setdefault(target[1:], []).append(target)
    for targets in equal_targets.values():
        parts = ["The op's own dtypes and formats, as in the first table."]
        if targets[0].types or targets[0].rows:
            parts = list(_format_dtype_tables(spec, signature, targets[0]))
        parts.append(_format_requirements(targets[0].require))
        yield format_section(
            f"On {', '.join(format_inline(target.name) for target in targets)}", *parts, level=3
        )


def _format_dtype_tables(
    spec: OpSpec, signature: Signature, target: Target | None
) -> Iterator[str]:
    """Yield the table of dtypes and formats by port, and then that of the allowed rows."""
    selector = Selector(spec, signature, target)
    ports = _get_typed_ports(spec)
    groups: dict[tuple[str, str, str], list[str]] = {}
    for name, port in ports.items():
        dtypes = selector.get_allowed_dtypes(port)
        cells = [cell for row in selector.rows for cell in row if cell.port == name]
        if cells and len(cells) == len(selector.rows):
            dtypes = tuple(dtype for dtype in dtypes if any(c.dtype == dtype for c in cells))
        variable = format_code(port.dtype) if isinstance(port.dtype, str) else ""
        listing = _DTYPE_SET_NAMES.get(dtypes) or ", ".join(dtypes)
        groups.setdefault(
            (variable, listing, ", ".join(selector.get_allowed_formats(port))), []
        ).append(name)
    rows = [[format_code_list(names), *columns] for columns, names in groups.items()]
    yield format_table(["Ports", "Variable", "Dtypes", "Formats"], rows)
    if selector.rows:
        yield "A call must match one of these rows:"
        yield format_table(
            list(map(format_code, ports)), (_format_row(list(ports), row) for row in selector.rows)
        )


def _format_row(names: Sequence[str], row: Row) -> list[str]:
    cells = {cell.port: str(cell).removesuffix(f" {ND}") for cell in row}
    return [cells.get(name, "") for name in names]
