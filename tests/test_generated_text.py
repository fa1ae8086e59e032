"""Seeded random text for each language that opreg parses. Only OpregError may be raised."""

import contextlib
import os
import random
import re
from copy import deepcopy

import numpy as np
import pytest
import yaml

import opreg
from mlir import CASES
from recorded import load_builtin_definitions
from support import T, load_definitions

ROUNDS = int(os.environ.get("OPREG_ROUNDS", "600"))
"""Set it higher for a longer search."""

NUMBERS = ["0", "1", "2", "-1", "3", "64", "2**62", "0.5", "1e308", "9" * 19]
NAMES = ["N", "B", "x", "xs", "maybe", "k", "axes", "mode", "flag", "i", "_", "None", "True", "'a'"]
FUNCTIONS = [
    "min",
    "max",
    "abs",
    "floor",
    "ceil_div",
    "all",
    "any",
    "len",
    "sum",
    "prod",
    "sorted",
    "range",
    "ones",
    "is_list",
    "as_list",
    "broadcast",
    "replace",
    "insert",
    "remove",
    "take",
    "reduce",
    "common",
    "remap",
    "wrap",
]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", "in", "and", "or", "is"]
PROPERTIES = ["shape", "rank", "dtype", "format", "values", "value"]


def generate_expression(rng, depth, names=NAMES):
    def generate_operand():
        return generate_expression(rng, depth - 1, names)

    def generate_operands():
        return ", ".join(
            "*" * (rng.random() < 0.15) + generate_operand() for _ in range(rng.randint(1, 3))
        )

    if not depth or rng.random() < 0.25:
        return rng.choice(rng.choice([NUMBERS, names]))
    forms = [
        lambda: f"({generate_operand()} {rng.choice(OPERATORS)} {generate_operand()})",
        lambda: f"({generate_operand()} {rng.choice(OPERATORS[:6])} {generate_operand()})",
        lambda: f"{rng.choice(FUNCTIONS)}({generate_operands()})",
        lambda: (
            f"{rng.choice(['x', 'maybe', 'xs[0]', generate_operand()])}.{rng.choice(PROPERTIES)}"
        ),
        lambda: f"[{generate_operands()}]",
        lambda: (
            f"{rng.choice(['B', 'axes', generate_operand()])}"
            f"[{rng.choice([generate_operand(), f'{generate_operand()}:{generate_operand()}'])}]"
        ),
        lambda: f"({generate_operand()} if {generate_operand()} else {generate_operand()})",
        lambda: f"[{generate_operand()} for i in {rng.choice(['B', 'axes', generate_operand()])}]",
        lambda: f"({rng.choice(['-', 'not '])}{generate_operand()})",
    ]
    return rng.choice(forms)()


def mutate_text(text, rng):
    tokens = re.findall(r"\w+|\s+|.", text) or [""]
    for _ in range(rng.randint(1, 3)):
        extras = [
            "",
            "-1",
            "0",
            "9" * 30,
            "unit",
            "[]",
            "?",
            "*",
            '"',
            "1.5",
            "@f",
            "é",
            "\0",
            "()",
        ]
        index, extra = rng.randrange(len(tokens)), rng.choice([rng.choice(tokens), *extras])
        tokens[index] = extra if rng.random() < 0.7 else tokens[index] + extra
    return "".join(tokens)


def load_ops(document, tmp_path):
    """Return the valid ops of a definition."""
    path = tmp_path / "ops.yaml"
    path.write_text(yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False), "utf-8")
    reading = load_definitions(path)
    return [reading.get_operator(spec).call for spec in reading.specs]


def make_definition(rule, index):
    op = {
        "inputs": {
            "x": "float32[*B, N]",
            "xs": {"type": "int8", "dynamic": True},
            "maybe": {"type": "int64", "optional": True, "values": True},
        },
        "attrs": {"k": "int | list[int]", "axes": "list[int]", "mode": "str", "flag": "bool"},
        "outputs": {"y": "float32"},
    }
    edits = [
        lambda: op["outputs"].update(y=f"float32[{rule}]"),
        lambda: op["outputs"].update(y=f"float32[*{rule}]"),
        lambda: op["outputs"].update(y={"type": "int8[i]", "dynamic": True, "count": rule}),
        lambda: op["inputs"].update(x=f"float32[*B, N, {rule}]"),
        lambda: op.update(require=[rule]),
        lambda: op.update(let={"z": rule}, require=["z == z"]),
    ]
    edits[index]()
    return {"dialect": "generated", "ops": {"Op": op}}


