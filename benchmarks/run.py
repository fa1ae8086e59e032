"""Times opreg beside its peers, and puts the figures into docs/speed.md.

    python benchmarks/run.py [SUITE...]

A run of all suites also draws docs/speed.svg. The exit status is 1 if a target is missed.
"""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from timing import Row, format_duration

DOCS = Path(__file__).parents[1] / "docs"
SUITES = [
    "calls",
    "graphs",
    "decorator",
    "loading",
    "processes",
    "casts",
    "references",
    "ir",
    "collectives",
    "commands",
    "conformance",
    "drift",
    "oversized",
    "scale",
]
TABLE_HEADER = "| Work | opreg | Peer | Its time | Ratio | Target |\n|---|--:|---|--:|--:|--:|"


def format_row(row: Row) -> str:
    peer_time, ratio = (
        (format_duration(row.peer_seconds), f"{row.ratio:.2g}") if row.peer_seconds else ("", "")
    )
    ratio = f"{row.ratio:.2f}" if row.peer_seconds and row.ratio >= 1 else ratio
    target = "" if row.target is None else f"{row.target:g}{' (missed)' * row.is_missed}"
    cells = [row.workload, format_duration(row.seconds), row.peer, peer_time, ratio, target]
    return f"| {' | '.join(cells)} |"


def run_suite(suite: str) -> tuple[list[Row], list[str]]:
    """Return the rows of `suite`, and the lines of any table that it prints.

    Each suite runs in its own process, so that its objects do not slow the next one's GC.
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--alone", suite]
    process = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    *printed, rows = process.stdout.splitlines()
    return [Row(*fields) for fields in json.loads(rows)], printed


def update_page(results: dict[str, tuple[list[Row], list[str]]]) -> None:
    """Rewrite the tables of docs/speed.md. An HTML comment before each names its suites."""
    page = DOCS / "speed.md"

    def format_table(match: re.Match[str]) -> str:
        if match[2]:
            lines = results[match[3]][1]
        else:
            lines = [
                TABLE_HEADER,
                *(format_row(row) for suite in match[3].split() for row in results[suite][0]),
            ]
        return "\n".join([match[1], *lines, ""])

    table_pattern = r"(<!-- (printed by )?([a-z ]+) -->\n)\n(?:\|.*\n)*"
    page.write_text(re.sub(table_pattern, format_table, page.read_text("utf-8")), "utf-8")


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--alone"]:
        print(json.dumps(list(importlib.import_module(arguments[1]).measure_rows())))
        return 0
    if unknown_suites := set(arguments) - set(SUITES):
        sys.exit(f"unknown suite {unknown_suites.pop()!r}; choose from {', '.join(SUITES)}")
    print(TABLE_HEADER, flush=True)
    results = {}
    for suite in arguments or SUITES:
        rows, printed = results[suite] = run_suite(suite)
        print(*map(format_row, rows), *printed, sep="\n", flush=True)
    rows = [row for rows, _ in results.values() for row in rows]
    if not arguments:
        from chart import draw_chart

        update_page(results)
        draw_chart(rows, DOCS / "speed.svg")
    return any(row.is_missed for row in rows)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
