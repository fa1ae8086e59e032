"""Renders a block as a text listing, or as a Mermaid or Graphviz diagram."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Literal, NamedTuple

from opreg.graph.nodes import Node
from opreg.graph.values import Block, Value
from opreg.support.messages import truncate_repr

_MAX_NOTEBOOK_NODES = 200  # Mermaid rejects a much larger chart.

_MERMAID_TEMPLATES = {
    "input": '{name}(["{label}"])',
    "node": '{name}["{label}"]',
    "begin_group": 'subgraph {name}["{label}"]',
    "end_group": "end",
    "edge": '{name} -->|"{label}"| {target}',
}
_DOT_TEMPLATES = {
    "input": '{name} [label="{label}", shape=ellipse];',
    "node": '{name} [label="{label}"];',
    "begin_group": 'subgraph cluster_{name} {{ label="{label}";',
    "end_group": "}}",
    "edge": '{name} -> {target} [label="{label}"];',
}


class _Statement(NamedTuple):
    """One statement of a diagram, independent of its format. An edge goes from `name`."""

    kind: Literal["input", "node", "begin_group", "end_group", "edge"]
    name: str = ""
    label_lines: tuple[str, ...] = ()
    target: str = ""


def _format_attrs(node: Node) -> list[str]:
    return [f"{attr.name}={_format_attr_value(node.attrs[attr.name])}" for attr in node.spec.attrs]


def _format_attr_value(value: object) -> str:
    is_enum_case = hasattr(value, "spec") and isinstance(value, int)
    return str(value) if is_enum_case else truncate_repr(value)


def format_listing(block: Block) -> str:
    """Format a block with one line per node, as `str(graph)` does."""
    names: dict[Value, str] = {}

    def format_group(group: Value | tuple[Value, ...] | None) -> str:
        if isinstance(group, tuple):
            return f"[{', '.join(map(format_group, group))}]"
        return "None" if group is None else names.setdefault(group, f"%{len(names)}")

    def format_definitions(values: Iterable[Value]) -> str:
        return ", ".join(f"{format_group(value)}: {value.type}" for value in values)

    def format_call(node: Node) -> str:
        if "constant" in node.spec.traits:
            is_scalar = node.results[0].type.shape == ()
            return f"constant {node.attrs['value']}" if is_scalar else "constant"
        if "terminator" in node.spec.traits and not node.spec.regions:
            return f"return {', '.join(map(format_group, node.operands))}".rstrip()
        arguments = ", ".join([*map(format_group, node.operand_groups), *_format_attrs(node)])
        return f"{node.spec.qualified_name}({arguments})"

    def iter_lines(block: Block, title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({format_definitions(block.arguments)}):"
        for node in block.nodes:
            assignment = f"{format_definitions(node.results)} = " if node.results else ""
            yield f"{indent}  {assignment}{format_call(node)}"
            for region in node.regions:
                yield from iter_lines(region, "region", indent + "    ")

    return "\n".join(iter_lines(block, "graph", ""))


def _make_node_label(node: Node) -> tuple[str, ...]:
    """Return the op's name and its attrs, except tensor constants and defaults."""
    attrs = [
        text
        for attr, text in zip(node.spec.attrs, _format_attrs(node), strict=True)
        if attr.storage != "result" or node.results[0].type.shape == ()
        if attr.required
        or text != f"{attr.name}={_format_attr_value(attr.validate_value(attr.default))}"
    ]
    return node.spec.qualified_name, *attrs


def _iter_statements(
    block: Block, names: dict[Node | Value, str], edges: list[_Statement]
) -> Iterator[_Statement]:
    """Yield the vertices and groups of a block, and append its edges to `edges`."""
    for value in block.arguments:
        yield _Statement("input", names.setdefault(value, f"n{len(names)}"), (str(value.type),))
    for node in block.nodes:
        name, label = names.setdefault(node, f"n{len(names)}"), _make_node_label(node)
        has_values = bool(node.operands or node.results)
        if has_values or not node.regions:
            yield _Statement("node", name, label)
        for value in node.operands:
            edge_label = () if value.node is None else (str(value.type),)
            edges.append(_Statement("edge", names.get(value.node or value, name), edge_label, name))
        for index, region in enumerate(node.regions):
            yield _Statement("begin_group", f"{name}_{index}", label[:1] if has_values else label)
            yield from _iter_statements(region, names, edges)
            yield _Statement("end_group")
            if has_values and region.terminator and not region.terminator.regions:
                edges.append(_Statement("edge", names[region.terminator], (), name))


def _render_statements(
    block: Block, templates: Mapping[str, str], escape: Callable[[str], str], line_break: str
) -> list[str]:
    edges: list[_Statement] = []
    statements = [*_iter_statements(block, {}, edges), *edges]
    return [
        templates[kind].format(name=name, label=line_break.join(map(escape, lines)), target=target)
        for kind, name, lines, target in statements
    ]


def _escape_mermaid(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9 .,=]", lambda match: f"#{ord(match[0])};", text)


def _escape_dot(text: str) -> str:
    return re.sub(r'["\\]', r"\\\g<0>", text).replace("&", "&amp;")


def render_mermaid(block: Block) -> str:
    """Return the source of a Mermaid flowchart of `block`."""
    lines = _render_statements(block, _MERMAID_TEMPLATES, _escape_mermaid, "<br>")
    return "\n  ".join(["flowchart TD", *lines]).replace('|""|', "") + "\n"


def render_dot(block: Block) -> str:
    """Return the source of a Graphviz digraph of `block`."""
    lines = _render_statements(block, _DOT_TEMPLATES, _escape_dot, "\\n")
    return "\n  ".join(["digraph {", "node [shape=box];", *lines]) + "\n}\n"


def make_mime_bundle(block: Block) -> dict[str, str]:
    """Return a notebook's rich representations of a block, or none if it is too large."""
    if next(islice(block.walk(), _MAX_NOTEBOOK_NODES, None), None) is not None:
        return {}
    chart = render_mermaid(block)
    return {"text/vnd.mermaid": chart, "text/markdown": f"```mermaid\n{chart}```"}
