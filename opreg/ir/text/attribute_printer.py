"""Formats types and attribute values; those of a dialect follow its assembly formats."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opreg.device.tensors import get_array_family, get_tensor_type, to_host
from opreg.ir.text.cursor import format_name, quote_string
from opreg.ir.text.dense import format_elements, format_scalar
from opreg.ir.text.irdl import IRDL_MODE, to_irdl_name, uses_irdl_syntax
from opreg.ir.text.types import ELEMENT_TYPE_BY_DTYPE, format_builtin_type
from opreg.model.assembly import IDENTIFIER, FormatElement, is_bare_list, parse_format
from opreg.model.attrs import Attr
from opreg.model.declared import Attribute, Enum, Flags, Type
from opreg.model.formats import ND
from opreg.model.index_map import IndexMap
from opreg.model.ir_types import FunctionType, ScalarType, Symbol, Verbatim
from opreg.model.limits import INT64_MIN
from opreg.model.tensor_type import TensorType
from opreg.numerics.formatted import Formatted, get_storage, to_format
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr

_PRETTY_FORM = re.compile(rf"{IDENTIFIER}(<.*>)?", re.DOTALL)
_INTEGER_KINDS = ({"int"}, {"int", "None"})


class _Token(NamedTuple):
    """A literal of an assembly format, or the text of a parameter."""

    text: str
    is_literal: bool


def format_type(value_type: TensorType | FunctionType) -> str:
    """Format a type in MLIR's syntax. Raise CallError if MLIR cannot express it."""
    if isinstance(value_type, FunctionType):
        inputs, results = map(format_type, value_type.inputs), map(format_type, value_type.results)
        return format_signature(list(inputs), list(results))
    if isinstance(value_type, Type):
        return _format_dialect_item("!", value_type)
    return format_builtin_type(value_type)


def format_signature(inputs: Sequence[str], results: Sequence[str]) -> str:
    """Format a function type from the texts of its input and result types."""
    result_text = results[0] if len(results) == 1 else f"({', '.join(results)})"
    return f"({', '.join(inputs)}) -> {result_text}"


@lru_cache(maxsize=1024, typed=True)
def _format_enum_case(case: Enum | Flags, _is_irdl_mode: bool) -> str:
    return _format_dialect_item("#", case)


def format_attr(attr: Attr, value: object) -> str:
    """Format the value of a declared attr, in the attr's storage type."""
    if attr.storage is None and isinstance(value, Enum | Flags):
        return _format_enum_case(value, IRDL_MODE.get())
    kinds = attr.kinds
    if type(value) is tuple and kinds in _INTEGER_KINDS and "list[list" not in attr.type:
        if INT64_MIN in value and "None" in kinds:
            raise CallError(f"attr {attr.name!r} holds {INT64_MIN}, which in text means None")
        items = ", ".join([str(INT64_MIN if item is None else item) for item in value])
        return f"array<{attr.storage or 'i64'}{': ' if value else ''}{items}>"
    return format_attribute(value, attr.storage, is_dtype="dtype" in kinds and "str" not in kinds)


def format_attribute(value: object, storage: str | None = None, is_dtype: bool = False) -> str:
    """Format a value as an attribute. `storage` is the type of its numbers."""
    match value:
        case None:
            return "unit"
        case bool():
            return str(value).lower()
        case Attribute() | Enum() | Flags() if storage is None:
            return _format_dialect_item("#", value)
        case int():
            return f"{int(value)} : {storage or 'i64'}"
        case float():
            array = np.array(value, "float32" if storage == "f32" else "float64")
            return f"{format_scalar(array)} : {storage or 'f64'}"
        case str() if is_dtype:
            return ELEMENT_TYPE_BY_DTYPE[value]
        case str() | bytes() | IndexMap():
            return quote_string(value if isinstance(value, bytes) else str(value))
        case tuple():
            return f"[{', '.join([format_attribute(item, storage, is_dtype) for item in value])}]"
        case Mapping():
            items = sorted(value.items())
            entries = (f"{format_name(key)} = {format_attribute(item)}" for key, item in items)
            return f"{{{', '.join(entries)}}}"
        case Symbol():
            return f"@{format_name(value.name)}"
        case Verbatim():
            return value.text
        case TensorType() | FunctionType():
            return format_type(value)
    if get_array_family(value) is not None or isinstance(value, np.generic):
        return format_constant(value)
    raise CallError(f"{truncate_repr(value)} has no form in IR text, which cannot name code")


