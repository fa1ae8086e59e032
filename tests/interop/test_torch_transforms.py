"""Plain op functions on meta, fake, batched and distributed tensors."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import opreg
from opreg_ops import ge, relax
from support import T, define_op, expect_call_error, expect_error

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SCALE = "inputs: {x: 'float32[M, N]', w: 'float32[N]'}\noutputs: {y: 'float32[M, N]'}\n"


def define_scale(extra_keys="", shapes=None):
    """Return an op whose kernel and backward read raw memory."""
    op = define_op(SCALE + extra_keys)

    @op.kernel("torch")
    def multiply(x, w):
        if shapes is not None:
            shapes.append(tuple(x.shape))
        return torch.from_numpy(x.numpy(force=True) * w.numpy(force=True))

    @op.backward
    def compute_gradients(grad_y, x, w):
        grad_y, x, w = (tensor.numpy(force=True) for tensor in (grad_y, x, w))
        return {"x": torch.from_numpy(grad_y * w), "w": torch.from_numpy((grad_y * x).sum(0))}

    return op


class TestTensorsWithoutValues:
    def test_meta_tensors_run_no_kernel_even_after_a_real_call(self):
        op = define_scale()
        op(torch.ones(2, 3), torch.ones(3))
        x, w = (torch.ones(shape, device="meta", requires_grad=True) for shape in ((2, 3), (3,)))
        op(x, w).sum().backward()
        assert (x.grad.shape, w.grad.shape, w.grad.is_meta) == ((2, 3), (3,), True)
        with expect_call_error("Op: input 'w'"):
            op(x, w[:2])

    def test_fake_tensors_need_no_kernel_and_keep_their_device(self):
        reference_only = define_op(SCALE, np.multiply)
        with FakeTensorMode():
            x = torch.empty(2, 3, device="meta")
            assert reference_only(x, x[0]).shape == (2, 3)
            assert ge.add(torch.tensor(2.0), x).is_meta
            assert ge.gather_v2(torch.ones(2, 3), torch.tensor([0]), torch.tensor(1)).shape == (
                2,
                1,
            )

    def test_graph_runs_on_meta_tensors(self):
        graph = opreg.trace(define_scale(), T("float32", (2, 3)), T("float32", (3,)))
        x = torch.empty(2, 3, device="meta")
        assert [graph(x, x[0]).shape for _ in range(2)] == [(2, 3), (2, 3)]

    def test_make_fx_records_a_raw_kernel_as_an_op(self):
        op, x = define_scale(), torch.ones(2, 3)
        op(x, x[0])
        assert_close(make_fx(lambda x: op(x, x[0]))(x)(2 * x), 4 * x)

    def test_sparse_input_is_refused(self):
        sparse = torch.eye(3).to_sparse()
        with expect_error(opreg.OpregError, "Add"):
            ge.add(sparse, sparse)


class TestFunctionTransforms:
    @pytest.mark.parametrize(
        ("extra_keys", "in_dims", "kernel_shapes"),
        [
            ("", (0, None), [(2, 3)] * 4),
            ("splits: M", (0, None), [(8, 3)]),
            ("splits: M", (2, 1), [(2, 3)] * 4),
            ("splits: [M, N]", (None, 1), [(2, 12)]),
        ],
    )
    def test_vmap_is_one_call_where_the_op_splits(self, extra_keys, in_dims, kernel_shapes):
        shapes = []
        inputs = [
            torch.randn(shape) if dim is None else torch.randn(4, *shape).movedim(0, dim)
            for shape, dim in zip(((2, 3), (3,)), in_dims, strict=True)
        ]
        actual = torch.vmap(define_scale(extra_keys, shapes), in_dims)(*inputs)
        assert_close(actual, torch.vmap(torch.mul, in_dims)(*inputs))
        assert shapes == kernel_shapes

    def test_vmap_keeps_the_meaning_of_an_axis_and_accepts_an_empty_batch(self):
        x = torch.randn(3, 2, 4, 5)
        flip = torch.vmap(torch.vmap(lambda x: relax.flip(x, axis=0)))
        assert_close(flip(x), x.flip(2))
        assert torch.vmap(define_scale())(torch.ones(0, 2, 3), torch.ones(0, 3)).shape == (0, 2, 3)

    def test_vmap_updates_only_a_batched_ref(self):
        op = define_op("inputs: {x: 'float32[N]', w: 'float32[N]'}\noutputs: {x: }")
        op.kernel("torch")(lambda x, w: x.add_(w))
        x = torch.zeros(2, 1)
        torch.vmap(op)(x, torch.tensor([[1.0], [2.0]]))
        assert x.tolist() == [[1], [2]]
        with expect_call_error("input 'x' is updated in place, so vmap must map over it"):
            torch.vmap(op, (None, 0))(x[0], x)

    @pytest.mark.parametrize("has_backward", [False, True])
    @pytest.mark.parametrize(
        "transform",
        [
            lambda f: torch.func.grad(lambda x, w: f(x, w).sin().sum(), (0, 1)),
            lambda f: torch.func.jacrev(f, (0, 1)),
            lambda f: torch.vmap(
                torch.func.grad(lambda x, w: f(x[None], w).sin().sum(), 1), (0, None)
            ),
            lambda f: torch.func.grad(
                lambda x, w: torch.vmap(f, (0, None))(x[:, None], w).sin().sum(), 1
            ),
        ],
        ids=["grad", "jacrev", "vmap_of_grad", "grad_of_vmap"],
    )
    def test_gradient_transforms(self, transform, has_backward):
        op = define_scale() if has_backward else define_op(SCALE)
        if not has_backward:
            op.kernel("torch")(lambda x, w: x * w)
        x, w = torch.randn(2, 3), torch.randn(3)
        assert_close(transform(op)(x, w), transform(torch.mul)(x, w))

    def test_transforms_compile(self):
        op, x, w = define_scale("splits: M"), torch.randn(2, 4, 3), torch.randn(3)

        def transform(f):
            return torch.vmap(torch.func.grad(lambda x, w: f(x, w).sin().sum(), 1), (0, None))

        compiled = torch.compile(transform(op), backend="aot_eager", fullgraph=True)
        assert_close(compiled(x, w), transform(torch.mul)(x, w))

    def test_higher_derivatives_raise(self):
        op, x = define_scale(), torch.ones(1, 1)
        gradient = torch.func.grad(lambda x: op(x, x[0]).sum())
        with expect_error(opreg.BackendError, "Op: ", "no second derivative"):
            torch.func.grad(lambda x: gradient(x).sum())(x)
        with expect_error(opreg.BackendError, "Op: ", "forward-mode"):
            torch.func.jvp(lambda x: op(x, x[0]), (x,), (x,))


@pytest.fixture(scope="module")
def process_group():
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
class TestDTensor:
    @pytest.mark.parametrize(
        ("placements", "expected"),
        [
            (([Shard(0), Replicate()], [Replicate(), Shard(1)]), (Shard(0), Shard(1))),
            (([Shard(1), Shard(0)], [Shard(0), Replicate()]), (Partial(), Shard(0))),
            (([Shard(1), Shard(1)], [Replicate(), Replicate()]), (Partial(), Partial())),
            (([Replicate(), Replicate()], [Replicate(), Replicate()]), (Replicate(), Replicate())),
        ],
    )
    def test_values_and_gradients_on_four_simulated_ranks(self, placements, expected):
        tensors = [torch.randn(shape, requires_grad=True) for shape in ((4, 8), (8, 6), (6,))]
        product = torch.addmm(tensors[2], *tensors[:2])
        gradients = torch.autograd.grad(product.sin().sum(), tensors)
        with LocalTensorMode(4):
            mesh = init_device_mesh("cpu", (2, 2))
            inputs = [
                distribute_tensor(tensor.detach(), mesh, placement).requires_grad_()
                for tensor, placement in zip(tensors, (*placements, [Replicate()] * 2), strict=True)
            ]
            result = ge.mat_mul_v3(*inputs)
            assert result.placements == expected
            full = result.full_tensor()
            full.sin().sum().backward()
            actual = [full, *(tensor.grad.full_tensor() for tensor in inputs)]
        for local, value in zip(actual, (product, *gradients), strict=True):
            for rank_value in getattr(local, "_local_tensors", {0: local}).values():
                assert_close(rank_value, value)

    def test_only_declared_dims_stay_sharded(self):
        mesh, shapes = init_device_mesh("cpu", (4,)), []
        op, w = define_scale("splits: M", shapes), distribute_tensor(torch.ones(8), mesh)
        for rows, dim, expected in ((8, 0, Shard(0)), (8, 1, Replicate()), (6, 0, Replicate())):
            x = distribute_tensor(torch.ones(rows, 8), mesh, [Shard(dim)])
            assert op(x, w).placements == (expected,)
        x = distribute_tensor(torch.ones(8, 8), mesh, [Shard(0)])
        compiled = torch.compile(lambda x, w: op(x, w), backend="aot_eager", fullgraph=True)
        assert (
            compiled(x, w).placements
            == opreg.to_torch(op, "sharded")(x, w).placements
            == (Shard(0),)
        )
        assert shapes == [(2, 8), (8, 8), (6, 8), (2, 8), (2, 8)]
        with expect_call_error("input 'w' must be a DTensor"):
            op(x, torch.ones(8))
