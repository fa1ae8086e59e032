"""Scenarios: the classes of sizes, values and memory layouts that the cases of every op cover."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from opreg.model.spec import OpSpec

type Level = Literal["quick", "standard", "exhaustive"]
LEVELS: tuple[Level, ...] = ("quick", "standard", "exhaustive")

NORMAL_VALUES = "normal"
CONTIGUOUS = "contiguous"


class SizeRequirements(NamedTuple):
    """The shape that a scenario needs. It holds for each input as far as the contract allows.

    Attributes:
        min_rank: The least rank.
        min_rows: The least size of the dim before the last.
        min_last_dim: The least size of the last dim.
        last_dim_multiple: A divisor of the size of the last dim.
    """

    min_rank: int = 0
    min_rows: int = 0
    min_last_dim: int = 0
    last_dim_multiple: int = 1


class Scenario(NamedTuple):
    """A class of sizes, a class of values and a memory layout.

    Attributes:
        name: The name in reports, and for `exclude`.
        sizes: The size class: small, unaligned, aligned, unit, empty or large.
        values: The distribution of the elements, which `values.py` interprets.
        layout: The memory layout of the inputs, which `layouts.py` interprets.
        requirements: What the scenario needs of the shapes, beyond its size class.
        level: The lowest level at which it runs.
        case_count: The least number of its cases in a run. They differ in dtypes and attrs.
        applies_to: Whether an op gets this scenario. By default every op does.
        combines_with_large_sizes: Whether the cases of large sizes also use these values.
    """

    name: str
    sizes: str = "unaligned"
    values: str = NORMAL_VALUES
    layout: str = CONTIGUOUS
    requirements: SizeRequirements = SizeRequirements()
    level: Level = "quick"
    case_count: int = 3
    applies_to: Callable[[OpSpec], bool] | None = None
    combines_with_large_sizes: bool = False

    @property
    def is_strided(self) -> bool:
        return self.layout != CONTIGUOUS


UNALIGNED = Scenario("unaligned")
SMALL = Scenario("small", "small")
ALIGNED = Scenario("aligned", "aligned")
EMPTY = Scenario("empty", "empty")
ONE_ELEMENT = Scenario("one element", "unit")
LARGE = Scenario("large sizes", "large", level="standard")
VERY_LARGE = Scenario("very large sizes", "large", level="standard")
TILES = Scenario("several tiles", "large", level="standard")
REQUESTED_SIZES = Scenario("requested sizes", "large")
WORKLOAD = Scenario("workload", "large")
