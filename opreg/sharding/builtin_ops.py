"""Every built-in op that this package emits or matches. No other module here names one."""

from enum import Enum
from functools import cache
from typing import Any

from opreg.graph.nodes import Node
from opreg.model.tensor_type import TensorType
from opreg.runtime.registry import get


class BuiltinOp(Enum):
    """A built-in op, by qualified name. Its dialect is loaded on first use."""

    ADD_FLOAT = "arith.addf"
    ADD_INT = "arith.addi"
    COMPARE_INT = "arith.cmpi"
    FLOOR_DIVIDE_INT = "arith.floordivsi"
    INDEX_CAST = "arith.index_cast"
    MAX_FLOAT = "arith.maximumf"
    MAX_INT = "arith.maxsi"
    MIN_FLOAT = "arith.minimumf"
    MIN_INT = "arith.minsi"
    MULTIPLY_INT = "arith.muli"
    SELECT = "arith.select"
    SUBTRACT_INT = "arith.subi"

    ADD = "ge.Add"
    CAST = "ge.Cast"

    FORALL = "scf.forall"
    IN_PARALLEL = "scf.forall.in_parallel"

    ALL_GATHER = "shard.all_gather"
    ALL_REDUCE = "shard.all_reduce"
    ALL_SLICE = "shard.all_slice"
    ALL_TO_ALL = "shard.all_to_all"
    BROADCAST = "shard.broadcast"
    GET_SHARDING = "shard.get_sharding"
    GRID = "shard.grid"
    PROCESS_LINEAR_INDEX = "shard.process_linear_index"
    PROCESS_MULTI_INDEX = "shard.process_multi_index"
    REDUCE_SCATTER = "shard.reduce_scatter"
    SHARD = "shard.shard"
    SHARDING = "shard.sharding"
    UPDATE_HALO = "shard.update_halo"

    DIM = "tensor.dim"
    EXTRACT = "tensor.extract"
    EXTRACT_SLICE = "tensor.extract_slice"
    INSERT_SLICE = "tensor.insert_slice"
    PARALLEL_INSERT_SLICE = "tensor.parallel_insert_slice"
    SPLAT = "tensor.splat"

    def __call__(self, *inputs: object, **attrs: object) -> Any:
        return get(self.value)(*inputs, **attrs)


_OPS_BY_NAME = {op.value: op for op in BuiltinOp}

RANK_DEPENDENT_OPS = frozenset(
    [BuiltinOp.PROCESS_LINEAR_INDEX, BuiltinOp.PROCESS_MULTI_INDEX, BuiltinOp.ALL_SLICE]
)
"""The ops that are not collectives, but whose results differ between ranks."""

REDUCTIONS_BY_OP = {
    **dict.fromkeys((BuiltinOp.ADD_FLOAT, BuiltinOp.ADD_INT, BuiltinOp.ADD), "sum"),
    **dict.fromkeys((BuiltinOp.MAX_FLOAT, BuiltinOp.MAX_INT), "max"),
    **dict.fromkeys((BuiltinOp.MIN_FLOAT, BuiltinOp.MIN_INT), "min"),
}
"""The binary ops that compute one step of a reduction, with that reduction's name."""


def match_builtin_op(node: Node | None) -> BuiltinOp | None:
    """Return the op that `node` calls, if it is listed here. A user's op of that name is not."""
    if node is None or (op := _OPS_BY_NAME.get(node.spec.qualified_name)) is None:
        return None
    return op if get(op.value).operator is node.bound_operator else None


@cache
def get_sharding_type() -> TensorType:
    """Return the IR type of a sharding value."""
    declarations: Any = get(BuiltinOp.SHARDING.value).spec.declarations
    sharding_type: TensorType = declarations.find("shard.Sharding").python_class()
    return sharding_type
