"""Turns the cases of one op into outcomes, in the process that runs the kernel."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from opreg.comm.engines import THREADS
from opreg.device.backend import find_backend
from opreg.model.formats import ND
from opreg.numerics.formatted import to_format
from opreg.process.serialization import format_error
from opreg.runtime.kernels import find_kernel
from opreg.support.errors import (
    CommError,
    DefinitionError,
    OpregError,
    UnsupportedError,
)
from opreg.testing.cases.invalid_calls import generate_invalid_calls
from opreg.testing.cases.records import Call, Case, MissingCase
from opreg.testing.cases.scenarios import Scenario
from opreg.testing.cases.shrinking import iter_simpler_cases
from opreg.testing.checks import CASE_CHECKS, OP_CHECKS
from opreg.testing.context import (
    CheckContext,
    get_skip_reason,
    make_comparator,
    make_generator,
    make_job_config,
    make_kernel_runner,
)
from opreg.testing.execution import CheckError, KernelResult, KernelRunner
from opreg.testing.imported_ops import prepare_imported_op
from opreg.testing.ranks import CollectiveRunner
from opreg.testing.report import EVERY_CASE, Outcome
from opreg.testing.task import ConformTask

_MAX_SHRINK_RUNS = 60


class Activity(NamedTuple):
    """What the process does next. If it then crashes or hangs, this names the failure."""

    outcome: Outcome
    """The number, row, scenario and call of the failure."""
    subject: str = "the kernel"
    runs_kernel: bool = True
    case_count: int = 1
    """The number of cases that it runs, by which the timeout is multiplied."""


class Plan(NamedTuple):
    """What there is to run for an op."""

    case_count: int = 0
    skip_reason: str | None = None
    outcomes: tuple[Outcome, ...] = ()
    """What the preparation of the op found."""
    contract: str = ""
    """A description of the op's contract, if that was inferred."""


type Step = Callable[["CaseRunner"], Iterable[Outcome | MissingCase]]
"""A call of a method of CaseRunner. Plain pickle can send it to a worker."""


def _record_error(outcome: Outcome, error: CheckError) -> Outcome:
    return outcome._replace(
        status="failed", message=error.message, check=error.check, ratio=error.ratio
    )


def _record_exception(outcome: Outcome, error: BaseException, check: str, context: str) -> Outcome:
    """Record an exception as a failure of `check`, or as a gap if memory ran out."""
    if isinstance(error, DefinitionError):
        raise error
    if isinstance(error, MemoryError):
        message = f"the case does not fit in memory: {error}".removesuffix(": ")
        return outcome._replace(status="skipped", message=message, is_gap=True)
    cause = error if isinstance(error, OpregError) else format_error(error)
    return _record_error(outcome, CheckError(check, f"{context}{cause}"))


def _get_missing_kernel_reason(kernel_runner: KernelRunner) -> str | None:
    operator, backend = kernel_runner.operator, find_backend(kernel_runner.backend)
    checker = operator.get_checker(kernel_runner.target)
    if checker.spec.is_plain and not find_kernel(checker, operator.kernels, backend):
        return f"backend {kernel_runner.backend!r} has no kernel for it"
    return None


