import pytest

PASSING_TEST = """
from opreg_ops import ge
def test_gelu(conform): conform(ge.gelu, "numpy", case=0)
"""


def test_fixture_fails_test_with_report_and_writes_html(pytester):
    pytester.makepyfile("""
        from opreg_ops import ge
        def test_right(conform): conform(ge.gelu, "numpy")
        def wrong(x): return x.copy()
        def test_wrong(conform): conform(ge.gelu, wrong)
    """)
    result = pytester.runpytest_subprocess(
        "--conform-seed=7", "--conform-level=quick", "--conform-html=report.html"
    )
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*replay: opreg conform ge.Gelu*--seed 7 --level quick*"])
    assert "<circle" in (pytester.path / "report.html").read_text("utf-8")


def test_html_option_does_not_replace_test_file(pytester):
    path = pytester.makepyfile(test_a=PASSING_TEST, test_b=PASSING_TEST)
    before = path.read_bytes()
    result = pytester.runpytest_subprocess("--conform-html", "test_a.py", "test_b.py")
    assert (result.ret, path.read_bytes()) == (pytest.ExitCode.USAGE_ERROR, before)
    result.stderr.fnmatch_lines(["*test_a.py: this file is not an opreg report*"])


def test_html_report_has_results_of_xdist_workers(pytester):
    pytester.makepyfile(PASSING_TEST)
    pytester.runpytest_subprocess("-n1", "--conform-html=a/report.html").assert_outcomes(passed=1)
    assert "ge.Gelu on numpy: ok" in (pytester.path / "a/report.html").read_text("utf-8")
