"""Kernels that declare `contiguous` or `alignment`."""

import pickle

import numpy as np
import pytest
import torch

import opreg
from opreg.device.backend import find_backend
from opreg.runtime.allocation import allocate_host_array
from opreg.runtime.requirements import apply_requirements
from support import define_op, expect_error

ADD_INTO = """
inputs:
  total: float32[M, N]
  terms: {type: "float32[M, N]", dynamic: true}
  bias: {type: "float32[N]", optional: true}
outputs: {total: , before: "float32[M, N]"}
"""
UNARY = "inputs: {x: 'float32[M, N]'}\noutputs: {y: 'float32[M, N]'}"


@pytest.mark.parametrize("family", ["numpy", "torch"])
@pytest.mark.parametrize("alignment", [16, 4096])
def test_inputs_are_copied_and_refs_written_back(family, alignment):
    op, arrays = define_op(ADD_INTO), find_backend(family).arrays

    @op.kernel("npu", contiguous=True, alignment=alignment)
    def add_into(total, terms, bias):
        for layout in map(arrays.get_layout, [total, *terms]):
            assert (layout.strides, layout.address % alignment) == ((12, 4), 0)
        before = total * 1
        total += sum(terms)
        return total, before

    pool = arrays.from_host(np.arange(12, dtype=np.float32).reshape(2, 6))
    total, term = pool[:, 1:4], arrays.from_host(np.float32([[1, 4], [2, 5], [3, 6]])).T
    with opreg.backend("npu"):
        result, before = op(total, [term, term])
    assert result is total
    assert before.tolist() == [[1, 2, 3], [7, 8, 9]]
    assert pool.tolist() == [[0, 3, 6, 9, 4, 5], [6, 15, 18, 21, 10, 11]]


def test_input_that_meets_the_declaration_is_not_copied():
    op, seen = define_op(UNARY), []
    buffer = allocate_host_array((4, 8), np.dtype("float32"), 64)
    for declaration, x in [
        ({"contiguous": True, "alignment": 64}, buffer),
        ({"contiguous": True}, buffer[:1, 1:3]),
        ({"alignment": 32}, buffer[1:, ::2]),
    ]:
        op.kernel("npu", **declaration)(lambda x: seen.append(x) or np.zeros_like(x))
        with opreg.backend("npu"):
            op(x)
        assert seen.pop() is x


def test_kernel_that_declares_nothing_is_not_wrapped():
    op = define_op(UNARY)
    kernel = op.kernel("npu")(lambda x: -x)
    assert op.operator.kernels["npu"] is kernel


def test_adapter_keeps_markers_and_can_be_pickled():
    spec, kernel = define_op(UNARY).spec, lambda x: x
    adapter = apply_requirements(spec, kernel, True)
    opreg.checks_values(kernel)
    assert adapter.checks_values
    restored = pickle.loads(pickle.dumps(apply_requirements(spec, np.asarray, True)))
    assert restored(np.ones((2, 3)).T).flags.c_contiguous


def test_failed_kernel_leaves_a_copied_ref_untouched():
    op = define_op("inputs: {x: 'float32[N]'}\noutputs: {x: }")

    @op.kernel("npu", contiguous=True)
    def fail(x):
        x[...] = 0
        raise opreg.CallError("refused")

    x = np.ones(4, np.float32)
    with opreg.backend("npu"), pytest.raises(opreg.CallError):
        op(x[::2])
    assert x.all()


def test_gradients_flow_through_copies_unless_the_write_is_raw():
    op = define_op("inputs: {x: 'float32[N]'}\noutputs: {x: }")
    leaf = torch.ones(4, requires_grad=True)
    op.kernel("torch", contiguous=True)(lambda x: x.mul_(3))
    op((leaf * 1)[::2]).sum().backward()
    assert leaf.grad.tolist() == [3, 0, 3, 0]

    @op.kernel("torch", contiguous=True)
    def write_raw(x):
        x.detach().numpy()[...] *= 3

    result = op((leaf * 1)[::2])
    assert result.tolist() == [3, 3]
    with expect_error(opreg.BackendError, "autograd did not record"):
        result.sum().backward()


@pytest.mark.parametrize(
    "declaration",
    [
        {"alignment": 24},
        {"alignment": 0},
        {"alignment": True},
        {"alignment": 2**40},
        {"contiguous": 1},
    ],
)
def test_invalid_declaration_is_refused(declaration):
    with expect_error(opreg.BackendError, f"Op: {next(iter(declaration))} must be"):
        define_op(UNARY).kernel("npu", **declaration)(lambda x: x)
