"""Parses torch's function schemas, such as `scale(Tensor! x, float by=2) -> ()`, without torch."""

import ast
import re
from collections.abc import Callable
from typing import NamedTuple

from opreg.model.limits import MAX_NESTING
from opreg.support.messages import truncate_repr

MAX_SCHEMA_LENGTH = 65_536

_TOKEN = re.compile(
    r"""\s*( "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?j?
           | [A-Za-z_$][\w$]* | -> | :: | \.\.\. | \S )""",
    re.VERBOSE | re.ASCII,
)
_CONTAINER_TYPES = ("Dict", "Future", "RRef", "Await", "Union")
_CONSTANTS = {"None": None, "True": True, "False": False}


class SchemaError(ValueError):
    """A schema is malformed, or has something that opreg cannot represent.

    Attributes:
        offset: The index in the schema's text of the character at fault.
    """

    def __init__(self, offset: int, message: str) -> None:
        super().__init__(message)
        self.offset = offset


class NamedConstant(str):
    """A default that is an identifier, such as `long` or `contiguous_format`."""


class Argument(NamedTuple):
    """An argument or a return of a schema."""

    name: str
    """Empty for an unnamed return."""
    base_type: str
    """The type without its modifiers, such as "Tensor" or "SymInt"."""
    modifiers: tuple[str, ...]
    """"?" for optional and "[]" for list, innermost first."""
    offset: int
    length: int | None = None
    """N in `int[N]`."""
    alias_sets: frozenset[str] = frozenset()
    is_written: bool = False
    has_default: bool = False
    default: object = None
    is_keyword_only: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.base_type == "Tensor"

    @property
    def type_text(self) -> str:
        return self.base_type + "".join(self.modifiers)


class FunctionSchema(NamedTuple):
    """One overload of a torch op."""

    namespace: str
    """Empty if the text has none."""
    name: str
    """With the overload's name, as in "add.out"."""
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]


def parse_schema(text: str) -> FunctionSchema:
    """Parse a schema, or raise SchemaError."""
    if len(text) > MAX_SCHEMA_LENGTH:
        raise SchemaError(0, f"the schema is longer than {MAX_SCHEMA_LENGTH:,} characters")
    return _SchemaParser(text).parse_schema()


