"""`opreg diff`."""

# Only op directories need these (PEP 810; Python 3.12 imports them eagerly).
__lazy_modules__ = ["opreg_codegen.diff.op_directories"]

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import click

from opreg.define.loader import DefinitionLoader
from opreg.define.source_formats import get_source
from opreg.model.spec import OpSpec
from opreg.support.errors import OpregError, Problem
from opreg.support.messages import format_count, format_unknown_name
from opreg_codegen.cli.loading import (
    add_path_options,
    exit_if,
    json_option,
    op_option,
    print_diagnostics,
    print_omissions,
    read_paths,
)
from opreg_codegen.cli.terminal import print_text, track_progress
from opreg_codegen.diff.baseline import Baseline, Finding
from opreg_codegen.diff.contracts import compare_specs
from opreg_codegen.diff.dialects import compare_dialects, pair_dialects
from opreg_codegen.diff.difference import Difference
from opreg_codegen.diff.doc_dtypes import compare_doc_dtypes, find_misspelled_dtypes
from opreg_codegen.diff.op_directories import (
    compare_directory_files,
    compare_native_rules,
    has_files_to_compare,
    run_goldens,
)
from opreg_codegen.diff.pairing import Pair, pair_between_sides, pair_within_tree
from opreg_codegen.ge.op_directory.layout import find_op_directory
from opreg_codegen.ge.op_directory.merging import OpParts, group_parts
from opreg_codegen.saving import check_is_generated, read_header, save_generated_files


@dataclass
class _DiffResult:
    differences: list[Difference]
    pair_count: int
    notes: list[str]
    """Further parts of the summary line."""
    are_versions: bool = False
    pairs: list[Pair] = field(default_factory=list)


@click.command("diff")
@click.argument("left", metavar="A")
@click.argument("right", metavar="[B]", required=False)
@op_option
@click.option("--breaking", is_flag=True, help="Only the changes from A to B that break callers.")
@click.option(
    "--baseline",
    "baseline_path",
    metavar="FILE",
    type=click.Path(dir_okay=False),
    help="Omit the findings that this file has accepted.",
)
@click.option("--accept", is_flag=True, help="Write the current findings to the baseline.")
@click.option(
    "--run-goldens",
    "runs_goldens",
    is_flag=True,
    help="Also run each golden on a few of its table rows. This executes the tree's Python code.",
)
@click.option("--html", metavar="FILE", help="Write a page of a tree's coverage and findings.")
@json_option
@add_path_options
def diff_definitions(
    left: str,
    right: str | None,
    op_names: list[str],
    breaking: bool,
    baseline_path: str | None,
    accept: bool,
    runs_goldens: bool,
    html: str | None,
    as_json: bool,
    exclude: list[str],
    dialect: str | None,
) -> None:
    """Show where two definitions of the same ops disagree.

    With one directory, each op's header is compared with the other definitions in its op
    directory, and its case tables and *_binary.json files with its OpDef and InferShape. What a
    format cannot state is no difference.

    \b
    opreg diff ops-nn/ --baseline drift.json
    opreg diff scatter_proto.h scatter_def.cpp
    opreg diff v1/ops.yaml v2/ops.yaml --breaking
    """
    if accept and (not baseline_path or op_names):
        raise click.UsageError("--accept needs --baseline FILE, and covers every op")
    if breaking and right is None:
        raise click.UsageError("--breaking needs two versions: opreg diff OLD NEW --breaking")
    if right is not None and (runs_goldens or html):
        raise click.UsageError("--run-goldens and --html take one tree or op directory")
    if baseline_path and accept:
        _check_baseline_path(baseline_path)
    if html:
        check_is_generated(html)
    baseline = Baseline(baseline_path) if baseline_path else None
    accepted = baseline.read_entries() if baseline and not accept else set()
    paths = [left] if right is None else [left, right]
    loaders = [read_paths([path], exclude, dialect, keeps_parts=True) for path in paths]
    sides = _select_sides(loaders, op_names)
    errors = [error for loader in loaders for error in loader.errors]
    errors = [error for error in errors if not op_names or error.op in (None, *op_names)]
    if right is None:
        result = _compare_within(sides[0], op_names, errors)
    else:
        result = _compare_between(paths, loaders, sides, op_names, errors)
    directories = _compare_op_directories(paths, sides, result, runs_goldens)
    for loader in loaders:
        print_omissions(loader)
    findings: list[Finding] = [*errors]
    findings += [item for item in result.differences if item.breaking or not breaking]
    notes = [f"{format_count(result.pair_count, 'pair')} of definitions compared", *result.notes]
    if baseline:
        findings = _apply_baseline(baseline, findings, accepted, accept, notes)
    if html:
        from opreg_codegen.diff.html_page import render_page  # Deferred for start-up.

        save_generated_files({html: render_page(left, directories, findings)})
    _print_findings(findings, notes, as_json, mark_breaking=result.are_versions or breaking)
    exit_if(findings)
    if not (
        result.pair_count or result.are_versions or any(map(has_files_to_compare, directories))
    ):
        raise OpregError(f"{left}: nothing was compared, as no op has two definitions in it")


