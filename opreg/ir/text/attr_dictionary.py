"""Parses a node's attribute dictionaries, and converts them to the op's keyword values."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from opreg.graph.nodes import NO_ANNOTATIONS, Node, TextAnnotations
from opreg.ir.text.attribute_parser import AttributeParser
from opreg.ir.text.attribute_values import TypedLiteral, find_storage_error, to_attr_value
from opreg.ir.text.cursor import Cursor
from opreg.ir.text.segments import SIZE_ATTRIBUTES
from opreg.model.assembly import IDENTIFIER
from opreg.model.attrs import Attr
from opreg.model.ir_types import Verbatim
from opreg.model.tensor_type import TensorType
from opreg.runtime.registry import AnyOperator
from opreg.support.messages import format_suggestion, format_unknown_name

# An entry without strings, symbols or nesting, whose value depends on its text alone.
_SIMPLE_ENTRY = re.compile(r' ?(\w+ = [^<>(){}\[\]"@,]{1,60}+(?:<[^<>"@]{0,200}+>)?)(?=[,}])')
_CANONICAL_NAME = re.compile(rf"({IDENTIFIER}) =")
# `si32` anywhere, or `ui32` as the type of a number: the attr's value retains neither.
_SIGNED_TYPE = re.compile(r"(?:(?:\b|x)si|(?::|array\s*<)\s*ui)\d+\b")


class ParsedAttrs:
    """The entries of one node's properties and attribute dictionary."""

    __slots__ = ("node_class", "notes", "spellings", "values")

    def __init__(self, node_class: type[Node]) -> None:
        self.node_class = node_class
        self.values: dict[str, object] = {}
        self.notes: dict[str, Verbatim | None] = {}
        self.spellings: dict[str, str] = {}

    def make_annotations(self) -> TextAnnotations:
        if self.notes or self.spellings:
            return TextAnnotations(self.notes, self.spellings)
        return NO_ANNOTATIONS

    def get_segment_sizes(self) -> tuple[tuple[int, ...] | None, ...]:
        """Return the sizes that the text gives for each section. Raise ValueError if malformed."""
        values = self.values
        return tuple(
            [_to_sizes(name, values[name]) if name in values else None for name in SIZE_ATTRIBUTES]
        )

    def get_attr_values(self, result_types: Sequence[TensorType]) -> list[object]:
        """Return each attr's value, not yet in normal form. Raise ValueError if one is missing."""
        values, attrs = self.values, self.node_class.spec.attrs
        return [_get_attr_value(attr, values, result_types) for attr in attrs]


class AttrDictionaryParser:
    """Parses `{name = value, ...}` against an op's declared attrs."""

    def __init__(self, cursor: Cursor, attribute_parser: AttributeParser) -> None:
        self._cursor = cursor
        self._attribute_parser = attribute_parser
        self._has_signed_types = any(
            re.search(rf"{prefix}\d", cursor.text) for prefix in ("si", "ui")
        )
        # The attr name and value of each simple entry, by op class and entry text.
        self._entry_cache: dict[tuple[type[Node], str], tuple[str, object]] = {}

    def parse_dictionary(self, attrs: ParsedAttrs, allows_notes: bool) -> None:
        """Add the entries to `attrs`. An undeclared name is a note if `allows_notes`."""
        self._cursor.parse_literal("{")
        self._cursor.parse_list(partial(self._parse_entry, attrs, allows_notes), "}")

    def _parse_entry(self, attrs: ParsedAttrs, allows_notes: bool) -> None:
        cursor, node_class, values = self._cursor, attrs.node_class, attrs.values
        simple = _SIMPLE_ENTRY.match(cursor.text, cursor.position)
        cached = self._entry_cache.get((node_class, simple[1])) if simple else None
        if simple and cached and cached[0] not in values:
            cursor.position, values[cached[0]] = simple.end(), cached[1]
            return
        op_name = node_class.spec.qualified_name
        declared = _index_attrs(node_class.bound_operator)
        start = cursor.skip_whitespace()
        canonical = cursor.accept_pattern(_CANONICAL_NAME)
        name = canonical[1] if canonical else cursor.parse_name("an attribute's name")
        attr, has_value = declared.get(name), canonical or cursor.accept_literal("=")
        if (key := attr.name if attr else name) in values or name in attrs.notes:
            cursor.raise_error(f"the attribute {name!r} is given twice", start, op_name)
        parser, value_start = self._attribute_parser, cursor.position
        if attr is None and name not in SIZE_ATTRIBUTES:
            # MLIR keeps any attribute, but a misspelled attr would silently take its default.
            if not allows_notes or ("." not in name and format_suggestion(name, declared)):
                cursor.raise_error(format_unknown_name("attr", name, declared), start, op_name)
            attrs.notes[name] = parser.parse_verbatim() if has_value else None
            return
        is_verbatim = attr is not None and attr.type == "verbatim"
        parse_value = parser.parse_verbatim if is_verbatim else parser.parse_attribute
        values[key] = value = parse_value() if has_value else None
        if attr and (error := find_storage_error(attr, value)):
            cursor.raise_error(f"attr {name!r} {error}", start, op_name)
        if self._has_signed_types and _SIGNED_TYPE.search(
            cursor.text, value_start, cursor.position
        ):
            if attr and attr.storage != "result" and attr.type != "function_type":
                attrs.spellings[key] = cursor.parse_at(value_start, parser.parse_verbatim).text
        elif simple and cursor.position == simple.end():
            self._entry_cache[node_class, simple[1]] = key, value


@lru_cache(maxsize=1024)
def _index_attrs(operator: AnyOperator) -> dict[str, Attr]:
    """Map the name and alias of each attr to the attr."""
    return {name: attr for attr in operator.spec.attrs for name in (attr.alias, attr.name) if name}


def _to_sizes(name: str, parsed: object) -> tuple[int, ...]:
    sizes = to_attr_value(parsed, ())
    if not isinstance(sizes, list) or {*map(type, sizes)} - {int}:
        raise ValueError(f"{name} must be an array<i32: ...>")
    return tuple(sizes)


def _get_attr_value(
    attr: Attr, values: Mapping[str, object], result_types: Sequence[TensorType]
) -> object:
    if attr.name not in values:
        if attr.required:
            raise ValueError(f"missing attr {attr.name!r}")
        return attr.default
    parsed = values[attr.name]
    if attr.storage == "unit" and parsed is None:
        return True
    if attr.storage != "result":
        return to_attr_value(parsed, attr.kinds)
    if isinstance(parsed, Verbatim):
        raise ValueError(
            f"attr {attr.name!r} must be a number, dense, dense_resource or sparse; "
            f"{parsed.text.partition('<')[0]} is not supported"
        )
    if not isinstance(parsed, TypedLiteral) or parsed.is_array or (parsed.type,) != result_types:
        raise ValueError(f"attr {attr.name!r} must be a constant of the result's type")
    return parsed.value


def derive_output_keywords(node_class: type[Node], result_groups: Sequence[Any]) -> list[object]:
    """Derive the keywords that select output types, counts and dtypes from the result types."""
    signature, keywords = node_class.bound_operator.signature, {}
    for index, keyword in signature.type_keywords.items():
        keywords[keyword] = result_groups[index]
    for index, keyword in signature.count_keywords.items():
        keywords[keyword] = len(result_groups[index])
    for index, keyword in signature.dtype_keywords.items():
        group = result_groups[index]
        dtypes = {item and item.dtype for item in (group if type(group) is tuple else [group])}
        keywords[keyword] = dtypes.pop() if len(dtypes) == 1 else None
    return [keywords[name] for name in signature.keywords if name in keywords]
