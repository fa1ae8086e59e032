"""How IR text differs for a dialect that `mlir-opt --irdl-file` loads."""

from contextvars import ContextVar

from opreg.graph.builtin_ops import MLIR_DIALECTS
from opreg.model.names import to_function_name

IRDL_MODE = ContextVar("opreg_irdl_mode", default=False)
"""Whether `to_text(..., irdl=True)` is running."""


def uses_irdl_syntax(dialect: str) -> bool:
    """Return whether the ops, types and attributes of `dialect` are now printed for IRDL."""
    return IRDL_MODE.get() and dialect not in MLIR_DIALECTS


def to_irdl_name(name: str) -> str:
    """Convert to an IRDL name: no capital, dot or dollar, and no leading or double underscore."""
    return "_".join(filter(None, to_function_name(name).replace("$", "_").split("_"))) or "x"
