from fractions import Fraction
from math import ceil

import numpy as np
import pytest

import opreg
from opreg.infer.rules import nodes
from opreg.infer.rules.program import build_program
from opreg.model.signature import build_signature
from opreg.testing import conform
from support import T, define_op, expect_call_error, expect_error, load_definitions, make_op_yaml


def test_program_exposes_every_rule_as_typed_data(write):
    body = """
        types: {U: {dtypes: [int8], rule: x.dtype}}
        inputs:
          x: int8[*B, N]
          ids: {type: "int32[2 * N]", valid: {max: N - 1}}
        let: {half: N // 2, unused: N}
        require: [N % 2 == 0]
        outputs: {y: "U[*B, half]"}
    """
    [spec] = load_definitions(write("ops.yaml", make_op_yaml(body))).specs
    program = build_program(spec, build_signature(spec))
    x_match, _, require, dim_check, let, _ = program.statements
    assert [type(statement).__name__ for statement in program.statements] == [
        *("MatchShape", "MatchShape", "Require"),
        *("CheckDim", "Assignment", "OutputShape"),
    ]
    batch, n = (binding.variable for binding in x_match.bindings)
    assert (batch.name, batch.type, n.name, n.type) == ("B", nodes.INT_LIST, "N", nodes.INT)
    zero, one, two = (nodes.Constant(value, nodes.INT) for value in range(3))
    remainder = nodes.Operation("modulo", (n, two), nodes.INT)
    assert require.condition == nodes.Operation("equal", (remainder, zero), nodes.BOOL)
    assert dim_check.expected == nodes.Operation("multiply", (two, n), nodes.INT)
    assert program.element_bounds[1][1] == nodes.Operation("subtract", (n, one), nodes.INT)
    assert (list(program.lets), let.variable.name) == (["half", "unused"], "half")
    assert program.type_rules["x.dtype"].value == nodes.Variable("dtype", 0, "x", nodes.STR)


def define_let_chain(template, length, first="N", output="a{last}"):
    lets = "".join(f"  a{i}: '{template.format(f'a{i - 1}')}'\n" for i in range(1, length))
    body = f"inputs: {{x: 'float32[N]'}}\nlet:\n  a0: '{first}'\n{lets}"
    body += f"outputs: {{y: 'float32[{output.format(last=length - 1)}]'}}"
    return define_op(body, np.copy)


def test_chain_of_lets_longer_than_the_recursion_limit():
    op = define_let_chain("{} + 1", 1500, first="N - 1500")
    assert op.infer(T("float32", (3,))).shape == (2,)
    with expect_call_error("[-1] is no shape", "a1499 = -1"):
        op.infer(T("float32", (0,)))


def test_case_search_visits_each_shared_let_once():
    lets = "".join(f"  a{i}: max(a{i - 1}, b{i - 1})\n  b{i}: a{i}\n" for i in range(1, 50))
    body = f"inputs: {{x: 'float32[N]'}}\nlet:\n  a0: N\n  b0: N\n{lets}"
    op = define_op(body + "outputs: {y: 'float32[N]'}\nrequire: [a49 % 2 == 0]", np.copy)
    assert conform(op, np.copy, level="quick").ok


@pytest.mark.parametrize(
    ("template", "length", "message"),
    [("[{0}]", 70, "nested more than 64 deep"), ("[{0}, {0}]", 21, "more than 1,000,000 items")],
)
def test_lets_cannot_nest_lists_without_bound(template, length, message):
    with expect_error(opreg.DefinitionError, message):
        define_let_chain(template, length, output="len(a{last})")


@pytest.mark.parametrize("divisor", [-4, -3, -1, 1, 3])
def test_ceil_div_rounds_up_for_either_sign_of_the_divisor(divisor):
    op = define_op("attrs: {a: int, b: int}\noutputs: {y: 'int8[20 + ceil_div(a, b)]'}")
    for dividend in range(-8, 9):
        assert op.infer(a=dividend, b=divisor).shape == (20 + ceil(Fraction(dividend, divisor)),)


DYNAMIC_INPUT = """
inputs: {xs: {type: "(int8 | float16)[_]", dynamic: true, formats: [ND, NCHW]}}
"""
MIXED_TENSORS = [T("int8", (2,)), T("float16", (3,), "NCHW"), T("int8", (5,))]


@pytest.mark.parametrize(
    ("dim", "expected"),
    [
        ('1 if xs[0].dtype == "int8" else 0', 1),
        ('1 if xs[1:][0].dtype == "int8" else 0', 0),
        ('1 if (xs[1] if len(xs) > 1 else xs[0]).format == "NCHW" else 0', 1),
        ('sum(x.shape[0] for x in xs if x.dtype == "int8")', 7),
        ("len([x for x in xs if any(x.dtype != other.dtype for other in xs[:1])])", 1),
    ],
)
def test_rules_read_the_types_of_the_tensors_of_a_dynamic_input(dim, expected):
    op = define_op(f"{DYNAMIC_INPUT}outputs: {{y: 'int8[{dim}]'}}")
    assert op.infer(MIXED_TENSORS).shape == (expected,)


def test_dtype_rule_reads_a_dynamic_input():
    rule = "types: {U: {dtypes: [int8, float16], rule: 'xs[-1].dtype'}}\noutputs: {y: U}"
    op = define_op(DYNAMIC_INPUT + rule)
    assert [op.infer(MIXED_TENSORS[:n]).dtype for n in (2, 3)] == ["float16", "int8"]


def test_violation_reports_the_dtypes_of_a_dynamic_input():
    op = define_op(DYNAMIC_INPUT + "require: ['all(x.dtype == xs[0].dtype for x in xs)']")
    with expect_call_error("xs.dtype = ['int8', 'float16', 'int8']"):
        op.infer(MIXED_TENSORS)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("require: [\"xs[0].dtype == 'flaot16'\"]", "did you mean 'float16'?"),
        ("require: [\"xs.dtype == 'int8'\"]", "write xs[0].dtype"),
        ("let: {x: 'xs[0]'}\nrequire: [\"x.dtype == 'int8'\"]", "cannot read .dtype through a let"),
    ],
)
def test_invalid_dtype_access_is_a_definition_error(body, message):
    with expect_error(opreg.DefinitionError, message):
        define_op(DYNAMIC_INPUT + body)
