"""Repeats a call that a vendor's test has confirmed through an op's `infer`, rules included."""

import math
from dataclasses import replace
from typing import Any

from infershape_tests.runner import Call
from opreg import CallError, OpSpec, TensorType
from opreg.infer.checker import Checker
from opreg.model.dtypes import ALL_DTYPES, DTYPE_BY_CODE
from opreg.model.formats import FORMATS
from opreg.model.layouts import PERMUTED_FORMATS
from opreg.model.signature import build_signature
from opreg.model.spec import Port
from opreg.support.arguments import flatten_argument
from opreg_codegen.cpp.arithmetic import TYPE_NAMES
from opreg_codegen.ge.infershape.node_values import find_element_type
from opreg_codegen.ge.infershape.tensors import ContinuousVector, Shape, Tensor, load_buffer


def _remove_type_constraints(spec: OpSpec) -> OpSpec:
    """The tests often give dtypes and formats that the op does not have."""
    inputs = [port._replace(dtype=ALL_DTYPES, formats=tuple(FORMATS)) for port in spec.inputs]
    outputs = [port._replace(dtype=ALL_DTYPES, formats=tuple(FORMATS)) for port in spec.outputs]
    return replace(
        spec, inputs=tuple(inputs), outputs=tuple(outputs), types=(), rows=(), targets=()
    )


def _get_dims(shape: Shape) -> Any:
    return None if shape.is_unknown_rank else [int(dim) for dim in shape.dims]


def _read_values(tensor: Any) -> list[object] | None:
    """Return the elements as the tensor's dtype has them, whichever type the test stored."""
    element_type = find_element_type(DTYPE_BY_CODE[tensor.dtype])
    return load_buffer(tensor.GetData(TYPE_NAMES[element_type])) if element_type else None


def has_unknown_inputs(spec: OpSpec, call: Call) -> bool:
    """Return whether a dim, or an element that the op depends on, is unknown in `call`."""
    return any(
        any(dim < 0 for dim in tensor.shape.dims) or (port.values and tensor.get_values() is None)
        for index, port in enumerate(spec.inputs)
        for tensor in call.context.inputs.get_tensors(index)
    )


def _to_tensor_type(tensor: Any, port: Port) -> TensorType:
    dims, values = _get_dims(tensor.shape), _read_values(tensor) if port.values else None
    if FORMATS[tensor.origin_format] not in ("ND", "NCL", "DHWCN", *PERMUTED_FORMATS):
        raise ValueError("the origin format is blocked")
    values = values[: math.prod(dims)] if values is not None and dims is not None else None
    return TensorType(
        DTYPE_BY_CODE[tensor.dtype], dims, FORMATS[tensor.origin_format], values=values
    )


def _to_argument(tensors: list[Tensor], port: Port) -> Any:
    types = [_to_tensor_type(tensor, port) for tensor in tensors]
    if port.kind == "dynamic":
        return tuple(types)
    if len(types) > 1 or (port.kind == "required" and not types):
        raise ValueError(f"{port.name} has {len(types)} tensors")
    return types[0] if types else None


def _to_keyword(value: Any, is_dtype: bool) -> object:
    if isinstance(value, ContinuousVector | list):
        items = value if isinstance(value, list) else value.get_elements()
        return [_to_keyword(item, is_dtype) for item in items]
    if isinstance(value, bool | str):
        return value
    return (
        float(value)
        if isinstance(value, float)
        else DTYPE_BY_CODE[value]
        if is_dtype
        else int(value)
    )


def replay_call(spec: OpSpec, call: Call) -> tuple[str, str]:
    """Return a verdict and its detail.

    The verdict is "equal", "less precise", "refused" or "different"; "ref keeps its shape" if the
    vendor gives another shape to an output that is updated in place; or "no valid call" if the
    context does not fit the op's ports and attrs.
    """
    spec, context = _remove_type_constraints(spec), call.context
    signature, chip = build_signature(spec), str(context.get_chip()).lower()
    checker = Checker(spec, signature, chip or "unnamed")
    if len(context.attrs.values) > len(spec.attrs):
        return "no valid call", "it sets a private attr"
    try:
        inputs = [
            _to_argument(context.inputs.get_tensors(i), port) for i, port in enumerate(spec.inputs)
        ]
        keywords = [attr.default for attr in signature.keywords.values()]
        for index, (attr, value) in enumerate(zip(spec.attrs, context.attrs.values, strict=False)):
            keywords[index] = _to_keyword(value, attr.kinds == {"dtype"})
        checker.check_keywords(keywords)
        tensors = [
            t for i in range(context.outputs.port_count) for t in context.outputs.get_tensors(i)
        ]
        expected = [
            _get_dims(tensor.shape) if tensor.shape.is_written else ... for tensor in tensors
        ]
    except (CallError, KeyError, TypeError, ValueError) as error:
        return "no valid call", str(error)
    try:
        outputs = [
            tensor
            for argument in checker.infer(inputs, keywords)
            for tensor in flatten_argument(argument)
        ]
    except CallError as error:
        return "refused", f"{inputs}: {error}"
    verdicts = {
        _compare_shapes(output.shape, dims) for output, dims in zip(outputs, expected, strict=False)
    }
    verdict = next((name for name in ("different", "less precise") if name in verdicts), "equal")
    if verdict == "different" and len(spec.refs) == len(spec.outputs):
        verdict = "ref keeps its shape"
    return (
        verdict,
        f"{', '.join(map(str, inputs))} gives {', '.join(map(str, outputs))}, not {expected}",
    )


def _compare_shapes(actual: Any, expected: Any) -> str:
    if expected in (None, ...):
        return "equal"
    if actual is None:
        return "less precise"
    known = [(dim, other) for dim, other in zip(actual, expected, strict=False) if other != -1]
    if len(actual) != len(expected) or any(dim not in (None, other) for dim, other in known):
        return "different"
    return "less precise" if any(dim is None for dim, _ in known) else "equal"
