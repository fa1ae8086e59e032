"""Finds an assignment that reaches a coverage target, or proves that the contract forbids it.

Local search reaches most targets in about a millisecond. The others go to the SMT solver, whose
solutions are also cached as starting points for similar targets. A result depends only on the
seed, the target and the random generator that is passed in, never on earlier searches.
"""

from functools import cached_property
from random import Random
from typing import TYPE_CHECKING

from opreg.model.formats import ND
from opreg.model.limits import INT64_MAX
from opreg.testing.cases.evaluation import ConstraintViolation, Evaluator
from opreg.testing.cases.local_search import LocalSearch
from opreg.testing.cases.sampling import apply_size_bounds, get_requirements, sample_assignment
from opreg.testing.cases.scenarios import SMALL, UNALIGNED, Scenario, SizeRequirements
from opreg.testing.cases.space import Assignment, SearchSpace
from opreg.testing.cases.targets import CoverageTarget, SearchFailure, SizeBound

if TYPE_CHECKING:
    from opreg.testing.cases.smt.solver import SmtSolver

_RESTART_COUNT = 3
_REFUTED_SIZES = (32, 512)
_STARTING_POINT_VARIANTS = 3
_TRIAL_COUNT, _MIN_TRIAL_SUCCESSES = 8, 6


def _generalize_scenario(scenario: Scenario) -> Scenario:
    """Return one of a few scenarios, whose sizes also meet the requirements of `scenario`."""
    if scenario.sizes == "unit":
        return scenario
    if scenario.sizes == "empty" or get_requirements(scenario) == SizeRequirements():
        return SMALL
    rank, rows, last_dim, multiple = scenario.requirements
    multiple = max(multiple, 16) if scenario.sizes == "aligned" else multiple
    requirements = SizeRequirements(max(rank, 2), max(rows, 4), max(last_dim, 17), multiple)
    return UNALIGNED._replace(requirements=requirements)


