"""Models of the shape helpers that CANN's op libraries share, in the namespace Ops::Base."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from opreg.model.dims import UNKNOWN, compare_equal
from opreg_codegen.cpp.arithmetic import Int64
from opreg_codegen.cpp.environment import ExternalFunction
from opreg_codegen.cpp.symbolic import ExecutionPath, Symbolic, cast_number, get_number_type
from opreg_codegen.cpp.values import (
    NativeCall,
    NativeFunction,
    apply_operator,
    get_pointee,
    require_integer,
)
from opreg_codegen.ge.environment import GRAPH_ENVIRONMENT
from opreg_codegen.ge.infershape.context import (
    CURRENT_CONTEXT,
    GRAPH_FAILED,
    GRAPH_SUCCESS,
    InferShapeContext,
    LogMessage,
)
from opreg_codegen.ge.infershape.tensors import (
    UNKNOWN_DIM,
    UNKNOWN_RANK,
    InvalidExpression,
    Number,
    Shape,
    ShapeExpression,
    Tensor,
    raise_unknown_values,
)

_INDEX_TYPES: dict[object, str] = {
    GRAPH_ENVIRONMENT.constants[f"DT_{name.upper()}"]: f"{name}_t"
    for name in ("int32", "int64", "uint32", "uint64")
}


def _log_failure(call: NativeCall, text: str) -> bool:
    CURRENT_CONTEXT.get().errors.append(LogMessage(call.line, text))
    return False


def _get_input_shape(context: InferShapeContext, index: int) -> Shape:
    shape: Shape = get_pointee(context.GetInputShape(index))
    return shape


def _assign_expression(output: Shape, text: str, path: ExecutionPath) -> bool:
    """Give `output` a shape that only a rule can compute, and return whether that is valid."""
    get_dims: Any = raise_unknown_values
    output.assign(Shape(expression=ShapeExpression(text, path, get_dims)))
    return not path.choose(InvalidExpression(text), 2)


def _copy_first_shape(context: object) -> int:
    context = get_pointee(context)
    assert isinstance(context, InferShapeContext)
    get_pointee(context.GetOutputShape(0)).assign(_get_input_shape(context, 0))
    return GRAPH_SUCCESS


def _broadcast_dims(left: Number, right: Number) -> Number | None:
    """Return None if the dims do not broadcast. Symbolic dims need no choice of a path."""
    concrete = [dim for dim in (left, right) if not isinstance(dim, Symbolic) and dim != 1]
    symbols = [dim for dim in (left, right) if isinstance(dim, Symbolic)]
    for symbol in symbols:
        symbol.check_defined()
    if concrete:
        known = {dim for dim in concrete if dim != UNKNOWN_DIM} or {UNKNOWN_DIM}
        return known.pop() if len(known) == 1 else None
    if len(symbols) == 2 and compare_equal(symbols[0].size, symbols[1].size) is not True:
        return Symbolic(UNKNOWN, Int64, symbols[0].path)
    return symbols[0] if symbols else left


def _broadcast_shapes(call: NativeCall, shapes: list[Shape], output: Shape) -> bool:
    expressions = [shape.expression for shape in shapes if shape.expression]
    if expressions and len(expressions) == len(shapes):
        operands = ", ".join(expression.text for expression in expressions)
        return _assign_expression(output, f"broadcast({operands})", expressions[0].path)
    if any(shape.is_unknown_rank for shape in shapes):
        output.assign([UNKNOWN_RANK])
        return True
    dims: list[Any] = []
    for shape in shapes:
        pairs = zip_longest(dims, reversed(shape.dims), fillvalue=Int64(1))
        dims = [_broadcast_dims(*pair) for pair in pairs]
        if any(dim is None for dim in dims):
            return _log_failure(call, f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    output.assign(dims[::-1])
    return bool(shapes)


def _call_broadcast_shape(call: NativeCall) -> bool:
    *inputs, output = call.arguments
    inputs = inputs[0] if len(inputs) == 1 else inputs
    return _broadcast_shapes(call, list(map(get_pointee, inputs)), get_pointee(output))


def _broadcast_inputs(call: NativeCall) -> int:
    pointer, input_count, *_ = *call.arguments, 2
    context = get_pointee(pointer)
    shapes = [_get_input_shape(context, index) for index in range(input_count)]
    is_valid = _broadcast_shapes(call, shapes, get_pointee(context.GetOutputShape(0)))
    return GRAPH_SUCCESS if is_valid else GRAPH_FAILED


def _reduce_shape(
    call: NativeCall, shape: Shape, axes: list[Any], keep_dims: object, output: Shape
) -> int:
    if shape.is_unknown_rank:
        output.assign(shape)
        return GRAPH_SUCCESS
    dims = shape.dims
    rank = max(len(dims), 1)
    if (dims or keep_dims) and not all(-rank <= axis < rank for axis in axes):
        _log_failure(call, f"the axes {axes} are out of range for the shape {shape}")
        return GRAPH_FAILED
    reduced = {require_integer(axis) % rank for axis in axes}
    kept = [(index, dim) for index, dim in enumerate(dims) if keep_dims or index not in reduced]
    output.assign([1 if index in reduced else dim for index, dim in kept])
    return GRAPH_SUCCESS


def _load_elements(pointer: object, count: object) -> list[Any]:
    return [
        get_pointee(pointer and apply_operator("+", pointer, i))
        for i in range(require_integer(count))
    ]


def _call_reduce_dims(call: NativeCall) -> int:
    shape, axes, axis_count, *flags, output = call.arguments
    keep_dims = flags[0] if flags else "Without" not in call.name
    if flags:
        axes = get_pointee(axes).GetData(*call.type_names)
    elements = _load_elements(axes, axis_count)
    return _reduce_shape(call, get_pointee(shape), elements, keep_dims, get_pointee(output))


def _reduce_first_input(call: NativeCall) -> int:
    context = get_pointee(call.arguments[0])
    shape, axes = _get_input_shape(context, 0), get_pointee(context.GetInputTensor(1))
    keep_dims, output = (
        get_pointee(context.attrs.GetBool(0)),
        get_pointee(context.GetOutputShape(0)),
    )
    if shape.expression and axes.shape.expression and isinstance(keep_dims, Symbolic):
        # Unlike `reduce`, the helper accepts an axis twice, and any axis of a scalar.
        rank = f"len({shape.expression.text})"
        wrapped = f"[wrap(axis_, {rank}) for axis_ in {axes.name}.values]"
        unique = f"[index_ for index_ in range({rank}) if index_ in {wrapped}]"
        text = f"reduce({shape}, {unique}, {keep_dims})"
        return (
            GRAPH_SUCCESS
            if _assign_expression(output, text, shape.expression.path)
            else GRAPH_FAILED
        )
    if (axis_count := axes.GetShapeSize()) < 0:
        return GRAPH_FAILED
    return _reduce_shape(call, shape, _load_elements(axes.GetData(), axis_count), keep_dims, output)


def _find_constant_input(call: NativeCall) -> Tensor | None:
    pointer = get_pointee(call.arguments[0]).GetInputTensor(call.arguments[1])
    tensor: Tensor | None = pointer and get_pointee(pointer)
    is_constant = tensor is not None and tensor.get_values() is not None
    return tensor if tensor and is_constant and tensor.dtype in _INDEX_TYPES else None


def _get_index_data(tensor: Tensor) -> object:
    return tensor.GetData(_INDEX_TYPES[tensor.dtype])


def _get_constant_int(call: NativeCall) -> bool:
    if (tensor := _find_constant_input(call)) is None or tensor.GetShapeSize() == 0:
        return False
    value = get_pointee(_get_index_data(tensor))
    call.references[2].store(cast_number(value, get_number_type(call.arguments[2])))
    return True


def _get_constant_shape(call: NativeCall) -> bool:
    if (tensor := _find_constant_input(call)) is not None:
        call.arguments[2].assign(_load_elements(_get_index_data(tensor), tensor.GetShapeSize()))
    return tensor is not None


def _copy_values_to_shape(call: NativeCall) -> bool:
    tensor = get_pointee(call.arguments[0])
    if (pointer := tensor.GetData(*call.type_names)) is not None:
        call.arguments[1].assign(_load_elements(pointer, tensor.GetShapeSize()))
    return pointer is not None


def _divide_down(dividend: Number, divisor: Number) -> object:
    return dividend if divisor == 0 else apply_operator("/", dividend, divisor)


def _divide_up(dividend: Number, divisor: Number) -> object:
    if divisor == 0:
        return dividend
    if (dividend < 0) != (divisor < 0):
        return apply_operator("/", dividend, divisor)
    padding = apply_operator("+", divisor, 1 if divisor < 0 else -1)
    return apply_operator("/", apply_operator("+", dividend, padding), divisor)


def _make_alignment(divide: Callable[[Number, Number], object]) -> ExternalFunction:
    return lambda value, alignment: apply_operator("*", divide(value, alignment), alignment)


def _set_unknown_shape(rank: object, shape: Shape) -> None:
    if (count := Int64(require_integer(rank))) >= 0:
        shape.SetDimNum(count)
        shape.assign([UNKNOWN_DIM] * count)


SHARED_HELPERS: dict[str, ExternalFunction] = {
    "IsUnknownRank": lambda shape: get_pointee(shape).is_unknown_rank,
    "IsUnknownShape": lambda shape: (
        not get_pointee(shape).expression and UNKNOWN_DIM in get_pointee(shape).dims
    ),
    "SetUnknownRank": lambda shape: get_pointee(shape).assign([UNKNOWN_RANK]),
    "SetUnknownShape": _set_unknown_shape,
    "InferShape4Elewise": _copy_first_shape,
    "InferShape4Broadcast": NativeFunction(_broadcast_inputs),
    "BroadcastShape": NativeFunction(_call_broadcast_shape),
    "InferShape4Reduce": NativeFunction(_reduce_first_input),
    **dict.fromkeys(
        ["ReduceDims", "ReduceDimsWithKeepDims", "ReduceDimsWithoutKeepDims"],
        NativeFunction(_call_reduce_dims),
    ),
    "GetConstInt": NativeFunction(_get_constant_int),
    "GetConstIntToShape": NativeFunction(_get_constant_shape),
    "GetValueToShape": NativeFunction(_copy_values_to_shape),
    "FloorDiv": _divide_down,
    "CeilDiv": _divide_up,
    "FloorAlign": _make_alignment(_divide_down),
    "CeilAlign": _make_alignment(_divide_up),
}
