"""How every benchmark is timed and reported."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    workload: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    target: float | None = None
    """The highest ratio of `seconds` to `peer_seconds` that meets the goal."""

    @property
    def ratio(self) -> float | None:
        return self.peer_seconds and self.seconds / self.peer_seconds

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.ratio > self.target


def measure_best(rounds: int, *functions: Callable[[], object]) -> list[float]:
    """Return the minimum seconds of each function. Runs are interleaved, to share any noise."""
    best = [math.inf] * len(functions)
    for function in functions:
        function()
    for _ in range(rounds):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def format_duration(seconds: float) -> str:
    seconds = float(f"{seconds:.3g}")  # So that 999.7 µs is 1 ms.
    scale, unit = next(
        pair for pair in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= pair[0] or not pair[0]
    )
    return f"{seconds / (scale or 1e-6):.3g} {unit}"
