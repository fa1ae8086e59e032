"""The arguments with which a command read its ops, for a worker or a replay to read them again."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import click

from opreg.define.loader import DefinitionLoader
from opreg.model.spec import OpSpec
from opreg.runtime.operator import Operator
from opreg.support.errors import DefinitionError
from opreg_codegen.cli.loading import DEFINES_KEY, INCLUDE_KEY, read_paths


class DefinitionSource(NamedTuple):
    """The PATH arguments, and the options of `add_path_options`."""

    paths: tuple[str, ...]
    exclude: tuple[str, ...]
    dialect: str | None
    include: tuple[str, ...]
    defines: tuple[tuple[str, str | None], ...]

    @classmethod
    def from_context(cls, context: click.Context) -> Self:
        return cls(
            tuple(context.params["paths"]),
            tuple(context.params["exclude"]),
            context.params["dialect"],
            tuple(context.meta.get(INCLUDE_KEY, ())),
            tuple(context.meta.get(DEFINES_KEY, {}).items()),
        )

    def format_arguments(self, spec: OpSpec) -> tuple[str, ...]:
        """Return the command-line arguments that select the op of `spec` alone."""
        paths = [path for path in self.paths if _contains_file(path, spec) or _is_script(path)]
        arguments = [*(paths if any(_contains_file(path, spec) for path in paths) else self.paths)]
        arguments += ["--op", spec.qualified_name]
        options = [("--exclude", glob) for glob in self.exclude]
        options += [("--dialect", self.dialect)] if self.dialect else []
        options += [("-I", directory) for directory in self.include]
        options += [
            ("-U", name) if value is None else ("-D", f"{name}={value}")
            for name, value in self.defines
        ]
        return (*arguments, *(word for option in options for word in option))

    def make_reloader(self, spec: OpSpec) -> Callable[[], Operator[Any]] | None:
        """Return a function that reads the op in a worker, if Python files have been executed.

        Their kernels may use objects that cannot be serialized, such as a loaded C library.
        """
        if not any(map(_is_script, self.paths)):
            return None
        return partial(_reload_operator, self, spec.qualified_name)


def _is_script(path: str) -> bool:
    return path.endswith(".py") and os.path.isfile(path)


def _contains_file(path: str, spec: OpSpec) -> bool:
    return Path(spec.location.file).resolve().is_relative_to(Path(path).resolve())


@cache
def _read_source(source: DefinitionSource) -> DefinitionLoader:
    with click.Context(click.Command("conform")) as context:
        context.meta.update({INCLUDE_KEY: source.include, DEFINES_KEY: dict(source.defines)})
        return read_paths(source.paths, source.exclude, source.dialect)


def _reload_operator(source: DefinitionSource, qualified_name: str) -> Operator[Any]:
    loader = _read_source(source)
    for spec in loader.specs:
        if spec.qualified_name == qualified_name:
            return loader.get_operator(spec)
    raise DefinitionError(f"the worker process did not find {qualified_name}", *loader.errors)
