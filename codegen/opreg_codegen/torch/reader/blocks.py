"""Finds the `def` calls of the `TORCH_LIBRARY` blocks of a file.

A `def` in an undecided branch is kept, as some build has that op. See Note [undecided conditions].
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from opreg.model.limits import MAX_CPP_STEPS
from opreg.support.errors import Location, Problem
from opreg_codegen.cpp.cursor import TokenCursor, split_arguments
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import DEFAULT_LEXER, Token
from opreg_codegen.cpp.preprocessor import Defines, Preprocessor

_LIBRARY_MACRO = re.compile(r"\w*TORCH_LIBRARY(?!_IMPL)\w*")
_LIBRARY_CLASSES = ("Library", "StableLibrary")


class DefCall(NamedTuple):
    """One `library.def(...)`."""

    namespace: list[Token]
    """The first argument of the block's macro. Empty in a function that takes the library."""
    line: int
    schema: list[Token]
    """The first argument of the call."""


def iter_def_calls(
    path: str, text: str, defines: Defines, problems: list[Problem]
) -> Iterator[DefCall]:
    """Yield the `def` calls of `text`, and add an error to `problems` for each malformed one."""
    cursor = TokenCursor(_preprocess_text(path, text, defines, problems))
    namespaces: dict[str, list[Token]] = {}
    """By the name of a library variable."""
    previous = ""
    while not cursor.is_at_end:
        token = cursor.consume()
        try:
            if _LIBRARY_MACRO.fullmatch(token.text) and cursor.peek().text == "(":
                *namespace, variable = split_arguments(cursor.consume_group(), is_macro=True)
                if namespace and len(variable) == 1:
                    namespaces[variable[0].text] = namespace[0]
            elif token.text == "PYBIND11_MODULE" and cursor.peek().text == "(":
                namespaces.pop("".join(item.text for item in cursor.consume_group()[-1:]), None)
            elif token.text == "&" and previous in _LIBRARY_CLASSES:
                namespaces[cursor.peek().text] = []
            elif token.text == "&" and previous in ("module", "module_"):
                namespaces.pop(cursor.peek().text, None)
            elif token.text in namespaces and previous not in (".", "->"):
                yield from _iter_chained_calls(cursor, namespaces[token.text])
        except CppError as error:
            problems.append(Problem(Location(path, error.line), str(error)))
            return  # An unclosed bracket extends to the end of the file.
        previous = token.text


def _iter_chained_calls(cursor: TokenCursor, namespace: list[Token]) -> Iterator[DefCall]:
    while cursor.peek().text == "." and cursor.peek(2).text == "(":
        cursor.consume()
        method = cursor.consume()
        arguments = cursor.consume_group()
        if method.text == "def":
            yield DefCall(namespace, method.line, split_arguments(arguments)[0])


def _preprocess_text(
    path: str, text: str, defines: Defines, problems: list[Problem]
) -> list[Token]:
    """Return the tokens with this file's macros expanded. Includes are not followed."""
    preprocessor, code = Preprocessor(defines), DEFAULT_LEXER.tokenize_code(text)
    cursor, tokens = TokenCursor(code), []
    while not cursor.is_at_end:
        token = cursor.consume()
        if token.kind == "directive":
            if preprocessor.apply_directive(token).is_undecided:
                tokens.append(token)
        elif preprocessor.is_skipping:
            continue
        elif token.text in preprocessor.macros:
            tokens += _expand_macro(path, preprocessor, token, cursor, problems)
            if len(tokens) > len(code) + MAX_CPP_STEPS:
                message = f"the macros of the file expand to more than {MAX_CPP_STEPS:,} tokens"
                raise CppError(token.line, message)
        else:
            tokens.append(token)
    return tokens


def _expand_macro(
    path: str, preprocessor: Preprocessor, use: Token, cursor: TokenCursor, problems: list[Problem]
) -> list[Token]:
    """Expand a use of a macro. One with several definitions matters only if it defines ops."""
    macro = preprocessor.macros[use.text]
    if not macro.is_ambiguous:
        return preprocessor.expand_macro(use, cursor)
    if any(token.text == "def" for token in macro.body):
        message = f"macro {use.text} has several definitions; pass -D or -U to select one"
        problems.append(Problem(Location(path, use.line), message))
    return [use]
