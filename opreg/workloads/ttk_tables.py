"""Reads the kernel case tables of ops-test-kit (TTK), which are CSV files."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Literal

import numpy as np

from opreg.model.dtypes import get_dtype_name
from opreg.model.formats import ND, get_format_name
from opreg.model.layouts import PERMUTED_FORMATS, get_logical_order
from opreg.model.limits import INT64_MAX, MAX_RANK, MAX_WORKLOADS
from opreg.model.workload import Element, Workload, WorkloadArgument, WorkloadTensor
from opreg.support.errors import DefinitionError, DefinitionWarning, Location, Problem
from opreg.support.messages import format_count, format_suggestion, join_words, truncate_repr
from opreg.workloads.literals import parse_literal

_REQUIRED_COLUMNS = ("op_name", "input_shapes", "input_dtypes")
_OTHER_TABLE_KINDS = {"api_name": "an API table", "stc_inputs": "a table in TTK's older layout"}
_MAX_TITLE_ROWS = 20
_DEFAULT_RANGE = (-2, 2)
_DTYPE_ALIASES = {"c32": "complex32", "c64": "complex64", "c128": "complex128", "float": "float32"}

type _Shape = tuple[int, ...]
type _Position = tuple[int, int]
"""The index of a port, and of a tensor in that port."""


def parse_table(path: str, content: bytes) -> list[Workload]:
    """Return a workload for each enabled row. An invalid row gives one whose `error` is set."""
    workloads: list[Workload] = []
    for location, cells in _iter_rows(path, content):
        if len(workloads) == MAX_WORKLOADS:
            message = f"a file may have at most {MAX_WORKLOADS} workloads"
            raise DefinitionError(Problem(location, message))
        name = cells.get("testcase_name", "")
        workload = Workload(
            cells.get("op_name", ""), (), {}, name=name, location=location, is_table_row=True
        )
        try:
            if (row := _Row(cells)).is_enabled():
                workloads.append(row.complete_workload(workload))
        except ValueError as error:
            # A row with no op name must still count against the op that the table is for.
            op = workload.op or (workloads[-1].op if workloads else "")
            workloads.append(workload._replace(op=op, error=str(error)))
            problem = Problem(location, str(error), warning=True)
            warnings.warn(str(problem), DefinitionWarning, stacklevel=3)
    return workloads


def _iter_rows(path: str, content: bytes) -> Iterator[tuple[Location, dict[str, str]]]:
    """Yield the non-empty cells of each row below the header, by column name."""
    # Only remarks have text outside ASCII, which a spreadsheet may save in a legacy encoding.
    lines = io.StringIO(content.decode("utf-8-sig", "replace"), newline="")
    header_line, delimiter, columns = _read_header(path, lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    location = Location(path, header_line + 1)
    try:
        for row in reader:
            if any(stripped := [cell.strip() for cell in row]):
                pairs = zip(columns, stripped, strict=False)
                yield location, {column: cell for column, cell in pairs if cell}
            location = Location(path, header_line + reader.line_num + 1)
    except csv.Error as error:
        raise DefinitionError(Problem(location, f"invalid CSV: {error}")) from None


def _read_header(path: str, lines: io.StringIO) -> tuple[int, str, list[str]]:
    """Consume any title rows and the header. Return its line number, delimiter and columns."""
    for number, line in enumerate(islice(lines, _MAX_TITLE_ROWS), 1):
        delimiter = max(",;\t|", key=line.count)
        columns = [
            re.sub(r"[ -]", "_", name.strip('" \t\r\n').lower()) for name in line.split(delimiter)
        ]
        if not {*columns} & {*_REQUIRED_COLUMNS, *_OTHER_TABLE_KINDS}:
            continue
        if kinds := [kind for name, kind in _OTHER_TABLE_KINDS.items() if name in columns]:
            message = f"this is {kinds[0]}; only kernel tables are read"
        elif missing := [name for name in _REQUIRED_COLUMNS if name not in columns]:
            message = (
                f"the column {missing[0]!r} is missing{format_suggestion(missing[0], columns)}"
            )
        elif repeated := [name for name in columns if name and columns.count(name) > 1]:
            message = f"the column {repeated[0]!r} occurs twice"
        else:
            return number, delimiter, columns
        raise DefinitionError(Problem(Location(path, number), message))
    message = f"expected a UTF-8 header row with the columns {join_words(_REQUIRED_COLUMNS, 'and')}"
    raise DefinitionError(Problem(Location(path), message))


class _Row:
    """The non-empty cells of one row, by column name."""

    def __init__(self, cells: Mapping[str, str]) -> None:
        self._cells = cells

    def is_enabled(self) -> bool:
        value = self._parse_cell("is_enabled", default=True)
        if value not in (True, False):
            raise ValueError(f"is_enabled: expected True or False, got {truncate_repr(value)}")
        return bool(value)

    def complete_workload(self, workload: Workload) -> Workload:
        """Return `workload` with the row's tensors, attrs and targets."""
        for column in ("op_name", "input_shapes"):
            if column not in self._cells:
                raise ValueError(f"{column}: the cell is empty")
        attrs = self._parse_cell("attributes", default={})
        if not isinstance(attrs, dict):
            raise ValueError(f"attributes: expected a dict, got {truncate_repr(attrs)}")
        input_shapes = self._parse_shapes("input_shapes")
        if self._cells.get("output_shapes", "").upper() == "ELEWISE":
            output_shapes: tuple[object, ...] = (_broadcast_shapes(input_shapes),)
        else:
            output_shapes = self._parse_shapes("output_shapes")
        return workload._replace(
            inputs=self._make_arguments("input", input_shapes),
            outputs=self._make_arguments("output", output_shapes) or None,
            attrs=dict(attrs),
            targets=tuple(map(str, _to_tuple(self._parse_cell("soc_series", default=())))),
        )

    def _parse_cell(self, column: str, default: object = None) -> object:
        text = self._cells.get(column)
        try:
            return default if text is None else parse_literal(text)
        except ValueError as error:
            if text and text.isidentifier():  # One dtype, format or chip without its quotes.
                return text
            raise ValueError(f"{column}: {error}") from None

    def _parse_shapes(self, column: str) -> tuple[object, ...]:
        """Return one entry for each port: a shape, a tuple of shapes, or None."""
        entries = _to_tuple(self._parse_cell(column, default=()))
        return (entries,) if entries and all(type(item) is int for item in entries) else entries

    def _make_arguments(
        self, side: Literal["input", "output"], shapes: tuple[object, ...]
    ) -> tuple[WorkloadArgument, ...]:
        arguments: list[WorkloadArgument] = []
        for port, entry in enumerate(shapes):
            if isinstance(entry, tuple) and entry and isinstance(entry[0], tuple):
                tensors = (self._make_tensor(side, (port, i), item) for i, item in enumerate(entry))
                arguments.append(tuple(tensors))
            else:
                arguments.append(
                    None if entry is None else self._make_tensor(side, (port, 0), entry)
                )
        return tuple(arguments)

    def _make_tensor(
        self, side: Literal["input", "output"], position: _Position, storage_shape: object
    ) -> WorkloadTensor:
        shape = _check_shape(f"{side}_shapes", storage_shape)
        dtype = self._get_name(f"{side}_dtypes", position, _get_ttk_dtype)
        if dtype is None:
            raise ValueError(f"{side}_dtypes: {side} {position[0]} has a shape, but no dtype")
        origin_format = self._get_name(f"{side}_ori_formats", position, get_format_name)
        format = self._get_name(f"{side}_formats", position, get_format_name)
        format = format or (origin_format if side == "output" else None) or ND
        if format == ND or format in PERMUTED_FORMATS:
            origin_format = format
        elif origin_shapes := self._parse_shapes(column := f"{side}_ori_shapes"):
            shape = _check_shape(column, _select_entry(column, origin_shapes, position, depth=1))
        if origin_format in PERMUTED_FORMATS and len(shape) == len(origin_format):
            shape = tuple(shape[axis] for axis in get_logical_order(origin_format))
        tensor = WorkloadTensor(dtype, shape, format)
        return tensor if side == "output" else self._add_value_range(tensor, position)

    def _get_name(
        self, column: str, position: _Position, normalize: Callable[[object], str]
    ) -> str | None:
        """Return the dtype or format of one tensor, or None if the column has none for it."""
        entries = _to_tuple(self._parse_cell(column, default=()))
        if (spelling := _select_entry(column, entries, position, depth=0)) is None:
            return None
        try:
            return normalize(spelling)
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None

    def _add_value_range(self, tensor: WorkloadTensor, position: _Position) -> WorkloadTensor:
        column = "input_data_ranges"
        entries = _to_tuple(self._parse_cell(column, default=()))
        if not any(isinstance(entry, tuple) for entry in entries):  # One range for all inputs.
            entries = (entries,)
        bounds = _to_tuple(_select_entry(column, entries, position, depth=1) or (None, None))
        numbers: list[Element] = []
        for index, bound in enumerate(bounds):
            number = _DEFAULT_RANGE[index] if bound is None and index < 2 else bound
            if not isinstance(number, int | float) or len(bounds) < 2:
                expected = "(minimum, maximum, required values...)"
                raise ValueError(f"{column}: expected {expected}, got {truncate_repr(bounds)}")
            numbers.append(number)
        low, high = sorted(numbers[:2])
        return tensor._replace(value_range=(low, high), required_values=tuple(numbers[2:]))


