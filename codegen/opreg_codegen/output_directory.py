"""Compares a writer's output with the files that are already in the output directory."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from opreg.define.output import MARK, Output
from opreg.model.dialect import DialectSpec
from opreg.model.names import to_python_name
from opreg.model.spec import OpSpec
from opreg_codegen.provenance import (
    Provenance,
    add_provenance,
    parse_provenance,
    remove_provenance,
)
from opreg_codegen.saving import HEADER_BYTES, check_is_generated

_INSTALLED_PREFIX = "installed:"
# A Python module from 0.1.0 has no provenance record, but has the location of each op.
_MODULE_SOURCE = re.compile(r"""Location\.beside\(__file__, (['"])([^\\\n]+?)\1, \d+\)""")


class Sources:
    """What one run of `opreg gen` has read: files, and installed dialects and ops."""

    def __init__(self, output: Output, files: Sequence[str], installed_names: Sequence[str]):
        self._output = output
        self._get_relative_path = cache(output.get_relative_path)
        self._files = set(map(self._get_relative_path, files))
        self._installed_names = set(installed_names)

    def get_source(self, spec: OpSpec | DialectSpec) -> str:
        """Return the source of `spec` as a provenance record has it."""
        path = self._get_relative_path(spec.location.file)
        if path in self._files or not self._installed_names:
            return path
        if isinstance(spec, DialectSpec):
            return _INSTALLED_PREFIX + spec.name
        is_whole_dialect = spec.dialect in self._installed_names
        return _INSTALLED_PREFIX + (spec.dialect if is_whole_dialect else spec.qualified_name)

    def is_unread(self, source: str) -> bool:
        """Return whether `source` still exists and this run has not read it."""
        if source.startswith(_INSTALLED_PREFIX):
            name = source.removeprefix(_INSTALLED_PREFIX)
            return self._installed_names.isdisjoint([name, *name.rsplit(".", 1)])
        return source not in self._files and os.path.exists(self.resolve_source(source))

    def resolve_source(self, source: str) -> str:
        """Return `source` as a command-line argument."""
        if source.startswith(_INSTALLED_PREFIX):
            return source.removeprefix(_INSTALLED_PREFIX)
        return os.path.relpath(os.path.join(os.path.realpath(self._output.directory), source))


@dataclass
class UpdatePlan:
    """The changes that bring an output directory up to date. Keys and items are paths."""

    texts: dict[str, str] = field(default_factory=dict)
    """The files to write. For those not in `stale`, only the provenance record changes."""
    stale: list[str] = field(default_factory=list)
    """The files that are missing or have other content."""
    conflicts: dict[str, list[str]] = field(default_factory=dict)
    """The stale files that were generated from sources which were not read, with those sources."""
    orphans: list[str] = field(default_factory=list)
    """The files that were generated from these sources, and no longer are."""


def plan_update(
    output: Output, specs: Sequence[OpSpec], format: str, sources: Sources
) -> UpdatePlan:
    """Compare `output`, which the writer `format` has made from `specs`, with the disk."""
    plan = UpdatePlan(orphans=list(_find_orphans(output, format, sources)))
    get_file_sources = _make_source_lookup(output, specs, sources)
    for name, text in output.files.items():
        path = os.path.join(output.directory, name)
        old_text = _read_text(path) if os.path.isfile(path) else ""
        is_stale = remove_provenance(old_text) != remove_provenance(text)
        if is_stale:
            plan.stale.append(path)
        new_text = add_provenance(text, Provenance(name, format, get_file_sources(name)))
        # If the file was itself read, its definitions are not lost.
        old_sources = _get_recorded_sources(old_text) if sources.is_unread(name) else []
        unread = [source for source in old_sources if sources.is_unread(source)]
        if unread and is_stale:
            check_is_generated(path)
            plan.conflicts[path] = list(map(sources.resolve_source, unread))
        if is_stale or (not unread and new_text != old_text):
            plan.texts[path] = new_text
    return plan


def _make_source_lookup(
    output: Output, specs: Sequence[OpSpec], sources: Sources
) -> Callable[[str], tuple[str, ...]]:
    """Return a function from a file name to its sources, as `Output.file_specs` describes."""
    by_prefix: dict[str, set[str]] = {}
    for spec in specs:
        by_prefix.setdefault(to_python_name(spec.dialect), set()).add(sources.get_source(spec))
    for name, dialect in output.dialects.items():
        source = sources.get_source(dialect)
        if not sources.is_unread(source):
            by_prefix.setdefault(to_python_name(name), set()).add(source)
    by_prefix[""] = set().union(*by_prefix.values())

    def get_file_sources(name: str) -> tuple[str, ...]:
        if name in output.file_specs:
            return tuple(sorted(set(map(sources.get_source, output.file_specs[name]))))
        prefixes = [name[: separator.start()] for separator in re.finditer(r"[\W_]", name)]
        prefix = max(filter(by_prefix.__contains__, prefixes), key=len, default="")
        return tuple(sorted(by_prefix[prefix]))

    return get_file_sources


def _read_text(path: str) -> str:
    """Read a generated file, whose line endings Git may have converted."""
    return Path(path).read_bytes().decode(errors="replace").replace("\r\n", "\n")


def _get_recorded_sources(text: str) -> Sequence[str]:
    if provenance := parse_provenance(text):
        return provenance.sources
    return sorted({match[2] for match in _MODULE_SOURCE.finditer(text)})


def _find_orphans(output: Output, format: str, sources: Sources) -> Iterator[str]:
    max_depth = max((name.count("/") for name in output.files), default=2)
    for name in _iter_file_names(output.directory, max_depth):
        path = os.path.join(output.directory, name)
        if name in output.files or not _has_marker(path):
            continue
        provenance = parse_provenance(_read_text(path))
        if (
            provenance
            and (provenance.file, provenance.format) == (name, format)
            and provenance.sources
            and not any(map(sources.is_unread, provenance.sources))
            and sources.is_unread(name)
        ):
            yield path


def _iter_file_names(directory: str, max_depth: int) -> Iterator[str]:
    """Yield the relative paths of regular files, down to `max_depth` subdirectories."""
    for parent, subdirectories, files in Path(directory).walk():
        relative = parent.relative_to(directory)
        visible = sorted(name for name in subdirectories if not name.startswith("."))
        subdirectories[:] = visible if len(relative.parts) < max_depth else []
        for name in sorted(files):
            if os.path.isfile(parent / name):
                yield (relative / name).as_posix()


def _has_marker(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return MARK.encode() in file.read(HEADER_BYTES)
    except PermissionError:
        return False
