"""Preprocesses a C++ file, together with the headers that it includes by relative path."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from opreg.model.limits import MAX_CPP_STEPS, MAX_FILE_BYTES, MAX_NESTING
from opreg_codegen.cpp.cursor import TokenCursor
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import DEFAULT_LEXER, Lexer, SourceLine, Token, decode_source
from opreg_codegen.cpp.macros import Macro
from opreg_codegen.cpp.preprocessor import Defines, Preprocessor


def preprocess_file(
    path: str, text: str, defines: Defines, lexer: Lexer = DEFAULT_LEXER
) -> list[Token]:
    """Return the tokens of `text`, the content of `path`, with macros and includes expanded.

    The directive that opens an undecided branch stays in the result, so that code which contains
    it does not parse. See Note [undecided conditions]. The tokens of an included file have the
    line of the `#include`.
    """
    unit = _TranslationUnit(defines, lexer)
    unit.add_file(path, lexer.tokenize_code(text))
    return unit.tokens


class IncludeOptions(NamedTuple):
    """What a build knows beyond the file itself."""

    directories: Sequence[str]
    """The include path, which is searched after the directory of the including file."""
    macros: dict[str, Macro]
    """Macros of headers that are not read. The code cannot redefine them."""
    skipped_headers: frozenset[str]
    """The base names of headers that are not read even if they are found."""


class PreprocessedFile(NamedTuple):
    tokens: list[Token]
    headers: list[str]
    """The paths of the headers that were read."""


def preprocess_with_includes(
    path: str, defines: Defines, options: IncludeOptions
) -> PreprocessedFile:
    """Preprocess the file `path` with an include path. The line of each token is a `SourceLine`."""
    unit = _TranslationUnit(defines, DEFAULT_LEXER, options)
    unit.include_file(path, 0)
    return PreprocessedFile(unit.tokens, list(unit.included_headers))


def parse_macros(text: str) -> dict[str, Macro]:
    """Return the macros that the `#define` directives in `text` define."""
    preprocessor = Preprocessor({})
    for token in DEFAULT_LEXER.tokenize_code(text):
        preprocessor.apply_directive(token)
    return preprocessor.macros


@lru_cache(maxsize=64)
def _tokenize_file(
    path: str, _version: tuple[int, int], line: int | None, lexer: Lexer
) -> list[Token]:
    """Return the tokens of a file, all at `line`, or each at its `SourceLine` if that is None.

    `_version` invalidates the cache.
    """
    with open(path, "rb") as file:
        tokens = lexer.tokenize_code(decode_source(file.read()))
    if line is not None:
        return [Token(token.kind, token.text, line) for token in tokens]
    source_lines = {number: SourceLine(number) for number in {token.line for token in tokens}}
    for source_line in source_lines.values():
        source_line.file = path
    return [Token(kind, text, source_lines[number]) for kind, text, number, _ in tokens]


class _TranslationUnit:
    def __init__(
        self, defines: Defines, lexer: Lexer, options: IncludeOptions | None = None
    ) -> None:
        self.tokens: list[Token] = []
        self.included_headers: dict[str, None] = {}
        self._lexer = lexer
        self._options = options
        self._include_stack: list[str] = []
        self._expanded_token_count = 0
        self._preprocessor = Preprocessor(defines, lexer, self._can_include)
        self._preprocessor.macros.update(options.macros if options else {})

    def add_file(self, path: str, tokens: list[Token]) -> None:
        self._include_stack.append(path)
        preprocessor, cursor, token_count = self._preprocessor, TokenCursor(tokens), len(tokens)
        while cursor.position < token_count:
            token = tokens[cursor.position]
            cursor.position += 1
            if token.kind == "directive":
                self._apply_directive(token)
            elif preprocessor.is_skipping:
                continue
            elif token.text in preprocessor.macros:
                self._expand_macro(token, cursor)
            else:
                self.tokens.append(token)
        self._include_stack.pop()

    def _expand_macro(self, use: Token, cursor: TokenCursor) -> None:
        replacement = self._preprocessor.expand_macro(use, cursor)
        self._expanded_token_count += len(replacement)
        if self._expanded_token_count > MAX_CPP_STEPS:
            message = f"macro {use.text} is too large to expand: the limit is {MAX_CPP_STEPS:,}"
            raise CppError(use.line, f"{message} tokens for all the macros of a file")
        self.tokens += replacement

    def _apply_directive(self, token: Token) -> None:
        keyword, operands, is_undecided = self._preprocessor.apply_directive(token)
        if self._options and keyword in ("define", "undef"):
            self._preprocessor.macros.update(self._options.macros)
        elif is_undecided and keyword != "endif":
            self.tokens.append(token)
        elif keyword == "include" and operands and not self._preprocessor.is_skipping:
            path = self._resolve_include(operands[0].text)
            if path is not None and path not in self.included_headers:
                self.include_file(path, token.line)

    def include_file(self, path: str, line: int) -> None:
        if len(self._include_stack) > MAX_NESTING:
            raise CppError(line, f"#include is nested more than {MAX_NESTING} deep")
        if path.endswith((".h", ".hh", ".hpp")):  # Other fragments may be included repeatedly.
            self.included_headers[path] = None
        try:
            status = os.stat(path)
            version = status.st_mtime_ns, status.st_size
            tokens = _tokenize_file(path, version, None if self._options else line, self._lexer)
        except OSError as error:
            raise CppError(line, f"cannot read {path}: {error.strerror}") from None
        except CppError as error:
            raise CppError(line, f"cannot read {path}: {error}") from None
        self.add_file(path, tokens)

    def _can_include(self, name: str) -> bool | None:
        """Evaluate `__has_include`. It is undecided for `<name>`, which needs the include path."""
        return self._resolve_include(name) is not None if name.startswith('"') else None

    def _resolve_include(self, name: str) -> str | None:
        """Return the path of a quoted `name`, if it exists."""
        options = self._options
        if name[0] != '"' or (options and os.path.basename(name[1:-1]) in options.skipped_headers):
            return None
        own_directory = os.path.dirname(self._include_stack[-1])
        for directory in (own_directory, *(options.directories if options else ())):
            if os.path.isfile(path := os.path.normpath(os.path.join(directory, name[1:-1]))):
                is_readable = os.path.getsize(path) <= MAX_FILE_BYTES
                return path if is_readable and path not in self._include_stack else None
        return None
