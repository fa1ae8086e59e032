import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opreg
from opreg.define.loader import DefinitionLoader
from opreg.define.output import Output
from opreg.define.source_formats import get_source
from opreg.runtime.registry import load_all_installed_ops
from opreg_codegen.diff.contracts import compare_specs
from opreg_codegen.ge import reader as header
from opreg_codegen.ge import writer
from support import ROOT, load_definitions, make_op_yaml

EVERY_CLAUSE = r"""
/**
 * @brief First line.
 *
 * @par Inputs:
 * @li x: 输入, which is long enough to be wrapped. Which is long enough to be wrapped. Note: twice
 *     over, so that it is.
 * @attention Constraints:
 * @li None.
 */
REG_OP(Every)
    .INPUT(x, "T")
    .OPTIONAL_INPUT(from, "Bare")
    .DYNAMIC_INPUT(z, "L")
    .INPUT(b, TensorType::BasicType())
    .OUTPUT(x, "T")
    .OUTPUT(p, "P")
    .DYNAMIC_OUTPUT(o, "Tout")
    .ATTR(Tout, Type, DT_BF16)
    .ATTR(low, Int, INT64_MIN)
    .ATTR(high, Float, -INFINITY)
    .ATTR(text, String, "a\"\\\n*/??/")
    .ATTR(texts, ListString, {"a", "b"})
    .ATTR(floats, ListFloat, {1, 1e-20})
    .ATTR(flags, ListBool, {true})
    .ATTR(nothing, ListInt, {})
    .ATTR(zero, ListInt, {0})
    .ATTR(nested, ListListInt, {{1}, {}})
    .ATTR(kinds, ListType, {DT_INT8})
    .ATTR(value, Tensor, Tensor())
    .ATTR(named, NamedAttrs, NamedAttrs())
    .ATTR(data, Bytes, {0, 255})
    .REQUIRED_ATTR(x, ListTensor)
    .GRAPH(body)
    .DYNAMIC_GRAPH(cases)
    .DATATYPE(T, TensorType({DT_FLOAT, DT_INT8}))
    .DATATYPE(U, TensorType::IndexNumberType())
    .DATATYPE(L, ListTensorType(TensorType::FLOAT()))
    .DATATYPE(P, Promote({"T", "U"}))
    .OP_END_FACTORY_REG(Every)
"""
COMMENT_SYNTAX_DOC = 'a */ b /* c ??/\n@par Inputs:\n@li x: \\n\n\\file Copyright &#42; "q" \\'


def generate_files(specs):
    output = Output("")
    writer.write(specs, output)
    return output


def read_back(spec, format):
    reading = DefinitionLoader(spec.dialect)
    for name, text in generate_files([spec]).files.items():
        header.READER.read(name, text.encode(), reading)
    assert reading.problems == []
    return next((other for other in reading.specs if get_source(other).name == format), None)


def format_rows(spec, target=None):
    rows = next((other.rows for other in spec.targets if other.name == target), ()) or spec.rows
    return [" ".join(cell.dtype for cell in row) for row in rows]


def test_header_round_trips(write):
    [spec] = load_definitions(write("every.h", EVERY_CLAUSE)).specs
    assert read_back(spec, "REG_OP") == spec


def test_op_def_round_trips():
    [spec] = load_definitions(ROOT / "examples/soft_cap/op_host/soft_cap_def.cpp").specs
    assert spec.rows
    assert any(target.rows for target in spec.targets)
    assert read_back(spec, "OpDef") == spec


DOC_FRAGMENTS = st.sampled_from(
    [*COMMENT_SYNTAX_DOC.split(" "), "*", "/", "\\", "x:", "名", "\x07", "@brief", "w" * 50]
)


@settings(max_examples=60)
@given(st.lists(DOC_FRAGMENTS, max_size=8))
def test_docs_with_comment_syntax_round_trip(fragments):
    doc = " ".join(fragments)
    spec = opreg.get("ge.Gelu").spec
    spec = replace(spec, doc=doc, inputs=(spec.inputs[0]._replace(doc=doc.replace("\n", " ")),))
    for format in ("REG_OP", "OpDef"):
        actual = read_back(spec, format)
        assert (actual.doc, actual.inputs[0].doc) == (spec.doc, spec.inputs[0].doc)


@pytest.mark.parametrize(
    "name",
    [n for n, op in load_all_installed_ops().items() if n[:3] == "ge." and not op.spec.regions],
)
def test_generated_files_do_not_differ_from_their_definition(name):
    spec = opreg.get(name).spec
    assert compare_specs(spec, read_back(spec, "REG_OP")) == []
    assert compare_specs(spec, read_back(spec, "OpDef")) == []


