"""Runs this process as one rank of the job in which a launcher started it."""

import atexit
import math
import os
import sys
import weakref
from contextlib import suppress
from itertools import count

from opreg.comm.communicator import WORLD, Communicator
from opreg.comm.engines import connect_transport
from opreg.comm.job import DEFAULT_TIMEOUT, FAILURE_GRACE_SECONDS, Job, make_group_table, run_rank
from opreg.comm.launchers import LaunchedJob, get_torch_default_group
from opreg.comm.rendezvous import RendezvousChannel
from opreg.comm.runners.results import deserialize_result, serialize_result
from opreg.support.errors import CommError

_MIN_JOIN_SECONDS = 10.0  # A launcher does not start all of its processes at the same time.


class _Connection:
    """This process's connection to the launcher's job, which lasts until the process exits."""

    def __init__(self, launched: LaunchedJob, timeout: float) -> None:
        _, self._engine, world_size = launched
        timeout = max(timeout, _MIN_JOIN_SECONDS)
        self._transport = connect_transport(self._engine, world_size, timeout)
        self.channel = RendezvousChannel(self._transport, DEFAULT_TIMEOUT)
        self.communicator = Communicator(self.channel, make_group_table(1, world_size))
        self.spawn_indices = count()
        group = get_torch_default_group()
        self._default_group = None if group is None else weakref.ref(group)
        self._pid = os.getpid()
        atexit.register(self._leave_job)

    def is_stale(self, world_size: int) -> bool:
        """Return True if torch's default process group now defines another job."""
        if self._engine != "torch":
            return False
        group = get_torch_default_group()
        if group is not None and self._default_group and self._default_group() is not group:
            return True
        rank = int(os.environ["RANK"]) if group is None else group.rank()
        return (rank, world_size) != (self._transport.rank, self._transport.world_size)

    def close(self) -> None:
        """Disconnect from a stale job. Its communicator raises from then on."""
        atexit.unregister(self._leave_job)
        self.channel.announce_end()
        self._transport.close()
        self.channel.failure = "the default process group of this communicator was replaced"

    def _leave_job(self) -> None:
        """Disconnect at exit. After a failure, abort the job unless all ranks are exiting."""
        channel, transport = self.channel, self._transport
        if os.getpid() != self._pid or not transport.is_open:  # A fork inherits the handler.
            return
        if (error := getattr(sys, "last_value", None)) is not None:
            channel.report_error(error)
        channel.announce_end()
        can_close = transport.can_close_independently and channel.failure is None
        if can_close or channel.wait_for_peers(FAILURE_GRACE_SECONDS):
            transport.close()
            return
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            message = f"opreg: rank {channel.rank} ends the job: {channel.failure}"
            print(message, file=sys.stderr, flush=True)
        transport.abort_job()


_connections: dict[str, _Connection] = {}
_running_jobs: list[Job] = []


def _get_connection(launched: LaunchedJob, timeout: float) -> _Connection:
    engine = launched.engine
    if engine in _connections and _connections[engine].is_stale(launched.world_size):
        _connections.pop(engine).close()
    if engine not in _connections:
        _connections[engine] = _Connection(launched, timeout)
    return _connections[engine]


def get_script_communicator(launched: LaunchedJob) -> Communicator | None:
    """Return the communicator of a script that calls collectives outside `spawn`.

    Return None during `spawn`: a thread that a rank has started would lack that job's groups.
    """
    return None if _running_jobs else _get_connection(launched, DEFAULT_TIMEOUT).communicator


def run_job(job: Job, launched: LaunchedJob) -> list[object]:
    """Run this process's rank of `job`, and return the results of all ranks."""
    connection = _get_connection(launched, job.timeout)
    channel = connection.channel
    previous_settings = channel.timeout, channel.message_tag
    channel.timeout, channel.message_tag = job.timeout, f"spawn {next(connection.spawn_indices)}"
    _running_jobs.append(job)
    try:
        report = run_rank(job, channel)
    finally:
        _running_jobs.pop()
        channel.timeout, channel.message_tag = previous_settings
    if report.error is not None:
        raise CommError(channel.failure) from report.error
    (world,) = job.groups[WORLD]
    try:
        payload = serialize_result(report.rank, report.result)
        with channel:
            call = "no further collective before it returned"
            payloads = channel.run_rendezvous(world, call, payload, _replicate_payloads, math.inf)
    except CommError as error:
        channel.report_error(error)
        raise
    return [
        report.result if rank == channel.rank else deserialize_result(rank, payload)
        for rank, payload in enumerate(payloads)
    ]


def _replicate_payloads(payloads: list[bytes]) -> list[list[bytes]]:
    return [payloads] * len(payloads)