def _compare_op_directories(
    paths: Sequence[str], sides: Sequence[list[OpSpec]], result: _DiffResult, runs_goldens: bool
) -> list[OpParts]:
    """Add the findings about the other files of op directories to `result`, and return those."""
    directories = [
        parts
        for path, side in zip(paths, sides, strict=True)
        if os.path.isdir(path)
        for parts in group_parts(side, path)
    ]
    if directories:
        result.differences += compare_native_rules(result.pairs, directories)
    if len(paths) == 1:
        groups = compare_directory_files(directories)
        for _, group in zip(track_progress(directories, "Comparing"), groups, strict=True):
            result.differences += group
    if runs_goldens:
        verdicts = Counter[str]()
        result.differences += run_goldens(directories, verdicts)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        result.notes.append(f"goldens with a table: {counts or 'none'}")
    return directories


def _check_baseline_path(path: str) -> None:
    check_is_generated(path)
    if (header := read_header(path)) is not None and b'"accepted"' not in header:
        raise OpregError(f"{path}: this file is not a baseline, and will not be replaced")


def _select_sides(
    loaders: Sequence[DefinitionLoader], op_names: Sequence[str]
) -> list[list[OpSpec]]:
    known = [spec.name for loader in loaders for spec in loader.specs]
    known += [error.op for loader in loaders for error in loader.errors if error.op]
    for name in op_names:
        if name not in known:
            raise click.UsageError(format_unknown_name("op", name, dict.fromkeys(known)))
    return [
        [spec for spec in loader.specs if not op_names or spec.name in op_names]
        for loader in loaders
    ]


def _compare_within(
    specs: Sequence[OpSpec], op_names: Sequence[str], errors: Sequence[Problem]
) -> _DiffResult:
    pairs = list(pair_within_tree(specs))
    in_directories = {spec.name for spec in specs if find_op_directory(spec.location.file)}
    _check_all_paired([name for name in op_names if name not in in_directories], pairs, errors)
    differences = [difference for pair in pairs for difference in compare_specs(*pair)]
    differences += [difference for spec in specs for difference in find_misspelled_dtypes(spec)]
    paired = {id(spec) for pair in pairs for spec in pair}
    count = sum(get_source(spec).is_implementation and id(spec) not in paired for spec in specs)
    notes = [f"{count} with no header in their op directory"] if count else []
    return _DiffResult(differences, len(pairs), notes, pairs=pairs)


def _compare_between(
    paths: Sequence[str],
    loaders: Sequence[DefinitionLoader],
    sides: Sequence[list[OpSpec]],
    op_names: Sequence[str],
    errors: Sequence[Problem],
) -> _DiffResult:
    are_versions = _are_versions(paths, loaders)
    pairs = list(pair_between_sides(*sides))
    dialect_pairs = [] if op_names else pair_dialects(*(loader.dialects for loader in loaders))
    if not (pairs or dialect_pairs or are_versions):
        print_diagnostics(errors)
        raise OpregError(f"{paths[0]} and {paths[1]} have no op or declaration of the same name")
    differences = [difference for pair in pairs for difference in compare_specs(*pair)]
    differences += [difference for pair in dialect_pairs for difference in compare_dialects(*pair)]
    if are_versions:
        differences += _find_missing_ops(paths, sides, {error.op for error in errors})
    else:
        _check_all_paired(op_names, pairs, errors)
    differences += compare_doc_dtypes(pairs, are_versions)
    return _DiffResult(differences, len(pairs) + len(dialect_pairs), [], are_versions, pairs)


