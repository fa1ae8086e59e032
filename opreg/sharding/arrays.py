"""Splits an array into the shards of all ranks, and assembles shards into the global array."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from opreg.device.tensors import as_tensor, block_gradients, get_array_family, move_like, to_host
from opreg.graph.constants import is_bitwise_equal
from opreg.model.ir_types import Undefined
from opreg.model.tensor_type import format_shape
from opreg.numerics.formatted import Formatted
from opreg.numerics.storage import NDArray
from opreg.sharding.grid import Grid
from opreg.sharding.layout import Sharding, fit_layout, require_sharding
from opreg.support.errors import CallError
from opreg.support.messages import format_count, truncate_repr

type Box = tuple[slice, ...]
"""A rectangular part of a tensor, in global indices."""

type LocalIndex = tuple[slice | EllipsisType, ...]
"""A NumPy index that gives a view, even of an array of rank 0."""


def convert_to_host(value: object) -> NDArray:
    """Return an array of any backend as a NumPy array. Raise CallError for anything else."""
    tensor = as_tensor(value, None)
    if isinstance(tensor, Undefined):
        return np.asarray(tensor)  # Raises an error that says why it is undefined.
    if type(tensor) is Formatted or get_array_family(tensor) is None:
        raise CallError(f"expected an array in the format ND, got {truncate_repr(value)}")
    array: NDArray = to_host(tensor)
    return array


def convert_result(function_name: str, result: NDArray, inputs: Sequence[object]) -> Any:
    """Move a host result to the device of `inputs`. Differentiating through it raises."""
    description = f"opreg.sharding.{function_name}"
    return block_gradients(description, inputs, [move_like(result, inputs)])[0]


def intersect_boxes(first: Box, second: Box) -> Box:
    """Return the intersection of two boxes, which has a dim of size 0 if they are disjoint."""
    starts = [max(a.start, b.start) for a, b in zip(first, second, strict=True)]
    stops = [min(a.stop, b.stop) for a, b in zip(first, second, strict=True)]
    return tuple(map(slice, starts, map(max, starts, stops)))


def get_local_index(box: Box, container: Box) -> LocalIndex:
    """Return the index of `box` in an array that holds the box `container`."""
    pairs = zip(box, container, strict=True)
    return (*(slice(dim.start - base.start, dim.stop - base.start) for dim, base in pairs), ...)


def get_box_shape(box: Box) -> tuple[int, ...]:
    return tuple(dim.stop - dim.start for dim in box)


def _make_global_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def check_shard_shape(
    shard_shape: Sequence[int], sharding: Sharding, global_shape: Sequence[int], rank: int
) -> None:
    """Raise CallError unless `rank` holds a shard of `shard_shape` under `sharding`."""
    if tuple(shard_shape) != (expected := sharding.local_shape(global_shape, rank)):
        raise CallError(
            f"for the global shape {format_shape(global_shape)} under {sharding}, rank {rank} must "
            f"hold {format_shape(expected)}, got {format_shape(shard_shape)}"
        )


def infer_global_shape(shapes: Sequence[Sequence[int]], sharding: Sharding) -> tuple[int, ...]:
    """Return the shape of the tensor whose shards have `shapes`, by rank, or raise CallError."""
    grid = Grid.from_symbol(sharding.grid)
    if len(shapes) != grid.size:
        raise CallError(f"{sharding} has {format_count(grid.size, 'shard')}, got {len(shapes)}")
    for rank, shape in enumerate(shapes):
        if len(shape) != len(shapes[0]):
            raise CallError(
                f"rank 0 holds a shard of shape {format_shape(shapes[0])}, "
                f"but rank {rank} {format_shape(shape)}"
            )
    layout = fit_layout(sharding.dim_shardings, [None] * len(shapes[0]))
    global_shape = tuple(
        dim.offsets[-1]
        if dim.offsets
        else sum(
            max(shapes[rank][index] - sum(dim.halo), 0) for rank in grid.get_group(0, dim.axes)
        )
        for index, dim in enumerate(layout)
    )
    for rank, shape in enumerate(shapes):
        check_shard_shape(shape, sharding, global_shape, rank)
    return global_shape


def local_part(array: object, sharding: Sharding, rank: int) -> Any:
    """Copy one rank's shard out of a global array.

    Args:
        array: The global array, of any backend.
        sharding: How the array is sharded.
        rank: A rank of the sharding's grid.

    Returns:
        The shard, on the device of `array`. Halo elements beyond the array's bounds are zero.

    Raises:
        CallError: The sharding does not fit the array's shape, or `rank` is not on its grid.
    """
    global_array = convert_to_host(array)
    window = require_sharding(sharding).window(global_array.shape, rank)
    global_box = _make_global_box(global_array.shape)
    box = intersect_boxes(window, global_box)
    shard = np.zeros(get_box_shape(window), global_array.dtype)
    shard[get_local_index(box, window)] = global_array[get_local_index(box, global_box)]
    return convert_result("local_part", shard, [array])


def split(array: object, sharding: Sharding) -> list[Any]:
    """Copy every rank's shard out of a global array.

    Args:
        array: The global array, of any backend.
        sharding: How the array is sharded.

    Returns:
        The `local_part` of each rank.

    Raises:
        CallError: The sharding does not fit the array's shape.
    """
    ranks = range(require_sharding(sharding).world_size)
    return [local_part(array, sharding, rank) for rank in ranks]


def assemble(shards: Sequence[object], sharding: Sharding, *, check_replicas: bool = True) -> Any:
    """Assemble the global array from its shards, ignoring their halos.

    Args:
        shards: The shard of each rank.
        sharding: How the array is sharded.
        check_replicas: Whether ranks that hold the same block must agree on it bit for bit.
            Otherwise the lowest rank's block is used.

    Returns:
        The global array, on the device of the shards.

    Raises:
        CallError: The shards' number, shapes or dtypes do not fit, or replicas differ.
    """
    if not isinstance(shards, list | tuple):
        raise CallError(f"expected a list with the shard of each rank, got {truncate_repr(shards)}")
    arrays = list(map(convert_to_host, shards))
    shape = infer_global_shape([array.shape for array in arrays], require_sharding(sharding))
    grid = Grid.from_symbol(sharding.grid)
    used_axes = [axis for axes in sharding.split_axes for axis in axes]
    is_unicode = arrays[0].dtype.kind == "U"  # The shards' string widths may differ.
    result = np.empty(shape, np.result_type(*arrays) if is_unicode else arrays[0].dtype)
    first_ranks: dict[int, int] = {}
    for rank, array in enumerate(arrays):
        if array.dtype != result.dtype and not (is_unicode and array.dtype.kind == "U"):
            raise CallError(f"rank 0 holds {arrays[0].dtype}, but rank {rank} {array.dtype}")
        block = sharding.block(shape, rank)
        interior = array[get_local_index(block, sharding.window(shape, rank))]
        destination = result[get_local_index(block, _make_global_box(shape))]
        first_rank = first_ranks.setdefault(grid.get_position(rank, used_axes), rank)
        if first_rank == rank:
            destination[...] = interior
        elif check_replicas and not is_bitwise_equal(
            destination, interior.astype(result.dtype, copy=False)
        ):
            raise CallError(
                f"ranks {first_rank} and {rank} hold the same block under {sharding}, but differ"
            )
    return convert_result("assemble", result, shards)
