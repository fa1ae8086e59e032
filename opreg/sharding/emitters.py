"""Emits index arithmetic, slices and copies of nodes into the graph that is being traced.

A number stays a Python int for as long as it is the same on every rank and in every run.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg.graph.builder import Builder
from opreg.graph.nodes import Node
from opreg.graph.scope import current_scope
from opreg.graph.values import Value
from opreg.ir.graph import constant
from opreg.ir.rewriting import block
from opreg.model.dtypes import DTYPES
from opreg.model.ir_types import INDEX, ScalarType, Symbol
from opreg.model.tensor_type import TensorType
from opreg.numerics.storage import numpy_dtype
from opreg.sharding.builtin_ops import BuiltinOp
from opreg.sharding.grid import Grid
from opreg.support.arguments import unflatten_arguments

type MixedIndex = int | DynamicIndex


class DynamicIndex:
    """An index that is known only at run time. Arithmetic on it emits nodes."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def _emit_binary_op(self, op: BuiltinOp, identity: int, other: MixedIndex) -> "DynamicIndex":
        return self if other == identity else DynamicIndex(op(self.value, _to_operand(other)))

    def __add__(self, other: MixedIndex) -> "DynamicIndex":
        return self._emit_binary_op(BuiltinOp.ADD_INT, 0, other)

    def __sub__(self, other: MixedIndex) -> "DynamicIndex":
        return self._emit_binary_op(BuiltinOp.SUBTRACT_INT, 0, other)

    def __mul__(self, other: MixedIndex) -> "DynamicIndex":
        return self._emit_binary_op(BuiltinOp.MULTIPLY_INT, 1, other)

    def __floordiv__(self, other: MixedIndex) -> "DynamicIndex":
        return self._emit_binary_op(BuiltinOp.FLOOR_DIVIDE_INT, 1, other)

    __radd__, __rmul__ = __add__, __mul__


class Span(NamedTuple):
    """A slice of one dim."""

    start: MixedIndex
    size: MixedIndex


type Spans = dict[int, Span]
"""A slice of a tensor, by dim. It covers the dims that are omitted."""


def _to_operand(index: MixedIndex) -> Value | int:
    return index.value if isinstance(index, DynamicIndex) else index


def _split_mixed_list(indices: Sequence[MixedIndex]) -> tuple[list[int | None], list[Value]]:
    """Return MLIR's form of a list: the static entries, and an operand for each None in them."""
    static = [None if isinstance(index, DynamicIndex) else index for index in indices]
    return static, [index.value for index in indices if isinstance(index, DynamicIndex)]


def emit_max(left: DynamicIndex, right: MixedIndex) -> DynamicIndex:
    return DynamicIndex(BuiltinOp.MAX_INT(left.value, _to_operand(right)))


def _emit_extract_index(tensor: Value, index: MixedIndex) -> DynamicIndex:
    element = BuiltinOp.EXTRACT(tensor, [_to_operand(index)])
    return DynamicIndex(BuiltinOp.INDEX_CAST(element, out_type=INDEX))


def emit_table_lookup(table: Sequence[int], index: MixedIndex) -> DynamicIndex:
    """Emit `table[index]`."""
    return _emit_extract_index(constant(np.array(table, np.int64)), index)


def emit_position(grid: Symbol, axes: tuple[int, ...]) -> DynamicIndex:
    """Emit the position of the running rank in its group along `axes`."""
    position, *coordinates = map(DynamicIndex, BuiltinOp.PROCESS_MULTI_INDEX(grid=grid, axes=axes))
    for coordinate, axis in zip(coordinates, axes[1:], strict=True):
        position = position * Grid.from_symbol(grid).shape[axis] + coordinate
    return position


def emit_group_sum(index: MixedIndex, grid: Symbol, axes: tuple[int, ...]) -> MixedIndex:
    """Emit the sum of `index` over the group along `axes`."""
    if not isinstance(index, DynamicIndex):
        return index * Grid.from_symbol(grid).get_group_size(axes)
    scalar = BuiltinOp.INDEX_CAST(index.value, out_type=ScalarType("int64"))
    tensor = BuiltinOp.SPLAT(scalar, aggregate_type=TensorType("int64", (1,)))
    return _emit_extract_index(BuiltinOp.ALL_REDUCE(tensor, grid=grid, grid_axes=axes), 0)


def emit_sizes(tensor: Value) -> list[MixedIndex]:
    """Return the size of each dim of `tensor`, emitting a `tensor.dim` for a dynamic one."""
    return [
        size if type(size) is int else DynamicIndex(BuiltinOp.DIM(tensor, dim))
        for dim, size in enumerate(tensor.type.shape or ())
    ]


