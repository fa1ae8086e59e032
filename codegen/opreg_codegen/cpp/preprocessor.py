"""Applies `#define`, `#undef` and conditional directives.

Note [undecided conditions]: the build's flags and include path are unknown, so a macro that the
file does not define may or may not be defined. A condition therefore has three values: True, False
and None (undecided). The tokens of an undecided branch are kept, and a reader reports an error if
its result depends on them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opreg.model.limits import MAX_NESTING
from opreg_codegen.cpp import nodes
from opreg_codegen.cpp.constants import evaluate_constant
from opreg_codegen.cpp.cursor import TokenCursor
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import DEFAULT_LEXER, Lexer, Token, join_tokens
from opreg_codegen.cpp.macros import VARIADIC_PARAMETER, Macro, MacroExpansion
from opreg_codegen.cpp.parser import parse_expression

type Defines = Mapping[str, str | None]
"""The replacement text of each predefined macro, or None for one that is known to be undefined."""

_OPENING_KEYWORDS = ("if", "ifdef", "ifndef")
_CONTINUING_KEYWORDS = ("elif", "elifdef", "elifndef", "else")
_UNDECIDED = "an undecided term"
"""The text of a name token that no constant can have."""


class Directive(NamedTuple):
    keyword: str
    operands: list[Token]
    is_undecided: bool
    """Whether it opens or closes an undecided branch that is not skipped."""


@dataclass
class _Conditional:
    """The state of one open `#if`."""

    is_active: bool | None
    """Whether the current branch is compiled."""
    was_taken: bool | None = False
    """Whether an earlier branch is compiled."""
    guard_name: str | None = None
    """The macro that `#ifndef` tests."""
    is_guard: bool = False
    """Whether the branch defines `guard_name`, like an include guard or a default value."""
    defined_names: set[str] = field(default_factory=set)
    """The macros that the current branch defines, if it is undecided."""


class Preprocessor:
    """The macros and open conditionals of one translation unit. See Note [undecided conditions].

    Args:
        defines: The predefined macros.
        lexer: Tokenizes directives and pasted tokens.
        can_include: Evaluates `__has_include`. Without it, that is undecided.
    """

    def __init__(
        self,
        defines: Defines,
        lexer: Lexer = DEFAULT_LEXER,
        can_include: Callable[[str], bool | None] | None = None,
    ) -> None:
        self.macros = {
            name: Macro(lexer.tokenize_code(text))
            for name, text in defines.items()
            if text is not None
        }
        self.is_skipping = False
        """Whether the current tokens are in a branch that is not compiled."""
        self._lexer = lexer
        self._can_include = can_include
        self._undefined_names = {name for name, text in defines.items() if text is None}
        self._uncertain_names: set[str] = set()
        """The macros that an undecided branch has defined or undefined."""
        self._conditionals: list[_Conditional] = []

    def apply_directive(self, token: Token) -> Directive:
        """Update the macros and conditionals for a directive token, and return its parts."""
        tokens = self._tokenize_directive(token)
        keyword, operands = (tokens[0].text, tokens[1:]) if tokens else ("", [])
        was_skipping, conditionals = self.is_skipping, self._conditionals
        is_undecided = False
        if keyword in _OPENING_KEYWORDS:
            is_undecided = self._open_conditional(token, keyword, operands)
        elif keyword in (*_CONTINUING_KEYWORDS, "endif") and conditionals:
            is_undecided = self._close_branch(keyword, operands)
        elif keyword == "define" and operands and not was_skipping:
            self._define_macro(token, operands)
        elif keyword == "undef" and operands and not was_skipping:
            self._undefine_macro(operands[0].text)
        self.is_skipping = False in [conditional.is_active for conditional in conditionals]
        return Directive(keyword, operands, is_undecided and not self.is_skipping)

    def is_object_macro(self, name: str) -> bool:
        """Return whether `name` is a macro with no parameters and a non-empty body."""
        macro = self.macros.get(name)
        return macro is not None and bool(macro.body) and macro.parameters is None

    def expand_macro(self, use: Token, cursor: TokenCursor) -> list[Token]:
        """Return the replacement of the macro `use`, consuming any arguments from `cursor`."""
        return MacroExpansion(self.macros, self._lexer, use).expand_use(cursor)

    def _tokenize_directive(self, directive: Token) -> list[Token]:
        # Inside a directive `#` is an operator. Mask it, so that it does not start a directive.
        masked = directive.text[1:].replace("#", "\0")
        return [
            token._replace(text=token.text.replace("\0", "#")) if "\0" in token.text else token
            for token in self._lexer.tokenize_code(masked, directive.line)
        ]

    # Macros.

    def _get_undecided_branch(self) -> _Conditional | None:
        """Return the innermost undecided branch. A guard is assumed to be taken."""
        for conditional in reversed(self._conditionals):
            if conditional.is_active is None and not conditional.is_guard:
                return conditional
        return None

    def _define_macro(self, directive: Token, operands: list[Token]) -> None:
        name, texts = operands[0].text, [token.text for token in operands]
        macro = Macro(operands[1:])
        if texts[1:2] == ["("] and ")" in texts and _has_parameter_list(directive, name):
            end = texts.index(")")
            parameters = "".join(texts[2:end]).replace("...", VARIADIC_PARAMETER)
            macro = Macro(operands[end + 1 :], parameters.split(",") if parameters else [])
        previous = self.macros.get(name)
        if previous is None and self._conditionals and self._conditionals[-1].guard_name == name:
            self._conditionals[-1].is_guard = True
        if branch := self._get_undecided_branch():
            branch.defined_names.add(name)
            if previous is not None:
                is_same = [t.text for t in previous.body] == [t.text for t in macro.body]
                macro = macro._replace(is_ambiguous=previous.is_ambiguous or not is_same)
        self.macros[name] = macro
        self._uncertain_names.discard(name)

    def _undefine_macro(self, name: str) -> None:
        if self._get_undecided_branch():
            self._uncertain_names.add(name)
        else:
            self.macros.pop(name, None)
            self._uncertain_names.discard(name)
            self._undefined_names.add(name)

    def _is_defined(self, name: str) -> bool | None:
        if name in self._uncertain_names:
            return None
        return True if name in self.macros else False if name in self._undefined_names else None

    # Conditionals.

    def _open_conditional(self, directive: Token, keyword: str, operands: list[Token]) -> bool:
        """Open an `#if`, and return whether it is undecided."""
        if len(self._conditionals) >= MAX_NESTING:
            raise CppError(directive.line, f"#if is nested more than {MAX_NESTING} deep")
        conditional = _Conditional(self._evaluate_condition(keyword, operands))
        words = [token.text for token in operands if token.text not in ("(", ")")]
        if words and (keyword == "ifndef" or words[:-1] == ["!", "defined"]):
            conditional.guard_name = words[-1]
        self._conditionals.append(conditional)
        return conditional.is_active is None

    def _close_branch(self, keyword: str, operands: list[Token]) -> bool:
        """Apply `#elif`, `#else` or `#endif`, and return whether the branch is undecided."""
        closed = self._conditionals.pop()
        self._uncertain_names |= closed.defined_names
        if keyword == "endif":
            return closed.is_active is None or closed.was_taken is None
        was_taken = _logical_or(closed.was_taken, closed.is_active)
        condition = True if keyword == "else" else self._evaluate_condition(keyword, operands)
        is_active = _logical_not(_logical_or(was_taken, _logical_not(condition)))
        self._conditionals.append(_Conditional(is_active, was_taken))
        return is_active is None

    def _evaluate_condition(self, keyword: str, operands: list[Token]) -> bool | None:
        if keyword.endswith("def"):
            is_defined = self._is_defined(join_tokens(operands))
            return _logical_not(is_defined) if keyword.endswith("ndef") else is_defined
        try:
            return _evaluate_partially(parse_expression(self._expand_condition(operands)))
        except (CppError, RecursionError):
            return None

    def _expand_condition(self, operands: list[Token]) -> list[Token]:
        """Replace `defined`, `__has_include` and macros in the expression of an `#if`."""
        cursor, tokens = TokenCursor(operands), []
        while not cursor.is_at_end:
            token = cursor.consume()
            if token.text in ("defined", "__has_include"):
                is_group = cursor.peek().text == "("
                operand = join_tokens(cursor.consume_group() if is_group else [cursor.consume()])
                evaluate = self._is_defined if token.text == "defined" else self._can_include
                tokens.append(_make_truth_token(evaluate(operand) if evaluate else None, token))
            elif token.kind != "name" or token.text in ("true", "false"):
                tokens.append(token)
            elif is_defined := self._is_defined(token.text):
                tokens += self.expand_macro(token, cursor)
            else:
                tokens.append(_make_truth_token(is_defined, token))
        return tokens


def _has_parameter_list(directive: Token, name: str) -> bool:
    """Return whether `(` follows the name of a macro with no space between."""
    return re.match(rf"#\s*define\s+{re.escape(name)}\(", directive.text) is not None


def _make_truth_token(value: bool | None, replaced: Token) -> Token:
    if value is None:
        return Token("name", _UNDECIDED, replaced.line)
    return Token("number", str(int(value)), replaced.line)


def _logical_not(value: bool | None) -> bool | None:
    return None if value is None else not value


def _logical_or(left: bool | None, right: bool | None) -> bool | None:
    return True if left or right else None if None in (left, right) else False


def _evaluate_partially(node: nodes.Expression) -> bool | None:
    """Evaluate a condition in three-valued logic, in which `0 && X` is False for any X."""
    match node:
        case nodes.Unary(operator="!"):
            return _logical_not(_evaluate_partially(node.operand))
        case nodes.Binary(operator="||"):
            return _logical_or(_evaluate_partially(node.left), _evaluate_partially(node.right))
        case nodes.Binary(operator="&&"):
            left, right = _evaluate_partially(node.left), _evaluate_partially(node.right)
            return _logical_not(_logical_or(_logical_not(left), _logical_not(right)))
    try:
        return bool(evaluate_constant(node))
    except CppError:
        return None
