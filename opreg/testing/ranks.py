"""Conformance of collectives: each rank of a job has its own inputs and golden outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from random import Random
from typing import Any, NamedTuple

import numpy as np

from opreg.comm.communicator import EQUAL_GROUPS, WORLD, Communicator, Members, current_communicator
from opreg.comm.engines import THREADS
from opreg.comm.job import make_group_table
from opreg.comm.spawn import communicator, spawn
from opreg.runtime.operator import Operator
from opreg.support.errors import BackendError, CallError, CommError
from opreg.testing.cases.descriptions import CallDescription
from opreg.testing.cases.generation import CaseGenerator
from opreg.testing.cases.records import Case, MissingCase
from opreg.testing.cases.scenarios import Scenario
from opreg.testing.cases.space import Variable, filter_valid_values
from opreg.testing.cases.targets import CoverageTarget, SearchFailure
from opreg.testing.execution import KernelResult, KernelRunner
from opreg.testing.golden import CollectiveContext, compute_golden_outputs

_JOB_TIMEOUT_SECONDS = 120.0  # Enough to compile a kernel.
_MAX_FAILED_JOBS = 3


class _JobTimeoutCommunicator(Communicator):
    """Ignores a barrier's own timeout, which is a generated value of a few microseconds."""

    def barrier(
        self, members: Members = WORLD, *, call: str = "", timeout: float | None = None
    ) -> None:
        super().barrier(members, call=call)


class JobConfig(NamedTuple):
    """The rank count, group count and engine of the job in which collectives are tested."""

    ranks: int
    groups: int
    engine: str

    def run_with_groups[Result](
        self, attrs: dict[str, Any], function: Callable[[], Result]
    ) -> Result:
        """On a rank, call `function` with every string attr defined as a group name."""
        table = make_group_table(self.groups, self.ranks)
        attr_groups = {
            value: table[EQUAL_GROUPS] for value in attrs.values() if isinstance(value, str)
        }
        token = current_communicator.set(
            _JobTimeoutCommunicator(communicator().channel, attr_groups | table)
        )
        try:
            return function()
        finally:
            current_communicator.reset(token)

    def run_on_threads[Result](
        self, attrs: dict[str, Any], function: Callable[[int], Result]
    ) -> list[Result]:
        """Call `function(rank)` in a job of threads, and return the results by rank."""

        def run_rank(rank: int) -> Result:
            return self.run_with_groups(attrs, partial(function, rank))

        return spawn(run_rank, self.ranks, engine=THREADS, timeout=_JOB_TIMEOUT_SECONDS)


