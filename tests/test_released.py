"""Files that earlier releases stored open in this one."""

import importlib
import json
import shutil
import sys
import tarfile

import numpy as np
import pytest

import opreg
from support import ROOT


@pytest.fixture(autouse=True)
def release_directory(tmp_path, monkeypatch):
    """Copy the files of 0.1.0, and make the copy the working directory."""
    directory = shutil.copytree(ROOT / "tests/data/released/0.1.0", tmp_path / "0.1.0")
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    yield directory
    for name in ("stored", "stored_reference"):
        sys.modules.pop(name, None)


def check_stored_ops(namespace):
    y, total = namespace.scale_rows(np.float16([[1, 2]]), alpha=3.0)
    np.testing.assert_array_equal(y, np.float16([[3, 6]]), strict=True)
    np.testing.assert_array_equal(total, np.float32([9]), strict=True)
    assert namespace.negate(np.int8([1, -2, 3])).tolist() == [-1, 2, -3]
    with pytest.raises(opreg.CallError, match="index"):
        namespace.scale_rows(np.float16([[1, 2]]), np.int64([1, 1]))


def test_yaml_definition_loads():
    check_stored_ops(opreg.load("ops.yaml"))


def test_generated_module_imports_and_matches_its_definition():
    module = importlib.import_module("stored")
    check_stored_ops(module)
    assert module.scale_rows.spec == opreg.load("ops.yaml").scale_rows.spec


def test_op_class_of_generated_module_builds_a_graph():
    module = importlib.import_module("stored")
    graph = opreg.trace(lambda x: module.Negate(x).y, opreg.TensorType("int8", (3,)))
    assert graph(np.int8([1, -2, 3])).tolist() == [-1, 2, -3]


def test_generated_module_can_be_regenerated(cli):
    assert cli("gen", "ops.yaml")[0] == 0
    check_stored_ops(importlib.import_module("stored"))


def test_ir_text_runs(cli):
    np.save("x.npy", np.float32([[1, 2]]))
    status, _, errors = cli("run", "graph.mlir", "-f", "ops.yaml", "arg0=x.npy", "-o", "y.npz")
    assert status == 0, errors
    with np.load("y.npz") as results:
        assert [array.tolist() for array in results.values()] == [[[4, 8, 1, 2]]]


def test_bundle_compares(release_directory):
    with tarfile.open("bundle.tar.gz") as archive:
        archive.extractall(filter="data")
    report = opreg.testing.compare_bundle("bundle")
    assert report.ok
    assert "17 passed, 0 failed, 0 skipped" in str(report)

    output = release_directory / "bundle/case0000/out0_y.bin"
    output.write_bytes(bytes(byte ^ 1 for byte in output.read_bytes()))
    assert len(opreg.testing.compare_bundle("bundle").failures) == 1


def test_drift_baseline_accepts_its_differences(cli):
    status, output, _ = cli("diff", "soft_cap", "--json")
    assert (status, len(json.loads(output)["differences"])) == (1, 4)
    assert cli("diff", "soft_cap", "--baseline", "drift.json")[0] == 0
