"""Unvalidated definition data, with the source line of each entry."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opreg.support.errors import Location, Problem

type KeyPath = tuple[str | int, ...]
"""The mapping keys and list indices that lead to an entry, such as ("attrs", "axis", "min")."""


class LocatedDict(dict[str, Any]):
    """A dict that records the source line of each key.

    Attributes:
        lines: The line number by key.
    """

    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}

    def put(self, key: str, value: object, line: int) -> None:
        """Set an entry.

        Args:
            key: The entry's key.
            value: The entry's value.
            line: The line on which the entry is written.
        """
        self[key] = value
        self.lines[key] = line


class LocatedList(list[object]):
    """A list that records the source line of each element.

    Attributes:
        lines: The line number by index.
    """

    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: dict[int, int] = {}

    def put(self, value: object, line: int) -> None:
        """Append an element.

        Args:
            value: The element.
            line: The line on which the element is written.
        """
        self.lines[len(self)] = line
        self.append(value)


class RawDefinition(NamedTuple):
    """The definition of one op, or of a dialect, before validation.

    Attributes:
        dialect: The name of the dialect.
        name: The name of the op.
        data: A mapping with the keys that the definition has in YAML. With a `LocatedDict`, each
            diagnostic has the line of its entry.
        location: Where the definition starts.
    """

    dialect: str
    name: str
    data: Any
    location: Location

    def make_diagnostic(
        self, path: Sequence[str | int], message: str, warning: bool = False
    ) -> Problem:
        """Create a diagnostic about an entry of `data`.

        Args:
            path: The keys and indices that lead to the entry.
            message: The cause, without the location.
            warning: Whether the op is still valid.

        Returns:
            The diagnostic, at the innermost entry along `path` whose line is known.
        """
        line = find_line(self.data, path, self.location.line)
        return Problem(Location(self.location.file, line), message, self.name, warning)

    def add(self, section: str, name: str, item: object, line: int) -> Problem | None:
        """Add a named item to `data`, which must be a `LocatedDict`.

        Args:
            section: A key such as "inputs" or "attrs". The section is created if necessary.
            name: The item's name.
            item: The item's data, as in YAML.
            line: The line on which the item is written.

        Returns:
            None, or an error if `name` is a duplicate or is not a string.
        """
        if section not in self.data:
            self.data.put(section, LocatedDict(), line)
        items = self.data[section]
        if isinstance(name, str) and name not in items:
            items.put(name, item, line)
            return None
        message = f"{section}: a name must be a str, got {name!r}"
        if isinstance(name, str):
            message = (
                f"{section}: {name!r} is declared twice, on lines {items.lines[name]} and {line}"
            )
        return Problem(Location(self.location.file, line), message, self.name)


def find_line(data: Any, path: Sequence[str | int], default_line: int) -> int:
    """Return the line of the innermost located entry along `path`, or else `default_line`."""
    line = default_line
    for key in path:
        if key not in getattr(data, "lines", ()):
            break
        line, data = data.lines[key], data[key]
    return line
