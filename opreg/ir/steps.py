"""The steps of the interpreter. Each runs one node, reading and writing a list of slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from operator import itemgetter
from typing import Any, NamedTuple

from opreg.device.backend import REFERENCE
from opreg.device.tensors import as_tensor, move_like
from opreg.graph.nodes import Node
from opreg.graph.scope import current_scope
from opreg.model.ir_types import are_compatible, is_tensor
from opreg.model.tensor_type import TensorType
from opreg.runtime.binding import Plan
from opreg.support.arguments import map_argument
from opreg.support.errors import CallError, OpregError
from opreg.support.messages import format_count

type Slots = list[Any]
type SlotGroup = int | tuple[int, ...]
"""The slot of one port, or a tuple of slots for a dynamic port."""
type SlotReader = Callable[[Slots], Sequence[Any]]
type Evaluator = Callable[..., Sequence[Any]]
type UseCallback = Callable[[Node | None, Sequence[Any]], None]
"""Takes a node that is about to run and its operands, or None if the value leaves the block."""

ABSENT_SLOT = 0
"""The slot of every absent optional port. It always holds None."""


class KernelWiring(NamedTuple):
    """The slots of a node that runs through its op's generated `step` function."""

    source_groups: Sequence[SlotGroup]
    sources: Sequence[int]
    """The slots of all operands, in one flat list."""
    targets: Sequence[int]
    """The slots of all results, in one flat list."""
    slot_indices: tuple[SlotGroup, ...]
    """What `step` unpacks: a group for each input and output, then the slots to clear."""


class EvaluatorWiring(NamedTuple):
    """The slots of a node that runs through an evaluator, with no checks."""

    read_operands: SlotReader
    targets: Sequence[int]
    dead_slots: Sequence[int]
    evaluator: Evaluator


type Wiring = KernelWiring | EvaluatorWiring


class Step(NamedTuple):
    """One recorded call, which is replayed as `function(slots, wiring, state)`."""

    function: Callable[..., object]
    wiring: object
    state: object


class _CallbackTarget(NamedTuple):
    node: Node
    callback: UseCallback


def make_slot_reader(slots: Sequence[int]) -> SlotReader:
    """Return a function that reads `slots` from a list, as a sequence of any length."""
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def run_and_record(
    slots: Slots, wiring: Wiring, node: Node, constant_slots: Set[int], dynamic_slots: set[int]
) -> tuple[Step, str]:
    """Run a node with every check. Return the step that replays it, and the backend's name.

    `dynamic_slots` holds the slots whose types depend on tensor values, and is updated. A node
    that reads one of them is checked again on every run.
    """
    if isinstance(wiring, EvaluatorWiring):
        _run_evaluator(slots, wiring, None)
        has_static_types = all(result.type.is_static for result in node.results)
        # The replay unpacks an exact tuple, which CPython does faster than a named one.
        step, backend_name = Step(_run_evaluator, tuple(wiring), None), REFERENCE
    else:
        plan = _plan_and_run_kernel(slots, wiring, node)
        has_static_types = dynamic_slots.isdisjoint(wiring.sources) and plan.has_static_types()
        if has_static_types and node.reads_input_values:
            pairs = zip(node.spec.inputs, wiring.source_groups, strict=True)
            has_static_types = all(slot in constant_slots for port, slot in pairs if port.values)
        backend_name = plan.backend_name
        if has_static_types:
            step = Step(node.bound_operator.functions["step"], wiring.slot_indices, plan)
        else:
            step = Step(_plan_and_run_kernel, wiring, node)
    if not has_static_types:
        dynamic_slots.update(wiring.targets)
    elif dynamic_slots:
        dynamic_slots.difference_update(wiring.targets)
    return step, backend_name


def _run_evaluator(slots: Slots, wiring: EvaluatorWiring, _: None) -> None:
    read_operands, targets, dead_slots, evaluator = wiring
    results = evaluator(*read_operands(slots))
    if len(targets) == 1:  # The common case, five times as fast as the loop.
        (slots[targets[0]],) = results
    else:
        for target, result in zip(targets, results, strict=True):
            slots[target] = result
    for slot in dead_slots:
        slots[slot] = None


def _plan_and_run_kernel(slots: Slots, wiring: KernelWiring, node: Node) -> Plan:
    """Check a node against its run-time operands, run it, and return its plan."""
    functions = node.bound_operator.functions
    inputs = [map_argument(slots.__getitem__, group) for group in wiring.source_groups]
    plan: Plan | None = functions["plan"](current_scope(), *inputs, *node.keyword_values)
    if plan is None:
        raise CallError(f"{node.spec.name}: an input is an optional output that was not produced")
    functions["step"](slots, wiring.slot_indices, plan)
    if hasattr(node, "text_source"):  # IR text may declare more than the rules could confirm.
        check_results(node, [slots[slot] for slot in wiring.targets])
    return plan


def check_results(node: Node, results: Sequence[Any]) -> None:
    """Check run-time results against the shapes that the node declares."""
    values = node.results
    if len(results) != len(values):
        actual_count = format_count(len(results), "result")
        raise CallError(f"{node.spec.name}: returned {actual_count}, not {len(values)}")
    for value, result in zip(values, results, strict=True):
        declared = value.type
        if result is not None and declared.shape is not None and result.shape != declared.shape:
            actual = TensorType.create_unchecked(
                declared.dtype, tuple(result.shape), declared.format
            )
            if not are_compatible(actual, declared):
                raise CallError(
                    f"{node.spec.name}: returned {actual}, but the declared type is {declared}"
                )


def make_callback_step(node: Node, wiring: Wiring, callback: UseCallback) -> Step:
    """Create a step that passes the operands of `node`, which runs next, to `callback`."""
    if isinstance(wiring, EvaluatorWiring):
        read_operands = wiring.read_operands
    else:
        read_operands = make_slot_reader(wiring.sources)
    return Step(_run_callback, read_operands, _CallbackTarget(node, callback))


def _run_callback(slots: Slots, read_operands: SlotReader, target: _CallbackTarget) -> None:
    target.callback(target.node, read_operands(slots))


def load_constant(node: Node, inputs: Sequence[object]) -> object:
    """Return a constant's value: a tensor on the device of `inputs`, or a scalar on the host."""
    value = as_tensor(node.attrs["value"], None)
    return move_like(value, inputs) if is_tensor(node.results[0].type) else value


def add_error_location(error: OpregError, node: Node | None) -> None:
    """Prefix the message with the location of `node`, unless an inner node has added its own."""
    location = node and node.location
    if location and len(error.args) == 1 and not str(error).startswith(f"{location.file}:"):
        error.args = (f"{location}: {error}",)
