"""One decoding step of a causal convolution, as in state-space models."""

import numpy as np
import torch

import opreg

from .records import FLOATS, Bug, Subject


@(
    opreg.reg_op("planted.CausalConvStep")
    .datatype("T", FLOATS)
    .input("x", "T[B, C]")
    .input("history", "T[B, C, L]")
    .input("weight", "T[C, W]")
    .output("y", "T[B, C]")
    .require("2 <= W <= 4 and L >= W - 1")
)
def causal_conv_step(x, history, weight):
    """Convolve the last `W - 1` entries of `history`, followed by `x`, with `weight`."""
    window = np.concatenate([history[..., 1 - weight.shape[1] :], x[..., None]], -1)
    return (window * weight).sum(-1)


def make_causal_conv_step_kernel(bug=None):
    def kernel(x, history, weight):
        tap_count = weight.shape[1] - 1
        taps = history[..., -tap_count:]
        if bug == "oldest entries of a long history read":
            taps = history[..., :tap_count]
        return (torch.cat([taps, x[..., None]], -1).float() * weight).sum(-1).to(x.dtype)

    return kernel


SUBJECTS = [
    Subject(
        causal_conv_step,
        make_causal_conv_step_kernel,
        lambda randn: ([randn(3, 1000), randn(3, 1000, 3), randn(1000, 4)], {}),
        [
            Bug(
                "oldest entries of a long history read",
                "logic",
                "sgl-project/sglang#38622",
                is_held_out=True,
            ),
        ],
    )
]
