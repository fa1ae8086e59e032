"""shard.update_halo."""

from collections.abc import Sequence
from typing import Any

import opreg
from opreg.device.tensors import get_tensor_type
from opreg.model.tensor_type import format_shape
from opreg.numerics.storage import NDArray
from opreg.sharding.grid import get_grid_and_communicator
from opreg.sharding.layout import DimSharding, Layout, fit_layout
from opreg_ops._common.mixed_lists import StaticList, check_operand_count, merge_operands
from opreg_ops.shard import GridAxesArray
from opreg_ops.shard.references.annotations import make_static_layout


def _make_layout(
    shape: Sequence[Any], grid: opreg.Symbol, split_axes: GridAxesArray, halo_sizes: StaticList
) -> Layout:
    layout = fit_layout(make_static_layout(grid, split_axes, halo_sizes), shape)
    for dim, (dim_sharding, size) in enumerate(zip(layout, shape, strict=True)):
        halo = list(dim_sharding.halo)
        if type(size) is int and sum(filter(None, halo)) > size:
            raise opreg.CallError(f"dim {dim}, of size {size}, cannot hold the halos {halo}")
    return layout


def infer_update_halo(
    destination: opreg.TensorType,
    halo_sizes: Sequence[object],
    *,
    grid: opreg.Symbol,
    split_axes: GridAxesArray,
    static_halo_sizes: StaticList,
) -> None:
    check_operand_count("static_halo_sizes", static_halo_sizes, halo_sizes)
    _make_layout(destination.shape or (), grid, split_axes, static_halo_sizes)


def update_halo(
    destination: NDArray,
    halo_sizes: Sequence[NDArray],
    *,
    grid: opreg.Symbol,
    split_axes: GridAxesArray,
    static_halo_sizes: StaticList,
) -> NDArray:
    halos, result = merge_operands(static_halo_sizes, halo_sizes), destination.copy()
    layout = _make_layout(result.shape, grid, split_axes, halos)
    for dim, dim_sharding in reversed(list(enumerate(layout))):
        if dim_sharding.axes:
            outer_dims = zip(layout[:dim], result.shape, strict=False)
            cores = [slice(outer.halo[0], size - outer.halo[1]) for outer, size in outer_dims]
            _exchange_halos(result[tuple(cores)], dim, dim_sharding, grid)
    return result


def _exchange_halos(
    local: NDArray, dim: int, dim_sharding: DimSharding, grid: opreg.Symbol
) -> None:
    devices, communicator = get_grid_and_communicator(grid)
    down, up = devices.get_neighbors(communicator.rank, dim_sharding.axes)
    (before, after), rows = dim_sharding.halo, local.swapaxes(0, dim)
    end = len(rows) - after
    core = rows[before:end]
    # Per neighbor: the size of its halo, the rows to send to it, and the halo that it fills.
    sides = {
        down: (after, core[:after], rows[:before]),
        up: (before, core[len(core) - before :], rows[end:]),
    }
    pieces = {}
    for rank, (halo_size, piece, _) in sides.items():
        if rank is not None and halo_size > len(core):
            raise opreg.CallError(
                f"the core of rank {communicator.rank} has size {len(core)} in dim {dim}, "
                f"too little for the halo of {halo_size} on rank {rank}"
            )
        if rank is not None:
            pieces[rank] = piece
    # Shards may be uneven, so the ranks of a group agree on every dim but this one.
    shape = format_shape([None if axis == dim else size for axis, size in enumerate(local.shape)])
    dtype = get_tensor_type(local).dtype
    call = f"shard.update_halo({dtype}{shape}, {dim=}, halo={[before, after]})"
    for rank, piece in communicator.exchange(
        pieces, devices.get_group(communicator.rank, dim_sharding.axes), call=call
    ).items():
        sides[rank][2][...] = piece
