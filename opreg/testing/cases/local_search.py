"""Repairs and varies assignments by random changes to one variable at a time.

The rules guide the search: the first violated statement determines which variables to change, and
the operands that it compared provide the candidate values. It is fast, but incomplete.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from random import Random
from typing import Any

from opreg.infer.rules.nodes import Constant
from opreg.model.dims import UNKNOWN
from opreg.support.arguments import flatten_arguments, map_argument
from opreg.testing.cases.evaluation import ConstraintViolation, Evaluator
from opreg.testing.cases.rule_facts import iter_expressions
from opreg.testing.cases.sampling import get_requirements
from opreg.testing.cases.scenarios import SizeRequirements
from opreg.testing.cases.space import Assignment, Variable, filter_valid_values
from opreg.testing.cases.targets import CoverageTarget

_REPAIR_STEPS, _RANDOM_WALK_STEPS = 25, 5
_MAX_SHORT_SIZE = 64


class LocalSearch:
    """Changes assignments. The results depend only on the arguments."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._space = evaluator, evaluator.space
        nodes = iter_expressions(self._space.checker.rule.program)
        constants = [n.value for n in nodes if isinstance(n, Constant) and type(n.value) is int]
        self._reduced_sizes = sorted(
            {256, 24, 16, 6, 2, 1, *[c for c in constants if c > 0]}, reverse=True
        )

    def reaches_target(self, assignment: Assignment, target: CoverageTarget) -> bool:
        return (
            self._satisfies_bounds(assignment, target)
            and self._evaluator.find_violation(assignment, target.condition) is None
        )

    def repair_assignment(
        self, assignment: Assignment, target: CoverageTarget, random: Random
    ) -> Assignment | ConstraintViolation | None:
        """Return a valid assignment, or a violation that only fixed values cause, or None."""
        evaluator = self._evaluator
        if not self._satisfies_bounds(assignment, target):
            return None
        fixed = {*target.fixed_values}
        fixed |= {
            d.variable for d, low, high in target.size_bounds if low == high and d.axis is None
        }
        assignment, violation = self._propagate_bounds(assignment, target)
        for _ in range(_REPAIR_STEPS):
            if violation is None:
                break
            if not (free := [v for v in violation.conflict_variables if v not in fixed]):
                return violation
            candidate = self.mutate_variable(assignment, random.choice(free), random)
            if not self._keeps_features(candidate, assignment, target):
                continue
            hints = list(evaluator.rule.recorded_operands)
            new_violation = evaluator.find_violation(candidate, target.condition)
            if new_violation is None or new_violation.progress >= violation.progress:
                assignment, violation = candidate, new_violation
            else:
                evaluator.rule.recorded_operands.extend(hints)
        return None if violation else assignment

    def _propagate_bounds(
        self, assignment: Assignment, target: CoverageTarget
    ) -> tuple[Assignment, ConstraintViolation | None]:
        """Copy a bounded size to each dim that a rule needs to equal it."""
        violation = self._evaluator.find_violation(assignment, target.condition)
        while violation and target.size_bounds:
            for candidate in _iter_copies(assignment, violation.conflict_variables, target):
                if self._satisfies_bounds(candidate, target):
                    new_violation = self._evaluator.find_violation(candidate, target.condition)
                    if new_violation is None or new_violation.progress > violation.progress:
                        assignment, violation = candidate, new_violation
                        break
            else:
                return assignment, self._evaluator.find_violation(assignment, target.condition)
        return assignment, violation

    def vary_sizes(
        self, assignment: Assignment, target: CoverageTarget, random: Random
    ) -> Assignment:
        """Take a random walk within the contract, since the initial shapes are all similar."""
        sizes = self._space.get_size_variables(assignment)
        self._evaluator.find_violation(assignment)  # Record the operands of this assignment.
        limit = max(64, *flatten_arguments(assignment[v] for v in sizes), 0)
        for _ in range(_RANDOM_WALK_STEPS if sizes else 0):
            variable = random.choice(sizes)
            candidate = self.mutate_variable(assignment, variable, random)
            if (
                max(flatten_arguments([candidate[variable]]), default=0) <= limit
                and self._keeps_features(candidate, assignment, target)
                and self.reaches_target(candidate, target)
            ):
                assignment = candidate
        return assignment

    def reduce_sizes(self, assignment: Assignment, target: CoverageTarget) -> Assignment:
        """Lower the sizes that the target does not need, outermost first.

        No tensor should be larger than preferred. Beside a bounded dim no other should be long
        either, even in another tensor, as the cost of a reference can be their product.
        """
        variables = list(dict.fromkeys(self._space.get_size_variables(assignment)))

        def count_excess(candidate: Assignment) -> tuple[int, int]:
            counts = self._evaluator.count_elements(candidate)
            sizes = flatten_arguments([candidate[v] for v in variables if target.size_bounds])
            return (
                sum(max(count - target.preferred_elements, 0) for count in counts),
                sum(max(size - _MAX_SHORT_SIZE, 0) for size in sizes),
            )

        excess = initial_excess = count_excess(assignment)
        for new_size, variable in product(self._reduced_sizes if any(excess) else (), variables):
            for axis in range(len(flatten_arguments([assignment[variable]]))):
                size = flatten_arguments([assignment[variable]])[axis]
                if not excess[0] and size <= _MAX_SHORT_SIZE:
                    continue
                for candidate in _iter_reductions(assignment, variables, variable, axis, new_size):
                    if (
                        self.reaches_target(candidate, target)
                        and (new_excess := count_excess(candidate)) < excess
                    ):
                        assignment, excess = candidate, new_excess
                        break
        # Lowering one size can allow lowering another that came before it.
        is_done = excess == initial_excess or not any(excess)
        return assignment if is_done else self.reduce_sizes(assignment, target)

    def _satisfies_bounds(self, assignment: Assignment, target: CoverageTarget) -> bool:
        return all(
            (size := self._space.get_size(assignment, dimension)) is not None
            and low <= size <= high
            for dimension, low, high in target.size_bounds
        )

    def _keeps_features(
        self, candidate: Assignment, before: Assignment, target: CoverageTarget
    ) -> bool:
        """Return True if a change keeps the target's sizes, and empties no tensor by chance."""
        if not self._satisfies_bounds(candidate, target):
            return False
        variables = self._space.get_size_variables(candidate)
        if variables is self._space.get_size_variables(before):
            changes = [(before[v], candidate[v]) for v in variables if before[v] != candidate[v]]
            if not changes:
                return True
            if any(_has_zero(new) and not _has_zero(old) for old, new in changes):
                return False
        count = self._count_requirements(candidate, target)
        return count == len(SizeRequirements()) or count >= self._count_requirements(before, target)

    def _count_requirements(self, assignment: Assignment, target: CoverageTarget) -> int:
        """Return how many of the scenario's requirements the best input meets."""
        min_rank, min_rows, min_last_dim, multiple = get_requirements(target.scenario)
        if not min_rank:
            return len(SizeRequirements())
        shapes = [t.shape for t in flatten_arguments(self._space.get_input_types(assignment))]
        counts = [
            (len(shape) >= min_rank)
            + ((1, *shape)[-2] >= min_rows)
            + (shape[-1] >= min_last_dim)
            + (shape[-1] % multiple == 0)
            for shape in shapes
            if shape
        ]
        return max(counts, default=0)

    def mutate_variable(
        self, assignment: Assignment, variable: Variable, random: Random
    ) -> Assignment:
        """Return a copy of the assignment with a new value for `variable`."""
        hints = [hint for hint in self._evaluator.rule.recorded_operands if hint is not UNKNOWN]
        sizes = [assignment[other] for other in self._space.get_size_variables(assignment)]
        lists = self._evaluator.rule.get_recorded_shapes()
        numbers = [n for n in flatten_arguments(hints) if type(n) is int] or [1]
        old = assignment[variable]
        new: Any
        if variable.role == "dim":
            new = _mutate_size(old, numbers, flatten_arguments(sizes), random)
        elif variable.role == "dims":
            others = [size for size in sizes if isinstance(size, tuple)]
            new = _mutate_sizes(old, numbers, lists * 3 + others, random)
        elif variable.role == "values":
            index = min(random.randrange(3), random.randrange(3))
            new = (*old[:index], random.choice([*numbers, *range(-3, 5)]), *old[index + 1 :])
        elif variable.role == "attr" and variable not in self._space.row_variables:
            new = self._mutate_attr(variable, hints, numbers, random)
        elif variable.role == "count":
            new = random.randint(1, self._space.max_tensors)
        else:
            new = random.choice(self._space.options[variable])
        return assignment | {variable: new}

    def _mutate_attr(
        self, variable: Variable, hints: list[object], numbers: list[int], random: Random
    ) -> object:
        attr = self._space.checker.signature.keywords[variable.name]
        nearby = [
            hint for hint in (*hints, *numbers) if not isinstance(hint, int) or abs(hint) < 100
        ]
        nearby += [
            random.sample(range(n), n) for n in numbers if 0 <= n < 6 and "list" in attr.type
        ]
        hinted = filter_valid_values(attr, random.sample(nearby, min(len(nearby), 3)))
        use_hint = hinted and not attr.examples and random.random() < 0.6
        return random.choice(hinted if use_hint else self._space.options[variable])


