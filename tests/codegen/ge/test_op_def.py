import json

import pytest

import opreg
from opreg.define.loader import DefinitionLoader
from support import T, expect_call_error, expect_error, load_definitions, make_op_yaml

XY = 'for (auto* port : {&Input("x"), &Output("y")}) port->DataType(TYPES);'
HALF_AND_FLOAT = [{"x": "float16 ND", "y": "float16 ND"}, {"x": "float32 ND", "y": "float32 ND"}]


def make_source(body, preamble="", members=""):
    """The body starts on line 3, after any `preamble`."""
    return (
        f"{preamble}namespace ops {{ class Op : public OpDef {{ public: {members}\n"
        f"explicit Op(const char* name) : OpDef(name) {{\n{body}\n}} }};\nOP_ADD(Op); }}\n"
    )


@pytest.fixture
def op_def(write):
    def op_def(*parts, **keywords):
        return load_definitions(write("op_def.cpp", make_source(*parts, **keywords).encode()))

    return op_def


def get_only_spec(reading):
    assert reading.problems == []
    [spec] = reading.specs
    return spec


def format_rows(rows):
    return [{cell.port: str(cell) for cell in row} for row in rows]


def test_columns_are_rows_and_configs_are_targets(op_def):
    spec = get_only_spec(
        op_def("""
        this->Comment(CommentSection::BRIEF, "What it " "does.");
        this->Input("x").ParamType(DYNAMIC).DataType({ge::DT_FLOAT16, ge::DT_INT8})
            .Format({ge::FORMAT_ND, ge::FORMAT_FRACTAL_NZ}).AutoContiguous().Comment(R"(a "b")");
        this->Input("axes").ParamType(OPTIONAL).DataType({ge::DT_INT32, /* 轴 */ ge::DT_INT64,})
            .Format({ge::FORMAT_NCHW, ge::FORMAT_NCHW}).ValueDepend(OPTIONAL, DependScope::TILING);
        this->Output("y").ParamType(OPTIONAL).DataType({ge::DT_FLOAT, ge::DT_INT32});
        this->Attr("eps").AttrType(OPTIONAL).Float(1e-5f);
        this->Attr("k").Int(ge::DT_BF16);
        this->Attr("pads").AttrType(OPTIONAL).ListInt({1, -2});
        this->Attr("group").AttrType(OPTIONAL).String();
        this->MC2().HcclGroup("group");
        OpAICoreConfig config;
        config.DynamicFormatFlag(true).ExtendCfgInfo("a", NOT_HERE);
        this->AICore().SetTiling(optiling::Tiling).AddConfig("big", config);
        config.Input("x").ParamType(DYNAMIC).DataType({ge::DT_BF16, ge::DT_BF16});
        this->AICore().AddConfig("small", config);
        """)
    )
    assert format_rows(spec.rows) == [
        {"x": "float16 ND", "axes": "int32 ND", "y": "float32 ND"},
        {"x": "int8 FRACTAL_NZ", "axes": "int64 ND", "y": "int32 ND"},
    ]
    big, small = spec.targets
    assert (big.name, big.rows, small.name) == ("big", (), "small")
    assert [row["x"] for row in format_rows(small.rows)] == ["bfloat16 ND", "bfloat16 FRACTAL_NZ"]
    assert [(p.name, p.kind, p.dtype, p.values) for p in spec.inputs + spec.outputs] == [
        ("x", "dynamic", ("float16", "bfloat16", "int8"), False),
        ("axes", "optional", ("int32", "int64"), True),
        ("y", "optional", ("float32", "int32"), False),
    ]
    assert [attr[:4] for attr in spec.attrs] == [
        ("eps", "float", False, 1e-5),
        ("k", "int", True, 27),
        ("pads", "list[int]", False, (1, -2)),
        ("group", "str", False, None),
    ]
    assert (spec.doc, spec.inputs[0].doc, spec.effect) == ("What it does.", 'a "b"', "collective")


def test_lists_multiply_rows_and_follow_does_not(op_def):
    spec = get_only_spec(
        op_def("""
        Input("x").DataTypeList({ge::DT_FLOAT16, ge::DT_FLOAT});
        Input("free").DataTypeList({ge::DT_INT32, ge::DT_INT64});
        Input("w").DataType({ge::DT_INT8}).FormatList({ge::FORMAT_ND, ge::FORMAT_FRACTAL_NZ});
        Input("alpha").Scalar().To("x");
        Output("y").Follow("x", FollowType::DTYPE).FormatList({ge::FORMAT_ND, ge::FORMAT_NCHW});
        """)
    )
    assert format_rows(spec.rows) == [
        {"x": f"{dtype} ND", "w": "int8", "alpha": f"{dtype} ND", "y": f"{dtype} {format}"}
        for dtype in ("float16", "float32")
        for format in ("ND", "NCHW")
    ]
    assert spec.inputs[2].formats == ("FRACTAL_NZ", "ND")
    assert spec.inputs[1].dtype == ("int32", "int64")


