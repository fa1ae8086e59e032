import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import opreg
from mlir import make_function_text, needs_mlir, run_mlir_opt
from opreg import ir
from opreg.model.dtypes import ALL_DTYPES
from opreg_codegen.mlir import tblgen
from support import ROOT, T, expect_call_error, expect_error, load_definitions

pytestmark = needs_mlir
INCLUDE = Path("/usr/lib/llvm-22/include")
TOY = Path(__file__).with_name("Toy.td")
HEAD = 'include "mlir/IR/OpBase.td"\ndef D : Dialect { let name = "d"; }\n'
SIGNED = {"int8", "int16", "int32", "int64", "int4", "int2"}


def get_upstream_path(name):
    return INCLUDE / "mlir" / name


def get_warnings(reading):
    return {problem.op: problem.message for problem in reading.problems}


@pytest.fixture(scope="module")
def toy():
    return load_definitions(TOY)


def test_dialect_declarations_are_read(toy):
    dialect = toy.dialects["toy"]
    assert (dialect.doc, dialect.properties) == ("Toys.", True)
    assert [item.name for item in dialect.depends] == ["arith"]
    rounding, hints = dialect.enums
    assert rounding[1:] == (
        *("Rounding", (("TO_NEAREST", 0, "nearest", ""), ("DOWN", 4, "down", ""))),
        *("round", "$value", False, "How to round."),
    )
    assert (hints.flags, [case.value for case in hints.cases]) == (True, [0, 1, 4])
    assert [(p.name, p.type, p.default) for p in dialect.types[0].parameters] == [
        ("shape_", "list[int]", None),
        ("element", "type", None),
        ("align", "int", 16),
    ]
    price, is_free = dialect.interfaces[0].methods
    assert price[:3] == ("get_price", (("given", "list[value]"), ("shop", "any")), "int | None")
    assert (price.default, bool(is_free.default)) == (None, True)


def test_ops_are_read(toy):
    add, loop, end = toy.specs
    assert add.doc == "Add two tensors.\n\nThe first line.\n\n  An indented one."
    assert add.location == (str(TOY), 50, 0)
    assert [(p.name, p.dtype, p.shape) for p in add.inputs + add.outputs] == [
        (name, "T", "[*S]") for name in ("lhs", "rhs", "result")
    ]
    assert (add.types[0].dtypes, add.inputs[0].doc) == (("bfloat16", "float32"), "The left.")
    assert add.attrs[0][:4] == ("rounding", "toy.Rounding", False, "down")
    assert [(op.traits, op.effect) for op in toy.specs] == [
        (("commutative",), None),
        (("isolated", "pure"), None),
        (("terminator",), "stateful"),
    ]
    assert (loop.interfaces, end.parents) == (("toy.Priced",), ("toy.loop",))


def test_unsupported_features_warn(toy):
    assert not toy.errors
    assert {k: v.removeprefix("not carried over: ") for k, v in get_warnings(toy).items()} == {
        "toy": "the dependency on memref; the C++ constant materializer",
        "Toy_MapAttr": "that map is '::mlir::AffineMap', which is read as str; "
        "the C++ parser and printer",
        "Toy_Priced": "the C++ code of isFree; the C++ types of getPrice",
        "add": "the C++ verifier and folder",
    }


def test_loaded_ops_check_their_calls():
    with pytest.warns(opreg.DefinitionWarning, match="not carried over"):
        toy = opreg.load(TOY)
    assert toy.add.infer(T("float32", ("N", 2)), T("float32", (3, 2))).rank == 2
    with expect_call_error("rhs is bfloat16"):
        toy.add.infer(T("float32", (2,)), T("bfloat16", (2,)))
    assert ir.to_text(ir.parse_attribute("!toy.box<[2, 3], f32>")) == "!toy.box<[2, 3], f32>"
    lines = ['"toy.loop"() ({', '"toy.end"() : () -> ()', "}) : () -> ()"]
    loop = ir.parse(make_function_text(*lines))["f"].block.nodes[0]
    with expect_error(opreg.UnsupportedError, "the function's body is C++"):
        toy.Priced(loop).is_free()


