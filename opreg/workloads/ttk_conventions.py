"""Resolves the parts of an ops-test-kit row whose meaning depends on the op."""

from collections.abc import Sequence
from math import prod

import numpy as np

from opreg.infer.checker import Checker
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.layouts import PERMUTED_FORMATS, get_logical_order
from opreg.model.limits import MAX_LIST_LENGTH
from opreg.model.spec import OpSpec, Port
from opreg.model.workload import Element, Workload, WorkloadArgument, WorkloadTensor
from opreg.support.errors import CallError
from opreg.support.messages import format_count, truncate_repr

_ESCAPE_SUFFIX = "_in__"  # TTK's suffix for an attr named like a Python constant, such as `nan`.
_DTYPE_BY_CODE: dict[object, str] = {dtype.code: name for name, dtype in DTYPES.items()}


def find_unknown_attrs(workload: Workload, spec: OpSpec) -> list[str]:
    """Return the keys of a row's `attributes` that name no attr or input. TTK ignores them."""
    names = {attr.name for attr in spec.attrs} | {port.name for port in spec.inputs}
    return [key for key in workload.attrs if key.removesuffix(_ESCAPE_SUFFIX) not in names]


def resolve_table_row(workload: Workload, checker: Checker) -> Workload:
    """Return the plain workload that a row of a table stands for.

    Raises:
        CallError: The values that `attributes` gives for an input do not fit it.
    """
    spec = checker.spec
    entries = {key.removesuffix(_ESCAPE_SUFFIX): value for key, value in workload.attrs.items()}
    attrs: dict[str, object] = {}
    for attr in spec.attrs:
        if (value := entries.pop(attr.name, None)) is not None:
            if attr.type == "int" and type(value) is float and value.is_integer():
                value = int(value)
            is_dtype_code = attr.type == "dtype" and type(value) is int
            attrs[attr.name] = _DTYPE_BY_CODE.get(value, value) if is_dtype_code else value
    assert isinstance(workload.inputs, tuple)
    inputs = _resolve_formats(checker, spec.inputs, workload.inputs)
    for index, port in enumerate(spec.inputs[: len(inputs)]):
        values = entries.get(port.name, _get_constant(port, inputs[index]))
        inputs[index] = _add_values(port, inputs[index], values)
    outputs = _resolve_formats(checker, spec.outputs, workload.outputs or ())
    return workload._replace(inputs=tuple(inputs), attrs=attrs, outputs=tuple(outputs) or None)


def _resolve_formats(
    checker: Checker, ports: Sequence[Port], arguments: Sequence[WorkloadArgument]
) -> list[WorkloadArgument]:
    """Relabel an unblocked tensor as ND, in storage order, if its port does not list its format."""
    resolved = list(arguments)
    for index, (port, argument) in enumerate(zip(ports, arguments, strict=False)):
        formats = checker.selector.get_allowed_formats(port)
        if isinstance(argument, WorkloadTensor):
            resolved[index] = _relabel_as_nd(argument, formats)
        elif argument is not None:
            resolved[index] = tuple(_relabel_as_nd(tensor, formats) for tensor in argument)
    return resolved


def _relabel_as_nd(tensor: WorkloadTensor, formats: Sequence[str]) -> WorkloadTensor:
    # A format such as NHWC or DHWCN only names the axes.
    if tensor.format in formats or not set(tensor.format) <= set("NCDHWL"):
        return tensor
    shape = tensor.shape
    if tensor.format in PERMUTED_FORMATS and len(shape) == len(tensor.format):
        order = get_logical_order(tensor.format)
        shape = tuple(shape[order.index(axis)] for axis in range(len(shape)))
    return tensor._replace(shape=shape, format=ND)


def _get_constant(port: Port, argument: WorkloadArgument) -> Element | None:
    """Return the one value in the range of an input that a rule reads, or None."""
    value_range = argument.value_range if isinstance(argument, WorkloadTensor) else None
    return value_range[0] if port.values and value_range and len(set(value_range)) == 1 else None


def _add_values(port: Port, argument: WorkloadArgument, values: object) -> WorkloadArgument:
    """Give `argument` the nested `values`. One value fills the whole tensor."""
    if argument is None or values is None:
        return argument
    if not isinstance(argument, WorkloadTensor):
        if not isinstance(values, list | tuple) or len(values) != len(argument):
            values = [values] * len(argument)
        return tuple(_fill_tensor(port, *pair) for pair in zip(argument, values, strict=True))
    return _fill_tensor(port, argument, values)


def _fill_tensor(port: Port, tensor: WorkloadTensor, values: object) -> WorkloadTensor:
    convert = {"float": float, "complex": float, "bool": bool}.get(DTYPES[tensor.dtype].kind, int)
    try:
        elements: tuple[Element, ...] = tuple(map(convert, np.array(values, object).flat))
    except (TypeError, ValueError, OverflowError):
        raise CallError(
            f"the values of input {port.name!r} must be {tensor.dtype}, got {truncate_repr(values)}"
        ) from None
    size = prod(tensor.shape)
    if len(elements) == 1 and size > MAX_LIST_LENGTH:
        return tensor._replace(value_range=(elements[0], elements[0]), required_values=())
    if len(elements) not in (1, size):
        raise CallError(
            f"input {port.name!r} has the shape {list(tensor.shape)}, "
            f"but {format_count(len(elements), 'value')}"
        )
    return tensor._replace(
        values=elements * size if len(elements) == 1 else elements, required_values=()
    )
