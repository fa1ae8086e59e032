import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

import planted_bugs
from kernel_bugs import SUBJECTS
from opreg.testing import conform
from support import ROOT

# One bug of each kind: its op, its name and the check that must fail.
BUG_OF_EACH_KIND = [
    ("Attention", "query head divided by the key head count", "numbers"),
    ("MergeAttention", "NaN if both key sets are empty", "numbers"),
    ("TopKSoftmax", "experts past 255 never selected", "numbers"),
    ("Rotary", "frequencies rounded to 16 bits", "numbers"),
    ("scatter_elements", "negative indices clamped", "numbers"),
    ("RmsNorm", "row stride assumed to be the width", "layout"),
    ("RmsNorm", "row offset computed in int32", "layout"),
    ("WriteCache", "only the source's alignment checked", "call"),
    ("SiluAndMul", "last vector stored past the output", "guard"),
    ("GroupedWeightGradient", "empty groups left uninitialized", "written"),
    ("SoftmaxV2", "not repeatable", "repeatable"),
]


def get_bug(op_name, bug_name):
    [bug] = [bug for bug in SUBJECTS[op_name].bugs if bug.name == bug_name]
    return bug


def test_subset_has_every_kind():
    tested_kinds = {get_bug(op_name, bug_name).kind for op_name, bug_name, _ in BUG_OF_EACH_KIND}
    assert tested_kinds == {bug.kind for subject in SUBJECTS.values() for bug in subject.bugs}


@pytest.mark.parametrize(("op_name", "bug_name", "check"), BUG_OF_EACH_KIND)
def test_bug_fails_a_case_that_the_correct_kernel_passes(op_name, bug_name, check):
    subject = SUBJECTS[op_name]
    buggy_kernel, correct_kernel = subject.make_kernel(bug_name), subject.make_kernel()
    [failure] = conform(subject.op, buggy_kernel, arrays=subject.arrays, max_failures=1).failures
    assert failure.check == check
    replay = conform(subject.op, correct_kernel, arrays=subject.arrays, case=failure.number)
    assert (len(replay.passed), replay.failures) == (1, [])


def test_script_compares_the_three_methods():
    result = CliRunner().invoke(planted_bugs.main, ["--match", "tanh overflows"])
    assert "| pytorch/pytorch#186286 | found | missed | missed |" in result.output
    assert "| all | 1 | 1 | 0 | 0 |" in result.output


@pytest.mark.parametrize("interpret", ["1", pytest.param("0", marks=pytest.mark.gpu)])
def test_triton_kernels(interpret):
    output = subprocess.check_output(
        [sys.executable, "-m", "kernel_bugs.triton_kernels"],
        cwd=ROOT / "examples",
        env=os.environ | {"TRITON_INTERPRET": interpret},
        text=True,
    )
    verdicts = re.findall(r"^(correct|buggy) \w+: (.*)", output, re.MULTILINE)
    assert verdicts == [("correct", "ok"), ("buggy", "FAILED")] * 3, output
