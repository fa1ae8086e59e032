"""`opreg gen`."""

import os
from collections.abc import Sequence

import click

from opreg.define.diagnostics import make_duplicate_diagnostic
from opreg.define.discovery import iter_files, load_readers
from opreg.define.loader import DefinitionLoader
from opreg.define.output import Output
from opreg.model.spec import OpSpec
from opreg.support.errors import OpregError
from opreg.support.messages import format_count, format_unknown_name, join_words
from opreg.support.plugins import find_plugins, load_plugin
from opreg_codegen.cli.loading import (
    add_path_options,
    complete_specs,
    exit_if,
    exit_on_errors,
    has_name,
    print_diagnostics,
    print_omissions,
    read_paths,
)
from opreg_codegen.cli.terminal import print_text
from opreg_codegen.output_directory import Sources, UpdatePlan, plan_update
from opreg_codegen.saving import check_is_generated, save_generated_files


class _FormatOption(click.Option):
    """Lists the installed writers in its help, and looks them up only when that is shown."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        self.help = f"{join_words(sorted(find_plugins('writers')))} [{self.default}]."
        return super().get_help_record(ctx)


@click.command("gen")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--to", "format", cls=_FormatOption, default="python", metavar="FORMAT")
@click.option(
    "-o",
    "--output",
    "output_directory",
    default=".",
    metavar="DIR",
    type=click.Path(file_okay=False),
    help="The output directory [the current one].",
)
@click.option(
    "--check", is_flag=True, help="Write nothing; fail if a file is missing, stale or obsolete."
)
@click.option(
    "--on-duplicate",
    type=click.Choice(["first", "last"]),
    help="Which to use of two definitions of one name.",
)
@click.option("--skip-bad", is_flag=True, help="Replace earlier output even if some ops are bad.")
@click.option("--force", is_flag=True, help="Replace files generated from other definitions.")
@click.option("--prune", is_flag=True, help="Delete the generated files of removed ops.")
@add_path_options
def generate_files(
    paths: list[str],
    format: str,
    output_directory: str,
    check: bool,
    on_duplicate: str | None,
    skip_bad: bool,
    force: bool,
    prune: bool,
    exclude: list[str],
    dialect: str | None,
) -> None:
    """Generate code or definitions in another format.

    A file that opreg did not generate is never replaced. If some ops are bad, the others are
    still written, though over earlier output only with --skip-bad.

    \b
    opreg gen ops.yaml -o my_package
    opreg gen vendor/ --to yaml -o defs --on-duplicate last
    """
    writers = find_plugins("writers")
    if format not in writers:
        raise click.BadParameter(format_unknown_name("format", format, writers), param_hint="--to")
    loader = read_paths(paths, exclude, dialect)
    print_diagnostics(loader.problems)
    print_omissions(loader)
    specs = complete_specs(loader, _resolve_duplicates(loader, on_duplicate))
    output = Output(output_directory or ".", operator=loader.get_operator, dialects=loader.dialects)
    load_plugin("writers", format)(specs, output)
    print_diagnostics(output.problems)
    installed_names = [path for path in paths if not os.path.exists(path)]
    # A definition may be in a file that a PATH imports or includes.
    files = [
        spec.location.file for spec in loader.specs if not _is_installed(spec, installed_names)
    ]
    sources = Sources(output, [*files, *_list_input_files(paths, exclude)], installed_names)
    plan = plan_update(output, specs, format, sources)
    if loader.errors:
        plan.orphans = []  # They may belong to the ops that could not be read.
    if check:
        _check_plan(plan)
    else:
        _check_replacements(plan, force, keep_existing=bool(loader.errors) and not skip_bad)
        _apply_plan(plan, prune)
    if output.files and (check or not plan.texts):
        print_text(f"{format_count(len(output.files), 'file')} up to date")
    exit_on_errors(loader)
    if not output.files:
        raise OpregError(f"--to {format} generates no file from these definitions")


def _resolve_duplicates(loader: DefinitionLoader, on_duplicate: str | None) -> list[OpSpec]:
    groups = loader.group_specs_by_name().values()
    duplicates = [make_duplicate_diagnostic(specs) for specs in groups if specs[1:]]
    if duplicates and on_duplicate is None:
        print_diagnostics(duplicates)
        raise OpregError("nothing was generated; choose with --on-duplicate first or last")
    return [specs[-1 if on_duplicate == "last" else 0] for specs in groups]


def _is_installed(spec: OpSpec, installed_names: Sequence[str]) -> bool:
    return spec.dialect in installed_names or has_name(spec, *installed_names)


def _list_input_files(paths: Sequence[str], exclude: Sequence[str]) -> list[str]:
    """Return the files that were searched for definitions, whether or not they had any."""
    files = list(filter(os.path.isfile, paths))
    for directory in filter(os.path.isdir, paths):
        suffixes = load_readers().searchable_suffixes - {".py"}  # A search runs no code.
        files += iter_files(directory, suffixes, exclude, lambda path, message: None)
    return files


def _check_plan(plan: UpdatePlan) -> None:
    for path in plan.stale:
        state = "stale" if os.path.exists(path) else "missing"
        print_text(f"{path}: {state}; run opreg gen", err=True)
    for path in plan.orphans:
        print_text(f"{path}: no longer generated; run opreg gen --prune", err=True)
    exit_if(plan.stale or plan.orphans)


def _check_replacements(plan: UpdatePlan, force: bool, keep_existing: bool) -> None:
    """Raise OpregError if replacing a file would lose ops."""
    for path in filter(os.path.exists, plan.stale):
        check_is_generated(path)
        if path in plan.conflicts and not force:
            raise OpregError(
                f"{path}: not replaced, as it was generated from "
                f"{join_words(plan.conflicts[path], 'and')}; add that to the command, "
                "choose another directory with -o, or pass --force"
            )
        if keep_existing:
            raise OpregError(f"{path}: kept, as it would lose the bad ops; or pass --skip-bad")


def _apply_plan(plan: UpdatePlan, prune: bool) -> None:
    save_generated_files(plan.texts)
    for path in plan.texts:
        print_text(f"wrote {path}")
    for path in plan.orphans:
        if prune:
            os.remove(path)
            print_text(f"deleted {path}")
        else:
            print_text(f"{path}: warning: no longer generated; --prune deletes it", err=True)
