"""Draws which ranks hold which block of a tensor."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise, product

from opreg.model.tensor_type import format_shape
from opreg.sharding.grid import Grid
from opreg.sharding.layout import Sharding, fit_layout, require_sharding


def draw(sharding: Sharding, shape: Sequence[int]) -> str:
    """Draw the blocks of a sharded tensor, each with the ranks that hold it.

    Args:
        sharding: How the tensor is sharded.
        shape: The global shape.

    Returns:
        A text table of the last two dims, for each block of the leading dims.

    Raises:
        CallError: The sharding does not fit `shape`.
    """
    require_sharding(sharding).block(shape, 0)  # Validates `shape`.
    grid, layout = Grid.from_symbol(sharding.grid), fit_layout(sharding.dim_shardings, shape)
    ranks_by_block: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in range(grid.size):
        ranks_by_block[tuple(grid.get_position(rank, dim.axes) for dim in layout)].append(rank)
    labels = [
        [f"{start}:{stop}" for start, stop in pairwise(dim.get_offsets(grid, size))]
        for dim, size in zip(layout, shape, strict=True)
    ]
    *leading_dims, rows, columns = [[""]] * (2 - len(shape)) + labels
    lines = [f"{format_shape(shape)} under {sharding}"]
    for leading in product(*map(enumerate, leading_dims)):
        if leading:
            lines.append(f"[{', '.join(label for _, label in leading)}, :, :]")
        blocks = product(*([index] for index, _ in leading), range(len(rows)), range(len(columns)))
        cells = [_format_ranks(ranks_by_block[key[len(key) - len(shape) :]]) for key in blocks]
        lines += _format_table(rows, columns, cells)
    return "\n".join(line.rstrip() for line in lines if line.strip())


def _format_ranks(ranks: Sequence[int]) -> str:
    """Format ascending ranks, with more than two consecutive ones as a range such as "0-3"."""
    groups = groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in group] for _, group in groups]
    return ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )


def _format_table(rows: Sequence[str], columns: Sequence[str], cells: Sequence[str]) -> list[str]:
    width, margin = max(map(len, [*columns, *cells])) + 2, max(map(len, rows))

    def format_line(label: str, borders: str, texts: Sequence[str]) -> str:
        middle = borders[1].join(text.center(width) for text in texts)
        return f"{label:>{margin}}{' ' * bool(margin)}{borders[0]}{middle}{borders[2]}"

    separators, remaining_cells = ["─" * width] * len(columns), iter(cells)
    lines = [format_line("", "   ", columns)]
    for index, label in enumerate(rows):
        lines.append(format_line("", "├┼┤" if index else "┌┬┐", separators))
        lines.append(format_line(label, "│││", [next(remaining_cells) for _ in columns]))
    return [*lines, format_line("", "└┴┘", separators)]
