"""The engine-independent parts of a job: its groups, running a rank, and collecting results."""

from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

import numpy as np

from opreg.comm.channel import Ranks
from opreg.comm.communicator import (
    EQUAL_GROUPS,
    WORLD,
    Communicator,
    GroupTable,
    current_communicator,
)
from opreg.comm.rendezvous import RendezvousChannel
from opreg.support.errors import CommError
from opreg.support.messages import truncate_repr

DEFAULT_TIMEOUT = 600.0

FAILURE_GRACE_SECONDS = 1.0
"""The time that the other ranks have to return after one has raised."""


class Job(NamedTuple):
    """The validated arguments of `spawn`."""

    function: Callable[[int], object]
    world_size: int
    groups: GroupTable
    timeout: float


class RankReport(NamedTuple):
    """How one rank ended."""

    rank: int
    result: object = None
    error: BaseException | None = None
    failure: str | None = None
    """The reason why the job has failed, if the rank knew it."""


def convert_numpy_values(value: object) -> object:
    """Replace NumPy scalars and arrays, also inside lists and tuples, with numbers and lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(convert_numpy_values, value)) if isinstance(value, list | tuple) else value


def make_group_table(groups: object, world_size: int) -> dict[str, tuple[Ranks, ...]]:
    """Validate the `groups` argument of `spawn`, and return all groups by name."""
    groups, world = convert_numpy_values(groups), tuple(range(world_size))
    table: dict[str, tuple[Ranks, ...]] = {WORLD: (world,), EQUAL_GROUPS: (world,)}
    if type(groups) is int:
        if groups < 1 or world_size % groups:
            raise CommError(f"spawn: {world_size} ranks do not form {groups} equal groups")
        size = world_size // groups
        return table | {EQUAL_GROUPS: tuple(world[start : start + size] for start in world[::size])}
    if not isinstance(groups, Mapping):
        raise CommError(
            f"spawn: groups must be a number or map names to ranks, got {truncate_repr(groups)}"
        )
    for name, value in groups.items():
        if name == WORLD or not isinstance(name, str):
            raise CommError(f"spawn: a group cannot be called {truncate_repr(name)}")
        table[name] = _parse_groups(name, convert_numpy_values(value), world_size)
    return table


def _parse_groups(name: str, value: object, world_size: int) -> tuple[Ranks, ...]:
    """Convert a list of ranks, or a list of disjoint lists, to the groups called `name`."""
    items = value if isinstance(value, Sequence) else ()
    groups = items if all(isinstance(item, Sequence) for item in items) else [items]
    ranks = [rank for group in groups for rank in group]
    are_in_range = all(type(rank) is int and 0 <= rank < world_size for rank in ranks)
    if not ranks or not are_in_range or len(set(ranks)) < len(ranks):
        raise CommError(
            f"spawn: group {name!r} must list distinct ranks from 0 to {world_size - 1}, "
            f"got {truncate_repr(value)}"
        )
    return tuple(map(tuple, groups))


def run_rank(job: Job, channel: RendezvousChannel) -> RankReport:
    """Call the job's function as the rank of `channel`. An exception fails the job."""
    token = current_communicator.set(Communicator(channel, job.groups))
    try:
        return RankReport(channel.rank, job.function(channel.rank), None, channel.failure)
    except BaseException as error:
        channel.report_error(error)
        return RankReport(channel.rank, None, error, channel.failure)
    finally:
        current_communicator.reset(token)


def collect_results(job: Job, queue: SimpleQueue[RankReport]) -> list[object]:
    """Wait for the results by rank, or raise CommError. After a failure the wait is bounded."""
    reports: dict[int, RankReport] = {}
    deadline = None
    while len(reports) < job.world_size:
        try:
            report = queue.get(timeout=deadline and max(deadline - monotonic(), 0))
        except Empty:
            break
        reports.setdefault(report.rank, report)
        if report.failure is not None:
            # If this rank caught the error, the others may catch it at their next collective.
            wait_time = FAILURE_GRACE_SECONDS + (job.timeout if report.error is None else 0)
            limit = monotonic() + wait_time
            deadline = min(deadline or limit, limit)
    failed = [report for report in reports.values() if report.failure is not None]
    raised = [report for report in failed if report.error is not None]
    if raised or len(reports) < job.world_size:
        # A CommError is usually the consequence of another rank's exception.
        cause = min(raised or failed, key=lambda report: isinstance(report.error, CommError))
        raise CommError(cause.failure) from cause.error
    return [reports[rank].result for rank in range(job.world_size)]
