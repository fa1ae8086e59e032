"""The exceptions that the C++ front end raises."""


class CppError(ValueError):
    """Source text that is invalid, or is outside the supported subset of C++."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class ExecutionError(ValueError):
    """The evaluated code is at fault: it has undefined behavior, throws, or does not terminate."""


class SymbolicValueError(ValueError):
    """An operation needs the concrete value of a symbolic number."""


class CppExecutionError(CppError):
    """An `ExecutionError` with its line."""


class CppSymbolicValueError(CppError):
    """A `SymbolicValueError` with its line."""


EVALUATION_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What an operation raises on operands that it does not support."""

_LOCATED_TYPES: dict[type, type[CppError]] = {
    ValueError: CppError,
    ExecutionError: CppExecutionError,
    SymbolicValueError: CppSymbolicValueError,
}


def locate_error(error: Exception, line: int) -> CppError:
    """Return `error` as a CppError at `line`, unless it already has a line."""
    if isinstance(error, CppError):
        return error
    if located_type := _LOCATED_TYPES.get(type(error)):
        return located_type(line, str(error))
    return CppError(line, "opreg cannot evaluate this: unsupported operands or arguments")
