"""The options of `conform`, and what reports and replay commands say about them."""

import shlex
from xml.etree import ElementTree

import numpy as np
import pytest

import opreg
from opreg import Workload, WorkloadTensor
from opreg.testing import Outcome, Report, conform, conform_all, to_html, to_junit
from support import define_op, expect_call_error, make_op_yaml

PORTS = "inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}\n"
KERNELS = """
def copy(x): return x.copy()
def wrong(x): return x + (len(x) in (777, 888))
"""
WORKLOAD_LINE = '{"op": "Op", "inputs": [{"dtype": "float32", "shape": [777]}]}\n'


@pytest.fixture(scope="module")
def copy_op():
    return define_op(PORTS, np.copy)


@pytest.fixture
def command(write):
    write("kernels.py", KERNELS)
    write("ops.yaml", make_op_yaml(PORTS + "reference: kernels:copy"))
    return ["conform", "ops.yaml", "--kernel", "kernels:wrong", "--level", "quick", "--no-isolate"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "quik"}, "unknown level 'quik'; did you mean 'quick'?"),
        ({"dims": [4]}, "dims must be a mapping"),
        ({"dims": {"N": [-1]}}, "dims['N'] must be a list of sizes"),
        ({"dims": {"N": "64"}}, "dims['N'] must be a list of sizes"),
        ({"dims": {"H": [4]}}, "'H'"),
        ({"exclude": ["NaN and infinty"]}, "did you mean 'NaN and infinity'?"),
        ({"workloads": "calls.jsonl"}, "workloads must be a list of workloads"),
        ({"alignment": 24}, "alignment must be a number of bytes that is a power of 2"),
        ({"contiguous": "yes"}, "contiguous must be True or False"),
        ({"timeout": float("nan")}, "timeout must be over 0"),
        ({"timeout": 5, "isolate": False}, "a timeout needs isolation"),
        ({"max_failures": 0}, "max_failures must be an integer of 1 or more"),
        ({"case": 10**6}, "has no case 1000000"),
    ],
    ids=str,
)
def test_invalid_option_is_named(copy_op, options, message):
    with expect_call_error(message):
        conform(copy_op, np.copy, **options)


def test_jobs_need_isolation(copy_op):
    with expect_call_error("jobs needs isolation"):
        conform_all([copy_op], np.copy, jobs=2, isolate=False)


def test_max_failures_stops_and_says_so(copy_op):
    report = conform(copy_op, lambda x: x + 1, level="quick", max_failures=2)
    assert len(report.failures) == 2
    assert "cases left, because max_failures is 2" in str(report)


def test_excluded_scenario_does_not_run_and_is_in_every_report(copy_op):
    kernel = lambda x: x.copy() if len(x) else x[:, None]  # noqa: E731
    assert not conform(copy_op, kernel, level="quick").ok
    report = conform(copy_op, kernel, level="quick", exclude="empty")
    assert report.ok, report
    assert "excluded: empty" in str(report)
    assert "excluded: empty" in to_html([report])
    junit = ElementTree.fromstring(to_junit([report]))
    assert junit.find(".//testcase[@name='empty']/skipped").get("message") == "excluded"


def test_every_report_has_gaps_refusals_and_largest_sizes():
    outcomes = [
        Outcome("passed", 0, "int8", "small", sizes=(("M", 7), ("N", 2)), refusals=("too low",)),
        Outcome("passed", 1, "int8", "large", sizes=(("M", 1), ("N", 4097))),
        Outcome("skipped", 2, "int8", "large", message="declined", sizes=(("M", 9000),)),
        Outcome.make_gap("mode=1", "blocked by K == 7 * N", 3),
    ]
    report = Report("a.B", "dsp", 0, outcomes)
    assert (report.verdict, report.largest_sizes) == ("INCOMPLETE", {"M": 7, "N": 4097})
    for text in (str(report), to_junit([report]), to_html([report])):
        for expected in (
            "blocked by K == 7 * N",
            "M=7, N=4097",
            "1 set of values, such as: too low",
        ):
            assert expected in text


