"""Passes generated inputs through the input hook of a vendor's golden."""

from typing import Any

import numpy as np

from opreg.backends.golden_files import (
    GoldenCall,
    load_golden_file,
    to_logical_order,
    to_storage_order,
)
from opreg.model.formats import ND
from opreg.model.tensor_type import TensorType
from opreg.model.workload import Workload, WorkloadTensor
from opreg.numerics.formatted import Formatted, to_format
from opreg.runtime.operator import Operator
from opreg.support.arguments import map_argument
from opreg.support.errors import BackendError, CallError
from opreg.testing.cases.descriptions import CallDescription
from opreg.workloads.binding import list_tensors


def apply_input_hook(
    operator: Operator[Any],
    description: CallDescription,
    inputs: list[Any],
    target: str | None,
    random: np.random.Generator,
) -> list[Any]:
    """Return `inputs` as the input hook beside the op's golden changes them, if there is one.

    Raises:
        BackendError: The hook fails on a workload.
        CallError: The hook fails on a generated call, which is how hooks reject one.
    """
    if not operator.spec.has_golden_file:
        return inputs
    attrs, workload = list(description.attrs.values()), description.workload
    given = workload.inputs if workload and isinstance(workload.inputs, tuple) else ()
    call = GoldenCall(
        [map_argument(_strip_format, argument) for argument in inputs],
        description.types,
        attrs,
        _add_stated_shapes(operator.get_checker(target).infer(description.types, attrs), workload),
        target,
        workload.name.partition(" ")[0] if workload else "",
        [next((tensor.value_range for tensor in list_tensors(item)), None) for item in given],
    )
    state = np.random.get_state()
    np.random.seed(random.integers(2**32))
    try:
        repaired = load_golden_file(operator.spec).repair_inputs(to_storage_order(call))
    except BackendError as error:
        raise (BackendError if workload else CallError)(str(error)) from error.__cause__
    finally:
        np.random.set_state(state)
    return list(map(_restore_format, to_logical_order(repaired, description.types), inputs))


def _add_stated_shapes(types: list[Any], workload: Workload | None) -> list[Any]:
    """A hook may need a data-dependent output shape, which only the row knows."""
    for index, stated in enumerate((workload and workload.outputs) or ()):
        inferred = types[index]
        if isinstance(stated, WorkloadTensor) and inferred and not inferred.is_static:
            types[index] = TensorType(stated.dtype, stated.shape, inferred.format)
    return types


def _strip_format(tensor: Any) -> Any:
    return to_format(tensor, ND) if isinstance(tensor, Formatted) else tensor


def _restore_format(argument: Any, original: Any) -> Any:
    if isinstance(original, tuple | list):
        return type(original)(map(_restore_format, argument, original))
    return to_format(argument, original.format) if isinstance(original, Formatted) else argument