@pytest.mark.parametrize(
    "base", ["", 'Input("x").DataType({ge::DT_MAX}).Format({ge::FORMAT_END});']
)
def test_ports_declared_only_by_chip_configs(op_def, base):
    chip = 'OpAICoreConfig c; c.Input("x").DataType({ge::DT_BOOL}); AICore().AddConfig("a", c);'
    spec = get_only_spec(op_def(base + chip))
    assert (spec.rows, format_rows(spec.targets[0].rows)) == ((), [{"x": "bool ND"}])


def test_cpu_kernel_lists_are_sets(op_def):
    spec = get_only_spec(
        op_def("""
        Input("x").DataType({ge::DT_FLOAT, ge::DT_INT8, ge::DT_INT8});
        Output("y").DataType({ge::DT_BOOL});
        AICPU().Engine("any");
        """)
    )
    assert (spec.rows, spec.inputs[0].dtype) == ((), ("float32", "int8"))


@pytest.mark.parametrize(
    "preamble",
    [
        "static const std::vector<ge::DataType> TYPES = {ge::DT_FLOAT16, ge::DT_FLOAT};",
        "using namespace ge; namespace { std::vector<DataType> TYPES{DT_FLOAT16, DT_FLOAT}; }",
        "#define TYPES \\\n {ge::DT_FLOAT16, ge::DT_FLOAT}\n",
        "#define DT(n) ge::DT_##n\n#define ALL(...) {__VA_ARGS__}\n"
        "#define TYPES ALL(DT(FLOAT16), DT(FLOAT))\n",
        "#if 0\n#define TYPES {ge::DT_INT8}\n#else\n"
        "#define TYPES {ge::DT_FLOAT16, ge::DT_FLOAT}\n#endif\n",
        '#include "../shared/types.h"\n',
        """constexpr ge::DataType RAW[] = {ge::DT_INT8, ge::DT_FLOAT16, ge::DT_FLOAT};
        std::vector<ge::DataType> Make() {
            std::vector<ge::DataType> made;
            for (size_t i = 0; i < sizeof(RAW) / sizeof(RAW[0]); ++i) {
                if (i % 3 == 0) continue;
                made.push_back(RAW[i]);
            }
            return made;
        }
        const auto TYPES = Make();""",
        """inline ge::DataType Wider(ge::DataType t) {
            switch (t) { case ge::DT_INT8: case ge::DT_INT4: return ge::DT_FLOAT16; default:; }
            return ge::DT_FLOAT;
        }
        auto Make(std::vector<ge::DataType> from) {
            std::vector<ge::DataType> to;
            std::for_each(from.cbegin(), from.cend(), [&to](auto t) { to.push_back(Wider(t)); });
            return to;
        }
        const auto TYPES = Make({ge::DT_INT8, ge::DT_INT32});""",
        """struct Row { ge::DataType in; int weight = 1; };
        const std::array<Row, 2> ROWS = {{ {ge::DT_FLOAT16, 2}, {ge::DT_FLOAT} }};
        void Fill(std::vector<ge::DataType>& out, int& at) { out[at] = ROWS[at].in; at += 1; }
        auto Make() {
            std::vector<ge::DataType> made(ROWS[0].weight * ROWS[1].weight);
            int at = 0;
            while (at < 2) Fill(made, at);
            auto copy = made;
            copy.clear();
            return made;
        }
        const auto TYPES = Make();""",
        """const std::map<std::string, std::vector<ge::DataType>> BY_CHIP = {
            {"b", {ge::DT_FLOAT16, ge::DT_FLOAT}}, {"a", {ge::DT_INT8}}};
        #define TYPES BY_CHIP.find("b")->second
        """,
        """std::vector<ge::DataType> Make() {
            std::vector<ge::DataType> made{1, ge::DT_FLOAT16}, more(1, ge::DT_FLOAT);
            made.insert(made.end(), more.begin(), more.end());
            return made;
        }
        const auto TYPES = Make();""",
        """struct Option {
            template <typename T> Option(std::string n, const std::vector<T>& v) : name(n) {
                for (auto item : v) data.push_back(static_cast<int64_t>(item));
            }
            std::string name;
            std::vector<int64_t> data;
        };
        class Columns {
        public:
            static constexpr size_t LIMIT = std::numeric_limits<size_t>::max() / 2;
            explicit Columns(std::vector<Option> all) : options_(all), times_{1} {
                for (auto& each : all) places_[each.name] = count_++;
                if (count_ > LIMIT) throw std::length_error("too " + Many());
            }
            template <typename T = ge::DataType> std::vector<T> Get(const std::string& n) const {
                std::vector<T> made;
                Fill(options_[places_.find(n)->second].data, made);
                return made;
            }
        private:
            template <typename T> void Fill(std::vector<int64_t> from, std::vector<T>& to) const {
                to.resize(from.size() * this->times_);
                for (size_t i = from.size(); i-- > 0;)
                    std::fill_n(to.begin() + i, times_, static_cast<T>(from[i]));
            }
            std::vector<Option> options_;
            std::map<std::string, size_t> places_;
            size_t times_, count_ = 0;
        };
        const std::vector<ge::DataType> A = {ge::DT_INT8}, B = {ge::DT_FLOAT16, ge::DT_FLOAT};
        const Columns COLUMNS({{"a", A}, {"b", B}});
        const auto TYPES = COLUMNS.Get("b");""",
    ],
)
def test_column_is_evaluated_from_helper_code(write, preamble):
    write("shared/types.h", "#pragma once\n#define TYPES {ge::DT_FLOAT16, ge::DT_FLOAT}\n")
    spec = get_only_spec(
        load_definitions(write("host/op_def.cpp", make_source(XY, preamble).encode()))
    )
    assert format_rows(spec.rows) == HALF_AND_FLOAT


