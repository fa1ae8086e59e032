"""Escapes text so that both CommonMark and Python-Markdown render it literally."""

import re
from collections.abc import Iterable, Sequence

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# Braces too, as many site generators run pages through a template engine.
_SPECIAL = re.compile(r"[\\`*\[\]<>&{}|$~^]|(?<![^\W_])_|_(?![^\W_])|(?<=[=+:])[=+:]")
_BLOCK_START = re.compile(r"^(\d*)([-+#=.):!?/])")
_LIST_ITEM = re.compile(r"[-*+] |\d+[.)] ")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def _escape_character(character: str) -> str:
    if character in "\\*_[]{}":
        return f"\\{character}"
    return _ENTITIES.get(character) or f"&#{ord(character)};"


def _escape_unprintable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_inline(text: str) -> str:
    """Escape text for a single line, such as a table cell or a heading."""
    return _SPECIAL.sub(
        lambda match: _escape_character(match[0]), _escape_unprintable(" ".join(text.split()))
    )


def format_paragraphs(text: str, separator: str = "\n\n") -> str:
    """Escape a doc. Join the lines of each paragraph, but start a line for each list item."""
    paragraphs = []
    for lines in re.split(r"\n\s*\n", text.strip()):
        items: list[list[str]] = [[]]
        for line in map(str.strip, lines.split("\n")):
            if items[-1] and _LIST_ITEM.match(line):
                items.append([])
            items[-1].append(line)
        joined = "<br>".join(format_inline(" ".join(item)) for item in items)
        paragraphs.append(
            _BLOCK_START.sub(lambda match: match[1] + _escape_character(match[2]), joined)
        )
    return separator.join(paragraphs)


def format_cell(text: str) -> str:
    """Escape a doc for a table cell, which cannot contain a newline."""
    return format_paragraphs(text, "<br><br>")


def format_code(text: object) -> str:
    """Format `text` as inline code."""
    printable = _escape_unprintable(str(text)).replace("\n", "\\n")
    # The two dialects of Markdown disagree on `|` between backticks in a table.
    if re.search(r"[`|{]|^\s|[\s\\]$", printable) or not printable:
        return f"<code>{_SPECIAL.sub(lambda match: _escape_character(match[0]), printable)}</code>"
    return f"`{printable}`"


def format_code_list(items: Iterable[object]) -> str:
    return ", ".join(map(format_code, items))


def format_code_block(lines: Sequence[str], language: str) -> str:
    """Format a fenced block, with a fence longer than any run of backticks in `lines`."""
    body = "\n".join(_escape_unprintable(line).replace("\n", " ") for line in lines)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", body)), default=0))
    return f"{fence}{language}\n{body}\n{fence}"


def format_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format cells that are already Markdown, and omit the empty columns."""
    columns = [column for column in zip(headers, *rows, strict=True) if any(column[1:])]
    lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) if lines else ""


def format_section(title: str, *parts: str, level: int = 2) -> str:
    """Format a heading and its parts, or return an empty string if all parts are empty."""
    return "\n\n".join([f"{'#' * level} {title}", *filter(None, parts)]) if any(parts) else ""
