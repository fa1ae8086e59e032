"""Shapes and dtypes from InferShape and InferDataType. The expected values follow from the C++."""

import itertools
import pickle
import runpy
import sys
import textwrap

import numpy as np
import pytest

import opreg
from opreg import CallError, DefinitionWarning, Operator, TensorType
from opreg.define.output import Output
from opreg_codegen import python, yaml
from opreg_codegen.ge.infershape import add_inference
from support import ROOT, load_definitions

SOURCE = "family/op/op_host/op_infershape.cpp"
TYPE = "TensorType({DT_FLOAT, DT_FLOAT16, DT_INT8, DT_INT32, DT_INT64})"
UNARY = ".INPUT(x, T) .OUTPUT(y, T)"
BINARY = ".INPUT(x, T) .INPUT(w, T) .OUTPUT(y, T)"
# The body of each test starts at line 4.
TEMPLATE = """{declarations} // The first line.
static ge::graphStatus Infer(gert::InferShapeContext* context) {{
auto x = context->GetInputShape(0); auto y = context->GetOutputShape(0);
{body}
return ge::GRAPH_SUCCESS; }}
IMPL_OP_INFERSHAPE(Op).InferShape(Infer){clauses};
"""


@pytest.fixture
def read_prototype(write):
    def read_prototype(ports):
        text = f"REG_OP(Op) {ports.replace(', T)', f', {TYPE})')} .OP_END_FACTORY_REG(Op)"
        [spec] = load_definitions(write("family/op/op_graph/op_proto.h", text)).specs
        return spec

    return read_prototype


@pytest.fixture
def define(write, read_prototype):
    """Return a function that writes an op directory, and returns the op's `Inference`."""

    def define(body, ports=UNARY, declarations="", clauses="", analyze=True):
        body = textwrap.dedent(body).strip()
        write(SOURCE, TEMPLATE.format(body=body, declarations=declarations, clauses=clauses))
        return add_inference(read_prototype(ports), "family/op", analyze=analyze)

    return define


def make_argument(shape):
    if isinstance(shape, list):
        return list(map(make_argument, shape))
    return TensorType("float32", shape) if isinstance(shape, tuple) else shape


def infer(inference, *shapes, **attrs):
    """Return the shape of each output as text. A tuple stands for a tensor of that shape."""
    result = Operator(inference.spec).infer(*map(make_argument, shapes), **attrs)
    tensors = [result] if isinstance(result, TensorType) else result
    return " ".join("[" + str(tensor).partition("[")[2] for tensor in tensors)


COPY_LOOP = """y->SetDimNum(x->GetDimNum());
for (size_t i = 0; i < x->GetDimNum(); ++i) y->SetDim(i, x->GetDim(i));"""


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("*y = *x;", "[*x.shape]"),
        ("*y = *context->GetInputShape(1);", "[*w.shape]"),
        ("return Ops::Base::InferShape4Elewise(context);", "[*x.shape]"),
        ("if (IsUnknownRank(*x)) SetUnknownRank(*y); else *y = *x;", "[*x.shape]"),
        (COPY_LOOP, "[*x.shape]"),
        ("*y = gert::Shape({1});", "[1]"),
        ("y->SetDimNum(0);", "[]"),
        ("return Ops::Base::InferShape4Broadcast(context);", "[*broadcast(x.shape, w.shape)]"),
    ],
)
def test_simple_function_becomes_a_rule_and_is_not_run(define, body, rule):
    spec, kind, location, *_ = define(body, BINARY)
    assert (kind, spec.outputs[0].shape, spec.infer) == ("rule", rule, None)
    assert location.file.endswith(SOURCE)


