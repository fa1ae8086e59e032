import json
import math

import numpy as np
import pytest

import opreg
from opreg import Workload, WorkloadTensor, read_workloads, write_workloads
from opreg.workloads import json_lines
from opreg.workloads.binding import bind_workloads
from opreg_ops import ge
from support import define_op

LINE = '{"op": "a.B", "inputs": {"x": {"dtype": "float16", "shape": [2, 3]}}, "name": "层"}'
EXPECTED = Workload("a.B", {"x": WorkloadTensor("float16", (2, 3))}, {}, name="层")
VECTOR = WorkloadTensor("float32", (4,))


def read_text(tmp_path, text):
    (path := tmp_path / "calls.jsonl").write_bytes(text.encode())
    return [workload._replace(location=None) for workload in read_workloads(path)]


def test_every_field_round_trips_as_standard_json(tmp_path):
    tensor = WorkloadTensor("float32", (1, 2), "NCHW", (0, 4), (-math.inf, 2), (1.5,), (0.5, 1))
    workloads = [
        Workload("B", (tensor, None, (VECTOR, VECTOR), ()), {"k": [1, 2]}, (VECTOR,), 7, "first"),
        EXPECTED,
    ]
    write_workloads(path := tmp_path / "calls.jsonl", workloads)
    for line in path.read_text().splitlines():
        assert json.loads(line, parse_constant=pytest.fail)["version"] == 1
    actual = read_workloads(path)
    assert [workload._replace(location=None) for workload in actual] == workloads
    assert [workload.location.line for workload in actual] == [1, 2]


@pytest.mark.parametrize("template", ["{0}\n{0}", "\ufeff{0}\r\n\r\n {0} \r\n", "{0}\n\ufeff{0}\n"])
def test_line_endings_and_byte_order_marks_do_not_matter(tmp_path, template):
    assert read_text(tmp_path, template.format(LINE)) == [EXPECTED] * 2


def test_last_line_may_be_truncated_at_any_character(tmp_path):
    line = json_lines.format_workload(EXPECTED._replace(attrs={"a": [-1.5e-9, True, None]}))
    for length in range(1, len(line) - 1):
        with pytest.warns(opreg.DefinitionWarning, match=r"calls.jsonl:2: .*truncated"):
            assert read_text(tmp_path, f"{LINE}\n{line[:length]}") == [EXPECTED]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-1] + "\n", "expected one JSON object on each line"),
        (LINE.replace('"op":', '"op"'), "Expecting ':' delimiter"),
        ("[1]", "expected a JSON object, got [1]"),
        ("[" * 100_000, "nested too deeply"),
        ('{"version": 2}', "format version 2 is unknown"),
        ('{"op": "B"}', "inputs: this key is required"),
        ('{"op": "B", "op": "C"}', "key 'op' occurs twice"),
        (LINE.replace("shape", "shap"), "inputs.x: unknown key 'shap'; did you mean 'shape'?"),
        (LINE.replace("float16", "flaot16"), "inputs.x.dtype: unknown dtype 'flaot16'"),
        (LINE.replace("[2, 3]", "[2, -3]"), "inputs.x.shape.1: input should be greater than"),
        (LINE.replace("3]", '3], "strides": [1]'), "strides [1] do not have the rank of"),
        (LINE.replace("3]", '3], "values": [1]'), "1 values do not fill shape [2, 3]"),
        (LINE.replace("3]", '3], "value_range": [1, 0]'), "must be [minimum, maximum]"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_line_is_reported_with_its_number(tmp_path, line, message):
    with pytest.raises(opreg.DefinitionError) as error:
        read_text(tmp_path, f"{LINE}\n{line}")
    (problem,) = error.value.problems
    assert problem.location.line == 2
    assert message in problem.message


def test_too_many_workloads_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_WORKLOADS", 1)
    with pytest.raises(opreg.DefinitionError, match=r":2: a file may have at most 1 workloads"):
        read_text(tmp_path, f"{LINE}\n{LINE}")


def test_failed_write_keeps_the_file(tmp_path):
    (path := tmp_path / "calls.jsonl").write_text("old")
    with pytest.raises(opreg.CallError, match=r"cannot write a workload of a\.B"):
        write_workloads(path, [EXPECTED, EXPECTED._replace(attrs={"f": print})])
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_op_matches_by_three_names_and_ports_by_name_or_position():
    names = ["ge.AddRmsNorm", "AddRmsNorm", "add_rms_norm", "other.AddRmsNorm", "RmsNorm"]
    workloads = [Workload(name, (VECTOR,) * 3, {}) for name in names]
    workloads[0] = Workload(names[0], dict.fromkeys(["gamma", "x2", "x1"], VECTOR), {})
    bound = bind_workloads(ge.add_rms_norm.operator, workloads)
    assert [(item.inputs, item.attrs) for item in bound] == [((VECTOR,) * 3, {"epsilon": 1e-6})] * 3


def test_attrs_that_json_lacks_are_restored(tmp_path):
    op = define_op("attrs: {f: 'list[float]', s: str, b: bytes, t: tensor}\noutputs: {y: 'int8[]'}")
    attrs = {"f": (1.0, -math.inf), "s": "inf", "b": b"\xff", "t": np.float32([[1, np.inf]])}
    write_workloads(path := tmp_path / "calls.jsonl", [Workload(op.spec.name, (), attrs)])
    (bound,) = bind_workloads(op.operator, read_workloads(path))
    np.testing.assert_equal(bound.attrs, attrs)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": (VECTOR,) * 4}, "the op has 3 inputs, got 4"),
        ({"inputs": (VECTOR,) * 2}, "input 'gamma' is missing"),
        ({"inputs": {"gama": VECTOR}}, "unknown input 'gama'; did you mean 'gamma'?"),
        ({"inputs": ((VECTOR,), VECTOR, VECTOR)}, "input 'x1' takes one tensor"),
        ({"inputs": (VECTOR, VECTOR._replace(shape=(5,)), VECTOR)}, "must have shape"),
        ({"attrs": {"epsilon": "small"}}, "attr 'epsilon' must be float"),
        ({"attrs": {"epsilo": 1}}, "unknown attr 'epsilo'"),
        ({"outputs": (VECTOR._replace(shape=(5,)),)}, "but the contract gives float32[4]"),
    ],
)
def test_violation_of_the_contract_is_named(fields, message):
    workload = Workload("AddRmsNorm", (VECTOR,) * 3, {})._replace(**fields)
    (bound,) = bind_workloads(ge.add_rms_norm.operator, [workload])
    assert message in bound.error
