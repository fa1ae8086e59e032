"""A YAML parser that records line numbers and resolves scalars as YAML 1.2 does.

It composes libyaml's events. PyYAML's own composer would overflow the C stack on deep nesting,
and its constructor follows YAML 1.1, in which `on` is true, `010` is 8 and `1e-5` is a string.
"""

import base64
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import yaml

from opreg.define.located_data import LocatedDict, LocatedList
from opreg.model.limits import MAX_ALIAS_NODES, MAX_NESTING
from opreg.support.errors import DefinitionError, Location, Problem

QUOTE_HINT = "put a shape or rule in quotes, as YAML reads its brackets, commas and '*' itself"

NUMBER = re.compile(
    r"(?P<decimal>[-+]?[0-9]{1,100})\Z|(?P<prefixed>0x[0-9a-fA-F]{1,100}|0o[0-7]{1,100})\Z"
    r"|[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?\Z"
)
_KEYWORD_VALUES = {
    **dict.fromkeys(["", "~", "null", "Null"]),  # NULL is one of GE's formats.
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    **dict.fromkeys([".nan", ".NaN", ".NAN"], math.nan),
    **{
        sign + word: float(f"{sign}inf")
        for sign in ("", "+", "-")
        for word in (".inf", ".Inf", ".INF")
    },
}
_NESTING_MESSAGE = f"the YAML is nested more than {MAX_NESTING} deep"
_TAG_PREFIX = "tag:yaml.org,2002:"


@lru_cache(maxsize=4096)
def _resolve_plain_scalar(text: str) -> object:
    if text in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text]
    if (number := NUMBER.match(text)) is None:
        return text
    return int(text) if number["decimal"] else int(text, 0) if number["prefixed"] else float(text)


def _get_line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Anchor(NamedTuple):
    value: object
    node_count: int
    height: int


class _Composer:
    """Builds the documents from parser events, within the limits on nesting and alias expansion."""

    def __init__(self, content: bytes, file: str, problems: list[Problem]) -> None:
        self._next_event: Any = yaml.CSafeLoader(content).get_event
        self._file = file
        self._problems = problems
        self._anchors: dict[str, _Anchor] = {}
        self._node_count = 0
        self._aliased_node_count = 0
        self._max_depth = 0

    def iter_documents(self) -> Iterator[object]:
        while (event := self._next_event()) is not None:
            if type(event) is yaml.DocumentStartEvent:
                yield self._compose_node(self._next_event(), 0)

    def _make_error(self, event: Any, message: str) -> DefinitionError:
        return DefinitionError(Problem(Location(self._file, _get_line(event)), message))

    def _compose_node(self, event: Any, depth: int) -> object:
        self._node_count += 1
        if event.anchor is not None:
            return self._compose_anchor_or_alias(event, depth)
        if type(event) is yaml.ScalarEvent:
            if event.tag is not None:
                return self._construct_tagged_scalar(event)
            return event.value if event.style else _resolve_plain_scalar(event.value)
        self._record_depth(event, depth + 1)
        if event.tag is not None:
            raise self._make_error(event, f"the tag {event.tag!r} is not supported")
        if type(event) is yaml.MappingStartEvent:
            return self._compose_mapping(depth + 1)
        items = LocatedList()
        while type(event := self._next_event()) is not yaml.SequenceEndEvent:
            items.put(self._compose_node(event, depth + 1), _get_line(event))
        return items

    def _record_depth(self, event: Any, depth: int) -> None:
        if depth > self._max_depth:
            if depth > MAX_NESTING:
                raise self._make_error(event, _NESTING_MESSAGE)
            self._max_depth = depth

    def _compose_anchor_or_alias(self, event: Any, depth: int) -> object:
        name = event.anchor
        if type(event) is not yaml.AliasEvent:
            event.anchor = None
            start_count, outer_max_depth, self._max_depth = self._node_count, self._max_depth, depth
            value = self._compose_node(event, depth)
            self._anchors[name] = _Anchor(
                value, self._node_count - start_count, self._max_depth - depth
            )
            self._max_depth = max(outer_max_depth, self._max_depth)
            return value
        if name not in self._anchors:
            raise self._make_error(event, f"*{name} names no anchor; {QUOTE_HINT}")
        value, size, height = self._anchors[name]
        self._node_count += size
        self._aliased_node_count += size
        if self._aliased_node_count > MAX_ALIAS_NODES:
            raise self._make_error(event, f"aliases expand to more than {MAX_ALIAS_NODES:,} values")
        self._record_depth(event, depth + height)
        return value

    def _construct_tagged_scalar(self, event: Any) -> object:
        if event.tag in ("!", f"{_TAG_PREFIX}str"):
            return event.value
        if event.tag != f"{_TAG_PREFIX}binary":
            raise self._make_error(event, f"the tag {event.tag!r} is not supported")
        try:
            return base64.b64decode("".join(event.value.split()), validate=True)
        except ValueError:
            raise self._make_error(event, "a !!binary value must be base64") from None

    def _compose_mapping(self, depth: int) -> LocatedDict:
        items = LocatedDict()
        lines = items.lines
        while type(event := self._next_event()) is not yaml.MappingEndEvent:
            line = event.start_mark.line + 1
            if type(event) is not yaml.ScalarEvent:
                raise self._make_error(event, f"a key must be a plain name; {QUOTE_HINT}")
            key = event.value
            value = self._compose_node(self._next_event(), depth)
            if key in lines:
                message = f"key {key!r} is given twice, on lines {lines[key]} and {line}"
                self._problems.append(Problem(Location(self._file, line), message))
            else:
                items[key] = value
                lines[key] = line
        if "<<" in items:
            self._apply_merge_key(items, event)
        return items

    def _apply_merge_key(self, items: LocatedDict, event: Any) -> None:
        """Insert the merged entries at the position of `<<`, as the order of ports matters."""
        original_items = items.copy()
        items.clear()
        for key, value in original_items.items():
            if key != "<<":
                items[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, LocatedDict):
                    raise self._make_error(event, "'<<' takes a mapping or a list of mappings")
                for name in source:
                    items.setdefault(name, source[name])
                    items.lines.setdefault(name, source.lines[name])
        del items.lines["<<"]


def parse_yaml(content: bytes, file: str, problems: list[Problem]) -> list[object]:
    """Return the documents in `content`, or none after adding a syntax error to `problems`."""
    try:
        return list(_Composer(content, file, problems).iter_documents())
    except DefinitionError as error:
        problems.extend(error.problems)
    except yaml.MarkedYAMLError as error:
        problems.append(_describe_syntax_error(error, content, file))
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        problems.append(
            Problem(Location(file, line), f"{error.reason}; save the file as UTF-8 text")
        )
    return []


def _describe_syntax_error(error: yaml.MarkedYAMLError, content: bytes, file: str) -> Problem:
    line = error.problem_mark.line if error.problem_mark else 0
    text = b"".join(content.splitlines()[line : line + 1])
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != line:
        message += f" {error.context} that starts on line {error.context_mark.line + 1}"
    if "nesting depth" in message:  # libyaml's scanner looks ahead, and may reach its limit first.
        message = _NESTING_MESSAGE
    elif b"\t" in text[: len(text) - len(text.lstrip())]:
        message += "; indent with spaces, not tabs"
    elif b"[" in text or b"*" in text:
        message += f"; {QUOTE_HINT}"
    elif "mapping values" in message:
        message += "; check the indentation, and quote text that contains ': '"
    return Problem(Location(file, line + 1), message)
