"""Softmax and the ops that are built on it."""

import numpy as np
import torch

import opreg

from .pointers import load_elements
from .records import FLOATS, Bug, Subject


def compute_log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@(
    opreg.reg_op("planted.LogSoftmax")
    .datatype("T", FLOATS)
    .input("x", "T[M, N]")
    .output("y", "T[M, N]")
    .require("N >= 1")
)
def log_softmax(x):
    return compute_log_softmax(x)


def make_log_softmax_kernel(bug=None):
    def kernel(x):
        shifted = x.float() - x.float().amax(-1, keepdim=True)
        log_sum = shifted.exp().sum(-1, keepdim=True).log()
        if bug == "extra log for widths above 100,000" and x.shape[1] > 100_000:
            log_sum = log_sum.log()
        return (shifted - log_sum).to(x.dtype)

    return kernel


@(
    opreg.reg_op("planted.TopKSoftmax")
    .datatype("T", FLOATS)
    .input("logits", "T[M, E]")
    .output("weights", "float32[M, k]")
    .output("experts", "int32[M, k]", ties="logits")
    .attr("k", int, 2, min=1, max=16)
    .attr("sigmoid", bool, False)
    .require("k <= E")
)
def top_k_softmax(logits, *, k, sigmoid):
    """Route each token to the `k` experts with the largest logits."""
    if not np.isfinite(logits).all():
        raise opreg.CallError("logits must be finite")
    experts = np.argsort(-logits, axis=-1, stable=True)[:, :k]
    weights = 1 / (1 + np.exp(-logits)) if sigmoid else np.exp(compute_log_softmax(logits))
    return np.take_along_axis(weights, experts, -1), experts


def make_top_k_softmax_kernel(bug=None):
    def kernel(logits, *, k, sigmoid):
        if bug == "sigmoid ignored for the top 8 of 128" and (k, logits.shape[1]) == (8, 128):
            sigmoid = False
        candidates = logits[:, :256] if bug == "experts past 255 never selected" else logits
        experts = torch.topk(candidates.float(), k).indices
        weights = logits.float().sigmoid() if sigmoid else logits.float().softmax(-1)
        return weights.gather(1, experts), experts.int()

    return kernel


@(
    opreg.reg_op("planted.Softmax")
    .datatype("T", [*FLOATS, "float64"])
    .input("x", "T[M, N]")
    .output("y", "T[M, N]")
    .require("N >= 1")
    .splits("M")
)
def softmax(x):
    return np.exp(compute_log_softmax(x))


def make_softmax_kernel(bug=None):
    def kernel(x):
        x, (row_count, width) = x.contiguous(), x.shape
        if bug == "int32 offset into a contiguous copy" and x.numel() > 2**31:
            x = load_elements(
                x, (torch.arange(row_count) * width).int()[:, None] + torch.arange(width)
            )
        rows = x.to(torch.promote_types(x.dtype, torch.float32))
        powers = (rows - rows.amax(-1, keepdim=True)).exp()
        total = powers.sum(-1, keepdim=True)
        if bug == "NaN if the first 1,024 logits are -inf":
            first_maximum = rows[:, :1024].amax(-1, keepdim=True)
            total = total.masked_fill(first_maximum == -torch.inf, torch.nan)
        if bug == "wrong sum for odd float64 widths of 513 to 1,021" and x.dtype == torch.float64:
            is_affected = 512 < width < 1024 and width % 2 == 1 and width % 32 != 31
            total[1::2] -= powers[1::2, -1:] * is_affected
        return (powers / total).to(x.dtype)

    return kernel


@(
    opreg.reg_op("planted.TopKMask")
    .datatype("T", FLOATS)
    .input("logits", "T[M, V]")
    .output("masked", "T[M, V]")
    .attr("k", int, 1, min=1, examples=[1, 5, 50])
    .require("k <= V")
)
def top_k_mask(logits, *, k):
    """Set each logit below the `k`-th largest of its row to -inf, before sampling."""
    if np.isnan(logits).any():
        raise opreg.CallError("logits must not be NaN")
    return np.where(logits < np.sort(logits)[:, [-k]], -np.inf, logits)


def make_top_k_mask_kernel(bug=None):
    def kernel(logits, *, k):
        largest, tokens = torch.topk(logits, k)
        if bug == "tokens tied with the k-th dropped":
            return logits.new_full(logits.shape, -torch.inf).scatter_(1, tokens, largest)
        return logits.masked_fill(logits < largest[:, -1:], -torch.inf)

    return kernel


SUBJECTS = [
    Subject(
        log_softmax,
        make_log_softmax_kernel,
        lambda randn: ([randn(37, 1000)], {}),
        [Bug("extra log for widths above 100,000", "size", "PaddlePaddle/Paddle#53656")],
    ),
    Subject(
        top_k_softmax,
        make_top_k_softmax_kernel,
        lambda randn: ([randn(37, 64)], {"k": 4}),
        [
            Bug("experts past 255 never selected", "size", "kekzl/imp#2056"),
            Bug(
                "sigmoid ignored for the top 8 of 128",
                "size",
                "MetaX-MACA/vLLM-metax#270",
                is_held_out=True,
            ),
        ],
    ),
    Subject(
        softmax,
        make_softmax_kernel,
        lambda randn: ([randn(37, 1000)], {}),
        [
            Bug(
                "int32 offset into a contiguous copy",
                "int32 offset",
                "microsoft/onnxruntime#32299",
                is_held_out=True,
            ),
            Bug(
                "NaN if the first 1,024 logits are -inf",
                "values",
                "flashinfer-ai/flashinfer#1178",
                is_held_out=True,
            ),
            Bug(
                "wrong sum for odd float64 widths of 513 to 1,021",
                "size",
                "pytorch/pytorch#147284",
                is_held_out=True,
            ),
        ],
    ),
    Subject(
        top_k_mask,
        make_top_k_mask_kernel,
        lambda randn: ([randn(37, 1000)], {"k": 50}),
        [
            Bug(
                "tokens tied with the k-th dropped",
                "values",
                "sgl-project/sglang#33539",
                is_held_out=True,
            ),
        ],
    ),
]
