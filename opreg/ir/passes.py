"""The elimination of common subexpressions and of dead code.

Each pass changes a block in place, and returns the number of nodes that it erased. Both rely on
traits and effects alone, and know no op by name.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from opreg.device.tensors import get_array_family, to_host
from opreg.graph.constants import make_content_key
from opreg.graph.effects import find_mutable_values_in_scope, has_effects, may_write
from opreg.graph.nodes import Node
from opreg.graph.values import Block, Value
from opreg.runtime.cache_keys import UNCACHEABLE, make_exact_key

_STRUCTURAL_TRAITS = frozenset(["terminator", "symbol"])


class _ExpressionKey(NamedTuple):
    """Equal for two nodes that compute the same results."""

    node_class: type[Node]
    operands: Hashable
    attrs: tuple[Hashable, ...]
    result_types: tuple[str, ...]
    notes: frozenset[object]


def eliminate_common_subexpressions(block: Block) -> int:
    """Replace each effect-free node by an equal one that dominates it."""
    return _merge_equal_nodes(block, {}, find_mutable_values_in_scope(block))


def _merge_equal_nodes(
    block: Block, available: dict[_ExpressionKey, Node], mutable: set[Value]
) -> int:
    """Merge nodes into the `available` ones, which dominate the block."""
    erased_count, local_keys = 0, []
    for node in block.nodes:
        spec = node.spec
        if (node.ref_input_indices or spec.regions or spec.effect) and may_write(node):
            available.clear()  # Any two inputs of the graph may share memory.
        for region in node.regions if spec.regions else ():
            visible = {} if "isolated" in spec.traits else available
            erased_count += _merge_equal_nodes(region, visible, mutable)
        results = node.results
        if not results or spec.regions or has_effects(node) or not mutable.isdisjoint(results):
            continue
        if (key := _make_expression_key(node)) is None:
            continue
        if (original := available.setdefault(key, node)) is node:
            local_keys.append(key)
            continue
        for result, replacement in zip(results, original.results, strict=True):
            result.replace_with(replacement)
        node.erase()
        erased_count += 1
    for key in local_keys:
        available.pop(key, None)
    return erased_count


def _make_expression_key(node: Node) -> _ExpressionKey | None:
    """Return the node's key, or None if an attr cannot be compared exactly."""
    attrs = tuple(map(_make_attr_key, node.keyword_values[: len(node.spec.attrs)]))
    if UNCACHEABLE in attrs:
        return None
    is_commutative = "commutative" in node.spec.traits
    return _ExpressionKey(
        type(node),
        frozenset(node.operand_groups) if is_commutative else node.operand_groups,
        attrs,
        tuple([result.type.text for result in node.results]),
        frozenset(node.notes.items()),
    )


def _make_attr_key(value: object) -> Hashable:
    key = make_exact_key(value)
    if key is UNCACHEABLE and get_array_family(value):
        return make_content_key(to_host(value))
    return key


def eliminate_dead_code(block: Block) -> int:
    """Erase each effect-free node whose results are unused."""
    erased_count = 0
    for node in reversed(block.nodes):
        spec = node.spec
        # An op without outputs is assumed to exist for its effect, unless it is `pure`.
        is_removable = spec.outputs or "pure" in spec.traits
        if (
            is_removable
            and _STRUCTURAL_TRAITS.isdisjoint(spec.traits)
            and not any(result.is_used for result in node.results)
            and not has_effects(node)
        ):
            node.erase()
            erased_count += 1
        elif spec.regions:
            erased_count += sum(map(eliminate_dead_code, node.regions))
    return erased_count
