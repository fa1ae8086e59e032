"""Runs the nodes of a block in order, and frees each intermediate after its last use.

The first run for some input types checks every node and records a schedule, which later runs
with those types replay.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import is_not
from typing import Any, NamedTuple
from weakref import WeakSet

from opreg.device.tensors import copy_tensor
from opreg.graph.builtin_ops import EVALUATE_INTERFACE
from opreg.graph.effects import find_mutable_values, may_write
from opreg.graph.interfaces import find_method
from opreg.graph.nodes import Node
from opreg.graph.scope import Scope, current_scope
from opreg.graph.values import Block, Value
from opreg.ir import steps
from opreg.ir.slot_allocation import SlotAllocator
from opreg.ir.steps import ABSENT_SLOT, Evaluator, Slots, Step, UseCallback
from opreg.numerics.formatted import Formatted
from opreg.support.arguments import (
    flatten_arguments,
    map_argument,
    unflatten_arguments,
    unpack_results,
)
from opreg.support.caches import register_invalidation_callback
from opreg.support.errors import OpregError

# The schedules of one block hold at most this many steps in total. A shorter schedule counts as
# _MIN_SCHEDULE_COST steps.
_MAX_SCHEDULED_STEPS = 1 << 18
_MIN_SCHEDULE_COST = 256

_new_tuple = tuple.__new__  # Skips the Python-level constructor of a named tuple.


class Context(NamedTuple):
    """What the evaluator of an op needs to run the op's regions.

    Attributes:
        captured: The values from outside that the regions use. The evaluator receives them after
            its operands.
        use_callbacks: The function to call before each use of a value.
        mutable: The values that some node of the graph may update in place.
    """

    captured: Sequence[Value] = ()
    use_callbacks: Mapping[Value, UseCallback] = {}
    mutable: frozenset[Value] = frozenset()

    @classmethod
    def from_block(cls, block: Block) -> Context:
        """Create the context of a block that captures no values.

        Args:
            block: The block of a graph, or the body of a function.

        Returns:
            The context.
        """
        has_writes = any(map(may_write, block.nodes))
        return cls(mutable=frozenset(find_mutable_values(block) if has_writes else ()))

    def compile_block(
        self,
        block: Block,
        borrowed: Sequence[Value] | None = None,
        use_callbacks: Mapping[Value, UseCallback] | None = None,
    ) -> CompiledBlock:
        """Compile a block to run in this context.

        Args:
            block: A region of the op.
            borrowed: Values to return instead of what the block yields. They are not copied, so
                they may share memory with the inputs.
            use_callbacks: Further functions to call before each use of a value, also in nested
                regions.

        Returns:
            The compiled block. Its `run` takes the block's arguments, then the captured values.
        """
        callbacks = {**self.use_callbacks, **(use_callbacks or {})}
        return CompiledBlock(block, self._replace(use_callbacks=callbacks), borrowed)


class _ScheduleKey(NamedTuple):
    """Everything that the plans and constants of a schedule depend on."""

    scope: Scope
    input_types: tuple[tuple[type, Hashable, Hashable, Hashable], ...]
    """The array type, dtype, shape and placement of each input."""


class _Schedule(NamedTuple):
    """The recording of one run."""

    initial_slots: Slots
    steps: list[tuple[Any, ...]]
    """Each Step as an exact tuple, which CPython unpacks faster than a named one."""
    nodes: list[Node]
    """The node of each step."""


_blocks_with_schedules: WeakSet[CompiledBlock] = WeakSet()


def _clear_schedules() -> None:
    while _blocks_with_schedules:
        _blocks_with_schedules.pop().schedules.clear()


register_invalidation_callback(_clear_schedules)


class CompiledBlock:
    """A block with its slots allocated. It does not follow later edits of the block."""

    def __init__(
        self, block: Block, context: Context, borrowed: Sequence[Value] | None = None
    ) -> None:
        self.schedules: dict[_ScheduleKey | None, _Schedule] = {}
        self._context = context
        inputs = [*block.arguments, *context.captured]
        *nodes, terminator = block.nodes
        outputs = terminator.operands if borrowed is None else borrowed
        constants = {node.results[0]: node for node in nodes if "constant" in node.spec.traits}
        self._nodes = [node for node in nodes if "constant" not in node.spec.traits]
        self.updates_inputs = not context.mutable.isdisjoint(inputs)

        self._views: set[Value] = set()  # Results that may alias an operand.
        allocator = SlotAllocator([*inputs, *constants])
        self._wirings = allocator.wire_nodes(self._nodes, outputs, self._find_evaluator)
        self._slot_count, slot_by_value = allocator.slot_count, allocator.slot_by_value
        self._constant_nodes = {slot_by_value[value]: node for value, node in constants.items()}
        self._read_outputs = steps.make_slot_reader([slot_by_value[value] for value in outputs])
        callbacks = context.use_callbacks
        self._output_callbacks = [callbacks[value] for value in outputs if value in callbacks]

        # Each run copies the constants that it may update or return, and the outputs that are an
        # input, a view or an earlier output.
        owned = set(outputs if borrowed is None else ())
        self._copied_slots = [
            slot_by_value[value]
            for value in constants
            if value in owned or value in context.mutable
        ]
        aliases = self._views.union(inputs) - context.mutable.intersection(block.arguments)
        first_index = {value: index for index, value in reversed(list(enumerate(outputs)))}
        self._copied_outputs = [
            index
            for index, value in enumerate(outputs)
            if value in owned and (value in aliases or first_index[value] != index)
        ]

    def _find_evaluator(self, node: Node, captured: Sequence[Value]) -> Evaluator | None:
        """Return the node's evaluator, or None if it runs through the checked path to a kernel."""
        context = self._context._replace(captured=captured)
        make_evaluator = find_method(node, EVALUATE_INTERFACE, "evaluator")
        may_alias = find_method(node, EVALUATE_INTERFACE, "may_alias")
        if make_evaluator is None or may_alias is None:
            return _make_region_kernel_evaluator(node, context) if node.regions else None
        evaluator: Evaluator = make_evaluator(node, context)
        if not may_alias(node):
            return evaluator
        if context.mutable:
            return lambda *values: list(map(copy_tensor, evaluator(*values)))
        self._views.update(node.results)
        return evaluator

    def run(
        self,
        arrays: Sequence[object],
        check_inputs: Callable[[Sequence[object]], Sequence[object]] | None = None,
        backend_names: list[str] | None = None,
    ) -> list[Any]:
        """Run the block, and return its outputs.

        `check_inputs` validates inputs of new types, and converts them to tensors. The backend that
        runs each node is appended to `backend_names`.
        """
        try:
            key: _ScheduleKey | None = _make_schedule_key(arrays)
            schedule = self.schedules.get(key)
        except (AttributeError, TypeError):  # An input is not a tensor, or its shape is unhashable.
            key = schedule = None
        if schedule is not None and backend_names is None:
            return self._replay_schedule(schedule, arrays)
        if check_inputs is not None and any(map(is_not, tensors := check_inputs(arrays), arrays)):
            return self.run(tensors, check_inputs, backend_names)
        return self._record_schedule(key, arrays, [] if backend_names is None else backend_names)[1]

    def make_loop_runner(self) -> Callable[[Sequence[object]], list[Any]]:
        """Return a faster `run` for a loop whose inputs have the same types in every iteration."""
        schedule: _Schedule | None = None

        def run_iteration(arrays: Sequence[object]) -> list[Any]:
            nonlocal schedule
            if schedule is None:
                key = _make_schedule_key(arrays)
                if (schedule := self.schedules.get(key)) is None:
                    schedule, results = self._record_schedule(key, arrays, [])
                    return results
            return self._replay_schedule(schedule, arrays)

        return run_iteration

    def _replay_schedule(self, schedule: _Schedule, arrays: Sequence[object]) -> list[Any]:
        slots = self._initialize_slots(schedule.initial_slots, arrays)
        try:
            for function, wiring, state in schedule.steps:
                function(slots, wiring, state)
        except OpregError as error:
            pairs = zip(map(Step._make, schedule.steps), schedule.nodes, strict=True)
            steps.add_error_location(
                error, next(node for step, node in pairs if step.wiring is wiring)
            )
            raise
        return self._collect_outputs(slots)

    def _record_schedule(
        self, key: _ScheduleKey | None, arrays: Sequence[object], backend_names: list[str]
    ) -> tuple[_Schedule, list[Any]]:
        """Run with every node checked, and cache the schedule under `key`."""
        schedule = _Schedule([None] * self._slot_count, [], [])
        for slot, node in self._constant_nodes.items():
            schedule.initial_slots[slot] = steps.load_constant(node, arrays)
        slots = self._initialize_slots(schedule.initial_slots, arrays)
        constant_slots = (self._constant_nodes.keys() - self._copied_slots) | {ABSENT_SLOT}
        dynamic_slots: set[int] = set()
        callbacks = self._context.use_callbacks
        for node, wiring in zip(self._nodes, self._wirings, strict=True):
            try:
                for value in filter(callbacks.__contains__, node.operands) if callbacks else ():
                    step = steps.make_callback_step(node, wiring, callbacks[value])
                    step.function(slots, step.wiring, step.state)
                    schedule.steps.append(tuple(step))
                    schedule.nodes.append(node)
                step, name = steps.run_and_record(
                    slots, wiring, node, constant_slots, dynamic_slots
                )
            except OpregError as error:
                steps.add_error_location(error, node)
                raise
            schedule.steps.append(tuple(step))
            schedule.nodes.append(node)
            backend_names.append(name)
        cost = max(len(schedule.steps), _MIN_SCHEDULE_COST)
        if len(self.schedules) * cost >= _MAX_SCHEDULED_STEPS:
            self.schedules.clear()
        if key is not None:
            self.schedules[key] = schedule
            _blocks_with_schedules.add(self)
        return schedule, self._collect_outputs(slots)

    def _initialize_slots(self, initial_slots: Slots, arrays: Sequence[object]) -> Slots:
        slots = initial_slots.copy()
        slots[1 : len(arrays) + 1] = arrays
        for slot in self._copied_slots:
            slots[slot] = copy_tensor(slots[slot])
        return slots

    def _collect_outputs(self, slots: Slots) -> list[Any]:
        for callback in self._output_callbacks:
            callback(None, ())
        outputs = [*self._read_outputs(slots)]
        for index in self._copied_outputs:
            outputs[index] = copy_tensor(outputs[index])
        return outputs


