"""Derives an op's ONNX ports and attributes, and what they cannot express."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opreg.model.attrs import Attr, AttrType, parse_attr_type
from opreg.model.declared import EnumSpec
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.names import make_unique_name, make_unique_names
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec, Port
from opreg.support.messages import join_words

ELEMENT_TYPES = {
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "float8_e5m2": "FLOAT8E5M2",
    "float8_e4m3fn": "FLOAT8E4M3FN",
    "float8_e8m0fnu": "FLOAT8E8M0",
    "float6_e3m2fn": "FLOAT6E3M2",
    "float6_e2m3fn": "FLOAT6E2M3",
    "float4_e2m1fn": "FLOAT4E2M1",
    **{name: name.upper() for name in ("float16", "bfloat16", "complex64", "complex128")},
    **{f"int{bits}": f"INT{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": f"UINT{bits}" for bits in (2, 8, 16, 32, 64)},
    "bool": "BOOL",
    "string": "STRING",
}
"""The member of TensorProto.DataType for each dtype that has one."""

JSON, NONE = "json", "none"
_ATTRIBUTE_TYPES = {
    "int": "INT",
    "bool": "INT",
    "dtype": "INT",
    "float": "FLOAT",
    "str": "STRING",
    "bytes": "STRING",
    "index_map": "STRING",
    "enum": "STRING",
    "tensor": "TENSOR",
    JSON: "STRING",
    NONE: "INT",
}
_JSON_KINDS = {"int", "bool", "dtype", "float", "str", "named_attrs", "object", "None"}
_PLAIN_TRAITS = {"pure", "elementwise", "commutative"}


class OnnxAttribute(NamedTuple):
    """One ONNX attribute. An attr whose type is a union has one for each member."""

    name: str
    kind: str
    """The kind of the value or of its elements; or JSON; or NONE for a flag that means None."""
    is_list: bool
    attr_type: AttrType
    declarations: tuple[Any, ...]
    """The enums and attributes that `attr_type` names."""

    @property
    def proto_type_name(self) -> str:
        """The member of AttributeProto.AttributeType."""
        return _ATTRIBUTE_TYPES[self.kind] + "S" * self.is_list


class OnnxSignature:
    """The attributes and the order of the ports of one op; ValueError if ONNX cannot express it.

    ONNX has one variadic port on each side, which is the last. So the tensors of the dynamic ports
    follow the others, and an attribute gives the length of each dynamic input but the last.
    """

    def __init__(self, spec: OpSpec) -> None:
        if spec.regions:
            raise ValueError("an op with subgraphs cannot be exported to ONNX")
        if spec.parents or set(spec.traits) - _PLAIN_TRAITS:
            raise ValueError("it is part of a graph's structure, which ONNX represents differently")
        for port in spec.inputs + spec.outputs:
            if port.holds not in ("tensor", "any") or port.declared:
                raise ValueError(f"{port.name!r} is not a tensor whose type a rule infers")
            if port.kind == "required" and not ELEMENT_TYPES.keys() & spec.dtypes_of(port):
                raise ValueError(f"ONNX has none of the dtypes of {port.name!r}")
        self.spec = spec
        self.signature = build_signature(spec)
        used_names = {attr.name for attr in self.signature.keywords.values()}
        self.attributes = {
            keyword: _make_attributes(attr, used_names)
            for keyword, attr in self.signature.keywords.items()
        }
        """By the op function's keyword."""
        counted_indices = split_ports(spec.inputs)[1][:-1]
        names = make_unique_names(
            [f"{spec.inputs[index].name}_count" for index in counted_indices], used_names
        )
        self.count_attributes = dict(zip(counted_indices, names, strict=True))
        """The attribute that gives the length of a dynamic input, by the input's index."""


def split_ports(ports: Sequence[Port]) -> tuple[list[int], list[int]]:
    """Return the indices of the ports that have at most one tensor, and of the dynamic ones."""
    dynamic = [index for index, port in enumerate(ports) if port.kind == "dynamic"]
    return [index for index in range(len(ports)) if index not in dynamic], dynamic


