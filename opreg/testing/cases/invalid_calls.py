"""Generates calls that violate the contract, each by one change to a valid call."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from random import Random

import numpy as np

from opreg.device.tensors import get_tensor_type
from opreg.infer.checker import Checker
from opreg.infer.validity import ElementBounds
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import NAMED_SETS
from opreg.model.spec import Port
from opreg.model.tensor_type import TensorType
from opreg.numerics.cast import make_array
from opreg.runtime.inputs import get_input_types
from opreg.support.arguments import flatten_argument
from opreg.support.errors import CallError
from opreg.testing.cases.evaluation import count_tensor_elements
from opreg.testing.cases.generation import CaseGenerator
from opreg.testing.cases.records import Call, Case, HostTensor
from opreg.testing.cases.search import Solver
from opreg.testing.cases.space import Assignment, Variable
from opreg.testing.cases.targets import MAX_ELEMENTS
from opreg.testing.cases.values import generate_array, generate_inputs

_MUTATIONS_PER_VARIABLE, _MAX_MUTATIONS = 8, 200


def generate_invalid_calls(generator: CaseGenerator, seed: int) -> dict[str, Call]:
    """Return invalid calls, by the description of the rule that each violates."""
    solver, random, calls = generator.solver, Random(seed), dict[str, Call]()
    all_present = {
        variable: True for variable in solver.space.options if variable.role == "present"
    }
    for fixed_values in (all_present, {}) if all_present else ({},):
        if case := generator.find_small_case(fixed_values, random):
            calls = dict(_mutate_assignment(solver, case.assignment, random)) | calls
            mutations = [*_mutate_attrs(solver.space.checker, case), *_mutate_inputs(solver, case)]
            calls = dict(mutations) | calls
    return calls


def _mutate_assignment(
    solver: Solver, assignment: Assignment, random: Random
) -> Iterator[tuple[str, Call]]:
    space = solver.space
    variables = [*space.get_size_variables(assignment), *space.options]
    variables += [Variable("values", port.name) for port in space.spec.inputs if port.values]
    seen = set()
    for variable in islice(variables * _MUTATIONS_PER_VARIABLE, _MAX_MUTATIONS):
        mutated = solver.local_search.mutate_variable(assignment, variable, random)
        violation = solver.find_violation(mutated)
        if not violation or violation.kind not in ("selection", "rule"):
            continue
        key = violation.description if violation.progress else variable
        if key not in seen:
            seen.add(key)
            with suppress(CallError, ValueError):  # No such array can be made.
                types = space.get_input_types(mutated)
                if max(count_tensor_elements(types), default=0) <= MAX_ELEMENTS:
                    inputs = generate_inputs(
                        space.data_spec, types, None, "bounded", np.random.default_rng(0)
                    )
                    yield violation.description, Call(inputs, space.get_keywords(mutated))


def _mutate_attrs(checker: Checker, case: Case) -> Iterator[tuple[str, Call]]:
    inputs, attrs = case.call
    for name, attr in checker.signature.keywords.items():
        invalid_values: dict[str, object] = {}
        if attr.min is not None:
            invalid_values["at least"] = attr.min - 1
        if attr.max is not None:
            invalid_values["at most"] = attr.max + 1
        if attr.choices:
            invalid_values["one of its choices"] = "?" if "str" in attr.type else 12345
        for rule, value in invalid_values.items():
            argument = [value] if attr.type.startswith("list") else value
            yield f"attr {name!r} must be {rule}", Call(inputs, attrs | {name: argument})


def _mutate_inputs(solver: Solver, case: Case) -> Iterator[tuple[str, Call]]:
    space, (inputs, attrs) = solver.space, case.call
    types = space.get_input_types(case.assignment)
    bounds = solver.evaluator.compute_element_bounds(types, attrs)
    for index, port in enumerate(space.spec.inputs):
        if not (tensors := flatten_argument(inputs[index])):
            continue
        first_bounds = next(iter(bounds[index] or ()), None)
        type_mutations = dict(_mutate_type(space.checker, port, tensors[0]))
        value_mutations = dict(_mutate_values(tensors[0], first_bounds))
        for rule, tensor in (type_mutations | value_mutations).items():
            argument = (tensor, *tensors[1:]) if port.kind == "dynamic" else tensor
            call = Call([*inputs[:index], argument, *inputs[index + 1 :]], attrs)
            if rule in value_mutations or _is_rejected(space.checker, call):
                yield f"input {port.name!r} {rule}", call


def _is_rejected(checker: Checker, call: Call) -> bool:
    try:
        checker.infer(get_input_types(checker, call.inputs), list(call.attrs.values()))
    except CallError:
        return True
    return False


def _mutate_type(
    checker: Checker, port: Port, tensor: HostTensor
) -> Iterator[tuple[str, HostTensor]]:
    allowed = checker.selector.get_allowed_dtypes(port)
    candidates = (*NAMED_SETS["integer"], "float64")
    if dtype := next((name for name in candidates if name not in allowed), None):
        array = generate_array("bounded", TensorType(dtype, tensor.shape), np.random.default_rng(0))
        yield "must have one of its dtypes", array
    if type(tensor) is np.ndarray and port.shape and tensor.ndim:
        yield f"must have shape {port.shape}", np.concatenate([tensor, tensor[..., :1]], -1)


def _mutate_values(
    tensor: HostTensor, bounds: ElementBounds | None
) -> Iterator[tuple[str, HostTensor]]:
    if bounds is None or type(tensor) is not np.ndarray or not tensor.size:
        return
    dtype = str(get_tensor_type(tensor).dtype)
    for rule, bound, step in (("min", bounds[0], -1), ("max", bounds[1], 1)):
        if bound is not UNKNOWN:
            with suppress(CallError):  # The dtype has no value beyond the bound.
                mutated = tensor.copy()
                mutated.reshape(-1)[-1:] = make_array([flatten_argument(bound)[-1] + step], dtype)
                yield f"must satisfy its valid {rule}", mutated
