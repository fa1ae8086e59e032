"""Dynamic quantization to float8, in groups of 128 columns."""

import numpy as np
import torch

import opreg

from .pointers import check_grid_y
from .records import FLOATS, Bug, Subject

GROUP_SIZE = 128
FLOAT8_MAX = 448.0
MIN_MAGNITUDE = 1e-10


@(
    opreg.reg_op("planted.QuantizeGroups")
    .datatype("T", FLOATS)
    .input("x", "T[M, N]")
    .output("y", "float8_e4m3fn[M, N]")
    .output("scale", "float32[M, N // 128]")
    .require("N >= 128 and N % 128 == 0")
)
def quantize_groups(x):
    groups = x.reshape(len(x), x.shape[1] // GROUP_SIZE, GROUP_SIZE)
    scale = np.maximum(np.abs(groups).max(-1), MIN_MAGNITUDE) / FLOAT8_MAX
    return (groups / scale[..., None]).clip(-FLOAT8_MAX, FLOAT8_MAX).reshape(x.shape), scale


def make_quantize_groups_kernel(bug=None):
    def kernel(x):
        row_count, width = x.shape
        if bug == "division by a row count of 0":
            width = x.numel() // row_count
        if bug == "rows mapped to gridDim.y":
            check_grid_y(row_count)
        groups = x.float().reshape(row_count, width // GROUP_SIZE, GROUP_SIZE)
        magnitude = groups.abs().amax(-1)
        if bug != "scale of 0 for an all-zero group":
            magnitude = magnitude.clamp(min=MIN_MAGNITUDE)
        scale = magnitude / FLOAT8_MAX
        y = (groups * scale.reciprocal()[..., None]).clamp(-FLOAT8_MAX, FLOAT8_MAX)
        if bug == "groups not divisible among 8 warps" and width >= 4096:
            y[:, y.shape[1] // 8 * 8 :] = 0
        return y.reshape(x.shape).to(torch.float8_e4m3fn), scale

    return kernel


SUBJECTS = [
    Subject(
        quantize_groups,
        make_quantize_groups_kernel,
        lambda randn: ([randn(37, 1024)], {}),
        [
            Bug("scale of 0 for an all-zero group", "values", "huggingface/kernels-community#681"),
            Bug("rows mapped to gridDim.y", "size", "vllm-project/vllm#45255"),
            Bug("division by a row count of 0", "size", "vllm-project/vllm-xpu-kernels#609"),
            Bug(
                "groups not divisible among 8 warps",
                "size",
                "vllm-project/vllm#28366",
                is_held_out=True,
            ),
        ],
    )
]
