"""Finds the dialects, backends, readers and writers that installed packages declare."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from opreg.support.errors import OpregError


@cache
def find_plugins(kind: str) -> Mapping[str, Callable[[], Any]]:
    """Return a loader for each entry point in the group `opreg.<kind>`, by name."""
    return {point.name: point.load for point in _read_entry_points().select(group=f"opreg.{kind}")}


def load_plugin(kind: str, name: str, error_class: type[OpregError] = OpregError) -> Any:
    """Load the entry point `name` of `opreg.<kind>`. Raise `error_class` if that fails."""
    try:
        return find_plugins(kind)[name]()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise error_class(
            f"{kind.removesuffix('s')} {name!r} cannot be loaded: {reason}"
        ) from error


@cache
def _read_entry_points() -> Any:
    from importlib.metadata import entry_points  # Deferred: it adds 25% to start-up.

    return entry_points()
