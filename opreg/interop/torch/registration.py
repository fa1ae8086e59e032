"""Registers an op with torch.library under a name of the user's choice."""

from importlib.util import find_spec
from typing import Any

from opreg.backends.torch import TORCH_MISSING_MESSAGE
from opreg.runtime.operator import Op
from opreg.support.errors import BackendError


def to_torch(op: Op[..., Any], namespace: str | None = None) -> Any:
    """Register an op as `torch.ops.<namespace>.<function name>`.

    Op functions work with torch.compile, torch.export and torch.func without this. It gives the op
    a stable name and schema, which saved programs, C++ callers and torchair need.

    The torch op runs on the backend that an enclosing `opreg.backend` block selects. Outside one,
    it runs the op's torch kernel or, if there is none, the reference on CPU tensors. Refs are
    marked as mutated, and are not returned.

    Args:
        op: The op function.
        namespace: The namespace in `torch.ops`; by default the op's dialect.

    Returns:
        The torch op.

    Raises:
        BackendError: torch is not installed, or its schemas cannot express the op.
    """
    if not find_spec("torch"):
        raise BackendError(TORCH_MISSING_MESSAGE)
    from opreg.interop.torch.definitions import define_public_op  # This imports torch.

    try:
        return define_public_op(op.operator, namespace or op.spec.dialect)
    except ValueError as error:
        raise BackendError(f"{op.spec.name}: {error}") from None
