"""Mixture-of-experts routing."""

from collections.abc import Sequence

import torch
from torch import Tensor

import opreg
from opreg.runtime.torch_state import is_capturing
from opreg_ops._common.output_types import get_shape
from opreg_ops._common.torch_dtypes import assert_on_device, widen_tensor

_NAN_SCORE_MESSAGE = "a score computed from x and bias is NaN, so the experts cannot be ranked"


def _select_top_k(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores. Unlike `topk`, this is stable."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def moe_gating_top_k(
    x: Tensor,
    bias: Tensor | None,
    *,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    scores = widen_tensor(x).sigmoid() if norm_type == 1 else widen_tensor(x).softmax(-1)
    ranked = scores if bias is None else scores + widen_tensor(bias)
    if is_capturing():
        assert_on_device(~ranked.isnan(), _NAN_SCORE_MESSAGE)
    elif ranked.isnan().any():
        raise opreg.CallError(_NAN_SCORE_MESSAGE)
    group_size = x.shape[1] // group_count
    group_scores = (
        torch.unflatten(ranked, 1, (group_count, group_size))
        .topk(group_select_mode + 1)
        .values.sum(-1)
    )
    groups = _select_top_k(group_scores, k_group).sort().values
    candidates = (
        groups[..., None] * group_size + torch.arange(group_size, device=x.device)
    ).flatten(1)
    experts = candidates.gather(1, _select_top_k(ranked.gather(1, candidates), k))
    weights = scores.gather(1, experts)
    if norm_type == 1:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores


def moe_init_routing(
    x: Tensor,
    row_idx: Tensor,
    expert_idx: Tensor,
    *,
    output_types: Sequence[opreg.TensorType],
    **_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    experts, order = expert_idx.flatten().sort(stable=True)
    copies = row_idx.flatten()[order]
    kept = copies[: get_shape(output_types[0])[0]]
    return x[kept % max(len(x), 1)], copies.argsort().int(), experts


def get_token_rows(expanded_row_idx: Tensor, scales: Tensor) -> Tensor:
    """Return the row of `expanded_x` for each token and expert, in the shape of `scales`."""
    return expanded_row_idx.reshape(scales.shape[::-1]).T


def gather_expert_results(
    expanded_x: Tensor, bias: Tensor, rows: Tensor, experts: Tensor
) -> Tensor:
    return widen_tensor(expanded_x[rows]) + widen_tensor(bias[experts])


def moe_finalize_routing(
    expanded_x: Tensor,
    x1: Tensor,
    x2: Tensor | None,
    bias: Tensor,
    scales: Tensor,
    expanded_row_idx: Tensor,
    expanded_expert_idx: Tensor,
) -> Tensor:
    rows = get_token_rows(expanded_row_idx, scales)
    results = gather_expert_results(expanded_x, bias, rows, expanded_expert_idx)
    mixed = (widen_tensor(scales)[..., None] * results).sum(1) + widen_tensor(x1)
    return (mixed if x2 is None else mixed + widen_tensor(x2)).to(x1.dtype)
