"""The context-local state of a call: the selected backend, and the block being traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opreg.graph.values import Block


class Scope:
    """What the enclosing `opreg.backend` blocks and traces have set. Treat it as immutable.

    Scopes are compared by identity; see Note [plan cache keys].
    """

    __slots__ = ("backend", "fallback", "recording", "target")

    def __init__(
        self,
        backend: str | None,
        target: str | None,
        fallback: tuple[str, ...],
        recording: "Block | None",
    ) -> None:
        self.backend = backend
        self.target = target
        self.fallback = fallback
        self.recording = recording

    def with_recording(self, recording: "Block | None") -> "Scope":
        """Return this scope with calls traced into `recording`, or run eagerly if it is None."""
        if recording is None:
            return _intern_scope(self.backend, self.target, self.fallback, None)
        return Scope(self.backend, self.target, self.fallback, recording)


_intern_scope = lru_cache(maxsize=256)(Scope)

DEFAULT_SCOPE = _intern_scope(None, None, (), None)

_scope = ContextVar("opreg_scope", default=DEFAULT_SCOPE)
current_scope = _scope.get


@contextmanager
def enter_scope(scope: Scope) -> Iterator[None]:
    """Make `scope` the current scope for a `with` block."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
