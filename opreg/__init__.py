"""Write an operator's contract once; get checked calls, typed op classes and shape inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opreg.backends.reference import ReferenceBackend
from opreg.device.arrays import Arrays
from opreg.device.backend import Backend, register_backend
from opreg.graph.nodes import Node
from opreg.graph.values import Block, Use, Value
from opreg.model.attrs import Attr, NamedAttrs
from opreg.model.dialect import DialectSpec, InterfaceSpec, Method
from opreg.model.dims import Dim
from opreg.model.index_map import IndexMap
from opreg.model.ir_types import FunctionType, Opaque, ScalarType, Symbol, Undefined
from opreg.model.spec import (
    Cell,
    OpSpec,
    Port,
    Region,
    Requirement,
    Target,
    TensorValue,
    TypeVariable,
    Valid,
)
from opreg.model.tensor_type import TensorType
from opreg.numerics.cast import cast
from opreg.numerics.formatted import Formatted, to_format
from opreg.numerics.storage import numpy_dtype
from opreg.runtime.allocation import empty
from opreg.runtime.annotations import Array, DTypeLike, Tensor
from opreg.runtime.backend import backend
from opreg.runtime.kernels import checks_values, non_differentiable
from opreg.runtime.operator import Op, Operator
from opreg.runtime.registry import dialect, get, register_dialect
from opreg.support.errors import (
    BackendError,
    CallError,
    CommError,
    DefinitionError,
    DefinitionWarning,
    Location,
    OpregError,
    SignatureError,
    UndecidedError,
    UnknownOpError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from opreg import extension, ir, sharding, testing
    from opreg.comm.communicator import Communicator
    from opreg.comm.spawn import communicator, spawn
    from opreg.define.decorator import reg_op
    from opreg.define.dialect_decorator import reg_dialect
    from opreg.define.library import Library, load
    from opreg.graph.interfaces import Interface
    from opreg.interop.onnx import export_onnx, onnx_evaluator, to_onnx
    from opreg.interop.torch.importing import from_torch
    from opreg.interop.torch.registration import to_torch
    from opreg.ir.graph import Graph, constant, trace
    from opreg.model.declared import (
        Attribute,
        Enum,
        EnumCase,
        EnumSpec,
        Flags,
        ParametricSpec,
        Type,
    )
    from opreg.model.workload import Workload, WorkloadTensor
    from opreg.numerics.packing import pack, unpack
    from opreg.workloads import read_workloads, write_workloads

# Calling an op needs none of these, and pydantic alone takes longer to import than NumPy.
_DEFERRED = {
    "to_torch": "interop.torch.registration",
    "from_torch": "interop.torch.importing",
    "to_onnx": "interop.onnx",
    "export_onnx": "interop.onnx",
    "onnx_evaluator": "interop.onnx",
    "spawn": "comm.spawn",
    "communicator": "comm.spawn",
    "reg_op": "define.decorator",
    "reg_dialect": "define.dialect_decorator",
    "Communicator": "comm.communicator",
    "Interface": "graph.interfaces",
    **dict.fromkeys(
        ("Attribute", "Enum", "EnumCase", "EnumSpec", "Flags", "ParametricSpec", "Type"),
        "model.declared",
    ),
    "Library": "define.library",
    "load": "define.library",
    "Graph": "ir.graph",
    "constant": "ir.graph",
    "trace": "ir.graph",
    "Workload": "model.workload",
    "WorkloadTensor": "model.workload",
    "read_workloads": "workloads",
    "write_workloads": "workloads",
    "pack": "numerics.packing",
    "unpack": "numerics.packing",
}

__all__ = [
    "Array",
    "Arrays",
    "Attr",
    "Attribute",
    "Backend",
    "BackendError",
    "Block",
    "CallError",
    "Cell",
    "CommError",
    "Communicator",
    "DTypeLike",
    "DefinitionError",
    "DefinitionWarning",
    "DialectSpec",
    "Dim",
    "Enum",
    "EnumCase",
    "EnumSpec",
    "Flags",
    "Formatted",
    "FunctionType",
    "Graph",
    "IndexMap",
    "Interface",
    "InterfaceSpec",
    "Library",
    "Location",
    "Method",
    "NamedAttrs",
    "Node",
    "Op",
    "OpSpec",
    "Opaque",
    "Operator",
    "OpregError",
    "ParametricSpec",
    "Port",
    "Region",
    "Requirement",
    "ScalarType",
    "SignatureError",
    "Symbol",
    "Target",
    "Tensor",
    "TensorType",
    "TensorValue",
    "Type",
    "TypeVariable",
    "UndecidedError",
    "Undefined",
    "UnknownOpError",
    "UnsupportedError",
    "Use",
    "Valid",
    "Value",
    "Workload",
    "WorkloadTensor",
    "backend",
    "cast",
    "checks_values",
    "communicator",
    "constant",
    "dialect",
    "empty",
    "export_onnx",
    "extension",
    "from_torch",
    "get",
    "ir",
    "load",
    "non_differentiable",
    "numpy_dtype",
    "onnx_evaluator",
    "pack",
    "read_workloads",
    "reg_dialect",
    "reg_op",
    "register_backend",
    "register_dialect",
    "sharding",
    "spawn",
    "testing",
    "to_format",
    "to_onnx",
    "to_torch",
    "trace",
    "unpack",
    "write_workloads",
]

if not TYPE_CHECKING:  # A type checker would otherwise accept every misspelled name.

    def __getattr__(name: str) -> Any:
        if name in ("extension", "ir", "sharding", "testing"):
            return import_module(f"opreg.{name}")
        if name not in _DEFERRED:
            raise AttributeError(f"module 'opreg' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"opreg.{_DEFERRED[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__


register_backend(ReferenceBackend())