@pytest.mark.parametrize(
    "body",
    [
        "*y = *x; if (x->GetDimNum() == 7) y->SetDim(0, 1);",
        "*y = *x; if (x->GetDimNum() > 8) y->SetDimNum(0);",
        "*y = *x; if (x->GetDimNum() && x->GetDim(0) == 12345) y->SetDim(0, 1);",
        "*y = *x; if (*context->GetAttrs()->GetBool(0)) y->AppendDim(1);",
        "*y = *x; if (context->GetInputDesc(0)->GetDataType() == DT_INT8) y->AppendDim(1);",
        "auto w = context->GetOptionalInputShape(1); *y = w ? *w : *x;",
        "if (!BroadcastShape(x, x, y)) y->SetDimNum(0);",
    ],
)
def test_function_that_only_mostly_copies_is_evaluated(define, body):
    ports = ".INPUT(x, T) .OPTIONAL_INPUT(w, T) .OUTPUT(y, T) .ATTR(flag, Bool, false)"
    inference = define(body, ports)
    assert (inference.kind, inference.spec.outputs[0].shape) == ("evaluated", None)


def test_rule_keeps_the_checks_of_the_function(define):
    check = """OP_CHECK_IF(*x != *context->GetInputShape(1),
        OP_LOGE(context, "%s differs from w in %zu dims", ToString(*x).c_str(), x->GetDimNum()),
        return ge::GRAPH_FAILED);"""
    inference = define(f"*y = *x;\n{check}", BINARY)
    assert (inference.kind, infer(inference, ("N", 2), ("N", 2))) == ("rule", "[N, 2]")
    message = r"op_infershape.cpp:5: InferShape rejects the call: \[3, 2\] differs from w in 2 dims"
    with pytest.raises(CallError, match=message):
        infer(inference, (3, 2), (3, 4))


def test_message_of_the_function_precedes_that_of_its_rule(define):
    check = 'if (x->GetDimNum() != 2) { OP_LOGE("Op", "x is no matrix"); return 1; }'
    inference = define(f"{check} *y = {{x->GetDim(1), x->GetDim(0)}};")
    assert inference.spec.outputs[0].shape == "[x.shape[1], x.shape[0]]"
    with pytest.raises(CallError, match="cpp:4: InferShape rejects the call: x is no matrix"):
        infer(inference, (3,))


def test_broadcast_that_is_only_a_check_still_rejects(define):
    body = (
        "gert::Shape s; if (!BroadcastShape(x, context->GetInputShape(1), &s)) return 1; *y = *x;"
    )
    inference = define(body, BINARY)
    assert (inference.kind, infer(inference, (1, 2), (3, 2))) == ("rule", "[1, 2]")
    with pytest.raises(CallError, match="do not broadcast"):
        infer(inference, (2,), (3,))


@pytest.mark.parametrize("analyze", [True, False])
def test_broadcast_helper_agrees_with_numpy(define, analyze):
    inference = define("return InferShape4Broadcast(context, 2);", BINARY, analyze=analyze)
    for left, right in itertools.product([(), (1,), (0,), (3,), (2, 1), (2, 3)], repeat=2):
        try:
            expected = str(list(np.broadcast_shapes(left, right)))
        except ValueError:
            with pytest.raises(CallError, match="do not broadcast"):
                infer(inference, left, right)
        else:
            assert infer(inference, left, right) == expected


@pytest.mark.parametrize("prefix", ["", "if (x->GetDimNum() == 9) y->AppendDim(1); else "])
def test_reduce_helper_agrees_with_numpy(define, prefix):
    body = f"{prefix}return Ops::Base::InferShape4Reduce(context);"
    ports = ".INPUT(x, T) .INPUT(axes, T) .OUTPUT(y, T) .ATTR(keep, Bool, false)"
    inference = define(body, ports, clauses=".InputsDataDependency({1})")
    assert inference.kind == ("evaluated" if prefix else "rule")
    for axes, keep in itertools.product([[], [0], [-1, 1], [2, -1]], [False, True]):
        expected = np.zeros((2, 3, 4)).sum(tuple({axis % 3 for axis in axes}), keepdims=keep).shape
        assert infer(inference, (2, 3, 4), np.int32(axes), keep=keep) == str(list(expected))
    assert infer(inference, ("N", 3), np.int64([1])) == "[N]"
    with pytest.raises(CallError, match="range"):
        infer(inference, (2, 3), np.int64([2]))


