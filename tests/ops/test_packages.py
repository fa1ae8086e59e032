"""The generated packages of the built-in dialects."""

import pickle
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg_ops import arith, ge
from opreg_ops._migration import load_migrations
from support import ROOT


def test_generated_code_is_current():
    output = runpy.run_path(str(ROOT / "tools/generate_ops.py"))["generate_packages"]()
    directory = ROOT / "op_defs/opreg_ops"
    for name, source in output.files.items():
        assert (directory / name).read_text("utf-8") == source, f"{name}: run `make generate`"
    on_disk = {
        path.relative_to(directory).as_posix() for path in directory.glob("*/_generated/*.py")
    }
    assert on_disk <= output.files.keys()


@pytest.mark.parametrize("expression", ["opreg_ops.ge.gelu", "opreg.get('ge.Gelu')"])
def test_first_call_imports_one_family(expression):
    script = f"""
import sys, numpy, opreg, opreg_ops.ge
assert "gelu" in dir(opreg_ops.ge) and opreg.dialect("ge")
{expression}(numpy.ones(1, "float32"))
print(*(name for name in sys.modules if "._generated." in name or ".references." in name))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    expected = ["opreg_ops.ge._generated.activations", "opreg_ops.ge.references.activations"]
    assert sorted(result.stdout.split()) == expected, result.stderr


def test_package_exports_behave_as_module_attributes():
    namespace = {}
    exec("from opreg_ops.arith import *", namespace)
    assert namespace.keys() - {"__builtins__"} == set(dir(arith)) - {"DIALECT"}
    assert namespace["addi"] is opreg.get("arith.addi")
    assert arith.addi.operator.node_class is arith.Addi
    with pytest.raises(AttributeError, match=r"'opreg_ops\.ge' has no attribute 'gleu'"):
        _ = ge.gleu


@pytest.mark.parametrize("name", ["rms_norm", "RmsNorm", "RmsNormOutputs"])
def test_exports_are_pickled_by_reference(name):
    member = getattr(ge, name)
    assert pickle.loads(pickle.dumps(member)) is member
    assert pickle.loads(f"copreg_ops.ge\n{name}\n.".encode()) is member  # As 0.1.0 wrote it.


def test_reference_is_in_the_module_named_after_its_family():
    for operator in ge.OPERATORS.values():
        family = Path(operator.spec.location.file).stem
        assert operator.spec.reference.startswith(f"opreg_ops.ge.references.{family}:")


def test_function_names_of_release_0_1_0_resolve():
    for module_name, functions in load_migrations().items():
        module = import_module(f"opreg_ops.{module_name}")
        assert all(callable(getattr(module, name)) for name in functions)


def test_definition_generated_by_release_0_1_0_runs(write):
    definition = """
dialect: stored_ge
ops:
  Add:
    inputs: {x1: "float32[N]", x2: "float32[N]"}
    outputs: {y: "float32[N]"}
    reference: opreg_ops.references.elementwise:add
    kernels: {torch: "opreg_ops.torch_kernels.arithmetic:add"}
"""
    add, x = opreg.load(write("ge.yaml", definition)).add, np.float32([1, 2])
    for backend in ("numpy", "torch"):
        with opreg.backend(backend):
            assert add(x, x).tolist() == [2, 4]