def test_the_rows_follow_from_variables_rules_and_requirements():
    def format_op_rows(name, target=None):
        return format_rows(read_back(opreg.get(name).spec, "OpDef"), target)

    assert format_op_rows("ge.AddRmsNorm", "ascend310p") == [
        "float16 float16 float16 float16 float32 float16",
        "float32 float32 float32 float32 float32 float32",
    ]
    assert format_op_rows("ge.SoftmaxV2") == [
        *("float16 float16", "float16 float32", "bfloat16 bfloat16"),
        *("float32 float32", "float64 float64"),
    ]
    assert [row for row in format_op_rows("ge.Add") if row.startswith("float16")] == [
        "float16 float16 float16",
        "float16 float32 float32",
    ]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("b is None or b.dtype == x.dtype", ["float16 float16", "float32 float32", "int8 *"]),
        ("b.dtype == x.dtype", ["float16 float16", "float32 float32", "int8 *"]),
        ("b is not None and b.dtype == x.dtype", ["float16 float16", "float32 float32"]),
        ("k is None and x.dtype == 'int8'", ["int8"]),
        ("k is not None or x.dtype == 'int8'", ["float16", "float32", "int8"]),
    ],
)
def test_rows_satisfy_requirements_on_optional_inputs_and_attrs(write, rule, expected):
    """`int8 *` is there for the calls that leave b out."""
    body = "inputs: {x: [float16, float32, int8], b: {type: [float16, float32], optional: true}}"
    body += f'\nattrs: {{k: {{type: int, required: false}}}}\nrequire: ["{rule}"]'
    [spec] = load_definitions(write("ops.yaml", make_op_yaml(body))).specs
    rows = {row.replace("*", dtype) for row in expected for dtype in ("float16", "float32")}
    assert sorted(format_rows(read_back(spec, "OpDef"))) == sorted(rows)


def test_rows_follow_requirements_on_the_dtypes_of_a_dynamic_input(write):
    body = "inputs: {xs: {type: [float16, int8], dynamic: true}, w: [float16, int8]}"
    body += "\nrequire: ['all(x.dtype == w.dtype for x in xs)']"
    [spec] = load_definitions(write("ops.yaml", make_op_yaml(body))).specs
    assert sorted(format_rows(read_back(spec, "OpDef"))) == ["float16 float16", "int8 int8"]


def test_output_follows_the_input_format_in_an_op_with_rows(write):
    port = "{type: [float16, int8], formats: [ND, NCHW]}"
    body = f"inputs: {{x: {port}}}\noutputs: {{y: {port}}}\nrows: [{{x: float16, y: int8}}]"
    [spec] = load_definitions(write("ops.yaml", make_op_yaml(body))).specs
    rows = [list(map(str, row)) for row in read_back(spec, "OpDef").rows]
    assert rows == [["float16 ND", "int8 ND"], ["float16 NCHW", "int8 NCHW"]]


def test_settings_file_is_read_with_the_op_def(write, cli):
    assert cli("gen", "ge.AddRmsNorm", "--to", "ge")[0] == 0
    write("add_rms_norm/op_host/add_rms_norm_settings.inc", 'this->Attr("extra").Int();')
    assert "attr extra is not here" in cli("diff", "add_rms_norm")[1]
    assert cli("gen", "ge.AddRmsNorm", "--to", "ge", "--check")[0] == 0


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("attrs: {k: {type: int, required: false}}", "no default, so the REG_OP makes callers"),
        ('attrs: {k: "int | list[int]"}', "attr k is list[int] and never int"),
        ("attrs: {k: {type: float, default: 1e300}}", "cannot hold the default of attr k"),
        ('attrs: {k: "list[list[float]]"}', "nothing is generated: attr k is list[list[float]]"),
        ('attrs: {k: "list[str]"}', "no OpDef is generated: attr k is list[str]"),
        ("regions: {body: }", "no OpDef is generated: an OpDef cannot have regions"),
        ("attrs: {k: {type: int, min: 1}}\noutputs: {y: int8}", "nothing checks the limits of k"),
        ("outputs: {y: [int8, bool]}", "nothing fixes the dtype of y"),
        ('outputs: {y: "int8[1]", z: int8}', "z has no shape rule"),
        ("attrs: {k: int}\ntargets: {a: {require: k > 1}}", "nothing checks k > 1 on a"),
        ("effect: collective", "no string attr has 'group' in its name"),
        ("effect: stateful", "cannot express that the op is stateful"),
    ],
)
def test_unsupported_feature_gives_a_warning(write, cli, body, warning):
    status, _, err = cli("gen", write("ops.yaml", make_op_yaml(body)), "--to", "ge")
    assert status == ("nothing is generated" in warning)
    assert warning in err


