from collections import Counter

import pytest

import opreg
from opreg.define import discovery
from opreg.define.loader import DefinitionLoader
from support import expect_error, load_definitions, make_op_yaml

LEVEL_COUNT = 30


@pytest.fixture
def read_files(monkeypatch):
    """Record the path of each YAML file that is read, and the loader's macros."""
    calls = []
    (reader,) = discovery.get_readers("ops.yaml")

    def record_read(path, content, loader):
        calls.append((path, dict(loader.defines)))
        reader.read(path, content, loader)

    readers = [reader._replace(read=record_read)]
    monkeypatch.setitem(discovery.load_readers().by_suffix, ".yaml", readers)
    return calls


def write_extends_diamonds(write, root_body):
    write("root.yaml", make_op_yaml("inputs: {x: float32}"))
    for side in ("left", "right"):
        write(f"{side}0.yaml", make_op_yaml(root_body))
        for level in range(LEVEL_COUNT):
            body = f"extends: [left{level}.yaml, right{level}.yaml]"
            write(f"{side}{level + 1}.yaml", make_op_yaml(body))
    return f"left{LEVEL_COUNT}.yaml"


@pytest.mark.parametrize(
    ("root_body", "op_count", "problem_count"),
    [
        ("extends: root.yaml", 1, 0),
        ("extends: root.yaml\ninputs: {x: int8}", 1, 2),
        ("inputs: {x: flaot32}", 0, 2),
        ("extends: right9.yaml", 0, 2),
    ],
    ids=["valid", "warning", "error", "cycle"],
)
def test_extends_diamonds_read_each_file_once(
    write, read_files, root_body, op_count, problem_count
):
    loader = load_definitions(write_extends_diamonds(write, root_body))
    assert (len(loader.specs), len(loader.problems)) == (op_count, problem_count)
    assert set(Counter(path for path, _ in read_files).values()) == {1}


def test_depends_diamonds_read_each_file_once_and_compare_in_linear_time(write, read_files):
    for side in ("left", "right"):
        write(f"{side}0.yaml", f"dialect: {side}0\nenums: {{Mode: {{cases: {{a: 1}}}}}}")
        for level in range(LEVEL_COUNT):
            text = f"dialect: {side}{level + 1}\ndepends: [left{level}, right{level}]"
            write(f"{side}{level + 1}.yaml", text)
    name = f"left{LEVEL_COUNT}"
    first = load_definitions(f"{name}.yaml").dialects[name]
    assert len(read_files) == 2 * LEVEL_COUNT + 1
    assert len({first, load_definitions(f"{name}.yaml").dialects[name]}) == 1
    write("right0.yaml", "dialect: right0\nenums: {Mode: {cases: {a: 2}}}")
    assert first != load_definitions(f"{name}.yaml").dialects[name]


@pytest.mark.parametrize("levels", [(70, 65, 64, 10), (10, 64, 65, 70)])
def test_depth_limit_does_not_depend_on_read_order(write, levels):
    write("0.yaml", make_op_yaml("doc: a"))
    for level in range(70):
        write(f"{level + 1}.yaml", make_op_yaml(f"extends: {level}.yaml"))
    loader = DefinitionLoader()
    for level in levels:
        loader.read(f"{level}.yaml")
    assert {spec.location.file for spec in loader.specs} == {"10.yaml", "64.yaml"}
    assert len(loader.errors) == 2
    assert all("nested more than 64 files deep" in error.message for error in loader.errors)


@pytest.mark.parametrize("path", ["ops.yaml", "ops.py"])
def test_defines_reach_the_readers_of_extended_files(write, read_files, path):
    write("base.yaml", make_op_yaml("doc: a"))
    write("ops.yaml", make_op_yaml("extends: base.yaml"))
    write("ops.py", "import opreg\nopreg.reg_op('test.Op').extends('base.yaml').register()")
    opreg.load(path, defines={"A": 1, "B": "x + 1", "C": None, "D": False})
    assert read_files[-1] == ("base.yaml", {"A": "1", "B": "x + 1", "C": None, "D": "0"})


@pytest.mark.parametrize(
    ("defines", "message"),
    [
        (["A"], "defines must map macro names to values, got ['A']"),
        ({"A=1": ""}, "must be a C identifier, got 'A=1'"),
        ({"A": [1]}, "defines['A'] must be a str, an int or None, got [1]"),
    ],
)
def test_invalid_defines(defines, message):
    with expect_error(opreg.DefinitionError, message):
        opreg.load("ops.yaml", defines=defines)