def test_dynamic_output_that_copies_a_dynamic_input_becomes_a_rule(define):
    inference = define(
        """
        auto count = context->GetIrInputInstanceInfo(0)->GetInstanceNum();
        if (count != context->GetComputeNodeOutputNum()) return ge::GRAPH_FAILED;
        for (size_t i = 0; i < count; i++)
            *context->GetOutputShape(i) = *context->GetDynamicInputShape(0, i);
        """,
        ".DYNAMIC_INPUT(x, T) .DYNAMIC_OUTPUT(y, T)",
    )
    assert (inference.kind, inference.spec.infer) == ("rule", None)
    assert infer(inference, [(1,), ("N", 2), (), (4,), (5,)]) == "[1] [N, 2] [] [4] [5]"


def test_length_of_a_dynamic_output_is_the_one_that_the_function_fills(define):
    inference = define(
        """
        int64_t parts = *context->GetAttrs()->GetInt(1);
        for (int64_t i = 0; i < parts; i++) {
            auto part = context->GetOutputShape(i);
            OP_CHECK_NULL_WITH_CONTEXT(context, part);
            *part = *x; (*part)[0] /= parts;
        }
        """,
        ".INPUT(x, T) .DYNAMIC_OUTPUT(y, T) .ATTR(other, Int, 5) .REQUIRED_ATTR(parts, Int)",
    )
    assert infer(inference, (6, 2), parts=3) == "[2, 2] [2, 2] [2, 2]"


# With GE's -1 for an unknown size, each of these would give a wrong concrete size.
@pytest.mark.parametrize(
    ("expression", "concrete", "symbolic"),
    [
        ("n + 1", "6", "N + 1"),
        ("n * n", "25", "N*N"),
        ("n / 2", "2", "N // 2"),
        ("(n - 7) / 2 + 1", "0", "?"),
        ("n > 3 ? 1 : 2", "1", "?"),
        ("n < 0 ? -1 : 2 * n", "10", "2*N"),
        ("std::max<int64_t>(n, 1)", "5", "max(N, 1)"),
        ("Ops::Base::CeilDiv(n, 4L)", "2", "(N + 3) // 4"),
        ("(int64_t)std::ceil(n * 0.5f)", "3", "?"),
        ("(size_t)n - 6 > 100 ? 1 : 2", "1", "?"),
        ("[n] { int64_t k = 0; while (k < n) k++; return k; }()", "5", None),
    ],
)
def test_symbolic_dim_never_gives_a_wrong_size(define, expression, concrete, symbolic):
    body = f"int64_t n = x->GetDim(0); y->AppendDim({expression}).AppendDim(8);"
    inference = define(body, analyze=False)
    assert infer(inference, (5,)) == f"[{concrete}, 8]"
    assert infer(inference, ("N",)) == (f"[{symbolic}, 8]" if symbolic else "[...]")
    assert infer(inference, (None,)) == ("[?, 8]" if symbolic else "[...]")


def test_unknown_rank_and_values_give_what_holds_for_all(define):
    inference = define(
        """
        auto sizes = context->GetInputTensor(1);
        y->AppendDim(x->GetDimNum());
        for (int64_t i = 0; i < sizes->GetShapeSize(); i++)
            y->AppendDim(sizes->GetData<int32_t>()[i]);
        """,
        BINARY,
        clauses=".InputsDataDependency({1})",
    )
    assert infer(inference, (1, 1), np.int32([7, 8])) == "[2, 7, 8]"
    assert infer(inference, TensorType("float32"), np.int32([7, -1])) == "[?, 7, ?]"
    assert infer(inference, (1,), TensorType("int32", (2,))) == "[1, ?, ?]"


