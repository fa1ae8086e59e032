"""One op for an op directory: its parts, golden, tables and drift."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg.define import loader as loader_module
from opreg.define.loader import DefinitionLoader
from opreg_codegen.diff.golden_runs import GoldenRunner, RunLimits
from support import ROOT, expect_call_error, expect_error, load_definitions

HEADER, OP_DEF = "op/op_graph/soft_cap_proto.h", "op/op_host/soft_cap_def.cpp"
GOLDEN, TABLE = "op/tests/assets/golden.py", "op/tests/st/ttk_kernel_soft_cap.csv"
INFER_SHAPE = "op/op_host/soft_cap_infershape.cpp"
REGISTRATION = '__golden__ = {"kernel": {"soft_cap": "golden"}}\n'
LOGITS = np.array([[1, -2], [3, 4]], np.float16)


@pytest.fixture(autouse=True)
def op_directory(write):
    shutil.copytree(ROOT / "examples/soft_cap", "op")


def edit_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def list_findings(cli, *arguments):
    differences = json.loads(cli("diff", *arguments, "--json")[1])["differences"]
    definition_kinds = ("dtypes", "attr_default", "doc_dtype", "attr_limits")
    return [item for item in differences if item["kind"] not in definition_kinds]


def test_parts_give_one_op():
    op = opreg.load("op").soft_cap
    assert op.spec.doc.startswith("Squeeze logits")
    assert "bfloat16" in op.spec.inputs[0].dtype
    y, peak = op(LOGITS, cap=2.0)
    np.testing.assert_allclose(y, 2 * np.tanh(LOGITS / 2.0), rtol=2e-3)
    assert (y.dtype, peak.dtype, peak.shape) == (np.float16, np.float32, (2,))


def test_only_calls_that_depend_on_a_contradiction_are_refused():
    with expect_call_error("30.0 in op_graph/soft_cap_proto.h:26", "50.0 in op_host/"):
        opreg.load("op").soft_cap(LOGITS)
    edit_file(HEADER, "30.0f", "50.0f")
    assert opreg.load("op").soft_cap(LOGITS)[1].shape == (2,)
    edit_file(HEADER, "OUTPUT(y,", "OUTPUT(other,")
    edit_file(HEADER, "OUTPUT(peak,", "OUTPUT(y,")
    edit_file(HEADER, "OUTPUT(other,", "OUTPUT(peak,")
    with expect_call_error("outputs y, peak have another order in op_graph/", "op_host/"):
        opreg.load("op").soft_cap(LOGITS)


def test_search_omits_stubs_and_adopts_a_shared_header(write, cli):
    header = Path(HEADER).read_text()
    for path in ("op/tests/ut/stub.h", "common/stub/ops.h", "common/inc/op_graph/all.h"):
        write(path, header)
    write("CMakeLists.txt", "")
    write("version.info", "")
    Path(HEADER).unlink()
    status, output, errors = cli("check", ".")
    assert (status, output) == (0, "1 valid op, 0 errors, 0 warnings\n")
    assert "./common/stub and 1 more" in errors
    assert opreg.load(".").soft_cap.spec.doc.startswith("Squeeze")
    assert len(load_definitions("op/tests/ut").specs) == 1


def test_large_tree_is_read_in_parallel_and_completed_lazily(monkeypatch):
    for index in range(17):
        shutil.copytree("op", f"tree/op{index}")
        for path in (HEADER, OP_DEF, INFER_SHAPE):
            edit_file(f"tree/op{index}{path[2:]}", "SoftCap", f"Lazy{index}")
    monkeypatch.setattr(loader_module, "_MIN_PARALLEL_FILE_COUNT", 1)
    loader = DefinitionLoader(may_fork=True)
    loader.read("tree")
    assert loader.specs == load_definitions("tree").specs
    library = opreg.load("tree")
    assert library.lazy3.infer(LOGITS, cap=1.0)[1].shape == (2,)
    assert opreg.get("ge.Lazy3") is library.lazy3


@pytest.mark.parametrize(
    "source",
    [
        REGISTRATION + "def golden(self, *a, **k): return compute(self, *a, **k)",
        '__spec__ = {"soft_cap": "Spec"}\nclass Spec:\n    golden = compute',
        "class SoftCapTestSpec:\n    def golden(self, *a, **k): return compute(*a, **k)",
        "class SoftCapTestSpec:\n    class golden:\n        __call__ = staticmethod(compute)",
    ],
)
def test_golden_gets_the_dtypes_and_keywords_of_the_call(write, source):
    write(
        GOLDEN,
        "def compute(x, bias, cap, **kwargs):\n"
        "    assert (x.dtype, bias, cap) == ('float16', None, 2.0)\n"
        "    assert kwargs['output_dtypes'] == ('float16', 'float32')\n"
        "    assert kwargs['input_ori_shapes'] == ((2, 2), None)\n"
        "    assert kwargs['short_soc_version'] == 'Ascend310P'\n"
        "    x += 1\n"
        "    return [x.ravel(), x[:, :1]]\n" + source,
    )
    logits = LOGITS.copy()
    with opreg.backend("numpy", target="ascend310p"):
        y, peak = opreg.load("op").soft_cap(logits, cap=2.0)
    assert (y.tolist(), peak.tolist()) == ([[2, -1], [4, 5]], [2, 4])
    assert (logits == LOGITS).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_library", "golden.py:2: the golden needs the module 'absent_library'"),
        ("def golden(*a):\n    raise SystemExit(3)", "golden.py:3: the golden raised SystemExit"),
        ("def golden(:", "the golden raised SyntaxError"),
        ("def golden(x): return x", "the golden returns no 'peak'"),
    ],
)
def test_faulty_golden_fails_at_its_first_run(write, source, message):
    write(GOLDEN, REGISTRATION + source)
    op = opreg.load("op").soft_cap
    assert op.infer(LOGITS, cap=1.0)[0].shape == (2, 2)
    with expect_error(opreg.BackendError, message):
        op(LOGITS, cap=1.0)


def test_golden_gets_a_scalar_with_the_shape_of_one_element(write):
    write(GOLDEN, REGISTRATION + "def golden(x, bias): return x + bias[0], x[0] + float(bias)")
    y, peak = opreg.load("op").soft_cap(LOGITS, np.array(2, np.float32), cap=1.0)
    assert (y.tolist(), peak.tolist()) == ([[3, 0], [5, 6]], [3, 0])


def test_conform_covers_rows_and_variations_after_the_input_hook(write):
    write(
        "op/tests/assets/input.py",
        '__input__ = {"kernel": {"soft_cap": "repair"}}\n'
        "def repair(x, bias, **kwargs): return [abs(x), bias]",
    )
    edit_file(TABLE, "(4,))", "(5,))")
    op, calls = opreg.load("op").soft_cap, set()

    def kernel(x, bias, *, cap):
        calls.add((x.dtype.name, x.shape, cap, bool((x >= 0).all())))
        y = cap * np.tanh((x.astype(np.float32) + bias) / cap)
        return y.astype(x.dtype), y.max(axis=-1)

    report = opreg.testing.conform(op, kernel, level="quick")
    assert calls == {
        ("float32", (6, 100), 50.0, True),
        ("bfloat16", (6, 100), 50.0, True),
        ("float16", (2, 3, 1000), 20.0, True),
    }
    assert (report.verdict, len(report.gaps)) == ("INCOMPLETE", 1)
    assert "no_bias" in report.gaps[0].message


def test_generated_definitions_keep_the_files_of_the_directory(cli, write):
    write("op/rules.yaml", "dialect: acme\nextends: .\nops: {SoftCap: }")
    assert cli("gen", "op/rules.yaml", "--to", "yaml", "-o", "out/defs")[0] == 0
    assert "peak: float32[4]" in cli("run", "out/defs/acme.yaml")[1]


def test_drift_of_the_other_files(write, cli):
    assert list_findings(cli, "op") == []
    edit_file(TABLE, "(4,))", "(5,))")
    edit_file(TABLE, "\"('float32', 'float32')\",\"((6", "\"('int8', 'float32')\",\"((6")
    edit_file(TABLE, "{'cap': 20.0}", "{'Cap': 20.0}")
    edit_file(GOLDEN, "np.tanh", "tanh")
    for chip in ("ascend310p", "ascend910b"):
        kernel = {"inputs": [{"name": "x", "dtype": "float32"}, None]}
        config = {"op_type": "SoftCap", "op_list": [kernel]}
        write(f"op/op_host/config/{chip}/soft_cap_binary.json", json.dumps(config))
    findings = list_findings(cli, "op")
    assert [(item["kind"], item["left"], item["left_at"]["line"]) for item in findings] == [
        ("table_shape", ["no_bias"], 2),
        ("table_row", ["with_bias"], 3),
        ("table_attr", "Cap", 4),
        ("binary_config", ["float32"], 1),
        ("golden_name", "tanh", 10),
    ]
    assert "ascend310p" in findings[3]["message"]


def test_version_1_baseline_only_counts_newer_kinds(cli):
    command = ["diff", "op", "--baseline", "drift.json"]
    cli(*command, "--accept")
    edit_file(TABLE, "(4,))", "(5,))")
    assert cli(*command)[0] == 1
    edit_file("drift.json", '"version": 2, ', "")
    status, output, _ = cli(*command)
    assert (status, "1 of kinds newer than the baseline" in output) == (0, True)


@pytest.mark.parametrize(("peak", "expected"), [("[*B]", []), ("[*B, 1]", ["infer_shape"])])
def test_rule_is_compared_with_the_infer_shape(write, cli, peak, expected):
    ports = f"inputs: {{x: '[*B, N]'}}, outputs: {{y: '[*B, N]', peak: '{peak}'}}"
    write("rules.yaml", f"dialect: acme\nextends: op\nops:\n  SoftCap: {{{ports}}}")
    assert [item["kind"] for item in list_findings(cli, "rules.yaml", "op")] == expected


def test_golden_that_crashes_or_hangs_fails_alone(write):
    bodies = ["import os; os._exit(1)", "return x, x", "import time; time.sleep(60)"]
    messages = []
    with GoldenRunner(RunLimits()) as runner:
        for index, body in enumerate(bodies):
            shutil.copytree("op", f"op{index}")
            write(f"op{index}{GOLDEN[2:]}", f"{REGISTRATION}def golden(x, bias): {body}")
            runner.timeout_seconds = 0.2 if "sleep" in body else 60
            messages.append(runner.run_golden(opreg.load(f"op{index}").soft_cap.spec).message)
    assert "crashed" in messages[0]
    assert "output 'peak' must have shape [4], got [4, 8]" in messages[1]
    assert "did not return within 0.2 s" in messages[2]


def test_page_has_coverage_and_escaped_findings(write, cli):
    edit_file(TABLE, "no_bias", "<script>")
    edit_file(TABLE, "(4,))", "(5,))")
    for _ in range(2):
        assert cli("diff", "op", "--html", "tree.html")[0] == 1
    page = Path("tree.html").read_text()
    assert ("row &lt;script&gt;" in page, "<script>" in page) == (True, False)
    assert "1 of 1 ops" in page
    cli("diff", "op", "--html", write("notes.html", "mine"))
    assert Path("notes.html").read_text() == "mine"
    [op] = json.loads(cli("list", "op", "--json")[1])["ops"]
    assert op["coverage"] == {"shapes": "evaluated", "golden": True, "cases": 3}


def test_row_may_state_an_output_with_other_dims_of_size_1(cli):
    edit_file(TABLE, "(4,))", "(4, 1))")
    assert list_findings(cli, "op") == []
