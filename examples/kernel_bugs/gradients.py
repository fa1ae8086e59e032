"""Kernels with a backward pass of their own. Test them with `gradients=True`."""

import numpy as np
import torch

import opreg

from .pointers import compute_offsets, load_elements
from .records import FLOATS, Bug, Subject

IGNORE_INDEX = -100


@(
    opreg.reg_op("planted.ResidualRmsNormWithBackward")
    .datatype("T", FLOATS)
    .input("x", "T[M, N]")
    .input("residual", "T[M, N]")
    .input("weight", "T[N]")
    .output("y", "T[M, N]")
    .output("total", "T[M, N]")
    .require("N >= 1")
)
def residual_rms_norm(x, residual, weight):
    total = x + residual
    return total / np.sqrt((total * total).mean(-1, keepdims=True) + 1e-6) * weight, total


def sum_weight_gradient(terms, dtype, bug):
    """Sum over the rows, in blocks of 32."""
    if bug == "last partial block of rows missing from the weight gradient" and len(terms) > 128:
        terms = terms[: len(terms) // 32 * 32]
    if bug != "weight gradient accumulated in the input dtype":
        return terms.sum(0).to(dtype)
    total = terms.new_zeros(terms.shape[1], dtype=dtype)
    for block in terms.split(32):
        total += block.sum(0).to(dtype)
    return total


def make_residual_rms_norm_kernel(bug=None):
    class ResidualRmsNorm(torch.autograd.Function):
        @staticmethod
        def forward(context, x, residual, weight):
            total = x.float() + residual.float()
            rstd = torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6)
            context.save_for_backward(total, rstd, weight)
            context.set_materialize_grads(bug != "absent upstream gradient not handled")
            return (total * rstd * weight).to(x.dtype), total.to(x.dtype, copy=True)

        @staticmethod
        def backward(context, grad_y, grad_total):
            total, rstd, weight = context.saved_tensors
            shape, strides = grad_y.shape, grad_y.stride()
            if bug == "upstream gradient assumed to be contiguous":
                grad_y = load_elements(grad_y, compute_offsets(shape, (shape[1], 1)))
            if bug == "row offset of the upstream gradient computed in int32":
                grad_y = load_elements(grad_y, compute_offsets(shape, strides).int())
            if bug == "epsilon missing from the recomputed rstd":
                rstd = torch.rsqrt(total.square().mean(-1, keepdim=True).clamp(min=1e-30))
            normalized, scaled = total * rstd, grad_y.float() * weight
            grad_x = rstd * (scaled - normalized * (scaled * normalized).mean(-1, keepdim=True))
            if bug != "gradient of the second output dropped":
                grad_x = grad_x + grad_total
            grad_weight = sum_weight_gradient(grad_y * normalized, weight.dtype, bug)
            if (
                bug == "input gradient written over the upstream gradient"
                and grad_y.is_contiguous()
            ):
                grad_x = grad_y.copy_(grad_x)
            return grad_x.to(weight.dtype), grad_x.to(weight.dtype), grad_weight

    def kernel(x, residual, weight):
        return ResidualRmsNorm.apply(x, residual, weight)

    return kernel


@(
    opreg.reg_op("planted.CrossEntropyWithBackward")
    .datatype("T", FLOATS)
    .input("logits", "T[M, C]")
    .input("targets", "int64[M]", valid={"min": 0, "max": "C - 1", "sentinels": [IGNORE_INDEX]})
    .output("loss", "float32[M]")
    .require("C >= 1")
)
def cross_entropy(logits, targets):
    shifted = logits - logits.max(-1, keepdims=True)
    selected = np.take_along_axis(shifted, targets.clip(0)[:, None], 1)[:, 0]
    return np.where(targets == IGNORE_INDEX, 0, np.log(np.exp(shifted).sum(-1)) - selected)


