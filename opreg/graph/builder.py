"""Adds nodes to a block, and copies nodes and blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opreg.graph.effects import find_written_operands, may_write
from opreg.graph.nodes import Node
from opreg.graph.values import Block, Value
from opreg.model.tensor_type import TensorType
from opreg.support.arguments import map_argument
from opreg.support.errors import CallError

type TypeGroup = TensorType | tuple[TensorType, ...] | None
"""The types of one port: one type, a tuple if it is dynamic, or None if it is absent."""

CAPTURED_UPDATE_MESSAGE = (
    "updates in place an array that the graph captured, which would change only the graph's copy; "
    "make the array an input of the graph, or an opreg.constant to reset it on each run"
)


class Builder:
    """Appends nodes to `block` without checking them against their ops' contracts."""

    __slots__ = ("block",)

    def __init__(self, block: Block) -> None:
        self.block = block

    def add_node[NodeT: Node](
        self,
        node_class: type[NodeT],
        operand_groups: tuple[object, ...] = (),
        keyword_values: tuple[object, ...] = (),
        result_types: Sequence[TypeGroup] = (),
    ) -> NodeT:
        """Append a node. The arguments have one item per input, keyword and output."""
        block = self.block
        node = object.__new__(node_class)
        node.operand_groups, node.keyword_values = operand_groups, keyword_values
        node.result_groups = tuple(
            [make_result_group(types, block, node) for types in result_types]
        )
        for operand in node.operands:
            operand.recorded_users.append(node)
        last = block.previous_link
        node.block, node.previous_link, node.next_link = block, last, block
        last.next_link = block.previous_link = node
        if node.needs_finalization:
            finalize_node(node)
        return node

    def copy_node(self, node: Node, value_map: dict[Value, Value]) -> Node:
        """Append a copy of `node`, reading operands from `value_map` and adding results to it."""
        operand_groups = [
            map_argument(lambda value: value_map.get(value, value), group)
            for group in node.operand_groups
        ]
        types = [map_argument(lambda value: value.type, group) for group in node.result_groups]
        keyword_values = self.copy_keywords(node, value_map)
        copy = self.add_node(type(node), tuple(operand_groups), keyword_values, types)
        value_map.update(zip(node.results, copy.results, strict=True))
        if hasattr(node, "text_source"):  # `copy_source_from`, inlined.
            copy.text_source = node.text_source
        return copy

    def copy_keywords(self, node: Node, value_map: dict[Value, Value]) -> tuple[object, ...]:
        """Return the keyword values of `node`, with each region copied into this block's scope."""
        if not node.spec.regions:
            return node.keyword_values
        return self.copy_regions(node.keyword_values, value_map)

    def copy_regions(
        self, keyword_values: Sequence[object], value_map: dict[Value, Value]
    ) -> tuple[object, ...]:
        """Return `keyword_values` with each block replaced by a copy that this block encloses."""

        def copy_region(value: object) -> object:
            return copy_block(value, self.block, value_map) if isinstance(value, Block) else value

        return tuple(map_argument(copy_region, value) for value in keyword_values)


def copy_block(original: Block, enclosing: Block | None, value_map: dict[Value, Value]) -> Block:
    """Return a deep copy of a block, and add each copied value to `value_map`."""
    builder = Builder(Block([value.type for value in original.arguments], enclosing))
    value_map.update(zip(original.arguments, builder.block.arguments, strict=True))
    for node in original.nodes:
        builder.copy_node(node, value_map)
    return builder.block


def make_result_group(types: TypeGroup, block: Block, node: Node) -> Any:
    """Create the result values of one output port."""
    if isinstance(types, tuple):
        return tuple([Value(result_type, block, node) for result_type in types])
    return types and Value(types, block, node)


def finalize_node(node: Node) -> None:
    """Set `region.node` for each region, and set or clear the affected constant values."""
    for region in node.regions:
        if region.node is not None:
            node.unlink_from_block()
            raise CallError(f"{node.spec.name}: the block is a region of {region.node.spec.name}")
        region.node = node
    if "constant" in node.spec.traits:
        node.result_groups[0].constant_value = node.attrs["value"]
    for value in find_written_operands(node) if may_write(node) else ():
        if (
            value.constant_value is not None
            and value in value.block.captured_constants.values()
            and node.regions
        ):
            node.unlink_from_block()
            raise CallError(f"{node.spec.name}: a region {CAPTURED_UPDATE_MESSAGE}")
        value.invalidate_constant()
