"""Runs the iterations of a loop, on a thread pool if that is faster."""

import contextvars
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

max_threads: contextvars.ContextVar[int | None] = contextvars.ContextVar(
    "opreg_threads", default=None
)

_MIN_THREADED_SECONDS = 2e-4  # Dispatching an iteration to a thread costs a fifth of this.
_PROBE_ITERATIONS = 8  # Per thread, after which the pool must be faster than serial execution.


def get_thread_count() -> int:
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return max_threads.get() or core_count or 1


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item], thread_count: int, use_pool: bool
) -> Iterator[Result]:
    """Like `map`: results and exceptions come in the order of `items`.

    Unless `use_pool` is set, the first iterations are timed to decide whether to use threads.
    """
    serial_seconds = None
    if thread_count > 1 and not use_pool:
        yield from map(function, islice(items, 1))  # Warm-up: this fills the plan caches.
        start = time.perf_counter()
        yield from map(function, islice(items, 1))
        serial_seconds = time.perf_counter() - start
    if thread_count > 1 and (serial_seconds is None or serial_seconds > _MIN_THREADED_SECONDS):
        start = time.perf_counter()
        if serial_seconds is not None:
            yield from _map_in_pool(
                function, islice(items, _PROBE_ITERATIONS * thread_count), thread_count
            )
        # Iterations that hold the GIL are slower on threads.
        if (
            serial_seconds is None
            or time.perf_counter() - start < serial_seconds * _PROBE_ITERATIONS * thread_count
        ):
            yield from _map_in_pool(function, items, thread_count)
    yield from map(function, items)


def _map_in_pool[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item], thread_count: int
) -> Iterator[Result]:
    context = contextvars.copy_context()  # Carries the backend scope to the worker threads.
    context.run(max_threads.set, 1)  # Nested loops run serially: every core is in use.
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="opreg-forall")
    try:
        for item in items:
            pending.append(pool.submit(context.copy().run, function, item))
            if len(pending) > 2 * thread_count:  # Bound the memory of finished tiles.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
