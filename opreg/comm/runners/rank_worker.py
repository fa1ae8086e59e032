"""The main function of a worker process that runs one rank."""

import pickle
import threading
from typing import NamedTuple

from opreg.comm.communicator import GroupTable
from opreg.comm.engines import connect_transport
from opreg.comm.job import Job, run_rank
from opreg.comm.launchers import disable_launcher_detection
from opreg.comm.rendezvous import RendezvousChannel
from opreg.comm.runners.results import serialize_result
from opreg.comm.transports.base import Transport
from opreg.comm.transports.interprocess import LocalRank
from opreg.process.runtime_state import RuntimeState
from opreg.process.serialization import SerializedError, format_error
from opreg.process.worker import ParentConnection
from opreg.support.errors import CommError


class SerializedJob(NamedTuple):
    """A job, and all else that a worker needs to run one of its ranks."""

    function: bytes
    world_size: int
    groups: GroupTable
    timeout: float
    startup_timeout: float
    engine: str
    directory: str
    runtime_state: RuntimeState

    def load_job(self) -> Job:
        """Restore the parent's registries, and return the job with the parent's backend scope."""
        self.runtime_state.restore_registries()
        function = pickle.loads(self.function)

        def run_in_scope(rank: int) -> object:
            with self.runtime_state.enter_backend_scope():
                return function(rank)

        return Job(run_in_scope, self.world_size, self.groups, self.timeout)


class SerializedReport(NamedTuple):
    """A `RankReport` that plain pickle can send."""

    result: bytes | None
    error: SerializedError | None
    failure: str | None


def serve_rank(serialized: SerializedJob, parent: ParentConnection) -> None:
    """Send None once the function is loaded, then run the rank and send its report.

    Return only after the parent has shut the workers down: it would treat an earlier exit as a
    crash.
    """
    rank = parent.index
    try:
        job = serialized.load_job()
        parent.send_message(None)
        local_rank = LocalRank(rank, serialized.directory)
        transport = connect_transport(
            serialized.engine, job.world_size, serialized.startup_timeout, local_rank
        )
    except BaseException as error:
        failure = f"rank {rank} could not start: {format_error(error)}"
        parent.send_message(SerializedReport(None, SerializedError.from_error(error), failure))
        list(parent.iter_messages())
        return
    disable_launcher_detection()
    listener = threading.Thread(target=_forward_failures, args=(parent, transport), daemon=True)
    listener.start()

    channel = RendezvousChannel(transport, job.timeout)
    report = _run_and_serialize(job, channel)
    channel.announce_end()
    parent.send_message(report)
    channel.wait_for_peers()
    transport.close()
    listener.join()


def _forward_failures(parent: ParentConnection, transport: Transport) -> None:
    """Pass on the parent's messages, each of which says that another rank has died."""
    for reason in parent.iter_messages():
        transport.inject_failure(str(reason))


def _run_and_serialize(job: Job, channel: RendezvousChannel) -> SerializedReport:
    rank, result, error, failure = run_rank(job, channel)
    if error is None:
        try:
            return SerializedReport(serialize_result(rank, result), None, failure)
        except CommError as serialization_error:
            channel.report_error(error := serialization_error)
    return SerializedReport(None, SerializedError.from_error(error), channel.failure)
