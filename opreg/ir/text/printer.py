"""Prints a module in MLIR's generic form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from opreg.graph.effects import has_python_region
from opreg.graph.nodes import NO_ANNOTATIONS, Node, TextAnnotations
from opreg.graph.values import Block, Value
from opreg.ir.node_key import NodeKey, make_node_key
from opreg.ir.text.attribute_printer import (
    format_attr,
    format_attribute,
    format_constant,
    format_signature,
    format_type,
)
from opreg.ir.text.cursor import format_name
from opreg.ir.text.irdl import IRDL_MODE, to_irdl_name, uses_irdl_syntax
from opreg.ir.text.op_names import USER_OPS_ATTRIBUTE, OpNamer
from opreg.ir.text.segments import (
    OPERANDS,
    REGIONS,
    RESULTS,
    SECTIONS,
    Section,
    needs_segment_sizes,
)
from opreg.model.ir_types import Verbatim
from opreg.runtime.registry import AnyOperator
from opreg.support.arguments import flatten_argument
from opreg.support.errors import CallError

type _Entries = dict[str, str | None]
"""The text of each attribute, or None for a unit attribute."""


class _NodeTemplate(NamedTuple):
    """The text of a node, apart from its value names and regions."""

    op_name: str
    properties: str
    """The text between the operands and the regions."""
    suffix: str
    """The attribute dictionary and the type, which follow the regions."""


def format_module(module: Node, namer: OpNamer) -> str:
    """Format a module node and everything in it."""
    return _Printer(namer).format_module(module)


class _Printer:
    def __init__(self, namer: OpNamer) -> None:
        self._namer = namer
        self._lines: list[str] = []
        self._value_names: dict[Value, str] = {}
        self._result_count = self._argument_count = 0
        self._type_texts: dict[str, str] = {}
        self._op_names: dict[type[Node], str] = {}
        self._templates: dict[NodeKey, _NodeTemplate] = {}

    def format_module(self, module: Node) -> str:
        self._print_block(module.regions[0], "")
        # The module's own text comes last, because it lists some of the ops in its body.
        notes = {name: note for name, note in module.notes.items() if name != USER_OPS_ATTRIBUTE}
        if shadowing_names := tuple(self._namer.get_shadowing_names()):
            notes[USER_OPS_ATTRIBUTE] = Verbatim(format_attribute(shadowing_names))
        annotations = module.text_annotations._replace(notes=notes)
        op_name, properties, suffix = self._make_template(module, (), (), annotations)
        return "\n".join([f'"{op_name}"(){properties} ({{', *self._lines, f"}}){suffix}", ""])

    def _print_block(self, block: Block, indent: str) -> None:
        nodes, names = block.nodes, self._value_names
        for value in block.arguments:
            names[value] = f"%arg{self._argument_count}"
            self._argument_count += 1
        if block.arguments:
            pairs = zip(block.arguments, self._format_types(block.arguments), strict=True)
            arguments = ", ".join([f"{names[value]}: {text}" for value, text in pairs])
            self._lines.append(f"{indent}^bb0({arguments}):")
        elif not nodes:
            self._lines.append(f"{indent}^bb0:")
        indent += "  "
        for node in nodes:
            self._print_node(node, indent)

    def _print_node(self, node: Node, indent: str) -> None:
        names = self._value_names
        operands, results = node.operand_groups, node.result_groups
        if node.has_variadic_ports:
            operands, results = tuple(node.operands), tuple(node.results)
        assignment = ""
        if results:
            name = f"%{self._result_count}"
            self._result_count += 1
            if len(results) == 1:
                names[results[0]], assignment = name, f"{name} = "
            else:
                names.update({value: f"{name}#{index}" for index, value in enumerate(results)})
                assignment = f"{name}:{len(results)} = "
        annotations = node.text_annotations
        key = make_node_key(node, operands + results, id(annotations))
        if (template := self._templates.get(key)) is None:
            template = self._make_template(node, operands, results, annotations)
            self._templates[key] = template
        operand_names = ", ".join([names[value] for value in operands])
        head = f'{indent}{assignment}"{template.op_name}"({operand_names}){template.properties}'
        if node.spec.regions and node.regions:
            self._print_regions(node, head, template.suffix, indent)
        else:
            self._lines.append(head + template.suffix)

    def _print_regions(self, node: Node, head: str, suffix: str, indent: str) -> None:
        counters = self._result_count, self._argument_count
        for index, block in enumerate(node.regions):
            self._lines.append(f"{indent}}}, {{" if index else f"{head} ({{")
            self._print_block(block, indent)
        if "isolated" in node.spec.traits:
            self._result_count, self._argument_count = counters
        self._lines.append(f"{indent}}}){suffix}")

    def _format_types(self, values: Sequence[Value]) -> list[str]:
        texts = []
        for value in values:
            if (text := self._type_texts.get(value.type.text)) is None:
                text = self._type_texts[value.type.text] = format_type(value.type)
            texts.append(text)
        return texts

    def _make_template(
        self,
        node: Node,
        operands: Sequence[Value],
        results: Sequence[Value],
        annotations: TextAnnotations,
    ) -> _NodeTemplate:
        spec = node.spec
        if (name := self._op_names.get(type(node))) is None:
            name = self._op_names[type(node)] = self._namer.assign_name(node.bound_operator)
        try:
            attrs = _format_attrs(node)
            signature = format_signature(self._format_types(operands), self._format_types(results))
        except CallError as error:
            raise CallError(f"{spec.qualified_name}: {error}") from None
        notes: _Entries = {}
        if annotations is not NO_ANNOTATIONS:
            notes = {key: note.text if note else None for key, note in annotations.notes.items()}
            attrs |= {} if IRDL_MODE.get() else annotations.attr_spellings
        # MLIR keeps properties only for ops that C++ defines, and so not for IRDL's.
        if uses_irdl_syntax(spec.dialect):
            name = f"{to_irdl_name(spec.dialect)}.{to_irdl_name(spec.name)}"
        elif spec.declarations is not None and spec.declarations.properties:
            properties = _format_dictionary(attrs, "<", ">")
            return _NodeTemplate(name, properties, f"{_format_dictionary(notes)} : {signature}")
        return _NodeTemplate(name, "", f"{_format_dictionary(attrs | notes)} : {signature}")


def _format_attrs(node: Node) -> _Entries:
    """Format the node's attrs, and the segment sizes that its op needs."""
    entries: _Entries = {}
    for index, attr in enumerate(node.spec.attrs):
        value = node.keyword_values[index]
        if attr.storage == "unit":
            if value:
                entries[attr.name] = None
        elif attr.storage == "result":
            entries[attr.name] = format_constant(value, node.result_groups[0].type)
        elif value is not None or attr.required or attr.default is not None:
            entries[attr.name] = format_attr(attr, value)
    regions = node.region_groups if node.spec.regions else ()
    if regions and has_python_region(node):
        raise CallError("a region is a Python function; declare the 'arguments' that it takes")
    for section in _get_sized_sections(node.bound_operator):
        groups = {OPERANDS: node.operand_groups, RESULTS: node.result_groups, REGIONS: regions}
        sizes = ", ".join([str(len(flatten_argument(group))) for group in groups[section]])
        entries[section.size_attribute] = f"array<i32: {sizes}>"
    return entries


@lru_cache(maxsize=1024)
def _get_sized_sections(operator: AnyOperator) -> list[Section]:
    spec = operator.spec
    return [
        section for section in SECTIONS if needs_segment_sizes(getattr(spec, section.spec_field))
    ]


def _format_dictionary(
    entries: Mapping[str, str | None], prefix: str = "", suffix: str = ""
) -> str:
    if not entries:
        return ""
    texts = [
        format_name(name) + (f" = {text}" if text else "") for name, text in sorted(entries.items())
    ]
    return f" {prefix}{{{', '.join(texts)}}}{suffix}"
