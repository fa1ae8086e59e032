"""A graph keeps its own ops when an installed or later op has the same name."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import opreg
from mlir import make_function_text, needs_mlir, run_mlir_opt
from opreg import ir
from opreg.runtime import registry
from opreg_ops import ge
from support import define_op, expect_call_error, expect_error

X = np.float32([1])
INSTALLED_RESULT = pytest.approx(0.841192)
UNARY = "inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}"
COPY_FUNCTIONS = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.fixture
def user_gelu(write, monkeypatch):
    """Load a user's op named ge.Gelu, which multiplies by 100."""
    monkeypatch.setattr(registry, "_defined", dict(registry.get_defined_ops()))
    monkeypatch.setattr(registry, "_previously_defined", {})
    write("user_gelu_kernels.py", "def gelu(x):\n    return x * 100\n")
    path = write(
        "ops.yaml",
        """
        dialect: ge
        ops:
          Gelu:
            inputs: {x: "float32[N]"}
            outputs: {y: "float32[N]"}
            reference: user_gelu_kernels:gelu
        """,
    )
    return opreg.load(path).gelu


@pytest.mark.parametrize("copy_program", COPY_FUNCTIONS)
def test_copy_keeps_user_op_and_installed_op(user_gelu, copy_program):
    graph = opreg.trace(lambda x: {"user": user_gelu(x), "installed": ge.gelu(x)}, X)
    results = copy_program(graph)(X)
    assert (results["user"].item(), results["installed"].item()) == (100, INSTALLED_RESULT)
    assert ir.run(copy_program(ir.Module(graph)), "main", X)[0] == 100


@pytest.mark.parametrize("copy_program", COPY_FUNCTIONS)
def test_copy_keeps_ops_that_were_redefined(copy_program):
    double, triple = define_op(UNARY, lambda x: x * 2), define_op(UNARY, lambda x: x * 3)
    graph = opreg.trace(lambda x: triple(double(x)), X)
    define_op(UNARY, lambda x: x * 0)
    assert copy_program(graph)(X) == 6


def run_pickled_graph(graph, setup):
    program = (
        f"import pickle, sys, numpy, opreg; {setup}; from opreg_ops.ge import gelu; "
        "print(pickle.load(sys.stdin.buffer)(numpy.float32([1])))"
    )
    process = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(graph), capture_output=True
    )
    return (process.stdout + process.stderr).decode()


def test_another_process_resolves_user_op_or_raises(user_gelu):
    graph, load = opreg.trace(user_gelu, X), "opreg.load('ops.yaml')"
    assert run_pickled_graph(graph, load).strip() == "[100.]"
    assert "user-defined op 'ge.Gelu'; load its definition" in run_pickled_graph(graph, "pass")
    opreg.load("ops.yaml")
    assert "it had been redefined when it was pickled" in run_pickled_graph(graph, load)


@pytest.mark.parametrize("transform_text", [str, pytest.param(run_mlir_opt, marks=needs_mlir)])
def test_text_distinguishes_user_op_from_installed_op(user_gelu, transform_text):
    user_text, installed_text = (ir.to_text(opreg.trace(op, X)) for op in (user_gelu, ge.gelu))
    assert 'opreg.user_ops = ["ge.Gelu"]' in user_text
    module = ir.parse(transform_text(user_text))
    assert ir.run(module, "main", X) == 100
    assert ir.to_text(module) == user_text
    assert ir.run(ir.parse(transform_text(installed_text)), "main", X).item() == INSTALLED_RESULT


def test_text_of_user_op_needs_its_definition():
    text = '"builtin.module"() ({ ^bb0: }) {opreg.user_ops = ["ge.NotLoaded"]} : () -> ()'
    with expect_error(opreg.DefinitionError, "1:51: 'ge.NotLoaded' is a user-defined op here"):
        ir.parse(text)


def test_two_ops_of_one_name_cannot_be_printed(user_gelu):
    with expect_call_error("cannot distinguish the two ops named ge.Gelu", "ops.yaml"):
        ir.to_text(opreg.trace(lambda x: user_gelu(ge.gelu(x)), X))


GELU_PROGRAM = make_function_text(
    '%0 = "ge.Gelu"(%x) : (tensor<1xf32>) -> tensor<1xf32>',
    '"func.return"(%0) : (tensor<1xf32>) -> ()',
    inputs="%x: tensor<1xf32>",
    results="tensor<1xf32>",
)


def test_ops_parameter_takes_precedence(user_gelu):
    assert ir.run(ir.parse(GELU_PROGRAM, ops=[user_gelu]), "f", X) == 100
    with expect_call_error("ops must be a list of op functions, got ['ge.Gelu']"):
        ir.parse(GELU_PROGRAM, ops=["ge.Gelu"])


def test_definition_on_command_line_takes_precedence(user_gelu, write, cli):
    path = write("gelu.mlir", GELU_PROGRAM)
    assert "[100.]" in cli("run", path, "-f", "ops.yaml", "arg0=[1]")[1]
    assert "[0.84119" in cli("run", path, "arg0=[1]")[1]
