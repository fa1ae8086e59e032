"""The .mlir programs that `check`, `show` and `run` accept in addition to definitions."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import opreg
from opreg.define.loader import DefinitionLoader
from opreg.graph.builtin_ops import MLIR_DIALECTS
from opreg.model.dims import Dim
from opreg.model.dtypes import DTYPES
from opreg.model.limits import MAX_PROGRAM_BYTES
from opreg.model.spec import OpSpec
from opreg.numerics.cast import make_array
from opreg.runtime.registry import find_installed_operator, register_operator
from opreg.support.errors import DefinitionError, Location, Problem
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg_codegen.cli.arguments import fill_random, parse_tensor_argument
from opreg_codegen.cli.array_files import load_arrays
from opreg_codegen.cli.input_shapes import DEFAULT_DIM_SIZE

if TYPE_CHECKING:
    from opreg.ir import Module

_BYTECODE_MAGIC = b"ML\xefR"


def is_program(path: str) -> bool:
    return path.lower().endswith(".mlir")


def read_programs(paths: Sequence[str], reading: DefinitionLoader) -> dict[str, "Module"]:
    """Parse programs against the ops of `reading`, and return the valid modules by path.

    The errors of the other programs are added to `reading`.
    """
    if not paths:
        return {}
    reading.register_dialects()
    ops = []
    for spec in reading.specs:
        register_operator(operator := reading.get_operator(spec))
        if _overrides_installed_op(spec):
            ops.append(operator.call)
    modules = {}
    for path in paths:
        try:
            modules[path] = opreg.ir.parse(_read_text(path), path, ops=ops)
        except DefinitionError as error:
            reading.problems += error.problems or [Problem(Location(path), str(error))]
    return modules


def _overrides_installed_op(spec: OpSpec) -> bool:
    """Return whether a definition on the command line replaces an installed op of its name.

    A bare declaration of one of MLIR's own ops does not, because it describes the same op.
    """
    if find_installed_operator(spec.qualified_name) is None:
        return False
    return spec.dialect not in MLIR_DIALECTS or bool(spec.reference or spec.kernels)


def _read_text(path: str) -> str:
    try:
        if os.path.getsize(path) > MAX_PROGRAM_BYTES:
            raise DefinitionError(f"the file is larger than {MAX_PROGRAM_BYTES >> 20} MiB")
        content = Path(path).read_bytes()
        if content.startswith(_BYTECODE_MAGIC):
            raise DefinitionError(
                "this is bytecode; convert it with mlir-opt --mlir-print-op-generic"
            )
        return content.decode()
    except OSError as error:
        raise DefinitionError(f"cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        location = Location(path, content.count(b"\n", 0, error.start) + 1)
        raise DefinitionError(Problem(location, "the file is not UTF-8; save it as that")) from None


def make_program_json(path: str, module: "Module") -> dict[str, object]:
    """Describe a module's functions and symbols for `show --json`."""

    def format_types(values: Sequence[opreg.Value]) -> list[str]:
        return [opreg.ir.to_text(value.type) for value in values]

    functions = [
        {
            "name": name,
            "inputs": format_types(module[name].inputs),
            "results": format_types(module[name].outputs),
        }
        for name in module
    ]
    return {"file": path, "functions": functions, "symbols": list(module.symbols)}


def select_function(module: "Module", name: str | None) -> "opreg.Graph":
    """Return the function `name`, which defaults to the only function or else to "main"."""
    names = list(module)
    if not names:
        raise click.UsageError("the program defines no function to run")
    name = name or (names[0] if len(names) == 1 else "main")
    if name not in names:
        raise click.BadParameter(
            format_unknown_name("function", name, names), param_hint="--function"
        )
    return module[name]


class ProgramArguments:
    """The inputs arg0, arg1 and so on. A name such as rank1.arg0 applies to one rank."""

    def __init__(self, graph: "opreg.Graph", assignments: Sequence[str], ranks: int) -> None:
        self._types = {f"arg{index}": item for index, item in enumerate(graph.input_types)}
        self._values: dict[str, Any] = {}
        for assignment in assignments:
            name, separator, text = assignment.partition("=")
            if separator and name.replace(".", "_").isidentifier():
                self._values[name] = parse_tensor_argument(text)
            elif assignment.lower().endswith(".npz"):
                self._values |= load_arrays(assignment)
            else:
                raise click.UsageError(f"expected argN=VALUE or FILE.npz, got {assignment!r}")
        rank_names = [f"rank{rank}.{name}" for rank in range(ranks) for name in self._types]
        for name in self._values.keys() - [*self._types, *rank_names]:
            raise click.UsageError(format_unknown_name("input", name, self._types))

    def make_inputs(self, seed: int, rank: int) -> list[object]:
        """Create the inputs of one rank. Those without an assignment are random."""
        generator = np.random.default_rng([seed, rank])
        inputs: list[object] = []
        for name, declared in self._types.items():
            value = self._values.get(f"rank{rank}.{name}", self._values.get(name))
            if value is None:
                value = _make_static_type(name, declared)
            if isinstance(value, list) and declared.dtype:
                value = _convert_numbers(name, value, declared.dtype)
            tensor = fill_random(value, generator)
            inputs.append(tensor.copy() if isinstance(tensor, np.ndarray) else tensor)
        return inputs


def _convert_numbers(name: str, numbers: list[object], dtype: str) -> object:
    try:
        if (
            DTYPES[dtype].kind not in ("float", "complex")
            and np.asarray(numbers).dtype.kind == "f"
            and np.size(np.asarray(numbers))
        ):
            raise ValueError("the dtype is not floating-point")
        return make_array(numbers, dtype)
    except (opreg.CallError, ValueError) as error:
        raise click.UsageError(
            f"{name} is {dtype}, and cannot be {truncate_repr(numbers)}: {error}"
        ) from None


def _make_static_type(name: str, declared: opreg.TensorType) -> opreg.TensorType:
    """Return `declared` with a default size for each symbolic or unknown dim."""
    if declared.dtype in (None, "variant") or declared.shape is None:
        raise click.UsageError(f"pass {name}=VALUE, because a random input cannot be a {declared}")
    sizes = dict.fromkeys(re.findall(r"[A-Za-z_]\w*", declared.text), DEFAULT_DIM_SIZE)
    shape = [
        dim.substitute(sizes) if isinstance(dim, Dim) else DEFAULT_DIM_SIZE if dim is None else dim
        for dim in declared.shape
    ]
    return opreg.TensorType(declared.dtype, shape, declared.format)
