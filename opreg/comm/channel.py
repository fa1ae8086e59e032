"""The interface between the collectives and an engine, and the serialized form of an array."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opreg.model.dtypes import get_dtype_name
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.errors import CallError
from opreg.support.messages import join_words

type Ranks = tuple[int, ...]

# Note [messages are plain tuples]: a named tuple costs several times as much to build and pickle,
# and a small collective consists of little else.
type SerializedArray = tuple[str, tuple[int, ...], Any]
"""A dtype name, a shape, and a copy of the elements, or None if they follow in a transfer."""

type ReplyFunction[Payload, Reply] = Callable[[list[Payload]], Sequence[Reply]]
"""Maps the payloads, one per rank in `members`, to the replies in the same order."""


class Channel(abc.ABC):
    """One rank's connection to the others. A blocking method raises CommError on any failure.

    Each collective runs inside `with channel`. An exception that interrupts it fails the job,
    because the other members would wait for the rest of the collective.
    """

    rank: int
    timeout: float
    failure: str | None
    """The reason why the job has failed, once this rank knows it."""

    @abc.abstractmethod
    def __enter__(self) -> None: ...

    @abc.abstractmethod
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...

    @abc.abstractmethod
    def run_rendezvous[Payload, Reply](
        self,
        members: Ranks,
        call: str,
        payload: Payload,
        make_replies: ReplyFunction[Payload, Reply],
        timeout: float,
    ) -> Reply:
        """Wait until all `members` have made the same `call`, and return this rank's reply.

        One member runs `make_replies`. Payloads and replies may be shared, and must not be mutated.
        """

    @abc.abstractmethod
    def transfer_arrays(
        self, call: str, sends: Mapping[int, NDArray], receives: Mapping[int, NDArray]
    ) -> None:
        """Send and receive large arrays, by peer rank, whose sizes a rendezvous has established."""

    @abc.abstractmethod
    def send_payload(self, destination: int, payload: object) -> None:
        """Send `payload` to one rank without blocking."""

    @abc.abstractmethod
    def receive_payload(self, sources: Ranks, call: str) -> tuple[int, Any]:
        """Wait for the oldest payload from any of `sources`, and return its sender and it."""

    @abc.abstractmethod
    def get_device_group(self, members: Ranks, device: object) -> Any:
        """Return the engine's process group for tensors on `device`, or None to use the host."""


@lru_cache(maxsize=256)
def get_cached_dtype_name(dtype: np.dtype[np.generic]) -> str:
    """Return opreg's name for `dtype`, or raise CallError."""
    try:
        return get_dtype_name(dtype)
    except ValueError as error:
        raise CallError(str(error)) from None


get_storage_dtype = lru_cache(maxsize=None)(numpy_dtype)


def serialize_array(array: NDArray, with_elements: bool = True) -> SerializedArray:
    """Serialize `array`. The elements of a string array or an empty one are always included."""
    dtype = get_cached_dtype_name(array.dtype)
    if dtype == "string":  # Its bytes are pointers.
        return dtype, array.shape, array.ravel().tolist()
    return dtype, array.shape, array.tobytes() if with_elements or not array.size else None


def deserialize_array(serialized: SerializedArray) -> NDArray:
    """Return the array, which may be a read-only view of `serialized`."""
    dtype, shape, elements = serialized
    if dtype == "string":
        return np.array(elements, get_storage_dtype(dtype)).reshape(shape)
    return np.ndarray(shape, get_storage_dtype(dtype), elements)


def format_ranks(ranks: Iterable[int]) -> str:
    """Format ranks for a message, as in "ranks 0, 2 and 3". A long list is truncated."""
    ordered = sorted(ranks)
    shown: list[object] = (
        [*ordered[:8], f"{len(ordered) - 8} more"] if len(ordered) > 9 else [*ordered]
    )
    return f"rank{'s' * (len(ordered) > 1)} {join_words(shown, 'and')}"
