"""Finds the loops of one eager call, for libraries that partition or batch calls themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

from opreg.graph.nodes import Node
from opreg.graph.scope import DEFAULT_SCOPE, enter_scope
from opreg.ir.graph import trace
from opreg.model.tensor_type import TensorType
from opreg.runtime.operator import Operator
from opreg.sharding.rules import Loop, ShardingRule, has_sharding_rule
from opreg.support.arguments import flatten_arguments, map_argument


class CallRule:
    """The sharding rule of a call whose `arguments` have a `TensorType` in place of each tensor.

    Attributes:
        loops: The loops that split no number argument.
    """

    def __init__(self, operator: Operator[Any], arguments: Sequence[object]) -> None:
        nodes: list[Node] = []

        def add_node(*values: object) -> None:
            remaining = iter(values)

            def replace_type(item: object) -> object:
                return next(remaining) if isinstance(item, TensorType) else item

            inputs = [map_argument(replace_type, item) for item in arguments[:input_count]]
            keywords = zip(operator.signature.keywords, arguments[input_count:], strict=True)
            nodes.append(operator.node(*inputs, **dict(keywords)))

        input_count = len(operator.spec.inputs)
        items = flatten_arguments(arguments[:input_count])
        with enter_scope(DEFAULT_SCOPE):
            graph = trace(add_node, *[item for item in items if isinstance(item, TensorType)])
        (node,) = nodes
        indices = {id(value): index for index, value in enumerate(graph.inputs)}
        self._tensor_indices = [indices.get(id(operand)) for operand in node.operands]
        self._rule = ShardingRule(node) if has_sharding_rule(node) else None
        self.loops = [
            loop
            for loop in (self._rule.loops if self._rule else ())
            if all(
                self._tensor_indices[index] is not None
                for index in (*dict(loop.operands), *loop.addends)
            )
        ]

    def get_input_dims(self, loop: Loop) -> dict[int | None, int]:
        """Return the dim that `loop` has in each tensor, by the tensor's index in the call."""
        return {self._tensor_indices[index]: dim for index, dim in loop.operands}

    def get_addends(self, loop: Loop) -> set[int | None]:
        """Return the indices of the tensors that a sum over `loop` must include only once."""
        return {self._tensor_indices[index] for index in loop.addends}

    def allows_sizes(self, sizes: Mapping[Loop, Any]) -> bool:
        """Return whether the op computes matching results if its loops have these sizes."""
        assert self._rule is not None
        return self._rule.allows_shards({loop: frozenset([size]) for loop, size in sizes.items()})
