import os
import subprocess
import sys

import numpy as np
import pytest

import opreg
from opreg.device.backend import find_backend
from opreg_ops import ge
from support import T


@pytest.fixture
def opencl():
    try:
        return find_backend("opencl")
    except opreg.BackendError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("op", [ge.gelu, ge.swi_glu, ge.add_rms_norm], ids=lambda op: op.__name__)
def test_opencl_kernels_conform(opencl, op, conform):
    report = conform(op, "opencl", level="quick")
    skips = [skip for skip in report.skips if not skip.scenario.startswith("offsets past 2^31")]
    assert {skip.message for skip in skips} == {"OpenCL has no dtype bfloat16"}
    assert {"padded rows", "permuted", "misaligned"} <= {case.scenario for case in report.passed}


def test_graph_stays_on_the_device_or_mixes_backends_if_allowed(opencl, monkeypatch):
    x = np.linspace(-2, 2, 8, dtype=np.float32)
    graph = opreg.trace(lambda x: ge.gelu(ge.swi_glu(ge.gelu(x))), T("float32", ("N",)))
    fetched, to_host = [], opencl.arrays.to_host
    monkeypatch.setattr(opencl.arrays, "to_host", lambda array: fetched.append(1) or to_host(array))
    with opreg.backend("opencl"):
        result = graph(x)
    np.testing.assert_allclose(result, graph(x), 1e-5)
    assert len(fetched) == 1

    mixed = opreg.trace(lambda x: ge.softmax_v2(graph(x)), x)
    with opreg.backend("opencl", fallback=["torch", "numpy"]):
        result, node_backends = mixed.explain(x)
    assert [backend for _, backend in node_backends] == ["opencl"] * 3 + ["torch"]
    np.testing.assert_allclose(result, mixed(x), 1e-5)


def test_broken_plug_in_does_not_stop_the_others(write):
    write("broken-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    groups = ("backends", "readers", "dialects")
    write(
        "broken-1.dist-info/entry_points.txt",
        "".join(f"[opreg.{g}]\naaa = no_such_module:X\n" for g in groups),
    )
    write("ops.yaml", "dialect: a\nops: {Op: }")

    def run(*arguments):
        command = [sys.executable, "-m", "opreg_codegen", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": "."}
        )

    listing = run("list")
    assert "backend 'aaa' cannot be loaded: ModuleNotFoundError" in listing.stderr
    assert "dialect 'aaa' cannot be loaded" in listing.stderr
    assert "torch" in next(line for line in listing.stdout.splitlines() if "ge.Mul " in line)
    checked = run("check", "ops.yaml")
    assert (checked.returncode, "reader 'aaa' cannot be loaded" in checked.stderr) == (0, True)
    assert run("show", "AddRmsNorm").returncode == 0
