"""Converts the parallel dtype and format lists of an OpDef or msopgen file to rows.

Entry i of every column belongs to row i. A list (`DataTypeList`, `FormatList`) is instead an
independent choice, which multiplies the rows. A port that follows another shares its `Column`
object, so columns are compared by identity.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple

from opreg.define.located_data import RawDefinition
from opreg.model.dtypes import make_dtype_set
from opreg.model.formats import ND
from opreg.model.limits import MAX_LIST_LENGTH
from opreg.support.errors import Location, Problem
from opreg.support.messages import format_unknown_name
from opreg_codegen.cpp.errors import CppError


class Column(NamedTuple):
    entries: tuple[str, ...]
    is_list: bool = False


type ColumnSource = Column | str | None
"""A column, the name of the input whose column is followed, or None if it is unspecified."""


class PortKey(NamedTuple):
    section: str
    name: str


@dataclass(slots=True)
class PortColumns:
    line: int
    kind: str = "required"
    dtypes: ColumnSource = None
    formats: ColumnSource = None
    is_value_dependency: bool = False
    is_scalar: bool = False
    doc: str = ""


type Ports = Mapping[PortKey, PortColumns]


class ChipConfig(NamedTuple):
    line: int
    overrides: Ports


class _ResolvedColumns(NamedTuple):
    dtypes: Column
    formats: Column


class _PortChoices(NamedTuple):
    """The dtypes and formats that a port has on any chip."""

    dtypes: list[str]
    formats: list[str]


type _Table = dict[PortKey, _ResolvedColumns]
type _WarnFunction = Callable[[int, str], None]

_BASE = ""
"""In a mapping by chip, the key of the op's own ports."""
_ND_ONLY = Column((ND,), is_list=True)
_OMITTED_FORMAT = Column(("",), is_list=True)


def add_ports(
    definition: RawDefinition,
    base_ports: Ports,
    chips: Mapping[str, ChipConfig],
    diagnostics: list[Problem],
) -> None:
    """Add the ports, rows and targets to `definition`, and any warnings to `diagnostics`.

    Raises:
        CppError: The columns do not form a table.
    """

    def add_warning(line: int, message: str) -> None:
        diagnostics.append(
            Problem(Location(definition.location.file, line), message, definition.name, True)
        )

    all_ports = _collect_ports(base_ports, chips, add_warning)
    ports_by_chip: dict[str, Ports] = {
        chip: _apply_overrides(base_ports, config.overrides)
        for chip, config in chips.items()
        if config.overrides
    }
    is_base_complete = len(base_ports) == len(all_ports) and all(
        port.dtypes for port in base_ports.values()
    )
    if is_base_complete or len(ports_by_chip) < max(len(chips), 1):
        ports_by_chip = {_BASE: base_ports, **ports_by_chip}
    tables = {chip: _resolve_table(ports, all_ports) for chip, ports in ports_by_chip.items()}
    choices = {key: _collect_choices(key, tables.values()) for key in all_ports}
    for key, port in all_ports.items():
        definition.add(
            *key, _make_port_data(key, port, choices[key], ports_by_chip.values()), port.line
        )

    independent_ports = _find_independent_ports(list(tables.values()))
    if _BASE in tables and _is_unconstrained(tables[_BASE], choices):
        del tables[_BASE]
    rows_by_chip = {
        chip: _make_rows(table, ports_by_chip[chip], independent_ports, chip, add_warning)
        for chip, table in _omit_independent_formats(tables).items()
    }
    base_rows = rows_by_chip.get(_BASE, [])
    definition.data.put("rows", base_rows, definition.location.line)
    for chip, config in chips.items():
        narrowed_types = {
            key.name: dtypes
            for key, columns in (tables.get(chip) or tables.get(_BASE, {})).items()
            if key in independent_ports
            and (dtypes := list(make_dtype_set(columns.dtypes.entries))) != choices[key].dtypes
        }
        rows = rows_by_chip.get(chip, [])
        target = {"types": narrowed_types, "rows": [] if rows == base_rows else rows}
        definition.add("targets", chip, target, config.line)