def _emit_zeros(dtype: str | None, sizes: Sequence[MixedIndex]) -> Value:
    shape, dynamic_sizes = _split_mixed_list(sizes)
    zero = constant(np.zeros((), numpy_dtype(dtype)), ScalarType(dtype))
    result: Value = BuiltinOp.SPLAT(zero, dynamic_sizes, aggregate_type=TensorType(dtype, shape))
    return result


def emit_cast(tensor: Value, dtype: str | None) -> Value:
    """Emit a cast of `tensor` to `dtype`, unless that is None or already its dtype."""
    if dtype is None or dtype == tensor.type.dtype:
        return tensor
    result: Value = BuiltinOp.CAST(tensor, dst_type=DTYPES[dtype].code)
    return result


def emit_first_rank_mask(tensor: Value, grid: Symbol, axes: tuple[int, ...]) -> Value:
    """Emit `tensor` on the first rank of each group along `axes`, and zeros on the others."""
    is_first = BuiltinOp.COMPARE_INT(emit_position(grid, axes).value, 0, predicate="eq")
    zeros = _emit_zeros(tensor.type.dtype, emit_sizes(tensor))
    result: Value = BuiltinOp.SELECT(is_first, tensor, zeros)
    return result


def _emit_slice_op(op: BuiltinOp, tensors: Sequence[Value], spans: Spans) -> Value:
    """Emit an op that addresses a slice of the last of `tensors`."""
    starts, sizes = [], []
    for dim, dim_size in enumerate(emit_sizes(tensors[-1])):
        start, size = spans.get(dim, Span(0, dim_size))
        # MLIR rejects a static offset that is not inside the dim, even for an empty slice.
        if not isinstance(start, DynamicIndex) and not (type(dim_size) is int and start < dim_size):
            start = DynamicIndex(constant(start, INDEX))
        starts.append(start)
        sizes.append(size)
    static_offsets, dynamic_offsets = _split_mixed_list(starts)
    static_sizes, dynamic_sizes = _split_mixed_list(sizes)
    result: Value = op(
        *tensors,
        dynamic_offsets,
        dynamic_sizes,
        static_offsets=static_offsets,
        static_sizes=static_sizes,
        static_strides=[1] * len(sizes),
    )
    return result


def emit_slice(tensor: Value, spans: Spans) -> Value:
    return _emit_slice_op(BuiltinOp.EXTRACT_SLICE, [tensor], spans)


def emit_padding(tensor: Value, spans: Spans, new_sizes: dict[int, MixedIndex]) -> Value:
    """Emit zeros that have `tensor` at `spans`. `new_sizes` has the dims whose size changes."""
    sizes = [new_sizes.get(dim, size) for dim, size in enumerate(emit_sizes(tensor))]
    zeros = _emit_zeros(tensor.type.dtype, sizes)
    return _emit_slice_op(BuiltinOp.INSERT_SLICE, [tensor, zeros], spans)


def emit_compaction(
    tensor: Value,
    dim: int,
    size: MixedIndex,
    count: int,
    emit_spans: Callable[[DynamicIndex], tuple[Span, Span]],
) -> Value:
    """Emit a tensor of `size` in `dim` from `count` chunks of `tensor`.

    `emit_spans` maps the index of a chunk to its source and its destination.
    """

    def copy_chunk(index: Value, output: Value) -> None:
        source, destination = emit_spans(DynamicIndex(index))
        chunk = emit_slice(tensor, {dim: source})
        region = block(lambda: None)
        _emit_slice_op(BuiltinOp.PARALLEL_INSERT_SLICE, [chunk, output], {dim: destination})
        region.append(output.block.nodes[-1])
        BuiltinOp.IN_PARALLEL(region=region)

    sizes = emit_sizes(tensor)
    sizes[dim] = size
    zeros = _emit_zeros(tensor.type.dtype, sizes)
    result: Value = BuiltinOp.FORALL(
        outputs=[zeros],
        staticLowerBound=[0],
        staticUpperBound=[count],
        staticStep=[1],
        region=block(copy_chunk, INDEX, zeros.type),
    )[0]
    return result


def emit_node_copy(
    node: Node,
    operands: Iterable[Value],
    result_types: Iterable[TensorType],
    captures: dict[Value, Any],
) -> Node:
    """Emit a copy of `node`. `captures` maps the outer values that its regions use."""
    current_block = current_scope().recording
    assert current_block is not None
    builder = Builder(current_block)
    copy = builder.add_node(
        type(node),
        tuple(unflatten_arguments(node.operand_groups, operands)),
        builder.copy_keywords(node, captures),
        unflatten_arguments(node.result_groups, result_types),
    )
    copy.copy_source_from(node)
    return copy
