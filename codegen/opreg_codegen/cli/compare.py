"""`opreg compare`."""

import click

import opreg
from opreg_codegen.cli.reporting import (
    add_report_options,
    check_report_paths,
    emit_reports,
    parse_profiles,
)


@click.command("compare")
@click.argument("bundles", metavar="BUNDLE...", nargs=-1, required=True)
@add_report_options
def compare_bundles(
    bundles: list[str], profiles: list[str], junit: str | None, html: str | None
) -> None:
    """Compare the outputs that a device has added to bundles with their goldens.

    It fails if an output is wrong or missing.
    """
    check_report_paths(junit, html)
    profile, overrides = parse_profiles(profiles)
    reports = [
        opreg.testing.compare_bundle(bundle, profile=profile, outputs=overrides)
        for bundle in bundles
    ]
    emit_reports(reports, junit, html)