def _collect_ports(base: Ports, chips: Mapping[str, ChipConfig], warn: _WarnFunction) -> Ports:
    """Return the ports of the op and of all its chips, inputs first."""
    ports = dict(base)
    for chip, config in chips.items():
        for key, port in config.overrides.items():
            if port.kind != (kind := ports.setdefault(key, port).kind):
                warn(port.line, f"{key.name} is {port.kind} on {chip}; read as {kind}")
    for chip, config in chips.items():
        for key in ports:
            if key not in base and key not in config.overrides:
                message = f"{chip} lacks the port {key.name} of other chips; read as if it had it"
                warn(config.line, message)
    return dict(sorted(ports.items(), key=lambda item: item[0].section))


def _resolve_column(
    ports: Ports, key: PortKey, field: Literal["dtypes", "formats"]
) -> Column | None:
    """Return the column of a port, following `Follow` and `To`."""
    for _ in ports:
        port = ports[key]
        source = port.dtypes if field == "dtypes" else port.formats
        if not isinstance(source, str):
            return source
        if PortKey("inputs", source) not in ports:
            inputs = [name for section, name in ports if section == "inputs"]
            raise CppError(
                port.line, f"{key.name} follows an {format_unknown_name('input', source, inputs)}"
            )
        key = PortKey("inputs", source)
    raise CppError(ports[key].line, f"{key.name} follows itself")


def _resolve_table(ports: Ports, order: Iterable[PortKey]) -> _Table:
    table = {}
    for key in filter(ports.__contains__, order):
        port, dtypes = ports[key], _resolve_column(ports, key, "dtypes")
        formats = _resolve_column(ports, key, "formats")
        if dtypes is None or not dtypes.entries:
            raise CppError(port.line, f"{key.name} has no dtypes")
        if formats is None or not formats.entries or port.is_value_dependency or port.is_scalar:
            formats = _ND_ONLY
        table[key] = _ResolvedColumns(dtypes, formats)
    return table


def _apply_overrides(base: Ports, overrides: Ports) -> Ports:
    """Return the ports of one chip. As in GE, a followed column is copied before the overrides."""
    merged = {}
    for key, port in base.items():
        merged[key] = copy = replace(port)
        if (dtypes := _resolve_column(base, key, "dtypes")) and not dtypes.is_list:
            copy.dtypes = dtypes
        if (formats := _resolve_column(base, key, "formats")) and not formats.is_list:
            copy.formats = formats
    for key, port in overrides.items():
        inherited = merged.get(key, port)
        merged[key] = replace(
            port,
            dtypes=port.dtypes or inherited.dtypes,
            formats=port.formats or inherited.formats,
            is_value_dependency=port.is_value_dependency or inherited.is_value_dependency,
        )
    return merged


def _collect_choices(key: PortKey, tables: Iterable[_Table]) -> _PortChoices:
    columns = [table[key] for table in tables if key in table]
    dtypes = make_dtype_set([entry for column in columns for entry in column.dtypes.entries])
    formats = {entry for column in columns for entry in column.formats.entries}
    return _PortChoices(list(dtypes), sorted(formats))


def _make_port_data(
    key: PortKey, port: PortColumns, choices: _PortChoices, variants: Iterable[Ports]
) -> dict[str, object]:
    is_value_dependency = any(ports[key].is_value_dependency for ports in variants if key in ports)
    return {
        "type": choices.dtypes,
        "formats": [] if choices.formats == [ND] else choices.formats,
        "optional": port.kind == "optional",
        "dynamic": port.kind == "dynamic",
        "values": is_value_dependency and key.section == "inputs" and port.kind != "dynamic",
        "doc": port.doc,
    }


def _find_independent_ports(tables: list[_Table]) -> set[PortKey]:
    """Return the ports that rows can omit: those in ND whose dtypes are an unshared list."""
    keys = {key for table in tables for key in table}
    dependent_names = set()
    for table in tables:
        names_by_column: dict[int, set[str]] = {}
        for key, columns in table.items():
            names_by_column.setdefault(id(columns.dtypes), set()).add(key.name)
        has_columns = not all(column.is_list for columns in table.values() for column in columns)
        for key, (dtypes, formats) in table.items():
            is_choice = dtypes.is_list and (len(dtypes.entries) > 1 or not has_columns)
            is_shared = len(names_by_column[id(dtypes)]) > 1
            if not is_choice or is_shared or set(formats.entries) != {ND}:
                dependent_names.add(key.name)
    return {key for key in keys if key.name not in dependent_names}