class _SchemaParser:
    def __init__(self, text: str) -> None:
        matches = list(_TOKEN.finditer(text.rstrip()))
        self._tokens = [*(match[1] for match in matches), "", ""]
        self._offsets = [*(match.start(1) for match in matches), *[max(len(text) - 1, 0)] * 2]
        self._index = 0
        self._depth = 0
        self._is_keyword_only = False

    def parse_schema(self) -> FunctionSchema:
        namespace, name = "", self._consume_name("the op's name")
        if self._consume_if("::"):
            namespace, name = name, self._consume_name("the op's name")
        if self._consume_if("."):
            name += "." + self._consume_name("an overload name")
        if not self._peek():
            raise SchemaError(
                0, "only the name is given, and torch infers the schema from the C++ function"
            )
        arguments = self._parse_list("(", ")", self._parse_argument)
        self._expect("->")
        if self._peek() == "(":
            returns = self._parse_list("(", ")", self._parse_return)
        else:
            returns = [self._parse_return()]
        if self._peek():
            raise self._make_syntax_error("the end of the schema")
        return FunctionSchema(namespace, name, tuple(filter(None, arguments)), tuple(returns))

    def _peek(self) -> str:
        return self._tokens[self._index]

    def _consume(self) -> str:
        token = self._peek()
        self._index += bool(token)
        return token

    def _consume_if(self, text: str) -> bool:
        return self._peek() == text and bool(self._consume())

    def _expect(self, text: str) -> None:
        if not self._consume_if(text):
            raise self._make_syntax_error(repr(text))

    def _is_at_name(self) -> bool:
        return self._peek().replace("$", "_").isidentifier()

    def _consume_name(self, description: str) -> str:
        if not self._is_at_name():
            raise self._make_syntax_error(description)
        return self._consume()

    def _make_syntax_error(self, expected: str) -> SchemaError:
        actual = truncate_repr(self._peek()) if self._peek() else "the end of the schema"
        return SchemaError(self._offsets[self._index], f"expected {expected}, found {actual}")

    def _parse_list[Item](
        self, opening: str, closing: str, parse: Callable[[], Item]
    ) -> list[Item]:
        self._expect(opening)
        self._depth += 1
        if self._depth > MAX_NESTING:
            message = f"brackets are nested more than {MAX_NESTING} deep"
            raise SchemaError(self._offsets[self._index], message)
        items = [] if self._peek() == closing else [parse()]
        while self._consume_if(","):
            items.append(parse())
        if not self._consume_if(closing):
            raise self._make_syntax_error(f"',' or {closing!r}")
        self._depth -= 1
        return items

    def _parse_argument(self) -> Argument | None:
        """Return None for the `*` before the keyword-only arguments."""
        if self._consume_if("*"):
            self._is_keyword_only = True
            return None
        argument = self._parse_type()
        name = self._consume_name(f"the name of the {argument.type_text} argument")
        argument = argument._replace(name=name, is_keyword_only=self._is_keyword_only)
        if self._consume_if("="):
            return argument._replace(has_default=True, default=self._parse_value())
        return argument

    def _parse_return(self) -> Argument:
        result = self._parse_type()
        return result._replace(name=self._consume()) if self._is_at_name() else result

    def _parse_type(self) -> Argument:
        offset = self._offsets[self._index]
        if self._peek() == "...":
            raise SchemaError(offset, "an op cannot have a variable number of arguments or returns")
        argument = self._parse_annotation(Argument("", self._parse_base_type(), (), offset))
        while self._peek() in ("?", "["):
            if len(argument.modifiers) >= MAX_NESTING:
                raise SchemaError(offset, f"the type is nested more than {MAX_NESTING} deep")
            if self._consume() == "?":
                argument = argument._replace(modifiers=(*argument.modifiers, "?"))
                continue
            length = int(self._consume()) if re.fullmatch(r"\d{1,4}", self._peek()) else None
            self._expect("]")
            argument = argument._replace(modifiers=(*argument.modifiers, "[]"), length=length)
            argument = self._parse_annotation(argument)
        return argument

    def _parse_base_type(self) -> str:
        name = "" if self._peek() == "(" else self._consume_name("a type")
        if not name or name in _CONTAINER_TYPES:
            parts = self._parse_list("(", ")", self._parse_type)
            return f"{name}({', '.join(part.type_text for part in parts)})"
        parts_of_name = [name]
        while self._consume_if("."):
            parts_of_name.append(self._consume_name("the name of a class"))
        return ".".join(parts_of_name)

    def _parse_annotation(self, argument: Argument) -> Argument:
        """Apply `!`, `(a)`, `(a!)` or `(a|b -> *)`, if one comes next."""
        if self._consume_if("!"):
            return argument._replace(is_written=True)
        if not self._consume_if("("):
            return argument
        alias_sets = argument.alias_sets | self._parse_alias_sets()
        is_written = self._consume_if("!") or argument.is_written
        if self._consume_if("->"):
            self._parse_alias_sets()
        self._expect(")")
        return argument._replace(alias_sets=alias_sets, is_written=is_written)

    def _parse_alias_sets(self) -> set[str]:
        names = set()
        while self._peek() == "*" or self._is_at_name():
            names.add(self._consume())
            if not self._consume_if("|"):
                break
        return names

    def _parse_value(self) -> object:
        if self._peek() == "[":
            return self._parse_list("[", "]", self._parse_value)
        if self._is_at_name():
            name = self._consume()
            return _CONSTANTS.get(name, NamedConstant(name))
        sign = -1 if self._consume_if("-") else 1
        text = self._peek()
        try:
            if len(text) > 1 and text[0] in "\"'" and sign == 1:
                value: object = ast.literal_eval(text.replace("\n", "\\n"))
            else:
                value = sign * (int(text) if text.isdigit() else float(text))
        except (SyntaxError, ValueError):
            raise self._make_syntax_error("a default value") from None
        self._consume()
        return value