def _make_attributes(attr: Attr, used_names: set[str]) -> list[OnnxAttribute]:
    members = parse_attr_type(attr.type).members
    # An omitted attribute means None only if None is the default.
    is_none_implied = not attr.required and attr.default is None
    attributes = [
        _make_attribute(attr, member)
        for member in members
        if member.name != "None" or not is_none_implied
    ]
    has_one_type = sum(attribute.kind != NONE for attribute in attributes) == 1
    for index, attribute in enumerate(attributes):
        if attribute.kind == NONE or not has_one_type:
            name = make_unique_name(
                f"{attr.name}_{attribute.kind}{'s' * attribute.is_list}", used_names
            )
            used_names.add(name)
            attributes[index] = attribute._replace(name=name)
    return attributes


def _make_attribute(attr: Attr, member: AttrType) -> OnnxAttribute:
    element = member.parts[0] if member.name == "list" else member
    declared = {declaration.qualified_name: declaration for declaration in attr.uses}
    kind = "enum" if isinstance(declared.get(element.name), EnumSpec) else element.name
    if member.name == "None":
        return OnnxAttribute(attr.name, NONE, False, member, ())
    if kind in _ATTRIBUTE_TYPES:
        return OnnxAttribute(attr.name, kind, element is not member, member, attr.uses)
    if member.kinds <= _JSON_KINDS | declared.keys():
        return OnnxAttribute(attr.name, JSON, False, member, attr.uses)
    raise ValueError(f"ONNX has no attribute type for {attr.name!r}, which is {attr.type}")


def iter_limitations(onnx_signature: OnnxSignature) -> Iterator[str]:
    """Yield a sentence for each way in which the ONNX op differs from the op function."""
    spec, ports = onnx_signature.spec, onnx_signature.spec.inputs + onnx_signature.spec.outputs
    dtypes = {dtype for port in ports for dtype in spec.dtypes_of(port)}
    used = [name for name, dtype in DTYPES.items() if name in dtypes and dtype.kind != "opaque"]
    if unsupported := [name for name in used if name not in ELEMENT_TYPES]:
        yield f"ONNX has no dtype {join_words(unsupported)}"
    rows = [*spec.rows, *(row for target in spec.targets for row in target.rows)]
    formatted = {cell.port for row in rows for cell in row if cell.format not in (None, ND)}
    if names := {p.name: None for p in ports if p.name in formatted or set(p.formats) - {ND}}:
        yield f"ONNX tensors carry no format, so {join_words(names, 'and')} can only be ND"
    for side, side_ports in (("inputs", spec.inputs), ("outputs", spec.outputs)):
        fixed, dynamic = split_ports(side_ports)
        if len(dynamic) > 1 or fixed + dynamic != sorted(fixed + dynamic):
            order = ", ".join(side_ports[index].name for index in fixed + dynamic)
            yield f"ONNX has one variadic port, which is the last, so the {side} are {order}"
    for keyword, attributes in onnx_signature.attributes.items():
        name = onnx_signature.signature.keywords[keyword].name
        if len(attributes) > 1:
            names_of_members = join_words(attribute.name for attribute in attributes)
            yield f"ONNX has no unions, so attr {name!r} is given as {names_of_members}"
        if any(attribute.kind == JSON for attribute in attributes):
            yield f"ONNX has no type for attr {name!r}, so it is given as JSON text"
    if spec.refs:
        updated = join_words((spec.outputs[index].name for index in spec.refs), "and")
        yield f"ONNX updates nothing in place, so the op returns a new {updated}"
    if spec.verify:
        yield "ONNX does not run its verify function"
    if spec.effect:
        yield "ONNX has no effects, so its tools may reorder the op, or drop it if it is unused"
    if spec.targets:
        yield "ONNX has no targets; their limits hold only inside opreg.backend(target=...)"
