"""Runs the examples in the manual, each page in its own directory.

A block with a `title` is saved under that name. `python` blocks are run, `pycon` blocks are
doctests, and in `console` blocks each `$ opreg` command must print what follows it.
"""

import doctest
import re
import shlex
import shutil
import sys

import pytest

from opreg.model import limits
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, write, cli, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "acme", raising=False)
    names = {"__name__": "example"}
    for language, title, text in BLOCK.findall(page.read_text("utf-8")):
        if title:
            write(title, text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(text, names, page.name, None, 0)
            report = []
            doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(
                test, out=report.append, clear_globs=False
            )
            assert not report, "".join(report)
            names = test.globs
        elif language == "console":
            for command, expected in re.findall(r"^\$ opreg (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                _, out, err = cli(*shlex.split(command))
                assert doctest.OutputChecker().check_output(expected, err + out, FLAGS), err + out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(
        r"\]\((?!http)([\w./-]+)(?:#[\w-]+)?\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        assert (page.parent / target).exists()


def test_the_limits_page_has_every_limit():
    page = (ROOT / "docs/limits.md").read_text("utf-8")
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert f"{value >> 20} MiB" in page if "BYTES" in name else f"| {value:,} " in page
