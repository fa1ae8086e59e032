"""Grouped-query attention, and the merge of two partial attention results."""

import numpy as np
import torch

import opreg

from .records import FLOATS, Bug, Subject


def compute_attention_weights(scores, is_visible):
    """Return the softmax of the visible `scores`, and zeros for a row that has none."""
    scores = np.where(is_visible, scores, -np.inf)
    has_keys = is_visible.any(-1, keepdims=True)
    powers = np.exp(scores - np.where(has_keys, scores.max(-1, keepdims=True), 0))
    return powers / np.where(has_keys, powers.sum(-1, keepdims=True), 1)


@(
    opreg.reg_op("planted.Attention")
    .datatype("T", FLOATS)
    .input("query", "T[B, H, L, D]")
    .input("key", "T[B, G, S, D]")
    .input("value", "T[B, G, S, D]")
    .optional_input("mask", "bool[L, S]")
    .output("out", "T[B, H, L, D]")
    .attr("causal", bool, False)
    .attr("softcap", float, 0.0, choices=[0.0, 30.0, 50.0])
    .require("S >= 1 and 1 <= D <= 256")
    .require("G >= 1 and H >= G and H % G == 0")
)
def attention(query, key, value, mask, *, causal, softcap):
    """Attend to the keys where `mask` is true. A causal mask aligns the last query and key."""
    (_, head_count, query_count, head_size), key_count = query.shape, key.shape[2]
    key, value = (np.repeat(x, head_count // x.shape[1], axis=1) for x in (key, value))
    scores = query @ key.swapaxes(-1, -2) * head_size**-0.5
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    is_visible = np.ones((query_count, key_count), bool) if mask is None else mask
    if causal:
        is_visible = np.tril(is_visible, key_count - query_count)
    return compute_attention_weights(scores, is_visible) @ value


def iter_tiles(size):
    """Yield slices of at least 128 indices that cover `size`; at most 8, to bound the run time."""
    tile_size = 128 * max(1, -(-size // 1024))
    for start in range(0, size, tile_size):
        yield slice(start, min(start + tile_size, size))


class OnlineSoftmax:
    """FlashAttention's running maximum, sum and output, all in float32."""

    def __init__(self, shape):
        self.maximum = torch.full((*shape[:-1], 1), -torch.inf)
        self.total, self.output = torch.zeros_like(self.maximum), torch.zeros(shape)

    def add_tile(self, scores, value):
        maximum = torch.maximum(self.maximum, scores.amax(-1, keepdim=True))
        shift = maximum.masked_fill(maximum == -torch.inf, 0)
        powers, correction = (scores - shift).exp(), (self.maximum - shift).exp()
        self.total = self.total * correction + powers.sum(-1, keepdim=True)
        # Tensor cores take the probabilities in the dtype of `value`.
        self.output = self.output * correction + powers.to(value.dtype).float() @ value.float()
        self.maximum = maximum

    def compute_output(self):
        return self.output / self.total.masked_fill(self.total == 0, 1)


def make_attention_kernel(bug=None):
    def apply_softcap(scores, softcap):
        if bug == "softcap as a ratio of exponentials":
            rising, falling = (scores / softcap).exp(), (-scores / softcap).exp()
            return softcap * (rising - falling) / (rising + falling)
        return softcap * torch.tanh(scores / softcap)

    def kernel(query, key, value, mask, *, causal, softcap):
        (_, head_count, query_count, head_size), key_count = query.shape, key.shape[2]
        divisor = head_count // key.shape[1]
        if bug == "query head divided by the key head count":
            divisor = key.shape[1]
        key_heads = (torch.arange(head_count) // divisor).clamp(max=key.shape[1] - 1)
        last_keys = torch.arange(query_count)[:, None]
        if bug != "causal mask aligned to the first key":
            last_keys = last_keys + key_count - query_count
        masked_score = -torch.inf
        if bug == "fully masked row attends to every key":
            masked_score = torch.finfo(torch.float32).min
        state = OnlineSoftmax(query.shape)
        if bug == "running maximum starts at -50,000":
            state.maximum.fill_(-5e4 * head_size**-0.5)  # The limit applies before the scale.
        for tile in iter_tiles(key_count):
            scores = query.float() @ key[:, key_heads, tile].float().mT * head_size**-0.5
            if softcap:
                scores = apply_softcap(scores, softcap)
            if mask is not None:
                scores.masked_fill_(~mask[:, tile], masked_score)
            if causal:
                scores.masked_fill_(torch.arange(tile.start, tile.stop) > last_keys, masked_score)
            state.add_tile(scores, value[:, key_heads, tile])
        return state.compute_output().to(query.dtype)

    return kernel


@(
    opreg.reg_op("planted.MergeAttention")
    .datatype("T", FLOATS)
    .input("prefix", "T[M, H, D]")
    .input("prefix_lse", "float32[M, H]")
    .input("suffix", "T[M, H, D]")
    .input("suffix_lse", "float32[M, H]")
    .output("out", "T[M, H, D]")
    .output("lse", "float32[M, H]")
)
def merge_attention(prefix, prefix_lse, suffix, suffix_lse):
    """Combine attention over two sets of keys. A log-sum-exp of -inf marks an empty set."""
    scores = np.stack([prefix_lse, suffix_lse], -1)
    weights = compute_attention_weights(scores, scores != -np.inf)
    out = prefix * weights[..., :1] + suffix * weights[..., 1:]
    return out, np.logaddexp(prefix_lse, suffix_lse)


def make_merge_attention_kernel(bug=None):
    def kernel(prefix, prefix_lse, suffix, suffix_lse):
        shift = torch.maximum(prefix_lse, suffix_lse)
        if bug != "NaN if both key sets are empty":
            shift = shift.masked_fill(shift.isinf(), 0)
        prefix_power, suffix_power = (prefix_lse - shift).exp(), (suffix_lse - shift).exp()
        total = prefix_power + suffix_power
        divisor = total.masked_fill(total == 0, 1)
        out = prefix.float() * (prefix_power / divisor)[..., None]
        out += suffix.float() * (suffix_power / divisor)[..., None]
        return out.to(prefix.dtype), total.log() + shift

    return kernel


def make_merge_sample(randn):
    prefix_lse, suffix_lse = randn(2, 37, 8).astype(np.float32)
    return [randn(37, 8, 64), prefix_lse, randn(37, 8, 64), suffix_lse], {}


SUBJECTS = [
    Subject(
        attention,
        make_attention_kernel,
        lambda randn: (
            [randn(2, 8, 150, 64), randn(2, 2, 200, 64), randn(2, 2, 200, 64)],
            {"causal": True, "softcap": 50.0},
        ),
        [
            Bug("causal mask aligned to the first key", "logic", "gittensor-ai-lab/sparkinfer#3"),
            Bug("query head divided by the key head count", "logic", "PSAL-POSTECH/ONNXim#33"),
            Bug("fully masked row attends to every key", "values", "NVIDIA/TensorRT-LLM#17477"),
            Bug("softcap as a ratio of exponentials", "values", "vllm-project/vllm#56578"),
            Bug(
                "running maximum starts at -50,000",
                "values",
                "flashinfer-ai/flashinfer#4401",
                is_held_out=True,
            ),
        ],
    ),
    Subject(
        merge_attention,
        make_merge_attention_kernel,
        make_merge_sample,
        [Bug("NaN if both key sets are empty", "values", "vllm-project/vllm#39148")],
    ),
]
