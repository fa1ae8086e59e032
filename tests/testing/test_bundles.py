import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import opreg
from kernel_bugs.builtin_ops import make_add_rms_norm_kernel
from opreg.testing import compare_bundle, write_bundle
from opreg.testing.cases.values import VALUE_SCENARIOS
from opreg_ops import ge
from support import define_op, expect_error


def read_cases(directory):
    return json.loads(Path(directory, "manifest.json").read_bytes())["cases"]


def run_harness(directory, kernel):
    """Read and write raw files as the manifest describes them, as a user's harness does."""
    for case in read_cases(directory):
        inputs = [
            np.fromfile(Path(directory, entry["file"]), opreg.numpy_dtype(entry["dtype"])).reshape(
                entry["shape"]
            )
            for entry in case["inputs"]
        ]
        types = [opreg.TensorType(entry["dtype"], entry["shape"]) for entry in case["outputs"]]
        with np.errstate(all="ignore"):
            results = kernel(*inputs, **case["attrs"], output_types=types)
        for output, result in zip(case["outputs"], results, strict=True):
            result.tofile(Path(directory, output["file"]))


SCENARIO_NAMES = [scenario.name for scenario in VALUE_SCENARIOS]
OPTIONS = {"level": "quick", "exclude": SCENARIO_NAMES}


@pytest.fixture(scope="module")
def original_bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    write_bundle(ge.add_rms_norm, directory, **OPTIONS)
    return directory


@pytest.fixture
def bundle(original_bundle, write):
    return shutil.copytree(original_bundle, Path("bundle"))


def test_device_outputs_are_compared(bundle, cli):
    assert "NOTHING RAN" in cli("compare", bundle)[1]
    run_harness(bundle, make_add_rms_norm_kernel())
    assert cli("compare", bundle)[0] == 0
    assert cli("compare", bundle, "--profile", "torch")[0] == 1
    run_harness(bundle, make_add_rms_norm_kernel("a tail dropped"))
    status, out, _ = cli("compare", bundle)
    assert (status, "out0_y.bin: output 'y'" in out) == (1, True)


def test_truncated_or_missing_output_fails(bundle):
    run_harness(bundle, make_add_rms_norm_kernel())
    (bundle / "case0000/out0_y.bin").write_bytes(b"\0")
    (bundle / "case0001/out1_rstd.bin").unlink()
    short, missing = compare_bundle(bundle).failures
    assert ("bytes, got 1" in short.message, "No such file" in missing.message) == (True, True)


@pytest.mark.parametrize(
    "name",
    ["manifest.json", "case0001/in0_x1.bin", "case0002/golden0_y.bin", "case0003/criteria0_y.npz"],
)
def test_damaged_bundle_reports_file(bundle, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-1])
    with expect_error(opreg.OpregError, f"{name}: the bundle is damaged"):
        compare_bundle(bundle)
    (bundle / name).unlink()
    with expect_error(opreg.OpregError, f"{name}: the bundle is damaged: No such file"):
        compare_bundle(bundle)


def test_bundle_is_deterministic_and_never_replaced(bundle):
    write_bundle(ge.add_rms_norm, "second", **OPTIONS)
    assert Path("second/SHA256SUMS").read_bytes() == (bundle / "SHA256SUMS").read_bytes()
    with expect_error(opreg.OpregError, "it exists, and is not replaced"):
        write_bundle(ge.add_rms_norm, bundle)


@pytest.mark.parametrize("op", [ge.ascend_quant, ge.moe_gating_top_k], ids=lambda op: op.__name__)
def test_goldens_pass_in_packed_dtypes_blocked_formats_and_indices(op, tmp_path):
    count = write_bundle(op, tmp_path, **OPTIONS)
    for output in (output for case in read_cases(tmp_path) for output in case["outputs"]):
        shutil.copy(tmp_path / output["golden"], tmp_path / output["file"])
    assert len(compare_bundle(tmp_path).passed) == count


def test_bundle_with_only_empty_outputs_is_not_ok(bundle):
    empty = [case for case in read_cases(bundle) if case["scenario"] == "empty"]
    run_harness(bundle, make_add_rms_norm_kernel())
    for case in read_cases(bundle):
        for output in case["outputs"] * (case not in empty):
            (bundle / output["file"]).unlink()
    assert empty and not compare_bundle(bundle).ok


def test_bundle_keeps_long_rows_and_exemptions_in_little_space(tmp_path):
    op = define_op("inputs: {x: 'float16[N]'}\noutputs: {y: 'float16[N]'}", lambda x: x - x / 2)
    write_bundle(op, tmp_path)
    assert max(case["inputs"][0]["shape"][0] for case in read_cases(tmp_path)) >= 131_072
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) < 2**22
    # Unlike the reference, this gives infinity for an infinite input.
    run_harness(tmp_path, lambda x, output_types: [x / 2])
    assert compare_bundle(tmp_path).ok
    run_harness(tmp_path, lambda x, output_types: [x / 2 * np.float16(1.02)])
    assert not compare_bundle(tmp_path).ok
