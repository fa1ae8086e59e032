"""Numbers, and the dense and sparse tensors of numbers, in IR text."""

from __future__ import annotations

import math
import re

import numpy as np

from opreg.ir.text.cursor import Cursor, quote_string
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.limits import MAX_CONSTANT_ELEMENTS
from opreg.model.tensor_type import format_shape
from opreg.numerics.cast import make_array, widen_array
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.errors import CallError
from opreg.support.messages import format_count, truncate_repr

type NumberLiteral = str | tuple[str, ...]
"""The token of a number, or the two tokens of a complex number."""

type ElementsLiteral = NumberLiteral | bytes | list[ElementsLiteral]
"""A number, a string, or nested lists of them."""

_NUMBER = re.compile(
    r"\s*(-?0x[0-9A-Fa-f]{1,32}|-?\d+\.\d*(?:[eE][-+]?\d+)?|-?\d{1,40}|true|false)(?![\w.])",
    re.ASCII,
)
_MAX_LISTED_ELEMENTS = 100  # A larger tensor is printed in hex, as MLIR does.


def _has_string_elements(dtype: str) -> bool:
    """Return whether the elements are strings, as MLIR requires of a type that it does not know.

    The element of a dtype that NumPy lacks is the decimal text of its code.
    """
    return dtype == "string" or numpy_dtype(dtype).names is not None


def _is_bit_packed(dtype: str) -> bool:
    return dtype in ("bool", "uint1")


def format_scalar(array: NDArray) -> str:
    """Format one number. MLIR has no literal for NaN or infinity, so those are their bits."""
    value = (array if array.dtype.isbuiltin == 1 else widen_array(array)).item()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, complex):
        parts = array.reshape(1).view(f"f{array.itemsize // 2}")
        return f"({','.join(format_scalar(parts[i, ...]) for i in range(2))})"
    if not isinstance(value, float):
        return str(value)
    if not math.isfinite(value):
        return f"0x{array.tobytes()[::-1].hex().upper()}"
    text = repr(value)
    return text if "." in text else text.replace("e", ".0e")  # MLIR requires the point.


def format_elements(array: NDArray) -> str:
    """Format the contents of `dense<...>`."""
    dtype = get_dtype_name(array.dtype)
    if not array.size:
        return ""
    flat = array.reshape(-1) if any(array.strides) else np.reshape(array.flat[:1], 1)
    if _has_string_elements(dtype):
        items = flat.tolist() if dtype == "string" else flat[dtype].astype(str).tolist()
        texts = list(map(quote_string, items))
    else:
        codes: NDArray = np.ascontiguousarray(flat).view(np.uint8).reshape(len(flat), -1)
        if (codes == codes[0]).all():
            return format_scalar(flat[0, ...])
        if len(flat) > _MAX_LISTED_ELEMENTS:
            return _format_hex(codes, dtype)
        texts = [format_scalar(flat[index, ...]) for index in range(len(flat))]
    if len(set(texts)) == 1:
        return texts[0]
    for size in reversed(array.shape):
        texts = [f"[{', '.join(texts[i : i + size])}]" for i in range(0, len(texts), size)]
    return texts[0]


def _format_hex(codes: NDArray, dtype: str) -> str:
    if _is_bit_packed(dtype):
        data = np.packbits(codes, bitorder="little").tobytes()
    else:
        data = (codes & ((1 << min(DTYPES[dtype].bits or 8, 8)) - 1)).tobytes()
    return f'"0x{data.hex().upper()}"'


def accept_number(cursor: Cursor) -> str | None:
    """Consume a number or a boolean, and return its token."""
    return match[1] if (match := cursor.accept_pattern(_NUMBER)) else None


def parse_number(cursor: Cursor) -> str:
    return accept_number(cursor) or cursor.raise_expected("a number")


def parse_elements(cursor: Cursor) -> ElementsLiteral:
    if cursor.peek_character() == '"':
        return cursor.parse_bytes()
    if cursor.accept_literal("["):
        with cursor.enter_nested("lists"):
            return cursor.parse_list(lambda: parse_elements(cursor), "]")
    if cursor.accept_literal("("):
        return tuple(cursor.parse_list(lambda: parse_number(cursor), ")"))
    return parse_number(cursor)


