"""A paged key-value cache: writing tokens to it, and attending to it."""

import numpy as np
import torch

import opreg

from .attention import OnlineSoftmax, compute_attention_weights, iter_tiles
from .pointers import check_vector_alignment, compute_offsets, load_elements, store_elements
from .records import FLOATS, HALF_FLOATS, Bug, Subject


@(
    opreg.reg_op("planted.WriteCache")
    .datatype("T", FLOATS)
    .input("cache", "T[S, D]")
    .input("rows", "T[M, D]")
    .input("slots", "int64[M]", valid={"min": -1, "max": "S - 1", "unique": True})
    .output("cache")
    .require("S >= 1")
)
def write_cache(cache, rows, slots):
    """Copy each row to its slot of `cache`. A slot of -1 marks a padding row."""
    cache[slots[slots >= 0]] = rows[slots >= 0]
    return cache


def make_write_cache_kernel(bug=None):
    def kernel(cache, rows, slots):
        is_token, width = slots >= 0, cache.shape[1]
        if bug == "only the source's alignment checked" and width * cache.itemsize >= 16:
            source_addresses = (
                rows.data_ptr() + torch.arange(len(rows)) * rows.stride(0) * rows.itemsize
            )
            is_vectorized = is_token & (source_addresses % 16 == 0)
            if cache.stride(1) == rows.stride(1) == 1:
                check_vector_alignment(cache, slots[is_vectorized] * cache.stride(0))
        if bug == "padding slot wraps to the last slot":
            is_token = torch.ones_like(is_token)
        if bug == "padding slot stored before the cache" and cache.is_contiguous():
            store_elements(cache, slots[:, None] * width + torch.arange(width), rows)
        else:
            cache[slots[is_token]] = rows[is_token]
        return cache

    return kernel


@(
    opreg.reg_op("planted.PagedAttention")
    .datatype("T", HALF_FLOATS)
    .input("query", "T[B, H, D]")
    .input("key_cache", "T[P, S, G, D]")
    .input("value_cache", "T[P, S, G, D]")
    .input("page_table", "int32[B, W]", valid={"min": 0, "max": "P - 1"})
    .input("lengths", "int32[B]", valid={"min": 1, "max": "W * S"})
    .output("out", "T[B, H, D]")
    .attr("window", int, 0, min=0, examples=[0, 20, 128])
    .require("D in [64, 80, 96, 128, 256] and S in [16, 32]")
    .require("P >= 1 and W >= 1")
    .require("G >= 1 and H >= G and H % G == 0")
)
def paged_attention(query, key_cache, value_cache, page_table, lengths, *, window):
    """Attend from one query of each sequence to its `lengths` tokens, or the last `window`."""
    batch_size, head_count, head_size = query.shape
    _, page_size, group_count, _ = key_cache.shape
    token_count = page_table.shape[1] * page_size
    key, value = (
        cache[page_table].reshape(batch_size, token_count, group_count, head_size).swapaxes(1, 2)
        for cache in (key_cache, value_cache)
    )
    is_visible = np.arange(token_count) < lengths[:, None, None, None]
    if window:
        is_visible &= lengths[:, None, None, None] - np.arange(token_count) <= window
    grouped = query.reshape(batch_size, group_count, head_count // group_count, head_size)
    weights = compute_attention_weights(grouped @ key.mT * head_size**-0.5, is_visible)
    return (weights @ np.where(is_visible.mT, value, 0)).reshape(query.shape)


def make_paged_attention_kernel(bug=None):
    def load_tokens(cache, pages, slots):
        if bug == "page offset computed in int32":
            offsets = (pages * cache.stride(0)).int() + slots * cache.stride(1)
            head_offsets = compute_offsets(cache.shape[2:], cache.stride()[2:])
            return load_elements(cache, offsets[..., None, None] + head_offsets).transpose(1, 2)
        return cache[pages, slots].transpose(1, 2)

    def attend(query, key_cache, value_cache, page_table, lengths, window):
        batch_size, head_count, head_size = query.shape
        _, page_size, group_count, _ = key_cache.shape
        grouped = query.reshape(batch_size, group_count, head_count // group_count, head_size)
        lengths = lengths[:, None, None, None]
        state = OnlineSoftmax(grouped.shape)
        for tile in iter_tiles(page_table.shape[1] * page_size):
            tokens = torch.arange(tile.start, tile.stop)
            pages, slots = page_table[:, tokens // page_size].long(), tokens % page_size
            key, value = (load_tokens(cache, pages, slots) for cache in (key_cache, value_cache))
            is_in_window = (lengths - tokens <= window) | (window == 0)
            is_visible = is_loaded = (tokens < lengths) & is_in_window
            if bug == "values before the window multiplied by 0":
                is_loaded = tokens < lengths
            if bug == "unused values of the last page multiplied by 0":
                is_loaded = (tokens - slots < lengths) & is_in_window
            scores = grouped.float() @ key.float().mT * head_size**-0.5
            state.add_tile(
                scores.masked_fill(~is_visible, -torch.inf), value.masked_fill(~is_loaded.mT, 0)
            )
        return state.compute_output().reshape(query.shape).to(query.dtype)

    def kernel(query, key_cache, value_cache, page_table, lengths, *, window):
        if bug == "window one token too long" and window:
            window += 1
        out = attend(query, key_cache, value_cache, page_table, lengths, window)
        group_size = query.shape[1] // key_cache.shape[2]
        if bug == "a tile of 16 heads spans two groups" and group_size > 16 and group_size % 16:
            heads = torch.arange(query.shape[1])
            key_heads = heads // 16 // -(-group_size // 16)
            caches = (cache[:, :, key_heads] for cache in (key_cache, value_cache))
            if (key_heads != heads // group_size).any():
                out = attend(query, *caches, page_table, lengths, window)
        return out

    return kernel


def make_paged_attention_sample(randn):
    caches = [randn(24, 16, 2, 64), randn(24, 16, 2, 64)]
    page_table = np.arange(24, dtype=np.int32)[::-1].reshape(3, 8).copy()
    return [randn(3, 8, 64), *caches, page_table, np.array([5, 128, 77], np.int32)], {"window": 100}


SUBJECTS = [
    Subject(
        write_cache,
        make_write_cache_kernel,
        lambda randn: ([randn(64, 128), randn(4, 128), np.array([9, 2, 40, -1])], {}),
        [
            Bug("padding slot stored before the cache", "memory", "NVIDIA/TensorRT-LLM#18673"),
            Bug("only the source's alignment checked", "alignment", "vllm-project/vllm#45466"),
            Bug(
                "padding slot wraps to the last slot",
                "indices",
                "vllm-project/vllm#43869",
                is_held_out=True,
            ),
        ],
    ),
    Subject(
        paged_attention,
        make_paged_attention_kernel,
        make_paged_attention_sample,
        [
            Bug(
                "unused values of the last page multiplied by 0", "values", "vllm-project/vllm#936"
            ),
            Bug(
                "values before the window multiplied by 0",
                "values",
                "vllm-project/vllm#53628",
                is_held_out=True,
            ),
            Bug("window one token too long", "logic", "sgl-project/sglang#34273", is_held_out=True),
            Bug(
                "a tile of 16 heads spans two groups",
                "size",
                "FlashML-org/FreeToken#177",
                is_held_out=True,
            ),
            Bug(
                "page offset computed in int32",
                "int32 offset",
                "vllm-project/vllm#50427",
                is_held_out=True,
            ),
        ],
    ),
]
