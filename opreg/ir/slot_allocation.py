"""Assigns each value of a block to a slot, and reuses a slot after its value's last use."""

from collections.abc import Callable, Iterable, Sequence

from opreg.graph.effects import find_captured_values
from opreg.graph.nodes import Node
from opreg.graph.values import Value
from opreg.ir.steps import (
    ABSENT_SLOT,
    Evaluator,
    EvaluatorWiring,
    KernelWiring,
    Wiring,
    make_slot_reader,
)
from opreg.support.arguments import map_argument


class SlotAllocator:
    """Allocates for one block. The values in `pinned` get the slots from 1 on, and keep them."""

    def __init__(self, pinned: Sequence[Value]) -> None:
        self.slot_by_value = {value: slot for slot, value in enumerate(pinned, ABSENT_SLOT + 1)}
        self.slot_count = len(self.slot_by_value) + 1
        self._free_slots: list[int] = []
        self._last_user: dict[Value, Node | None] = {}

    def wire_nodes(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        find_evaluator: Callable[[Node, Sequence[Value]], Evaluator | None],
    ) -> list[Wiring]:
        """Return the wiring of each node. `find_evaluator` takes a node and what it captures."""
        captures = {node: find_captured_values(node) for node in nodes if node.spec.regions}
        for node in nodes:
            used = [*node.operands, *node.results, *captures.get(node, ())]
            self._last_user.update(dict.fromkeys(used, node))
        self._last_user.update(dict.fromkeys([*self.slot_by_value, *outputs]))
        wirings = []
        for node in nodes:
            captured = captures.get(node, ())
            may_have_evaluator = not node.is_plain_op or node.spec.interfaces
            evaluator = find_evaluator(node, captured) if may_have_evaluator else None
            wirings.append(self._wire_node(node, captured, evaluator))
        return wirings

    def _wire_node(
        self, node: Node, captured: Sequence[Value], evaluator: Evaluator | None
    ) -> Wiring:
        get_slot = self.slot_by_value.__getitem__
        inputs, results = [*node.operands, *captured], node.results
        sources = list(map(get_slot, inputs))
        released = self._release_slots(node, inputs)  # A result may reuse an operand's slot.
        targets = list(map(self._allocate_slot, results))
        unused = self._release_slots(node, results)
        dead_slots = tuple({*released}.difference(targets).union(unused))
        if evaluator is not None:
            return EvaluatorWiring(make_slot_reader(sources), targets, dead_slots, evaluator)
        if not node.has_variadic_ports:
            return KernelWiring(sources, sources, targets, (*sources, *targets, dead_slots))
        groups = [
            ABSENT_SLOT if group is None else map_argument(get_slot, group)
            for group in node.operand_groups + node.result_groups
        ]
        source_groups = groups[: len(node.operand_groups)]
        return KernelWiring(source_groups, sources, targets, (*groups, dead_slots))

    def _allocate_slot(self, value: Value) -> int:
        if self._free_slots:
            slot = self._free_slots.pop()
        else:
            slot = self.slot_count
            self.slot_count += 1
        self.slot_by_value[value] = slot
        return slot

    def _release_slots(self, node: Node, values: Iterable[Value]) -> list[int]:
        """Free and return the slots of those `values` whose last user is `node`."""
        last_user, slot_by_value = self._last_user, self.slot_by_value
        slots = list({slot_by_value[value]: None for value in values if last_user[value] is node})
        self._free_slots += slots
        return slots