def _omit_independent_formats(tables: dict[str, _Table]) -> dict[str, _Table]:
    """Drop the formats of each input that has the same unshared list of them on every chip."""
    format_lists: dict[PortKey, set[tuple[str, ...] | None]] = {}
    for table in tables.values():
        use_counts = Counter([id(columns.formats) for columns in table.values()])
        for key, (_, formats) in table.items():
            is_independent = (
                formats.is_list
                and len(formats.entries) > 1
                and use_counts[id(formats)] == 1
                and PortKey("outputs", key.name) not in table  # Neither an output nor a ref.
            )
            format_lists.setdefault(key, set()).add(formats.entries if is_independent else None)
    omitted = {key for key, lists in format_lists.items() if len(lists) == 1 and None not in lists}
    return {
        chip: {
            key: columns._replace(formats=_OMITTED_FORMAT) if key in omitted else columns
            for key, columns in table.items()
        }
        for chip, table in tables.items()
    }


def _is_unconstrained(table: _Table, choices: Mapping[PortKey, _PortChoices]) -> bool:
    """Return whether `table` allows every combination of its ports' choices."""
    columns = [column for pair in table.values() for column in pair if len(column.entries) > 1]
    return len(set(map(id, columns))) == len(columns) and all(
        dtypes.is_list
        and formats.is_list
        and set(dtypes.entries) == set(choices[key].dtypes)
        and set(formats.entries) == set(choices[key].formats)
        for key, (dtypes, formats) in table.items()
    )


def _get_column_length(table: _Table, ports: Ports, prefix: str) -> int:
    """Return the length that all columns share, or 1 if there are only lists."""
    expected, description = 1, ""
    for key, columns in table.items():
        for field, column in zip(columns._fields, columns, strict=True):
            if column.is_list:
                continue
            length = len(column.entries)
            if not description:
                expected, description = length, f"{key.name} has {length} {field}"
            elif length != expected:
                message = f"{prefix}{key.name} has {length} {field}, but {description}"
                raise CppError(ports[key].line, f"{message}; columns must be equally long")
    return expected


def _make_rows(
    table: _Table, ports: Ports, independent_ports: set[PortKey], chip: str, warn: _WarnFunction
) -> list[dict[str, str]]:
    """Return the Cartesian product of the columns' rows and the lists, as "dtype format" cells."""
    prefix = chip and f"on {chip}, "
    length = _get_column_length(table, ports, prefix)
    table = {key: columns for key, columns in table.items() if key not in independent_ports}
    lists = {id(c): c.entries for columns in table.values() for c in columns if c.is_list}
    if length * math.prod(map(len, lists.values())) > MAX_LIST_LENGTH:
        message = f"{prefix}the lists make more than {MAX_LIST_LENGTH:,} combinations"
        raise CppError(next(iter(ports.values())).line, message)
    selections = [dict(zip(lists, entries, strict=True)) for entries in product(*lists.values())]

    def expand_column(column: Column) -> Sequence[str]:
        if column.is_list:
            return [selection[id(column)] for selection in selections] * length
        return [entry for entry in column.entries for _ in selections]

    cells_by_port: dict[str, list[str]] = {}
    for key, columns in table.items():
        cells = list(map(" ".join, zip(*map(expand_column, columns), strict=True)))
        if cells_by_port.setdefault(key.name, cells) != cells and not columns.dtypes.is_list:
            message = f"{prefix}output {key.name} is its input, updated in place, and is read as"
            warn(ports[key].line, f"{message} that, though it lists other dtypes or formats")
    rows = zip(*cells_by_port.values(), strict=True)
    return [dict(zip(cells_by_port, row, strict=True)) for row in rows]
