"""Dense and grouped matrix products."""

import numpy as np
import torch

import opreg

from .attention import iter_tiles
from .pointers import check_grid_y, compute_offsets, load_elements
from .records import FLOATS, Bug, Subject


def multiply_tiles(a, b):
    """Return `a @ b` in float32, accumulated over tiles of the inner dim."""
    total = torch.zeros((*a.shape[:-1], b.shape[-1]))
    for tile in iter_tiles(a.shape[-1]):
        total += a[..., tile].float() @ b[..., tile, :].float()
    return total


@(
    opreg.reg_op("planted.MatMul")
    .datatype("T", FLOATS)
    .input("a", "T[M, K]")
    .input("b", "T[K, N]")
    .output("c", "T[M, N]")
)
def matmul(a, b):
    return a @ b


def make_matmul_kernel(bug=None):
    def kernel(a, b):
        if bug == "packed weight stale after an in-place update":
            b = vars(b).setdefault("packed_weight", b.clone())
        if bug == "K tail of one operand loaded without a mask":
            padding = -a.shape[1] % 32
            a = load_elements(a, compute_offsets((len(a), a.shape[1] + padding), a.stride()))
            b = torch.nn.functional.pad(b, (0, 0, 0, padding))
        return multiply_tiles(a, b).to(a.dtype)

    return kernel


def iter_nonempty_groups(ends):
    """Yield the index and the rows of each group that has any; `ends` is a NumPy array."""
    starts = np.concatenate([[0], ends[:-1]])
    for group in np.flatnonzero(ends > starts):
        yield group, slice(starts[group], ends[group])


@(
    opreg.reg_op("planted.GroupedWeightGradient")
    .datatype("T", FLOATS)
    .input("x", "T[M, K]")
    .input("grad_y", "T[M, N]")
    .input("ends", "int32[G]", valid={"min": 0, "max": "M", "sorted": True, "last": "M"})
    .output("grad_weight", "T[G, K, N]")
    .require("1 <= G <= 1024")
)
def grouped_weight_gradient(x, grad_y, ends):
    """Compute `x.T @ grad_y` over each expert's rows, which end at `ends`."""
    grad_weight = np.zeros((len(ends), x.shape[1], grad_y.shape[1]), x.dtype)
    for group, rows in iter_nonempty_groups(ends):
        grad_weight[group] = x[rows].T @ grad_y[rows]
    return grad_weight


def make_grouped_weight_gradient_kernel(bug=None):
    def kernel(x, grad_y, ends):
        is_uninitialized = bug == "empty groups left uninitialized" and len(x) > 0
        allocate = torch.empty if is_uninitialized else torch.zeros
        grad_weight = allocate((len(ends), x.shape[1], grad_y.shape[1]), dtype=x.dtype)
        for group, rows in iter_nonempty_groups(ends.numpy()):
            grad_weight[group] = multiply_tiles(x[rows].T, grad_y[rows])
        return grad_weight

    return kernel


@(
    opreg.reg_op("planted.BatchGemm")
    .datatype("T", FLOATS)
    .input("c", "T[B, M, N]")
    .input("a", "T[B, M, K]")
    .input("b", "T[B, K, N]")
    .output("c")
    .attr("beta", float, 0.0, choices=[0.0, 0.5, 1.0])
)
def batch_gemm(c, a, b, *, beta):
    """Set `c` to `a @ b + beta * c`. As in BLAS, `c` is not read if `beta` is 0."""
    return a @ b + beta * c if beta else a @ b


