"""Bounded caches, and the invalidation of those that depend on the registered kernels."""

from collections.abc import Callable

MAX_CACHE_ENTRIES = 1_024

_invalidation_callbacks: list[Callable[[], None]] = []


def put_bounded[Key, Item](cache: dict[Key, Item], key: Key, value: Item) -> None:
    """Store `value`, clearing `cache` first if it has MAX_CACHE_ENTRIES entries.

    Unlike LRU eviction, clearing needs no lock and no bookkeeping on a hit.
    """
    if len(cache) >= MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value


def register_invalidation_callback(callback: Callable[[], None]) -> None:
    """Make `invalidate_caches` call `callback`."""
    _invalidation_callbacks.append(callback)


def invalidate_caches() -> None:
    """Clear every cache that depends on which backends and kernels are registered."""
    for callback in _invalidation_callbacks:
        callback()
