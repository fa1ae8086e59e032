"""Relates the type of a global tensor to its layout and to the type of its shards."""

from opreg.model.formats import ND
from opreg.model.ir_types import is_tensor
from opreg.model.tensor_type import TensorType
from opreg.sharding.grid import Grid
from opreg.sharding.layout import REPLICATED, DimSharding, Layout, Sharding, fit_layout, is_sharded
from opreg.support.errors import CallError


def is_shardable(tensor: TensorType) -> bool:
    return is_tensor(tensor) and None not in (tensor.shape, tensor.dtype) and tensor.format == ND


def get_replicated_layout(tensor: TensorType) -> Layout:
    return (REPLICATED,) * len(tensor.shape or ())


def remove_halos(layout: Layout) -> Layout:
    return tuple(dim._replace(halo=(0, 0)) for dim in layout)


def resolve_layout(sharding: Sharding, global_type: TensorType) -> Layout:
    """Return the layout of a type under `sharding`, without offsets that equal the default ones."""
    if not is_sharded(sharding.dim_shardings):
        return get_replicated_layout(global_type)
    if (shape := global_type.shape) is None or not is_shardable(global_type):
        raise CallError(
            f"only a tensor of known rank in the format ND can be sharded, got {global_type}"
        )
    layout = []
    for dim, size in zip(fit_layout(sharding.dim_shardings, shape), shape, strict=True):
        default = dim._replace(offsets=())
        if not dim.offsets:
            layout.append(dim)
        elif type(size) is int:
            is_default = default.get_offsets(Grid.from_symbol(sharding.grid), size) == dim.offsets
            layout.append(default if is_default else dim)
        else:
            raise CallError(
                f"offsets need dims of known size, but {global_type} is under {sharding}"
            )
    return tuple(layout)


def has_equal_shards(dim: DimSharding, size: object, grid: Grid) -> bool:
    """Return True if all shards of a dim of `size` are known to have the same size."""
    if not dim.axes:
        return True
    return not dim.offsets and type(size) is int and size % grid.get_group_size(dim.axes) == 0


def get_local_type(global_type: TensorType, layout: Layout, grid: Grid) -> TensorType:
    """Return the type of a shard. A size that differs between ranks is dynamic."""
    if not is_sharded(layout):
        return global_type
    shape = list(global_type.shape or ())
    for index, (dim, size) in enumerate(zip(layout, shape, strict=True)):
        if dim.axes and type(size) is int and has_equal_shards(dim, size, grid):
            shape[index] = size // grid.get_group_size(dim.axes) + sum(dim.halo)
        elif dim.axes:
            shape[index] = None
    return TensorType.create_unchecked(global_type.dtype, tuple(shape))
