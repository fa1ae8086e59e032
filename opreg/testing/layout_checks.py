"""Runs a case that passed on contiguous inputs again in other layouts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from opreg.device.tensors import get_named_tensors
from opreg.model.formats import ND
from opreg.numerics.formatted import to_format
from opreg.support.arguments import unflatten_arguments
from opreg.support.errors import CallError, OpregError, UnsupportedError
from opreg.support.messages import join_words
from opreg.testing.cases.layouts import (
    SPARSE_LAYOUTS,
    LayoutPlan,
    list_layout_plans,
    sample_layout_plan,
)
from opreg.testing.cases.records import Case, HostTensor
from opreg.testing.context import CheckContext
from opreg.testing.execution import FINITE_FILLS, NAN_FILL, CheckError
from opreg.testing.golden import compute_golden_outputs
from opreg.testing.guards import Fill, compute_stored_values
from opreg.testing.report import Outcome

GUARDS_SCENARIO = "layouts and guard regions"
_FILLS = (NAN_FILL, *FINITE_FILLS)


def check_layouts(context: CheckContext, case: Case, outputs: dict[str, HostTensor]) -> None:
    """Raise CheckError if a layout of `case` gives a wrong result, or a write to a guard.

    Raises:
        UnsupportedError: No layout failed, but the kernel or its arrays declined one.
    """
    options, declined = context.options, None
    if case.scenario.layout in SPARSE_LAYOUTS and not context.kernel_runner.arrays.has_views:
        return  # `report_missing_views` names it.
    is_quick = options.level == "quick"
    plans = list_layout_plans(context.operator.spec, case, options.seed, is_quick=is_quick)
    if not plans and not is_quick and case.workload is None:
        plan = sample_layout_plan(context.operator.spec, case, options.seed, options.exclude)
        with suppress(UnsupportedError):  # The cases of that layout's scenario report it.
            _check_plan(context, case, plan, _FILLS[case.number % len(_FILLS)])
    for index, plan in enumerate(plans, case.number):
        try:
            _check_plan(context, case, plan, _FILLS[index % len(_FILLS)])
        except UnsupportedError as error:
            declined = error
    if declined:
        raise declined


def _check_plan(context: CheckContext, case: Case, plan: LayoutPlan, fill: Fill) -> None:
    runner = context.kernel_runner
    case, plan = adapt_values(context, case, plan)
    if not plan:
        return
    try:
        run = runner.run_call(case.call, fill, plan)
        runner.check_run(case, run)
        compare_outputs(context, case, run.outputs)
    except UnsupportedError:
        raise
    except (CheckError, OpregError, SystemExit) as error:
        failure = to_check_error(error)
    else:
        return
    tensors = get_named_tensors(context.operator.spec.inputs, case.call.inputs)
    message = f"with {describe_plan(plan, tensors)}, {failure.message}"
    with suppress(CheckError, OpregError, SystemExit):  # Repeated values alone may be the cause.
        compare_outputs(context, case, runner.run_call(case.call, fill).outputs)
        message += (
            ". The same values pass when contiguous and aligned; "
            f"{_suggest_declaration(plan, tensors)}"
        )
        check = "guard" if failure.check == "guard" else "layout"
        failure = CheckError(check, message, failure.ratio)
    raise CheckError(failure.check, message, failure.ratio)


def adapt_values(context: CheckContext, case: Case, plan: LayoutPlan) -> tuple[Case, LayoutPlan]:
    """Repeat the values of broadcast inputs; if the reference refuses those, drop their layouts."""
    tensors = get_named_tensors(context.operator.spec.inputs, case.call.inputs)
    names = [name for name in plan if plan[name].may_repeat_elements(tensors[name].shape)]
    if not names:
        return case, plan
    tensors |= {name: compute_stored_values(tensors[name], plan[name]) for name in names}
    call = case.call._replace(inputs=unflatten_arguments(case.call.inputs, tensors.values()))
    random = np.random.default_rng([context.options.seed, case.number])
    try:
        expected = compute_golden_outputs(context.operator, *call, context.options.target, random)
    except CallError:
        return case, {name: layout for name, layout in plan.items() if name not in names}
    return case._replace(call=call, expected=expected), plan


def compare_outputs(context: CheckContext, case: Case, outputs: Mapping[str, HostTensor]) -> None:
    """Raise CheckError unless `outputs` match the golden of `case`."""
    for expected in case.expected:
        if expected.name not in outputs:
            raise CheckError("written", f"output {expected.name!r} is missing")
        actual = to_format(outputs[expected.name], ND)
        comparison = context.comparator.compare_output(expected, actual)
        if comparison.failure:
            raise CheckError("numbers", comparison.failure, comparison.ratio)


def to_check_error(error: BaseException) -> CheckError:
    """Return `error`, or the failure that it is when a valid call raises it."""
    if isinstance(error, CheckError):
        return error
    cause = error if isinstance(error, OpregError) else repr(error)
    return CheckError("call", f"a valid call raised: {cause}")


def describe_plan(plan: LayoutPlan, tensors: Mapping[str, HostTensor]) -> str:
    descriptions = [
        f"{name!r} at {layout.offset * tensors[name].dtype.itemsize} bytes past an aligned address"
        if layout.offset
        else f"{name!r} at strides {list(layout.strides)}"
        for name, layout in plan.items()
    ]
    return join_words(descriptions, "and")


def _suggest_declaration(plan: LayoutPlan, tensors: Mapping[str, HostTensor]) -> str:
    offset = max(layout.offset * tensors[name].dtype.itemsize for name, layout in plan.items())
    keyword = f"alignment={max(16, 2 * offset)}" if offset else "contiguous=True"
    return f"if the kernel needs that, pass {keyword} to op.kernel, or to conform"


def report_missing_views(context: CheckContext) -> Iterator[Outcome]:
    """Name what cannot be tested on a family of arrays that has no views."""
    arrays = context.kernel_runner.arrays
    if not arrays.has_views:
        message = (
            "layouts, offsets past 2^31 and guard regions are not tested on the device, as "
            f"{type(arrays).__name__} does not implement make_view"
        )
        yield Outcome("skipped", None, "", GUARDS_SCENARIO, message=message)
