"""Spreads the files or ops of a large tree over forked processes."""

import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

_CHUNKS_PER_PROCESS = 32
_MAX_PROCESS_COUNT = 8


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Return `map(function, items)`, computed on every core if forking is safe."""
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    process_count = min(len(os.sched_getaffinity(0)), _MAX_PROCESS_COUNT) if can_fork else 1
    if process_count < 2 or multiprocessing.current_process().daemon:
        return map(function, items)
    chunk_size = len(items) // (process_count * _CHUNKS_PER_PROCESS) + 1
    executor = ProcessPoolExecutor(process_count, multiprocessing.get_context("fork"))
    # This forks every worker now, before the caller starts the thread of a progress bar.
    # Python's warning about threads also counts the idle pool of OpenBLAS, which is fork-safe.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return _iter_results(executor, executor.map(function, items, chunksize=chunk_size))


def _iter_results[Result](
    executor: ProcessPoolExecutor, results: Iterator[Result]
) -> Iterator[Result]:
    try:
        yield from results
    finally:
        executor.shutdown(cancel_futures=True)
