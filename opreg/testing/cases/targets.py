"""Coverage targets: what one case must cover, and why a search may fail to reach it."""

from collections.abc import Mapping
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

from opreg.model.workload import Workload
from opreg.testing.cases.conditions import Condition
from opreg.testing.cases.records import MissingReason
from opreg.testing.cases.scenarios import Scenario
from opreg.testing.cases.space import Dimension, Variable

MAX_ELEMENTS = 2**22
"""The most elements of a tensor whose sizes the user did not ask for."""
MAX_GRID_LIMIT_ELEMENTS = 18 * 2**20
"""The most elements of all tensors of a grid limit case: two of 65,537 by 128, and some more."""
_PREFERRED_ELEMENTS = 2**15


class SizeBound(NamedTuple):
    """The closed interval that the size of a dim must lie in. The least size is preferred."""

    dimension: Dimension
    low: int
    high: int

    def __str__(self) -> str:
        sizes = f"={self.low}" if self.low == self.high else f" from {self.low} to {self.high}"
        return self.dimension.label + sizes


class CoverageTarget(NamedTuple):
    """What one case must cover.

    Attributes:
        fixed_values: The values that the search must not change.
        scenario: The classes of sizes and values, and the layout.
        preferred_values: The values that the search starts from.
        size_bounds: The sizes that some dims must have.
        condition: A condition that the call must satisfy.
        is_required: Whether every reason for a missing case, but the contract, leaves a gap.
        is_requested: Whether the user asked for it.
        workload: The call, if it is given and needs no search.
        is_grid_limit: Whether it takes a dim past 65,535 even if the other dims cannot be small.
    """

    fixed_values: Mapping[Variable, Any]
    scenario: Scenario
    preferred_values: Mapping[Variable, Any] = MappingProxyType({})
    size_bounds: tuple[SizeBound, ...] = ()
    condition: Condition | None = None
    is_required: bool = False
    is_requested: bool = False
    workload: Workload | None = None
    is_grid_limit: bool = False

    @property
    def preferred_elements(self) -> int:
        """The element count of a tensor above which the unbounded dims are reduced."""
        return max(_PREFERRED_ELEMENTS, 3 * prod(bound.low for bound in self.size_bounds))

    def describe(self) -> str:
        """Return a phrase such as "with T=float16, input 'bias' and H=4096"."""
        parts = [variable.describe_value(value) for variable, value in self.fixed_values.items()]
        parts += map(str, self.size_bounds)
        parts += [self.condition.description] if self.condition else []
        return f"with {text}" if (text := ", ".join(filter(None, parts))) else "at all"


class SearchFailure(NamedTuple):
    """Why the search returned no assignment.

    Attributes:
        reason: forbidden, unreached or budget.
        rule: The rules that blocked the search.
        is_undecided: Whether the solver gave up, as opposed to finding calls that opaque code
            such as an `infer` function rejected.
    """

    reason: MissingReason
    rule: str = ""
    is_undecided: bool = False
