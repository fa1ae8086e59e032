"""Predicts what the reference would cost on a large case, from runs on smaller ones.

A reference may be quadratic in a dim, or loop over it in Python. Its peak memory and the number of
Python lines that it executes are the same on every machine and under any load. CPU time is a last
resort for work that neither shows, such as a convolution in C or a reference written in torch.
The budget decides only whether a case runs, never what it contains.
"""

import gc
import math
import os
import sys
import time
import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from random import Random
from types import FrameType
from typing import Any, NamedTuple

from opreg.support.errors import OpregError
from opreg.testing.cases.scenarios import LARGE
from opreg.testing.cases.search import Solver
from opreg.testing.cases.sizes import bound_from
from opreg.testing.cases.space import Assignment
from opreg.testing.cases.targets import MAX_ELEMENTS, CoverageTarget, SearchFailure

_PROBE_FACTOR = 8
"""The ratio between the volumes of two probes."""
_MAX_EXPONENT = 3
_MIN_MEASURABLE_SECONDS = 0.004
_BYTES_PER_ELEMENT = 80
"""What a case takes at its peak for each element of its inputs and outputs."""


class Cost(NamedTuple):
    """The cost of one run of the reference. A case takes two, or a few more near a tolerance."""

    peak_bytes: float
    line_count: float
    cpu_seconds: float

    def find_excess(self, budget: "Cost") -> str | None:
        """Return the name of a resource of which this cost exceeds `budget`, or None."""
        names = ("memory", "Python steps", "CPU time")
        return next((n for n, a, b in zip(names, self, budget, strict=True) if a > b), None)


STANDARD_BUDGET = Cost(peak_bytes=48 * 2**20, line_count=100_000, cpu_seconds=0.5)
EXHAUSTIVE_BUDGET = Cost(peak_bytes=512 * 2**20, line_count=1_000_000, cpu_seconds=5)
GRID_LIMIT_BYTES = 320 * 2**20


