"""Infers the result types of a node.

The checker treats a scalar as a tensor of rank 0 and ignores regions. This module adds what only
a graph distinguishes: scalars, dialect types, declared results and the types that regions yield.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from opreg.device.tensors import get_named_tensors, get_tensor_type
from opreg.graph.builder import TypeGroup
from opreg.graph.values import Block
from opreg.infer.checker import Checker, ResolvedCall, get_rule_arguments
from opreg.model.dims import UNKNOWN
from opreg.model.ir_types import (
    INDEX,
    ScalarType,
    are_compatible,
    erase_symbolic_dims,
    format_types,
    is_tensor,
    join_types,
)
from opreg.model.spec import Port, Region
from opreg.model.tensor_type import TensorType
from opreg.support.arguments import flatten_argument, map_argument
from opreg.support.messages import format_count

type _Types = tuple[TensorType, ...]

_KIND_DESCRIPTIONS = {"tensor": "a tensor", "scalar": "a scalar", "index": "an index"}


class _ElementwiseTypes(NamedTuple):
    """The input types that the outputs of an `elementwise` op follow."""

    is_scalar: bool
    """Whether the last input, and so each output, is a scalar."""
    by_variable: Mapping[object, TensorType]
    """The type of the first input of each type variable."""


_NOT_ELEMENTWISE = _ElementwiseTypes(False, {})


def infer_node_types(
    checker: Checker, inputs: Sequence[Any], keywords: Sequence[object]
) -> tuple[list[Any], list[TypeGroup]]:
    """Return the keyword values in normal form, and the types of each output port."""
    spec = checker.spec
    if checker.is_plain:
        resolved = ResolvedCall(checker, inputs, keywords)
        return list(resolved.keywords.values()), resolved.infer_types(inputs)
    for port, group in zip(spec.inputs, inputs, strict=True):
        for input_type in flatten_argument(group):
            check_type_kind(checker, "input", port, input_type)
    resolved = ResolvedCall(checker, inputs, keywords)
    keyword_values = list(resolved.keywords.values())
    declared: dict[int, Any] = {}
    if spec.regions:
        declared |= _infer_region_results(checker, inputs, keyword_values[len(spec.attrs) :])
    for index, keyword in checker.signature.type_keywords.items():
        declared[index] = resolved.keywords[keyword]
    if "constant" in spec.traits:
        declared[0] = _infer_constant_type(checker, resolved.keywords["value"], declared[0])
    shapes = list(resolved.infer_shapes(get_rule_arguments(spec, inputs)))
    for index, group in declared.items():
        if shapes[index] is UNKNOWN and type(group) is tuple:
            shapes[index] = (UNKNOWN,) * len(group)
    is_elementwise = "elementwise" in spec.traits
    elementwise = _check_elementwise(checker, inputs) if is_elementwise else _NOT_ELEMENTWISE
    results = []
    for index, inferred in enumerate(resolved.make_output_types(shapes)):
        port = spec.outputs[index]
        if declared.get(index) is not None:
            _check_declared_types(checker, port, inferred, declared[index])
            results.append(declared[index])
        else:
            convert = partial(_convert_to_port_kind, checker, port, elementwise)
            results.append(map_argument(convert, inferred))
    return keyword_values, results


def check_type_kind(checker: Checker, role: str, port: Port, value_type: TensorType) -> None:
    """Check that a type is of the port's kind: tensor, scalar, index or dialect type."""
    if type(value_type) is ScalarType:
        kind = "index" if value_type.text == INDEX.text else "scalar"
    else:
        kind = "tensor" if is_tensor(value_type) else value_type.spec.qualified_name  # type: ignore[attr-defined]
    if port.holds not in ("any", kind):
        expected = _KIND_DESCRIPTIONS.get(port.holds, f"a {port.holds}")
        raise checker.make_call_error(f"{role} {port.name!r} must be {expected}, got {value_type}")


def _infer_constant_type(
    checker: Checker, value: object, declared: TensorType | None
) -> TensorType:
    actual = get_tensor_type(value)
    if declared and (declared.dtype, declared.shape) != (actual.dtype, actual.shape):
        raise checker.make_call_error(
            f"the value is {actual}, but the result is declared as {declared}"
        )
    return declared or actual


