"""Constant folding, through an op's fold interface or else its reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

from opreg.device.backend import REFERENCE
from opreg.device.tensors import get_array_family, get_tensor_type
from opreg.graph.builtin_ops import FOLD_INTERFACE
from opreg.graph.constants import add_constant
from opreg.graph.effects import find_mutable_values_in_scope, has_effects
from opreg.graph.interfaces import accepts_argument_count, find_method
from opreg.graph.nodes import Node
from opreg.graph.scope import Scope, current_scope, enter_scope
from opreg.graph.values import Block, Value
from opreg.infer.importing import resolve_function
from opreg.ir.rewriting import before
from opreg.ir.verifier import iter_symbol_uses
from opreg.model.ir_types import are_compatible, erase_symbolic_dims, format_types
from opreg.model.tensor_type import TensorType
from opreg.support.arguments import flatten_arguments, map_argument, unpack_results
from opreg.support.errors import DefinitionError, OpregError, Problem
from opreg.support.messages import truncate_repr

_MAX_FOLDED_ELEMENTS = 1 << 16  # A larger constant is created only from operands at least as large.


def fold_constants(block: Block) -> int:
    """Fold the nodes of a block and its regions in place, and return how many were erased."""
    mutable, erased_count = find_mutable_values_in_scope(block), 0
    for node in block.walk():
        results = node.results
        if not results or "constant" in node.spec.traits or not mutable.isdisjoint(results):
            continue
        if (replacements := _fold_node(node, mutable)) is not None:
            for result, replacement in zip(results, replacements, strict=True):
                result.replace_with(replacement)
            node.erase()
            erased_count += 1
    return erased_count


def _fold_node(node: Node, mutable: set[Value]) -> list[Value] | None:
    """Return a replacement for each result, inserting constants before the node, or None."""
    constants = [None if value in mutable else value.constant_value for value in node.operands]
    fold = find_method(node, FOLD_INTERFACE, "fold")
    # Only its own fold may remove an op that has an effect.
    can_evaluate = (
        bool(constants) and all(item is not None for item in constants) and not has_effects(node)
    )
    if not (fold or can_evaluate):
        return None
    with before(node):
        folded = fold(node, constants) if fold else None
        if folded is None and can_evaluate:
            folded = _evaluate_reference(node)
        if folded is None:
            return None
        _check_fold_results(node, folded)
        # A block argument may share memory with any other argument that is updated.
        if mutable and any(
            isinstance(item, Value) and (item in mutable or not item.node) for item in folded
        ):
            return None
        pairs = list(zip(folded, node.results, strict=True))
        materialized = [(_materialize_constant(node, *pair), pair[1]) for pair in pairs]
    replacements = [
        value
        for value, result in materialized
        if value is not None and erase_symbolic_dims(value.type) == erase_symbolic_dims(result.type)
    ]
    return replacements if len(replacements) == len(pairs) else None


def _check_fold_results(node: Node, folded: object) -> None:
    types = [result.type for result in node.results]
    if not (
        isinstance(folded, list | tuple)
        and len(folded) == len(types)
        and all(map(_has_compatible_type, folded, types))
    ):
        message = (
            "fold must return None or a list for "
            f"{format_types(types)}, got {truncate_repr(folded)}"
        )
        raise DefinitionError(Problem(node.spec.location, message, node.spec.name))


def _has_compatible_type(folded: object, expected: TensorType) -> bool:
    if isinstance(folded, Value):
        return are_compatible(folded.type, expected)
    array_type = TensorType.create_unchecked(expected.dtype, expected.shape, expected.format)
    return get_array_family(folded) is not None and are_compatible(
        get_tensor_type(folded), array_type
    )


def _evaluate_reference(node: Node) -> Sequence[object] | None:
    """Run the reference on constant operands, if its results are small and rank-independent."""
    types = [result.type for result in node.results]
    if node.spec.regions or any(iter_symbol_uses(node)):
        return None
    if not all(result_type.is_static and result_type.dtype != "variant" for result_type in types):
        return None
    shapes = [cast("tuple[int, ...]", result_type.shape) for result_type in types]
    operand_size = sum(math.prod(value.constant_value.shape) for value in node.operands)
    if sum(map(math.prod, shapes)) > max(operand_size, _MAX_FOLDED_ELEMENTS):
        return None
    try:
        with enter_scope(Scope(REFERENCE, current_scope().target, (), None).with_recording(None)):
            returned = call_on_constants(node)
    except OpregError:
        return None  # The error is raised again if the node ever runs.
    results = flatten_arguments(unpack_results(node.spec.outputs, returned))
    return results if [result.shape for result in results] == shapes else None


def call_on_constants(node: Node) -> Any:
    """Call the op of a node whose operands are all constants, and return what it returns."""
    operator = node.bound_operator
    inputs = [
        map_argument(lambda value: value.constant_value, group) for group in node.operand_groups
    ]
    keywords = dict(zip(operator.signature.keywords, node.keyword_values, strict=True))
    return operator.call(*inputs, **keywords)


def _materialize_constant(node: Node, folded: object, result: Value) -> Value | None:
    """Convert one fold result to a value. The dialect's materializer may decline with None."""
    if isinstance(folded, Value):
        return folded
    dialect = node.spec.declarations
    if dialect is None or dialect.materializer is None:
        return add_constant(current_scope().recording or node.block, folded, result.type)
    materialize = resolve_function(dialect.materializer, dialect)
    if not accepts_argument_count(materialize, 2):
        message = "the materializer must take (array, type)"
        raise DefinitionError(Problem(dialect.location, message, dialect.name))
    value = materialize(folded, result.type)
    if value is None or (isinstance(value, Value) and are_compatible(value.type, result.type)):
        return value
    message = f"the materializer must return a value of {result.type} or None, got {value!r}"
    raise DefinitionError(Problem(dialect.location, message, dialect.name))
