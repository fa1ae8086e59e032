import json

import pytest

from support import make_op_yaml

OLD = """
types: {T: [float16, float32]}
inputs:
  x: T[*S]
  w: {type: "T[N]", optional: true}
attrs:
  axis: {type: int, default: -1, min: -4}
  mode: {type: str, default: sum, choices: [sum, max]}
outputs:
  y: T[*S]
targets: {small: {types: {T: [float16]}}, big: }
"""
HEADER = """
/**
 * @par Inputs:
 * @li x: One of float16, fp32, int64_t or input8.
 */
REG_OP(Op)
    .INPUT(x, TensorType({DT_FLOAT16, DT_FLOAT}))
    .OPTIONAL_INPUT(w, TensorType({DT_FLOAT16, DT_FLOAT}))
    .OUTPUT(y, TensorType({DT_FLOAT16, DT_FLOAT}))
    .ATTR(axis, Int, -1)
    .ATTR(mode, String, "sum")
    .OP_END_FACTORY_REG(Op)
"""


def run_diff(cli, *arguments):
    status, out, _ = cli("diff", *arguments, "--json")
    findings = json.loads(out)["differences"]
    assert status == bool(findings)
    return findings


def replace_text(text, old, new):
    assert old in text
    return text.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("  w: {", "  v: {", [("port_renamed", "w", True)]),
        ('"T[N]", optional: true', '"T[N]"', [("port_kind", "w", True)]),
        ("x: T[*S]", 'x: {type: "T[*S]", optional: true}', [("port_kind", "x", False)]),
        ("attrs:", "  b: {type: int8, optional: true}\nattrs:", [("port_missing", "b", False)]),
        ("attrs:", "  b: int8\nattrs:", [("port_missing", "b", True)]),
        ("  w:", "  b: {type: int8, optional: true}\n  w:", [("port_missing", "b", True)]),
        ("targets:", "  z: int8\ntargets:", [("port_missing", "z", True)]),
        ("outputs:", "  k: {type: int, default: 1}\noutputs:", [("attr_missing", "k", False)]),
        ("outputs:", "  k: int\noutputs:", [("attr_missing", "k", True)]),
        ("default: -1", "default: 0", [("attr_default", "axis", True)]),
        ("default: -1, ", "", [("attr_required", "axis", True)]),
        ("type: int,", "type: int | None,", [("attr_type", "axis", False)]),
        ("min: -4", "min: -2", [("attr_limits", "axis", True)]),
        ("[sum, max]", "[sum, max, min]", [("attr_limits", "mode", False)]),
        ("[sum, max]", "[max, sum]", []),
        ("float16, float32", "float16, float32, int8", [("dtypes", n, False) for n in "xwy"]),
        ("float16, float32", "float16", [("dtypes", name, True) for name in "xwy"]),
        (
            '"T[N]"',
            '"(float16 | float32)[N]"',
            [("combinations", name, False) for name in ("", "small", "big")],
        ),
        ("optional: true", "optional: true, valid: {min: 0}", [("other", "w", True)]),
        ("y: T[*S]", "y: T[*S, 1]", [("shape", "y", True)]),
        ("T: [float16]}", "T: [float32]}", [("combinations", "small", True)]),
        (", big: ", "", [("target_missing", "big", True)]),
        ("big: ", "big: , huge: ", [("target_missing", "huge", False)]),
        ("targets:", "require: [N > 1]\ntargets:", [("require", "", True)]),
        ("targets:", "effect: stateful\ntargets:", [("effect", "", True)]),
        ("targets:", "traits: [pure]\ntargets:", [("traits", "", True)]),
        ("targets:", "doc: Other words.\ntargets:", []),
    ],
)
def test_changes_between_versions(write, cli, old, new, expected):
    paths = (
        write("old.yaml", make_op_yaml(OLD)),
        write("new.yaml", make_op_yaml(replace_text(OLD, old, new))),
    )
    assert [(d["kind"], d["item"], d["breaking"]) for d in run_diff(cli, *paths)] == expected
    assert cli("diff", *paths, "--breaking")[0] == any(finding[2] for finding in expected)


