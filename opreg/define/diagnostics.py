"""Collection and formatting of the errors and warnings about definitions."""

from collections.abc import Sequence

from opreg.model.spec import OpSpec
from opreg.support.errors import Location, Problem
from opreg.support.messages import join_words

_MAX_SUMMARY_LINES = 10


class DiagnosticCollector:
    """Accumulates diagnostics, so that one invalid definition does not hide the others.

    Attributes:
        problems: Every error and warning, in the order in which they were reported.
    """

    def __init__(self) -> None:
        self.problems: list[Problem] = []

    @property
    def errors(self) -> list[Problem]:
        """The diagnostics that are not warnings."""
        return [problem for problem in self.problems if not problem.warning]

    def report_error(self, path: str, message: str) -> None:
        """Report an error about a file as a whole.

        Args:
            path: The file.
            message: The cause, without the location.
        """
        self.problems.append(Problem(Location(path), message))

    def report_warning(self, path: str, message: str) -> None:
        """Report a warning about a file as a whole.

        Args:
            path: The file.
            message: The cause, without the location.
        """
        self.problems.append(Problem(Location(path), message, warning=True))

    def format_summary(self) -> str:
        """Return the first diagnostics as text, errors first, with a count of the others."""
        lines = list(dict.fromkeys(map(str, (*self.errors, *self.problems))))
        if (omitted_count := len(lines) - _MAX_SUMMARY_LINES) > 0:
            lines[_MAX_SUMMARY_LINES:] = [f"and {omitted_count} more, which `opreg check` lists"]
        return "\n".join(lines)


def make_duplicate_diagnostic(specs: Sequence[OpSpec], warning: bool = False) -> Problem:
    """Return the diagnostic for several `specs` that have one qualified name."""
    first, *others = specs
    locations = join_words((spec.location for spec in others), "and")
    return Problem(first.location, f"also defined at {locations}", first.name, warning)
