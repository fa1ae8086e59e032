"""The record of an op after the preparation for its tests."""

from typing import Any, NamedTuple

from opreg.runtime.operator import Operator
from opreg.testing.report import Outcome


class PreparedOp(NamedTuple):
    """An op as it is tested."""

    operator: Operator[Any]
    contract: str = ""
    """A description of its contract, if that was inferred."""
    outcomes: tuple[Outcome, ...] = ()
    """What the preparation found."""
    skip_reason: str | None = None
    has_torch_backward: bool = False
    """Whether the torch op has a registered backward, which is then tested by default."""
