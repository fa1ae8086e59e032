"""Mixture-of-experts routing. The choice of experts is piecewise constant, and has no gradient."""

import torch
from torch import Tensor

from opreg.runtime.kernels import non_differentiable
from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_gradients import Gradients, Shape, add_rows
from opreg_ops.ge.backwards.activations import compute_softmax_gradient
from opreg_ops.ge.torch_kernels.moe import gather_expert_results, get_token_rows


@non_differentiable("bias")
def moe_gating_top_k(
    grad_y: Tensor,
    grad_out: Tensor,
    x_dtype: torch.dtype,
    expert_idx: Tensor,
    out: Tensor,
    *,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> Gradients:
    experts, grad_weights = expert_idx.long(), widen_tensor(grad_y) * routed_scaling_factor
    if norm_type == 0:
        grad_scores = grad_out.scatter_add(1, experts, grad_weights)
        return {"x": compute_softmax_gradient(grad_scores, out, (-1,)).to(x_dtype)}
    weights = out.gather(1, experts)
    total = weights.sum(-1, keepdim=True) + eps
    grad_weights = (grad_weights - (grad_weights * weights).sum(-1, keepdim=True) / total) / total
    return {"x": (grad_out.scatter_add(1, experts, grad_weights) * out * (1 - out)).to(x_dtype)}


def moe_init_routing(
    grad_expanded_x: Tensor, x_shape: Shape, expanded_row_idx: Tensor
) -> Gradients:
    kept = expanded_row_idx.argsort()[: len(grad_expanded_x)]
    return {"x": add_rows(grad_expanded_x, kept % max(x_shape[0], 1), x_shape, 1)}


def moe_finalize_routing(
    grad_y: Tensor,
    expanded_x: Tensor,
    bias: Tensor,
    scales: Tensor,
    expanded_row_idx: Tensor,
    expanded_expert_idx: Tensor,
) -> Gradients:
    rows, gradient = get_token_rows(expanded_row_idx, scales), widen_tensor(grad_y)[:, None]
    results = gather_expert_results(expanded_x, bias, rows, expanded_expert_idx)
    grad_results, dtype = gradient * scales[..., None], grad_y.dtype
    return {
        "expanded_x": add_rows(grad_results, rows.long(), expanded_x.shape, 1).to(dtype),
        "x1": grad_y,
        "x2": grad_y,
        "bias": add_rows(grad_results, expanded_expert_idx.long(), bias.shape, 1).to(dtype),
        "scales": (gradient * results).sum(-1).to(dtype),
    }
