import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import make_op_yaml

NEGATE = "types: {T: [float16, float32]}\ninputs: {x: 'T[*B, N]'}\noutputs: {y: 'T[*B, N]'}\n"
QUICK = ["--level", "quick", "--no-isolate"]
TWO_OPS = """
dialect: acme
ops:
  A: {inputs: {x: "int8[N]"}, outputs: {y: "int8[N]"}, reference: "kernels:copy",
      kernels: {dsp: "kernels:copy"}}
  B: {inputs: {x: "int8[N]"}, outputs: {y: "int8[N]"}, reference: "kernels:copy"}
"""


def test_failure_is_shrunk_and_reproduced_by_replay_command(write, cli):
    write(
        "kernels.py",
        "right = lambda x: -x\ndef wrong(x):\n    y = -x\n    y[..., 16:] = 0\n    return y",
    )
    write("ops.yaml", make_op_yaml(NEGATE + "reference: kernels:right"))
    status, out, _ = cli(
        "conform",
        "ops.yaml",
        "--kernel",
        "kernels:wrong",
        "--seed",
        3,
        "--profile",
        "y=0.1,0",
        *QUICK,
    )
    title, call, message, replay = out.splitlines()[1:5]
    assert (status, call.strip()) == (1, "x=float16[17]")
    assert "the worst is y[16] = 0, where the golden is" in message
    command = [sys.executable, "-m", "opreg_codegen", *shlex.split(replay)[2:]]
    replayed = subprocess.run(command, capture_output=True, text=True)
    assert replayed.stdout.splitlines()[1:4] == [title, call, message]
    assert cli("conform", "ops.yaml", "--kernel", "kernels:right", *QUICK)[0] == 0
    assert cli("conform", "ops.yaml", "--backend", "torch", *QUICK)[0] == 1


def list_failed_suites(path):
    suites = ElementTree.parse(path).getroot()
    return [suite.get("name") for suite in suites if suite.find(".//failure") is not None]


def test_op_that_ran_no_case_fails_unless_excluded(write, cli):
    write("kernels.py", "def copy(x): return x.copy()")
    command = [
        "conform",
        write("ops.yaml", TWO_OPS),
        "--backend",
        "dsp",
        "--junit",
        "report.xml",
        *QUICK,
    ]
    assert (cli(*command)[0], list_failed_suites("report.xml")) == (1, ["acme.B on dsp"])
    assert (cli(*command, "--exclude-op", "B")[0], list_failed_suites("report.xml")) == (0, [])


def test_unreadable_definition_fails_in_report_file(write, cli):
    paths = ["ge.Gelu", write("ops.yaml", make_op_yaml("doc: 1"))]
    assert (
        cli("conform", *paths, "--backend", "numpy", "--case", 0, "--junit", "a.xml", *QUICK)[0]
        == 1
    )
    assert list_failed_suites("a.xml") == ["Op on numpy"]


def test_kernel_module_that_exits_on_import_fails(write, cli):
    write("script.py", "import sys\ndef gelu(x): return x\nsys.exit(0)")
    status, _, err = cli("conform", "ge.Gelu", "--kernel", "script:gelu")
    assert (status, "SystemExit" in err) == (1, True)


@pytest.mark.parametrize("tolerance", ["-1,0", "0,inf", "nan,0"])
def test_negative_or_non_finite_tolerance_is_rejected(cli, tolerance):
    status, _, err = cli("conform", "ge.Gelu", "--backend", "numpy", "--profile", tolerance, *QUICK)
    assert (status, "must be finite and at least 0" in err) == (1, True)


def test_report_files_can_be_rewritten(write, cli):
    reports = ["--junit", "a.xml", "--html", "b/a.html", "--case", 0, *QUICK]
    for _ in range(2):
        assert cli("conform", "ge.Gelu", "--backend", "numpy", *reports)[0] == 0
    assert ElementTree.parse("a.xml").find("testsuite").get("name") == "ge.Gelu on numpy"
    assert cli("conform", "ge.Gelu", "--backend", "numpy", "--junit", "c", "--html", "./c")[0] == 2


@pytest.mark.parametrize("option", ["--junit", "--html"])
@pytest.mark.parametrize("path", ["ops.yaml", "test.py"], ids=["user file", "generated module"])
@pytest.mark.parametrize(
    "command", [["conform", "ge.Gelu", "--backend", "numpy"], ["compare", "."]]
)
def test_report_path_is_checked_before_any_case_runs(write, cli, command, option, path):
    cli("gen", write("ops.yaml", make_op_yaml("doc: one")))
    before = Path(path).read_bytes()
    status, out, err = cli(*command, option, path)
    assert (status, out, Path(path).read_bytes()) == (1, "", before)
    assert "is not an opreg report" in err
