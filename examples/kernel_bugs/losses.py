"""Cross-entropy, and the scaling of its gradient."""

import numpy as np
import torch

import opreg

from .pointers import load_elements
from .records import FLOATS, Bug, Subject
from .softmax import compute_log_softmax

IGNORE_INDEX = -100


@(
    opreg.reg_op("planted.CrossEntropy")
    .datatype("T", FLOATS)
    .input("logits", "T[M, C]")
    .input("targets", "int64[M]", valid={"min": 0, "max": "C - 1", "sentinels": [IGNORE_INDEX]})
    .output("loss", "float32[M]")
    .attr("smoothing", float, 0.0, choices=[0.0, 0.1])
    .attr("softcap", float, 0.0, choices=[0.0, 30.0])
    .require("C >= 1")
)
def cross_entropy(logits, targets, *, smoothing, softcap):
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    losses = -compute_log_softmax(logits)
    loss = losses[np.arange(len(targets)), targets.clip(0)]
    if smoothing:
        loss = (1 - smoothing) * loss + smoothing * losses.mean(-1)
    return np.where(targets == IGNORE_INDEX, 0, loss)


def make_cross_entropy_kernel(bug=None):
    def kernel(logits, targets, *, smoothing, softcap):
        rows, class_count = logits.float(), logits.shape[1]
        if bug == "softcap applied to the -inf padding":
            padding = (1 << (class_count - 1).bit_length()) - class_count
            rows = torch.nn.functional.pad(rows, (0, padding), value=-torch.inf)
        if softcap:
            rows = softcap * torch.tanh(rows / softcap)
        log_sum, is_ignored = rows.logsumexp(-1), targets == IGNORE_INDEX
        loss = log_sum - rows.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        loss = loss.masked_fill(is_ignored, 0)
        if smoothing:
            uniform_loss = log_sum - rows[:, :class_count].mean(-1)
            if bug != "label smoothing counts ignored rows":
                uniform_loss = uniform_loss.masked_fill(is_ignored, 0)
            loss = (1 - smoothing) * loss + smoothing * uniform_loss
        return loss

    return kernel


@(
    opreg.reg_op("planted.ScaleGradient")
    .datatype("T", FLOATS)
    .input("grad_logits", "T[M, C]")
    .input("grad_loss", "float32[M]")
    .output("scaled", "T[M, C]")
)
def scale_gradient(grad_logits, grad_loss):
    return grad_logits * grad_loss[:, None]


def make_scale_gradient_kernel(bug=None):
    def kernel(grad_logits, grad_loss):
        if bug == "broadcast gradient read with stride 1" and grad_loss.stride(0) == 0:
            grad_loss = load_elements(grad_loss, torch.arange(len(grad_loss)))
        return (grad_logits.float() * grad_loss[:, None]).to(grad_logits.dtype)

    return kernel


SUBJECTS = [
    Subject(
        cross_entropy,
        make_cross_entropy_kernel,
        lambda randn: (
            [randn(4, 1000), np.array([7, 999, IGNORE_INDEX, 0])],
            {"smoothing": 0.1, "softcap": 30.0},
        ),
        [
            Bug(
                "label smoothing counts ignored rows",
                "indices",
                "pytorch/pytorch#73205",
                is_held_out=True,
            ),
            Bug(
                "softcap applied to the -inf padding",
                "values",
                "unslothai/unsloth#10616",
                is_held_out=True,
            ),
        ],
    ),
    Subject(
        scale_gradient,
        make_scale_gradient_kernel,
        lambda randn: ([randn(37, 1000), randn(37).astype(np.float32)], {}),
        [
            Bug(
                "broadcast gradient read with stride 1",
                "layout",
                "ROCm/TransformerEngine#623",
                is_held_out=True,
            ),
        ],
    ),
]
