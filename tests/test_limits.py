"""Input past a limit is refused by a process that has 1 GiB of address space."""

import runpy

import pytest

from support import ROOT

OVERSIZED = runpy.run_path(ROOT / "benchmarks/oversized.py")


@pytest.mark.parametrize("name", OVERSIZED["CASES"])
def test_oversized_input_is_refused_with_its_limit(name):
    *case, message = OVERSIZED["CASES"][name]
    process = OVERSIZED["run_with_memory_limit"](*case)
    assert (process.returncode, "Traceback" in process.stderr) == (1, False)
    assert message in process.stderr and len(process.stderr) < 1000
