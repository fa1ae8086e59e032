"""Each readable format gives the same definitions however its file was saved."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlir import CASES
from opreg.support.plugins import find_plugins

DEFINITION = """
dialect: ge
ops:
  Scale:
    doc: Scales x.
    types: {T: [float16, float32]}
    inputs:
      x: {type: T, formats: [ND, NHWC]}
    attrs:
      factor: {type: float, default: 0.5}
    outputs:
      y: {type: T, formats: [ND, NHWC]}
"""
DECORATED = """import opreg

op = (
    opreg.reg_op("ge.Scale")
    .input("x", ["float16", "float32"], formats=["NHWC"])
    .register()
)
"""
TORCH_LIBRARY = """TORCH_LIBRARY(ge, m) {
  m.def("scale(Tensor! x, "
        "float factor=0.5) -> ()");
}
"""
# For each reader: the writer that makes a sample, its file, and the comment prefix.
SAMPLES = {
    "yaml": ("yaml", "ge.yaml", "#"),
    "python": (None, "ops.py", "#"),
    "reg_op": ("ge", "**/*_proto.h", "//"),
    "opdef": ("ge", "**/*_def.cpp", "//"),
    "msopgen": ("msopgen", "*.json", None),
    "tvm": ("tvm", "*.h", "//"),
    "tablegen": ("ods", "*.td", "//"),
    "torch": (None, "ops.cu", "//"),
    "program": (None, "a.mlir", "//"),
}


def swap_name_case(text):
    names = r"\b(DT_FLOAT16|FORMAT_NHWC|float16|fp16|NHWC)\b"
    return re.sub(names, lambda match: match[0].swapcase(), text)


def insert_comment(text, comment_prefix):
    first, rest = text.split("\n", 1)
    return f"{first}\n\n{comment_prefix} 缩放，每个元素乘以 factor 乗\n\n{rest}"  # noqa: RUF001


# In GBK, the last character of that comment ends with the byte of a backslash.
FILE_VARIANTS = {
    "CRLF": lambda text, comment_prefix: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text, comment_prefix: text.encode("utf-8-sig"),
    "Chinese comment": lambda text, comment_prefix: insert_comment(text, comment_prefix).encode(),
    "GBK comment": lambda text, comment_prefix: insert_comment(text, comment_prefix).encode("gbk"),
    "tabs": lambda text, comment_prefix: re.sub(
        r"(?m)^ +", lambda m: "\t" * len(m[0]), text
    ).encode(),
    "other letter case": lambda text, comment_prefix: swap_name_case(text).encode(),
    "no last newline": lambda text, comment_prefix: text.rstrip().encode(),
}
ALLOWED_ERRORS = {
    ("opdef", "other letter case"): "did you mean 'DT_FLOAT16'",
    ("yaml", "tabs"): "tab",
    ("yaml", "GBK comment"): "UTF-8",
    ("python", "GBK comment"): "UTF-8",
    ("program", "GBK comment"): "UTF-8",
}


@pytest.fixture
def sample(request, write, cli):
    reader = request.param
    writer, pattern, _ = SAMPLES[reader]
    if reader == "tablegen" and not shutil.which("llvm-tblgen-22"):
        pytest.skip("needs llvm-22")
    write("out/ops.py", DECORATED)
    write("out/ops.cu", TORCH_LIBRARY)
    write("out/a.mlir", (CASES / "v01_forall_tiles.mlir").read_text())
    if writer:
        assert cli("gen", write("ops.yaml", DEFINITION), "--to", writer, "-o", "out")[0] == 0
    (path,) = Path("out").glob(pattern)
    return reader, path


def parse_without_locations(json_text):
    def drop_location(item):
        return {key: value for key, value in item.items() if key not in ("file", "line")}

    return json.loads(json_text, object_hook=drop_location)


def test_every_installed_reader_has_a_sample():
    assert set(find_plugins("readers")) <= set(SAMPLES)


@pytest.mark.parametrize("variant", FILE_VARIANTS)
@pytest.mark.parametrize("sample", SAMPLES, indirect=True)
def test_file_variant_gives_the_same_definitions(sample, variant, write, cli):
    reader, path = sample
    comment_prefix = SAMPLES[reader][2]
    text = path.read_text("utf-8")
    content = (
        FILE_VARIANTS[variant](text, comment_prefix)
        if comment_prefix or "comment" not in variant
        else text.encode()
    )
    status, out, err = cli("show", write(f"my 文件/a b{path.suffix}", content), "--json")
    if status and (reader, variant) in ALLOWED_ERRORS:
        assert status == 1 and ALLOWED_ERRORS[reader, variant].lower() in err.lower()
    else:
        assert (status, parse_without_locations(out)) == (
            0,
            parse_without_locations(cli("show", path, "--json")[1]),
        ), err


@pytest.mark.parametrize("sample", SAMPLES, indirect=True)
def test_c_locale_gives_the_same_definitions(sample, write, cli):
    reader, path = sample
    text = path.read_text("utf-8").replace("Scales x.", "缩放 x。")
    comment_prefix = SAMPLES[reader][2]
    path.write_text(insert_comment(text, comment_prefix) if comment_prefix else text, "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "opreg_codegen", "show", path, "--json"]
    process = subprocess.run(command, capture_output=True, env=os.environ | ascii_only)
    assert json.loads(process.stdout) == json.loads(cli("show", path, "--json")[1]), process.stderr
