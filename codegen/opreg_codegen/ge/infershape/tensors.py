"""Models of GE's Shape, Tensor and attr containers.

A method whose name starts with a capital is called from C++ under that name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from opreg.model.dtypes import DTYPE_BY_CODE, DTYPES
from opreg.model.limits import INT64_MIN
from opreg_codegen.cpp.arithmetic import ARITHMETIC_TYPES, EnumValue, Int64, SizeType
from opreg_codegen.cpp.errors import CppExecutionError, SymbolicValueError
from opreg_codegen.cpp.symbolic import ExecutionPath, Indeterminate, Symbolic, cast_number
from opreg_codegen.cpp.values import (
    NativeObject,
    Pointer,
    ReadOnlyList,
    Reference,
    apply_operator,
    decay_array_address,
    make_pointer,
    reinterpret_pointer,
    require_integer,
    require_number,
)

MAX_DIM_COUNT = 25
"""The capacity of gert::Shape."""
UNKNOWN_DIM, UNKNOWN_RANK = Int64(-1), Int64(-2)
UNDEFINED_DTYPE = EnumValue(DTYPES["undefined"].code)

type Number = Symbolic | float


class ShapeExpression(NamedTuple):
    """A shape whose rank is not known. Copying it needs no choice of a rank."""

    text: str
    """The shape in the rule language."""
    path: ExecutionPath
    get_dims: Callable[[], Sequence[Number]]
    """Chooses a rank on `path`."""


@dataclass(frozen=True)
class InvalidExpression:
    """The subject of the choice whether the shape expression `text` fails."""

    text: str


class Shape(NativeObject):
    """gert::Shape. Its storage keeps the dims past the rank, as code relies on that.

    Attributes:
        is_written: Whether the code has modified the shape.
        expression: The whole shape, until the code reads or modifies a part of it.
    """

    def __init__(self, *dims: Any, expression: ShapeExpression | None = None) -> None:
        self.is_written = False
        self.expression = expression
        self._is_zero_filled = not dims and expression is None
        self._set_dims(dims[0] if len(dims) == 1 and isinstance(dims[0], list) else dims)

    def _set_dims(self, dims: Sequence[object]) -> None:
        self._rank = len(dims)
        self._storage = {axis: _to_dim(dim) for axis, dim in enumerate(dims)}

    def _expand_expression(self) -> None:
        if self.expression is not None:
            self._set_dims(self.expression.get_dims())
            self.expression = None

    @property
    def dims(self) -> list[Number]:
        return [self.GetDim(axis) for axis in range(self.GetDimNum())]

    @property
    def is_unknown_rank(self) -> bool:
        return self.expression is None and self._rank == 1 and self.GetDim(0) == UNKNOWN_RANK

    def copy(self) -> Shape:
        if self.expression is not None:
            return Shape(expression=self.expression)
        shape = Shape(self.dims)
        shape._is_zero_filled = self._is_zero_filled
        return shape

    def assign(self, value: object, target: Reference | None = None) -> None:
        source = value if isinstance(value, Shape) else Shape(value)
        self.is_written, dims = True, [] if source.expression else source.dims
        self.expression, self._rank = source.expression, len(dims)
        self._storage.update(enumerate(dims))

    def get_item(self, index: object, line: int) -> Reference:
        self.call_line = line
        dim = self.GetDim(axis := require_integer(index))
        self._storage[axis] = dim
        self.is_written = True
        return Reference(self._storage, axis)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shape):
            return isinstance(other, list) and self == Shape(other)
        if self.expression is not None and other.expression is not None:
            texts = frozenset({self.expression.text, other.expression.text})
            return len(texts) == 1 or not self.expression.path.choose(texts, 2)
        return self.dims == other.dims

    __hash__ = NativeObject.__hash__

    def __str__(self) -> str:
        return self.expression.text if self.expression else f"[{', '.join(map(str, self.dims))}]"

    def GetDimNum(self) -> int:
        self._expand_expression()
        return SizeType(self._rank)

    def GetDim(self, index: object) -> Number:
        self._expand_expression()
        axis = int(Int64(require_integer(index)))
        if axis in self._storage:
            return self._storage[axis]
        if 0 <= axis < self._rank and self._is_zero_filled:
            return Int64(0)
        message = f"dim {axis} of a shape of rank {self._rank} is read, which is out of range"
        if 0 <= axis < self._rank:
            message = f"dim {axis} of a shape is read before it is set"
        return Indeterminate(Int64, CppExecutionError(self.call_line, message))

    def SetDimNum(self, count: object) -> None:
        rank = int(Int64(require_integer(count)))
        if not 0 <= rank <= MAX_DIM_COUNT:
            message = f"the rank is set to {rank}, which is outside 0 to {MAX_DIM_COUNT}"
            raise CppExecutionError(self.call_line, message)
        self._expand_expression()
        self._rank, self.is_written = rank, True

    def SetDim(self, index: object, dim: object) -> None:
        self._expand_expression()
        if 0 <= (axis := require_integer(index)) < MAX_DIM_COUNT:
            self._storage[axis] = _to_dim(dim)
            self._rank, self.is_written = max(self._rank, int(axis)), True  # Not axis + 1, in GE.

    def AppendDim(self, dim: object) -> Shape:
        if (rank := int(self.GetDimNum())) < MAX_DIM_COUNT:
            self._storage[rank] = _to_dim(dim)
            self._rank, self.is_written = rank + 1, True
        return self

    def SetScalar(self) -> None:
        self.SetDimNum(0)

    def IsScalar(self) -> bool:
        return self.GetDimNum() == 0

    def GetShapeSize(self) -> object:
        try:
            return reduce(lambda size, dim: apply_operator("*", size, dim), self.dims, _ONE)
        except ValueError as error:
            if isinstance(error, CppExecutionError):
                raise
            return Int64(INT64_MIN)  # GE's result for an overflow.

    def GetDims(self) -> list[Number]:
        """A method of ge::Shape, which has the same unqualified name."""
        return self.dims


_ONE: object = Int64(1)


def _to_dim(value: object) -> Number:
    return cast_number(require_number(value), Int64)


def raise_unknown_values() -> Sequence[object]:
    raise SymbolicValueError("the elements of a list or a tensor are not known")


def get_data_pointer(elements: Sequence[object], type_name: str = "void") -> Pointer:
    """Return the address of constant `elements`, as a pointer to `type_name`."""
    pointer = Pointer(ReadOnlyList(elements), 0)
    number_type = (
        EnumValue if type_name in ("DataType", "Format") else ARITHMETIC_TYPES.get(type_name)
    )
    return reinterpret_pointer(pointer, number_type) if number_type else pointer


@dataclass(eq=False)
class Tensor(NativeObject):
    """gert::Tensor, which also serves as its CompileTimeTensorDesc and its StorageShape."""

    shape: Shape
    dtype: Number = UNDEFINED_DTYPE
    origin_format: Number = 0
    storage_format: Number = 0
    get_values: Callable[[], Sequence[object] | None] = lambda: None
    """Returns the elements, or None if the tensor is not a constant."""
    get_storage_shape: Callable[[], Shape] | None = None
    """None if the storage shape is the origin shape."""
    name: str = ""
    """The input, in the rule language."""

    def GetOriginShape(self) -> Shape:
        return self.shape

    def GetStorageShape(self) -> Shape:
        return self.get_storage_shape() if self.get_storage_shape else self.shape

    def GetShape(self) -> Tensor:
        return self

    def GetShapeSize(self) -> object:
        return self.GetStorageShape().GetShapeSize()

    def GetSize(self) -> object:
        bits = DTYPES[DTYPE_BY_CODE[require_integer(self.dtype)]].bits or 0
        bit_count = apply_operator("+", apply_operator("*", self.GetShapeSize(), bits), 7)
        return apply_operator("/", bit_count, SizeType(8))

    def GetDataType(self) -> Number:
        return self.dtype

    def SetDataType(self, dtype: Number) -> None:
        self.dtype = dtype

    def GetOriginFormat(self) -> Number:
        return self.origin_format

    def GetStorageFormat(self) -> Number:
        return self.storage_format

    def GetData(self, type_name: str = "void") -> Pointer | None:
        values = self.get_values()
        return None if values is None else get_data_pointer(values, type_name)

    GetFormat = GetTensorData = GetShape
    GetAddr, MutableOriginShape = GetData, GetOriginShape

    def copy(self) -> Tensor:
        return replace(self, shape=self.shape.copy())


def make_storage_shape(origin: object = None, storage: object = None) -> Tensor:
    """The constructor of gert::StorageShape."""
    origin_shape, storage_shape = Shape(), Shape()
    origin_shape.assign(origin or [])
    storage_shape.assign(storage or [])
    return Tensor(origin_shape, get_storage_shape=lambda: storage_shape)


def make_tensor(
    shape: Any, formats: list[Number], _placement: object, dtype: Number, data: Any
) -> Tensor:
    """The constructor of gert::Tensor over existing data."""
    return replace(
        shape if isinstance(shape, Tensor) else make_storage_shape(*shape),
        dtype=dtype,
        origin_format=formats[0],
        storage_format=formats[1],
        get_values=lambda: load_buffer(data),
    )


def load_buffer(data: Pointer | list[object] | None) -> list[object] | None:
    """Return the elements from an address, or of an array, to the end of their storage."""
    if isinstance(data, Pointer):
        container, offset = decay_array_address(data)
        data = container[offset:] if isinstance(container, list) else [container[offset]]
    if data and isinstance(data[0], list):  # The rows of an array are contiguous.
        return [item for row in data if isinstance(row, list) for item in load_buffer(row) or ()]
    return data


class ContinuousVector(NativeObject):
    """A list attr: gert::ContinuousVector, TypedContinuousVector or ContinuousVectorVector."""

    def __init__(
        self, get_elements: Callable[[], Sequence[object]], type_name: str = "void"
    ) -> None:
        self.get_elements, self._type_name = get_elements, type_name

    def copy(self) -> ContinuousVector:
        return self

    def GetSize(self) -> int:
        return SizeType(len(self.get_elements()))

    GetCapacity = GetSize

    def GetData(self) -> Pointer:
        return get_data_pointer(self.get_elements(), self._type_name)

    def Get(self, index: object) -> Pointer:
        row: Any = self.get_elements()[require_integer(index)]
        return make_pointer(ContinuousVector(lambda: row))
