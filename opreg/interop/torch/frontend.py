"""Turns a call of an op function into a call of a torch op.

Dynamo traces the functions here that are not marked `run_at_trace_time`; see
Note [op functions under Dynamo]. Meta, fake, batched and distributed tensors arrive eagerly.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._compile import _disable_dynamo  # Unlike torch.compiler.disable, it imports lazily.

from opreg.graph.scope import DEFAULT_SCOPE
from opreg.interop.torch.definitions import find_public_op, get_private_op
from opreg.interop.torch.dispatch import hide_from_dynamo
from opreg.interop.torch.forward_op import has_torch_kernel
from opreg.interop.torch.operands import Template, extract_operands, iter_leaves
from opreg.interop.torch.partitioning import has_dtensor, run_on_local_shards
from opreg.interop.torch.schema import get_integer_type
from opreg.interop.torch.tracing import (
    enter_backend,
    exit_backend,
    get_traced_scope,
    remove_internal_guards,
    specialize_floats,
)
from opreg.numerics.formatted import Formatted
from opreg.runtime.dynamo import run_at_trace_time
from opreg.runtime.inputs import MISSING
from opreg.runtime.operator import Operator, operators_by_key
from opreg.support.arguments import unpack_results

__all__ = ["dispatch_call", "enter_backend", "exit_backend", "trace_call"]


class _OutputsClasses:
    """Holds named tuple classes as attributes. Dynamo would read a dict only once for a trace."""


def trace_call(key: str, inputs: Sequence[object], attrs: Mapping[str, object]) -> object:
    """Call the torch op for the op function that has this `Operator.key`."""
    names = _prepare_trace(key, len(inputs), tuple(attrs))
    if names is None or not _has_plain_tensors([*inputs, *attrs.values()]):
        return _call_outside_graph(key, inputs, attrs)
    arguments = [*inputs, *[attrs.get(name, MISSING) for name in names[len(inputs) :]]]
    results = _call_torch_op(key, arguments)
    _finish_trace()
    return results


@hide_from_dynamo
def dispatch_call(operator: Operator[Any], arguments: Sequence[object]) -> object:
    """Call the torch op for the inputs and keywords in `arguments`."""
    if not has_dtensor(arguments):
        return _call_torch_op(operator.key, arguments)

    def run_op(local_arguments: Sequence[object]) -> Sequence[object]:
        return unpack_results(operator.spec.outputs, operator.call_with_arguments(*local_arguments))

    return operator.pack_outputs(run_on_local_shards(operator, run_op, arguments))


def _call_torch_op(key: str, arguments: Sequence[object]) -> object:
    operands: list[Any] = []
    template = ("tuple", *[extract_operands(argument, operands) for argument in arguments])
    is_on_cpu = all(
        item.device.type == "cpu" for item in operands if isinstance(item, torch.Tensor)
    )
    namespace, name, public_parameters, ref_indices, class_name = _select_op(
        key, template, is_on_cpu
    )
    op = getattr(getattr(torch.ops, namespace), name)
    if public_parameters is None:
        returned = op.default(*operands)
    else:
        input_count, keywords = public_parameters
        inputs = [None if item is MISSING else item for item in arguments[:input_count]]
        returned = op(*inputs, **{name: arguments[index] for index, name in keywords})
    remaining = [returned] if ref_indices.count(None) == 1 else list(returned or ())
    results = []
    for index in ref_indices:
        result = remaining.pop(0) if index is None else arguments[index]
        result = None if result is MISSING else result
        results.append(tuple(result) if isinstance(result, list) else result)
    if len(results) > 1:
        return tuple.__new__(getattr(_OutputsClasses, class_name), results)
    return results[0] if results else None


def _has_plain_tensors(arguments: Sequence[object]) -> bool:
    """Return whether there are torch tensors, and no NumPy arrays or formatted tensors."""
    items = []
    for argument in arguments:
        items += list(argument) if isinstance(argument, (list, tuple)) else [argument]
    if any(isinstance(item, (np.ndarray, Formatted)) for item in items):
        return False
    return any(isinstance(item, torch.Tensor) for item in items)


@_disable_dynamo
def _call_outside_graph(key: str, inputs: Sequence[object], attrs: Mapping[str, object]) -> object:
    return operators_by_key[key].call(*inputs, **attrs)


@run_at_trace_time
@hide_from_dynamo
def _prepare_trace(key: str, input_count: int, keywords: Sequence[str]) -> tuple[str, ...] | None:
    """Return the op function's parameter names, or None if no torch op can take this call."""
    operator = operators_by_key[key]
    # Dynamo guards on the function's code, which must therefore not change after this trace. It
    # also caches the parameters of the code that it has just seen.
    operator.compile_call()
    dynamo_functions = sys.modules.get("torch._dynamo.variables.functions")
    getattr(dynamo_functions, "_spec_cache", {}).pop(operator.call, None)
    operator.parameters.bind_arguments([None] * input_count, dict.fromkeys(keywords))
    specialize_floats("inputs", "attrs")
    if not operator.takes_only_tensors or get_traced_scope().recording is not None:
        return None
    return (*operator.signature.inputs, *operator.signature.keywords)


