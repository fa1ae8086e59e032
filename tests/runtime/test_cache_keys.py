import math

import numpy as np
import pytest

import opreg
from support import T, define_op, make_zeros


@pytest.mark.parametrize("number_type", [float, np.float32])
@pytest.mark.parametrize("declaration", ["float", "float | int", "'list[float]'"])
@pytest.mark.parametrize("signs", [(1, -1), (-1, 1)])
def test_sign_of_zero_selects_the_plan_and_the_node(declaration, number_type, signs):
    op = define_op(
        f"inputs: {{x: float32}}\nattrs: {{a: {declaration}}}\noutputs: {{y: 'float64[]'}}",
        lambda x, *, a: np.copysign(1.0, np.ravel(a)[0]),
    )
    for sign in signs:
        zero = number_type(math.copysign(0.0, sign))
        value = [zero] if "list" in declaration else zero
        assert op(make_zeros(1), a=value) == sign
        graph = opreg.trace(lambda x, value=value: op(x, a=value), T("float32", (1,)))
        assert graph(make_zeros(1)) == sign


def test_sign_of_zero_selects_the_array_of_a_literal_input():
    op = define_op("inputs: {x: 'float64[]'}\noutputs: {y: 'bool[]'}", lambda x: np.signbit(x))
    assert [bool(op(zero)) for zero in (0.0, -0.0, 0.0)] == [False, True, False]
