import shutil

from support import ROOT, make_op_yaml

EXAMPLE = ROOT / "examples/ops.yaml"
MISSPELLED_HEADER = "REG_OP(Op)\n.INPUT(x, TensorType({DT_FLOAT32}))\n.OP_END_FACTORY_REG(Op)"


def test_exit_status_reflects_errors_and_strict_warnings(write, cli):
    assert cli("check", EXAMPLE) == (0, "2 valid ops, 0 errors, 0 warnings\n", "")
    status, _, err = cli("check", write("misspelled.h", MISSPELLED_HEADER))
    assert (status, err.split(": ")[:3]) == (0, ["misspelled.h:2", "warning", "Op"])
    assert cli("check", "misspelled.h", "--strict")[0] == 1
    assert cli("check", write("bad.yaml", make_op_yaml("doc: 1")))[0] == 1
    assert cli("check", write("notes.txt", "x"))[0] == 1


def test_python_file_reports_every_problem(write, cli):
    lines = [f"opreg.reg_op('test.{name}').input('x', 'flaot').register()" for name in "AB"]
    err = cli("check", write("ops.py", "\n".join(["import opreg", *lines])))[2]
    assert [line.split(": ")[0] for line in err.splitlines()] == ["ops.py:2", "ops.py:3"]
    assert "crash.py:2: ZeroDivisionError" in cli("check", write("crash.py", "x = 1\n1 / 0"))[2]


def test_directory_search_checks_programs(write, cli):
    write("tree/ops.yaml", make_op_yaml("doc: one"))
    write("tree/nested/invalid.MLIR", "invalid")
    status, out, err = cli("check", "tree")
    assert (status, out) == (1, "1 valid op, 0 valid programs, 1 error, 0 warnings\n")
    assert err.startswith("tree/nested/invalid.MLIR:1")
    assert cli("check", "tree", "--exclude", "nested")[0] == 0


def test_directory_may_contain_only_programs(write, cli):
    shutil.copy(ROOT / "tests/data/mlir/v02_forall_ragged.mlir", write("tree/a.mlir", ""))
    status, out, _ = cli("check", "tree", "tree/a.mlir")
    assert (status, out) == (0, "0 valid ops, 1 valid program, 0 errors, 0 warnings\n")


def test_directory_search_skips_generated_irdl(write, cli):
    cli("gen", write("tree/ops.yaml", make_op_yaml("doc: one")), "--to", "irdl", "-o", "tree")
    assert cli("check", "tree") == (0, "1 valid op, 0 errors, 0 warnings\n", "")