def test_random_rules_raise_only_call_errors(tmp_path):
    rng, inferred_count = random.Random(0), 0
    for _ in range(ROUNDS * 2):
        rule = generate_expression(rng, rng.randint(1, 3))
        rule = mutate_text(rule, rng) if rng.random() < 0.2 else rule
        for op in load_ops(make_definition(rule, rng.randrange(6)), tmp_path):
            for shape in ((2, 3), (0,), ("M", None, "2*K"), None):
                attrs = {"k": rng.choice([0, 2, [1]]), "axes": rng.choice([[], [0], [-1, 5]])}
                others = [T("int8", shape)] * rng.randrange(3), rng.choice([None, 1, [2, -1]])
                with contextlib.suppress(opreg.CallError):
                    op.infer(T("float32", shape), *others, mode="a", flag=True, **attrs)
                    inferred_count += 1
    assert inferred_count > ROUNDS / 4


def test_mutated_port_types_raise_only_call_errors(tmp_path):
    rng, valid_count = random.Random(1), 0
    samples = ["T[*B, N // 2]", "(float16 | int8)[_, 4]", "floating", "[*S]", "index", "any[2 * N]"]
    for _ in range(ROUNDS):
        text = mutate_text(rng.choice(samples), rng)
        op = {
            "types": {"T": "floating"},
            "inputs": {"x": "T[*B, N]", "w": text},
            "outputs": {"y": text},
        }
        valid_count += len(load_ops({"dialect": "generated", "ops": {"Op": op}}, tmp_path))
        with contextlib.suppress(opreg.CallError):
            T(text.partition("[")[0] or None, re.split(",", text.partition("[")[2].rstrip("]")))
    assert ROUNDS / 100 < valid_count < ROUNDS


def test_accepted_index_maps_keep_every_element():
    from opreg_ops import relax

    rng, applied_count = random.Random(2), 0
    x = np.arange(24, dtype=np.int32).reshape(4, 6)
    atoms = ["i", "j", "i // 2", "i % 2", "j // 4", "j % 4", "i * 6 + j", "i + j", "5 - j", "0"]
    for _ in range(ROUNDS):
        outputs = rng.choices(
            [*atoms, generate_expression(rng, 2, ["i", "j"])], k=rng.randint(1, 4)
        )
        text = f"(i, j) -> ({', '.join(outputs)})"
        with contextlib.suppress(opreg.CallError):
            text = mutate_text(text, rng) if rng.random() < 0.3 else text
            result = relax.layout_transform(x, index_map=text, pad_value=-1)
            assert sorted(result[result >= 0].tolist()) == list(range(24))
            applied_count += 1
    assert applied_count > ROUNDS / 20


def test_mutated_ir_text_is_rejected_or_round_trips():
    from opreg_ops import ge

    rng, accepted_count = random.Random(3), 0
    paths = [path for path in sorted(CASES.glob("[sv]*.mlir")) if "custom" not in path.name]
    graph = opreg.trace(
        lambda x: ge.reduce_sum(ge.add(x, np.float32([1, 2])), [0]), T("float32", ("N",))
    )
    texts = [opreg.ir.to_text(graph), *(path.read_text() for path in paths)]
    for _ in range(ROUNDS * 2):
        try:
            module = opreg.ir.parse(mutate_text(rng.choice(texts), rng))
        except opreg.DefinitionError as error:
            assert "its verifier raised" not in str(error)
            continue
        printed = opreg.ir.to_text(module)
        assert opreg.ir.to_text(opreg.ir.parse(printed)) == printed
        opreg.ir.simplify(module)
        opreg.ir.verify(module)
        accepted_count += 1
    assert ROUNDS / 50 < accepted_count < ROUNDS


def mutate_definition(tree, rng):
    """Return a copy of a definition with one random entry replaced."""
    tree = node = deepcopy(tree)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not isinstance(node[key], dict | list) or not node[key] or rng.random() < 0.15:
            break
        node = node[key]
    replacements = [None, [], {}, 0, -1, 1.5, True, "", "x", [None], {"x": None}, [["x"]], "index"]
    is_text = isinstance(node[key], str) and rng.random() < 0.6
    node[key] = mutate_text(node[key], rng) if is_text else rng.choice(replacements)
    return tree


@pytest.mark.parametrize("dialect", ["arith", "core", "ge", "scf", "shard", "tensor"])
def test_mutated_definitions_are_read_or_reported(dialect, tmp_path):
    rng = random.Random(4)
    document = load_builtin_definitions(dialect)
    counts = set()
    for _ in range(ROUNDS // 4):
        name = rng.choice(list(document["ops"]))
        counts.add(
            len(
                load_ops(
                    mutate_definition(document | {"ops": {name: document["ops"][name]}}, rng),
                    tmp_path,
                )
            )
        )
    assert counts == {0, 1}