def _check_all_paired(
    op_names: Sequence[str], pairs: Sequence[Pair], errors: Sequence[Problem]
) -> None:
    """Raise OpregError if an op that --op names has neither a pair nor a read error."""
    handled = {spec.name for pair in pairs for spec in pair} | {error.op for error in errors}
    for name in op_names:
        if name not in handled:
            print_diagnostics(errors)
            raise OpregError(f"op {name!r} has no second definition to compare with")


def _are_versions(paths: Sequence[str], loaders: Sequence[DefinitionLoader]) -> bool:
    """Return whether both sides have the same formats and dialects, so a missing op is a change."""
    if not all(map(os.path.exists, paths)):
        return False
    old, new = (
        {(get_source(spec).name, spec.dialect) for spec in loader.specs}
        or {(get_source(dialect).name, dialect.name) for dialect in loader.dialects.values()}
        for loader in loaders
    )
    return old == new and os.path.isdir(paths[0]) == os.path.isdir(paths[1])


def _find_missing_ops(
    paths: Sequence[str], sides: Sequence[list[OpSpec]], unread_names: set[str | None]
) -> Iterator[Difference]:
    old, new = ({spec.name: spec for spec in side} for side in sides)
    for name, spec in (old | new).items():
        if name not in unread_names and (name in old) != (name in new):
            is_removed = name in old
            left, right = (name, None) if is_removed else (None, name)
            message = f"the op is missing from {paths[is_removed]}"
            yield Difference(
                name, "op_missing", "", "", left, right, message, spec.location, None, is_removed
            )


def _apply_baseline(
    baseline: Baseline, findings: list[Finding], accepted: set[str], accept: bool, notes: list[str]
) -> list[Finding]:
    """Return the findings that are not accepted, and append the counts to `notes`."""
    if newer_count := sum(map(baseline.predates, findings)):
        notes.append(f"{newer_count} of kinds newer than the baseline omitted, until --accept")
        findings = [finding for finding in findings if not baseline.predates(finding)]
    entries = list(map(baseline.format_entry, findings))
    if accept:
        baseline.write_entries(entries)
        accepted = set(entries)
    new = [item for item, entry in zip(findings, entries, strict=True) if entry not in accepted]
    notes.append(f"{len(findings) - len(new)} accepted")
    if resolved_count := len(accepted.difference(entries)):
        notes.append(f"{resolved_count} in the baseline no longer found")
    return new


def _print_findings(
    findings: list[Finding], notes: list[str], as_json: bool, mark_breaking: bool
) -> None:
    errors = [finding for finding in findings if isinstance(finding, Problem)]
    differences = [finding for finding in findings if isinstance(finding, Difference)]
    print_diagnostics(errors)
    if as_json:
        unread = [
            {
                "op": error.op,
                "file": error.location.file,
                "line": error.location.line,
                "message": error.message,
            }
            for error in errors
        ]
        document = {"differences": [item.to_json() for item in differences], "unread": unread}
        print_text(json.dumps(document, indent=2))
        return
    lines = [
        f"{item} (breaks callers)" if mark_breaking and item.breaking else str(item)
        for item in differences
    ]
    op_count = len({item.op for item in differences})
    summary = f"{format_count(len(differences), 'difference')} in {format_count(op_count, 'op')}"
    if mark_breaking:
        summary += f", {sum(item.breaking for item in differences)} breaking"
    parts = [summary if differences else "no differences", *notes]
    parts += [f"{format_count(len(errors), 'error')} in reading"] * bool(errors)
    print_text("\n".join([*lines, "; ".join(parts)]))
