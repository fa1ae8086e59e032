import threading

import numpy as np
import pytest

import opreg
from support import define_op, expect_error


def gather_payloads(group="world", call="gather_payloads", payload=0):
    return opreg.communicator().all_gather(np.array([payload]), group, call=call).tolist()


def test_results_are_ordered_by_rank_over_many_collectives():
    def run_rank(rank):
        return [gather_payloads(payload=rank * step) for step in range(50)]

    assert opreg.spawn(run_rank, 8) == [[[r * step for r in range(8)] for step in range(50)]] * 8


def test_groups():
    named = {"pairs": [[2, 0], [1, 3]]}
    results = opreg.spawn(lambda rank: gather_payloads("pairs", payload=rank), 4, groups=named)
    assert results == [[2, 0], [1, 3], [2, 0], [1, 3]]
    results = opreg.spawn(lambda rank: gather_payloads("group", payload=rank), 4, groups=2)
    assert results == [[0, 1], [0, 1], [2, 3], [2, 3]]
    with expect_error(opreg.CommError, "rank 2 is not in group 'ep'"):
        opreg.spawn(lambda rank: gather_payloads("ep"), 3, groups={"ep": [0, 1]})
    with expect_error(opreg.CommError, "unknown group 'wrold'; did you mean 'world'?"):
        opreg.spawn(lambda rank: gather_payloads("wrold"), 1)


def test_numpy_integers_are_valid_sizes_and_ranks():
    grid = np.arange(4).reshape(2, 2)
    for groups in (np.int64(2), {"group": grid}, {"group": list(grid)}):
        results = opreg.spawn(
            lambda r: gather_payloads("group", payload=r), np.prod(grid.shape), groups=groups
        )
        assert results == [[0, 1], [0, 1], [2, 3], [2, 3]]
    root = np.array(1)  # As the shard dialect's queries give it.
    results = opreg.spawn(lambda rank: opreg.communicator().broadcast(np.array(rank), root=root), 2)
    assert results == [1, 1]


def test_async_function_is_rejected():
    async def run_rank(rank):
        return rank

    with expect_error(opreg.CommError, "the function cannot be async"):
        opreg.spawn(run_rank, 2)


@pytest.mark.parametrize(
    ("run_faulty_rank", "message"),
    [
        (lambda: 1 / 0, "rank 2 raised ZeroDivisionError"),
        (lambda: None, "rank 2 ended without calling all_gather"),
        (lambda: gather_payloads(call="other"), "for other, but ranks 0 and 1"),
        (lambda: gather_payloads("ends"), "each waits for the other"),
    ],
)
def test_failure_interrupts_peers_and_names_rank(run_faulty_rank, message):
    peer_errors = []

    def run_rank(rank):
        if rank == 2:
            return run_faulty_rank()
        try:
            gather_payloads()
        except opreg.CommError as error:
            peer_errors.append(str(error))
            raise

    with expect_error(opreg.CommError, message):
        opreg.spawn(run_rank, 3, groups={"ends": [0, 2]})
    assert len(peer_errors) == 2
    assert all(message in text and " 2 " in text for text in peer_errors)


def test_failure_to_start_a_thread_raises_and_runs_no_rank(monkeypatch):
    threads, ranks, start = [], [], threading.Thread.start

    def start_at_most_two(thread):
        if len(threads) == 2:
            raise RuntimeError("can't start new thread")
        threads.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_at_most_two)
    with expect_error(opreg.CommError, "cannot start 3 ranks", "can't start new thread"):
        opreg.spawn(ranks.append, 3)
    for thread in threads:
        thread.join()
    assert ranks == []


def test_thread_ranks_inherit_the_backend_scope():
    op = define_op("inputs: {x: int64}\noutputs: {y: int64}", np.negative)
    op.kernel("scoped")(lambda x: x + 100)
    with opreg.backend("scoped"):
        assert opreg.spawn(lambda rank: op(np.array([rank])).item(), 2) == [100, 101]


def test_rank_exception_is_chained_as_cause():
    with pytest.raises(opreg.CommError) as error:
        opreg.spawn(lambda rank: {}[rank], 1)
    assert isinstance(error.value.__cause__, KeyError)


def test_blocked_rank_does_not_block_spawn():
    release = threading.Event()
    with expect_error(opreg.CommError, "rank 1 did not call all_gather", "within 0.1 s"):
        opreg.spawn(lambda rank: release.wait() if rank else gather_payloads(), 2, timeout=0.1)
    release.set()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world_size": 0}, "world_size must be 1 to"),
        ({"groups": 3}, "4 ranks do not form 3 equal groups"),
        ({"groups": {"a": [0, 0]}}, "distinct ranks from 0 to 3"),
        ({"groups": {"a": [4]}}, "distinct ranks from 0 to 3"),
        ({"groups": {"world": [0]}}, "cannot be called 'world'"),
        ({"timeout": 0}, "must be a positive number"),
        ({"engine": "thread"}, "did you mean 'threads'?"),
    ],
)
def test_bad_arguments(arguments, message):
    with expect_error(opreg.CommError, message):
        opreg.spawn(print, **{"world_size": 4, **arguments})