def decode_scalar(token: NumberLiteral, dtype: str) -> NDArray:
    """Convert a number to an array of rank 0. Raise ValueError if it is not of `dtype`."""
    kind, bits = DTYPES[dtype].kind, DTYPES[dtype].bits or 0
    if isinstance(token, tuple) != (kind == "complex"):
        raise ValueError(f"{truncate_repr(token)} is not a valid {dtype}")
    if isinstance(token, tuple):
        parts = np.stack([decode_scalar(part, f"float{bits // 2}") for part in token])
        return parts.view(numpy_dtype(dtype)).reshape(())
    is_float = "." in token
    if kind == "float" and is_float:
        try:
            return make_array(float(token), dtype)
        except CallError as error:
            raise ValueError(str(error)) from None
    if is_float or (token.isalpha() and not _is_bit_packed(dtype)):
        raise ValueError(f"{token} is not a valid {dtype}")
    if kind == "float" and "0x" not in token:
        raise ValueError(f"{token} is not a valid {dtype}; write {token}.0")
    integer = int(token == "true") if token.isalpha() else int(token, 16 if "x" in token else 10)
    bits = 1 if kind == "bool" else bits
    # MLIR's integers are signless: 255 and -1 are the same i8.
    minimum = -(1 << (bits - 1)) if kind in ("int", "bool") else 0
    if not minimum <= integer < (1 << bits):
        raise ValueError(f"{token} does not fit in {dtype}")
    storage_dtype = numpy_dtype(dtype)
    data = (integer % (1 << bits)).to_bytes(storage_dtype.itemsize, "little")
    return np.frombuffer(data, storage_dtype).reshape(())


def decode_scalar_at(cursor: Cursor, position: int, token: str, dtype: str | None) -> NDArray:
    """Convert a number like `decode_scalar`, but report an error at `position` of the text."""
    try:
        return decode_scalar(token, dtype or "")
    except (CallError, ValueError) as error:
        cursor.raise_error(str(error), position)


def _count_elements(shape: tuple[int, ...]) -> int:
    count = math.prod(shape)
    if max(count, *shape, 0) > MAX_CONSTANT_ELEMENTS:
        raise ValueError(f"a constant may have {MAX_CONSTANT_ELEMENTS:,} elements, not {count:,}")
    return count


def decode_dense(literal: ElementsLiteral | None, dtype: str, shape: tuple[int, ...]) -> NDArray:
    """Convert the contents of `dense<...>` to a read-only array, or raise ValueError."""
    count, has_strings = _count_elements(shape), _has_string_elements(dtype)
    if isinstance(literal, bytes) and not has_strings:
        flat = _decode_raw_elements(decode_hex(literal), dtype, count)
    else:
        leaves = [] if literal is None else _flatten_lists(literal, shape)
        strings = [leaf for leaf in leaves if isinstance(leaf, bytes)]
        numbers = [leaf for leaf in leaves if not isinstance(leaf, bytes)]
        if numbers if has_strings else strings:
            raise ValueError(
                f"the elements of {dtype} are {'strings' if has_strings else 'numbers'}"
            )
        flat = _decode_strings(strings, dtype) if has_strings else _decode_numbers(numbers, dtype)
    if len(flat) not in (1, count):
        raise ValueError(f"{format_count(len(flat), 'element')} do not fill {format_shape(shape)}")
    array = flat.reshape(shape) if len(flat) == count else flat.reshape(())
    return np.broadcast_to(array.astype(numpy_dtype(dtype), copy=False), shape)


