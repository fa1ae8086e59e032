"""A cursor over IR text, with the lexical rules that the parsers and printers share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NoReturn

from opreg.model.assembly import IDENTIFIER
from opreg.model.limits import MAX_NESTING
from opreg.support.errors import DefinitionError, Location, Problem
from opreg.support.messages import truncate_repr

STRING = r'"(?:[^"\\\n]++|\\.)*+"'

_COMMENT = re.compile(rf"({STRING})|//[^\n]*")
_WHITESPACE = re.compile(r"\s*", re.ASCII)
_WORD = re.compile(rf"\s*({IDENTIFIER})")
_STRING = re.compile(rf"\s*({STRING})")
_NEXT_TOKEN = re.compile(r"[\w%#!@^.$-]+|.", re.DOTALL)
_BRACKET_OR_RUN = re.compile(rf"""{STRING}|->|>=|[^"<>()\[\]{{}},-]+|.""", re.DOTALL)
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_UNPRINTABLE = re.compile(rb"[^ !#-\[\]-~]")
_ESCAPED_CHARACTERS = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}
_CLOSING_BRACKETS = {"<": ">", "(": ")", "[": "]", "{": "}"}


def quote_string(text: str | bytes) -> str:
    """Format a string literal, with quotes, backslashes and non-ASCII bytes escaped in hex."""
    data = text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text
    escaped = _UNPRINTABLE.sub(lambda match: b"\\%02X" % match[0][0], data)
    return f'"{escaped.decode()}"'


@lru_cache(maxsize=1024)
def format_name(name: str) -> str:
    """Format a name as a bare identifier if it is one, and otherwise as a string literal."""
    return name if re.fullmatch(IDENTIFIER, name) else quote_string(name)


class Cursor:
    """A position in IR text. `accept_*` methods may consume nothing; `parse_*` methods raise."""

    def __init__(self, text: str, file: str) -> None:
        if "\r" in text:  # A lone carriage return ends a line, and so a comment.
            text = re.sub(r"\r(?!\n)", "\n", text)
        if "//" in text:  # Replace comments by spaces, which preserves lines and columns.
            text = _COMMENT.sub(lambda match: match[1] or " " * len(match[0]), text)
        self.text = text
        self.position = 0
        self.file = file
        self._depth = 0
        # The last position that was located, its line, and the position where that line starts.
        self._line_cache = (0, 1, 0)

    def get_location(self, position: int) -> Location:
        """Return the line and column of `position`. Increasing positions cost linear time."""
        start, line, line_start = self._line_cache if self._line_cache[0] <= position else (0, 1, 0)
        if newline_count := self.text.count("\n", start, position):
            line, line_start = line + newline_count, self.text.rindex("\n", start, position) + 1
        self._line_cache = (position, line, line_start)
        return Location(self.file, line, position - line_start + 1)

    def skip_whitespace(self) -> int:
        """Advance to the next token, and return its position."""
        text, position = self.text, self.position
        if text[position : position + 1].isspace():
            position = self.position = _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]
        return position

    def peek_character(self) -> str:
        """Return the first character of the next token, or "" at the end of the text."""
        text, position = self.text, self.position
        if (character := text[position : position + 1]).isspace():
            position = self.skip_whitespace()
            return text[position : position + 1]
        return character

    def raise_error(
        self, message: str, position: int | None = None, op_name: str | None = None
    ) -> NoReturn:
        """Raise a DefinitionError at `position`, which defaults to the next token."""
        location = self.get_location(self.skip_whitespace() if position is None else position)
        raise DefinitionError(Problem(location, message, op_name))

    def raise_expected(self, description: str) -> NoReturn:
        """Raise a syntax error that quotes the next token."""
        token = _NEXT_TOKEN.match(self.text, self.skip_whitespace())
        actual = truncate_repr(token[0]) if token else "the end of the text"
        self.raise_error(f"expected {description}, got {actual}")

    def accept_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume a match of `pattern`, which must itself allow leading whitespace."""
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def accept_literal(self, literal: str) -> bool:
        """Consume `literal` if it comes next. The hottest method, so it skips spaces inline."""
        text, position = self.text, self.position
        if text[position : position + 1].isspace():
            position = self.position = _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith(literal, position):
            self.position = position + len(literal)
            return True
        return False

    def parse_literal(self, literal: str) -> None:
        if not self.accept_literal(literal):
            self.raise_expected(repr(literal))

    def accept_identifier(self) -> str | None:
        return match[1] if (match := self.accept_pattern(_WORD)) else None

    def accept_keyword(self, keyword: str) -> bool:
        """Consume the next identifier if it is `keyword`."""
        start = self.position
        if not (is_next := self.accept_identifier() == keyword):
            self.position = start
        return is_next

    def parse_bytes(self) -> bytes:
        """Parse a string literal, and return its unescaped bytes."""
        start = self.skip_whitespace()
        literal = self.accept_pattern(_STRING) or self.raise_expected("a string in quotes")

        def decode_escape(match: re.Match[bytes]) -> bytes:
            if len(match[1]) == 1 and match[1] not in _ESCAPED_CHARACTERS:
                escape = truncate_repr(match[0].decode("latin-1"))
                self.raise_error(f"unknown escape {escape} in a string", start)
            return _ESCAPED_CHARACTERS.get(match[1]) or bytes.fromhex(match[1].decode())

        return _ESCAPE.sub(decode_escape, literal[1][1:-1].encode("utf-8", "surrogatepass"))

    def parse_string(self) -> str:
        start = self.skip_whitespace()
        try:
            return self.parse_bytes().decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            self.raise_error("the string is not UTF-8", start)

    def parse_name(self, description: str) -> str:
        """Parse an identifier or a string literal."""
        if self.peek_character() == '"':
            return self.parse_string()
        return self.accept_identifier() or self.raise_expected(description)

    def parse_list[Item](self, parse_item: Callable[[], Item], terminator: str) -> list[Item]:
        """Parse comma-separated items, and consume the `terminator` after them."""
        if self.accept_literal(terminator):
            return []
        items = [parse_item()]
        while self.accept_literal(","):
            items.append(parse_item())
        if not self.accept_literal(terminator):
            self.raise_expected(f"',' or {terminator!r}")
        return items

    @contextmanager
    def enter_nested(self, description: str) -> Iterator[None]:
        """Count one level of nesting for a `with` block, and raise past MAX_NESTING."""
        if self._depth >= MAX_NESTING:
            self.raise_error(f"{description} are nested more than {MAX_NESTING} deep")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def parse_at[Item](self, position: int, parse_item: Callable[[], Item]) -> Item:
        """Parse an item at another position, and then restore the current one."""
        saved_position, self.position = self.position, position
        item = parse_item()
        self.position = saved_position
        return item

    def skip_balanced(self, single_group: bool = False) -> str:
        """Consume and return one bracketed group, or else text up to an unnested `,` or closer."""
        start, stack = self.skip_whitespace(), []
        for match in _BRACKET_OR_RUN.finditer(self.text, start):
            token = match[0]
            if token in _CLOSING_BRACKETS:
                stack.append(_CLOSING_BRACKETS[token])
            elif not stack and token in (",", *_CLOSING_BRACKETS.values()):
                break
            elif token in _CLOSING_BRACKETS.values() and stack.pop() != token:
                self.raise_error(f"{token!r} closes no bracket", match.start())
            self.position = match.end()
            if single_group and not stack:
                break
        if stack:
            self.raise_error(f"unbalanced brackets: {stack[-1]!r} is missing", start)
        return self.text[start : self.position].rstrip()
