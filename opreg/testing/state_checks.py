"""Calls a kernel again on the same buffers with other values, as a model's next step does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from random import Random
from typing import Any

from opreg.device.tensors import get_tensor_type
from opreg.numerics.formatted import get_storage
from opreg.support.arguments import flatten_arguments
from opreg.support.errors import OpregError, UnsupportedError
from opreg.testing.cases.layouts import REUSED_BUFFERS, has_raw_elements
from opreg.testing.cases.records import Case, HostTensor
from opreg.testing.cases.space import Assignment
from opreg.testing.context import CheckContext
from opreg.testing.execution import (
    NAN_FILL,
    CheckError,
    DeviceInputs,
    KernelRun,
    copy_to_host,
    format_indices,
)
from opreg.testing.guards import find_changed_elements
from opreg.testing.layout_checks import compare_outputs, to_check_error
from opreg.testing.report import Check

_MAX_CHANGED_ATTRS = 6
_VALUE_SEED_STEP = 2**32  # Added to a case's number, it selects other values for the same types.
_INPUT_DELAY_SECONDS, _DEFAULT_STREAM_DELAY_SECONDS = 0.1, 0.3


def check_reused_buffers(context: CheckContext, case: Case, outputs: dict[str, HostTensor]) -> None:
    """Raise CheckError if a result depends on an earlier call, or on the default stream."""
    arrays = map(get_storage, flatten_arguments(case.call.inputs))
    if case.scenario.name != REUSED_BUFFERS.name or not all(map(has_raw_elements, arrays)):
        return
    runner = context.kernel_runner
    earlier_case, earlier_run = case, runner.run_call(case.call, NAN_FILL)
    for later_case in _iter_similar_cases(context, case):
        with suppress(UnsupportedError):  # The cases of that attr value report it.
            with _describe_failure("state", _describe_reuse(context, earlier_case, later_case)):
                earlier_run = _run_on_same_buffers(context, earlier_run, later_case)
            earlier_case = later_case
    with _describe_failure("stream", "on a stream that is not the default, with queued work"):
        _check_stream(context, earlier_run.inputs, case)


def _iter_similar_cases(context: CheckContext, case: Case) -> Iterator[Case]:
    """Yield cases with the same input types: with other values, then each with one other attr."""
    generator, random = context.generator, Random(f"{context.options.seed} {case.number} attrs")
    assignments: list[Assignment] = []
    for variable, options in generator.solver.space.options.items():
        if variable.role == "attr" and variable in case.assignment:
            candidates = (
                case.assignment | {variable: option}
                for option in random.sample(list(options), len(options))
                if repr(option) != repr(case.assignment[variable])
            )
            valid = (item for item in candidates if generator.solver.find_violation(item) is None)
            assignments += islice(valid, 1)
    random.shuffle(assignments)
    for index, assignment in enumerate([case.assignment, *assignments[:_MAX_CHANGED_ATTRS]], 1):
        number, similar = case.number + index * _VALUE_SEED_STEP, None
        with suppress(OpregError):  # The cases that the search finds report a failing reference.
            similar = generator.try_make_case(number, case.scenario, assignment)
        if similar and _get_input_types(similar) == _get_input_types(case):
            yield similar


def _get_input_types(case: Case) -> list[object]:
    return list(map(get_tensor_type, flatten_arguments(case.call.inputs)))


def _describe_reuse(context: CheckContext, earlier: Case, later: Case) -> str:
    description = "on the buffers of an earlier call, with other values"
    if repr(later.call.attrs) == repr(earlier.call.attrs):
        return description
    return f"{description} and attrs ({later.call.format_arguments(context.operator)})"


@contextmanager
def _describe_failure(check: Check, circumstances: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        raise
    except (CheckError, OpregError, SystemExit) as error:
        failure = to_check_error(error)
        raise CheckError(check, f"{circumstances}, {failure.message}", failure.ratio) from None


def _upload_values(context: CheckContext, case: Case) -> list[Any]:
    arrays, like = context.kernel_runner.arrays, context.kernel_runner.find_device()
    tensors = flatten_arguments(case.call.inputs)
    return [arrays.from_host(get_storage(tensor).copy(), like) for tensor in tensors]


def _overwrite_inputs(context: CheckContext, inputs: DeviceInputs, sources: list[Any]) -> None:
    for tensor, source in zip(flatten_arguments(inputs.arguments), sources, strict=True):
        context.kernel_runner.arrays.write(get_storage(tensor), source)


def _run_on_same_buffers(context: CheckContext, earlier: KernelRun, case: Case) -> KernelRun:
    """Run `case` on the input arrays of `earlier`, whose results must stay as they were."""
    runner, inputs = context.kernel_runner, earlier.inputs
    _overwrite_inputs(context, inputs, _upload_values(context, case))
    run = runner.run_inputs(inputs, case.call.attrs, NAN_FILL)
    runner.check_run(case, run)
    input_ids = set(map(id, flatten_arguments(inputs.arguments)))
    for name, current in copy_to_host(earlier.results).items():
        if id(earlier.results[name]) not in input_ids:
            changed = find_changed_elements(*map(get_storage, (earlier.outputs[name], current)))
            if changed.any():
                location = format_indices(changed)
                message = f"the kernel changed output {name!r} of the earlier call at {location}"
                raise CheckError("state", message)
    compare_outputs(context, case, run.outputs)
    return run


def _check_stream(context: CheckContext, inputs: DeviceInputs, case: Case) -> None:
    """Run `case` while the current stream and the default stream are both busy.

    The values of `case` reach `inputs` late on the current stream, so work on another stream reads
    those of the earlier call. The outputs are read while the default stream is still delayed.
    """
    runner = context.kernel_runner
    arrays, like = runner.arrays, runner.find_device()
    with arrays.use_side_stream(like):
        sources = _upload_values(context, case)
        if not arrays.delay_stream(like, _DEFAULT_STREAM_DELAY_SECONDS, default=True):
            return
        arrays.delay_stream(like, _INPUT_DELAY_SECONDS)
        _overwrite_inputs(context, inputs, sources)
        outputs = copy_to_host(runner.launch_kernel(inputs.arguments, case.call.attrs))
    try:
        compare_outputs(context, case, outputs)
    except CheckError as error:
        message = f"{error.message}. Launch the kernel on the current stream"
        raise CheckError(error.check, message, error.ratio) from None
