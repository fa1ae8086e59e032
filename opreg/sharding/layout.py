"""Shardings: which block of a tensor each rank holds."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from math import prod
from typing import Any, NamedTuple, Self

from opreg.model.attrs import Attr
from opreg.model.ir_types import Frozen, Opaque, Symbol
from opreg.model.tensor_type import format_shape
from opreg.sharding.builtin_ops import BuiltinOp, get_sharding_type
from opreg.sharding.grid import Grid
from opreg.support.errors import CallError
from opreg.support.messages import format_count, truncate_repr


class DimSharding(NamedTuple):
    """The sharding of one dim. While a graph is verified, an offset or halo size may be None."""

    axes: tuple[int, ...] = ()
    """The grid axes that shard the dim, from major to minor."""
    offsets: tuple[Any, ...] = ()
    """The start of each shard and the end of the last one, or () for the default split."""
    halo: tuple[Any, ...] = (0, 0)
    """The halo sizes before and after a shard's interior."""

    def get_offsets(self, grid: Grid, size: int) -> tuple[int, ...]:
        """Return the explicit offsets, or those of the default split of `size`."""
        count = grid.get_group_size(self.axes)
        positions = range(count + 1)
        return self.offsets or tuple(get_default_offset(index, size, count) for index in positions)

    def get_shard_sizes(self, grid: Grid, size: int) -> list[int]:
        """Return the size of each shard, without halos."""
        return [stop - start for start, stop in pairwise(self.get_offsets(grid, size))]


REPLICATED = DimSharding()

type Layout = tuple[DimSharding, ...]
"""The sharding of each dim of a tensor."""


def is_sharded(layout: Layout) -> bool:
    return any(dim.axes for dim in layout)


def get_default_offset(position: Any, size: Any, count: int, maximum: Any = max) -> Any:
    """Return where a shard starts if the last `size % count` shards have one more element.

    With a matching `maximum`, `position` and `size` may also be indices of a graph.
    """
    quotient = size // count
    return position * quotient + maximum(position - count + (size - quotient * count), 0)


def parse_layout(
    grid: Symbol,
    split_axes: Sequence[tuple[int, ...]],
    offsets: Sequence[int | None] = (),
    halos: Sequence[int | None] = (),
) -> Layout:
    """Validate MLIR's flat lists, and convert them to a layout. None is a dynamic entry."""
    used_axes = [axis for axes in split_axes for axis in axes]
    for axis in used_axes:
        if not 0 <= axis < len(grid.shape):
            raise CallError(f"the grid {grid}, {format_shape(grid.shape)}, has no axis {axis}")
        if used_axes.count(axis) > 1:
            raise CallError(f"grid axis {axis} is used twice")
    axis_sizes = [[grid.shape[axis] for axis in axes] for axes in split_axes if axes]
    if halos and offsets:
        raise CallError("a sharding has halos or offsets, but not both")
    if halos and len(halos) != 2 * len(axis_sizes):
        raise CallError(
            f"expected {2 * len(axis_sizes)} halo sizes, two for each sharded dim: {[*halos]}"
        )
    if any(size is not None and size < 0 for size in halos):
        raise CallError(f"a halo size cannot be negative, got {list(halos)}")
    if offsets and None in grid.shape:
        raise CallError(f"offsets need a grid of known sizes, but {grid} has a dynamic one")
    if offsets and len(offsets) != (expected := sum(prod(sizes) + 1 for sizes in axis_sizes)):
        raise CallError(
            f"expected {format_count(expected, 'offset')}, for each sharded dim one more than it "
            f"has shards; got {len(offsets)}"
        )
    offset_iterator, halo_iterator = iter(offsets), iter(halos)

    def read_dim(axes: tuple[int, ...]) -> DimSharding:
        if offsets:
            shard_count = Grid(grid.shape).get_group_size(axes)
            return DimSharding(axes, _read_offsets(offset_iterator, shard_count))
        return DimSharding(axes, halo=tuple(islice(halo_iterator, 2)) or (0, 0))

    return tuple(read_dim(axes) if axes else REPLICATED for axes in split_axes)


def _read_offsets(iterator: Iterator[int | None], shard_count: int) -> tuple[int | None, ...]:
    offsets = tuple(islice(iterator, shard_count + 1))
    static = [offset for offset in offsets if offset is not None]
    if offsets[0] not in (0, None) or static != sorted(static) or min(static, default=0) < 0:
        raise CallError(f"a dim's offsets must start at 0 and not decrease, got {list(offsets)}")
    return offsets


def fit_layout(layout: Layout, shape: Sequence[Any]) -> Layout:
    """Extend `layout` to one entry per dim of `shape`. Raise CallError if they conflict."""
    if is_sharded(layout[len(shape) :]) or len(layout) > max(len(shape), 1):
        raise CallError(
            f"split_axes names {format_count(len(layout), 'dim')}, "
            f"but the shape is {format_shape(shape)}"
        )
    for index, (dim, size) in enumerate(zip(layout, shape, strict=False)):
        if dim.offsets and type(size) is int and (end := dim.offsets[-1]) not in (size, None):
            raise CallError(f"dim {index} has size {size}, but its offsets end at {end}")
    return (*layout, *[REPLICATED] * len(shape))[: len(shape)]


_SPLIT_AXES = Attr("split_axes", "list[list[int]]")
_OFFSETS, _HALOS = Attr("offsets", "list[int]"), Attr("halos", "list[int]")
_SHAPE = Attr("shape", "list[int]", min=0)


def _normalize_argument(attr: Attr, value: object) -> Any:
    try:
        return attr.validate_value(value)
    except ValueError as error:
        raise CallError(f"{attr.name} {error}") from None


