import json
import math

import pytest

import opreg
from support import load_definitions, make_op_yaml

POOL = """\
#ifndef ACME_POOL_H_
#define ACME_POOL_H_
#include <tvm/relax/expr.h>
namespace acme {
/*!
 * \\brief Pooling, \u6c60\u5316.
 *
 * It has two dims.
 */
struct MaxPool2DAttrs : public tvm::AttrsNode {
  ffi::Array<int64_t> window;
  tvm::ffi::Optional<ffi::Array<IntImm>> strides;
  /*! \\brief Rounds up. */
  bool ceil_mode = true;

  bool IsGlobal() const { return window.size() < 1; }
  static void RegisterReflection() {
    namespace refl = tvm::ffi::reflection;
    refl::ObjectDef<MaxPool2DAttrs>()
        .def_ro("size", &MaxPool2DAttrs::window, "Height, " "then \\"width\\".")
        .def_rw("strides", &MaxPool2DAttrs::strides, refl::DefaultValue(std::nullopt))
        .def_ro("ceil_mode", &MaxPool2DAttrs::ceil_mode, refl::DefaultValue(0));
  }
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("acme.attrs.Pool", MaxPool2DAttrs, AttrsNode);
};
}
#endif
"""


def make_struct(members, fields, name="OpAttrs", base="AttrsNode"):
    """A struct whose members start on line 2."""
    return (
        f"struct {name} : public {base} {{\n{members}\n"
        f"static void RegisterReflection() {{ refl::ObjectDef<{name}>(){fields}; }}\n"
        f'TVM_FFI_DECLARE_OBJECT_INFO("test.attrs.{name}", {name}, {base});\n}};\n'
    )


def read_field(write, cpp_type, default=None):
    extra = f", refl::DefaultValue({default})" if default else ""
    text = make_struct(f"{cpp_type} a;", f'.def_ro("a", &OpAttrs::a{extra})')
    reading = load_definitions(write("op.h", text))
    return reading.specs[0].attrs[0], [problem.message for problem in reading.problems]


@pytest.mark.parametrize(
    "encode", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"]
)
def test_struct_name_docs_and_fields_are_read(write, cli, encode):
    status, out, err = cli("show", write("pool.h", encode(POOL).encode()), "--json")
    (op,) = json.loads(out)["ops"]
    assert (status, err, op["dialect"], op["name"], op["line"]) == (0, "", "acme", "max_pool2d", 10)
    assert op["doc"] == "Pooling, \u6c60\u5316.\n\nIt has two dims."
    assert op["aliases"] == {"tvm": "acme.attrs.Pool"}
    keys = ("name", "type", "required", "default", "doc")
    assert [[attr[key] for key in keys] for attr in op["attrs"]] == [
        ["size", "list[int]", True, None, 'Height, then "width".'],
        ["strides", "list[int] | None", False, None, ""],
        ["ceil_mode", "bool", False, False, "Rounds up."],
    ]


@pytest.mark.parametrize(
    ("cpp_type", "default", "attr_type", "value"),
    [
        ("int", "-(1 << 4)", "int", -16),
        ("unsigned int", "0x10u", "int", 16),
        ("int64_t", "std::numeric_limits<int64_t>::max()", "int", 2**63 - 1),
        ("double", "-std::numeric_limits<double>::infinity()", "float", -math.inf),
        ("double", "1.f / 4", "float", 0.25),
        ("float", "1", "float", 1.0),
        ("Bool", "Bool(true)", "bool", True),
        ("IntImm", "IntImm(DataType::Int(64), 3)", "int", 3),
        ("std::string", '"a" "\\t"', "str", "a\t"),
        ("DLDataType", "(DLDataType{kDLBfloat, 16, 1})", "dtype", "bfloat16"),
        ("DLDataType", 'ffi::StringToDLDataType("float8_e4m3fn")', "dtype", "float8_e4m3fn"),
        ("DataType", "DataType::UInt(8)", "dtype", "uint8"),
        ("DataType", "DataType::Bool()", "dtype", "bool"),
        ("DataType", "DataType::Void()", "dtype", None),
        ("DataType", "NullValue<DataType>()", "dtype", None),
        ("Array<IndexExpr>", "Array<IndexExpr>({1, 0.5f,})", "list[int | float]", (1, 0.5)),
        ("Array<Array<Integer>>", "Array<Array<Integer>>{{1}, {}}", "list[list[int]]", ((1,), ())),
        ("ffi::Variant<int, ffi::Shape>", "ffi::Shape({2})", "int | list[int]", (2,)),
        ("ffi::Optional<PrimExpr>", "nullptr", "bool | int | float | None", None),
        ("Map<String, ObjectRef>", "Map<String, ObjectRef>()", "named_attrs", {}),
        ("ffi::ObjectRef", None, "object", None),
        ("tir::IndexMap", None, "index_map", None),
    ],
)
def test_types_and_defaults(write, cpp_type, default, attr_type, value):
    attr, problems = read_field(write, cpp_type, default)
    assert (attr.type, attr.required, problems) == (attr_type, default is None, [])
    assert attr.default == value and (value == {} or type(attr.default) is type(value))


