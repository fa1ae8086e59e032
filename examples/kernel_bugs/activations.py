"""Elementwise and gated activations."""

import numpy as np
import torch

import opreg

from .pointers import check_vector_alignment, store_elements
from .records import FLOATS, Bug, Subject

SQRT_2_OVER_PI = 0.7978845608028654


@opreg.reg_op("planted.Gelu").datatype("T", FLOATS).input("x", "T[*S]").output("y", "T[*S]")
def gelu(x):
    return 0.5 * x * (1 + np.tanh(SQRT_2_OVER_PI * (x + 0.044715 * x * x * x)))


def make_gelu_kernel(bug=None):
    def kernel(x):
        values = x.float()
        argument = SQRT_2_OVER_PI * (values + 0.044715 * values * values * values)
        if bug == "tanh overflows through exp(2x)":
            tanh = ((2 * argument).exp() - 1) / ((2 * argument).exp() + 1)
        else:
            tanh = argument.tanh()
        return (0.5 * values * (1 + tanh)).to(x.dtype)

    return kernel


@(
    opreg.reg_op("planted.SiluAndMul")
    .datatype("T", FLOATS)
    .input("x", "T[M, N]")
    .output("y", "T[M, N // 2]")
    .require("N % 2 == 0")
)
def silu_and_mul(x):
    gate, up = np.split(x, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def make_silu_and_mul_kernel(bug=None):
    def kernel(x):
        row_count, width = len(x), x.shape[1] // 2
        y = torch.empty((row_count, width), dtype=x.dtype)
        values = torch.nn.functional.silu(x[:, :width].float()).to(x.dtype) * x[:, width:]
        vector_count, tail_size = divmod(width * x.itemsize, 16)
        if bug == "only the whole row's alignment checked" and tail_size == 8:
            check_vector_alignment(y, torch.arange(row_count) * 2 * width + width)
        if bug == "thread count not a power of 2" and not tail_size and 0 < vector_count < 1024:
            width = (1 << (vector_count.bit_length() - 1)) * 16 // x.itemsize
        y[:, :width] = values[:, :width]
        if bug == "last vector stored past the output":
            offsets = torch.arange(y.numel(), -(-y.numel() // 32) * 32)
            store_elements(y, offsets, y.new_zeros(offsets.shape))
        return y

    return kernel


SUBJECTS = [
    Subject(
        gelu,
        make_gelu_kernel,
        lambda randn: ([randn(37, 1000)], {}),
        [Bug("tanh overflows through exp(2x)", "values", "pytorch/pytorch#186286")],
    ),
    Subject(
        silu_and_mul,
        make_silu_and_mul_kernel,
        lambda randn: ([randn(37, 2000)], {}),
        [
            Bug("last vector stored past the output", "memory", "amd/IRON#198"),
            Bug(
                "only the whole row's alignment checked",
                "alignment",
                "flashinfer-ai/flashinfer#5013",
                is_held_out=True,
            ),
            Bug(
                "thread count not a power of 2",
                "uninitialized",
                "vllm-project/vllm-xpu-kernels#454",
                is_held_out=True,
            ),
        ],
    ),
]
