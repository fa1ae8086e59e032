"""Checks the gradients of a case whose forward pass is right."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from opreg.device.backend import REFERENCE, find_backend
from opreg.device.tensors import get_named_tensors
from opreg.model.dtypes import get_dtype_name
from opreg.model.formats import ND
from opreg.model.spec import Port
from opreg.numerics.cast import cast
from opreg.numerics.formatted import get_storage, to_format
from opreg.numerics.storage import NDArray
from opreg.runtime.gradients import Backward
from opreg.support.errors import OpregError, UnsupportedError
from opreg.support.messages import join_words
from opreg.testing.backward_execution import BackwardCall, BackwardResult, BackwardRunner
from opreg.testing.cases.distributions import ElementSampler
from opreg.testing.cases.layouts import LayoutPlan, list_layout_plans
from opreg.testing.cases.records import Call, Case, HostTensor
from opreg.testing.context import CheckContext
from opreg.testing.derivatives import Differentiator
from opreg.testing.execution import CheckError, KernelRunner
from opreg.testing.float64_reference import Float64Reference, is_inexact, widen_floats
from opreg.testing.golden import ExpectedOutput
from opreg.testing.gradient_comparison import GradientComparator
from opreg.testing.guards import compute_stored_values
from opreg.testing.layout_checks import adapt_values, compare_outputs, describe_plan
from opreg.testing.report import Outcome

GRADIENTS_SCENARIO = "gradients"
GRADIENT_CHECK = "gradient"

_DIFFERENTIABLE_DTYPES = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
_BUILT_IN_PACKAGE = "opreg_ops."
_BUILT_IN_SAMPLE_PERIOD = 7
_MAX_INPUT_PLANS = 3
_MAX_COMPARED_INPUTS = 6
_UPSTREAM_KINDS = ("normal", "normal", "positive mean", "zero rows")
_UPSTREAM_LAYOUTS = ("broadcast", "permuted", "padded rows", "strided")
_torch_runners: WeakKeyDictionary[KernelRunner, KernelRunner] = WeakKeyDictionary()
"""For a kernel on other arrays whose backward takes torch tensors: the reference on those."""


def _uses_torch(runner: KernelRunner) -> bool:
    return runner.arrays is find_backend("torch").arrays


def _has_built_in_backward(context: CheckContext) -> bool:
    backward = context.operator.registered_backward or context.operator.spec.backward
    return isinstance(backward, str) and backward.startswith(_BUILT_IN_PACKAGE)


def _is_requested(context: CheckContext) -> bool:
    """Apply `gradients`. By default, a built-in backward is not run for a kernel outside torch."""
    operator, options = context.operator, context.options
    if options.gradients is not None or GRADIENTS_SCENARIO in options.exclude:
        return bool(options.gradients) and GRADIENTS_SCENARIO not in options.exclude
    if _has_built_in_backward(context):
        return _uses_torch(context.kernel_runner)
    return bool(operator.registered_backward or operator.spec.backward)


def _get_gap_reason(context: CheckContext) -> str | None:
    spec = context.operator.spec
    if spec.effect == "collective":
        return "the gradients of a collective cannot be tested"
    if not context.operator.get_backward() and not _uses_torch(context.kernel_runner):
        return "the op declares no backward, and only a kernel on torch tensors has autograd"
    for role, ports in (("input", spec.inputs), ("output", spec.outputs)):
        if not any(_DIFFERENTIABLE_DTYPES.intersection(spec.dtypes_of(port)) for port in ports):
            return f"no {role} has a differentiable dtype"
    return None


def report_untested_gradients(context: CheckContext) -> Iterator[Outcome]:
    """Name the reason if gradients cannot be checked. It is a gap if the user asked for them."""
    if _is_requested(context) and (reason := _get_gap_reason(context)):
        gap = Outcome.make_gap(GRADIENTS_SCENARIO, reason)
        yield gap._replace(is_gap=bool(context.options.gradients))


def check_gradients(context: CheckContext, case: Case, _: dict[str, HostTensor]) -> None:
    """Raise CheckError if a backward pass of `case` gives a wrong gradient, or corrupts memory."""
    if not _is_requested(context) or _get_gap_reason(context):
        return
    seed, is_quick = context.options.seed, context.options.level == "quick"
    is_sampled = is_quick and not context.options.gradients and _has_built_in_backward(context)
    if is_sampled and case.number % _BUILT_IN_SAMPLE_PERIOD:
        return
    random = np.random.default_rng([seed, case.number, 1])
    plans = list_layout_plans(context.operator.spec, case, seed)
    if not context.kernel_runner.arrays.has_views:
        plans = []
    # The first plan gives all inputs the layout.
    selected = [*plans[:1], *(plans[index] for index in 1 + random.permutation(len(plans[1:])))]
    plan_count = 1 if is_quick else _MAX_INPUT_PLANS
    for plan in selected[:plan_count] or [{}]:
        if call := _make_backward_call(context, *adapt_values(context, case, plan), random):
            with np.errstate(all="ignore"):
                _check_on_any_arrays(context, call)


def _list_variable_inputs(
    context: CheckContext, case: Case, constants: frozenset[str]
) -> list[str]:
    """Return the inputs at which the op can have a derivative."""
    ports = context.operator.spec.inputs
    arguments = [
        None if port.values or port.name in constants else argument
        for port, argument in zip(ports, case.call.inputs, strict=True)
    ]
    names = [
        name
        for name, tensor in get_named_tensors(ports, arguments).items()
        if get_dtype_name(tensor.dtype) in _DIFFERENTIABLE_DTYPES and 0 not in tensor.shape
    ]
    for name, tensor in get_named_tensors(ports, case.call.inputs).items():
        if is_inexact(get_dtype_name(tensor.dtype)):
            values = widen_floats(get_storage(tensor))
            if not (is_finite := np.isfinite(values)).all():
                # -inf is a mask, but the gradient of another input can be its product with 0.
                names = [name] if name in names and (values[~is_finite] == -np.inf).all() else []
    return names


def _make_backward_call(
    context: CheckContext, case: Case, plan: LayoutPlan, random: np.random.Generator
) -> BackwardCall | None:
    """Select the inputs and the upstream gradients, or return None if there is no derivative."""
    backward, spec = context.operator.get_backward(), context.operator.spec
    constants = backward.non_differentiable if backward else frozenset[str]()
    floats = [output for output in case.expected if is_inexact(output.dtype)]
    if not all(np.isfinite(widen_floats(output.reference)).all() for output in floats):
        return None
    ports = [
        port.name
        for index, port in enumerate(spec.outputs)
        if port.name not in constants and (not backward or index in backward.gradient_outputs)
    ]
    outputs = [
        output
        for output in floats
        if output.dtype in _DIFFERENTIABLE_DTYPES and output.name.partition("[")[0] in ports
    ]
    if not outputs or not (input_names := _list_variable_inputs(context, case, constants)):
        return None
    if case.scenario.sizes != "large":  # Large cases are few, so each checks every gradient.
        input_names = _sample_subset(input_names, random) if random.random() < 0.25 else input_names
        outputs = _sample_subset(outputs, random) if random.random() < 0.3 else outputs
    upstream, layouts = _draw_upstream(context, case, outputs, random)
    return BackwardCall(case, input_names, upstream, plan, layouts)


def _draw_upstream(
    context: CheckContext,
    case: Case,
    outputs: Sequence[ExpectedOutput],
    random: np.random.Generator,
) -> tuple[dict[str, NDArray], LayoutPlan]:
    sampler, kind = ElementSampler(random), str(random.choice(_UPSTREAM_KINDS))
    if case.scenario.values == "positive mean":  # Long sums of the products then keep growing.
        kind = "positive mean"
    upstream = {x.name: sampler.draw_upstream(kind, x.dtype, x.golden.shape) for x in outputs}
    plain = {output.name: upstream[output.name] for output in outputs if output.format == ND}
    layouts = _select_upstream_layouts(context, case, plain, random)
    upstream |= {
        name: compute_stored_values(upstream[name], layout)
        for name, layout in layouts.items()
        if layout.may_repeat_elements(upstream[name].shape)
    }
    return upstream, layouts


def _sample_subset[Item](items: Sequence[Item], random: np.random.Generator) -> list[Item]:
    """Return some of `items`: at least one and, if there are several, not all."""
    count = random.integers(1, max(len(items), 2))
    return [items[index] for index in sorted(random.permutation(len(items))[:count].tolist())]


def _select_upstream_layouts(
    context: CheckContext, case: Case, upstream: Mapping[str, NDArray], random: np.random.Generator
) -> LayoutPlan:
    """Use the layout of the scenario, or at times one that the next op of a model would produce."""
    scenario = case.scenario
    if not context.kernel_runner.arrays.has_views:
        return {}
    if not scenario.is_strided and random.random() < 0.25:
        scenario = scenario._replace(layout=str(random.choice(_UPSTREAM_LAYOUTS)))
    if not scenario.is_strided:
        return {}
    # The upstream gradients are the inputs of the backward pass.
    spec = replace(context.operator.spec, inputs=tuple(map(Port, upstream)), outputs=())
    as_inputs = case._replace(
        scenario=scenario, call=Call(list(upstream.values()), {}), workload=None
    )
    plans = list_layout_plans(spec, as_inputs, context.options.seed)
    return plans[random.integers(len(plans))] if plans else {}


def _check_on_any_arrays(context: CheckContext, call: BackwardCall) -> None:
    """Check `call`. A backward may be written for the kernel's arrays, or for torch's autograd."""
    runner, backward = context.kernel_runner, context.operator.get_backward()
    if _uses_torch(runner) or runner in _torch_runners:
        _check_call(context, _torch_runners.get(runner, runner), call, None)
        return
    try:
        _check_call(context, runner, call, backward)
        return
    except CheckError as error:
        if find_backend("torch").unavailable():
            raise
        first_error = error
    options = replace(
        context.options, arrays="torch", device=None, contiguous=False, alignment=None
    )
    torch_runner = KernelRunner(context.operator, REFERENCE, options)
    try:
        _check_call(context, torch_runner, call, None)
    except CheckError as error:
        is_torch_only = first_error.check == "backward" and error.check != "backward"
        raise (error if is_torch_only else first_error) from None
    _torch_runners[runner] = torch_runner


def _check_call(
    context: CheckContext, runner: KernelRunner, call: BackwardCall, backward: Backward | None
) -> None:
    """Check `call` with autograd or, if it is given, with a direct call of `backward`."""
    try:
        if backward:  # It takes zeros for an output that has no gradient.
            zeros = {
                x.name: cast(np.zeros(x.golden.shape), x.dtype)
                for x in call.case.expected
                if x.dtype in _DIFFERENTIABLE_DTYPES
            }
            filled = call._replace(upstream=zeros | dict(call.upstream))
            result = BackwardRunner(runner, filled).run_declared(backward)
        else:
            result = BackwardRunner(runner, call).run_autograd()
        compare_outputs(context, call.case, result.forward.outputs)
        _compare_gradients(context, call, result)
    except UnsupportedError:
        if call.input_layouts or call.upstream_layouts:
            return  # The forward pass has already named the layouts that are not supported.
        raise
    except CheckError as error:
        prefix = _describe_call(context, call)
        if error.check != GRADIENT_CHECK:
            prefix = f"in a call with a backward pass, {prefix}"
        raise CheckError(error.check, prefix + error.message, error.ratio) from None
    except MemoryError:
        raise
    except Exception as error:
        cause = error if isinstance(error, OpregError) else repr(error)
        message = f"{_describe_call(context, call)}the backward pass raised: {cause}"
        raise CheckError("backward", message) from None


def _compare_gradients(context: CheckContext, call: BackwardCall, result: BackwardResult) -> None:
    case, options = call.case, context.options
    upstream = {name: array for name, array in call.upstream.items() if name in result.output_names}
    if not upstream:
        return
    dtypes = {output.name: output.dtype for output in case.expected if output.name in upstream}
    reference = Float64Reference(context.operator, *case.call, options.target, dtypes)
    golden = {output.name: output.golden for output in case.expected}
    random = np.random.default_rng([options.seed, case.number, 2])
    outputs = {name: to_format(result.forward.outputs[name], ND) for name in upstream}
    differentiator = Differentiator(reference, golden, upstream)
    inputs, names = (
        get_named_tensors(context.operator.spec.inputs, case.call.inputs),
        list(result.gradients),
    )
    for index in sorted(random.permutation(len(names))[:_MAX_COMPARED_INPUTS]):
        name = names[index]
        if (gradient := result.gradients[name]) is None:
            gradient = np.zeros(inputs[name].shape, inputs[name].dtype)
        comparator = GradientComparator(differentiator, name, gradient, outputs)
        ratio, failure = comparator.compare_gradient(random)
        if failure:
            raise CheckError(GRADIENT_CHECK, failure, ratio)


def _describe_call(context: CheckContext, call: BackwardCall) -> str:
    """Return what is special about `call`, as the start of a message."""
    inputs = get_named_tensors(context.operator.spec.inputs, call.case.call.inputs)
    parts = [describe_plan(call.input_layouts, inputs)] if call.input_layouts else []
    if call.upstream_layouts:
        parts.append(
            f"the upstream gradient of {describe_plan(call.upstream_layouts, call.upstream)}"
        )
    floats = [output.name for output in call.case.expected if is_inexact(output.dtype)]
    if absent := [repr(name) for name in floats if name not in call.upstream]:
        parts.append(f"no upstream gradient for {join_words(absent)}")
    variables = [
        name for name, x in inputs.items() if get_dtype_name(x.dtype) in _DIFFERENTIABLE_DTYPES
    ]
    if len(call.input_names) < len(variables):
        parts.append(f"only {join_words(map(repr, call.input_names), 'and')} requiring grad")
    return f"with {join_words(parts, 'and')}, " if parts else ""
