"""func.call checks its arguments as a direct call of the graph does."""

import numpy as np
import pytest

import opreg
from opreg_ops import func, ge
from support import expect_call_error

SYMBOLIC, DYNAMIC = opreg.TensorType("float32", ("N",)), opreg.TensorType("float32", (None,))


def call_add(x1, x2):
    callee = opreg.ir.function(opreg.trace(ge.add, SYMBOLIC, SYMBOLIC), "add")
    return func.call([x1, x2], callee=callee, result_type=[DYNAMIC])


def run_traced(x1, x2):
    return opreg.trace(call_add, DYNAMIC, DYNAMIC)(x1, x2)


def run_parsed(x1, x2):
    text = opreg.ir.to_text(opreg.trace(call_add, DYNAMIC, DYNAMIC))
    return [opreg.ir.parse(text)["main"](x1, x2)]


@pytest.mark.parametrize("run", [call_add, run_traced, run_parsed])
def test_call_checks_symbolic_dims(run):
    ones = np.ones(3, np.float32)
    assert run(ones, ones)[0].tolist() == [2, 2, 2]
    with expect_call_error("call of @add", "must be float32[N], where N = 3; got float32[1]"):
        run(ones, ones[:1])


def test_eager_call_checks_dtypes():
    with expect_call_error("call of @add", "got float16[3]"):
        call_add(np.ones(3, np.float32), np.ones(3, np.float16))


def test_call_checks_constant_inputs_on_every_run():
    types = opreg.TensorType("float32", (2, 2)), opreg.TensorType("int64", (1,), values=(0,))
    callee = opreg.ir.function(opreg.trace(ge.reduce_sum, *types), "sum_rows")
    x, axes = np.ones((2, 2), np.float32), np.int64([0])
    result_type = [opreg.TensorType("float32", (2,))]
    graph = opreg.trace(lambda *v: func.call(v, callee=callee, result_type=result_type), x, axes)
    assert graph(x, axes)[0].tolist() == [2, 2]
    with expect_call_error("call of @sum_rows", "input 1"):
        graph(x, axes + 1)
