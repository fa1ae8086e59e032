"""Discovery of definition files and of the reader for each."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from opreg.support.errors import OpregError, Problem
from opreg.support.plugins import find_plugins, load_plugin

if TYPE_CHECKING:
    from opreg.define.loader import DefinitionLoader
    from opreg.model.spec import OpSpec

type PathCallback = Callable[[str, str], None]
"""Receives a path and a message about it."""


class Omission(NamedTuple):
    """A subdirectory that a search does not enter."""

    relative_path: str
    has_stubs: bool = False
    """Whether it may have test stubs or templates of definitions, so that users are told."""


class CompletedOp(NamedTuple):
    """An op with all that its directory gives it."""

    spec: OpSpec
    shape_source: str
    """One of "rule", "evaluated", "unsupported" and "none"."""
    warnings: Sequence[Problem] = ()


class CombinedOp(NamedTuple):
    """One op that several files of a directory define together."""

    spec: OpSpec
    parts: Sequence[OpSpec]
    """The definitions that `spec` replaces."""
    complete: Callable[[], CompletedOp]
    """Returns `spec` with what is costly to find. It is called only if the op is used."""


class TreeLayout(NamedTuple):
    """The conventions of a vendor's source trees.

    Attributes:
        list_omissions: Receives the names in a directory, and returns what to omit below it.
        combine_specs: Receives the specs of a search and its root directory.
    """

    list_omissions: Callable[[Collection[str]], Iterable[Omission]]
    combine_specs: Callable[[Sequence[OpSpec], str], Iterable[CombinedOp]]


class Reader(NamedTuple):
    """A readable definition format, declared in the entry-point group `opreg.readers`.

    Attributes:
        suffixes: File name suffixes in lower case, with the dot. Readers may share a suffix.
        read: Called with a file's path, its bytes and the loader. It appends to the loader's
            `specs` and `problems`.
        recognises: Returns a true value if the content is in this format. UTF-16 and UTF-32 content
            is converted to UTF-8 first. If None, a directory search skips the format, and
            `extends` refuses it.
        is_vendor_format: Whether `opreg.load` continues past an invalid op in this format.
        executes_code: Whether `read` executes the file. A directory search reports such a file in
            a warning without reading it, and `extends` refuses it.
        layout: How a directory search treats the trees that have this format. `read` must then
            only append to `specs` and `problems`, as it may run in another process.
    """

    suffixes: tuple[str, ...]
    read: Callable[[str, bytes, DefinitionLoader], None]
    recognises: Callable[[bytes], object] | None = None
    is_vendor_format: bool = False
    executes_code: bool = False
    layout: TreeLayout | None = None


class InstalledReaders(NamedTuple):
    """The result of loading every reader plug-in."""

    by_suffix: dict[str, list[Reader]]
    searchable_suffixes: frozenset[str]
    """The suffixes of the files that a directory search opens."""
    load_errors: list[str]
    layouts: list[TreeLayout]


@cache
def load_readers() -> InstalledReaders:
    """Load the reader plug-ins, once per process."""
    by_suffix: dict[str, list[Reader]] = {}
    searchable_suffixes: set[str] = set()
    load_errors, layouts = [], []
    for name in find_plugins("readers"):
        try:
            reader = load_plugin("readers", name)
        except OpregError as error:
            load_errors.append(str(error))
            continue
        for suffix in reader.suffixes:
            by_suffix.setdefault(suffix, []).append(reader)
        if reader.recognises:
            searchable_suffixes.update(reader.suffixes)
        if reader.layout:
            layouts.append(reader.layout)
    return InstalledReaders(by_suffix, frozenset(searchable_suffixes), load_errors, layouts)


def get_readers(path: str) -> list[Reader]:
    """Return the readers for the suffix of `path`."""
    return load_readers().by_suffix.get(_get_suffix(path), [])


def detect_reader(readers: Sequence[Reader], content: bytes) -> Reader | None:
    """Return the first of `readers` that recognises `content`, or None."""
    encoding = json.detect_encoding(content)
    if not encoding.startswith("utf-8"):
        content = content.decode(encoding, "replace").encode()
    for reader in readers:
        if reader.recognises and reader.recognises(content):
            return reader
    return None


def iter_files(
    directory: str,
    suffixes: Container[str],
    exclude: Sequence[str],
    on_error: PathCallback,
    on_broken_link: PathCallback | None = None,
    stub_directories: list[str] | None = None,
) -> Iterator[str]:
    """Yield the regular files under `directory` that have one of `suffixes`, in a stable order.

    Hidden files and directories are skipped, and so is what a `TreeLayout` omits. Symbolic links
    to directories are followed after the tree that contains them, so each directory is visited
    once, by its real path if possible. A link to an ancestor of `directory` is a cycle, and is not
    followed.

    Args:
        directory: The root of the search.
        suffixes: File name suffixes in lower case, with the dot.
        exclude: Globs of files and directories to skip, matched against the name and the path.
        on_error: Called for a directory that cannot be listed.
        on_broken_link: Called for a dangling link that has one of `suffixes` or no suffix.
            Defaults to `on_error`.
        stub_directories: Receives the omitted directories that may have test stubs or templates.
    """
    real_root = os.path.realpath(directory)
    visited: set[str] = set()
    omissions: dict[str, Omission] = {}
    pending = deque([(directory, real_root)])
    while pending:
        parent, real_parent = pending.popleft()
        if real_parent in visited:
            continue
        if omission := omissions.get(parent):
            if omission.has_stubs and stub_directories is not None:
                stub_directories.append(parent)
            continue
        visited.add(real_parent)
        try:
            with os.scandir(parent) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError as error:
            on_error(parent, f"cannot read the directory: {error.strerror}")
            continue
        omissions |= _find_omissions(parent, [entry.name for entry in entries])
        subdirectories = []
        for entry in entries:
            if entry.name[0] == "." or (exclude and _is_excluded(entry.path, directory, exclude)):
                continue
            if entry.is_dir(follow_symlinks=False):
                subdirectories.append((entry.path, os.path.join(real_parent, entry.name)))
                continue
            suffix = _get_suffix(entry.name)
            if entry.is_symlink() and not os.path.exists(entry.path):
                if not suffix or suffix in suffixes:
                    message = f"broken symbolic link to {os.readlink(entry.path)}"
                    (on_broken_link or on_error)(entry.path, message)
            elif entry.is_dir():
                target = os.path.realpath(entry.path)
                if not real_root.startswith(os.path.join(target, "")):
                    pending.append((entry.path, target))
            elif suffix in suffixes and entry.is_file():
                yield entry.path
        pending.extendleft(reversed(subdirectories))


def _find_omissions(directory: str, entry_names: Collection[str]) -> dict[str, Omission]:
    return {
        os.path.join(directory, *omission.relative_path.split("/")): omission
        for layout in load_readers().layouts
        for omission in layout.list_omissions(entry_names)
    }


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _is_excluded(path: str, root: str, globs: Sequence[str]) -> bool:
    relative_path = os.path.relpath(path, root)
    spellings = (path, os.path.basename(path), relative_path, f"/{relative_path}")
    return any(fnmatch(spelling, glob.rstrip("/")) for spelling in spellings for glob in globs)
