"""Finds the files that register an op's functions, and the headers and sources that they use."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from opreg.model.limits import MAX_FILE_BYTES

_COMMENT = re.compile(rb'("(?:\\.|[^"\\\n])*")|/\*.*?\*/|//[^\n]*', re.DOTALL)
_REGISTRATION = re.compile(rb"IMPL_OP(?:_INFERSHAPE)?\s*\(\s*(\w+)\s*\)([^;]*)")
_OP_DEF = re.compile(rb"class\s+(\w+)\s*:\s*public\s+(?:ops::)?OpDef(.*?)OP_ADD", re.DOTALL)
_SHAPE_CLAUSE = re.compile(rb"InferShape\s*\(")
_DTYPE_CLAUSE = re.compile(rb"InferDataType\s*\(|InferOutDataTypeSameWithFirstInput")
_DATA_DEPENDENT_OUTPUT = re.compile(rb'Output\s*\(\s*"(\w+)"[^;]*OutputShapeDependOnCompute')

_SOURCE_DIRECTORIES = ("op_host", "op_graph")
_OTHER_PATTERNS = ("op_host/*.cpp", "op_graph/*.cpp", "op_host/*/*infer*.cpp", "*.cpp")
_INCLUDE_DIRECTORIES = ("", "common/inc", "common/include", "common")
_MAX_TREE_DEPTH = 6


class SourceFiles(NamedTuple):
    """The files that register an op's InferShape and its InferDataType."""

    shape_file: str | None = None
    dtype_file: str | None = None


def read_source(path: str) -> bytes:
    """Return the content of `path`, or nothing if it cannot be read or is too large."""
    try:
        with open(path, "rb") as file:
            return file.read() if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES else b""
    except OSError:
        return b""


def _list_files(directory: str, patterns: Iterable[str]) -> list[str]:
    root = glob.escape(directory)
    return [path for pattern in patterns for path in sorted(glob.glob(f"{root}/{pattern}"))]


def _find_registrations(content: bytes) -> list[tuple[bytes, bytes]]:
    """Return the name and the code of each registration that is not in a comment."""
    if b"SetInfer" in content:
        code = _COMMENT.sub(rb"\1", content)
        return _REGISTRATION.findall(code) + _OP_DEF.findall(code)
    if (first := _REGISTRATION.search(content)) is None:
        return []
    # Removing comments is slow, and registrations are at the end of a file.
    start = content.rfind(b"\n", 0, first.start()) + 1
    if (comment_start := content.rfind(b"/*", 0, start)) > content.rfind(b"*/", 0, start):
        start = comment_start
    return _REGISTRATION.findall(_COMMENT.sub(rb"\1", content[start:]))


def _index_files(paths: list[str]) -> dict[str, SourceFiles]:
    """Return the first of `paths` that registers each function of each op."""
    index: dict[str, SourceFiles] = {}
    for path in paths:
        for name, clauses in _find_registrations(read_source(path)):
            known = index.get(name.decode(), SourceFiles())
            index[name.decode()] = SourceFiles(
                known.shape_file or (path if _SHAPE_CLAUSE.search(clauses) else None),
                known.dtype_file or (path if _DTYPE_CLAUSE.search(clauses) else None),
            )
    return index


def _list_infer_files(op_directory: str) -> list[str]:
    paths = []
    for directory in (os.path.join(op_directory, name) for name in _SOURCE_DIRECTORIES):
        with suppress(OSError):
            names = [
                n for n in sorted(os.listdir(directory)) if "infer" in n and n.endswith(".cpp")
            ]
            paths += [os.path.join(directory, name) for name in names]
    return paths


@lru_cache(maxsize=64)
def _index_op_directories(parent: str, pattern: str, _version: int) -> dict[str, SourceFiles]:
    return _index_files(
        [
            path
            for child in _list_files(parent, [f"{pattern}/"])
            for path in _list_infer_files(child)
        ]
    )


def find_source_files(op_directory: str, op_name: str) -> SourceFiles:
    """Search the op's directory, then its siblings, then the other op families of a CMake tree."""
    directory = os.path.abspath(op_directory)
    paths = _list_infer_files(directory)
    own = _index_files(paths).get(op_name, SourceFiles())
    if own.shape_file is None:  # Only then are the large tiling sources read.
        paths += _list_files(directory, _OTHER_PATTERNS)
        own = _index_files(paths).get(op_name, SourceFiles())
    family = os.path.dirname(directory)
    for parent, pattern in ((family, "*"), (os.path.dirname(family), "*/*")):
        is_tree = parent == family or os.path.isfile(os.path.join(parent, "CMakeLists.txt"))
        if own.shape_file is None and is_tree and os.path.isdir(parent):
            index = _index_op_directories(parent, pattern, os.stat(parent).st_mtime_ns)
            shared = index.get(op_name, SourceFiles())
            own = SourceFiles(shared.shape_file, own.dtype_file or shared.dtype_file)
    return own


def find_data_dependent_outputs(source_file: str) -> set[str]:
    """Return the outputs that an OpDef beside `source_file` marks OutputShapeDependOnCompute."""
    contents = map(read_source, _list_files(os.path.dirname(source_file), ["*_def.cpp"]))
    return {
        name.decode()
        for content in contents
        if b"DependOnCompute" in content
        for name in _DATA_DEPENDENT_OUTPUT.findall(_COMMENT.sub(rb"\1", content))
    }


def list_include_directories(source_file: str) -> list[str]:
    """Return a file's include path: its ancestors in the tree, and their common directories."""
    directories, ancestor = [], os.path.dirname(source_file)
    for _ in range(_MAX_TREE_DEPTH):
        ancestor = os.path.dirname(ancestor)
        directories += [os.path.join(ancestor, name) for name in _INCLUDE_DIRECTORIES]
        if any(os.path.exists(os.path.join(ancestor, name)) for name in (".git", "version.info")):
            break
    directories = list(filter(os.path.isdir, directories))
    roots = [directory for directory in directories if directory.endswith(("/inc", "/include"))]
    return directories + [path for root in roots for path in _list_files(root, ["*/"])]


def list_linked_sources(source_file: str, headers: list[str]) -> list[str]:
    """Return the sources that may define the functions that `source_file` only declares."""
    stems = [os.path.splitext(header)[0] for header in headers]
    stems += [re.sub(r"/(inc|include)/(?!.*/(inc|include)/)", "/src/", stem) for stem in stems]
    paths = [stem + suffix for stem in stems for suffix in (".cpp", ".cc")]
    paths += _list_files(os.path.dirname(source_file), ["*infer*.cpp"])
    return [path for path in dict.fromkeys(paths) if path != source_file and os.path.isfile(path)]
