"""NumPy kernels of built-in ops, with synthetic bugs."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import as_strided

import opreg
from opreg_ops import ge, relax

from .records import Bug, Subject

_call_counter = itertools.count()


def make_add_rms_norm_kernel(bug=None):
    def kernel(x1, x2, gamma, *, epsilon, output_types):
        dtype, rows_shape = x1.dtype, (int(np.prod(x1.shape[: -gamma.ndim])), gamma.size)
        if bug == "strides ignored" and not x1.flags.c_contiguous:
            x1 = as_strided(x1.view(f"u{x1.itemsize}"), strides=x1.copy().strides).view(dtype)
        x = x1 + x2
        if bug == "an input changed":
            x1 += x2
        rows = x.reshape(rows_shape).astype(np.float32)
        squares = (
            (rows.astype(dtype) ** 2).astype(np.float32) if bug == "squares overflow" else rows**2
        )
        if bug == "a tail dropped":
            squares = squares[:, : gamma.size // 16 * 16 or None]
        total = squares.sum(1)
        if bug == "half-precision accumulation" and squares.size:
            total = np.add.accumulate(squares.astype(dtype), 1)[:, -1].astype(np.float32)
        mean = total / np.float32(gamma.size - (bug == "divides by n - 1"))
        if bug == "epsilon outside the root":
            rstd = 1 / (np.sqrt(mean) + np.float32(epsilon))
        else:
            rstd = 1 / np.sqrt(mean + np.float32(1e-6 if bug == "an attr ignored" else epsilon))
        values = (rows * rstd[:, None]).astype(dtype).reshape(x.shape) * gamma
        if bug == "wrong on one dtype only" and dtype.name == "bfloat16":
            values = (values.astype(np.float32) * 1.06).astype(dtype)
        y = opreg.empty(output_types[0])
        written_count = y.size - (bug == "an element unwritten" and y.size > 64)
        y.reshape(-1)[:written_count] = values.reshape(-1)[:written_count]
        rstd = rstd.reshape(output_types[1].shape)
        return y, rstd.astype(dtype) if bug == "a wrong output dtype" else rstd, x

    return kernel


def make_softmax_kernel(bug=None):
    def kernel(x, *, axes, half_to_float, output_types):
        if bug == "fails on empty input":
            x.max()
        axes = axes[-1:] if bug == "only the last of several axes" else axes
        values = x.astype(np.promote_types(x.dtype, np.float32) if x.itemsize > 2 else np.float32)
        if bug == "NaN swallowed":
            values = np.where(np.isnan(values), 0, values)
        if bug != "the maximum not subtracted":
            values = values - values.max(axes, keepdims=True, initial=-np.inf)
        output_dtype = opreg.numpy_dtype(output_types.dtype)
        powers = np.exp(values).astype(output_dtype).astype(values.dtype)
        result = powers / powers.sum(axes, keepdims=True)
        if bug == "not repeatable":
            result = result * values.dtype.type(1 + 2**-20 * (next(_call_counter) % 2))
        return result.astype(output_dtype)

    return kernel


def make_mat_mul_kernel(bug=None):
    def kernel(x1, x2, bias, offset_w, *, transpose_x1, transpose_x2, output_types, **_):
        if bug == "a format ignored" and isinstance(x2, opreg.Formatted):
            x2 = x2.data.reshape(-1)[: np.prod(x2.shape)].reshape(x2.shape)
        left, right = (opreg.to_format(x, "ND").astype(np.float32) for x in (x1, x2))
        left = np.atleast_2d(left.T if transpose_x1 else left)
        right = right[:, None] if right.ndim == 1 else right
        if transpose_x2:
            right = (
                right.reshape(right.shape[::-1]) if bug == "a transposition ignored" else right.T
            )
        if bug == "float32 cut to ten bits":
            left = (left.copy().view(np.uint32) & 0xFFFFE000).view(np.float32)
        y = (left @ right).astype(x1.dtype)
        if bias is not None and bug != "an optional input ignored":
            y = (y.astype(np.float32) + bias.astype(np.float32)).astype(x1.dtype)
        return y.reshape(output_types.shape)

    return kernel


def make_ascend_quant_kernel(bug=None):
    def kernel(x, *, scale, offset, sqrt_mode, round_mode, dst_type, output_types):
        logical = opreg.to_format(x, "ND")
        factor = scale * scale if sqrt_mode else scale
        values = (logical * logical.dtype.type(factor)).astype(np.float32) + np.float32(offset)
        if "int" in output_types.dtype:
            rounding = "Trunc" if bug == "truncates for rounding" else round_mode
            values = getattr(np, rounding.lower())(values.clip(-1e9, 1e9)).astype(np.int64)
            max_value = 127 if dst_type == 2 else 7
            values = (
                values if bug == "wraps for saturating" else values.clip(-max_value - 1, max_value)
            )
        return opreg.to_format(opreg.cast(values, output_types.dtype), output_types.format)

    return kernel


def make_scatter_elements_kernel(bug=None):
    def kernel(data, indices, updates, *, axis, reduction):
        if bug == "negative indices clamped":
            indices = indices.clip(0)
        if bug == "the first duplicate wins" and reduction == "update":
            indices, updates = np.flip(indices, axis), np.flip(updates, axis)
        if bug == "duplicates not summed" and reduction == "add" and data.dtype.kind == "f":
            updates = updates + relax.gather_elements(data, indices, axis=axis)
            reduction = "update"
        return relax.scatter_elements(data, indices, updates, axis=axis, reduction=reduction)

    return kernel


SUBJECTS = [
    Subject(
        ge.add_rms_norm,
        make_add_rms_norm_kernel,
        lambda randn: ([randn(37, 1000), randn(37, 1000), randn(1000)], {"epsilon": 1e-5}),
        [
            Bug("an attr ignored", "logic"),
            Bug("epsilon outside the root", "values"),
            Bug("a tail dropped", "size"),
            Bug("divides by n - 1", "logic"),
            Bug("half-precision accumulation", "precision"),
            Bug("squares overflow", "values"),
            Bug("strides ignored", "layout"),
            Bug("wrong on one dtype only", "logic"),
            Bug("an input changed", "memory"),
            Bug("an element unwritten", "uninitialized"),
            Bug("a wrong output dtype", "logic"),
        ],
        arrays="numpy",
    ),
    Subject(
        ge.softmax_v2,
        make_softmax_kernel,
        lambda randn: ([randn(3, 37, 100)], {"axes": (1, 2)}),
        [
            Bug("the maximum not subtracted", "values"),
            Bug("only the last of several axes", "logic"),
            Bug("NaN swallowed", "values"),
            Bug("fails on empty input", "size"),
            Bug("not repeatable", "state"),
        ],
        arrays="numpy",
    ),
    Subject(
        ge.mat_mul_v3,
        make_mat_mul_kernel,
        lambda randn: ([randn(150, 300), randn(200, 300), randn(200)], {"transpose_x2": True}),
        [
            Bug("an optional input ignored", "logic"),
            Bug("a transposition ignored", "logic"),
            Bug("a format ignored", "layout"),
            Bug("float32 cut to ten bits", "precision"),
        ],
        arrays="numpy",
    ),
    Subject(
        ge.ascend_quant,
        make_ascend_quant_kernel,
        lambda randn: ([randn(37, 1000)], {"scale": 64.0, "offset": 0.0}),
        [Bug("truncates for rounding", "precision"), Bug("wraps for saturating", "values")],
        arrays="numpy",
    ),
    Subject(
        relax.scatter_elements,
        make_scatter_elements_kernel,
        lambda randn: ([randn(50), np.random.default_rng(0).integers(-50, 50, 40), randn(40)], {}),
        [
            Bug("negative indices clamped", "indices"),
            Bug("the first duplicate wins", "indices"),
            Bug("duplicates not summed", "indices"),
        ],
        arrays="numpy",
    ),
]
