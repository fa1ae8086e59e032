"""Serializes the result of a rank for the other processes."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from opreg.process.serialization import format_error, serialize_value
from opreg.support.errors import CommError


@contextmanager
def _translate_errors(rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CommError(
            f"the result of rank {rank} cannot be sent to another process: {format_error(error)}"
        ) from error


def serialize_result(rank: int, result: object) -> bytes:
    """Pickle the result of `rank`. Raise CommError if it cannot be pickled."""
    with _translate_errors(rank):
        return serialize_value(result)


def deserialize_result(rank: int, payload: object) -> object:
    """Unpickle the result of `rank`. Raise CommError if that fails."""
    assert isinstance(payload, bytes)
    with _translate_errors(rank):
        return pickle.loads(payload)
