"""The numbering of ranks on a process grid, and its groups."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple, Self

from opreg.comm.communicator import Communicator, current_communicator
from opreg.comm.launchers import detect_launched_job
from opreg.comm.spawn import communicator
from opreg.model.ir_types import Symbol
from opreg.model.tensor_type import format_shape
from opreg.support.errors import CallError, CommError
from opreg.support.messages import format_count


class Grid(NamedTuple):
    """A process grid with static sizes. Ranks are numbered in row-major order.

    The group of a rank along some axes is the ranks that differ from it only on those axes. A
    member's position is its row-major index over them.
    """

    shape: tuple[int, ...]

    @classmethod
    def from_symbol(cls, symbol: Symbol) -> Self:
        """Return the grid of a `shard.grid`. The job's world size determines a dynamic size."""
        shape = symbol.shape
        if None not in shape:
            return cls(shape)
        if shape.count(None) > 1 or not (current_communicator.get() or detect_launched_job()):
            raise CallError(
                f"the sizes of the grid {symbol}, {format_shape(shape)}, are not known: "
                "one can be dynamic, and only inside a job"
            )
        world_size = communicator().world_size
        dynamic_size = max(world_size // prod(filter(None, shape)), 1)
        grid = cls(tuple(size or dynamic_size for size in shape))
        _check_world_size(symbol, grid, world_size)
        return grid

    @property
    def size(self) -> int:
        return prod(self.shape)

    def get_group_size(self, axes: Sequence[int]) -> int:
        return prod([self.shape[axis] for axis in axes])

    def get_coordinates(self, rank: int) -> tuple[int, ...]:
        coordinates = []
        for size in reversed(self.shape):
            rank, coordinate = divmod(rank, size)
            coordinates.append(coordinate)
        return tuple(reversed(coordinates))

    def linearize_coordinates(self, coordinates: Sequence[int], axes: Sequence[int]) -> int:
        """Return the position of the rank that has `coordinates` on `axes`."""
        position = 0
        for coordinate, axis in zip(coordinates, axes, strict=True):
            if not 0 <= coordinate < self.shape[axis]:
                raise CallError(
                    f"the coordinate {coordinate} is outside grid axis {axis}, "
                    f"of size {self.shape[axis]}"
                )
            position = position * self.shape[axis] + coordinate
        return position

    def get_rank(self, coordinates: Sequence[int]) -> int:
        return self.linearize_coordinates(coordinates, range(len(self.shape)))

    def get_position(self, rank: int, axes: Sequence[int]) -> int:
        """Return the position of `rank` in its group along `axes`."""
        coordinates = self.get_coordinates(rank)
        return self.linearize_coordinates([coordinates[axis] for axis in axes], axes)

    def get_group(self, rank: int, axes: tuple[int, ...]) -> tuple[int, ...]:
        """Return the group of `rank` along `axes`, by position."""
        return _compute_group(self, rank, axes)

    def get_neighbors(self, rank: int, axes: tuple[int, ...]) -> tuple[int | None, int | None]:
        """Return the ranks at the previous and the next position, or None at a boundary."""
        padded = (None, *self.get_group(rank, axes), None)
        index = padded.index(rank)
        return padded[index - 1], padded[index + 1]


@lru_cache(maxsize=4096)
def _compute_group(grid: Grid, rank: int, axes: tuple[int, ...]) -> tuple[int, ...]:
    origin = dict(enumerate(grid.get_coordinates(rank)))
    indices = product(*(range(grid.shape[axis]) for axis in axes))
    members = (origin | dict(zip(axes, index, strict=True)) for index in indices)
    return tuple(grid.get_rank(list(member.values())) for member in members)


def get_grid_and_communicator(symbol: Symbol) -> tuple[Grid, Communicator]:
    """Return the grid and this rank's communicator. Raise CommError if their sizes differ."""
    current, grid = communicator(), Grid.from_symbol(symbol)
    _check_world_size(symbol, grid, current.world_size)
    return grid, current


def _check_world_size(symbol: Symbol, grid: Grid, world_size: int) -> None:
    if grid.size != world_size:
        raise CommError(
            f"the grid {symbol} is {format_shape(symbol.shape)}, "
            f"but the job has {format_count(world_size, 'rank')}"
        )