PORTS = {
    "AnyTensor": (ALL_DTYPES, "tensor", None),
    "AnyType": (ALL_DTYPES, "any", None),
    "Index": ({"int64"}, "index", "[]"),
    "F32": ({"float32"}, "scalar", "[]"),
    "SI8": ({"int8"}, "scalar", "[]"),
    "AnyI16": ({"int16", "uint16"}, "scalar", "[]"),
    "AnySignlessInteger": ({*SIGNED, "bool"}, "scalar", "[]"),
    "BoolLike": ({"bool"}, "any", None),
    "SignlessIntOfWidths<[8, 32]>": ({"int8", "int32"}, "scalar", "[]"),
    "TensorOf<[Complex<F32>, F8E4M3FN, F80]>": ({"complex64", "float8_e4m3fn"}, "tensor", None),
    "2DTensorOf<[UI8]>": ({"uint8"}, "tensor", "[_, _]"),
    "Non0RankedTensorOf<[F64]>": ({"float64"}, "tensor", "[_, *_]"),
    "AnyTypeOf<[AnyMemRef, I1Tensor]>": ({"bool"}, "tensor", None),
    "AllOfType<[TensorOf<[F16, F32]>, TensorOf<[F32, I8]>]>": ({"float32"}, "tensor", None),
}
INEXACT_PORTS = {
    "AnyMemRef": (ALL_DTYPES, "any", None),
    "StaticShapeTensorOf<[F16]>": ({"float16"}, "tensor", None),
    'Type<CPred<"isNice($_self)">, "nice">': (ALL_DTYPES, "any", None),
}
ATTRS = {
    "I32Attr": {"type": "int", "storage": "i32"},
    "IndexAttr": {"type": "int", "storage": "index"},
    "UnitAttr": {"type": "bool", "required": False, "default": False, "storage": "unit"},
    "OptionalAttr<StrAttr>": {"type": "str", "required": False},
    'DefaultValuedAttr<F32Attr, "1e-3f">': {"type": "float", "default": 1e-3, "storage": "f32"},
    'DefaultValuedAttr<I64Attr, "static_cast<int64_t>(-0x10)">': {"type": "int", "default": -16},
    'DefaultValuedStrAttr<StrAttr, "SAME">': {"type": "str", "default": "SAME"},
    'DefaultValuedAttr<DenseI64ArrayAttr, "{1, 2}">': {"type": "list[int]", "default": (1, 2)},
    'DefaultValuedOptionalAttr<BoolAttr, "true">': {"type": "bool", "default": True},
    "ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<9>]>": {"type": "int", "min": 1, "max": 9},
    "ConfinedAttr<I64Attr, [IntIsOneOf<[2, 4]>]>": {"type": "int", "choices": (2, 4)},
    "OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>": {
        "type": "int",
        "required": False,
        "min": 0,
    },
    'StringBasedAttr<CPred<[{::llvm::cast<::mlir::StringAttr>($_self).getValue() == "a" || '
    '::llvm::cast<::mlir::StringAttr>($_self).getValue() == "b"}]>, "">': {
        "type": "str",
        "choices": ("a", "b"),
    },
    "StrArrayAttr": {"type": "list[str]"},
    "AnyAttrOf<[I64Attr, StrAttr]>": {"type": "int | str"},
    "TypeAttrOf<FunctionType>": {"type": "function_type"},
    "FlatSymbolRefAttr": {"type": "symbol"},
    "ElementsAttr": {"type": "tensor"},
    "AnyAttr": {"type": "verbatim"},
    'DefaultValuedProp<I32Prop, "3">': {"type": "int", "default": 3, "storage": "i32"},
}


def read_arguments(write, constraints):
    ops = [
        f'def O{number} : Op<D, "o{number}"> {{ let arguments = (ins {constraint}:$x); }}\n'
        for number, constraint in enumerate(constraints)
    ]
    return load_definitions(write("d.td", HEAD + "".join(ops)))


@pytest.mark.parametrize("table", [PORTS, INEXACT_PORTS], ids=["exact", "inexact"])
def test_type_constraints(write, table):
    reading = read_arguments(write, table)
    for (constraint, (dtypes, *rest)), spec in zip(table.items(), reading.specs, strict=True):
        port = spec.inputs[0]
        assert (set(port.dtype), port.holds, port.shape) == (set(dtypes), *rest), constraint
    assert len(reading.problems) == (0 if table is PORTS else len(table))


def test_a_result_keeps_a_fixed_rank(write):
    results = "(outs 2DTensorOf<[F32]>:$fixed, Non0RankedTensorOf<[F32]>:$open)"
    reading = load_definitions(
        write("d.td", f'{HEAD}def O : Op<D, "o"> {{ let results = {results}; }}')
    )
    assert [port.shape for port in reading.specs[0].outputs] == ["[_, _]", None]
    assert get_warnings(reading) == {"o": "not carried over: the shape of open"}


def test_attr_constraints(write):
    reading = read_arguments(write, ATTRS)
    assert not reading.problems
    for (constraint, fields), spec in zip(ATTRS.items(), reading.specs, strict=True):
        expected = opreg.Attr("x", **{"required": "default" not in fields} | fields)
        assert spec.attrs == (expected,), constraint


