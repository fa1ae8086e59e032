"""Construction of an Attr from its validated definition data."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from opreg.define.keys import ATTR_KEYS
from opreg.define.located_data import KeyPath
from opreg.define.schema import ItemData
from opreg.define.type_strings import TYPE_NAME
from opreg.define.value_types import ParseContext
from opreg.device.tensors import get_array_family, get_tensor_type, read_values, to_host
from opreg.model.attrs import INTEGER_STORAGE, KINDS, Attr, AttrType, parse_attr_type
from opreg.model.declared import EnumSpec, ParametricSpec, to_definition_value
from opreg.model.dialect import DialectSpec
from opreg.model.spec import TensorValue
from opreg.model.tensor_type import TensorType
from opreg.numerics.cast import make_array
from opreg.support.caches import put_bounded
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name, truncate_repr

_CHOICE_KINDS = frozenset(["int", "float", "bool", "str", "dtype", "None"])
_KINDS_WITHOUT_DEFAULTS = frozenset(["type", "symbol", "function_type"])

_attr_cache: dict[str | None, Attr] = {}
"""Attrs by the repr of their data. The ops of a source tree repeat a few definitions."""


class AttrError(ValueError):
    """The definition of an attr is invalid. The message continues "attr 'name' ...".

    Attributes:
        key: The key of the definition that is at fault.
    """

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class _RaisingContext(ParseContext):
    def report_error(self, path: KeyPath, message: str) -> None:
        raise AttrError(str(path[0]), f"has an invalid {path[0]!r}: {message}")


def build_attr(name: str, data: ItemData, inherited: Attr | None, scope: DialectSpec) -> Attr:
    """Build an attr, or raise AttrError. `inherited` supplies the keys that `data` omits."""
    type_text = data.get("type", "")
    if type_text and not type_text.replace("None", "").islower():
        type_text, uses = _qualify_declarations(type_text, scope)
        return _build_uncached(name, {**data, "type": type_text}, inherited, uses)
    cache_key = repr(data) if inherited is None and "tensor" not in type_text else None
    if (attr := _attr_cache.get(cache_key)) is None:
        attr = _build_uncached(name, data, inherited, ())
        if cache_key is not None:
            put_bounded(_attr_cache, cache_key, attr)
    return Attr(name, *attr[1:])


def _qualify_declarations(
    type_text: str, scope: DialectSpec
) -> tuple[str, tuple[EnumSpec | ParametricSpec, ...]]:
    """Return `type_text` with its enums and attributes qualified, and their declarations."""
    candidates = [
        item for dialect in scope.iter_visible_dialects() for item in dialect.attr_declarations
    ]
    uses = []

    def qualify_name(match: re.Match[str]) -> str:
        name = match[0]
        if name in KINDS or name == "list":
            return name
        if (declaration := scope.find(name)) not in candidates:
            names = [*(item.name for item in candidates), *KINDS, "list[int]", "list[float]"]
            raise AttrError("type", f"has an {format_unknown_name('attr type', name, names)}")
        uses.append(declaration)
        return str(declaration.qualified_name)

    return TYPE_NAME.sub(qualify_name, type_text), tuple(dict.fromkeys(uses))


def _build_uncached(
    name: str, data: ItemData, inherited: Attr | None, uses: tuple[EnumSpec | ParametricSpec, ...]
) -> Attr:
    if inherited is None and "type" not in data:
        raise AttrError("type", "has no 'type'")
    base = inherited or Attr(name, "")
    try:
        attr_type = parse_attr_type(data.get("type", base.type))
    except ValueError as error:
        message = f"has an {error}" if "unknown" in str(error) else str(error)
        raise AttrError("type", message) from None
    attr = base._replace(
        name=name,
        type=str(attr_type),
        required=data.get("required", base.required and "default" not in data),
        default=None,
        min=data.get("min", base.min),
        max=data.get("max", base.max),
        choices=(),
        examples=(),
        uses=uses if "type" in data else base.uses,
        **ATTR_KEYS.parse_fields(data, base, (), _RaisingContext()),
    )
    if attr.min is not None or attr.max is not None:
        _check_range(attr_type, attr.min, attr.max)
    if attr_type.kinds - KINDS.keys() - {item.qualified_name for item in attr.uses}:
        raise AttrError("type", f"has an unknown attr type {attr.type!r}")
    if attr.storage or attr.refers:
        _check_ir_keys(attr, data.get("default"))
    if "choices" in data or base.choices:
        attr = attr._replace(choices=_parse_choices(attr, data.get("choices", base.choices)))
    if examples := data.get("examples", base.examples):
        try:
            attr = attr._replace(
                examples=to_definition_value(tuple(map(attr.validate_value, examples)))
            )
        except ValueError as error:
            raise AttrError("examples", f"has a bad example: it {error}") from None
    default = data.get("default", base.default)
    if default is None or (isinstance(default, str) and _is_none_literal(default, attr)):
        return attr
    return attr._replace(default=_parse_default(attr, attr_type, default))


def _is_none_literal(text: str, attr: Attr) -> bool:
    """Return whether `text` is Python's spelling of null, and not a string or an enum case."""
    if text != "None" or "str" in attr.type:
        return False
    enums = (item for item in attr.uses if isinstance(item, EnumSpec))
    return not any(case.spelling == text for enum in enums for case in enum.cases)


