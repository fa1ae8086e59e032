"""Finds the REG_OP blocks of a file and splits each into clauses.

A clause is a macro call, so its arguments only need balanced parentheses. They stay unparsed
tokens, because real port types have stray braces and missing commas.
"""

from collections.abc import Iterator
from typing import NamedTuple

from opreg.support.errors import Location, Problem
from opreg_codegen.cpp.cursor import TokenCursor, make_undecided_error
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import DEFAULT_LEXER, Token, join_tokens
from opreg_codegen.cpp.preprocessor import Defines, Preprocessor

_START_MACRO, _END_MACRO = "REG_OP", "OP_END_FACTORY_REG"


class Clause(NamedTuple):
    line: int
    keyword: str
    arguments: list[Token]


class Block(NamedTuple):
    line: int
    name: str
    comment: str
    clauses: list[Clause]


class _Span(NamedTuple):
    """The tokens from a REG_OP through its end or, if that is missing, up to the next REG_OP."""

    comment: str
    tokens: list[Token]


def iter_blocks(
    path: str, text: str, defines: Defines, diagnostics: list[Problem]
) -> Iterator[Block]:
    """Yield the well-formed blocks of `text`, and add an error to `diagnostics` for the rest."""
    for span in _iter_spans(path, text, defines, diagnostics):
        try:
            yield _parse_block(span)
        except CppError as error:
            op_name = span.tokens[2].text if len(span.tokens) > 2 else None
            diagnostics.append(Problem(Location(path, error.line), str(error), op_name))


def _iter_spans(
    path: str, text: str, defines: Defines, diagnostics: list[Problem]
) -> Iterator[_Span]:
    preprocessor = Preprocessor(defines)
    comments: list[Token] = []
    span: _Span | None = None
    for token in DEFAULT_LEXER.iter_tokens(text):
        try:
            if token.kind == "directive":
                _, operands, is_undecided = preprocessor.apply_directive(token)
                if _START_MACRO in [t.text for t in operands[1:]] and not preprocessor.is_skipping:
                    message = f"REG_OP inside the macro {operands[0].text} is not read"
                    diagnostics.append(Problem(Location(path, token.line), message, warning=True))
                if span and is_undecided:
                    span.tokens.append(token)
            elif preprocessor.is_skipping:
                continue
            elif token.kind == "comment":
                comments.append(token)
            elif token.text == _START_MACRO:
                if span:
                    yield span
                span, comments = _Span(_get_last_comment(comments), [token]), []
            elif span is None:
                comments = []
            elif token.kind == "name" and preprocessor.is_object_macro(token.text):
                span.tokens.extend(preprocessor.expand_macro(token, TokenCursor([])))
            else:
                span.tokens.append(token)
                if token.text == ")" and _END_MACRO in [t.text for t in span.tokens[-4:-2]]:
                    yield span
                    span, comments = None, []
        except CppError as error:
            diagnostics.append(Problem(Location(path, error.line), str(error)))
            if token.kind == "directive":
                return
            span = None
    if span:
        yield span


def _get_last_comment(comments: list[Token]) -> str:
    """Return the last block comment, or the last line comments that are on consecutive lines."""
    group = comments[-1:]
    for comment in reversed(comments[:-1]):
        are_line_comments = comment.text.startswith("//") and group[-1].text.startswith("//")
        if not are_line_comments or comment.line + 1 != group[-1].line:
            break
        group.append(comment)
    return "\n".join(comment.text for comment in reversed(group))


def _parse_clause(cursor: TokenCursor) -> Clause:
    keyword = cursor.consume()
    if keyword.kind != "name" or cursor.peek().text != "(":
        message = f"expected a clause such as INPUT(...), found {keyword.text!r}"
        raise CppError(keyword.line, message)
    try:
        return Clause(keyword.line, keyword.text, cursor.consume_group())
    except CppError:
        raise CppError(keyword.line, f"the '(' after {keyword.text} is never closed") from None


def _parse_block(span: _Span) -> Block:
    for token in span.tokens:
        if token.kind == "directive":
            raise make_undecided_error(token, "inside the block")
    cursor = TokenCursor(span.tokens)
    start = _parse_clause(cursor)
    name = join_tokens(start.arguments)
    clauses: list[Clause] = []
    while cursor.consume_if("."):
        clause = _parse_clause(cursor)
        if clause.keyword == _END_MACRO:
            if (end_name := join_tokens(clause.arguments)) != name:
                raise CppError(clause.line, f"the block ends with {_END_MACRO}({end_name})")
            return Block(start.line, name, span.comment, clauses)
        clauses.append(clause)
    raise cursor.make_syntax_error(f"'.' and a clause, or .{_END_MACRO}({name})")
