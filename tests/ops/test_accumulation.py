"""The rounding error of a sum does not grow with its number of terms.

Equal terms are the worst case, and their exact sum is a product.
"""

import numpy as np
import pytest

import opreg
from opreg_ops import ge, relax

TERM = np.float32(0.1)
TERM_COUNT = 2**22 + 5
TOLERANCE = 2**-17


@pytest.mark.parametrize("stride", [1, 2])
def test_norms_of_a_wide_row(stride):
    x = np.full((1, TERM_COUNT * stride), TERM)[:, ::stride]
    ones = np.ones(TERM_COUNT, np.float32)
    rstd = 1 / float(TERM)
    np.testing.assert_allclose(ge.rms_norm(x, ones, epsilon=0).rstd, rstd, TOLERANCE)
    np.testing.assert_allclose(ge.add_rms_norm(x, x, ones, epsilon=0).rstd, rstd / 2, TOLERANCE)
    x[:, ::2] *= -1
    variance = ge.layer_norm(x, ones, ones, begin_norm_axis=1, begin_params_axis=1).variance
    np.testing.assert_allclose(variance, float(TERM) ** 2, TOLERANCE)


@pytest.mark.parametrize("op", [ge.mat_mul_v3, ge.batch_mat_mul_v3])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (1, 2), (2, 2)])
def test_matrix_product_with_a_long_inner_dim(op, row_count, column_count):
    x1 = np.full((row_count, TERM_COUNT), TERM)
    x2 = np.ones((TERM_COUNT, column_count), np.float32)
    np.testing.assert_allclose(op(x1, x2), float(TERM) * TERM_COUNT, 2 * TOLERANCE)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_scatter_add_with_many_duplicates(backend, dtype):
    count = 2**18
    data, indices = np.zeros(2, dtype), np.zeros(count, np.int64)
    updates = np.full(count, TERM, dtype)
    with opreg.backend(backend):
        results = [
            relax.scatter_elements(data, indices, updates, reduction="add"),
            relax.scatter_nd(data, indices[:, None], updates, reduction="add"),
            relax.index_put(data, [indices], updates, accumulate=True),
        ]
    np.testing.assert_allclose(results, [[float(TERM) * count, 0]] * 3, TOLERANCE)
