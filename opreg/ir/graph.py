"""Graphs, which come from tracing a Python function or from a function of a module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg.device.backend import find_backend
from opreg.device.tensors import as_tensor, block_gradients, get_array_family, get_tensor_type
from opreg.graph.builder import Builder
from opreg.graph.constants import add_constant, capture_constant
from opreg.graph.effects import find_mutable_values
from opreg.graph.nodes import Node
from opreg.graph.scope import current_scope
from opreg.graph.tracing import map_tree, trace_block
from opreg.graph.values import Block, Value
from opreg.ir import drawing
from opreg.ir.inputs import check_graph_inputs
from opreg.ir.interpreter import CompiledBlock, Context
from opreg.ir.rewriting import to_value_type
from opreg.ir.verifier import verify_block
from opreg.model.ir_types import FunctionType, ScalarType, is_tensor
from opreg.model.tensor_type import TensorType
from opreg.numerics.formatted import map_storage
from opreg.support.arguments import map_argument
from opreg.support.errors import CallError, DefinitionError
from opreg.support.gc_tuning import raise_gc_threshold
from opreg.support.messages import truncate_repr


class Graph:
    """A callable block that captures no values. `opreg.trace` and `ir.Module` create graphs.

    Args:
        block: The nodes, which end with a terminator.
        output_tree: The structure of a call's result, with the index of an output at each leaf.
        types: The types that inputs must have, if narrower than those of the block's arguments.

    Attributes:
        block: The block. After an edit, the next call verifies it again.
        inputs: The block's arguments.
        input_types: The type that each input must have.
    """

    def __init__(
        self, block: Block, output_tree: object, types: Sequence[TensorType] | None = None
    ) -> None:
        self.block = block
        self.inputs = block.arguments
        self.output_tree = output_tree
        self.input_types = tuple(types or [value.type for value in block.arguments])
        self._check_inputs = partial(check_graph_inputs, self.input_types)
        self._has_input_values = any(item.values is not None for item in self.input_types)
        self._compiled_block: CompiledBlock | None = None
        self._compiled_edit_count = block.edit_count
        self._initial_edit_count = block.edit_count
        self._verified_edit_count: int | None = None

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes of the block, except its constants and its terminator."""
        return tuple([node for node in self.block.nodes[:-1] if "constant" not in node.spec.traits])

    @property
    def constants(self) -> dict[Value, Any]:
        """The array of each constant value."""
        nodes = [node for node in self.block.nodes if "constant" in node.spec.traits]
        return {node.results[0]: node.attrs["value"] for node in nodes}

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The operands of the terminator."""
        return tuple(self._get_terminator().operands)

    def verify(self) -> None:
        """Verify the graph, unless it is unchanged since it was last verified.

        Raises:
            DefinitionError: An edit has made the graph invalid.
        """
        if self._verified_edit_count != (edit_count := self.block.edit_count):
            self._get_terminator()
            verify_block(self.block, trust_types=edit_count == self._initial_edit_count)
            self._verified_edit_count = edit_count

    def _get_terminator(self) -> Node:
        terminator: Node | None = self.block.terminator
        if terminator is None:
            raise DefinitionError("the graph must end with a terminator")
        return terminator

    def _compile_block(self) -> CompiledBlock:
        edit_count = self.block.edit_count
        self.verify()
        compiled = CompiledBlock(self.block, Context.from_block(self.block))
        self._compiled_block, self._compiled_edit_count = compiled, edit_count
        return compiled

    def __call__(self, *arrays: object) -> Any:
        """Run the nodes in order or, inside a trace, inline them.

        Args:
            *arrays: One array or number for each input.

        Returns:
            The outputs, nested as the traced function returned them.

        Raises:
            CallError: An input does not have its traced type, or a node's call is invalid.
        """
        if (block := current_scope().recording) is not None:
            return self._nest_outputs(self._inline_into(block, arrays))
        return self._nest_outputs(self.run_flat(arrays))

    def explain(self, *arrays: object) -> tuple[Any, list[tuple[Node, str]]]:
        """Run the graph, and report which backend ran each node.

        Args:
            *arrays: One array or number for each input.

        Returns:
            The result of the call, and a list of (node, backend name).

        Raises:
            CallError: An input does not have its traced type, or a node's call is invalid.
        """
        backend_names: list[str] = []
        results = self._nest_outputs(self.run_flat(arrays, backend_names))
        return results, list(zip(self.nodes, backend_names, strict=True))

    def run_flat(self, arrays: Sequence[Any], backend_names: list[str] | None = None) -> list[Any]:
        """Run the graph, and return one array for each of `outputs`, without nesting.

        Args:
            arrays: One array or number for each input.
            backend_names: A list to which the backend that runs each node is appended.

        Returns:
            The outputs.

        Raises:
            CallError: An input does not have its traced type, or a node's call is invalid.
        """
        scope, compiled = current_scope(), self._compiled_block
        if compiled is None or self._compiled_edit_count != self.block.edit_count:
            compiled = self._compile_block()
        if scope.backend and not scope.fallback and not compiled.updates_inputs and arrays:
            family = find_backend(scope.backend).arrays
            is_on_host = all(type(array) is np.ndarray for array in arrays)
            if family and not family.accepts(np.ndarray) and is_on_host:
                # Transfer once in each direction, instead of once for every node.
                outputs = self.run_flat(list(map(family.from_host, arrays)), backend_names)
                return [map_storage(family.to_host, output) for output in outputs]
        if self._has_input_values:  # A schedule's key has no values, so check them on every run.
            outputs = compiled.run(self._check_inputs(arrays), None, backend_names)
        else:
            outputs = compiled.run(arrays, self._check_inputs, backend_names)
        if sources := self.block.gradient_sources:
            description = "a graph that copied a tensor as a constant"
            return block_gradients(description, list(sources.values()), outputs)
        return outputs

    def _nest_outputs(self, outputs: list[Any]) -> object:
        if type(self.output_tree) is int:
            return outputs[self.output_tree]
        return map_tree(self.output_tree, outputs.__getitem__)

    def _inline_into(self, block: Block, arguments: Sequence[object]) -> list[Value]:
        """Append this graph's nodes to the block being traced, and return their outputs."""
        builder, mutable = Builder(block), find_mutable_values(self.block)
        block.root.gradient_sources |= self.block.gradient_sources
        value_map: dict[Value, Value] = {}
        for value, argument in zip(self.inputs, self._check_inputs(arguments), strict=True):
            if value in mutable:  # The op that updates it rejects an array, with a clear error.
                value_map[value] = argument
            else:
                scalar_type = None if is_tensor(value.type) else value.type
                value_map[value] = capture_constant(block, argument, scalar_type)
        for node in self.block.nodes[:-1]:
            if "constant" in node.spec.traits:
                builder.copy_node(node, value_map)
                continue
            inputs = [map_argument(value_map.__getitem__, group) for group in node.operand_groups]
            copy = node.build_from_arguments(*inputs, *builder.copy_keywords(node, value_map))
            value_map.update(zip(node.results, copy.results, strict=True))
        return [value_map[value] for value in self.outputs]

    def __repr__(self) -> str:
        return f"<Graph {FunctionType(self.input_types, [value.type for value in self.outputs])}>"

    def __str__(self) -> str:
        return drawing.format_listing(self.block)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return drawing.make_mime_bundle(self.block)


