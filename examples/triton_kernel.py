"""ge.Gelu as a Triton kernel, tested on a CUDA device."""

import sys

import triton
import triton.language as tl

import opreg
from opreg_ops import ge

BLOCK = 1024


@triton.jit
def _gelu(x_pointer, y_pointer, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_pointer + offsets, mask=offsets < count).to(tl.float32)
    y = x * tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    tl.store(y_pointer + offsets, y.to(y_pointer.dtype.element_ty), mask=offsets < count)


@ge.gelu.kernel("triton")
def gelu(x, *, output_types):
    y = opreg.empty(output_types, like=x)
    if x.numel():
        _gelu[(triton.cdiv(x.numel(), BLOCK),)](x.contiguous(), y, x.numel(), BLOCK=BLOCK)
    return y


if __name__ == "__main__":
    report = opreg.testing.conform(ge.gelu, "triton", arrays="torch", device="cuda")
    print(report)
    sys.exit(not report.ok)