def test_context_numbers_present_inputs_and_passes_attrs_by_index(define):
    inference = define(
        """
        auto attrs = context->GetAttrs();
        auto pads = attrs->GetAttrPointer<gert::ContinuousVector>(0);
        y->AppendDim(context->GetInputShape(1)->GetDim(0));
        y->AppendDim(context->GetOptionalInputShape(1) != nullptr);
        y->AppendDim(reinterpret_cast<const int64_t*>(pads->GetData())[pads->GetSize() - 1]);
        y->AppendDim(std::string(attrs->GetStr(1)) == "same" ? 1 : 0);
        y->AppendDim(*attrs->GetAttrPointer<int32_t>(2));
        y->AppendDim(*attrs->GetFloat(3) * 10).AppendDim(*attrs->GetInt(4));
        """,
        ".INPUT(x, T) .OPTIONAL_INPUT(b, T) .INPUT(w, T) .OUTPUT(y, T) .ATTR(pads, ListInt, {1, 9})"
        '.ATTR(mode, String, "same") .ATTR(to, Type, DT_INT64) .ATTR(scale, Float, 0.7)',
        clauses='.PrivateAttr("hidden", 6L)',
    )
    assert infer(inference, (1,), (2,), (3,)) == "[2, 1, 9, 1, 9, 7, 6]"
    assert infer(inference, (1,), None, (3,), mode="valid", to="int8") == "[3, 0, 9, 0, 2, 7, 6]"


OP_DEF = """
namespace ge { static graphStatus Infer(gert::InferShapeContext* context) {
    fe::PlatformInfo platform; fe::OptionalInfo options;
    fe::PlatformInfoManager::Instance().GetPlatformInfoWithOutSocVersion(platform, options);
    auto format = context->GetInputDesc(0)->GetOriginFormat();
    *context->GetOutputShape(0) = {
        platform.str_info.short_soc_version == "Ascend910B" ? 16 : 32,
        context->GetInputShape(0)->GetDim(format == FORMAT_NHWC ? 3 : 1)};
    *context->GetOutputShape(1) = {100};
    return GRAPH_SUCCESS; } }
namespace ops { class Op : public OpDef { public: explicit Op(const char* name) : OpDef(name) {
    Input("x").DataTypeList({ge::DT_FLOAT}).FormatList({ge::FORMAT_NHWC, ge::FORMAT_NC1HWC0});
    Output("y").DataTypeList({ge::DT_FLOAT});
    Output("found").DataTypeList({ge::DT_FLOAT}).OutputShapeDependOnCompute();
    AICore().AddConfig("ascend910b").AddConfig("ascend950");
    this->SetInferShape(ge::Infer);
} }; OP_ADD(Op); }
"""


def test_op_def_registration_with_chips_formats_and_a_data_dependent_output(write):
    [spec] = load_definitions(write("op/op_host/op_def.cpp", OP_DEF)).specs
    inference = add_inference(spec, "op")
    nhwc, blocked = (TensorType("float32", (1, 2, 3, 4), name) for name in ("NHWC", "NC1HWC0"))
    assert infer(inference, nhwc, target="ascend910b") == "[16, 4] [?]"
    assert infer(inference, blocked, target="ascend950") == "[32, 2] [?]"
    assert infer(inference, nhwc) == "[?, 4] [?]"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("y->AppendDim(x->GetDim(2));", "dim 2 of a shape of rank 2 is read"),
        ("y->AppendDim((*x)[-1] + 1);", "dim -1 of a shape of rank 2 is read"),
        ("int a[2] = {}; y->AppendDim(a[x->GetDimNum()]);", "index 2 is out of range"),
        ("*y = *context->GetInputShape(1);", "null pointer"),
        ("y->AppendDim(1 / (x->GetDim(0) - 2));", "division by zero"),
        ("y->SetDimNum(x->GetDimNum() - 3);", "the rank is set to -1"),
        ("while (x->GetDimNum() == 2) {}", "more than 1,000,000 steps"),
        ("return Infer(context);", "nested more than 64 deep"),
        ("if (x->GetDimNum() == 2) return ge::GRAPH_FAILED;", "it returns a failure"),
        ('OP_LOGE_FOR_INVALID_VALUE("Op", "k", "3", Missing()); return 1;', "invalid value: k; 3"),
    ],
)
def test_fault_fails_the_call_with_its_location_and_cause(define, statement, message):
    inference = define(statement)
    with pytest.raises(CallError, match=f"op_infershape.cpp:4: InferShape .*{message}"):
        infer(inference, (2, 3))


