"""Runs the commands of docs/torch-tutorial.md under Triton's interpreter."""

import doctest
import json
import os
import re
import subprocess
import sys

from support import ROOT

PAGE = (ROOT / "docs/torch-tutorial.md").read_text("utf-8")
# Triton reads its mode on import, so the steps need a process of their own.
RUN_STEPS = """
import contextlib, json, pathlib, sys
from opreg_codegen.cli import main

for source, command in json.load(sys.stdin):
    pathlib.Path("rms_norm.py").write_text(source)
    sys.modules.pop("rms_norm", None)
    sys.argv = command.split()
    with contextlib.suppress(SystemExit):
        main()
    print("END OF STEP")
"""


def list_blocks(header):
    return re.findall(rf"^```{header}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def apply_diff(source, diff):
    old, new = ("".join(re.findall(rf"(?m)^\{sign}(.*\n)", diff)) for sign in "-+")
    assert source.count(old) == 1
    return source.replace(old, new)


def test_op_fails_and_then_passes(write):
    write("contract.py", list_blocks('python title="contract.py"')[0])
    buggy_source = fixed_source = list_blocks('python title="rms_norm.py"')[0]
    for diff in list_blocks("diff"):
        fixed_source = apply_diff(fixed_source, diff)
    commands, expected_outputs = zip(
        *(block.removeprefix("$ ").split("\n", 1) for block in list_blocks("shell")), strict=True
    )
    process = subprocess.run(
        [sys.executable, "-B", "-c", RUN_STEPS],
        input=json.dumps(list(zip((buggy_source, fixed_source), commands, strict=True))),
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    outputs = process.stdout.split("END OF STEP\n")[:-1]
    assert len(outputs) == 2, process.stderr
    for expected, output in zip(expected_outputs, outputs, strict=True):
        assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output
