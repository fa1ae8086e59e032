"""`opreg bundle`."""

from pathlib import Path
from typing import Any

import click

import opreg
from opreg.support.messages import format_count
from opreg_codegen.cli.loading import exit_if, print_diagnostics, read_paths
from opreg_codegen.cli.reporting import (
    add_case_options,
    read_workload_files,
    select_tested_operators,
)
from opreg_codegen.cli.terminal import print_text, track_progress


@click.command("bundle")
@add_case_options
@click.option(
    "-o",
    "--output",
    "output_directory",
    metavar="DIR",
    required=True,
    help="Gets a new directory for each op.",
)
@click.option(
    "--format",
    "bundle_format",
    type=click.Choice(["opreg", "ttk"]),
    default="opreg",
    help="ttk writes a case table and offline data for ops-test-kit.",
)
def write_bundles(
    paths: list[str],
    op_names: list[str],
    excluded_op_names: list[str],
    exclude: list[str],
    dialect: str | None,
    output_directory: str,
    bundle_format: str,
    workload_paths: list[str],
    excluded_scenarios: list[str],
    **options: Any,
) -> None:
    """Write inputs and goldens as raw files, for a device on another machine.

    Run the kernel on each case of manifest.json, write its outputs to the files that the manifest
    names, and pass the directory to `opreg compare`.
    """
    # Deferred: they double the start-up time of other commands.
    from opreg.testing.bundles.writing import create_bundle
    from opreg.testing.options import ConformOptions
    from opreg.testing.task import distribute_dims

    loader = read_paths(paths, exclude, dialect)
    print_diagnostics(loader.errors)
    is_incomplete = bool(loader.errors)
    operators = select_tested_operators(loader, op_names, excluded_op_names)
    options |= {
        "workloads": read_workload_files(workload_paths, loader),
        "exclude": excluded_scenarios,
    }
    dims = distribute_dims(options.pop("dims"), operators, options["target"])
    for operator, op_dims in track_progress(list(zip(operators, dims, strict=True)), "Writing", 2):
        path = Path(output_directory, operator.spec.qualified_name)
        try:
            op_options = ConformOptions(dims=op_dims, **options)
            case_count, gaps = create_bundle(operator, path, op_options, bundle_format)
        except opreg.OpregError as error:
            messages = [str(error)]
        else:
            print_text(f"wrote {format_count(case_count, 'case')} to {path}")
            messages = [f"{path}: {gap.title}: {gap.message}" for gap in gaps]
        for message in messages:
            print_text(message, err=True)
            is_incomplete = True
    exit_if(is_incomplete)
