"""Runs the steps of an op in this process, or in a worker process that may crash or hang.

The worker generates the cases, runs the kernel and compares the results, so only outcomes cross the
process boundary. It announces each activity, which restarts the timeout and names a failure.
"""

import faulthandler
import io
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol, Self, cast

from opreg.process.group import WorkerEvent, WorkerExit, WorkerGroup
from opreg.process.runtime_state import RuntimeState
from opreg.process.serialization import DeferredValue, SerializedError
from opreg.process.worker import ParentConnection
from opreg.support.errors import BackendError
from opreg.testing.case_runner import Activity, CaseRunner, Plan, Step
from opreg.testing.cases.records import MissingCase
from opreg.testing.options import DEFAULT_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS
from opreg.testing.report import EVERY_CASE, Outcome
from opreg.testing.task import ConformTask
from opreg.workloads.binding import is_workload_of

MIN_SETUP_TIMEOUT_SECONDS = 30.0
"""Imports and references get at least this long, as a short `timeout` is meant for the kernel."""
_STACK_DUMP_SECONDS = 0.2
_LAST_MESSAGE_SECONDS = 0.05
_EXIT_SECONDS = 2.0
_STACK_FILE = "stack"
_FRAME = re.compile(r'^  File "(?P<file>.+)", line (?P<line>\d+) in (?P<function>.+)$', re.M)
_STARTUP = Activity(
    Outcome("passed", None, "", EVERY_CASE), "the import of the op and the kernel", False
)


class WorkerLostError(Exception):
    """The worker crashed or timed out."""

    def __init__(self, activity: Activity, check: str, message: str) -> None:
        super().__init__(message)
        self.activity = activity
        self.outcome = activity.outcome._replace(status="failed", check=check, message=message)


class CancelledError(Exception):
    """Another thread has stopped the run."""


class Executor(Protocol):
    """Runs the steps of one op. Both methods may raise WorkerLostError."""

    def load_plan(self) -> Plan:
        """Import the kernel and the reference, and plan the cases."""

    def run_step(self, step: Step) -> Iterator[Outcome | MissingCase]:
        """Run `step`. The caller must exhaust the iterator."""

    def discard_process(self) -> None:
        """Run the next step in a new process, if the executor has its own."""


class LocalExecutor:
    """Runs the steps in this process."""

    def __init__(self, task: ConformTask) -> None:
        self._task = task

    def load_plan(self) -> Plan:
        self._runner = CaseRunner(self._task, lambda activity: None)
        return self._runner.plan

    def run_step(self, step: Step) -> Iterator[Outcome | MissingCase]:
        return iter(step(self._runner))

    def discard_process(self) -> None:
        pass


class SerializedTask(NamedTuple):
    """A task that plain pickle can send, although only the worker may import its kernel."""

    load_task: DeferredValue
    runtime_state: RuntimeState | None
    timeout: float
    torch_device: str | None = None
    """torch's default device in the parent, unless that is the CPU."""

    @classmethod
    def from_task(cls, task: ConformTask, get_state: Callable[[], RuntimeState]) -> Self:
        timeout = task.options.timeout or DEFAULT_TIMEOUT_SECONDS
        spec = task.operator.spec
        workloads = tuple(item for item in task.options.workloads if is_workload_of(item, spec))
        task = task._replace(options=replace(task.options, workloads=workloads))
        if task.reload_operator is None:
            return cls(
                DeferredValue.from_value(lambda: task), get_state(), timeout, _get_torch_device()
            )
        reload_operator, kernel, options = task.reload_operator, task.kernel, task.options
        load_task = DeferredValue.from_value(
            lambda: ConformTask(reload_operator(), kernel, options)
        )
        return cls(load_task, None, timeout)

    def get_timeout(self, activity: Activity) -> float:
        if not activity.runs_kernel:
            return max(self.timeout, MIN_SETUP_TIMEOUT_SECONDS)
        return min(self.timeout * activity.case_count, MAX_TIMEOUT_SECONDS)


def _get_torch_device() -> str | None:
    device = str(torch.get_default_device()) if (torch := sys.modules.get("torch")) else "cpu"
    return None if device == "cpu" else device


class _ActivityStarted(NamedTuple):
    activity: Activity
    timeout: float


class _RequestFinished(NamedTuple):
    plan: Plan | None = None
    error: SerializedError | None = None


