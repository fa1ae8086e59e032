"""Parses MLIR's generic form into nodes, which the verifier then has to check."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, NoReturn

from opreg.graph.builder import Builder, TypeGroup
from opreg.graph.builtin_ops import MODULE_OP, load_node_class, wrap_in_module
from opreg.graph.nodes import Node, TextAnnotations, TextSource
from opreg.graph.values import Block, Value
from opreg.ir.text.attr_dictionary import AttrDictionaryParser, ParsedAttrs, derive_output_keywords
from opreg.ir.text.attribute_parser import AttributeParser
from opreg.ir.text.attribute_printer import format_type
from opreg.ir.text.cursor import Cursor
from opreg.ir.text.op_names import resolve_op_name, resolve_user_ops
from opreg.ir.text.resources import METADATA_START, parse_metadata
from opreg.ir.text.segments import SECTIONS, Segment, compute_segments, split_into_groups
from opreg.model.assembly import IDENTIFIER
from opreg.model.tensor_type import TensorType
from opreg.runtime.operator import make_symbol
from opreg.runtime.registry import AnyOperator
from opreg.support.messages import format_count

_VALUE_NAME = r"%[\w$.-]++"
_RESULT_GROUP = rf"{_VALUE_NAME}(?:\s*:\s*\d{{1,9}})?"
_RESULT_LIST = rf"{_RESULT_GROUP}(?:\s*,\s*{_RESULT_GROUP})*+"
# The groups: result names, op name, operand names, and a lookahead at the rest of a short line.
_NODE_HEAD = re.compile(
    rf'\s*+(?:({_RESULT_LIST})\s*=\s*)?"([^"\n]*+)"\s*\(([^()]*+)\)(?=([^\n]{{0,600}}+\n)?)',
    re.ASCII,
)
_CUSTOM_SYNTAX = re.compile(rf"\s*(?:{_RESULT_LIST}\s*=\s*)?{IDENTIFIER}", re.ASCII)
_ASSIGNMENT = re.compile(rf"\s*{_RESULT_LIST}\s*=", re.ASCII)
_ARGUMENT = re.compile(rf"\s*({_VALUE_NAME})\s*:", re.ASCII)
_BLOCK_LABEL = re.compile(r"\s*\^[\w$.-]+")
_ALIAS_DEFINITION = re.compile(rf"\s*([#!]{IDENTIFIER})\s*=")

_new_tuple = tuple.__new__  # Skips the Python-level constructor of a named tuple.


class _NodeTemplate(NamedTuple):
    """Everything about a node but its operands and result names. Equal lines share it."""

    node_class: type[Node]
    keyword_values: tuple[object, ...]
    operand_types: Sequence[TensorType]
    operand_type_texts: list[str]
    operand_segments: Sequence[Segment]
    result_types: Sequence[TypeGroup]
    annotations: TextAnnotations


class _BlockArgument(NamedTuple):
    name: str
    position: int
    type: TensorType


def parse_module(text: str, file: str, operators: Mapping[str, AnyOperator]) -> Node:
    """Parse a module, or wrap the text's top-level nodes in a new one.

    `operators` takes precedence over the registry when op names are resolved.
    """
    return _Parser(Cursor(text, file), operators).parse_module()


class _Parser:
    def __init__(self, cursor: Cursor, operators: Mapping[str, AnyOperator]) -> None:
        self._cursor = cursor
        self._operators = resolve_user_ops(cursor, operators)
        dialects = [operator.spec.declarations for operator in self._operators.values()]
        unique_dialects = {id(dialect): dialect for dialect in dialects if dialect is not None}
        self._attribute_parser = AttributeParser(cursor, list(unique_dialects.values()))
        self._dictionary_parser = AttrDictionaryParser(cursor, self._attribute_parser)
        self._values: dict[str, Value] = {}
        # By op name and the text of the line after the operands.
        self._templates: dict[tuple[str, str | None], _NodeTemplate] = {}

    def parse_module(self) -> Node:
        cursor, builder = self._cursor, Builder(Block())
        while cursor.peek_character():
            if alias := cursor.accept_pattern(_ALIAS_DEFINITION):
                self._attribute_parser.parse_alias_definition(alias[1])
            elif cursor.accept_literal(METADATA_START):
                parse_metadata(cursor, None)
            else:
                self._parse_node(builder, [])
        self._resolve_symbols(builder.block)
        nodes = builder.block.nodes
        is_module = len(nodes) == 1 and type(nodes[0]) is load_node_class(MODULE_OP)
        return nodes[0] if is_module else wrap_in_module(builder.block)

    def _resolve_symbols(self, block: Block) -> None:
        """Bind each referenced `@name` to its definition. The verifier reports the others."""
        for node in block.nodes:
            if "symbol" in node.spec.traits:
                try:
                    pairs = zip(node.spec.attrs, node.keyword_values, strict=False)
                    attrs = [attr.validate_value(value) for attr, value in pairs]
                except ValueError:
                    continue
                definition = make_symbol(node.spec, [*attrs, *node.keyword_values[len(attrs) :]])
                reference = self._attribute_parser.symbols.get(definition.name)
                if reference and not reference.op:
                    reference.op, reference.attrs = definition.op, definition.attrs

    def _parse_node(self, builder: Builder, local_names: list[str]) -> None:
        """Parse a node into the builder's block, and append its result names to `local_names`."""
        cursor = self._cursor
        head = cursor.accept_pattern(_NODE_HEAD) or self._raise_malformed_head()
        result_names, op_name, operand_names, line = head.groups()
        start = head.start(1) if result_names else head.start(2) - 1
        location = cursor.get_location(start)
        try:
            operands = tuple([self._values[name.strip()] for name in operand_names.split(",")])
        except KeyError:
            operands = self._resolve_operands(operand_names, head.start(3))
        if (template := self._templates.get((op_name, line))) is not None:
            cursor.position += len(line)
        else:
            template = self._parse_template(op_name, builder.block, start)
            is_whole_line = line and cursor.position == head.end() + len(line.rstrip())
            if is_whole_line and not template.node_class.spec.regions:
                self._templates[op_name, line] = template
        if [value.type.text for value in operands] != template.operand_type_texts:
            message = _describe_type_mismatch(operand_names, operands, template.operand_types)
            cursor.raise_error(message, start, op_name)
        node = builder.add_node(
            template.node_class,
            split_into_groups(operands, template.operand_segments),
            template.keyword_values,
            template.result_types,
        )
        node.text_source = _new_tuple(TextSource, (location, template.annotations))
        if result_names is not None:
            self._define_results(result_names, node, local_names, start)

    def _raise_malformed_head(self) -> NoReturn:
        cursor = self._cursor
        if _CUSTOM_SYNTAX.match(cursor.text, cursor.position):
            file = "FILE" if cursor.file.startswith("<") else shlex.quote(cursor.file)
            cursor.raise_error(
                "this is MLIR's custom syntax, and opreg reads the generic form; convert it with: "
                f"mlir-opt --allow-unregistered-dialect --mlir-print-op-generic {file}"
            )
        if cursor.peek_character() == "^":
            cursor.raise_error(
                "a region must have one block; branches between blocks are unsupported"
            )
        cursor.accept_pattern(_ASSIGNMENT)
        if cursor.peek_character() == '"':
            cursor.parse_bytes()
            cursor.raise_expected("the operands in parentheses")
        cursor.raise_expected('an op, such as %0 = "dialect.name"(%a, %b) : (i32, i32) -> i32')

    def _resolve_operands(self, operand_names: str, position: int) -> tuple[Value, ...]:
        """The slow path: handle an empty list, `%a#0` and inner spaces, and report errors."""
        operands = []
        for text in operand_names.split(",") if operand_names.strip() else ():
            name = "".join(text.split())
            if (value := self._values.get(name.removesuffix("#0"))) is None:
                message = f"{name} is not defined before this use, in this or an enclosing region"
                if not name.startswith("%"):
                    message = f"expected a value such as %0, got {name!r}"
                self._cursor.raise_error(message, position + len(text) - len(text.lstrip()))
            operands.append(value)
            position += len(text) + 1
        return tuple(operands)

    def _define_results(self, text: str, node: Node, local_names: list[str], position: int) -> None:
        results = node.results
        if len(results) == 1 and ":" not in text and "," not in text:
            self._define_value(text, results[0], local_names, position)
            return
        groups = [[*"".join(group.split()).split(":"), "1"][:2] for group in text.split(",")]
        if (count := sum(int(size) for _, size in groups)) != len(results):
            message = f"it has {format_count(len(results), 'result')}, but {count} are named"
            self._cursor.raise_error(message, position, node.spec.qualified_name)
        names = [f"{name}#{i}" if i else name for name, size in groups for i in range(int(size))]
        for name, value in zip(names, results, strict=True):
            self._define_value(name, value, local_names, position)

    def _define_value(self, name: str, value: Value, local_names: list[str], position: int) -> None:
        if self._values.setdefault(name, value) is not value:
            self._cursor.raise_error(f"{name} is defined twice", position)
        local_names.append(name)

    def _parse_template(self, op_name: str, block: Block, start: int) -> _NodeTemplate:
        """Parse what follows the operands: properties, regions, attributes, type and location."""
        cursor = self._cursor
        if (operator := self._operators.get(op_name)) is None:
            operator = self._operators[op_name] = resolve_op_name(cursor, op_name, start)
        node_class = operator.node_class
        attrs = ParsedAttrs(node_class)
        regions = self._parse_attrs_and_regions(attrs, block)
        cursor.parse_literal(":")
        signature = self._attribute_parser.parse_function_type()
        self._skip_location()
        counts = (len(signature.inputs), len(signature.results), len(regions))
        try:
            operand_segments, result_segments, region_segments = _compute_all_segments(
                operator, counts, attrs.get_segment_sizes()
            )
            keyword_values = attrs.get_attr_values(signature.results)
        except ValueError as error:
            cursor.raise_error(str(error), start, op_name)
        result_types = split_into_groups(signature.results, result_segments)
        keyword_values += split_into_groups(tuple(regions), region_segments)
        keyword_values += derive_output_keywords(node_class, result_types)
        return _NodeTemplate(
            node_class,
            tuple(keyword_values),
            signature.inputs,
            [input_type.text for input_type in signature.inputs],
            operand_segments,
            result_types,
            attrs.make_annotations(),
        )

    def _parse_attrs_and_regions(self, attrs: ParsedAttrs, block: Block) -> list[Block]:
        cursor, regions = self._cursor, []
        if (character := cursor.peek_character()) == "[":
            cursor.raise_error("successors are not supported, as a region must have one block")
        if character == "<":
            cursor.position += 1
            self._dictionary_parser.parse_dictionary(attrs, allows_notes=False)
            cursor.parse_literal(">")
            character = cursor.peek_character()
        if character == "(":
            cursor.position += 1
            regions = self._parse_regions(attrs.node_class, block)
            character = cursor.peek_character()
        if character == "{":
            self._dictionary_parser.parse_dictionary(attrs, allows_notes=True)
        return regions

    def _skip_location(self) -> None:
        cursor, end = self._cursor, self._cursor.position
        if (
            cursor.text[end : end + 1] != "\n"
            and cursor.accept_keyword("loc")
            and cursor.peek_character() == "("
        ):
            cursor.skip_balanced(single_group=True)
        else:
            cursor.position = end

    def _parse_regions(self, node_class: type[Node], enclosing: Block) -> list[Block]:
        cursor, attribute_parser = self._cursor, self._attribute_parser
        if "symbol_table" not in node_class.spec.traits:
            return cursor.parse_list(lambda: self._parse_block(enclosing), ")")
        # Templates may hold symbols, so they are scoped to the symbol table too.
        outer_scope = attribute_parser.symbols, self._templates
        attribute_parser.symbols, self._templates = {}, {}
        blocks = cursor.parse_list(lambda: self._parse_block(enclosing), ")")
        for block in blocks:
            self._resolve_symbols(block)
        attribute_parser.symbols, self._templates = outer_scope
        return blocks

    def _parse_block(self, enclosing: Block) -> Block:
        cursor, start = self._cursor, self._cursor.skip_whitespace()
        cursor.parse_literal("{")
        arguments: list[_BlockArgument] = []
        if cursor.accept_pattern(_BLOCK_LABEL):
            if cursor.accept_literal("("):
                arguments = cursor.parse_list(self._parse_argument, ")")
            cursor.parse_literal(":")
        elif cursor.peek_character() == "}":
            message = "a region must have a block; external functions are not supported"
            cursor.raise_error(message, start)
        builder = Builder(Block([argument.type for argument in arguments], enclosing))
        local_names: list[str] = []
        for argument, value in zip(arguments, builder.block.arguments, strict=True):
            self._define_value(argument.name, value, local_names, argument.position)
        with cursor.enter_nested("regions"):
            while not cursor.accept_literal("}"):
                self._parse_node(builder, local_names)
        for name in local_names:
            del self._values[name]
        return builder.block

    def _parse_argument(self) -> _BlockArgument:
        cursor = self._cursor
        position = cursor.skip_whitespace()
        match = cursor.accept_pattern(_ARGUMENT) or cursor.raise_expected("%name: type")
        argument = _BlockArgument(match[1], position, self._attribute_parser.parse_type())
        self._skip_location()
        return argument


def _describe_type_mismatch(
    operand_names: str, operands: Sequence[Value], types: Sequence[TensorType]
) -> str:
    if len(operands) != len(types):
        return f"it has {format_count(len(operands), 'operand')}, but its type lists {len(types)}"
    return next(
        f"{name.strip()} is {format_type(value.type)}, not {format_type(declared)}"
        for name, value, declared in zip(operand_names.split(","), operands, types, strict=True)
        if value.type != declared
    )


@lru_cache(maxsize=1024)
def _compute_all_segments(
    operator: AnyOperator, counts: tuple[int, ...], sizes: tuple[tuple[int, ...] | None, ...]
) -> list[list[Segment]]:
    """Return the segments of the operands, the results and the regions."""
    return [
        compute_segments(section, getattr(operator.spec, section.spec_field), count, section_sizes)
        for section, count, section_sizes in zip(SECTIONS, counts, sizes, strict=True)
    ]
