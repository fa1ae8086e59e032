import json
import shutil
from pathlib import Path

from support import make_op_yaml


def test_unreached_attr_choice_fails_bundle_and_compare(write, cli):
    write("kernels.py", "def copy(x, *, mode): return x")
    body = """
        inputs: {x: 'int8[N]'}
        outputs: {y: 'int8[N]'}
        attrs: {mode: {type: int, default: 0, choices: [0, 1]}}
        require: [mode == 0 or N > 9000000]
        reference: kernels:copy
    """
    status, _, err = cli(
        "bundle", write("ops.yaml", make_op_yaml(body)), "-o", "out", "--level", "quick"
    )
    assert (status, "every call with mode=1 is too large" in err) == (1, True)
    bundle = Path("out/test.Op")
    for case in json.loads((bundle / "manifest.json").read_bytes())["cases"]:
        (output,) = case["outputs"]
        shutil.copy(bundle / output["golden"], bundle / output["file"])
    status, out, _ = cli("compare", bundle)
    assert (status, "INCOMPLETE" in out, "with mode=1" in out) == (1, True, True)


def test_op_without_bundle_does_not_stop_others(write, cli):
    status, out, err = cli("bundle", "ccl.allreduce", "ge.Gelu", "-o", "out", "--level", "quick")
    assert (status, "this is a collective" in err, "out/ge.Gelu" in out) == (1, True, True)
