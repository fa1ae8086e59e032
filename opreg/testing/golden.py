"""Computes the golden outputs of a call, and decides how each is compared."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg.device.backend import REFERENCE
from opreg.device.tensors import copy_tensor
from opreg.model.dtypes import get_dtype_name
from opreg.model.formats import ND
from opreg.numerics.formatted import Formatted, to_format
from opreg.numerics.storage import NDArray
from opreg.runtime.backend import backend
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_arguments, map_argument
from opreg.testing.error_model import (
    CallAnalysis,
    ErrorModel,
    ReferenceErrorModel,
    is_quantized,
    store_error_model,
)
from opreg.testing.float64_reference import (
    Float64Reference,
    get_named_outputs,
    is_inexact,
    widen_floats,
)

__all__ = [
    "CollectiveContext",
    "ExpectedOutput",
    "compute_golden_outputs",
    "get_named_outputs",
    "is_equal",
    "is_inexact",
    "widen_floats",
]


class ExpectedOutput(NamedTuple):
    """The criteria for one output tensor. Its arrays are in logical (ND) order."""

    name: str
    dtype: str
    format: str
    reference: NDArray
    """The result of a normal reference call. It is also correct where float32 overflows or ties."""
    golden: NDArray
    """The result of the reference on float64 inputs, with floats not rounded to `dtype`."""
    error_model: ErrorModel | None = None
    """The allowed errors, or None if the output must be exact."""
    scores: NDArray | None = None
    """For an output of indices with `ties`, the scores that they index along the last axis."""
    tie_tolerance: float = 0
    """The relative difference up to which two of those scores are tied."""


class CollectiveContext(NamedTuple):
    """What the golden of a collective needs from the other ranks."""

    inputs: Sequence[object]
    """The inputs of all ranks."""
    reduce_and: Callable[[bool], bool]
    """The logical AND of a flag over all ranks."""


def is_equal(left: NDArray, right: NDArray) -> NDArray:
    """Compare elementwise, with NaN equal to NaN."""
    equal: NDArray = np.asarray(left == right)
    return equal | (np.isnan(left) & np.isnan(right)) if left.dtype.kind in "fc" else equal


def compute_golden_outputs(
    operator: Operator[Any],
    inputs: Sequence[object],
    attrs: Mapping[str, object],
    target: str | None,
    random: np.random.Generator,
    job: CollectiveContext | None = None,
) -> list[ExpectedOutput]:
    """Run the reference on a call, and return the criteria for each output tensor.

    Unless the op is a collective, the criteria keep `inputs`, and may run the reference again.
    """
    spec = operator.spec
    with backend(REFERENCE, target=target), np.errstate(all="ignore"):
        copies = [map_argument(copy_tensor, argument) for argument in inputs]
        outputs = get_named_outputs(operator, operator.call(*copies, **attrs))
    dtypes = {name: get_dtype_name(tensor.dtype) for name, tensor in outputs.items()}
    reference = Float64Reference(operator, inputs, attrs, target, dtypes)
    golden = reference.compute_outputs()
    expected = [
        ExpectedOutput(
            name,
            dtypes[name],
            tensor.format if isinstance(tensor, Formatted) else ND,
            to_format(tensor, ND) if isinstance(tensor, Formatted) else tensor,
            golden[name],
        )
        for name, tensor in outputs.items()
    ]
    is_exact = _must_be_exact(spec.moves_data, expected, inputs, job)
    analysis = CallAnalysis(reference, golden, int(random.integers(2**32)), job and job.reduce_and)
    if job and not is_exact:
        analysis.run_on_all_ranks()
    tensors = dict(zip((port.name for port in spec.inputs), inputs, strict=True)) | golden
    ties = {port.name: port.ties for port in spec.outputs}
    for index, output in enumerate(expected):
        if scores_name := ties.get(output.name):
            scores = widen_floats(to_format(tensors[scores_name], ND))
            expected[index] = output._replace(scores=scores, tie_tolerance=2 * analysis.input_unit)
        elif not is_exact and (
            is_inexact(output.dtype) or (is_quantized(output.dtype) and analysis.float_inputs)
        ):
            model = ReferenceErrorModel(analysis, output.name)
            expected[index] = output._replace(
                error_model=store_error_model(model) if job else model
            )
    return expected


def _must_be_exact(
    moves_data: bool,
    outputs: Sequence[ExpectedOutput],
    inputs: Sequence[object],
    job: CollectiveContext | None,
) -> bool:
    """Return whether this call only moves data. A scatter, for one, computes in its add mode."""
    if job is None:
        return moves_data and all(
            _has_only_input_elements(output, inputs)
            if output.reference.dtype == output.golden.dtype and is_inexact(output.dtype)
            else _is_unrounded(output)
            for output in outputs
        )
    # All ranks must agree, so that each runs the reference equally often.
    return job.reduce_and(
        moves_data
        and all(
            _is_unrounded(output) and _has_only_input_elements(output, job.inputs)
            for output in outputs
        )
    )


def _is_unrounded(output: ExpectedOutput) -> bool:
    return bool(is_equal(output.golden, widen_floats(output.reference)).all())


def _has_only_input_elements(output: ExpectedOutput, inputs: Sequence[object]) -> bool:
    """Return whether each float of `output` is zero, NaN or an element of `inputs`."""
    if (elements := widen_floats(output.reference)).dtype.kind not in "fc":
        return True
    arrays = [widen_floats(np.asarray(tensor)).reshape(-1) for tensor in flatten_arguments(inputs)]
    allowed = np.concatenate([[0], *(array for array in arrays if array.dtype.kind in "biufc")])
    return bool((np.isin(elements, allowed) | np.isnan(elements)).all())