def _check_declared_types(
    checker: Checker, port: Port, inferred_group: TypeGroup, declared_group: TypeGroup
) -> None:
    inferred_types = flatten_argument(inferred_group)
    declared_types = flatten_argument(declared_group)
    if len(inferred_types) != len(declared_types):
        expected = format_count(len(inferred_types), "value")
        raise checker.make_call_error(
            f"output {port.name!r} must have {expected}, got {len(declared_types)}"
        )
    for inferred, declared in zip(inferred_types, declared_types, strict=True):
        check_type_kind(checker, "output", port, declared)
        if is_tensor(declared) and not are_compatible(inferred, declared):
            raise checker.make_call_error(
                f"output {port.name!r} must be {inferred}, got {declared}"
            )


def _convert_to_port_kind(
    checker: Checker, port: Port, elementwise: _ElementwiseTypes, inferred: TensorType
) -> TensorType:
    """Convert the tensor type that the checker inferred to the kind that the port holds."""
    if port.holds == "index":
        return INDEX
    if "." in port.holds:
        assert checker.spec.declarations is not None
        dialect_type: TensorType = checker.spec.declarations.find(port.holds).python_class()
        return dialect_type
    if port.holds == "scalar" or (port.holds == "any" and elementwise.is_scalar):
        if inferred.dtype is None:
            raise checker.make_call_error(
                f"pick the dtype of {port.name!r} with {port.name}_dtype=..."
            )
        # Reusing an input's type keeps an index from becoming an int64.
        input_type = elementwise.by_variable.get(port.dtype) if type(port.dtype) is str else None
        return input_type or ScalarType(inferred.dtype)
    return inferred


def _check_elementwise(checker: Checker, inputs: Sequence[TensorType]) -> _ElementwiseTypes:
    """Check that inputs of one type variable have one type, and tensors the last input's shape."""
    ports = checker.spec.inputs
    by_variable: dict[object, TensorType] = {}
    for port, input_type in zip(ports, inputs, strict=True):
        first = by_variable.setdefault(port.dtype, input_type)
        last = erase_symbolic_dims(inputs[-1])
        has_other_shape = is_tensor(input_type) and (
            not is_tensor(last) or erase_symbolic_dims(input_type).shape != last.shape
        )
        if erase_symbolic_dims(first) != erase_symbolic_dims(input_type) or has_other_shape:
            named_types = get_named_tensors(ports, inputs).items()
            description = ", ".join(f"{name} is {named_type}" for name, named_type in named_types)
            raise checker.make_call_error(
                f"elementwise inputs must have matching types and shapes, but {description}"
            )
    return _ElementwiseTypes(bool(inputs) and type(inputs[-1]) is ScalarType, by_variable)


def _infer_region_results(
    checker: Checker, inputs: Sequence[TypeGroup], region_groups: Sequence[object]
) -> dict[int, _Types]:
    """Check each region's arguments, and return the yielded types by output index."""
    spec = checker.spec
    input_groups = dict(zip([port.name for port in spec.inputs], inputs, strict=True))
    output_names = [port.name for port in spec.outputs]
    results: dict[int, _Types] = {}
    for region, group in zip(spec.regions, region_groups, strict=False):
        if not region.arguments:
            continue
        for block in flatten_argument(group):
            if not isinstance(block, Block) or block.terminator is None:
                raise checker.make_call_error(f"region {region.name!r} must end with a terminator")
            arguments = tuple([value.type for value in block.arguments])
            yielded = tuple([value.type for value in block.terminator.operands])
            passed = flatten_argument(input_groups[region.arguments])
            _check_region_arguments(checker, region, arguments, "receives", passed)
            if region.loop:
                _check_region_arguments(checker, region, arguments, "yields", yielded)
            if region.results is not None:
                index = output_names.index(region.results)
                joined = results.get(index, yielded)
                for types in (arguments, yielded) if region.loop else (yielded,):
                    joined = _join_type_lists(checker, region.results, joined, types)
                results[index] = joined
    return results


def _check_region_arguments(
    checker: Checker, region: Region, arguments: _Types, verb: str, types: _Types
) -> None:
    if len(arguments) != len(types) or not all(map(are_compatible, arguments, types)):
        raise checker.make_call_error(
            f"region {region.name!r} has the arguments {format_types(arguments)}, "
            f"but {verb} {format_types(types)}"
        )


def _join_type_lists(checker: Checker, output_name: str, left: _Types, right: _Types) -> _Types:
    try:
        return tuple([join_types(*pair) for pair in zip(left, right, strict=True)])
    except ValueError:
        raise checker.make_call_error(
            f"the regions must agree on {output_name!r}, "
            f"but yield {format_types(left)} and {format_types(right)}"
        ) from None
