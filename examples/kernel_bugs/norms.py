"""RMS norm and layer norm."""

import numpy as np
import torch

import opreg

from .pointers import compute_offsets, load_elements
from .records import FLOATS, Bug, Subject


@(
    opreg.reg_op("planted.RmsNorm")
    .datatype("T", FLOATS)
    .input("x", "T[M, N]")
    .input("weight", "T[N]")
    .output("y", "T[M, N]")
    .attr("epsilon", float, 1e-6, min=1e-12)
    .require("N >= 1")
)
def rms_norm(x, weight, *, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def make_rms_norm_kernel(bug=None):
    uploaded_weights = {}

    def kernel(x, weight, *, epsilon):
        row_count, width = x.shape
        if bug == "weight cached by its address":
            key = (weight.data_ptr(), width, weight.dtype)
            weight = uploaded_weights.setdefault(key, weight.clone())
        if bug == "row stride assumed to be the width" and x.stride(1) == 1:
            x = load_elements(x, compute_offsets(x.shape, (width, 1)))
        if bug == "row offset computed in int32":
            row_offsets = (torch.arange(row_count) * x.stride(0)).int()
            x = load_elements(x, row_offsets[:, None] + torch.arange(width) * x.stride(1))
        rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
        if bug == "column stride ignored in the second pass":
            x = load_elements(x, compute_offsets(x.shape, (x.stride(0), 1)))
        return (x.float() * rstd).to(x.dtype) * weight

    return kernel


@(
    opreg.reg_op("planted.LayerNorm")
    .datatype("T", FLOATS)
    .input("x", "T[M, N]")
    .input("weight", "T[N]")
    .input("bias", "T[N]")
    .output("y", "T[M, N]")
    .attr("epsilon", float, 1e-5, min=1e-12)
    .require("N >= 1")
)
def layer_norm(x, weight, bias, *, epsilon):
    centered = x - x.mean(-1, keepdims=True)
    variance = (centered * centered).mean(-1, keepdims=True)
    return centered / np.sqrt(variance + epsilon) * weight + bias


def make_layer_norm_kernel(bug=None):
    def kernel(x, weight, bias, *, epsilon):
        rows = x.float()
        mean = rows.mean(-1, keepdim=True)
        if bug == "variance as E[x^2] - E[x]^2":
            variance = rows.square().mean(-1, keepdim=True) - mean.square()
        else:
            variance = (rows - mean).square().mean(-1, keepdim=True)
        if bug == "padding lanes counted in the variance":
            width = x.shape[1]
            variance += mean.square() * ((1 << (width - 1).bit_length()) - width) / width
        normalized = (rows - mean) * torch.rsqrt(variance + epsilon)
        return (normalized * weight.float() + bias.float()).to(x.dtype)

    return kernel


SUBJECTS = [
    Subject(
        rms_norm,
        make_rms_norm_kernel,
        lambda randn: ([randn(37, 1000), randn(1000)], {}),
        [
            Bug(
                "row stride assumed to be the width", "layout", "vllm-project/vllm-xpu-kernels#397"
            ),
            Bug("column stride ignored in the second pass", "layout", "ModelTC/LightLLM#1467"),
            Bug("row offset computed in int32", "int32 offset", "flashinfer-ai/flashinfer#3007"),
            Bug("weight cached by its address", "state", "chrishayuk/larql#262", is_held_out=True),
        ],
    ),
    Subject(
        layer_norm,
        make_layer_norm_kernel,
        lambda randn: ([randn(37, 1000), randn(1000), randn(1000)], {}),
        [
            Bug("variance as E[x^2] - E[x]^2", "values", "microsoft/onnxruntime#28463"),
            Bug(
                "padding lanes counted in the variance",
                "size",
                "triton-lang/triton#9838",
                is_held_out=True,
            ),
        ],
    ),
]
