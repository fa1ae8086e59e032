"""Every consumer of the key tables handles every key."""

import json
import runpy
from dataclasses import fields
from pathlib import Path

import pytest

import opreg
from opreg.define import keys
from opreg.model.spec import Region, Target, TypeVariable, Valid
from support import define_op, expect_error, load_definitions, make_op_yaml

PORTS = """
inputs: {x: 'float32[M, K]', index: {type: 'int32[M]', valid: {min: 0, sorted: true}}}
outputs: {y: 'float32[M]'}
"""
# The key, its YAML value, the arguments of its clause, and the value of the spec field.
SIMPLE_OP_KEYS = [
    ("doc", "' Text. '", [" Text. "], "Text."),
    ("effect", "stateful", ["stateful"], "stateful"),
    ("moves_data", "true", [], True),
    ("splits", "M", ["M"], ("M",)),
    ("sums", "[K]", ["K"], ("K",)),
    ("traits", "[pure, pure]", ["pure"], ("pure",)),
]


@pytest.mark.parametrize(
    ("table", "field_names", "fields_without_key"),
    [
        (
            keys.OP_KEYS,
            [field.name for field in fields(opreg.OpSpec)],
            "dialect name methods reference_arrays declarations location",
        ),
        (keys.PORT_KEYS, opreg.Port._fields, "name dtype kind"),
        (keys.ATTR_KEYS, opreg.Attr._fields, "name uses"),
        (keys.REGION_KEYS, Region._fields, "name kind"),
        (keys.TYPE_VARIABLE_KEYS, TypeVariable._fields, "name"),
        (keys.TARGET_KEYS, Target._fields, "name"),
        (keys.VALID_KEYS, Valid._fields, ""),
    ],
)
def test_each_record_field_has_a_key(table, field_names, fields_without_key):
    assert set(table.by_field) == set(field_names) - set(fields_without_key.split())


def test_function_keys_are_the_function_fields():
    names = [key.name for key in keys.OP_KEYS if key.type.is_function]
    values = {name: "{cpu: 'a:f'}" if name == "kernels" else "a:f" for name in names}
    spec = define_op("\n".join(f"{name}: {value}" for name, value in values.items())).spec
    assert spec.functions == ["a:f"] * len(names)
    assert spec.map_functions(str.upper).functions == ["A:F"] * len(names)
    assert spec.map_functions(lambda function: None).functions == []


@pytest.mark.parametrize(("name", "text", "arguments", "expected"), SIMPLE_OP_KEYS)
def test_simple_key_in_every_consumer(write, cli, name, text, arguments, expected):
    path = write("ops.yaml", make_op_yaml(f"{PORTS}{name}: {text}"))
    (spec,) = load_definitions(path).specs
    assert getattr(spec, name) == expected

    write("plain.yaml", make_op_yaml(PORTS))
    builder = opreg.reg_op("test.Op").input("x", "float32[M, K]").output("y", "float32[M]")
    builder.input("index", "int32[M]", valid={"min": 0, "sorted": True})
    assert getattr(builder, name)(*arguments).register().spec == spec

    assert load_definitions(
        write("child.yaml", make_op_yaml("extends: [plain.yaml, ops.yaml]"))
    ).specs == [spec]

    assert cli("gen", path, "--to", "yaml", "-o", "out")[0] == 0
    assert load_definitions("out").specs == [spec]

    (op_json,) = json.loads(cli("show", path, "--json")[1])["ops"]
    assert op_json[name] == json.loads(json.dumps(expected))

    assert cli("diff", "plain.yaml", path)[0] == (name != "doc")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("splits: [M]", "splits: [M, K]", [("splits", False)]),
        ("splits: [M, K]", "splits: [K, M]", []),
        ("splits: [M, K]", "splits: [M]\nsums: [K]", [("splits", True), ("sums", False)]),
        ("moves_data: true", "", [("moves_data", True)]),
        ("aliases: {tvm: a}\nreference: a:f", "aliases: {tvm: b}\nreference: b:f", []),
    ],
)
def test_diff_of_keys_without_dedicated_comparison(write, cli, old, new, expected):
    paths = (
        write("old.yaml", make_op_yaml(PORTS + old)),
        write("new.yaml", make_op_yaml(PORTS + new)),
    )
    differences = json.loads(cli("diff", *paths, "--json")[1])["differences"]
    assert [(item["section"], item["breaking"]) for item in differences] == expected


