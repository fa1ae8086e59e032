"""Tables and progress bars in a terminal, and plain aligned text elsewhere.

rich is imported only for a terminal, as it would add a tenth to the time of a short command.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_COLUMN_WIDTH = 72


def _escape_control_characters(text: str) -> str:
    """Keep text from a definition from acting as a terminal escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_text(text: object = "", *, err: bool = False, bold: bool = False) -> None:
    click.secho(_escape_control_characters(str(text)), err=err, bold=bold or None)


def track_progress[Item](
    items: list[Item], description: str = "Reading", min_count: int = 200
) -> Iterable[Item]:
    """Iterate over `items`, with a progress bar in a terminal if there are `min_count` or more."""
    if len(items) < min_count or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, console=Console(stderr=True), transient=True)


@contextmanager
def show_task_progress(names: Sequence[str]) -> Iterator[Callable[[int, float], None]]:
    """In a terminal, show one bar for tasks that run concurrently, with the names of those running.

    The yielded function takes a task's index and the fraction of it that is done.
    """
    if not sys.stderr.isatty():
        yield lambda index, fraction: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    fractions = [0.0] * len(names)
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        *(BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), label),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        bar = progress.add_task("starting", total=len(names))

        def update_bar(index: int, fraction: float) -> None:
            fractions[index] = fraction
            running = [name for name, done in zip(names, fractions, strict=True) if 0 < done < 1]
            progress.update(bar, completed=sum(fractions), description=", ".join(running))

        yield update_bar


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table without its empty columns."""
    indices = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = [
        [_escape_control_characters(" ".join(row[index].split())) for index in indices]
        for row in (header, *rows)
    ]
    if not sys.stdout.isatty():
        widths = [
            min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*lines, strict=True)
        ]
        click.echo("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(title, overflow="fold") for title in lines[0]]
    columns[0].style, columns[0].no_wrap = "cyan", True
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for line in lines[1:]:
        table.add_row(*line)
    Console(markup=False, emoji=False, highlight=False).print(table)
