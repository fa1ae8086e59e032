"""Shardings, and splitting, assembling and drawing by them."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opreg
from opreg.sharding import Sharding, assemble, draw, local_part, split
from shardings import (
    assert_arrays_equal,
    compute_expected_shards,
    draw_shardings,
    grids,
    make_arange,
)
from support import expect_call_error

ROWS = Sharding([2], [[0]])


def test_the_last_shards_get_the_extra_elements():
    shards = split(np.arange(10), Sharding([4], [[0]]))
    assert [shard.tolist() for shard in shards] == [[0, 1], [2, 3], [4, 5, 6], [7, 8, 9]]


def test_positions_follow_the_order_of_the_axes():
    shards = split(np.arange(6), Sharding([2, 3], [[1, 0]]))
    assert np.argsort(np.concatenate(shards)).tolist() == [0, 3, 1, 4, 2, 5]


@given(st.data(), grids, st.lists(st.integers(0, 9), max_size=3))
def test_split_matches_reference_and_assemble_inverts_it(data, grid, shape):
    sharding, array = data.draw(draw_shardings(grid, shape)), make_arange(*shape)
    shards = split(array, sharding)
    assert_arrays_equal(shards, compute_expected_shards(array, sharding))
    assert_arrays_equal([assemble(shards, sharding)], [array])
    assert not any(np.shares_memory(shard, array) for shard in shards)
    assert pickle.loads(pickle.dumps(sharding)) == sharding


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "hifloat8", "int4", "complex64", "string"])
def test_any_dtype(dtype):
    array = make_arange(5) % 2
    array = array.astype(np.dtypes.StringDType()) if dtype == "string" else opreg.cast(array, dtype)
    result = assemble(split(array, ROWS), ROWS)
    assert (result.dtype, result.tolist()) == (array.dtype, array.tolist())


def test_strings_of_different_widths_are_not_truncated():
    assert assemble([np.array(["a"]), np.array(["long"])], ROWS).tolist() == ["a", "long"]


def test_torch_tensors_stay_torch_tensors():
    shards = split(torch.arange(5), ROWS)
    assert torch.equal(shards[1], torch.tensor([2, 3, 4]))
    assert torch.equal(assemble(shards, ROWS), torch.arange(5))


def test_replicas_must_agree():
    shards, replicated = [np.array([np.nan, 1]), np.array([np.nan, 2])], Sharding([2])
    with expect_call_error("ranks 0 and 1 hold the same block", "but differ"):
        assemble(shards, replicated)
    assert_arrays_equal([assemble(shards, replicated, check_replicas=False)], shards[:1])
    assert_arrays_equal([assemble([shards[0], shards[0].copy()], replicated)], shards[:1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sharding([2], [[1]]), "has no axis 1"),
        (lambda: Sharding([2, 2], [[0], [0]]), "grid axis 0 is used twice"),
        (lambda: Sharding([2], [0]), "split_axes must be list[list[int]]"),
        (lambda: Sharding([0]), "must be at least 1"),
        (lambda: Sharding(2), "'shape' must be list"),
        (lambda: Sharding([2], [[0]], halos=[1]), "expected 2 halo sizes"),
        (lambda: Sharding([2], [[0]], halos=[1, -1]), "cannot be negative"),
        (lambda: Sharding([2], [[0]], halos=[1, 1], offsets=[0, 1, 2]), "but not both"),
        (lambda: Sharding([2], [[0]], offsets=[1, 2, 3]), "must start at 0"),
        (lambda: Sharding([None], [[0]], offsets=[0, 1]), "a grid of known sizes"),
        (lambda: split(make_arange(4), Sharding([None], [[0]])), "only inside a job"),
        (lambda: split(make_arange(4), Sharding([2], [[], [0]])), "names 2 dims"),
        (
            lambda: split(make_arange(4), Sharding([2], [[0]], offsets=[0, 1, 3])),
            "offsets end at 3",
        ),
        (lambda: split([1, 2], ROWS), "expected an array"),
        (lambda: split(make_arange(4), [[0]]), "expected an opreg.sharding.Sharding"),
        (lambda: local_part(make_arange(4), ROWS, 2), "the ranks 0 to 1, got 2"),
        (lambda: assemble([make_arange(2)], ROWS), "has 2 shards, got 1"),
        (lambda: assemble([make_arange(3), make_arange(2)], ROWS), "rank 0 must hold [2], got [3]"),
        (lambda: assemble([make_arange(2), make_arange(2, 1)], ROWS), "but rank 1 [2, 1]"),
        (lambda: assemble([make_arange(2), np.zeros(2)], ROWS), "but rank 1 float64"),
        (lambda: draw(ROWS, ["N"]), "shape must be list[int]"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with expect_call_error(message):
        call()


def test_drawings():
    assert draw(Sharding([2, 2, 2], [[1], [0]]), (5, 4)).splitlines()[1:] == [
        "      0:2    2:4",
        "    ┌──────┬──────┐",
        "0:2 │ 0, 1 │ 4, 5 │",
        "    ├──────┼──────┤",
        "2:5 │ 2, 3 │ 6, 7 │",
        "    └──────┴──────┘",
    ]
    assert draw(Sharding([4]), ()).splitlines()[1:] == ["┌─────┐", "│ 0-3 │", "└─────┘"]
    assert "│  0  │  1  │" in draw(ROWS, [3])
    panels = draw(Sharding([2, 2], [[0], [], [1]]), (3, 1, 2)).splitlines()
    assert [panels[i] for i in (1, 4, 6, 9)] == [
        *("[0:1, :, :]", "0:1 │  0  │  1  │"),
        *("[1:3, :, :]", "0:1 │  2  │  3  │"),
    ]
