"""The base class and helpers of the transports between processes."""

import abc
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import NamedTuple, NoReturn

import numpy as np

from opreg.comm.transports.base import TransferWaiter, Transport
from opreg.numerics.storage import NDArray

MESSAGE_TAG, ARRAY_TAG = 0, 1

_FLUSH_TIMEOUT_SECONDS = 5.0


class LocalRank(NamedTuple):
    """The identity of a process that `spawn` started."""

    rank: int
    directory: str
    """A temporary directory that all ranks of the job share."""


class InterprocessTransport(Transport):
    """Transfers arrays as bytes, so that dtypes need no support from the library."""

    can_close_independently = False
    """Whether `close` returns while other ranks are still running."""

    @property
    def is_open(self) -> bool:
        """False once the user has finalized the library."""
        return True

    def start_transfer(
        self, sends: Mapping[int, NDArray], receives: Mapping[int, NDArray]
    ) -> TransferWaiter:
        distinct = {id(array): array for array in sends.values()}
        send_bytes = {key: _flatten_to_bytes(array) for key, array in distinct.items()}
        buffers = {
            rank: array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
            for rank, array in receives.items()
        }
        wait_for_bytes = self.start_byte_transfer(
            {rank: send_bytes[id(array)] for rank, array in sends.items() if array.size},
            {rank: _flatten_to_bytes(buffer) for rank, buffer in buffers.items() if buffer.size},
        )

        def wait_for_transfer(timeout: float) -> list[int]:
            if pending_ranks := list(wait_for_bytes(timeout)):
                return pending_ranks
            for rank, buffer in buffers.items():
                if buffer is not receives[rank]:
                    receives[rank][...] = buffer
            return []

        return wait_for_transfer

    @abc.abstractmethod
    def start_byte_transfer(
        self, sends: Mapping[int, NDArray], receives: Mapping[int, NDArray]
    ) -> TransferWaiter:
        """Start a transfer of flat uint8 arrays. Keep them alive if the caller abandons it."""

    @abc.abstractmethod
    def close(self) -> None:
        """Disconnect, after this rank's last message."""

    @abc.abstractmethod
    def abort_job(self) -> NoReturn:
        """Exit such that the launcher kills the other ranks and reports a failure."""


def _flatten_to_bytes(array: NDArray) -> NDArray:
    return array.ravel().view(np.uint8)


class DaemonExecutor:
    """Runs tasks in order on one thread. Unlike a ThreadPoolExecutor, it does not block exit."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.submit = self._tasks.put
        self._thread = threading.Thread(target=self._run_tasks, name="opreg-transport", daemon=True)
        self._thread.start()

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # It may hold a large array.

    def shutdown(self) -> None:
        """Wait a bounded time for the submitted tasks."""
        self._tasks.put(None)
        self._thread.join(_FLUSH_TIMEOUT_SECONDS)
