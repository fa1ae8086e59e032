"""Locates llvm-tblgen and MLIR's include directory, and dumps a TableGen file as JSON."""

import os
import re
import shutil
import subprocess
import tempfile
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from opreg.model.limits import MAX_TABLEGEN_SECONDS
from opreg.support.errors import DefinitionError, Location, Problem
from opreg.support.messages import truncate_repr

TOOL_VARIABLE = "OPREG_LLVM_TBLGEN"
STDIN = "<stdin>"
"""llvm-tblgen's name for the main file, which is piped to it with any BOM removed."""

_BASE_FILE = "mlir/IR/OpBase.td"
_RECURSION_HINT = "does a file include itself with no #ifndef, or a class use itself?"
_ERROR_LINE = re.compile(r"^(?:(.+?):(\d+):(\d+): )?error: (.*)", re.MULTILINE)
_MISSING_INCLUDE = re.compile(r"could not find include file '(.*)'", re.IGNORECASE)
_PIPE_LINE = re.compile(rb"^[ \t]*\|[ \t]*\r?$", re.MULTILINE)


def dump_records(
    path: str, content: bytes, include: Sequence[str], defines: Mapping[str, str | None]
) -> tuple[bytes, list[str]]:
    """Return the JSON of the file's records, and the paths of the files that it includes."""
    tool = find_tool(path)
    file = Path(path).absolute()
    # A project's files include each other by their paths under its directory "include".
    directories = [
        *map(os.path.abspath, include),
        *(p for p in file.parents if p.name == "include"),
    ]
    directories += filter(None, [find_include_directory(tool)])
    with tempfile.TemporaryDirectory() as working_directory:
        output = Path(working_directory, "dump.json")
        dependency_file = Path(working_directory, "dump.d")
        options = [f"-I={directory}" for directory in (file.parent, *directories)]
        # TableGen's macros have no replacement text.
        options += [f"-D={name}" for name, text in defines.items() if text is not None]
        try:
            process = subprocess.run(
                [tool, "--dump-json", *options, f"-o={output}", f"-d={dependency_file}"],
                input=b"\n".join(content.removeprefix(BOM_UTF8).splitlines()) + b"\n",
                capture_output=True,
                cwd=working_directory,  # The working directory is first on the include path.
                timeout=MAX_TABLEGEN_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            message = f"llvm-tblgen did not end in {MAX_TABLEGEN_SECONDS} seconds"
            raise _make_error(path, f"{message}; {_RECURSION_HINT}") from None
        except OSError as error:
            raise _make_error(path, f"cannot run {tool}: {error.strerror}") from None
        if process.returncode or not output.exists():
            raise DefinitionError(_diagnose_failure(path, content, tool, process))
        make_rule = os.fsdecode(dependency_file.read_bytes()).strip()
        return output.read_bytes(), re.split(r" (?=/)", make_rule)[1:]


def find_tool(path: str) -> str:
    """Return the newest llvm-tblgen on the PATH, preferring one with MLIR's files installed."""
    if tool_name := os.environ.get(TOOL_VARIABLE):
        if resolved_path := shutil.which(tool_name):
            return os.path.abspath(resolved_path)
        raise _make_error(path, f"{TOOL_VARIABLE} is {tool_name!r}, which is not an executable")
    tools = [
        str(tool.absolute())
        for directory in os.get_exec_path()
        for tool in sorted(Path(directory).glob("llvm-tblgen*"))
        if re.fullmatch(r"llvm-tblgen(-\d+)?(\.exe)?", tool.name) and os.access(tool, os.X_OK)
    ]
    if not tools:
        raise _make_error(
            path,
            "reading TableGen needs llvm-tblgen, which is not on the PATH. Install it (on Debian: "
            f"apt-get install llvm-22 libmlir-22-dev), set {TOOL_VARIABLE} to its path, or give "
            "the JSON that `llvm-tblgen --dump-json` makes of the file",
        )
    return max(tools, key=lambda tool: (bool(find_include_directory(tool)), _parse_version(tool)))


def find_include_directory(tool: str) -> Path | None:
    """Return the include directory of the installation of `tool`, if it has MLIR's files."""
    directory = Path(tool).resolve().parent.parent / "include"
    return directory if (directory / _BASE_FILE).is_file() else None


def _parse_version(tool: str) -> int:
    versions = re.findall(r"llvm(?:-tblgen)?[-@](\d+)", f"{tool} {os.path.realpath(tool)}")
    return int(versions[0]) if versions else 0


def _make_error(path: str, message: str) -> DefinitionError:
    return DefinitionError(Problem(Location(path), message))


def _diagnose_failure(
    path: str, content: bytes, tool: str, process: subprocess.CompletedProcess[bytes]
) -> Problem:
    """Return a diagnostic for the first error of llvm-tblgen. Later errors follow from it."""
    text = process.stderr.decode(errors="replace")
    if not (match := _ERROR_LINE.search(text)):
        if process.returncode < 0:
            return Problem(Location(path), f"llvm-tblgen crashed; {_RECURSION_HINT}")
        detail = f": {truncate_repr(text.strip())}" if text.strip() else ""
        return Problem(Location(path), f"{tool} failed with status {process.returncode}{detail}")
    file, line, column, message = match.groups()
    location = Location(path if file in (None, STDIN) else file, int(line or 0), int(column or 0))
    if missing := _MISSING_INCLUDE.match(message):
        message = f"cannot find the included file {missing[1]!r}; pass its directory with -I"
        if missing[1].startswith("mlir/") and not find_include_directory(tool):
            message += ", or install MLIR's (on Debian: apt-get install llvm-22 libmlir-22-dev)"
    elif content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        message = "the file is UTF-16; save it as UTF-8"
    elif len(pipe_lines := _PIPE_LINE.findall(content)) > 1:
        message += (
            f"; {len(pipe_lines)} lines are only '|', as in a copy of a web page. "
            "Delete them and any heading above the code, or download the raw file"
        )
    elif message.startswith(("Couldn't find class", "Variable not defined")):
        if includer := _find_includer(path):  # A directory search reads that file too.
            return Problem(location, f"{message}; read it through {includer.name}", warning=True)
        message += "; include the file that defines it, or read the file that includes this one"
    return Problem(location, message)


def _find_includer(path: str) -> Path | None:
    """Return a file in the same directory that includes `path`."""
    name = re.escape(os.fsencode(os.path.basename(path)))
    pattern = re.compile(rb'^\s*include\s*"([^"\n]*/)?%s"' % name, re.MULTILINE)
    for other in sorted(Path(path).parent.glob("*.td")):
        with suppress(OSError):
            if other.is_file() and not other.samefile(path) and pattern.search(other.read_bytes()):
                return other
    return None
