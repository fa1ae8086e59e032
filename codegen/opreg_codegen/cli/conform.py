"""`opreg conform`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

import opreg
from opreg.support.errors import Problem
from opreg_codegen.cli.definition_source import DefinitionSource
from opreg_codegen.cli.loading import print_diagnostics, read_paths
from opreg_codegen.cli.reporting import (
    add_case_options,
    add_report_options,
    check_report_paths,
    emit_reports,
    parse_profiles,
    read_workload_files,
    select_tested_operators,
)
from opreg_codegen.cli.terminal import show_task_progress

if TYPE_CHECKING:
    from opreg.testing import Report


@click.command("conform")
@add_case_options
@click.option("--backend", metavar="NAME", help="Test this backend's kernels.")
@click.option("--kernel", metavar="MODULE:FUNCTION", help="Test this function.")
@click.option("--arrays", metavar="BACKEND", help="Give the kernel this backend's arrays.")
@click.option("--device", metavar="DEVICE", help="Put the arrays on this device, such as cuda:1.")
@click.option("--contiguous", is_flag=True, help="The kernel needs contiguous inputs.")
@click.option(
    "--alignment", metavar="BYTES", type=click.IntRange(1), help="The kernel needs aligned inputs."
)
@click.option(
    "--gradients/--no-gradients",
    default=None,
    help="Whether to check gradients [if the op declares a backward].",
)
@click.option("--checks-calls", is_flag=True, help="Send invalid calls straight to --kernel.")
@click.option(
    "--isolate/--no-isolate", default=True, help="Whether kernels run in a worker process [yes]."
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    help="The time limit of each case in the worker [60].",
)
@click.option(
    "-j", "--jobs", default=1, type=click.IntRange(1), help="How many ops run in parallel [1]."
)
@click.option("--max-failures", type=click.IntRange(1), help="Stop an op after this many failures.")
@click.option("--case", type=click.IntRange(0), help="Run only the case of this number.")
@click.option(
    "--repeatable/--no-repeatable", default=True, help="Whether two runs must agree bit for bit."
)
@click.option("--ranks", default=4, type=click.IntRange(1), help="For collectives: how many [4].")
@click.option(
    "--groups", type=click.IntRange(1), help="How many groups they form [2, if each has several]."
)
@click.option(
    "--engine",
    default="threads",
    type=click.Choice(["threads", "mpi", "torch"]),
    help="Where their kernels run [threads].",
)
@add_report_options
def run_conformance(
    paths: list[str],
    op_names: list[str],
    excluded_op_names: list[str],
    exclude: list[str],
    dialect: str | None,
    backend: str | None,
    kernel: str | None,
    workload_paths: list[str],
    excluded_scenarios: list[str],
    jobs: int,
    profiles: list[str],
    junit: str | None,
    html: str | None,
    **options: Any,
) -> None:
    """Test kernels against the contract and the reference, on cases made from the definition.

    It fails if a case fails, or if an op or a part of its contract was not tested.

    \b
    opreg conform relax --backend torch --jobs 4 --html report.html
    opreg conform ops.yaml --op SwiGlu --kernel my_kernels:swi_glu --dim H=4096,7168
    opreg conform ccl.allreduce --kernel my_kernels:ring --ranks 3 --engine mpi
    """
    # Deferred, as these double the start-up time of other commands.
    from opreg.testing.options import ConformOptions
    from opreg.testing.parallel import run_tasks
    from opreg.testing.task import ConformTask, KernelPath, distribute_dims

    if (backend is None) == (kernel is None) or not (backend or kernel):
        raise click.UsageError("give either --backend or --kernel")
    if not options["isolate"] and (jobs > 1 or options["timeout"]):
        raise click.UsageError("--jobs and --timeout need worker processes; omit --no-isolate")
    check_report_paths(junit, html)
    options["profile"], options["outputs"] = parse_profiles(profiles)
    loader = read_paths(paths, exclude, dialect)
    print_diagnostics(loader.errors)
    operators = select_tested_operators(loader, op_names, excluded_op_names)
    workloads = read_workload_files(workload_paths, loader)
    shared = ConformOptions(
        workloads=tuple(workloads), exclude=tuple(excluded_scenarios), **options
    )
    source = DefinitionSource.from_context(click.get_current_context())
    dims = distribute_dims(shared.dims, operators, shared.target)
    tasks = [
        ConformTask(
            operator,
            backend or KernelPath(kernel or ""),
            replace(shared, dims=op_dims),
            source.format_arguments(operator.spec),
            source.make_reloader(operator.spec),
        )
        for operator, op_dims in zip(operators, dims, strict=True)
    ]
    with show_task_progress(
        [operator.spec.qualified_name for operator in operators]
    ) as on_progress:
        reports = run_tasks(tasks, jobs, on_progress)
    reports += [_make_unread_report(error, tasks[0].label, shared.seed) for error in loader.errors]
    emit_reports(reports, junit, html)


def _make_unread_report(error: Problem, backend: str, seed: int) -> "Report":
    """Represent a definition that could not be read, so that report files are not ok either."""
    gap = opreg.testing.Outcome.make_gap("every case", f"cannot read it: {error.message}")
    return opreg.testing.Report(error.op or str(error.location), backend, seed, [gap])
