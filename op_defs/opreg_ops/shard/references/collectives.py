"""The collectives of the shard dialect. Each op selects its group and calls the communicator."""

from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import numpy as np

import opreg
from opreg.device.tensors import get_tensor_type
from opreg.model.dtypes import DTYPES
from opreg.numerics.reduction import Reduction, check_reduction
from opreg.numerics.storage import NDArray
from opreg.sharding.grid import get_grid_and_communicator
from opreg.support.messages import format_count
from opreg_ops import shard
from opreg_ops._common.mixed_lists import StaticList, check_operand_count, merge_operands
from opreg_ops._common.output_types import get_dtype
from opreg_ops._common.verification import check_types, verify_ranked

type _Input = NDArray | opreg.Undefined
type _Indices = Sequence[NDArray]
type _ReductionAttr = shard.ReductionKind | Callable[[NDArray, NDArray], NDArray]


class _GridAttrs(TypedDict):
    """The attrs that every collective has."""

    grid: opreg.Symbol
    grid_axes: tuple[int, ...]


class _DeviceGroup:
    """The device group of the current rank."""

    def __init__(self, grid: opreg.Symbol, grid_axes: tuple[int, ...], **_: object) -> None:
        self.grid, self.communicator = get_grid_and_communicator(grid)
        self.axes = grid_axes
        self.ranks = self.grid.get_group(self.communicator.rank, grid_axes)

    def resolve_rank(self, device: StaticList, dynamic: _Indices) -> int:
        return self.ranks[
            self.grid.linearize_coordinates(merge_operands(device, dynamic), self.axes)
        ]


def infer_device(
    _: object,
    dynamic: Sequence[object],
    *,
    grid: opreg.Symbol,
    grid_axes: Sequence[int],
    **attrs: StaticList | None,
) -> None:
    name = next(name for name in ("root", "source", "destination") if name in attrs)
    device = attrs[name]
    check_operand_count(name, device or (), dynamic)
    if device is not None and len(device) != len(grid_axes):
        expected = format_count(len(grid_axes), "coordinate")
        raise ValueError(f"{name} must have {expected}, one for each of grid_axes; got {[*device]}")
    for coordinate, axis in zip(device or (), grid_axes, strict=False):
        if None not in (coordinate, size := grid.shape[axis]) and coordinate >= size:
            raise ValueError(f"{name} has {coordinate} for grid axis {axis}, of size {size}")


def _parse_reduction(reduction: _ReductionAttr) -> Reduction:
    if not isinstance(reduction, opreg.Enum):
        return reduction
    if str(reduction) == "generic":
        raise opreg.CallError("generic names no function; in Python, pass one as the reduction")
    return str(reduction)


def verify_reduction(node: shard.AllReduce | shard.Reduce | shard.ReduceScatter) -> None:
    verify_ranked(node)
    operation = _parse_reduction(node.reduction)
    # MLIR allows an average of integers, but does not say how it rounds. It raises at run time.
    check_reduction("sum" if operation == "average" else operation, get_dtype(node.result.type))


def verify_reduce(node: shard.Reduce) -> None:
    verify_reduction(node)
    check_types("the result", node.results, [opreg.TensorType(node.result.dtype, node.input.shape)])


def fold_single_device_group(
    node: opreg.Node, constants: Sequence[object]
) -> list[opreg.Value] | None:
    """Fold a collective with no `grid_axes` to its input, unless it converts the dtype."""
    is_identity = len(node.operands) == 1 and node.operands[0].dtype == node.results[0].dtype
    return node.operands if is_identity and not node.attrs["grid_axes"] else None


def _prepare_reduction(
    x: NDArray, reduction: _ReductionAttr, result: opreg.TensorType
) -> tuple[NDArray, Reduction]:
    operation = _parse_reduction(reduction)
    if operation == "average" and DTYPES[get_dtype(result)].kind in ("int", "uint"):
        raise opreg.CallError(
            f"an average in {result.dtype} has no agreed rounding; give a float result_dtype"
        )
    return x if get_tensor_type(x).dtype == result.dtype else opreg.cast(x, result.dtype), operation


def _make_placeholder(x: _Input) -> NDArray:
    """Return an array with the type of `x`, for a call that ignores its elements."""
    if not isinstance(x, opreg.Undefined):
        return x
    return np.broadcast_to(np.empty((), opreg.numpy_dtype(x.dtype)), x.shape)


def _get_root_input(x: _Input, is_root: bool) -> NDArray:
    return np.asarray(x) if is_root else _make_placeholder(x)


def _make_non_root_result(
    root: int, op: str, dtype: str | None, shape: Sequence[int]
) -> opreg.Undefined:
    reason = f"shard.{op} gives its result to rank {root}, not to {opreg.communicator().rank}"
    return opreg.Undefined(opreg.TensorType(dtype, shape), reason)


def all_gather(input: NDArray, *, gather_axis: int, **grid_attrs: Unpack[_GridAttrs]) -> NDArray:
    group = _DeviceGroup(**grid_attrs)
    return group.communicator.all_gather(input, group.ranks, axis=gather_axis)