@pytest.mark.parametrize(
    ("cpp_type", "default", "message"),
    [
        ("Array<VDevice>", None, "opreg has no type for VDevice; read as object"),
        ("int", "kElsewhere", "kElsewhere is not defined in this file"),
        ("int", '"one"', "must be int, got str"),
        ("Array<int>", "Array<int>(2, 0)", "cannot evaluate"),
        ("DataType", "DataType::Float(16, 4)", "16 bits and 4 lanes"),
        ("int", "std::numeric_limits<int>::digits()", "cannot evaluate"),
    ],
)
def test_unsupported_type_or_default_warns(write, cpp_type, default, message):
    attr, (problem,) = read_field(write, cpp_type, default)
    assert (attr.required, attr.default, message in problem) == (True, None, True)


def test_older_reflection_macros_are_read(write):
    text = """
        struct Shared { int low, high; };
        struct ClipAttrs : public tvm::AttrsNode<ClipAttrs>, public Shared {
          TVM_DECLARE_ATTRS(ClipAttrs, "relay.attrs.ClipAttrs") {
            TVM_ATTR_FIELD(low).set_default(1).set_lower_bound(0).describe("Least.");
            TVM_ATTR_FIELD(high).set_upper_bound(9);
          }
        };
        class TopKAttrs final : public AttrsNodeReflAdapter<TopKAttrs> {
         public:
          int k{3};  //!< How many.
          static void RegisterReflection();
          static constexpr const char* _type_key = "relax.attrs.TopKAttrs";
          TVM_FFI_DECLARE_FINAL_OBJECT_INFO(TopKAttrs, BaseAttrsNode);
        };
        inline void TopKAttrs::RegisterReflection() {
          auto def = refl::ObjectDef<acme::TopKAttrs>();
          def.def_ro("k", &TopKAttrs::k);
        }
    """
    reading = load_definitions(write("old.h", text))
    assert not reading.problems
    assert {spec.qualified_name: spec.attrs for spec in reading.specs} == {
        "relay.clip": (
            opreg.Attr("low", "int", False, 1, min=0, doc="Least."),
            opreg.Attr("high", "int", max=9),
        ),
        "relax.top_k": (opreg.Attr("k", "int", doc="How many."),),
    }


