"""The transport between threads of one process."""

from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue

from opreg.comm.transports.base import Message, QueuedTransport, TransferWaiter
from opreg.numerics.storage import NDArray


class ThreadTransport(QueuedTransport):
    """Passes an array by reference. The sender waits until the receiver acknowledges its copy."""

    def __init__(self, rank: int, world_size: int, peers: list["ThreadTransport"]) -> None:
        super().__init__(rank, world_size)
        self.is_open = True
        """False once the rank has returned. Messages to it are then dropped."""
        self.transfer_events: SimpleQueue[tuple[int, NDArray | None]] = SimpleQueue()
        """A peer's rank, with an array to copy or None as an acknowledgement."""
        self._peers = peers
        self._arrays_to_copy: defaultdict[int, deque[NDArray]] = defaultdict(deque)

    def send_message(self, destination: int, message: Message) -> None:
        if (peer := self._peers[destination]).is_open:
            peer.incoming_messages.put(message)

    def start_transfer(
        self, sends: Mapping[int, NDArray], receives: Mapping[int, NDArray]
    ) -> TransferWaiter:
        pending_sends, pending_receives = set(sends), dict(receives)
        for rank, array in sends.items():
            self._peers[rank].transfer_events.put((self.rank, array))

        def copy_from(rank: int) -> None:
            if rank in pending_receives and self._arrays_to_copy[rank]:
                pending_receives.pop(rank)[...] = self._arrays_to_copy[rank].popleft()
                self._peers[rank].transfer_events.put((self.rank, None))

        def wait_for_transfer(timeout: float) -> set[int]:
            for rank in list(pending_receives):
                copy_from(rank)
            with suppress(Empty):
                while pending_sends or pending_receives:
                    rank, array = self.transfer_events.get(timeout=timeout)
                    if array is None:
                        pending_sends.remove(rank)
                    else:
                        self._arrays_to_copy[rank].append(array)
                        copy_from(rank)
            return pending_sends | set(pending_receives)

        return wait_for_transfer


def make_thread_transports(world_size: int) -> list[ThreadTransport]:
    """Return connected transports, one per rank."""
    peers: list[ThreadTransport] = []
    peers.extend(ThreadTransport(rank, world_size, peers) for rank in range(world_size))
    return peers
