"""A call without its bulk data, from an assignment of the search or from a workload."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from opreg.infer.checker import get_rule_arguments
from opreg.infer.selection import Argument, get_rule_context
from opreg.model.dims import UNKNOWN
from opreg.model.tensor_type import TensorType
from opreg.model.workload import Workload, WorkloadTensor
from opreg.support.arguments import flatten_argument
from opreg.testing.cases.instrumented_rule import compile_dim_rule
from opreg.testing.cases.space import Assignment, SearchSpace, Variable


class CallDescription(NamedTuple):
    """The types and attrs of a valid call.

    Attributes:
        types: The type of each input.
        attrs: The value of each keyword.
        sizes: The size of each dim, by its label.
        assignment: The values of the search variables. Empty for a workload.
        workload: The workload, if the call comes from one.
    """

    types: list[Argument]
    attrs: dict[str, Any]
    sizes: Mapping[str, int]
    assignment: Assignment
    workload: Workload | None = None


def describe_assignment(space: SearchSpace, assignment: Assignment) -> CallDescription:
    sizes = {d.label: space.get_size(assignment, d) for d in space.dimensions}
    known_sizes = {label: size for label, size in sizes.items() if size is not None}
    types = space.get_input_types(assignment)
    return CallDescription(types, space.get_keywords(assignment), known_sizes, assignment)


def describe_workload(space: SearchSpace, workload: Workload) -> CallDescription:
    """Describe a valid workload whose inputs are in port order, and whose attrs are complete."""
    assert isinstance(workload.inputs, tuple)
    types: list[Argument] = []
    for port, argument in zip(space.spec.inputs, workload.inputs, strict=True):
        tensors = (argument,) if isinstance(argument, WorkloadTensor) else argument or ()
        own = tuple(
            TensorType.create_unchecked(
                t.dtype, t.shape, t.format, t.values if port.values else None
            )
            for t in tensors
        )
        types.append(own if port.kind == "dynamic" else next(iter(own), None))
    names = space.checker.signature.keywords
    attrs = space.checker.check_keywords([workload.attrs[name] for name in names])
    return CallDescription(types, attrs, _find_sizes(space, types, attrs), {}, workload)


def _find_sizes(space: SearchSpace, types: list[Argument], attrs: dict[str, Any]) -> dict[str, int]:
    """Return the sizes of the named dims, and those of the inputs that have no pattern."""
    program = space.checker.rule.program
    rule = compile_dim_rule(program, space.spec.qualified_name)
    dims = rule(*get_rule_context(types, attrs), *get_rule_arguments(space.spec, types))
    values: Assignment = {
        Variable("dims" if isinstance(value, tuple) else "dim", dim.name): value
        for dim, value in zip(program.dims, dims, strict=True)
        if value is not UNKNOWN
    }
    for port, argument in zip(space.spec.inputs, types, strict=True):
        if port.shape is None and (tensors := flatten_argument(argument)):
            values[space.get_pattern_variables(port)[0]] = tensors[0].shape
    sizes = {dimension.label: dimension.get_size(values) for dimension in space.dimensions}
    return {label: size for label, size in sizes.items() if size is not None}
