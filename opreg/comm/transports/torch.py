"""The transport of the torch engine: gloo for host memory, and NCCL groups for CUDA tensors.

A gloo operation cannot be polled, and a timeout breaks all connections of its group. So background
threads wait without a timeout, and the rank waits for them. A private group separates opreg's
messages from the user's.
"""

import atexit
import os
import pickle
import struct
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed
from torch._C._distributed_c10d import Store, Work

from opreg.comm.channel import Ranks, format_ranks
from opreg.comm.transports.base import Message, QueuedTransport, TransferWaiter
from opreg.comm.transports.interprocess import (
    ARRAY_TAG,
    MESSAGE_TAG,
    DaemonExecutor,
    InterprocessTransport,
    LocalRank,
)
from opreg.numerics.storage import NDArray
from opreg.support.errors import CommError

_distributed: Any = torch.distributed  # torch's stubs omit the methods of its backends.

_FRAME_LENGTH = struct.Struct("<Q")
_FIRST_PART_BYTES = 1 << 14
"""A frame is its length and a pickle. What exceeds this size is sent as a second part."""

_NO_TIMEOUT = timedelta(days=36_500)


def connect_transport(
    world_size: int, timeout: float, local_rank: LocalRank | None
) -> InterprocessTransport:
    """Connect through a file for a `local_rank`, else through the default group or torchrun."""
    limit = timedelta(seconds=timeout)
    try:
        if local_rank is not None:
            rank = local_rank.rank
            store = _distributed.FileStore(os.path.join(local_rank.directory, "store"), -1)
            _initialize_default_group(store, rank, world_size, limit)
        elif _distributed.is_initialized():
            world = _distributed.group.WORLD
            store, rank, world_size = world.get_group_store(), world.rank(), world.size()
        else:
            store, rank, world_size = next(_distributed.rendezvous("env://", timeout=limit))
        # A store can outlive both a restart by torchrun and a default group, so each connection
        # has its own keys.
        restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = _distributed.PrefixStore(f"opreg/{restart_count}/{world_size}", store)
        store = _distributed.PrefixStore(str(store.add(f"connections/{rank}", 1)), store)
        _wait_for_all_ranks(store, rank, world_size, timeout)
        return TorchTransport(store, _distributed.ProcessGroupGloo(store, rank, world_size, limit))
    except (RuntimeError, ValueError) as error:
        raise CommError(f"cannot join the job: {error}") from error


def _wait_for_all_ranks(store: Store, rank: int, world_size: int, timeout: float) -> None:
    keys = [f"joined/{peer}" for peer in range(world_size)]
    store.set(keys[rank], "")
    try:
        store.wait(keys, timedelta(seconds=timeout))
    except RuntimeError:
        if late_ranks := [peer for peer, key in enumerate(keys) if not store.check([key])]:
            message = f"{format_ranks(late_ranks)} did not join within {timeout:g} s"
            raise CommError(message) from None


def _initialize_default_group(store: Store, rank: int, world_size: int, timeout: timedelta) -> None:
    """Initialize torch's default group, for kernels that use torch.distributed themselves."""
    has_nccl = _distributed.is_nccl_available() and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    _distributed.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout
    )
    atexit.register(lambda: _distributed.is_initialized() and _distributed.destroy_process_group())


