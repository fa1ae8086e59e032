"""Random shardings, and a reference implementation that shares no code with opreg's."""

from math import prod

import numpy as np
from hypothesis import strategies as st

from opreg.sharding import Sharding

grids = st.sampled_from([(2,), (3,), (4,), (2, 2), (1, 2), (2, 3), (2, 2, 2), (2, 2, 2)])


@st.composite
def draw_shardings(draw, grid, shape, kinds=("plain", "plain", "offsets", "halos")):
    split_axes = [[] for _ in shape]
    for axis in draw(st.permutations(range(len(grid)))) if shape else ():
        if (dim := draw(st.sampled_from([*range(len(shape))] * 2 + [None]))) is not None:
            split_axes[dim].append(axis)
    kind, offsets, halos = draw(st.sampled_from(kinds)), [], []
    for axes, size in zip(split_axes, shape, strict=True):
        if axes and kind == "offsets":
            inner = [draw(st.integers(0, size)) for _ in range(prod(grid[a] for a in axes) - 1)]
            offsets += [0, *sorted(inner), size]
        if axes and kind == "halos":
            halos += [draw(st.integers(0, 2)), draw(st.integers(0, 2))]
    return Sharding(grid, split_axes, offsets=offsets, halos=halos)


def compute_expected_shards(array, sharding):
    """Return the shard of each rank."""
    grid, shards = sharding.grid.shape, []
    for device in np.ndindex(grid):
        part, offsets, halos = array, list(sharding.offsets), list(sharding.halos)
        for dim, axes in enumerate(sharding.split_axes):
            if not axes:
                continue
            sizes = [grid[axis] for axis in axes]
            position, count = np.ravel_multi_index([device[a] for a in axes], sizes), prod(sizes)
            # NumPy gives the extra elements to the first shards, and MLIR to the last.
            lengths = [len(piece) for piece in np.array_split(range(array.shape[dim]), count)][::-1]
            bounds, offsets = offsets[: count + 1] or np.cumsum([0, *lengths]), offsets[count + 1 :]
            (before, after), halos = halos[:2] or (0, 0), halos[2:]
            part = np.pad(part, [(before, after) if d == dim else (0, 0) for d in range(part.ndim)])
            part = part.take(range(bounds[position], bounds[position + 1] + before + after), dim)
        shards.append(part)
    return shards


def make_arange(*shape, dtype="int32"):
    return np.arange(1, prod(shape) + 1, dtype=dtype).reshape(shape)


def assert_arrays_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def get_collective_names(graph):
    """Return the names of the graph's ops that move data between ranks."""
    return [node.spec.name for node in graph.block.walk() if node.spec.effect == "collective"]
