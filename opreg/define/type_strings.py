"""Parsing and normalization of port types, dtype sets and rules."""

import ast
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from opreg.define.yaml_parser import QUOTE_HINT
from opreg.model.dtypes import NAMED_SETS, find_dtype, format_unknown_dtype, make_dtype_set
from opreg.model.syntax import parse_expression

type DTypeSets = Mapping[str, tuple[str, ...]]

TYPE_NAME = re.compile(r"[A-Za-z_][\w.]*")
"""A name in the text of a type, with or without its dialect."""

# Most rules are already in the normal spelling, and `ast.unparse` is slow.
_TERM = r"(?:[A-Za-z_]\w*(?:\([A-Za-z_]\w*\))?|0|[1-9]\d*)"
_CHAIN = rf"\*?{_TERM}(?: (?:[-+*%<>]|//|[=!<>]=) {_TERM})*"
_NORMAL_RULE = re.compile(rf"{_CHAIN}|\[(?:{_CHAIN}(?:, {_CHAIN})*)?\]", re.ASCII)


@lru_cache(maxsize=4096)
def normalize_rule(text: str) -> str:
    """Return the canonical spelling of a rule, so that spacing does not affect spec equality."""
    try:
        tree = parse_expression(text)
    except ValueError as error:
        if sum(map(text.count, "([")) != sum(map(text.count, ")]")):
            raise ValueError(f"{error}; {QUOTE_HINT}") from None
        raise
    if _NORMAL_RULE.fullmatch(text):
        return text
    text = ast.unparse(tree)
    for node in ast.walk(tree) if " for " in text else ():
        match node:
            case ast.Call(args=[ast.GeneratorExp() as generator]):  # Its parentheses are doubled.
                text = text.replace(f"({ast.unparse(generator)})", ast.unparse(generator))
    return text


@lru_cache(maxsize=4096)
def split_type(text: str) -> tuple[tuple[str, ...], str | None]:
    """Split "(a | b)[N]" into its dtype names and its shape; either may be absent."""
    dtypes, bracket, rest = text.partition("[")
    dtypes = dtypes.strip()
    if dtypes.startswith("(") and dtypes.endswith(")"):
        dtypes = dtypes[1:-1]
    words = tuple(word.strip() for word in dtypes.split("|")) if dtypes else ()
    return words, normalize_shape(bracket + rest) if bracket else None


def normalize_shape(text: str) -> str:
    """Return the canonical spelling of a shape rule, or raise ValueError if it is not a list."""
    shape = normalize_rule(text)
    if not isinstance(parse_expression(shape), ast.List):
        raise ValueError(f"a shape is a list of dims in brackets, such as [*B, N]; got {text!r}")
    return shape


def parse_dtypes(
    words: Iterable[str], sets: DTypeSets, suggestions: Iterable[str] = ()
) -> tuple[str, ...]:
    """Return the union of the dtypes and named sets in `words`, or raise ValueError.

    `suggestions` are further candidates for the error about an unknown name.
    """
    dtypes: list[str] = []
    for text in words:
        for word in map(str.strip, text.split("|")) if "|" in text else (text,):
            members = sets.get(word) or NAMED_SETS.get(word)
            if members is not None:
                dtypes += members
            elif (dtype := find_dtype(word)) is not None:
                dtypes.append(dtype)
            elif "promote(" in word:
                raise ValueError(f"declare {word} under 'types', and use its name here")
            else:
                raise ValueError(format_unknown_dtype(word, [*suggestions, *sets, *NAMED_SETS]))
    if not dtypes:
        raise ValueError("the set of dtypes is empty")
    return make_dtype_set(dtypes)
