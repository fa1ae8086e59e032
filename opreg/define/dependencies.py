"""Resolution of the files that a definition names in `extends` and `depends`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from opreg.define.discovery import get_readers
from opreg.define.located_data import RawDefinition
from opreg.infer.importing import resolve_relative_path
from opreg.model.dialect import DialectSpec
from opreg.model.limits import MAX_NESTING
from opreg.model.spec import OpSpec
from opreg.runtime import registry
from opreg.support.errors import DefinitionError, Problem
from opreg.support.messages import format_unknown_name, join_words

if TYPE_CHECKING:
    from opreg.define.loader import DefinitionLoader

type _Relation = Literal["extends", "depends"]


class _ChainTooLongError(Exception):
    """Unwinds to the first file of a chain, so that no file in the middle is cached as invalid."""


class _Dependency(NamedTuple):
    """A file that was read because another file names it."""

    loader: DefinitionLoader
    specs_by_name: dict[str, list[OpSpec]]
    height: int
    """The number of files in the longest dependency chain that starts at this file."""


class DependencyResolver:
    """Reads each dependency once, however many chains lead to it.

    One resolver is shared by a loader and by the loaders of all its dependencies.
    """

    def __init__(self, read_dependency: Callable[[str], DefinitionLoader]) -> None:
        self._read_dependency = read_dependency
        self._cache: dict[str, _Dependency] = {}
        self._chain: dict[str, int] = {}
        """The files being read, outermost first, each with its tallest dependency's height."""
        self.dialect_loaders: dict[str, DefinitionLoader] = {}
        """The loaders of the files that a `depends` key names, by canonical path."""

    def resolve_bases(
        self, definition: RawDefinition, paths: object, problems: list[Problem]
    ) -> list[OpSpec] | None:
        """Return the op of the same name from each of `paths`, or None after reporting an error."""
        paths = [paths] if isinstance(paths, str) else paths
        if not isinstance(paths, list | tuple) or not all(isinstance(p, str) for p in paths):
            return []  # Schema validation reports the type error.
        bases = []
        inherited_problems: list[Problem] = []
        for relative_path in paths:
            path = resolve_relative_path(definition.location.file, relative_path)
            try:
                bases.append(self._find_base(definition, path, inherited_problems))
            except ValueError as error:
                problems.append(
                    definition.make_diagnostic(["extends"], f"cannot extend {path}: {error}")
                )
        # The two sides of a diamond carry the same warnings, which would double at each level.
        problems += dict.fromkeys(inherited_problems)
        return bases if len(bases) == len(paths) else None

    def resolve_dialects(
        self,
        definition: RawDefinition,
        names: Sequence[str],
        known_dialects: Mapping[str, DialectSpec],
        problems: list[Problem],
    ) -> list[DialectSpec] | None:
        """Return the dialect of each of `names`, or None after reporting an error.

        The search order is `known_dialects`, the sibling file of that name, then the registry.
        """
        dialects = []
        for name in names:
            try:
                dialect = known_dialects.get(name) or self._find_dialect(
                    name, definition.location.file
                )
            except (DefinitionError, ValueError) as error:
                problems.append(
                    definition.make_diagnostic(["depends"], f"cannot load {name}: {error}")
                )
            else:
                dialects.append(dialect)
        return dialects if len(dialects) == len(names) else None

    def _find_base(self, definition: RawDefinition, path: str, problems: list[Problem]) -> OpSpec:
        readers = [] if os.path.isdir(path) else get_readers(path)
        if any(reader.executes_code or not reader.recognises for reader in readers):
            raise ValueError("that would run its code")
        dependency = self._load_dependency(path, definition.location.file, "extends")
        relevant = [p for p in dependency.loader.problems if p.op in (None, definition.name)]
        specs = dependency.specs_by_name.get(definition.name, [])
        if len(specs) == 1:
            problems += [problem for problem in relevant if problem.op]
            return dependency.loader.complete_spec(specs[0])
        if specs:
            raise ValueError(
                f"it defines the op at {join_words((s.location for s in specs), 'and')}"
            )
        if errors := [problem for problem in relevant if not problem.warning]:
            raise ValueError(str(errors[0]).removeprefix(f"{path}: "))
        raise ValueError(format_unknown_name("op", definition.name, dependency.specs_by_name))

    def _find_dialect(self, name: str, dependent_file: str) -> DialectSpec:
        suffix = ".td" if dependent_file.lower().endswith(".td") else ".yaml"
        path = resolve_relative_path(dependent_file, name + suffix)
        if not name.isidentifier() or not os.path.isfile(path):
            return registry.dialect(name)
        loader = self._load_dependency(path, dependent_file, "depends").loader
        self.dialect_loaders[_canonicalize_path(path)] = loader
        if errors := loader.errors:
            raise ValueError(errors[0])
        if name not in loader.dialects:
            raise ValueError(f"{path} does not declare dialect {name!r}")
        return loader.dialects[name]

    def _load_dependency(self, path: str, dependent_file: str, relation: _Relation) -> _Dependency:
        if self._chain:
            return self._load_in_chain(path, relation)
        self._chain[_canonicalize_path(dependent_file)] = 0
        try:
            return self._load_in_chain(path, relation)
        except _ChainTooLongError:
            raise ValueError(f"{relation!r} is nested more than {MAX_NESTING} files deep") from None
        finally:
            self._chain.clear()

    def _load_in_chain(self, path: str, relation: _Relation) -> _Dependency:
        key, chain = _canonicalize_path(path), self._chain
        if key in chain:
            raise ValueError(f"{relation!r} forms a cycle through {path}")
        dependency = self._cache.get(key)
        if len(chain) - 1 + (dependency.height if dependency else 1) > MAX_NESTING:
            raise _ChainTooLongError
        if dependency is None:
            chain[key] = 0
            try:
                loader = self._read_dependency(path)
            finally:
                height = chain.pop(key) + 1
            specs_by_name: dict[str, list[OpSpec]] = {}
            for spec in loader.specs:
                specs_by_name.setdefault(spec.name, []).append(spec)
            dependency = self._cache[key] = _Dependency(loader, specs_by_name, height)
        dependent = next(reversed(chain))
        chain[dependent] = max(chain[dependent], dependency.height)
        return dependency


def _canonicalize_path(path: str) -> str:
    """Resolve links in the directory only: a linked file has the siblings of the link."""
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)