def make_batch_gemm_kernel(bug=None):
    def kernel(c, a, b, *, beta):
        batch_size, _, width = c.shape
        if bug == "matrix-vector batch mapped to gridDim.y" and width == 1:
            check_grid_y(batch_size)
        total = multiply_tiles(a, b)
        if beta:
            total += beta * c.float()
        elif bug == "partial tiles read the output when beta is 0":
            total[..., width // 16 * 16 :] += beta * c[..., width // 16 * 16 :].float()
        return c.copy_(total)

    return kernel


@(
    opreg.reg_op("planted.Int8MatMul")
    .input("a", "int8[M, K]")
    .input("b", "int8[K, N]")
    .output("c", "int32[M, N]")
    .require("K <= 65536")
)
def int8_matmul(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int32)


def make_int8_matmul_kernel(bug=None):
    def find_extreme_pairs(x):
        """Return 1 where columns `i` and `i + 8` of a block of 16 are both -128."""
        padded = torch.nn.functional.pad(x, (0, -x.shape[1] % 16))
        blocks = padded.unflatten(1, (padded.shape[1] // 16, 2, 8))
        return (blocks == -128).all(2).flatten(1).double()

    def kernel(a, b):
        c = a.double() @ b.double()
        if bug == "two products summed in int16":  # Only 2 * (-128) ** 2 overflows.
            c -= 2**16 * (find_extreme_pairs(a) @ find_extreme_pairs(b.T).T)
        return c.int()

    return kernel


def make_int8_matmul_sample(_randn):
    generator = np.random.default_rng(0)
    return [generator.integers(-128, 128, shape, np.int8) for shape in [(150, 300), (300, 200)]], {}


@(
    opreg.reg_op("planted.GroupedMatMul")
    .datatype("T", FLOATS)
    .input("x", "T[M, K]")
    .input("weight", "T[G, K, N]")
    .input("ends", "int32[G]", valid={"min": 0, "max": "M", "sorted": True})
    .output("y", "T[M, N]")
    .require("1 <= G <= 1024")
)
def grouped_matmul(x, weight, ends):
    """Multiply each expert's rows by its weight. Rows past the last group are padding, and 0."""
    y = np.zeros((len(x), weight.shape[2]), x.dtype)
    for group, rows in iter_nonempty_groups(ends):
        y[rows] = x[rows] @ weight[group]
    return y


def make_grouped_matmul_kernel(bug=None):
    def kernel(x, weight, ends):
        y = torch.empty((len(x), weight.shape[2]), dtype=x.dtype)
        for group, rows in iter_nonempty_groups(ends.numpy()):
            y[rows] = multiply_tiles(x[rows], weight[group])
        if bug != "padding rows left uninitialized":
            y[ends[-1] :] = 0
        return y

    return kernel


SUBJECTS = [
    Subject(
        matmul,
        make_matmul_kernel,
        lambda randn: ([randn(150, 300), randn(300, 200)], {}),
        [
            Bug(
                "K tail of one operand loaded without a mask", "memory", "triton-lang/triton#10772"
            ),
            Bug(
                "packed weight stale after an in-place update",
                "state",
                "ooples/AiDotNet.Tensors#583",
                is_held_out=True,
            ),
        ],
    ),
    Subject(
        grouped_weight_gradient,
        make_grouped_weight_gradient_kernel,
        lambda randn: ([randn(150, 64), randn(150, 96), np.array([31, 70, 99, 150], np.int32)], {}),
        [Bug("empty groups left uninitialized", "uninitialized", "meta-pytorch/MSLK#158")],
    ),
    Subject(
        batch_gemm,
        make_batch_gemm_kernel,
        lambda randn: ([randn(3, 50, 70), randn(3, 50, 300), randn(3, 300, 70)], {}),
        [
            Bug(
                "matrix-vector batch mapped to gridDim.y",
                "size",
                "ml-explore/mlx#3858",
                is_held_out=True,
            ),
            Bug(
                "partial tiles read the output when beta is 0",
                "values",
                "robertknight/rten#81",
                is_held_out=True,
            ),
        ],
    ),
    Subject(
        int8_matmul,
        make_int8_matmul_kernel,
        make_int8_matmul_sample,
        [
            Bug(
                "two products summed in int16",
                "values",
                "microsoft/onnxruntime#31573",
                is_held_out=True,
            ),
        ],
    ),
    Subject(
        grouped_matmul,
        make_grouped_matmul_kernel,
        lambda randn: (
            [randn(150, 64), randn(4, 64, 96), np.array([31, 70, 99, 150], np.int32)],
            {},
        ),
        [
            Bug(
                "padding rows left uninitialized",
                "uninitialized",
                "AMD-AGI/Primus-Turbo#408",
                is_held_out=True,
            ),
        ],
    ),
]
