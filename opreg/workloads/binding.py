"""Matches workloads with an op, and checks them against its contract."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from opreg.infer.checker import Checker
from opreg.model.attrs import Attr
from opreg.model.spec import OpSpec, Port, TensorValue
from opreg.model.tensor_type import TensorType
from opreg.model.workload import (
    NON_FINITE_NAMES,
    Workload,
    WorkloadArgument,
    WorkloadTensor,
)
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument
from opreg.support.errors import CallError
from opreg.support.messages import format_count, format_unknown_name, truncate_repr
from opreg.support.name_folding import fold_name
from opreg.workloads.ttk_conventions import resolve_table_row


class BoundWorkload(NamedTuple):
    """A workload in the terms of one op's function."""

    workload: Workload
    title: str
    """Its name and location, for reports."""
    inputs: tuple[WorkloadArgument, ...] = ()
    """One argument for each input port."""
    attrs: Mapping[str, object] = {}
    """The value of every keyword of the op function, in normal form."""
    error: str | None = None
    """How it violates the contract. `inputs` and `attrs` are then empty."""


def is_workload_of(workload: Workload, spec: OpSpec) -> bool:
    """Return whether `workload` has the op's qualified name, its name, or that in snake case."""
    if workload.op in (spec.qualified_name, spec.name):
        return True
    # Vendors split words inconsistently: Conv2DV2 is conv2d_v2 in one table, conv2dv2 in another.
    name = workload.op.removeprefix(f"{spec.dialect}.")
    if not workload.is_table_row and (not name.islower() or spec.name.islower()):
        return False
    return fold_name(name) == fold_name(spec.name)


def _is_for_target(workload: Workload, target: str | None) -> bool:
    names = {name.lower() for name in workload.targets}
    allowed = {name for name in names if not name.startswith("-")}
    return target is None or (
        f"-{target.lower()}" not in names and (not allowed or target.lower() in allowed)
    )


def bind_workloads(
    operator: Operator[Any], workloads: Iterable[Workload], target: str | None = None
) -> list[BoundWorkload]:
    """Bind the workloads of `operator`, and omit those of other ops and other targets."""
    checker, bound = operator.get_checker(target), list[BoundWorkload]()
    for workload in workloads:
        if not is_workload_of(workload, operator.spec) or not _is_for_target(workload, target):
            continue
        labels = [workload.name, workload.location and str(workload.location)]
        title = " at ".join(filter(None, labels)) or f"#{len(bound)}"
        try:
            if workload.error:
                raise CallError(workload.error)
            call = resolve_table_row(workload, checker) if workload.is_table_row else workload
            inputs, attrs = _bind_inputs(checker, call), _bind_attrs(checker, call)
            _check_types(checker, inputs, attrs, call)
        except CallError as error:
            message = str(error).removeprefix(f"{operator.spec.name}: ")
            bound.append(BoundWorkload(workload, title, error=message))
        else:
            bound.append(BoundWorkload(workload, title, inputs, attrs))
    return bound


def _rename_keys[Item](
    kind: str, items: Mapping[str, Item], python_names: Mapping[str, str]
) -> dict[str, Item]:
    """Key `items` by Python parameter. `python_names` maps each declared name to that."""
    aliases = {name: name for name in python_names.values()} | dict(python_names)
    renamed = {}
    for name, item in items.items():
        if name not in aliases:
            raise CallError(format_unknown_name(kind, name, python_names))
        if aliases[name] in renamed:
            raise CallError(f"{kind} {name!r} is given twice")
        renamed[aliases[name]] = item
    return renamed


def _bind_inputs(checker: Checker, workload: Workload) -> tuple[WorkloadArgument, ...]:
    ports = dict(zip(checker.signature.inputs, checker.spec.inputs, strict=True))
    if isinstance(workload.inputs, Mapping):
        python_names = {port.name: name for name, port in ports.items()}
        arguments = _rename_keys("input", workload.inputs, python_names)
    elif len(workload.inputs) > len(ports):
        expected = format_count(len(ports), "input")
        raise CallError(f"the op has {expected}, got {len(workload.inputs)}")
    else:
        arguments = dict(zip(ports, workload.inputs, strict=False))
    return tuple(_bind_argument(port, arguments.get(name)) for name, port in ports.items())


def _bind_argument(port: Port, argument: WorkloadArgument) -> WorkloadArgument:
    tensors = list_tensors(argument)
    if port.values and any(tensor.values is None for tensor in tensors):
        raise CallError(f"input {port.name!r} needs `values`, because a rule reads them")
    if port.kind == "dynamic":
        return tensors
    if argument is None and port.kind != "optional":
        raise CallError(f"input {port.name!r} is missing")
    if not isinstance(argument, WorkloadTensor | None):
        raise CallError(f"input {port.name!r} takes one tensor, got a list of {len(tensors)}")
    return argument


