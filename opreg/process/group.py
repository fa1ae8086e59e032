"""The parent's side of worker processes: starts them, reports their events and stops them."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from time import monotonic
from typing import NamedTuple, Self

from opreg.process.worker import WorkerMain

_SUPERVISOR_PATH = os.path.join(os.path.dirname(__file__), "supervisor.py")
_INDEX_VARIABLE = "OPREG_WORKER_INDEX"

_KILL_TIMEOUT_SECONDS = 10.0
# MPICH's gforker may miscount its children and spin for 2 s, so it is killed after this long.
_LAUNCHER_EXIT_SECONDS = 0.3
_MAX_LOG_LENGTH = 2000


class Launcher(NamedTuple):
    """A program that starts all workers of a group, such as `mpiexec`."""

    command: Sequence[str]
    """The arguments that precede the worker's command."""
    index_variable: str
    """The environment variable in which it passes each worker's index."""


class WorkerMessage(NamedTuple):
    """A message that a worker has sent."""

    worker_index: int
    content: object


class WorkerExit(NamedTuple):
    """The end of a worker. It can overtake the worker's last messages."""

    worker_index: int
    status: int | None
    """The exit status, a negated signal number, or None if the launcher or supervisor ended."""
    launcher_output: str = ""

    def format_reason(self, worker_name: str) -> str:
        """Describe how the worker called `worker_name` ended."""
        if self.status is None:
            details = self.launcher_output and f": {self.launcher_output}"
            return f"the launcher of {worker_name} has ended{details}"
        if self.status >= 0:
            return f"{worker_name} exited with status {self.status}"
        names = {member.value: member.name for member in signal.Signals}
        return f"{worker_name} was killed by {names.get(-self.status, f'signal {-self.status}')}"


type WorkerEvent = WorkerMessage | WorkerExit


class WorkerGroup:
    """Worker processes that run one function, on POSIX systems. Use it as a context manager.

    Leaving the `with` block kills the workers and every process that they started, as does the
    death of this process. Background threads pass each event to `on_event`.
    """

    def __init__(self, worker_count: int, on_event: Callable[[WorkerEvent], object]) -> None:
        self._worker_count, self._on_event = worker_count, on_event
        self._cleanup = ExitStack()
        self._sockets: list[socket.socket] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._all_exited = threading.Event()
        self._all_exited.set()

    def __enter__(self) -> Self:
        self.directory = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="opreg-"))
        """A temporary directory that is removed after the workers have ended."""
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._cleanup.close()

    def start_workers(
        self, main: WorkerMain, environment: Mapping[str, str], launcher: Launcher | None = None
    ) -> None:
        """Start the workers, each of which calls `main`. Raise OSError if that fails."""
        payload = pickle.dumps((sys.path, sys.argv)) + pickle.dumps(main, pickle.HIGHEST_PROTOCOL)
        log_path = os.path.join(self.directory, "log")
        with ExitStack() as child_ends:
            shutdown_pipe, write_end = os.pipe()
            child_ends.callback(os.close, shutdown_pipe)
            self._cleanup.callback(os.close, write_end)
            status_socket, status_descriptor = self._make_socket_pair(child_ends)
            pairs = [self._make_socket_pair(child_ends) for _ in range(self._worker_count)]
            self._sockets = [parent_end for parent_end, _ in pairs]
            self._cleanup.callback(self._kill_workers, write_end)
            shared = [shutdown_pipe, status_descriptor]
            for stream in (1, 2):
                shared.append(os.dup(stream))
                child_ends.callback(os.close, shared[-1])
            sockets = [child_end for _, child_end in pairs]
            self._start_supervisors(environment, launcher, shared, sockets, log_path)
        try:
            self._all_exited = all_exited = threading.Event()
            _start_daemon_thread(self._read_exit_statuses, status_socket, log_path)
            for index in range(self._worker_count):
                _start_daemon_thread(self._read_messages, index, payload)
        except RuntimeError as error:
            all_exited.set()
            raise OSError(error) from error

    def send_message(self, index: int, message: object, *, blocking: bool = True) -> None:
        """Send `message` to a worker that has already sent one, with plain pickle.

        A message to a worker that has ended is dropped. Without `blocking`, so is one that does not
        fit into the socket's buffer; use that only for short messages.
        """
        with suppress(OSError):
            content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._sockets[index].sendall(content, 0 if blocking else socket.MSG_DONTWAIT)

    def shutdown_workers(self, timeout: float) -> None:
        """End the workers' message streams, and wait up to `timeout` seconds for them to exit.

        Unlike a killed worker, one that exits flushes its files.
        """
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        self._all_exited.wait(timeout)

    def _make_socket_pair(self, child_ends: ExitStack) -> tuple[socket.socket, int]:
        parent_end, child_end = socket.socketpair()
        parent_end.settimeout(None)
        child_end.settimeout(None)
        return self._cleanup.enter_context(parent_end), child_ends.enter_context(child_end).fileno()

    def _start_supervisors(
        self,
        environment: Mapping[str, str],
        launcher: Launcher | None,
        shared: list[int],
        sockets: list[int],
        log_path: str,
    ) -> None:
        prefix, variable = launcher or ((), _INDEX_VARIABLE)
        descriptors = map(str, shared + sockets)
        command = [*prefix, sys.executable, "-P", _SUPERVISOR_PATH, variable, *descriptors]
        with open(log_path, "ab") as log:
            for index in range(1 if launcher else self._worker_count):
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment if launcher else {**environment, variable: str(index)},
                    pass_fds=shared + (sockets if launcher else [sockets[index]]),
                    start_new_session=True,  # Ctrl-C reaches only the parent, which kills them.
                )
                self._processes.append(process)

    def _read_messages(self, index: int, payload: bytes) -> None:
        # If the worker dies, its supervisor reports how.
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            self._sockets[index].sendall(payload)
            with self._sockets[index].makefile("rb") as reader:
                while True:
                    self._on_event(WorkerMessage(index, pickle.load(reader)))

    def _read_exit_statuses(self, status_socket: socket.socket, log_path: str) -> None:
        running = set(range(self._worker_count))
        with suppress(OSError), status_socket.makefile("rb") as lines:
            while running and (line := lines.readline()):
                index, status = map(int, line.split())
                running.remove(index)
                self._on_event(WorkerExit(index, status))
        self._all_exited.set()
        with suppress(OSError), open(log_path, errors="replace") as log:  # It may be removed.
            output = log.read(_MAX_LOG_LENGTH).strip()
            for index in sorted(running):
                self._on_event(WorkerExit(index, None, output))

    def _kill_workers(self, shutdown_pipe: int) -> None:
        # Write a byte for each supervisor and worker: a fork of this process would prevent EOF.
        with suppress(OSError):
            os.write(shutdown_pipe, bytes(2 * self._worker_count))
        self._all_exited.wait(_KILL_TIMEOUT_SECONDS)
        deadline = monotonic() + _LAUNCHER_EXIT_SECONDS
        for process in self._processes:
            try:
                process.wait(max(deadline - monotonic(), 0))
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _start_daemon_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
