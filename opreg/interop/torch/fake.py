"""Allocates an op's results from its rules alone, keeping torch's symbolic sizes symbolic."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opreg.backends.torch import get_torch_dtype
from opreg.infer.checker import Checker, ResolvedCall
from opreg.infer.selection import get_rule_context
from opreg.model.attrs import Attr
from opreg.model.dims import Dim, make_symbol
from opreg.model.formats import ND
from opreg.model.spec import OpSpec, Port
from opreg.model.tensor_type import TensorType
from opreg.runtime.inputs import check_complete, get_input_types, normalize_inputs
from opreg.support.arguments import flatten_argument, flatten_arguments, map_argument
from opreg.support.errors import BackendError, OpregError

type _ConvertInteger = Callable[[Any], Any]
"""Maps a SymInt to an int or a `Dim`."""


class SymbolicSizes:
    """Translates between torch's SymInts and opreg's dims, for one call."""

    def __init__(self) -> None:
        self._sizes_by_symbol: dict[str, Any] = {}
        self._dims_by_text: dict[str, Any] = {}

    def to_dim(self, size: Any) -> Any:
        if not isinstance(size, SymInt):
            return size
        # A symbol is never negative. This guards on the sign of an integer argument.
        if size.node.expr.is_number or (size.node.hint is not None and size < 0):
            return int(size)
        if str(size) not in self._dims_by_text:
            # torch specialises sizes 0 and 1, and a lower bound of 2 decides broadcasts.
            minimum = 2 if statically_known_true(size >= 2) else 0
            name = f"s{len(self._sizes_by_symbol)}"
            self._sizes_by_symbol[name] = size - minimum
            self._dims_by_text[str(size)] = make_symbol(name) + minimum
        return self._dims_by_text[str(size)]

    def to_size(self, dim: int | Dim | None) -> Any:
        if dim is None:
            return torch.library.get_ctx().new_dynamic_size()
        if isinstance(dim, Dim):
            return dim.substitute(self._sizes_by_symbol, min=torch.sym_min, max=torch.sym_max)
        return dim


def get_example_value(size: Any) -> int:
    """Return the value that a SymInt has in the traced call, without a guard on it."""
    return 2 if size.node.hint is None else int(size.node.hint)


def map_symbolic_integers(convert: _ConvertInteger, value: Any) -> Any:
    """Convert each SymInt in an attr value or a list of numbers."""
    if isinstance(value, list | torch.Size) or type(value) is tuple:
        return tuple([map_symbolic_integers(convert, item) for item in value])
    return convert(value) if isinstance(value, SymInt) else value


def make_fake_results(checker: Checker, arguments: Sequence[object]) -> list[Any]:
    """Return uninitialised results for `arguments`: the inputs, and then each keyword."""
    spec, sizes = checker.spec, SymbolicSizes()
    tensors = [item for item in flatten_arguments(arguments) if isinstance(item, Tensor)]
    # A CPU tensor of rank 0 combines with tensors on any device.
    devices = sorted((tensor.device for tensor in tensors), key=lambda device: device.type == "cpu")

    def allocate_result(result_type: TensorType) -> Tensor:
        if result_type.shape is None or result_type.dtype is None:
            raise BackendError(f"{spec.name}: torch needs a rank and a dtype, not {result_type}")
        shape = list(map(sizes.to_size, result_type.shape))
        dtype = get_torch_dtype(result_type.dtype)
        return torch.empty(shape, dtype=dtype, device=devices[0] if devices else None)

    types = _infer_with_fewest_guards(checker, arguments, sizes)
    return [
        None if index in spec.refs else map_argument(allocate_result, group)
        for index, group in enumerate(types)
    ]


def _infer_with_fewest_guards(
    checker: Checker, arguments: Sequence[object], sizes: SymbolicSizes
) -> list[Any]:
    """Infer the result types. Specialise integer arguments, and then sizes, only if needed."""
    with suppress(OpregError, TypeError):  # An axis, for one, cannot be symbolic.
        if _are_known(types := _infer_types(checker, arguments, sizes.to_dim, sizes.to_dim)):
            return types
    example_types = _infer_types(checker, arguments, get_example_value, get_example_value)
    if not _are_known(example_types):  # They depend on tensor values.
        return _infer_types(checker, arguments, sizes.to_dim, int)
    with suppress(OpregError, TypeError):
        if _are_known(types := _infer_types(checker, arguments, sizes.to_dim, int)):
            return types
    return _infer_types(checker, arguments, int, int)


def _are_known(types: Sequence[object]) -> bool:
    shapes = [tensor_type.shape for tensor_type in flatten_arguments(types)]
    return all(shape is not None and None not in shape for shape in shapes)


def _infer_types(
    checker: Checker,
    arguments: Sequence[object],
    convert_size: _ConvertInteger,
    convert_integer: _ConvertInteger,
) -> list[Any]:
    spec, attrs = checker.spec, checker.signature.keywords
    inputs, keywords = arguments[: len(spec.inputs)], arguments[len(spec.inputs) :]
    check_complete(checker, inputs, keywords)
    input_types = _get_input_types(checker, inputs, convert_size, convert_integer)
    keywords = [
        map_symbolic_integers(int, value) if _selects_types(spec, attr) else value
        for attr, value in zip(attrs.values(), keywords, strict=True)
    ]
    examples = [map_symbolic_integers(get_example_value, value) for value in keywords]
    call = ResolvedCall(checker, input_types, examples)
    for name, value in zip(attrs, keywords, strict=True):
        if _has_symbolic_integer(value):
            call.keywords[name] = map_symbolic_integers(convert_integer, value)
    call.rule_context = get_rule_context(input_types, call.keywords)
    return call.infer_types(input_types)


def _has_symbolic_integer(value: object) -> bool:
    integers: list[object] = []
    map_symbolic_integers(integers.append, value)
    return bool(integers)


def _selects_types(spec: OpSpec, attr: Attr) -> bool:
    """Return whether the value of `attr` may decide a dtype or a format."""
    rules = [variable.attr or variable.rule for variable in spec.types]
    rules += [port.format for port in spec.outputs]
    return any(attr.name in re.findall(r"\w+", rule) for rule in rules if rule)


def _get_input_types(
    checker: Checker,
    inputs: Sequence[object],
    convert_size: _ConvertInteger,
    convert_integer: _ConvertInteger,
) -> list[Any]:
    def replace_tensor(item: Any) -> object:
        if not isinstance(item, Tensor):
            return map_symbolic_integers(get_example_value, item)
        return TensorType(item.dtype, map_symbolic_integers(convert_size, item.shape))

    def attach_values(port: Port, argument: Any, input_type: Any) -> object:
        if not port.values or input_type is None or port.kind == "dynamic":
            return input_type
        if not isinstance(argument, Tensor):
            values = flatten_argument(map_symbolic_integers(convert_integer, argument))
        elif (constant := _find_constant(argument)) is not None:
            with torch.utils._python_dispatch._disable_current_modes():  # noqa: SLF001
                values = tuple(constant.flatten().tolist())
        else:
            return input_type
        return TensorType.create_unchecked(input_type.dtype, input_type.shape, ND, values)

    ports = checker.spec.inputs
    examples = [map_argument(replace_tensor, argument) for argument in inputs]
    types = get_input_types(checker, normalize_inputs(checker, examples, (TensorType,)))
    return list(map(attach_values, ports, inputs, types))


def _find_constant(tensor: Tensor) -> Tensor | None:
    """Return a tensor that has the values of `tensor`, or None if they are not known."""
    if type(tensor) is Tensor and not tensor.is_meta:
        return tensor
    return getattr(tensor, "constant", None)
