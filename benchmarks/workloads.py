"""One call of every built-in op, with the same work for ONNX and torch where they have it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from opreg_ops import ge, relax


class Workload(NamedTuple):
    op: Any
    inputs: tuple
    attrs: dict
    onnx: tuple | None = None
    """The op type, its attributes, its number of outputs, and its inputs if they differ."""
    torch: Callable | None = None
    """Takes the inputs as torch tensors. Its results are contiguous, as ours are."""
    variant: str = ""
    is_indexing: bool = False


def iter_workloads(n: int) -> Iterator[Workload]:
    """The main tensors are n by n."""
    random = np.random.default_rng(n)
    x, y = random.standard_normal((2, n, n), np.float32)
    x, y, row = x.copy(), y.copy(), x[0].copy()
    yield from _iter_shape_ops(n, x, y, row)
    yield from (work._replace(is_indexing=True) for work in _iter_indexing_ops(n, x, y, random))
    yield from _iter_arithmetic_ops(n, x, y, row)
    yield from _iter_device_ops(n, x, y, row, random)


def _iter_shape_ops(n, x, y, row):
    def ints(*values):
        return np.array(values, np.int64)

    joined = ("Concat", {"axis": 1}, 1, (x, y))
    yield Workload(relax.concat, ([x, y],), {"axis": 1}, joined, lambda xs: torch.cat(xs, 1))
    yield Workload(ge.concat_v2, ([x, y], np.array(1)), {}, joined, lambda xs, _: torch.cat(xs, 1))
    yield Workload(relax.stack, ([x, y],), {}, None, torch.stack)
    yield Workload(
        relax.expand_dims,
        (x,),
        {"axis": 0},
        ("Unsqueeze", {}, 1, (x, ints(0))),
        lambda t: t[None].clone(),
    )
    yield Workload(
        relax.squeeze,
        (x[None],),
        {"axis": 0},
        ("Squeeze", {}, 1, (x[None], ints(0))),
        lambda t: t[0].clone(),
    )
    yield Workload(relax.permute_dims, (x,), {}, ("Transpose", {}, 1), lambda t: t.T.contiguous())
    yield Workload(
        relax.split,
        (x,),
        {"indices_or_sections": 4, "axis": 1},
        ("Split", {"axis": 1, "num_outputs": 4}, 4),
        lambda t: [piece.contiguous() for piece in t.chunk(4, 1)],
    )
    yield Workload(
        relax.repeat, (x,), {"repeats": 2, "axis": 0}, None, lambda t: t.repeat_interleave(2, 0)
    )
    yield Workload(
        relax.tile,
        (x,),
        {"repeats": [1, 2]},
        ("Tile", {}, 1, (x, ints(1, 2))),
        lambda t: t.tile(1, 2),
    )
    yield Workload(relax.flip, (x,), {"axis": 1}, None, lambda t: t.flip(1))
    reversal = ("ReverseSequence", {"batch_axis": 0, "time_axis": 1}, 1)
    yield Workload(relax.reverse_sequence, (x, np.arange(1, n + 1)), {}, reversal)
    yield Workload(
        relax.meshgrid,
        ([row, row],),
        {},
        None,
        lambda ts: [g.contiguous() for g in torch.meshgrid(ts, indexing="ij")],
    )
    half = y[: n // 2].copy()
    yield Workload(
        relax.slice_scatter,
        (x, half, 0, n, 2),
        {},
        None,
        lambda t, s, *ends: t.slice_scatter(s, 0, *ends),
    )
    blocks = {"index_map": "(i, j) -> (j // 4, i, j % 4)"}
    yield Workload(
        relax.layout_transform,
        (x,),
        blocks,
        None,
        lambda t: t.view(n, -1, 4).transpose(0, 1).contiguous(),
    )
    yield Workload(ge.trans_data, (x,), {"src_format": "ND", "dst_format": "FRACTAL_NZ"})


def _iter_indexing_ops(n, x, y, random):
    index, rows = random.integers(0, n, (n, n)), random.integers(0, n, n)
    pairs = random.integers(0, n, (n * n, 2))
    yield Workload(
        relax.gather_elements,
        (x, index),
        {"axis": 1},
        ("GatherElements", {"axis": 1}, 1),
        lambda t, i: t.gather(1, i),
    )
    yield Workload(
        relax.gather_nd,
        (x, pairs),
        {},
        ("GatherND", {}, 1),
        lambda t, i: t[i[:, 0], i[:, 1]],
        "elements",
    )
    yield Workload(
        relax.gather_nd,
        (x, rows[:, None]),
        {},
        ("GatherND", {}, 1),
        lambda t, i: t[i[:, 0]],
        "rows",
    )
    yield Workload(
        ge.gather_v2,
        (x, rows, np.array(0)),
        {},
        ("Gather", {}, 1, (x, rows)),
        lambda t, i, _: t.index_select(0, i),
    )
    for ours, theirs, scatter in (
        ("update", "none", torch.scatter),
        ("add", "add", torch.scatter_add),
    ):
        yield Workload(
            relax.scatter_elements,
            (x, index, y),
            {"axis": 1, "reduction": ours},
            ("ScatterElements", {"axis": 1, "reduction": theirs}, 1),
            lambda t, i, u, scatter=scatter: scatter(t, 1, i, u),
            ours,
        )
        for variant, places, updates in (
            ("elements", pairs, y.ravel()),
            ("rows", rows[:, None], y),
        ):
            yield Workload(
                relax.scatter_nd,
                (x, places, updates),
                {"reduction": ours},
                ("ScatterND", {"reduction": theirs}, 1),
                lambda t, i, u, adds=ours == "add": t.index_put(tuple(i.T), u, adds),
                f"{ours}, {variant}",
            )
    values = np.float32([0, 1])
    yield Workload(
        relax.one_hot,
        (rows, values[1, ...], values[0, ...]),
        {"depth": n},
        ("OneHot", {}, 1, (rows, np.array(n), values)),
        lambda i, *_: functional.one_hot(i, n).float(),
    )
    yield Workload(relax.index_put, (x, list(pairs.T.copy()), y.ravel()), {}, None, torch.index_put)
    yield Workload(
        ge.scatter_nd_update,
        (x.copy(), rows[:, None], y),
        {},
        None,
        lambda t, i, u: t.index_put_(tuple(i.T), u),
    )


def _iter_arithmetic_ops(n, x, y, row):
    yield Workload(ge.add, (x, y), {}, ("Add", {}, 1), torch.add)
    yield Workload(ge.mul, (x, row), {}, ("Mul", {}, 1), torch.mul)
    yield Workload(ge.cast, (x,), {"dst_type": 1}, ("Cast", {"to": 10}, 1), torch.Tensor.half)
    yield Workload(
        ge.reduce_sum,
        (x, np.array([1])),
        {},
        ("ReduceSum", {"keepdims": 0}, 1),
        lambda t, _: t.sum(1),
    )
    yield Workload(
        ge.gelu,
        (x,),
        {},
        ("Gelu", {"approximate": "tanh"}, 1),
        lambda t: functional.gelu(t, approximate="tanh"),
    )
    yield Workload(
        ge.swi_glu, (x,), {}, None, lambda t: functional.silu(t[:, : n // 2]) * t[:, n // 2 :]
    )
    yield Workload(ge.softmax_v2, (x,), {}, ("Softmax", {}, 1), lambda t: t.softmax(-1))
    yield Workload(
        ge.rms_norm,
        (x, row),
        {},
        ("RMSNormalization", {"epsilon": 1e-6}, 1),
        lambda t, g: functional.rms_norm(t, [n], g, 1e-6),
    )
    yield Workload(
        ge.add_rms_norm,
        (x, y, row),
        {},
        None,
        lambda a, b, g: functional.rms_norm(a + b, [n], g, 1e-6),
    )
    yield Workload(
        ge.layer_norm,
        (x, row, row),
        {"begin_norm_axis": 1, "begin_params_axis": 1},
        ("LayerNormalization", {"epsilon": 1e-7}, 1),
        lambda t, g, b: functional.layer_norm(t, [n], g, b, 1e-7),
    )
    yield Workload(ge.mat_mul_v3, (x, y), {}, ("MatMul", {}, 1), torch.mm)
    yield Workload(
        ge.batch_mat_mul_v3,
        (x.reshape(4, -1, n), y.reshape(4, n, -1)),
        {},
        ("MatMul", {}, 1),
        torch.bmm,
    )


def _iter_device_ops(n, x, y, row, random):
    quantize = ("QuantizeLinear", {}, 1, (x, np.array(1 / 32, np.float32), np.array(0, np.int8)))
    yield Workload(ge.ascend_quant, (x,), {"scale": 32.0, "offset": 0.0}, quantize)
    yield Workload(ge.dynamic_quant, (x.astype(np.float16),), {})
    yield Workload(ge.add_rms_norm_quant, (x, y, row, row), {})
    a, b = random.integers(-100, 100, (2, n, n), np.int8)
    yield Workload(
        ge.quant_batch_matmul_v3, (a, b, row), {"dtype": 3}, ("MatMulInteger", {}, 1, (a, b))
    )
    angles = row.reshape(1, 1, 1, n)
    yield Workload(ge.rotary_position_embedding, (x.reshape(1, n, 1, n), angles, angles), {})
    yield Workload(ge.moe_gating_top_k, (x,), {"k": 2}, None, lambda t: t.softmax(-1).topk(2))
    experts = random.integers(0, 4, (n, 2), np.int32)
    numbers = np.arange(2 * n, dtype=np.int32)
    yield Workload(ge.moe_init_routing, (x, numbers.reshape(2, n).T, experts), {"active_num": 0})
    yield Workload(
        ge.moe_finalize_routing,
        (np.concatenate([x, y]), x, None, y[:4], x[:, :2], numbers, experts),
        {},
    )
