"""Case tables of ops-test-kit: reading, binding to an op, and writing."""

import csv
import io
import math
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg import WorkloadTensor
from opreg.workloads.binding import bind_workloads
from support import define_op, expect_error

ROW = {
    "testcase_name": "first",
    "op_name": "op",
    "input_shapes": "((2, 3), None, ((4,), ()))",
    "input_dtypes": "('fp16', None, ('int32', 'c64'))",
    "output_shapes": "((2, 3),)",
    "output_dtypes": "('bf16',)",
    "attributes": "{'alpha': -inf, 'axes': [0, -1]}",
    "input_data_ranges": "((0, 1, 0.5), None, ((None, 7), (3, 3)))",
    "remark": "缩放",
}
INPUTS = (
    WorkloadTensor("float16", (2, 3), value_range=(0, 1), required_values=(0.5,)),
    None,
    (
        WorkloadTensor("int32", (4,), value_range=(-2, 7)),
        WorkloadTensor("complex64", (), value_range=(3, 3)),
    ),
)
ONE_INPUT = {"op_name": "op", "input_shapes": "((2, 3),)", "input_dtypes": "('float32',)"}


def format_table(*rows, **options):
    text = io.StringIO()
    columns = dict.fromkeys(column for row in rows for column in row)
    writer = csv.DictWriter(text, columns, **{"lineterminator": "\n"} | options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def read_rows(write):
    return lambda *rows: opreg.read_workloads(write("cases.csv", format_table(*rows).encode()))


@pytest.mark.parametrize(
    "content",
    [
        format_table(ROW).encode(),
        format_table(ROW, lineterminator="\r\n").encode("utf-8-sig"),
        format_table(ROW, lineterminator="\r").encode("gbk"),
        format_table(ROW, delimiter=";").encode(),
        format_table(ROW, delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
        f"Cases of Op,,\n\n{format_table(ROW)},,,\n\n".encode(),
        format_table({key.upper(): value for key, value in ROW.items()}).encode(),
        format_table(ROW | {"is_enabled": "TRUE", "result": "PASS"}).encode(),
        format_table(ROW | {"is_enabled": "FALSE", "attributes": "?"}, ROW).encode(),
    ],
    ids=["plain", "BOM", "GBK", "semicolons", "tabs", "title", "case", "results", "disabled"],
)
def test_row_is_read_however_it_was_saved(write, content):
    [workload] = opreg.read_workloads(write("cases.csv", content))
    assert (workload.op, workload.name, workload.inputs) == ("op", "first", INPUTS)
    assert workload.outputs == (WorkloadTensor("bfloat16", (2, 3)),)
    assert workload.attrs == {"alpha": -math.inf, "axes": (0, -1)}


def test_one_entry_applies_to_every_port(read_rows):
    row = {
        "input_shapes": "[[4, 1], [3]]",
        "input_data_ranges": "(float('-inf'), 1.00E-08, nan)",
        "output_shapes": "ELEWISE",
        "output_dtypes": "'float16'",
    }
    [workload] = read_rows(ONE_INPUT | row)
    for tensor in workload.inputs:
        assert (tensor.dtype, tensor.value_range) == ("float32", (-math.inf, 1e-8))
        assert math.isnan(*tensor.required_values)
    assert workload.outputs == (WorkloadTensor("float16", (4, 3)),)


def test_shapes_are_logical(read_rows):
    row = {
        "input_shapes": "((1, 4, 6, 3), (1, 1, 4, 6, 16), (1, 4, 6, 3))",
        "input_formats": "('NHWC', 'NC1HWC0', 'ND')",
        "input_ori_shapes": "((1, 4, 6, 3), (1, 4, 6, 3), (1, 4, 6, 3))",
        "input_ori_formats": "('NHWC',)",
    }
    assert [(t.shape, t.format) for t in read_rows(ONE_INPUT | row)[0].inputs] == [
        ((1, 3, 4, 6), "NHWC"),
        ((1, 3, 4, 6), "NC1HWC0"),
        ((1, 4, 6, 3), "ND"),
    ]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"attributes": "{'a': open('marker', 'w')}"}, "attributes: cannot read"),
        ({"attributes": "[1]"}, "attributes: expected a dict"),
        ({"input_shapes": "((2, -1),)"}, "input_shapes: expected up to 64 sizes of 0 or more"),
        ({"input_shapes": "(" * 500}, "input_shapes: cannot read"),
        ({"input_dtypes": "('flaot32',)"}, "did you mean 'float32'"),
        ({"input_shapes": "((1,),) * 3"}, "is not a literal"),
        ({"input_data_ranges": "((1,),)"}, "input_data_ranges: expected"),
        ({"is_enabled": "maybe"}, "is_enabled: expected True or False"),
        ({"op_name": ""}, "op_name: the cell is empty"),
    ],
)
def test_invalid_row_is_named_and_the_others_are_read(read_rows, cells, message):
    with pytest.warns(opreg.DefinitionWarning, match="cases.csv:3: warning"):
        workloads = read_rows(ONE_INPUT, ONE_INPUT | cells, ONE_INPUT | {"op_name": "OP"})
    first, invalid, last = bind_workloads(define_op("inputs: {x: float32}").operator, workloads)
    assert (first.error, last.error) == (None, None)
    assert message in invalid.error
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"testcase_name,api_name\na,aclnnAbs\n", "cases.csv:1: this is an API table"),
        (b"op_name,input_shape,input_dtypes\n", "did you mean 'input_shape'"),
        (b"op_name,input_shapes,input_dtypes,op_name\n", "'op_name' occurs twice"),
        (b'op_name,input_shapes,input_dtypes\nop,"((1,),\n', "cases.csv:2: invalid CSV"),
        (format_table(ROW).encode("utf-16"), "expected a UTF-8 header row"),
    ],
    ids=["API", "missing", "repeated", "quote", "UTF-16"],
)
def test_unreadable_table_is_an_error(write, content, message):
    with expect_error(opreg.DefinitionError, message):
        opreg.read_workloads(write("cases.csv", content))


