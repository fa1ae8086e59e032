import numpy as np
import pytest
import torch

import opreg
from opreg_ops import ge
from support import T, expect_call_error


@pytest.mark.parametrize(
    ("dtype", "ulp"), [("float32", 2**-21), ("float16", 2**-10), ("bfloat16", 2**-7)]
)
@pytest.mark.parametrize(
    ("shape", "rank"), [((17,), 1), ((3, 5, 64), 1), ((2, 3, 4), 2), ((0, 4), 1)]
)
def test_add_rms_norm_matches_torch_in_float64(dtype, ulp, shape, rank):
    random = np.random.default_rng(0)
    inputs = [opreg.cast(random.normal(size=s), dtype) for s in (shape, shape, shape[-rank:])]
    x1, x2, gamma = (torch.from_numpy(array.astype(np.float64)) for array in inputs)
    x = x1 + x2
    y = torch.nn.functional.rms_norm(x, gamma.shape, gamma, 1e-3)
    rstd = torch.rsqrt(x.square().mean(list(range(-rank, 0)), keepdim=True) + 1e-3)
    results = ge.add_rms_norm(*inputs, epsilon=1e-3)
    assert [str(result.dtype) for result in results] == [dtype, "float32", dtype]
    for result, expected in zip(results, (y, rstd, x), strict=True):
        np.testing.assert_allclose(
            result.astype(np.float64), expected.numpy(), ulp, 1e-7, strict=True
        )


def test_huge_values_do_not_overflow():
    x = np.full(4, 1e30, np.float32)
    np.testing.assert_allclose(ge.add_rms_norm(x, x, np.ones(4, np.float32)).y, 1, 1e-6)


def test_add_rms_norm_dtype_and_rank_constraints():
    x, gamma = T("float16", ("N", 4096)), T("float16", (4096,))
    assert ge.add_rms_norm.infer(x, x, gamma, target="ascend310p") == (x, T("float32", ("N", 1)), x)
    with expect_call_error(
        "AddRmsNorm on ascend310p: gamma is float32, but x1 set T to float16. "
        "Nearest supported: x1, x2, gamma all float16."
    ):
        ge.add_rms_norm.infer(x, x, T("float32", (4096,)), target="ascend310p")
    with expect_call_error("must be float16 or float32, got bfloat16"):
        ge.add_rms_norm.infer(*[T("bfloat16")] * 3, target="ascend310p")
    with expect_call_error("requires len(D) >= 1"):
        ge.add_rms_norm.infer(x, x, T("float16", ()))
