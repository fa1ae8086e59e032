import json

import pytest

from support import ROOT, load_definitions, make_op_yaml

OP = {
    "op": "AddCustom",
    "language": "cpp",
    "input_desc": [
        {
            "name": "x",
            "param_type": "required",
            "format": ["ND", "NCHW"],
            "type": ["fp16", "float"],
        },
        {"name": "at", "param_type": "Optional", "format": "ND", "type": "IndexNumberType"},
    ],
    "output_desc": [{"name": "y", "param_type": "dynamic", "type": ["half", "bf16"]}],
    "attr": [
        {"name": "n", "param_type": "required", "type": "int", "default_value": ""},
        {"name": "eps", "param_type": "optional", "type": "float", "default_value": "1e-5f"},
        {"name": "on", "param_type": "optional", "type": "bool", "default_value": "True"},
        {"name": "pads", "param_type": "optional", "type": "list_int", "default_value": [1, 2]},
        {"name": "to", "param_type": "optional", "type": "list_type", "default_value": "[DT_BF16]"},
        {"name": "mode", "param_type": "optional", "type": "string", "default_value": "1"},
    ],
}
TEXT = json.dumps([OP], indent="\t")


@pytest.mark.parametrize(
    "content",
    [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"), json.dumps(OP).encode()],
)
def test_ports_rows_and_attrs_are_read(write, content):
    write("op.json", content)
    reading = load_definitions(".")
    [spec] = reading.specs
    assert reading.problems == []
    assert [port.kind for port in spec.inputs + spec.outputs] == ["required", "optional", "dynamic"]
    assert [list(map(str, row)) for row in spec.rows] == [
        ["float16 ND", "int32 ND", "float16 ND"],
        ["float32 NCHW", "int64 ND", "bfloat16 ND"],
    ]
    assert [attr[1:4] for attr in spec.attrs] == [
        ("int", True, None),
        ("float", False, 1e-5),
        ("bool", False, True),
        ("list[int]", False, (1, 2)),
        ("list[dtype]", False, ("bfloat16",)),
        ("str", False, "1"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ('"fp16"', '"fp61"', 7, "unknown dtype 'fp61'"),
        ('"fp16",', '"fp16", "int8",', 7, "x has 3 types but 2 formats"),
        ('"half",', "", 27, "y has 1 dtypes, but x has 2"),
        ('"at"', '"x"', 19, "'x' is declared twice"),
        ('"list_int"', '"listint"', 55, "did you mean 'list_int'?"),
        ('"1e-5f"', '"small"', 43, "the default 'small' is not a valid float"),
        ('"cpp",', '"cpp"', 5, "not valid JSON"),
        ('"language"', '"atr"', 4, "unknown key 'atr'; did you mean 'attr'?"),
    ],
)
def test_invalid_file_reports_line_and_cause(write, old, new, line, message):
    [problem] = load_definitions(write("op.json", TEXT.replace(old, new))).problems
    assert problem.location.line == line
    assert message in problem.message


@pytest.mark.parametrize(("collection", "row_count"), [("numbertype", 18), ("BasicType", 20)])
def test_collections_include_complex32_and_int2(write, collection, row_count):
    op = {"op": "Op", "input_desc": [{"name": "x", "type": collection}]}
    [spec] = load_definitions(write("op.json", json.dumps(op))).specs
    dtypes = [row[0].dtype for row in spec.rows]
    assert (len(dtypes), dtypes[-1]) == (row_count, "int2")
    assert dtypes[dtypes.index("complex64") - 1] == "complex32"


@pytest.mark.parametrize(
    ("attr_type", "default", "cpp_text", "warning"),
    [
        ("list[int]", "[-1, 2]", "{-1, 2}", None),
        ("list[int]", "[]", "{}", None),
        ("list[list[int]]", "[[1], [2, 3]]", "{{1}, {2, 3}}", None),
        ("list[bool]", "[true]", "{true}", None),
        ("list[dtype]", "[float16]", "{DT_FLOAT16}", None),
        ("list[float]", "[0.5, -.inf]", "{0.5, -INFINITY}", None),
        ("float", ".inf", "INFINITY", None),
        ("list[str]", "[a]", '{"a"}', "msopgen refuses the default of attr a"),
        ("str", "'f(x)'", "f(x)", "msopgen refuses the default of attr a"),
        ("str", "'a\\b'", "a\\b", "msopgen changes the default of attr a"),
    ],
)
def test_defaults_are_written_as_cpp(write, cli, attr_type, default, cpp_text, warning):
    body = f"inputs: {{x: int8}}\nattrs: {{a: {{type: '{attr_type}', default: {default}}}}}"
    _, _, stderr = cli("gen", write("op.yaml", make_op_yaml(body)), "--to", "msopgen")
    with open("test.json") as file:
        assert json.load(file)[0]["attr"][0]["default_value"] == cpp_text
    assert warning in stderr if warning else "default" not in stderr
    assert (
        load_definitions("test.json").specs[0].attrs == load_definitions("op.yaml").specs[0].attrs
    )


def test_directory_search_reports_a_misspelled_op_key(write):
    write("op.json", TEXT.replace('"op"', '"Op"'))
    assert [error.location.file for error in load_definitions(".").errors] == ["./op.json"]


def test_msopst_cases_are_not_definitions(write):
    write("case.json", json.dumps([{"case_name": "one", **OP}]))
    assert "no op is defined here" in str(load_definitions(".").problems[0])


def test_written_file_round_trips(write, cli):
    assert cli("gen", write("op.json", TEXT), "--to", "msopgen")[0] == 0
    assert load_definitions("ge.json").specs == load_definitions("op.json").specs
    assert cli("gen", "op.json", "--to", "msopgen", "--check")[0] == 0


def test_type_variables_are_expanded_and_unsupported_features_warn(write, cli):
    _, _, err = cli("gen", ROOT / "examples/ops.yaml", "--to", "msopgen")
    assert "SwiGlu: msopgen's JSON has no shape rules or requirements" in err
    with open("acme.json") as file:
        swi_glu = json.load(file)[0]
    assert swi_glu["output_desc"] == [
        {
            "name": "y",
            "param_type": "required",
            "format": ["ND"] * 3,
            "type": ["float16", "bfloat16", "float"],
        }
    ]
