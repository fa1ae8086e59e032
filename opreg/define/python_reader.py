"""The reader of Python files, which executes them and collects the ops that they define."""

import re
import traceback
from contextvars import ContextVar
from typing import NamedTuple

from opreg.define.discovery import Reader
from opreg.define.loader import DefinitionLoader
from opreg.support.errors import DefinitionError, Location, Problem
from opreg.support.private_modules import execute_script


class _Execution(NamedTuple):
    path: str
    loader: DefinitionLoader


_current_execution: ContextVar[_Execution | None] = ContextVar("opreg_file", default=None)


def get_active_loader(path: str) -> DefinitionLoader | None:
    """Return the loader that is executing the file `path`, or None if no loader is."""
    execution = _current_execution.get()
    return execution.loader if execution and execution.path == path else None


def _read_file(path: str, content: bytes, loader: DefinitionLoader) -> None:
    error_count = len(loader.errors)
    token = _current_execution.set(_Execution(path, loader))
    try:
        execute_script(path, content)
    except (Exception, SystemExit) as error:
        if isinstance(error, DefinitionError) and error.problems:
            loader.problems += error.problems
        elif len(loader.errors) == error_count:  # Otherwise it is a consequence of an invalid op.
            location = Location(path, _get_error_line(error, path))
            loader.problems.append(Problem(location, f"{type(error).__name__}: {error}"))
    finally:
        _current_execution.reset(token)


def _get_error_line(error: BaseException, path: str) -> int:
    """Return the innermost traceback line in `path`, or the line of a SyntaxError, or 0."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == path]
    return (lines[-1] if lines else getattr(error, "lineno", 0)) or 0


def _is_definition_file(content: bytes) -> bool:
    return b"opreg" in content and bool(re.search(rb"\b(reg_op|reg_dialect|from_torch)\(", content))


READER = Reader((".py",), _read_file, _is_definition_file, executes_code=True)
