"""scf.forall and its terminator.

The region computes an iteration's tiles from the outputs as they were before the loop. The
combining ops then update the results, always in iteration order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial

import numpy as np

import opreg
from opreg.device.backend import REFERENCE, find_backend
from opreg.device.tensors import (
    block_gradients,
    get_array_family,
    move_like,
    to_host,
)
from opreg.graph.effects import find_captured_values, find_mutable_values, has_effects
from opreg.ir import Context, parse_attribute
from opreg.ir.steps import add_error_location, make_slot_reader
from opreg.model.ir_types import INDEX
from opreg.numerics.storage import NDArray
from opreg.runtime.inputs import get_input_types
from opreg.runtime.kernels import find_kernel
from opreg.support.arguments import unflatten_arguments
from opreg.support.messages import format_count
from opreg_ops import core, scf
from opreg_ops._common.mixed_lists import check_operand_count, merge_operands
from opreg_ops._common.output_types import get_shape
from opreg_ops._common.verification import (
    check_types,
    verify_one_region,
)
from opreg_ops.scf.references import races, scheduling
from opreg_ops.scf.references.races import Accesses, Iteration
from opreg_ops.tensor.references.slices import Box

_BOUNDS = ("staticLowerBound", "staticUpperBound", "staticStep")
_MIN_THREADED_TILE_SIZE = 1 << 16  # Elements. Larger tiles use threads from the first iteration.


def get_parent_result(node: opreg.Node, idx: int) -> opreg.Value:
    loop: opreg.Node = node.parent
    return loop.results[idx]


def get_yielding_ops(node: opreg.Node) -> list[opreg.Node]:
    return node.regions[0].nodes


def verify_forall(node: scf.Forall) -> None:
    verify_one_region(node)
    for name, operands in zip(_BOUNDS, node.inputs, strict=False):
        check_operand_count(name, node.attrs[name], operands)
    loop_count, types = len(node.staticStep), [value.type for value in node.inputs.outputs]
    if any(output_type.shape is None for output_type in types):
        raise ValueError("its outputs must have a rank")
    check_types(
        "the arguments of its region", node.regions[0].arguments, [*[INDEX] * loop_count, *types]
    )
    check_types("its results", node.results, types)
    if not core.InParallelOpInterface.of(node.regions[0].terminator):
        raise ValueError("its region must end with scf.forall.in_parallel")
    shared = {*node.regions[0].arguments, *find_captured_values(node)}
    if not shared.isdisjoint(find_mutable_values(node.regions[0])):
        raise ValueError("its region updates in place a tensor that all iterations share")
    if node.mapping is not None:
        mapping = parse_attribute(node.mapping.text)
        if (
            not isinstance(mapping, list)
            or len(mapping) not in (0, loop_count)
            or str in map(type, mapping)
        ):
            raise ValueError(
                f"mapping must list {format_count(loop_count, 'attribute')}, one for each range"
            )


def verify_in_parallel(node: scf.ForallInParallel) -> None:
    check_types("the arguments of its region", node.regions[0].arguments, ())
    outputs = [value for value in node.block.arguments if value.type != INDEX]
    for inner in core.InParallelOpInterface(node).get_yielding_ops():
        if (combining := core.ParallelCombiningOpInterface.of(inner)) is None:
            name = inner.spec.qualified_name
            raise ValueError(f"it may hold only ops with ParallelCombiningOpInterface, not {name}")
        if inner.results:
            raise ValueError("a combining op cannot have results", inner)
        uses = combining.get_updated_destinations()
        if not uses or any(use.value not in outputs for use in uses):
            raise ValueError("its destination must be an output argument of its own forall", inner)


def make_evaluator(node: scf.Forall, context: Context) -> Callable[..., list[NDArray]]:
    return _LoopEvaluator(node, context).run_loop


class _LoopEvaluator:
    """Runs one forall node on the host, and checks its iterations for races."""

    def __init__(self, node: scf.Forall, context: Context) -> None:
        self._node = node
        body, self._rank = node.regions[0], len(node.staticStep)
        self._outputs = list(body.arguments[self._rank :])
        combining = core.InParallelOpInterface(body.terminator).get_yielding_ops()
        destinations = {
            inner: core.ParallelCombiningOpInterface(inner).get_updated_destinations()
            for inner in combining
        }
        borrowed: list[opreg.Value] = []
        self._combiners = []
        for inner, uses in destinations.items():
            value_indices = []  # Into the results followed by the region's tiles.
            for use in (use for port in inner.spec.inputs for use in inner.uses(port.name)):
                if use in uses:
                    value_indices.append(self._outputs.index(use.value))
                else:
                    value_indices.append(len(self._outputs) + len(borrowed))
                    borrowed.append(use.value)
            updated = [self._outputs.index(use.value) for use in uses]
            run_combiner = _make_combiner(inner, uses, context)
            self._combiners.append((inner, run_combiner, make_slot_reader(value_indices), updated))
        written = {use for uses in destinations.values() for use in uses}
        use_callbacks = {
            value: partial(self._record_read, position)
            for position, value in enumerate(self._outputs)
            if not written.issuperset(value.uses)
        }
        self._tracks_reads = bool(use_callbacks)
        self._current: ContextVar[tuple[Iteration, list[Accesses], list[NDArray]]] = ContextVar(
            "opreg_iteration"
        )
        self._program = context.compile_block(body, borrowed, use_callbacks)
        self._is_ordered = any(map(has_effects, body.nodes))
        result_types = [
            v.type
            for inner in body.nodes
            if "constant" not in inner.spec.traits
            for v in inner.results
        ]
        self._has_large_tiles = any(
            t.is_static and math.prod(get_shape(t)) >= _MIN_THREADED_TILE_SIZE for t in result_types
        )

    def _record_read(
        self, position: int, node: opreg.Node | None, operands: Sequence[NDArray]
    ) -> None:
        iteration, accesses, outputs = self._current.get()
        box = tuple(map(range, outputs[position].shape))
        slicing = core.SliceOpInterface.of(node)
        if slicing and self._outputs[position] not in slicing.node.operands[1:]:
            box = slicing.get_slice(list(operands))
        if box is not None:
            accesses[position].reads.append((iteration, box))

    def _resolve_ranges(self, operands: Iterator[NDArray]) -> list[range]:
        lower, upper, step = (merge_operands(self._node.attrs[name], operands) for name in _BOUNDS)
        if min(step, default=1) < 1:
            raise opreg.CallError(f"forall: each step must be positive, got {step}")
        return list(map(range, lower, upper, step))

    def run_loop(self, *inputs: NDArray) -> list[NDArray]:
        operands = (to_host(value) if get_array_family(value) else value for value in inputs)
        ranges = self._resolve_ranges(operands)
        arguments = list(operands)
        outputs = arguments[: len(self._outputs)]
        results = [np.array(output) for output in outputs]
        accesses = [Accesses([], [], []) for _ in outputs]
        run_region, current, tracks_reads = (
            self._program.make_loop_runner(),
            self._current,
            self._tracks_reads,
        )

        def run_iteration(
            point: tuple[Iteration, tuple[NDArray, ...]],
        ) -> tuple[Iteration, list[NDArray]]:
            iteration, indices = point
            token = current.set((iteration, accesses, outputs)) if tracks_reads else None
            try:
                return iteration, run_region([*indices, *arguments])
            except opreg.OpregError as error:
                raise _add_iteration(error, iteration) from error.__cause__
            finally:
                if token:
                    current.reset(token)

        is_serial = self._is_ordered or math.prod(map(len, ranges)) < 2
        thread_count = 1 if is_serial else scheduling.get_thread_count()
        for iteration, tiles in scheduling.map_ordered(
            run_iteration, _iter_points(ranges), thread_count, self._has_large_tiles
        ):
            values = results + tiles
            for inner, run_combiner, gather, updated in self._combiners:
                try:
                    box = run_combiner(*gather(values))
                except opreg.OpregError as error:
                    add_error_location(error, inner)
                    raise _add_iteration(error, iteration) from error.__cause__
                for position in updated:
                    if box is None:
                        accesses[position].updates.append(iteration)
                    else:
                        accesses[position].writes.append((iteration, box))
        for position, (result, log) in enumerate(zip(results, accesses, strict=True)):
            if conflict := races.find_race(log, result.shape):
                raise opreg.CallError(f"forall: a race on output {position}: {conflict}")
        initial_outputs = inputs[len(inputs) - len(arguments) :]
        pairs = zip(results, initial_outputs, strict=False)
        results = [move_like(result, [output]) for result, output in pairs]
        return block_gradients("scf.forall", inputs, results)


def _iter_points(ranges: Sequence[range]) -> Iterator[tuple[Iteration, tuple[NDArray, ...]]]:
    """Yield each iteration's indices, as ints and as arrays, without materializing a range."""
    if not ranges:
        return iter([((), ())])
    *outer, inner = ranges
    points = _iter_points(outer) if inner else ()
    return (((*it, i), (*arrays, _make_index(i))) for it, arrays in points for i in inner)


