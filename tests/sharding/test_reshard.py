"""Resharding, by direct exchange and as collectives in a graph."""

from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opreg
from opreg.sharding import Sharding, partition, reshard
from shardings import (
    assert_arrays_equal,
    compute_expected_shards,
    draw_shardings,
    get_collective_names,
    grids,
    make_arange,
)
from support import T, expect_call_error, expect_error


def make_reshard_program(array, source, target):
    return partition(opreg.trace(lambda x: x, array), inputs=[source], outputs=[target])


def check_reshard(array, source, target, traced_type=None):
    program, shards = (
        make_reshard_program(traced_type or array, source, target),
        compute_expected_shards(array, source),
    )

    def run_rank(rank):
        x = shards[rank]
        return program(x), reshard(x, source, target), reshard(x, source, target, shape=array.shape)

    for results in zip(*opreg.spawn(run_rank, len(shards)), strict=True):
        assert_arrays_equal(results, compute_expected_shards(array, target))
    return program


@settings(max_examples=150)
@given(st.data(), grids, st.lists(st.sampled_from([8, 4, 12, 5, 7, 3, 1, 0]), max_size=3))
def test_any_sharding_to_any_other(data, grid, shape):
    check_reshard(
        make_arange(*shape),
        data.draw(draw_shardings(grid, shape)),
        data.draw(draw_shardings(grid, shape)),
    )


@settings(max_examples=40)
@given(st.data(), grids, st.lists(st.integers(0, 9), min_size=1, max_size=2))
def test_reshard_with_dynamic_sizes(data, grid, shape):
    source, target = (data.draw(draw_shardings(grid, shape, ["plain", "halos"])) for _ in range(2))
    check_reshard(make_arange(*shape), source, target, T("int32", ["N", None][: len(shape)]))


@pytest.mark.parametrize("shape", [(4, 8), (5, 7)])
def test_every_pair_on_two_by_two(shape):
    orders = [order for count in range(3) for order in permutations(range(2), count)]
    splits = [[order[:index], order[index:]] for order in orders for index in range(len(order) + 1)]
    for source, target in product(splits, repeat=2):
        check_reshard(make_arange(*shape), Sharding([2, 2], source), Sharding([2, 2], target))


@pytest.mark.parametrize(
    ("source", "target", "ops"),
    [
        ([[]], [[0]], ["all_slice"]),
        ([[0]], [[]], ["all_gather"]),
        ([[0]], [[], [0]], ["all_to_all"]),
        ([[0]], [[0, 1]], ["all_slice"]),
        ([[0, 1]], [[0], [1]], ["all_to_all"]),
        ([[]], [[0], [1]], ["all_slice", "all_slice"]),
        ([[0], [1]], [[]], ["all_gather", "all_gather"]),
        ([[0], [1]], [[1], [0]], ["all_gather", "all_to_all", "all_slice"]),
        ([[0, 1]], [[1, 0]], ["all_gather", "all_slice"]),
    ],
)
def test_equal_shards_need_only_collectives(source, target, ops):
    program = make_reshard_program(
        make_arange(8, 8), Sharding([2, 2], source), Sharding([2, 2], target)
    )
    assert [node.spec.name for node in program.graph.nodes] == ops


def test_halos_are_exchanged_or_sliced_locally():
    halos = Sharding([2], [[0]], halos=[1, 2])
    assert get_collective_names(
        check_reshard(make_arange(9), Sharding([2], [[0]]), halos).graph
    ) == ["update_halo"]
    assert get_collective_names(check_reshard(make_arange(9), Sharding([2]), halos).graph) == []


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "hifloat8", "int4", "complex64", "string"])
def test_any_dtype(dtype):
    array = make_arange(3, 5) % 2
    array = array.astype(np.dtypes.StringDType()) if dtype == "string" else opreg.cast(array, dtype)
    result = make_reshard_program(array, Sharding([2], [[0]]), Sharding([2], [[], [0]])).run(array)
    assert (result.dtype, result.tolist()) == (array.dtype, array.tolist())


def test_between_grids_and_on_a_dynamic_one():
    array, target = make_arange(7, 5), Sharding([3, 2], [[1], [0]])
    shards = compute_expected_shards(array, Sharding([2, 3], [[1]]))
    results = opreg.spawn(lambda rank: reshard(shards[rank], Sharding([2, None], [[1]]), target), 6)
    assert_arrays_equal(results, compute_expected_shards(array, target))


@pytest.mark.parametrize(("local", "shape"), [((2, 5), (4, 5)), ((None, 5), (7, 5))])
def test_in_a_trace(local, shape):
    source, target = Sharding([2], [[0]]), Sharding([2], [[], [0]])
    graph = opreg.trace(lambda x: reshard(x, source, target), T("int32", local))
    shards = compute_expected_shards(make_arange(*shape), source)
    results = opreg.spawn(lambda rank: graph(shards[rank]), 2)
    assert_arrays_equal(results, compute_expected_shards(make_arange(*shape), target))
    with expect_call_error("a shard of int32[8, 6] under", "is int32[4, 6]"):
        opreg.trace(lambda x: reshard(x, source, target, shape=(8, 6)), T("int32", local))


@pytest.mark.parametrize("size", [5, "N"])
def test_shards_from_array_split_are_rejected(size):
    shards, rows, array = np.array_split(make_arange(5), 2), Sharding([2], [[0]]), Sharding([2])
    program = make_reshard_program(T("int32", [size]), rows, array)
    for function, message in [
        (program, "must pass int32[" if size == 5 else "rank 0 must hold [2], got [3]"),
        (program.graph, "cannot have the shape"),
        (lambda x: reshard(x, rows, array), "rank 0 must hold [2], got [3]"),
    ]:
        with expect_error(opreg.CommError, message):
            opreg.spawn(lambda rank, function=function: function(shards[rank]), 2)


def test_mismatched_shardings_or_world_size_raise():
    rows, targets = Sharding([2], [[0]]), [Sharding([2]), Sharding([2], [[], [0]])]
    with expect_error(opreg.CommError, "rank 1", "reshard(int32[4, 2]"):
        opreg.spawn(lambda rank: reshard(make_arange(2, 2), rows, targets[rank]), 2)
    with expect_error(opreg.CommError, "the grid @grid is [2], but the job has 3 ranks"):
        opreg.spawn(lambda rank: reshard(make_arange(2), rows, rows), 3)
