"""Ops as ONNX schemas, and traced graphs as ONNX models. onnx is imported on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from opreg.support.errors import BackendError

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    from opreg.ir.graph import Graph
    from opreg.runtime.operator import Op


def _require_onnx() -> None:
    if not find_spec("onnx"):
        raise BackendError("onnx is not installed; install opreg with the extra 'onnx'")


def to_onnx(op: Op[..., Any], domain: str | None = None) -> type[OpRun]:
    """Register the schema of an op with onnx. It infers types and shapes by the op's rules.

    Args:
        op: The op function.
        domain: The ONNX domain; by default the op's dialect.

    Returns:
        The class that runs the op in `onnx.reference`.

    Raises:
        BackendError: onnx is not installed, ONNX cannot express the op, or the domain is reserved
            or has another package's schema of this name.
    """
    _require_onnx()
    from opreg.interop.onnx.registry import register_op

    return register_op(op.operator, op.spec.dialect if domain is None else domain)


def export_onnx(
    graph: Graph,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    domains: Mapping[str, str] | None = None,
) -> ModelProto:
    """Convert a traced graph to an ONNX model, and register its ops.

    Args:
        graph: The result of `opreg.trace`.
        input_names: A name for each input; by default "input_0" and so on.
        output_names: A name for each output; by default "output_0" and so on.
        domains: The ONNX domain of each dialect whose domain is not its name.

    Returns:
        A model in which every value has a type. After the graph's own outputs come the inputs that
        it updates, and the unused results of ops that have an effect.

    Raises:
        CallError: `graph` is not a graph, or the names are not distinct or not one per value.
        BackendError: onnx is not installed, or ONNX cannot express an op, type or attr.
    """
    _require_onnx()
    from opreg.interop.onnx.export import Exporter

    return Exporter(graph, input_names, output_names, domains or {}).build_model()


def onnx_evaluator(model: ModelProto, **options: Any) -> ReferenceEvaluator:
    """Create an evaluator that also runs the ops that are registered or that `opreg.get` finds.

    Args:
        model: The ONNX model.
        **options: Further arguments of `onnx.reference.ReferenceEvaluator`.

    Returns:
        The `ReferenceEvaluator`.

    Raises:
        BackendError: onnx is not installed, or ONNX cannot express an op that the model names.
    """
    _require_onnx()
    from onnx.reference import ReferenceEvaluator

    from opreg.interop.onnx.registry import get_runner_classes

    new_ops = [*options.pop("new_ops", ()), *get_runner_classes(model.graph)]
    return ReferenceEvaluator(model, new_ops=new_ops, **options)
