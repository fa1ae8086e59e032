"""`opreg.load` runs the current source of the modules that a definition names."""

import importlib
import os
import sys

import pytest

import opreg
from support import make_op_yaml

DECORATED = """
    import opreg
    from {module} import VALUE

    @opreg.reg_op("test.Op").output("y", "int64[]")
    def op():
        return VALUE
"""


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


@pytest.fixture
def write_source(write):
    """Write a file with a fixed modification time, so that a .pyc of equal size stays valid."""

    def write_source(path, text):
        os.utime(write(path, text), (1e9, 1e9))

    return write_source


def write_definition(write, reference, path="ops.yaml"):
    return write(path, make_op_yaml(f"outputs: {{y: 'int64[]'}}\nreference: {reference}"))


def load_and_call(path):
    return opreg.load(path)["Op"]()


@pytest.mark.parametrize(
    ("reference", "edited_file", "template"),
    [
        ("direct:run", "direct.py", "run = lambda: {}"),
        ("indirect:run", "constants.py", "VALUE = {}"),
        ("package.kernels:run", "package/kernels.py", "run = lambda: {}"),
        ("nested/kernels:run", "nested/kernels.py", "run = lambda: {}"),
    ],
)
def test_edit_with_same_size_and_time_is_loaded(
    write, write_source, reference, edited_file, template
):
    write("indirect.py", "from .constants import VALUE\nrun = lambda: VALUE")
    path = write_definition(write, reference)
    for value in (1, 2, 3):
        write_source(edited_file, template.format(value))
        assert load_and_call(path) == value


def test_unchanged_module_keeps_its_state(write):
    write("kernels.py", "counter = iter(range(9))\nrun = lambda: next(counter)")
    path = write_definition(write, "kernels:run")
    assert [load_and_call(path) for _ in range(3)] == [0, 1, 2]


def test_edited_sibling_of_a_python_definition_is_loaded(write, write_source):
    path = write("ops.py", DECORATED.format(module="user_constants"))
    for value in (1, 2):
        write_source("user_constants.py", f"VALUE = {value}")
        assert load_and_call(path) == value


def test_python_definitions_import_their_own_siblings(write):
    for value in (1, 2):
        write(f"{value}/ops.py", DECORATED.format(module="user_constants"))
        write(f"{value}/user_constants.py", f"VALUE = {value}")
    assert [load_and_call(f"{value}/ops.py") for value in (1, 2, 1)] == [1, 2, 1]


def test_decorator_loads_an_edited_kernel(write, write_source, tmp_path):
    source = "op = opreg.reg_op('test.Op').output('y', 'int64[]').kernel('numpy', 'kernels:run')"
    code = compile(source + ".register()", tmp_path / "ops.py", "exec")
    for value in (1, 2):
        write_source("kernels.py", f"run = lambda: {value}")
        namespace = {"opreg": opreg}
        exec(code, namespace)
        assert namespace["op"]() == value


@pytest.mark.parametrize(
    ("path", "reference"), [("ops.yaml", "kernels:run"), ("defs/ops.yaml", "user_kernels:run")]
)
def test_edited_public_module_warns_until_it_is_reloaded(
    write, monkeypatch, tmp_path, path, reference
):
    write("kernels.py", "from user_kernels import run")
    write("user_kernels.py", "run = lambda: 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_and_call(write_definition(write, reference, path)) == 1
    write("user_kernels.py", "run = lambda: 200")
    with pytest.warns(opreg.DefinitionWarning, match="'user_kernels' was edited after its import"):
        opreg.load(path)
    importlib.reload(sys.modules["user_kernels"])
    assert load_and_call(path) == 200


def test_module_that_exits_on_import_is_a_definition_error(write):
    write("kernels.py", "raise SystemExit(0)")
    with pytest.raises(opreg.DefinitionError, match="cannot load kernels:run: SystemExit"):
        load_and_call(write_definition(write, "kernels:run"))