def test_unused_read_past_the_rank_is_harmless_and_a_negative_dim_is_a_fault(define):
    inference = define("int64_t unused = x->GetDim(5); y->AppendDim(x->GetDim(0) - 9);")
    assert infer(inference, (10,)) == "[1]"
    with pytest.raises(CallError, match="negative dim"):
        infer(inference, (2,))


def test_unsupported_code_is_reported_by_line_and_gives_an_unknown_rank(define):
    inference = define("*y = *x;\nif (x->GetDimNum() == 3) Elsewhere(y);")
    assert (inference.kind, inference.location.line) == ("unsupported", 5)
    assert inference.reason == "Elsewhere is not defined in this file"
    with pytest.warns(DefinitionWarning, match="op_infershape.cpp:5: Op: cannot evaluate"):
        assert infer(inference, (1, 2, 3)) == "[...]"
    assert infer(inference, (1, 2)) == "[1, 2]"


def test_headers_and_their_sources_are_found_in_the_tree(write, define):
    write("common/inc/host/checks.h", "#define FAIL(m) OP_LOGE(0, m); return 1\nint Twice(int);")
    helper = '#include "checks.h"\nconst int K = 2;\nint Twice(int n) {\n  return 12 / n * K;\n}'
    write("common/inc/host/checks.cpp", helper)
    body = 'const int K = 3; if (!x->GetDimNum()) { FAIL("rank"); }\n'
    body += "y->AppendDim(Twice(x->GetDim(0)));"
    inference = define(body, UNARY, '#include "checks.h"', analyze=False)
    assert infer(inference, (3,)) == "[8]"
    with pytest.raises(CallError, match=r"checks.cpp:4: InferShape is at fault: division by zero"):
        infer(inference, (0,))
    with pytest.raises(CallError, match=r"op_infershape.cpp:4: InferShape rejects the call: rank"):
        infer(inference, ())


def test_registration_is_found_in_a_sibling_but_not_in_a_comment(write, read_prototype):
    spec = read_prototype(UNARY)
    write(SOURCE, "// IMPL_OP_INFERSHAPE(Op).InferShape(Old);\n")
    assert add_inference(spec, "family/op")[:2] == (spec, "none")
    registration = "IMPL_OP_INFERSHAPE(Op).InferShape(Ops::Base::InferShape4Elewise);"
    write("family/shared/op_host/all_infershape.cpp", f"\ufeff// 注释\r\n{registration}\r\n")
    assert add_inference(spec, "family/op").spec.outputs[0].shape == "[*x.shape]"


def test_calls_do_not_share_state_and_an_edit_is_seen(define):
    inference = define("static int n = 0; y->AppendDim(++n + ++m);", UNARY, "int m;", analyze=False)
    assert [infer(inference, (size,)) for size in (1, 2)] == ["[2]", "[2]"]
    assert infer(define("y->AppendDim(40);", analyze=False), (1,)) == "[40]"


