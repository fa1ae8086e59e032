"""A feed-forward block whose hidden units are sharded over four ranks.

Only the two weights are annotated. Run it to see the program of a rank, and to compare its result
on each engine with NumPy's.
"""

import sys

import numpy as np

import opreg
from opreg.sharding import Sharding, draw, partition
from opreg_ops import ge, shard

HIDDEN, INNER, RANKS = 16, 42, 4  # The shards of INNER have 10, 10, 11 and 11 units.
ENGINES = ("threads", "mpi", "torch")

GRID = shard.grid(sym_name="ranks", shape=[RANKS])
BY_COLUMN, BY_ROW = Sharding(GRID, [[], [0]]), Sharding(GRID, [[0]])


def feed_forward(x, up, up_bias, down, down_bias):
    hidden = ge.gelu(ge.mat_mul_v3(x, shard.shard(up, BY_COLUMN), up_bias))
    return ge.add(x, ge.mat_mul_v3(hidden, shard.shard(down, BY_ROW), down_bias))


def compute_with_numpy(x, up, up_bias, down, down_bias):
    h = x @ up + up_bias
    return x + h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) @ down + down_bias


WEIGHTS = [
    np.random.default_rng(seed).normal(scale=0.3, size=shape).astype(np.float32)
    for seed, shape in enumerate([(HIDDEN, INNER), INNER, (INNER, HIDDEN), HIDDEN])
]
program = partition(
    opreg.trace(feed_forward, opreg.TensorType("float32", ("tokens", HIDDEN)), *WEIGHTS)
)


def check_engine(engine):
    x = np.random.default_rng(9).normal(size=(7, HIDDEN)).astype(np.float32)
    y = program.run(x, *WEIGHTS, engine=engine)
    np.testing.assert_allclose(y, compute_with_numpy(x, *WEIGHTS), rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    print(draw(BY_COLUMN, (HIDDEN, INNER)), program, sep="\n")
    for engine in sys.argv[1:] or ENGINES:
        check_engine(engine)
        print(f"{engine}: equal to NumPy")