def test_difference_names_the_item_line_on_both_sides(write, cli):
    header = write("op.h", replace_text(HEADER, '"sum"', '"max"'))
    assert cli("diff", header, write("op.yaml", make_op_yaml(OLD))) == (
        1,
        "op.h:10: Op: attr mode defaults to 'max', but to 'sum' in op.yaml:10\n"
        "1 difference in 1 op; 1 pair of definitions compared\n",
        "",
    )


def test_aspects_that_a_header_omits_are_not_compared(write, cli):
    assert run_diff(cli, write("op.h", HEADER), write("op.yaml", make_op_yaml(OLD))) == []


def test_attr_order_is_compared(write, cli):
    lines = HEADER.split("\n")
    lines[9], lines[10] = lines[10], lines[9]
    [finding] = run_diff(cli, write("a.h", HEADER), write("b.h", "\n".join(lines)))
    assert (finding["kind"], finding["left"], finding["right"]) == (
        "attr_order",
        ["axis", "mode"],
        ["mode", "axis"],
    )


def test_only_removing_an_op_is_breaking(write, cli):
    old, new = write("old.h", HEADER + HEADER.replace("(Op)", "(Gone)")), write("new.h", HEADER)
    assert "Gone: the op is missing from new.h (breaks callers)" in cli("diff", old, new)[1]
    assert cli("diff", new, old, "--breaking")[0] == 0
    assert cli("diff", old, new, "--op", "Op")[0] == 0


