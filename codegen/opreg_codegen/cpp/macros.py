"""Stores macro definitions and expands their uses."""

from typing import NamedTuple

from opreg.model.limits import MAX_MACRO_TOKENS, MAX_NESTING
from opreg_codegen.cpp.cursor import TokenCursor, split_arguments
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import Lexer, Token

VARIADIC_PARAMETER = "__VA_ARGS__"


class Macro(NamedTuple):
    body: list[Token]
    parameters: list[str] | None = None
    """None for an object-like macro."""
    is_ambiguous: bool = False
    """Whether it has several bodies, and an undecided condition selects among them."""


class MacroExpansion:
    """The expansion of one use of a macro, limited in size and depth."""

    def __init__(self, macros: dict[str, Macro], lexer: Lexer, use: Token) -> None:
        self._macros, self._lexer, self._use = macros, lexer, use
        self._token_count = 0

    def expand_use(self, cursor: TokenCursor) -> list[Token]:
        """Return the replacement, at the line of the use. Consume any arguments from `cursor`."""
        use = self._use
        try:
            tokens = self._expand_token(use, cursor, frozenset())
        except CppError as error:
            raise CppError(use.line, str(error)) from None
        return [Token(token.kind, token.text, use.line, use.text) for token in tokens]

    def _expand_token(
        self, token: Token, cursor: TokenCursor, active_names: frozenset[str]
    ) -> list[Token]:
        """Expand `token`. The macros in `active_names` are being expanded, and do not recurse."""
        self._token_count += 1
        if self._token_count > MAX_MACRO_TOKENS or len(active_names) > MAX_NESTING:
            raise CppError(
                token.line,
                f"macro {self._use.text} is too large to expand: the limits are "
                f"{MAX_MACRO_TOKENS:,} tokens and {MAX_NESTING} levels",
            )
        macro = self._macros.get(token.text)
        if macro is None or token.text in active_names:
            return [token]
        if macro.is_ambiguous:
            raise CppError(
                token.line,
                f"macro {token.text} has several definitions, and the #if that selects one depends "
                "on other files; pass -D NAME[=VALUE] or -U NAME for its macros",
            )
        body = macro.body
        if macro.parameters is not None:
            if cursor.peek().text != "(":
                return [token]
            arguments = _bind_arguments(token, macro.parameters, cursor)
            body = self._substitute_arguments(macro, arguments, active_names)
        active_names |= {token.text}
        tokens = self._rescan_tokens(body, active_names)
        # The replacement may end in the name of a macro whose arguments follow the use.
        last = self._macros.get(tokens[-1].text) if tokens else None
        if last is not None and last.parameters is not None and cursor.peek().text == "(":
            return tokens[:-1] + self._expand_token(tokens[-1], cursor, active_names)
        return tokens

    def _rescan_tokens(self, tokens: list[Token], active_names: frozenset[str]) -> list[Token]:
        cursor, expanded = TokenCursor(tokens), []
        while (index := cursor.position) < len(tokens):
            cursor.position += 1
            expanded += self._expand_token(tokens[index], cursor, active_names)
        return expanded

    def _substitute_arguments(
        self, macro: Macro, arguments: dict[str, list[Token]], active_names: frozenset[str]
    ) -> list[Token]:
        """Replace the parameters in the body of `macro`, applying `#` and `##`."""
        body: list[Token] = []
        texts = [token.text for token in macro.body]
        for index, token in enumerate(macro.body):
            if token.text == "#":
                continue
            preceding, following = texts[max(index - 2, 0) : index], texts[index + 1 : index + 3]
            replacement = arguments.get(token.text, [token])
            if preceding == ["#", "#"] and body and replacement:
                pasted = body.pop().text + replacement[0].text
                body += [*self._lexer.iter_tokens(pasted, token.line), *replacement[1:]]
            elif preceding[-1:] == ["#"] and preceding != ["#", "#"]:
                body.append(_stringify_tokens(replacement, token.line))
            elif token.text in arguments and following != ["#", "#"]:
                # The extra entry is no identifier, and only counts towards the depth limit.
                body += self._rescan_tokens(replacement, active_names | {str(len(active_names))})
            else:
                body += replacement
        return body


def _stringify_tokens(tokens: list[Token], line: int) -> Token:
    text = " ".join(token.text for token in tokens).replace("\\", "\\\\").replace('"', '\\"')
    return Token("string", f'"{text}"', line)


def _bind_arguments(
    use: Token, parameters: list[str], cursor: TokenCursor
) -> dict[str, list[Token]]:
    """Consume the arguments of a function-like macro, and return them by parameter name."""
    try:
        tokens = cursor.consume_group()
    except CppError:
        raise CppError(use.line, f"the '(' after {use.text} is never closed") from None
    arguments = split_arguments(tokens, is_macro=True)
    if parameters[-1:] == [VARIADIC_PARAMETER] and len(arguments) >= len(parameters) - 1:
        named = arguments[: len(parameters) - 1]
        arguments = [*named, tokens[sum(len(argument) + 1 for argument in named) :]]
    if len(arguments) != max(len(parameters), 1):
        message = f"macro {use.text} takes {len(parameters)} arguments, got {len(arguments)}"
        raise CppError(use.line, message)
    return dict(zip(parameters, arguments, strict=False))
