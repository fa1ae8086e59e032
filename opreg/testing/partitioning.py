"""Tests an op's `splits` and `sums` against its reference, on inputs that are cut in two."""

from collections.abc import Hashable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opreg.device.tensors import get_named_tensors
from opreg.graph.nodes import Node
from opreg.ir.graph import trace
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.numerics.cast import cast
from opreg.numerics.storage import NDArray
from opreg.runtime.operator import Operator
from opreg.sharding.rules import Loop, ShardingRule, has_sharding_rule
from opreg.support.arguments import flatten_argument, flatten_arguments, unflatten_arguments
from opreg.support.errors import CallError, OpregError
from opreg.testing.cases.records import Call, Case, HostTensor
from opreg.testing.comparison import Comparator
from opreg.testing.context import CheckContext
from opreg.testing.execution import CheckError
from opreg.testing.float64_reference import Float64Reference

SHARDING_CHECK = "sharding"
_MAX_ELEMENTS = 50_000
_CHECKS_PER_SIGNATURE = {"quick": 1, "standard": 2, "exhaustive": 2}
_pass_counts: WeakKeyDictionary[object, dict[Hashable, int]] = WeakKeyDictionary()
"""For each run, by its comparator, how many cases of each signature have passed."""


def check_sharding_rule(context: CheckContext, case: Case, _: dict[str, HostTensor]) -> None:
    """Raise CheckError if `partition` could cut this call into shards that give another result."""
    spec, tensors = context.operator.spec, flatten_arguments(case.call.inputs)
    if not (spec.splits or spec.sums) or SHARDING_CHECK in context.options.exclude:
        return
    sizes = [np.prod(tensor.shape) for tensor in tensors]
    is_generic = case.scenario.values in ("normal", "positive mean")
    if not is_generic or not 1 < max(sizes, default=0) <= _MAX_ELEMENTS:
        return
    counts, signature = _pass_counts.setdefault(context.comparator, {}), _get_signature(case.call)
    if counts.get(signature, 0) >= _CHECKS_PER_SIGNATURE[context.options.level]:
        return
    if has_sharding_rule(node := trace_call(context.operator, case.call)):
        rule = ShardingRule(node)
        for loop in rule.loops:
            if offset := _find_cut_offset(rule, loop):
                _check_loop(context, case, loop, offset)
    counts[signature] = counts.get(signature, 0) + 1


def _get_signature(call: Call) -> Hashable:
    """Return what decides which dims can be cut, and which path the reference takes."""
    return repr(call.attrs), tuple(
        tuple(
            (DTYPES[get_dtype_name(tensor.dtype)].kind, *(size > 1 for size in tensor.shape))
            for tensor in flatten_argument(argument)
        )
        for argument in call.inputs
    )


def trace_call(operator: Operator[Any], call: Call) -> Node:
    """Return the node of a graph that makes `call`."""
    is_traced = [not port.values for port in operator.spec.inputs]
    traced = [argument for argument, flag in zip(call.inputs, is_traced, strict=True) if flag]

    def call_op(*values: object) -> object:
        arguments = iter(unflatten_arguments(traced, values))
        pairs = zip(call.inputs, is_traced, strict=True)
        return operator.call(*(next(arguments) if flag else x for x, flag in pairs), **call.attrs)

    nodes = trace(call_op, *flatten_arguments(traced)).nodes
    return next(node for node in nodes if node.spec is operator.spec)


def _find_cut_offset(rule: ShardingRule, loop: Loop) -> int | None:
    """Return the size of the first of two shards that the rules allow; unequal ones if possible."""
    size = loop.size or 0
    offsets = [size // 3, size // 2, *(2**power for power in range(size.bit_length()))]
    for offset in dict.fromkeys(offsets):
        if 0 < offset < size and rule.allows_shards({loop: frozenset([offset, size - offset])}):
            return offset
    return None


def _cut_inputs(call: Call, loop: Loop, part: slice) -> list[object]:
    tensors = flatten_arguments(call.inputs)
    for index, axis in loop.operands:
        tensors[index] = tensors[index][(slice(None),) * axis + (part,)]
    for index in loop.addends if part.start else ():
        tensors[index] = np.zeros_like(tensors[index])
    return unflatten_arguments(call.inputs, tensors)


def _check_loop(context: CheckContext, case: Case, loop: Loop, offset: int) -> None:
    operator, call = context.operator, case.call
    index, axis = loop.operands[0]
    input_name = list(get_named_tensors(operator.spec.inputs, call.inputs))[index]
    key = "sums" if loop.summed_results else "splits"
    prefix = f"the op's {key!r} is wrong: with dim {axis} of {input_name!r} cut at {offset}"
    dtypes = {output.name: output.dtype for output in case.expected}
    make_reference = partial(Float64Reference, attrs=call.attrs, target=context.options.target)
    try:
        shards = [
            make_reference(
                operator, _cut_inputs(call, loop, part), output_dtypes=dtypes
            ).compute_outputs()
            for part in (slice(0, offset), slice(offset, None))
        ]
    except CallError:
        return  # A partitioned run would raise too, and give no wrong values.
    except (OpregError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise CheckError(SHARDING_CHECK, f"{prefix}, the reference raised {error!r}") from None
    axes, comparator = dict(loop.results), Comparator("default", {}, [])
    for index, expected in enumerate(case.expected):
        parts = [shard[expected.name] for shard in shards]
        combined = _combine_shards(parts, axes.get(index), expected.dtype)
        if failure := comparator.compare_output(expected, combined).failure:
            verb = "concatenated" if index in axes else "summed"
            message = f"{prefix}, the reference's {verb} results differ from its own; {failure}"
            raise CheckError(SHARDING_CHECK, message)


def _combine_shards(parts: list[NDArray], axis: int | None, dtype: str) -> NDArray:
    combined = np.asarray(parts[0] + parts[1]) if axis is None else np.concatenate(parts, axis)
    return combined if dtype == "string" else cast(combined, dtype)
