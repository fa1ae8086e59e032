"""The aspects of a contract that a source format can express, and comparisons limited to them."""

from __future__ import annotations

import struct
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import NamedTuple

from opreg.model.attrs import Attr, parse_attr_type
from opreg.model.dialect import DialectSpec
from opreg.model.dtypes import DTYPES
from opreg.model.spec import Arity, OpSpec
from opreg.support.errors import Location

ASPECTS = frozenset(
    {
        "inputs",
        "outputs",
        "attrs",
        "regions",
        "port_names",  # Without it, ports and regions are matched by position alone.
        "ref_order",  # Without it, refs are matched by name, and the other outputs by position.
        "optional_outputs",
        "dtypes",
        "combinations",  # The allowed dtype combinations, from rows or type variables.
        "formats",
        "shapes",
        "values",
        "attr_order",
        "attr_types",
        "dtype_attrs",  # Without it, an int attr matches a dtype attr.
        "unions",  # Without it, an attr type matches any union that contains it.
        "required",  # Whether an attr is required.
        "defaults",
        "absent_defaults",  # Without it, a missing default matches any default.
        "float64",  # Without it, defaults are compared as float32.
        "limits",  # An attr's min, max and choices.
        "require",
        "targets",
        "effect",
        "traits",  # An op's traits, parents and interfaces.
        # The remaining aspects are of dialects. The parameters of a type count as attrs.
        "depends",
        "materializer",  # Whether the dialect has one.
        "syntax",  # Mnemonics, assembly formats and the spellings of enum cases.
        "method_types",  # The argument and result types of interface methods.
    }
)
"""The parts of a contract that a format may be unable to express."""


class Source(NamedTuple):
    """A format in which definitions are written.

    Attributes:
        name: The format's name, for messages and for recognising two files of one format.
        omitted_aspects: The members of `ASPECTS` that the format cannot express.
        is_prototype: Whether it declares everything that an op may ever take, as REG_OP does.
        is_implementation: Whether it lists what kernels take, which may be less than the prototype.
    """

    name: str
    omitted_aspects: frozenset[str] = frozenset()
    is_prototype: bool = False
    is_implementation: bool = False


NATIVE_SOURCE = Source("opreg")
"""YAML and the decorators, which can express every aspect."""


class Origin(Location):
    """The location of a definition, with its source format and its located data.

    `opreg diff` and `extends` compare an aspect only if both formats can express it, or if both
    definitions have the same format. A plain `Location` stands for opreg's own format.

    Example:
        ATTRS_ONLY = Source("TVM attrs", ASPECTS - {"attrs", "attr_types", "defaults"})
        data = LocatedDict()
        location = Origin.of(path, line, ATTRS_ONLY, data)
    """

    source: Source
    data: object
    comment: str
    argument_order: tuple[str, ...] = ()
    """The inputs and attrs that are passed by position, in a format that interleaves them."""
    unnamed_outputs: frozenset[str] = frozenset()
    """The outputs whose names the reader generated. They are matched by position."""

    @classmethod
    def of(
        cls, file: str, line: int, source: Source, data: object = None, comment: str = ""
    ) -> Origin:
        """Create the location of an op or a dialect.

        Args:
            file: The path of the file.
            line: The line on which the definition starts.
            source: The format of the file.
            data: The definition's `LocatedDict`, laid out as in YAML. Differences are reported at
                the lines of its entries.
            comment: The op's doc comment, verbatim.

        Returns:
            The location.
        """
        origin = cls(file, line)
        origin.source, origin.data, origin.comment = source, data, comment
        return origin


def get_source(spec: OpSpec | DialectSpec) -> Source:
    """Return the format that `spec` was read from."""
    return spec.location.source if isinstance(spec.location, Origin) else NATIVE_SOURCE


