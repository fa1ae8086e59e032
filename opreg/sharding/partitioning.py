"""Lowers a graph of global tensors to the SPMD program that every rank runs on its shards."""

from collections.abc import Sequence
from math import prod

from opreg.graph.effects import find_captured_values
from opreg.graph.nodes import Node
from opreg.graph.tracing import trace_block
from opreg.graph.values import Block, Value
from opreg.ir.graph import Graph
from opreg.ir.passes import eliminate_common_subexpressions, eliminate_dead_code
from opreg.ir.verifier import iter_symbol_uses
from opreg.model.tensor_type import TensorType
from opreg.sharding.annotations import evaluate_sharding, iter_reachable_nodes
from opreg.sharding.builtin_ops import BuiltinOp, match_builtin_op
from opreg.sharding.emitters import emit_cast, emit_first_rank_mask, emit_node_copy
from opreg.sharding.layout import REPLICATED, DimSharding, Layout, is_sharded
from opreg.sharding.local_types import (
    get_local_type,
    get_replicated_layout,
    has_equal_shards,
    is_shardable,
)
from opreg.sharding.merging import merge_reductions
from opreg.sharding.plan import ShardingPlan, Shardings
from opreg.sharding.program import Partitioned
from opreg.sharding.reshard_lowering import ReshardEmitter
from opreg.sharding.rules import widen_type
from opreg.support.arguments import flatten_arguments


def partition(graph: Graph, *, inputs: Shardings = None, outputs: Shardings = None) -> Partitioned:
    """Propagate a graph's shardings, and insert collectives where a node requires another one.

    Args:
        graph: A graph of global tensors.
        inputs: A sharding, or None to infer it, for each input of the graph.
        outputs: The same for each output.

    Returns:
        The program that every rank runs, with the shardings of its inputs and outputs.

    Raises:
        CallError: Nothing is sharded, a sharding is not constant or does not fit its tensor, the
            shardings use several grids, or the graph contains a collective.
    """
    plan = ShardingPlan(graph, inputs, outputs)

    def get_local_input_types(types: Sequence[TensorType]) -> list[TensorType]:
        pairs = zip(types, plan.input_layouts, strict=True)
        return [get_local_type(*pair, plan.grid) for pair in pairs]

    def emit_program(*arguments: Value) -> list[Value]:
        lowering = _SpmdLowering(plan)
        for value, layout, shard in zip(graph.inputs, plan.input_layouts, arguments, strict=True):
            lowering.define_shard(value, layout, shard)
        for node in plan.nodes:
            lowering.lower_node(node)
        return list(map(lowering.get_shard, graph.outputs, plan.output_layouts))

    block = Block(get_local_input_types([value.type for value in graph.inputs]))
    trace_block(block, emit_program)
    eliminate_common_subexpressions(block)
    eliminate_dead_code(block)
    merge_reductions(block)
    local_graph = Graph(block, graph.output_tree, get_local_input_types(graph.input_types))
    return Partitioned(graph, local_graph, plan)


