import pytest

from opreg import Attr, Port, Region, TypeVariable
from opreg.define.loader import DefinitionLoader
from support import load_definitions


@pytest.fixture
def read_block(write):
    """Return a function that reads one block, whose clauses start on line 2 after `preamble`."""

    def read_block(clauses, preamble=""):
        return load_definitions(
            write("op.h", f"{preamble}REG_OP(Op)\n{clauses}\n.OP_END_FACTORY_REG(Op)\n".encode())
        )

    return read_block


def test_all_clauses_are_read(read_block):
    reading = read_block("""
        .INPUT(x, "T") // a comment, with REG_OP(Inside)
        .OPTIONAL_INPUT(y, U) \\
        . DYNAMIC_INPUT (z, "L")
        .OUTPUT(x, "T") /* .OUTPUT(gone, T) */
        .OUTPUT(p, "P")
        .DYNAMIC_OUTPUT(o, "Tout")
        .ATTR(Tout, Int, DT_BF16)
        .REQUIRED_ATTR(x, ListListInt)
        .GRAPH(body)
        .DYNAMIC_GRAPH(cases)
        .DATATYPE(T, TensorType::FLOAT())
        .DATATYPE(U, ge::TensorType({ge::DT_INT8, DT_INT8,}))
        .DATATYPE(P, Promote({"T", "U"}))
        .DATATYPE(L, ListTensorType(TensorType::IndexNumberType()))
    """)
    assert reading.problems == []
    (spec,) = reading.specs
    assert spec.inputs == (
        Port("x", "T"),
        Port("y", "U", kind="optional"),
        Port("z", "L", kind="dynamic"),
    )
    assert spec.outputs == (Port("x", "T"), Port("p", "P"), Port("o", "Tout", kind="dynamic"))
    assert spec.attrs == (Attr("Tout", "int", False, 27), Attr("x", "list[list[int]]"))
    assert spec.regions == (Region("body"), Region("cases", "dynamic"))
    assert spec.types == (
        TypeVariable("L", ("int32", "int64"), per_tensor=True),
        TypeVariable("P", promotes=("T", "U")),
        TypeVariable("T", ("float16", "bfloat16", "float32")),
        TypeVariable("Tout", attr="Tout"),
        TypeVariable("U", ("int8",)),
    )


@pytest.mark.parametrize(
    ("source_text", "dtypes", "warning"),
    [
        ("TensorType({DT_FLOAT32})", "float32", "DT_FLOAT32 is not a GE dtype; read as float32"),
        ("TensorType({DT_FP8_E4M3FN, DT_Int32})", "int32 float8_e4m3fn", "read as float8_e4m3fn"),
        ("TensorType({IndexNumberType, DT_BOOL})", "int32 int64 bool", "not valid C++"),
        ("TensorType(DT_INT8, DT_INT16)", "int8 int16", "not valid C++"),
        ("TensorType({DT_INT8 DT_INT16\uff0cDT_BOOL)", "int8 int16 bool", "not valid C++"),
        ("TensorType:INDEXNUMBERTYPE()", "int32 int64", "read as IndexNumberType"),
        ("DT_BOOL", "bool", "not valid C++"),
        ("TensorType({DT_INT8, DT_IN16})", "int8", "DT_IN16 is left out; did you mean 'DT_INT16'?"),
        ("TensorType({DT_INT8, DT_FLOAT8_E4M3})", "int8", "DT_FLOAT8_E4M3 is left out"),
        ("TensorType({DT_INT8, FLOAT})", "int8", "FLOAT is left out"),
        ("TensorType(MINE)", "int8 bool", "MINE is read as this file's #define gives it"),
    ],
)
def test_malformed_port_type_warns_with_its_line(read_block, source_text, dtypes, warning):
    reading = read_block(f".INPUT(x, {source_text})", "#define MINE \\\n {DT_INT8, DT_BOOL}\n")
    assert reading.specs[0].inputs[0].dtype == tuple(dtypes.split())
    assert all(
        str(problem).startswith("op.h:4: warning: Op: INPUT x: ") for problem in reading.problems
    )
    assert any(warning in problem.message for problem in reading.problems)


