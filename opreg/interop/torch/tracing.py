"""Makes the backend selection part of what Dynamo compiles.

Note [compiled scopes]
~~~~~~~~~~~~~~~~~~~~~~
A compiled graph cannot rely on the scope in which it runs: its backward pass runs outside the
`opreg.backend` block, and a CUDA graph replays without Python. So Dynamo guards on the current
scope, and a call that it traces under a selection goes to a torch op that is pinned to that scope.
The pinned op has another name, which also keeps torch's disk caches apart.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from opreg.graph.scope import DEFAULT_SCOPE, Scope, current_scope
from opreg.runtime.backend import make_scope
from opreg.runtime.dynamo import run_at_trace_time

_INTERNAL_SOURCES = ("G['__import_opreg_dot_interop_dot_", "G['__import_opreg_dot_runtime_dot_")

_scope_stacks: WeakKeyDictionary[Any, list[Scope]] = WeakKeyDictionary()
"""For each trace, the caller's scope and then those of the traced `opreg.backend` blocks."""

_guarded_scopes: set[Scope] = set()
"""Keeps alive the scopes whose id a guard compares."""


def _find_translator() -> Any:
    """Return Dynamo's state for the frame that it is tracing, or None."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return None if module is None else getattr(module.tls, "current_tx", None)


def _get_scope_stack() -> list[Scope]:
    if (translator := _find_translator()) is None:
        return [current_scope()]
    if translator not in _scope_stacks:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

        getter = AttrSource(translator.import_source("opreg.graph.scope"), "current_scope")
        install_guard(CallFunctionNoArgsSource(getter).make_guard(GuardBuilder.ID_MATCH))
        _guarded_scopes.add(current_scope())
        _scope_stacks[translator] = [current_scope()]
    return _scope_stacks[translator]


def get_traced_scope() -> Scope:
    """Return the scope of the call that Dynamo is tracing, or else the current one."""
    return _get_scope_stack()[-1]


@run_at_trace_time
def enter_backend(name: str | None, target: str | None, fallback: bool | Sequence[str]) -> None:
    """Start a traced `opreg.backend` block."""
    stack = _get_scope_stack()
    stack.append(make_scope(stack[-1], name, target, fallback))


@run_at_trace_time
def exit_backend() -> None:
    """End the innermost traced `opreg.backend` block."""
    _get_scope_stack().pop()


def specialize_floats(*local_names: str) -> None:
    """Make constants of the floats in these locals of the function that Dynamo is tracing.

    With `dynamic=True` they would become symbols. A torch op takes no symbolic float, so torch
    would find that out in the backend, and compile everything a second time.
    """
    if (translator := _find_translator()) is not None:
        from torch._dynamo.variables import LazyVariableTracker

        variables = translator.output.current_tx.symbolic_locals
        with torch._dynamo.config.patch(specialize_float=True):  # noqa: SLF001
            LazyVariableTracker.realize_all([variables.get(name) for name in local_names])


def remove_internal_guards() -> None:
    """Remove Dynamo's guards on the globals of the opreg modules that it has traced through.

    These never change, and checking them would take longer than a call of the op.
    """
    if (translator := _find_translator()) is not None:
        guards = translator.output.guards.inner
        for guard in [guard for guard in guards if guard.name.startswith(_INTERNAL_SOURCES)]:
            guards.discard(guard)


def is_outermost_call(overload: Any) -> bool:
    """Return whether Dynamo is evaluating a node that calls `overload` itself."""
    node = None if _find_translator() is None else torch._dynamo.utils.get_current_node()  # noqa: SLF001
    return node is not None and node.target in (overload, overload.overloadpacket)


def pin_current_node(packet_name: str, pin_scope: Callable[[Scope], Any]) -> Scope:
    """Pin the call of an op that Dynamo is evaluating on fake tensors, and return its scope.

    This covers code that calls `torch.ops` itself. A selection of only a target or a fallback
    keeps the op, as backends such as torchair recognise it by name.
    """
    if _find_translator() is None or (node := torch._dynamo.utils.get_current_node()) is None:  # noqa: SLF001
        return current_scope()
    scope, packet = get_traced_scope(), getattr(node.target, "overloadpacket", node.target)
    is_selected = scope.backend is not None or scope is not current_scope()
    if (
        is_selected
        and scope is not DEFAULT_SCOPE
        and getattr(packet, "_qualified_op_name", None) == packet_name
    ):
        pinned = pin_scope(scope)
        overload_name = "" if packet is node.target else vars(node.target)["_overloadname"]
        node.target = getattr(pinned, overload_name) if overload_name else pinned
    return scope
