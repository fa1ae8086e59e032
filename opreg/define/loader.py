"""The loader, which passes each definition file to its reader and collects the results."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from opreg.define.dependencies import DependencyResolver
from opreg.define.diagnostics import DiagnosticCollector
from opreg.define.discovery import (
    CompletedOp,
    Reader,
    detect_reader,
    get_readers,
    iter_files,
    load_readers,
)
from opreg.define.located_data import RawDefinition
from opreg.define.source_formats import Origin
from opreg.model.dialect import DialectSpec
from opreg.model.limits import MAX_FILE_BYTES
from opreg.model.spec import OpSpec
from opreg.runtime import registry
from opreg.runtime.operator import Operator
from opreg.support.errors import Location, Problem
from opreg.support.messages import join_words
from opreg.support.private_modules import find_outdated_public_modules, unload_modified_modules

_MIN_PARALLEL_FILE_COUNT = 500
_UNEXECUTED_FILE_MESSAGE = (
    "not read, as a directory search executes no code; pass this file by name, or exclude it"
)


class _FileResult(NamedTuple):
    """What reading one file adds to a loader."""

    specs: list[OpSpec]
    problems: list[Problem]
    is_vendor_file: bool


class DefinitionLoader(DiagnosticCollector):
    """Reads definition files, and holds their specs, dialects and diagnostics.

    Args:
        dialect: The dialect of ops from formats that name none.
        include: The directories in which TableGen files find their includes.
        defines: C preprocessor macros: the replacement text by name, or None for a macro that is
            known to be undefined.
        resolver: The dependency cache of another loader, to share it.
        keeps_parts: Whether the files of an op directory stay separate definitions.
        may_fork: Whether a large directory is read in several processes.

    Attributes:
        specs: The valid ops, in the order in which they were read. A reader appends to it.
        dialects: What each dialect declares, by name.
        vendor_files: The files in which an invalid op does not stop `opreg.load`.
        stub_directories: The directories of test stubs and templates that a search left out.
    """

    def __init__(
        self,
        dialect: str | None = None,
        *,
        include: Sequence[str] = (),
        defines: Mapping[str, str | None] | None = None,
        resolver: DependencyResolver | None = None,
        keeps_parts: bool = False,
        may_fork: bool = False,
    ) -> None:
        super().__init__()
        self.dialect = dialect
        self.include = include
        self.defines: Mapping[str, str | None] = dict(defines or {})
        self.specs: list[OpSpec] = []
        self.dialects: dict[str, DialectSpec] = {}
        self.vendor_files: set[str] = set()
        self.stub_directories: list[str] = []
        self._keeps_parts, self._may_fork = keeps_parts, may_fork
        self._completions: dict[int, Callable[[], CompletedOp]] = {}
        self._resolver = resolver
        self._operators: dict[int, Operator[Any]] = {}
        self._declaration_count = 0
        self._executed_files: set[str] = set()

    @property
    def resolver(self) -> DependencyResolver:
        """The cache of the files that `extends` and `depends` name."""
        if self._resolver is None:
            self._resolver = DependencyResolver(self._read_dependency)
        return self._resolver

    def read(
        self,
        path: str,
        exclude: Sequence[str] = (),
        progress: Callable[[list[str]], Iterable[str]] = iter,
    ) -> None:
        """Read a file, or each file under a directory whose content is a definition.

        Errors are added to `problems`, not raised.

        Args:
            path: The file or directory.
            exclude: Globs of files and directories to skip in a directory.
            progress: Wraps the list of candidate files, for example to show a progress bar.
        """
        readers = load_readers()
        for message in readers.load_errors:
            self.report_warning(path, message)
        unload_modified_modules()
        for file, message in find_outdated_public_modules(path):
            self.report_warning(file, message)
        result_count = self._count_results()
        if os.path.isdir(path):
            self._search_directory(path, readers.searchable_suffixes, exclude, progress)
        else:
            self.read_file(path, is_explicit=True)
        if self._count_results() == result_count:
            self.report_error(path, "no op is defined here")

    def _search_directory(
        self,
        directory: str,
        suffixes: Container[str],
        exclude: Sequence[str] = (),
        progress: Callable[[list[str]], Iterable[str]] = iter,
    ) -> None:
        callbacks = (self.report_error, self.report_warning)
        files = list(iter_files(directory, suffixes, exclude, *callbacks, self.stub_directories))
        results: Iterable[_FileResult | None] = [None] * len(files)
        if self._may_fork and len(files) >= _MIN_PARALLEL_FILE_COUNT:
            from opreg.support.forking import map_in_processes  # Deferred for start-up.

            results = map_in_processes(partial(self._read_alone, self.dialect, self.defines), files)
        start = len(self.specs)
        for file, result in zip(progress(files), results, strict=True):
            if result is None:
                self.read_file(file, is_explicit=False)
                continue
            self.specs += result.specs
            self.problems += result.problems
            self.vendor_files.update([file] * result.is_vendor_file)
        if not self._keeps_parts:
            self._combine_specs(directory, start)

    @classmethod
    def _read_alone(
        cls, dialect: str | None, defines: Mapping[str, str | None], path: str
    ) -> _FileResult | None:
        """Read a file that a search found, or return None if its reader needs the real loader."""
        loader, readers = cls(dialect, defines=defines), get_readers(path)
        content = loader._read_bytes(path, readers, is_explicit=False)
        if content is not None and (reader := detect_reader(readers, content)):
            if reader.layout is None:
                return None
            loader._run_reader(reader, path, content)
        return _FileResult(loader.specs, loader.problems, bool(loader.vendor_files))

    def _combine_specs(self, directory: str, start: int) -> None:
        """Replace the parts of each op directory among `specs[start:]` with one op."""
        for layout in load_readers().layouts:
            specs, replacements = self.specs[start:], dict[int, list[OpSpec]]()
            for op in layout.combine_specs(specs, directory):
                replacements |= {id(part): [] for part in op.parts}
                replacements[id(op.parts[0])] = [op.spec]
                self._completions[id(op.spec)] = cache(op.complete)
            self.specs[start:] = [new for old in specs for new in replacements.get(id(old), [old])]

    def is_complete(self, spec: OpSpec) -> bool:
        """Return whether `complete_spec` has nothing to add.

        Args:
            spec: One of `specs`.
        """
        return id(spec) not in self._completions

    def complete_spec(self, spec: OpSpec) -> OpSpec:
        """Return the op of an op directory with its shapes, golden and cases, and any other as is.

        Args:
            spec: One of `specs`.
        """
        completion = self.find_completion(spec)
        return completion.spec if completion else spec

    def find_completion(self, spec: OpSpec) -> CompletedOp | None:
        """Return what the op directory of `spec` gives it, or None if it has none.

        Args:
            spec: One of `specs`.
        """
        return None if self.is_complete(spec) else self._completions[id(spec)]()

    def add_operator(self, operator: Operator[Any]) -> None:
        """Add an existing operator, which keeps its kernels.

        Args:
            operator: The operator that `get_operator` then returns for its spec.
        """
        spec = operator.spec
        self.specs.append(spec)
        self._operators[id(spec)] = operator
        if spec.declarations is not None:
            self.dialects.setdefault(spec.dialect, spec.declarations)

    def declare_dialect(self, dialect: DialectSpec) -> DialectSpec:
        """Add one file's declarations, and report an error if another file's differ.

        Args:
            dialect: What the file declares.

        Returns:
            The declarations that are in scope for the ops of that file.
        """
        self._declaration_count += not dialect.is_bare
        previous = self.dialects.get(dialect.name)
        if previous is not None and dialect.is_bare and (previous.doc or not previous.is_bare):
            return previous
        if previous is None or previous.is_bare:
            self.dialects[dialect.name] = dialect
        elif not previous.has_same_declarations(dialect):
            message = (
                f"dialect {dialect.name!r} already has its declarations in {previous.location}"
            )
            self.problems.append(Problem(dialect.location, message))
        return dialect

    def resolve_dependencies(
        self, definition: RawDefinition, names: Sequence[str]
    ) -> list[DialectSpec] | None:
        """Resolve the dialects that a file depends on.

        Args:
            definition: The file's definition, which locates errors and sibling files.
            names: The dialect names. Each was read earlier, is a sibling file, or is registered.

        Returns:
            The dialects, or None if an error was added to `problems`.
        """
        return self.resolver.resolve_dialects(definition, names, self.dialects, self.problems)

    def get_operator(self, spec: OpSpec) -> Operator[Any]:
        """Return the executable operator for a spec.

        Args:
            spec: One of `specs`.
        """
        operator = self._operators.get(id(spec))
        return operator or Operator(_make_location_absolute(self.complete_spec(spec)))

    def group_specs_by_name(self) -> dict[str, list[OpSpec]]:
        """Return every definition of each qualified name, in the order in which they were read."""
        groups: dict[str, list[OpSpec]] = {}
        for spec in self.specs:
            groups.setdefault(spec.qualified_name, []).append(spec)
        return groups

    def register_dialects(self) -> None:
        """Register every dialect that was read, and the ops of their dependencies."""
        dependencies = self._resolver.dialect_loaders.values() if self._resolver else ()
        for loader in dependencies:
            for spec in loader.specs:
                registry.register_operator(loader.get_operator(spec))
        for loader in (*dependencies, self):
            for dialect in loader.dialects.values():
                registry.register_dialect(dialect)

    def _count_results(self) -> int:
        return len(self.specs) + len(self.errors) + self._declaration_count

    def _read_dependency(self, path: str) -> DefinitionLoader:
        loader = DefinitionLoader(
            include=self.include, defines=self.defines, resolver=self.resolver
        )
        if os.path.isdir(path):  # It may also contain the file that extends it.
            by_suffix = load_readers().by_suffix.items()
            suffixes = {suffix for suffix, readers in by_suffix if any(r.layout for r in readers)}
            loader._search_directory(path, suffixes)
        else:
            loader.read_file(path, is_explicit=True)
        return loader

    def read_file(self, path: str, is_explicit: bool) -> None:
        """Read one file, which need not define anything.

        Args:
            path: The file.
            is_explicit: False for a file that a directory search found, which is skipped unless a
                reader recognises its content.
        """
        readers = get_readers(path)
        if (content := self._read_bytes(path, readers, is_explicit)) is None:
            return
        if is_explicit and len(readers) == 1:
            reader: Reader | None = readers[0]
        else:
            reader = detect_reader(readers, content) or (readers[0] if is_explicit else None)
        if reader is None or (
            reader.executes_code and not self._allow_execution(path, is_explicit)
        ):
            return
        self._run_reader(reader, path, content)

    def _run_reader(self, reader: Reader, path: str, content: bytes) -> None:
        if reader.is_vendor_format:
            self.vendor_files.add(path)
        start = len(self.problems)
        reader.read(path, content, self)
        self.problems[start:] = sorted(self.problems[start:], key=lambda problem: problem.location)

    def _read_bytes(self, path: str, readers: Sequence[Reader], is_explicit: bool) -> bytes | None:
        """Return the file's content, or None after reporting why it cannot be read."""
        try:
            with open(path, "rb") as file:
                if readers and os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES:
                    return file.read()
        except OSError as error:
            self.report_error(path, f"cannot read the file: {error.strerror}")
            return None
        if readers:
            message = f"the file is not read, as it is larger than {MAX_FILE_BYTES >> 20} MiB"
            self.problems.append(Problem(Location(path), message, warning=not is_explicit))
        else:
            suffixes = join_words(load_readers().by_suffix, "and")
            self.report_error(path, f"unknown kind of file; definitions are in {suffixes}")
        return None

    def _allow_execution(self, path: str, is_explicit: bool) -> bool:
        """Return whether to execute the file. Warn about one that no call of `read` names."""
        real_path = os.path.realpath(path)
        if is_explicit:
            self._executed_files.add(real_path)
            self.problems[:] = [
                problem
                for problem in self.problems
                if problem.message != _UNEXECUTED_FILE_MESSAGE
                or os.path.realpath(problem.location.file) != real_path
            ]
        elif real_path not in self._executed_files:
            self.report_warning(path, _UNEXECUTED_FILE_MESSAGE)
        return is_explicit


def _make_location_absolute(spec: OpSpec) -> OpSpec:
    """Functions are imported relative to the file on first use, when the cwd may have changed."""
    if os.path.isabs(spec.location.file) or not (spec.functions or spec.workloads):
        return spec
    location = spec.location._replace(file=os.path.abspath(spec.location.file))
    if isinstance(location, Origin):
        vars(location).update(vars(spec.location))
    return replace(spec, location=location)
