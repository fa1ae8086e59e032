"""Merges two all-reduces whose results are combined with the same reduction."""

from opreg import ir
from opreg.graph.effects import find_mutable_values
from opreg.graph.nodes import Node
from opreg.graph.values import Block
from opreg.ir.graph import Graph
from opreg.ir.module import Module
from opreg.sharding.builtin_ops import REDUCTIONS_BY_OP, BuiltinOp, match_builtin_op
from opreg.sharding.emitters import emit_node_copy


def merge_reductions(graph: Module | Graph | Block) -> int:
    """Rewrite `all_reduce(a) + all_reduce(b)` to `all_reduce(a + b)`, and likewise max and min.

    Every rank must apply it. It changes the order of a floating-point sum.

    Args:
        graph: The graph, module or block, which is modified in place.

    Returns:
        The number of merges.

    Raises:
        DefinitionError: `graph` does not verify.
    """
    block = ir.get_verified_block(graph)
    mutable, merge_count = find_mutable_values(block), 0
    for node in block.walk():
        if not _can_merge(node):
            continue
        first, second = (operand.node for operand in node.operands)
        inputs = [first.input, second.input]
        if mutable.isdisjoint(inputs):
            types = [node.results[0].type]
            with ir.before(node):
                combined = emit_node_copy(node, inputs, types, {})
                all_reduce = emit_node_copy(first, combined.results, types, {})
            ir.replace(node, *all_reduce.results)
            first.erase()
            second.erase()
            merge_count += 1
    return merge_count


def _can_merge(node: Node) -> bool:
    op = match_builtin_op(node)
    if op not in REDUCTIONS_BY_OP:
        return False
    producers = [operand.node for operand in node.operands]
    return all(
        match_builtin_op(producer) is BuiltinOp.ALL_REDUCE
        and producer.block is node.block
        and len(producer.result.uses) == 1
        and str(producer.reduction) == REDUCTIONS_BY_OP[op]
        and (producer.grid, producer.grid_axes) == (producers[0].grid, producers[0].grid_axes)
        and producer.input.type.dtype == producer.result.type.dtype
        and producer.input.type == node.results[0].type
        for producer in producers
    )
