"""Worker processes, without a job around them."""

import os
import signal
from queue import SimpleQueue

from engines import wait_until_exited
from opreg.process.group import WorkerExit, WorkerGroup, WorkerMessage


def test_workers_exchange_messages_and_report_how_they_exit(write, monkeypatch, tmp_path):
    source = """
        import os, signal, time

        def serve(parent):
            parent.send_message(os.getpid())
            for command in parent.iter_messages():
                if command == "crash":
                    os.kill(os.getpid(), signal.SIGKILL)
                parent.send_message((parent.index, command))
                if command == "hang":
                    time.sleep(100)
    """
    write("echo_worker.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    from echo_worker import serve

    events = SimpleQueue()
    with WorkerGroup(3, events.put) as workers:
        workers.start_workers(serve, os.environ)
        pids = dict(events.get(timeout=60) for _ in range(3))
        workers.send_message(0, "crash")
        crash = events.get(timeout=60)
        assert crash == WorkerExit(0, -signal.SIGKILL)
        assert crash.format_reason("the worker") == "the worker was killed by SIGKILL"
        workers.send_message(1, "hang")
        assert events.get(timeout=60) == WorkerMessage(1, (1, "hang"))
        workers.shutdown_workers(0)
        assert events.get(timeout=60) == WorkerExit(2, 0)
    assert events.get(timeout=60) == WorkerExit(1, -signal.SIGKILL)
    wait_until_exited(pids.values())
    assert not os.path.exists(workers.directory)