@pytest.mark.parametrize(
    ("op_name", "directory"),
    [  # As in hicann/ops-nn and hicann/ops-math.
        ("Conv2DV2", "conv2d_v2"),
        ("TopKV2", "top_k_v2"),
        ("ApplyAdamWV2", "apply_adam_w_v2"),
        ("Conv3DBackpropInputV2", "conv3d_backprop_input_v2"),
        ("CTCLossV3Grad", "ctc_loss_v3_grad"),
        ("SmoothL1Loss", "smooth_l1_loss"),
        ("Abs", "abs"),
        ("Tuple", "tuple"),
    ],
)
def test_directories_are_named_as_in_cann(write, op_name, directory):
    specs = load_definitions(write("ops.yaml", make_op_yaml("doc: a", op_name))).specs
    assert f"{directory}/op_graph/{directory}_proto.h" in generate_files(specs).files


def test_data_dependent_output_is_declared_in_op_def_and_registration(write, cli):
    body = "inputs: {x: 'int8[*S]'}\noutputs: {size: 'int64[]', y: 'int64[2 * _, len(S)]'}"
    _, _, err = cli("gen", write("ops.yaml", make_op_yaml(body)), "--to", "ge")
    assert "the shape of y depends on data" in err
    before_y, after_y = Path("op/op_host/op_def.cpp").read_text().split('Output("y")')
    assert "OutputShapeDependOnCompute" not in before_y
    assert ".OutputShapeDependOnCompute()" in after_y
    assert ".OutputShapeDependOnCompute({1})" in Path("op/op_host/op_infershape.cpp").read_text()


@pytest.mark.parametrize(
    ("dtypes", "extra", "is_declared"),
    [
        ("int64", "", True),
        ("[int32, int64]", "", True),
        ("float32", "", True),
        ("bool", "", True),
        ("int32", "", False),
        ("float16", "", False),
        ("[float32, int64]", "", False),
        ("[int32, int64]", "rows: [{x: int8, k: int32}, {x: int8, k: int64}]", True),
        ("[int32, int64]", "rows: [{x: int8, k: int32}, {x: bool, k: int64}]", False),
        ("[int32, int64]", "targets: {chip: {types: {k: int32}}}", False),
    ],
)
def test_value_depend_is_written_only_where_aclnn_accepts_it(
    write, cli, dtypes, extra, is_declared
):
    body = f"inputs: {{x: [int8, bool], k: {{type: {dtypes}, values: true}}}}\n{extra}"
    body += "\noutputs: {y: 'int8[len(k.values)]'}"
    _, _, err = cli("gen", write("ops.yaml", make_op_yaml(body)), "--to", "ge")
    assert ("ValueDepend" in Path("op/op_host/op_def.cpp").read_text()) == is_declared
    assert ("input k is not declared ValueDepend" in err) != is_declared
    assert ".InputsDataDependency({1})" in Path("op/op_host/op_infershape.cpp").read_text()


def test_value_depend_of_a_vendor_op_def_is_kept(write, cli):
    source = """
        class Op : public OpDef {
        public:
            explicit Op(const char* name) : OpDef(name) {
                this->Input("k").ValueDepend(OPTIONAL).DataType({ge::DT_INT32});
                this->Output("y").DataType({ge::DT_FLOAT});
            }
        };
        OP_ADD(Op);
    """
    assert cli("gen", write("op_def.cpp", source), "--to", "ge")[0] == 0
    assert "ValueDepend" in Path("op/op_host/op_def.cpp").read_text()


def test_similar_op_names_get_distinct_directories(write, cli):
    write("a.yaml", make_op_yaml("doc: a", "SoftPlus") + "  Softplus:\n  Soft_plus:\n")
    cli("gen", "a.yaml", "--to", "ge", "-o", "out")
    assert len({path.name.lower() for path in Path("out").glob("*/op_graph/*.h")}) == 3
    write("b.yaml", make_op_yaml("doc: b", "SoftPlus").replace("test", "other"))
    assert "GE has no dialects" in cli("gen", "a.yaml", "b.yaml", "--to", "ge")[2]


def test_headers_compile_against_ge_headers(write):
    include = os.environ.get("OPREG_GE_INCLUDE", "")
    if not (shutil.which("g++") and Path(include, "graph/operator_reg.h").is_file()):
        pytest.skip("needs g++, and the directory of graph/operator_reg.h in OPREG_GE_INCLUDE")
    [every] = load_definitions(write("every.h", EVERY_CLAUSE)).specs
    public = tuple(attr for attr in every.attrs if attr.type != "named_attrs")
    specs = [
        replace(every, doc=COMMENT_SYNTAX_DOC, attrs=public),
        *(op.spec for op in load_all_installed_ops().values()),
    ]
    output = generate_files(list({spec.name: spec for spec in specs}.values()))
    headers = [write(name, t.encode()) for name, t in output.files.items() if "_proto.h" in name]
    assert len(headers) > 40
    use = "void use() { ge::op::Every().set_attr_low(1).create_dynamic_input_z(2); }\n"
    write("all.cpp", "".join(f'#include "{name}"\n' for name in headers) + use)
    flags = ["-std=c++17", "-fsyntax-only", "-Wall", "-Werror", "-isystem", include]
    subprocess.run(["g++", *flags, "all.cpp"], check=True)
