"""Helpers that the test modules share."""

import re
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg.define.loader import DefinitionLoader

ROOT = Path(__file__).parents[1]
T = opreg.TensorType


def make_op_yaml(body, name="Op"):
    """Return the YAML of one op. Its body starts on line 4."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"dialect: test\nops:\n  {name}:\n{body}\n"


def define_op(body, reference=None):
    """Return the op function that the YAML `body` defines."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "ops.yaml")
        path.write_text(make_op_yaml(body), "utf-8")
        op = opreg.load(path)["Op"]
    if reference:
        op.kernel("numpy")(reference)
    return op


def load_definitions(path):
    reading = DefinitionLoader()
    reading.read(str(path))
    return reading


def expect_error(error_class, *parts):
    """Expect an error whose message contains `parts`, in order."""
    return pytest.raises(error_class, match="(?s)" + ".*".join(map(re.escape, parts)))


def expect_call_error(*parts):
    return expect_error(opreg.CallError, *parts)


def make_zeros(*shape, dtype="float32"):
    return np.zeros(shape, opreg.numpy_dtype(dtype))
