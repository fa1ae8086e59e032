"""A user's collective op gets the agreement check without asking for it."""

import numpy as np
import pytest

import opreg
from engines import run_in_one_job
from support import define_op, make_zeros

BODY = """
inputs: {x: "(float16 | float32)[N]"}
attrs:
  scale: {type: float, default: 1.0}
  weights: {type: tensor | None, default: null}
outputs: {y: "float32[N]"}
effect: collective
"""
WEIGHTS = np.zeros(5000)


def scale_sum(x, *, scale, weights):
    return opreg.communicator().all_reduce(x) * scale


@pytest.mark.parametrize(
    ("common", "mismatched", "message"),
    [
        ({}, {"scale": 2}, "test.Op(float32, scale=2.0, weights=None)"),
        ({}, {"x": make_zeros(2, dtype="float16")}, "test.Op(float16, scale=1.0"),
        ({"weights": WEIGHTS}, {"weights": np.eye(5000, 1, -2500)[:, 0]}, "with checksum"),
    ],
)
def test_ranks_compare_attrs_and_declared_dtypes(common, mismatched, message):
    op = define_op(BODY, scale_sum)
    calls = [
        lambda rank: op(**{"x": make_zeros(2), **(mismatched if rank == 1 else common)}),
        lambda rank: op(**{"x": make_zeros(2) + 1, **common}).tolist(),
    ]
    errors, after = run_in_one_job("threads", 3, calls)
    assert all(message in str(error).partition("but")[0] for error in errors)
    assert all("rank 1 called" in str(error) for error in errors)
    assert after == [[3, 3]] * 3


def test_explicit_call_text_lets_attrs_differ():
    def compute_weighted_sum(x, *, scale, weights):
        return opreg.communicator().all_reduce(x * scale, call="compute_weighted_sum")

    op = define_op(BODY, compute_weighted_sum)
    assert opreg.spawn(lambda rank: op(make_zeros(1) + 1, scale=rank).item(), 4) == [6] * 4
