"""The interface that an engine implements."""

import abc
from collections.abc import Callable, Collection, Mapping
from queue import Empty, SimpleQueue
from typing import Any

from opreg.comm.channel import Ranks
from opreg.numerics.storage import NDArray

type Message = tuple[str, int, Any]
"""A kind, the sending rank, and the content. See Note [messages are plain tuples]."""

type TransferWaiter = Callable[[float], Collection[int]]
"""Waits for a transfer with a timeout in seconds, and returns the ranks that are still pending."""

FAILED = "failed"
"""The kind of the message that fails the job. Its content is the reason."""

ENDED = "ended"
"""The kind of a rank's last message."""


class Transport(abc.ABC):
    """Delivers one rank's messages and arrays. Collectives and failure handling are above it."""

    rank: int
    world_size: int

    @abc.abstractmethod
    def send_message(self, destination: int, message: Message) -> None:
        """Send `message` without blocking. Messages to one destination arrive in order."""

    @abc.abstractmethod
    def receive_message(self, timeout: float) -> Message | None:
        """Return the next message from any rank, or None after `timeout` seconds."""

    @abc.abstractmethod
    def inject_failure(self, reason: str) -> None:
        """Deliver a FAILED message to this rank. Any thread may call this."""

    @abc.abstractmethod
    def start_transfer(
        self, sends: Mapping[int, NDArray], receives: Mapping[int, NDArray]
    ) -> TransferWaiter:
        """Start sending and receiving arrays, by peer rank. Two ranks match them in order."""

    def get_device_group(self, members: Ranks, device: object, timeout: float) -> object:
        """Return the engine's process group for tensors on `device`, or None to use the host."""
        return None


class QueuedTransport(Transport):
    """A transport whose incoming messages other threads put into a queue."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.incoming_messages: SimpleQueue[Message] = SimpleQueue()

    def receive_message(self, timeout: float) -> Message | None:
        try:
            return self.incoming_messages.get(timeout=timeout)
        except Empty:
            return None

    def inject_failure(self, reason: str) -> None:
        self.incoming_messages.put((FAILED, self.rank, reason))
