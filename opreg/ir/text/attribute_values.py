"""Converts parsed attributes to the values that a Python caller passes for an attr."""

from collections.abc import Container
from typing import Any, NamedTuple

from opreg.ir.text.types import SCALAR_TYPES
from opreg.model.attrs import Attr
from opreg.model.ir_types import ScalarType, are_compatible
from opreg.model.limits import INT64_MIN
from opreg.model.tensor_type import TensorType
from opreg.support.messages import truncate_repr


class TypedLiteral(NamedTuple):
    """A number, a tensor or an `array<...>` of numbers, with the type that the text gives it."""

    value: Any
    type: TensorType
    is_array: bool = False


def to_attr_value(parsed: object, kinds: Container[str]) -> Any:
    """Convert a result of `AttributeParser.parse_attribute` for an attr whose type has `kinds`."""
    if isinstance(parsed, TypedLiteral):
        if parsed.is_array:
            return [None if "None" in kinds and n == INT64_MIN else n for n in parsed.value]
        return parsed.value.item() if type(parsed.type) is ScalarType else parsed.value
    if isinstance(parsed, list):
        return [to_attr_value(item, kinds) for item in parsed]
    if isinstance(parsed, dict):
        return {key: to_attr_value(item, ()) for key, item in parsed.items()}
    if isinstance(parsed, bytes) and "bytes" not in kinds:
        try:
            return parsed.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            return parsed
    return parsed.dtype if type(parsed) is ScalarType and "dtype" in kinds else parsed


def find_storage_error(attr: Attr, parsed: object) -> str | None:
    """Return an error message if a number or array lacks the attr's `storage` type."""
    if attr.storage not in SCALAR_TYPES:
        return None
    is_list = attr.type.startswith("list[int")
    if isinstance(parsed, TypedLiteral):
        has_storage_type = are_compatible(parsed.type, SCALAR_TYPES[attr.storage])
        if (has_storage_type and parsed.is_array == is_list) or attr.type.startswith("list[list"):
            return None
    elif isinstance(parsed, list) and not is_list:
        return next(filter(None, (find_storage_error(attr, item) for item in parsed)), None)
    elif parsed is None:
        return None
    expected = f"array<{attr.storage}: ...>" if is_list else f"a number of type {attr.storage}"
    actual = "" if isinstance(parsed, TypedLiteral) else f", got {truncate_repr(parsed)}"
    return f"must be {expected}{actual}"
