"""Activations and position embeddings."""

import torch
from torch import Tensor
from torch.nn import functional

import opreg
from opreg.backends.torch import get_torch_dtype
from opreg_ops._common.output_types import get_dtype
from opreg_ops._common.torch_dtypes import widen_tensor


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def swi_glu(x: Tensor, *, dim: int) -> Tensor:
    gate, value = widen_tensor(x).tensor_split(2, dim)
    return (functional.silu(gate) * value).to(x.dtype)


def compute_softmax(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return the softmax over `axes` together, in float32 or wider."""
    last_axes = tuple(range(-len(axes), 0))
    moved = widen_tensor(x).movedim(axes, last_axes)
    return moved.flatten(-len(axes)).softmax(-1).view(moved.shape).movedim(last_axes, axes)


def softmax_v2(
    x: Tensor, *, axes: tuple[int, ...], output_types: opreg.TensorType, **_: object
) -> Tensor:
    return compute_softmax(x, axes).to(get_torch_dtype(get_dtype(output_types)))


def arrange_pairs(x: Tensor, mode: int) -> Tensor:
    """Widen `x`, and put its elements in the order of the rotated output."""
    values = widen_tensor(x)
    return torch.cat([values[..., 0::2], values[..., 1::2]], -1) if mode == 3 else values


def compute_partners(values: Tensor, mode: int) -> Tensor:
    """Replace each pair (a, b) along the last dim by (-b, a)."""
    width = values.shape[-1]
    run_length = {1: 1, 2: width // 4}.get(mode, width // 2) or 1
    pairs = torch.unflatten(values, -1, (width // (2 * run_length), 2, run_length))
    first, second = pairs.unbind(-2)
    return torch.stack([-second, first], -2).flatten(-3)


def rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, mode: int) -> Tensor:
    values = arrange_pairs(x, mode)
    partners = compute_partners(values, mode)
    return (values * widen_tensor(cos) + partners * widen_tensor(sin)).to(x.dtype)
