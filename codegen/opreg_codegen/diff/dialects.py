"""Comparison of the declarations of two dialects: enums, attributes, types and interfaces."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from opreg.define.source_formats import (
    NATIVE_SOURCE,
    are_defaults_different,
    are_types_different,
    get_comparable_aspects,
    get_source,
    have_same_format,
)
from opreg.model.attrs import Attr
from opreg.model.declared import EnumCase, EnumSpec, ParametricSpec
from opreg.model.dialect import (
    CORE,
    DECLARATION_SECTIONS,
    Declaration,
    DialectSpec,
    InterfaceSpec,
    Method,
)
from opreg.support.messages import truncate_repr
from opreg_codegen.diff.difference import Difference
from opreg_codegen.diff.locations import locate_dialect_item

type _Member = EnumCase | Attr | Method


class _Property(NamedTuple):
    """One property with its value on both sides. None means that a side lacks the item."""

    path: tuple[str, ...]
    """The keys that lead to it from its declaration, or from the dialect."""
    label: str
    left: object
    right: object


def pair_dialects(
    lefts: Mapping[str, DialectSpec], rights: Mapping[str, DialectSpec]
) -> list[tuple[DialectSpec, DialectSpec]]:
    """Return the pairs of dialects to compare. Two that both have a namesake are not a pair."""
    return [
        (left, right)
        for left in lefts.values()
        for right in rights.values()
        if left.name == right.name or left.name not in rights or right.name not in lefts
        if _are_related(left, right)
    ]


def _are_related(left: DialectSpec, right: DialectSpec) -> bool:
    """Match by name or by a common declaration, as a file of interfaces names no dialect."""
    left_names, right_names = ({d.name for d in side.declarations} for side in (left, right))
    is_match = left.name == right.name or bool(left_names & right_names)
    return is_match and not (left.is_bare and right.is_bare)


def compare_dialects(left: DialectSpec, right: DialectSpec) -> Iterator[Difference]:
    """Yield every difference in the comparable aspects. Of two versions, `left` is the older."""
    for owner_path, item in _iter_properties(left, right):
        if item.left == item.right:
            continue
        if item.left is None or item.right is None:
            kind = "declaration_missing"
            message = f"{item.label} is {'missing' if item.right is None else 'not here, but is'}"
            # A new case or declaration is compatible. A new method or parameter must be supplied.
            is_breaking = item.right is None or item.label.startswith(("method", "parameter"))
        else:
            kind, is_breaking = "declaration", True
            message = f"{item.label} is {truncate_repr(item.left)}, but {truncate_repr(item.right)}"
        section, name = owner_path or ("", left.name)
        left_at, right_at = (
            locate_dialect_item(side, *owner_path, *item.path) for side in (left, right)
        )
        values = (item.left, item.right)
        yield Difference(
            name, kind, section, item.label, *values, message, left_at, right_at, is_breaking
        )


def _iter_properties(
    left: DialectSpec, right: DialectSpec
) -> Iterator[tuple[tuple[str, ...], _Property]]:
    """Yield each property with the section and name of its declaration, or () for the dialect."""
    aspects = get_comparable_aspects(left, right)
    if left.name == right.name:
        yield from (((), item) for item in _iter_dialect_properties(left, right, aspects))
    for section, noun in DECLARATION_SECTIONS.items():
        old, new = ({d.name: d for d in getattr(side, section)} for side in (left, right))
        for name in old | new:
            if name in old and name in new:
                for item in _iter_declaration_properties(old[name], new[name], aspects):
                    yield (section, name), item
                continue
            # A file in another format may hold only a part of its dialect.
            lacking_side = right if name in old else left
            if have_same_format(left, right) or get_source(lacking_side) == NATIVE_SOURCE:
                yield (section, name), _make_presence_property((), noun, name, old, new)


def _make_presence_property(
    path: tuple[str, ...], noun: str, name: str, old: Container[str], new: Container[str]
) -> _Property:
    values = (name if name in names else None for names in (old, new))
    return _Property(path, f"{noun} {name}", *values)


def _iter_dialect_properties(
    left: DialectSpec, right: DialectSpec, aspects: Container[str]
) -> Iterator[_Property]:
    if "depends" in aspects:
        old, new = ([d.name for d in side.depends if d.name != CORE] for side in (left, right))
        for name in dict.fromkeys(old + new):
            yield _make_presence_property(("depends",), "the dependency on", name, old, new)
    if "materializer" in aspects:
        values = (bool(side.materializer) or None for side in (left, right))
        yield _Property(("materializer",), "the materializer", *values)


def _iter_declaration_properties(
    left: Declaration, right: Declaration, aspects: Container[str]
) -> Iterator[_Property]:
    if "syntax" in aspects and not (
        isinstance(left, InterfaceSpec) or isinstance(right, InterfaceSpec)
    ):
        yield _Property(("mnemonic",), "the mnemonic", left.mnemonic, right.mnemonic)
        formats = (" ".join(text.split()) for text in (left.format, right.format))
        yield _Property(("format",), "the format", *formats)
    key = "parameters" if isinstance(left, ParametricSpec) else "methods"
    if isinstance(left, EnumSpec) and isinstance(right, EnumSpec):
        key = "cases"
        yield _Property(("flags",), "being a set of flags", left.flags, right.flags)
    old, new = ({member.name: member for member in getattr(side, key)} for side in (left, right))
    if key == "parameters":
        orders = (tuple(name for name in a if name in b) for a, b in ((old, new), (new, old)))
        yield _Property((key,), "the order of the parameters", *orders)
    for name in old | new:
        yield _make_presence_property((key, name), key.removesuffix("s"), name, old, new)
        if name in old and name in new:
            for label, *values in _iter_member_values(old[name], new[name], aspects):
                yield _Property((key, name), f"the {label} of {name}", *values)


def _iter_member_values(
    left: _Member, right: _Member, aspects: Container[str]
) -> Iterator[tuple[str, object, object]]:
    if isinstance(left, EnumCase) and isinstance(right, EnumCase):
        yield "value", left.value, right.value
        if "syntax" in aspects:
            yield "spelling", left.spelling, right.spelling
    elif isinstance(left, Attr) and isinstance(right, Attr):
        if are_types_different(left, right, aspects):
            yield "type", left.type, right.type
        if are_defaults_different(left, right, aspects):
            yield "default", left.default, right.default
    elif isinstance(left, Method) and isinstance(right, Method):
        old, new = dict(left.arguments), dict(right.arguments)
        yield "arguments", tuple(old), tuple(new)
        if "method_types" in aspects:
            yield "argument types", tuple(old.values()), tuple(new.values())
            yield "result", left.returns, right.returns