DECLARATIONS = """
dialect: acme
enums:
  Mode: {cases: {sum: 0, max: 1}}
types:
  Tile:
    parameters: {rows: int, columns: int}
interfaces:
  Sized:
    methods:
      size: {arguments: {axis: int}, returns: int}
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("max: 1", "max: 2", [("Mode", "the value of MAX is 1, but 2", 3, True)]),
        ("max: 1", "max: 1, min: 2", [("Mode", "case MIN is not here, but is", 3, False)]),
        (
            "  Mode:",
            "  Other: {cases: {a: 0}}\n  Mode:",
            [("Other", "enum Other is not", 2, False)],
        ),
        ("rows: int", "rows: float", [("Tile", "the type of rows is 'int', but 'float'", 6, True)]),
        (
            "  Tile:",
            "  Tile:\n    mnemonic: t",
            [("Tile", "the mnemonic is 'tile', but 't'", 5, True)],
        ),
        ("returns: int", "returns: bool", [("Sized", "the result of size is 'int'", 10, True)]),
        ("{axis: int}", "{at: int}", [("Sized", "the arguments of size", 10, True)]),
        ("enums:", "depends: [arith]\nenums:", [("acme", "the dependency on arith", 1, False)]),
        ("  Tile:", "  Tile:\n    doc: Words.", []),
    ],
)
def test_changes_between_dialect_declarations(write, cli, old, new, expected):
    paths = write("old.yaml", DECLARATIONS), write("new.yaml", replace_text(DECLARATIONS, old, new))
    findings = run_diff(cli, *paths)
    assert len(findings) == len(expected)
    for finding, (name, text, line, breaking) in zip(findings, expected, strict=True):
        assert (finding["op"], finding["left_at"]["line"], finding["breaking"]) == (
            name,
            line,
            breaking,
        )
        assert finding["message"].startswith(text)


def test_header_is_compared_with_an_installed_dialect(write, cli):
    gelu = "REG_OP(Gelu).INPUT(x, TensorType::FLOAT()).OUTPUT(out, TensorType::FLOAT())"
    [finding] = run_diff(cli, write("gelu.h", gelu + ".OP_END_FACTORY_REG(Gelu)"), "ge")
    assert (finding["kind"], finding["left"], finding["right"]) == ("port_renamed", "out", "y")
    assert "have no op or declaration of the same" in cli("diff", write("op.h", HEADER), "ge")[2]


@pytest.mark.parametrize(
    ("word", "suggestion"),
    [("float_8e4m3fn", "float8_e4m3fn"), ("flaot16", "float16"), ("DT_UNIT8", "uint8")],
)
def test_misspelled_dtype_in_a_doc_is_reported(write, cli, word, suggestion):
    [finding] = run_diff(cli, write("op.h", replace_text(HEADER, "fp32", word)))
    assert (finding["kind"], finding["left"], finding["right"]) == ("doc_dtype", word, suggestion)
    assert finding["left_at"] == {"file": "op.h", "line": 3}


def test_baseline_fails_only_on_new_differences(write, cli):
    write("ops/op.yaml", make_op_yaml(OLD))
    drifted = replace_text(HEADER, "-1", "0")
    write("ops/op.h", drifted)
    write("ops/bad.h", "REG_OP(Bad).INPUT(")
    baseline = ("diff", "ops", "--baseline", "drift.json")
    assert "make it with --accept" in cli(*baseline)[2]
    assert cli(*baseline, "--accept")[0] == 0
    write("ops/op.h", "// Moved down.\n" + drifted)
    assert cli(*baseline) == (0, "no differences; 1 pair of definitions compared; 2 accepted\n", "")
    write("ops/op.h", replace_text(HEADER, "-1", "1"))
    status, out, _ = cli(*baseline)
    assert status == 1
    assert "defaults to 1" in out
    assert "1 in the baseline no longer found" in out


@pytest.mark.parametrize("content", ["{", "[]", '{"accepted": 1}', "\xff"])
def test_invalid_baseline_is_neither_used_nor_overwritten(write, cli, content):
    arguments = ("diff", write("op.h", HEADER), "--baseline", write("mine.json", content))
    assert cli(*arguments)[2].startswith("mine.json")
    assert "will not replace it" in cli(*arguments, "--accept")[2]


def test_removing_a_default_output_dtype_is_breaking(write, cli):
    body = (
        "types: {T: floating, U: {dtypes: floating, default: T}}\ninputs: {x: T}\noutputs: {y: U}"
    )
    old = write("old.yaml", make_op_yaml(body))
    assert cli("diff", old, write("same.yaml", make_op_yaml(body.replace("T", "A"))))[0] == 0
    new = write("new.yaml", make_op_yaml(body.replace(", default: T", "")))
    assert "y has its default dtype from 'x', but nothing" in cli("diff", old, new, "--breaking")[1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("op.h", replace_text(HEADER, "fp32", "int48")),
        ("op.yaml", make_op_yaml("doc: Accumulates in int48.")),
        ("op.yaml", make_op_yaml("attrs: {a: {type: float, default: .nan, choices: [.nan, 1]}}")),
        ("op.yaml", make_op_yaml("attrs: {a: {type: named_attrs, default: {b: [.nan]}}}")),
        ("op.yaml", f"{DECLARATIONS}---\ndialect: other\nenums: {{Mode: {{cases: {{a: 5}}}}}}"),
    ],
)
def test_identical_files_have_no_differences(write, cli, name, text):
    assert run_diff(cli, write(f"old/{name}", text), write(f"new/{name}", text)) == []


def test_unknown_doc_dtype_is_reported_only_when_introduced(write, cli):
    clean, typo = write("a.h", HEADER), write("b.h", replace_text(HEADER, "fp32", "flaot16"))
    assert [d["left"] for d in run_diff(cli, clean, typo)] == ["flaot16"]
    assert run_diff(cli, typo, clean) == []
    assert [d["left"] for d in run_diff(cli, typo, write("op.yaml", make_op_yaml(OLD)))] == [
        "flaot16"
    ]