def test_text_report_stays_short_and_shows_each_kind_of_failure():
    failures = [Outcome("failed", index, "int8", "small", check="numbers") for index in range(50)]
    crash = Outcome("failed", 50, "int8", "large", message="killed by SIGSEGV", check="crash")
    gaps = [Outcome.make_gap("small", f"rule {index}") for index in range(50)]
    text = str(Report("a.B", "dsp", 0, [*failures, crash, *gaps]))
    assert len(text.splitlines()) < 20
    assert "SIGSEGV" in text
    assert "42 not tested for other reasons" in text


def test_bad_workloads_are_named_gaps(copy_op):
    def make_workload(name, *shape):
        return Workload("Op", (WorkloadTensor("float32", shape),), {}, name=name)

    workloads = [make_workload("matrix", 2, 2), make_workload("petabytes", 2**50)]
    workloads.append(make_workload("foreign", 2, 2)._replace(op="Other"))
    report = conform(copy_op, np.copy, level="quick", workloads=workloads)
    invalid, too_large = map(str, report.gaps)
    assert report.verdict == "INCOMPLETE"
    assert "workload matrix violates the contract: input 'x' must have" in invalid
    assert "petabytes" in too_large


def test_reference_that_raises_is_named():
    def run_reference(x):
        if not len(x):
            raise ValueError("no elements")
        return x.copy()

    report = conform(define_op(PORTS, run_reference), np.copy, level="quick")
    assert {(failure.check, failure.scenario) for failure in report.failures} == {
        ("reference", "empty")
    }
    assert "no elements" in report.failures[0].message


@pytest.mark.parametrize("option", [["--workloads", "a b.jsonl"], ["--dim", "N=5,888"]])
def test_replay_command_reproduces_a_case_of_the_user(write, cli, command, option):
    write("a b.jsonl", WORKLOAD_LINE)
    status, out, _ = cli(*command, *option, "--exclude-scenario", "empty", "--contiguous")
    failure = out.splitlines()[1:5]
    replay = shlex.split(failure[-1])[2:]
    assert (status, {*option, "quick", "empty", "--contiguous"} <= set(replay)) == (1, True)
    assert cli(*replay, "--no-isolate")[1].splitlines()[1:5] == failure


def test_replay_command_is_not_given_for_a_subset_of_a_workload_file(write, command):
    workloads = opreg.read_workloads(write("calls.jsonl", WORKLOAD_LINE * 2))
    op = opreg.load("ops.yaml")["Op"]

    def get_replay(selected):
        options = {"level": "quick", "max_failures": 1, "workloads": selected}
        return conform(op, add_one, **options).failures[0].replay

    assert "--workloads calls.jsonl" in get_replay(workloads)
    assert get_replay(workloads[1:]).startswith("call conform again with seed=0, case=")


def add_one(x):
    return x + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dim", "N"], "expected NAME=SIZE"),
        (["--dim", "N=4,096"], "a comma separates sizes, not thousands"),
        (["--jobs", "2"], "omit --no-isolate"),
        (["--timeout", "2"], "omit --no-isolate"),
        (["--workloads", "other.jsonl"], "other.jsonl:1: warning: its workloads are omitted"),
    ],
    ids=str,
)
def test_wrong_usage_exits_with_status_2(write, cli, command, arguments, message):
    write("other.jsonl", WORKLOAD_LINE.replace("Op", "Other"))
    status, _, err = cli(*command, *arguments)
    assert (status, message in err) == (2, True)


def test_dims_apply_to_those_of_several_ops_that_have_them(copy_op):
    ops = [copy_op, define_op(PORTS.replace("N", "H"), np.copy)]
    options = {"level": "quick", "isolate": False}
    reports = conform_all(ops, np.copy, dims={"H": [54321]}, **options)
    assert [54321 in report.largest_sizes.values() for report in reports] == [False, True]
    with expect_call_error("unknown dim 'K'"):
        conform_all(ops, np.copy, dims={"K": [1]}, **options)