def decode_resource(data: bytes, dtype: str, shape: tuple[int, ...]) -> NDArray:
    """Convert the data of a `dense_resource` blob to a read-only array, or raise ValueError.

    Unlike the hex form of `dense`, a blob is never a splat, and it has one byte per `i1`.
    """
    storage_dtype = numpy_dtype(dtype)
    if _has_string_elements(dtype) or (dtype != "bool" and (DTYPES[dtype].bits or 0) < 8):
        raise ValueError(f"a dense_resource of {dtype} is not supported; write it as dense<...>")
    if len(data) != (size := _count_elements(shape) * storage_dtype.itemsize):
        raise ValueError(
            f"the dense_resource has {format_count(len(data), 'byte')}, "
            f"but {dtype}{format_shape(shape)} needs {size}"
        )
    if dtype == "bool":
        return np.broadcast_to(np.frombuffer(data, np.uint8).reshape(shape) != 0, shape)
    return np.frombuffer(data, storage_dtype).reshape(shape)


def decode_sparse(
    indices: ElementsLiteral, values: ElementsLiteral, dtype: str, shape: tuple[int, ...]
) -> NDArray:
    """Convert the contents of `sparse<indices, values>` to a read-only array, or raise ValueError.

    Either literal may be a splat, and the indices into a vector may be a flat list.
    """
    _count_elements(shape)
    count = len(indices) if isinstance(indices, list) else 1
    is_flat = len(shape) == 1 and isinstance(indices, list) and list not in map(type, indices)
    index_shape = (count,) if is_flat else (count, len(shape))
    coordinates = decode_dense(indices, "int64", index_shape).reshape(count, len(shape))
    is_outside = ((coordinates < 0) | (coordinates >= np.array(shape))).any(axis=1)
    if is_outside.any():
        index = coordinates[is_outside][0].tolist()
        raise ValueError(f"the sparse index {index} is outside the shape {format_shape(shape)}")
    array = np.zeros(shape, numpy_dtype(dtype))
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    # MLIR reads the first value of a repeated index.
    offsets, first = np.unique(coordinates @ strides, return_index=True)
    array.reshape(-1)[offsets] = decode_dense(values, dtype, (count,))[first]
    return np.broadcast_to(array, shape)


def decode_hex(text: bytes) -> bytes:
    """Decode the contents of a "0x..." string, or raise ValueError."""
    if not re.fullmatch(rb"0x[0-9A-Fa-f]*", text) or len(text) % 2:
        raise ValueError('the bytes of a tensor are written as "0x" and pairs of hex digits')
    return bytes.fromhex(text[2:].decode())


def _flatten_lists(literal: ElementsLiteral, shape: tuple[int, ...]) -> list[NumberLiteral | bytes]:
    level = [literal]
    for size in shape if isinstance(literal, list) else ():
        lists = [item for item in level if isinstance(item, list) and len(item) == size]
        if len(lists) < len(level):
            raise ValueError(f"the lists do not have the shape {format_shape(shape)}")
        level = [item for items in lists for item in items]
    leaves = [item for item in level if not isinstance(item, list)]
    if len(leaves) < len(level):
        raise ValueError(f"the lists are deeper than the shape {format_shape(shape)}")
    return leaves


def _decode_numbers(tokens: list[NumberLiteral], dtype: str) -> NDArray:
    encodings = {token: decode_scalar(token, dtype).tobytes() for token in set(tokens)}
    return np.frombuffer(b"".join(map(encodings.__getitem__, tokens)), numpy_dtype(dtype))


def _decode_strings(strings: list[bytes], dtype: str) -> NDArray:
    if dtype == "string":
        return np.array([string.decode() for string in strings], numpy_dtype(dtype))
    try:
        return np.array([(int(string),) for string in strings], numpy_dtype(dtype))
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _decode_raw_elements(raw: bytes, dtype: str, count: int) -> NDArray:
    data, storage_dtype = np.frombuffer(raw, np.uint8), numpy_dtype(dtype)
    if _is_bit_packed(dtype) and len(data) in (1, -(-count // 8)):
        is_splat = len(data) * 8 < count
        data = np.unpackbits(data, count=1 if is_splat else count, bitorder="little")
    if len(data) % storage_dtype.itemsize:
        raise ValueError(
            f"{format_count(len(data), 'byte')} are not a whole number of {dtype} elements"
        )
    return data.view(storage_dtype)
