"""The backend protocol, and the registry of backends."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from opreg.device.arrays import Arrays
from opreg.infer.importing import resolve_function
from opreg.model.spec import OpSpec
from opreg.support.caches import invalidate_caches, register_invalidation_callback
from opreg.support.errors import BackendError
from opreg.support.messages import format_unknown_name
from opreg.support.plugins import find_plugins, load_plugin

type Kernel = Callable[..., Any]

REFERENCE = "numpy"
"""The name of the backend that runs references."""


class Backend:
    """A named set of kernels.

    Args:
        name: The name that `opreg.backend` and `op.kernel` take.
        arrays: The family of arrays that the kernels take. Inputs of that family select the
            backend, and other inputs are copied to and from it. With None, the kernels get the
            caller's arrays unconverted.
    """

    def __init__(self, name: str, arrays: Arrays | None = None) -> None:
        self.name = name
        self.arrays = arrays

    def unavailable(self) -> str | None:
        """Return why the backend cannot run on this machine, or None if it can."""
        return None

    def kernel(self, spec: OpSpec) -> Kernel | None:
        """Supply the kernel of an op that `op.kernel` has not given one.

        Args:
            spec: The op's definition.

        Returns:
            The kernel that the definition names for this backend, or None.

        Raises:
            DefinitionError: The named function cannot be imported.
        """
        function = spec.kernels.get(self.name)
        return resolve_function(function, spec) if function else None


class ArrayOwner(NamedTuple):
    """The backend that a type of array selects, and its family of arrays."""

    backend: Backend
    arrays: Arrays


_backends: dict[str, Backend] = {}
_installed_backends: dict[str, Backend] = {}
"""The plug-ins that have been loaded."""
_implicit_backends: dict[str, Backend] = {}
"""Backends that exist only because a kernel names them."""


def register_backend(backend: Backend) -> None:
    """Make `backend` selectable, replacing any earlier backend of its name.

    Args:
        backend: The backend.
    """
    _backends[backend.name] = backend
    invalidate_caches()


def get_registered_backends() -> dict[str, Backend]:
    """Return what `register_backend` was given, by name, without the reference backend."""
    return {name: backend for name, backend in _backends.items() if name != REFERENCE}


def declare_backend_name(name: str) -> None:
    """Make `name` selectable, as a backend without arrays unless it is also registered."""
    if name not in _implicit_backends:
        _implicit_backends[name] = Backend(name)


def get_backend_names() -> list[str]:
    """Return the names of the registered, installed and implicit backends."""
    return list({**_backends, **find_plugins("backends"), **_implicit_backends})


def find_backend(name: str) -> Backend:
    """Return the backend called `name`; raise BackendError if it is unknown or unavailable."""
    backend = _backends.get(name) or _installed_backends.get(name)
    if backend is None and name in find_plugins("backends"):
        backend = _installed_backends[name] = load_plugin("backends", name, BackendError)
    backend = backend or _implicit_backends.get(name)
    if backend is None:
        raise BackendError(format_unknown_name("backend", name, get_backend_names()))
    if (reason := backend.unavailable()) is not None:
        raise BackendError(f"backend {name!r} is not available: {reason}")
    return backend


def _iter_backends() -> Iterator[Backend]:
    """Yield the registered backends, and then load and yield the installed ones."""
    yield from list(_backends.values())
    for name in find_plugins("backends"):
        try:
            yield find_backend(name)
        except BackendError:
            continue  # The error is reported when the backend is selected by name.


@lru_cache(maxsize=256)
def find_array_owner(array_type: type) -> ArrayOwner | None:
    """Return the backend that arrays of `array_type` select, or None if no family accepts them."""
    for backend in _iter_backends():
        if backend.arrays is not None and backend.arrays.accepts(array_type):
            return ArrayOwner(backend, backend.arrays)
    return None


register_invalidation_callback(find_array_owner.cache_clear)
