"""The records that describe one test case."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from opreg.device.tensors import get_tensor_type
from opreg.model.workload import Workload
from opreg.numerics.formatted import Formatted
from opreg.numerics.storage import NDArray
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument
from opreg.support.messages import truncate_repr
from opreg.testing.cases.scenarios import Scenario
from opreg.testing.cases.space import Assignment
from opreg.testing.golden import ExpectedOutput

type HostTensor = NDArray | Formatted
type HostArgument = HostTensor | tuple[HostTensor, ...] | None
"""The argument of a required, dynamic or absent optional input."""


class Call(NamedTuple):
    """The arguments of one call."""

    inputs: list[HostArgument]
    attrs: dict[str, object]

    def format_arguments(self, operator: Operator[Any]) -> str:
        """Return the arguments with types for tensors, such as "x=float16[2, 17], axis=1"."""
        parts = []
        for name, port, argument in zip(
            operator.signature.inputs, operator.spec.inputs, self.inputs, strict=True
        ):
            text = ", ".join(
                str(tensor.tolist() if port.values else get_tensor_type(tensor))
                for tensor in flatten_argument(argument)
            )
            if text:
                parts.append(f"{name}=[{text}]" if port.kind == "dynamic" else f"{name}={text}")
        parts += [f"{name}={truncate_repr(value)}" for name, value in self.attrs.items()]
        return ", ".join(parts)


class Case(NamedTuple):
    """A valid call with its golden outputs."""

    number: int
    scenario: Scenario
    assignment: Assignment
    """The values of the search variables that `call` was generated from."""
    call: Call
    expected: list[ExpectedOutput]
    row: str
    """The dtypes and formats, such as "float16, int32 -> float16"."""
    ranks: tuple[Case, ...] = ()
    """For a collective, the case of each rank."""
    sizes: Mapping[str, int] = MappingProxyType({})
    """The size of each dim, by its label, such as "H", "B[0]" or "x[-1]"."""
    refusals: tuple[str, ...] = ()
    """The reference's error for each set of values that it refused before it accepted these."""
    workload: Workload | None = None
    """The workload that the case comes from. Its inputs are a tuple in port order."""


type MissingReason = Literal[
    "forbidden",
    "excluded",
    "budget",
    "unreached",
    "refused",
    "invalid workload",
    "too large",
]
"""Why a case number has no case.

- forbidden: The contract allows no such call.
- excluded: The user excluded the scenario.
- budget: The reference would need more time or memory than a generated case may take.
- unreached: The contract may allow such a call, but the search found none.
- refused: The reference refused every call that was found.
- invalid workload: A workload or a size of `dims` violates the contract.
- too large: A workload or a size of `dims` does not fit in memory.
"""


class MissingCase(NamedTuple):
    """The reason that a case number has no case."""

    number: int
    scenario: Scenario
    reason: MissingReason
    message: str
    row: str = ""
    is_gap: bool = False
    """Whether something that the contract allows, or that the user asked for, stays untested."""
