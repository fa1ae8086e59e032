"""Runs a kernel on contiguous tensors past 2^31 elements, by repeating a case that it passes."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.host_memory import get_free_host_bytes, limit_host_memory
from opreg.device.arrays import compute_contiguous_strides
from opreg.device.tensors import to_host
from opreg.model.dtypes import get_dtype_name
from opreg.numerics.storage import NDArray
from opreg.sharding.rules import Loop, ShardingRule
from opreg.support.arguments import flatten_arguments, unflatten_arguments
from opreg.support.errors import OpregError, UnsupportedError
from opreg.testing.cases.layouts import has_raw_elements
from opreg.testing.cases.records import Case
from opreg.testing.cases.scenarios import ALIGNED, SMALL, UNALIGNED
from opreg.testing.context import CheckContext
from opreg.testing.execution import NAN_FILL, CheckError
from opreg.testing.golden import ExpectedOutput
from opreg.testing.guards import AllocationGuard, find_changed_elements, repeat_array
from opreg.testing.layout_checks import compare_outputs, to_check_error
from opreg.testing.partitioning import trace_call
from opreg.testing.report import Outcome

HUGE_SCENARIO = "contiguous past 2^31 elements"
_MIN_ELEMENTS = 2**31
_MAX_CANDIDATES = 24
_CHUNK_ELEMENTS = 2**22
_USABLE_MEMORY_SHARE = 0.8


class _Repetition(NamedTuple):
    """A case, and how often to repeat it along one loop."""

    case: Case
    loop: Loop
    repeat_count: int
    byte_count: int
    """The size of the repeated inputs and outputs."""
    stride: int
    """The stride of the loop's dim in the largest tensor."""
    is_outermost: bool
    """Whether that dim is the outermost, so that its index times `stride` passes the limit."""


def check_huge_tensors(context: CheckContext) -> Iterator[Outcome]:
    """Yield the outcome of one huge call, at the exhaustive level or on a device with memory."""
    spec, runner, level = context.operator.spec, context.kernel_runner, context.options.level
    arrays, like = runner.arrays, runner.find_device()
    is_requested = level == "exhaustive"
    can_repeat = (spec.splits or "elementwise" in spec.traits) and not spec.effect
    is_default = level == "standard" and can_repeat and not arrays.is_on_host(like)
    if not arrays.has_views or not (is_requested or (is_default and arrays.get_free_bytes(like))):
        return
    skip = Outcome("skipped", None, "", HUGE_SCENARIO)
    if not can_repeat or (repetition := _select_repetition(context)) is None:
        reason = "no passing case can be repeated that far along a dim in `splits`"
        yield skip._replace(message=f"tensors past 2^31 elements are not tested: {reason}")
        return
    outcome = skip._replace(row=repetition.case.row, call=_describe_call(context, repetition))
    try:
        ratio = _run_repetition(context, repetition)
    except UnsupportedError as error:
        yield outcome._replace(message=str(error))
    except (CheckError, MemoryError, OpregError, RuntimeError, SystemExit) as error:
        cause = error.__cause__ or error
        if isinstance(cause, Exception) and arrays.is_out_of_memory(cause):
            message = f"tensors past 2^31 elements do not fit in memory: {cause}"
            yield outcome._replace(message=message, is_gap=is_requested)
        else:
            failure = to_check_error(error)
            yield outcome._replace(
                status="failed", check=failure.check, message=failure.message, ratio=failure.ratio
            )
    else:
        yield outcome._replace(status="passed", number=repetition.case.number, ratio=ratio)


def _select_repetition(context: CheckContext) -> _Repetition | None:
    """Of the cases that the kernel passes, prefer an outermost dim, little memory and long rows."""
    generator = context.generator
    numbers = (
        number
        for number in range(generator.case_count)
        if generator.get_scenario(number).name in (UNALIGNED.name, ALIGNED.name, SMALL.name)
    )
    cases = map(generator.resolve_case, islice(numbers, _MAX_CANDIDATES))
    repetitions = [
        item
        for case in cases
        if isinstance(case, Case)
        for item in _iter_repetitions(context, case)
    ]
    repetitions.sort(
        key=lambda item: (
            not item.is_outermost,
            round(item.byte_count / _MIN_ELEMENTS),
            -item.stride,
        )
    )
    for repetition in repetitions:
        if isinstance(outputs := context.kernel_runner.run_case(repetition.case), dict):
            try:
                compare_outputs(context, repetition.case, outputs)
            except CheckError:
                continue
            return repetition
    return None