@pytest.mark.parametrize(
    ("preamble", "body"),
    [
        ("V T = {H}; bool done = [] { T.push_back(F); return true; }();", "return T;"),
        ("V T = {H}; struct R { R() { T.push_back(F); } }; static R r;", "return T;"),
        ("V T = {H, F}; int hook = [] { Op op(Elsewhere()); return 0; }();", "return T;"),
        (
            "int Next() { static int n = 0; return n++; }",
            "V a = {H, F}; return {a[Next()], a[Next()]};",
        ),
        ("V T = {H}; V& Get() { return T; }", "auto& b = Get(); b = {H, F}; return T;"),
        ("", "V a = {H}; auto p = &a; p->push_back(F); return a;"),
        ("", "V a = {H}, b; V* p = &b; p = &a; p->push_back(F); return a;"),
        ("", "auto a = H, b = H; auto& c = false ? a : b; c = F; return {a, b};"),
        ("", "V a = {F, H}; auto& b = a.at(0); auto& c = a.back(); b = H; c = F; return a;"),
        ("namespace a { V T = {H}; } V U = {F};", "V T, U; return {a::T[0], ::U[0]};"),
        (
            "std::map<int, ge::DataType> M = {{1, H}, {1, F}, {0, F}};",
            "return {M[M.size() - 1], M[0]};",
        ),
        (
            "struct S { static constexpr auto k = F; ge::DataType a; };",
            "S s{H}; return {s.a, S::k};",
        ),
    ],
)
def test_aliasing_and_mutation_follow_cpp(op_def, preamble, body):
    names = (
        "#define H ge::DT_FLOAT16\n#define F ge::DT_FLOAT\n#define V std::vector<ge::DataType>\n"
    )
    code = f"{names}{preamble}\nV Make() {{ {body} }}\n#define TYPES Make()\n"
    assert (
        format_rows(
            get_only_spec(op_def('Input("x").DataType(TYPES); Output("y").Follow("x");', code)).rows
        )
        == HALF_AND_FLOAT
    )


def test_helpers_base_classes_and_whole_classes_from_macros(write):
    text = """
        template <typename Owner> void Add(Owner& owner, const std::string& name) {
            owner.Input(name.c_str()).DataType({ge::DT_FLOAT16, ge::DT_FLOAT});
        }
        class Base : public OpDef {
        public:
            explicit Base(const char* name);
        private:
            void Finish() { this->Output("y").Follow("x"); }
        };
        Base::Base(const char* name) : ops::OpDef(name) { Add(*this, "x"); this->Finish(); }
        #define DEFINE_OPDEF(N, A) class My##N : public Base { public: \\
            explicit My##N(const char* name) : Base(name) { Attr(#A).Bool(); } }; OP_ADD(My##N);
        DEFINE_OPDEF(Op, fast)
        OpAICoreConfig Late() { OpAICoreConfig config; return config; }
        REGISTER_OP_AICORE_CONFIG(MyOp, late, Late);
    """
    spec = get_only_spec(load_definitions(write("op_def.cpp", text)))
    assert (spec.name, spec.attrs[0].name, spec.targets[0].name) == ("MyOp", "fast", "late")
    assert format_rows(spec.rows) == HALF_AND_FLOAT


