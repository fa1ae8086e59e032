import gzip
import json
import subprocess
import sys

import pytest

from support import ROOT

MISSPELLED_HEADER = "REG_OP(Op)\n.INPUT(x, TensorType({DT_FLOAT32}))\n.OP_END_FACTORY_REG(Op)"


@pytest.mark.usefixtures("shared_mypy_cache")
@pytest.mark.parametrize(("dtype", "status"), [("float32", 0), ("float16", 1)])
def test_exit_status_reflects_dtype_mismatch(write, dtype, status):
    write("tree/op.h", MISSPELLED_HEADER)
    case = {"path": "op.h", "name": "Op", "inputs": [{"name": "x", "dtypes": [dtype]}]}
    write("cases.gz", gzip.compress(json.dumps(case).encode()))
    command = [sys.executable, ROOT / "tools/check_tree.py", "tree", "--expected", "cases.gz"]
    assert subprocess.run(command, capture_output=True).returncode == status