class _SpmdLowering:
    """Emits the local counterpart of each global node."""

    def __init__(self, plan: ShardingPlan) -> None:
        self._plan = plan
        self._shards: dict[Value, dict[Layout, Value]] = {}
        """For each global value, its shard in every layout that has been emitted."""

    def define_shard(self, value: Value, layout: Layout, shard: Value) -> None:
        if value in self._plan.mutable_values and is_sharded(layout):
            source, layout = layout, get_replicated_layout(value.type)
            emitter = ReshardEmitter(self._plan.symbol, value.type)
            shard = emitter.emit_reshard(shard, source, layout)
        self._shards[value] = {layout: shard}

    def get_shard(self, value: Value, layout: Layout) -> Value:
        """Return the shard of `value` in `layout`, resharding the cheapest source if needed."""
        shards, grid = self._shards[value], self._plan.grid
        if layout in shards:
            return shards[layout]
        emitter = ReshardEmitter(self._plan.symbol, value.type)

        def get_cost(source: Layout) -> tuple[bool, int]:
            count = prod(grid.get_group_size(dim.axes) for dim in source)
            return (False, -count) if emitter.is_local_reshard(source, layout) else (True, count)

        source = min(shards, key=get_cost)
        shard = emitter.emit_reshard(shards[source], source, layout)
        if value not in self._plan.mutable_values:
            shards[layout] = shard
        return shard

    def lower_node(self, node: Node) -> None:
        if node in self._plan.annotations:
            self._shards[node.results[0]] = self._shards[node.operands[0]]
        elif match_builtin_op(node) is BuiltinOp.GET_SHARDING:
            sharding = evaluate_sharding(node.results[0], node)
            self.define_shard(node.results[0], (), sharding.as_value())
        else:
            layouts = self._plan.get_result_layouts(node)
            self._define_results(node, layouts, self._emit_local_node(node, layouts).results)

    def _emit_local_node(self, node: Node, result_layouts: list[Layout]) -> Node:
        plan, loops = self._plan, self._plan.loop_shardings[node].items()
        operands = list(map(self.get_shard, node.operands, plan.get_operand_layouts(node)))
        pairs = zip(node.results, result_layouts, strict=True)
        types = [get_local_type(value.type, layout, plan.grid) for value, layout in pairs]
        if any(loop.is_widened for loop, _ in loops):
            operands = [emit_cast(shard, widen_type(shard.type).dtype) for shard in operands]
            types = list(map(widen_type, types))
        for index in sorted({index for loop, _ in loops for index in loop.addends}):
            axes = tuple(axis for loop, dim in loops if index in loop.addends for axis in dim.axes)
            operands[index] = emit_first_rank_mask(operands[index], plan.symbol, axes)
        captures = {
            value: self.get_shard(value, get_replicated_layout(value.type))
            for value in find_captured_values(node)
        }
        return emit_node_copy(node, operands, types, captures)

    def _define_results(self, node: Node, layouts: list[Layout], shards: list[Value]) -> None:
        loops, is_stateful = self._plan.loop_shardings[node].items(), _is_stateful(node)
        refs = set(flatten_arguments([node.result_groups[index] for index in node.spec.refs]))
        results = zip(node.results, layouts, shards, strict=True)
        for index, (value, layout, shard) in enumerate(results):
            summed_dims = [dim for loop, dim in loops if index in loop.summed_results]
            if axes := tuple(axis for dim in summed_dims for axis in dim.axes):
                layout, shard = self._emit_sum(value, layout, shard, axes)
            elif is_stateful and is_shardable(value.type) and value not in refs:
                shard = self._emit_broadcast(shard)
            self.define_shard(value, layout, emit_cast(shard, value.type.dtype))

    def _emit_sum(
        self, value: Value, layout: Layout, partial_sum: Value, axes: tuple[int, ...]
    ) -> tuple[Layout, Value]:
        """Reduce partial sums over `axes`, with a reduce-scatter if all users request a shard."""
        plan = self._plan
        for index, dim in enumerate(plan.requested_layouts.get(value, ())):
            can_scatter = sorted(dim.axes) == sorted(axes) and layout[index] == REPLICATED
            if can_scatter and has_equal_shards(dim, (value.type.shape or ())[index], plan.grid):
                shard = BuiltinOp.REDUCE_SCATTER(
                    partial_sum, grid=plan.symbol, grid_axes=dim.axes, scatter_axis=index
                )
                return (*layout[:index], DimSharding(dim.axes), *layout[index + 1 :]), shard
        return layout, BuiltinOp.ALL_REDUCE(partial_sum, grid=plan.symbol, grid_axes=axes)

    def _emit_broadcast(self, tensor: Value) -> Value:
        """Replace `tensor` with that of rank 0."""
        axes = range(len(self._plan.grid.shape))
        result: Value = BuiltinOp.BROADCAST(
            tensor, grid=self._plan.symbol, grid_axes=axes, root=[0] * len(axes)
        )
        return result


def _is_stateful(root: Node) -> bool:
    """Return True if ranks could get different results from equal operands, as from an RNG."""
    nodes = iter_reachable_nodes(root)
    return any(node.spec.effect and not any(iter_symbol_uses(node)) for node in nodes)
