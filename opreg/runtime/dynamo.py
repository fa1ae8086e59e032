"""The entry points through which op functions reach torch's dispatcher. They import no torch.

Note [op functions under Dynamo]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Dynamo, the tracer of torch.compile, interprets an op function's bytecode, and can trace neither
its caches nor its kernel. So the function must notice Dynamo first, at no cost to an eager call and
whether or not torch has been imported. `get_call_scope` does that: it is a `functools.partial`,
whose call runs the wrapped function in C, whereas Dynamo inlines its `func` attribute. The subclass
overrides that attribute to return COMPILER_SCOPE. The op function then calls `call_from_compiler`,
which puts one torch op in the graph.

Dynamo does not trace a function that is marked with `run_at_trace_time`. It calls it once, with
constant arguments, and takes the result, which must be a literal, as a constant.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from opreg.graph.scope import Scope, current_scope

COMPILER_SCOPE = Scope(None, None, (), recording=True)  # type: ignore[arg-type]
"""Counts as recording, so that an eager call needs no further test for it."""


def _get_compiler_scope() -> Scope:
    return COMPILER_SCOPE


class _ScopeGetter(partial[Scope]):
    func = staticmethod(_get_compiler_scope)


get_call_scope = _ScopeGetter(current_scope)
"""Returns the current scope, or COMPILER_SCOPE if Dynamo traces the call."""


def run_at_trace_time[Function: Callable[..., object]](function: Function) -> Function:
    """Do what `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]  # noqa: SLF001
    return function


_frontend: Any = None


@run_at_trace_time
def _import_frontend() -> None:
    global _frontend
    _frontend = _frontend or import_module("opreg.interop.torch.frontend")


def load_torch_frontend() -> Any:
    """Return `opreg.interop.torch.frontend`, which needs torch and is built on this package."""
    _import_frontend()
    return _frontend  # Dynamo can guard on a global, but not on a module that a call returns.


def call_from_compiler(key: str, inputs: Sequence[object], attrs: Mapping[str, object]) -> object:
    """Trace a call of the op that has this `Operator.key`."""
    return load_torch_frontend().trace_call(key, inputs, attrs)
