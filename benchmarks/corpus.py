"""Seeded, varied op definitions, as YAML and as the nearest TableGen."""

import random

_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "int8": "I8", "int32": "I32"}
_ATTRS = [
    ("{type: float, default: 1e-6, min: 0}", 'DefaultValuedAttr<F32Attr, "1e-6">'),
    ("{type: bool, default: false}", 'DefaultValuedAttr<BoolAttr, "false">'),
    ("int", "I64Attr"),
    ('{type: "list[int]", default: [1, 1]}', "I64ArrayAttr"),
    ("{type: str, default: mean, choices: [mean, sum]}", "StrAttr"),
]
_DIMS = ["N", "M", "K", "C", "H", "W", "S", "E", "G", "Q"]
_PORTS = ["x", "weight", "bias", "scale", "offset", "query", "key", "value", "mask", "gamma"]


def make_ops(count: int, seed: int = 0) -> list[dict]:
    rng = random.Random(seed)
    ops = []
    for index in range(count):
        rank = rng.randint(1, 3)
        dims = rng.sample(_DIMS, rank)
        first, *others = rng.sample(_PORTS, rng.randint(1, 4))
        inputs = {first: f"T[*B, {', '.join(dims)}]"}
        inputs |= {
            name: f"T[{', '.join(rng.sample(dims, rng.randint(1, rank)))}]" for name in others
        }
        operator = rng.choice(["//", "*", "+"])
        derived = f"T[*B, {rng.choice(dims)} {operator} {rng.randint(2, 64)}]"
        ops.append(
            {
                "name": f"FusedOp{index}",
                "doc": f"Computes fused function number {index} of {first}.",
                "dtypes": rng.sample(list(_DTYPES), rng.randint(1, 4)),
                "inputs": inputs,
                "attrs": dict(
                    zip(
                        ["alpha", "mode", "window"],
                        rng.sample(_ATTRS, rng.randint(0, 3)),
                        strict=False,
                    )
                ),
                "outputs": dict(
                    list({"y": inputs[first], "aux": derived}.items())[: rng.randint(1, 2)]
                ),
                "require": [f"{dims[0]} % {rng.randint(2, 64)} == 0"] * rng.randint(0, 1),
            }
        )
    return ops


def format_yaml(ops: list[dict]) -> str:
    lines = ["dialect: bench", "ops:"]
    for op in ops:
        lines += [
            f"  {op['name']}:",
            f"    doc: {op['doc']}",
            f"    types: {{T: [{', '.join(op['dtypes'])}]}}",
        ]
        attrs = {name: written for name, (written, _) in op["attrs"].items()}
        for section, items in (
            ("inputs", op["inputs"]),
            ("attrs", attrs),
            ("outputs", op["outputs"]),
        ):
            lines += [f"    {section}:"] * bool(items) + [
                f"      {k}: {v}" for k, v in items.items()
            ]
        lines += [f"    require: [{rule}]" for rule in op["require"]]
    return "\n".join(lines) + "\n"


def format_tablegen(ops: list[dict]) -> str:
    lines = ['include "mlir/IR/OpBase.td"', 'def Bench : Dialect { let name = "bench"; }']
    for op in ops:
        tensor = f"TensorOf<[{', '.join(_DTYPES[dtype] for dtype in op['dtypes'])}]>"
        arguments = [f"{tensor}:${name}" for name in op["inputs"]]
        arguments += [f"{kind}:${name}" for name, (_, kind) in op["attrs"].items()]
        lines += [
            f'def Bench_{op["name"]} : Op<Bench, "{op["name"]}"> {{',
            f'  let summary = "{op["doc"]}";',
            f"  let arguments = (ins {', '.join(arguments)});",
            f"  let results = (outs {', '.join(f'{tensor}:${name}' for name in op['outputs'])});",
            "}",
        ]
    return "\n".join(lines) + "\n"
