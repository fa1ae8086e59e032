"""The options and the output that `opreg conform`, `opreg bundle` and `opreg compare` share."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

import opreg
from opreg.define.loader import DefinitionLoader
from opreg.model.workload import Workload
from opreg.runtime.operator import Operator
from opreg.support.messages import format_unknown_name
from opreg_codegen.cli.loading import (
    add_path_options,
    exit_if,
    exit_on_errors,
    has_name,
    op_option,
    select_operators,
    select_specs,
)
from opreg_codegen.cli.terminal import print_text
from opreg_codegen.report_files import check_report_path, save_report

if TYPE_CHECKING:
    from opreg.testing import Report
    from opreg.testing.comparison import Profile

_DIM_SIZES = re.compile(r"\s*(?P<name>[^=\s]+)\s*=(?P<sizes>\s*\d{1,18}\s*(,\s*\d{1,18}\s*)*)")


def add_case_options[Command: Callable[..., object]](command: Command) -> Command:
    """Add the parameters that select ops and cases."""
    for option in (
        click.option(
            "--exclude-scenario",
            "excluded_scenarios",
            metavar="NAME",
            multiple=True,
            help="Omit the cases of this scenario. Can be repeated.",
        ),
        click.option(
            "--workloads",
            "workload_paths",
            metavar="FILE",
            multiple=True,
            help="Also cover the calls in this file. Can be repeated.",
        ),
        click.option(
            "--dim",
            "dims",
            metavar="NAME=SIZE,...",
            multiple=True,
            callback=_parse_dims,
            help="Also cover these sizes of a dim. Can be repeated.",
        ),
        click.option(
            "--level",
            type=click.Choice(["quick", "standard", "exhaustive"]),
            default="standard",
            help="quick: small cases only; exhaustive: also 2^31 elements, more seeds [standard].",
        ),
        click.option("--target", metavar="CHIP", help="Make only cases that this chip supports."),
        click.option(
            "--seed", default=0, type=click.IntRange(0), help="The seed of the cases [0]."
        ),
        click.option(
            "--exclude-op",
            "excluded_op_names",
            metavar="NAME",
            multiple=True,
            help="Skip this op. Can be repeated.",
        ),
        op_option,
        click.argument("paths", metavar="PATH...", nargs=-1, required=True),
    ):
        command = option(command)
    return add_path_options(command)


def _parse_dims(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> dict[str, list[int]]:
    dims: dict[str, list[int]] = {}
    for text in texts:
        if not (match := _DIM_SIZES.fullmatch(text)):
            raise click.BadParameter(f"expected NAME=SIZE,..., such as H=4096,7168; got {text!r}")
        sizes = match["sizes"].split(",")
        if any(re.fullmatch(r"0\d+", size.strip()) for size in sizes):
            raise click.BadParameter(f"a comma separates sizes, not thousands; got {text!r}")
        dims.setdefault(match["name"], []).extend(map(int, sizes))
    return dims


def read_workload_files(paths: Sequence[str], loader: DefinitionLoader) -> list[Workload]:
    """Read the files of --workloads, and warn of each op in them that `loader` lacks."""
    if not paths:
        return []
    from opreg.workloads import read_workloads  # Deferred for the start-up time of other commands.
    from opreg.workloads.binding import is_workload_of

    with warnings.catch_warnings(record=True, action="always") as caught:
        workloads = [item for path in dict.fromkeys(paths) for item in read_workloads(path)]
    for warning in caught:
        print_text(warning.message, err=True)
    first_workloads = {workload.op: workload for workload in reversed(workloads)}
    unknown = [
        workload
        for workload in reversed(first_workloads.values())
        if not any(is_workload_of(workload, spec) for spec in loader.specs)
    ]
    for workload in unknown:
        reason = format_unknown_name("op", workload.op, [op.qualified_name for op in loader.specs])
        print_text(f"{workload.location}: warning: its workloads are omitted: {reason}", err=True)
    if len(unknown) == len(first_workloads):
        exit_on_errors(loader)
        raise click.UsageError(f"--workloads: no workload in {', '.join(paths)} is for these ops")
    return workloads


def add_report_options[Command: Callable[..., object]](command: Command) -> Command:
    """Add the parameters `profiles`, `junit` and `html`."""
    for option in (
        click.option(
            "--html", metavar="FILE", help="Write a report with matrices and error plots."
        ),
        click.option("--junit", metavar="FILE", help="Write JUnit XML."),
        click.option(
            "--profile",
            "profiles",
            metavar="[OUTPUT=]PROFILE",
            multiple=True,
            help="A profile, such as torch, onnx or cann_mixed, or RTOL,ATOL. Can be repeated.",
        ),
    ):
        command = option(command)
    return command


def select_tested_operators(
    loader: DefinitionLoader, op_names: Sequence[str], excluded_op_names: Sequence[str]
) -> list[Operator[Any]]:
    """Apply --op and --exclude-op, and fail if no op remains."""
    select_specs(loader, excluded_op_names)  # Rejects an unknown name.
    operators = select_operators(loader, op_names)
    operators = [op for op in operators if not has_name(op.spec, *excluded_op_names)]
    if not operators:
        exit_on_errors(loader)
        raise click.UsageError("no op is selected")
    return operators


def parse_profiles(arguments: Sequence[str]) -> tuple["Profile", dict[str, "Profile"]]:
    """Return the profile for all outputs, and the overrides by output name."""
    profiles: dict[str, Profile] = {}
    for output, _, text in (argument.rpartition("=") for argument in arguments):
        try:
            profiles[output] = (
                opreg.testing.Tolerance(*map(float, text.split(",", 1))) if "," in text else text
            )
        except ValueError:
            raise click.BadParameter(f"{text!r} is not RTOL,ATOL", param_hint="--profile") from None
    return profiles.pop("", "default"), profiles


def check_report_paths(junit: str | None, html: str | None) -> None:
    """Reject unusable report paths before any case runs."""
    if junit and html and os.path.realpath(junit) == os.path.realpath(html):
        raise click.UsageError(f"--junit and --html must differ, but both are {html!r}")
    for path in (junit, html):
        if path is not None:
            check_report_path(path)


def emit_reports(reports: Sequence["Report"], junit: str | None, html: str | None) -> None:
    """Print and save the reports, and exit with status 1 unless all are ok."""
    for report in reports:
        print_text(report)
    for path, render in ((junit, opreg.testing.to_junit), (html, opreg.testing.to_html)):
        if path is not None:
            save_report(path, render(reports))
    exit_if(not all(report.ok for report in reports))
