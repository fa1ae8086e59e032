"""The edge cases that CANN's InferShape functions accept, with the shapes that they infer."""

import numpy as np
import pytest

import opreg
from opreg_ops import ge
from support import expect_call_error

pytestmark = pytest.mark.parametrize("backend", ["numpy", "torch"])


def make_inputs(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(-4, 5, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("op", "shapes", "subscripts", "expected_shape"),
    [
        (ge.mat_mul_v3, [(2, 4), (4, 3), (1, 3)], "mk,kn->mn", (2, 3)),
        (ge.mat_mul_v3, [(2, 4), (4,)], "mk,k->m", (2,)),
        (ge.mat_mul_v3, [(2, 4), (4,), (1,)], "mk,k->m", (2,)),
        (ge.mat_mul_v3, [(4,), (4, 3), (3,)], "k,kn->n", (3,)),
        (ge.mat_mul_v3, [(4,), (4,)], "k,k->", (1, 1)),
        (ge.batch_mat_mul_v3, [(5, 2, 4), (4, 3), (0,)], "bmk,kn->bmn", (5, 2, 3)),
        (ge.batch_mat_mul_v3, [(5, 2, 4), (4, 1), (0,)], "bmk,kn->bmn", (5, 2, 1)),
        (ge.batch_mat_mul_v3, [(5, 2, 4), (4,)], "bmk,k->bm", (5, 2)),
        (ge.batch_mat_mul_v3, [(4,), (5, 4, 3), (3,)], "k,bkn->bn", (5, 3)),
        (ge.batch_mat_mul_v3, [(3, 4), (4, 5), (2, 3, 1, 5)], "mk,kn->mn", (2, 3, 3, 5)),
    ],
)
def test_matrix_product_of_vectors_and_unusual_biases(
    backend, op, shapes, subscripts, expected_shape
):
    x1, x2, *bias = make_inputs(*shapes)
    expected = np.einsum(subscripts, x1, x2) + (bias[0] if bias and bias[0].size else 0)
    with opreg.backend(backend):
        result = op(x1, x2, *bias)
    assert result.shape == expected_shape
    assert result.ravel().tolist() == expected.ravel().tolist()


def test_batch_matrix_product_does_not_transpose_a_vector(backend):
    x1, x2 = make_inputs((4, 2), (4,))
    with opreg.backend(backend):
        assert ge.batch_mat_mul_v3(x1, x2, adj_x1=True, adj_x2=True).tolist() == (x2 @ x1).tolist()


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "message"),
    [
        (ge.mat_mul_v3, [(2, 4), (3,)], {}, "the inner dims differ"),
        (ge.mat_mul_v3, [(2, 4), (4,)], {"transpose_x2": True}, "cannot be transposed"),
        (ge.mat_mul_v3, [(2, 4), (4, 3), (2, 3)], {}, "bias must have shape [N] or [1, N]"),
        (ge.mat_mul_v3, [(), (4, 3)], {}, "must have rank 1 or 2"),
        (ge.batch_mat_mul_v3, [(), (4, 3)], {}, "must have rank 1 or more"),
        (ge.batch_mat_mul_v3, [(1, 4), (4, 3), (2, 3)], {}, "broadcast"),
    ],
)
def test_invalid_matrix_product_is_rejected(backend, op, shapes, attrs, message):
    with opreg.backend(backend), expect_call_error(message):
        op(*make_inputs(*shapes), **attrs)


@pytest.mark.parametrize("keep_dims", [False, True])
def test_reduce_sum_of_a_scalar(backend, keep_dims):
    with opreg.backend(backend):
        for axes in ([0], [-1], []):
            assert ge.reduce_sum(np.float32(3), axes, keep_dims=keep_dims).tolist() == 3
        with expect_call_error("the axis of a scalar must be 0 or -1"):
            ge.reduce_sum(np.float32(3), [1], keep_dims=keep_dims)


def test_reduce_sum_flattens_axes_of_rank_2(backend):
    (x,) = make_inputs((3, 5, 2, 2))
    with opreg.backend(backend):
        result = ge.reduce_sum(x, np.int32([[1, 2]]), keep_dims=True)
    assert result.tolist() == x.sum((1, 2), keepdims=True).tolist()
