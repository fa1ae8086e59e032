import json
import os
import textwrap

import pytest

import opreg
from support import load_definitions, make_op_yaml

DEFINITION = make_op_yaml("inputs: {x: float32}", "Second")
DOCUMENT = {"dialect": "test", "ops": {"Second": {"inputs": {"x": "float32"}}}}


@pytest.fixture(autouse=True)
def first_definition(write):
    write("tree/first.yaml", make_op_yaml("doc: a", "First"))


def get_op_names(loader):
    return [spec.name for spec in loader.specs]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(DOCUMENT).encode(),
        json.dumps(DOCUMENT, indent=2).encode(),
        textwrap.indent(DEFINITION, "  ").encode(),
        textwrap.indent(make_op_yaml("doc: b", "Second"), "  ").encode(),
        DEFINITION.replace("\n", "\r").encode(),
        DEFINITION.encode("utf-16"),
        f"\ufeff# 注释\n{DEFINITION}".encode("utf-16-be"),
        b"--- {dialect: test, ops: {Second: }}",
    ],
)
def test_directory_search_reads_yaml_in_any_layout(write, content):
    write("tree/second.yaml", content)
    loader = load_definitions("tree")
    assert (get_op_names(loader), loader.problems) == (["First", "Second"], [])


@pytest.mark.parametrize(
    "text",
    [
        DEFINITION.replace("ops:", "op:"),
        DEFINITION.replace("ops:", "operators:"),
        DEFINITION.replace("dialect:", "dialet:").replace("ops:", "op:"),
        DEFINITION.replace("dialect: test\n", ""),
        DEFINITION.replace("dialect", "Dialect").replace("ops", "Ops"),
        "dialect: test\nop: {Second: }\n",
        "dialect: test\nenum: {Mode: {cases: {a: 1}}}\n",
        "dialect: test\nop:\n\tSecond: {inputs: {x: int8}}\n",
        " dialect: test\n ops: {Second: \n",
    ],
)
def test_directory_search_reports_invalid_yaml_like_an_explicit_path(write, text):
    path = write("tree/second.yaml", text.encode())
    assert load_definitions("tree").errors == load_definitions(path).errors != []


@pytest.mark.parametrize(
    "text",
    [
        "dialect: postgres\nrules: [a]\n",
        "development:\n  dialect: sqlite3\n  types: [a]\n",
        "name: build\ninputs: {token: }\noutputs: {path: }\n",
        "ops: [alice, bob]\n",
        "- op: add\n  inputs: [x]\n",
        "{{ if .Values.enabled }}\ninputs: {{ .Values.inputs }}\n{{ end }}\n",
    ],
)
def test_directory_search_ignores_unrelated_yaml(write, text):
    write("tree/config.yaml", text)
    assert load_definitions("tree").problems == []


def test_utf16_json_is_detected(write):
    op = {"op": "Second", "input_desc": [{"name": "x", "type": ["float"], "format": ["ND"]}]}
    path = write("tree/second.json", json.dumps([op]).encode("utf-16"))
    searched, explicit = load_definitions("tree"), load_definitions(path)
    assert (searched.specs[1:], searched.problems) == (explicit.specs, explicit.problems)


def test_linked_directories_are_searched_once(write):
    write("external/second.yaml", DEFINITION)
    write("tree/z/third.yaml", make_op_yaml("doc: c", "Third"))
    write("outside.yaml", make_op_yaml("doc: d", "Outside"))
    links = {"a": "z", "b": "../external", "c": "../external", "parent": "..", "self": "."}
    for name, target in links.items():
        os.symlink(target, f"tree/{name}")
    loader = load_definitions("tree")
    assert loader.problems == []
    files = [spec.location.file for spec in loader.specs]
    assert files == ["tree/first.yaml", "tree/z/third.yaml", "tree/b/second.yaml"]


def test_parent_paths_in_a_linked_directory_start_at_its_target(write):
    write("external/base.yaml", make_op_yaml("outputs: {y: 'int64[]'}"))
    write("external/kernels.py", "run = lambda: 7")
    write("external/ops/op.yaml", make_op_yaml("extends: ../base.yaml\nreference: ../kernels:run"))
    os.symlink("../external/ops", "tree/link")
    assert opreg.load("tree")["Op"]() == 7


def test_broken_links_are_reported_if_they_could_hold_definitions():
    for name in ("ops.yaml", "vendor", "libkernels.so"):
        os.symlink("missing", f"tree/{name}")
    assert list(map(str, load_definitions("tree").problems)) == [
        f"tree/{name}: warning: broken symbolic link to missing" for name in ("ops.yaml", "vendor")
    ]


def test_python_definitions_are_reported_unless_also_named(write, cli):
    path = write("tree/ops.py", "import opreg\nopreg.reg_op('test.Second').register()")
    write("tree/other.py", "import opreg\ndef unreg_op(name): ...\nunreg_op('a')\nraise SystemExit")
    (warning,) = load_definitions("tree").problems
    assert str(warning).startswith("tree/ops.py: warning: not read")
    for paths in (["tree", path], [path, "tree"]):
        assert cli("check", "--strict", *paths) == (0, "2 valid ops, 0 errors, 0 warnings\n", "")
