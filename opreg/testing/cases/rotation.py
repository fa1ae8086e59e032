"""Distributes the dtype rows and the modes of an op evenly over a group of cases."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from math import prod
from random import Random
from typing import Any

from opreg.model.formats import ND
from opreg.testing.cases.space import Assignment, SearchSpace, Variable

_MAX_CANDIDATES = 20_000
_MAX_ROWS = 1_500  # Past this, rows are sampled such that every dtype and format still occurs.
_SAMPLED_ROWS = 300
_MAIN_DTYPES = ("float16", "bfloat16", "float32")


def list_rows(
    space: SearchSpace, random: Random, is_possible: Callable[[Assignment], bool]
) -> list[Assignment]:
    """Return the values that select each dtype and format row."""
    if space.checker.selector.rows:
        return [space.convert_row(row) for row in space.checker.selector.rows]
    columns = [space.options[variable] for variable in space.row_variables]
    candidates: Iterable[Iterable[object]] = product(*columns)
    if prod(map(len, columns)) > _MAX_CANDIDATES:
        candidates = (map(random.choice, columns) for _ in range(_MAX_CANDIDATES))
    rows = list(
        filter(is_possible, (dict(zip(space.row_variables, c, strict=True)) for c in candidates))
    )
    if len(rows) <= _MAX_ROWS:
        return rows
    shuffled = random.sample(range(len(rows)), len(rows))
    selected = set({cell: index for index in shuffled for cell in rows[index].items()}.values())
    selected.update(shuffled[: max(_SAMPLED_ROWS - len(selected), 0)])
    return [rows[index] for index in sorted(selected)]


def select_main_rows(rows: Sequence[Assignment]) -> list[Assignment]:
    """Return up to three rows: for each common float dtype, the plainest row that has it."""

    def rank_row(dtype: str, row: Assignment) -> tuple[int, int, bool]:
        dtypes = [value for variable, value in row.items() if variable.role != "format"]
        other_count = sum(value != dtype and "float" in str(value) for value in dtypes)
        format_count = sum(v.role == "format" and value != ND for v, value in row.items())
        return format_count, other_count, dtypes[0] != dtype

    main_rows: list[Assignment] = []
    for dtype in _MAIN_DTYPES:
        if candidates := [row for row in rows if dtype in row.values() and row not in main_rows]:
            main_rows.append(min(candidates, key=partial(rank_row, dtype)))
    others = [row for row in rows if row not in main_rows]
    return main_rows + others[: len(_MAIN_DTYPES) - len(main_rows)]


class Rotation:
    """Gives each case the next row, and the modes that have occurred least with that row."""

    def __init__(
        self, rows: Sequence[Assignment], modes: Mapping[Variable, Sequence[Any]], random: Random
    ) -> None:
        self._rows, self._modes, self._random = rows or [{}], modes, random
        self._case_count = random.randrange(len(self._rows))
        self._counts = Counter[tuple[Variable, int, int | None]]()

    def skip_row(self) -> None:
        self._case_count += 1

    def take_values(self) -> Assignment:
        """Return the preferred values of the next case."""
        row_index = self._case_count % len(self._rows)
        self._case_count += 1
        values, counts = dict(self._rows[row_index]), self._counts
        for variable, options in self._modes.items():
            *_, index = min(
                (
                    counts[variable, i, row_index],
                    counts[variable, i, None],
                    self._random.random(),
                    i,
                )
                for i in range(len(options))
            )
            counts.update([(variable, index, row_index), (variable, index, None)])
            values[variable] = options[index]
        return values
