"""Builds blocks by calling Python functions on graph values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opreg.graph.builder import Builder
from opreg.graph.builtin_ops import YIELD_OP, load_node_class
from opreg.graph.constants import capture_constant
from opreg.graph.nodes import Node
from opreg.graph.scope import current_scope, enter_scope
from opreg.graph.values import Block, Value
from opreg.infer.checker import Checker
from opreg.model.ir_types import join_types
from opreg.model.limits import MAX_NESTING
from opreg.model.tensor_type import TensorType
from opreg.support.arguments import flatten_argument, map_argument
from opreg.support.errors import CallError
from opreg.support.messages import format_count, truncate_repr

type _Types = tuple[TensorType, ...]


def map_tree(tree: object, transform: Callable[[Any], object]) -> Any:
    """Apply `transform` to each leaf but None of nested tuples, lists and dicts."""
    if isinstance(tree, dict):
        return {key: map_tree(item, transform) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        constructor: Callable[[list[object]], object] = getattr(tree, "_make", type(tree))
        return constructor([map_tree(item, transform) for item in tree])
    return None if tree is None else transform(tree)


def trace_into_block(block: Block, function: Callable[..., object]) -> object:
    """Call `function` on the block's arguments, with each op call adding a node to the block."""
    if not callable(function):
        raise CallError(f"trace: expected a function, got {truncate_repr(function)}")
    # Two levels are reserved for the module and the function that IR text puts around a graph.
    if len(list(block.iter_ancestors())) >= MAX_NESTING:
        raise CallError(f"trace: regions are nested more than {MAX_NESTING} deep")
    try:
        with enter_scope(current_scope().with_recording(block)):
            return function(*block.arguments)
    except BaseException:
        block.discard_nodes()
        raise


def trace_block(block: Block, function: Callable[..., object]) -> object:
    """Trace `function` into the block, and end the block by yielding what it returned.

    Return the function's result with each leaf replaced by its index among the yielded values.
    """
    yielded: list[Value] = []

    def add_output(leaf: object) -> int:
        if isinstance(leaf, Node):
            raise CallError(f"trace: return the outputs of the {leaf.spec.name} node, not the node")
        if isinstance(leaf, Value) and not block.is_value_visible(leaf):
            raise CallError("trace: the function returned a value of another trace")
        yielded.append(capture_constant(block, leaf))
        return len(yielded) - 1

    output_tree = map_tree(trace_into_block(block, function), add_output)
    Builder(block).add_node(load_node_class(YIELD_OP), (tuple(yielded),))
    return output_tree


def trace_regions(
    checker: Checker, types: Sequence[object], keywords: Sequence[object]
) -> list[object]:
    """Return `keywords` with each function that is passed as a region traced into a block.

    A loop is traced again until a fixed point: while its results have wider types than its
    arguments, or while it updates a constant that it may already have read.
    """
    spec, enclosing = checker.spec, current_scope().recording
    argument_types: dict[str, _Types] = {
        port.name: flatten_argument(group) for port, group in zip(spec.inputs, types, strict=True)
    }
    has_loop = any(region.loop for region in spec.regions)
    new_blocks: list[Block] = []

    def trace_region(port_name: str, region: object) -> object:
        if isinstance(region, Block) or not callable(region):
            return region
        new_blocks.append(Block(argument_types[port_name], enclosing))
        trace_block(new_blocks[-1], region)
        return new_blocks[-1]

    while True:
        traced, widened = list(keywords), dict(argument_types)
        invalidated_count = _count_invalidated_constants(enclosing)
        for index, region in enumerate(spec.regions, len(spec.attrs)):
            if (name := region.arguments) is not None:
                first_new = len(new_blocks)
                traced[index] = map_argument(partial(trace_region, name), keywords[index])
                for block in new_blocks[first_new:] if region.loop else ():
                    widened[name] = _widen_loop_types(checker, region.name, widened[name], block)
        if widened == argument_types and not (
            has_loop and _count_invalidated_constants(enclosing) != invalidated_count
        ):
            return traced
        while new_blocks:
            new_blocks.pop().discard_nodes()
        argument_types.update(widened)


def _count_invalidated_constants(block: Block | None) -> int:
    ancestors = block.iter_ancestors() if block else ()
    return sum(ancestor.invalidated_constant_count for ancestor in ancestors)


def _widen_loop_types(checker: Checker, region_name: str, types: _Types, body: Block) -> _Types:
    """Join the argument `types` of a loop with the types that its body yields."""
    yielded = [value.type for value in body.terminator.operands]
    if len(yielded) != len(types):
        raise checker.make_call_error(
            f"{region_name!r} must return {format_count(len(types), 'value')}, one per argument; "
            f"got {truncate_repr(list(map(str, yielded)))}"
        )
    try:
        return tuple(map(join_types, types, yielded))
    except ValueError as error:
        raise checker.make_call_error(
            f"{region_name!r} must return the types of its arguments; got {error}"
        ) from None
