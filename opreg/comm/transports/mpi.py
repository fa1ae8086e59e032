"""The transport of the MPI engine. MPI has no wait with a timeout, so it polls."""

import faulthandler
import os
import pickle
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

import mpi4py.run

from opreg.comm.transports.base import FAILED, Message, TransferWaiter
from opreg.comm.transports.interprocess import (
    ARRAY_TAG,
    MESSAGE_TAG,
    DaemonExecutor,
    InterprocessTransport,
    LocalRank,
)
from opreg.numerics.storage import NDArray
from opreg.support.errors import CommError

if TYPE_CHECKING:  # Importing mpi4py.MPI initializes MPI.
    from mpi4py.MPI import Intracomm, Request

_MAX_SEND_BYTES = 1 << 30  # Before MPI 4, a count has 31 bits.

_SPIN_SECONDS = 0.005
_MAX_SLEEP_SECONDS = 0.005
_BACKGROUND_POLL_SECONDS = 0.0002

_active_transfers: dict[int, list["Request"]] = {}
"""Keeps alive the requests whose buffers MPI may still read or write."""


def connect_transport(
    world_size: int, timeout: float, local_rank: LocalRank | None
) -> InterprocessTransport:
    """Join the MPI job of this process. MPI gets the rank from its launcher, not `local_rank`."""
    mpi = _initialize_mpi(timeout)
    if (size := mpi.COMM_WORLD.Get_size()) != world_size:
        raise CommError(
            f"the launcher started {world_size} ranks, but MPI sees {size}; "
            "mpi4py must use the MPI that the launcher belongs to"
        )
    world, request = mpi.COMM_WORLD.Idup()  # This separates opreg's messages from the user's.
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            mpi4py.run.set_abort_status(1)
            raise CommError(f"not every rank joined the job within {timeout:g} s")
        time.sleep(_BACKGROUND_POLL_SECONDS)
    world.Barrier()
    _unlink_shared_memory()
    return MpiTransport(mpi, world)


def _initialize_mpi(timeout: float) -> ModuleType:
    is_first_import = "mpi4py.MPI" not in sys.modules
    # MPI_Init waits for every rank and holds the GIL, so no Python thread can interrupt it.
    if is_first_import:
        faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommError(f"mpi4py finds no MPI; the package `mpich` has one: {error}") from None
    finally:
        if is_first_import:
            faulthandler.cancel_dump_traceback_later()
    if not MPI.Is_initialized():
        MPI.Init_thread()
    return MPI


