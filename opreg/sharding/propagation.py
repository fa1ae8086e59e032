"""Writes the decisions of a sharding plan into a graph as annotations."""

from collections.abc import Sequence

from opreg.graph.tracing import trace_block
from opreg.graph.values import Block, Value
from opreg.ir.graph import Graph
from opreg.sharding.annotations import evaluate_sharding
from opreg.sharding.builtin_ops import BuiltinOp, match_builtin_op
from opreg.sharding.emitters import emit_node_copy
from opreg.sharding.layout import Layout, Sharding
from opreg.sharding.local_types import is_shardable
from opreg.sharding.plan import ShardingPlan, Shardings


def propagate(graph: Graph, *, inputs: Shardings = None, outputs: Shardings = None) -> Graph:
    """Propagate a graph's shardings to all of its tensors.

    Args:
        graph: A graph of global tensors.
        inputs: A sharding, or None to infer it, for each input of the graph.
        outputs: The same for each output.

    Returns:
        A copy of the graph in which `shard.shard` annotates every tensor, and every operand that
        its node requires in another sharding.

    Raises:
        CallError: Nothing is sharded, a sharding is not constant or does not fit its tensor, the
            shardings use several grids, or the graph contains a collective.
    """
    plan = ShardingPlan(graph, inputs, outputs)
    copies: dict[Value, Value] = {}
    sharding_values: dict[Sharding, Value] = {}

    def emit_annotation(value: Value, layout: Layout, for_users: bool) -> Value:
        is_omitted = layout == plan.get_layout(value) if for_users else value in plan.mutable_values
        if is_omitted or not is_shardable(value.type):
            return copies[value]
        if (sharding := plan.make_sharding(value, layout)) not in sharding_values:
            sharding_values[sharding] = sharding.as_value()
        result: Value = BuiltinOp.SHARD(
            copies[value], sharding_values[sharding], annotate_for_users=for_users
        )
        return result

    def define_values(values: Sequence[Value], new_values: Sequence[Value]) -> None:
        for value, new_value in zip(values, new_values, strict=True):
            copies[value] = new_value
            copies[value] = emit_annotation(value, plan.get_layout(value), for_users=False)

    def emit_graph(*arguments: Value) -> list[Value]:
        define_values(graph.inputs, arguments)
        for node in plan.nodes:
            required = zip(node.operands, plan.get_operand_layouts(node), strict=True)
            if node in plan.annotations:
                copies[node.results[0]] = emit_annotation(*next(required), for_users=True)
            elif match_builtin_op(node) is BuiltinOp.GET_SHARDING:
                copies[node.results[0]] = evaluate_sharding(node.results[0], node).as_value()
            else:
                operands = [emit_annotation(*pair, for_users=True) for pair in required]
                types = [value.type for value in node.results]
                define_values(node.results, emit_node_copy(node, operands, types, copies).results)
        pairs = zip(graph.outputs, plan.output_layouts, strict=True)
        return [emit_annotation(*pair, for_users=True) for pair in pairs]

    block = Block([value.type for value in graph.inputs])
    trace_block(block, emit_graph)
    return Graph(block, graph.output_tree, graph.input_types)