X = 'Input("x").DataType({ge::DT_FLOAT})'


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ('Input("x").DataType(ELSEWHERE);', 3, "ELSEWHERE is not defined in this file"),
        (f"{X};\nAddMore(*this);", 4, "AddMore is not defined in this file"),
        (f"{X}\n.Formt({{}});", 4, "unknown call 'Formt'; did you mean 'Format'?"),
        ('Input("x").DataType({ge::DT_FLAOT});', 3, "did you mean 'DT_FLOAT'?"),
        (
            f'{X};\nOutput("y").DataType({{ge::DT_INT8, ge::DT_INT8}});',
            4,
            "y has 2 dtypes, but x has 1",
        ),
        (f"{X}.DataTypeList({{ge::DT_INT8}});", 3, "both a column and a list of dtypes"),
        (f'{X};\nOutput("y");', 4, "y has no dtypes"),
        (f'{X};\nOutput("y").Follow("z");', 4, "y follows an unknown input 'z'"),
        ('Input("x").Follow("x");', 3, "x follows itself"),
        (
            f'{X};\n#ifdef BIG\nAICore().AddConfig("big");\n#endif',
            4,
            "'#ifdef BIG' depends on other files",
        ),
        (f'{X};\nauto port = Input("x");', 4, "cannot follow a copy"),
        (f'{X};\nAttr("k").Int("one");', 4, "must be int"),
        (f'{X};\nAttr("k");', 4, "has no 'type'"),
        (f"{X};\ngoto end;", 4, "does not evaluate 'goto'"),
        (f"{X};\nthrow 1;", 4, "throws an exception"),
        ("std::map<int, int, std::greater<int>> m = {{1, 2}};", 3, "a custom comparator"),
        (f"{X}\nInput(", 4, "expected ';'"),
        ("\nwhile (true) {}", 4, "more than 1,000,000 steps"),
        ("std::vector<int> v(1 << 30);", 3, "outside 0 to 4,096"),
        ("auto f = [&]() { f(); };\nf();", 3, "nested more than 64 deep"),
        ("int x = " + "(" * 5000 + "1" + ")" * 5000 + ";", 1, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_unsupported_code_is_reported_and_drops_the_op(op_def, body, line, message):
    reading = op_def(body)
    [problem] = reading.problems
    assert (reading.specs, problem.location.line, problem.warning) == ([], line, False)
    assert message in problem.message


@pytest.mark.parametrize(
    "preamble",
    [
        "#ifdef A\n#define TYPES {ge::DT_INT8}\n#else\n#define TYPES {ge::DT_BOOL}\n#endif\n",
        "#ifdef A\nauto TYPES = {ge::DT_INT8};\n#else\nauto TYPES = {ge::DT_BOOL};\n#endif\n",
        "namespace a { auto TYPES = {ge::DT_INT8}; } namespace b { auto TYPES = {ge::DT_BOOL}; }",
    ],
)
def test_ambiguous_definition_is_an_error(op_def, preamble):
    reading = op_def(XY, preamble)
    assert reading.specs == []
    assert "TYPES" in reading.errors[0].message


@pytest.mark.parametrize(
    ("preamble", "message"),
    [
        ("auto TYPES = {ge::DT_INT8}; int done = AddMore(TYPES);", "AddMore is not defined"),
        (
            "template <bool B> auto Of() { return {ge::DT_INT8}; }\n"
            "template <> auto Of<true>() { return {ge::DT_BOOL}; }\n#define TYPES Of<true>()\n",
            "which overload",
        ),
    ],
)
def test_code_that_could_modify_a_column_is_an_error(op_def, preamble, message):
    reading = op_def(XY, preamble)
    assert reading.specs == []
    assert message in reading.errors[0].message


@pytest.mark.parametrize(
    "statement",
    [
        "AICore().SetTiling(optiling::Tiling<false>);",
        "AICore().SetTiling(&Tiler<float, (2 > 1)>::Run).SetGenSimplifiedKey(Key<int>);",
        "this->SetInferShape(ge::Infer<std::vector<int>>).SetInferDataType(ge::Infer<1, 2>);",
        "SetInferShape(reinterpret_cast<int (*)(void*)>(Infer));",
        "AICore().SetTiling([](void* context) { do { new int; } while (0); return ~0; });",
        "AICore().SetTilingParse(Parse).SetCompileInfoCreator(Create<Info>);",
        'SetWorkspaceFlag(true); Input("x").NeedCompile(false).ReshapeType("NC");',
        'OpAICoreConfig c; c.AsyncFlag(true).HeavyOpFlag(true).RangeLimitValue("limited");',
    ],
)
def test_build_settings_do_not_affect_the_op(op_def, statement):
    assert get_only_spec(op_def(f"{X}; {statement}")) == get_only_spec(op_def(f"{X};"))


@pytest.mark.parametrize(
    "statement",
    [
        'Input("x").DataType(TYPES<int>);',
        'AICore().AddConfigs("a");',
        'Input("x").Rank(2);',
        "SetUp<true>(*this);",
        'AICore().SetTiling(\n#ifdef A\nf).AddConfig("a"\n#endif\n);',
    ],
)
def test_unknown_code_that_could_change_the_contract_is_an_error(op_def, statement):
    reading = op_def(f"{X}; {statement}")
    assert (reading.specs, len(reading.errors)) == ([], 1)


@pytest.mark.parametrize(
    ("defines", "targets"),
    [({"NEXT": "1", "CHIP": '"b"'}, ["b", "a"]), ({"NEXT": None}, ["a"])],
)
def test_defines_decide_a_conditional_target(write, defines, targets):
    body = f'{X};\n#ifdef NEXT\nAICore().AddConfig(CHIP);\n#endif\nAICore().AddConfig("a");'
    reading = DefinitionLoader(defines=defines)
    reading.read(str(write("op_def.cpp", make_source(body))))
    assert {target.name for target in get_only_spec(reading).targets} == set(targets)


def test_class_inside_unparsed_text_is_reported(write):
    write("op_def.cpp", make_source(X + ";", "stray ( = {"))
    write("other_def.cpp", "void f() {\n" + make_source(X + ";") + "}")
    assert {error.location.file for error in load_definitions(".").errors} == {
        "./op_def.cpp",
        "./other_def.cpp",
    }


def test_crlf_bom_and_gbk_are_read_and_utf16_is_reported(write, op_def):
    text = make_source(XY, "// 算子\n#define TYPES \\\n {ge::DT_FLOAT16, ge::DT_FLOAT}\n")
    for content in (text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("gbk")):
        assert (
            format_rows(get_only_spec(load_definitions(write("op_def.cpp", content))).rows)
            == HALF_AND_FLOAT
        )
    write("op_def.cpp", text.encode("utf-16"))
    assert "UTF-16" in str(load_definitions(".").problems[0])


HEADER = """
REG_OP(Op)
    .INPUT(x, TensorType({DT_FLOAT16, DT_FLOAT, DT_INT8}))
    .OUTPUT(y, TensorType({DT_FLOAT16, DT_FLOAT, DT_INT8}))
    .ATTR(to, Type, DT_BF16)
    .ATTR(eps, Float, 0.1)
    .ATTR(k, Int, 1)
    .OP_END_FACTORY_REG(Op)
"""
MATCHING_BODY = """Input("x").DataType({ge::DT_FLOAT16, ge::DT_FLOAT}).ValueDepend(OPTIONAL);
Output("y").ParamType(OPTIONAL).DataType({ge::DT_FLOAT16, ge::DT_FLOAT});
Attr("to").AttrType(OPTIONAL).Int(27);
Attr("eps").AttrType(OPTIONAL).Float(0.100000001f);
Attr("k").AttrType(OPTIONAL).Int();
OpAICoreConfig small;
small.Input("x").DataType({ge::DT_FLOAT16});
small.Output("y").ParamType(OPTIONAL).DataType({ge::DT_FLOAT16});
AICore().AddConfig("small", small).AddConfig("big");"""


@pytest.fixture
def write_op_directory(write):
    def write_op_directory(old="", new=""):
        write("op/op_graph/op_proto.h", HEADER)
        write("op/op_host/op_def.cpp", make_source(MATCHING_BODY.replace(old, new)))

    return write_op_directory


class TestDrift:
    def test_equivalent_definitions_have_no_difference(self, write_op_directory, cli):
        write_op_directory()
        assert cli("diff", ".")[:2] == (0, "no differences; 1 pair of definitions compared\n")

    @pytest.mark.parametrize(
        ("old", "new", "expected"),
        [
            ('Input("x")', 'Input("self")', ("port_renamed", "x", "x", "self", 2, 3)),
            (
                "{ge::DT_FLOAT16});\nsmall",
                "{ge::DT_BF16});\nsmall",
                ("dtypes", "x", [], ["bfloat16"], 2, 3),
            ),
            ("Int(27)", "Int(1)", ("attr_default", "to", "bfloat16", 1, 4, 5)),
            ('"k").AttrType(OPTIONAL)', '"k")', ("attr_required", "k", False, True, 6, 7)),
            ("Int();", "Bool();", ("attr_type", "k", "int", "bool", 6, 7)),
            ('Attr("k").AttrType(OPTIONAL).Int();', "", ("attr_missing", "k", "k", None, 6, 5)),
        ],
    )
    def test_difference_is_reported_with_both_lines(
        self, write_op_directory, cli, old, new, expected
    ):
        write_op_directory(old, new)
        [difference] = json.loads(cli("diff", ".", "--json")[1])["differences"]
        lines = [difference[side]["line"] for side in ("left_at", "right_at")]
        assert (*map(difference.get, ("kind", "item", "left", "right")), *lines) == expected

    def test_only_definitions_in_one_op_directory_are_paired(self, write_op_directory, write, cli):
        write_op_directory()
        write("experimental/op/op_host/op_def.cpp", make_source(X + ";"))
        summary = "1 pair of definitions compared; 1 with no header in their op directory"
        assert cli("diff", ".")[:2] == (0, f"no differences; {summary}\n")

    def test_unreadable_op_def_fails_the_diff(self, write_op_directory, cli):
        write_op_directory("Int(27)", "Int(DEFAULT)")
        status, _, err = cli("diff", ".")
        assert (status, err.startswith("./op/op_host/op_def.cpp:5: Op: DEFAULT")) == (1, True)


class TestExtends:
    FILES = "extends: [op_graph/op_proto.h, op_host/op_def.cpp]\n"

    @pytest.mark.parametrize(
        "files", [FILES, "extends: [op_host/op_def.cpp, op_graph/op_proto.h]\n"]
    )
    def test_header_and_op_def_are_merged(self, write_op_directory, write, files):
        write_op_directory()
        body = files + 'inputs: {x: "[N]"}\noutputs: {y: "[N]"}\ntargets: {small: {require: N < 9}}'
        op = opreg.load(write("op/op.yaml", make_op_yaml(body)))["Op"]
        assert [attr[1:4] for attr in op.spec.attrs] == [
            ("dtype", False, "bfloat16"),
            ("float", False, 0.1),
            ("int", False, 1),
        ]
        assert (op.spec.inputs[0].values, op.spec.outputs[0].kind) == (True, "optional")
        assert op.infer(T("float32", [9]), target="big") == T("float32", [9])
        with expect_call_error("must be float16 or float32"):
            op.infer(T("int8", [2]))
        with expect_call_error("no row has x float32"):
            op.infer(T("float32", [2]), target="small")
        with expect_call_error("N < 9"):
            op.infer(T("float16", [9]), target="small")

    def test_dtype_conflict_requires_an_override(self, write_op_directory, write):
        write_op_directory("ge::DT_FLOAT}", "ge::DT_BF16}")
        with expect_error(opreg.DefinitionError, "'x' has dtype", "to resolve the conflict"):
            opreg.load(
                write("op/op.yaml", make_op_yaml(self.FILES + "inputs: {x: T}\noutputs: {y: T}"))
            )
        body = self.FILES + "types: {T: float16}\ninputs: {x: T}\noutputs: {y: T}"
        reading = load_definitions(write("op/op.yaml", make_op_yaml(body)))
        assert format_rows(reading.specs[0].rows) == HALF_AND_FLOAT[:1]
        assert "leave out 1 inherited row: x bfloat16" in reading.problems[0].message

    def test_port_name_conflict_requires_an_override(self, write_op_directory, write):
        write_op_directory('Input("x")', 'Input("self")')
        with expect_error(opreg.DefinitionError, "list all the inputs here"):
            opreg.load(write("op/op.yaml", make_op_yaml(self.FILES)))
        spec = get_only_spec(
            load_definitions(write("op/op.yaml", make_op_yaml(self.FILES + "inputs: {x: }")))
        )
        assert format_rows(spec.rows) == HALF_AND_FLOAT
