"""The exceptions that opreg raises, and the diagnostics that they carry.

Each public class sets `__module__`, so that a traceback shows the name that users import.
"""

import os
from typing import NamedTuple


class Location(NamedTuple):
    """A position in a source file.

    Attributes:
        file: The path of the file.
        line: The line number, from 1. It is 0 for the file as a whole.
        column: The column number, from 1. It is 0 if unknown.
    """

    file: str
    line: int = 0
    column: int = 0

    @classmethod
    def beside(cls, file: str, relative_path: str, line: int) -> "Location":
        """Return a location in a file that is named relative to another. Generated modules call it.

        Args:
            file: The file whose directory `relative_path` starts from.
            relative_path: The file that the location is in.
            line: The line number, from 1.
        """
        return cls(os.path.normpath(os.path.join(os.path.dirname(file), relative_path)), line)

    def __str__(self) -> str:
        return ":".join([self.file, *(str(number) for number in self[1:] if number)])


class Problem(NamedTuple):
    """An error or warning about a definition.

    Attributes:
        location: Where in the definition it is.
        message: What is wrong, without the location or the op's name.
        op: The name of the op, if the problem concerns one.
        warning: True for a warning, False for an error.
    """

    location: Location
    message: str
    op: str | None = None
    warning: bool = False

    def __str__(self) -> str:
        parts = (str(self.location), "warning" if self.warning else None, self.op, self.message)
        return ": ".join(part for part in parts if part)


class OpregError(Exception):
    """The base class of opreg's errors."""

    __module__ = "opreg"


class DefinitionError(OpregError):
    """A definition is invalid or cannot be found.

    Attributes:
        problems: Each error that has a location.
    """

    __module__ = "opreg"

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)
        self.problems = tuple(problem for problem in problems if isinstance(problem, Problem))

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class UnknownOpError(DefinitionError, KeyError, AttributeError):
    """A library has no op of the requested name."""

    __module__ = "opreg"


class CallError(OpregError):
    """A call violates its op's contract."""

    __module__ = "opreg"


class SignatureError(CallError, TypeError):
    """A call has missing or unexpected arguments."""

    __module__ = "opreg"


class UndecidedError(TypeError):
    """A truth value or integer was requested that depends on sizes which are not known yet."""

    __module__ = "opreg"


class BackendError(OpregError):
    """A backend or kernel is missing, fails, or returns a result that violates the contract."""

    __module__ = "opreg"


class UnsupportedError(BackendError):
    """A backend has no kernel, dtype or mode for a valid call. Conformance counts it as a skip."""

    __module__ = "opreg"


class CommError(OpregError):
    """A rank failed, timed out, or called a different collective than the other ranks."""

    __module__ = "opreg"


class DefinitionWarning(UserWarning):
    """A definition was read, but part of it was repaired or omitted."""

    __module__ = "opreg"
