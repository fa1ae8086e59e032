import json

import jsonschema
import pytest
import yaml

import opreg
from opreg.define.schema import build_json_schema
from support import ROOT, define_op, expect_error, load_definitions, make_op_yaml

X = "inputs:\n  x: float32[*B, N]\n"

# The smallest body for each diagnostic, the line of the file that it names, and its message.
DIAGNOSTICS = [
    (
        "attrs:\n  a: {type: int, requird: true}",
        5,
        "unknown key 'requird'; did you mean 'required'?",
    ),
    ("input: {}", 4, "did you mean 'inputs'?"),
    ("inputs: [x]", 4, "inputs must be a mapping"),
    ("inputs:\n  x: {optional: no}", 5, "inputs.x.optional must be true or false, got 'no'"),
    ("inputs:\n  x: flaot16", 5, "unknown dtype 'flaot16'; did you mean 'float16'?"),
    ("inputs:\n  x: DT_BF16", 5, "did you mean 'bfloat16'?"),
    ("inputs:\n  x: float", 5, "write float32 or float64"),
    ("inputs:\n  x: T[N]", 5, "a type variable is declared under 'types'"),
    ("inputs:\n  x: []", 5, "the set of dtypes is empty"),
    ("inputs:\n  x: {formats: [NCWH]}", 5, "unknown format 'NCWH'; did you mean"),
    ("inputs:\n  x: {optional: true, dynamic: true}", 5, "both optional and dynamic"),
    ("inputs:\n  2x: any", 5, "'2x' cannot name"),
    ("inputs:\n  from: any\n  from_: any", 6, "'from' and 'from_' are both from_ in Python"),
    ("inputs:\n  x: any\n  x: int8", 6, "key 'x' is given twice, on lines 5 and 6"),
    ("inputs:\n  x: [N, 4]", 5, "in quotes"),
    ("inputs:\n  x: [N, M]", 5, "in quotes"),
    ("inputs:\n  x: [*B, N]", 5, "in quotes"),
    ("inputs:\n  x: {shape: [N, 4]}", 5, "in quotes"),
    ("inputs:\n  x: {type: any[N, 4]}", 5, "in quotes"),
    ("inputs: {x: any[N, 4]}", 4, "in quotes"),
    ("inputs:\n  x: any[*A, *B]", 5, "cannot tell where *A and *B meet"),
    ("inputs:\n  x: any[N, *N]", 5, "both as one dim (N) and as several (*N)"),
    ("inputs:\n  x: any[2 * N]", 5, "unknown name 'N'"),
    ("inputs:\n  x: any[N", 5, "cannot read '[N'"),
    (X + "outputs:\n  y: any[B]", 7, "write *B for all of its dims"),
    (X + "outputs:\n  y: any[*N]", 7, "'N' is int, where a list of integers is needed"),
    (X + "outputs:\n  y: any[N / 2]", 7, "'N / 2' is float, where an integer is needed"),
    (X + "outputs:\n  y: any[*x]", 7, "write x.shape"),
    (X + "outputs:\n  y: any[*x.values]", 7, "declare that input with 'values: true'"),
    (X + "outputs:\n  y: any[prdo(B)]", 7, "did you mean 'prod'?"),
    (X + "outputs:\n  y: {count: 2}", 7, "cannot have a count"),
    (X + "outputs:\n  x: any[N]", 7, "updates its input in place, but differs in shape"),
    (X + "require: [min(N, 2) > 1]", 6, "in quotes"),
    (X + "require:\n  - N > 0\n  - N", 8, "where a condition is needed"),
    (X + "require:\n  - x.dtype == 'flaot32'", 7, "did you mean 'float32'?"),
    (X + "require:\n  - N == 'a'", 7, "int and str are never equal"),
    (X + "require:\n  - __import__('os').system('x')", 7, "unknown function"),
    (X + "require:\n  - x.__class__ == 1", 7, "unknown property '__class__'"),
    (X + "require:\n  - '(lambda: 1) == 1'", 7, "is not allowed in a rule"),
    (X + "require:\n  - " + "-" * 100 + "N > 0", 7, "nested more than 64 deep"),
    (X + "require:\n  - " + "N + " * 600 + "N > 0", 7, "the limit is 2000"),
    (X + "let:\n  x: 1", 7, "x is already an input, attr or dim"),
    ("attrs:\n  a: flaot", 5, "unknown attr type 'flaot'; did you mean 'float'?"),
    ("attrs:\n  a: {default: 1}", 5, "attr 'a' has no 'type'"),
    ("attrs:\n  a:\n    type: int\n    default: 1.5", 7, "it must be int, got float 1.5"),
    ("attrs:\n  a: {type: int, default: 0, min: 1}", 5, "must be at least 1"),
    ("attrs:\n  a: {type: int, min: 2, max: 1}", 5, "no value between min 2 and max 1"),
    ("attrs:\n  a: {type: str, min: 2}", 5, "cannot have a min"),
    ("attrs:\n  a: {type: str, default: 1.0}", 5, "put it in quotes"),
    ("attrs:\n  a: {type: int, choices: [a]}", 5, "has a bad choice"),
    ("attrs:\n  a: {type: int, doc: one, two}", 5, "quote text that has a comma"),
    ("types:\n  int8: any", 5, "already a dtype"),
    ("types:\n  T: promote(A, B)", 5, "unknown plain type variable 'A'"),
    ("types:\n  T: {attr: a}", 5, "unknown attr 'a'"),
    (X + "rows:\n  - {x: int8}", 7, "a row has x as int8, but it must be float32"),
    (X + "rows:\n  - {y: int8}", 7, "unknown port 'y'"),
    (X + "targets:\n  chip:\n    types: {x: int8}", 8, "x cannot be int8"),
    (X + "targets:\n  chip:\n    require: [M > 1]", 8, "unknown name 'M'"),
    ("effect: collectve", 4, "'collective' or 'stateful'"),
    ("reference: kernels.add", 4, "must be 'module:function'"),
    ("doc: !!python/object/apply:os.system [x]", 4, "is not supported"),
    ("doc: note: this", 4, "quote text that contains ': '"),
    ("doc: " + "[" * 100_000, 4, "nested more than 64 deep"),
]


