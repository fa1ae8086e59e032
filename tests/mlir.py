"""Runs MLIR's tools as test oracles, and loads the recorded MLIR cases."""

import ast
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import recorded
from opreg import ir
from support import ROOT

CASES = ROOT / "tests/data/mlir"
VERDICTS = [json.loads(line) for line in (CASES / "verdicts.jsonl").read_text().splitlines()]
needs_mlir = pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-22-tools")

_LOWERING = [
    "--convert-elementwise-to-linalg",
    "--one-shot-bufferize=bufferize-function-boundaries",
    "--scf-forall-to-for",
    "--convert-linalg-to-loops",
    "--canonicalize",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]


def _run_tool(*command, text):
    process = subprocess.run(command, input=text, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_mlir_opt(text, *options):
    """Pass `text` through mlir-opt, and return its output in the generic form."""
    flags = ("--allow-unregistered-dialect", "--mlir-print-op-generic")
    return _run_tool("mlir-opt-22", *flags, *options, text=text)


def run_with_mlir_runner(calls):
    """Run each (graph, int32 or float32 arrays) in mlir-runner; return the outputs' bits."""
    module = ir.Module(**{f"f{number}": graph for number, (graph, _) in enumerate(calls)})
    lines = []
    for number, (graph, arrays) in enumerate(calls):
        names = [f"%in{number}_{position}" for position in range(len(arrays))]
        for name, array in zip(names, arrays, strict=True):
            elements = f'"0x{array.tobytes().hex()}"'
            lines.append(f"{name} = arith.constant dense<{elements}> : {_format_type(array)}")
        input_types, output_types = (
            [ir.to_text(v.type) for v in side] for side in (graph.inputs, graph.outputs)
        )
        signature = f"({', '.join(input_types)}) -> ({', '.join(output_types)})"
        call = f"@f{number}({', '.join(names)}) : {signature}"
        lines.append(f"%out{number}:{len(output_types)} = func.call {call}")
        for position, text in enumerate(output_types):
            name, bits = f"%r{number}_{position}", text.replace("f32", "i32")
            lines += [
                f"{name}_bits = arith.bitcast %out{number}#{position} : {text} to {bits}",
                f"{name} = tensor.cast {name}_bits : {bits} to tensor<*xi32>",
                f"func.call @printMemrefI32({name}) : (tensor<*xi32>) -> ()",
            ]
    program = [
        *str(module).splitlines()[1:-1],
        "func.func private @printMemrefI32(tensor<*xi32>)",
        "func.func @main() {",
        *lines,
        "return }",
    ]
    lowered = _run_tool("mlir-opt-22", *_LOWERING, text="\n".join(program))
    library_directory = Path(shutil.which("mlir-runner-22")).resolve().parents[1] / "lib"
    libraries = [next(library_directory.glob(f"libmlir_{c}runner_utils.so*")) for c in ("", "c_")]
    options = [
        "-e",
        "main",
        "--entry-point-result=void",
        *(f"--shared-libs={p}" for p in libraries),
    ]
    printed = re.split(r"Unranked Memref.*", _run_tool("mlir-runner-22", *options, text=lowered))[
        1:
    ]
    results = iter([np.array(ast.literal_eval(text.strip()), np.int32) for text in printed])
    return [[next(results) for _ in graph.outputs] for graph, _ in calls]


def _format_type(array):
    return f"tensor<{'x'.join(map(str, array.shape))}x{array.dtype.kind}32>"


def decode_recorded_value(item):
    """Decode an input or output of a recorded case."""
    return item["value"] if "value" in item else recorded.make_recorded_array(item)


def make_function_text(*lines, inputs="%x: tensor<4xf32>", results=""):
    """Return the text of a function @f whose body starts on line 3."""
    types = ", ".join(part.partition(": ")[2] for part in re.split(r", (?=%)", inputs))
    head = f'"func.func"() <{{function_type = ({types}) -> ({results}), sym_name = "f"}}> ({{'
    end = [] if any("func.return" in line for line in lines) else ['"func.return"() : () -> ()']
    return "\n".join([head, f"^bb0({inputs}):", *lines, *end, "}) : () -> ()"])