def _iter_repetitions(context: CheckContext, case: Case) -> Iterator[_Repetition]:
    inputs = flatten_arguments(case.call.inputs)
    outputs = [expected.reference for expected in case.expected]
    if not all(type(tensor) is np.ndarray and has_raw_elements(tensor) for tensor in inputs):
        return
    node = trace_call(context.operator, case.call)
    if any(value.type.shape is None for value in node.results):
        return
    rule = ShardingRule(node)
    for loop in rule.loops:
        repeated = [(inputs[index], axis) for index, axis in loop.operands]
        repeated += [(outputs[index], axis) for index, axis in loop.results]
        largest, axis = max(repeated, key=lambda pair: pair[0].size)
        if loop.summed_results or not loop.size or not largest.size:
            continue
        count = _MIN_ELEMENTS // largest.size + 2  # The last block starts past the limit.
        if rule.allows_shards({loop: frozenset([count * loop.size])}):
            byte_count = count * sum(tensor.nbytes for tensor, _ in repeated)
            stride = math.prod(largest.shape[axis + 1 :])
            yield _Repetition(
                case, loop, count, byte_count, stride, stride * loop.size == largest.size
            )


def _describe_call(context: CheckContext, repetition: _Repetition) -> str:
    call, axes = repetition.case.call, dict(repetition.loop.operands)
    tensors = flatten_arguments(call.inputs)
    for index, axis in axes.items():
        shape = _repeat_shape(tensors[index].shape, axis, repetition.repeat_count)
        tensors[index] = np.broadcast_to(np.zeros((), tensors[index].dtype), shape)
    huge_call = call._replace(inputs=unflatten_arguments(call.inputs, tensors))
    return huge_call.format_arguments(context.operator)


def _repeat_shape(shape: tuple[int, ...], axis: int, count: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis] * count, *shape[axis + 1 :])


def _run_repetition(context: CheckContext, repetition: _Repetition) -> float:
    """Return the largest error ratio.

    Raises:
        CheckError: A block of an output differs from the golden of the case.
        MemoryError: The device or the host has too little memory.
    """
    runner, (case, loop, count, byte_count, *_) = context.kernel_runner, repetition
    arrays, like = runner.arrays, runner.find_device()
    usable_bytes = int(
        min(arrays.get_free_bytes(like), get_free_host_bytes()) * _USABLE_MEMORY_SHARE
    )
    if byte_count > usable_bytes:
        raise MemoryError(f"they take {byte_count >> 20} MiB, and {usable_bytes >> 20} are usable")
    axes = dict(loop.operands)
    # The system would end a process whose temporary arrays exceed the memory.
    limit = limit_host_memory(usable_bytes) if arrays.is_on_host(like) else nullcontext()
    with limit, arrays.use_side_stream(like):
        tensors = [
            _repeat_on_device(context, tensor, axes[index], count)
            if index in axes
            else arrays.from_host(tensor.copy(), like)
            for index, tensor in enumerate(flatten_arguments(case.call.inputs))
        ]
        with runner.intercept_allocations(AllocationGuard(NAN_FILL)):
            arguments = unflatten_arguments(case.call.inputs, tensors)
            results = runner.launch_kernel(arguments, case.call.attrs)
    ratios = [
        _compare_blocks(context, case.expected[index], results, axis, count)
        for index, axis in loop.results
    ]
    return max(ratios, default=0)


def _repeat_on_device(context: CheckContext, values: NDArray, axis: int, count: int) -> Any:
    arrays, like = context.kernel_runner.arrays, context.kernel_runner.find_device()
    buffer = arrays.empty((values.size * count,), get_dtype_name(values.dtype), like)
    block = values.reshape(math.prod(values.shape[:axis]), 1, math.prod(values.shape[axis:]))
    blocks = np.broadcast_to(block, _repeat_shape(block.shape, 1, count))
    view = arrays.make_view(buffer, blocks.shape, compute_contiguous_strides(blocks.shape), 0)
    arrays.write(view, repeat_array(arrays, like, blocks))
    shape = _repeat_shape(values.shape, axis, count)
    return arrays.make_view(buffer, shape, compute_contiguous_strides(shape), 0)


def _compare_blocks(
    context: CheckContext, expected: ExpectedOutput, results: dict[str, Any], axis: int, count: int
) -> float:
    """Compare each distinct block of an output with the golden; return the largest error ratio."""
    shape = expected.reference.shape
    output = to_host(results[expected.name])
    blocks = np.moveaxis(output.reshape(*shape[:axis], count, *shape[axis:]), axis, 0)
    step, max_ratio = max(_CHUNK_ELEMENTS // max(math.prod(shape), 1), 1), 0.0
    verified_hashes: set[int] = set()
    for start in range(0, count, step):
        chunk = blocks[start : start + step]
        needs_check = find_changed_elements(chunk, blocks[0]).reshape(len(chunk), -1).any(1)
        needs_check[0] |= start == 0
        for index in np.flatnonzero(needs_check):
            if (key := hash(chunk[index].tobytes())) in verified_hashes:
                continue
            comparison = context.comparator.compare_output(expected, chunk[index].copy())
            if comparison.failure:
                first = (start + index) * shape[axis]
                location = f"in the block that starts at index {first} of dim {axis}"
                raise CheckError("numbers", f"{location}, {comparison.failure}", comparison.ratio)
            verified_hashes.add(key)
            max_ratio = max(max_ratio, comparison.ratio)
    return max_ratio
