"""Decides which steps of one op run, recovers from lost workers, and builds the report."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from opreg.support.errors import CallError
from opreg.support.messages import format_count
from opreg.testing.case_runner import CaseRunner, Step
from opreg.testing.cases.records import MissingCase
from opreg.testing.cases.scenarios import EMPTY
from opreg.testing.checks import OP_CHECKS
from opreg.testing.isolation import Executor, WorkerLostError
from opreg.testing.own_workloads import plan_own_workloads
from opreg.testing.replay import ReplayCommand
from opreg.testing.report import EVERY_CASE, Outcome, Report, reject_empty_passes
from opreg.testing.task import ConformTask
from opreg.workloads.binding import bind_workloads

MAX_LOST_WORKERS = {"crash": 5, "timeout": 2}
"""After this many failures of a check, the remaining cases of the op are not run."""
_MAX_PRECAUTIONARY_RESTARTS = 2
_UNSHRINKABLE_CHECKS = ("crash", "timeout", "reference")


class OpSession:
    """One run of one op. `on_progress` receives the fraction of its cases that have run."""

    def __init__(
        self, task: ConformTask, executor: Executor, on_progress: Callable[[float], object]
    ) -> None:
        self._task, self._options = task, task.options
        self._executor, self._on_progress = executor, on_progress
        self._report = Report(task.operator.spec.qualified_name, task.label, task.options.seed)
        self._report.excluded = list(task.options.exclude)
        self._failure_counts = Counter[str]()
        self._gap_messages: set[str] = set()
        self._passed_number: int | None = None
        """A case that has passed. If it fails later, a kernel has poisoned the process."""
        self._precautionary_restart_count = 0

    def run(self) -> Report:
        start_time, report = time.perf_counter(), self._report
        try:
            plan = self._executor.load_plan()
        except WorkerLostError as error:
            self._record_result(error.outcome)
        else:
            report.contract = plan.contract
            for outcome in plan.outcomes:
                self._record_result(outcome)
            if plan.skip_reason:
                self._record_result(Outcome.make_gap(EVERY_CASE, plan.skip_reason))
            else:
                self._run_plan(plan.case_count)
        if report.failures:
            self._add_replay_commands()
        report.seconds = time.perf_counter() - start_time
        return report

    def _run_plan(self, case_count: int) -> None:
        report, only_number = self._report, self._options.case
        if only_number is None:
            self._record_invalid_workloads()
            self._run_valid_cases(range(case_count))
            report.outcomes = reject_empty_passes(report.outcomes)
            if report.passed or self._failure_counts.keys() - {"reference"}:
                self._run_other_checks()
        elif only_number < case_count:
            self._run_valid_cases(range(only_number, only_number + 1))
        else:
            raise CallError(
                f"{self._task.operator.spec.name} has no case {only_number}; "
                f"they are numbered below {case_count}"
            )
        self._shrink_failures()
        if not report.outcomes:
            self._record_result(Outcome.make_gap(EVERY_CASE, "no valid call was found"))
        if self._passed_number is None and self._failure_counts["call"]:
            self._executor.discard_process()  # Nothing shows that the next op can use it.

    def _record_invalid_workloads(self) -> None:
        options = self._options
        operator = self._task.operator
        own = plan_own_workloads(operator, options.target, options.level)
        self._report.excluded += own.omissions
        for bound in [*own.invalid, *bind_workloads(operator, options.workloads, options.target)]:
            if bound.error:
                message = f"workload {bound.title} violates the contract: {bound.error}"
                self._record_result(Outcome.make_gap(f"workload {bound.title}", message))

    def _get_stop_reason(self) -> str | None:
        if (limit := self._options.max_failures) and self._failure_counts.total() >= limit:
            return f"max_failures is {limit}"
        for check, limit in MAX_LOST_WORKERS.items():
            if self._failure_counts[check] >= limit:
                return f"{limit} cases failed the check {check!r}"
        return None

    def _run_valid_cases(self, numbers: range) -> None:
        for index, number in enumerate(numbers):
            if reason := self._get_stop_reason():
                remaining = format_count(len(numbers) - index, "case")
                message = f"stopped with {remaining} left, because {reason}"
                self._record_result(Outcome.make_gap("other cases", message))
                return
            self._run_valid_case(number)
            self._on_progress((index + 1) / len(numbers))
        if self._task.operator.spec.effect == "collective":
            self._run_step(CaseRunner.report_job_failure)

    def _run_valid_case(self, number: int) -> None:
        step = partial(CaseRunner.run_case, number=number)
        results, error = self._try_step(step)
        is_outside_kernel = (
            error and error.outcome.check == "crash" and not error.activity.runs_kernel
        )
        if error and is_outside_kernel and self._report.outcomes:
            message = (
                f"{error.outcome.message}, but not in a new worker, so the kernel has probably "
                f"corrupted memory in a case before {number}"
            )
            results, error = self._try_step(step)
            if error is None:
                self._record_result(
                    Outcome("failed", None, "", "earlier cases", "", message, "crash")
                )
        for result in [error.outcome] if error else results:
            self._record_result(result)

    def _run_other_checks(self) -> None:
        start_index = 0
        while not self._get_stop_reason():
            results, error = self._run_step(
                partial(CaseRunner.run_invalid_calls, start_index=start_index)
            )
            if error is None or not error.activity.runs_kernel:
                break
            start_index += len(results) + 1
        for name in OP_CHECKS:
            if name not in self._options.exclude and not self._get_stop_reason():
                self._run_step(partial(CaseRunner.run_op_check, name=name))

    def _try_step(self, step: Step) -> tuple[list[Outcome | MissingCase], WorkerLostError | None]:
        """Return the results of `step`, and the error if it lost the worker."""
        results: list[Outcome | MissingCase] = []
        try:
            results.extend(self._executor.run_step(step))  # It keeps those before an exception.
        except WorkerLostError as error:
            return results, error
        return results, None

    def _run_step(self, step: Step) -> tuple[list[Outcome | MissingCase], WorkerLostError | None]:
        """Like `_try_step`, but also record the results and the error."""
        results, error = self._try_step(step)
        for result in [*results, error.outcome] if error else results:
            self._record_result(result)
        return results, error

    def _record_result(self, result: Outcome | MissingCase) -> None:
        outcome = self._convert_missing_case(result) if isinstance(result, MissingCase) else result
        if outcome is None or (outcome.is_gap and outcome.message in self._gap_messages):
            return
        if outcome.is_gap and not outcome.call:
            self._gap_messages.add(outcome.message)
        if outcome.status == "failed":
            if self._failure_counts.total() == self._options.max_failures:
                return
            if outcome.check in ("call", "refusal") and self._restart_if_poisoned():
                message = f"{outcome.message}\nThis left the process or its device unusable."
                outcome = outcome._replace(check="crash", message=message)
            self._failure_counts[outcome.check] += 1
        elif outcome.status == "passed" and self._passed_number is None:
            self._passed_number = None if outcome.scenario == EMPTY.name else outcome.number
        self._report.outcomes.append(outcome)

    def _convert_missing_case(self, missing: MissingCase) -> Outcome | None:
        is_requested = self._options.case is not None
        if missing.reason in ("forbidden", "excluded", "budget") and not missing.is_gap:
            self._report.over_budget_count += missing.reason == "budget"
            if not is_requested:
                return None
        gap = Outcome.make_gap(missing.scenario.name, missing.message, missing.number, missing.row)
        return gap._replace(is_gap=missing.is_gap or is_requested)

    def _restart_if_poisoned(self) -> bool:
        """After a kernel has raised, replace the worker and return True if it is unusable."""
        if not self._options.isolate:
            return False
        step = partial(CaseRunner.probe_device, passed_number=self._passed_number)
        if is_poisoned := any(self._try_step(step)):
            self._executor.discard_process()
        elif self._passed_number is None and self._options.case is None:
            # No case can show that the worker is usable.
            self._precautionary_restart_count += 1
            if self._precautionary_restart_count <= _MAX_PRECAUTIONARY_RESTARTS:
                self._executor.discard_process()
        return is_poisoned

    def _shrink_failures(self) -> None:
        outcomes = self._report.outcomes
        for failure in self._report.select_shown_failures():
            if failure.number is None or failure.check in _UNSHRINKABLE_CHECKS:
                continue
            results, _ = self._try_step(
                partial(CaseRunner.shrink_failure, number=failure.number, check=failure.check)
            )
            # In a poisoned process, every simpler case fails.
            if failure.check == "call" and self._restart_if_poisoned():
                continue
            if results and isinstance(smallest := results[-1], Outcome):
                shrunk = failure._replace(call=smallest.call, message=smallest.message)
                outcomes[outcomes.index(failure)] = shrunk

    def _add_replay_commands(self) -> None:
        command = ReplayCommand(self._task)
        self._report.outcomes = [
            outcome._replace(replay=command.format_case(outcome.number))
            if outcome.status == "failed" and not outcome.replay
            else outcome
            for outcome in self._report.outcomes
        ]