class CaseRunner:
    """Runs the steps of one op. It keeps no results, so a new process can take over at any step."""

    def __init__(self, task: ConformTask, on_activity: Callable[[Activity], object]) -> None:
        self._on_activity = on_activity
        self._announce_setup("the import of the kernel")
        self._kernel = task.load_kernel()
        self._announce_setup("the search for a call that the torch op accepts")
        prepared = prepare_imported_op(task.operator, task.options)
        operator, options = prepared.operator, task.options
        if prepared.has_torch_backward and options.gradients is None and task.kernel == "torch":
            options = replace(options, gradients=True)
        self._operator, self._options = operator, options
        self.plan = Plan(outcomes=prepared.outcomes, contract=prepared.contract)
        self._announce_setup("the import of the kernel")  # A backend imports its own on lookup.
        kernel_runner = make_kernel_runner(operator, self._kernel, options)
        comparator = make_comparator(operator, options)
        reason = prepared.skip_reason or _get_missing_kernel_reason(kernel_runner)
        self._announce_setup("the import of the reference")
        if reason := reason or get_skip_reason(operator, options.target):
            self.plan = self.plan._replace(skip_reason=reason)
            return
        self._announce_setup("the case search")
        scenario_names = tuple(name for name in options.exclude if name not in OP_CHECKS)
        self._generator = make_generator(operator, replace(options, exclude=scenario_names))
        self._context = CheckContext(operator, options, self._generator, kernel_runner, comparator)
        self._job = make_job_config(operator, options)
        self._rank_runner = CollectiveRunner(kernel_runner, self._job) if self._job else None
        self._uses_processes = self._job is not None and self._job.engine != THREADS
        self._has_run_job = False
        self.plan = self.plan._replace(case_count=self._generator.case_count)
        self._announce_setup("the initialization of the device")
        self._initialize_arrays(options.arrays or kernel_runner.backend)

    def run_case(self, number: int) -> Iterator[Outcome | MissingCase]:
        """Generate and run one valid case."""
        if self._uses_processes and not self._has_run_job:
            self._run_on_processes(number)
        case = self._resolve_case(number)
        if isinstance(case, MissingCase):  # Plain pickle cannot send a scenario's functions.
            yield case._replace(scenario=Scenario(case.scenario.name))
        elif isinstance(case, Outcome):
            yield case
        elif outcome := self._run_case(case):
            yield outcome._replace(sizes=tuple(case.sizes.items()), refusals=case.refusals)

    def report_job_failure(self) -> Iterator[Outcome]:
        """Yield a failure if the job of a collective ended before all cases had run."""
        if self._rank_runner and (error := self._rank_runner.job_failure):
            yield Outcome("failed", None, "", "other cases", "", f"the job failed: {error}", "call")

    def shrink_failure(self, number: int, check: str) -> Iterator[Outcome]:
        """Greedily search for simpler cases that fail `check`, and yield the outcome of each."""
        if self._uses_processes or not isinstance(case := self._resolve_case(number), Case):
            return
        candidates = iter_simpler_cases(self._generator, case)
        for _ in range(_MAX_SHRINK_RUNS):
            self._announce_setup("the reference")
            candidate = None
            with suppress(Exception, SystemExit):  # The reference failed.
                candidate = next(candidates, None)
            if candidate is None:
                return
            if (outcome := self._run_case(candidate)) and outcome.check == check:
                candidates = iter_simpler_cases(self._generator, candidate)
                yield outcome

    def probe_device(self, passed_number: int | None) -> Iterator[Outcome]:
        """Yield a failure if CUDA has a sticky error, or if a case that has passed now fails."""
        self._announce_setup("the synchronization of the device")
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                yield Outcome("failed", None, "", EVERY_CASE, message=str(error))
                return
        if passed_number is not None and not self._uses_processes:
            for outcome in self.run_case(passed_number):
                if isinstance(outcome, Outcome) and outcome.status == "failed":
                    yield outcome

    def run_invalid_calls(self, start_index: int) -> Iterator[Outcome]:
        """Check that each invalid call, from the one at `start_index`, is rejected."""
        self._announce_setup("the reference", "invalid calls")
        try:
            calls = generate_invalid_calls(self._generator, self._options.seed)
        except (Exception, SystemExit) as error:
            outcome = Outcome("passed", None, "", "invalid calls")
            yield _record_exception(outcome, error, "reference", "the reference failed: ")
            return
        api = self._kernel if self._options.checks_calls and callable(self._kernel) else None
        for rule, call in list(calls.items())[start_index:]:
            yield self._run_invalid_call(rule, call, api)

    def run_op_check(self, name: str) -> Iterator[Outcome]:
        """Run the entry `name` of OP_CHECKS."""
        activity = Activity(Outcome("passed", None, "", name), "the kernel or the reference")
        self._on_activity(activity)
        try:
            for outcome in OP_CHECKS[name](self._context):
                yield outcome
                self._on_activity(activity)
        except (Exception, SystemExit) as error:
            yield _record_exception(activity.outcome, error, "call", "the check raised: ")

    def _announce_setup(self, subject: str, scenario: str = EVERY_CASE) -> None:
        self._on_activity(Activity(Outcome("passed", None, "", scenario), subject, False))

    def _initialize_arrays(self, backend_name: str) -> None:
        """Import the array library now, so that the first case's timeout does not include that."""
        if self._options.isolate and (arrays := find_backend(backend_name).arrays):
            with suppress(Exception):  # The cases report it.
                arrays.empty((1,), "float32")

    def _resolve_case(self, number: int) -> Case | MissingCase | Outcome:
        outcome = Outcome("passed", number, "", self._generator.get_scenario(number).name)
        self._on_activity(Activity(outcome, "the reference", runs_kernel=False))
        try:
            return self._generator.resolve_case(number)
        except (Exception, SystemExit) as error:
            context = "the reference failed; if its inputs are limited, say so with `valid`. "
            return _record_exception(outcome, error, "reference", context)

    def _run_on_processes(self, first_number: int) -> None:
        """Send all remaining cases to one job, because starting processes is slow."""
        assert self._rank_runner is not None
        self._has_run_job = True
        end = self.plan.case_count if self._options.case is None else first_number + 1
        resolved = map(self._resolve_case, range(first_number, end))
        cases = [case for case in resolved if isinstance(case, Case)]
        outcome = Outcome("passed", None, "", EVERY_CASE)
        self._on_activity(Activity(outcome, "the job", case_count=max(len(cases), 1)))
        self._rank_runner.precompute_results(cases)

    def _run_case(self, case: Case) -> Outcome | None:
        """Return the outcome, or None if the job of a collective has already failed."""
        arguments = case.call.format_arguments(self._operator)
        outcome = Outcome("passed", case.number, case.row, case.scenario.name, arguments)
        self._on_activity(Activity(outcome))
        try:
            if self._rank_runner:
                return self._run_on_ranks(self._rank_runner, case, outcome)
            return self._evaluate_result(case, self._context.kernel_runner.run_case(case), outcome)
        except (Exception, SystemExit) as error:  # A device may raise in the copy to the host.
            return _record_exception(outcome, error, "call", "a valid call raised: ")

    def _run_on_ranks(
        self, runner: CollectiveRunner, case: Case, passed: Outcome
    ) -> Outcome | None:
        """Return the outcome of the worst rank."""
        if (results := runner.run_case(case)) is None:
            return None
        outcomes = [
            self._evaluate_result(rank_case, result, passed)
            for rank_case, result in zip(case.ranks, results, strict=True)
        ]

        def get_severity(rank: int) -> tuple[bool, bool, float]:
            # An error on one rank reaches the others as a CommError.
            is_root_cause = not isinstance(results[rank], CommError)
            return outcomes[rank].status != "passed", is_root_cause, outcomes[rank].ratio or 0

        rank = max(range(len(outcomes)), key=get_severity)
        if (worst := outcomes[rank]).status == "failed":
            return worst._replace(message=f"on rank {rank}, {worst.message}")
        return worst

    def _evaluate_result(self, case: Case, result: KernelResult, outcome: Outcome) -> Outcome:
        if isinstance(result, UnsupportedError):
            message = str(result).removeprefix(f"{self._operator.spec.name}: ")
            return outcome._replace(status="skipped", message=message)
        if isinstance(result, CheckError):
            return _record_error(outcome, result)
        if not isinstance(result, dict):
            cause = result if isinstance(result, OpregError) else repr(result)
            return _record_error(outcome, CheckError("call", f"a valid call raised: {cause}"))
        max_ratio = 0.0
        for expected in case.expected:
            actual = to_format(result[expected.name], ND)
            ratio, failure = self._context.comparator.compare_output(expected, actual)
            if failure:
                return _record_error(outcome, CheckError("numbers", failure, ratio))
            max_ratio = max(max_ratio, ratio)
        try:
            for check in () if self._job else CASE_CHECKS:
                check(self._context, case, result)
        except (CheckError, UnsupportedError) as error:
            return self._evaluate_result(case, error, outcome)
        return outcome._replace(ratio=max_ratio)

    def _run_invalid_call(
        self, rule: str, call: Call, api: Callable[..., object] | None
    ) -> Outcome:
        arguments = call.format_arguments(self._operator)
        outcome = Outcome("passed", None, "", f"invalid: {rule}", arguments)
        self._on_activity(Activity(outcome))

        def run_on_rank(rank: int) -> Outcome:
            try:
                self._context.kernel_runner.check_rejection(call, api)
            except UnsupportedError as error:
                return outcome._replace(status="skipped", message=str(error))
            except CheckError as error:
                return _record_error(outcome, error)
            except (Exception, SystemExit) as error:
                return _record_exception(outcome, error, "call", "a copy of the inputs raised: ")
            return outcome

        if self._job is None:
            return run_on_rank(0)
        # Outside a job, any call of a collective would raise.
        outcomes = self._job.run_on_threads(call.attrs, run_on_rank)
        return max(outcomes, key=lambda outcome: outcome.status == "failed")
