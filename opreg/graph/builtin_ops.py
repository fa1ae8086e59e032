"""The built-in ops and interfaces that tracing and the IR depend on.

They are defined in `opreg_ops`, which `opreg` reaches only through entry points.
"""

from functools import cache
from typing import NamedTuple

from opreg.graph.builder import Builder
from opreg.graph.nodes import Node
from opreg.graph.values import Block
from opreg.support.errors import DefinitionError
from opreg.support.plugins import load_plugin


class BuiltinOp(NamedTuple):
    """The dialect of a built-in op, and the name of its op class there."""

    dialect: str
    class_name: str


CONSTANT_OP = BuiltinOp("arith", "Constant")
FUNCTION_OP = BuiltinOp("func", "Func")
MODULE_OP = BuiltinOp("builtin", "Module")
RETURN_OP = BuiltinOp("func", "Return")
YIELD_OP = BuiltinOp("core", "Yield")

EVALUATE_INTERFACE = "core.EvaluateOpInterface"
FOLD_INTERFACE = "core.FoldOpInterface"
FUNCTION_INTERFACE = "core.FunctionOpInterface"

MLIR_DIALECTS = frozenset(["arith", "builtin", "func", "scf", "shard", "tensor"])
"""The built-in dialects that MLIR also defines."""


@cache
def load_node_class(op: BuiltinOp) -> type[Node]:
    """Import the op class of a built-in op."""
    dialect_module = load_plugin("dialects", op.dialect, DefinitionError)
    node_class: type[Node] = getattr(dialect_module, op.class_name)
    return node_class


def wrap_in_module(body: Block) -> Node:
    """Create a module node, in a new outermost block, whose region is `body`."""
    module_class = load_node_class(MODULE_OP)
    defaults = [attr.default for attr in module_class.spec.attrs]
    return Builder(Block()).add_node(module_class, keyword_values=(*defaults, body))
