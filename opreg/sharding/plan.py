"""Decides the sharding of every value of a graph from a few annotations."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from math import prod
from typing import Literal

from opreg.graph.effects import find_captured_values, find_mutable_values, has_effects
from opreg.graph.nodes import Node
from opreg.graph.values import Value
from opreg.ir.graph import Graph
from opreg.model.ir_types import Symbol
from opreg.sharding.annotations import check_is_global, evaluate_sharding, format_node_location
from opreg.sharding.builtin_ops import BuiltinOp, match_builtin_op
from opreg.sharding.grid import Grid
from opreg.sharding.layout import (
    REPLICATED,
    DimSharding,
    Layout,
    Sharding,
    is_sharded,
    require_sharding,
)
from opreg.sharding.local_types import get_replicated_layout, remove_halos, resolve_layout
from opreg.sharding.rules import Loop, ShardingRule, has_sharding_rule
from opreg.sharding.shape_probe import TensorDim
from opreg.support.arguments import map_argument
from opreg.support.errors import CallError
from opreg.support.messages import format_count, truncate_repr

type Shardings = Sequence[Sharding | None] | None

_SAMPLE_SHARD_SIZES = frozenset([0, 1, 2, 3, 16])
"""The shard sizes that an op must accept for a dim of dynamic size to be sharded."""

_ASSUMED_DYNAMIC_SIZE = 64
"""The size that a dynamic dim counts as when operands are compared by element count."""


class ShardingPlan:
    """The sharding of each node's loops, and so the layout of each value.

    A forward sweep adopts the operands' shardings, the largest operands' first. A backward sweep
    adds those that all users of a value request, which cost no communication. Every choice is
    correct, because operands are resharded to the layout that their node requires.
    """

    def __init__(self, graph: Graph, inputs: Shardings, outputs: Shardings) -> None:
        if not isinstance(graph, Graph):
            raise CallError(f"expected a graph, such as module['main'], got {truncate_repr(graph)}")
        graph.verify()
        self.mutable_values = find_mutable_values(graph.block)
        """These stay replicated, so that all of their users see an in-place update."""
        self.annotations: dict[Node, Layout] = {}
        self.loop_shardings: dict[Node, dict[Loop, DimSharding]] = defaultdict(dict)
        self.requested_layouts: dict[Value, Layout] = {}
        """For each value that has users, the dim shardings on which they all agree."""
        self._first_grid: Symbol | None = None
        self._fixed_layouts: dict[Value, Layout] = {}
        self._inferred_layouts: dict[Value, Layout] = {}
        self._rules_by_key: dict[Hashable, ShardingRule] = {}
        self._rules_by_node: dict[Node, ShardingRule | None] = {}

        self._fix_input_layouts(graph, inputs)
        fixed_outputs = self._resolve_argument("output", graph.outputs, outputs)
        self._read_annotations(graph)
        grid_symbol = self._get_grid_symbol()
        self.nodes: list[Node] = _find_live_nodes(graph, self.annotations)
        self.grid: Grid = Grid.from_symbol(grid_symbol)
        self.symbol: Symbol = BuiltinOp.GRID(sym_name=grid_symbol.name, shape=self.grid.shape)
        self._propagate_layouts(graph, fixed_outputs)
        self.input_layouts: list[Layout] = list(map(self.get_layout, graph.inputs))
        self.output_layouts: list[Layout] = [
            fixed_outputs.get(index, self.get_layout(value))
            for index, value in enumerate(graph.outputs)
        ]

    def get_layout(self, value: Value) -> Layout:
        """Return the layout of `value`, which is replicated unless it was fixed or inferred."""
        layout = self._fixed_layouts.get(value) or self._inferred_layouts.get(value)
        if layout is None or value in self.mutable_values:
            return get_replicated_layout(value.type)
        return layout

    def make_sharding(self, value: Value, layout: Layout) -> Sharding:
        """Convert a layout of `value` to a sharding on the plan's grid."""
        return Sharding.from_layout(self.symbol, layout, value.type.shape or ())

    def get_operand_layouts(self, node: Node) -> list[Layout]:
        """Return the layout in which `node` requires each operand."""
        if node in self.annotations:
            return [self.annotations[node], ()]
        loops = self.loop_shardings[node].items()
        return _make_layouts(node.operands, [(loop.operands, sharding) for loop, sharding in loops])

    def get_result_layouts(self, node: Node) -> list[Layout]:
        """Return the layout in which `node` produces each result."""
        if node in self.annotations:
            return [self.annotations[node]]
        loops = self.loop_shardings[node].items()
        return _make_layouts(node.results, [(loop.results, sharding) for loop, sharding in loops])

    def _fix_input_layouts(self, graph: Graph, inputs: Shardings) -> None:
        for index, layout in self._resolve_argument("input", graph.inputs, inputs).items():
            if graph.inputs[index] in self.mutable_values and is_sharded(layout):
                raise CallError(f"input {index} is updated in place, so it cannot be sharded")
            self._fixed_layouts[graph.inputs[index]] = layout

    def _read_annotations(self, graph: Graph) -> None:
        for node in graph.block.nodes:
            check_is_global(node)
            if match_builtin_op(node) is BuiltinOp.SHARD:
                self._read_annotation(node)

    def _get_grid_symbol(self) -> Symbol:
        """Return the grid of the first resolved sharding. Raise CallError if there is none."""
        if self._first_grid is None:
            raise CallError("nothing is sharded; annotate a value with shard.shard, or give inputs")
        return self._first_grid

    def _propagate_layouts(self, graph: Graph, fixed_outputs: dict[int, Layout]) -> None:
        self._sweep_forward()
        self._request_layouts((graph.outputs[i], layout) for i, layout in fixed_outputs.items())
        self._sweep_backward()
        for value in graph.inputs:
            if value in self.requested_layouts:
                self._inferred_layouts[value] = self.requested_layouts[value]
        self._sweep_forward()

    def _resolve_argument(
        self, role: str, values: Sequence[Value], shardings: Shardings
    ) -> dict[int, Layout]:
        """Convert the `inputs` or `outputs` argument to layouts, by index."""
        if shardings is None:
            return {}
        if not isinstance(shardings, list | tuple) or len(shardings) != len(values):
            raise CallError(
                f"{role}s must list a sharding or None for each of the graph's "
                f"{format_count(len(values), role)}, got {truncate_repr(shardings)}"
            )
        return {
            index: self._resolve_sharding(sharding, values[index], f"{role} {index}")
            for index, sharding in enumerate(shardings)
            if sharding is not None
        }

    def _resolve_sharding(self, sharding: Sharding, value: Value, location: str) -> Layout:
        try:
            grid = require_sharding(sharding).grid
            self._first_grid = self._first_grid or grid
            if grid.shape != self._first_grid.shape:
                raise CallError(f"{sharding} is not on the grid {list(self._first_grid.shape)}")
            return resolve_layout(sharding, value.type)
        except CallError as error:
            raise CallError(f"{location}: {error}") from None

    def _read_annotation(self, node: Node) -> None:
        source, result = node.inputs.src, node.outputs.result
        sharding = evaluate_sharding(node.inputs.sharding, node)
        layout = self._resolve_sharding(sharding, source, format_node_location(node))
        # If either value is updated in place, the node stays a copy, as in the global graph.
        if self.mutable_values.isdisjoint([source, result]):
            self.annotations[node] = self._fixed_layouts[result] = layout
            if not node.attrs.annotate_for_users:
                self._fixed_layouts.setdefault(source, layout)

    def _get_rule(self, node: Node) -> ShardingRule | None:
        if node not in self._rules_by_node:
            self._rules_by_node[node] = None
            if has_sharding_rule(node):
                if (key := _make_rule_key(node)) not in self._rules_by_key:
                    self._rules_by_key[key] = ShardingRule(node)
                self._rules_by_node[node] = self._rules_by_key[key]
        return self._rules_by_node[node]

    def _sweep_forward(self) -> None:
        for node in self.nodes:
            self._shard_loops(node, "operands", list(map(self.get_layout, node.operands)))
            layouts = self.get_result_layouts(node)
            self._inferred_layouts.update(zip(node.results, layouts, strict=True))

    def _sweep_backward(self) -> None:
        for node in reversed(self.nodes):
            layouts = [
                self._fixed_layouts.get(value) or self.requested_layouts.get(value, ())
                for value in node.results
            ]
            self._shard_loops(node, "results", layouts)
            self._request_layouts(zip(node.operands, self.get_operand_layouts(node), strict=True))
            captures = find_captured_values(node)
            self._request_layouts((value, get_replicated_layout(value.type)) for value in captures)

    def _request_layouts(self, requests: Iterable[tuple[Value, Layout]]) -> None:
        for value, layout in requests:
            pairs = zip(layout, self.requested_layouts.get(value, layout), strict=True)
            self.requested_layouts[value] = tuple(a if a == b else REPLICATED for a, b in pairs)

    def _shard_loops(
        self, node: Node, side: Literal["operands", "results"], layouts: Sequence[Layout]
    ) -> None:
        """Shard more of the node's loops to match `layouts`, those of its operands or results."""
        if not any(map(is_sharded, layouts)) or (rule := self._get_rule(node)) is None:
            return
        values, selected = getattr(node, side), self.loop_shardings[node]
        element_counts: Counter[tuple[Loop, DimSharding]] = Counter()
        for loop in rule.loops:
            for tensor, dim in getattr(loop, side):
                if layouts[tensor] and (sharding := remove_halos(layouts[tensor])[dim]).axes:
                    element_counts[loop, sharding] += _estimate_element_count(values[tensor])
        for (loop, sharding), _ in element_counts.most_common():
            used_axes = {axis for other in selected.values() for axis in other.axes}
            is_available = loop not in selected and used_axes.isdisjoint(sharding.axes)
            if is_available and self._is_allowed(rule, selected | {loop: sharding}):
                selected[loop] = sharding

    def _is_allowed(self, rule: ShardingRule, shardings: dict[Loop, DimSharding]) -> bool:
        has_offsets = any(sharding.offsets for sharding in shardings.values())
        if has_offsets and any(loop.size is None for loop in shardings):
            return False  # A sharding has offsets for all of its sharded dims, or for none.
        return rule.allows_shards(
            {
                loop: _SAMPLE_SHARD_SIZES
                if loop.size is None
                else frozenset(sharding.get_shard_sizes(self.grid, loop.size))
                for loop, sharding in shardings.items()
            }
        )


