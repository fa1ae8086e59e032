"""Parses and formats the Doxygen comment that documents a REG_OP block."""

import re
import textwrap
from collections.abc import Container
from typing import NamedTuple

from opreg.model.spec import OpSpec

type ItemKey = tuple[str, str]
"""The section and the name of a port, attr or region."""

_MARGIN = re.compile(r"^[ \t]*(?:/\*+!?|//+!?|\*+(?!/))?[ \t]*|(?:\\n|[ \t]|\*+/)++$", re.MULTILINE)
_HEADING = re.compile(r"[@\\](?:par|attention|see|note)\b\s*([^:\n]*):?\s*(.*)")
_ITEM = re.compile(r"(?P<bullet>[@\\]li\b\s*)?(?P<name>\w*)\s*(?P<colon>[:\uff1a]?)\s*(?P<text>.*)")
_COLON = re.compile("[:\uff1a]")
_BULLET = re.compile(r"^[@\\]li\b\s*")
_BRIEF = re.compile(r"^[@\\]brief\b:?\s*")
_SECTION_BY_WORD = {"input": "inputs", "output": "outputs", "attribute": "attrs"}
_SECTION_BY_WORD["graph"] = "regions"
_TITLES = {"inputs": "Inputs", "attrs": "Attributes", "regions": "Graphs", "outputs": "Outputs"}
_ENTITY = re.compile(r"&#(\d{1,3});")
_SPECIAL_CHARACTER = re.compile(
    r"""(?<=\*)/ | (?<=/)\* | &(?=\#) | (?<=\?)\?(?=/) | [\0-\x08\x0b-\x1f\xa0]  # To a compiler.
      | ^[@\\] | [@\\](?=file|brief|li) | \\(?=n?$) | (?<=opyrigh)t  # To `parse_doc_comment`.""",
    re.MULTILINE | re.VERBOSE,
)


class DocComment(NamedTuple):
    op_doc: str
    item_docs: dict[ItemKey, str]


def parse_doc_comment(comment: str, item_keys: Container[ItemKey]) -> DocComment:
    """Split `comment` into docs. Text about an item outside `item_keys` stays in the op's doc."""
    if "opyright" in comment or re.search(r"[@\\]file\b", comment):
        return DocComment("", {})
    op_lines: list[str] = []
    item_lines: dict[ItemKey, list[str]] = {}
    section, current_lines = None, op_lines
    for line in _MARGIN.sub("", comment.replace("\u00a0", " ")).split("\n"):
        if heading := _HEADING.match(line):
            title, line = heading[1].strip(), heading[2]
            section = next((s for w, s in _SECTION_BY_WORD.items() if w in title.lower()), None)
            # Discard a section's introduction, such as "Two inputs, including:".
            current_lines = [] if section else op_lines
            current_lines += ["", f"{title.rstrip('.')}:" if title else ""]
        if section and (item := _ITEM.match(line)):
            if (item["bullet"] or item["colon"]) and (section, item["name"]) in item_keys:
                current_lines = item_lines.setdefault((section, item["name"]), [])
                line = item["text"]
            elif item["bullet"] and _COLON.search(line[:60]):
                current_lines = op_lines
        if line or current_lines is op_lines:
            current_lines.append(_BRIEF.sub("", _BULLET.sub("- ", line)))
    op_doc = re.sub(r"\n{3,}", "\n\n", "\n".join(op_lines)).replace(":\n\n", ":\n")
    item_docs = {key: _unescape_text(" ".join(lines).strip()) for key, lines in item_lines.items()}
    return DocComment(_unescape_text(op_doc.strip()), item_docs)


def _unescape_text(text: str) -> str:
    return _ENTITY.sub(lambda match: chr(int(match[1])), text) if "&#" in text else text


def _escape_text(text: str) -> str:
    """Replace special characters by HTML entities, which Doxygen displays as those characters."""
    return _SPECIAL_CHARACTER.sub(lambda match: f"&#{ord(match[0])};", text)


def format_doc_comment(spec: OpSpec) -> str:
    """Return a comment from which `parse_doc_comment` recovers the docs of `spec`."""
    lines = f"@brief {_escape_text(spec.doc)}".split("\n")
    for section, title in _TITLES.items():
        if items := getattr(spec, section):
            lines += ["", f"@par {title}:"]
        for item in items:
            lines += _format_item(item.name, item.doc.replace("\n", " "))
    return "\n".join(["/**", *(f" * {line}".rstrip(" ") for line in lines), " */"])


def _format_item(name: str, doc: str) -> list[str]:
    """Wrap an item's doc, unless that would drop a space or make a line parse as another item."""
    text = f"{name}: {doc}"
    lines = textwrap.wrap(text, 92, break_long_words=False, break_on_hyphens=False)
    can_wrap = " ".join(lines) == text and not re.search(r"\n\w*\s*[:\uff1a]", "\n".join(lines))
    first, *rest = map(_escape_text, lines if can_wrap else [text])
    return [f"@li {first}", *(f"    {line}" for line in rest)]
