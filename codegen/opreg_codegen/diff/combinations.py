"""Comparison of the dtype and format combinations that two specs allow."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opreg.define.source_formats import NATIVE_SOURCE, get_source
from opreg.model.dtypes import make_dtype_set
from opreg.model.formats import ND
from opreg.model.limits import MAX_TENSORS
from opreg.model.spec import OpSpec, Port, Target
from opreg_codegen.combinations import Table, build_dtype_table, get_ports_by_name


class Side(NamedTuple):
    """One side of a comparison: an op, or an op on one chip."""

    spec: OpSpec
    target: Target | None

    @property
    def constraints(self) -> tuple[object, ...]:
        """Everything that determines the allowed combinations."""
        spec = self.spec
        ports = [(port.name, port.dtype) for port in spec.inputs + spec.outputs]
        return spec.types, spec.rows, spec.require, self.target, ports


class _CommonValues(NamedTuple):
    """The dtypes and formats that a port takes on both sides."""

    dtypes: set[str]
    formats: set[str]


def get_port_dtypes(spec: OpSpec, port: Port, other: OpSpec) -> tuple[str, ...]:
    """Return the dtypes of `port` to compare with `other`.

    An implementation need not take a dtype that the op's own rows or requirements exclude.
    """
    declared_dtypes = spec.dtypes_of(port)
    if get_source(spec) != NATIVE_SOURCE or not get_source(other).is_implementation:
        return declared_dtypes
    try:
        tables = [build_dtype_table(spec, target, [port.name]) for target in (None, *spec.targets)]
    except ValueError:
        return declared_dtypes
    cells = (cell for table in tables for row in table.rows for cell in row)
    return make_dtype_set(cell.dtype for cell in cells if cell.port == port.name)


def get_port_formats(spec: OpSpec, port: Port) -> tuple[str, ...]:
    """Return the formats of `port`: its own, or else ND and those of the rows."""
    tables = [spec.rows, *(target.rows for target in spec.targets)]
    cells = [cell for rows in tables for row in rows for cell in row if cell.port == port.name]
    return port.formats or tuple(dict.fromkeys([ND, *(cell.format or ND for cell in cells)]))


def find_exclusive_combinations(
    left: Side, right: Side, port_names: Mapping[str, str], compares_formats: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return, as text, the combinations that only `left` allows and those that only `right` does.

    Combinations that a difference in one port's own dtypes or formats explains are excluded.

    Args:
        left: The left side.
        right: The right side.
        port_names: The right side's name for each port of the left side that both have.
        compares_formats: Whether both source formats can express tensor formats.

    Raises:
        ValueError: The combinations cannot be enumerated.
    """
    left_ports, right_ports = get_ports_by_name(left.spec), get_ports_by_name(right.spec)
    left_table, right_table = build_dtype_table(*left), build_dtype_table(*right)
    left_coupled, right_coupled = (
        {cell.port for row in table.rows[:1] for cell in row} for table in (left_table, right_table)
    )
    names = {
        a: b
        for a, b in port_names.items()
        if a in left_ports and b in right_ports
        if a in left_coupled
        or b in right_coupled
        or (left.target and left_table.dtypes[a] != right_table.dtypes[b])
    }
    common_values = [
        _intersect_values(left.spec, left_ports[a], right.spec, right_ports[b])
        for a, b in names.items()
    ]
    left_rows, right_rows = (
        _format_rows(build_dtype_table(*side, ports), ports, common_values, compares_formats)
        for side, ports in ((left, list(names)), (right, list(names.values())))
    )

    def label_cells(row: Iterable[str]) -> str:
        return ", ".join(map(" ".join, zip(names, row, strict=True)))

    return (
        tuple(label_cells(row) for row in left_rows if row not in right_rows),
        tuple(label_cells(row) for row in right_rows if row not in left_rows),
    )


def _intersect_values(
    left: OpSpec, left_port: Port, right: OpSpec, right_port: Port
) -> _CommonValues:
    return _CommonValues(
        set(left.dtypes_of(left_port)) & set(right.dtypes_of(right_port)),
        set(get_port_formats(left, left_port)) & set(get_port_formats(right, right_port)),
    )


def _format_rows(
    table: Table, ports: Sequence[str], common_values: Sequence[_CommonValues], has_formats: bool
) -> dict[tuple[str, ...], None]:
    """Return, as an ordered set of cell texts, the rows that use only `common_values`."""
    rows: dict[tuple[str, ...], None] = {}
    for row in table.iter_expanded_rows() if has_formats else table.rows:
        cells_by_port = {cell.port: cell for cell in row}
        cells = [cells_by_port[port] for port in ports]
        if all(
            cell.dtype in common.dtypes and (cell.format in common.formats or not has_formats)
            for cell, common in zip(cells, common_values, strict=True)
        ):
            texts = [str(c).removesuffix(f" {ND}") if has_formats else c.dtype for c in cells]
            rows[tuple(texts)] = None
        if len(rows) > MAX_TENSORS:
            raise ValueError(f"it has more than {MAX_TENSORS:,}")
    return rows
