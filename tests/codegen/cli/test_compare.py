import json
import shutil
from pathlib import Path
from xml.etree import ElementTree


def test_missing_output_fails_unless_declared_unsupported(write, cli):
    cli("bundle", "ge.Gelu", "-o", "out", "--level", "quick")
    bundle = Path("out/ge.Gelu")
    *completed, missing = json.loads((bundle / "manifest.json").read_bytes())["cases"]
    for case in completed:
        (output,) = case["outputs"]
        shutil.copy(bundle / output["golden"], bundle / output["file"])
    status, out, _ = cli("compare", bundle, "--junit", "report.xml")
    assert (status, f"INCOMPLETE ({len(completed)} passed, 0 failed, 1 skipped)" in out) == (
        1,
        True,
    )
    assert ElementTree.parse("report.xml").find(".//failure") is not None
    (bundle / missing["outputs"][0]["file"]).with_name("unsupported").touch()
    status, out, _ = cli("compare", bundle)
    assert (status, "1 skipped: the device does not support it" in out) == (0, True)


def test_bundle_without_outputs_fails_beside_one_that_passes(write, cli):
    cli("bundle", "ge.Gelu", "-o", "out", "--level", "quick")
    shutil.copytree("out/ge.Gelu", "complete")
    for golden in Path("complete").glob("*/golden*"):
        shutil.copy(golden, golden.with_name(golden.name.replace("golden", "out")))
    assert cli("compare", "complete")[0] == 0
    assert cli("compare", "complete", "out/ge.Gelu")[0] == 1
