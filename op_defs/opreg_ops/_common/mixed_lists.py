"""MLIR's mixed static and dynamic lists: each None takes the value of the next operand."""

from collections.abc import Iterable, Sequence
from typing import SupportsInt

import opreg
from opreg.support.messages import format_count

type StaticList = Sequence[int | None]


def check_operand_count(name: str, static: Sequence[object], operands: Sequence[object]) -> None:
    """Raise CallError unless there is one operand for each dynamic entry of `static`."""
    if (dynamic_count := sum(type(entry) is not int for entry in static)) != len(operands):
        raise opreg.CallError(
            f"{name} leaves {format_count(dynamic_count, 'number')} to operands, "
            f"but has {format_count(len(operands), 'operand')}"
        )


def merge_operands(static: Sequence[object], operands: Iterable[SupportsInt]) -> list[int]:
    """Return `static` with each dynamic entry replaced by the next operand."""
    remaining = iter(operands)
    return [entry if type(entry) is int else int(next(remaining)) for entry in static]
