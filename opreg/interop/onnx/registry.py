"""Registers ops with onnx, and keeps their classes for `onnx.reference`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from onnx import GraphProto, NodeProto, defs

# This imports onnx.reference, which would fail once two domains have an op of one name.
from opreg.interop.onnx.nodes import OpRunner, infer_node_types
from opreg.interop.onnx.schema import DOMAIN_VERSION, make_schema
from opreg.interop.onnx.signature import OnnxSignature
from opreg.runtime.operator import Operator
from opreg.runtime.registry import get
from opreg.support.errors import BackendError, DefinitionError

_runner_classes: dict[tuple[str, str], type[OpRunner]] = {}


def _is_reserved_domain(domain: str) -> bool:
    return not domain or f"{domain}.".startswith("ai.onnx.")


def register_op(operator: Operator[Any], domain: str) -> type[OpRunner]:
    """Register an op, replacing any that opreg registered under its name in `domain`."""
    name = operator.spec.name
    earlier = _runner_classes.get((domain, name))
    if earlier is not None and earlier.operator is operator:
        return earlier
    if _is_reserved_domain(domain):
        raise BackendError(f"{name}: the domain {domain!r} is ONNX's own; use one such as com.acme")
    if earlier is None and defs.has(name, domain):
        raise BackendError(f"{name}: ONNX has another schema of this name in domain {domain!r}")
    try:
        onnx_signature = OnnxSignature(operator.spec)
    except ValueError as error:
        raise BackendError(f"{name}: {error}") from None
    schema = make_schema(onnx_signature, domain)
    schema.set_type_and_shape_inference_function(
        partial(infer_node_types, operator, onnx_signature)
    )
    if earlier is not None:
        defs.deregister_schema(name, DOMAIN_VERSION, domain)
    defs.register_schema(schema)
    members = {
        "op_domain": domain,
        "op_schema": schema,
        "operator": operator,
        "onnx_signature": onnx_signature,
    }
    runner_class = _runner_classes[domain, name] = type(name, (OpRunner,), members)
    return runner_class


def get_runner_classes(graph: GraphProto) -> list[type[OpRunner]]:
    """Register the ops of `graph` whose domain is a dialect, and return every op's class."""
    used_ops = {(node.domain, node.op_type) for node in _iter_nodes(graph)}
    for domain, name in used_ops - _runner_classes.keys():
        if not _is_reserved_domain(domain):
            with suppress(DefinitionError):  # It may be a function, or another package's op.
                register_op(get(f"{domain}.{name}").operator, domain)
    return list(_runner_classes.values())


def _iter_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _iter_nodes(subgraph)
