"""Reads an ONNX node as a call of its op, to infer its types or to run it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from onnx import AttributeProto, NodeProto, helper, numpy_helper
from onnx.reference.op_run import OpRun
from onnx.shape_inference import InferenceContext, InferenceError

from opreg.device.tensors import copy_tensor, read_values
from opreg.interop.onnx import protos
from opreg.interop.onnx.signature import OnnxSignature, split_ports
from opreg.model.dims import UNKNOWN
from opreg.model.spec import Port
from opreg.model.tensor_type import TensorType
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument, map_argument, unpack_results
from opreg.support.errors import BackendError, CallError
from opreg.support.messages import format_count


def to_node_order(ports: Sequence[Port], arguments: Sequence[object]) -> list[Any]:
    """Flatten `arguments` in the order of a node's inputs or outputs; absent ones are None."""
    fixed, dynamic = split_ports(ports)
    tensors = [tensor for index in dynamic for tensor in flatten_argument(arguments[index])]
    return [*(arguments[index] for index in fixed), *tensors]


def _group_inputs(
    onnx_signature: OnnxSignature, items: Sequence[object], lookup: protos.AttributeLookup
) -> list[Any]:
    """Group a node's inputs by port; the inverse of `to_node_order`."""
    fixed, dynamic = split_ports(onnx_signature.spec.inputs)
    arguments: list[Any] = [None] * len(onnx_signature.spec.inputs)
    for index, item in zip(fixed, items, strict=False):
        arguments[index] = item
    rest = tuple(items[len(fixed) :])
    for index in dynamic:
        count = len(rest)
        if index in onnx_signature.count_attributes:
            attribute = lookup(onnx_signature.count_attributes[index])
            if attribute is None or not 0 <= attribute.i <= count:
                raise ValueError(
                    f"attribute {onnx_signature.count_attributes[index]!r} must be 0 to {count}"
                )
            count = attribute.i
        arguments[index], rest = rest[:count], rest[count:]
    if rest:
        raise ValueError(f"takes {format_count(len(fixed), 'input')}, got {len(items)}")
    return arguments


def _decode_attrs(
    onnx_signature: OnnxSignature, lookup: protos.AttributeLookup
) -> dict[str, object]:
    return {
        keyword: value
        for keyword, attr in onnx_signature.signature.keywords.items()
        for value in protos.decode_attr(attr, onnx_signature.attributes[keyword], lookup)
    }


def _order_outputs(onnx_signature: OnnxSignature, results: object, count: int) -> list[Any]:
    """Flatten `results` in the order of a node that has `count` outputs."""
    ports = onnx_signature.spec.outputs
    outputs = to_node_order(ports, unpack_results(ports, results))
    if count > len(outputs) or (split_ports(ports)[1] and count < len(outputs)):
        raise ValueError(f"the node must have {format_count(len(outputs), 'output')}, not {count}")
    return outputs[:count]


def infer_node_types(
    operator: Operator[Any], onnx_signature: OnnxSignature, context: InferenceContext
) -> None:
    """Set the output types in `context`. This is the schema's inference function."""
    try:
        _set_output_types(operator, onnx_signature, context)
    except (CallError, ValueError) as error:
        reason = error if isinstance(error, CallError) else f"{onnx_signature.spec.name}: {error}"
        raise InferenceError(f"{context.get_display_name()}: {reason}") from None


def _get_input_type(context: InferenceContext, port: Port, index: int) -> TensorType | None:
    if not context.has_input(index):
        return None
    if (proto := context.get_input_type(index)) is None:  # From an op that ONNX does not know.
        return TensorType(None)
    data = context.get_input_data(index) if port.values else None
    values = None
    if data is not None and data.data_location != data.EXTERNAL:
        values = read_values(protos.decode_tensor(data))
    return protos.decode_type(proto, None if values is UNKNOWN else values)


def _set_output_types(
    operator: Operator[Any], onnx_signature: OnnxSignature, context: InferenceContext
) -> None:
    indices = _group_inputs(onnx_signature, range(context.get_num_inputs()), context.get_attribute)
    inputs = [
        map_argument(partial(_get_input_type, context, port), argument)
        for port, argument in zip(onnx_signature.spec.inputs, indices, strict=True)
    ]
    results = operator.infer(*inputs, **_decode_attrs(onnx_signature, context.get_attribute))
    output_types = _order_outputs(onnx_signature, results, context.get_num_outputs())
    for index, output_type in enumerate(output_types):
        if not context.has_output(index):
            continue
        if output_type is None:
            raise ValueError(f"the node names output {index}, which this call does not have")
        if output_type.dtype is not None:
            context.set_output_type(index, protos.encode_type(output_type))


class OpRunner(OpRun):
    """The base of each op's class for `onnx.reference`.

    This bypasses OpRun's constructor, which stores each ONNX attribute on the instance, where one
    called `op_type` or `run` would replace a member.
    """

    operator: ClassVar[Operator[Any]]
    onnx_signature: ClassVar[OnnxSignature]

    def __init__(self, onnx_node: NodeProto, run_params: dict[str, Any], schema: Any = None):
        self.onnx_node, self.run_params, self.has_subgraph = onnx_node, run_params, False
        self._attribute_protos = {proto.name: proto for proto in onnx_node.attribute}
        self._linked = [proto for proto in onnx_node.attribute if proto.ref_attr_name]
        self.has_linked_attribute = bool(self._linked)
        self._attr_values: dict[str, object] | None = None

    def run(self, *args: object, linked_attributes: Any = None, **_: object) -> tuple[object, ...]:
        for link in self._linked:
            self._resolve_link(link, linked_attributes or {})
        try:
            return self._run(*args)
        except ValueError as error:
            raise BackendError(f"{self.onnx_signature.spec.name}: {error}") from None

    def _resolve_link(self, link: AttributeProto, values: dict[str, Any]) -> None:
        """Resolve a reference to an attribute of the ONNX function that contains this node."""
        self._attr_values = None
        self._attribute_protos.pop(link.name, None)
        if (value := values.get(link.ref_attr_name)) is not None:
            value = numpy_helper.from_array(value) if link.type == link.TENSOR else value
            self._attribute_protos[link.name] = helper.make_attribute(
                link.name, value, attr_type=link.type
            )

    def _run(self, *arrays: object) -> tuple[object, ...]:
        onnx_signature, lookup = self.onnx_signature, self._attribute_protos.get
        if self._attr_values is None:
            self._attr_values = _decode_attrs(onnx_signature, lookup)
        inputs = [
            map_argument(protos.from_onnx_array, group)
            for group in _group_inputs(onnx_signature, arrays, lookup)
        ]
        for index in onnx_signature.spec.refs.values():
            inputs[index] = map_argument(copy_tensor, inputs[index])
        results = self.operator.call(*inputs, **self._attr_values)
        outputs = _order_outputs(onnx_signature, results, len(self.onnx_node.output))
        return tuple(map_argument(_convert_result, group) for group in outputs)


def _convert_result(result: Any) -> object:
    if hasattr(result, "format"):
        raise ValueError(f"ONNX tensors cannot be in format {result.format}")
    return protos.to_onnx_array(result)
