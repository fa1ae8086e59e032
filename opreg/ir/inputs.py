"""Checks the arguments of a graph call against the graph's input types."""

from collections.abc import Mapping, Sequence
from typing import Any

from opreg.device.tensors import as_tensor, get_tensor_type, read_values
from opreg.graph.scope import current_scope
from opreg.graph.values import Value
from opreg.model.dims import UNKNOWN, Dim, Size, compare_equal
from opreg.model.ir_types import are_compatible, is_tensor
from opreg.model.tensor_type import TensorType
from opreg.support.errors import CallError
from opreg.support.messages import format_count


def check_graph_inputs(types: Sequence[TensorType], arguments: Sequence[object]) -> list[Any]:
    """Convert `arguments` to tensors. Raise CallError if they contradict `types`."""
    if len(arguments) != len(types):
        raise CallError(
            f"the graph takes {format_count(len(types), 'input')}, got {len(arguments)}"
        )
    tensors, actual_types = [], []
    for index, (declared, argument) in enumerate(zip(types, arguments, strict=True)):
        tensors.append(as_tensor(argument, declared.dtype))
        try:
            if isinstance(argument, Value | TensorType) and current_scope().recording is None:
                raise ValueError(f"{argument} has no elements")
            if isinstance(tensors[-1], int | float):
                raise ValueError(f"{argument} does not fit in {declared}")
            actual_types.append(get_tensor_type(tensors[-1]))
        except ValueError as error:
            raise CallError(f"input {index} of the graph: {error}") from None
    sizes = _bind_symbols(types, actual_types)
    for index, (declared, actual) in enumerate(zip(types, actual_types, strict=True)):
        values = read_values(tensors[index]) if declared.values else UNKNOWN
        if (
            not _matches_type(declared, actual, sizes)
            or compare_equal(values, declared.values) is False
        ):
            actual_text = str(actual) if values is UNKNOWN else f"{actual} = {values}"
            raise CallError(
                f"input {index} of the graph must be {_describe_type(declared, sizes)}; "
                f"got {actual_text}"
            )
    return tensors


def _bind_symbols(
    declared_types: Sequence[TensorType], actual_types: Sequence[TensorType]
) -> dict[str, Size]:
    """Bind each symbol to the actual size of the first dim that is exactly that symbol."""
    sizes: dict[str, Size] = {}
    for declared, actual in zip(declared_types, actual_types, strict=True):
        for dim, size in zip(declared.shape or (), actual.shape or (), strict=False):
            if isinstance(dim, Dim) and dim.text.isidentifier():
                sizes.setdefault(dim.text, UNKNOWN if size is None else size)
    return sizes


def _matches_type(declared: TensorType, actual: TensorType, sizes: Mapping[str, Size]) -> bool:
    if not is_tensor(declared):
        if is_tensor(actual) and declared.dtype != "variant":  # A scalar is an array of rank 0.
            return (actual.dtype, actual.shape) == (declared.dtype, ())
        return are_compatible(actual, declared)
    try:
        dims = [
            dim.substitute(sizes) if isinstance(dim, Dim) else dim for dim in declared.shape or ()
        ]
    except ZeroDivisionError:
        return False
    shape = declared.shape and tuple([None if dim is UNKNOWN else dim for dim in dims])
    return are_compatible(
        TensorType.create_unchecked(declared.dtype, shape, declared.format), actual
    )


def _describe_type(declared: TensorType, sizes: Mapping[str, Size]) -> str:
    expressions = [dim.text for dim in declared.shape or () if isinstance(dim, Dim)]
    bindings = [
        f"{name} = {size}"
        for name, size in sizes.items()
        if any(name in expression for expression in expressions)
    ]
    return f"{declared}, where {', '.join(bindings)}" if bindings else str(declared)
