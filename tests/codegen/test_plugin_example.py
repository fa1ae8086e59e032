"""Installs the package that docs/plugins.md shows, and runs that page's commands."""

import doctest
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from support import ROOT


def test_the_documented_reader_and_writer_work(write):
    page = (ROOT / "docs/plugins.md").read_text("utf-8")
    for name, text in re.findall(r'(?ms)^```\w+ title="(.*?)"\n(.*?)^```', page):
        write(name, text)
    shutil.copytree(ROOT / "examples", "examples")
    project = tomllib.loads(Path("opreg-sig/pyproject.toml").read_text())["project"]
    points = [
        f"[{group}]\n{name} = {target}\n"
        for group, entries in project["entry-points"].items()
        for name, target in entries.items()
    ]
    # What pip would write, without the network that a build needs.
    write("opreg-sig/opreg_sig-1.0.dist-info/METADATA", "Name: opreg-sig\nVersion: 1.0\n")
    write("opreg-sig/opreg_sig-1.0.dist-info/entry_points.txt", "".join(points))

    commands = re.findall(r"(?m)^\$ opreg (.*)\n((?:(?![$`]).*\n)*)", page)
    assert len(commands) == 3
    for command, expected in commands:
        printed = subprocess.run(
            [sys.executable, "-u", "-m", "opreg_codegen", *command.split()],
            env=os.environ | {"PYTHONPATH": "opreg-sig"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout
        assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), printed
