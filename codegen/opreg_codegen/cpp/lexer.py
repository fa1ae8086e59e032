"""Splits C++ source text into preprocessing tokens."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opreg_codegen.cpp.errors import CppError

CPP_SUFFIXES = (".h", ".hh", ".hpp", ".cc", ".cpp")


class SourceLine(int):
    """A line number that also names its file, for code that spans several files."""

    file: str


class Token(NamedTuple):
    kind: str
    """One of name, comment, string, number, directive, punctuation and constant_list."""
    text: str
    line: int
    macro: str | None = None
    """The macro whose expansion produced the token."""


_COMMENT = r"/\*.*?(?:\*/|\Z)|//(?:\\\n|[^\n])*"
_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'(?!\d)"""
_RAW_STRING = r'R"(?P<delimiter>\w{0,16})\(.*?(?:\)(?P=delimiter)"|\Z)'
_OPERATOR = r"::|<<=?|>>|->|\+\+|--|&&|\|\||\.\.\.|[-+*/%=!<>&|^]="


class Lexer:
    """A tokenizer, optionally with a fast path for long tables of constants.

    Args:
        constant_pattern: A regular expression for qualified constants of the `Environment`. A
            braced list of nothing else becomes one `constant_list` token, which skips macro
            expansion, parsing and name lookup for each of its items.
    """

    def __init__(self, constant_pattern: str | None = None) -> None:
        constant_list = (
            rf"(?P<constant_list>\{{(?:\s*+{constant_pattern}\s*+(?:,|(?=\}})))++\s*+\}})|"
            if constant_pattern
            else ""
        )
        self._pattern = re.compile(
            rf"""(?:\s|\\[ \t]*\n)*+(?:{constant_list}
              (?P<name>(?!R")[A-Za-z_]\w*)
            | (?P<comment>{_COMMENT})
            | (?P<string>{_STRING}|{_RAW_STRING})
            | (?P<number>\.?\d(?:[eEpP][-+]|[\w.'])*)
            | (?P<directive>\#(?:{_STRING}|{_COMMENT}|\\[ \t]*\n|[^\n])*+)
            | (?P<punctuation>{_OPERATOR}|\S)
            | \Z)""",
            re.VERBOSE | re.DOTALL | re.ASCII,
        )

    def iter_tokens(self, text: str, line: int = 1) -> Iterator[Token]:
        """Yield the tokens of `text`, comments included, numbering its first line `line`."""
        offset = 0
        for match in self._pattern.finditer(text):
            if (kind := match.lastgroup) is not None:
                start = match.start(kind)
                line += text.count("\n", offset, start)
                offset = start
                # The pattern is ASCII, so a no-break or full-width space matches as punctuation.
                if kind != "punctuation" or not match[kind].isspace():
                    yield Token(kind, match[kind], line)

    def tokenize_code(self, text: str, line: int = 1) -> list[Token]:
        """Return the tokens of `text` without its comments."""
        return [token for token in self.iter_tokens(text, line) if token.kind != "comment"]


DEFAULT_LEXER = Lexer()


def decode_source(content: bytes) -> str:
    """Decode a source file, normalizing newlines and replacing bytes that are not UTF-8."""
    if b"\0" in content:
        raise CppError(0, "the file is UTF-16, or not text; save it as UTF-8")
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def join_tokens(tokens: Iterable[Token]) -> str:
    """Concatenate the texts of `tokens`, with no whitespace."""
    return "".join([token.text for token in tokens])
