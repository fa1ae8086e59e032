"""Reads a graph's sharding annotations, and checks that the graph can be partitioned."""

from collections.abc import Iterator

from opreg.graph.nodes import Node
from opreg.graph.scope import current_scope, enter_scope
from opreg.graph.values import Block, Value
from opreg.ir.folding import call_on_constants
from opreg.ir.verifier import iter_symbol_uses
from opreg.sharding.builtin_ops import RANK_DEPENDENT_OPS, BuiltinOp, match_builtin_op
from opreg.sharding.layout import Sharding
from opreg.support.errors import CallError


def format_node_location(node: Node) -> str:
    """Format the op's name, preceded by the node's location in IR text if it has one."""
    name = node.spec.qualified_name
    return f"{node.location}: {name}" if node.location else name


def iter_reachable_nodes(root: Node) -> Iterator[Node]:
    """Yield `root`, the nodes in its regions, and those in the functions that any of them call."""
    worklist, visited_blocks = [root], set()
    for node in worklist:
        yield node
        if not node.is_plain_op:
            symbol_attrs = [
                attr for symbol in iter_symbol_uses(node) for attr in symbol.attrs.values()
            ]
            for block in [*node.regions, *symbol_attrs]:
                if isinstance(block, Block) and block not in visited_blocks:
                    visited_blocks.add(block)
                    worklist += block.nodes


def check_is_global(root: Node) -> None:
    """Raise CallError if `root` reaches a collective, or an op that depends on the rank."""
    for node in iter_reachable_nodes(root):
        if node.spec.effect == "collective" or match_builtin_op(node) in RANK_DEPENDENT_OPS:
            raise CallError(
                f"{format_node_location(node)} belongs in the program of one rank, "
                "but only a graph of global tensors can be partitioned"
            )


def evaluate_sharding(value: Value, user: Node) -> Sharding:
    """Return the constant that a value of the sharding type has. An error names `user`."""
    producer = value.node
    while match_builtin_op(producer) is BuiltinOp.GET_SHARDING:
        annotation = producer.inputs.source.node
        if match_builtin_op(annotation) is not BuiltinOp.SHARD:
            break
        producer = annotation.inputs.sharding.node
    is_sharding = match_builtin_op(producer) is BuiltinOp.SHARDING
    if not is_sharding or any(operand.constant_value is None for operand in producer.operands):
        raise CallError(
            f"{format_node_location(user)}: partitioning needs a sharding that is made of "
            "constants, or is that of a result of shard.shard"
        )
    with enter_scope(current_scope().with_recording(None)):
        sharding: Sharding = call_on_constants(producer)
    return sharding
