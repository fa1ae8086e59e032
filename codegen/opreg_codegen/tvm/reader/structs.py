"""Finds the attrs structs of a TVM header, with their members and reflected fields."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from opreg.model.limits import MAX_NESTING
from opreg_codegen.cpp.cursor import (
    CLOSING_BRACKETS,
    END,
    TokenCursor,
    make_undecided_error,
    split_arguments,
)
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import Token, join_tokens
from opreg_codegen.cpp.literals import parse_string
from opreg_codegen.cpp.parser import Parser, parse_type_argument

_ATTRS_BASES = {"AttrsNode", "BaseAttrsNode", "AttrsNodeReflAdapter"}
_NON_MEMBER_KEYWORDS = {"static", "using", "typedef", "friend", "template"}
_NON_MEMBER_KEYWORDS |= {"enum", "struct", "class"}
_MAX_HEAD_TOKENS = 64
"""How far the `{` of a struct may be from its keyword."""


class Member(NamedTuple):
    """A data member of a struct."""

    line: int
    type_tokens: list[Token]


class Trait(NamedTuple):
    """A property of a field, such as `DefaultValue(0)`. A doc is `describe`, as in older TVM."""

    name: str
    arguments: list[Token]


class Field(NamedTuple):
    """A member that is registered for reflection."""

    line: int
    name: str
    member: Member
    traits: list[Trait]


@dataclass
class Struct:
    """The definition of a struct or class, with what its reflection registers."""

    line: int
    name: str
    bases: list[Struct]
    """Direct and indirect, the most distant first."""
    is_attrs: bool
    members: dict[str, Member]
    fields: list[Field] = field(default_factory=list)
    is_reflected: bool = False
    type_key: str | None = None
    errors: list[CppError] = field(default_factory=list)

    @property
    def hierarchy(self) -> list[Struct]:
        """The bases, followed by the struct itself."""
        return [*self.bases, self]


def find_attrs_structs(tokens: list[Token]) -> list[Struct]:
    """Return the structs of a preprocessed file that derive from one of TVM's attrs bases."""
    scanner = _Scanner()
    scanner.scan_tokens(tokens, None, 0)
    return scanner.attrs_structs


def parse_string_tokens(tokens: list[Token]) -> str | None:
    """Return the text of adjacent string literals, or None if `tokens` are anything else."""
    if not tokens or any(token.kind != "string" for token in tokens):
        return None
    try:
        return b"".join(parse_string(token.text) for token in tokens).decode(errors="replace")
    except ValueError as error:
        raise CppError(tokens[0].line, str(error)) from None


