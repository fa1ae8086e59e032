"""Scans and reductions along rows."""

import numpy as np
import torch

import opreg

from .records import FLOATS, Bug, Subject


@opreg.reg_op("planted.CumSum").datatype("T", FLOATS).input("x", "T[M, N]").output("y", "T[M, N]")
def cumsum(x):
    return x.cumsum(-1)


def make_cumsum_kernel(bug=None):
    def kernel(x):
        # NumPy accumulates in the array's dtype, whereas torch on a CPU widens it.
        row_count, width = x.shape
        if bug == "running sum kept in bfloat16" and x.dtype == torch.bfloat16:
            rows = x.float().numpy().astype(opreg.numpy_dtype("bfloat16"))
            return torch.from_numpy(np.add.accumulate(rows, 1).astype(np.float32)).to(x.dtype)
        block_size = min(max(width, 1), 256)
        padded = np.pad(x.float().numpy(), [(0, 0), (0, -width % block_size)])
        blocks = padded.reshape(row_count, padded.shape[1] // block_size, block_size).cumsum(2)
        blocks[:, 1:] += blocks[:, :-1, -1:].cumsum(1)
        return torch.from_numpy(blocks.reshape(padded.shape)[:, :width]).to(x.dtype).contiguous()

    return kernel


@(
    opreg.reg_op("planted.RowMax")
    .datatype("T", FLOATS)
    .input("x", "T[M, N]")
    .output("maximum", "T[M]")
    .output("index", "int64[M, 1]", ties="x")
    .require("N >= 1")
)
def row_max(x):
    return x.max(-1), x.argmax(-1, keepdims=True)


def make_row_max_kernel(bug=None):
    def kernel(x):
        maximum, index = x.amax(-1), x.argmax(-1, keepdim=True)
        if bug == "argmax starts at the smallest positive float":
            index = index.masked_fill(maximum[:, None] <= 0, -1)
        if bug == "-0.0 loses to every negative value":
            maximum = x.masked_fill((x == 0) & x.signbit(), -torch.inf).amax(-1)
            maximum = maximum.masked_fill((x == 0).all(-1), 0)
        return maximum, index

    return kernel


SUBJECTS = [
    Subject(
        cumsum,
        make_cumsum_kernel,
        lambda randn: ([randn(37, 1000)], {}),
        [Bug("running sum kept in bfloat16", "precision", "tenstorrent/tt-metal#41371")],
    ),
    Subject(
        row_max,
        make_row_max_kernel,
        lambda randn: ([randn(37, 1000)], {}),
        [
            Bug(
                "argmax starts at the smallest positive float",
                "values",
                "microsoft/CNTK#2280",
                is_held_out=True,
            ),
            Bug(
                "-0.0 loses to every negative value",
                "values",
                "chelsea0x3b/dfdx#379",
                is_held_out=True,
            ),
        ],
    ),
]
