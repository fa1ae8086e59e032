import pytest

import opreg
from support import T, define_op, expect_call_error, expect_error

INPUTS = "inputs: {x: 'int8[M, N]', z: 'int8[*S]'}\nattrs: {flag: bool}\n"


@pytest.mark.parametrize(
    ("dim", "reason"),
    [
        ("7**7**7**7", "the exponent 823543 is not an integer from 0 to 63"),
        ("N ** 64", "the exponent 64"),
        ("N ** -1", "the exponent -1"),
        ("2**63", "does not fit in 64 bits"),
        ("N // 0", "division by zero"),
        ("N % (2 - 2)", "division by zero"),
        ("floor(N / 0.0)", "division by zero"),
        ("ceil_div(N, 0)", "division by zero"),
        ("N // 0 if flag else N % 0", "division by zero"),
        ("sum(d // 0 for d in [M, N])", "division by zero"),
        ("1 - 2", "[-1] is no shape"),
        ("[M, N][2]", "index 2 is out of range"),
        ("x.shape[2]", "index 2 is out of range"),
        ("wrap(2, x.rank)", "axis 2 is out of range for rank 2"),
        ("*remove(S, [0, 0])", "name one axis twice"),
        ("*S[::0]", "the step is 0"),
        ("*range(0, N, 0)", "the step is 0"),
        ("*range(0, N, 1, 1)", "at most 3 arguments"),
        ("*ones(10**12)", "outside the limits"),
        ("*ones(65)", "the limit is 64"),
        ("*broadcast([2], [3])", "do not broadcast"),
        ("max([])", "an empty list has no minimum or maximum"),
    ],
)
def test_output_dim_that_always_fails_is_a_definition_error(dim, reason):
    with expect_error(opreg.DefinitionError, "ops.yaml:6", "can never be evaluated", reason):
        define_op(f"{INPUTS}outputs: {{y: 'int8[{dim}]'}}")


@pytest.mark.parametrize(
    "body",
    [
        INPUTS + "require: [N % 0 == 0]",
        INPUTS + "let: {unused: N // 0}",
        INPUTS + "let: {zero: 0, half: N // zero}",
        INPUTS + "targets: {chip: {require: [N // 0 > 1]}}",
        INPUTS + "outputs: {y: {type: int8, dynamic: true, count: '-1'}}",
        "inputs: {x: 'int8[N, N // 0]'}",
        "inputs: {x: 'int8[-1]'}",
        "inputs: {x: {type: 'int32[N]', valid: {max: N // 0}}}",
        "types: {U: {dtypes: [int8], rule: \"['int8'][1]\"}}\noutputs: {y: U}",
    ],
)
def test_every_kind_of_rule_is_analysed(body):
    with expect_error(opreg.DefinitionError, "can never be evaluated"):
        define_op(body)


def test_failure_that_a_call_can_avoid_is_reported_by_the_call():
    op = define_op(INPUTS + "outputs: {y: 'int8[N // 0 if flag else N]'}")
    inputs = T("int8", (2, 3)), T("int8", ())
    assert op.infer(*inputs, flag=False).shape == (3,)
    with expect_call_error("division by zero: output 'y' is"):
        op.infer(*inputs, flag=True)