def _parse_default(attr: Attr, attr_type: AttrType, default: object) -> object:
    try:
        if attr_type.kinds & _KINDS_WITHOUT_DEFAULTS and default != []:
            raise ValueError(f"must be omitted, as a definition has no syntax for {attr.type}")
        if "tensor" in attr.type or "bytes" in attr.type:
            default = _decode_default(default, attr_type)
        return (
            default
            if type(default) is TensorValue
            else to_definition_value(attr.validate_value(default))
        )
    except (CallError, ValueError) as error:
        hint = "; put it in quotes" if "must be str, got" in str(error) else ""
        raise AttrError("default", f"has a bad default: it {error}{hint}") from None


def _check_ir_keys(attr: Attr, default: object) -> None:
    """Check `storage` and `refers` against the attr's type."""
    kinds = attr.kinds - {"None"}
    is_enum = bool(attr.uses) and all(isinstance(item, EnumSpec) for item in attr.uses)
    is_compatible = {
        **dict.fromkeys(INTEGER_STORAGE, kinds == {"int"} or is_enum),
        **dict.fromkeys(("f32", "f64"), kinds == {"float"}),
        "unit": attr.type == "bool" and default is False,
        "result": attr.type == "tensor",
    }
    if attr.storage and not is_compatible[attr.storage]:
        hint = "; that is for a bool whose default is false" if attr.storage == "unit" else ""
        raise AttrError("storage", f"is {attr.type}, and cannot be stored as {attr.storage}{hint}")
    if attr.refers and "symbol" not in kinds:
        raise AttrError("refers", f"is {attr.type}, and only a symbol refers to an op")


def _check_range(attr_type: AttrType, low: float | None, high: float | None) -> None:
    key = "min" if low is not None else "max"
    if not attr_type.kinds & {"int", "float"}:
        raise AttrError(key, f"is {attr_type}, which cannot have a {key}")
    if not (-math.inf if low is None else low) <= (math.inf if high is None else high):
        raise AttrError(key, f"can have no value between min {low} and max {high}")


def _parse_choices(attr: Attr, choices: Sequence[object]) -> tuple[object, ...]:
    kinds = [kind for kind in KINDS if kind in attr.kinds]
    if not choices or not _CHOICE_KINDS.issuperset(kinds):
        raise AttrError(
            "choices", f"is {attr.type}, and cannot have the choices {truncate_repr(choices)}"
        )
    element = attr._replace(type=" | ".join(kinds), required=True)
    try:
        return tuple(
            dict.fromkeys(element.validate_value(item) for item in choices if item is not None)
        )
    except ValueError as error:
        raise AttrError("choices", f"has a bad choice: it {error}") from None


def _decode_default(default: object, attr_type: AttrType) -> object:
    """Convert the defaults for which YAML has no notation: bytes and tensors."""
    if isinstance(default, list | tuple) and type(default) is not TensorValue:
        if "tensor" in attr_type.kinds and default:
            raise ValueError("must be empty, as it is a list of tensors")
        return [_decode_default(item, attr_type) for item in default]
    if isinstance(default, str) and not attr_type.kinds & {"str", "tensor"}:
        return default.encode()
    if "tensor" in attr_type.kinds and attr_type.name != "list":
        return _to_tensor_value(default)
    return default


def _to_tensor_value(value: object) -> object:
    """Convert an array, or a mapping of dtype, shape and data. Return other values unchanged."""
    if isinstance(value, Mapping):
        if value.keys() != {"dtype", "shape", "data"}:
            raise ValueError(
                f"must have the keys dtype, shape and data, got {truncate_repr(list(value))}"
            )
        declared: Any = TensorType(value["dtype"], value["shape"], values=value["data"])
        try:
            value = make_array(declared.values, declared.dtype or "float32").reshape(declared.shape)
        except CallError as error:
            raise ValueError(f"has bad data: {error}") from None
    if get_array_family(value) is None:
        return value
    tensor_type: Any = get_tensor_type(value)
    elements = read_values(to_host(value))
    if not isinstance(elements, tuple) or "complex" in tensor_type.dtype:
        raise ValueError("must be a small tensor of real numbers")
    data = tuple(element if element == element else math.nan for element in elements)
    return TensorValue(tensor_type.dtype, tensor_type.shape, data)
