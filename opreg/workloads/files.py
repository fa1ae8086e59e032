"""Reads and writes workload files, and selects the reader of each."""

# Binding needs no pydantic (PEP 810; Python 3.12 imports it eagerly).
__lazy_modules__ = ["opreg.workloads.json_lines", "opreg.workloads.ttk_tables"]

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from opreg.model.limits import MAX_FILE_BYTES
from opreg.model.workload import Workload
from opreg.support.errors import DefinitionError, Location, Problem
from opreg.support.termination import unwind_on_sigterm
from opreg.workloads.json_lines import format_workload, parse_workloads
from opreg.workloads.ttk_tables import parse_table

type WorkloadReader = Callable[[str, bytes], list[Workload]]
"""Parses a file from its path and content, or raises DefinitionError."""


def _select_reader(path: str) -> WorkloadReader:
    """Return the reader of a file. This is the only function that knows all formats."""
    return parse_table if path.lower().endswith((".csv", ".tsv")) else parse_workloads


def read_workloads(path: str | os.PathLike[str]) -> list[Workload]:
    """Read a workload file. No code of the user runs.

    Args:
        path: A file in opreg's JSON Lines format, or a kernel case table of ops-test-kit (.csv).

    Returns:
        The workloads in the order of the file, each with its location.

    Raises:
        DefinitionError: The file cannot be read, is too large, or has invalid lines.

    Warns:
        DefinitionWarning: The last line is truncated, as when a recording was killed, or a
            row of a table is invalid. The workload of such a row has an `error`.
    """
    path = os.fspath(path)
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) <= MAX_FILE_BYTES:
            return _select_reader(path)(path, content)
        message = f"the file is not read, as it is larger than {MAX_FILE_BYTES >> 20} MiB"
    except OSError as error:
        message = error.strerror or str(error)
    except UnicodeDecodeError as error:
        message = f"the file is not UTF-8: {error.reason} at byte {error.start}"
    raise DefinitionError(Problem(Location(path), message))


def write_workloads(path: str | os.PathLike[str], workloads: Iterable[Workload]) -> None:
    """Write workloads in opreg's JSON Lines format.

    Args:
        path: The file. An existing one is replaced atomically.
        workloads: The workloads, one for each line.

    Raises:
        CallError: The format cannot represent a workload. The file is then unchanged.
    """
    text = "".join(map(format_workload, workloads))
    destination = Path(path).resolve()
    with (
        unwind_on_sigterm(),
        tempfile.TemporaryDirectory(dir=destination.parent, prefix=".opreg-") as staging,
    ):
        staged_path = Path(staging, "workloads")
        staged_path.write_bytes(text.encode())
        staged_path.replace(destination)