def test_generated_clause_checks_its_argument_count():
    with expect_error(TypeError, "effect() takes 1 argument, got 0"):
        opreg.reg_op("test.Op").effect()
    with expect_error(TypeError, "moves_data() takes no argument, got 1"):
        opreg.reg_op("test.Op").moves_data(False)


@pytest.mark.parametrize(
    ("body", "suggestion"),
    [
        ("inputs: {x: {valid: {uniqe: true}}}", "unique"),
        ("targets: {chip: {require: [{rule: a, mesage: b}]}}", "message"),
        ("regions: {body: {lop: true}}", "loop"),
        ("types: {T: {promot: [A]}}", "promote"),
    ],
)
def test_unknown_nested_key_suggests_a_key_of_its_own_table(body, suggestion):
    with expect_error(opreg.DefinitionError, f"did you mean {suggestion!r}?"):
        define_op(body)


def test_reference_and_backward_and_valid_keys_round_trip(write, cli):
    body = """
    inputs: {x: {type: 'int32[N]', valid: {min: 0, first: 0, sentinels: [-1, -100, -1]}}}
    reference: {function: 'a:f', arrays: torch}
    backward: a:g
    """
    path = write("ops.yaml", make_op_yaml(body))
    assert cli("gen", path, "--to", "yaml", "-o", "yaml")[0] == 0
    assert cli("gen", path, "--to", "python", "-o", "python")[0] == 0
    for source in (path, "yaml", "python"):
        (spec,) = load_definitions(source).specs if source != "python" else [import_spec()]
        assert spec.inputs[0].valid == Valid(min="0", first="0", sentinels=(-100, -1))
        assert (spec.reference, spec.reference_arrays, spec.backward) == ("a:f", "torch", "a:g")


def import_spec():
    (path,) = Path("python").glob("test*.py")
    return runpy.run_path(str(path))["op"].spec


def test_unknown_array_library_of_a_reference_is_rejected():
    with expect_error(opreg.DefinitionError, "jax"):
        define_op("reference: {function: 'a:f', arrays: jax}")


def test_baseline_entry_of_valid_keeps_its_released_form(write, cli):
    write("old.yaml", make_op_yaml("inputs: {x: int32}"))
    write("new.yaml", make_op_yaml("inputs: {x: {type: int32, valid: {min: 0}}}"))
    valid = {"min": "0", "max": None, "last": None, "sorted": False, "unique": False}
    entry = {"op": "Op", "kind": "other", "section": "inputs", "item": "x", "left": None}
    entry |= {"right": valid, "files": ["old.yaml", "new.yaml"]}
    write("drift.json", json.dumps({"accepted": [entry]}))
    assert cli("diff", "old.yaml", "new.yaml", "--baseline", "drift.json")[0] == 0


def test_constraints_of_every_base_are_inherited(write):
    for name, bound in (("a", "M > 1"), ("b", "K > 2")):
        body = f"let: {{{name}: '{bound}'}}\nrequire: [{name}, M < 9]\n"
        write(f"{name}.yaml", make_op_yaml(f"{PORTS}{body}targets: {{chip: {{require: {name}}}}}"))
    (spec,) = load_definitions(write("c.yaml", make_op_yaml("extends: [a.yaml, b.yaml]"))).specs
    assert spec.let == (("a", "M > 1"), ("b", "K > 2"))
    assert [requirement.rule for requirement in spec.require] == ["a", "M < 9", "b"]
    assert [requirement.rule for requirement in spec.targets[0].require] == ["a", "b"]


def test_bases_that_bind_one_let_differently_conflict(write):
    write("a.yaml", make_op_yaml(PORTS + "let: {n: M}"))
    write("b.yaml", make_op_yaml(PORTS + "let: {n: K}"))
    with expect_error(opreg.DefinitionError, "let 'n' is M in a.yaml"):
        opreg.load(write("c.yaml", make_op_yaml("extends: [a.yaml, b.yaml]")))
