"""Builds the ONNX schema of an op."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx.defs import OpSchema

from opreg.infer.checker import make_default_array
from opreg.interop.onnx.protos import encode_attr
from opreg.interop.onnx.signature import ELEMENT_TYPES, JSON, NONE, OnnxSignature, split_ports
from opreg.model.attrs import Attr
from opreg.model.formatting import describe_attr, port_type_text
from opreg.model.names import make_unique_name
from opreg.model.spec import Port, TensorValue

DOMAIN_VERSION = 1
"""The version of every domain's operator set."""

_OPTIONS = {
    "required": OpSchema.FormalParameterOption.Single,
    "optional": OpSchema.FormalParameterOption.Optional,
    "dynamic": OpSchema.FormalParameterOption.Variadic,
}
_HINTS = {JSON: "As JSON.", NONE: "1 stands for None."}


def make_schema(onnx_signature: OnnxSignature, domain: str) -> OpSchema:
    """Build the schema, without the inference function that checks the rest of the contract."""
    spec = onnx_signature.spec
    constraints: dict[str, Iterable[str]] = {}
    inputs = list(_iter_parameters(onnx_signature, spec.inputs, constraints))
    outputs = list(_iter_parameters(onnx_signature, spec.outputs, constraints))
    attributes = [
        *(
            attribute
            for name, attr in onnx_signature.signature.keywords.items()
            for attribute in _iter_attribute_schemas(onnx_signature, name, attr)
        ),
        *(
            OpSchema.Attribute(
                name, OpSchema.AttrType.INT, f"The length of {spec.inputs[index].name}."
            )
            for index, name in onnx_signature.count_attributes.items()
        ),
    ]
    # This keeps ONNX's tools from folding or merging the op.
    effect: dict[str, Any] = {"node_determinism": OpSchema.NodeDeterminism.NonDeterministic}
    return OpSchema(
        spec.name,
        domain,
        DOMAIN_VERSION,
        spec.doc,
        inputs=inputs,
        outputs=outputs,
        type_constraints=[
            (name, get_type_names(dtypes), "") for name, dtypes in constraints.items()
        ],
        attributes=attributes,
        **(effect if spec.effect else {}),
    )


def get_type_names(dtypes: Iterable[str]) -> list[str]:
    """Return ONNX's type string, such as "tensor(float)", for each of `dtypes` that it has."""
    return [f"tensor({ELEMENT_TYPES[name].lower()})" for name in dtypes if name in ELEMENT_TYPES]


def _iter_parameters(
    onnx_signature: OnnxSignature, ports: Sequence[Port], constraints: dict[str, Iterable[str]]
) -> Iterator[OpSchema.FormalParameter]:
    spec = onnx_signature.spec
    fixed, dynamic = split_ports(ports)
    for indices in filter(None, [*([index] for index in fixed), dynamic]):
        group = [ports[index] for index in indices]
        name, variable = "_then_".join(port.name for port in group), group[0].dtype
        is_shared = isinstance(variable, str) and len(group) == 1
        if not is_shared:
            variable = make_unique_name(
                f"T_{name}", {*constraints, *(declared.name for declared in spec.types)}
            )
        constraints[str(variable)] = dict.fromkeys(
            dtype for port in group for dtype in spec.dtypes_of(port)
        )
        yield OpSchema.FormalParameter(
            name,
            str(variable),
            "\n".join(f"{port_type_text(port)}. {port.doc}".strip() for port in group),
            param_option=_OPTIONS[group[0].kind],
            is_homogeneous=group[0].kind != "dynamic"
            or (is_shared and not spec.get_type_variable(str(variable)).per_tensor),
            min_arity=int(group[0].kind != "dynamic"),
        )


def _iter_attribute_schemas(
    onnx_signature: OnnxSignature, keyword: str, attr: Attr
) -> Iterator[OpSchema.Attribute]:
    attributes = onnx_signature.attributes[keyword]
    default = attr.default
    if isinstance(default, TensorValue):
        default = make_default_array(default)
    for attribute in attributes:
        notes = f"({', '.join([attr.type, *describe_attr(attr)])})"
        doc = " ".join(filter(None, [attr.doc, notes, _HINTS.get(attribute.kind)]))
        proto = None
        # A tool that filled in one member's default would contradict another member.
        if default is not None and not attr.required and len(attributes) == 1:
            try:
                proto = next(encode_attr(attributes, default))
            except ValueError:
                proto = None  # Such as a dtype that ONNX lacks. It is still the op's default.
        if proto is not None:
            yield OpSchema.Attribute(attribute.name, proto, doc)
        else:
            is_required = attr.required and len(attributes) == 1
            attr_type = getattr(OpSchema.AttrType, attribute.proto_type_name)
            yield OpSchema.Attribute(attribute.name, attr_type, doc, required=is_required)
