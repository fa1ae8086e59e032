"""Attrs and their types: parsing of a type, and normalization of its values."""

from __future__ import annotations

import ast
import math
import numbers
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg.model.dtypes import get_dtype_name
from opreg.model.index_map import IndexMap, as_index_map
from opreg.model.ir_types import FunctionType, ScalarType, Symbol, Verbatim
from opreg.model.limits import INT64_MAX, INT64_MIN, MAX_NESTING
from opreg.model.syntax import parse_expression
from opreg.model.tensor_type import TensorType
from opreg.support.errors import CallError
from opreg.support.messages import format_suggestion, format_unknown_name, join_words, truncate_repr

if TYPE_CHECKING:
    from opreg.model.declared import EnumSpec, ParametricSpec

type _Declarations = tuple[EnumSpec | ParametricSpec, ...]


class WrongTypeError(ValueError):
    """A value has the wrong type, as opposed to an invalid value of the right type."""


class NamedAttrs(Mapping[str, Any]):
    """The immutable, hashable value of a `named_attrs` attr.

    Args:
        items: The entries, which are copied.
    """

    def __init__(self, items: Mapping[str, object]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return f"NamedAttrs({self._items!r})"


def _require_type(condition: bool) -> None:
    if not condition:
        raise WrongTypeError


def _to_int(value: Any) -> int:
    if type(value) is not int:
        _require_type(isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not INT64_MIN <= value <= INT64_MAX:
        raise ValueError(f"{truncate_repr(value)} does not fit in 64 bits")
    return int(value)


def _to_float(value: Any) -> float:
    _require_type(isinstance(value, float | numbers.Real) and not isinstance(value, bool))
    try:
        # Every NaN is the same object, so that equal definitions compare equal.
        return math.nan if value != value else float(value)
    except OverflowError:
        raise ValueError(f"{truncate_repr(value)} is too large for a float") from None


def _to_bool(value: object) -> bool:
    _require_type(type(value).__name__ == "bool")  # NumPy's too, without importing it.
    return bool(value)


def _to_str(value: Any) -> str:
    _require_type(isinstance(value, str))
    return str.__str__(value)


def _to_bytes(value: Any) -> bytes:
    _require_type(isinstance(value, bytes | bytearray))
    return bytes(value)


def _to_dtype(value: object) -> str:
    _require_type(isinstance(value, str | type) or hasattr(value, "itemsize"))
    return get_dtype_name(value)


def _to_tensor(value: object) -> object:
    _require_type(hasattr(value, "shape") and hasattr(value, "dtype"))
    return value


def _to_none(value: object) -> None:
    _require_type(value is None)


def _to_named_attrs(value: Any, depth: int = 0) -> NamedAttrs:
    _require_type(isinstance(value, Mapping) and all(isinstance(key, str) for key in value))
    return NamedAttrs({key: _freeze_value(item, depth + 1) for key, item in value.items()})


def _freeze_value(value: object, depth: int) -> object:
    if depth > MAX_NESTING:
        raise ValueError(f"the value is nested more than {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return _to_named_attrs(value, depth)
    if isinstance(value, list | tuple):
        return tuple(_freeze_value(item, depth + 1) for item in value)
    _require_type(value is None or isinstance(value, bool | int | float | str | bytes))
    return value


def _to_index_map(value: Any) -> IndexMap:
    _require_type(isinstance(value, str) or callable(value))
    return as_index_map(value)


def _to_function(value: object) -> object:
    _require_type(callable(value))
    return value


def _to_graph(value: object) -> object:
    return value if hasattr(value, "terminator") else _to_function(value)  # A Block or a function.


def _to_type(value: object) -> TensorType:
    if isinstance(value, TensorType):
        return value
    try:
        return ScalarType(value if isinstance(value, str) else _to_dtype(value))
    except CallError as error:
        raise ValueError(str(error).partition(": ")[2]) from None


def _make_instance_check(expected_class: type) -> Callable[[object], object]:
    def check_instance(value: object) -> object:
        _require_type(isinstance(value, expected_class))
        return value

    return check_instance


class Kind(NamedTuple):
    """An atomic attr type."""

    convert: Callable[[object], object]
    """Returns the normal form of a value, or raises ValueError."""
    argument_annotation: str
    """The annotation of what a caller may pass."""
    value_annotation: str
    """The annotation of the normal form, which kernels and nodes see."""
    rule_type: str = "any"
    """The type that rules see."""


_MAPPING = "abc.Mapping[str, typing.Any]"
_CALLABLE = "abc.Callable[..., typing.Any]"
KINDS = {
    "int": Kind(_to_int, "int", "int", "int"),
    "float": Kind(_to_float, "float", "float", "float"),
    "bool": Kind(_to_bool, "bool", "bool", "bool"),
    "str": Kind(_to_str, "str", "str", "str"),
    "bytes": Kind(_to_bytes, "bytes", "bytes"),
    "dtype": Kind(_to_dtype, "opreg.DTypeLike", "str", "str"),
    "tensor": Kind(_to_tensor, "opreg.Array", "opreg.Tensor"),
    "named_attrs": Kind(_to_named_attrs, _MAPPING, _MAPPING),
    "index_map": Kind(_to_index_map, f"str | {_CALLABLE}", "opreg.IndexMap", "index_map"),
    "function": Kind(_to_function, _CALLABLE, _CALLABLE),
    "graph": Kind(_to_graph, f"{_CALLABLE} | opreg.Block", "typing.Any"),
    "symbol": Kind(_make_instance_check(Symbol), "opreg.Symbol", "opreg.Symbol", "symbol"),
    "type": Kind(_to_type, "opreg.TensorType | opreg.DTypeLike", "opreg.TensorType"),
    "function_type": Kind(
        _make_instance_check(FunctionType), "opreg.FunctionType", "opreg.FunctionType"
    ),
    "object": Kind(lambda value: _freeze_value(value, 0), "typing.Any", "typing.Any"),
    "verbatim": Kind(_make_instance_check(Verbatim), "typing.Any", "typing.Any"),
    "None": Kind(_to_none, "None", "None", "none"),
}


class AttrType(NamedTuple):
    """A kind, a declaration's qualified name, a `list` of its part, or a `union` of its parts."""

    name: str
    parts: tuple[AttrType, ...] = ()

    def __str__(self) -> str:
        if not self.parts:
            return self.name
        if self.name == "union":
            return " | ".join(map(str, self.parts))
        return f"list[{self.parts[0]}]"

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds that the value, or its innermost elements, can have."""
        return _collect_kinds(self)

    @property
    def members(self) -> tuple[AttrType, ...]:
        """The parts of a union, or else the type itself."""
        return self.parts if self.name == "union" else (self,)

    def convert(self, value: object, declarations: _Declarations = ()) -> Any:
        """Return `value` in normal form (lists as tuples), or raise ValueError."""
        if self.name in KINDS:
            return KINDS[self.name].convert(value)
        if not self.parts:
            declaration = next(item for item in declarations if item.qualified_name == self.name)
            return declaration.convert(value)
        if self.name == "list":
            if not isinstance(value, (list, tuple, range)):
                raise WrongTypeError
            return tuple(map(self.parts[0].convert, value, repeat(declarations)))
        if type(value) is int and self.parts[0].name == "int":  # As in the lists of a slice.
            return _to_int(value)
        return self.match_union_member(value, declarations)[1]

    def match_union_member(
        self, value: object, declarations: _Declarations = ()
    ) -> tuple[AttrType, Any]:
        """Return the member of a union that accepts `value`, and the value in normal form."""
        if value is None and self.parts[-1].name == "None":
            return self.parts[-1], None
        for part in _sort_members(self):
            try:
                return part, part.convert(value, declarations)
            except WrongTypeError:
                continue
        raise WrongTypeError


@lru_cache(maxsize=1024)
def _collect_kinds(attr_type: AttrType) -> frozenset[str]:
    return frozenset().union(*map(_collect_kinds, attr_type.parts)) or frozenset([attr_type.name])


@lru_cache(maxsize=1024)
def _sort_members(union: AttrType) -> list[AttrType]:
    """Order float members last, so that an int stays an int in "float | int"."""
    return sorted(union.parts, key=lambda part: "float" in part.kinds)


@lru_cache(maxsize=1024)
def parse_attr_type(text: str) -> AttrType:
    """Parse text such as "list[int] | None", or raise ValueError."""
    return _build_attr_type(parse_expression(text))


@lru_cache(maxsize=1024)
def _parse_kinds(text: str) -> frozenset[str]:
    return parse_attr_type(text).kinds


def _build_attr_type(node: ast.expr) -> AttrType:
    match node:
        case ast.Constant(value=None):
            return AttrType("None")
        case ast.Name(id=name) if name in KINDS:
            return AttrType(name)
        case ast.Attribute(value=ast.Name(id=dialect), attr=name):
            return AttrType(f"{dialect}.{name}")
        case ast.Subscript(value=ast.Name(id="list"), slice=element):
            return AttrType("list", (_build_attr_type(element),))
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            sides = map(_build_attr_type, (left, right))
            flat = [part for side in sides for part in side.members]
            parts = sorted(dict.fromkeys(flat), key=lambda part: part.name == "None")
            return AttrType("union", tuple(parts)) if len(parts) > 1 else parts[0]
    spellings = [*KINDS, "list[int]", "list[float]", "list[bool]", "list[str]", "list[list[int]]"]
    raise ValueError(format_unknown_name("attr type", ast.unparse(node), spellings))


def iter_leaves(value: object) -> Iterator[Any]:
    """Yield the innermost elements of a value in normal form, except None."""
    if type(value) is tuple:
        for item in value:
            yield from iter_leaves(item)
    elif value is not None:
        yield value


INTEGER_STORAGE = {"i8": 8, "i16": 16, "i32": 32, "i64": 64, "index": 64}
"""The bit width of each integer `storage`."""


class Attr(NamedTuple):
    """A named constant argument of an op. The limits apply to each element of a list."""

    name: str
    type: str
    required: bool = True
    default: Any = None
    min: float | None = None
    max: float | None = None
    choices: tuple[Any, ...] = ()
    doc: str = ""
    examples: tuple[Any, ...] = ()
    """Values for conformance tests, where the type and limits imply no useful ones."""
    storage: str | None = None
    """Its representation in IR text: the type of its numbers, "unit" for a flag, or "result"."""
    refers: str | None = None
    """For a symbol: the op that must define it."""
    alias: str | None = None
    """An alternative name in IR text."""
    uses: tuple[Any, ...] = ()
    """The declarations of the enums and attributes that its type names."""

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds that the value, or its innermost elements, can have."""
        return _parse_kinds(self.type)

    @property
    def has_limits(self) -> bool:
        """Whether it has `choices`, `min` or `max`."""
        return bool(self.choices) or (self.min, self.max) != (None, None)

    def validate_value(self, value: object) -> Any:
        """Validate a value of the attr.

        Args:
            value: The caller's argument.

        Returns:
            The value in normal form, with lists as tuples.

        Raises:
            ValueError: The type or a limit is violated. The message starts with "must".
        """
        if value is None and not self.required and self.default is None:
            return None
        try:
            value = parse_attr_type(self.type).convert(value, self.uses)
        except WrongTypeError:
            raise ValueError(f"must be {self.type}, got {_describe_value(value)}") from None
        except ValueError as error:
            raise ValueError(f"must be {self.type}: {error}") from None
        if self.has_limits or self.storage or self.refers:
            for leaf in iter_leaves(value):
                self._check_limits(leaf)
        return _round_to_float32(value) if self.storage == "f32" else value

    def _check_limits(self, value: object) -> None:
        if self.choices and value not in self.choices:
            hint = (
                format_suggestion(value, map(str, self.choices)) if isinstance(value, str) else ""
            )
            raise ValueError(
                f"must be {join_words(map(repr, self.choices))}, got {truncate_repr(value)}{hint}"
            )
        if self.refers and isinstance(value, Symbol) and value.op != self.refers:
            raise ValueError(f"must be a {self.refers}, but {value} is a {value.op}")
        bits = INTEGER_STORAGE.get(self.storage or "")
        if bits and type(value) is int and not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
            raise ValueError(f"must fit in {bits} bits, got {value}")
        if isinstance(value, int | float):
            # Written so that NaN fails.
            if self.min is not None and not value >= self.min:
                raise ValueError(f"must be at least {self.min}, got {value}")
            if self.max is not None and not value <= self.max:
                raise ValueError(f"must be at most {self.max}, got {value}")


_FLOAT32_OVERFLOW_BOUND = 3.40282356e38  # Just below where rounding to float32 gives infinity.


def _round_to_float32(value: object) -> object:
    """Return the shortest decimal for the nearest float32, which round-trips through IR text."""
    if type(value) is not float or not math.isfinite(value):
        return tuple(map(_round_to_float32, value)) if type(value) is tuple else value
    try:
        bits = struct.pack("<f", value)
    except OverflowError:
        raise ValueError(f"must fit in a float32, got {value}") from None
    decimals = (float(f"{struct.unpack('<f', bits)[0]:.{digits}g}") for digits in range(1, 10))
    return next(
        decimal
        for decimal in decimals
        if abs(decimal) < _FLOAT32_OVERFLOW_BOUND and struct.pack("<f", decimal) == bits
    )


def _describe_value(value: object) -> str:
    return "None" if value is None else f"{type(value).__name__} {truncate_repr(value)}"
