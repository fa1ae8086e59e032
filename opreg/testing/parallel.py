"""Runs the tasks of several ops, in this process or in a pool of workers."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from queue import SimpleQueue

from opreg.process.runtime_state import RuntimeState
from opreg.support.errors import DefinitionError
from opreg.support.termination import unwind_on_sigterm
from opreg.testing.isolation import Executor, LocalExecutor, SerializedTask, WorkerExecutor
from opreg.testing.report import EVERY_CASE, Outcome, Report
from opreg.testing.session import OpSession
from opreg.testing.task import ConformTask

type ProgressCallback = Callable[[int, float], object]
"""Receives the index of a task, and the fraction of it that is done. Any thread may call it."""


def run_tasks(
    tasks: Sequence[ConformTask],
    job_count: int = 1,
    on_progress: ProgressCallback = lambda index, fraction: None,
    *,
    reports_import_errors: bool = True,
) -> list[Report]:
    """Return the report of each task, in order. Either all tasks or none must be isolated.

    Args:
        tasks: The tasks.
        job_count: The number of workers.
        on_progress: Is called after each case.
        reports_import_errors: Whether a DefinitionError becomes a failure, instead of propagating.
    """

    def run_task(index: int, executor: Executor) -> Report:
        task = tasks[index]
        try:
            return OpSession(task, executor, partial(on_progress, index)).run()
        except DefinitionError as error:
            if not reports_import_errors:
                raise
            failure = Outcome("failed", None, "", EVERY_CASE, message=str(error), check="import")
            return Report(
                task.operator.spec.qualified_name, task.label, task.options.seed, [failure]
            )
        finally:
            on_progress(index, 1)

    if not any(task.options.isolate for task in tasks):
        return [run_task(index, LocalExecutor(task)) for index, task in enumerate(tasks)]
    get_state = cache(RuntimeState.from_current_process)
    serialized = [SerializedTask.from_task(task, get_state) for task in tasks]
    return _run_on_workers(serialized, min(job_count, len(tasks)), run_task)


def _run_on_workers(
    tasks: Sequence[SerializedTask], job_count: int, run_task: Callable[[int, Executor], Report]
) -> list[Report]:
    """Drive each worker from a thread, so that a signal interrupts only the waiting main thread."""
    executors = [WorkerExecutor() for _ in range(job_count)]
    idle_executors = SimpleQueue[WorkerExecutor]()

    def run_on_idle_executor(index: int) -> Report:
        executor = idle_executors.get()
        try:
            return run_task(index, executor.select_task(tasks[index]))
        finally:
            idle_executors.put(executor)

    with unwind_on_sigterm(), ExitStack() as cleanup:
        for executor in executors:
            idle_executors.put(executor)
            cleanup.callback(executor.close)
        pool = cleanup.enter_context(ThreadPoolExecutor(job_count))
        try:
            return list(pool.map(run_on_idle_executor, range(len(tasks))))
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for executor in executors:
                executor.cancel()
            raise