def _unlink_shared_memory() -> None:
    """Unlink MPICH's segments now. MPICH does so in MPI_Finalize, which a killed job skips."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in set(re.findall(rb" (/dev/shm/mpich_shm_\w+)$", maps.read(), re.MULTILINE)):
            with suppress(FileNotFoundError):
                os.unlink(path)


class MpiTransport(InterprocessTransport):
    """Sends pickled messages and arrays, in chunks of at most `_MAX_SEND_BYTES`."""

    def __init__(self, mpi: ModuleType, world: "Intracomm") -> None:
        self._mpi, self._world = mpi, world
        self.rank, self.world_size = world.Get_rank(), world.Get_size()
        self._status = mpi.Status()
        self._pending_receives: dict[int, deque[tuple[Request, bytearray]]] = {}
        """By sender, the receives that have been started, with their buffers."""
        self._partial_messages: dict[int, tuple[int, list[bytearray]]] = {}
        """By sender, the chunk count and the received chunks of an incomplete message."""
        self._injected_messages: deque[Message] = deque()
        self._is_thread_safe = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self._executor = DaemonExecutor()
        self._closed = threading.Event()
        self._pending_sends: deque[Request] = deque()
        """The incomplete sends, if no background thread may call MPI."""

    @property
    def is_open(self) -> bool:
        return not self._mpi.Is_finalized()

    def send_message(self, destination: int, message: Message) -> None:
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if len(content) <= _MAX_SEND_BYTES:
            self._send_bytes(destination, content)
            return
        # A longer message is its chunk count followed by the chunks. MPI keeps their order.
        starts = range(0, len(content), _MAX_SEND_BYTES)
        self._send_bytes(destination, pickle.dumps(len(starts)))
        for start in starts:
            self._send_bytes(destination, memoryview(content)[start : start + _MAX_SEND_BYTES])

    def _send_bytes(self, destination: int, content: bytes | memoryview) -> None:
        request = self._world.Isend(content, destination, MESSAGE_TAG)
        if request.Test():
            return
        if self._is_thread_safe:
            # A long message may make progress only while its sender is inside an MPI call.
            self._executor.submit(partial(self._poll_until_complete, request))
        else:
            while self._pending_sends and self._pending_sends[0].Test():
                self._pending_sends.popleft()
            self._pending_sends.append(request)

    def _poll_until_complete(self, request: "Request") -> None:
        while not self._closed.wait(_BACKGROUND_POLL_SECONDS):
            if not self.is_open or request.Test():
                return

    def receive_message(self, timeout: float) -> Message | None:
        start_time = time.monotonic()
        while (message := self._poll_message()) is None:
            elapsed = time.monotonic() - start_time
            if elapsed >= timeout:
                return None
            if elapsed < _SPIN_SECONDS or self._pending_receives or self._partial_messages:
                os.sched_yield()
            else:
                time.sleep(min(elapsed / 20, _MAX_SLEEP_SECONDS))
        return message

    def _poll_message(self) -> Message | None:
        while match := self._world.Improbe(self._mpi.ANY_SOURCE, MESSAGE_TAG, self._status):
            buffer = bytearray(self._status.Get_count())
            queue = self._pending_receives.setdefault(self._status.Get_source(), deque())
            queue.append((match.Irecv(buffer), buffer))
            if queue[0][0].Test():
                break
        for source, queue in self._pending_receives.items():
            if queue[0][0].Test():
                content = queue.popleft()[1]
                if not queue:
                    del self._pending_receives[source]
                return self._decode_message(source, content) or self._poll_message()
        return self._injected_messages.popleft() if self._injected_messages else None

    def _decode_message(self, source: int, content: bytearray) -> Message | None:
        """Return the message that `content` completes, or None if more chunks follow."""
        if source in self._partial_messages:
            chunk_count, chunks = self._partial_messages[source]
            chunks.append(content)
            if len(chunks) < chunk_count:
                return None
            del self._partial_messages[source]
            content = bytearray().join(chunks)
            chunks.clear()
        message: Message | int = pickle.loads(content)
        if isinstance(message, int):
            self._partial_messages[source] = (message, [])
            return None
        return message

    def inject_failure(self, reason: str) -> None:
        self._injected_messages.append((FAILED, self.rank, reason))

    def start_byte_transfer(
        self, sends: Mapping[int, NDArray], receives: Mapping[int, NDArray]
    ) -> TransferWaiter:
        ranks, requests = [], []
        for operation, arrays in ((self._world.Irecv, receives), (self._world.Isend, sends)):
            for rank, array in arrays.items():
                for start in range(0, array.size, _MAX_SEND_BYTES):
                    chunk = array[start : start + _MAX_SEND_BYTES]
                    ranks.append(rank)
                    requests.append(operation(chunk, rank, ARRAY_TAG))
        _active_transfers[id(requests)] = requests

        def wait_for_transfer(timeout: float) -> set[int]:
            deadline = time.monotonic() + timeout
            while not self._mpi.Request.Testall(requests):
                if time.monotonic() > deadline:
                    pairs = zip(ranks, requests, strict=True)
                    if pending_ranks := {rank for rank, request in pairs if not request.Test()}:
                        return pending_ranks
                os.sched_yield()
            del _active_transfers[id(requests)]
            return set()

        return wait_for_transfer

    def close(self) -> None:
        self._executor.shutdown()
        self._closed.set()
        if _active_transfers:  # The job has failed, and MPI_Finalize would wait for them.
            mpi4py.run.set_abort_status(1)

    def abort_job(self) -> NoReturn:
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)
