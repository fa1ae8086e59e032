"""Builds the C kernel beside this file, and tests it against ge.AddRmsNorm."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tvm_ffi import libinfo

import opreg
from opreg.backends import ffi
from opreg_ops import ge


def build_library(source, library):
    includes = {libinfo.find_include_path(), libinfo.find_dlpack_include_path()}
    flags = ["-O2", "-shared", "-fPIC", *(f"-I{directory}" for directory in includes)]
    subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
    return library


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        library = build_library(
            Path(__file__).with_name("add_rms_norm.c"), Path(directory, "kernels.so")
        )
        ge.add_rms_norm.kernel("ffi")(ffi.load(ge.add_rms_norm, library, "add_rms_norm"))
    report = opreg.testing.conform(ge.add_rms_norm, "ffi", level="quick")
    print(report)
    sys.exit(not report.ok)