def _select_entry(
    column: str, entries: tuple[object, ...], position: _Position, depth: int
) -> object:
    """Return the entry of one tensor, or None if the column ends before it.

    A single entry applies to every port, and to every tensor of a dynamic port. `depth` is the
    nesting of one tensor's entry: 0 for a name, 1 for a shape or a range.
    """
    port, index = position
    entry = entries[0] if len(entries) == 1 else entries[port] if port < len(entries) else None
    if not isinstance(entry, tuple) or (depth and not (entry and isinstance(entry[0], tuple))):
        return entry
    if len(entry) != 1 and index >= len(entry):
        raise ValueError(
            f"{column}: port {port} has {format_count(len(entry), 'value')}, but more tensors"
        )
    return entry[0] if len(entry) == 1 else entry[index]


def _to_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _check_shape(column: str, value: object) -> _Shape:
    dims = _to_tuple(value)  # `(5)` is a common slip for `(5,)`.
    shape = tuple(dim for dim in dims if type(dim) is int and 0 <= dim <= INT64_MAX)
    if len(shape) != len(dims) or len(shape) > MAX_RANK:
        raise ValueError(
            f"{column}: expected up to {MAX_RANK} sizes of 0 or more, got {truncate_repr(value)}"
        )
    return shape


def _broadcast_shapes(input_shapes: tuple[object, ...]) -> _Shape:
    shapes = [_check_shape("input_shapes", shape) for shape in input_shapes if shape is not None]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"output_shapes: ELEWISE, but {shapes} do not broadcast") from None


def _get_ttk_dtype(spelling: object) -> str:
    name = str(spelling).strip()
    return get_dtype_name(_DTYPE_ALIASES.get(name.lower(), name))
