"""The ops that create, attach and read shardings."""

import weakref
from collections.abc import Sequence
from typing import Any

import opreg
from opreg.device.tensors import copy_tensor
from opreg.numerics.storage import NDArray
from opreg.sharding.grid import Grid
from opreg.sharding.layout import Layout, Sharding, fit_layout, parse_layout
from opreg.support.messages import format_count
from opreg_ops._common.mixed_lists import StaticList, check_operand_count, merge_operands
from opreg_ops._common.verification import (
    verify_same_type,
)
from opreg_ops.shard import GetSharding, GridAxesArray, Shard, ShardShape
from opreg_ops.shard import Sharding as ShardingNode
from opreg_ops.shard.references.grids import make_index_values

_annotations: dict[int, Sharding] = {}
"""The sharding of each live result of `shard`, by `id`: arrays cannot hold attributes."""


def make_static_layout(
    grid: opreg.Symbol,
    split_axes: GridAxesArray,
    static_halo_sizes: StaticList,
    static_sharded_dims_offsets: StaticList = (),
) -> Layout:
    """Return the layout that an op's attrs describe, with None for each dynamic entry."""
    if not split_axes.axes:
        raise opreg.CallError("split_axes cannot be empty; [[]] cuts nothing")
    return parse_layout(grid, split_axes.axes, static_sharded_dims_offsets, static_halo_sizes)


def infer_sharding(
    offsets: Sequence[object],
    halos: Sequence[object],
    *,
    grid: opreg.Symbol,
    split_axes: GridAxesArray,
    static_sharded_dims_offsets: StaticList,
    static_halo_sizes: StaticList,
) -> None:
    check_operand_count("static_sharded_dims_offsets", static_sharded_dims_offsets, offsets)
    check_operand_count("static_halo_sizes", static_halo_sizes, halos)
    make_static_layout(grid, split_axes, static_halo_sizes, static_sharded_dims_offsets)


def sharding(
    offsets: Sequence[NDArray],
    halos: Sequence[NDArray],
    *,
    grid: opreg.Symbol,
    split_axes: GridAxesArray,
    static_sharded_dims_offsets: StaticList,
    static_halo_sizes: StaticList,
) -> Sharding:
    return Sharding(
        grid,
        split_axes.axes,
        offsets=merge_operands(static_sharded_dims_offsets, offsets),
        halos=merge_operands(static_halo_sizes, halos),
    )


def _check_sharding_fits(value: opreg.Value, shape: Sequence[Any]) -> None:
    """If `value` is the result of a shard.sharding node, check that it can shard `shape`."""
    if isinstance(node := value.node, ShardingNode):
        try:
            layout = make_static_layout(
                node.grid, node.split_axes, node.static_halo_sizes, node.static_sharded_dims_offsets
            )
        except (opreg.CallError, AttributeError, TypeError):
            return  # The verifier reports that node itself.
        fit_layout(layout, shape)


def verify_shard(node: Shard) -> None:
    verify_same_type(node)
    _check_sharding_fits(node.sharding, node.src.shape or ())


def shard(src: opreg.Array, sharding: Sharding, *, annotate_for_users: bool) -> object:
    fit_layout(sharding.dim_shardings, src.shape)
    result = copy_tensor(src)
    _annotations[id(result)] = sharding
    weakref.finalize(result, _annotations.pop, id(result))
    return result


def get_sharding(source: object) -> Sharding:
    if id(source) not in _annotations:
        raise opreg.CallError("the tensor has no sharding, as it is not a result of shard.shard")
    return _annotations[id(source)]


def fold_get_sharding(node: GetSharding, constants: Sequence[object]) -> list[opreg.Value] | None:
    producer = node.source.node
    return [producer.sharding] if isinstance(producer, Shard) else None


def infer_shard_shape(
    sizes: Sequence[object],
    _: object,
    coordinates: Sequence[object],
    *,
    dims: StaticList,
    device: StaticList,
) -> None:
    check_operand_count("dims", dims, sizes)
    check_operand_count("device", device, coordinates)


def _check_device(grid: opreg.Symbol, device: Sequence[object]) -> None:
    if len(device) not in (1, len(grid.shape)):
        expected = format_count(len(grid.shape), "coordinate")
        raise opreg.CallError(f"device must be a rank or have {expected}, got {list(device)}")


def verify_shard_shape(node: ShardShape) -> None:
    _check_sharding_fits(node.sharding, node.dims)
    if isinstance(producer := node.sharding.node, ShardingNode):
        _check_device(producer.grid, node.device)


def shard_shape(
    dims_dynamic: Sequence[NDArray],
    sharding: Sharding,
    device_dynamic: Sequence[NDArray],
    *,
    dims: StaticList,
    device: StaticList,
) -> list[NDArray]:
    coordinates = merge_operands(device, device_dynamic)
    _check_device(sharding.grid, coordinates)
    rank = (
        coordinates[0]
        if len(coordinates) == 1
        else Grid.from_symbol(sharding.grid).get_rank(coordinates)
    )
    block = sharding.block(merge_operands(dims, dims_dynamic), rank)
    return make_index_values([dim_slice.stop - dim_slice.start for dim_slice in block])
