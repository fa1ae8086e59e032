"""The module names that the Python writer accepts."""

from pathlib import Path

import pytest

DEFINITION = (
    "dialect: {}\nops:\n  Negate:\n    inputs: {{x: float32}}\n    outputs: {{y: float32}}\n"
)


@pytest.mark.parametrize("dialect", ["math", "token", "numpy", "torch", "opreg_ops"])
def test_module_that_would_shadow_another_is_written_only_into_a_package(dialect, write, cli):
    write("ops.yaml", DEFINITION.format(dialect))
    status, _, error = cli("gen", "ops.yaml")
    assert (status, Path(f"{dialect}.py").exists()) == (1, False)
    assert f"would shadow the module {dialect!r}" in error
    write("package/__init__.py", "")
    assert cli("gen", "ops.yaml", "-o", "package")[0] == 0
    assert Path(f"package/{dialect}.py").exists()


def test_dialect_named_opreg_gets_another_module_name(write, cli):
    assert cli("gen", write("ops.yaml", DEFINITION.format("opreg")))[0] == 0
    assert [path.name for path in Path().glob("*.py")] == ["opreg_.py"]
