"""The `conform` fixture, which tests a kernel in one line.

pytest loads this module in every project that has opreg installed, so it imports opreg lazily.
"""

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opreg import Op
    from opreg.testing import Report

_REPORTS = pytest.StashKey[list["Report"]]()
_WORKER_OUTPUT_KEY = "opreg_reports"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opreg")
    group.addoption("--conform-seed", type=int, default=0, help="the seed of conformance cases")
    group.addoption(
        "--conform-level",
        choices=["quick", "standard", "exhaustive"],
        default="standard",
        help="the level of tests that pass none",
    )
    group.addoption(
        "--conform-isolate", action="store_true", help="run kernels in a worker process by default"
    )
    group.addoption("--conform-html", metavar="FILE", help="write the conformance report here")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_REPORTS] = []
    if (path := _get_html_path(config)) is not None:
        from opreg.support.errors import OpregError
        from opreg_codegen.report_files import check_report_path

        try:
            check_report_path(path)
        except (OpregError, OSError) as error:
            raise pytest.UsageError(f"--conform-html: {error}") from None


@pytest.fixture
def conform(request: pytest.FixtureRequest) -> Callable[..., "Report"]:
    """Call `opreg.testing.conform`, and fail the test unless the report is ok."""

    def run_conformance(
        op: "Op[..., object]", kernel: str | Callable[..., object], **options: Any
    ) -> "Report":
        import opreg.testing

        options.setdefault("seed", request.config.getoption("--conform-seed"))
        options.setdefault("level", request.config.getoption("--conform-level"))
        if request.config.getoption("--conform-isolate"):
            options.setdefault("isolate", True)
        report = opreg.testing.conform(op, kernel, **options)
        request.config.stash[_REPORTS].append(report)
        if not report.ok:
            pytest.fail(str(report), pytrace=False)
        return report

    return run_conformance


def pytest_sessionfinish(session: pytest.Session) -> None:
    config = session.config
    reports = config.stash[_REPORTS]
    if (worker_output := getattr(config, "workeroutput", None)) is not None:
        worker_output[_WORKER_OUTPUT_KEY] = pickle.dumps(reports)
    elif reports and (path := _get_html_path(config)) is not None:
        import opreg.testing
        from opreg_codegen.report_files import save_report

        save_report(path, opreg.testing.to_html(reports))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Collect the reports of a pytest-xdist worker."""
    if payload := getattr(node, "workeroutput", {}).pop(_WORKER_OUTPUT_KEY, None):
        node.config.stash[_REPORTS] += pickle.loads(payload)


def pytest_terminal_summary(
    terminalreporter: "pytest.TerminalReporter", config: pytest.Config
) -> None:
    reports = config.stash[_REPORTS]
    if skip_count := sum(len(report.skips) for report in reports):
        run_count = sum(len(report.passed) + len(report.failures) for report in reports)
        terminalreporter.write_line(
            f"opreg: {run_count} conformance cases ran; {skip_count} were skipped"
        )


def _get_html_path(config: pytest.Config) -> str | None:
    """Resolve --conform-html against the initial directory, as a test may change directory."""
    path = config.getoption("--conform-html")
    return str(config.invocation_params.dir / path) if path else None