def get_unnamed_outputs(spec: OpSpec) -> frozenset[str]:
    """Return the outputs whose names the reader generated."""
    return spec.location.unnamed_outputs if isinstance(spec.location, Origin) else frozenset()


def have_same_format(left: OpSpec | DialectSpec, right: OpSpec | DialectSpec) -> bool:
    """Return whether two definitions were read from the same format."""
    return get_source(left).name == get_source(right).name


def get_comparable_aspects(
    left: OpSpec | DialectSpec, right: OpSpec | DialectSpec
) -> frozenset[str]:
    """Return the aspects in which two definitions can be compared.

    Within one format, an aspect that both omit has its default on both sides, so it is comparable.
    """
    left_source, right_source = get_source(left), get_source(right)
    omitted = left_source.omitted_aspects | right_source.omitted_aspects
    if left_source.name == right_source.name:
        omitted = (left_source.omitted_aspects ^ right_source.omitted_aspects) | (
            omitted & {"float64"}
        )
    return ASPECTS - omitted


def are_kinds_different(section: str, left: Arity, right: Arity, aspects: Container[str]) -> bool:
    """Return whether the arities of two ports or regions differ in the comparable `aspects`."""
    ignores_optional = section == "outputs" and "optional_outputs" not in aspects
    return left != right and not (ignores_optional and "dynamic" not in (left, right))


def get_exclusive_values(
    left: OpSpec, left_values: Sequence[str], right: OpSpec, right_values: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the dtypes or formats that only `left` takes, and those that only `right` takes.

    A prototype may take more than an implementation, so that excess is not included.
    """

    def subtract_values(
        spec: OpSpec, values: Sequence[str], other: OpSpec, other_values: Sequence[str]
    ) -> tuple[str, ...]:
        if get_source(spec).is_prototype and get_source(other).is_implementation:
            return ()
        return tuple(value for value in values if value not in other_values)

    return (
        subtract_values(left, left_values, right, right_values),
        subtract_values(right, right_values, left, left_values),
    )


def get_member_types(attr: Attr, aspects: Container[str]) -> set[str]:
    """Return the members of the attr's type, without distinctions outside `aspects`."""
    names = set(map(str, parse_attr_type(attr.type).members))
    if "unions" not in aspects:
        names = {name.replace(" | None]", "]") for name in names}
    return names if "dtype_attrs" in aspects else {name.replace("dtype", "int") for name in names}


def are_types_different(left: Attr, right: Attr, aspects: Container[str]) -> bool:
    """Return whether the types of two attrs differ in the comparable `aspects`."""
    left_types, right_types = get_member_types(left, aspects), get_member_types(right, aspects)
    if not any(attr.required or attr.default is not None for attr in (left, right)):
        # An optional attr without a default accepts None, whatever its type.
        left_types, right_types = left_types - {"None"}, right_types - {"None"}
    return (
        "attr_types" in aspects
        and left_types != right_types
        and ("unions" in aspects or left_types.isdisjoint(right_types))
    )


def are_defaults_different(left: Attr, right: Attr, aspects: Container[str]) -> bool:
    """Return whether the defaults of two attrs differ in the comparable `aspects`."""
    is_absence_comparable = "absent_defaults" in aspects and left.required == right.required
    if (left.default is None or right.default is None) and not is_absence_comparable:
        return False
    defaults = [_normalize_default(attr.default, attr, aspects) for attr in (left, right)]
    return "defaults" in aspects and defaults[0] != defaults[1]


def _normalize_default(value: object, attr: Attr, aspects: Container[str]) -> object:
    if isinstance(value, tuple):
        return tuple(_normalize_default(item, attr, aspects) for item in value)
    if isinstance(value, str) and "dtype" in attr.type and value in DTYPES:
        return DTYPES[value].code
    if value != value:
        return "nan"
    if isinstance(value, float) and "float64" not in aspects:
        with suppress(OverflowError):
            return struct.unpack("f", struct.pack("f", value))[0]
    return value
