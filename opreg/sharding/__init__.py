"""Shards tensors over a grid of ranks, and partitions graphs into SPMD programs."""

from opreg.sharding.arrays import assemble, local_part, split
from opreg.sharding.drawing import draw
from opreg.sharding.layout import Sharding
from opreg.sharding.merging import merge_reductions
from opreg.sharding.partitioning import partition
from opreg.sharding.program import Partitioned
from opreg.sharding.propagation import propagate
from opreg.sharding.resharding import reshard

__all__ = [
    "Partitioned",
    "Sharding",
    "assemble",
    "draw",
    "local_part",
    "merge_reductions",
    "partition",
    "propagate",
    "reshard",
    "split",
]
