"""The sizes at which kernels change path, and which dims take them together."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from opreg.testing.cases.space import Dimension
from opreg.testing.cases.targets import SizeBound

THRESHOLDS = tuple(2**exponent for exponent in range(5, 18))
"""32 to 131,072: the sizes of warps, blocks, tiles and shared memory, and the limits of grids."""
MAX_LARGE_SIZE = 2 * 8192 - 1
"""Above this, a size is very large."""
_ESSENTIAL_THRESHOLDS = (128, 1024, 8192, 65_536)


class Step(NamedTuple):
    """One size of one dim. Of the steps of an op with many dims, the higher tiers are left out."""

    bound: SizeBound
    tier: int


def bound_from(dimension: Dimension, size: int) -> SizeBound:
    """Return the bound for `size`, or the nearest greater one that the contract allows."""
    return SizeBound(dimension, size, 2 * size)


def iter_steps(dimension: Dimension) -> Iterator[Step]:
    """Yield the sizes of one dim: at each threshold, just past it, and between two of them."""
    offset = 0 if dimension.is_primary else 2
    for threshold in THRESHOLDS:
        is_essential = threshold in _ESSENTIAL_THRESHOLDS
        yield Step(bound_from(dimension, threshold + 1), 0 if is_essential else 1 + offset)
        if threshold != 16_384:
            yield Step(SizeBound(dimension, threshold, threshold), 2 + offset)
        if threshold <= 8192:
            # Vectorized paths take multiples of 8 or 16, which need not fill the last tile.
            yield Step(bound_from(dimension, threshold + threshold // 4 + 8), 3 + offset)
            yield Step(bound_from(dimension, threshold + threshold // 2), 3 + offset)


class Tile(NamedTuple):
    """Sizes for several dims together."""

    bounds: tuple[SizeBound, ...]
    tier: int
    crosses_modes: bool = False


def _make_tile(
    dimensions: Sequence[Dimension], sizes: Sequence[int], tier: int, crosses_modes: bool = False
) -> Tile:
    return Tile(tuple(map(bound_from, dimensions, sizes)), tier, crosses_modes)


def iter_tiles(dimensions: Sequence[Dimension]) -> Iterator[Tile]:
    """Yield sizes that take two or three dims past a tile, with a ragged last tile and without.

    Dims that no input has together, such as M and N of a matrix product or the query and key
    lengths of attention, span the grid of a kernel. They get the most cases.
    """
    for pair in combinations(dimensions, 2):
        shared_ports = {*pair[0].ports} & {*pair[1].ports}
        is_grid = not shared_ports or len(dimensions) == 2
        tier = 2 * sum(not dimension.is_primary for dimension in pair)
        yield _make_tile(pair, (131, 261), tier if is_grid else tier + 1, is_grid)
        if not is_grid:
            continue
        yield _make_tile(pair, (261, 131), tier, True)
        yield _make_tile(pair, (193, 193), tier, True)
        yield _make_tile(pair, (256, 128), tier + 1)
        yield _make_tile(pair, (1, 300), tier + 1, True)
        yield _make_tile(pair, (300, 1), tier + 1)
        yield _make_tile(pair, (515, 1030), tier + 2)
        for third in dimensions:
            if third not in pair and all({*third.ports} & {*d.ports} for d in pair):
                yield _make_tile((*pair, third), (131, 150, 67), tier + 1)
                yield _make_tile((*pair, third), (67, 40, 136), tier + 2)
    if 3 <= len(primary := [d for d in dimensions if d.is_primary]) <= 4:
        sizes = (35, 67, 133) if len(primary) == 3 else (9, 17, 19, 35)
        yield _make_tile(primary, sizes, 1)
        yield _make_tile(primary, sizes[::-1], 1)
