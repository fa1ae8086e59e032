"""Declared backward functions under eager autograd."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import opreg
from support import T, define_op, expect_call_error, expect_error, make_op_yaml

PRODUCT = """
types: {T: floating}
inputs: {x: 'T[N]', w: 'T[N]'}
attrs: {scale: {type: float, default: 2.0}}
outputs: {y: 'T[N]'}
"""
UPDATE = "types: {T: floating}\ninputs: {x: 'T[N]', w: 'T[N]'}\noutputs: {x: , y: 'T[N]'}"


def make_leaf(*values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def multiply_unrecorded(x, w, *, scale):
    return torch.from_numpy(x.detach().numpy() * w.detach().numpy() * scale)


def compute_product_gradients(grad_y, x, w, *, scale):
    return {"x": grad_y * w * scale, "w": grad_y * x * scale}


def define_product(backward=compute_product_gradients):
    op = define_op(PRODUCT, lambda x, w, *, scale: x * w * scale)
    op.kernel("torch")(multiply_unrecorded)
    op.kernel("raw")(multiply_unrecorded)
    op.backward(backward)
    return op


@pytest.mark.parametrize("name", ["numpy", "torch", "raw"])
def test_backward_applies_on_every_backend(name):
    op, x, w = define_product(), make_leaf(1, 2), make_leaf(3, 4)
    with opreg.backend(name):
        assert gradcheck(op, (x, w))
        assert gradgradcheck(op, (x, w))
        y = op(x, w, scale=10.0)
    y.mul_(2).backward(torch.tensor([1.0, -1.0]))
    assert (x.grad.tolist(), w.grad.tolist()) == ([60, -80], [20, -40])


def test_backward_applies_on_a_backend_with_its_own_arrays():
    class DeviceArray:
        def __init__(self, data):
            self.data, self.dtype, self.shape = data, data.dtype, data.shape

    class DeviceArrays(opreg.Arrays):
        def accepts(self, array_type):
            return array_type is DeviceArray

        def to_host(self, array):
            return array.data

        def from_host(self, array, like=None):
            return DeviceArray(array)

        def write(self, destination, source):
            destination.data[...] = source.data

    opreg.register_backend(opreg.Backend("gradient_device", DeviceArrays()))
    op = define_product()
    op.kernel("gradient_device")(lambda x, w, *, scale: DeviceArray(x.data * w.data * scale))
    with opreg.backend("gradient_device"):
        assert gradcheck(op, (make_leaf(1, 2), make_leaf(3, 4)))


def test_backward_named_in_yaml_gets_the_callers_dtype(write):
    write(
        "square.py",
        """
        def forward(x):
            return x * x

        def backward(grad_y, x):
            return {"x": 2 * x * grad_y}
        """,
    )
    body = "inputs: {x: bfloat16}\noutputs: {y: bfloat16}\nreference: square:forward\n"
    op = opreg.load(write("ops.yaml", make_op_yaml(body + "backward: square:backward")))["Op"]
    x = make_leaf(3, dtype=torch.bfloat16)
    with opreg.backend("numpy"):
        op(x).sum().backward()
    assert x.grad.tolist() == [6]


def test_backward_runs_in_the_scope_of_the_forward_call():
    marker = define_op("inputs: {x: 'float64[N]'}\noutputs: {y: 'float64[N]'}", lambda x: x + 1)
    marker.kernel("torch")(lambda x: x + 100)
    op, x = define_product(lambda grad_y: {"x": marker(grad_y)}), make_leaf(1)
    with opreg.backend("numpy"):
        y = op(x, x.detach())
    y.sum().backward()
    assert x.grad.tolist() == [2]


def test_only_requested_tensors_are_saved():
    op = define_product(
        lambda grad_y, w, x_shape, x_dtype: {"x": (grad_y * w).view(x_shape).to(x_dtype)}
    )
    leaf = make_leaf(1, 2)
    x, w = leaf * 1, torch.full((2,), 3.0, dtype=torch.float64)
    y = op(x, w)
    references = [weakref.ref(tensor) for tensor in (x, w, y)]
    loss = y.sum()
    gc.disable()
    try:
        del x, w, y
        assert [reference() is None for reference in references] == [True, False, True]
    finally:
        gc.enable()
    loss.backward()
    assert leaf.grad.tolist() == [3, 3]


def test_optional_and_dynamic_ports():
    op = define_op(
        """
        inputs: {xs: {type: float64, dynamic: true}, bias: {type: float64, optional: true}}
        outputs: {ys: {type: float64, dynamic: true, count: len(xs)}, length: 'int64[]'}
        """,
        lambda xs, bias: ([np.exp(x + (0 if bias is None else bias)) for x in xs], len(xs)),
    )
    needs = []

    @op.backward
    def compute_gradients(grad_ys, grad_length, ys, needs_grad):
        needs.append((needs_grad, grad_length))
        products = [gradient * y for gradient, y in zip(grad_ys, ys, strict=True)]
        return {"xs": products, "bias": sum(products)}

    a, b, bias = make_leaf(0.1, 0.2), make_leaf(0.3, 0.4), make_leaf(0.5, 0.6)
    with opreg.backend("numpy"):
        assert gradcheck(lambda a, b, bias: op([a, b], bias).ys, (a, b, bias))
        assert gradcheck(lambda b: op([a.detach(), b]).ys[1], (b,))
    assert (needs[0], needs[-1]) == (({"xs", "bias"}, None), ({"xs"}, None))


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_ref_is_saved_before_its_update(name):
    op = define_op(UPDATE, lambda x, w: (x * w, x + w))
    op.kernel("torch")(lambda x, w: (lambda y: (x.mul_(w), y))(x + w))
    op.backward(lambda grad_x, grad_y, x, w: {"x": grad_x * w + grad_y, "w": grad_x * x + grad_y})

    def update_view(x, w):
        base = x * 1
        view = base[1:]
        ref, y = op(view, w)
        assert ref is view
        return base, y

    with opreg.backend(name):
        assert gradcheck(update_view, (make_leaf(1, 2, 3), make_leaf(4, 5)))
        with expect_call_error("is a leaf tensor"):
            op(make_leaf(1), make_leaf(1))


def test_formatted_tensors_keep_their_format():
    port = "{type: 'float32[N, H, W, C]', formats: [NHWC]}"
    op = define_op(f"inputs: {{x: {port}}}\noutputs: {{y: {port}}}", np.negative)
    op.backward(lambda grad_y: {"x": op(grad_y)})
    x = torch.ones(1, 2, 3, 4, requires_grad=True)
    with opreg.backend("numpy"):
        op(opreg.Formatted(x, "NHWC")).data.sum().backward()
    assert x.grad.unique().tolist() == [-1]


def test_graph_is_differentiated_on_every_run():
    op = define_product()
    graph = opreg.trace(lambda x, w: op(op(x, w), w), T("float64", (2,)), T("float64", (2,)))
    for name in ("numpy", "raw"):
        with opreg.backend(name):
            assert gradcheck(graph, (make_leaf(1, 2), make_leaf(3, 4)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tangent_uses_the_kernels_own_autograd():
    op = define_product()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(make_leaf(1), torch.ones(1, dtype=torch.float64))
        with expect_error(opreg.BackendError, "forward-mode"):
            op(dual, dual)
        op.kernel("torch")(lambda x, w, *, scale: x * w * scale)
        assert forward_ad.unpack_dual(op(dual, dual)).tangent.tolist() == [4]


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda grad_z: {}, "takes an unknown name 'grad_z'; did you mean 'grad_"),
        (lambda grad_y, scal=1.0: {}, "unknown name 'scal'; did you mean 'scale'"),
        (lambda **values: {}, "receives its arguments by name, but 'values' is variadic"),
        (opreg.non_differentiable("z")(lambda x: {}), "marks an unknown port 'z'"),
        ("module:function", "must be a Python function"),
    ],
)
def test_bad_backward_is_refused_when_registered(backward, message):
    with expect_error(opreg.BackendError, "Op: the backward", message):
        define_product(backward)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda grad_y: {"x": grad_y[:1]}, "gradient of shape [2] for 'x', got [1]"),
        (lambda grad_y: {"x": grad_y.float()}, "dtype torch.float64 for 'x', got torch.float32"),
        (lambda grad_y: {"x": 0.0}, "must return a tensor for 'x', got float"),
        (lambda grad_y: {"w": grad_y}, "returned no gradient for 'x'"),
        (lambda grad_y: {"z": grad_y}, "gradient for an unknown input 'z'"),
        (lambda grad_y: (grad_y, None), "must return a dict of gradients by input name, got tuple"),
        (lambda grad_y: 1 // 0, "raised ZeroDivisionError"),
        (lambda x: {"x": x}, "does not take grad_y, but output 'y' has a gradient"),
    ],
)
def test_bad_gradient_is_refused_by_name(backward, message):
    x = make_leaf(1, 2)
    y = define_product(backward)(x, x.detach())
    with expect_error(opreg.BackendError, "Op: the backward", message):
        y.sum().backward()


def test_non_differentiable_ports_need_no_gradient():
    op = define_op(UPDATE.replace("x: ,", "z: 'T[N]',"), lambda x, w: (x + 1, x * w))
    op.backward(opreg.non_differentiable("w", "z")(lambda grad_y, w: {"x": grad_y * w}))
    x, w = make_leaf(1), make_leaf(3)
    with opreg.backend("numpy"):
        z, y = op(x, w)
    (y + z).backward()
    assert (z.requires_grad, x.grad.tolist(), w.grad) == (False, [3], None)


def multiply_without_grad(left, right):
    with torch.no_grad():
        return left * right


class TestSecondDerivative:
    @pytest.mark.parametrize(
        "multiply",
        [
            lambda g, w: multiply_unrecorded(g, w, scale=1.0),
            lambda g, w: (g * w + g * w.detach()) / 2,
            lambda g, w: (g * w + g * w.data) / 2,
            lambda g, w: (g * w + multiply_without_grad(g, w)) / 2,
        ],
    )
    def test_backward_that_bypasses_autograd_raises(self, multiply):
        op = define_product(lambda grad_y, x, w: {"x": multiply(grad_y, w), "w": grad_y * x})
        x, w = make_leaf(2), make_leaf(3)
        (gradient,) = torch.autograd.grad(op(x, w, scale=1.0), x, create_graph=True)
        assert gradient.tolist() == [3]
        with expect_error(opreg.BackendError, "has no second derivative"):
            torch.autograd.grad(gradient, w)

    def test_backward_made_of_ops_is_differentiated(self):
        op = define_product(
            lambda grad_y, x, w, scale: {
                "x": op(grad_y, w, scale=scale),
                "w": op(grad_y, x, scale=scale),
            }
        )
        assert gradgradcheck(op, (make_leaf(1, 2), make_leaf(3, 4)))

    @pytest.mark.parametrize("marks", [(), ("z",)])
    def test_saved_output_without_a_gradient_formula_raises(self, marks):
        op = define_op(
            "inputs: {x: 'float64[N]'}\noutputs: {y: 'float64[N]', z: 'float64[N]'}",
            lambda x: (np.sin(x), np.cos(x)),
        )
        op.backward(opreg.non_differentiable(*marks)(lambda grad_y, z: {"x": grad_y * z}))
        x = make_leaf(1)
        with opreg.backend("numpy"):
            (gradient,) = torch.autograd.grad(op(x).y, x, create_graph=True)
        with expect_error(opreg.BackendError, "Op: the backward"):
            gradient.backward()