def test_fields_are_inherited_from_an_included_base(write):
    write("ops/base.h", make_struct("int a;", '.def_ro("a", &BaseAttrs::a)', "BaseAttrs"))
    derived = make_struct("bool b;", '.def_ro("b", &OpAttrs::b)', base="BaseAttrs")
    write("ops/op.h", f'#include "base.h"\n{derived}')
    write("ops/other.h", "struct Plain : public Object { int x; };")
    reading = load_definitions("ops")
    assert not reading.problems
    actual = [(spec.name, [attr.name for attr in spec.attrs]) for spec in reading.specs]
    assert actual == [("base", ["a"]), ("op", ["a", "b"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_struct("int a;", ""), "op.h:2: warning: op: member a is left out"),
        (make_struct("int a;", '.def_ro("a", &OpAttrs::b)'), "op.h:3: op: OpAttrs has no member b"),
        (
            make_struct("int a;", ".def_ro(kName, &OpAttrs::a)"),
            'op.h:3: op: expected def_ro("name"',
        ),
        (
            make_struct("int a;", '.def_ro("a", &OpAttrs::a)' * 2),
            "op: attrs: 'a' is declared twice",
        ),
        (
            make_struct("int a;", '.def_ro("a", &OpAttrs::a, Odd(1))'),
            "warning: op: field a: Odd is not",
        ),
        (make_struct("#ifdef X\nint a;\n#endif", ""), "op.h:2: op: '#ifdef X' inside the struct"),
        ("struct OpAttrs : AttrsNode { int a; };", "op.h:1: warning: op: its reflection is in"),
        ("struct OpAttrs : AttrsNode { int a; };", "OpAttrs declares no type key"),
    ],
)
def test_error_has_a_line_and_other_structs_are_read(write, text, message):
    reading = load_definitions(write("op.h", text + "\n" + make_struct("", "", "GoodAttrs")))
    assert any(message in str(problem) for problem in reading.problems), reading.problems
    assert reading.specs[-1].name == "good"
    assert len(reading.specs) == (1 if reading.errors else 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POOL.replace("};", "").encode(), "op.h:4: this '{' is never closed"),
        (POOL.replace("size()", "size(").encode(), "op.h:16: this '(' is never closed"),
        (POOL.replace("size()", "size)").encode(), "op.h:16: this ')' closes nothing"),
        (POOL.encode("utf-16"), "op.h: the file is UTF-16"),
        (make_struct("int a = " + "(" * 99 + ")" * 99, "").encode(), "op.h:2: brackets are nested"),
        (
            make_struct("Array<" * 999 + ">" * 999 + "a;", '.def_ro("a", &X::a)').encode(),
            "templates",
        ),
    ],
    ids=["brace", "parenthesis", "stray", "utf-16", "brackets", "templates"],
)
def test_malformed_file_is_reported(write, cli, content, message):
    status, out, err = cli("check", write("op.h", content))
    assert (status, message in out + err) == (1, True), out + err


class TestDiff:
    def run_diff(self, cli, *paths):
        actual = json.loads(cli("diff", *paths, "--json")[1])["differences"]
        return [
            (difference["kind"], difference["item"], difference["left"], difference["right"])
            for difference in actual
        ]

    def test_diff_compares_only_attrs(self, write, cli):
        body = """
            inputs: {x: int8}
            attrs:
              ceil_mode: {type: bool, default: true}
              size: {type: "list[int]", default: [2], min: 1}
              strides: list[int]
              extra: int
        """
        write("pool.h", POOL)
        expected = [
            ("attr_missing", "extra", None, "extra"),
            ("attr_type", "strides", "list[int] | None", "list[int]"),
            ("attr_default", "ceil_mode", False, True),
        ]
        write("named.yaml", make_op_yaml(body, "MaxPool2D"))
        write("aliased.yaml", make_op_yaml(body + "    aliases: {tvm: acme.attrs.Pool}", "Other"))
        for path in ("named.yaml", "aliased.yaml"):
            assert self.run_diff(cli, "pool.h", path) == expected

    def test_ops_that_share_a_struct_are_compared_separately(self, write, cli):
        write("op.h", make_struct("int a;", '.def_ro("a", &OpAttrs::a)'))
        ops = {"sum": "int", "mean": "float"}
        lines = [
            f"  {n}: {{aliases: {{tvm: test.attrs.OpAttrs}}, attrs: {{a: {t}}}}}"
            for n, t in ops.items()
        ]
        for name in ("ops.yaml", "same.yaml"):
            write(name, "\n".join(["dialect: test", "ops:", *lines]))
        assert self.run_diff(cli, "op.h", "ops.yaml") == [("attr_type", "a", "int", "float")]
        assert self.run_diff(cli, "same.yaml", "ops.yaml") == []
