"""Real Triton kernels of three ops, each with one bug that can be switched on.

From examples/, `python -m kernel_bugs.triton_kernels` tests them on CUDA. With TRITON_INTERPRET=1
it runs them on the CPU under Triton's interpreter, which is slow: at the quick level, in float16.
"""

import functools

import torch
import triton
import triton.language as tl

import opreg
from opreg.testing import conform

from . import matmul, norms, softmax

MATMUL_TILE = tl.constexpr(64)


@triton.jit(do_not_specialize=["row_count", "width", "row_stride"])
def _normalize_rows(
    x, weight, y, row_count, width, row_stride, epsilon, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < row_count) & (columns < width)
        values = tl.load(x + rows * row_stride + columns, mask, 0.0).to(tl.float32)
        squares += values * values
    rstd = tl.rsqrt(tl.sum(squares, 1) / width + epsilon)[:, None]
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < row_count) & (columns < width)
        values = tl.load(x + rows * row_stride + columns, mask, 0.0).to(tl.float32)
        scale = tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
        tl.store(y + rows * width + columns, (values * rstd * scale).to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["row_count", "width"])
def _apply_softmax(
    x, y, row_count, width, PADDING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    maximum = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total = tl.full((ROWS, 1), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < row_count) & (columns < width)
        values = tl.where(mask, tl.load(x + rows * width + columns, mask).to(tl.float32), PADDING)
        new_maximum = tl.maximum(maximum, tl.max(values, 1)[:, None])
        shift = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)
        total = total * tl.exp(maximum - shift) + tl.sum(tl.exp(values - shift), 1)[:, None]
        maximum = new_maximum
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < row_count) & (columns < width)
        powers = tl.exp(tl.load(x + rows * width + columns, mask).to(tl.float32) - maximum)
        tl.store(y + rows * width + columns, (powers / total).to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["row_count", "width", "inner_size", "inner_end"])
def _multiply_tiles(a, b, c, row_count, width, inner_size, inner_end):
    rows = (tl.program_id(0).to(tl.int64) * MATMUL_TILE + tl.arange(0, MATMUL_TILE))[:, None]
    columns = (tl.program_id(1) * MATMUL_TILE + tl.arange(0, MATMUL_TILE))[None, :]
    total = tl.full((MATMUL_TILE, MATMUL_TILE), 0, tl.float32)
    for start in range(0, inner_end, MATMUL_TILE):
        inner = (start + tl.arange(0, MATMUL_TILE)).to(tl.int64)
        a_mask = (rows < row_count) & (inner[None, :] < inner_end)
        b_mask = (inner[:, None] < inner_end) & (columns < width)
        a_tile = tl.load(a + rows * inner_size + inner[None, :], a_mask, 0.0).to(tl.float32)
        b_tile = tl.load(b + inner[:, None] * width + columns, b_mask, 0.0).to(tl.float32)
        total += tl.dot(a_tile, b_tile, input_precision="ieee")
    mask = (rows < row_count) & (columns < width)
    tl.store(c + rows * width + columns, total.to(c.dtype.element_ty), mask)


def launch_on_rows(program, x, *arguments):
    """Launch `program` with tiles of 4,096 elements, whose shape suits the width of `x`."""
    row_count, width = x.shape
    tile_height, tile_width = (256, 16) if width <= 16 else (32, 128) if width <= 512 else (2, 2048)
    program[(triton.cdiv(row_count, tile_height),)](x, *arguments, tile_height, tile_width)


def make_rms_norm_kernel(has_bug):
    """The bug: the row stride is assumed to be the width."""

    def kernel(x, weight, *, epsilon):
        row_count, width = x.shape
        if x.stride(1) != 1 or x.stride(0) < width:
            x = x.contiguous()
        y = x.new_empty(x.shape)
        row_stride = width if has_bug else x.stride(0)
        launch_on_rows(
            _normalize_rows, x, weight.contiguous(), y, row_count, width, row_stride, epsilon
        )
        return y

    return kernel


def make_softmax_kernel(has_bug):
    """The bug: the lanes past the end of a row hold 0 instead of -inf."""

    def kernel(x):
        y = x.new_empty(x.shape)
        launch_on_rows(_apply_softmax, x.contiguous(), y, *x.shape, 0.0 if has_bug else -torch.inf)
        return y

    return kernel


def make_matmul_kernel(has_bug):
    """The bug: the inner dim is rounded down to a multiple of 16."""

    def kernel(a, b):
        (row_count, inner_size), width = a.shape, b.shape[1]
        c = a.new_empty((row_count, width))
        inner_end = inner_size // 16 * 16 if has_bug and inner_size > 16 else inner_size
        grid = (triton.cdiv(row_count, MATMUL_TILE.value), triton.cdiv(width, MATMUL_TILE.value))
        a, b = a.contiguous(), b.contiguous()
        _multiply_tiles[grid](a, b, c, row_count, width, inner_size, inner_end)
        return c

    return kernel


TRITON_KERNELS = {
    "rms_norm": (norms.rms_norm, make_rms_norm_kernel),
    "softmax": (softmax.softmax, make_softmax_kernel),
    "matmul": (matmul.matmul, make_matmul_kernel),
}


def restrict_dtypes(kernel, dtypes):
    @functools.wraps(kernel)
    def restricted_kernel(*inputs, **attrs):
        if inputs[0].dtype not in dtypes:
            raise opreg.UnsupportedError(f"the dtype must be one of {dtypes}")
        return kernel(*inputs, **attrs)

    return restricted_kernel


if __name__ == "__main__":
    options, dtypes = {"device": "cuda"}, [torch.float16, torch.bfloat16, torch.float32]
    if triton.knobs.runtime.interpret:
        options, dtypes = {"level": "quick"}, [torch.float16]
    for name, (op, make_kernel) in TRITON_KERNELS.items():
        for variant in ("correct", "buggy"):
            kernel = restrict_dtypes(make_kernel(has_bug=variant == "buggy"), dtypes)
            report = conform(op, kernel, arrays="torch", max_failures=1, **options)
            print(f"{variant} {name}: {report.verdict}\n{report}", flush=True)
