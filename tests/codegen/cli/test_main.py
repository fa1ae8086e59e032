"""Behavior that all commands share."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, make_op_yaml

COMMAND = [sys.executable, "-m", "opreg_codegen"]
PORTS = "inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}\n"
CONDITIONAL_OP_DEF = """
class Op : public OpDef { public: explicit Op(const char* name) : OpDef(name) {
#if WIDE
    Input("x").DataType({ge::DT_FLOAT});
#else
    Input("x").DataType({ge::DT_FLOAT16});
#endif
} };
OP_ADD(Op);
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "nowhere/ops.yaml"], "no such file"),
        (["show", "ge.AddRmsNrom"], "did you mean 'ge.AddRmsNorm'?"),
        (["show", "ge", "--op", "AddRmsNrom"], "did you mean 'AddRmsNorm'?"),
        (["gen", "ge", "--to", "pyhton"], "did you mean 'python'?"),
        (["run", "ge"], "more than one op"),
        (["run", "AddRmsNorm", "gama=1"], "did you mean 'gamma'?"),
        (["run", "AddRmsNorm", "x1=float32[N]"], "float32[N]"),
        (["run", "AddRmsNorm", "x1=float32[1,,2]"], "float32[1,,2]"),
        (["run", "AddRmsNorm", "--dtype", "int8"], "no random input can be int8"),
        (["conform", "ge.Gelu", "--kernel", ""], "give either --backend or --kernel"),
        (["bundle", "ge.Gelu", "--exclude-op", "Gelu", "-o", "out"], "no op is selected"),
        (["check", "ge", "-D", "1X"], "expected NAME[=VALUE], got '1X'"),
        (["check", "ge", "-U", "X=1"], "expected NAME, got 'X=1'"),
        (["check", "ge", "-DX", "-UX"], "'X' is passed to both -D and -U"),
    ],
)
def test_usage_error_exits_with_status_2(cli, arguments, message):
    status, _, err = cli(*arguments)
    assert status == 2
    assert message in err


@pytest.mark.parametrize(
    "command", ["check", "list", "show", "gen", "diff", "run", "conform", "bundle"]
)
def test_every_command_that_reads_definitions_takes_macros(cli, command):
    assert "--define NAME[=VALUE]" in cli(command, "--help")[1]


@pytest.mark.parametrize(
    ("option", "dtype"), [("-DWIDE", "float32"), ("-DWIDE=0", "float16"), ("-UWIDE", "float16")]
)
def test_macros_select_preprocessor_branch(write, cli, option, dtype):
    status, out, _ = cli("show", write("op_def.cpp", CONDITIONAL_OP_DEF), option)
    assert (status, dtype in out) == (0, True)


@pytest.mark.parametrize(
    "source", ["sys.exit(0)", "def run(x): sys.exit(0)"], ids=["import", "call"]
)
@pytest.mark.parametrize(
    "arguments",
    [
        ["run"],
        ["conform", "--backend", "numpy", "--case", 0, "--no-isolate"],
        ["bundle", "-o", "out"],
    ],
)
def test_exit_in_user_code_is_an_error(write, cli, source, arguments):
    write("exits.py", f"import sys\n{source}")
    status, out, err = cli(
        *arguments, write("ops.yaml", make_op_yaml(f"{PORTS}reference: exits:run"))
    )
    assert (status, "SystemExit" in out + err) == (1, True)


@pytest.mark.parametrize(
    "statement",
    ["time.sleep(60)", "sum(itertools.repeat(1, 10**11))"],
    ids=["python", "native code holding the GIL"],
)
def test_sigterm_stops_running_kernel(write, statement):
    write(
        "slow.py",
        f"import itertools, time\ndef run(x):\n    print('started', flush=True)\n    {statement}",
    )
    command = [*COMMAND, "conform", "ge.Gelu", "--kernel", "slow:run", "--no-isolate"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "started\n"
            process.terminate()
            assert process.wait(timeout=30) == -signal.SIGTERM
        finally:
            process.kill()
        assert process.stdout.read() == ""


@pytest.mark.parametrize("arguments", [["gen"], ["bundle", "--level", "quick"]])
def test_sigterm_during_write_leaves_no_temporary_file(write, arguments):
    script = (
        "import os, signal; from opreg_codegen.cli import main;"
        "os.replace = lambda *paths: signal.raise_signal(signal.SIGTERM); main()"
    )
    definition = [ROOT / "examples/ops.yaml", "-o", "out"]
    process = subprocess.run([sys.executable, "-c", script, *arguments, *definition])
    assert (process.returncode, list(Path("out").iterdir())) == (-signal.SIGTERM, [])


def test_terminal_gets_progress_bar_and_table(write):
    for number in range(200):
        write(f"tree/{number}.h", f"REG_OP(Op{number}).OP_END_FACTORY_REG(Op{number})")
    controller, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    command = [*COMMAND, "list", "tree"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        output = b""
        while b"tree/99.h" not in output:
            output += os.read(controller, 1 << 16)
    os.close(controller)
    assert b"Reading" in output
    assert "──".encode() in output