def make_cross_entropy_kernel(bug=None):
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(context, logits, targets):
            context.save_for_backward(logits, targets)
            return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

        @staticmethod
        def backward(context, grad_loss):
            logits, targets = context.saved_tensors
            probabilities = logits.float().softmax(-1)
            if bug == "probability rounded before 1 is subtracted":
                probabilities = probabilities.to(logits.dtype).float()
            if bug == "first upstream element used for every row":
                grad_loss = grad_loss[:1].expand_as(grad_loss)
            is_target = torch.arange(logits.shape[1]) == targets[:, None]
            gradient = (probabilities - is_target.float()) * grad_loss[:, None]
            if bug != "ignored rows get a gradient":
                gradient[targets == IGNORE_INDEX] = 0
            if bug == "gradient written over the saved logits" and logits.is_contiguous():
                gradient = logits.copy_(gradient).clone()
            return gradient.to(logits.dtype), None

    def kernel(logits, targets):
        return CrossEntropy.apply(logits, targets)

    return kernel


@(
    opreg.reg_op("planted.GatedEmbeddingWithBackward")
    .datatype("T", FLOATS)
    .input("table", "T[V, H]")
    .input("indices", "int64[M]", valid={"min": 0, "max": "V - 1"})
    .input("gate", "T[M, H]")
    .output("y", "T[M, H]")
)
def gated_embedding(table, indices, gate):
    return table[indices] / (1 + np.exp(-gate))


def make_gated_embedding_kernel(bug=None):
    class GatedEmbedding(torch.autograd.Function):
        @staticmethod
        def forward(context, table, indices, gate):
            context.save_for_backward(table, indices, gate)
            return (table[indices].float() * gate.float().sigmoid()).to(table.dtype)

        @staticmethod
        def backward(context, grad_y):
            table, indices, gate = context.saved_tensors
            grad_y, wide_gate = grad_y.float(), gate.float()
            terms, grad_table = grad_y * wide_gate.sigmoid(), torch.zeros(table.shape)
            if bug == "gradients of repeated indices overwrite each other":
                grad_table[indices] = terms
            else:
                grad_table.index_add_(0, indices, terms)
            slope = wide_gate.sigmoid() * (-wide_gate).sigmoid()
            if bug == "derivative of the sigmoid overflows":
                slope = torch.exp(-wide_gate) / (1 + torch.exp(-wide_gate)).square()
            grad_gate = (grad_y * table[indices] * slope).to(gate.dtype)
            if bug == "no gate gradient if the table is frozen" and not context.needs_input_grad[0]:
                grad_gate = None
            return grad_table.to(table.dtype), None, grad_gate

    def kernel(table, indices, gate):
        return GatedEmbedding.apply(table, indices, gate)

    return kernel


LIGER = "linkedin/Liger-Kernel"
SUBJECTS = [
    Subject(
        residual_rms_norm,
        make_residual_rms_norm_kernel,
        lambda randn: ([randn(37, 1000), randn(37, 1000), randn(1000)], {}),
        [
            Bug("weight gradient accumulated in the input dtype", "gradient", f"{LIGER}#950"),
            Bug("input gradient written over the upstream gradient", "gradient", f"{LIGER}#1305"),
            Bug("last partial block of rows missing from the weight gradient", "gradient"),
            Bug("upstream gradient assumed to be contiguous", "gradient"),
            Bug("row offset of the upstream gradient computed in int32", "gradient"),
            Bug("epsilon missing from the recomputed rstd", "gradient"),
            Bug("gradient of the second output dropped", "gradient"),
            Bug("absent upstream gradient not handled", "gradient"),
        ],
        has_autograd=True,
    ),
    Subject(
        cross_entropy,
        make_cross_entropy_kernel,
        lambda randn: ([randn(37, 1000), np.arange(37)], {}),
        [
            Bug("probability rounded before 1 is subtracted", "gradient", f"{LIGER}#1329"),
            Bug("first upstream element used for every row", "gradient", f"{LIGER}#1298"),
            Bug("ignored rows get a gradient", "gradient"),
            Bug("gradient written over the saved logits", "gradient"),
        ],
        has_autograd=True,
    ),
    Subject(
        gated_embedding,
        make_gated_embedding_kernel,
        lambda randn: ([randn(100, 64), np.arange(37), randn(37, 64)], {}),
        [
            Bug("gradients of repeated indices overwrite each other", "gradient"),
            Bug("derivative of the sigmoid overflows", "gradient"),
            Bug("no gate gradient if the table is frozen", "gradient"),
        ],
        has_autograd=True,
    ),
]
