"""The worker's side of a worker process."""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO


class ParentConnection:
    """A worker's connection to the process that started it."""

    def __init__(self, index: int, reader: BinaryIO, writer: BinaryIO) -> None:
        self.index = index
        """The index of this worker in its group."""
        self._reader, self._writer = reader, writer

    def send_message(self, message: object) -> None:
        """Flush stdout, and send `message` with plain pickle."""
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        pickle.dump(message, self._writer, pickle.HIGHEST_PROTOCOL)
        self._writer.flush()

    def iter_messages(self) -> Iterator[object]:
        """Yield the parent's messages until it shuts the workers down."""
        with suppress(EOFError, OSError):
            while True:
                yield pickle.load(self._reader)


type WorkerMain = Callable[[ParentConnection], None]
"""The function that a worker runs. Plain pickle must be able to serialize it."""


def run_worker(index: int, reader: BinaryIO, writer: BinaryIO) -> None:
    """Read the worker's main function from `reader`, and run it."""
    # Each line is then one write, so the lines of several workers do not interleave.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    main: WorkerMain = pickle.load(reader)
    main(ParentConnection(index, reader, writer))
