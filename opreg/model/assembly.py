"""Assembly formats, from which the printer and parser of a type or attribute are derived."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from opreg.model.attrs import Attr
from opreg.support.messages import format_unknown_name, truncate_repr

IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_$.]*"
"""The pattern of an identifier in IR text."""

_TOKEN = re.compile(r"\s*(`[^`]*`|\$\w+|params|struct\s*\([^()]*\)|\)\s*\?|[(^]|\S+)")
_LITERAL = re.compile(rf"{IDENTIFIER}|->|[<>()\[\],:=*+?| ]|", re.ASCII)
_CLOSING_BRACKETS = {"<": ">", "(": ")", "[": "]"}


class FormatElement(NamedTuple):
    """One element of an assembly format.

    Attributes:
        kind: A "group" is optional. An "anchor" (`^`) exists only while its group is parsed.
        text: The literal, the parameter's name, or the name of a group's anchor parameter.
        parts: The elements of a struct or group.
    """

    kind: Literal["literal", "parameter", "struct", "group", "anchor"]
    text: str = ""
    parts: tuple[FormatElement, ...] = ()


def get_default_format(parameters: Sequence[Attr]) -> str:
    """Return the format of a declaration that does not state one."""
    if not parameters:
        return ""
    is_positional = all(parameter.required for parameter in parameters)
    return "`<` params `>`" if is_positional else "`<` struct(params) `>`"


@lru_cache(maxsize=256)
def parse_format(format: str, parameters: tuple[Attr, ...]) -> tuple[FormatElement, ...]:
    """Parse an assembly format. Raise ValueError if it is malformed or ambiguous."""
    by_name = {parameter.name: parameter for parameter in parameters}
    tokens = iter(_TOKEN.findall(format.strip()))
    elements = tuple(_parse_elements(tokens, by_name, in_group=False))
    all_elements = list(_walk_elements(elements))
    names = [element.text for element in all_elements if element.kind == "parameter"]
    for name in by_name:
        if names.count(name) != 1:
            raise ValueError(f"it must have ${name} once, not {names.count(name)} times")
    for element in elements:
        parameter = by_name[element.text] if element.kind == "parameter" else None
        if parameter is not None and parameter.default is None and not parameter.required:
            raise ValueError(
                f"${parameter.name} may be absent, so put it in a struct or in (...^)?"
            )
    _check_groups(elements)
    _check_brackets([element.text for element in all_elements if element.kind == "literal"])
    return elements


def is_bare_list(elements: Sequence[FormatElement], index: int) -> bool:
    """Return whether a closing bracket follows `index`, so a list there needs no brackets."""
    return any(
        element.kind == "literal" and element.text in _CLOSING_BRACKETS.values()
        for element in elements[index + 1 : index + 2]
    )


def _walk_elements(elements: Sequence[FormatElement]) -> Iterator[FormatElement]:
    for element in elements:
        yield element
        yield from _walk_elements(element.parts)


def _check_groups(elements: Sequence[FormatElement]) -> None:
    """Check that the first literal of each group is enough to detect the group's presence."""
    for index, group in enumerate(elements):
        for successor in elements[index + 1 :] if group.kind == "group" else ():
            first = successor.parts[0] if successor.kind == "group" else successor
            is_word = first.kind != "literal" and re.match(IDENTIFIER, group.parts[0].text)
            if first == group.parts[0] or (is_word and first.kind == "struct"):
                raise ValueError(f"`{group.parts[0].text}` starts a group, and can also follow it")
            if successor.kind != "group" and first.text.strip():
                break


def _check_brackets(literals: list[str]) -> None:
    """Check that brackets are balanced, because MLIR finds the end of an attribute by them."""
    stack: list[str] = []
    for literal in literals:
        if literal in _CLOSING_BRACKETS:
            stack.append(_CLOSING_BRACKETS[literal])
        elif literal in _CLOSING_BRACKETS.values() and (not stack or stack.pop() != literal):
            raise ValueError(f"`{literal}` closes no bracket")
    if stack:
        raise ValueError(f"`{stack[-1]}` is missing")


def _parse_parameter(token: str, parameters: Mapping[str, Attr]) -> FormatElement:
    if token.removeprefix("$") not in parameters or not token.startswith("$"):
        raise ValueError(
            format_unknown_name("parameter", token, [f"${name}" for name in parameters])
        )
    return FormatElement("parameter", token[1:])


def _parse_elements(
    tokens: Iterator[str], parameters: Mapping[str, Attr], in_group: bool
) -> Iterator[FormatElement]:
    for token in tokens:
        if token[0] == "`" and _LITERAL.fullmatch(token[1:-1]) and token[1:].endswith("`"):
            yield FormatElement("literal", token[1:-1])
        elif token[0] == "`":
            raise ValueError(
                f"the literal {token} must be an identifier, `->` or one of <>()[],:=*+?|"
            )
        elif token[0] == "$":
            yield _parse_parameter(token, parameters)
        elif token == "params":
            for index, name in enumerate(parameters):
                if index:
                    yield FormatElement("literal", ",")
                yield FormatElement("parameter", name)
        elif token.startswith("struct") and token.endswith(")"):
            words = [word.strip() for word in token[token.index("(") + 1 : -1].split(",")]
            words = [f"${name}" for name in parameters] if words == ["params"] else words
            yield FormatElement(
                "struct", "", tuple(_parse_parameter(word, parameters) for word in words)
            )
        elif token == "(" and not in_group:
            yield _make_group(list(_parse_elements(tokens, parameters, in_group=True)), parameters)
        elif in_group and token == "^":
            yield FormatElement("anchor")
        elif in_group and token[0] == ")" and token[-1] == "?":
            return
        else:
            raise ValueError(
                f"unexpected {truncate_repr(token)}; a format has `literals`, $parameters, params, "
                "struct(...) and (...^)?"
            )
    if in_group:
        raise ValueError("a group must end with )?")


def _make_group(parts: list[FormatElement], parameters: Mapping[str, Attr]) -> FormatElement:
    kinds = [part.kind for part in parts]
    anchor = parts[kinds.index("anchor") - 1] if kinds.count("anchor") == 1 else None
    if anchor is None or anchor.kind != "parameter" or kinds.count("parameter") != 1:
        raise ValueError("a group has one parameter, marked with ^")
    if kinds[0] != "literal" or not parts[0].text.strip() or "struct" in kinds:
        raise ValueError("a group starts with a literal, and holds no struct")
    if parameters[anchor.text].required:
        raise ValueError(f"${anchor.text} is in a group, so it needs a default")
    return FormatElement(
        "group", anchor.text, tuple(part for part in parts if part.kind != "anchor")
    )