class TorchTransport(QueuedTransport, InterprocessTransport):
    """Sends over a gloo group, with one reader thread per peer."""

    can_close_independently = True

    def __init__(self, store: Store, group: Any) -> None:
        super().__init__(group.rank(), group.size())
        self._store, self._group = store, group
        self._message_executor, self._transfer_executor = DaemonExecutor(), DaemonExecutor()
        self._send_lock = threading.Lock()
        self._closed_peers: set[int] = set()
        self._device_groups: dict[Ranks, Any] = {}
        self._readers = {
            rank: threading.Thread(
                target=self._read_messages, name=f"opreg-from-{rank}", args=(rank,), daemon=True
            )
            for rank in range(self.world_size)
            if rank != self.rank
        }
        for reader in self._readers.values():
            reader.start()

    def _report_lost_peer(self, rank: int) -> None:
        self.inject_failure(f"rank {rank} was killed, or its connection was lost")

    def _read_messages(self, source: int) -> None:
        def receive_into(buffer: bytearray | memoryview) -> None:
            self._group.recv([_wrap_buffer(buffer)], source, MESSAGE_TAG).wait(_NO_TIMEOUT)

        first_part = bytearray(_FIRST_PART_BYTES)
        try:
            while True:
                receive_into(first_part)
                (length,), frame = _FRAME_LENGTH.unpack_from(first_part), first_part
                if length > _FIRST_PART_BYTES:
                    frame = bytearray(length)
                    frame[:_FIRST_PART_BYTES] = first_part
                    receive_into(memoryview(frame)[_FIRST_PART_BYTES:])
                message = pickle.loads(memoryview(frame)[_FRAME_LENGTH.size : length])
                if message is None:
                    self.send_message(source, None)
                    return
                self.incoming_messages.put(message)
        except RuntimeError:
            self._report_lost_peer(source)

    def send_message(self, destination: int, message: Message | None) -> None:
        """Send `message`. None closes the connection: the peer's reader echoes it, and returns."""
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        header = _FRAME_LENGTH.pack(_FRAME_LENGTH.size + len(content))
        frame = memoryview(bytearray().join([header, content]))
        with self._send_lock, suppress(RuntimeError):  # The reader reports a lost peer.
            if destination in self._closed_peers:
                return
            if message is None:
                self._closed_peers.add(destination)
            for part in filter(None, (frame[:_FIRST_PART_BYTES], frame[_FIRST_PART_BYTES:])):
                work = self._group.send([_wrap_buffer(part)], destination, MESSAGE_TAG)
                self._message_executor.submit(partial(_wait_for_work, work))

    def start_byte_transfer(
        self, sends: Mapping[int, NDArray], receives: Mapping[int, NDArray]
    ) -> TransferWaiter:
        works, completed = [], threading.Event()
        for operation, arrays in ((self._group.recv, receives), (self._group.send, sends)):
            for rank, array in arrays.items():
                tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
                try:
                    works.append((rank, operation([tensor], rank, ARRAY_TAG)))
                except RuntimeError:
                    works.append((rank, None))
        pending_ranks = [rank for rank, _ in works]

        def wait_in_background() -> None:
            for rank, work in works:
                if work is None or not _wait_for_work(work):
                    self._report_lost_peer(rank)
                else:
                    pending_ranks.remove(rank)
            if not pending_ranks:
                completed.set()

        self._transfer_executor.submit(wait_in_background)
        return lambda timeout: () if completed.wait(timeout) else pending_ranks[:1]

    def get_device_group(self, members: Ranks, device: object, timeout: float) -> object:
        is_cuda = isinstance(device, torch.device) and device.type == "cuda"
        if not is_cuda or not _distributed.is_nccl_available():
            return None
        if members not in self._device_groups:
            # `new_group` would need every rank of the job, and a default group.
            prefix = f"nccl/{','.join(map(str, members))}"
            options = _distributed.ProcessGroupNCCL.Options()
            options._timeout = timedelta(seconds=timeout)  # noqa: SLF001
            self._device_groups[members] = _distributed.ProcessGroupNCCL(
                _distributed.PrefixStore(prefix, self._store),
                members.index(self.rank),
                len(members),
                options,
            )
        return self._device_groups[members]

    def close(self) -> None:
        # A thread that is still inside torch when Python exits aborts the process.
        for rank in self._readers:
            self.send_message(rank, None)
        for reader in self._readers.values():
            reader.join()
        self._message_executor.shutdown()
        self._transfer_executor.shutdown()
        for group in self._device_groups.values():
            group.shutdown()

    def abort_job(self) -> NoReturn:
        os._exit(1)


def _wrap_buffer(buffer: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _wait_for_work(work: Work) -> bool:
    """Wait for `work`, and return whether it succeeded. gloo cancels work that is dropped."""
    try:
        work.wait(_NO_TIMEOUT)
    except RuntimeError:
        return False
    return True
