"""Finds the arrays that have elements in common."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opreg.device.arrays import Arrays, MemoryLayout

# The exact test is NP-complete. Past this many candidate solutions, assume an overlap.
_MAX_OVERLAP_WORK = 100_000


class _ByteRange(NamedTuple):
    start: int
    stop: int
    array_index: int
    layout: MemoryLayout


def find_overlaps(
    family: Arrays, arrays: Sequence[Any], written_count: int
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs, lower index first, of `arrays` that have an element in common.

    Only pairs with one of the first `written_count` arrays are tested. Views that interleave, such
    as `x[::2]` and `x[1::2]`, do not overlap.
    """
    ranges = []
    without_layout: dict[object, list[int]] = {}
    for index, array in enumerate(arrays):
        if 0 in array.shape:
            continue
        if (layout := family.get_layout(array)) is not None:
            ranges.append(_get_byte_range(index, layout))
        else:
            memory = family.memory(array)
            without_layout.setdefault((id(array),) if memory is None else memory, []).append(index)
    for indices in without_layout.values():
        yield from (pair for pair in combinations(indices, 2) if pair[0] < written_count)
    open_ranges: list[_ByteRange] = []
    for current in sorted(ranges):
        open_ranges = [earlier for earlier in open_ranges if earlier.stop > current.start]
        for earlier in open_ranges:
            first, second = sorted((earlier.array_index, current.array_index))
            if first < written_count and _have_common_element(earlier.layout, current.layout):
                yield first, second
        open_ranges.append(current)


def _get_byte_range(index: int, layout: MemoryLayout) -> _ByteRange:
    spans = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    start = layout.address + sum(span for span in spans if span < 0)
    stop = layout.address + sum(span for span in spans if span > 0) + layout.item_size
    return _ByteRange(start, stop, index, layout)


def _have_common_element(first: MemoryLayout, second: MemoryLayout) -> bool:
    # NumPy's solver reads only addresses and strides, so it also works for device memory.
    views = [
        np.asarray(
            SimpleNamespace(
                __array_interface__={
                    "version": 3,
                    "data": (layout.address, True),
                    "shape": layout.shape,
                    "strides": layout.strides,
                    "typestr": f"|V{layout.item_size}",
                }
            )
        )
        for layout in (first, second)
    ]
    try:
        return np.shares_memory(views[0], views[1], max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True