class CollectiveCaseGenerator(CaseGenerator):
    """Generates cases that have other input values on each rank."""

    def __init__(
        self,
        operator: Operator[Any],
        seed: int,
        target: str | None,
        config: JobConfig,
        **options: Any,
    ) -> None:
        super().__init__(operator, seed, target, **options)
        self._config = config
        self._cases: dict[int, Case | MissingCase] = {}

    def resolve_case(self, number: int) -> Case | MissingCase:
        if number not in self._cases:
            case = super().resolve_case(number)
            if isinstance(case, MissingCase) and self._needs_other_job_size(case):
                case = case._replace(is_gap=False)
            self._cases[number] = case
        return self._cases[number]

    def _needs_other_job_size(self, missing: MissingCase) -> bool:
        """Return whether a refused target needs an int attr to differ from every rank count."""
        target = self.coverage_targets[missing.number]
        if missing.reason != "refused" or not target.condition:
            return False

        def is_forbidden(attempt: CoverageTarget) -> bool:
            result = self.solver.find_assignment(attempt, Random(self._seed))
            return isinstance(result, SearchFailure) and result.reason == "forbidden"

        groups = self._iter_rank_count_attempts(target)
        return any(all(map(is_forbidden, attempts)) for attempts in groups if attempts)

    def _iter_attempts(self, target: CoverageTarget) -> Iterator[CoverageTarget]:
        """Also try the rank counts for each int attr: only the reference checks such attrs."""
        for attempt in super()._iter_attempts(target):
            yield attempt
            yield from chain.from_iterable(self._iter_rank_count_attempts(attempt))

    def _iter_rank_count_attempts(self, target: CoverageTarget) -> Iterator[list[CoverageTarget]]:
        """Yield, for each free int attr, the target with that attr fixed to each rank count."""
        sizes = [self._config.ranks, self._config.ranks // self._config.groups]
        for name, attr in self._operator.signature.keywords.items():
            variable = Variable("attr", name)
            if attr.type == "int" and variable not in target.fixed_values:
                yield [
                    target._replace(fixed_values={**target.fixed_values, variable: size})
                    for size in filter_valid_values(attr, sizes)
                ]

    def _make_case(
        self, number: int, scenario: Scenario, description: CallDescription, distribution: str
    ) -> Case:
        ranks = range(self._config.ranks)
        generators = [np.random.default_rng([self._seed, number, rank]) for rank in ranks]
        calls = [self._generate_call(description, distribution, random) for random in generators]
        others = CollectiveContext(
            [x for call in calls for x in call.inputs], _is_true_on_all_ranks
        )

        def compute_expected(rank: int) -> Any:
            return compute_golden_outputs(
                self._operator, *calls[rank], self._target, generators[rank], others
            )

        try:
            expected = self._config.run_on_threads(calls[0].attrs, compute_expected)
        except CommError as error:
            if isinstance(error.__cause__, CallError | CommError):
                raise CallError(str(error)) from None
            raise BackendError(str(error)) from error
        row = self._format_row(description, max(expected, key=len))
        cases = [
            Case(number, scenario, description.assignment, call, outputs, row)
            for call, outputs in zip(calls, expected, strict=True)
        ]
        return cases[0]._replace(ranks=tuple(cases))


def _is_true_on_all_ranks(condition: bool) -> bool:
    return bool(communicator().all_reduce(np.array(condition), reduction="min", call="the golden"))


class CollectiveRunner:
    """Runs cases on all ranks: each in a job of threads, or many in one job of processes."""

    def __init__(self, kernel_runner: KernelRunner, config: JobConfig) -> None:
        self._kernel_runner, self._config = kernel_runner, config
        self._precomputed_results: dict[int, list[KernelResult]] = {}
        self._failed_job_count = 0
        self.job_failure: str | None = None
        """The reason why the remaining cases cannot be run, or None."""

    def precompute_results(self, cases: Sequence[Case]) -> None:
        """Run `cases` in one job of processes, and start a new job after each failure."""
        while cases and self.job_failure is None:
            results = self._run_job(cases)
            self._precomputed_results |= dict(
                zip((case.number for case in cases), results, strict=False)
            )
            cases = cases[len(results) :]
            self._failed_job_count += 1
            if cases and self._failed_job_count == _MAX_FAILED_JOBS:
                self.job_failure = (
                    self.job_failure or f"{_MAX_FAILED_JOBS} cases have each ended the job"
                )

    def run_case(self, case: Case) -> list[KernelResult] | None:
        """Return each rank's result of `case`, or None if no more cases can be run."""
        if self._config.engine == THREADS and self.job_failure is None:
            return next(iter(self._run_job([case])), None)
        return self._precomputed_results.pop(case.number, None)

    def _run_job(self, cases: Sequence[Case]) -> list[list[KernelResult]]:
        """Return the ranks' results of each case, up to the first one that fails the job."""
        run_rank = partial(_run_cases_on_rank, self._kernel_runner, self._config, cases)
        try:
            by_rank = spawn(
                run_rank,
                self._config.ranks,
                engine=self._config.engine,
                timeout=_JOB_TIMEOUT_SECONDS,
            )
        except CommError as error:
            self.job_failure = str(error)
            return []
        return list(map(list, zip(*by_rank, strict=False)))


def _run_cases_on_rank(
    kernel_runner: KernelRunner, config: JobConfig, cases: Sequence[Case], rank: int
) -> list[KernelResult]:
    world, results = communicator(), []
    for case in cases:
        results.append(
            config.run_with_groups(
                case.call.attrs, partial(kernel_runner.run_case, case.ranks[rank])
            )
        )
        # A rank that is still in a collective gets a mismatch with this barrier, and then joins it.
        while world.channel.failure is None:
            with suppress(CommError):
                world.barrier(call=f"no further collective in case {case.number}")
                break
        else:
            if isinstance(results[-1], dict):
                results[-1] = CommError(world.channel.failure)
            break
    return results
