import os
import sys

import numpy as np
import pytest

import opreg
from opreg_ops import ge
from support import ROOT, T, expect_call_error, expect_error, load_definitions, make_op_yaml

HEADER = """
    REG_OP(Op)
        .INPUT(x, TensorType({DT_FLOAT, DT_FLOAT16}))
        .OUTPUT(y, TensorType({DT_FLOAT, DT_FLOAT16}))
        .ATTR(k, Int, 1)
        .OP_END_FACTORY_REG(Op)
"""
WITH_REFERENCE = make_op_yaml("outputs: {y: 'int64[]'}\nreference: kernels:run")


def test_lookup_by_index_attribute_and_registry_gives_one_function():
    acme = opreg.load(ROOT / "examples/ops.yaml")
    assert acme["SwiGlu"] is acme.swi_glu is opreg.get("acme.SwiGlu") is acme["acme.SwiGlu"]
    assert list(acme) == ["SwiGlu", "RowScale"]
    assert issubclass(acme.SwiGlu, opreg.Node)
    assert not hasattr(acme, "swi_gl")


def test_misspelled_name_gets_a_suggestion():
    acme = opreg.load(ROOT / "examples/ops.yaml")
    with expect_error(opreg.DefinitionError, "did you mean 'SwiGlu'?"):
        acme["SwiGul"]
    for name in ("ge.AddRmsNrom", "AddRmsNorm"):
        with expect_error(opreg.DefinitionError, "did you mean 'ge.AddRmsNorm'?"):
            opreg.get(name)


def test_reference_is_imported_lazily_relative_to_its_definition(write):
    for directory, value in (("one", 1), ("two", 2)):
        write(f"{directory}/ops.yaml", WITH_REFERENCE)
        write(
            f"{directory}/kernels.py",
            f"open('{directory}.ran', 'w').close()\nrun = lambda: {value}",
        )
    one, two = opreg.load("one")["Op"], opreg.load("two")["Op"]
    assert not os.path.exists("one.ran")
    os.chdir("two")
    assert (one(), two()) == (1, 2)
    assert "kernels" not in sys.modules


def test_missing_reference_function_reports_its_definition(write):
    write("kernels.py", "def runs(): ...")
    with expect_error(opreg.DefinitionError, "ops.yaml:3: Op: cannot load", "did you mean 'runs'?"):
        opreg.load(write("ops.yaml", WITH_REFERENCE))["Op"]()


def test_directory_search_detects_content_and_executes_no_python(write):
    write("tree/deep/a.yaml", make_op_yaml("doc: a", "A"))
    write("tree/b.hpp", HEADER)
    write("tree/tests/c.h", HEADER.replace("Op", "C"))
    write("tree/ci.yaml", "jobs: [")
    write("tree/other.h", "// REG_OP(Mentioned)\nint x;")
    write("tree/ops.py", "raise SystemExit")
    assert sorted(opreg.load("tree", exclude=["tests"])) == ["A", "Op"]


def test_two_dialects_can_share_a_name(write):
    write("ops/a.yaml", make_op_yaml("doc: a").replace("test", "a"))
    write("ops/b.yaml", make_op_yaml("doc: b").replace("test", "b"))
    library = opreg.load("ops")
    assert [library[name].spec.doc for name in library] == ["a", "b"]
    with expect_error(opreg.DefinitionError, "index with 'a.Op' or 'b.Op'"):
        library["Op"]


def test_duplicate_op_requires_on_duplicate(write):
    write("ops/a.yaml", make_op_yaml("doc: a"))
    write("ops/b.yaml", make_op_yaml("doc: b"))
    with expect_error(opreg.DefinitionError, "a.yaml:3: Op: also defined at", "b.yaml:3"):
        opreg.load("ops")
    assert opreg.load("ops", on_duplicate="last")["Op"].spec.doc == "b"


def test_invalid_op_in_a_header_raises_only_on_lookup(write):
    path = write("ops.h", HEADER + HEADER.replace("Op", "Bad").replace("ATTR", "ATR"))
    with pytest.warns(opreg.DefinitionWarning, match="unknown clause 'ATR'"):
        library = opreg.load(path)
    assert library["Op"].infer(T("float16", (2,)), y_dtype="float16") == T("float16")
    with expect_error(opreg.DefinitionError, "did you mean 'ATTR'?"):
        library["Bad"]


def test_header_does_not_replace_a_builtin_op(write):
    library = opreg.load(write("ops.h", HEADER.replace("Op", "AddRmsNorm")))
    assert opreg.get("ge.AddRmsNorm") is ge.add_rms_norm is not library.add_rms_norm


class TestExtends:
    def test_omitted_keys_are_inherited_from_the_header(self):
        op = opreg.load(ROOT / "examples/ops.yaml")["RowScale"]
        assert op.spec.doc == "Scale each row, add a bias and clamp the result."
        assert op(np.float16([[1, 4]]), np.float32([2])).tolist() == [[2, 6]]
        with expect_call_error("'scale' must be float32"):
            op.infer(T("float16"), T("float16"))
        with expect_call_error("'x' must be float16 or float32"):
            op.infer(T("bfloat16"), T("float32"))
        with expect_call_error("'limit' must be at least 0"):
            op.infer(T("float16"), T("float32"), limit=-1)

    @pytest.mark.parametrize(
        ("body", "message"),
        [
            ("extends: a.h\ninputs: {xx: any}", "unknown input 'xx'; did you mean 'x'?"),
            ("extends: gone.h", "cannot extend gone.h: cannot read the file"),
            ("extends: other.h", "unknown op 'Op'; did you mean 'Opp'?"),
            ("extends: ops.yaml", "'extends' forms a cycle"),
            ("extends: code.py", "would run its code"),
            (
                "extends: [a.h, b.h]",
                "'k' has default 1 in a.h:1, but 2 in b.h:1; give its 'default'",
            ),
            ("extends: [a.h, renamed.h]", "list all the attrs here"),
        ],
    )
    def test_invalid_extends_is_reported(self, write, body, message):
        write("a.h", HEADER)
        write("b.h", HEADER.replace("1)", "2)"))
        write("other.h", HEADER.replace("Op", "Opp"))
        write("renamed.h", HEADER.replace("(k", "(j"))
        with expect_error(opreg.DefinitionError, "ops.yaml:", message):
            opreg.load(write("ops.yaml", make_op_yaml(body)))

    def test_own_key_resolves_a_conflict_between_bases(self, write):
        write("a.h", HEADER)
        write("b.h", HEADER.replace("1)", "2)"))
        loader = load_definitions(
            write("ops.yaml", make_op_yaml("extends: [a.h, b.h]\nattrs: {k: {default: 2}}"))
        )
        assert (loader.problems, loader.specs[0].attrs[0].default) == ([], 2)

    def test_contradicting_the_header_is_a_warning(self, write):
        write("a.h", HEADER)
        (problem,) = load_definitions(
            write("ops.yaml", make_op_yaml("extends: a.h\ninputs: {x: int8}"))
        ).problems
        assert "warning: Op: 'x' has dtype int8, but a.h:1 has float16, float32" in str(problem)