class Solver:
    """Searches one space. If `is_quick`, more targets share one starting point."""

    def __init__(self, space: SearchSpace, seed: int, is_quick: bool = False) -> None:
        self._is_quick = is_quick
        self.space, self._seed = space, seed
        self.evaluator = Evaluator(space)
        self.local_search = LocalSearch(self.evaluator)
        self._starting_points: dict[str, Assignment | SearchFailure] = {}
        self._refutations: dict[str, SearchFailure | None] = {}

    @cached_property
    def _smt_solver(self) -> "SmtSolver":
        from opreg.testing.cases.smt.solver import SmtSolver  # Most ops never need z3.

        return SmtSolver(self.evaluator)

    @cached_property
    def _is_hard(self) -> bool:
        """Whether local search rarely finds a valid call from a random assignment."""
        random, target = Random(0), CoverageTarget({}, SMALL)
        results = (self._search_locally(target, random) for _ in range(_TRIAL_COUNT))
        return sum(isinstance(result, dict) for result in results) < _MIN_TRIAL_SUCCESSES

    def find_assignment(self, target: CoverageTarget, random: Random) -> Assignment | SearchFailure:
        """Return an assignment that reaches the target, or the reason that none was found."""
        for variable, options in self.space.options.items():
            if not options:
                name = variable.name.strip()
                hint = "; give it `examples`" if variable.role == "attr" else ""
                return SearchFailure(
                    "unreached", f"no {variable.role} can be made for {name!r}{hint}"
                )
        result = self._search(target, random)
        if isinstance(result, SearchFailure):
            is_proof = result.reason != "forbidden" or not self.space.is_truncated
            return result if is_proof else result._replace(reason="unreached")
        if target.scenario.sizes != "unit" and not target.size_bounds and random.random() < 0.5:
            result = self.local_search.vary_sizes(result, target, random)
        return self.local_search.reduce_sizes(result, target)

    def _search(self, target: CoverageTarget, random: Random) -> Assignment | SearchFailure:
        if not self.evaluator.is_possible(target.fixed_values) and not target.is_requested:
            return SearchFailure("forbidden")
        for _ in range(0 if self._is_hard else _RESTART_COUNT - self._is_quick):
            if (result := self._search_locally(target, random)) is not None:
                return result
            # Once z3 is loaded, a refutation is cheaper than the restarts, and ends the same way.
            if "_smt_solver" in vars(self) and (failure := self._find_refutation(target)):
                return failure
        return self._search_with_smt(target, random)

    def _find_refutation(self, target: CoverageTarget) -> SearchFailure | None:
        """Return the proof that the contract forbids the target, if z3 finds one."""
        condition = target.condition and id(target.condition)
        if (
            key := f"{target.fixed_values} {target.size_bounds} {condition}"
        ) not in self._refutations:
            self._refutations[key] = self._smt_solver.find_refutation(target)
        return self._refutations[key]

    def _refute_dimensions(self, target: CoverageTarget) -> SearchFailure | None:
        """Return a proof that serves many targets: that a dim is always absent or small."""
        for dimension, low, _ in target.size_bounds if not target.is_requested else ():
            for size in (size for size in _REFUTED_SIZES if size <= low):
                bounds = (SizeBound(dimension, size, INT64_MAX),)
                if failure := self._find_refutation(CoverageTarget({}, SMALL, size_bounds=bounds)):
                    return failure
        return None

    def _search_with_smt(
        self, target: CoverageTarget, random: Random
    ) -> Assignment | SearchFailure:
        if failure := self._refute_dimensions(target):
            return failure
        # A starting point that serves many targets is tried before one that is made for few.
        specific = self._relax_target(target)
        is_rare = target.scenario.requirements != SizeRequirements() or any(
            format != ND for format in specific.preferred_values.values()
        )
        variant = 0 if is_rare or self._is_quick else random.randrange(_STARTING_POINT_VARIANTS)
        general = specific._replace(fixed_values={}, condition=None)
        if assignment := self._adapt_starting_point(general, variant, target, random):
            return assignment
        if failure := self._find_refutation(target):
            return failure
        is_general = specific == general
        for index in range(1, _STARTING_POINT_VARIANTS) if is_general else [-variant]:
            if assignment := self._adapt_starting_point(specific, variant + index, target, random):
                return assignment
        for _ in range(_RESTART_COUNT):  # Whether z3 decides a product depends on its start.
            preferred = sample_assignment(self.space, target, random)
            result = self._smt_solver.solve(target, preferred, random)
            if not isinstance(result, SearchFailure) or not result.is_undecided:
                break
        return result

    def find_violation(self, assignment: Assignment) -> ConstraintViolation | None:
        """Return the first violation of the assignment, or None if it is a usable case."""
        return self.evaluator.find_violation(assignment)

    def explain_unsatisfiability(self) -> str | None:
        """Return the rules that no call satisfies together, or None if there is a valid call."""
        failure = self._find_refutation(CoverageTarget({}, UNALIGNED)) if self._is_hard else None
        return failure.rule if failure else None

    def _search_locally(
        self, target: CoverageTarget, random: Random
    ) -> Assignment | SearchFailure | None:
        start = sample_assignment(self.space, target, random)
        result = self.local_search.repair_assignment(start, target, random)
        if not isinstance(result, ConstraintViolation):
            return result
        # A rule that reads no free variable fails whatever the others are.
        return SearchFailure("forbidden", result.description) if result.kind == "rule" else None

    def _relax_target(self, target: CoverageTarget) -> CoverageTarget:
        """Drop the dtypes and size bounds, and keep the formats as preferences."""
        values = {**target.preferred_values, **target.fixed_values}
        formats = {v: values.get(v, ND) for v in self.space.row_variables if v.role == "format"}
        fixed_values = {
            variable: value
            for variable, value in target.fixed_values.items()
            if variable.role not in ("dtype", "format") and variable not in self.space.row_variables
        }
        formats = {v: format for v, format in formats.items() if format in self.space.options[v]}
        scenario = _generalize_scenario(target.scenario) if self._is_quick else target.scenario
        return CoverageTarget(fixed_values, scenario, formats, (), target.condition)

    def _adapt_starting_point(
        self, relaxed: CoverageTarget, variant: int, target: CoverageTarget, random: Random
    ) -> Assignment | None:
        """Repair a cached solution of `relaxed` until it reaches `target`."""
        start = self._get_starting_point(relaxed, variant % _STARTING_POINT_VARIANTS)
        if isinstance(start, SearchFailure):
            return None
        row = {
            v: x for v, x in target.preferred_values.items() if v not in self.space.mode_variables
        }
        start = {**start, **row, **target.fixed_values}
        for updates_equal_sizes in (False, True)[: 1 + bool(target.size_bounds)]:
            candidate = apply_size_bounds(self.space, start, target, updates_equal_sizes)
            result = self.local_search.repair_assignment(candidate, target, random)
            if isinstance(result, dict):
                return self._apply_preferred_values(result, target)
        return None

    def _apply_preferred_values(self, assignment: Assignment, target: CoverageTarget) -> Assignment:
        for variable, value in target.preferred_values.items():
            if variable not in target.fixed_values and assignment[variable] != value:
                candidate = assignment | {variable: value}
                if self.local_search.reaches_target(candidate, target):
                    assignment = candidate
        return assignment

    def _get_starting_point(
        self, target: CoverageTarget, variant: int
    ) -> Assignment | SearchFailure:
        fixed_values, scenario, formats, _, condition, *_ = target
        condition_index = condition and self.evaluator.rule.conditions.index(condition)
        sizes = (scenario.sizes, *get_requirements(scenario))
        key = f"{self._seed} {sizes} {fixed_values} {formats} {condition_index} {variant}"
        if key not in self._starting_points:
            random = Random(key)
            preferred = sample_assignment(self.space, target, random)
            self._starting_points[key] = self._smt_solver.solve(target, preferred, random)
        return self._starting_points[key]
