"""Copies to a worker process the state of opreg that a thread would share."""

from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import NamedTuple, NoReturn, Self

from opreg.device.backend import (
    Backend,
    Kernel,
    declare_backend_name,
    get_backend_names,
    get_registered_backends,
    register_backend,
)
from opreg.graph.scope import current_scope
from opreg.process.serialization import (
    DeferredValue,
    ImportPath,
    find_import_path,
    install_kernels,
    share_operator_copies,
)
from opreg.runtime import registry
from opreg.runtime.backend import backend
from opreg.support.errors import BackendError
from opreg.support.plugins import find_plugins


class RuntimeState(NamedTuple):
    """A snapshot of the registries and the `opreg.backend` scope, which plain pickle can send.

    An entry that cannot be serialized raises BackendError when the worker uses it.
    """

    backend_names: list[str]
    backends: dict[str, DeferredValue]
    dialects: list[DeferredValue]
    ops: dict[str, DeferredValue]
    kernels: dict[tuple[ImportPath, str], DeferredValue]
    """The kernels that were added to importable ops, by op and backend name."""
    backwards: dict[ImportPath, DeferredValue]
    """The functions that `op.backward` added to importable ops."""
    selected_backend: str | None
    target: str | None
    fallback: tuple[str, ...]

    @classmethod
    def from_current_process(cls) -> Self:
        defer, scope = DeferredValue.from_value, current_scope()
        installed, defined = registry.load_all_installed_ops(), dict(registry.get_defined_ops())
        dialects = registry.get_defined_dialects().values()
        operators = {*installed.values(), *defined.values()}
        return cls(
            get_backend_names(),
            {name: defer(registered) for name, registered in get_registered_backends().items()},
            [
                defer(dialect)
                for dialect in dialects
                if dialect.name not in find_plugins("dialects")
            ],
            {name: defer(operator) for name, operator in defined.items()},
            {
                (path, name): defer(kernel)
                for operator in operators
                if operator.kernels and (path := find_import_path(operator))
                for name, kernel in operator.kernels.items()
            },
            {
                path: defer(operator.registered_backward)
                for operator in operators
                if operator.registered_backward and (path := find_import_path(operator))
            },
            scope.backend,
            scope.target,
            scope.fallback,
        )

    def restore_registries(self) -> None:
        """Register the backends, dialects, ops and kernels in this process, which is a worker."""
        share_operator_copies()
        for name in self.backend_names:
            declare_backend_name(name)
        for name, deferred in self.backends.items():
            try:
                register_backend(deferred.load_value("it"))
            except BackendError as error:
                register_backend(_UnavailableBackend(name, str(error)))
        for deferred in self.dialects:
            with suppress(BackendError):  # Using the dialect then reports it as unknown.
                registry.register_dialect(deferred.load_value("a dialect"))
        for name, deferred in self.ops.items():
            registry.register_lazy_operator(name, partial(deferred.load_value, f"op {name}"))
        for (path, name), deferred in self.kernels.items():
            kernel = _load_function(deferred, f"the {name!r} kernel")
            with suppress(Exception):  # Using the op then fails in the same import.
                install_kernels(path.import_operator(), {name: kernel})
        for path, deferred in self.backwards.items():
            with suppress(Exception):
                path.import_operator().backward(_load_function(deferred, "the backward"))

    def enter_backend_scope(self) -> AbstractContextManager[None]:
        """Return a context manager for the `opreg.backend` scope of the snapshot."""
        return backend(self.selected_backend, target=self.target, fallback=self.fallback)


class _UnavailableBackend(Backend):
    """Holds the name of a backend that could not be sent, so that no other one runs instead."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name)
        self._reason = reason

    def unavailable(self) -> str:
        return self._reason


def _load_function(deferred: DeferredValue, description: str) -> Kernel:
    """Return the function or, if it could not be sent, one that raises the reason."""
    try:
        function: Kernel = deferred.load_value(description)
    except BackendError as error:
        return partial(_raise_backend_error, str(error))
    return function


def _raise_backend_error(message: str, /, *inputs: object, **attrs: object) -> NoReturn:
    raise BackendError(message)