@pytest.mark.parametrize(
    ("body", "line", "message"), DIAGNOSTICS, ids=[f[2][:40] for f in DIAGNOSTICS]
)
def test_diagnostic_names_line_and_cause(write, body, line, message):
    with expect_error(opreg.DefinitionError, f"ops.yaml:{line}: ", message):
        opreg.load(write("ops.yaml", make_op_yaml(body)))


def test_all_errors_are_reported_and_valid_ops_are_kept(write):
    text = """
        dialect: test
        ops:
          Bad:
            inputs:
              x: flaot16
              y: {optinal: true}
            outputs:
              z: any[Q]
          Good: {}
          Worse: 3
    """
    loader = load_definitions(write("ops.yaml", text))
    assert [problem.location.line for problem in loader.problems] == [5, 6, 8, 10]
    assert [spec.name for spec in loader.specs] == ["Good"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no op is defined here"),
        (b"ops: {}", "the key 'dialect' is missing"),
        (b"- a", "a definition must be a mapping"),
        (b"version: 2\ndialect: a\nops: {A: }", "version must be 1, got 2"),
        (b"dialect: a\nops:\n\tA:", "indent with spaces, not tabs"),
        ("dialect: a\n# 加法\nops: {A: }".encode("gbk"), "ops.yaml:2: invalid"),
        (
            b"a0: &a0 [x]\n"
            + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "aliases expand to more than",
        ),
    ],
)
def test_invalid_file_is_reported(write, content, message):
    with expect_error(opreg.DefinitionError, message):
        opreg.load(write("ops.yaml", content))


def test_scalars_follow_yaml_1_2():
    spec = define_op("""
        attrs:
          small: {type: float, default: 1e-5}
          large: {type: float, default: 1.0e5}
          on: {type: str, default: no, choices: [no, on]}
          ten: {type: int, default: 010}
          text: {type: str, default: "1e-5"}
          null: {type: int | None, default: None}
    """).spec
    assert {attr.name: attr.default for attr in spec.attrs} == {
        "small": 1e-5,
        "large": 1e5,
        "on": "no",
        "ten": 10,
        "text": "1e-5",
        "null": None,
    }


def test_anchors_merges_and_named_sets(write):
    text = """
        dialect: test
        sets: {Narrow: [float16, bfloat16]}
        ops:
          A:
            inputs: &shared {x: Narrow | int8}
          B:
            inputs: {<<: *shared, y: Narrow}
    """
    ports = opreg.load(write("ops.yaml", text))["B"].spec.inputs
    assert [port[:2] for port in ports] == [
        ("x", ("float16", "bfloat16", "int8")),
        ("y", ("float16", "bfloat16")),
    ]


@pytest.mark.parametrize(
    "encode_file",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "  # 注释\n\n").encode(),
        lambda text: text.replace("float16", "FLOAT16").replace("*B, N", "* B,N").encode(),
    ],
)
def test_encoding_and_spacing_do_not_change_the_spec(write, encode_file):
    text = make_op_yaml("doc: 加法\ninputs:\n  x: float16[*B, N]\noutputs:\n  y: float16[*B, N//2]")
    (clean,) = load_definitions(write("clean.yaml", text)).specs
    write("a directory/ops.YML", encode_file(text))
    assert load_definitions("a directory").specs == [clean]


def test_json_schema_accepts_real_files_and_rejects_typos():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(build_json_schema())))
    for path in [ROOT / "examples/ops.yaml", *ROOT.glob("op_defs/opreg_ops/**/*.yaml")]:
        validator.validate(yaml.safe_load(path.read_bytes()))
    for body in ("attrs: {a: {requird: true}}", "inputs: {x: 3}", "effect: none"):
        assert not validator.is_valid(yaml.safe_load(make_op_yaml(body)))
