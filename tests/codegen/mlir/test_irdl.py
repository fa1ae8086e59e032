import subprocess
from pathlib import Path

import numpy as np
import pytest

import opreg
from mlir import needs_mlir
from opreg import ir
from opreg.support.plugins import find_plugins
from opreg_ops import ge, relax
from support import ROOT, T

pytestmark = needs_mlir
ACME = Path(__file__).with_name("acme.yaml")


def run_mlir_opt(file, text, *options):
    """Return mlir-opt's stderr, which is empty if it accepts the program."""
    command = ["mlir-opt-22", f"--irdl-file={file}", *options]
    process = subprocess.run(command, input=text, capture_output=True, text=True)
    assert process.returncode in (0, 1), process.stderr
    return process.stderr


@pytest.fixture
def generate_irdl(write, cli):
    def generate_irdl(*paths):
        status, _, err = cli("gen", *paths, "--to", "irdl")
        assert status == 0, err
        return err

    return generate_irdl


def test_valid_program_is_accepted_and_mutations_are_rejected(generate_irdl):
    generate_irdl(ACME)
    acme = opreg.load(ACME)

    def program(x, other, gamma, token, tag, sizes):
        acme.tile(tile_type=acme.TileType(4, "floor"))
        return acme.norm(x, other, gamma, [], token, tag, sizes, count=2).y

    x, scalar = T("hifloat8", ("B", 4)), opreg.ScalarType("float32")
    types = x, x, T("hifloat8", (4,)), acme.TokenType(), scalar, T("int32", (2,))
    text = ir.to_text(opreg.trace(program, *types), irdl=True)
    assert run_mlir_opt("acme.irdl.mlir", text) == ""
    mutations = [
        ('"acme.norm"', '"acme.nrom"', "unregistered operation"),
        ("count = 2 : i32, ", "", 'attribute "count" is expected'),
        ("count = 2", "count = 5", "does not satisfy"),
        ("epsilon = 1.0", 'epsilon = "a", other = 1.0', "expected base attribute 'builtin.float'"),
        ('#acme.mode<"floor">', '#acme.mode<"up">', "does not satisfy"),
        ('tag = "a', 'tag = "c', "does not satisfy"),
        ("!acme.token", "i32", "expected base type 'acme.token'"),
        ("!acme.tile<4 : i64", '!acme.tile<"4"', "expected base attribute 'builtin.integer'"),
        ("tensor<2xi32>", "tensor<3xi32>", "does not satisfy"),
        ("tensor<4x!core.hifloat8>", "f16", "does not satisfy"),
        ("1, 1, 1, 0, 1", "1, 1, 1, 1, 1", "operand"),
        ("-> (tensor<?x4x!core.hifloat8>,", "-> (tensor<?x4x!core.hifloat8>, i1,", "results"),
    ]
    for old, new, message in mutations:
        assert old in text
        assert message in run_mlir_opt("acme.irdl.mlir", text.replace(old, new)), new


def test_lower_case_ops_need_no_irdl_flag(write, generate_irdl):
    write(
        "ops.yaml",
        """
        dialect: plain
        ops:
          add:
            types: {T: floating}
            inputs: {a: "T[*S]", b: "T[*S]"}
            outputs: {y: "T[*S]"}
        """,
    )
    assert "irdl=True" not in generate_irdl("ops.yaml")
    graph = opreg.trace(opreg.load("ops.yaml").add, T("float32", (4,)), T("float32", (4,)))
    text = ir.to_text(graph)
    assert run_mlir_opt("plain.irdl.mlir", text) == ""
    mixed = text.replace("xf32>, tensor<4xf32>)", "xf32>, tensor<4xf16>)")
    mixed = mixed.replace("%arg1: tensor<4xf32>", "%arg1: tensor<4xf16>")
    assert "expected 'tensor<4xf32>' but got 'tensor<4xf16>'" in run_mlir_opt(
        "plain.irdl.mlir", mixed
    )


def test_every_installed_dialect_in_one_file(generate_irdl):
    warnings = generate_irdl(*find_plugins("dialects"), ROOT / "examples/ops.yaml")
    assert "arith: its ops are left out, as mlir-opt has them" in warnings
    assert (
        "ge: IRDL has its own spellings, so print programs with to_text(..., irdl=True)" in warnings
    )

    def program(x):
        y = ge.add_rms_norm(x, x, np.ones(4, np.float16)).y
        return ge.While([relax.concat([y, y])], cond=lambda v: [v], body=lambda v: [v]).output

    text = ir.to_text(opreg.trace(program, T("float16", ("N", 4))), irdl=True)
    assert "--allow-unregistered-dialect" in warnings
    assert run_mlir_opt("all.irdl.mlir", text, "--allow-unregistered-dialect") == ""
    invalid_text = text.replace("epsilon", "eps")
    assert "epsilon" in run_mlir_opt("all.irdl.mlir", invalid_text, "--allow-unregistered-dialect")


def test_name_collisions_warn(write, generate_irdl):
    warnings = generate_irdl(write("ops.yaml", "{dialect: quant, ops: {Conv2D: {}, Conv2d: {}}}"))
    assert "quant: mlir-opt has a dialect of this name" in warnings
    assert "Conv2d: left out, as Conv2D is conv2d in IRDL too" in warnings
