"""Comparison of an op's case tables with its OpDef and its InferShape."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from opreg.model.formats import ND
from opreg.model.spec import OpSpec
from opreg.model.workload import Workload
from opreg.runtime.operator import Operator
from opreg.support.errors import DefinitionError, Location
from opreg.support.messages import format_count
from opreg.workloads.binding import bind_workloads, list_tensors
from opreg.workloads.own_files import bind_on_any_target, read_own_workloads
from opreg.workloads.ttk_conventions import find_unknown_attrs
from opreg_codegen.diff.difference import Difference

_MIN_NAME_SIMILARITY = 0.8
# opreg needs more than ops-test-kit does to make such a call, so the row is not wrong.
_LIMITATION = re.compile(r"needs `values`|must be in format|holds tensors of rank|has 0 outputs")
_SHAPE_ERROR = re.compile(r"is stated as|InferShape|broadcast")


def compare_tables(operator: Operator[Any]) -> Iterator[Difference]:
    """Yield one finding for each table and kind of error, which names all its rows."""
    spec = operator.spec
    try:
        rows = read_own_workloads(spec)
    except DefinitionError as error:
        for problem in error.problems:
            yield _make_difference(spec, "table_row", "", [], problem.message, problem.location)
        return
    groups: dict[tuple[str, str], list[tuple[Workload, str]]] = {}
    for row in rows:
        if row.location and (message := _find_row_error(operator, row)):
            kind = "table_shape" if _SHAPE_ERROR.search(message) else "table_row"
            groups.setdefault((row.location.file, kind), []).append((row, message))
    for (_, kind), group in groups.items():
        row, message = group[0]
        others = f" (and {format_count(len(group) - 1, 'more row')})" if group[1:] else ""
        names = sorted(item.name for item, _ in group)
        text = f"row {row.name}{others}: {message}"
        yield _make_difference(spec, kind, "", names, text, row.location)
    yield from _find_misspelled_attrs(spec, rows)


def _make_difference(
    spec: OpSpec, kind: str, item: str, left: object, message: str, location: Location | None
) -> Difference:
    location = location or spec.location
    return Difference(spec.name, kind, "workloads", item, left, None, message, location, None)


def _find_row_error(operator: Operator[Any], row: Workload) -> str | None:
    """Return why no target takes `row`. An error about shapes shows that its dtypes are valid."""
    if bind_on_any_target(operator, row):
        return None
    targets = [None, *(target.name for target in operator.spec.targets)]
    errors = [str(b.error) for target in targets for b in bind_workloads(operator, [row], target)]
    if any(map(_LIMITATION.search, errors)):
        return None
    shape_error = next(filter(_SHAPE_ERROR.search, errors), None)
    assert isinstance(row.inputs, tuple)
    if shape_error and any(t.format != ND for item in row.inputs for t in list_tensors(item)):
        return None  # The InferShape may depend on an origin format, which binding can drop.
    return shape_error or errors[0]


def _find_misspelled_attrs(spec: OpSpec, rows: Sequence[Workload]) -> Iterator[Difference]:
    """Report a key that is nearly an attr's name. Other keys are options of the golden."""
    reported = set()
    for row in rows:
        omitted = {
            attr.name.lower(): attr.name for attr in spec.attrs if attr.name not in row.attrs
        }
        for key in find_unknown_attrs(row, spec):
            matches = difflib.get_close_matches(key.lower(), omitted, 1, _MIN_NAME_SIMILARITY)
            if matches and key not in reported and key.isidentifier():
                reported.add(key)
                message = (
                    f"row {row.name} sets {key!r}, which is no attr and is ignored; "
                    f"did you mean {omitted[matches[0]]!r}?"
                )
                yield _make_difference(spec, "table_attr", key, key, message, row.location)
