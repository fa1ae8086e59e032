import re

import numpy as np
import pytest

import opreg
from mlir import make_function_text
from opreg import ir
from opreg_ops import ge
from support import define_op, expect_call_error, expect_error

X = np.float32([1, 2, 3, 4])
ADD = '%0 = "ge.Add"(%x, %x) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>'
SOFTMAX = '%0 = "ge.SoftmaxV2"(%x) {} : (tensor<4xf32>) -> tensor<4xf32>'
CONSTANT = '%0 = "arith.constant"() <{{value = {0} : {1}}}> : () -> {1}'


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (ADD.replace("Add", "Ad"), "3:1: unknown op 'ge.Ad'; did you mean 'ge.Add'?"),
        (ADD.replace("ge.Add", "nobody.Knows"), "load its definition first"),
        (ADD.replace("%x)", "%y)"), "3:19: %y is not defined before this use"),
        (ADD.replace("%x)", "%0)"), "3:19: %0 is not defined before this use"),
        (f"{ADD}\n{ADD}", "4:1: %0 is defined twice"),
        (ADD.replace("%0", "%0:2"), "ge.Add: it has 1 result, but 2 are named"),
        (ADD.replace("(tensor<4", "(tensor<5"), "%x is tensor<4xf32>, not tensor<5xf32>"),
        (ADD.replace("%x, ", "").replace("tensor<4xf32>, ", ""), "it has 2 operands, got 1"),
        (
            ADD.replace("-> tensor<4", "-> tensor<5"),
            "'y' must be float32[4], but is declared as float32[5]",
        ),
        (
            ADD.replace("-> tensor<4xf32>", "-> f32"),
            "must be float32[4], but is declared as float32",
        ),
        (ADD.replace("-> tensor<4xf32>", "-> tensor<4xf33>"), "3:59: unknown element type 'f33'"),
        (ADD.replace("-> tensor", "-> memref"), "the type 'memref' is not supported"),
        (
            ADD.replace("-> tensor<4xf32>", "-> tensor<4>"),
            "expected a type such as tensor<4x?xf32>",
        ),
        (ADD.replace(" : ", " ; "), "3:23: expected ':', got ';'"),
        (ADD.replace(" : ", "\xa0: "), r"3:22: expected ':', got '\xa0'"),
        (ADD.replace("%x) ", "%x) [^bb1] "), "successors are not supported"),
        (f"{ADD}\n^bb1:", "4:1: a region must have one block"),
        ("%0 = arith.negf %x : tensor<4xf32>", "--mlir-print-op-generic FILE"),
        (
            SOFTMAX.replace("{}", "{axis = 0}"),
            "3:26: ge.SoftmaxV2: unknown attr 'axis'; did you mean 'axes'?",
        ),
        (SOFTMAX.replace("{}", "<{other}>"), "unknown attr 'other'"),
        (SOFTMAX.replace("{}", '{axes = "0"}'), "attr 'axes' must be list[int], got str '0'"),
        (SOFTMAX.replace("{}", "{axes = [3]}"), "axis 3"),
        (SOFTMAX.replace("{}", "{axes = [0], axes = [0]}"), "'axes' is given twice"),
        (SOFTMAX.replace("{}", "{axes = #what}"), "unknown alias '#what'"),
        (SOFTMAX.replace("{}", "{a = (]}"), "']' closes no bracket"),
        (CONSTANT.format("300", "i8"), "3:35: 300 does not fit in int8"),
        (CONSTANT.format("1", "f32"), "1 is not a valid float32; write 1.0"),
        (CONSTANT.format("dense<[1, 2]>", "tensor<3xi8>"), "the lists do not have the shape [3]"),
        (CONSTANT.format('dense<"0x010203">', "tensor<2xi8>"), "3 elements do not fill [2]"),
        (CONSTANT.format("dense<1>", "tensor<?xi8>"), "needs a static tensor type"),
        (CONSTANT.format("dense<1>", "tensor<99999x99999xi8>"), "may have 268,435,456 elements"),
        (CONSTANT.format("1", "i8").replace("-> i8", "-> i16"), "a constant of the result's type"),
        ('"func.return"() : () -> ()\n' * 2, "3:1: func.return: a terminator must be the last"),
        (
            '"func.return"(%x) : (tensor<4xf32>) -> ()',
            "3:1: func.return: the results of @f must be ()",
        ),
        ('"func.call"() <{callee = @g}> : () -> ()', "unknown symbol '@g'"),
        (
            '"func.call"() <{callee = @f}> : () -> ()',
            "the arguments of @f must be (float32[4]), got ()",
        ),
        ('"func.call"() : () -> ()', "missing attr 'callee'"),
        (make_function_text(inputs="%y: i8"), "a symbol must be defined directly in a module"),
        (f'"builtin.module"() ({{ {ADD} }}) : () -> ()', "is defined outside an isolated region"),
    ],
)
def test_error_reports_line_column_and_cause(lines, message):
    with expect_error(opreg.DefinitionError, message) as caught:
        ir.parse(make_function_text(lines))
    assert re.match(r"<text>:\d+:\d+: ", str(caught.value))


def test_structural_errors_are_reported():
    with expect_error(opreg.DefinitionError, "5:1: func.func: the symbol @f is defined twice"):
        ir.parse(f"{make_function_text()}\n{make_function_text()}")
    with expect_error(opreg.DefinitionError, "func.func: its region must end with a terminator"):
        ir.parse(make_function_text(ADD).replace('"func.return"() : () -> ()', ""))
    with expect_error(opreg.DefinitionError, "its parent must be func.func, not builtin.module"):
        ir.parse('"func.return"() : () -> ()')
    wrong = ADD.replace("-> tensor<4", "-> tensor<5")
    with expect_error(opreg.DefinitionError, "3:1: ge.Add", "4:1: ge.Add"):
        ir.parse(make_function_text(wrong, wrong.replace("%0", "%1")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"builtin.module"() ({' * 10_000, "regions are nested more than 64 deep"),
        (
            SOFTMAX.replace("{}", "{axes = " + "[" * 10_000),
            "attributes are nested more than 64 deep",
        ),
        (CONSTANT.format("dense<" + "[" * 10_000, "i8"), "lists are nested more than 64 deep"),
        ("#a = [#a]\n" + SOFTMAX.replace("{}", "{axes = #a}"), "nested more than 64 deep"),
    ],
    ids=["regions", "attributes", "constants", "aliases"],
)
def test_nesting_past_the_limit_raises(text, message):
    with expect_error(opreg.DefinitionError, message):
        ir.parse(text.replace("(%x)", "()"))


def test_nesting_at_the_limit_works():
    def nest_cases(depth, x):
        if not depth:
            return ge.add(x, x)
        return ge.case(0, [x], branches=[lambda x: nest_cases(depth - 1, x)])[0]

    module = ir.parse(ir.to_text(opreg.trace(lambda x: nest_cases(62, x), X)))
    ir.simplify(module)
    assert ir.run(module, "main", X).tolist() == [2, 4, 6, 8]
    with expect_call_error("regions are nested more than 64 deep"):
        opreg.trace(lambda x: nest_cases(63, x), X)


def test_python_region_cannot_be_printed():
    op = define_op("inputs: {x: float32}\nregions: {body: }\noutputs: {y: float32}")
    with expect_call_error("test.Op: a region is a Python function"):
        ir.to_text(opreg.trace(lambda x: op(x, body=print), X))