@lru_cache(maxsize=4096)
def _make_index(number: int) -> np.ndarray:
    array = np.array(number)
    array.flags.writeable = False  # The cache shares it between loops.
    return array


def _add_iteration(error: opreg.OpregError, iteration: Iteration) -> opreg.OpregError:
    if len(error.args) == 1:
        error.args = (f"{error}, in iteration {races.format_iteration(iteration)}",)
    return error


def _make_combiner(
    node: opreg.Node, destinations: Sequence[opreg.Use], context: Context
) -> Callable[..., Box | None]:
    """Return a function that runs a combining op in place, and returns the written box or None."""
    if evaluating := core.EvaluateOpInterface.of(node):
        evaluator: Callable[..., Box | None] = evaluating.evaluator(context)
        return evaluator
    checker, name = node.bound_operator.get_checker(None), node.spec.name
    reference = find_kernel(checker, node.bound_operator.kernels, find_backend(REFERENCE))
    if reference is None:
        raise opreg.UnsupportedError(f"{name}: a combining op needs a reference")
    attrs = dict(zip(checker.signature.keywords, node.keyword_values, strict=True))
    is_updated = [use in destinations for port in node.spec.inputs for use in node.uses(port.name)]
    destination = is_updated.index(True)
    checked_shapes: set[tuple[tuple[int, ...], ...]] = set()

    def run_combiner(*operands: NDArray) -> Box | None:
        inputs = unflatten_arguments(
            node.operand_groups, map(_make_read_only, operands, is_updated)
        )
        shapes = tuple([operand.shape for operand in operands])
        if shapes not in checked_shapes or node.reads_input_values:
            checker.infer(get_input_types(checker, inputs), node.keyword_values)
            checked_shapes.add(shapes)
        try:
            written = reference(*inputs, **attrs)
        except opreg.OpregError:
            raise
        except Exception as error:
            raise opreg.BackendError(
                f"{name}: the reference raised {type(error).__name__}: {error}"
            ) from error
        return None if written is None else _to_box(name, written, shapes[destination])

    return run_combiner


def _make_read_only(operand: object, is_updated: bool) -> object:
    if is_updated or not isinstance(operand, np.ndarray):
        return operand
    view = operand.view()
    view.flags.writeable = False
    return view


def _to_box(name: str, written: object, shape: tuple[int, ...]) -> Box:
    """Validate the slices that a combining op's reference returned, and convert them to a box."""
    if not isinstance(written, tuple) or [*map(type, written)] != [slice] * len(shape):
        raise opreg.BackendError(f"{name}: the reference must return None, or a slice for each dim")
    for size, dim_slice in zip(shape, written, strict=True):
        if not all(
            0 <= end <= size for end in (dim_slice.start, dim_slice.stop) if end is not None
        ):
            raise opreg.CallError(f"{name}: {dim_slice} overruns a dim of size {size}")
    return tuple([range(size)[dim_slice] for size, dim_slice in zip(shape, written, strict=True)])
