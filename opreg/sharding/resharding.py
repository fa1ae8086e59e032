"""Converts a tensor from any sharding to any other."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opreg.comm.channel import get_cached_dtype_name
from opreg.graph.values import Value
from opreg.model.ir_types import are_compatible
from opreg.model.tensor_type import TensorType, format_shape
from opreg.sharding.arrays import (
    LocalIndex,
    check_shard_shape,
    convert_result,
    convert_to_host,
    get_box_shape,
    get_local_index,
    infer_global_shape,
    intersect_boxes,
)
from opreg.sharding.grid import Grid, get_grid_and_communicator
from opreg.sharding.layout import Sharding, fit_layout, require_sharding
from opreg.sharding.local_types import get_local_type, is_shardable, resolve_layout
from opreg.sharding.reshard_lowering import ReshardEmitter
from opreg.support.errors import CallError
from opreg.support.messages import format_count


class _ExchangePlan(NamedTuple):
    """One rank's part in a resharding."""

    result_shape: tuple[int, ...]
    sends: dict[int, LocalIndex]
    """By destination rank, an index into the source shard."""
    receives: dict[int, LocalIndex]
    """By source rank, an index into the result."""


def reshard(
    local: object, source: Sharding, target: Sharding, *, shape: Sequence[Any] | None = None
) -> Any:
    """Convert this rank's shard to another sharding. Every rank of the job calls it.

    Each element is sent once to each rank that needs it and lacks it. In a trace, collectives are
    added to the graph instead.

    Args:
        local: This rank's shard under `source`.
        source: The current sharding.
        target: The new sharding. Outside a trace, its grid may have another shape.
        shape: The global shape. Without it, the ranks first exchange their shards' shapes.

    Returns:
        This rank's shard under `target`.

    Raises:
        CallError: A sharding does not fit the tensor, or `local` has the wrong shape.
        CommError: A grid's size is not the job's, or the ranks' arguments differ.
    """
    source, target = require_sharding(source), require_sharding(target)
    if isinstance(local, Value):
        return _trace_reshard(local, source, target, shape)
    array = convert_to_host(local)
    grid, communicator = get_grid_and_communicator(source.grid)
    get_grid_and_communicator(target.grid)  # Checks the size of that grid.
    rank = communicator.rank
    if shape is None:
        call = f"reshard of a shard with {format_count(array.ndim, 'dim')}"
        shapes = communicator.all_gather(np.array([array.shape], np.int64), call=call)
        shape = infer_global_shape(shapes.tolist(), source)
    check_shard_shape(array.shape, source, shape, rank)
    plan = _plan_exchange(grid, source, target, tuple(map(int, shape)), rank)
    if array.dtype.kind == "U":
        array = array.astype(np.dtypes.StringDType())
    call = f"reshard({get_cached_dtype_name(array.dtype)}{format_shape(shape)}, {source}, {target})"
    outgoing = {peer: array[index] for peer, index in plan.sends.items()}
    retained = {rank: outgoing.pop(rank)} if rank in outgoing else {}
    result = np.zeros(plan.result_shape, array.dtype)
    for peer, chunk in (communicator.exchange(outgoing, call=call) | retained).items():
        result[plan.receives[peer]] = chunk
    return convert_result("reshard", result, [local])


@lru_cache(maxsize=1024)
def _plan_exchange(
    grid: Grid, source: Sharding, target: Sharding, shape: tuple[int, ...], rank: int
) -> _ExchangePlan:
    # The group along the source's axes holds each block once, so no data comes from outside it.
    group = grid.get_group(rank, tuple(axis for axes in source.split_axes for axis in axes))
    source_block, source_window = source.block(shape, rank), source.window(shape, rank)
    target_window = target.window(shape, rank)
    sends, receives = {}, {}
    for peer in group:
        if all(get_box_shape(box := intersect_boxes(source_block, target.window(shape, peer)))):
            sends[peer] = get_local_index(box, source_window)
        if all(get_box_shape(box := intersect_boxes(source.block(shape, peer), target_window))):
            receives[peer] = get_local_index(box, target_window)
    return _ExchangePlan(get_box_shape(target_window), sends, receives)


def _trace_reshard(
    shard: Value, source: Sharding, target: Sharding, shape: Sequence[Any] | None
) -> Value:
    if source.grid.shape != target.grid.shape:
        raise CallError(f"in a graph, {source} and {target} must be on one grid")
    if not is_shardable(shard.type):
        raise CallError(f"expected a tensor of known rank in the format ND, got {shard.type}")
    grid = Grid.from_symbol(source.grid)
    if shape is None:
        shape = _infer_traced_shape(shard.type, source, grid)
    global_type = TensorType(shard.type.dtype, shape)
    layouts = [resolve_layout(sharding, global_type) for sharding in (source, target)]
    if not are_compatible(expected := get_local_type(global_type, layouts[0], grid), shard.type):
        raise CallError(f"a shard of {global_type} under {source} is {expected}, got {shard.type}")
    return ReshardEmitter(source.grid, global_type).emit_reshard(shard, *layouts)


def _infer_traced_shape(local_type: TensorType, source: Sharding, grid: Grid) -> list[object]:
    """Infer the global shape. All ranks run one graph, so a static size is that of every shard."""
    sizes, shape = local_type.shape or (), list[object]()
    for dim, size in zip(fit_layout(source.dim_shardings, [None] * len(sizes)), sizes, strict=True):
        if dim.offsets or not dim.axes:
            shape.append(dim.offsets[-1] if dim.offsets else size)
        elif type(size) is int:
            shape.append((size - sum(dim.halo)) * grid.get_group_size(dim.axes))
        else:
            shape.append(None)
    return shape