def get_memory_limit() -> int:
    """Return the bytes that a case which the user asked for may take: half of the memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def fits_in_memory(element_count: int) -> bool:
    return element_count * _BYTES_PER_ELEMENT <= get_memory_limit()


def _measure_seconds(run: Callable[[], object]) -> float:
    start_time = time.thread_time()
    run()
    return time.thread_time() - start_time


def measure_cost(run: Callable[[], object]) -> Cost:
    """Call `run` at least twice, and return what one call costs on this thread."""
    seconds = _measure_seconds(run)  # The first call also compiles, imports and fills caches.
    if seconds >= _MIN_MEASURABLE_SECONDS:
        seconds = min(seconds, _measure_seconds(run))
    line_count = 0

    def count_lines(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal line_count
        line_count += 1
        return count_lines

    with ExitStack() as stack:
        if gc.isenabled():  # A collection would add the finalizers of unrelated objects.
            gc.disable()
            stack.callback(gc.enable)
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        tracemalloc.reset_peak()
        start_bytes = tracemalloc.get_traced_memory()[0]
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(count_lines)
        run()
        return Cost(tracemalloc.get_traced_memory()[1] - start_bytes, line_count, seconds)


class _Probe(NamedTuple):
    volume: int
    """The product of the sizes of the bounded dims."""
    element_count: int
    cost: Cost


def _extrapolate_cost(first: _Probe, second: _Probe, volume: int) -> Cost:
    """Fit `constant + factor * volume ** exponent` to each resource, with an exponent of 1 to 3."""
    step = math.log(second.volume / first.volume)

    def extrapolate(earlier: float, later: float, rounding: float) -> float:
        if later <= earlier:
            return later
        slope = math.log(later / max(earlier, 1e-9)) / step
        exponent = min(max(math.floor(slope + rounding), 1), _MAX_EXPONENT)
        return float(later + (later - earlier) * ((volume / second.volume) ** exponent - 1))

    # The constant hides a part of the growth, and caches exaggerate that of the time.
    cost = Cost(*map(extrapolate, first.cost, second.cost, (0.75, 0.75, 0.4)))
    is_measurable = second.cost.cpu_seconds >= _MIN_MEASURABLE_SECONDS
    return cost if is_measurable else cost._replace(cpu_seconds=0)


class CostPredictor:
    """Probes the reference of one op. A prediction does not depend on the earlier ones."""

    def __init__(
        self, solver: Solver, prepare_run: Callable[[Assignment], Callable[[], object]]
    ) -> None:
        """`prepare_run` generates the inputs, and returns a function that runs the reference."""
        self._solver, self._prepare_run = solver, prepare_run
        self._probes: dict[str, _Probe | None] = {}

    def find_excess(
        self, target: CoverageTarget, assignment: Assignment, budget: Cost
    ) -> str | None:
        """Return the resource of which the case would need more than `budget`, or None."""
        if not target.size_bounds:  # A constant in a rule can also make a dim large.
            space = self._solver.space
            sizes = {d: space.get_size(assignment, d) or 0 for d in space.dimensions}
            largest = sorted(sizes, key=sizes.__getitem__)[-1:]
            target = target._replace(size_bounds=tuple([bound_from(d, sizes[d]) for d in largest]))
        volume = self._get_volume(target, assignment)
        probes: list[_Probe] = []
        probe_volume = _PROBE_FACTOR
        while 4 * probe_volume <= volume and volume >= 4 * _PROBE_FACTOR**2:
            if len(probes) > 1:
                cost = _extrapolate_cost(probes[-2], probes[-1], probe_volume)
                if resource := cost.find_excess(budget):
                    return resource
            probe = self._get_probe(target, assignment, probe_volume)
            if probe and (not probes or probe.volume >= 2 * probes[-1].volume):
                probes.append(probe)
            probe_volume *= _PROBE_FACTOR
        if len(probes) < 2:
            return None
        # The other dims of the case need not equal those of the probe.
        element_count = max(self._solver.evaluator.count_elements(assignment))
        last = probes[-1]
        scale = element_count / volume / (last.element_count / last.volume)
        cost = _extrapolate_cost(probes[-2], last, volume)
        return Cost(*[value * min(max(scale, 1), 4) for value in cost]).find_excess(budget)

    @staticmethod
    def _get_volume(target: CoverageTarget, assignment: Assignment) -> int:
        return math.prod(bound.dimension.get_size(assignment) or 1 for bound in target.size_bounds)

    def _get_probe(self, target: CoverageTarget, case: Assignment, volume: int) -> _Probe | None:
        dimensions = [bound.dimension for bound in target.size_bounds if bound.low > 1]
        modes = {variable: case[variable] for variable in self._solver.space.mode_variables}
        key = f"{[dimension.label for dimension in dimensions]} {[*modes.values()]}"
        if f"{key} {volume}" not in self._probes:
            size = round(volume ** (1 / max(len(dimensions), 1)))
            bounds = tuple([bound_from(dimension, size) for dimension in dimensions])
            probe_target = CoverageTarget({}, LARGE, modes, bounds)
            # One seed for all volumes keeps the other dims the same.
            assignment = self._solver.find_assignment(probe_target, Random(key))
            self._probes[f"{key} {volume}"] = self._run_probe(probe_target, assignment)
        return self._probes[f"{key} {volume}"]

    def _run_probe(
        self, target: CoverageTarget, assignment: Assignment | SearchFailure
    ) -> _Probe | None:
        if isinstance(assignment, SearchFailure):
            return None
        element_count = max(self._solver.evaluator.count_elements(assignment))
        if element_count > MAX_ELEMENTS:
            return None
        try:
            run = self._prepare_run(assignment)
            return _Probe(self._get_volume(target, assignment), element_count, measure_cost(run))
        except OpregError:
            return None  # The case itself reports it.
