"""Selects the backend for the op calls in a `with` block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opreg.device.backend import REFERENCE, find_backend
from opreg.graph.scope import Scope, current_scope, enter_scope
from opreg.runtime.dynamo import COMPILER_SCOPE, get_call_scope, load_torch_frontend


@contextmanager
def backend(
    name: str | None = None, *, target: str | None = None, fallback: bool | Sequence[str] = False
) -> Iterator[None]:
    """Run the ops in a `with` block on one backend, whatever the family of their arrays.

    The selection also holds in threads that the block starts, and in tasks that it submits to a
    `ThreadPoolExecutor`.

    Args:
        name: The backend. None keeps the enclosing block's.
        target: A chip whose limits the calls must also meet. None keeps the enclosing block's.
        fallback: Backends to try in order for an op that has no kernel on `name`. True stands for
            the reference. Without it, calling such an op raises UnsupportedError.

    Raises:
        BackendError: `name` or a fallback is unknown or not available on this machine.
    """
    if get_call_scope() is COMPILER_SCOPE:  # See Note [op functions under Dynamo].
        frontend = load_torch_frontend()
        frontend.enter_backend(name, target, fallback)
        try:
            yield
        finally:
            frontend.exit_backend()
        return
    # Deferred, because concurrent.futures imports logging, which would slow down start-up.
    from opreg.runtime.threads import install_scope_propagation

    scope = make_scope(current_scope(), name, target, fallback)
    install_scope_propagation()
    with enter_scope(scope):
        yield


def make_scope(
    outer: Scope, name: str | None, target: str | None, fallback: bool | Sequence[str]
) -> Scope:
    """Return the scope of a `backend` block inside `outer`."""
    if isinstance(fallback, bool):
        fallback = (REFERENCE,) if fallback else outer.fallback if name is None else ()
    fallback_names = (fallback,) if isinstance(fallback, str) else tuple(fallback)
    for backend_name in fallback_names if name is None else (name, *fallback_names):
        find_backend(backend_name)
    scope = Scope(name or outer.backend, target or outer.target, fallback_names, None)
    return scope.with_recording(outer.recording)
