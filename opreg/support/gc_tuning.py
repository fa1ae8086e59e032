"""Tunes Python's garbage collector for code that builds large graphs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RAISED_THRESHOLD = 50_000


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Raise the generation-0 GC threshold to 50,000 for a `with` block.

    The default threshold triggers a full collection about every 20,000 nodes.
    """
    threshold, *other_thresholds = gc.get_threshold()
    if not 0 < threshold < _RAISED_THRESHOLD:  # Disabled, or already raised by an outer block.
        yield
        return
    gc.set_threshold(_RAISED_THRESHOLD, *other_thresholds)
    try:
        yield
    finally:
        gc.set_threshold(threshold, *other_thresholds)
