"""Draws the assignment that a search starts from. It may violate the contract."""

import ast
from random import Random
from typing import NamedTuple

from opreg.infer.rules.parser import PatternElement, parse_shape_pattern
from opreg.model.layouts import RANKS_BY_FORMAT
from opreg.model.spec import Port
from opreg.testing.cases.scenarios import Scenario, SizeRequirements
from opreg.testing.cases.space import Assignment, SearchSpace, Variable
from opreg.testing.cases.targets import CoverageTarget


class _SizeClass(NamedTuple):
    last_dims: tuple[int, ...]
    other_dims: tuple[int, ...]
    min_last_dim: int = 0


_SIZE_CLASSES = {
    "small": _SizeClass((2, 3, 4, 5, 6), (2, 3, 4)),
    "unaligned": _SizeClass((17, 19, 33, 38, 67), (1, 2, 3, 5), 17),
    "aligned": _SizeClass((16, 32, 64), (2, 4, 16), 16),
    "large": _SizeClass((3, 4, 8), (2, 3)),
    "empty": _SizeClass((1, 2, 4), (1, 2, 3)),
    "unit": _SizeClass((1,), (1,)),
}


def get_requirements(scenario: Scenario) -> SizeRequirements:
    """Return the requirements of a scenario, with those that its size class implies."""
    requirements = scenario.requirements
    min_last_dim = max(requirements.min_last_dim, _SIZE_CLASSES[scenario.sizes].min_last_dim)
    is_constrained = min_last_dim > 0 or requirements.last_dim_multiple > 1
    min_rank = max(requirements.min_rank, 2 if requirements.min_rows > 1 else int(is_constrained))
    return requirements._replace(min_rank=min_rank, min_last_dim=min_last_dim)


def sample_assignment(space: SearchSpace, target: CoverageTarget, random: Random) -> Assignment:
    """Draw values for all variables, with the target's values and sizes."""
    assignment = {
        variable: options[0]
        if variable.role == "attr" and random.random() < 0.5
        else random.choice(options)
        for variable, options in space.options.items()
    }
    assignment |= {**target.preferred_values, **target.fixed_values}
    _ShapeSampler(space, assignment, target.scenario, random).add_shapes()
    return apply_size_bounds(space, assignment, target, updates_equal_sizes=random.random() < 0.5)


def apply_size_bounds(
    space: SearchSpace, assignment: Assignment, target: CoverageTarget, updates_equal_sizes: bool
) -> Assignment:
    """Set each bounded dim, and optionally the variadic dims that were equal to its own."""
    for dimension, size, _ in target.size_bounds:
        variable, presence = dimension.variable, Variable("present", dimension.ports[0])
        if variable not in space.get_size_variables(assignment) and presence in assignment:
            assignment = assignment | {presence: True} | dict(target.fixed_values)
        old, assignment = assignment[variable], dimension.set_size(assignment, size)
        if updates_equal_sizes and old and isinstance(old, tuple):
            bounded = {bound.dimension.variable for bound in target.size_bounds}
            for other in space.get_size_variables(assignment):
                if assignment[other] == old and other not in bounded:
                    assignment[other] = assignment[variable]
    return assignment


class _ShapeSampler:
    """Adds sizes to an assignment. Unnamed and variadic dims start equal, as they often must be."""

    def __init__(
        self, space: SearchSpace, assignment: Assignment, scenario: Scenario, random: Random
    ) -> None:
        self._space, self._assignment, self._random = space, assignment, random
        self._size_class = _SIZE_CLASSES[scenario.sizes]
        self._is_unit = scenario.sizes == "unit"
        self._requirements = get_requirements(scenario)
        formats = [assignment[Variable("format", port.name)] for port in space.spec.inputs]
        ranks = [random.choice(RANKS_BY_FORMAT[f]) for f in formats if f in RANKS_BY_FORMAT]
        min_rank = self._requirements.min_rank
        rank = ranks[0] if ranks else random.randint(max(min_rank, 1), max(min_rank + 1, 3))
        self._leading = tuple([self._draw_size(index - rank) for index in range(rank - 1)])
        self._last = self._draw_size(-1)

    def _draw_size(self, axis: int) -> int:
        requirements = self._requirements
        if axis != -1:
            size = self._random.choice(self._size_class.other_dims)
            min_rows = requirements.min_rows
            return max(size, min_rows if axis == -2 else min(min_rows, 2))
        size = self._random.choice(self._size_class.last_dims)
        if size < requirements.min_last_dim:
            size += requirements.min_last_dim
        return size + -size % requirements.last_dim_multiple

    def add_shapes(self) -> None:
        space, assignment = self._space, self._assignment
        for port in space.spec.inputs:
            assignment[Variable("values", port.name)] = tuple(self._random.sample(range(-3, 4), 7))
            elements = parse_shape_pattern(port.shape or "[*_]")
            for tensor in range(space.max_tensors if port.kind == "dynamic" else 1):
                for index, variable in enumerate(space.get_pattern_variables(port, tensor)):
                    if variable not in assignment:
                        axis = index - len(elements)
                        assignment[variable] = self._draw_element(port, elements, axis)
            own = space.get_pattern_variables(port)
            is_fixed = port is space.spec.inputs[0] and all(v.role == "dim" for v in own)
            if is_fixed and self._random.random() < 0.7:  # Other inputs mostly follow the first.
                self._leading = tuple(assignment[variable] for variable in own[:-1])

    def _draw_element(self, port: Port, elements: tuple[PatternElement, ...], axis: int) -> object:
        is_variadic, name, syntax = elements[axis]
        if isinstance(syntax, ast.Constant):
            return syntax.value
        if self._space.has_literal_values(port):
            return self._random.choice([(), (1,), (2,)]) if is_variadic else self._draw_size(0)
        if not is_variadic:
            return self._last if axis == -1 and name == "_" else self._draw_size(axis)
        if axis != -1:
            return self._leading
        if self._is_unit and not self._leading:
            return ()
        return (*self._leading[len(elements) > 1 :], self._last)
