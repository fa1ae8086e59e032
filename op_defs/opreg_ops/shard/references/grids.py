"""The ops that query a grid and the position of the current device in it."""

from collections.abc import Sequence

import numpy as np

import opreg
from opreg.numerics.storage import NDArray
from opreg.sharding.grid import Grid, get_grid_and_communicator
from opreg_ops import shard


def make_index_values(numbers: Sequence[int], axes: Sequence[int] = ()) -> list[NDArray]:
    """Return the `numbers` at `axes`, or all of them, as index values."""
    return [np.array(numbers[axis], np.int64) for axis in axes or range(len(numbers))]


def grid_shape(*, grid: opreg.Symbol, axes: Sequence[int]) -> list[NDArray]:
    is_static = bool(axes) and all(grid.shape[axis] for axis in axes)
    return make_index_values(grid.shape if is_static else Grid.from_symbol(grid).shape, axes)


def fold_grid_shape(
    node: shard.GridShape, constants: Sequence[NDArray | None]
) -> list[NDArray | opreg.Value] | None:
    shape = node.grid.shape
    axes = node.axes or range(len(shape))
    dynamic_axes = [axis for axis in axes if shape[axis] is None]
    if len(dynamic_axes) == len(axes):
        return None
    dynamic_sizes = iter(
        shard.grid_shape(grid=node.grid, axes=dynamic_axes) if dynamic_axes else ()
    )
    return [
        np.array(shape[axis], np.int64) if shape[axis] else next(dynamic_sizes) for axis in axes
    ]


def process_multi_index(*, grid: opreg.Symbol, axes: Sequence[int]) -> list[NDArray]:
    devices, communicator = get_grid_and_communicator(grid)
    return make_index_values(devices.get_coordinates(communicator.rank), axes)


def process_linear_index(*, grid: opreg.Symbol) -> NDArray:
    return np.array(get_grid_and_communicator(grid)[1].rank, np.int64)


def neighbors_linear_indices(
    device: Sequence[NDArray], *, grid: opreg.Symbol, split_axes: tuple[int, ...]
) -> list[NDArray]:
    devices = Grid.from_symbol(grid)
    neighbors = devices.get_neighbors(devices.get_rank(list(map(int, device))), split_axes)
    return make_index_values([-1 if rank is None else rank for rank in neighbors])
