import gc
import os
import textwrap

import pytest
from hypothesis import settings

from opreg_codegen.cli import main
from support import ROOT

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep tests that share an expensive fixture on one xdist worker.

    The groups are the tests that run mypy, those that use the shared job of tests/engines.py, and
    otherwise the tests of each module.
    """
    for item in items:
        if "shared_mypy_cache" in item.fixturenames:
            group = "mypy"
        elif hasattr(item.module, "add_to_shared_job"):
            group = "ranks"
        else:
            group = item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Turn a skipped test into a failure in CI, unless it needs a GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Return a function that writes a file in an empty working directory and returns its path."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        (tmp_path / name).write_bytes(content)
        return name

    return write


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs `opreg` and returns its exit status, stdout and stderr."""

    def cli(*arguments):
        monkeypatch.setattr("sys.argv", ["opreg", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        gc.unfreeze()
        out, err = capsys.readouterr()
        status = exit_info.value.code
        return (1, out, f"{err}{status}\n") if isinstance(status, str) else (status, out, err)

    return cli


@pytest.fixture
def shared_mypy_cache(monkeypatch):
    """Give the mypy processes that a test starts one cache and one configuration."""
    monkeypatch.setenv("MYPY_CACHE_DIR", str(ROOT / ".mypy_cache/users"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(ROOT / "tests/config"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