def trace(function: Callable[..., object], *types: object) -> Graph:
    """Call a function on graph values, and return the graph that its op calls build.

    Any array that an op is given is copied into the graph as a constant. The graph records only
    the branch that Python takes, so a condition on a dim or dtype that the types leave undecided
    raises.

    Args:
        function: Takes one value per type. It may return values and arrays, nested in tuples,
            lists and dicts.
        *types: The type of each input: a `TensorType`, an array that stands for its type, or the
            name of a scalar type, such as "index".

    Returns:
        The graph.

    Raises:
        CallError: A type is invalid, or a call in `function` violates its op's contract.
        TypeError: `function` branches on a symbolic or unknown dim.
    """
    input_types = []
    for index, argument in enumerate(types):
        try:
            input_types.append(to_value_type(argument))
        except CallError as error:
            raise CallError(f"trace: input {index} needs a TensorType: {error}") from None
    block = Block(input_types)
    block.is_being_traced = True
    try:
        with raise_gc_threshold():
            return Graph(block, trace_block(block, function))
    finally:
        block.is_being_traced = False


def constant(array: object, type: object = None) -> Value:
    """Add a copy of an array to the graph being traced. Each run starts from these values.

    Args:
        array: An array, a number or nested lists of numbers.
        type: The constant's type. With a scalar type, such as "index" or "float32", a number
            becomes a scalar.

    Returns:
        The constant's value.

    Raises:
        CallError: No graph is being traced, `array` is masked, or it does not have `type`.
    """
    block = current_scope().recording
    if block is None:
        raise CallError("opreg.constant must be called inside opreg.trace")
    if type is None:
        return add_constant(block, array)
    declared = to_value_type(type)
    tensor = as_tensor(array, declared.dtype)
    actual = get_tensor_type(tensor) if get_array_family(tensor) else None
    is_scalar = isinstance(declared, ScalarType)
    if actual != (
        TensorType.create_unchecked(declared.dtype, ())
        if is_scalar
        else declared.with_explicit_sign(False)
    ):
        raise CallError(f"constant: {truncate_repr(array)} does not have the type {declared}")
    return add_constant(block, tensor, declared)
