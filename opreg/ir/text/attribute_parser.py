"""Parses types and attributes, and expands their aliases."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from opreg.ir.text import dense
from opreg.ir.text.attribute_printer import format_constant
from opreg.ir.text.attribute_values import TypedLiteral, to_attr_value
from opreg.ir.text.cursor import STRING, Cursor
from opreg.ir.text.format_parser import FormatParser
from opreg.ir.text.resources import ResourceTable
from opreg.ir.text.types import DTYPE_BY_ELEMENT_TYPE, SCALAR_TYPES, is_signed_spelling
from opreg.model.assembly import IDENTIFIER
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import DialectSpec
from opreg.model.formats import ND
from opreg.model.ir_types import FunctionType, ScalarType, Symbol, Verbatim
from opreg.model.limits import MAX_ALIAS_NODES
from opreg.model.tensor_type import TensorType
from opreg.numerics.formatted import to_format
from opreg.numerics.storage import NDArray
from opreg.runtime.registry import find_dialect
from opreg.support.errors import CallError, DefinitionError
from opreg.support.messages import format_unknown_name

type _Decoder = Callable[[str, tuple[int, ...]], NDArray]
"""Takes the dtype and shape of a tensor literal, and returns its elements."""

_ELEMENT = rf"complex<\s*\w+\s*>|!?{IDENTIFIER}"
_BUILTIN_TYPE = re.compile(
    rf"\s*(?:tensor\s*<\s*(\*\s*x\s*|(?:(?:\d{{1,30}}|\?)\s*x\s*)*+)({_ELEMENT})"
    rf"\s*(?:,\s*({STRING})\s*)?>|({_ELEMENT})(?![\w$.]|\s*<))",
    re.ASCII,
)
# Fast paths for text as a printer formats it. Any other text is parsed token by token.
_CANONICAL_SIGNATURE = re.compile(r" ?\(([^()]*)\) -> (?:\(([^()]*)\)|(\S+)(?=\n))")
_CANONICAL_INTEGERS = re.compile(r" ?array<i(32|64): (-?\d{1,19}(?:, -?\d{1,19})*+)>", re.ASCII)
_DIALECT_PREFIX = re.compile(rf"\s*[#!]({IDENTIFIER})")
_STRING_OR_ALIAS = re.compile(rf"{STRING}|([#!]{IDENTIFIER})")
_STRING_OR_RESOURCE = re.compile(
    rf"{STRING}|(dense_resource\s*<(?:{STRING}|[^<>\"])*+>\s*:\s*tensor\s*<(?:[^<>]|<\w*>)*+>)"
)
_MAX_EXPANSION_FACTOR = 16
_ALIAS_COST = 64  # Expanding an alias takes as long as parsing this many characters.


def parse_attribute_text(text: str, file: str) -> Any:
    """Parse a text that is exactly one attribute or type, and return its Python value."""
    cursor = Cursor(text, file)
    parsed = AttributeParser(cursor).parse_attribute()
    if cursor.peek_character():
        cursor.raise_expected("the end of the text")
    return to_attr_value(parsed, ())


class AttributeParser:
    """Parses at `cursor`. The `dialects` take precedence over registered ones of their names."""

    def __init__(
        self,
        cursor: Cursor,
        dialects: Sequence[DialectSpec] = (),
        resources: ResourceTable | None = None,
    ) -> None:
        self.symbols: dict[str, Symbol] = {}
        """The symbols of the current symbol table that have been referenced so far."""
        self._cursor = cursor
        self._dialects = dialects
        self._resources = resources or ResourceTable(cursor)
        self._type_cache: dict[str, TensorType] = {}
        self._alias_positions: dict[str, int] = {}
        self._expanded_length = 0

    def parse_type(self) -> TensorType:
        cursor = self._cursor
        start = cursor.skip_whitespace()
        if match := cursor.accept_pattern(_BUILTIN_TYPE):
            builtin = self._type_cache.get(match[0]) or self._make_builtin_type(match, start)
            if builtin is not None:
                self._type_cache[match[0]] = builtin
                return builtin
            cursor.position = start
        if cursor.peek_character() == "!":
            return cast("TensorType", self._parse_dialect_item("type", self.parse_type))
        name = cursor.accept_identifier() or cursor.raise_expected("a type")
        if name == "tensor":
            message = 'expected a type such as tensor<4x?xf32> or tensor<4xf16, "NHWC">'
        else:
            message = f"the type {name!r} is not supported: it is neither a tensor nor a dtype"
        return cursor.raise_error(message, start)

    def _make_builtin_type(self, match: re.Match[str], start: int) -> TensorType | None:
        dims, element, format, scalar = (part and "".join(part.split()) for part in match.groups())
        if scalar:
            return SCALAR_TYPES.get(scalar)
        if element not in DTYPE_BY_ELEMENT_TYPE:
            self._cursor.raise_error(
                format_unknown_name("element type", element, DTYPE_BY_ELEMENT_TYPE), start
            )
        shape = None
        if dims != "*x":
            shape = [None if dim == "?" else int(dim) for dim in dims.split("x")[:-1]]
        try:
            tensor_type = TensorType(
                DTYPE_BY_ELEMENT_TYPE[element], shape, format[1:-1] if format else ND
            )
        except CallError as error:
            self._cursor.raise_error(str(error).removeprefix("TensorType: "), start)
        return tensor_type.with_explicit_sign() if is_signed_spelling(element) else tensor_type

    def parse_function_type(self) -> FunctionType:
        cursor = self._cursor
        if match := _CANONICAL_SIGNATURE.match(cursor.text, cursor.position):
            sides = [side.split(", ") if side else () for side in (match[1], match[2] or match[3])]
            inputs, results = [list(map(self._find_builtin_type, side)) for side in sides]
            if all(inputs) and all(results):
                cursor.position = match.end()
                return FunctionType(inputs, results)
        cursor.parse_literal("(")
        inputs = cursor.parse_list(self.parse_type, ")")
        cursor.parse_literal("->")
        if cursor.accept_literal("("):
            return FunctionType(inputs, cursor.parse_list(self.parse_type, ")"))
        return FunctionType(inputs, [self.parse_type()])

    def _find_builtin_type(self, text: str) -> Any:
        """Return the type if `text` is a valid built-in type, otherwise None."""
        if text not in self._type_cache and (match := _BUILTIN_TYPE.fullmatch(text)):
            with suppress(DefinitionError):  # The slow path reports it at the right position.
                if builtin := self._make_builtin_type(match, self._cursor.position):
                    self._type_cache[text] = builtin
        return self._type_cache.get(text)

    def parse_attribute(self) -> object:
        """Parse an attribute. A string becomes bytes, `unit` None, and a number a TypedLiteral."""
        cursor = self._cursor
        if match := _CANONICAL_INTEGERS.match(cursor.text, cursor.position):
            numbers, limit = list(map(int, match[2].split(", "))), 1 << (int(match[1]) - 1)
            if -limit <= min(numbers) and max(numbers) < limit:
                cursor.position = match.end()
                return TypedLiteral(numbers, SCALAR_TYPES[f"i{match[1]}"], is_array=True)
        start, first = cursor.skip_whitespace(), cursor.peek_character()
        if first in "-0123456789tf" and (token := dense.accept_number(cursor)) is not None:
            return self._parse_typed_number(token, start)
        if first == "a" and cursor.accept_keyword("array"):
            return self._parse_array()
        if first == '"':
            return cursor.parse_bytes()
        if first in ("[", "{"):
            with cursor.enter_nested("attributes"):
                cursor.position += 1
                if first == "[":
                    return cursor.parse_list(self.parse_attribute, "]")
                return dict(cursor.parse_list(self._parse_dictionary_entry, "}"))
        if first == "@":
            return self._parse_symbol()
        if first == "#":
            return self._parse_dialect_item("attribute", self.parse_attribute)
        if first in ("(", "!") or _BUILTIN_TYPE.match(cursor.text, start):
            if cursor.accept_keyword("unit"):
                return None
            return self.parse_function_type() if first == "(" else self.parse_type()
        keyword = cursor.accept_identifier() or cursor.raise_expected("an attribute")
        if keyword in ("dense", "dense_resource", "sparse"):
            return self._parse_tensor(keyword, start)
        cursor.position = start
        return self.parse_verbatim()

    def parse_verbatim(self) -> Verbatim:
        """Consume an uninterpreted attribute, and inline the aliases and resources that it uses."""
        start = self._cursor.skip_whitespace()
        text = self._cursor.skip_balanced() or self._cursor.raise_expected("a value")
        text = self._expand_aliases(text)
        if "dense_resource" in text:
            text = _STRING_OR_RESOURCE.sub(partial(self._inline_resource, start), text)
        return Verbatim(text)

    def _inline_resource(self, position: int, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        parser = AttributeParser(Cursor(match[1], self._cursor.file), (), self._resources)
        try:
            literal = cast("TypedLiteral", parser.parse_attribute())
        except DefinitionError as error:
            self._cursor.raise_error(error.problems[0].message, position)
        return format_constant(literal.value, literal.type)

    def parse_alias_definition(self, name: str) -> None:
        """Record where the value of `#name = ...` or `!name = ...` starts, and consume it."""
        self._alias_positions[name] = self._cursor.skip_whitespace()
        self._skip_alias_value()

    def _skip_alias_value(self) -> str:
        """Consume and return an alias's value, which ends at a newline outside all brackets."""
        cursor = self._cursor
        start = cursor.skip_whitespace()
        while cursor.text[cursor.position : cursor.position + 1] not in ("", "\n"):
            if cursor.text[cursor.position] in '<([{"':
                cursor.skip_balanced(single_group=True)
            else:
                cursor.position += 1
        return cursor.text[start : cursor.position].rstrip()

    def _expand_aliases(self, text: str) -> str:
        def expand_alias(match: re.Match[str]) -> str:
            if match[1] not in self._alias_positions:
                return match[0]
            return self._parse_alias(
                match[1], lambda: self._expand_aliases(self._skip_alias_value())
            )

        return _STRING_OR_ALIAS.sub(expand_alias, text) if self._alias_positions else text

    def _parse_alias[Item](self, name: str, parse_value: Callable[[], Item]) -> Item:
        """Parse the value of an alias, within the limits on nesting and total expansion."""
        cursor, position = self._cursor, self._alias_positions[name]
        with cursor.enter_nested("aliases"):
            self._expanded_length += len(cursor.parse_at(position, self._skip_alias_value))
            self._expanded_length += _ALIAS_COST
            if self._expanded_length > MAX_ALIAS_NODES + _MAX_EXPANSION_FACTOR * len(cursor.text):
                cursor.raise_error(
                    f"the aliases expand to more than {_MAX_EXPANSION_FACTOR} times the text"
                )
            return cursor.parse_at(position, parse_value)

    def _parse_dictionary_entry(self) -> tuple[str, object]:
        name = self._cursor.parse_name("a name")
        return name, self.parse_attribute() if self._cursor.accept_literal("=") else None

    def _parse_symbol(self) -> Symbol:
        cursor = self._cursor
        cursor.parse_literal("@")
        name = cursor.parse_name("a symbol's name")
        if cursor.text.startswith("::", cursor.position):
            cursor.raise_error(
                "nested symbol references are not supported; move the symbol into this module"
            )
        return self.symbols.get(name) or self.symbols.setdefault(name, Symbol(name))

    def _parse_scalar_type(self) -> ScalarType:
        start = self._cursor.skip_whitespace()
        if type(scalar_type := self.parse_type()) is not ScalarType:
            self._cursor.raise_error(f"a number cannot be of type {scalar_type}", start)
        return scalar_type

    def _parse_typed_number(self, token: str, start: int) -> TypedLiteral:
        cursor = self._cursor
        if cursor.accept_literal(":"):
            number_type = self._parse_scalar_type()
        else:
            number_type = SCALAR_TYPES[
                "i1" if token.isalpha() else "f64" if "." in token else "i64"
            ]
        value = dense.decode_scalar_at(cursor, start, token, number_type.dtype)
        return TypedLiteral(value, number_type)

    def _parse_array(self) -> TypedLiteral:
        cursor = self._cursor
        cursor.parse_literal("<")
        element_type = self._parse_scalar_type()

        def parse_element() -> object:
            start, token = cursor.skip_whitespace(), dense.parse_number(cursor)
            return dense.decode_scalar_at(cursor, start, token, element_type.dtype).item()

        if cursor.accept_literal(":"):
            return TypedLiteral(cursor.parse_list(parse_element, ">"), element_type, is_array=True)
        cursor.parse_literal(">")
        return TypedLiteral([], element_type, is_array=True)

    def _parse_tensor(self, keyword: str, start: int) -> TypedLiteral:
        """Parse `<...> : type` after `dense`, `dense_resource` or `sparse`."""
        cursor = self._cursor
        cursor.parse_literal("<")
        decode = self._parse_tensor_contents(keyword, start)
        cursor.parse_literal(">")
        cursor.parse_literal(":")
        tensor_type = self.parse_type()
        try:
            if type(tensor_type) is not TensorType or not tensor_type.is_static:
                raise ValueError(
                    f"a {keyword} constant needs a static tensor type, got {tensor_type}"
                )
            array = decode(tensor_type.dtype or "", cast("tuple[int, ...]", tensor_type.shape))
            format = tensor_type.format
            return TypedLiteral(array if format == ND else to_format(array, format), tensor_type)
        except (CallError, ValueError) as error:
            cursor.raise_error(str(error), start)

    def _parse_tensor_contents(self, keyword: str, start: int) -> _Decoder:
        cursor = self._cursor
        if keyword == "dense_resource":
            name = cursor.parse_name("a resource's name")
            if (blob := self._resources.find_blob(name)) is None:
                cursor.raise_error(
                    f"dense_resource<{name}> has no blob in the text's dialect_resources; "
                    "print the module without eliding its constants",
                    start,
                )
            return partial(dense.decode_resource, blob)
        is_empty = cursor.peek_character() == ">"
        if keyword == "dense":
            return partial(dense.decode_dense, None if is_empty else dense.parse_elements(cursor))
        if is_empty:
            return partial(dense.decode_sparse, [], [])
        indices = dense.parse_elements(cursor)
        cursor.parse_literal(",")
        return partial(dense.decode_sparse, indices, dense.parse_elements(cursor))

    def _parse_dialect_item(self, kind: str, parse_alias_value: Callable[[], object]) -> object:
        """Parse an alias, `#dialect.mnemonic...` or `#dialect<mnemonic...>`; `!` for a type."""
        cursor = self._cursor
        start = cursor.skip_whitespace()
        prefix = cursor.accept_pattern(_DIALECT_PREFIX) or cursor.raise_expected("a name")
        if (alias := prefix[0].strip()) in self._alias_positions:
            return self._parse_alias(alias, parse_alias_value)
        dialect_name, has_dot, mnemonic = prefix[1].partition(".")
        has_body = cursor.text.startswith("<", cursor.position)
        if not has_dot and not has_body:
            cursor.raise_error(format_unknown_name("alias", alias, self._alias_positions), start)
        if (declarations := self._find_declarations(dialect_name, kind)) is None:
            if kind == "type":
                message = f"unknown dialect {dialect_name!r}; load its definition first"
                cursor.raise_error(message, start)
            if has_body:
                cursor.skip_balanced(single_group=True)
            return Verbatim(cursor.text[start : cursor.position])
        if not has_dot:
            cursor.parse_literal("<")
            mnemonic = cursor.accept_identifier() or cursor.raise_expected("a mnemonic")
        if mnemonic not in declarations:
            cursor.raise_error(
                f"{dialect_name}: {format_unknown_name(kind, mnemonic, declarations)}", start
            )
        with cursor.enter_nested(f"{kind}s"):
            parser = FormatParser(cursor, declarations[mnemonic], self.parse_attribute)
            value = parser.parse_instance(start)
        if not has_dot:
            cursor.parse_literal(">")
        return value

    def _find_declarations(
        self, dialect_name: str, kind: str
    ) -> dict[str, EnumSpec | ParametricSpec] | None:
        """Return a dialect's types or attributes by mnemonic, or None if it is unknown."""
        dialects = [
            dialect
            for dialect in (find_dialect(dialect_name), *self._dialects)
            if dialect is not None and dialect.name == dialect_name
        ]
        if not dialects:
            return None
        return {
            declaration.mnemonic: declaration
            for dialect in dialects
            for declaration in (
                dialect.types if kind == "type" else dialect.enums + dialect.attributes
            )
        }