@pytest.mark.parametrize(
    ("constraint", "loss"),
    [
        ('DefaultValuedAttr<I64Attr, "compute()">', "the default 'compute()' of x"),
        ('DefaultValuedAttr<I8Attr, "300">', "the default 300 of x"),
        ("ConfinedAttr<I64Attr, [IntPowerOf2]>", "the condition 'whose value is a power of two"),
        ("I64ElementsAttr", "that x is '64-bit signless integer elements attribute'"),
        ("AffineMapAttr", "that x is 'AffineMap attribute'"),
    ],
)
def test_attr_is_read_without_its_unsupported_parts(write, constraint, loss):
    reading = read_arguments(write, [constraint])
    assert reading.specs[0].attrs[0].default is None
    assert loss in get_warnings(reading)["o0"]


def test_shard_has_its_22_ops_and_agrees_with_the_built_in_dialect(cli):
    path = get_upstream_path("Dialect/Shard/IR/ShardOps.td")
    assert len(load_definitions(path).specs) == 22
    assert cli("diff", path, "shard")[:2] == (
        0,
        "no differences; 23 pairs of definitions compared\n",
    )


@pytest.mark.parametrize(
    ("file", "dialect"),
    [
        ("Dialect/Shard/IR/ShardBase.td", "shard"),
        ("Interfaces/ParallelCombiningOpInterface.td", "core"),
    ],
)
def test_declarations_agree_with_the_built_in_ones(write, cli, file, dialect):
    assert cli("diff", get_upstream_path(file), dialect)[0] == 0
    text = (
        get_upstream_path(file)
        .read_text()
        .replace('"Max", 2', '"Max", 20')
        .replace("getYieldingOps", "getOps")
    )
    assert cli("diff", write("changed.td", text), dialect)[0] == 1


@pytest.mark.parametrize(
    "file",
    [
        *("Arith/IR/ArithOps.td", "Tensor/IR/TensorOps.td", "SCF/IR/SCFOps.td", "GPU/IR/GPUOps.td"),
        *("Linalg/IR/LinalgStructuredOps.td", "Tosa/IR/TosaOps.td", "LLVMIR/ROCDLOps.td"),
    ],
)
def test_every_op_that_mlir_tblgen_finds_is_read(file):
    path = get_upstream_path(f"Dialect/{file}")
    command = ["mlir-tblgen-22", "-gen-op-decls", "-I", INCLUDE, path]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names = re.findall(r'getOperationName\(\) \{\s*return ::llvm::StringLiteral\("(.*)"\)', code)
    reading = load_definitions(path)
    assert not reading.errors
    assert {dict(s.aliases).get("mlir", s.qualified_name) for s in reading.specs} == set(names)


def test_an_upstream_dialect_parses_and_checks_what_mlir_prints():
    with pytest.warns(opreg.DefinitionWarning):
        opreg.load(get_upstream_path("Dialect/Math/IR/MathOps.td"))
    text = run_mlir_opt(
        """func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
          %y = math.powf %x, %x fastmath<nnan, ninf> : tensor<4xf32>
          return %y : tensor<4xf32> }"""
    )
    assert run_mlir_opt(ir.to_text(ir.parse(text))) == text
    with expect_error(opreg.DefinitionError, "math.powf", "int32"):
        ir.parse(text.replace("f32", "i32"))


def test_directory_search_deduplicates_included_ops():
    reading = load_definitions(get_upstream_path("Dialect/Shard/IR"))
    assert (len(reading.specs), reading.errors) == (22, [])
    assert len(set(reading.problems)) == len(reading.problems)


def test_a_fragment_is_read_through_the_file_that_includes_it(write, cli):
    write("Fragment.td", 'def O : Op<D, "o"> { let results = (outs); }')
    write("Whole.td", HEAD + 'include "Fragment.td"')
    status, _, err = cli("check", "Fragment.td")
    assert status == 1 and "read it through Whole.td" in err
    assert cli("check", ".")[:2] == (0, "1 valid op, 0 errors, 1 warning\n")


@pytest.mark.parametrize("name", ["Toy.json", "dump.json"])
def test_json_needs_no_tool(write, toy, monkeypatch, name):
    command = ["llvm-tblgen-22", "--dump-json", "-I", INCLUDE, TOY]
    write(name, subprocess.run(command, capture_output=True, check=True).stdout)
    monkeypatch.setenv("PATH", "")
    reading = load_definitions(".")
    assert reading.specs == toy.specs
    assert reading.dialects["toy"][:-1] == toy.dialects["toy"][:-1]


def test_crlf_and_bom_do_not_affect_the_result(write, toy):
    content = b"\xef\xbb\xbf" + TOY.read_bytes().replace(b"\n", b" \r\n") + "// 注".encode("gbk")
    reading = load_definitions(write("a folder/TOY.TD", content))
    assert reading.specs == toy.specs
    assert [spec.location.line for spec in reading.specs] == [50, 64, 70]


