"""Mixture-of-experts routing."""

import numpy as np

import opreg
from opreg.numerics.storage import NDArray
from opreg_ops._common.numpy_math import ignore_float_errors, multiply_matrices
from opreg_ops.ge.references.activations import sigmoid, softmax_v2

_MAX_ARGMAX_PASSES = 32  # Up to this k, repeated argmax is faster than a sort.


def _select_top_k(scores: NDArray, count: int) -> NDArray:
    """Return the indices of the `count` highest scores of each row, in stable order."""
    if count > _MAX_ARGMAX_PASSES or not scores.size:
        return np.argsort(-scores, -1, kind="stable")[:, :count]
    remaining = np.maximum(scores, np.finfo(scores.dtype).min)  # Reserve -inf for selected scores.
    top_indices, rows = np.empty((len(scores), count), np.intp), np.arange(len(scores))
    for index in range(count):
        top_indices[:, index] = remaining.argmax(-1)
        remaining[rows, top_indices[:, index]] = -np.inf
    return top_indices


@ignore_float_errors
def moe_gating_top_k(
    x: NDArray,
    bias: NDArray | None,
    *,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
    **_: object,
) -> tuple[NDArray, NDArray, NDArray]:
    scores = sigmoid(x) if norm_type == 1 else softmax_v2(x, axes=[-1])
    ranked = scores if bias is None else scores + bias
    if np.isnan(ranked).any():
        raise opreg.CallError(
            "a score computed from x and bias is NaN, so the experts cannot be ranked"
        )
    rows = np.arange(len(x))[:, None]
    if k_group == group_count:
        experts = _select_top_k(ranked, k)
    else:
        group_size = x.shape[1] // group_count
        groups = ranked.reshape(len(x), group_count, group_size)
        group_scores = (
            np.sort(groups, -1)[..., -2:].sum(-1) if group_select_mode else groups.max(-1)
        )
        selected_groups = np.sort(_select_top_k(group_scores, k_group), -1)
        top_indices = _select_top_k(
            groups[rows, selected_groups].reshape(len(x), k_group * group_size), k
        )
        experts = (
            selected_groups[rows, top_indices // group_size] * group_size + top_indices % group_size
        )
    weights = scores[rows, experts]
    if norm_type == 1:
        weights /= weights.sum(-1, keepdims=True) + eps
    return weights * routed_scaling_factor, experts.astype(np.int32), scores


def moe_init_routing(
    x: NDArray, row_idx: NDArray, expert_idx: NDArray, *, active_num: int
) -> tuple[NDArray, NDArray, NDArray]:
    experts = expert_idx.reshape(-1)
    order = experts.argsort(kind="stable")
    copies = row_idx.reshape(-1)[order]
    sorted_indices = np.empty(copies.size, np.int32)
    sorted_indices[copies] = np.arange(copies.size)
    kept = copies[: active_num * row_idx.shape[1]] if active_num else copies
    return x.take(kept % max(len(x), 1), 0), sorted_indices, experts[order]


@ignore_float_errors
def moe_finalize_routing(
    expanded_x: NDArray,
    x1: NDArray,
    x2: NDArray | None,
    bias: NDArray,
    scales: NDArray,
    expanded_row_idx: NDArray,
    expanded_expert_idx: NDArray,
) -> NDArray:
    results = expanded_x[expanded_row_idx.reshape(scales.shape[::-1]).T]
    results += bias[expanded_expert_idx]
    mixed: NDArray = multiply_matrices(scales[:, None, :], results)[:, 0] + x1
    if x2 is not None:
        mixed += x2
    return mixed
