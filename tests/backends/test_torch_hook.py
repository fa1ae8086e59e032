"""Op calls under torch's autograd and autocast, and on its lazy views."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import opreg
from opreg.device.tensors import block_gradients
from opreg.runtime.kernels import non_differentiable
from opreg_ops import ge, relax
from support import define_op, expect_call_error, expect_error

UNARY = "types: {T: any}\ninputs: {x: 'T[N]'}\noutputs: {y: 'T[N]'}"
BINARY = "inputs: {x: 'float32[N]', w: 'float32[N]'}\noutputs: {y: 'float32[N]'}"
TWO_OUTPUTS = "inputs: {x: 'float32[N]', w: 'float32[N]'}\noutputs: {y: float32, z: float32}"
UPDATE = "inputs: {x: 'float32[N]', w: 'float32[N]'}\noutputs: {x: }"


def define_torch_op(definition, kernel):
    op = define_op(definition)
    op.kernel("torch")(kernel)
    return op


def make_parameter(value=1.0):
    return torch.full((2,), value, requires_grad=True)


def double_unrecorded(x):
    """Write raw memory, as a Triton kernel does."""
    y = torch.empty_like(x)
    y.numpy()[:] = 2 * x.detach().numpy()
    return y


def add_unrecorded(x, w):
    x.detach().numpy()[:] += w.detach().numpy()


def assert_backward_raises(tensor, *message_parts):
    with expect_error(opreg.BackendError, *message_parts):
        tensor.sum().backward(retain_graph=True)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return double_unrecorded(x)

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


class TestUnrecordedCalls:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
    @pytest.mark.parametrize(("name", "fallback"), [("numpy", False), ("torch", True)])
    def test_reference_runs_forward_and_raises_in_backward(self, name, fallback, dtype):
        op, x = define_op(UNARY, lambda x: 2 * x), torch.ones(2, dtype=dtype, requires_grad=True)
        with opreg.backend(name, fallback=fallback):
            with torch.no_grad():
                assert not op(x).requires_grad
            y = op(x)
        assert y.add_(x).tolist() == [3, 3]
        assert_backward_raises(y.abs(), "Op: on backend 'numpy'", "gradient of 'x'")

    @pytest.mark.parametrize("name", ["torch", "triton"])
    def test_raw_kernel_raises_after_cached_calls_without_grad(self, name):
        op = define_op(UNARY)
        op.kernel(name)(double_unrecorded)
        with opreg.backend(name):
            assert not any(op(torch.ones(2)).requires_grad for _ in range(2))
            assert_backward_raises(op(make_parameter()), f"on backend {name!r}")

    def test_dynamic_and_formatted_tensors(self):
        x = torch.ones(1, 2, 3, 4, requires_grad=True)
        op = define_op(
            "inputs: {x: {type: float32, formats: [NHWC]}}\noutputs: {y: float32}", np.negative
        )
        negate_each = define_op(
            """
            inputs: {xs: {type: float32, dynamic: true}}
            outputs: {ys: {type: float32, dynamic: true, count: len(xs)}}
            """,
            lambda xs: [-x for x in xs],
        )
        with opreg.backend("numpy"):
            assert_backward_raises(negate_each([x.detach(), x])[1], "gradient of 'xs'")
            assert_backward_raises(op(opreg.Formatted(x, "NHWC")), "gradient of 'x'")

    def test_partly_recorded_kernel_raises_only_for_the_lost_input(self):
        op = define_torch_op(BINARY, lambda x, w: double_unrecorded(x) * w)
        x, w = make_parameter(3.0), make_parameter()
        assert torch.autograd.grad(op(x, w).sum(), w)[0].tolist() == [6, 6]
        assert_backward_raises(op(x, w), "gradient of 'x';")
        assert_backward_raises(op(x, x * 2), "gradient of 'x';")

    @pytest.mark.parametrize("is_w_frozen", [False, True])
    def test_unrecorded_output_beside_a_recorded_one(self, is_w_frozen):
        op = define_torch_op(TWO_OUTPUTS, lambda x, w: (double_unrecorded(x), x + w))
        x = make_parameter()
        y, z = op(x, torch.ones(2, requires_grad=not is_w_frozen))
        assert torch.autograd.grad(z.sum(), x)[0].tolist() == [1, 1]
        assert_backward_raises(y, "gradient of 'x'")

    def test_parameters_after_the_call_can_be_trained(self):
        op, x, w = define_torch_op(UNARY, double_unrecorded), make_parameter(), make_parameter()
        (op(x) * w).sum().backward(inputs=[w])
        assert w.grad.tolist() == [2, 2]

    @pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
    def test_forward_mode_tangent_is_not_dropped(self):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
            result = define_torch_op(UNARY, lambda x: 2 * x)(dual)
            assert forward_ad.unpack_dual(result).tangent.tolist() == [2, 2]
            with expect_error(opreg.BackendError, "forward-mode"):
                define_torch_op(UNARY, double_unrecorded)(dual)

    def test_block_gradients_covers_outputs_and_mutated_inputs(self):
        x, buffer, host = make_parameter(), torch.zeros(2), np.ones(2)
        y, same_buffer, same_host = block_gradients(
            "all_reduce", [x, buffer], [torch.ones(2), buffer, host], mutated=[buffer]
        )
        assert same_buffer is buffer
        assert same_host is host
        for tensor in (y, buffer):
            assert_backward_raises(tensor, "all_reduce: cannot compute a gradient")


class TestRecordedCalls:
    @pytest.mark.parametrize("kernel", [lambda x: 2 * x, lambda x: Double.apply(x)])
    def test_kernel_keeps_its_own_autograd(self, kernel):
        x = make_parameter()
        (define_torch_op(UNARY, kernel)(x) + x).sum().backward()
        assert x.grad.tolist() == [3, 3]

    def test_output_that_depends_only_on_frozen_inputs_is_constant(self):
        op = define_torch_op(TWO_OUTPUTS, lambda x, w: (x * w, x + 1))
        for _ in range(2):
            w = make_parameter()
            y, z = op(torch.full((2,), 3.0), w)
            (y + z).sum().backward()
            assert (z.requires_grad, w.grad.tolist()) == (False, [3, 3])

    def test_non_differentiable_ports_are_exempt(self):
        kernel = non_differentiable("w", "z")(lambda x, w: (x * len(w), torch.ones(2)))
        x, w = make_parameter(), make_parameter()
        sum(define_torch_op(TWO_OUTPUTS, kernel)(x, w)).sum().backward()
        assert (x.grad.tolist(), w.grad) == ([2, 2], None)
        with expect_error(opreg.BackendError, "non_differentiable names an unknown port 'w'"):
            define_torch_op(UNARY, non_differentiable("w")(lambda x: x))(x)
        with expect_error(opreg.BackendError, "non_differentiable takes port names"):
            non_differentiable(kernel)


class TestRefs:
    @pytest.mark.parametrize("use_view", [False, True])
    @pytest.mark.parametrize(
        ("name", "kernel"),
        [
            ("torch", add_unrecorded),
            ("torch", lambda x, w: (x + w).detach()),
            ("numpy", lambda x, w: np.add(x, w, out=x)),
            ("numpy", lambda x, w: x + w),
        ],
    )
    def test_unrecorded_update_raises_and_increments_the_version(self, name, kernel, use_view):
        op = define_op(UPDATE)
        op.kernel(name)(kernel)
        activation, buffer, saved = make_parameter() * 1, torch.ones(2), torch.ones(2)
        loss = (make_parameter() * saved).sum()
        for base, w in ((activation, torch.ones(2)), (buffer, make_parameter()), (saved, saved)):
            ref = base[:] if use_view else base
            with opreg.backend(name):
                assert op(ref, w) is ref
            assert base.tolist() == [2, 2]
        assert_backward_raises(activation, "gradient of 'x'")
        assert_backward_raises(buffer, "gradient of 'w'")
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.parametrize("use_view", [False, True])
    @pytest.mark.parametrize("kernel", [lambda x, w: x.add_(w).exp_(), lambda x, w: (x + w).exp()])
    def test_recorded_update_keeps_its_gradient(self, kernel, use_view):
        x, w = make_parameter(0.0), make_parameter(0.0)
        base = 3 * x
        define_torch_op(UPDATE, kernel)(base[:] if use_view else base, w)
        base.sum().backward()
        assert (x.grad.tolist(), w.grad.tolist()) == ([3, 3], [1, 1])

    def test_parameter_is_updated_only_without_grad(self):
        op, x = define_torch_op(UPDATE, add_unrecorded), make_parameter()
        with expect_call_error("input 'x' is updated in place, but is a leaf", "torch.no_grad()"):
            op(x, torch.ones(2))
        with torch.no_grad():
            assert op(x, torch.ones(2)).tolist() == [2, 2]
        with torch.inference_mode():
            assert op(torch.ones(2), x).tolist() == [3, 3]


class TestLazyViews:
    def test_raw_kernel_reads_resolved_values(self):
        op, conjugate = define_torch_op(UNARY, double_unrecorded), torch.tensor([1 + 2j]).conj()
        assert (op(conjugate).item(), op(conjugate.imag).item()) == (2 - 4j, -4)

    def test_raw_kernel_updates_a_negative_view(self):
        x = torch.tensor([1 + 2j])
        ref = x.conj().imag
        assert define_torch_op(UPDATE, add_unrecorded)(ref, torch.ones(1)) is ref
        assert x.item() == 1 + 1j


@pytest.mark.parametrize("make_array", [torch.Tensor.clone, torch.Tensor.numpy])
def test_autocast_does_not_change_a_kernels_precision(make_array):
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(4, 64, generator=generator), torch.randn(64, 4, generator=generator)
    with opreg.backend("torch"), torch.autocast("cpu", torch.bfloat16):
        direct = ge.mat_mul_v3(make_array(left), make_array(right))
        registered = opreg.to_torch(ge.mat_mul_v3)(left, right)
        assert relax.concat([left.half(), left.half()]).dtype == torch.float16
        assert (left @ right).dtype == torch.bfloat16
    for result in (torch.as_tensor(direct), registered):
        torch.testing.assert_close(result, left @ right)