def list_tensors(argument: WorkloadArgument) -> tuple[WorkloadTensor, ...]:
    return (argument,) if isinstance(argument, WorkloadTensor) else tuple(argument or ())


def _bind_attrs(checker: Checker, workload: Workload) -> dict[str, object]:
    signature = checker.signature
    python_names = {attr.name: name for name, attr in signature.keywords.items()}
    values = _rename_keys("attr", workload.attrs, python_names)
    for index, output in enumerate(workload.outputs or ()):
        tensors = list_tensors(output)
        if tensors and index in signature.dtype_keywords:
            values.setdefault(signature.dtype_keywords[index], tensors[0].dtype)
        if index in signature.count_keywords:
            values.setdefault(signature.count_keywords[index], len(tensors))
    for name, attr in signature.keywords.items():
        if name not in values and attr.required:
            raise CallError(f"attr {attr.name!r} is missing")
    return checker.check_keywords(
        [
            _decode_value(attr, values[name]) if name in values else attr.default
            for name, attr in signature.keywords.items()
        ]
    )


def _decode_value(attr: Attr, value: object) -> object:
    """Invert `to_json_value` for the kinds that JSON lacks."""
    if type(value) is list:
        return [_decode_value(attr, item) for item in value]
    try:
        if isinstance(value, Mapping) and "tensor" in attr.kinds:
            data = [float(item) if item in NON_FINITE_NAMES else item for item in value["data"]]
            tensor_type = TensorType(value["dtype"], value["shape"], values=data)
            return TensorValue(str(tensor_type.dtype), tuple(value["shape"]), tuple(data))
        if isinstance(value, str) and "str" not in attr.kinds:
            if "float" in attr.kinds and value in NON_FINITE_NAMES:
                return float(value)
            if "bytes" in attr.kinds:
                return value.encode("latin-1")
    except (KeyError, TypeError, ValueError):
        message = f"attr {attr.name!r} must be {attr.type}, got {truncate_repr(value)}"
        raise CallError(message) from None
    return value


def _check_types(
    checker: Checker,
    inputs: tuple[WorkloadArgument, ...],
    attrs: Mapping[str, object],
    workload: Workload,
) -> None:
    """Raise CallError if the rules reject the call, or infer other outputs than it states."""
    spec, outputs = checker.spec, workload.outputs
    has_type = _fits_buffer if workload.is_table_row else _has_type
    types = []
    for port, argument in zip(spec.inputs, inputs, strict=True):
        port_types = tuple(
            TensorType(
                item.dtype, item.shape, item.format, values=item.values if port.values else None
            )
            for item in list_tensors(argument)
        )
        types.append(port_types if port.kind == "dynamic" else next(iter(port_types), None))
    inferred = checker.infer(types, list(attrs.values()))
    if outputs and len(outputs) > len(spec.outputs):
        raise CallError(
            f"the op has {format_count(len(spec.outputs), 'output')}, got {len(outputs)}"
        )
    for port, stated, expected in zip(spec.outputs, outputs or (), inferred, strict=False):
        if stated is None:
            continue
        tensors, expected_types = list_tensors(stated), flatten_argument(expected)
        if len(tensors) != len(expected_types) or not all(map(has_type, tensors, expected_types)):
            raise CallError(
                f"output {port.name!r} is stated as "
                f"{', '.join(str(TensorType(item.dtype, item.shape)) for item in tensors)}, "
                f"but the contract gives {', '.join(map(str, expected_types)) or 'no tensor'}"
            )


def _fits_buffer(tensor: WorkloadTensor, expected: TensorType) -> bool:
    """A table row states a buffer: dims of size 1 do not matter, nor a data-dependent shape."""
    if expected.shape is None or None in expected.shape:
        return _has_type(tensor, TensorType(expected.dtype))
    squeezed = TensorType(expected.dtype, [dim for dim in expected.shape if dim != 1])
    return _has_type(tensor._replace(shape=tuple(d for d in tensor.shape if d != 1)), squeezed)


def _has_type(tensor: WorkloadTensor, expected: TensorType) -> bool:
    """Compare the dtype, and the sizes that do not depend on the data."""
    if expected.dtype not in (None, TensorType(tensor.dtype).dtype):
        return False
    return expected.shape is None or (
        len(expected.shape) == len(tensor.shape)
        and all(dim in (None, size) for dim, size in zip(expected.shape, tensor.shape, strict=True))
    )
