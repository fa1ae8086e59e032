"""The request to test one kernel of one op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from opreg.infer.importing import resolve_function
from opreg.runtime.operator import Operator
from opreg.support.errors import BackendError, CallError, DefinitionError, Location
from opreg.support.messages import format_unknown_name
from opreg.testing.cases.generation import list_dim_names
from opreg.testing.execution import CALLABLE_BACKEND
from opreg.testing.options import ConformOptions


def distribute_dims[Sizes](
    dims: Mapping[str, Sizes], operators: Sequence[Operator[Any]], target: str | None
) -> list[dict[str, Sizes]]:
    """Return for each op the `dims` that it has. Raise CallError for a dim that no op has."""
    if not dims or len(operators) == 1:  # The case generator checks the names.
        return [dict(dims) for _ in operators]
    names = [list_dim_names(op, target) if op.spec.is_plain else [] for op in operators]
    known_names = dict.fromkeys(chain(*names))
    for name in dims:
        if name not in known_names:
            raise CallError(format_unknown_name("dim", name, known_names))
    return [{name: dims[name] for name in dims if name in op_names} for op_names in names]


class KernelPath(NamedTuple):
    """A kernel that only the process which runs it imports."""

    import_path: str
    """The text "module:function", relative to the current directory."""


class ConformTask(NamedTuple):
    """An op, its kernel and the options."""

    operator: Operator[Any]
    kernel: str | Callable[..., object] | KernelPath
    options: ConformOptions
    definition_arguments: tuple[str, ...] = ()
    """The arguments with which `opreg conform` selected the op, for replay commands."""
    reload_operator: Callable[[], Operator[Any]] | None = None
    """Reads the op again in a worker. Without it, the op and the registries are serialized."""

    @property
    def label(self) -> str:
        """The name of the backend or function."""
        if isinstance(self.kernel, KernelPath):
            return self.kernel.import_path.rpartition(":")[2]
        if isinstance(self.kernel, str):
            return self.kernel
        return getattr(self.kernel, "__name__", CALLABLE_BACKEND)

    def load_kernel(self) -> str | Callable[..., object]:
        """Return the backend's name or the function. Raise BackendError if an import fails."""
        if not isinstance(self.kernel, KernelPath):
            return self.kernel
        spec = replace(self.operator.spec, location=Location("--kernel"))
        try:
            return resolve_function(self.kernel.import_path, spec)
        except DefinitionError as error:
            raise BackendError(str(error)) from error
