"""The default error model and the profiles, on calls that are generated without a case search."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional

import opreg
from opreg.backends.torch import BACKEND
from opreg.infer.validity import ElementBounds
from opreg.testing.cases.values import VALUE_SCENARIOS, generate_inputs
from opreg.testing.comparison import Comparator
from opreg.testing.golden import compute_golden_outputs
from support import define_op

FLOATS = ["float16", "bfloat16", "float32"]
ATTENTION_INPUTS = "q: 'T[H, L, D]', k: 'T[H, S, D]', v: 'T[H, S, D]'"


def define_float_op(inputs, output, reference):
    return define_op(
        f"types: {{T: [{', '.join(FLOATS)}]}}\ninputs: {{{inputs}}}\noutputs: {{y: '{output}'}}",
        reference,
    )


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def attend(q, k, v, mask=True):
    return np.exp(log_softmax(np.where(mask, q @ k.mT / q.shape[-1] ** 0.5, -np.inf))) @ v


def normalize(x):
    centered = x - x.mean(-1, keepdims=True)
    return centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)


def compute_loss(x, t):
    return np.where(t < 0, 0, -np.take_along_axis(log_softmax(x), t.clip(0)[:, None], 1)[:, 0])


ROWS = "x: 'T[L, S]'"
TARGETS = "t: {type: 'int64[L]', valid: {min: 0, max: S - 1, sentinels: [-100]}}"
ATTENTION = define_float_op(ATTENTION_INPUTS, "T[H, L, D]", lambda q, k, v: attend(q, k, v))
MASKED = define_float_op(f"{ATTENTION_INPUTS}, mask: 'bool[L, S]'", "T[H, L, D]", attend)
CAUSAL = define_float_op(
    ATTENTION_INPUTS, "T[H, L, D]", lambda q, k, v: attend(q, k, v, np.tri(q.shape[1], k.shape[1]))
)
SOFTMAX = define_float_op(ROWS, "T[L, S]", lambda x: np.exp(log_softmax(x)))
LAYER_NORM = define_float_op(ROWS, "T[L, S]", normalize)
CUMSUM = define_float_op(ROWS, "T[L, S]", lambda x: x.cumsum(-1))
MATMUL = define_float_op("a: 'T[L, S]', b: 'T[S, D]'", "T[L, D]", lambda a, b: a @ b)
LOSS = define_float_op(f"{ROWS}, {TARGETS}", "float32[L]", compute_loss)


def compare(op, inputs, actual, profile="default"):
    (expected,) = compute_golden_outputs(op.operator, inputs, {}, None, np.random.default_rng(0))
    actual = opreg.cast(actual, expected.dtype)
    return Comparator(profile, {}, ["y"]).compare_output(expected, actual).failure


def find_failure(op, kernel, distribution, dtype, length, seed=0):
    sizes = {"H": 1, "L": 5, "D": 3, "S": length}
    types = [
        opreg.TensorType(
            dtype if port.dtype == "T" else port.dtype[0],
            [sizes[name] for name in port.shape.strip("[]").split(", ")],
        )
        for port in op.spec.inputs
    ]
    bounds = [[ElementBounds(0, length - 1)] if port.valid else None for port in op.spec.inputs]
    inputs = generate_inputs(op.spec, types, bounds, distribution, np.random.default_rng(seed))
    actual = kernel(*map(BACKEND.arrays.from_host, inputs))
    return compare(op, inputs, BACKEND.arrays.to_host(actual))


def attend_with_torch(*inputs):
    return functional.scaled_dot_product_attention(*(x[None] for x in inputs))[0]


def attend_with_rounded_scores(q, k, v):
    return (q * q.shape[-1] ** -0.5 @ k.mT).float().softmax(-1).to(q.dtype) @ v


CORRECT_KERNELS = {
    "attention": (ATTENTION, attend_with_torch),
    "masked attention": (MASKED, attend_with_torch),
    "causal attention": (CAUSAL, partial(functional.scaled_dot_product_attention, is_causal=True)),
    "16-bit scores and probabilities": (ATTENTION, attend_with_rounded_scores),
    "softmax": (SOFTMAX, lambda x: x.softmax(-1)),
    "layer norm": (LAYER_NORM, lambda x: functional.layer_norm(x, x.shape[-1:])),
    "cumsum": (CUMSUM, lambda x: x.cumsum(-1)),
    "matmul": (MATMUL, torch.matmul),
    "cross-entropy": (LOSS, lambda x, t: functional.cross_entropy(x.float(), t, reduction="none")),
}


@pytest.mark.parametrize("name", CORRECT_KERNELS)
def test_torch_kernel_passes_in_every_value_scenario(name):
    op, kernel = CORRECT_KERNELS[name]
    scenarios = [s for s in VALUE_SCENARIOS if not s.applies_to or s.applies_to(op.spec)]
    calls = [*product([scenario.values for scenario in scenarios], FLOATS, [37])]
    calls += [("normal", dtype, 1) for dtype in FLOATS]
    calls += [("positive mean", FLOATS[len(name) % 3], 131_072)]
    for seed, call in enumerate(calls):
        assert find_failure(op, kernel, *call, seed) is None, call


def multiply_with_narrow_accumulator(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for left, right in zip(a.split(64, 1), b.split(64), strict=True):
        total = (total.float() + left.float() @ right.float()).to(a.dtype)
    return total


def normalize_with_raw_moments(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt(((x * x).mean(-1, keepdim=True) - mean**2).clamp(0) + 1e-5)


@pytest.mark.parametrize(
    ("op", "kernel", "distribution", "dtype", "length"),
    [
        (
            LOSS,
            lambda x, t: CORRECT_KERNELS["cross-entropy"][1](x, t) * 1.01,
            "normal",
            "bfloat16",
            37,
        ),
        (MATMUL, multiply_with_narrow_accumulator, "normal", "bfloat16", 4096),
        (MATMUL, multiply_with_narrow_accumulator, "normal", "float16", 4096),
        (MATMUL, lambda a, b: a[:, :-1] @ b[:-1], "positive mean", "bfloat16", 32_769),
        (LAYER_NORM, normalize_with_raw_moments, "large mean:0", "float32", 37),
    ],
    ids=["1% in a loss", "bfloat16 sum", "float16 sum", "dropped tail", "raw moments"],
)
def test_small_error_fails(op, kernel, distribution, dtype, length):
    assert any(find_failure(op, kernel, distribution, dtype, length, seed) for seed in range(6))


def test_correct_output_needs_no_perturbed_runs():
    calls = []
    op = define_float_op(ROWS, "T[L, S]", lambda x: calls.append(x.dtype) or np.exp(x))
    assert find_failure(op, torch.exp, "normal", "bfloat16", 300) is None
    assert calls == [np.float32, np.float64]


nan, inf = np.nan, np.inf


@pytest.mark.parametrize("profile", ["default", "torch"])
@pytest.mark.parametrize(
    ("reference", "x", "actual", "passes"),
    [
        (lambda x: x - x, [inf, 1], [7, 0], True),
        (lambda x: x * [0, 1], [nan, 1], [0, 1], True),
        (lambda x: x + 1, [nan, 1], [1, 2], False),
        (lambda x: x + 1, [nan, 1], [nan, nan], False),
        (np.sqrt, [-1, 4], [0, 2], False),
        (lambda x: x * [0, 1] / [0, 1], [3, 1], [0, 1], True),
        (lambda x: x * [0, 1] / [0, 1], [3, 1], [5, 1], False),
        (lambda x: x + 1, [inf, 1], [nan, 2], True),
        (lambda x: x + 1, [-inf, 1], [nan, 2], False),
        (lambda x: x + 1, [inf, 1], [-inf, 2], False),
    ],
)
def test_non_finite_golden(reference, x, actual, passes, profile):
    op = define_float_op(ROWS, "T[L, S]", reference)
    assert (compare(op, [np.float32([x])], np.float32([actual]), profile) is None) == passes


@pytest.mark.parametrize(("x", "passes"), [(32_752, True), (30_000, False)])
def test_overflow_passes_only_near_the_largest_float(x, passes):
    op = define_float_op(ROWS, "T[L, S]", lambda x: 2 * x)
    assert (compare(op, [np.float16([[x]])], [[inf]]) is None) == passes


@pytest.mark.parametrize(
    ("profile", "golden", "uniform_error", "single_error", "passes"),
    [
        ("ttk_mixed", 1, 2**-10, 0.008, True),
        ("ttk_mixed", 1, 1.1 * 2**-10, 0, False),
        ("ttk_mixed", 1, 0, 0.011, False),
        ("ttk_cross_check_l0", 1, 1.9 * 2**-14, 0, True),
        ("ttk_cross_check_l1", 1, 1.9 * 2**-14, 0, False),
        ("ttk_cross_check_l1", 1, 0, 4.9 * 2**-14, True),
        ("ttk_cross_check_l2", 1, 0, 2.1 * 2**-14, False),
        ("ttk_cross_check_l2", 0, 0, 2**-20, True),
        ("ttk_cross_check_l0", 0, 2**-29, 0, False),
    ],
)
def test_ops_test_kit_thresholds(profile, golden, uniform_error, single_error, passes):
    op = define_op("outputs: {y: 'float32[200]'}", lambda: np.full(200, float(golden)))
    actual = golden + uniform_error + single_error * np.eye(200)[0]
    assert (compare(op, [], actual, profile) is None) == passes
