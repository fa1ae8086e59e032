"""What each op of a tree has, for `opreg list` and the HTML page of `opreg diff`."""

from typing import NamedTuple

from opreg.define.discovery import CompletedOp
from opreg.support.errors import DefinitionError
from opreg.workloads.own_files import read_own_workloads


class Coverage(NamedTuple):
    """The field names are keys of `opreg list --json`."""

    shapes: str
    """One of "rule", "evaluated", "unsupported" and "none"."""
    golden: bool
    cases: int


def measure_coverage(op: CompletedOp) -> Coverage:
    try:
        case_count = len(read_own_workloads(op.spec))
    except DefinitionError:  # `opreg diff` reports the table.
        case_count = 0
    return Coverage(op.shape_source, op.spec.reference is not None, case_count)
