"""Print which bugs of examples/kernel_bugs each way of testing a kernel finds.

It compares `opreg.testing.conform` under default settings with `torch.library.opcheck` and
`torch.testing.assert_close`. With --false-alarms it runs `conform` on the correct kernels instead.
"""

import concurrent.futures
import functools
import multiprocessing
import sys
from typing import NamedTuple

import click
import torch

from kernel_bugs import SUBJECTS
from kernel_bugs.peers import SampleCall, is_found_by
from kernel_bugs.records import GROUPS
from kernel_bugs.torch_ops import TORCH_KERNELS
from opreg.testing import conform

CORRECT_KERNELS = {
    **{name: (s.op, s.make_kernel(), s.arrays) for name, s in SUBJECTS.items()},
    **{f"torch's {name}": (op, kernel, "torch") for name, (op, kernel) in TORCH_KERNELS.items()},
}


class Detections(NamedTuple):
    """Whether each method finds one bug. `conform` must find it at every seed."""

    conform: bool
    opcheck: bool
    assert_close: bool


def run_correct_kernel(name, seed):
    op, kernel, arrays = CORRECT_KERNELS[name]
    return conform(op, kernel, arrays=arrays, seed=seed)


@functools.cache
def find_false_alarms(op_name, seed):
    return {failure.number for failure in run_correct_kernel(op_name, seed).failures}


def is_found_by_conform(op_name, bug, seed):
    """Return whether the kernel with `bug` fails a case that the correct kernel passes."""
    subject, false_alarms = SUBJECTS[op_name], find_false_alarms(op_name, seed)
    kernel, max_failures = subject.make_kernel(bug.name), len(false_alarms) + 1
    report = conform(
        subject.op, kernel, arrays=subject.arrays, seed=seed, max_failures=max_failures
    )
    return any(failure.number not in false_alarms for failure in report.failures)


def detect_bug(op_name, bug, seeds):
    return Detections(
        all(is_found_by_conform(op_name, bug, seed) for seed in seeds),
        is_found_by(SampleCall.run_opcheck, SUBJECTS[op_name], bug.name),
        is_found_by(SampleCall.run_assert_close, SUBJECTS[op_name], bug.name),
    )


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_detections(map_tasks, bugs, seeds):
    """Print a row for each pair of op name and bug in `bugs`, and then totals for each group."""
    print_row("Op", "Bug", "Kind", "Report", *Detections._fields)
    print_row(*["---"] * 7)
    groups = {group: [] for group in [*GROUPS, "all"]}
    results = map_tasks(functools.partial(detect_bug, seeds=seeds), *zip(*bugs, strict=True))
    for (op_name, bug), detections in zip(bugs, results, strict=True):
        cells = ("found" if is_found else "missed" for is_found in detections)
        print_row(op_name, bug.name, bug.kind, bug.report or "", *cells)
        groups[bug.group].append(detections)
        groups["all"].append(detections)
    print()
    print_row("Group", "Bugs", *Detections._fields)
    print_row(*["---"] * 5)
    for group, rows in groups.items():
        if rows:
            print_row(group, len(rows), *map(sum, zip(*rows, strict=True)))


def print_false_alarms(map_tasks, names, seeds):
    """Print each report on a correct kernel that is not ok, and return their count."""
    runs = [(name, seed) for name in names for seed in seeds]
    reports = map_tasks(run_correct_kernel, *zip(*runs, strict=True))
    alarm_count = 0
    for (name, seed), report in zip(runs, reports, strict=True):
        print(f"{name}, seed {seed}: {'ok' if report.ok else report}", flush=True)
        alarm_count += not report.ok
    print(f"{alarm_count} of {len(runs)} runs on {len(names)} correct kernels were not ok")
    return alarm_count


@click.command(help=__doc__)
@click.option("--match", default="", help="Run only ops or bugs whose name contains this text.")
@click.option("--group", type=click.Choice(GROUPS), help="Run only the bugs of this group.")
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=1, help="How many seeds.")
@click.option("--false-alarms", is_flag=True, help="Test the correct kernels, and torch's own.")
@click.option("--jobs", "job_count", type=click.IntRange(1), default=1, help="How many processes.")
def main(match, group, seed_count, false_alarms, job_count):
    if false_alarms:
        selected = [name for name in CORRECT_KERNELS if match in name]
    else:
        selected = [
            (name, bug)
            for name, subject in SUBJECTS.items()
            for bug in subject.bugs
            if match in f"{name} {bug.name}" and group in (None, bug.group)
        ]
    if not selected:
        raise click.UsageError(f"nothing matches --match={match!r} and --group={group}")
    print_results = print_false_alarms if false_alarms else print_detections
    with concurrent.futures.ProcessPoolExecutor(
        job_count, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        alarm_count = print_results(pool.map if job_count > 1 else map, selected, range(seed_count))
    sys.exit(bool(alarm_count))


if __name__ == "__main__":
    main()
