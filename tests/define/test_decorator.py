import inspect

import numpy as np
import pytest

import opreg
from support import define_op, expect_error


def test_decorator_and_yaml_give_equal_specs():
    @(
        opreg.reg_op("test.Op")
        .datatype("T", ["float32", "float16"])
        .input("x", "T[*B,N]")
        .optional_input("bias", "T[N]", formats=["nd"])
        .dynamic_input("rest", ["int32", "int64"])
        .output("y", "T[*B, half]", doc="Half.")
        .dynamic_output("parts", "T", count="len(rest)")
        .attr("beta", float, 1, min=0)
        .attr("axes", list[int] | None, None)
        .required_attr("mode", str, choices=["a", "b"])
        .graph("body")
        .dynamic_graph("cases")
        .let("half", "N//2")
        .require("N%2==0")
        .row(y="float16", x="float16 ND")
        .target("chip", types={"T": ["float16"]})
        .effect("stateful")
        .moves_data()
    )
    def op(x, bias, rest, *, beta, axes, mode, body, cases):
        """One line.

        Another.
        """

    in_yaml = define_op("""
        doc: |
          One line.

          Another.
        types: {T: [float16, float32]}
        inputs:
          x: T[*B, N]
          bias: {type: "T[N]", optional: true, formats: ND}
          rest: {type: IndexNumberType, dynamic: true}
        attrs:
          beta: {type: float, default: 1.0, min: 0}
          axes: {type: "list[int] | None", default: null}
          mode: {type: str, choices: [a, b]}
        regions: {body: , cases: {dynamic: true}}
        outputs:
          y: {type: T, shape: "[*B, half]", doc: Half.}
          parts: {type: T, dynamic: true, count: len(rest)}
        let: {half: N // 2}
        require: [N % 2 == 0]
        rows: [{x: float16 ND, y: float16}]
        targets: {chip: {types: {T: float16}}}
        effect: stateful
        moves_data: true
    """)
    assert op.spec == in_yaml.spec
    assert hash(op.spec) == hash(in_yaml.spec)
    assert inspect.signature(op) == inspect.signature(in_yaml)


def test_decorated_function_is_the_reference_of_a_registered_op():
    @opreg.reg_op("test.Twice").input("x", "int8[N]").output("y", "int8[2 * N]")
    def twice(x):
        return np.tile(x, 2)

    assert twice(np.int8([1, 2])).tolist() == [1, 2, 1, 2]
    assert opreg.get("test.Twice") is twice
    assert twice.spec.location.file == __file__


def test_error_names_the_line_of_its_clause():
    builder = opreg.reg_op("test.Op")
    line = inspect.currentframe().f_lineno
    builder.input("x", "flaot16")
    builder.input("x", "int8")
    with pytest.raises(opreg.DefinitionError) as error:
        builder.register()
    assert {problem.location.line - line for problem in error.value.problems} == {1, 2}


def test_invalid_name_signature_and_key_are_rejected():
    with expect_error(opreg.DefinitionError, "such as 'acme.Op'"):
        opreg.reg_op("Op")
    with expect_error(opreg.DefinitionError, "the decorated function does not take attr 'k'"):
        opreg.reg_op("test.Op").input("x").attr("k", int)(lambda x: x)
    with expect_error(opreg.DefinitionError, "unknown key 'mni'; did you mean 'min'?"):
        opreg.reg_op("test.Op").attr("k", int, mni=1).register()
