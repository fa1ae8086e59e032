"""Evaluates an op's shape rules with substituted dim sizes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from opreg.infer.checker import Checker, ResolvedCall, get_rule_arguments
from opreg.infer.rules.operators import RULE_FAILURES
from opreg.infer.selection import Argument
from opreg.infer.shapes import ShapeRule
from opreg.model.dims import UNKNOWN, make_symbol
from opreg.model.spec import Port
from opreg.model.tensor_type import TensorType
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument, unflatten_arguments
from opreg.support.errors import CallError

WINDOW_SIZE = 32
"""The number of tensors of a dynamic input that are compared with each other in one window."""

type TensorDim = tuple[int, int]
"""The index of a tensor among a node's operands or results, and one of its dims."""

type DimSizes = Mapping[TensorDim, object]
"""Sizes that replace those of some operand dims: ints, symbolic dims or UNKNOWN."""


class InferredResults(NamedTuple):
    """What the rules infer from one assignment of sizes."""

    shapes: list[list[object]]
    """The shape of each result."""
    bounds: object
    """The range of valid element values of each operand."""


class ShapeProbe:
    """The shape rules of one call, whose dtypes, formats and attrs are fixed.

    Each evaluation takes time linear in the operand count.
    """

    def __init__(
        self,
        checker: Checker,
        input_types: Sequence[Argument],
        keyword_values: Sequence[object],
        operand_indices: Sequence[int] | None = None,
    ) -> None:
        """Check the call. `operand_indices` numbers its tensors, by default from 0."""
        self.input_types = input_types
        self._checker, self._keyword_values = checker, keyword_values
        self._resolved_call = ResolvedCall(checker, input_types, keyword_values)
        self._input_values = get_rule_arguments(checker.spec, input_types)[len(input_types) :]
        tensors = [tensor for argument in input_types for tensor in flatten_argument(argument)]
        self._shapes = {
            index: [UNKNOWN if size is None else size for size in tensor.shape or ()]
            for index, tensor in zip(operand_indices or range(len(tensors)), tensors, strict=True)
        }
        self.sizes: dict[TensorDim, object] = {
            (index, dim): size
            for index, shape in self._shapes.items()
            for dim, size in enumerate(shape)
        }
        # UNKNOWN would hide that a bound such as `M * N` changes with its other factor.
        self._placeholders = {
            dim: make_symbol(f"unknown{dim}") for dim, size in self.sizes.items() if size is UNKNOWN
        }

    def accepts_sizes(self, sizes: DimSizes) -> bool:
        """Return True if no rule fails with `sizes`."""
        return self._run_rule(self._checker.rule.run, sizes) is not None

    def infer_results(self, sizes: DimSizes) -> InferredResults | None:
        """Infer the results for `sizes`. Return None if a rule fails or a rank is unknown."""
        try:
            port_shapes = self._resolved_call.infer_shapes(self._make_rule_arguments(sizes))
            arguments = self._make_rule_arguments({**self._placeholders, **sizes})
            bounds = self._resolved_call.compute_element_bounds(arguments)
        except CallError:
            return None
        shapes: list[Any] = []
        for port, shape in zip(self._checker.spec.outputs, port_shapes, strict=True):
            shapes += shape if port.kind == "dynamic" and shape is not UNKNOWN else [shape]
        if UNKNOWN in shapes:
            return None
        return InferredResults([list(shape) for shape in shapes if shape is not None], bounds)

    def infer_types(self, input_types: Sequence[Argument]) -> list[TensorType] | None:
        """Infer the result types for other input dtypes. Return None if the op rejects them."""
        try:
            outputs = self._checker.infer(input_types, self._keyword_values)
        except CallError:
            return None
        return [tensor for output in outputs for tensor in flatten_argument(output)]

    def evaluate_name(
        self, operator: Operator[Any], name: str, sizes: DimSizes
    ) -> Sequence[object]:
        """Return the sizes that a dim, variadic dim or `let` has with `sizes`; () if unknown."""
        shapes = self._run_rule(_compile_name_rule(operator, name), sizes)
        return shapes[0] if shapes and shapes[0] is not UNKNOWN else ()

    def iter_windows(self, operand_index: int) -> Iterator["ShapeProbe"]:
        """Yield shorter calls that together contain every operand, each with `operand_index`.

        A window keeps `WINDOW_SIZE` consecutive tensors of each long dynamic input, and its first
        and last one. The first window is a prefix and the last one a suffix, so a rule that
        indexes from either end sees the same tensor as in the full call. Nothing is yielded for a
        window that the op's contract rejects.
        """
        lengths = [len(flatten_argument(argument)) for argument in self.input_types]
        offsets = [sum(lengths[:port]) for port in range(len(lengths))]
        port_offset = max(offset for offset in offsets if offset <= operand_index)
        longest = max(lengths)
        for start in (*range(0, longest - WINDOW_SIZE, WINDOW_SIZE), longest - WINDOW_SIZE):
            selected = {0, operand_index - port_offset, *range(start, start + WINDOW_SIZE)}
            input_types, indices = list(self.input_types), list[int]()
            for port, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
                positions: Sequence[int] = range(length)
                if length > WINDOW_SIZE and isinstance(tensors := input_types[port], tuple):
                    positions = sorted(
                        {index for index in selected if index < length} | {length - 1}
                    )
                    input_types[port] = tuple(tensors[position] for position in positions)
                indices += [offset + position for position in positions]
            try:
                window = ShapeProbe(self._checker, input_types, self._keyword_values, indices)
            except CallError:
                continue
            if window.accepts_sizes({}):
                yield window

    def _make_rule_arguments(self, sizes: DimSizes) -> tuple[object, ...]:
        shapes = {index: shape.copy() for index, shape in self._shapes.items()}
        for (index, dim), size in sizes.items():
            shapes[index][dim] = size
        return (
            *unflatten_arguments(self.input_types, map(tuple, shapes.values())),
            *self._input_values,
        )

    def _run_rule(self, rule: Callable[..., object], sizes: DimSizes) -> Any:
        try:
            return rule(*self._resolved_call.rule_context, *self._make_rule_arguments(sizes))
        except RULE_FAILURES:
            return None


@lru_cache(maxsize=1024)
def _compile_name_rule(operator: Operator[Any], name: str) -> Callable[..., object]:
    """Compile the op's shape rule with one output, whose shape is the value of `name`."""
    spec = replace(operator.spec, outputs=(Port("<named>", shape=f"[*as_list({name})]"),))
    rule: Callable[..., object] = ShapeRule(spec, operator.signature, None).run
    return rule
