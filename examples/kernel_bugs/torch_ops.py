"""torch's own kernels, which have no planted bugs and must never fail."""

import numpy as np
import torch
from torch.nn import functional

import opreg

from . import attention, matmul, norms, reductions, softmax
from .records import FLOATS


@(
    opreg.reg_op("planted.PlainAttention")
    .datatype("T", FLOATS)
    .input("query", "T[B, H, L, D]")
    .input("key", "T[B, H, S, D]")
    .input("value", "T[B, H, S, D]")
    .output("out", "T[B, H, L, D]")
    .attr("causal", bool, False)
    .require("S >= 1 and D >= 1")
)
def plain_attention(query, key, value, *, causal):
    """Attention as torch defines it: a causal mask aligns the first query and key."""
    scores = query @ key.mT * query.shape[-1] ** -0.5
    is_visible = np.tri(*scores.shape[-2:], 0 if causal else key.shape[2], dtype=bool)
    return attention.compute_attention_weights(scores, is_visible) @ value


@(
    opreg.reg_op("planted.PlainCrossEntropy")
    .datatype("T", FLOATS)
    .input("logits", "T[M, C]")
    .input("targets", "int64[M]", valid={"min": 0, "max": "C - 1"})
    .output("loss", "T[M]")
    .require("C >= 1")
)
def plain_cross_entropy(logits, targets):
    return -softmax.compute_log_softmax(logits)[np.arange(len(targets)), targets]


TORCH_KERNELS = {
    "scaled_dot_product_attention": (
        plain_attention,
        lambda query, key, value, *, causal: functional.scaled_dot_product_attention(
            query, key, value, is_causal=causal
        ),
    ),
    "softmax": (softmax.softmax, lambda x: torch.softmax(x, -1)),
    "layer_norm": (
        norms.layer_norm,
        lambda x, weight, bias, *, epsilon: functional.layer_norm(
            x, weight.shape, weight, bias, epsilon
        ),
    ),
    "rms_norm": (
        norms.rms_norm,
        lambda x, weight, *, epsilon: functional.rms_norm(x, weight.shape, weight, epsilon),
    ),
    "matmul": (matmul.matmul, lambda a, b: torch.matmul(a, b)),
    "cumsum": (reductions.cumsum, lambda x: torch.cumsum(x, -1)),
    "cross_entropy": (
        plain_cross_entropy,
        lambda logits, targets: functional.cross_entropy(logits, targets, reduction="none"),
    ),
}
