"""The reader of TORCH_LIBRARY blocks. torch's own parser is the source of expected values."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import opreg
from opreg.extension import DefinitionLoader
from opreg.interop.torch.function_schema import SchemaError, parse_schema
from support import load_definitions, make_op_yaml

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools/compare_torch_schemas.py"))
SCHEMAS = [
    "a(Tensor! out, Tensor x, float eps) -> ()",
    "b.out(Tensor x, int dim=-1, *, Tensor(a!) out) -> Tensor(a!)",
    "c(Tensor(d! -> *) x, Tensor!? y, Tensor(b!)[] z, Tensor[](c!) w, Tensor[]? v) -> Tensor[]",
    "d(SymInt[2] k=3, int[]? s=None, float[] f=[0.5,-1e-3], str m='a,b)', bool? t=True) -> Tensor",
    "e(ScalarType t=long, ScalarType? u=None, ScalarType "
    "v=15, Scalar s=1) -> (Tensor y, Tensor? z)",
    "f(Tensor x, int? required, Device? device=None) -> (int, bool, float, str, int[])",
    "g(Tensor! x) -> (Tensor x, Tensor)",
    "h(Tensor x, ScalarType t=39) -> Tensor",
]


def read_source(write, text, **options):
    loader = DefinitionLoader(**options)
    loader.read(write("ops.cu", text))
    return loader


def make_library(*schemas):
    calls = "".join(f'  m.def("{schema}");\n' for schema in schemas)
    return f"TORCH_LIBRARY(acme, m) {{\n{calls}}}\n"


def test_schemas_agree_with_torch_and_round_trip_through_yaml(write, cli):
    loader = read_source(write, make_library(*SCHEMAS))
    assert not loader.problems
    assert TOOL["compare_checkout"](Path())
    assert [spec.name for spec in loader.specs] == ["a", "b.out", *"cdefgh"]
    assert cli("gen", "ops.cu", "--to", "yaml", "-o", "out")[0] == 0
    assert load_definitions("out").specs == loader.specs
    assert cli("diff", "ops.cu", "out")[0] == 0


def test_parser_agrees_with_torch_on_aten():
    schemas = [s for s in torch._C._jit_get_all_schemas()[::5] if "..." not in str(s)]
    for schema in (schema for schema in schemas if schema.name.startswith("aten::")):
        actual = parse_schema(str(schema))
        assert [(a.name, a.is_keyword_only, a.has_default) for a in actual.arguments] == [
            (a.name, a.kwarg_only, a.has_default_value()) for a in schema.arguments
        ]
        assert len(actual.returns) == len(schema.returns)


def test_macro_forms(write):
    text = r"""
    #define DEFINE_UNARY(name) ops.def(#name "(Tensor x) -> Tensor")
    #define COMMON "Tensor x, "
    TORCH_LIBRARY_EXPAND(CONCAT(TORCH_EXTENSION_NAME, _cache), ops) {
      DEFINE_UNARY(relu);
      // ops.def("commented(Tensor x) -> Tensor");
      ops.def("joined(" COMMON /* why */ "int n) -> Tensor", {at::Tag::pt2_compliant_tag})
         .def(TORCH_SELECTIVE_SCHEMA("other::chained(Tensor x) -> Tensor"));
      ops.impl("relu", torch::kCUDA, &relu);
    #if 0
      ops.def("disabled(Tensor x) -> Tensor");
    #elif defined(USE_ROCM)
      ops.def(torch::schema(R"(rocm(Tensor x) -> Tensor)", c10::AliasAnalysisKind::PURE_FUNCTION));
    #endif
    }
    STABLE_TORCH_LIBRARY_FRAGMENT(_C, m) { m.def("stable(Tensor x) -> Tensor"); }
    void add_ops(torch::Library& library) { library.def("acme::helper(Tensor x) -> Tensor"); }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("python_only", &f, "doc"); }
    """
    loader = read_source(write, text, defines={"TORCH_EXTENSION_NAME": "_C"})
    assert not loader.problems
    expected = "_C_cache.relu _C_cache.joined other.chained _C_cache.rocm _C.stable acme.helper"
    assert [spec.qualified_name for spec in loader.specs] == expected.split()
    names = [s.qualified_name for s in read_source(write, text, defines={"USE_ROCM": None}).specs]
    assert names[:4] == [
        *("torch_extension_cache.relu", "torch_extension_cache.joined"),
        *("other.chained", "_C.stable"),
    ]


@pytest.mark.parametrize(
    ("call", "line", "message"),
    [
        ('"a(Tensor x,"\n" Storage s) -> Tensor"', 3, "argument 's' has type Storage"),
        ('R"(a(Tensor x,\n\n int) -> ())"', 4, "expected the name of the int argument, found ')'"),
        ('"a(Tensor x) -> Dict(str, Tensor)"', 2, "return 0 has type Dict(str, Tensor)"),
        ('"a(Tensor x, Tensor x) -> Tensor"', 2, "'x' is declared twice"),
        ('"a(int n=0.5) -> Tensor"', 2, "bad default"),
        ('"a", &a', 2, "torch infers the schema from the C++ function"),
        ("get_schema()", 2, "must consist of string literals, found 'get_schema'"),
        ('"a(Tensor x"\n#ifdef B\n", int b"\n#endif\n") -> Tensor"', 3, "pass -D NAME"),
    ],
)
def test_bad_schema_is_reported_and_the_others_are_read(write, call, line, message):
    text = f'TORCH_LIBRARY(acme, m) {{\nm.def({call});\nm.def("b(Tensor x) -> Tensor");\n}}'
    loader = read_source(write, text)
    assert [spec.name for spec in loader.specs] == ["b"]
    ((location, actual, *_),) = loader.errors
    assert location.line == line
    assert message in actual


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("a(Tensor(v) x) -> Tensor(v)", "a view of 'x' in torch, and a copy here"),
        ("a(Tensor x, Generator? g=None) -> Tensor", "omitted, and always None"),
        ("a(Tensor?[] x) -> Tensor", "cannot hold None"),
        ("a(Tensor x) -> ()", "returns nothing and writes no tensor"),
    ],
)
def test_partly_represented_schema_gets_a_warning(write, schema, message):
    loader = read_source(write, make_library(schema))
    assert len(loader.specs) == 1
    assert [message in problem.message for problem in loader.problems] == [True]


@pytest.mark.parametrize(
    "text", ["a(" + "(" * 100, "a(int" + "[]" * 100, "a(int[] x=" + "[" * 100, "a" * 70_000]
)
def test_limits(text):
    with pytest.raises(SchemaError, match=r"more than 64 deep|longer than 65,536"):
        parse_schema(text)


OWN_DEFINITION = """
inputs: {x: 'float32[N]', total: 'float32[N]'}
attrs: {eps: {type: float, default: 1e-6}}
outputs: {total: , y: 'float32[N]'}
"""


@pytest.mark.parametrize(
    ("schema", "kinds"),
    [
        ("op(Tensor x, float eps=1e-6, Tensor! total) -> Tensor", []),
        ("op(Tensor x, Tensor total, float eps=1e-6) -> Tensor", ["port_missing"]),
        (
            "op(Tensor x, Tensor! total, float eps=1e-5) -> Tensor z",
            ["port_renamed", "attr_default"],
        ),
    ],
)
def test_diff_against_an_own_definition(write, cli, schema, kinds):
    paths = write("ops.yaml", make_op_yaml(OWN_DEFINITION)), write("ops.cpp", make_library(schema))
    differences = json.loads(cli("diff", *paths, "--json")[1])["differences"]
    assert [difference["kind"] for difference in differences] == kinds


def test_diff_finds_an_attr_that_moved_past_an_input(write, cli):
    old = write("old.cpp", make_library("a(Tensor x, int n, Tensor y) -> Tensor"))
    new = write("new.cpp", make_library("a(Tensor x, Tensor y, int n) -> Tensor"))
    status, output, _ = cli("diff", old, new)
    assert status == 1
    assert "the positional arguments are x, n, y, but x, y, n" in output


def test_extends_adds_types_and_names_an_unnamed_return(write):
    write("ops.cpp", make_library("Op(Tensor x, Tensor! total, float eps=1e-6) -> Tensor"))
    body = "extends: ops.cpp\ninputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}"
    spec = opreg.load(write("ops.yaml", make_op_yaml(body))).op.spec
    assert [(port.name, port.shape) for port in spec.outputs] == [("y", "[N]"), ("total", None)]
    assert (spec.refs, spec.attrs[0].default) == ({1: 1}, 1e-6)
