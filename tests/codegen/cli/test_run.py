from pathlib import Path

import numpy as np
import pytest

from opreg_ops import ge
from support import ROOT, make_op_yaml

EXAMPLE = ROOT / "examples/ops.yaml"


def test_inputs_and_outputs_use_numpy_files(write, cli):
    x, gamma = np.float16([[1, 2, 3]]), np.float16([1, 1, 2])
    np.save("x.npy", x)
    np.savez("rest.npz", x2=x, gamma=gamma)
    arguments = ["run", "ge.AddRmsNorm", "x1=x.npy", "rest.npz", "epsilon=1", "-o", "out.npz"]
    assert cli(*arguments)[:2] == (
        0,
        "y: float16[1, 3]\nrstd: float32[1, 1]\nx: float16[1, 3]\n",
    )
    with np.load("out.npz") as saved:
        np.testing.assert_equal(dict(saved), ge.add_rms_norm(x, x, gamma, epsilon=1)._asdict())
    assert "exists" in cli(*arguments)[2]


def test_random_inputs_are_seeded_and_follow_dim_arguments(cli):
    runs = [
        cli("run", "SwiGlu", "-f", EXAMPLE, "N=6", "B=[2,1]", "--seed", s)[1] for s in (1, 1, 2)
    ]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0].startswith("y: float32[2, 1, 3]")
    assert "rstd: float32[5, 1]" in cli("run", "AddRmsNorm", "x1=float16[5,7]")[1]


def test_bfloat16_round_trips_through_file(write, cli):
    cli("run", "AddRmsNorm", "--dtype", "bfloat16", "-o", "out.npz")
    with np.load("out.npz") as saved:
        np.save("x.npy", saved["x"])
    assert "y: bfloat16" in cli("run", "AddRmsNorm", "x1=x.npy")[1]


def test_collective_runs_on_ranks(cli):
    out = cli("run", "DistributeBarrier", "group=world", "world_size=2", "--ranks", 2)[1]
    assert "rank1.x_ref: float32" in out


def test_invalid_argument_reports_cause(write, cli):
    assert "must be at least 0" in cli("run", "AddRmsNorm", "epsilon=-1")[2]
    assert "x.npy: cannot read it" in cli("run", "AddRmsNorm", f"x1={write('x.npy', 'text')}")[2]
    assert "gone.npy: No such file" in cli("run", "AddRmsNorm", "x1=gone.npy")[2]


@pytest.mark.parametrize("op", ["relax.gather_nd", "relax.one_hot", "relax.slice_scatter"])
def test_valid_call_is_found_without_arguments(cli, op):
    status, out, err = cli("run", op, "--dtype", "int32")
    assert (status, err.startswith("running "), "[" in out) == (0, True, True)


def test_output_file_created_during_run_is_not_replaced(write, cli, tmp_path):
    racing = "with open('out.npz', 'w') as file: file.write('user data')"
    write("racer.py", f"def run(x):\n    {racing}\n    return x + 1")
    ports = 'inputs: {x: "float32[N]"}\noutputs: {y: "float32[N]"}\n'
    write("ops.yaml", make_op_yaml(f"{ports}reference: racer:run"))
    status, _, err = cli("run", "Op", "-f", "ops.yaml", "-o", "out.npz")
    assert (status, (tmp_path / "out.npz").read_bytes()) == (1, b"user data")
    assert "the file exists" in err


@pytest.mark.parametrize("field", ["<u2", ">u2", ">i2"])
def test_record_is_read_in_its_byte_order(write, cli, field):
    np.save("x.npy", np.array([0x3F80, 0x4000], field).view([("bfloat16", field)]))
    assert cli("run", "relax.flip", "data=x.npy", "axis=0")[1].endswith("bfloat16[2]\n[2 1]\n")


@pytest.mark.parametrize(
    "dtype",
    [
        [("bfloat16", "f4")],
        [("bfloat16", "f2")],
        [("bfloat16", "u1")],
        [("bfloat16", "u2", (2,))],
        [("bfloat16", "u2"), ("other", "u2")],
        [("unknown", "u2")],
        "V2",
    ],
    ids=str,
)
def test_mismatched_record_is_rejected(write, cli, dtype):
    np.save("x.npy", np.zeros(2, dtype))
    status, _, err = cli("run", "relax.flip", "data=x.npy", "axis=0")
    assert (status, err.startswith("x.npy: cannot read it")) == (1, True)


def test_corrupt_archive_reports_path(write, cli):
    np.savez_compressed("x.npz", x=np.arange(1000, dtype=np.float32))
    content = Path("x.npz").read_bytes()
    for offset in range(0, 200, 20):
        write("corrupt.npz", content[:offset] + b"\xff" * 100 + content[offset + 100 :])
        status, _, err = cli("run", "ge.Gelu", "corrupt.npz")
        assert (status, err.startswith("corrupt.npz: cannot read it")) == (1, True)


def test_archive_with_npy_suffix_is_not_read_as_absent_input(write, cli):
    np.savez("bias.npz", bias=np.zeros(4, np.float32))
    Path("bias.npz").rename("bias.npy")
    assert "does not match its suffix" in cli("run", "RowScale", "-f", EXAMPLE, "bias=bias.npy")[2]


@pytest.mark.parametrize("shape", ["99999999999,99999999999", "0,99999999999,99999999999"])
def test_oversized_random_input_is_rejected(cli, shape):
    status, _, err = cli("run", "ge.Gelu", f"x=float32[{shape}]")
    assert (status, "too large" in err) == (1, True)


def test_string_output_is_saved(write, cli):
    np.save("x.npy", np.array(["a", "déf"]))
    ports = "inputs: {x: 'string[N]'}\noutputs: {y: 'string[N]'}\n"
    path = write("ops.yaml", make_op_yaml(f"{ports}reference: numpy:flip"))
    assert cli("run", path, "x=x.npy", "-o", "out.npz")[0] == 0
    with np.load("out.npz") as saved:
        assert saved["y"].tolist() == ["déf", "a"]
