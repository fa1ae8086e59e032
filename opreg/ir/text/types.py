"""MLIR's spelling of the built-in types."""

import re
from functools import lru_cache

from opreg.ir.text.cursor import quote_string
from opreg.model.dialect import CORE
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.ir_types import INDEX, ScalarType
from opreg.model.tensor_type import TensorType
from opreg.support.errors import CallError

_FLOAT_SPELLINGS = {
    "bfloat16": "bf16",
    "float8_e5m2": "f8E5M2",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e8m0fnu": "f8E8M0FNU",
    "float6_e3m2fn": "f6E3M2FN",
    "float6_e2m3fn": "f6E2M3FN",
    "float4_e2m1fn": "f4E2M1FN",
}
_KIND_PREFIXES = {"float": "f", "int": "i", "uint": "ui"}


def _format_dtype(dtype: str | None) -> str:
    if dtype is None:
        return f"!{CORE}.unknown"
    kind, bits = DTYPES[dtype].kind, DTYPES[dtype].bits
    if kind == "complex":
        return f"complex<f{(bits or 0) // 2}>"
    if dtype == f"{kind}{bits}" and kind in _KIND_PREFIXES:
        return f"{_KIND_PREFIXES[kind]}{bits}"
    return "i1" if dtype == "bool" else _FLOAT_SPELLINGS.get(dtype, f"!{CORE}.{dtype}")


ELEMENT_TYPE_BY_DTYPE = {dtype: _format_dtype(dtype) for dtype in (*DTYPES, None)}
"""The element type of each dtype. A dtype that MLIR lacks is a type of the core dialect."""

DTYPE_BY_ELEMENT_TYPE = {text: dtype for dtype, text in ELEMENT_TYPE_BY_DTYPE.items()} | {
    f"s{text}": dtype
    for dtype, text in ELEMENT_TYPE_BY_DTYPE.items()
    if re.fullmatch(r"i\d+", text)
}
"""The dtype of each element type."""


def is_signed_spelling(element: str) -> bool:
    """Return whether an element type is explicitly signed; see Note [explicitly signed types]."""
    return element.startswith("si") and element != "si1"


SCALAR_TYPES = {"index": INDEX} | {
    text: ScalarType(dtype).with_explicit_sign(is_signed_spelling(text))
    for text, dtype in DTYPE_BY_ELEMENT_TYPE.items()
    if dtype
}


@lru_cache(maxsize=4096)
def format_builtin_type(value_type: TensorType) -> str:
    """Format a scalar or tensor type. Raise CallError if MLIR cannot express it."""
    element = ELEMENT_TYPE_BY_DTYPE[value_type.dtype]
    if value_type.is_explicitly_signed:
        element = f"s{element}"
    if type(value_type) is ScalarType:
        return "index" if value_type == INDEX else element
    shape, format = value_type.shape, value_type.format
    if shape is None and format != ND:
        raise CallError(f"MLIR has no type for {value_type}, which has a format but no rank")
    dims = ["*"] if shape is None else [str(dim) if type(dim) is int else "?" for dim in shape]
    encoding = "" if format == ND else f", {quote_string(format)}"
    return f"tensor<{'x'.join([*dims, element])}{encoding}>"
