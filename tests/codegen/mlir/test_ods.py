import re
import subprocess
from pathlib import Path

import pytest

from mlir import needs_mlir
from opreg.runtime.registry import dialect, load_installed_ops
from opreg.support.plugins import find_plugins
from support import load_definitions

pytestmark = needs_mlir
ACME = Path(__file__).with_name("acme.yaml")
GENERATORS = ["op-defs", "dialect-decls", "enum-defs", "attrdef-defs", "typedef-defs"]


def run_mlir_tblgen(generator, path):
    command = ["mlir-tblgen-22", f"-gen-{generator}", "-I/usr/lib/llvm-22/include", path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def strip_functions(spec):
    """Return the dialect's fields without its Python functions and location."""
    interfaces = [
        item._replace(verify=None, methods=[m._replace(default=None) for m in item.methods])
        for item in spec.interfaces
    ]
    depends = [item.name for item in spec.depends]
    return spec._replace(
        depends=depends, interfaces=interfaces, materializer=bool(spec.materializer), location=None
    )._asdict()


@pytest.fixture
def generate_ods(write, cli):
    def generate_ods(*paths):
        status, _, err = cli("gen", *paths, "--to", "ods")
        assert status == 0, err
        return err

    return generate_ods


@pytest.mark.parametrize("name", [*find_plugins("dialects"), "acme"])
def test_ods_compiles_and_round_trips(generate_ods, name):
    generate_ods(ACME if name == "acme" else name)
    for generator in [*GENERATORS, "op-interface-decls"]:
        run_mlir_tblgen(generator, f"{name}.td")
    if name == "acme":
        specs = load_definitions(ACME).specs
        original = specs[0].declarations
    else:
        specs, original = [op.spec for op in load_installed_ops(name).values()], dialect(name)
    back = load_definitions(f"{name}.td")
    assert (back.problems, back.specs) == ([], specs)
    assert strip_functions(back.dialects[name]) == strip_functions(original)


@pytest.mark.parametrize("name", ["arith", "ccl", "relax", "ge"])
def test_ports_and_attrs_round_trip_without_opreg_keys(generate_ods, name):
    generate_ods(name)
    path = Path(f"{name}.td")
    path.write_text(re.sub(r'string opregKeys =(\s*".*")+;', "", path.read_text()))
    back = load_definitions(path).specs
    for expected, actual in zip(
        (op.spec for op in load_installed_ops(name).values()), back, strict=True
    ):
        ports = zip(expected.inputs + expected.outputs, actual.inputs + actual.outputs, strict=True)
        for one, other in ports:
            assert (one.kind, one.holds, one.doc) == (other.kind, other.holds, other.doc)
            assert expected.dtypes_of(one) == actual.dtypes_of(other)
        for one, other in zip(expected.attrs, actual.attrs, strict=True):
            assert (one.name, one.required) == (other.name, other.required)
            if one.type in ("int", "float", "bool", "str", "list[int]"):
                assert (one.type, one.default) == (other.type, other.default)


def test_the_generated_verifier_has_the_constraints(generate_ods):
    generate_ods(ACME)
    code = run_mlir_tblgen("op-defs", "acme.td")
    assert "all of {x, other, gamma, rest, y, x_out} have same element type" in code
    assert "the element types are a declared combination" in code
    assert r'.getValue() == "a\0440\1731\175\042"' in code
    assert ".getInt() <= 4" in code


def test_unsupported_features_warn(generate_ods):
    assert [line.partition("warning: ")[2] for line in generate_ods(ACME).splitlines()] == [
        "Window: ODS cannot express: the limits of limit",
        "Norm: ODS cannot express: the in-place updates; the limits of epsilon; the default of "
        "window; the default of table; the default of axis; the default of wide; the default of "
        "blob; the shape rules, except for ranks",
    ]


def test_doc_comment_has_no_line_splice(generate_ods):
    generate_ods(ACME)
    for generator in ("op-decls", "enum-decls", "attrdef-decls"):
        assert not re.search(r"//.*\\\s*$", run_mlir_tblgen(generator, "acme.td"), re.MULTILINE)


def test_dependency_is_loaded_from_the_same_directory(write, generate_ods):
    write("base.yaml", "{dialect: base, types: {Token: }, enums: {Side: {cases: {left: 0}}}}")
    write(
        "top.yaml",
        """
        dialect: top
        depends: base
        ops:
          wait:
            inputs: {token: {type: Token, optional: true, doc: A token.}}
            attrs: {side: {type: Side, default: left}}
        """,
    )
    generate_ods("base.yaml", "top.yaml")
    run_mlir_tblgen("op-defs", "top.td")
    assert load_definitions("top.td").specs == load_definitions("top.yaml").specs