class Sharding(Frozen, Opaque):
    """How a tensor is distributed over a grid. It is the run-time value of `shard.sharding`.

    Args:
        grid: A `shard.grid`, or its shape.
        split_axes: For each dim, the grid axes that shard it, from major to minor. Later dims are
            replicated.
        offsets: For each sharded dim in turn, all boundaries of its shards, from 0 to its size.
        halos: For each sharded dim in turn, the halo sizes before and after a shard.

    Raises:
        CallError: An axis is repeated or not on the grid, a list has the wrong length, or both
            `offsets` and `halos` are given.
    """

    def __init__(
        self,
        grid: Symbol | Sequence[int | None],
        split_axes: Sequence[Sequence[int]] = (),
        *,
        offsets: Sequence[int] = (),
        halos: Sequence[int] = (),
    ) -> None:
        if not isinstance(grid, Symbol):
            grid = BuiltinOp.GRID(sym_name="grid", shape=grid)
        if not isinstance(grid, Symbol) or grid.op != BuiltinOp.GRID.value:
            raise CallError(f"expected a shard.grid or its shape, got {truncate_repr(grid)}")
        self.type, self.grid = get_sharding_type(), grid
        axes = list(_normalize_argument(_SPLIT_AXES, split_axes))
        while axes and not axes[-1]:
            axes.pop()
        self.split_axes: tuple[tuple[int, ...], ...] = tuple(axes) or ((),)
        self.offsets: tuple[int, ...] = _normalize_argument(_OFFSETS, offsets)
        halos = _normalize_argument(_HALOS, halos)
        self.dim_shardings = parse_layout(grid, self.split_axes, self.offsets, halos)
        self.halos: tuple[int, ...] = tuple(halos) if any(halos) else ()

    @classmethod
    def from_layout(cls, grid: Symbol, layout: Layout, shape: Sequence[Any]) -> Self:
        """Convert a layout. If any dim has offsets, all sharded dims need a static size."""
        sharded = [(dim, size) for dim, size in zip(layout, shape, strict=True) if dim.axes]
        split_axes = [dim.axes for dim in layout]
        if any(dim.offsets for dim in layout):
            static_grid = Grid.from_symbol(grid)
            offsets = [item for dim, size in sharded for item in dim.get_offsets(static_grid, size)]
            return cls(grid, split_axes, offsets=offsets)
        return cls(grid, split_axes, halos=[size for dim, _ in sharded for size in dim.halo])

    @property
    def world_size(self) -> int:
        """The number of ranks on the grid."""
        return Grid.from_symbol(self.grid).size

    def block(self, shape: Sequence[int], rank: int) -> tuple[slice, ...]:
        """Return the part of a tensor that a rank owns, without halos.

        Args:
            shape: The global shape.
            rank: A rank of the grid.

        Returns:
            One slice per dim, in global indices.

        Raises:
            CallError: The sharding does not fit `shape`, or `rank` is not on the grid.
        """
        grid, shape = Grid.from_symbol(self.grid), _normalize_argument(_SHAPE, shape)
        if rank not in range(grid.size):
            raise CallError(
                f"the grid has the ranks 0 to {grid.size - 1}, got {truncate_repr(rank)}"
            )
        slices = []
        for dim, size in zip(fit_layout(self.dim_shardings, shape), shape, strict=True):
            position, count = grid.get_position(rank, dim.axes), grid.get_group_size(dim.axes)
            start, stop = (
                dim.offsets[index] if dim.offsets else get_default_offset(index, size, count)
                for index in (position, position + 1)
            )
            slices.append(slice(start, stop))
        return tuple(slices)

    def window(self, shape: Sequence[int], rank: int) -> tuple[slice, ...]:
        """Return the part of a tensor that a rank holds, with halos.

        Args:
            shape: The global shape.
            rank: A rank of the grid.

        Returns:
            One slice per dim, in global indices. It may start below 0 or end beyond `shape`.

        Raises:
            CallError: The sharding does not fit `shape`, or `rank` is not on the grid.
        """
        pairs = zip(self.block(shape, rank), fit_layout(self.dim_shardings, shape), strict=True)
        return tuple(
            slice(part.start - dim.halo[0], part.stop + dim.halo[1]) for part, dim in pairs
        )

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        """Return the shape of a rank's shard.

        Args:
            shape: The global shape.
            rank: A rank of the grid.

        Returns:
            The shape of the `window`, so halos are included.

        Raises:
            CallError: The sharding does not fit `shape`, or `rank` is not on the grid.
        """
        return tuple(part.stop - part.start for part in self.window(shape, rank))

    def as_value(self) -> Any:
        """Add a `shard.sharding` node to the graph that is being traced, and return its result."""
        return BuiltinOp.SHARDING(
            grid=self.grid,
            split_axes=self.split_axes,
            static_sharded_dims_offsets=self.offsets,
            static_halo_sizes=self.halos,
        )

    def _key(self) -> object:
        return self.grid.shape, self.split_axes, self.offsets, self.halos

    def __repr__(self) -> str:
        options = {"offsets": self.offsets, "halos": self.halos}
        keywords = "".join(f", {name}={list(value)}" for name, value in options.items() if value)
        return f"Sharding({list(self.grid.shape)}, {list(map(list, self.split_axes))}{keywords})"


def require_sharding(value: object) -> Sharding:
    """Return `value`. Raise CallError if it is not a `Sharding`."""
    if not isinstance(value, Sharding):
        raise CallError(f"expected an opreg.sharding.Sharding, got {truncate_repr(value)}")
    return value
