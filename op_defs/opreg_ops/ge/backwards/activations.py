"""Activations and position embeddings."""

import torch
from torch import Tensor

from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_gradients import Gradients, reduce_gradient
from opreg_ops.ge.torch_kernels.activations import (
    arrange_pairs,
    compute_partners,
    compute_softmax,
)


def gelu(grad_y: Tensor, x: Tensor) -> Gradients:
    return {"x": torch.ops.aten.gelu_backward(grad_y, x, approximate="tanh")}


def swi_glu(grad_y: Tensor, x: Tensor, *, dim: int) -> Gradients:
    gate, value = widen_tensor(x).tensor_split(2, dim)
    sigmoid = gate.sigmoid()
    scaled = widen_tensor(grad_y) * sigmoid
    grad_gate = scaled * (1 + gate * (1 - sigmoid)) * value
    return {"x": torch.cat([grad_gate.to(x.dtype), (scaled * gate).to(x.dtype)], dim)}


def compute_softmax_gradient(gradient: Tensor, y: Tensor, axes: tuple[int, ...]) -> Tensor:
    return y * (gradient - (gradient * y).sum(axes, keepdim=True))


def softmax_v2(grad_y: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Gradients:
    # The output is recomputed, because the formula cancels and would amplify its rounding error.
    gradient = compute_softmax_gradient(widen_tensor(grad_y), compute_softmax(x, axes), axes)
    return {"x": gradient.to(x.dtype)}


def rotary_position_embedding(
    grad_y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *, mode: int, needs_grad: frozenset[str]
) -> Gradients:
    gradient = widen_tensor(grad_y)
    gradients: Gradients = {}
    if "x" in needs_grad:  # The map to partners is antisymmetric.
        grad_x = gradient * cos - compute_partners(gradient * sin, mode)
        if mode == 3:
            grad_x = torch.stack(grad_x.tensor_split(2, -1), -1).flatten(-2)
        gradients["x"] = grad_x.to(x.dtype)
    if needs_grad & {"cos", "sin"}:
        values = arrange_pairs(x, mode)
        for name, factor in (("cos", values), ("sin", compute_partners(values, mode))):
            gradients[name] = reduce_gradient(gradient * factor, cos.shape, cos.dtype)
    return gradients
