"""The program that is started for each worker. It forks the worker, and supervises it.

A launcher does not report which process died or how, and a worker that hangs in C code cannot exit
when its parent is gone. The supervisor reports the worker's exit status, and kills its process
group on shutdown. It imports little, because it lives as long as the worker.

The first argument names the environment variable that holds the worker's index. The others are file
descriptors: the shutdown pipe, which becomes readable when the workers must be killed; the socket
for exit statuses; the parent's stdout and stderr; and one socket for each worker.
"""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn


def _kill_process_group(group_id: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal.SIGKILL)


def _kill_on_shutdown(shutdown_pipe: int, group_id: int) -> None:
    os.read(shutdown_pipe, 1)
    _kill_process_group(group_id)


def _supervise_worker(
    index: int, pid: int, status_socket: int, shutdown_thread: threading.Thread
) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGQUIT):  # Sent by a launcher that lost a supervisor.
        signal.signal(number, signal.SIG_IGN)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    _kill_process_group(pid)
    with suppress(OSError):
        os.write(status_socket, f"{index} {status}\n".encode())
    shutdown_thread.join()  # A launcher kills all of its processes as soon as one exits.
    # A PMI launcher treats an exit without `finalize` as a crash, and stops reaping its children.
    with suppress(KeyError, OSError):
        os.write(int(os.environ["PMI_FD"]), b"cmd=finalize\n")
        os.read(int(os.environ["PMI_FD"]), 1024)
    os._exit(0)


def main() -> None:
    index = int(os.environ[sys.argv[1]])
    shutdown_pipe, status_socket, stdout, stderr, *sockets = map(int, sys.argv[2:])
    worker_socket = sockets.pop(index)
    for descriptor in sockets:
        with suppress(OSError):
            os.close(descriptor)
    pid = os.fork()
    with suppress(OSError):
        os.setpgid(pid, pid)  # The worker's own children are then killed with it.
    # Both processes read the shutdown pipe, in case the other one is killed.
    arguments = (shutdown_pipe, pid or os.getpid())
    shutdown_thread = threading.Thread(target=_kill_on_shutdown, args=arguments, daemon=True)
    shutdown_thread.start()
    if pid:
        _supervise_worker(index, pid, status_socket, shutdown_thread)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)

    import pickle

    reader = open(worker_socket, "rb", closefd=False)  # noqa: SIM115
    sys.path[:], sys.argv[:] = pickle.load(reader)

    from opreg.process.worker import run_worker

    run_worker(index, reader, open(worker_socket, "wb", closefd=False))  # noqa: SIM115


if __name__ == "__main__":
    main()
