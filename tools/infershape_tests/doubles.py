"""Models of the test support of a CANN tree: context fakers, case parameters and `ge::op` classes.

A method whose name starts with a capital is called from C++ under that name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

from opreg import OpSpec
from opreg_codegen.cpp.arithmetic import ARITHMETIC_TYPES, Int64
from opreg_codegen.cpp.values import (
    Map,
    NativeCall,
    NativeObject,
    Pointer,
    Reference,
    get_pointee,
    make_pointer,
)
from opreg_codegen.ge.environment import GRAPH_ENVIRONMENT
from opreg_codegen.ge.infershape.context import GRAPH_SUCCESS, InferShapeContext, Ports
from opreg_codegen.ge.infershape.node_values import encode_attr, encode_format
from opreg_codegen.ge.infershape.tensors import UNDEFINED_DTYPE, Shape, Tensor, load_buffer

FLOAT: Any = GRAPH_ENVIRONMENT.constants["DT_FLOAT"]
UNSET_DTYPE: Any = GRAPH_ENVIRONMENT.constants["DT_MAX"]
ND = encode_format("ND")


def to_shape(value: object) -> Shape:
    return value.copy() if isinstance(value, Shape) else Shape(value)


class FakeTensor(Tensor):
    """gert::Tensor, gert::StorageShape and ge::TensorDesc, with their setters."""

    def __init__(self, origin: object = (), storage: object = None) -> None:
        super().__init__(to_shape(origin or []), FLOAT, ND, ND)
        self.storage = to_shape(storage or [])
        self.values: list[object] | None = None
        self.has_type = False

    def copy(self) -> Self:
        duplicate = copy(self)
        duplicate.shape, duplicate.storage = self.shape.copy(), self.storage.copy()
        return duplicate

    def assign(self, value: Any, target: Reference) -> None:
        target.store(value.copy() if isinstance(value, FakeTensor) else FakeTensor(*value))

    def to_tensor(self) -> Tensor:
        formats = self.origin_format, self.storage_format
        return Tensor(
            self.shape.copy(), self.dtype, *formats, lambda: self.values, self.storage.copy
        )

    def GetStorageShape(self) -> Shape:
        return self.storage

    MutableStorageShape = GetStorageShape

    def SetOriginFormat(self, format: int) -> None:
        self.origin_format = format

    def SetStorageFormat(self, format: int) -> None:
        self.storage_format = format

    def SetShape(self, shape: object) -> None:
        self.storage = to_shape(shape)

    def SetOriginShape(self, shape: object) -> None:
        self.shape = to_shape(shape)

    def GetData(self, type_name: str = "void") -> Pointer | None:
        return None if self.values is None else Pointer(self.values, 0)

    SetFormat, GetAddr = SetStorageFormat, GetData

    def has_method(self, name: str) -> bool:
        return name == "get" or super().has_method(name)

    def get(self) -> Pointer:
        """The tensor also stands for the `unique_ptr` that holds it."""
        return make_pointer(self)


class TensorDesc(FakeTensor):
    ignored_methods = ("SetShapeRange", "SetName")

    def __init__(self, shape: object = (), format: int = ND, dtype: int = FLOAT) -> None:
        super().__init__((), shape)
        self.storage_format, self.dtype = format, dtype

    def GetShape(self) -> Any:
        return self.storage


def create_desc(
    dims: object,
    dtype: int = FLOAT,
    format: int = ND,
    origin: object = None,
    origin_format: int = ND,
    *_: object,
) -> TensorDesc:
    desc = TensorDesc(dims, format, dtype)
    desc.shape, desc.origin_format = to_shape(dims if origin is None else origin), origin_format
    return desc


def create_desc_ignoring_origin(
    dims: object, dtype: int = FLOAT, format: int = ND, _origin: object = None, *rest: Any
) -> TensorDesc:
    return create_desc(dims, dtype, format, dims, *rest)


def create_following_tensor(count: int, dtype: int, _size: object) -> FakeTensor:
    tensor = FakeTensor()
    element_type = int if dtype == GRAPH_ENVIRONMENT.constants["DT_INT32"] else Int64
    tensor.dtype, tensor.values = dtype, [element_type(0)] * count
    return tensor


def copy_memory(destination: Pointer, *arguments: Any) -> int:
    """memcpy and memcpy_s, into a tensor. The elements keep their own type."""
    source = next(argument for argument in arguments if isinstance(argument, Pointer | list))
    destination.container[destination.offset :] = load_buffer(source) or []
    return 0


def create_any_value(call: NativeCall) -> object:
    [value], [type_name] = call.arguments, call.type_names or [""]
    if type_name in ARITHMETIC_TYPES:
        return ARITHMETIC_TYPES[type_name](value[0] if isinstance(value, list) else value)
    return value


@dataclass
class Node:
    """What a test says of a node."""

    inputs: list[FakeTensor] = field(default_factory=list)
    outputs: list[FakeTensor] = field(default_factory=list)
    input_counts: list[int] = field(default_factory=list)
    output_counts: list[int] = field(default_factory=list)
    attrs: list[object] = field(default_factory=list)
    op_type: str = "fakeOp"

    def create_context(self, get_chip: Callable[[], str]) -> InferShapeContext:
        inputs = FakePorts([tensor.to_tensor() for tensor in self.inputs], self.input_counts)
        descs = [Tensor(Shape(), t.dtype, t.origin_format, t.storage_format) for t in self.outputs]
        attrs = list(map(encode_attr, self.attrs))
        return InferShapeContext(
            self.op_type, inputs, FakePorts(descs, self.output_counts), attrs, get_chip
        )


class FakePorts(Ports):
    """Ports whose instance counts need not add up to the number of tensors."""

    def __init__(self, tensors: list[Tensor], counts: Sequence[int]) -> None:
        counts = counts or [1] * len(tensors)
        super().__init__(len(counts), lambda i: tensors[sum(counts[:i]) :][: counts[i]])
        self.tensors = tensors

    def find_instance(self, instance_index: Any) -> Tensor | None:
        return self.tensors[instance_index] if instance_index < len(self.tensors) else None


def _get_padded(tensors: list[FakeTensor], index: int) -> FakeTensor:
    tensors += [FakeTensor() for _ in range(len(tensors), index + 1)]
    return tensors[index]


class ContextFaker(NativeObject):
    """The fakers and builders of both contexts, and the holder that they build.

    Args:
        get_chip: Returns the chip that the test has set.
        uses_input_counts: Whether the tree's `IrInstanceNum` has an effect with one argument.
        is_for_dtypes: Whether the outputs start with no dtype.
    """

    ignored_methods = ("IrInputNum", "OutputShapes", "OutputDataTypes", "OpName")

    def __init__(
        self, get_chip: Callable[[], str], uses_input_counts: bool, is_for_dtypes: bool
    ) -> None:
        self._is_for_dtypes = is_for_dtypes
        self._node, self._get_chip, self._uses_input_counts = Node(), get_chip, uses_input_counts
        self._context: InferShapeContext | None = None
        self._tensor_pointers: list[object] = []

    def copy(self) -> Self:
        return self

    def call_method(self, name: str, arguments: list[object], line: int) -> object:
        return super().call_method(name, arguments, line) or self

    def SetOpType(self, op_type: str) -> None:
        self._node.op_type = op_type

    def NodeIoNum(self, _input_count: int, output_count: int) -> None:
        if output_count:
            _get_padded(self._node.outputs, output_count - 1)

    def IrInstanceNum(
        self, input_counts: list[int], output_counts: list[int] | None = None
    ) -> None:
        if output_counts is not None or self._uses_input_counts:
            self._node.input_counts = list(input_counts)
        if output_counts:
            self._node.output_counts = list(output_counts)
            self.NodeIoNum(0, sum(output_counts))

    def NodeInputTd(self, index: int, dtype: int, origin_format: int, storage_format: int) -> None:
        tensor = _get_padded(self._node.inputs, index)
        tensor.origin_format, tensor.storage_format = origin_format, storage_format
        tensor.dtype = dtype if tensor.values is None else tensor.dtype

    def NodeOutputTd(self, index: int, *arguments: Any) -> None:
        """Take an optional dtype, then the origin and storage formats."""
        tensor = _get_padded(self._node.outputs, index)
        codes = [FLOAT, *(argument for argument in arguments if isinstance(argument, int))]
        tensor.dtype, tensor.origin_format, tensor.storage_format = codes[-3:]

    def InputShapes(self, pointers: list[object]) -> None:
        for index, pointer in enumerate(pointers):
            if pointer is not None:
                source, tensor = get_pointee(pointer), _get_padded(self._node.inputs, index)
                tensor.shape = to_shape(source if isinstance(source, Shape) else source.shape)
                tensor.storage = tensor.shape
                if isinstance(source, FakeTensor) and source.values is not None:
                    tensor.values, tensor.dtype = source.values, source.dtype

    def InputTensors(self, pointers: list[object]) -> None:
        self._tensor_pointers += pointers  # Some tests pass one tensor at a time.
        self.InputShapes(pointers := self._tensor_pointers)
        for tensor, source in zip(
            self._node.inputs, (p and get_pointee(p) for p in pointers), strict=False
        ):
            if isinstance(source, FakeTensor) and source.has_type:
                tensor.dtype, tensor.origin_format = source.dtype, source.origin_format

    def InputDataTypes(self, pointers: list[object]) -> None:
        for index, pointer in enumerate(pointers):
            if pointer is not None:
                _get_padded(self._node.inputs, index).dtype = get_pointee(pointer)

    def NodeAttrs(self, pairs: list[Any]) -> None:
        self._node.attrs += [
            pair["second"] if isinstance(pair, dict) else pair[1] for pair in pairs
        ]

    def Attr(self, _name: str, value: object) -> None:
        self._node.attrs.append(value)

    def Build(self) -> None:
        for tensor in self._node.outputs if self._is_for_dtypes else ():
            tensor.dtype = UNSET_DTYPE
        self._context = self._node.create_context(self._get_chip)

    def InputTensorDesc(
        self, index: int, dtype: int, origin: int, storage: int, *_: object
    ) -> None:
        self.NodeInputTd(index, dtype, origin, storage)

    def AppendAttr(self, value: object) -> None:
        self._node.attrs.append(value)

    OutputTensorDesc = NodeOutputTd
    OpType, IONum, IOInstanceNum = SetOpType, NodeIoNum, IrInstanceNum

    def GetContext(self, _type_name: str = "") -> Pointer:
        return make_pointer(self._context)


def make_tensor_description(
    shape: Any, dtype: int, format: int, is_constant: bool = False, data: Any = None
) -> FakeTensor:
    tensor = shape.copy() if isinstance(shape, FakeTensor) else FakeTensor(*shape)
    tensor.dtype, tensor.origin_format, tensor.storage_format = dtype, format, format
    if is_constant and isinstance(data, Pointer | list):
        tensor.values = load_buffer(data)
    return tensor


def make_tensor(shape: Any = (), formats: Any = (ND, ND), *rest: Any) -> FakeTensor:
    """The constructors of gert::Tensor."""
    _, dtype, data = (None, *rest, None) if len(rest) == 1 else rest or (None, FLOAT, None)
    tensor = make_tensor_description(shape, dtype, formats[0], True, data)
    tensor.has_type = True
    return tensor


class InfershapeContextPara(NativeObject):
    def __init__(
        self, op_type: str, inputs: list[Any], outputs: list[Any], *rest: list[Any]
    ) -> None:
        has_attrs = len(rest) in (1, 3) and not any(isinstance(item, int) for item in rest[0])
        attrs, input_counts, output_counts, *_ = *([] if has_attrs else [[]]), *rest, [], []
        descriptions = [
            [
                item if isinstance(item, FakeTensor) else make_tensor_description(*item)
                for item in items
            ]
            for items in (inputs, outputs)
        ]
        values = [attr[1] for attr in attrs]
        self.node = Node(*descriptions, input_counts, output_counts, values, op_type)

    def copy(self) -> Self:
        return self


class GraphOperator(NativeObject):
    """A class of `ge::op`, as REG_OP generates it for `spec`. `infer` runs its functions."""

    def __init__(
        self, spec: OpSpec, infer: Callable[[GraphOperator], int], _name: str = ""
    ) -> None:
        self._infer = infer
        self.spec = spec
        self.inputs = {
            port.name: self._make_desc(port.kind) for port in spec.inputs if port.kind != "dynamic"
        }
        self.outputs = {port.name: TensorDesc() for port in spec.outputs if port.kind != "dynamic"}
        self.attrs = {attr.name: attr.default for attr in spec.attrs}

    @staticmethod
    def _make_desc(kind: str) -> TensorDesc:
        return TensorDesc(dtype=UNDEFINED_DTYPE if kind == "optional" else FLOAT)

    def copy(self) -> Self:
        return self

    def call_method(self, name: str, arguments: list[Any], line: int) -> object:
        for prefix, method in (
            ("update_input_desc_", self.UpdateInputDesc),
            ("update_output_desc_", self.UpdateOutputDesc),
            ("get_output_desc_", self.GetOutputDesc),
            ("set_attr_", self.SetAttr),
        ):
            if name.startswith(prefix):
                return method(name.removeprefix(prefix), *arguments) or self
        return super().call_method(name, arguments, line)

    def UpdateInputDesc(self, key: str | int, desc: TensorDesc) -> int:
        return _update_desc(self.inputs, key, desc)

    def UpdateOutputDesc(self, key: str | int, desc: TensorDesc) -> int:
        return _update_desc(self.outputs, key, desc)

    def GetOutputDesc(self, key: str | int) -> TensorDesc:
        return (self.outputs | dict(enumerate(self.outputs.values()))).get(key, TensorDesc())

    def GetInputDescByName(self, name: str) -> TensorDesc:
        return self.inputs[name]

    GetOutputDescByName = GetOutputDesc

    def VerifyAllAttr(self, *_: object) -> int:
        return GRAPH_SUCCESS

    def InferShapeAndType(self) -> int:
        return self._infer(self)

    def SetAttr(self, name: str, value: object) -> None:
        self.attrs[name] = value

    def to_node(self, attr_names: list[str] | None) -> Node:
        """Return the node that the tree's InferShapeTest builds, with the attrs that it lists."""
        attrs = [self.attrs[name] for name in attr_names or () if name in self.attrs]
        inputs: list[FakeTensor] = [desc.copy() for desc in self.inputs.values()]
        del inputs[sum(tensor.dtype != UNDEFINED_DTYPE for tensor in inputs) :]
        for tensor in inputs:
            tensor.storage = tensor.shape
        return Node(
            inputs, [FakeTensor() for _ in self.outputs], attrs=attrs, op_type=self.spec.name
        )


def _update_desc(descs: dict[str, TensorDesc], key: str | int, desc: TensorDesc) -> int:
    if (name := key if isinstance(key, str) else list(descs)[key]) in descs:
        descs[name] = desc.copy()
    return GRAPH_SUCCESS


class Record(dict[str, object]):
    """A struct of which the tests set members that InferShape does not read."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> Record:
        self[name] = member = Record()
        return member


class PlatformManager(NativeObject):
    """fe::PlatformInfoManager, through which a test sets the chip."""

    def __init__(self) -> None:
        self._platforms, self._selected = Map(), ""
        self._platforms.make_default = Record

    def copy(self) -> Self:
        return self

    def GetPlatforms(self) -> Map:
        return self._platforms

    def SetOptionalCompilationInfo(self, info: dict[str, str]) -> None:
        self._selected = info["soc_version"]

    def get_chip(self) -> str:
        if not self._platforms.has_key(self._selected):
            return ""
        platform: Any = self._platforms.get_pair(self._selected)["second"]
        return str(platform.get("str_info", {}).get("short_soc_version", ""))