def format_constant(tensor: object, declared_type: TensorType | None = None) -> str:
    """Format an array as a number if `declared_type` is a scalar type, otherwise as `dense`."""
    if type(declared_type) is ScalarType:
        if (type_text := format_type(declared_type)).startswith(("!", "complex", "ui")):
            raise CallError(f"MLIR has no scalar constant of {declared_type}")
        text = format_scalar(np.asarray(tensor))
        return text if declared_type.dtype == "bool" else f"{text} : {type_text}"
    host_tensor = to_host(tensor)
    tensor_type = get_tensor_type(host_tensor)
    if declared_type is not None and declared_type.is_explicitly_signed:
        tensor_type = tensor_type.with_explicit_sign()
    if type(host_tensor) is Formatted:  # Print logical elements; the parser restores the layout.
        if get_storage(host_tensor).shape != tensor_type.storage_shape:
            raise CallError(
                f"IR text cannot express that {tensor_type} has a C0 of {host_tensor.c0}"
            )
        host_tensor = to_format(host_tensor, ND)
    return f"dense<{format_elements(host_tensor)}> : {format_type(tensor_type)}"


def _format_dialect_item(sigil: str, value: Any) -> str:
    """Format a dialect's type, attribute or enum case."""
    declaration = value.spec
    values = {"value": value} if isinstance(value, Enum | Flags) else value.parameters
    parameters = {parameter.name: parameter for parameter in declaration.parameters}
    if uses_irdl_syntax(declaration.dialect):  # IRDL has no formats; parameters are attributes.
        items = [quote_string(str(value))]
        if isinstance(value, Attribute | Type):
            items = [format_attr(parameter, values[name]) for name, parameter in parameters.items()]
        name = f"{to_irdl_name(declaration.dialect)}.{to_irdl_name(declaration.mnemonic)}"
        return f"{sigil}{name}<{', '.join(items)}>" if items else f"{sigil}{name}"
    elements = parse_format(declaration.format, declaration.parameters)
    body = declaration.mnemonic + _join_tokens(_iter_tokens(elements, parameters, values))
    if _PRETTY_FORM.fullmatch(body) and _is_single_group(body):
        return f"{sigil}{declaration.dialect}.{body}"
    return f"{sigil}{declaration.dialect}<{body}>"


def _is_single_group(body: str) -> bool:
    """Return whether the first `<` closes only at the end, as MLIR's pretty form requires."""
    depth = 0
    for match in re.finditer(r'"[^"]*"|->|[<>]', body):
        depth += {"<": 1, ">": -1}.get(match[0], 0)
        if not depth and match.end() < len(body):
            return False
    return True


def _iter_tokens(
    elements: Sequence[FormatElement], parameters: Mapping[str, Attr], values: Mapping[str, object]
) -> Iterator[_Token]:
    def is_default(name: str) -> bool:
        parameter = parameters[name]
        if parameter.required:
            return False
        return repr(values[name]) == repr(parameter.validate_value(parameter.default))

    for index, (kind, text, parts) in enumerate(elements):
        if kind == "literal":
            yield _Token(text, True)
        elif kind == "parameter":
            is_bare = is_bare_list(elements, index)
            yield _Token(_format_parameter(values[text], parameters[text], is_bare), False)
        elif kind == "group" and not is_default(text):
            yield from _iter_tokens(parts, parameters, values)
        elif kind == "struct":
            names = [part.text for part in parts if not is_default(part.text)]
            entries = [f"{n} = {_format_parameter(values[n], parameters[n])}" for n in names]
            yield _Token(", ".join(entries), False)


def _format_parameter(value: object, parameter: Attr, is_bare: bool = False) -> str:
    """Format like an attribute, but omit the dialect prefix or type that the parameter implies."""
    if type(value) is tuple:
        items = ", ".join([_format_parameter(item, parameter) for item in value])
        return items if is_bare else f"[{items}]"
    if isinstance(value, Flags):
        cases = ", ".join(map(format_name, filter(None, str(value).split(","))))
        return (cases or '""') if is_bare or "," not in cases else quote_string(str(value))
    if isinstance(value, Enum):
        return format_name(str(value))
    text = format_attribute(value, is_dtype="dtype" in parameter.type)
    return text.partition(" : ")[0] if type(value) in (int, float) else text


def _join_tokens(tokens: Iterable[_Token]) -> str:
    """Join tokens with the spacing of MLIR's generated printers."""
    pieces, allows_space, follows_punctuation = [], True, False
    for text, is_literal in tokens:
        if is_literal and not text.strip():
            pieces.append(text)
            allows_space, follows_punctuation = False, not text
            continue
        unspaced = ">)}]," if follows_punctuation else "<>(){}[],"
        if is_literal:
            needs_space = allows_space and not (len(text) == 1 and text in unspaced)
        else:
            needs_space = allows_space or not follows_punctuation
        pieces.append(f" {text}" if needs_space and text else text)
        allows_space = not is_literal or text not in ("<", "(", "[")
        follows_punctuation = is_literal and not re.match(IDENTIFIER, text)
    return "".join(pieces)
