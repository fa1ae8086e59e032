"""Generates seeded valid cases from an op's contract."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from random import Random
from typing import Any

import numpy as np

from opreg.device.backend import REFERENCE
from opreg.device.tensors import copy_tensor
from opreg.model.formats import ND
from opreg.model.workload import Workload
from opreg.runtime.backend import backend
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument, map_argument
from opreg.support.errors import BackendError, CallError
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg.testing.cases.budget import (
    EXHAUSTIVE_BUDGET,
    GRID_LIMIT_BYTES,
    STANDARD_BUDGET,
    Cost,
    CostPredictor,
    fits_in_memory,
    get_memory_limit,
)
from opreg.testing.cases.coverage import Scheduler, get_base_name, list_scenario_names
from opreg.testing.cases.descriptions import CallDescription, describe_assignment, describe_workload
from opreg.testing.cases.evaluation import count_tensor_elements
from opreg.testing.cases.input_hooks import apply_input_hook
from opreg.testing.cases.records import Call, Case, MissingCase, MissingReason
from opreg.testing.cases.scenarios import (
    LEVELS,
    ONE_ELEMENT,
    SMALL,
    UNALIGNED,
    WORKLOAD,
    Level,
    Scenario,
)
from opreg.testing.cases.search import Solver
from opreg.testing.cases.space import Assignment, SearchSpace
from opreg.testing.cases.targets import (
    MAX_ELEMENTS,
    MAX_GRID_LIMIT_ELEMENTS,
    CoverageTarget,
    SearchFailure,
)
from opreg.testing.cases.values import generate_inputs, keeps_structure, list_fallback_distributions
from opreg.testing.golden import ExpectedOutput, compute_golden_outputs

_REQUIRED_RETRIES = (SMALL, ONE_ELEMENT, SMALL, SMALL, ONE_ELEMENT, SMALL)


def list_dim_names(operator: Operator[Any], target: str | None) -> list[str]:
    """Return the names that `dims` accepts for an op."""
    labels = [item.label for item in SearchSpace(operator.get_checker(target)).dimensions]
    return list(dict.fromkeys([*(label.removesuffix("[-1]") for label in labels), *labels]))


class CaseGenerator:
    """Generates the cases of one op. A case depends only on the arguments and its own number.

    Args:
        operator: The op.
        seed: The seed of the cases.
        target: The chip whose constraints apply.
        level: Which scenarios and sizes are covered.
        dims: Sizes to cover besides the generated ones, by dim name.
        workloads: Valid calls to cover, with their inputs in port order and all their attrs.
        only_workloads: Whether `workloads` are the only calls that are known to be valid.
        exclude: The names of the scenarios to leave out.
        is_replay: Whether single cases are replayed, which must not depend on the machine's speed.

    Raises:
        CallError: An argument is invalid.
    """

    def __init__(
        self,
        operator: Operator[Any],
        seed: int,
        target: str | None,
        *,
        level: Level = "standard",
        dims: Mapping[str, Sequence[int]] | None = None,
        workloads: Sequence[Workload] = (),
        only_workloads: bool = False,
        exclude: Collection[str] = (),
        is_replay: bool = False,
    ) -> None:
        _check_options(seed, level, exclude)
        self._operator, self._seed, self._target, self._exclude = operator, seed, target, exclude
        self._space = SearchSpace(operator.get_checker(target))
        self.solver = Solver(self._space, seed, is_quick=level == "quick")
        scheduler = Scheduler(self.solver, seed, level, exclude)
        self._main_rows, self._only_workloads = scheduler.main_rows, only_workloads
        self.coverage_targets = [
            *([] if only_workloads else scheduler.iter_targets()),
            *scheduler.iter_requested_targets(dims or {}),
            *[
                CoverageTarget({}, WORKLOAD, is_required=True, is_requested=True, workload=w)
                for w in workloads
            ],
        ]
        self._predictor = CostPredictor(self.solver, self._prepare_reference_run)
        self._budget = EXHAUSTIVE_BUDGET if level == "exhaustive" else STANDARD_BUDGET
        if is_replay:
            self._budget = Cost(2 * self._budget.peak_bytes, 2 * self._budget.line_count, math.inf)

    @property
    def case_count(self) -> int:
        return len(self.coverage_targets)

    def get_scenario(self, number: int) -> Scenario:
        """Return the scenario of a case without generating it."""
        return self.coverage_targets[number].scenario

    def generate_case(self, number: int) -> Case | None:
        """Return a case, or None if there is none."""
        return case if isinstance(case := self.resolve_case(number), Case) else None

    def resolve_case(self, number: int) -> Case | MissingCase:
        """Return a case, or the reason that there is none.

        Raises:
            BackendError: The reference failed.
        """
        target = self.coverage_targets[number]
        if not target.is_required and get_base_name(target.scenario) in self._exclude:
            return _make_missing_case(number, target, "excluded", "the scenario is excluded")
        try:
            return self._find_case(number, target, Random(f"{self._seed} {number}"))
        except (MemoryError, BackendError) as error:
            if not isinstance(error.__cause__ or error, MemoryError):
                raise
            return _make_size_failure(number, target, "memory")

    def find_small_case(self, fixed_values: Assignment, random: Random) -> Case | None:
        """Return a small case of a main row, which every backend should support."""
        if self._only_workloads:
            return None
        for row in self._main_rows or [{}]:
            case = self._find_case(0, CoverageTarget(fixed_values, SMALL, row), random)
            if isinstance(case, Case):
                return case
        return None

    def try_make_case(self, number: int, scenario: Scenario, assignment: Assignment) -> Case | None:
        """Make the case of a valid assignment, or return None if the reference refuses it."""
        description = describe_assignment(self._space, assignment)
        return self._try_distributions(number, scenario, description, [])

    def _iter_attempts(self, target: CoverageTarget) -> Iterator[CoverageTarget]:
        """Yield the targets to search for in turn, while the reference refuses what is found."""
        yield from [target] * (1 if target.workload else 2)
        for scenario in _REQUIRED_RETRIES if target.is_required and not target.is_requested else ():
            yield target._replace(scenario=scenario)

    def _find_case(self, number: int, target: CoverageTarget, random: Random) -> Case | MissingCase:
        refusals: list[str] = []
        for attempt in self._iter_attempts(target):
            description = self._describe_call(attempt, random)
            if isinstance(description, SearchFailure):
                if refusals:
                    continue
                return self._explain_failure(number, target, description)
            if resource := self._find_excess(attempt, description):
                return _make_size_failure(number, target, resource)
            if case := self._try_distributions(number, attempt.scenario, description, refusals):
                return case
        message = f"the reference refused every call {target.describe()}: {refusals[0]}"
        return _make_missing_case(number, target, "refused", message, target.is_required)

    def _describe_call(
        self, target: CoverageTarget, random: Random
    ) -> CallDescription | SearchFailure:
        if target.workload:
            return describe_workload(self._space, target.workload)
        result = self.solver.find_assignment(target, random)
        return (
            result
            if isinstance(result, SearchFailure)
            else describe_assignment(self._space, result)
        )

    def _explain_failure(
        self, number: int, target: CoverageTarget, failure: SearchFailure
    ) -> MissingCase:
        rule = f": {failure.rule}" if failure.rule else ""
        if failure.reason != "forbidden":
            message = f"no valid call was found {target.describe()}{rule}"
            is_gap = target.is_required or failure.is_undecided
            return _make_missing_case(number, target, "unreached", message, is_gap)
        if number == 0 and (rules := self.solver.explain_unsatisfiability()):
            message = f"no valid call was found, as no call satisfies the contract: {rules}"
            return _make_missing_case(number, target, "unreached", message, is_gap=True)
        message = f"the contract allows no call {target.describe()}{rule}"
        if target.is_requested and target.is_required:
            return _make_missing_case(number, target, "invalid workload", message, is_gap=True)
        return _make_missing_case(number, target, "forbidden", message)

    def _find_excess(self, target: CoverageTarget, description: CallDescription) -> str | None:
        """Return the resource of which a call would need too much, or None."""
        budget = self._budget
        if description.workload:
            outputs = self._space.checker.infer(description.types, list(description.attrs.values()))
            counts = count_tensor_elements([*description.types, *outputs])
        else:
            counts = self.solver.evaluator.count_elements(description.assignment)
        if target.is_requested:
            budget = Cost(get_memory_limit() / 4, math.inf, math.inf)
            if not fits_in_memory(sum(counts)):
                return "memory"
        elif target.is_grid_limit and sum(counts) <= MAX_GRID_LIMIT_ELEMENTS:
            budget = budget._replace(peak_bytes=max(budget.peak_bytes, GRID_LIMIT_BYTES))
        elif max(counts, default=0) > MAX_ELEMENTS:
            return "memory"
        # A workload has no smaller calls to probe, and a collective runs only in a job.
        if description.workload or self._operator.spec.effect == "collective":
            return None
        return self._predictor.find_excess(target, description.assignment, budget)

    def _prepare_reference_run(self, assignment: Assignment) -> Callable[[], object]:
        description = describe_assignment(self._space, assignment)
        call = self._generate_call(description, "bounded", np.random.default_rng(0))
        return partial(self._run_reference, call)

    def _run_reference(self, call: Call) -> None:
        with backend(REFERENCE, target=self._target), np.errstate(all="ignore"):
            self._operator.call(*[map_argument(copy_tensor, x) for x in call.inputs], **call.attrs)

    def _try_distributions(
        self, number: int, scenario: Scenario, description: CallDescription, refusals: list[str]
    ) -> Case | None:
        """Make a case, with other values if the reference refuses those of `scenario`."""
        fallbacks = list_fallback_distributions(self._space.data_spec, scenario.values)
        for distribution in (scenario.values, *fallbacks):
            actual = scenario._replace(values=distribution)
            if not keeps_structure(scenario.values, distribution):
                actual = actual._replace(name=UNALIGNED.name)
            try:
                case = self._make_case(number, actual, description, distribution)
            except CallError as error:
                refusals.append(str(error).removeprefix(f"{self._operator.spec.name}: "))
            else:
                sizes, workload = description.sizes, description.workload
                return case._replace(sizes=sizes, refusals=tuple(refusals), workload=workload)
        return None

    def _make_case(
        self, number: int, scenario: Scenario, description: CallDescription, distribution: str
    ) -> Case:
        random = np.random.default_rng([self._seed, number])
        call = self._generate_call(description, distribution, random)
        expected = compute_golden_outputs(
            self._operator, call.inputs, call.attrs, self._target, random
        )
        row = self._format_row(description, expected)
        return Case(number, scenario, description.assignment, call, expected, row)

    def _generate_call(
        self, description: CallDescription, distribution: str, random: np.random.Generator
    ) -> Call:
        types, attrs, _, _, workload = description
        bounds = self.solver.evaluator.compute_element_bounds(types, attrs)
        tensors = workload.inputs if workload and isinstance(workload.inputs, tuple) else None
        inputs = generate_inputs(
            self._space.data_spec, types, bounds, distribution, random, tensors
        )
        inputs = apply_input_hook(self._operator, description, inputs, self._target, random)
        return Call(inputs, dict(attrs))

    def _format_row(self, description: CallDescription, expected: Sequence[ExpectedOutput]) -> str:
        cells = dict.fromkeys(
            (self._space.get_dtype_variable(port), tensor.dtype, tensor.format)
            for port, argument in zip(self._space.spec.inputs, description.types, strict=True)
            for tensor in flatten_argument(argument)
        )
        inputs = [_format_cell(dtype, format) for _, dtype, format in cells]
        outputs = dict.fromkeys(_format_cell(output.dtype, output.format) for output in expected)
        return f"{', '.join(inputs)} -> {', '.join(outputs)}"


def _check_options(seed: int, level: str, exclude: Collection[str]) -> None:
    if not isinstance(seed, int) or seed < 0:
        raise CallError(f"the seed must be an integer of 0 or more, got {truncate_repr(seed)}")
    if level not in LEVELS:
        raise CallError(format_unknown_name("level", level, LEVELS))
    for name in exclude:
        if name not in (names := list_scenario_names()):
            raise CallError(format_unknown_name("scenario", name, names))


def _make_missing_case(
    number: int, target: CoverageTarget, reason: MissingReason, message: str, is_gap: bool = False
) -> MissingCase:
    fixed_values = target.fixed_values.items()
    row = ", ".join(x for v, x in fixed_values if v.role in ("dtype", "format") and x != ND)
    return MissingCase(number, target.scenario, reason, message, row, is_gap)


def _make_size_failure(number: int, target: CoverageTarget, resource: str) -> MissingCase:
    if target.is_requested:
        subject = (
            f"workload {target.workload.name}" if target.workload else f"a call {target.describe()}"
        )
        message = f"{subject} is too large for this machine's memory"
        return _make_missing_case(number, target, "too large", message, target.is_required)
    if target.is_required and not target.condition:
        message = f"every call {target.describe()} is too large; add one to `workloads`"
        return _make_missing_case(number, target, "too large", message, is_gap=True)
    message = f"the reference would need more {resource} than the budget of a case"
    return _make_missing_case(number, target, "budget", message)


def _format_cell(dtype: str, format: str) -> str:
    return dtype if format == ND else f"{dtype} {format}"
