"""Plain op functions under torch.compile and torch.export."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import opreg
from opreg_ops import ge, relax
from support import define_op, expect_error

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

UNARY = "inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}"


def compile_counted(function, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), counter


def define_marker():
    """Return an op that multiplies by a different factor on each backend, in both directions."""
    op = define_op(UNARY, lambda x: x * 2)
    op.kernel("torch")(lambda x: x * 3)
    op.kernel("raw")(lambda x: torch.from_numpy(x.numpy(force=True) * 5))
    op.backward(lambda grad_y: {"x": op(grad_y)})
    return op


def test_first_call_needs_no_registration_and_torch_may_be_imported_last():
    program = """
import sys, numpy as np, opreg
from opreg_ops import ge
with opreg.backend("numpy"):
    ge.mul(np.ones(2, np.float32), 2)
assert "torch" not in sys.modules
import torch
compiled = torch.compile(lambda x: ge.add(ge.mul(x, 2), 1), backend="eager", fullgraph=True)
assert compiled(torch.ones(2)).tolist() == [3, 3]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_op_function_compiles_once_although_eager_calls_replace_its_code():
    direct, nested = define_marker(), define_marker()
    nested.kernel("torch")(lambda x: x * 7)
    for op, factor, function in ((direct, 3, direct), (nested, 49, lambda x: nested(x=nested(x)))):
        compiled, counter = compile_counted(function, "eager")
        for size in (2, 3, 4):
            assert compiled(torch.ones(size)).tolist() == [factor] * size
            op(torch.ones(size))
        assert counter.frame_count == 1


def test_ops_of_one_name_and_their_wrappers_stay_distinct():
    first, second = define_marker(), define_marker()
    second.kernel("torch")(lambda x: x * 7)
    wrapper = functools.wraps(first)(lambda x: first(x) + 1)
    compiled = torch.compile(lambda op, x: op(x), backend="eager", fullgraph=True)
    assert [compiled(op, torch.ones(1)).item() for op in (first, second, wrapper)] == [3, 7, 4]


@pytest.mark.parametrize("is_registered", [False, True])
def test_both_passes_run_on_the_backend_of_each_call(is_registered):
    op = define_marker()
    call = opreg.to_torch(op, "markers") if is_registered else op
    compiled = torch.compile(lambda x: call(x), backend="aot_eager", fullgraph=True)
    for name, factor in ((None, 3), ("numpy", 2), ("raw", 5), (None, 3), ("numpy", 2)):
        x = torch.ones(1, requires_grad=True)
        with opreg.backend(name):
            y = compiled(x)
        y.backward()
        assert (y.item(), x.grad.item()) == (factor, factor)


@pytest.mark.parametrize("has_graph_break", [False, True])
def test_backend_block_inside_compiled_code(has_graph_break):
    op = define_marker()

    def run_blocks(x):
        with opreg.backend("numpy"):
            x = op(x)
            if has_graph_break:
                torch._dynamo.graph_break()
            with opreg.backend("raw"):
                x = op(x)
        return op(x)

    compiled = torch.compile(run_blocks, backend="eager", fullgraph=not has_graph_break)
    assert compiled(torch.ones(1)).item() == 2 * 5 * 3
    with opreg.backend("raw"):
        assert compiled(torch.ones(1)).item() == 2 * 5 * 5


def test_missing_kernel_is_not_replaced_by_the_reference():
    op = define_op(UNARY, np.negative)
    opreg.to_torch(op, "reference_only")
    with expect_error(opreg.UnsupportedError, "backend 'torch' has no kernel"):
        torch.compile(lambda x: op(x), backend="eager", fullgraph=True)(torch.ones(2))


def test_numpy_arrays_leave_the_graph():
    op = define_marker()
    assert torch.compile(lambda x: op(x) + 1, backend="eager")(np.ones(1, np.float32)) == [3]


def test_float_arguments_cost_one_compilation_for_each_value():
    factor = 2.0
    compiled, counter = compile_counted(
        lambda x: ge.rms_norm(ge.mul(x, factor), x, epsilon=factor).y
    )
    for factor, graph_count in ((2.0, 1), (3.0, 2), (2.0, 2)):
        assert_close(
            compiled(torch.ones(2)), torch.full((2,), factor / (factor**2 + factor) ** 0.5)
        )
        assert counter.frame_count == graph_count


def test_sizes_as_arguments_stay_symbolic():
    def run_ops(x, y):
        z = relax.slice_scatter(x, y, 0, y.shape[0], 1)
        tiled = relax.tile(y, repeats=[y.shape[0]])
        head, tail = relax.split(relax.concat([tiled, z]), indices_or_sections=[1])
        return head, tail.sum() + ge.gather_v2(z, torch.tensor([1]), 0)

    compiled, counter = compile_counted(run_ops)
    for size in (2, 3, 4):
        x, y = torch.randn(10, requires_grad=True), torch.randn(size, requires_grad=True)
        actual, expected = compiled(x, y), run_ops(x, y)
        assert_close(actual, expected)
        assert_close(*[torch.autograd.grad(result[1], (x, y)) for result in (actual, expected)])
    assert counter.frame_count == 1


