"""Effect analysis: which values a node reads and writes, and whether it has side effects."""

from collections.abc import Iterator

from opreg.graph.nodes import Node
from opreg.graph.values import Block, Value
from opreg.model.ir_types import Symbol
from opreg.support.arguments import flatten_arguments

type _MutableValueCache = dict[Block, set[Value]]


def _iter_child_nodes(node: Node) -> Iterator[Node]:
    return (child for region in node.regions for child in region.nodes)


def has_python_region(node: Node) -> bool:
    """Return whether a region of the node is an untraced Python function."""
    return len(node.regions) < len(flatten_arguments(node.region_groups))


def _get_callees(node: Node) -> list[Symbol]:
    if node.spec.effect != "stateful":
        return []
    return [value for value in node.keyword_values if isinstance(value, Symbol)]


def has_effects(node: Node) -> bool:
    """Return whether running the node does more than compute its results.

    An op with regions is free of effects only if it is `pure` and so are the nodes in its regions.
    """
    spec = node.spec
    if spec.effect or node.ref_input_indices:
        return True
    return bool(spec.regions) and (
        "pure" not in spec.traits
        or has_python_region(node)
        or any(map(has_effects, _iter_child_nodes(node)))
    )


def may_write(node: Node) -> bool:
    """Return whether the node, a nested node or a callee may update a tensor in place."""
    if node.ref_input_indices or _get_callees(node):
        return True
    return bool(node.spec.regions) and (
        has_python_region(node) or any(map(may_write, _iter_child_nodes(node)))
    )


def find_written_operands(node: Node, cache: _MutableValueCache | None = None) -> list[Value]:
    """Return the operands that are refs, or that a region or callee may update in place."""
    if node.ref_input_indices:
        return flatten_arguments([node.operand_groups[index] for index in node.ref_input_indices])
    callees, cache = _get_callees(node), {} if cache is None else cache
    bodies = node.regions + [
        value for callee in callees for value in callee.attrs.values() if isinstance(value, Block)
    ]
    has_unknown_body = has_python_region(node) or not all(callee.op for callee in callees)
    if not has_unknown_body and all(
        find_mutable_values(body, cache).isdisjoint(body.arguments) for body in bodies
    ):
        return []
    input_names = {region.arguments for region in node.spec.regions}
    if not input_names or None in input_names:
        return node.operands
    return flatten_arguments([node.inputs[name] for name in input_names if name])


def find_mutable_values(block: Block, cache: _MutableValueCache | None = None) -> set[Value]:
    """Return the values whose elements some node of the block may change."""
    cache = {} if cache is None else cache
    if block in cache:
        return cache[block]
    cache[block] = set(block.arguments)  # The conservative result for a recursive call.
    mutable: set[Value] = set()
    for node in block.nodes:
        if node.ref_input_indices or node.spec.regions or node.spec.effect:
            written = find_written_operands(node, cache)
            ref_results = flatten_arguments([node.result_groups[index] for index in node.spec.refs])
            mutable.update(written, ref_results)
            for region in node.regions:
                mutable.update(
                    find_mutable_values(region, cache), region.arguments if written else ()
                )
    cache[block] = mutable
    return mutable


def find_captured_values(node: Node) -> list[Value]:
    """Return the values defined outside the node that its regions use, in order of first use."""
    captured: dict[Value, None] = {}
    for region in node.regions:
        for child in region.nodes:
            used = (
                child.operands + find_captured_values(child)
                if child.spec.regions
                else child.operands
            )
            captured.update({value: None for value in used if value.block is not region})
    return list(captured)


def find_mutable_values_in_scope(block: Block) -> set[Value]:
    """Return the values that some node of the block, or of an enclosing block, may change."""
    # A block that is still being traced has no node, so the enclosing blocks do not reach it.
    unattached = [
        ancestor
        for ancestor in block.iter_ancestors()
        if not ancestor.node or ancestor.enclosing is None
    ]
    return set().union(*map(find_mutable_values, unattached))
