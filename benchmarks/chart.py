"""The README's chart: opreg's time over its peer's, for each kind of work."""

import re
from operator import attrgetter
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from timing import Row

FASTER, SLOWER, INK = "#2a7ab0", "#c9772b", "#333333"
HEADLINES = {
    "Checked call": r"Checked call, ",
    "Call with a new shape": r"Call with a new shape",
    "Building a graph": r"Graph building",
    "Running a graph": r"Graph run",
    "Defining an op": r"Defining an op",
    "Loading and validating YAML": r"Loading and validating",
    "Start-up": r"Start-up",
    "Generating 2,000 ops": r"`opreg gen` of",
    "Printing IR": r"IR print",
    "Parsing IR": r"IR parse",
    "forall over small tiles": r"forall over",
    "Decoding fp8 and fp4": r"Decode",
    "Encoding fp8 and fp4": r"Encode",
    "Gathers and scatters": r"Gathers, .*1M",
    "all_reduce on MPI": r"all_reduce .* mpi; gloo",
}
"""Each bar is the worst of the rows that its pattern matches."""

_ratio = attrgetter("ratio")


def draw_chart(rows: list[Row], path: Path) -> None:
    worst_rows = [
        max(
            (row for row in rows if re.match(pattern, f"{row.workload}; {row.peer}")), key=_ratio
        )._replace(workload=label)
        for label, pattern in HEADLINES.items()
    ]
    rows = sorted(worst_rows, key=_ratio, reverse=True)
    style = {"svg.fonttype": "none", "svg.hashsalt": "opreg", "font.size": 9}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(7.5, 0.28 * len(rows) + 0.9), layout="constrained")
        axes = figure.add_subplot(xscale="log")
        labels = [f"{row.workload} ({row.peer})" for row in rows]
        colors = [FASTER if row.ratio < 1 else SLOWER for row in rows]
        axes.barh(labels, [row.ratio - 1 for row in rows], left=1, color=colors, height=0.65)
        for position, row in enumerate(rows):
            side = "right" if row.ratio < 1 else "left"
            axes.text(row.ratio, position, f" {row.ratio:.2g} ", ha=side, va="center", color=INK)
        axes.axvline(1, color=INK, linewidth=0.8)
        axes.set_xlim(rows[-1].ratio / 2, max(rows[0].ratio, 1) * 1.6)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel(
            "opreg's time over the peer's; below 1 is faster. Each bar is its worst case"
        )
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
