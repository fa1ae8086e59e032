"""The IR's types and values other than tensors, and the relations between types."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from opreg.model.dims import Dim, compare_equal
from opreg.model.formats import ND
from opreg.model.tensor_type import TensorType
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name


class ScalarType(TensorType):
    """The type of a single number, which the IR distinguishes from a tensor of rank 0.

    Rules treat it as a tensor of rank 0, and at run time its value is an array of rank 0.

    Args:
        dtype: A dtype, or "index" for MLIR's index type, which has 64 bits.
        values: The number, in a sequence of one, if a shape rule reads it.

    Raises:
        CallError: `dtype` is unknown.
    """

    __slots__ = ()

    def __init__(self, dtype: object, *, values: Iterable[object] | None = None) -> None:
        # Every scalar type's own text is accepted; see Note [explicitly signed types].
        text = str(dtype) if isinstance(dtype, str) else ""
        is_signed = text.startswith("sint")
        element = "int64" if text == "index" else text[1:] if is_signed else dtype
        super().__init__(element, (), values=values)
        object.__setattr__(self, "text", text if text == "index" or is_signed else self.dtype)

    def __reduce__(self) -> tuple[object, ...]:
        return ScalarType, (self.text,)

    def __repr__(self) -> str:
        return f"ScalarType({self.text!r})"


INDEX = ScalarType("index")


class Frozen:
    """An attr value that equals another instance of its class if their `_key` results are equal."""

    __slots__ = ()

    def _key(self) -> object:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


class FunctionType(Frozen):
    """The type of a function.

    Args:
        inputs: The type of each input.
        results: The type of each result.
    """

    def __init__(self, inputs: Iterable[TensorType], results: Iterable[TensorType]) -> None:
        self.inputs, self.results = tuple(inputs), tuple(results)

    def _key(self) -> object:
        return self.inputs, self.results

    def __repr__(self) -> str:
        return f"{format_types(self.inputs)} -> {format_types(self.results)}"


class Verbatim(Frozen):
    """An attribute that opreg does not interpret, and prints as it was read."""

    def __init__(self, text: str) -> None:
        self.text = text

    def _key(self) -> object:
        return self.text

    def __repr__(self) -> str:
        return self.text


class Symbol(Frozen):
    """A reference `@name` to an op that defines a symbol, such as a function or a grid.

    Each item of `attrs` is also an attribute of the symbol.

    Args:
        name: The name, without the `@`.
        op: The qualified name of the defining op, or "" while the symbol is undefined.
        attrs: The attrs and regions of the defining op, by name.
    """

    def __init__(self, name: str, op: str = "", attrs: Mapping[str, Any] | None = None) -> None:
        self.name, self.op, self.attrs = name, op, dict(attrs or {})

    def _key(self) -> object:
        return self.name, self.op, self.attrs

    def __hash__(self) -> int:
        return hash(self.name)  # The parser sets `op` and `attrs` later, for a forward reference.

    def __getattr__(self, name: str) -> Any:
        attrs = vars(self).get("attrs", {})
        if name not in attrs:
            raise AttributeError(format_unknown_name("attr", name, attrs))
        return attrs[name]

    def __repr__(self) -> str:
        return f"@{self.name}"


class Opaque:
    """The base class of the run-time values of a dialect's types.

    Attributes:
        type: The value's type, which a subclass must set.
    """

    type: TensorType

    @property
    def dtype(self) -> object:
        """The text of `type`. With `shape`, it is the key under which a call is cached."""
        return self.type.text

    @property
    def shape(self) -> Any:
        """The shape of `type`."""
        return self.type.shape

    def as_value(self) -> Any:
        """Add the nodes that produce this value to the graph being traced.

        Returns:
            The graph value.

        Raises:
            CallError: The subclass does not override this method.
        """
        raise CallError(f"a graph cannot capture {self!r}; make it with an op, or an input")


class Undefined(Opaque):
    """A result that has a type but no elements on this rank. Using it raises `CallError`.

    Args:
        type: The type of the result.
        reason: Why it has no elements, for the error message.
    """

    def __init__(self, type: TensorType, reason: str) -> None:
        self.type, self.reason = type, reason

    @property
    def dtype(self) -> str | None:
        """The dtype of `type`."""
        return self.type.dtype

    def __repr__(self) -> str:
        return f"<Undefined {self.type}: {self.reason}>"

    def _reject_use(self, *_: object, **__: object) -> NoReturn:
        raise CallError(f"the value is undefined: {self.reason}")

    __array__ = __bool__ = __float__ = __index__ = __getitem__ = __neg__ = _reject_use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _reject_use
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __len__ = tolist = item = _reject_use
    __hash__ = object.__hash__


def format_types(types: Iterable[TensorType]) -> str:
    """Format types as a parenthesized list."""
    return f"({', '.join(map(str, types))})"


def is_tensor(value_type: TensorType) -> bool:
    """Return whether a type is that of a tensor, and not a scalar or a dialect's type."""
    return type(value_type) is TensorType


def erase_symbolic_dims(value_type: TensorType) -> TensorType:
    """Return the type as IR text has it: symbolic dims become unknown, and values are dropped."""
    shape = value_type.shape
    if type(value_type) is not TensorType or shape is None:
        return value_type
    if value_type.values is None and Dim not in map(type, shape):
        return value_type
    shape = tuple([dim if type(dim) is int else None for dim in shape])
    result = TensorType.create_unchecked(value_type.dtype, shape, value_type.format)
    return result.with_explicit_sign() if value_type.is_explicitly_signed else result


def are_compatible(left: TensorType, right: TensorType) -> bool:
    """Return whether some run-time value could have both types."""
    if left.text == right.text:
        return True
    if not (is_tensor(left) and is_tensor(right)):
        return left.with_explicit_sign(False) == right.with_explicit_sign(False)
    if left.format != right.format or len({left.dtype, right.dtype} - {None}) > 1:
        return False
    if left.shape is None or right.shape is None:
        return True
    dim_pairs = zip(left.shape, right.shape, strict=False)
    return len(left.shape) == len(right.shape) and not any(
        None not in pair and compare_equal(*pair) is False for pair in dim_pairs
    )


def join_types(left: TensorType, right: TensorType) -> TensorType:
    """Return the narrowest type that covers both. Raise ValueError("A and B") if there is none."""
    if left.text == right.text:
        return left
    if not (is_tensor(left) and is_tensor(right)) or not are_compatible(
        *(TensorType.create_unchecked(side.dtype, None, side.format) for side in (left, right))
    ):
        raise ValueError(f"{left} and {right}")
    shape = None
    if left.shape is not None and right.shape is not None and left.rank == right.rank:
        shape = tuple([a if a == b else None for a, b in zip(left.shape, right.shape, strict=True)])
    dtype = left.dtype if left.dtype == right.dtype else None
    return TensorType.create_unchecked(dtype, shape, left.format if shape is not None else ND)
