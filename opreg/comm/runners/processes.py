"""Runs each rank of a job in a new process of this machine, which listens on loopback only."""

import os
import shutil
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import metadata
from queue import SimpleQueue

from opreg.comm.channel import format_ranks
from opreg.comm.engines import check_installed
from opreg.comm.job import FAILURE_GRACE_SECONDS, Job, RankReport, collect_results
from opreg.comm.launchers import is_launcher_variable
from opreg.comm.runners.rank_worker import SerializedJob, SerializedReport, serve_rank
from opreg.comm.runners.results import deserialize_result
from opreg.process.group import Launcher, WorkerEvent, WorkerExit, WorkerGroup
from opreg.process.runtime_state import RuntimeState
from opreg.process.serialization import format_error, serialize_value
from opreg.support.errors import CommError
from opreg.support.termination import unwind_on_sigterm

_GFORKER = "mpiexec.gforker"  # MPICH's plain mpiexec listens on every interface.
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_LOOPBACK_ENVIRONMENT = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": _LOOPBACK,
    "FI_TCP_IFACE": _LOOPBACK,
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}

_MIN_STARTUP_SECONDS = 60.0
"""The time that ranks have to start, connect and exit, however short the job's timeout is."""


def run_job(job: Job, engine: str) -> list[object]:
    """Run `job` on `engine`, and return the results by rank."""
    check_installed(engine)
    if os.name != "posix":
        raise CommError(f"spawn: engine {engine!r} starts processes on Linux and macOS only")
    monitor = _RankMonitor(job.world_size)
    launcher = None
    if engine == "mpi":
        launcher = Launcher([find_gforker(), "-n", str(job.world_size)], "PMI_RANK")
    with unwind_on_sigterm(), monitor.workers as workers:
        serialized = _serialize_job(job, engine, workers.directory)
        timeout = serialized.startup_timeout
        startup_timer = threading.Timer(timeout, monitor.check_startup, [timeout])
        try:
            main = partial(serve_rank, serialized)
            workers.start_workers(main, make_local_environment(engine), launcher)
            startup_timer.start()
        except (OSError, RuntimeError, MemoryError) as error:
            reason = format_error(error)
            raise CommError(f"spawn: cannot start {job.world_size} ranks: {reason}") from error
        try:
            results = collect_results(job, monitor.reports)
        except CommError:
            workers.shutdown_workers(FAILURE_GRACE_SECONDS if monitor.has_all_reports() else 0)
            raise
        finally:
            startup_timer.cancel()
        workers.shutdown_workers(timeout)
    return [deserialize_result(rank, result) for rank, result in enumerate(results)]


def _serialize_job(job: Job, engine: str, directory: str) -> SerializedJob:
    try:
        function = serialize_value(job.function)
    except Exception as error:
        raise CommError(
            f"spawn: the function, or something that it uses, cannot be sent to another process; "
            f"create that inside the function. {format_error(error)}"
        ) from error
    return SerializedJob(
        function=function,
        world_size=job.world_size,
        groups=job.groups,
        timeout=job.timeout,
        startup_timeout=max(job.timeout, _MIN_STARTUP_SECONDS),
        engine=engine,
        directory=directory,
        runtime_state=RuntimeState.from_current_process(),
    )


def make_local_environment(engine: str) -> dict[str, str]:
    """Return the environment for a new job that uses loopback only."""
    inherited = {name: text for name, text in os.environ.items() if not is_launcher_variable(name)}
    # mpi4py must load the library that belongs to the launcher.
    library = _find_mpich_file("libmpi.so.12", "libmpi.12.dylib") if engine == "mpi" else None
    return inherited | _LOOPBACK_ENVIRONMENT | ({"MPI4PY_LIBMPI": library} if library else {})


def _find_mpich_file(*names: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("mpich") or ():
            if file.name in names:
                return os.path.normpath(file.locate())
    return None


def find_gforker() -> str:
    """Return the path of MPICH's local launcher, or raise CommError."""
    if path := _find_mpich_file(_GFORKER) or shutil.which(_GFORKER):
        return path
    raise CommError(
        f"spawn: engine 'mpi' starts local ranks with MPICH's {_GFORKER}, which listens on no "
        "network; install the package `mpich`, or start the script with your own mpiexec"
    )


class _RankMonitor:
    """Converts the events of a job's workers to one report per rank."""

    def __init__(self, world_size: int) -> None:
        self.reports: SimpleQueue[RankReport] = SimpleQueue()
        self.workers = WorkerGroup(world_size, self._handle_event)
        self._world_size = world_size
        self._loading_ranks = set(range(world_size))
        self._finished_ranks: set[int] = set()
        self._lost_ranks: set[int] = set()

    def has_all_reports(self) -> bool:
        """Return True if every rank sent its report. Until then, finished ranks do not exit."""
        return len(self._finished_ranks) == self._world_size

    def check_startup(self, timeout: float) -> None:
        """Fail the job if a rank has not loaded its function."""
        if late_ranks := set(self._loading_ranks):
            reason = f"{format_ranks(late_ranks)} did not start within {timeout:g} s"
            self._report_lost_rank(min(late_ranks), reason)

    def _handle_event(self, event: WorkerEvent) -> None:
        rank = event.worker_index
        if isinstance(event, WorkerExit):
            if rank not in self._finished_ranks:
                self._report_lost_rank(rank, event.format_reason(f"rank {rank}"))
        elif isinstance(report := event.content, SerializedReport):
            self._finished_ranks.add(rank)
            error = None if report.error is None else report.error.load_error()
            self.reports.put(RankReport(rank, report.result, error, report.failure))
        else:
            self._loading_ranks.discard(rank)

    def _report_lost_rank(self, rank: int, reason: str) -> None:
        self._lost_ranks.add(rank)
        self.reports.put(RankReport(rank, None, ChildProcessError(reason), reason))
        not_running = self._loading_ranks | self._finished_ranks | self._lost_ranks
        for peer in set(range(self._world_size)) - not_running:
            self.workers.send_message(peer, reason, blocking=False)