@pytest.mark.parametrize("extra_output", ["", ", y: {type: 'float32[N]', optional: true}"])
def test_ref_is_updated_and_differentiated(extra_output):
    op = define_op(f"inputs: {{x: 'float32[N]', w: 'float32[N]'}}\noutputs: {{x: {extra_output}}}")
    op.kernel("torch")(lambda x, w: (x.mul_(w), w + 0) if extra_output else x.mul_(w))
    op.backward(lambda grad_x, x, w: {"x": grad_x * w, "w": grad_x * x})

    def update_view(x, w):
        base = x + 1
        op(base[1:], w)
        return base

    x, w = torch.tensor([1.0, 2, 3], requires_grad=True), torch.tensor([4.0, 5], requires_grad=True)
    result = compile_counted(update_view)[0](x, w)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist(), w.grad.tolist()) == ([2, 12, 20], [1, 4, 5], [3, 4])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: x * x, None),
        (lambda x: x.detach() * 2, "autograd did not record the kernel"),
        (lambda x: x * torch.rand_like(x), "draws random numbers"),
    ],
)
def test_kernel_without_a_backward_keeps_its_autograd_or_raises(kernel, message):
    op, x = define_op(UNARY), torch.tensor([3.0], requires_grad=True)
    op.kernel("torch")(kernel)
    y = torch.compile(op, backend="aot_eager", fullgraph=True)(x)
    if message:
        with expect_error(opreg.BackendError, message):
            y.backward()
    else:
        y.backward()
        assert x.grad.item() == 6


def test_inductor_runs_both_passes_under_autocast():
    compiled, counter = compile_counted(lambda x, w: ge.gelu(ge.mat_mul_v3(x, w)), "inductor")
    for size in (2, 3):
        x, w = torch.randn(size, 5, requires_grad=True), torch.randn(5, 4, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            actual = compiled(x, w)
        expected = torch.nn.functional.gelu(x @ w, approximate="tanh")
        assert_close(actual, expected)
        upstream = torch.randn(size, 4)
        assert_close(*[torch.autograd.grad(y, (x, w), upstream) for y in (actual, expected)])
    assert counter.frame_count == 1


@pytest.mark.parametrize("is_strict", [False, True])
def test_export_keeps_sizes_dynamic_and_can_be_trained(is_strict):
    op = define_marker()

    class Model(torch.nn.Module):
        def forward(self, x):
            with opreg.backend("raw"):
                y = op(x)
            return relax.slice_scatter(torch.zeros(8), op(y), 0, x.shape[0], 1)

    shapes = ({0: torch.export.Dim("n", min=2, max=8)},)
    program = torch.export.export(
        Model(), (torch.ones(3),), dynamic_shapes=shapes, strict=is_strict
    )
    x = torch.ones(5, requires_grad=True)
    y = program.module()(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([15] * 5 + [0] * 3, [15] * 5)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck itself reads it.
def test_registered_op_is_exported_under_its_name():
    op = define_marker()
    registered = opreg.to_torch(op, "exported")

    class Model(torch.nn.Module):
        def forward(self, x):
            return op(x)

    nodes = torch.export.export(Model(), (torch.ones(3),)).graph.nodes
    assert [node.target for node in nodes if node.op == "call_function"] == [registered.default]
    torch.library.opcheck(registered, (torch.ones(3, requires_grad=True),))


def test_decomposed_program_does_not_lose_its_gradient():
    op = define_marker()

    class Model(torch.nn.Module):
        def forward(self, x):
            return op(x) + x

    module = torch.export.export(Model(), (torch.ones(1),)).run_decompositions({}).module()
    x = torch.ones(1, requires_grad=True)
    module(x).backward()
    assert x.grad.item() == 4
    with pytest.raises(RuntimeError, match="a decomposed program cannot be compiled for training"):
        torch.compile(module, backend="eager", fullgraph=True)(x)


def test_foreign_torch_op_is_not_replaced():
    with torch.library._scoped_library("foreign", "DEF") as library:
        library.define("op(Tensor x) -> Tensor")
        with expect_error(opreg.BackendError, "torch already has an op foreign::op"):
            opreg.to_torch(define_marker(), "foreign")


@pytest.mark.gpu
class TestCudaGraphs:
    def test_capture_of_both_passes_with_value_checks_and_numbers(self):
        bounded = define_op(
            "inputs: {i: {type: 'int64[N]', valid: {min: 0, max: 3}}}\noutputs: {y: 'int64[N]'}"
        )
        bounded.kernel("torch")(lambda i: 3 - i)
        table = torch.randn(4, 8, device="cuda", requires_grad=True)
        indices = torch.tensor([0, 1], device="cuda")

        def run_step():
            y = ge.mul(ge.gather_v2(table, bounded(indices), 0), 2.0)
            return y.detach(), torch.autograd.grad(y.sum(), table)[0]

        with torch.cuda.stream(stream := torch.cuda.Stream()):
            run_step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            y, gradient = run_step()
        indices.copy_(torch.tensor([3, 3]))
        graph.replay()
        assert_close(y, 2 * table.detach()[[0, 0]])
        assert gradient[:, 0].tolist() == [4, 0, 0, 0]

    def test_replayed_graph_follows_the_backend(self):
        op = define_op(UNARY)
        op.kernel("torch")(lambda x: x * 3)
        op.kernel("other")(lambda x: x * 5)
        compiled = torch.compile(lambda x: op(x), mode="reduce-overhead", fullgraph=True)
        x = torch.ones(4, device="cuda")
        for name, factor in ((None, 3), ("other", 5), (None, 3)):
            with opreg.backend(name):
                assert [compiled(x)[0].item() for _ in range(4)] == [factor] * 4
