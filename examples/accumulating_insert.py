"""A combining op of one's own: iterations of a forall add their tiles into the same rows."""

import numpy as np

import opreg
from opreg_ops import loops
from opreg_ops.core import InParallelOpInterface, ParallelCombiningOpInterface


def get_destinations(node):
    return node.uses("dest")


def get_enclosing_loop(node):
    return node.parent.parent


@(
    opreg.reg_op("acme.accumulate")
    .datatype("T", ["floating", "integer"])
    .input("source", "T[N, *S]")
    .input("dest", "T[_, *S]")
    .input("offset", "index")
    .parent(InParallelOpInterface)
    .implements(
        ParallelCombiningOpInterface,
        get_updated_destinations=get_destinations,
        get_iterating_parent=get_enclosing_loop,
    )
)
def accumulate(source, dest, offset):
    """Add source to the rows of dest that start at offset."""
    if not 0 <= offset <= len(dest) - len(source):
        raise opreg.CallError(f"{len(source)} rows from {offset} overrun {len(dest)}")
    dest[offset : offset + len(source)] += source


def overlap_add(frames, hop):
    """Join frames that start `hop` apart, as an inverse short-time Fourier transform does."""
    count, width = frames.shape

    def body(i, frames, signal):
        accumulate(frames[i], signal, i * hop)

    zeros = np.zeros((count - 1) * hop + width, frames.dtype)
    return loops.forall(body, count, ins=frames, outs=zeros)


if __name__ == "__main__":
    print(overlap_add(np.ones((3, 4), np.float32), hop=2))