def test_include_directories(write, cli):
    write("other folder/d/Dialect.td", HEAD)
    text = 'include "d/Dialect.td"\ndef O : Op<D, "o">;\n'
    status, _, err = cli("check", write("ops.td", text))
    assert status == 1
    assert (
        "ops.td:1:9: cannot find the included file 'd/Dialect.td'; pass its directory with -I"
        in err
    )
    assert cli("check", "ops.td", "-I", "other folder")[0] == 0
    assert list(opreg.load("ops.td", include="other folder")) == ["o"]
    shutil.move("other folder", "include")
    assert cli("check", write("include/d/Ops.td", text))[0] == 0


def test_missing_tool_or_include_directory_reports_the_remedy(write, cli, monkeypatch):
    write("d.td", HEAD)
    Path("bin").mkdir()
    lone = shutil.copy(shutil.which("llvm-tblgen-22"), "bin/llvm-tblgen")
    monkeypatch.setenv("PATH", "")
    assert re.search("d.td: .*needs llvm-tblgen.*apt-get install llvm-22", cli("check", "d.td")[2])
    monkeypatch.setenv("OPREG_LLVM_TBLGEN", "nothing")
    assert "OPREG_LLVM_TBLGEN is 'nothing', which is not an executable" in cli("check", "d.td")[2]
    monkeypatch.setenv("OPREG_LLVM_TBLGEN", lone)
    assert re.search("'mlir/IR/OpBase.td'; .* -I, or .*libmlir-22-dev", cli("check", "d.td")[2])
    assert cli("check", "d.td", "-I", INCLUDE)[0] == 0


DUMP = {"!tablegen_json_version": 1, "TypeConstraint": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.td", HEAD + "def O : Op<D, 3 4>;", "d.td:3:"),
        ("d.td", HEAD + 'def O : Missing<"o">;', "read the file that includes this one"),
        ("d.td", "Raw\n|\n|\n" + HEAD, "2 lines are only '|'"),
        ("d.td", HEAD.encode("utf-16"), "save it as UTF-8"),
        ("d.td", 'include "mlir/IR/OpBase.td"\ndef I : TypeInterface<"I">;', "only ops have"),
        ("d.td", 'include "mlir/IR/OpBase.td"', "no op is defined here"),
        (
            "d.td",
            HEAD + 'def O : Op<D, "o"> { let arguments = (ins 3:$x); }',
            "d.td:3: o: cannot read",
        ),
        ("d.json", json.dumps(DUMP)[:-1], "d.json:1: bad JSON"),
        ("d.json", json.dumps(DUMP), "not the output of llvm-tblgen"),
        ("d.json", json.dumps({**DUMP, "!instanceof": {"Op": ["x"]}}), "not those of MLIR's ODS"),
    ],
)
def test_invalid_file_is_reported(write, cli, name, content, message):
    status, _, err = cli("check", write(name, content))
    assert status == 1 and message in err


def test_tblgen_timeout_is_reported(write, cli, monkeypatch):
    monkeypatch.setattr(tblgen, "MAX_TABLEGEN_SECONDS", 0.2)
    slow = "foreach a = 0...9999 in foreach b = 0...9999 in assert 1, a;"
    assert "did not end in 0.2 seconds" in cli("check", write("d.td", slow))[2]


def test_a_file_cannot_name_python_code(write):
    keys = "\"{reference: 'os:abort', infer: 'os:abort', extends: a.py}\""
    (spec,) = load_definitions(
        write("d.td", HEAD + f'def O : Op<D, "o"> {{ string opregKeys = {keys}; }}')
    ).specs
    assert (spec.reference, spec.infer) == (None, None)


def test_the_example_in_the_manual(write, cli):
    page = (ROOT / "docs/mlir.md").read_text("utf-8")
    write("Toy.td", re.findall(r'title="Toy.td"\n(.*?)```', page, re.DOTALL)[0])
    command, expected = re.findall(r"```text\n\$ opreg (.*?)\n(.*?)```", page, re.DOTALL)[0]
    _, out, err = cli(*command.split())
    assert (err + out).split() == expected.split()


def test_parent_uses_the_sanitized_op_name(write):
    outer = 'def D_OuterOp : Op<D, "mfma.16x16"> { let regions = (region AnyRegion:$body); }\n'
    inner = 'def D_InnerOp : Op<D, "inner", [HasParent<"OuterOp">]>;'
    specs = {
        spec.name: spec for spec in load_definitions(write("d.td", HEAD + outer + inner)).specs
    }
    assert specs["inner"].parents == ("d.mfma._16x16",) == (specs["mfma._16x16"].qualified_name,)
