"""Converts a traced graph to an ONNX model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from onnx import (
    IR_VERSION,
    AttributeProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
)

from opreg.graph.nodes import Node
from opreg.graph.values import Value
from opreg.interop.onnx import protos
from opreg.interop.onnx.nodes import OpRunner, to_node_order
from opreg.interop.onnx.registry import register_op
from opreg.interop.onnx.schema import DOMAIN_VERSION, get_type_names
from opreg.interop.onnx.signature import OnnxSignature
from opreg.ir.graph import Graph
from opreg.model.spec import Port
from opreg.support.arguments import flatten_argument, flatten_arguments, map_argument
from opreg.support.errors import BackendError, CallError
from opreg.support.messages import format_count, truncate_repr

_OLDEST_OPSET = 21


class _FunctionalNode(NamedTuple):
    """A node, and its inputs in ONNX's order with every earlier in-place update applied."""

    node: Node
    inputs: list[Value | None]


@contextmanager
def _add_error_context(subject: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BackendError(f"export_onnx: {subject}: {error}") from None


def _resolve_names(role: str, names: Sequence[str], values: Sequence[Value]) -> list[str]:
    """Check the argument `input_names` or `output_names`, or return its default."""
    if not names:
        return [f"{role}_{index}" for index in range(len(values))]
    are_names = not isinstance(names, str) and all(name and isinstance(name, str) for name in names)
    if not are_names or len(names) != len(values):
        expected = f"a list of {format_count(len(values), 'name')}"
        raise CallError(f"export_onnx: {role}_names must be {expected}, got {truncate_repr(names)}")
    return list(names)


class Exporter:
    """Holds the state of one call of `export_onnx`."""

    def __init__(
        self,
        graph: Graph,
        input_names: Sequence[str],
        output_names: Sequence[str],
        domains: Mapping[str, str],
    ) -> None:
        if not isinstance(graph, Graph):
            raise CallError(
                f"export_onnx takes the result of opreg.trace, got {truncate_repr(graph)}"
            )
        self._graph = graph
        self._domains = domains
        input_names = _resolve_names("input", input_names, graph.inputs)
        self._output_names = _resolve_names("output", output_names, graph.outputs)
        self._used_names = {*input_names, *self._output_names}
        if len(self._used_names) < len(graph.inputs) + len(graph.outputs):
            raise CallError("export_onnx: the names of the inputs and outputs must all differ")
        self._suffixes = count()
        self._names: dict[Value, str] = dict(zip(graph.inputs, input_names, strict=True))
        self._runner_classes: dict[tuple[str, str], type[OpRunner]] = {}
        self._buffers: dict[Value, Value] = {}
        """For the result of a ref, the first value that had its memory."""
        self._latest_values: dict[Value, Value] = {}
        """For each buffer that has been updated, the result of the latest update."""

    def build_model(self) -> ModelProto:
        graph, names = self._graph, self._names
        functional_nodes = list(map(self._functionalize_node, graph.nodes))
        outputs = self._collect_outputs(functional_nodes)
        initializers = [self._make_initializer(*item) for item in graph.constants.items()]
        inputs_and_constants = set(names)
        for name, value in outputs.items():
            names.setdefault(value, name)
        nodes = [self._make_node(index, *item) for index, item in enumerate(functional_nodes)]
        nodes += [
            self._make_identity(name, value)
            for name, value in outputs.items()
            if names[value] != name
        ]
        graph_proto = helper.make_graph(
            nodes,
            "main",
            [_make_ranked_value_info(names[value], value) for value in graph.inputs],
            [_make_ranked_value_info(name, value) for name, value in outputs.items()],
            initializers,
            value_info=[
                _make_value_info(name, value)
                for value, name in names.items()
                if value not in inputs_and_constants and name not in outputs
            ],
        )
        opset, ir_version = _select_versions(self._get_dtypes(nodes))
        versions = {"": opset} | {domain: DOMAIN_VERSION for domain, _ in self._runner_classes}
        return helper.make_model(
            graph_proto,
            producer_name="opreg",
            ir_version=ir_version,
            opset_imports=[helper.make_opsetid(*item) for item in versions.items()],
        )

    def _get_latest_value(self, value: Value) -> Value:
        buffer = self._buffers.get(value, value)
        return self._latest_values.get(buffer, buffer)

    def _functionalize_node(self, node: Node) -> _FunctionalNode:
        """Record the updates of `node`. ONNX updates nothing in place, so each is a new value."""
        operands = to_node_order(node.spec.inputs, node.operand_groups)
        inputs = [map_argument(self._get_latest_value, operand) for operand in operands]
        for index, input_index in node.spec.refs.items():
            refs = flatten_argument(node.operand_groups[input_index])
            for ref, result in zip(refs, flatten_argument(node.result_groups[index]), strict=False):
                buffer = self._buffers[result] = self._buffers.get(ref, ref)
                self._latest_values[buffer] = result
        return _FunctionalNode(node, inputs)

    def _collect_outputs(self, functional_nodes: Sequence[_FunctionalNode]) -> dict[str, Value]:
        """Return the graph's outputs, and then the updates and effects that no output reaches."""
        graph = self._graph
        returned = list(map(self._get_latest_value, graph.outputs))
        outputs = dict(zip(self._output_names, returned, strict=True))
        for value in graph.inputs:
            if value in self._latest_values and self._latest_values[value] not in returned:
                name = self._make_unique_name(f"{self._names[value]}_updated")
                outputs[name] = self._latest_values[value]
        used = {*outputs.values(), *(value for _, inputs in functional_nodes for value in inputs)}
        for node in graph.nodes:
            results = flatten_arguments(node.result_groups)
            if node.spec.effect and results and used.isdisjoint(results):
                outputs[self._make_unique_name(f"{node.spec.name}_effect")] = results[0]
        return outputs

    def _make_unique_name(self, base_name: str) -> str:
        name = base_name
        while name in self._used_names:
            name = f"{base_name}_{next(self._suffixes)}"
        self._used_names.add(name)
        return name

    def _make_initializer(self, value: Value, array: object) -> TensorProto:
        self._names[value] = self._make_unique_name("constant")
        with _add_error_context("a constant"):
            return protos.encode_tensor(array, self._names[value])

    def _make_node(self, index: int, node: Node, inputs: list[Value | None]) -> NodeProto:
        spec, operator = node.spec, node.bound_operator
        domain = self._domains.get(spec.dialect, spec.dialect)
        if (runner_class := self._runner_classes.get((domain, spec.name))) is None:
            runner_class = self._runner_classes[domain, spec.name] = register_op(operator, domain)
        if runner_class.operator is not operator:
            raise BackendError(f"export_onnx: the graph has two ops called {domain}.{spec.name}")
        name = f"{spec.name}_{index}"
        for port, group in zip(spec.outputs, node.result_groups, strict=True):
            for value in flatten_argument(group):
                if value not in self._names:
                    self._names[value] = self._make_unique_name(f"{name}_{port.name}")
        proto = helper.make_node(
            spec.name,
            self._get_value_names(spec.inputs, inputs),
            self._get_value_names(spec.outputs, to_node_order(spec.outputs, node.result_groups)),
            name,
            domain=domain,
        )
        proto.attribute.extend(_iter_attribute_protos(runner_class.onnx_signature, node))
        return proto

    def _make_identity(self, name: str, value: Value) -> NodeProto:
        """Make the node for an output that is an input, a constant or an earlier output."""
        if not _has_identity(defs.onnx_opset_version(), [str(value.dtype)]):
            reason = f"{name} needs an Identity node, but Identity takes no {value.dtype}"
            raise BackendError(f"export_onnx: {reason}")
        return helper.make_node("Identity", [self._names[value]], [name])

    def _get_value_names(self, ports: Sequence[Port], values: Sequence[Value | None]) -> list[str]:
        """Return the names of `values`. An absent one is "", or is dropped from the end."""
        names = ["" if value is None else self._names[value] for value in values]
        while names and not names[-1] and all(port.kind != "dynamic" for port in ports):
            names.pop()
        return names

    def _get_dtypes(self, nodes: Iterable[NodeProto]) -> set[str]:
        """Return the dtypes of the graph's values and of the tensor attributes of `nodes`."""
        dtypes = {str(value.dtype) for value in self._names}
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            tensors = [attribute.t] if attribute.HasField("t") else attribute.tensors
            dtypes.update(protos.decode_dtype(tensor.data_type) for tensor in tensors)
        return dtypes


def _select_versions(dtypes: set[str]) -> tuple[int, int]:
    """Return the oldest opset and IR version that have `dtypes`, as runtimes lag behind onnx."""
    newest = defs.onnx_opset_version()
    for opset in range(_OLDEST_OPSET, newest + 1):
        if _has_identity(opset, dtypes):
            return opset, helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    return newest, IR_VERSION


def _has_identity(opset: int, dtypes: Iterable[str]) -> bool:
    """Return whether the Identity op of `opset` takes all `dtypes`."""
    return defs.get_schema("Identity", opset).inputs[0].types.issuperset(get_type_names(dtypes))


def _iter_attribute_protos(onnx_signature: OnnxSignature, node: Node) -> Iterator[AttributeProto]:
    signature, results = onnx_signature.signature, node.result_groups
    values = dict(zip(signature.keywords, node.attrs, strict=False))
    values |= {name: len(results[index]) for index, name in signature.count_keywords.items()}
    for index, name in signature.dtype_keywords.items():
        values[name] = next((value.dtype for value in flatten_argument(results[index])), None)
    for keyword, value in values.items():
        with _add_error_context(f"attr {keyword!r} of {node.spec.name}"):
            yield from protos.encode_attr(onnx_signature.attributes[keyword], value)
    for index, name in onnx_signature.count_attributes.items():
        yield helper.make_attribute(name, len(node.operand_groups[index]))


def _make_value_info(name: str, value: Value) -> ValueInfoProto:
    with _add_error_context(name):
        if value.dtype is None:
            raise ValueError("its dtype is open; pick one with the op's NAME_dtype keyword")
        return helper.make_value_info(name, protos.encode_type(value.type))


def _make_ranked_value_info(name: str, value: Value) -> ValueInfoProto:
    if value.shape is None:
        node = value.node
        remedy = "give it a shape" if node is None else f"give {node.spec.name} a shape rule"
        raise BackendError(f"export_onnx: ONNX needs the rank of {name}; {remedy}")
    return _make_value_info(name, value)
