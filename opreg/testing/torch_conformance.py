"""Prepares an op from `opreg.from_torch` for conformance testing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np

from opreg.device.backend import REFERENCE, Kernel, find_backend
from opreg.interop.torch.fake_inference import FakeInference
from opreg.model.dtypes import ALL_DTYPES
from opreg.model.spec import OpSpec
from opreg.model.tensor_type import TensorType
from opreg.process.serialization import format_error
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument, map_argument, pack_results, unpack_results
from opreg.support.errors import CallError
from opreg.testing.cases.generation import CaseGenerator
from opreg.testing.cases.records import Call, Case
from opreg.testing.execution import CheckError
from opreg.testing.options import ConformOptions
from opreg.testing.prepared_op import PreparedOp
from opreg.testing.report import EVERY_CASE, Outcome
from opreg.testing.torch_checks import check_schema_and_fake
from opreg.testing.torch_contract import infer_contract
from opreg.testing.torch_probing import FLOAT, Guess, Probe, Prober, Verdict
from opreg.workloads.binding import bind_workloads

_SCENARIO = "schema and fake"
_REMEDY = "state the inputs' types with from_torch(..., definition=...)"


class _CallFilter:
    """The `infer` function during a test: it rejects what the fake rejects, and gives no shape.

    A wrong fake then fails its own check, and not the reference.
    """

    def __init__(
        self,
        spec: OpSpec,
        fake: FakeInference | None,
        output_dtypes: Mapping[str, Sequence[str | None]],
    ) -> None:
        self._ports, self._fake = spec.inputs, fake
        has_dtype_attr = any("dtype" in attr.type for attr in spec.attrs)
        self._output_dtypes = {} if fake and has_dtype_attr else output_dtypes

    def __call__(self, /, *inputs: object, **attrs: object) -> None:
        if self._fake:
            self._fake(*inputs, **attrs)

    def infer_dtypes(
        self, inputs: Sequence[object], attrs: Mapping[str, object]
    ) -> Sequence[str | None]:
        if not self._output_dtypes:
            return self._fake.infer_dtypes(inputs, attrs) if self._fake else ()
        dtypes = [
            tensor.dtype
            for port, argument in zip(self._ports, inputs, strict=True)
            for tensor in flatten_argument(argument)
            if port.dtype == FLOAT
        ]
        return self._output_dtypes[dtypes[0] if dtypes else next(iter(self._output_dtypes))]


def prepare_op(operator: Operator[Any], options: ConformOptions) -> PreparedOp:
    """Return the op under a contract from which valid calls can be generated."""
    spec, arrays = operator.spec, find_backend("torch").arrays
    like = arrays.find_device(options.device) if arrays and options.device else None
    prober = Prober(spec, like)
    message = "the op has no fake, so torch.compile cannot trace it"
    outcomes = [] if prober.fake else [Outcome.make_gap(_SCENARIO, message)]
    if spec.require or any(port.shape or port.dtype != ALL_DTYPES for port in spec.inputs):
        if isinstance(spec.infer, FakeInference):
            spec = replace(spec, infer=_CallFilter(spec, prober.fake, {}))
        prepared = PreparedOp(_copy_operator(operator, spec))
    elif (probe := _find_first_call(prober)).has_run:
        prepared = _apply_inferred_contract(operator, prober, probe.guess, options)
    else:
        return _report_missing_call(operator, prober, probe)
    outcomes += prepared.outcomes
    if not spec.reference:
        outcomes += _check_without_reference(prepared.operator, options, like)
    has_backward = prober.kernel.has_backward
    return prepared._replace(outcomes=tuple(outcomes), has_torch_backward=has_backward)


def _copy_operator(operator: Operator[Any], spec: OpSpec) -> Operator[Any]:
    """Return an op with the contract `spec`, and the kernels and backward of `operator`."""
    copy: Operator[Any] = Operator(
        replace(spec, backward=operator.registered_backward or spec.backward)
    )
    copy.kernels.update(operator.kernels)
    return copy


def _apply_inferred_contract(
    operator: Operator[Any], prober: Prober, guess: Guess, options: ConformOptions
) -> PreparedOp:
    contract = infer_contract(prober, guess)
    spec = contract.spec
    spec = replace(spec, infer=_CallFilter(spec, prober.fake, contract.output_dtypes))
    if reference := find_backend(REFERENCE).kernel(spec):
        spec = replace(spec, reference=_refuse_on_error(reference), reference_arrays=None)
    narrowed = _copy_operator(operator, spec)
    outcomes = list(_iter_workload_gaps(narrowed, options))
    if other := prober.disagreement:  # Either the kernel is wrong, or that call is invalid.
        types = ", ".join(f"{name}={port_guess}" for name, port_guess in other.ports.items())
        message = f"the kernel accepts {types}, but then differs from the reference; {_REMEDY}"
        outcomes.append(Outcome.make_gap(EVERY_CASE, message))
    for name in contract.untested_inputs:
        message = f"no valid call was found with input {name!r}; {_REMEDY}"
        outcomes.append(Outcome.make_gap(f"with input {name!r}", message))
    if reference:  # The cases run these checks only after the numbers have passed.
        outcome = _check_call(narrowed, prober.make_call(guess), prober.like, None)
        outcomes += [outcome] * (outcome.status == "failed")
    return PreparedOp(narrowed, contract.description, tuple(outcomes))


def _find_first_call(prober: Prober) -> Probe:
    """If the fake rejects every call, search without it: its own check then reports that."""
    probe, fake = prober.find_first_call(), prober.fake
    if probe.verdict == Verdict.REJECTED and fake:
        prober.fake = None
        unchecked = prober.find_first_call()
        is_fake_wrong = unchecked.verdict == Verdict.AGREES and bool(prober.spec.reference)
        return unchecked if is_fake_wrong else probe
    return probe


def _report_missing_call(operator: Operator[Any], prober: Prober, probe: Probe) -> PreparedOp:
    reason = f"no valid call was found; {_REMEDY}"
    if probe.verdict == Verdict.REJECTED:
        example = probe.error and f". For the first call that was tried, {probe.error}"
        return PreparedOp(operator, skip_reason=reason + example)
    call = prober.make_call(probe.guess).format_arguments(operator)
    message = f"on every call that the reference and the fake accept, {probe.error}"
    failure = Outcome("failed", None, "", EVERY_CASE, call, message, "call")
    return PreparedOp(operator, outcomes=(failure,), skip_reason=reason)


def _refuse_on_error(reference: Kernel) -> Kernel:
    """Treat any error as a refusal: an inferred contract may allow calls that are invalid."""

    @wraps(reference)
    def call_reference(*inputs: object, **attrs: object) -> object:
        try:
            return reference(*inputs, **attrs)
        except MemoryError:
            raise
        except Exception as error:
            raise CallError(format_error(error)) from error

    return call_reference


def _iter_workload_gaps(operator: Operator[Any], options: ConformOptions) -> Iterator[Outcome]:
    for bound in bind_workloads(operator, options.workloads, options.target):
        if bound.error:
            message = f"workload {bound.title} is outside the inferred contract: {bound.error}"
            yield Outcome.make_gap(f"workload {bound.title}", f"{message}; {_REMEDY}")


def _check_call(operator: Operator[Any], call: Call, like: object, number: int | None) -> Outcome:
    outcome = Outcome("passed", number, "", _SCENARIO, call.format_arguments(operator))
    try:
        check_schema_and_fake(operator.spec, call, like)
    except CheckError as error:
        return outcome._replace(status="failed", message=error.message, check=error.check)
    except Exception as error:  # Without a reference, nothing shows that the call is valid.
        return outcome._replace(status="skipped", message=format_error(error))
    return outcome


def _check_without_reference(
    operator: Operator[Any], options: ConformOptions, like: object
) -> Iterator[Outcome]:
    """Check the schema and the fake on the quick cases. The values of the outputs stay untested."""
    spec = operator.spec

    def make_placeholder(tensor_type: TensorType) -> object:
        return np.zeros([size if isinstance(size, int) else 0 for size in tensor_type.shape or ()])

    def make_placeholders(*inputs: object, output_types: object, **attrs: object) -> object:
        outputs = [
            inputs[spec.refs[index]] if index in spec.refs else map_argument(make_placeholder, item)
            for index, item in enumerate(unpack_results(spec.outputs, output_types))
        ]
        return pack_results(outputs)

    placeholder_op: Operator[Any] = Operator(replace(spec, reference=make_placeholders))
    generator = CaseGenerator(placeholder_op, options.seed, options.target, level="quick")
    for number in range(generator.case_count):
        if isinstance(case := generator.resolve_case(number), Case):
            outcome = _check_call(operator, case.call, like, number)
            if outcome.status == "failed":
                yield outcome._replace(number=None)  # `case=` cannot select it.
                return
            yield outcome
