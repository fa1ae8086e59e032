"""Segments: the split of a flat list of operands, results or regions among an op's ports."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opreg.model.spec import Port, Region
from opreg.support.messages import format_count

type Segment = int | slice | None
"""The index of a port's item, a slice for a dynamic port, or None for an absent one."""


class Section(NamedTuple):
    """One of the three flat lists of a node in IR text."""

    spec_field: str
    noun: str
    size_attribute: str
    """The attribute that has the number of items of each port."""


OPERANDS = Section("inputs", "operand", "operandSegmentSizes")
RESULTS = Section("outputs", "result", "resultSegmentSizes")
REGIONS = Section("regions", "region", "regionSegmentSizes")
SECTIONS = (OPERANDS, RESULTS, REGIONS)
SIZE_ATTRIBUTES = tuple(section.size_attribute for section in SECTIONS)


def needs_segment_sizes(ports: Sequence[Port | Region]) -> bool:
    """Return whether the number of items alone leaves the segments ambiguous."""
    return sum([port.kind != "required" for port in ports]) > 1


def compute_segments(
    section: Section, ports: Sequence[Port | Region], count: int, sizes: Sequence[int] | None
) -> list[Segment]:
    """Return each port's segment of `count` items. Raise ValueError if they cannot be split."""
    name = section.size_attribute
    if sizes is None:
        sizes = _infer_sizes(section, ports, count)
    if len(sizes) != len(ports):
        raise ValueError(f"{name} must have {format_count(len(ports), 'count')}, one for each port")
    if sum(sizes) != count:
        actual = format_count(count, section.noun)
        raise ValueError(f"{name} adds up to {sum(sizes)}, but there are {actual}")
    segments: list[Segment] = []
    start = 0
    for port, size in zip(ports, sizes, strict=True):
        if size < (port.kind == "required") or (size > 1 and port.kind != "dynamic"):
            raise ValueError(f"{name} has {size} for {port.name!r}, which is {port.kind}")
        if port.kind == "dynamic":
            segments.append(slice(start, start + size))
        else:
            segments.append(start if size else None)
        start += size
    return segments


def _infer_sizes(section: Section, ports: Sequence[Port | Region], count: int) -> list[int]:
    if needs_segment_sizes(ports):
        raise ValueError(
            f"it needs {section.size_attribute} = array<i32: ...>, with the count for each port"
        )
    minimum = sum(port.kind == "required" for port in ports)
    maximum = minimum + sum({"optional": 1, "dynamic": count}.get(port.kind, 0) for port in ports)
    if count < minimum < maximum:
        raise ValueError(f"it has {minimum} or more {section.noun}s, got {count}")
    if not minimum <= count <= maximum:
        raise ValueError(f"it has {format_count(maximum, section.noun)}, got {count}")
    return [1 if port.kind == "required" else count - minimum for port in ports]


def split_into_groups(items: tuple[object, ...], segments: Sequence[Segment]) -> tuple[Any, ...]:
    """Return the item, tuple of items or None of each port."""
    return tuple([None if segment is None else items[segment] for segment in segments])
