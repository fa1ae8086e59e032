"""Rewriting: inserts nodes in the middle of a block, replaces nodes, and builds regions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opreg.device.tensors import as_tensor, get_tensor_type
from opreg.graph.nodes import Node
from opreg.graph.scope import current_scope, enter_scope
from opreg.graph.tracing import trace_into_block
from opreg.graph.values import Block, Use, Value
from opreg.model.ir_types import ScalarType
from opreg.model.tensor_type import TensorType
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr


@contextmanager
def before(node: Node) -> Iterator[None]:
    """Set the insertion point for a `with` block: each op call adds its node before `node`.

    The nodes are inserted when the `with` block ends, and discarded if it raises.

    Args:
        node: A node of a graph or module.

    Raises:
        CallError: `node` has been erased.
    """
    if node.block is None:
        raise CallError(f"the {node.spec.name} node has been erased")
    staging_block = Block((), node.block)
    with enter_scope(current_scope().with_recording(staging_block)):
        try:
            yield
        except BaseException:
            staging_block.discard_nodes()
            raise
    for new_node in staging_block.nodes:
        new_node.move_before(node)


def replace(node: Node, *values: Value) -> None:
    """Replace every use of each result of a node, and erase the node.

    Args:
        node: The node to replace.
        *values: One replacement for each result.

    Raises:
        CallError: The number of values is wrong, or one has an incompatible type or is not visible
            to a user. The graph is then unchanged.
    """
    if not isinstance(node, Node):
        raise CallError(
            f"replace takes a node, got {truncate_repr(node)}; a value has replace_with"
        )
    if len(values) != len(node.results):
        raise CallError(f"{node.spec.name} has {len(node.results)} results, got {len(values)}")
    undo_log: list[tuple[Use, Value]] = []
    try:
        for result, value in zip(node.results, values, strict=True):
            for use in result.uses:
                use.set(value)
                undo_log.append((use, result))
    except CallError:
        for use, result in undo_log:
            use.set(result)
        raise
    node.erase()


def block(function: Callable[..., object], *types: object) -> Block:
    """Trace a function into a block that an op can take as a region.

    Args:
        function: Called with one value per type. It may use values of the enclosing trace, and
            must itself call any terminator.
        *types: The argument types, given as for `opreg.trace`.

    Returns:
        The block.

    Raises:
        CallError: A type is invalid, or a call in `function` violates its op's contract.
    """
    region = Block(map(to_value_type, types), current_scope().recording)
    trace_into_block(region, function)
    return region


def to_value_type(argument: object) -> TensorType:
    """Convert a type, an array or the name of a scalar type to a type."""
    try:
        if isinstance(argument, str):
            return ScalarType(argument)
        return get_tensor_type(as_tensor(argument, None))
    except ValueError as error:
        raise CallError(str(error)) from None
