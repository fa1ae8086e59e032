"""Workloads: op calls without their bulk data."""

from collections.abc import Mapping
from typing import NamedTuple

from opreg.model.formats import ND
from opreg.support.errors import Location

type Element = bool | int | float

NON_FINITE_NAMES = ("nan", "inf", "-inf")
"""The strings that represent the floats which JSON lacks."""


class WorkloadTensor(NamedTuple):
    """The description of one tensor of a workload.

    Attributes:
        dtype: The name of the dtype.
        shape: The logical shape.
        format: The memory format.
        strides: The stride of each dim, in elements. None for a contiguous tensor.
        value_range: The closed interval that contains the elements, if it is known.
        required_values: Values that must occur among the elements.
        values: All elements, flattened, of a small input that a rule reads or that gives lengths
            or offsets.
    """

    dtype: str
    shape: tuple[int, ...]
    format: str = ND
    strides: tuple[int, ...] | None = None
    value_range: tuple[Element, Element] | None = None
    required_values: tuple[Element, ...] = ()
    values: tuple[Element, ...] | None = None


type WorkloadArgument = WorkloadTensor | tuple[WorkloadTensor, ...] | None
"""The tensor of a port, the tensors of a dynamic port, or None for an absent optional one."""


class Workload(NamedTuple):
    """One call of an op, without its bulk data.

    Attributes:
        op: The op's qualified name, or its name as a vendor's table spells it.
        inputs: The arguments by port name, or in port order if the source has no names.
        attrs: The attrs that the call passes, by name.
        outputs: The outputs in port order, if the source states them.
        call_count: How often a recorded run made this call.
        name: The name that the source gives the call, if any.
        location: Where the source has the call.
        targets: The chips that the call is for, or with a leading "-" is not for. Empty for all.
        is_table_row: Whether ops-test-kit's conventions apply, as docs/workloads.md lists them.
        error: Why a row of a table could not be read. It then has no inputs, and never passes.
    """

    op: str
    inputs: Mapping[str, WorkloadArgument] | tuple[WorkloadArgument, ...]
    attrs: Mapping[str, object]
    outputs: tuple[WorkloadArgument, ...] | None = None
    call_count: int = 1
    name: str = ""
    location: Location | None = None
    targets: tuple[str, ...] = ()
    is_table_row: bool = False
    error: str | None = None
