"""`opreg check`."""

import os
from collections.abc import Sequence
from pathlib import Path

import click

from opreg.define.diagnostics import make_duplicate_diagnostic
from opreg.define.discovery import iter_files
from opreg.define.loader import DefinitionLoader
from opreg.define.output import MARK
from opreg.support.messages import format_count
from opreg_codegen.cli.loading import (
    add_path_options,
    exit_if,
    print_diagnostics,
    print_omissions,
    read_paths,
)
from opreg_codegen.cli.programs import is_program, read_programs
from opreg_codegen.cli.terminal import print_text
from opreg_codegen.saving import read_header


@click.command("check")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@add_path_options
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def check_definitions(
    paths: list[str], exclude: list[str], dialect: str | None, strict: bool
) -> None:
    """Validate definitions and .mlir programs, and report every problem by file and line.

    \b
    opreg check ops.yaml
    opreg check program.mlir ops.yaml
    opreg check vendor/ --exclude tests --strict
    """
    definition_paths = [path for path in paths if os.path.isdir(path) or not is_program(path)]
    loader = read_paths(definition_paths, exclude, dialect)
    programs = [path for path in paths if path not in definition_paths]
    for directory in filter(os.path.isdir, paths):
        programs += _find_programs(directory, exclude, loader)
    modules = read_programs(
        list({Path(path).resolve(): path for path in programs}.values()), loader
    )
    groups = loader.group_specs_by_name().values()
    loader.problems += [
        make_duplicate_diagnostic(specs, warning=True) for specs in groups if specs[1:]
    ]
    print_diagnostics(loader.problems)
    print_omissions(loader)
    error_count = len(loader.errors)
    warning_count = len(loader.problems) - error_count
    counts = [(len(loader.specs), "valid op")] if definition_paths else []
    counts += [(len(modules), "valid program")] if programs else []
    counts += [(error_count, "error"), (warning_count, "warning")]
    print_text(", ".join(format_count(*count) for count in counts))
    exit_if(error_count or (strict and warning_count))


def _find_programs(directory: str, exclude: Sequence[str], loader: DefinitionLoader) -> list[str]:
    """Return the .mlir files under `directory`, except the IRDL that `opreg gen` writes."""
    # The search for definitions has already reported the directories that cannot be read.
    paths = iter_files(directory, (".mlir",), exclude, lambda path, message: None)
    programs = [path for path in paths if MARK.encode() not in (read_header(path) or b"")]
    if programs:
        loader.problems = [
            problem
            for problem in loader.problems
            if problem.location.file != directory or "no op is defined" not in problem.message
        ]
    return programs