def test_row_is_bound_with_the_conventions_of_ttk(read_rows):
    op = define_op("""
        inputs: {x: float32, axes: {type: int64, values: true}, scale: float32}
        attrs: {nan: float, to: dtype}
    """)
    row = ONE_INPUT | {
        "input_shapes": "((1, 4, 6, 3), (2,), (3,))",
        "input_dtypes": "('float32', 'int64', 'float32')",
        "input_formats": "('NHWC', 'ND', 'ND')",
        "attributes": "{'axes': [1, 2], 'scale': 2, 'nan_in__': 0.5, 'to': 27, 'dynamic_shape': 1}",
    }
    valid, invalid = bind_workloads(
        op.operator, read_rows(row, row | {"attributes": "{'axes': [1, 2, 3]}"})
    )
    x, axes, scale = valid.inputs
    assert (x.shape, x.format) == ((1, 4, 6, 3), "ND")
    assert (axes.values, scale.values) == ((1, 2), (2.0, 2.0, 2.0))
    assert valid.attrs == {"nan": 0.5, "to": "bfloat16"}
    assert invalid.error == "input 'axes' has the shape [2], but 3 values"


def test_rows_of_other_chips_are_omitted(read_rows):
    series = {"all": "", "listed": "('Chip',)", "other": "('B',)", "excluded": "('-Chip',)"}
    workloads = read_rows(
        *(ONE_INPUT | {"testcase_name": name, "soc_series": text} for name, text in series.items())
    )
    operator = define_op("inputs: {x: float32}").operator
    assert [b.workload.name for b in bind_workloads(operator, workloads, "chip")] == [
        "all",
        "listed",
    ]
    assert len(bind_workloads(operator, workloads)) == 4


def test_ttk_bundle_has_the_files_of_the_offline_protocol(write, cli):
    write("reference.py", "def add(x, bias, *, alpha):\n    return alpha * x\n")
    write(
        "ops.yaml",
        """
        dialect: acme
        ops:
          Scale2DV2:
            inputs: {x: "float32[2, 3]", bias: {type: "int8[]", optional: true}}
            attrs: {alpha: {type: int, choices: [2]}}
            outputs: {y: "float32[2, 3]"}
            reference: reference:add
        """,
    )
    status, _, errors = cli(
        "bundle", "ops.yaml", "--format", "ttk", "--level", "quick", "-o", "out"
    )
    assert status == 0, errors
    root = Path("out/acme.Scale2DV2")
    with open(root / "cases.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["input_shapes"] for row in rows} == {"((2, 3), None)", "((2, 3), ())"}
    for row in rows:
        assert (row["op_name"], row["attributes"]) == ("scale2d_v2", "{'alpha': 2}")
        paths = sorted((root / "data" / row["testcase_name"]).iterdir())
        assert [path.name for path in paths] == [
            "golden_0_float32__shape_2x3.bin",
            "input_0_float32.bin",
            "input_1_none.bin" if "None" in row["input_shapes"] else "input_1_int8.bin",
        ]
        golden, x = (np.fromfile(path, np.float32) for path in paths[:2])
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(golden, 2 * x)


def test_written_table_reads_back_as_the_same_calls(tmp_path):
    body = """
        inputs:
          x: {type: "float16[1, 3, 2, 5]", formats: [ND, NHWC, NC1HWC0]}
          count: {type: "int64[1]", values: true}
          terms: {type: "int8[2]", dynamic: true}
        attrs: {to: {type: dtype, choices: [int32]}}
        outputs: {y: "float16[count.values[0]]"}
        require: ["count.values[0] == 4", "len(terms) == 2"]
    """
    op = define_op(body, lambda x, count, terms, *, to: np.zeros(4, np.float32))
    count = opreg.testing.write_bundle(op, tmp_path / "out", level="quick", format="ttk")
    bound = bind_workloads(op.operator, opreg.read_workloads(tmp_path / "out/cases.csv"))
    assert [workload.error for workload in bound] == [None] * count
    assert {workload.inputs[0].format for workload in bound} == {"ND", "NHWC", "NC1HWC0"}
    table = (tmp_path / "out/cases.csv").read_text()
    assert "(1, 2, 5, 3)" in table and "(1, 1, 2, 5, 16)" in table
    assert "{'to': 3, 'count': [4]}" in table
