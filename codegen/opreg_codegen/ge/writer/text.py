"""Formats C++ literals and lines."""

import math
import textwrap
from collections.abc import Iterable

from opreg.model.limits import INT64_MIN
from opreg_codegen.cpp.formatting import format_string_literal
from opreg_codegen.ge.spellings import TOKEN_BY_DTYPE

LINE_WIDTH = 100


def format_attr_literal(value: object, attr_type: str, namespace: str = "") -> str:
    """Format the value of an attr. `namespace` prefixes the name of a dtype."""
    if isinstance(value, tuple | bytes):
        return format_braced_list(format_attr_literal(item, attr_type, namespace) for item in value)
    if isinstance(value, str):
        return (
            namespace + TOKEN_BY_DTYPE[value]
            if "dtype" in attr_type
            else format_string_literal(value)
        )
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-INFINITY" if value < 0 else "INFINITY"
    if isinstance(value, float):
        return f"{value!r}f"
    return "INT64_MIN" if value == INT64_MIN else str(value)


def list_includes(text: str) -> list[str]:
    """Return an #include for each standard header that the literals in `text` need."""
    macros_by_header = {"<cmath>": ("INFINITY", "NAN"), "<cstdint>": ("INT64_MIN",)}
    return [
        f"#include {header}"
        for header, macros in macros_by_header.items()
        if any(macro in text for macro in macros)
    ]


def format_braced_list(items: Iterable[str]) -> str:
    return f"{{{', '.join(items)}}}"


def wrap_line(line: str) -> list[str]:
    """Wrap a line of code at spaces. It must not contain a string literal with a space."""
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    if len(line) <= LINE_WIDTH:
        return [line]
    return textwrap.wrap(
        line, LINE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
