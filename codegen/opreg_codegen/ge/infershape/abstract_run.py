"""Runs a function on a node about which only the prototype is known.

Each shape, dtype and attr is a symbol whose text is its spelling in the rule language, so the
results can be written as rules. See Note [execution paths].
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from opreg.model.attrs import Attr
from opreg.model.dims import UNKNOWN, make_symbol
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg_codegen.cpp.arithmetic import EnumValue, Float32, Int64
from opreg_codegen.cpp.errors import CppExecutionError, SymbolicValueError
from opreg_codegen.cpp.symbolic import ExecutionPath, Symbolic, iter_paths, make_signed_symbol
from opreg_codegen.ge.infershape import node_values
from opreg_codegen.ge.infershape.context import InferShapeContext, Ports
from opreg_codegen.ge.infershape.program import Program, RegisteredFunction, Registration
from opreg_codegen.ge.infershape.tensors import (
    ContinuousVector,
    Shape,
    Tensor,
    raise_unknown_values,
)

MAX_ANALYSIS_PATHS = 128
MAX_ANALYSIS_STEPS = 30_000
_TENSOR_COUNTS = (2, 1, 3)
"""The lengths that stand for that of a dynamic port."""


class Absence(NamedTuple):
    """The subject of the choice whether an optional input is absent."""

    input_name: str


class AbstractRun(NamedTuple):
    path: ExecutionPath
    context: InferShapeContext
    is_successful: bool


def iter_abstract_runs(
    spec: OpSpec, program: Program, registration: Registration, function: RegisteredFunction
) -> Iterator[AbstractRun]:
    """Yield a run of `function` for each of its paths.

    Raises:
        SymbolicValueError: The paths exceed the limits.
        CppError: A path has unsupported code, or needs the value of a symbol.
    """
    signature, remaining_steps = build_signature(spec), MAX_ANALYSIS_STEPS
    for path in iter_paths(MAX_ANALYSIS_PATHS):
        attrs = [
            _make_attr(attr, keyword, path)
            for attr, keyword in zip(spec.attrs, signature.keywords, strict=False)
        ]
        context = InferShapeContext(
            spec.name,
            Ports(len(spec.inputs), partial(_create_inputs, spec, signature.inputs, path)),
            Ports(len(spec.outputs), partial(_create_outputs, spec, path)),
            attrs + registration.private_attrs,
            partial(node_values.choose_chip, spec, None, path),
        )
        try:
            is_successful = program.run_function(function, context, remaining_steps) is None
        except CppExecutionError:
            is_successful = False
        if (remaining_steps := remaining_steps - program.step_count) <= 0:
            raise SymbolicValueError(f"the paths take more than {MAX_ANALYSIS_STEPS:,} steps")
        yield AbstractRun(path, context, is_successful)


def _make_attr(attr: Attr, keyword: str, path: ExecutionPath) -> object:
    if attr.type.startswith("list"):
        return ContinuousVector(raise_unknown_values)
    if attr.type == "bool":
        return Symbolic(make_symbol(keyword, high=1), bool, path)
    if attr.type in ("int", "dtype"):
        return Symbolic(make_signed_symbol(keyword), Int64, path)
    return Symbolic(UNKNOWN, Float32 if attr.type == "float" else str, path)


def _create_inputs(
    spec: OpSpec, names: tuple[str, ...], path: ExecutionPath, index: int
) -> list[Tensor]:
    kind, name = spec.inputs[index].kind, names[index]
    if kind == "dynamic":
        count = _TENSOR_COUNTS[path.choose(f"len({name})", len(_TENSOR_COUNTS))]
        tensor_names = [f"{name}[{position}]" for position in range(count)]
    else:
        tensor_names = [] if kind == "optional" and path.choose(Absence(name), 2) else [name]
    unknown_format = Symbolic(UNKNOWN, EnumValue, path)
    return [
        Tensor(
            node_values.make_unranked_shape(f"{tensor_name}.shape", path),
            Symbolic(make_symbol(f"{tensor_name}.dtype"), EnumValue, path),
            unknown_format,
            unknown_format,
            raise_unknown_values,
            _raise_unknown_storage_shape if spec.inputs[index].formats else None,
            tensor_name,
        )
        for tensor_name in tensor_names
    ]


def _raise_unknown_storage_shape() -> Shape:
    raise SymbolicValueError("the storage shape depends on the format")


def _create_outputs(spec: OpSpec, path: ExecutionPath, index: int) -> list[Tensor]:
    is_dynamic = spec.outputs[index].kind == "dynamic"
    count = _TENSOR_COUNTS[path.choose(("count", index), len(_TENSOR_COUNTS))] if is_dynamic else 1
    unknown = Symbolic(UNKNOWN, EnumValue, path)
    return [Tensor(Shape(), unknown, unknown, unknown) for _ in range(count)]
