"""One finding of `opreg diff`."""

from typing import NamedTuple

from opreg.define.json_values import to_json_value
from opreg.support.errors import Location


class Difference(NamedTuple):
    """A difference between two definitions. The field names are the keys of the JSON output."""

    op: str
    kind: str
    section: str
    """Such as "inputs" or "targets"; empty for the op as a whole."""
    item: str
    left: object
    right: object
    message: str
    """Describes the left side and then the right side, so that `right_at` can follow it."""
    left_at: Location
    right_at: Location | None
    breaking: bool = False
    """Whether a call that works with the left may fail, or give other results, with the right."""

    def __str__(self) -> str:
        suffix = f" in {self.right_at}" if self.right_at else ""
        return f"{self.left_at}: {self.op}: {self.message}{suffix}"

    def to_json(self) -> dict[str, object]:
        """Return the object that `opreg diff --json` prints."""
        locations = {"left_at": self.left_at, "right_at": self.right_at}
        return {key: to_json_value(value) for key, value in self._asdict().items()} | {
            key: location and {"file": location.file, "line": location.line}
            for key, location in locations.items()
        }
