"""The supported parts of <string>, <cstring>, <sstream> and printf."""

import operator
import re
from collections.abc import Callable, Iterable

from opreg_codegen.cpp.arithmetic import SizeType
from opreg_codegen.cpp.symbolic import Symbolic
from opreg_codegen.cpp.values import (
    NativeObject,
    Pointer,
    apply_operator,
    check_length,
    require_integer,
)

_CONVERSION = re.compile(r"%%|%[-+ #0-9.]*(?:hh|ll|[hlzjt])?[a-zA-Z]")


def format_value(value: object) -> str:
    """Return the text that `stream << value` writes."""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, int):
        return str(int(value))
    return str(value) if isinstance(value, str | Symbolic) else "?"


def format_message(template: str, arguments: Iterable[object]) -> str:
    """Substitute `arguments` into a printf format, ignoring widths and precisions."""
    texts = map(format_value, arguments)
    return _CONVERSION.sub(lambda match: "%" if match[0] == "%%" else next(texts, "?"), template)


class StringStream(NativeObject):
    """std::ostringstream."""

    def __init__(self) -> None:
        self._text = ""

    def copy(self) -> "StringStream":
        return self  # A stream cannot be copied in C++, so only a temporary gets here.

    def call_method(self, name: str, arguments: list[object], line: int) -> object:
        if name != "str" or arguments:
            raise ValueError(f"opreg does not evaluate the method {name} of a stream")
        return self._text

    def apply_operator(self, symbol: str, right: object) -> object:
        self._text += format_value(right)
        check_length(len(self._text))
        return self


class ConsoleStream(StringStream):
    """std::cout and std::cerr, whose text is discarded."""

    def apply_operator(self, symbol: str, right: object) -> object:
        return self


def _compare_strings(left: object, right: object) -> int:
    if apply_operator("==", left, right):
        return 0
    return -1 if apply_operator("<", left, right) else 1


def _find_character(text: str | Symbolic, character: str) -> Pointer | None:
    offset = text.find(character) if isinstance(text, str) else require_integer(text)
    return Pointer(text, offset) if offset >= 0 else None


def _get_length(text: str | Symbolic) -> int:
    return SizeType(len(text) if isinstance(text, str) else require_integer(text))


def _get_substring(text: str, start: int = 0, length: int | None = None) -> str:
    return text[start:][:length]


STRING_METHODS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(["size", "length"], _get_length),
    **dict.fromkeys(["c_str", "data", "GetString"], lambda text: text),
    **dict.fromkeys(["begin", "cbegin"], lambda text: Pointer(text, 0)),
    **dict.fromkeys(["end", "cend"], lambda text: Pointer(text, len(text))),
    "empty": lambda text: not text,
    "compare": _compare_strings,
    "find": lambda text, part, start=0: SizeType(text.find(part, start)),
    "substr": _get_substring,
}
STRING_MUTATORS: dict[str, Callable[..., str]] = {
    "append": operator.add,
    "push_back": operator.add,
    "clear": lambda text: "",
    "pop_back": lambda text: text[:-1],
}
"""Methods that modify a string. Each returns its new value."""
STRING_FUNCTIONS: dict[str, Callable[..., object]] = {
    "strcmp": _compare_strings,
    "strncmp": lambda left, right, length: _compare_strings(left[:length], right[:length]),
    "strcasecmp": lambda left, right: _compare_strings(left.lower(), right.lower()),
    "strchr": _find_character,
    "toupper": str.upper,
    "tolower": str.lower,
    "strnlen": lambda text, limit: min(_get_length(text), limit),
    "strlen": _get_length,
    "to_string": lambda number: (
        f"{number:f}" if isinstance(number, float) else format_value(number)
    ),
}