class _Scanner:
    def __init__(self) -> None:
        self.attrs_structs: list[Struct] = []
        self._struct_by_name: dict[str, Struct] = {}
        self._reflected_struct: Struct | None = None
        """The struct that ObjectDef or TVM_DECLARE_ATTRS last named, which gets the next fields."""

    def scan_tokens(self, tokens: list[Token], enclosing: Struct | None, depth: int) -> None:
        """Scan the tokens inside `depth` brackets, the innermost struct being `enclosing`."""
        if depth > MAX_NESTING and tokens:
            raise CppError(tokens[0].line, f"brackets are nested more than {MAX_NESTING} deep")
        cursor = TokenCursor(tokens)
        while not cursor.is_at_end:
            if (token := cursor.peek()).text in CLOSING_BRACKETS:
                self.scan_tokens(cursor.consume_group(), enclosing, depth + 1)
                continue
            cursor.position += 1
            if token.text in ("struct", "class"):
                self._scan_struct(cursor, depth)
            elif token.kind == "name":
                try:
                    self._scan_registration(token, TokenCursor(tokens, cursor.position), enclosing)
                except CppError as error:
                    if struct := enclosing or self._reflected_struct:
                        struct.errors.append(error)
            elif token.kind == "directive" and enclosing:
                enclosing.errors.append(make_undecided_error(token, "inside the struct"))
            elif token.text in CLOSING_BRACKETS.values():
                raise CppError(token.line, f"this {token.text!r} closes nothing")

    def _scan_struct(self, cursor: TokenCursor, depth: int) -> None:
        """Consume the definition after `struct` or `class`, if it is a definition."""
        texts = [cursor.peek(offset).text for offset in range(_MAX_HEAD_TOKENS)]
        end = next((i for i, text in enumerate(texts) if text in ("{", ";", "(", "=")), 0)
        colon = texts.index(":") if ":" in texts[:end] else end
        names = [text for text in texts[:colon] if text != "final"]
        if texts[end] != "{" or not names or not all(map(str.isidentifier, names)):
            return  # Such as a template parameter or a forward declaration.
        line, base_names = cursor.peek().line, texts[colon:end]
        parents = [
            self._struct_by_name[name] for name in base_names if name in self._struct_by_name
        ]
        bases = list({id(base): base for parent in parents for base in parent.hierarchy}.values())
        if len(bases) > MAX_NESTING:
            raise CppError(line, f"{names[-1]} has more than {MAX_NESTING} bases")
        is_attrs = not _ATTRS_BASES.isdisjoint(base_names) or any(base.is_attrs for base in bases)
        cursor.position += end
        body = cursor.consume_group()
        struct = Struct(line, names[-1], bases, is_attrs, dict(_iter_members(body)))
        self._struct_by_name[struct.name] = struct
        if is_attrs:
            self.attrs_structs.append(struct)
        self.scan_tokens(body, struct, depth + 1)

    def _scan_registration(
        self, name: Token, cursor: TokenCursor, enclosing: Struct | None
    ) -> None:
        """Apply the macro or call `name`, if it registers a type key or a field."""
        if name.text in ("def_ro", "def_rw"):
            self._read_def_field(name, _consume_arguments(cursor))
        elif name.text == "TVM_ATTR_FIELD":
            self._read_attr_field(name, cursor)
        elif name.text == "ObjectDef":
            arguments = cursor.consume_template_arguments() or ([],)
            self._begin_reflection(self._struct_by_name.get(parse_type_argument(arguments[0]).name))
        elif name.text == "TVM_DECLARE_ATTRS":
            self._begin_reflection(enclosing)
            _set_type_key(enclosing, _consume_arguments(cursor)[-1])
        elif name.text.startswith("TVM_FFI_DECLARE_OBJECT_INFO"):
            _set_type_key(enclosing, _consume_arguments(cursor)[0])
        elif name.text == "_type_key" and cursor.consume_if("="):
            _set_type_key(enclosing, [cursor.peek()])

    def _begin_reflection(self, struct: Struct | None) -> None:
        self._reflected_struct = struct
        if struct:
            struct.is_reflected = True

    def _read_def_field(self, function: Token, arguments: list[list[Token]]) -> None:
        """Read `def_ro("name", &Struct::member, traits...)`."""
        name = parse_string_tokens(arguments[0])
        pointer = arguments[1] if len(arguments) > 1 else []
        if name is None or not pointer or pointer[0].text != "&":
            message = f'expected {function.text}("name", &Struct::member, ...)'
            raise CppError(function.line, message)
        traits = [_parse_trait(argument) for argument in arguments[2:] if argument]
        self._add_field(name, pointer[-1], traits)

    def _read_attr_field(self, macro: Token, cursor: TokenCursor) -> None:
        """Read `TVM_ATTR_FIELD(member).trait(...)...`."""
        arguments = _consume_arguments(cursor)
        if [len(argument) for argument in arguments] != [1]:
            raise CppError(macro.line, "expected TVM_ATTR_FIELD(member)")
        traits = []
        while cursor.consume_if(".") and cursor.peek(1).text == "(":
            traits.append(Trait(cursor.consume().text, cursor.consume_group()))
        self._add_field(arguments[0][0].text, arguments[0][0], traits)

    def _add_field(self, name: str, member: Token, traits: list[Trait]) -> None:
        if (owner := self._reflected_struct) is None:
            return
        for struct in reversed(owner.hierarchy):
            if member.text in struct.members:
                owner.fields.append(Field(member.line, name, struct.members[member.text], traits))
                return
        raise CppError(member.line, f"{owner.name} has no member {member.text}")


def _set_type_key(struct: Struct | None, tokens: list[Token]) -> None:
    if struct and (type_key := parse_string_tokens(tokens)) is not None:
        struct.type_key = type_key


def _consume_arguments(cursor: TokenCursor) -> list[list[Token]]:
    return split_arguments(cursor.consume_group() if cursor.peek().text == "(" else [])


def _parse_trait(argument: list[Token]) -> Trait:
    if argument[0].kind == "string":
        return Trait("describe", argument)
    parser = Parser(argument)
    if (callee := parser.parse_type()) and parser.peek().text in ("(", "{"):
        arguments = parser.consume_group()
        if parser.is_at_end:
            return Trait(callee.name, arguments)
    return Trait(join_tokens(argument), [])


def _iter_declarations(body: list[Token]) -> Iterator[list[Token]]:
    """Yield the statements of a struct's body that are not functions, macro calls or labels."""
    cursor = TokenCursor(body)
    statement: list[Token] = []
    is_function = has_initializer = False
    while not cursor.is_at_end:
        first, *rest = cursor.consume_balanced()
        is_macro = first.text == "(" and len(statement) == 1 and statement[0].text.isupper()
        is_label = first.text == ":" and len(statement) == 1
        is_body = first.text == "{" and (is_function or not statement)
        if first.text == ";" or first.kind == "directive" or is_macro or is_label or is_body:
            if first.text == ";" and statement and not is_function:
                yield statement
            statement, is_function, has_initializer = [], False, False
        else:
            statement += [first, *rest]
            has_initializer |= first.text == "="
            is_function |= first.text == "operator" or (first.text == "(" and not has_initializer)


def _iter_members(body: list[Token]) -> Iterator[tuple[str, Member]]:
    for statement in _iter_declarations(body):
        if statement[0].text in _NON_MEMBER_KEYWORDS:
            continue
        type_tokens: list[Token] = []
        for declarator in split_arguments(statement):
            cursor, tokens = TokenCursor(declarator), []
            while (token := cursor.peek()).text not in ("=", "{", END.text):
                cursor.consume_balanced()
                if token.text != "[":  # An attribute or an array bound.
                    tokens.append(token)
            type_tokens = type_tokens or tokens[:-1]
            if type_tokens and tokens:
                yield tokens[-1].text, Member(tokens[-1].line, type_tokens)
