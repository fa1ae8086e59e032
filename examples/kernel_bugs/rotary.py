"""Rotary position embedding."""

import numpy as np
import torch

import opreg

from .pointers import compute_offsets, load_elements
from .records import HALF_FLOATS, Bug, Subject

BASE = 10_000.0


@(
    opreg.reg_op("planted.Rotary")
    .datatype("T", HALF_FLOATS)
    .input("x", "T[M, H, D]")
    .input("positions", "int64[M]", valid={"min": 0, "max": 4095})
    .output("y", "T[M, H, D]")
    .require("D >= 2 and D % 2 == 0")
)
def rotary(x, positions):
    """Rotate each pair of columns `i` and `i + D / 2` by an angle that grows with the position."""
    half = x.shape[2] // 2
    angles = positions[:, None, None] * BASE ** (-np.arange(half) / half)
    cos, sin = np.cos(angles), np.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def make_rotary_kernel(bug=None):
    def kernel(x, positions):
        half = x.shape[2] // 2
        frequencies = BASE ** (-torch.arange(half) / half)
        if bug == "frequencies rounded to 16 bits":
            frequencies = frequencies.to(x.dtype).float()
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos().to(x.dtype).float(), angles.sin().to(x.dtype).float()
        first, second = x[..., :half].float(), x[..., half:].float()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    return kernel


@(
    opreg.reg_op("planted.PartialRotary")
    .datatype("T", HALF_FLOATS)
    .input("query", "T[M, H, D]")
    .input("key", "T[M, H, D]")
    .input("cos", "T[M, R]")
    .input("sin", "T[M, R]")
    .output("rotated_query", "T[M, H, D]")
    .output("rotated_key", "T[M, H, D]")
    .require("R >= 1 and D % 2 == 0 and 2 * R <= D")
)
def partial_rotary(query, key, cos, sin):
    """Rotate each pair of columns `i` and `i + R`, and copy the columns past `2 * R`."""
    pair_count, cos, sin = cos.shape[1], cos[:, None], sin[:, None]

    def rotate_pairs(x):
        first, second, rest = np.split(x, [pair_count, 2 * pair_count], -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    return rotate_pairs(query), rotate_pairs(key)


def make_partial_rotary_kernel(bug=None):
    def rotate_pairs(x, cos, sin):
        pair_count = distance = cos.shape[2]
        if bug == "pairs span half of the head":
            distance = x.shape[2] // 2
        first, second = slice(pair_count), slice(distance, distance + pair_count)
        y = x.clone(memory_format=torch.contiguous_format)
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., second] * cos + x[..., first] * sin
        return y

    def kernel(query, key, cos, sin):
        if bug == "key read with the query's token stride":
            strides = (query.stride(0), *key.stride()[1:])
            key = load_elements(key, compute_offsets(key.shape, strides))
        return tuple(
            rotate_pairs(x, cos[:, None].float(), sin[:, None].float()) for x in (query, key)
        )

    return kernel


SUBJECTS = [
    Subject(
        rotary,
        make_rotary_kernel,
        lambda randn: ([randn(150, 8, 64), np.arange(150)], {}),
        [Bug("frequencies rounded to 16 bits", "precision", "Modalities/modalities#462")],
    ),
    Subject(
        partial_rotary,
        make_partial_rotary_kernel,
        lambda randn: ([*randn(2, 150, 8, 64), *randn(2, 150, 16)], {}),
        [
            Bug("pairs span half of the head", "logic", "pie-project/pie#603", is_held_out=True),
            Bug(
                "key read with the query's token stride",
                "layout",
                "hpcaitech/ColossalAI#6444",
                is_held_out=True,
            ),
        ],
    ),
]