def gather(
    input: NDArray,
    root_dynamic: _Indices,
    *,
    gather_axis: int,
    root: StaticList,
    **grid_attrs: Unpack[_GridAttrs],
) -> _Input:
    group = _DeviceGroup(**grid_attrs)
    rank = group.resolve_rank(root, root_dynamic)
    result = group.communicator.gather(input, group.ranks, root=rank, axis=gather_axis)
    shape = list(input.shape)
    shape[gather_axis] *= len(group.ranks)
    return (
        _make_non_root_result(rank, "gather", get_tensor_type(input).dtype, shape)
        if result is None
        else result
    )


def all_reduce(
    input: NDArray,
    *,
    reduction: _ReductionAttr,
    output_types: opreg.TensorType,
    **grid_attrs: Unpack[_GridAttrs],
) -> NDArray:
    group, (x, operation) = (
        _DeviceGroup(**grid_attrs),
        _prepare_reduction(input, reduction, output_types),
    )
    return group.communicator.all_reduce(x, group.ranks, reduction=operation)


def reduce(
    input: NDArray,
    root_dynamic: _Indices,
    *,
    reduction: _ReductionAttr,
    root: StaticList,
    output_types: opreg.TensorType,
    **grid_attrs: Unpack[_GridAttrs],
) -> _Input:
    group, (x, operation) = (
        _DeviceGroup(**grid_attrs),
        _prepare_reduction(input, reduction, output_types),
    )
    rank = group.resolve_rank(root, root_dynamic)
    result = group.communicator.reduce(x, group.ranks, root=rank, reduction=operation)
    return (
        _make_non_root_result(rank, "reduce", output_types.dtype, x.shape)
        if result is None
        else result
    )


def reduce_scatter(
    input: NDArray,
    *,
    reduction: _ReductionAttr,
    scatter_axis: int,
    output_types: opreg.TensorType,
    **grid_attrs: Unpack[_GridAttrs],
) -> NDArray:
    group, (x, operation) = (
        _DeviceGroup(**grid_attrs),
        _prepare_reduction(input, reduction, output_types),
    )
    return group.communicator.reduce_scatter(x, group.ranks, axis=scatter_axis, reduction=operation)


def all_slice(input: NDArray, *, slice_axis: int, **grid_attrs: Unpack[_GridAttrs]) -> NDArray:
    group = _DeviceGroup(**grid_attrs)
    size, remainder = divmod(input.shape[slice_axis], len(group.ranks))
    if remainder:  # Shape rules cannot check this on a dynamic grid.
        raise opreg.CallError(
            f"axis {slice_axis} of {get_tensor_type(input)} cannot be cut into "
            f"{len(group.ranks)} equal pieces"
        )
    start = size * group.ranks.index(group.communicator.rank)
    return input[(*[slice(None)] * slice_axis, slice(start, start + size))].copy()


def all_to_all(
    input: NDArray, *, split_axis: int, concat_axis: int, **grid_attrs: Unpack[_GridAttrs]
) -> NDArray:
    group = _DeviceGroup(**grid_attrs)
    return group.communicator.all_to_all(
        input, group.ranks, split_axis=split_axis, concat_axis=concat_axis
    )


def broadcast(
    input: _Input, root_dynamic: _Indices, *, root: StaticList, **grid_attrs: Unpack[_GridAttrs]
) -> NDArray:
    group = _DeviceGroup(**grid_attrs)
    rank = group.resolve_rank(root, root_dynamic)
    return group.communicator.broadcast(
        _get_root_input(input, rank == group.communicator.rank), group.ranks, root=rank
    )


def scatter(
    input: _Input,
    root_dynamic: _Indices,
    *,
    scatter_axis: int,
    root: StaticList,
    **grid_attrs: Unpack[_GridAttrs],
) -> NDArray:
    group = _DeviceGroup(**grid_attrs)
    rank = group.resolve_rank(root, root_dynamic)
    x = _get_root_input(input, rank == group.communicator.rank)
    return group.communicator.scatter(x, group.ranks, root=rank, axis=scatter_axis)


def send(
    input: NDArray,
    destination_dynamic: _Indices,
    *,
    destination: StaticList,
    **grid_attrs: Unpack[_GridAttrs],
) -> NDArray:
    group = _DeviceGroup(**grid_attrs)
    group.communicator.send(input, group.resolve_rank(destination, destination_dynamic))
    return input.copy()


def recv(
    input: _Input,
    source_dynamic: _Indices,
    *,
    source: StaticList | None,
    **grid_attrs: Unpack[_GridAttrs],
) -> NDArray:
    group = _DeviceGroup(**grid_attrs)
    sources = group.ranks if source is None else [group.resolve_rank(source, source_dynamic)]
    return group.communicator.recv_any(_make_placeholder(input), sources)[1]


def shift(
    input: NDArray, *, shift_axis: int, offset: int, rotate: bool, **grid_attrs: Unpack[_GridAttrs]
) -> _Input:
    group = _DeviceGroup(**grid_attrs)
    rank, input_type = group.communicator.rank, get_tensor_type(input)
    axis_ranks = group.grid.get_group(rank, (shift_axis,))
    target = axis_ranks.index(rank) + offset
    pieces = (
        {axis_ranks[target % len(axis_ranks)]: input}
        if rotate or 0 <= target < len(axis_ranks)
        else {}
    )
    call = f"shard.shift({input_type}, {shift_axis=}, {offset=}, {rotate=})"
    received = list(group.communicator.exchange(pieces, group.ranks, call=call).values())
    reason = f"shard.shift by {offset} without rotate brings nothing to rank {rank}"
    return received[0] if received else opreg.Undefined(input_type, reason)