def _make_schedule_key(arrays: Sequence[Any]) -> _ScheduleKey:
    types = [(type(array), array.dtype, array.shape, _get_placement(array)) for array in arrays]
    return _new_tuple(_ScheduleKey, (current_scope(), tuple(types)))


def _get_placement(array: object) -> Hashable:
    """Return the device of an array, and its format if it has one."""
    if type(array) is Formatted:
        return array.format, _get_placement(array.data)
    return getattr(array, "device", None)


def _make_region_kernel_evaluator(node: Node, context: Context) -> Evaluator:
    """Return an evaluator that calls the op's kernel with a Python function for each region."""
    compiled_regions = {block: context.compile_block(block) for block in node.regions}
    operator, operand_count = node.bound_operator, len(node.operands)

    def evaluate_node(*values: object) -> list[Any]:
        def wrap_region(region: object) -> object:
            if not isinstance(region, Block):
                return region

            def run_region(*arguments: object) -> object:
                results = compiled_regions[region].run([*arguments, *values[operand_count:]])
                return results[0] if len(results) == 1 else tuple(results)

            run_region.is_region = True  # type: ignore[attr-defined]
            return run_region

        inputs = unflatten_arguments(node.operand_groups, values)
        pairs = zip(operator.signature.keywords, node.keyword_values, strict=True)
        keywords = {name: map_argument(wrap_region, value) for name, value in pairs}
        returned = operator.call(*inputs, **keywords)
        results = flatten_arguments(unpack_results(node.spec.outputs, returned))
        steps.check_results(node, results)
        return results

    return evaluate_node
