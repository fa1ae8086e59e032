"""Defining ops by decorator. Every round has new ops, so no cache is warm."""

import itertools
from collections.abc import Iterator

import torch

import opreg
from timing import Row, measure_best

_serial = itertools.count()
ROUNDS = 7


def _define_ops():
    for number in itertools.islice(_serial, 100):

        @(
            opreg.reg_op(f"bench.Gate{number}")
            .datatype("T", ["float16", "bfloat16", "float32"])
            .input("x", f"T[*B, N{number}]")
            .output("y", f"T[*B, N{number} // 2]")
            .attr("beta", float, 1.0)
            .require(f"N{number} % 2 == 0")
        )
        def gate(x, *, beta):
            """Gate one half of x by the other."""


def _define_torch_ops():
    for number in itertools.islice(_serial, 100):

        @torch.library.custom_op(f"bench_define::gate{number}", mutates_args=())
        def gate(x: torch.Tensor, *, beta: float = 1.0) -> torch.Tensor:
            """Gate one half of x by the other."""


def measure_rows() -> Iterator[Row]:
    seconds, peer_seconds = measure_best(ROUNDS, _define_ops, _define_torch_ops)
    yield Row(
        "Defining an op by decorator", seconds / 100, "torch custom_op", peer_seconds / 100, 0.5
    )
