"""Runs each rank of a job on a thread of this process."""

import contextvars
import threading
from queue import SimpleQueue

from opreg.comm.job import Job, RankReport, collect_results, run_rank
from opreg.comm.rendezvous import RendezvousChannel
from opreg.comm.transports.threads import make_thread_transports
from opreg.support.errors import CommError


def run_job(job: Job) -> list[object]:
    """Run `job`, and return the results by rank. No rank runs unless every thread has started."""
    reports: SimpleQueue[RankReport] = SimpleQueue()
    start_signals: SimpleQueue[bool] = SimpleQueue()
    transports = make_thread_transports(job.world_size)

    def run_thread(channel: RendezvousChannel) -> None:
        if start_signals.get():
            report = run_rank(job, channel)
            transports[channel.rank].is_open = False
            if channel.failure is None:
                channel.announce_end()
            reports.put(report)

    try:
        try:
            for transport in transports:
                # The copied context carries the caller's `opreg.backend` scope. A thread cannot be
                # killed; as a daemon, one that hangs does not block the exit.
                threading.Thread(
                    target=contextvars.copy_context().run,
                    args=(run_thread, RendezvousChannel(transport, job.timeout)),
                    name=f"opreg-rank-{transport.rank}",
                    daemon=True,
                ).start()
        except (RuntimeError, MemoryError) as error:
            reason = f"{type(error).__name__}: {error}"
            raise CommError(f"spawn: cannot start {job.world_size} ranks: {reason}") from error
        for _ in transports:
            start_signals.put(True)
        return collect_results(job, reports)
    except BaseException:
        for transport in transports:
            start_signals.put(False)
            transport.inject_failure("the job was interrupted")
        raise
