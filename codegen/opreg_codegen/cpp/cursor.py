"""Moves through a list of tokens. All bracket matching is done here."""

from collections.abc import Container

from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import Token

CLOSING_BRACKETS = {"(": ")", "{": "}", "[": "]"}
"""The closing bracket for each opening bracket."""
END = Token("end", "the end", 0)
"""What a cursor returns after the last token."""

_ANGLE_DEPTH_CHANGES = {"<": 1, ">": -1, ">>": -2}
_TEMPLATE_TERMINATORS = frozenset({";", "{", "}", ")", "&&", "||", END.text})


class TokenCursor:
    """A position in `tokens`. To backtrack, save `position` and assign it again."""

    def __init__(self, tokens: list[Token], position: int = 0) -> None:
        self.tokens = tokens
        self.position = position

    @property
    def is_at_end(self) -> bool:
        return self.position >= len(self.tokens)

    def peek(self, offset: int = 0) -> Token:
        """Return the token `offset` positions ahead, without consuming it."""
        try:
            return self.tokens[self.position + offset]
        except IndexError:
            return END._replace(line=self.tokens[-1].line if self.tokens else 0)

    def consume(self) -> Token:
        token = self.peek()
        self.position += 1
        return token

    def consume_if(self, text: str) -> bool:
        """Consume the next token if its text is `text`, and return whether it was."""
        if is_match := self.peek().text == text:
            self.position += 1
        return is_match

    def expect(self, text: str) -> None:
        if not self.consume_if(text):
            raise self.make_syntax_error(repr(text))

    def make_syntax_error(self, expected: str) -> CppError:
        """Return the error for an unexpected next token."""
        token = self.peek()
        if token.kind == "directive":
            return make_undecided_error(token)
        actual = token.text if token.kind == END.kind else repr(token.text[:40])
        return CppError(token.line, f"expected {expected}, found {actual}")

    def consume_group(self) -> list[Token]:
        """Consume the next bracket through its closing bracket, and return the tokens between.

        Only brackets of the same kind are counted, as a macro's arguments need not balance others.
        """
        opening, start, depth = self.peek(), self.position, 0
        closing_text = CLOSING_BRACKETS[opening.text]
        for index in range(start, len(self.tokens)):
            text = self.tokens[index].text
            if text == opening.text:
                depth += 1
            elif text == closing_text:
                depth -= 1
                if not depth:
                    self.position = index + 1
                    return self.tokens[start + 1 : index]
        raise CppError(opening.line, f"this {opening.text!r} is never closed")

    def consume_balanced(self, opening_brackets: Container[str] = CLOSING_BRACKETS) -> list[Token]:
        """Consume and return one token, or a whole group if it is one of `opening_brackets`."""
        start = self.position
        if self.peek().text in opening_brackets:
            self.consume_group()
        else:
            self.position += 1
        return self.tokens[start : self.position]

    def consume_template_arguments(self) -> tuple[list[Token], ...] | None:
        """Consume `<...>` and return each argument, or return None if no such list comes next."""
        start = self.position
        if not self.consume_if("<"):
            return None
        arguments: list[list[Token]] = [[]]
        depth = 1
        while (token := self.peek()).text not in _TEMPLATE_TERMINATORS:
            tokens = self.consume_balanced(("(",))
            depth += _ANGLE_DEPTH_CHANGES.get(token.text, 0)
            if depth <= 0:
                if token.text == ">>":  # Its first half closes a nested list.
                    arguments[-1].append(token._replace(text=">"))
                return tuple(arguments)
            if token.text == "," and depth == 1:
                arguments.append([])
            else:
                arguments[-1] += tokens
        self.position = start
        return None


def split_arguments(tokens: list[Token], *, is_macro: bool = False) -> list[list[Token]]:
    """Split `tokens` at the commas outside brackets and template arguments.

    With `is_macro`, only parentheses protect a comma, as in the preprocessor. The result always
    has at least one item, which may be empty.
    """
    cursor = TokenCursor(tokens)
    arguments: list[list[Token]] = [[]]
    while (start := cursor.position) < len(tokens):
        if cursor.consume_if(","):
            arguments.append([])
            continue
        if is_macro or cursor.consume_template_arguments() is None:
            cursor.consume_balanced(("(",) if is_macro else CLOSING_BRACKETS)
        arguments[-1] += tokens[start : cursor.position]
    return arguments


def make_undecided_error(directive: Token, context: str = "") -> CppError:
    """Return the error for a conditional directive that the preprocessor could not decide."""
    subject = f"{directive.text.splitlines()[0].strip()!r} {context}".rstrip()
    return CppError(
        directive.line,
        f"{subject} depends on other files; pass -D NAME[=VALUE] or -U NAME for its macros",
    )
