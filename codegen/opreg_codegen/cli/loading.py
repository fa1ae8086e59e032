"""Loads the PATH arguments that most commands take."""

import gc
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from opreg.define.loader import DefinitionLoader
from opreg.model.spec import OpSpec
from opreg.runtime.operator import Operator
from opreg.runtime.registry import load_all_installed_ops, load_installed_ops
from opreg.support.errors import Problem
from opreg.support.messages import format_unknown_name
from opreg.support.plugins import find_plugins
from opreg_codegen.cli.terminal import print_text, track_progress

INCLUDE_KEY, DEFINES_KEY = "opreg.include", "opreg.defines"
_MACRO_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)

op_option = click.option(
    "--op", "op_names", metavar="NAME", multiple=True, help="Only this op. Can be repeated."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def add_reader_options[Command: Callable[..., object]](command: Command) -> Command:
    """Add -I, -D and -U, whose values `read_paths` gets from the click context."""
    include = click.option(
        "-I",
        "--include",
        metavar="DIR",
        multiple=True,
        type=click.Path(exists=True, file_okay=False),
        expose_value=False,
        callback=lambda context, _, paths: context.meta.setdefault(INCLUDE_KEY, paths),
        help="A directory to search for TableGen includes. Can be repeated.",
    )
    define = click.option(
        "-D",
        "--define",
        metavar="NAME[=VALUE]",
        multiple=True,
        expose_value=False,
        callback=_store_macros,
        help="Define a preprocessor macro, as 1 by default. Can be repeated.",
    )
    undefine = click.option(
        "-U",
        "--undefine",
        metavar="NAME",
        multiple=True,
        expose_value=False,
        callback=_store_macros,
        help="Treat a preprocessor macro as undefined. Can be repeated.",
    )
    return include(define(undefine(command)))


def _store_macros(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> None:
    macros: dict[str, str | None] = context.meta.setdefault(DEFINES_KEY, {})
    is_definition = option.name == "define"
    for text in texts:
        name, separator, replacement = text.partition("=")
        if not _MACRO_NAME.fullmatch(name if is_definition else text):
            raise click.BadParameter(f"expected {option.metavar}, got {text!r}")
        if name in macros and (macros[name] is not None) != is_definition:
            raise click.BadParameter(f"macro {name!r} is passed to both -D and -U")
        macros[name] = (replacement if separator else "1") if is_definition else None


def add_path_options[Command: Callable[..., object]](command: Command) -> Command:
    """Add the reader options, and the parameters `exclude` and `dialect`."""
    exclude = click.option(
        "--exclude",
        metavar="GLOB",
        multiple=True,
        help="Skip the files and directories that match, by name or by path. Can be repeated.",
    )
    dialect = click.option(
        "--dialect", metavar="NAME", help="The dialect of ops from headers [ge]."
    )
    return exclude(dialect(add_reader_options(command)))


def read_paths(
    paths: Sequence[str],
    exclude: Sequence[str] = (),
    dialect: str | None = None,
    keeps_parts: bool = False,
) -> DefinitionLoader:
    """Read files, directories, and installed dialects and ops."""
    options = click.get_current_context().meta
    loader = DefinitionLoader(
        dialect,
        include=options.get(INCLUDE_KEY, ()),
        defines=options.get(DEFINES_KEY, {}),
        keeps_parts=keeps_parts,
        may_fork=True,
    )
    gc.disable()  # Reading creates no reference cycles, and collection takes a third of its time.
    try:
        for path in {os.path.realpath(path): path for path in paths}.values():
            if os.path.exists(path):
                loader.read(path, exclude, track_progress)
            else:
                _add_installed_ops(path, loader)
    finally:
        gc.freeze()
        gc.enable()
    return loader


def _add_installed_ops(name: str, loader: DefinitionLoader) -> None:
    matches = list(load_installed_ops(name).values())
    if not matches and os.sep not in name:
        operators = list(load_all_installed_ops().values())
        matches = [operator for operator in operators if has_name(operator.spec, name)]
        if not matches:
            known = [*find_plugins("dialects"), *(op.spec.qualified_name for op in operators)]
            raise click.UsageError(
                format_unknown_name("file, dialect or op", name, [*known, *os.listdir()])
            )
    if not matches:
        raise click.UsageError(f"{name}: no such file or directory")
    for operator in matches:
        loader.add_operator(operator)


def has_name(spec: OpSpec, *names: str) -> bool:
    """Return whether `names` has the plain or qualified name of `spec`."""
    return spec.name in names or spec.qualified_name in names


def select_specs(loader: DefinitionLoader, op_names: Sequence[str]) -> list[OpSpec]:
    """Return the specs with these names, or all specs if `op_names` is empty."""
    for name in op_names:
        if not any(has_name(spec, name) for spec in loader.specs):
            exit_on_errors(loader)
            raise click.UsageError(
                format_unknown_name("op", name, [spec.name for spec in loader.specs])
            )
    return [spec for spec in loader.specs if not op_names or has_name(spec, *op_names)]


def select_operators(loader: DefinitionLoader, op_names: Sequence[str] = ()) -> list[Operator[Any]]:
    return list(map(loader.get_operator, select_specs(loader, op_names)))


def print_diagnostics(problems: Sequence[Problem]) -> None:
    if problems:
        print_text("\n".join(map(str, problems)), err=True)


def complete_specs(loader: DefinitionLoader, specs: Sequence[OpSpec]) -> list[OpSpec]:
    """Return `specs` with what their op directories give them, and print the warnings of that."""
    completions = filter(None, map(loader.find_completion, specs))
    print_diagnostics([warning for completion in completions for warning in completion.warnings])
    return list(map(loader.complete_spec, specs))


def print_omissions(loader: DefinitionLoader) -> None:
    """Say which test stubs and templates a search has left out."""
    if paths := loader.stub_directories:
        subject = paths[0] + (f" and {len(paths) - 1} more" if paths[1:] else "")
        print_text(f"not searched for definitions, as tests or templates: {subject}", err=True)


def exit_if(has_findings: object) -> None:
    """Exit with status 1 if `has_findings` is true."""
    if has_findings:
        raise click.exceptions.Exit(1)


def exit_on_errors(loader: DefinitionLoader) -> None:
    exit_if(loader.errors)