class WorkerExecutor:
    """Runs the steps in a worker, which it starts on demand and keeps for the next task."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._group: WorkerGroup | None = None
        self._events = SimpleQueue[WorkerEvent | None]()
        self._is_cancelled = threading.Event()
        self._plan: Plan | None = None

    def select_task(self, task: SerializedTask) -> Self:
        self._task, self._plan = task, None
        return self

    def load_plan(self) -> Plan:
        if self._group is None:
            self._start_worker()
        if self._plan is None:
            list(self._send_request(self._task))
        assert self._plan is not None
        return self._plan

    def run_step(self, step: Step) -> Iterator[Outcome | MissingCase]:
        self.load_plan()
        yield from self._send_request(step)

    def discard_process(self) -> None:
        self._group = self._plan = None
        self._cleanup.close()

    def close(self) -> None:
        """Let an idle worker exit by itself, so that it flushes the files of the kernel."""
        try:
            if self._group and not self._is_cancelled.is_set():
                self._group.shutdown_workers(_EXIT_SECONDS)
        finally:
            self.discard_process()

    def cancel(self) -> None:
        """From another thread, make the current and all later calls raise CancelledError."""
        self._is_cancelled.set()
        self._events.put(None)

    def _start_worker(self) -> None:
        self._events = SimpleQueue()  # The threads of the last worker may still add events.
        self._group = group = self._cleanup.enter_context(WorkerGroup(1, self._events.put))
        main = partial(_serve_requests, os.path.join(group.directory, _STACK_FILE))
        try:
            # Python then also disables the buffers of C's stdout, which a crash would lose.
            group.start_workers(main, os.environ | {"PYTHONUNBUFFERED": "1"})
        except OSError as error:
            raise BackendError(f"cannot start a worker process: {error}") from error
        list(self._iter_replies())

    def _send_request(self, request: SerializedTask | Step) -> Iterator[Outcome | MissingCase]:
        assert self._group is not None
        self._group.send_message(0, request)
        return self._iter_replies()

    def _iter_replies(self) -> Iterator[Outcome | MissingCase]:
        activity, timeout = _STARTUP, self._task.get_timeout(_STARTUP)
        worker_exit: WorkerExit | None = None
        while not self._is_cancelled.is_set():
            try:
                # The exit of a worker can overtake its last messages.
                event = self._events.get(
                    timeout=_LAST_MESSAGE_SECONDS if worker_exit else timeout + _STACK_DUMP_SECONDS
                )
            except Empty:
                raise self._make_lost_error(activity, timeout, worker_exit) from None
            if isinstance(event, WorkerExit):
                worker_exit = event
                continue
            match event and event.content:
                case _ActivityStarted() as started:
                    activity, timeout = started
                case Outcome() | MissingCase() as result:
                    yield result
                case _RequestFinished(plan, error):
                    if worker_exit:
                        self._events.put(worker_exit)
                    if error:
                        raise error.load_error()
                    self._plan = plan
                    return
        raise CancelledError

    def _make_lost_error(
        self, activity: Activity, timeout: float, worker_exit: WorkerExit | None
    ) -> WorkerLostError:
        """Describe the crash or timeout, and kill the worker."""
        assert self._group is not None
        location = _read_innermost_frame(Path(self._group.directory, _STACK_FILE))
        self.discard_process()
        if worker_exit is None:
            message = f"{activity.subject} did not finish within the timeout of {timeout:g} s"
            return WorkerLostError(activity, "timeout", message + location)
        reason = worker_exit.format_reason("the worker process")
        if reason.endswith("SIGKILL"):
            reason += ", possibly because memory ran out"
        return WorkerLostError(activity, "crash", f"{activity.subject} crashed: {reason}{location}")


def _read_innermost_frame(stack_path: Path) -> str:
    """Return where the thread that crashed, or else the main thread, was in faulthandler's dump."""
    with suppress(OSError):
        dump = stack_path.read_text(errors="replace")
        start = dump.find("Current thread") if "Current thread" in dump else dump.rfind("Thread 0x")
        if frame := _FRAME.search(dump, max(start, 0)):
            return f" (at {frame['file']}:{frame['line']}, in {frame['function']})"
    return ""


class _RequestServer:
    """The worker's side. A request is a SerializedTask, or a Step of the last task."""

    def __init__(self, stack_path: str, parent: ParentConnection) -> None:
        self._parent = parent
        self._stack_file = os.open(stack_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._has_registries = False
        faulthandler.enable(self._stack_file)

    def handle_request(self, request: SerializedTask | Step) -> _RequestFinished:
        try:
            if isinstance(request, SerializedTask):
                self._load_task(request)
            else:
                with self._enter_scope():
                    for result in request(self._runner):
                        self._parent.send_message(result)
        except Exception as error:
            return _RequestFinished(error=SerializedError.from_error(error))
        finally:
            faulthandler.cancel_dump_traceback_later()
        return _RequestFinished(self._runner.plan)

    def _load_task(self, task: SerializedTask) -> None:
        self._task = task
        self._announce_activity(_STARTUP)
        if task.runtime_state and not self._has_registries:
            task.runtime_state.restore_registries()
            self._has_registries = True
        if task.torch_device:
            import_module("torch").set_default_device(task.torch_device)
        with self._enter_scope():
            load_task = task.load_task.load_value("the op or its kernel")
            self._runner = CaseRunner(load_task(), self._announce_activity)

    def _enter_scope(self) -> AbstractContextManager[None]:
        state = self._task.runtime_state
        return state.enter_backend_scope() if state else nullcontext()

    def _announce_activity(self, activity: Activity) -> None:
        timeout = self._task.get_timeout(activity)
        self._parent.send_message(_ActivityStarted(activity, timeout))
        os.ftruncate(self._stack_file, 0)
        faulthandler.dump_traceback_later(timeout, file=self._stack_file)


def _serve_requests(stack_path: str, parent: ParentConnection) -> None:
    """The main function of the worker."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(write_through=True)  # A crash would lose an unfinished line.
    server = _RequestServer(stack_path, parent)
    parent.send_message(_RequestFinished())
    for request in parent.iter_messages():
        parent.send_message(server.handle_request(cast("SerializedTask | Step", request)))
