"""Detects output elements that one iteration of a loop writes and another reads or writes."""

from collections.abc import Sequence
from itertools import islice
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from opreg_ops.tensor.references.slices import Box

type Iteration = tuple[int, ...]


class Accesses(NamedTuple):
    """The access log of one output. `writes` and `updates` are in iteration order."""

    writes: list[tuple[Iteration, Box]]
    reads: list[tuple[Iteration, Box]]
    updates: list[Iteration]
    """Iterations that ran a combining op which reports no box. These may overlap each other."""


def find_race(accesses: Accesses, shape: tuple[int, ...]) -> str | None:
    """Return a description of the first conflict in `accesses`, or None."""
    writes = [access for access in accesses.writes if all(access[1])]
    reads = sorted(
        (access for access in accesses.reads if all(access[1])), key=lambda access: access[0]
    )
    updaters = list(islice(dict.fromkeys(accesses.updates), 2))
    for verb, box_accesses in (("reads", reads), ("writes", writes)) if updaters else ():
        for iteration, _ in box_accesses:
            for other in sorted(set(updaters) - {iteration}):
                first = f"iteration {format_iteration(iteration)} {verb} it"
                second = f"iteration {format_iteration(other)} updates it"
                return f"{first}, and {second} without reporting which elements"
    if not writes or _is_disjoint_tiling(writes, reads, shape):
        return None
    write_numbers = np.zeros(shape, np.min_scalar_type(len(writes)))  # 1-based; 0 is unwritten.
    for number, (iteration, box) in enumerate(writes, 1):
        if (window := write_numbers[_to_index_key(box)]).any():
            element, earlier = _find_first_element(box, window, window != 0, writes)
            if earlier == iteration:
                return f"iteration {format_iteration(iteration)} writes element {element} twice"
            pair = f"{format_iteration(earlier)} and {format_iteration(iteration)}"
            return f"iterations {pair} both write element {element}"
        window[...] = number
    own_write_numbers: dict[Iteration, list[int]] = {}
    for number, (iteration, _) in enumerate(writes, 1):
        own_write_numbers.setdefault(iteration, [0]).append(number)
    for iteration, box in reads:
        window = write_numbers[_to_index_key(box)]
        if (is_foreign := ~np.isin(window, own_write_numbers.get(iteration, [0]))).any():
            element, writer = _find_first_element(box, window, is_foreign, writes)
            reading = f"iteration {format_iteration(iteration)} reads element {element}"
            return f"{reading}, which iteration {format_iteration(writer)} writes"
    return None


def format_iteration(iteration: Iteration) -> str:
    return f"({', '.join(map(str, iteration))})"


def _is_disjoint_tiling(
    writes: Sequence[tuple[Iteration, Box]],
    reads: Sequence[tuple[Iteration, Box]],
    shape: tuple[int, ...],
) -> bool:
    """Prove race freedom without a per-element pass, for boxes that are equal or disjoint."""
    writers = {box: iteration for iteration, box in writes}
    if len(writers) < len(writes) or any(writers.get(box, it) != it for it, box in reads):
        return False
    boxes = [*writers, *(box for _, box in reads)]
    for size, ranges in zip(shape, map(set, zip(*boxes, strict=True)), strict=True):
        covered = np.zeros(size, bool)
        for indices in ranges:
            covered[_to_index_key((indices,))] = True
        if np.count_nonzero(covered) < sum(map(len, ranges)):
            return False
    return True


def _to_index_key(box: Box) -> tuple[slice | EllipsisType, ...]:
    return (*(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in box), ...)


def _find_first_element(
    box: Box, window: np.ndarray, mask: np.ndarray, writes: Sequence[tuple[Iteration, Box]]
) -> tuple[list[int], Iteration]:
    """Return the first element of `box` that `mask` selects, and the iteration that wrote it."""
    index = np.unravel_index(np.argmax(mask), window.shape) if window.ndim else ()
    writer, _ = writes[int(window[index]) - 1]
    return [indices[i] for indices, i in zip(box, index, strict=True)], writer