@pytest.mark.parametrize(
    ("source_text", "attr_type", "default"),
    [
        ("Int, -0x10", "int", -16),
        ("Int, 010", "int", 8),
        ("Int, 7 - 2 - 1", "int", 4),
        ("Float, 1 - 0.25", "float", 0.75),
        ("Int, -7 / 2", "int", -3),
        ("Int, static_cast<int64_t>(ge::DT_INT64)", "int", 9),
        ("Int, (int64_t)1LL << 4", "int", 16),
        ("Float, 1e-5f", "float", 1e-5),
        ("Float, 2", "float", 2.0),
        ("Bool, 0", "bool", False),
        ('String, "a,)" "\\t中"', "str", "a,)\t中"),
        ('AscendString, ""', "str", ""),
        ("Type, ge::DataType::DT_DOUBLE", "dtype", "float64"),
        ("Tensor, Tensor()", "tensor", None),
        ("Bytes, {1, 255}", "bytes", b"\x01\xff"),
        ("NamedAttrs, NamedAttrs()", "named_attrs", {}),
        ("ListInt, ge::UNKNOWN_RANK", "list[int]", (-2,)),
        ("ListInt, std::vector<int64_t>{1, 2}", "list[int]", (1, 2)),
        ("ListFloat, {1.f / 4, 1}", "list[float]", (0.25, 1.0)),
        ("ListBool, {true, false}", "list[bool]", (True, False)),
        ('ListString, {"a", "b"}', "list[str]", ("a", "b")),
        ("ListAscendString, {}", "list[str]", ()),
        ("ListType, {DT_FLOAT}", "list[dtype]", ("float32",)),
        ("ListTensor, {}", "list[tensor]", ()),
        ("ListNamedAttrs, {}", "list[named_attrs]", ()),
        ("ListListInt, {{}, {1}}", "list[list[int]]", ((), (1,))),
    ],
)
def test_attr_type_and_default(read_block, source_text, attr_type, default):
    reading = read_block(f".ATTR(a, {source_text})")
    assert reading.problems == []
    assert reading.specs[0].attrs == (Attr("a", attr_type, False, default),)


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        (".OPTIONAL_OUTPUT(y, T)", "op.h:2: Op: unknown clause 'OPTIONAL_OUTPUT'"),
        (
            ".INPUT(x, TensorType({DT_FLAOT16}))",
            "op.h:2: Op: INPUT x: unknown dtype DT_FLAOT16, and no other dtype is listed; "
            "did you mean 'DT_FLOAT16'?",
        ),
        (".OUTPUT(y, TensorType::RealNumbrType())", "OUTPUT y: unknown dtype RealNumbrType"),
        (".INPUT(x, T).DATATYPE(T, TensorType({DT_IN16}))", "DATATYPE T: unknown dtype DT_IN16"),
        (".INPUT(x)", "op.h:2: Op: INPUT takes a name, a comma and a type"),
        (".INPUT(x, TensorType(DT_INT8)", "op.h:2: Op: the '(' after INPUT is never closed"),
        ("INPUT(x, DT_INT8)", "op.h:2: Op: expected '.' and a clause"),
        (".GRAPH(a)\n.GRAPH(a)", "op.h:3: Op: regions: 'a' is declared twice, on lines 2 and 3"),
        (".ATTR(a, Integer, 1)", "unknown type 'Integer'"),
        (".ATTR(a, Int, kLimit)", "kLimit is not defined in this file"),
        (".ATTR(a, Int, 1 / 0)", "cannot evaluate the default '1/0'"),
        (".ATTR(a, Int, 1.5)", "must be int"),
        (".OP_END_FACTORY_REG(Other)", "the block ends with OP_END_FACTORY_REG(Other)"),
        ("#ifdef X\n.GRAPH(a)\n#endif", "op.h:2: Op: '#ifdef X' inside the block depends on other"),
    ],
)
def test_invalid_block_is_reported_and_the_next_is_read(write, clauses, message):
    text = f"REG_OP(Op)\n{clauses}\n.OP_END_FACTORY_REG(Op)\nREG_OP(Next).OP_END_FACTORY_REG(Next)"
    reading = load_definitions(write("op.h", text.encode()))
    assert message in str(reading.errors[0])
    assert [spec.name for spec in reading.specs] == ["Next"]


def test_conditional_directives_select_blocks(write):
    def make_block(name):
        return f"REG_OP({name}).OP_END_FACTORY_REG({name})"

    lines = ["#if 0", make_block("A"), "#else", make_block("B"), "#endif"]
    lines += ["#ifndef ONCE", "#define ONCE", make_block("C"), "#endif"] * 2
    lines += [
        f'auto text = "{make_block("D")}";',
        f"#define MAKE {make_block('E')}",
        "#ifdef OTHERS",
        make_block("F"),
    ]
    reading = load_definitions(write("op.h", "\n".join(lines)))
    assert [spec.name for spec in reading.specs] == ["B", "C", "F"]
    assert [problem.message for problem in reading.problems] == [
        "REG_OP inside the macro MAKE is not read"
    ]


@pytest.mark.parametrize(("replacement", "dtype"), [("1", "int64"), (None, "int32")])
def test_defines_decide_a_condition_inside_a_block(write, replacement, dtype):
    lines = ["REG_OP(Op)", "#ifdef WIDE", ".INPUT(x, TensorType({DT_INT64}))", "#else"]
    lines += [".INPUT(x, TensorType({DT_INT32}))", "#endif", ".OP_END_FACTORY_REG(Op)"]
    reading = DefinitionLoader(defines={"WIDE": replacement})
    reading.read(str(write("op.h", "\n".join(lines))))
    assert reading.specs[0].inputs[0].dtype == (dtype,)


def test_macro_expansion_is_limited(read_block):
    macros = "".join(f"#define M{n} M{n + 1}, M{n + 1}\n" for n in range(40))
    assert "too large" in read_block(".INPUT(x, M0)", macros).errors[0].message


def test_docs_are_parsed_from_the_comment(read_block):
    comment = """/**
        * @brief Adds. \\n
        * @par Inputs:
        * Two inputs, including:
        * @li x: The first,
        *   in two lines.
        * @par Attributes:
        * x: An attr.
        * @attention Constraints:
        * @li Be careful.
        */
    """
    (spec,) = read_block(".INPUT(x, TensorType::ALL()).ATTR(x, Int, 0)", comment).specs
    assert spec.doc == "Adds.\n\nConstraints:\n- Be careful."
    assert (spec.inputs[0].doc, spec.attrs[0].doc) == ("The first, in two lines.", "An attr.")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace(")\n", ") /* 输入 */\n\n").encode("gbk"),
        lambda text: text.replace(" ", "\t").encode(),
        lambda text: text.replace(", ", ",\u3000").encode(),
    ],
)
def test_encoding_and_whitespace_do_not_affect_the_op(write, encode):
    text = "REG_OP(Op) \\\n .INPUT(x, TensorType({DT_INT8, DT_BOOL}))\n .OP_END_FACTORY_REG(Op)\n"
    reading = load_definitions(write("resaved.h", encode(text)))
    assert (reading.specs, reading.problems) == (load_definitions(write("clean.h", text)).specs, [])
