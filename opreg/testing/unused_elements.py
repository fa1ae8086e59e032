"""Runs a case again with NaN in the elements that the reference does not use.

The free slots of a cache hold uninitialised memory. A kernel that loads them and multiplies by a
weight of 0 is right on every finite value, and wrong in use.
"""

from random import Random

import numpy as np

from opreg.device.tensors import get_named_tensors
from opreg.model.dtypes import get_dtype_name
from opreg.numerics.storage import NDArray
from opreg.support.arguments import unflatten_arguments
from opreg.testing.cases.records import Case, HostTensor
from opreg.testing.cases.values import UNUSED_ELEMENTS, list_attention_inputs
from opreg.testing.context import CheckContext
from opreg.testing.execution import FINITE_FILLS, CheckError, format_indices
from opreg.testing.float64_reference import Float64Reference
from opreg.testing.layout_checks import compare_outputs

_MAX_RUNS_PER_INPUT = 64
_MAX_ELEMENTS = 2**17


def check_unused_elements(context: CheckContext, case: Case, _: dict[str, HostTensor]) -> None:
    """Raise CheckError if NaN in the unused rows of an input changes the kernel's result."""
    if case.scenario.name != UNUSED_ELEMENTS.name:
        return
    ports, random = context.operator.spec.inputs, Random(f"{context.options.seed} {case.number}")
    tensors = get_named_tensors(ports, case.call.inputs)
    fixed = [p for p in ports if p.values or p.valid] + list_attention_inputs(
        context.operator.spec
    )[:2]
    free = [None if p in fixed else x for p, x in zip(ports, case.call.inputs, strict=True)]
    for name, tensor in get_named_tensors(ports, free).items():
        has_nan = get_dtype_name(tensor.dtype) in ("float16", "bfloat16", "float32", "float64")
        if not (has_nan and type(tensor) is np.ndarray and 1 < tensor.size <= _MAX_ELEMENTS):
            continue
        poisoned = _poison_unused_rows(context, case, name, random)
        if not (is_poisoned := np.isnan(poisoned)).any():
            continue
        inputs = unflatten_arguments(case.call.inputs, (tensors | {name: poisoned}).values())
        run = context.kernel_runner.run_call(case.call._replace(inputs=inputs), FINITE_FILLS[0])
        try:
            compare_outputs(context, case, run.outputs)
        except CheckError as error:
            location = f"{name!r} at {format_indices(is_poisoned)}"
            message = f"with NaN in {location}, which the reference does not use, {error.message}"
            raise CheckError(error.check, message, error.ratio) from None


def _poison_unused_rows(context: CheckContext, case: Case, name: str, random: Random) -> NDArray:
    """Return input `name` with NaN in ranges of rows that leave the golden unchanged.

    Ranges are bisected in random order, so in a large input only some of them are found.
    """
    tensors = get_named_tensors(context.operator.spec.inputs, case.call.inputs)
    dtypes = {output.name: output.dtype for output in case.expected}
    poisoned: NDArray = tensors[name].copy()
    inputs = unflatten_arguments(case.call.inputs, (tensors | {name: poisoned}).values())
    reference = Float64Reference(
        context.operator, inputs, case.call.attrs, context.options.target, dtypes
    )
    rows = poisoned.reshape(-1, poisoned.shape[-1] if poisoned.ndim > 1 else 1)
    pending = [range(len(rows))]
    for _ in range(_MAX_RUNS_PER_INPUT):
        if not pending:
            break
        part = pending.pop(random.choice([-1, -1, random.randrange(len(pending))]))
        original = rows[part.start : part.stop].copy()
        rows[part.start : part.stop] = np.nan
        if not _has_golden_outputs(reference, case):
            rows[part.start : part.stop] = original
            halves = [part[: len(part) // 2], part[len(part) // 2 :]]
            pending += random.sample(halves, 2) if len(part) > 1 else []
    return poisoned


def _has_golden_outputs(reference: Float64Reference, case: Case) -> bool:
    outputs = reference.try_compute_outputs(None)
    return outputs is not None and all(
        np.array_equal(outputs[expected.name], expected.golden) for expected in case.expected
    )