def _estimate_element_count(value: Value) -> int:
    shape = value.type.shape or ()
    return prod([size if type(size) is int else _ASSUMED_DYNAMIC_SIZE for size in shape])


def _make_rule_key(node: Node) -> Hashable:
    """Return a key that is equal only for nodes with the same sharding rule."""
    return (
        type(node),
        id(node.keyword_values),  # Nodes with equal keywords usually share the tuple.
        *[map_argument(lambda value: value.type.text, group) for group in node.operand_groups],
        *[value.type.text for value in node.results],
        *[id(value.constant_value) for value in node.operands if node.reads_input_values],
    )


def _find_live_nodes(graph: Graph, annotations: Container[Node]) -> list[Node]:
    """Return the nodes that are not dead. No pass could remove a dead node's collectives."""
    live_values, nodes = set(graph.outputs), []
    for node in reversed(graph.block.nodes[:-1]):
        if not node.results or has_effects(node) or not live_values.isdisjoint(node.results):
            live_values.update(node.operands[: 1 if node in annotations else None])
            live_values.update(find_captured_values(node))
            nodes.append(node)
    return nodes[::-1]


def _make_layouts(
    values: Sequence[Value], shardings: Iterable[tuple[Iterable[TensorDim], DimSharding]]
) -> list[Layout]:
    layouts = [list(get_replicated_layout(value.type)) for value in values]
    for dims, sharding in shardings:
        for tensor, dim in dims:
            layouts[tensor][dim] = sharding
    return list(map(tuple, layouts))