@pytest.mark.parametrize(
    ("expression", "calls"),
    [
        ("x", [("int8", {}, "int8"), ("int8", {"y_dtype": "int32"}, "int32")]),
        ("DT_INT32", [("int8", {}, "int32")]),
        ("x == DT_INT8 ? DT_INT32 : x", [("int8", {}, "int32"), ("float16", {}, "float16")]),
        ("(DataType)to", [("int8", {"to": 1}, "float16")]),
        ("to == -1 ? x : (DataType)to", [("int8", {}, "int8"), ("int8", {"to": 9}, "int64")]),
        ("wide ? DT_FLOAT : x", [("int8", {}, "int8"), ("int8", {"wide": True}, "float32")]),
        ("(DataType)(x + 1)", [("int8", {}, None)]),
    ],
)
def test_infer_data_type_becomes_a_rule(define, write, expression, calls):
    function = (
        "graphStatus Type(gert::InferDataTypeContext* c) { auto x = c->GetInputDataType(0); "
        "auto to = *c->GetAttrs()->GetInt(0); bool wide = *c->GetAttrs()->GetBool(1); "
        f"return c->SetOutputDataType(0, {expression}); }}"
    )
    ports = f"{UNARY} .ATTR(to, Int, -1) .ATTR(wide, Bool, false)"
    spec = define("*y = *x;", ports, function, ".InferDataType(Type)").spec
    yaml.write([spec], output := Output("."))
    assert load_definitions(write("ge.yaml", output.files["ge.yaml"])).specs == [spec]
    op = Operator(spec)
    for dtype, keywords, expected in calls:
        assert op.infer(TensorType(dtype, (2,)), **keywords).dtype == expected


def test_evaluated_function_survives_pickling_and_generation(define, write):
    inference = define("*y = *x; y->SetDim(0, x->GetDim(0) * 2);")
    unpickled = inference._replace(spec=pickle.loads(pickle.dumps(inference.spec)))
    assert infer(unpickled, (3, 1)) == "[6, 1]"
    for writer in (yaml, python):
        writer.write([inference.spec], output := Output("out/deep"))
        for name, text in output.files.items():
            write(f"out/deep/{name}", text)
    for op in (opreg.load("out/deep/ge.yaml").op, runpy.run_path("out/deep/ge.py")["op"]):
        assert op.infer(TensorType("float32", ("N", 1))).shape[0] == "2*N"


UNIT_TESTS = """
class Op : public testing::Test {};
TEST_F(Op, parameters) {
    gert::InfershapeContextPara call("Op", {{{{3}, {3}}, ge::DT_FLOAT, ge::FORMAT_ND}},
                                     {{{{}, {}}, ge::DT_FLOAT, ge::FORMAT_ND}});
    ExecuteTestCase(call, ge::GRAPH_SUCCESS, {{6}});
}
TEST_F(Op, faker) {
    gert::StorageShape x = {{3}, {3}};
    auto holder = gert::InferShapeContextFaker().NodeIoNum(1, 1).InputShapes({&x}).Build();
    auto context = holder.GetContext<gert::InferShapeContext>();
    ASSERT_EQ(gert::OpImplRegistry::GetInstance().GetOpImpl("Op")->infer_shape(context), 0);
    ASSERT_EQ(Ops::Base::ToString(*context->GetOutputShape(0)), "[6]");
}
TEST_F(Op, graph) {
    ge::op::Op op;
    op.UpdateInputDesc("x", create_desc({3}, ge::DT_FLOAT));
    EXPECT_EQ(InferShapeTest(op), ge::GRAPH_SUCCESS);
    EXPECT_EQ(op.GetOutputDesc("y").GetShape().GetDims(), std::vector<int64_t>({6}));
}
"""


@pytest.mark.parametrize(("factor", "verdict", "status"), [(2, "agrees", 0), (3, "disagrees", 1)])
def test_tool_runs_all_three_styles_of_unit_test(
    define, write, monkeypatch, capsys, factor, verdict, status
):
    define(f"*y = *x; y->SetDim(0, x->GetDim(0) * {factor});")
    write("family/op/tests/ut/op_host/test_op_infershape.cpp", UNIT_TESTS)
    monkeypatch.syspath_prepend(ROOT / "tools")
    monkeypatch.setattr(sys, "argv", ["check_infershape.py", "."])
    assert runpy.run_path(str(ROOT / "tools/check_infershape.py"))["main"]() == status
    assert f"tests: 3 {verdict}\n" in capsys.readouterr().out