@run_at_trace_time
@hide_from_dynamo
def _finish_trace() -> None:
    remove_internal_guards()


@run_at_trace_time
@hide_from_dynamo
def _select_op(key: str, template: Template, is_on_cpu: bool) -> tuple[Any, ...]:
    """Select the torch op for the arguments that have `template`.

    Returns:
        The op's namespace and name; the result of `_match_public_schema`, or None if it takes the
        operands; for each output, the index of the input that it updates, or None; and the name of
        the class of several outputs in `_OutputsClasses`.
    """
    operator, scope = operators_by_key[key], get_traced_scope()
    spec, op = operator.spec, find_public_op(operator)
    public_parameters = None
    # On the CPU a public op falls back to the reference, which the op function does not.
    if op is not None and scope is DEFAULT_SCOPE and (not is_on_cpu or has_torch_kernel(operator)):
        public_parameters = _match_public_schema(operator, template)
    if public_parameters is None:
        op = get_private_op(operator, template, None if scope is DEFAULT_SCOPE else scope)
    ref_indices = tuple(map(spec.refs.get, range(len(spec.outputs))))
    class_name = f"outputs_{key.rpartition('#')[2]}"
    if len(spec.outputs) > 1 and not hasattr(_OutputsClasses, class_name):
        setattr(_OutputsClasses, class_name, operator.outputs_class)
    namespace, name = op._qualified_op_name.split("::")  # noqa: SLF001
    return namespace, name, public_parameters, ref_indices, class_name


def _match_public_schema(
    operator: Operator[Any], template: Template
) -> tuple[int, tuple[tuple[int, str], ...]] | None:
    """Return the input count and the index and name of each keyword to pass; None for a misfit."""
    spec, input_count = operator.spec, len(operator.spec.inputs)
    for port, argument in zip(spec.inputs, template[1:], strict=False):
        is_absent = port.kind == "optional" and argument in (("default",), ("constant", None))
        suffix = "[]" if port.kind == "dynamic" else ""
        expected = get_integer_type(spec, port) or f"Tensor{suffix}"
        if not is_absent and argument != ("operand", expected):
            return None
    keywords = []
    for index, (name, attr) in enumerate(operator.signature.keywords.items(), input_count):
        argument = template[1 + index]
        if not attr.required and argument in (("default",), ("constant", attr.default)):
            continue
        allowed = (torch.dtype,) if "dtype" in attr.type else (bool, str)
        for tag, *fields in iter_leaves(argument):
            is_allowed = tag == "constant" and (fields[0] is None or type(fields[0]) in allowed)
            if not is_allowed and (tag != "operand" or "dtype" in attr.type):
                return None
        keywords.append((index, name))
    return input_count, tuple(keywords)
