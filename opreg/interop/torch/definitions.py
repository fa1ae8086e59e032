"""Defines torch ops: public ones for `to_torch`, and private ones for calls of op functions.

A private op serves the calls that have one template, so it takes whatever the op function takes:
numbers for tensors, tensors for attrs, or any member of a union. Its name ends in a digest of all
that a traced graph depends on, because torch's disk caches know an op only by name.
"""

import hashlib
import inspect
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import torch

from opreg.graph.scope import Scope
from opreg.interop.torch.dispatch import LIBRARY
from opreg.interop.torch.forward_op import Convention, TorchDefinition
from opreg.interop.torch.operands import (
    Template,
    compile_template,
    extract_operands,
    format_template,
    iter_leaves,
)
from opreg.interop.torch.schema import format_returns, make_overloads
from opreg.model.names import make_unique_name, to_python_name
from opreg.runtime.inputs import MISSING
from opreg.runtime.operator import Operator


class _PublicOp(NamedTuple):
    operator: Operator[Any]
    library: Any
    """torch removes the op when this is destroyed."""
    packet: Any


_public_ops: dict[str, _PublicOp] = {}
_replaced_libraries: list[Any] = []
"""Kept alive, because a library's finalizer would remove its successor's op from `torch.ops`."""
_private_ops: dict[Hashable, Any] = {}
_name_counts: Counter[str] = Counter()
_lock = threading.RLock()


def define_public_op(operator: Operator[Any], namespace: str) -> Any:
    """Implement `to_torch`. This replaces an op that it defined under the same name.

    Raises:
        ValueError: torch cannot express the op, or has another op of its name.
    """
    qualified_name = f"{namespace}::{operator.name}"
    conventions = _make_public_conventions(operator)
    with _lock:
        if earlier := _public_ops.get(qualified_name):
            if earlier.operator is operator:
                return earlier.packet
            _replaced_libraries.append(_public_ops.pop(qualified_name).library)
            earlier.library._destroy()  # noqa: SLF001
        elif hasattr(getattr(torch.ops, namespace), operator.name):
            raise ValueError(f"torch already has an op {qualified_name}; pass another namespace")
        library = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
        definition = _make_definition(operator, conventions, qualified_name, None, True)
        packet = definition.register_op(library, operator.name)
        _public_ops[qualified_name] = _PublicOp(operator, library, packet)
    return packet


def find_public_op(operator: Operator[Any]) -> Any:
    """Return the torch op that `to_torch` first made of `operator`, or None."""
    return next((item.packet for item in _public_ops.values() if item.operator is operator), None)


def _make_public_conventions(operator: Operator[Any]) -> list[Convention]:
    spec, signature = operator.spec, operator.signature

    def make_schema(index: int, is_functional: bool) -> str:
        return make_overloads(spec, signature, is_functional)[index].schema

    def get_arguments(*inputs: object, **attrs: object) -> list[object]:
        arguments = [*inputs, *[None] * (len(spec.inputs) - len(inputs))]
        for name, attr in signature.keywords.items():
            value = attrs.get(name, MISSING)
            # A schema has None in place of a default that has no literal.
            arguments.append(MISSING if value is None and "None" not in attr.kinds else value)
        return arguments

    return [
        Convention(overload.name, partial(make_schema, index), get_arguments)
        for index, overload in enumerate(make_overloads(spec, signature))
    ]


def get_private_op(operator: Operator[Any], template: Template, scope: Scope | None) -> Any:
    """Return the op whose operands and `template` make the inputs and then the keywords."""
    spec, text = operator.spec, format_template(template)
    if packet := _private_ops.get((operator, text, scope, operator.get_backward())):
        return packet

    def make_schema(is_functional: bool) -> str:
        parameters: dict[str, str] = {}
        names = [*operator.signature.inputs, *operator.signature.keywords]
        for index, (name, argument) in enumerate(zip(names, template[1:], strict=True)):
            for schema_type in (leaf[1] for leaf in iter_leaves(argument) if leaf[0] == "operand"):
                if index in spec.refs.values() and not is_functional:
                    schema_type = schema_type.replace("Tensor", f"Tensor(a{index}!)")
                parameters[make_unique_name(name, parameters)] = schema_type
        declarations = ", ".join(f"{type_} {name}" for name, type_ in parameters.items())
        return f"({declarations}) -> {format_returns(spec, is_functional)}"

    # The backward op may be loaded from a cache, and must then find these defaults by their text.
    format_template(extract_operands(list(operator.parameters.defaults.values()), []))
    filled = [
        ("constant", default) if argument == ("default",) and default is not MISSING else argument
        for argument, default in zip(
            template[1:], operator.parameters.defaults.values(), strict=True
        )
    ]
    convention = Convention("", make_schema, compile_template(format_template(("tuple", *filled))))
    return _get_private_packet(operator, [convention], text, False, scope)


def _make_definition(
    operator: Operator[Any],
    conventions: Sequence[Convention],
    variant: str,
    scope: Scope | None,
    is_public: bool,
) -> TorchDefinition:
    pin_scope = partial(_get_private_packet, operator, conventions, variant, is_public)
    return TorchDefinition(operator, conventions, scope, is_public, pin_scope)


def _get_private_packet(
    operator: Operator[Any],
    conventions: Sequence[Convention],
    variant: str,
    is_public: bool,
    scope: Scope | None,
) -> Any:
    """Return the private op that `variant`, a text that identifies `conventions`, stands for."""
    key = (operator, variant, scope, operator.get_backward())
    with _lock:
        if key not in _private_ops:
            prefix = f"{to_python_name(operator.spec.dialect)}_{operator.name}"
            name = f"{prefix}_{_compute_digest(operator, variant, scope)}"
            _name_counts[name] += 1  # An op that is defined again may have other kernels.
            name += f"_{_name_counts[name]}" * (_name_counts[name] > 1)
            definition = _make_definition(operator, conventions, variant, scope, is_public)
            _private_ops[key] = definition.register_op(LIBRARY, name)
        return _private_ops[key]


def _compute_digest(operator: Operator[Any], variant: str, scope: Scope | None) -> str:
    spec, backward = operator.spec, operator.get_backward()
    parts = [variant, *(getattr(spec, field.name) for field in fields(spec) if field.compare)]
    if scope is not None:
        parts += [scope.backend, scope.target, scope.fallback]
    if backward is not None:
        parts += [
            *inspect.signature(backward.function).parameters,
            sorted(backward.non_differentiable),
        ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
