"""A model of GE's InferShapeContext and InferDataTypeContext.

GE numbers the tensors of a node in two ways. An IR index counts the ports of the prototype. An
instance index counts the tensors that are present, so an absent optional input shifts it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partialmethod
from typing import NamedTuple

from opreg_codegen.cpp.arithmetic import UNSIGNED_TYPES, SizeType
from opreg_codegen.cpp.errors import CppExecutionError, ExecutionError
from opreg_codegen.cpp.symbolic import Indeterminate, Symbolic
from opreg_codegen.cpp.values import NativeObject, Pointer, make_pointer, require_integer
from opreg_codegen.ge.infershape.tensors import (
    UNDEFINED_DTYPE,
    ContinuousVector,
    Number,
    Tensor,
    get_data_pointer,
)

GRAPH_SUCCESS, GRAPH_FAILED = UNSIGNED_TYPES[32](0), UNSIGNED_TYPES[32](-1)
_STRING_TYPES = ("char", "char_t", "string")


class Ports:
    """The inputs or outputs of a node. The tensors of a port are created when first needed.

    Args:
        port_count: The number of ports.
        create_tensors: Returns the tensors of the port with a given IR index.
    """

    def __init__(self, port_count: int, create_tensors: Callable[[int], list[Tensor]]) -> None:
        self.port_count = port_count
        self.created: dict[int, list[Tensor]] = {}
        self._create_tensors = create_tensors

    def get_tensors(self, ir_index: object) -> list[Tensor]:
        if not 0 <= (index := require_integer(ir_index)) < self.port_count:
            return []
        if index not in self.created:
            self.created[index] = self._create_tensors(index)
        return self.created[index]

    def count_tensors(self, port_count: int) -> int:
        """Return the number of tensors in the first `port_count` ports."""
        return SizeType(sum(len(self.get_tensors(index)) for index in range(port_count)))

    def find_in_port(self, ir_index: object, position: object = 0) -> Tensor | None:
        tensors, index = self.get_tensors(ir_index), require_integer(position)
        return tensors[index] if 0 <= index < len(tensors) else None

    def find_instance(self, instance_index: object) -> Tensor | None:
        remaining = int(require_integer(instance_index))
        for index in range(self.port_count if remaining >= 0 else 0):
            if remaining < len(tensors := self.get_tensors(index)):
                return tensors[remaining]
            remaining -= len(tensors)
        return None


class InstanceInfo(NativeObject):
    """gert::AnchorInstanceInfo."""

    def __init__(self, ports: Ports, ir_index: int) -> None:
        self._ports, self._ir_index = ports, ir_index

    def GetInstanceNum(self) -> int:
        return SizeType(len(self._ports.get_tensors(self._ir_index)))

    def GetInstanceStart(self) -> int:
        return self._ports.count_tensors(self._ir_index)


class _MistypedAttr(NativeObject):
    """An attr that is read as another type, so that its content is indeterminate."""

    def __init__(self, index: int, type_name: str) -> None:
        self._message = f"attr {index} is read as {type_name}, which is not its type"

    def GetSize(self) -> Indeterminate:
        return Indeterminate(SizeType, CppExecutionError(self.call_line, self._message))

    def GetData(self) -> Pointer:
        return get_data_pointer([])

    def apply_operator(self, symbol: str, right: object) -> object:
        raise ExecutionError(self._message)


class RuntimeAttrs(NativeObject):
    """gert::RuntimeAttrs. Each value is a number, a string, a `ContinuousVector` or None."""

    def __init__(self, values: Sequence[object]) -> None:
        self.values = list(values)

    def GetAttrNum(self) -> int:
        return SizeType(len(self.values))

    def GetAttrPointer(self, index: object, type_name: str) -> object:
        position = require_integer(index)
        value = self.values[position] if 0 <= position < len(self.values) else None
        is_string = isinstance(value, str | Symbolic) and type_name in _STRING_TYPES
        if value is None or is_string:
            return value
        is_vector = isinstance(value, ContinuousVector)
        if (
            isinstance(value, str)
            or type_name in _STRING_TYPES
            or is_vector != ("Vector" in type_name)
        ):
            return make_pointer(_MistypedAttr(position, type_name))
        return make_pointer(value) if is_vector else get_data_pointer([value], type_name)

    GetInt = partialmethod(GetAttrPointer, type_name="int64_t")
    GetFloat = partialmethod(GetAttrPointer, type_name="float")
    GetBool = partialmethod(GetAttrPointer, type_name="bool")
    GetStr = partialmethod(GetAttrPointer, type_name="char")
    GetListInt = GetListFloat = GetListListInt = GetListListFloat = partialmethod(
        GetAttrPointer, type_name="ContinuousVector"
    )


class LogMessage(NamedTuple):
    line: int
    text: str


def _point_to_tensor(tensor: Tensor | None) -> Pointer | None:
    return None if tensor is None else make_pointer(tensor)


def _point_to_shape(tensor: Tensor | None) -> Pointer | None:
    return None if tensor is None else make_pointer(tensor.shape)


def _get_dtype(tensor: Tensor | None) -> Number:
    return UNDEFINED_DTYPE if tensor is None else tensor.dtype


def _point_to_instance_info(ports: Ports, ir_index: object) -> Pointer | None:
    index = require_integer(ir_index)
    return make_pointer(InstanceInfo(ports, index)) if 0 <= index < ports.port_count else None


class InferShapeContext(NativeObject):
    """The context of both functions, and its ComputeNodeInfo.

    Args:
        op_type: The name of the op.
        inputs: Its inputs.
        outputs: Its outputs, whose shapes and dtypes the functions set.
        attrs: The values of its attrs, in their order.
        get_chip: Returns the short SoC version, such as "Ascend910B".

    Attributes:
        errors: What the code has logged as errors.
    """

    def __init__(
        self,
        op_type: str,
        inputs: Ports,
        outputs: Ports,
        attrs: Sequence[object],
        get_chip: Callable[[], object],
    ) -> None:
        self.op_type, self.inputs, self.outputs, self.get_chip = op_type, inputs, outputs, get_chip
        self.attrs = RuntimeAttrs(attrs)
        self.errors: list[LogMessage] = []

    def GetNodeType(self) -> str:
        return self.op_type

    def GetAttrs(self) -> Pointer:
        return make_pointer(self.attrs)

    def GetComputeNodeInfo(self) -> Pointer:
        return make_pointer(self)

    def GetComputeNodeInputNum(self) -> int:
        return self.inputs.count_tensors(self.inputs.port_count)

    def GetComputeNodeOutputNum(self) -> int:
        return self.outputs.count_tensors(self.outputs.port_count)

    def GetIrInputsNum(self) -> int:
        return SizeType(self.inputs.port_count)

    def GetIrOutputsNum(self) -> int:
        return SizeType(self.outputs.port_count)

    def GetIrInputInstanceInfo(self, ir_index: object) -> Pointer | None:
        return _point_to_instance_info(self.inputs, ir_index)

    def GetIrOutputInstanceInfo(self, ir_index: object) -> Pointer | None:
        return _point_to_instance_info(self.outputs, ir_index)

    def GetInputShape(self, index: object) -> Pointer | None:
        return _point_to_shape(self.inputs.find_instance(index))

    def GetInputTensor(self, index: object) -> Pointer | None:
        return _point_to_tensor(self.inputs.find_instance(index))

    def GetInputDataType(self, index: object) -> Number:
        return _get_dtype(self.inputs.find_instance(index))

    def GetDynamicInputShape(self, ir_index: object, position: object = 0) -> Pointer | None:
        return _point_to_shape(self.inputs.find_in_port(ir_index, position))

    def GetDynamicInputTensor(self, ir_index: object, position: object = 0) -> Pointer | None:
        return _point_to_tensor(self.inputs.find_in_port(ir_index, position))

    def GetDynamicInputDataType(self, ir_index: object, position: object = 0) -> Number:
        return _get_dtype(self.inputs.find_in_port(ir_index, position))

    def GetOutputShape(self, index: object) -> Pointer | None:
        return _point_to_shape(self.outputs.find_instance(index))

    def GetOutputDesc(self, index: object) -> Pointer | None:
        return _point_to_tensor(self.outputs.find_instance(index))

    def GetOutputDataType(self, index: object) -> Number:
        return _get_dtype(self.outputs.find_instance(index))

    def SetOutputDataType(self, index: object, dtype: Number) -> int:
        if (tensor := self.outputs.find_instance(index)) is None:
            return GRAPH_FAILED
        tensor.dtype = dtype
        return GRAPH_SUCCESS

    GetNodeName = GetNodeType
    GetInputsNum, GetOutputsNum = GetComputeNodeInputNum, GetComputeNodeOutputNum
    GetInputInstanceInfo, GetOutputInstanceInfo = GetIrInputInstanceInfo, GetIrOutputInstanceInfo
    GetInputDesc = GetInputTdInfo = GetInputTensor
    GetOutputTdInfo = MutableOutputTdInfo = GetOutputDesc
    GetOptionalInputShape = GetRequiredInputShape = GetDynamicInputShape
    GetOptionalInputTensor = GetRequiredInputTensor = GetDynamicInputTensor
    GetOptionalInputDesc = GetRequiredInputDesc = GetDynamicInputDesc = GetDynamicInputTensor
    GetOptionalInputDataType = GetRequiredInputDataType = GetDynamicInputDataType


CURRENT_CONTEXT: ContextVar[InferShapeContext] = ContextVar("CURRENT_CONTEXT")
"""The context of the function that is running, for the log and the platform, which are global."""
