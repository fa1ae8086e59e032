"""The .mlir programs that `check`, `show` and `run` take."""

import json

import numpy as np
import pytest

import opreg
from support import ROOT

RAGGED = ROOT / "tests/data/mlir/v02_forall_ragged.mlir"


@pytest.fixture
def program(write):
    op = opreg.load(ROOT / "examples/ops.yaml").swi_glu
    graph = opreg.trace(lambda x: (op(x), op(x)), opreg.TensorType("float32", ("N", 2)))
    opreg.runtime.registry._defined.pop("acme.SwiGlu")
    return write("my program.mlir", str(opreg.ir.Module(f=graph)).replace("\n", "\r\n"))


def test_check_resolves_ops_from_definition_arguments(cli, program):
    status, out, err = cli("check", program)
    assert (status, out) == (1, "0 valid programs, 1 error, 0 warnings\n")
    assert err.startswith("my program.mlir:4:5: unknown op 'acme.SwiGlu'")
    out = cli("check", program, ROOT / "examples/ops.yaml")[1]
    assert out == "2 valid ops, 1 valid program, 0 errors, 0 warnings\n"


def test_show_prints_simplifies_and_describes_program(cli, program):
    paths = (program, ROOT / "examples/ops.yaml")
    assert cli("show", *paths)[1].count("acme.SwiGlu") == 2
    assert cli("show", *paths, "--simplify", "--draw", "dot")[1].count("acme.SwiGlu") == 1
    (described,) = json.loads(cli("show", *paths, "--json")[1])["programs"]
    assert described["functions"][0]["results"] == ["tensor<?x1xf32>"] * 2


def test_run_passes_arguments_to_program(cli, write):
    np.save(write("a.npy", b""), np.int32([5, 6, 7]))
    arguments = ("run", RAGGED, "arg0=a.npy", "arg1=[0,0,9]")
    assert cli(*arguments, "arg2=2")[:2] == (0, "result0: int32[3]\n[5 6 9]\n")
    status, _, err = cli(*arguments, "arg2=4")
    assert status == 1 and ".mlir:9:7: extract_slice: the slice of size 4 from 0" in err
    assert cli("run", RAGGED, "--ranks", 2)[1].count("result0: int32[4]") == 2
    assert cli(*arguments, "arg7=1")[0] == cli(*arguments, "--function", "g")[0] == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"module {\n}",
            "mlir-opt --allow-unregistered-dialect --mlir-print-op-generic 'a b.mlir'",
        ),
        (b"ML\xefR\r", "this is bytecode"),
        (b"\n// \xd6\xd0", "a b.mlir:2: the file is not UTF-8"),
    ],
)
def test_unreadable_program_reports_cause(cli, write, content, message):
    for command in ("check", "show", "run"):
        status, _, err = cli(command, write("a b.mlir", content))
        assert status == 1 and message in err