def _has_zero(sizes: int | tuple[int, ...]) -> bool:
    return 0 in sizes if isinstance(sizes, tuple) else not sizes


def replace_size(
    assignment: Assignment, variables: Iterable[Variable], old: int, new: int
) -> Assignment:
    """Replace a size wherever it occurs in `variables`, as sizes that must agree are equal."""
    return assignment | {
        variable: map_argument(lambda size: new if size == old else size, assignment[variable])
        for variable in variables
    }


def _iter_copies(
    assignment: Assignment, variables: list[Variable], target: CoverageTarget
) -> Iterator[Assignment]:
    """Give the size of one bound to one other dim, where both are among `variables`."""
    for bound, variable in product(target.size_bounds, variables):
        if bound.dimension.variable not in variables:
            continue
        old = assignment[variable]
        if variable.role == "dims":
            for axis in reversed(range(len(old))):
                yield assignment | {variable: (*old[:axis], bound.low, *old[axis + 1 :])}
        elif variable.role == "dim":
            yield assignment | {variable: bound.low}


def _iter_reductions(
    assignment: Assignment, variables: list[Variable], variable: Variable, axis: int, new: int
) -> Iterator[Assignment]:
    """Lower one size alone, and then together with the sizes that equal it."""
    sizes = flatten_arguments([assignment[variable]])
    if (old := sizes[axis]) > new:
        sizes[axis] = new
        yield assignment | {variable: new if variable.role == "dim" else tuple(sizes)}
        yield replace_size(assignment, variables, old, new)


def _mutate_size(old: int, hints: list[int], others: list[int], random: Random) -> int:
    hint = abs(random.choice(hints))
    multiple = random.choice([2, 4, 16, hint or 1])
    rounded = -(-old // multiple) * multiple
    nearby = [old + 1, abs(old - 1), rounded, rounded + multiple, 1, random.randint(1, 4)]
    return random.choice([hint, hint, hint, random.choice(others or [1]), *nearby])


def _mutate_sizes(
    old: tuple[int, ...], hints: list[int], lists: list[tuple[int, ...]], random: Random
) -> tuple[int, ...]:
    other = random.choice(lists or [()])
    axis = random.randrange(len(old) or 1)
    size = _mutate_size(old[axis] if old else 2, hints, list(other), random)
    split_index = random.randint(0, len(other))
    options = [
        other,
        other,
        other[split_index:],
        other[:split_index] + old[split_index:],
        (*old[:axis], size, *old[axis + 1 :]),
        (*old[:axis], size, *old[axis + 1 :]),
        (*old[:axis], *old[axis + 1 :]),
        (random.randint(1, 3), *old),
    ]
    return random.choice(options)[:6]
