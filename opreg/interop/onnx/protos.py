"""Encodes and decodes types, arrays and attr values as ONNX messages. Errors are ValueErrors."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, TensorProto, TensorShapeProto, TypeProto, helper, numpy_helper

from opreg.device.tensors import get_tensor_type, to_host
from opreg.interop.onnx.signature import ELEMENT_TYPES, JSON, NONE, OnnxAttribute
from opreg.model.attrs import Attr, AttrType, WrongTypeError
from opreg.model.declared import to_definition_value
from opreg.model.dims import Dim, make_symbol, parse_size
from opreg.model.formats import ND
from opreg.model.tensor_type import TensorType
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.messages import join_words

_CODES: dict[str, int] = {dtype: getattr(TensorProto, n) for dtype, n in ELEMENT_TYPES.items()}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_EXACT_PREFIX = "__exact_"
"""The name prefix of a float attribute's float64 copy. ONNX ignores names that start with "__"."""

type AttributeLookup = Callable[[str], AttributeProto | None]


def encode_dtype(dtype: str | None) -> int:
    if dtype not in _CODES:
        raise ValueError(f"ONNX has no dtype {dtype}")
    return _CODES[dtype]


def decode_dtype(code: int) -> str:
    if code not in _DTYPES:
        names = {number: name for name, number in TensorProto.DataType.items()}
        raise ValueError(f"opreg has no dtype for ONNX's {names.get(code, code)}")
    return _DTYPES[code]


def encode_type(tensor_type: TensorType) -> TypeProto:
    if tensor_type.format != ND:
        raise ValueError(f"ONNX tensors cannot be in format {tensor_type.format}")
    shape: Any = tensor_type.shape and [
        str(dim) if isinstance(dim, Dim) else dim for dim in tensor_type.shape
    ]
    return helper.make_tensor_type_proto(encode_dtype(tensor_type.dtype), shape)


def decode_type(proto: TypeProto, values: tuple[Any, ...] | None = None) -> TensorType:
    if not proto.HasField("tensor_type"):
        raise ValueError(f"an input is a {proto.WhichOneof('value')}, not a tensor")
    tensor = proto.tensor_type
    shape = tuple(map(_decode_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    dtype = decode_dtype(tensor.elem_type) if tensor.elem_type else None
    return TensorType.create_unchecked(dtype, shape, ND, values)


def _decode_dim(dim: TensorShapeProto.Dimension) -> int | Dim | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    if dim.dim_param in ("", "?"):
        return None
    # Only text in opreg's own normal form is an expression: "batch-size" is one name.
    try:
        size = parse_size(dim.dim_param)
    except ValueError:
        return make_symbol(dim.dim_param)
    return size if isinstance(size, Dim) and size == dim.dim_param else make_symbol(dim.dim_param)


def to_onnx_array(array: NDArray) -> NDArray:
    """Convert strings to objects, as ONNX stores them."""
    return array.astype(object) if array.dtype.kind == "T" else array


def from_onnx_array(array: object) -> NDArray:
    result: NDArray = np.asarray(array)
    return result.astype(numpy_dtype("string")) if result.dtype.kind in "OU" else result


def encode_tensor(tensor: object, name: str | None = None) -> TensorProto:
    encode_type(get_tensor_type(tensor))  # Raises for a dtype or format that ONNX lacks.
    return numpy_helper.from_array(to_onnx_array(to_host(tensor)), name)


def decode_tensor(proto: TensorProto) -> NDArray:
    return from_onnx_array(numpy_helper.to_array(proto))


def _round_to_shortest(number: float) -> float:
    """Return the shortest decimal that rounds to the same float32, so that 1e-5 stays 1e-5."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


def _encode_json(value: object) -> str:
    try:
        return json.dumps(to_definition_value(value), default=dict)
    except (TypeError, ValueError):
        raise ValueError("JSON cannot hold its value") from None


def _decode_bool(number: int) -> bool:
    if number not in (0, 1):
        raise ValueError(f"it must be 0 or 1, got {number}")
    return bool(number)


class _Codec(NamedTuple):
    """Converts one element between an attr value and an ONNX attribute."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_CODECS = {
    "int": _Codec(int, int),
    "bool": _Codec(int, _decode_bool),
    "dtype": _Codec(encode_dtype, decode_dtype),
    "float": _Codec(float, _round_to_shortest),
    "str": _Codec(str.encode, bytes.decode),
    "bytes": _Codec(bytes, bytes),
    "index_map": _Codec(str, bytes.decode),
    "enum": _Codec(str, bytes.decode),
    "tensor": _Codec(encode_tensor, decode_tensor),
    JSON: _Codec(_encode_json, json.loads),
    NONE: _Codec(lambda _: 1, lambda _: None),
}
"""The codec for each `OnnxAttribute.kind`."""


def encode_attr(attributes: Sequence[OnnxAttribute], value: Any) -> Iterator[AttributeProto]:
    """Yield the attribute for a checked `value`, and a float64 copy if float32 would change it."""
    by_type = {attribute.attr_type: attribute for attribute in attributes}
    union = AttrType("union", tuple(by_type))
    try:
        member, _ = union.match_union_member(value, attributes[0].declarations)
    except WrongTypeError:
        return  # None, which an absent attribute stands for.
    attribute = by_type[member]
    encode = _CODECS[attribute.kind].encode
    payload = list(map(encode, value)) if attribute.is_list else encode(value)
    yield helper.make_attribute(
        attribute.name, payload, attr_type=getattr(AttributeProto, attribute.proto_type_name)
    )
    if attribute.kind == "float" and not _is_read_as(payload, payload):
        yield helper.make_attribute(
            _EXACT_PREFIX + attribute.name, encode_tensor(np.array(payload, float))
        )


def _is_read_as(written: Any, read: Any) -> bool:
    """Return whether the floats `written` to a float32 attribute are decoded as `read`."""
    return np.array_equal(
        list(map(_round_to_shortest, np.ravel(written))), np.ravel(read), equal_nan=True
    )


def decode_attr(
    attr: Attr, attributes: Sequence[OnnxAttribute], lookup: AttributeLookup
) -> list[object]:
    """Return `[value]` if the node sets `attr`, otherwise `[]`."""
    present = [
        (attribute, proto)
        for attribute in attributes
        if (proto := lookup(attribute.name)) is not None and (attribute.kind != NONE or proto.i)
    ]
    if len(present) > 1:
        raise ValueError(
            f"give only one of {join_words((attribute.name for attribute, _ in present), 'and')}"
        )
    if not present and attr.required:
        raise ValueError(
            f"the attribute {join_words(attribute.name for attribute in attributes)} is missing"
        )
    return [_decode_value(attribute, proto, lookup) for attribute, proto in present]


def _decode_value(
    attribute: OnnxAttribute, proto: AttributeProto, lookup: AttributeLookup
) -> object:
    if proto.type != getattr(AttributeProto, attribute.proto_type_name):
        raise ValueError(f"attribute {attribute.name!r} must be {attribute.proto_type_name}")
    payload, decode = helper.get_attribute_value(proto), _CODECS[attribute.kind].decode
    try:
        value = list(map(decode, payload)) if attribute.is_list else decode(payload)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"attribute {attribute.name!r}: {error}") from None
    if (
        attribute.kind == "float"
        and (exact_proto := lookup(_EXACT_PREFIX + attribute.name)) is not None
    ):
        exact = decode_tensor(exact_proto.t).tolist()
        # A tool that changed the attribute will not have changed the float64 copy.
        return exact if _is_read_as(exact, value) else value
    return value
