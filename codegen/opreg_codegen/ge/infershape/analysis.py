"""Applies to an op what its registration states and what abstract runs of its functions show."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from opreg.infer.rules.program import build_program
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg.support.errors import Location
from opreg_codegen.cpp.errors import CppError, CppSymbolicValueError, SymbolicValueError
from opreg_codegen.ge.infershape.abstract_run import iter_abstract_runs
from opreg_codegen.ge.infershape.discovery import SourceFiles
from opreg_codegen.ge.infershape.dtype_rules import (
    DtypeRuleBuilder,
    add_dtype_rule,
    list_open_outputs,
)
from opreg_codegen.ge.infershape.function import find_data_dependent_indices
from opreg_codegen.ge.infershape.program import get_location, load_program
from opreg_codegen.ge.infershape.shape_rules import derive_shape_rules


class Analysis(NamedTuple):
    spec: OpSpec
    has_shape_rules: bool = False
    location: Location | None = None
    error: tuple[Location, str] | None = None
    """The first unsupported code that a run of InferShape reached."""


def analyze_functions(spec: OpSpec, sources: SourceFiles) -> Analysis:
    """Return `spec` with the rules that the functions in `sources` amount to."""
    if sources.dtype_file is not None:
        # Without a rule the dtype stays open, and the caller or the kernel picks it.
        with suppress(CppError, SymbolicValueError):
            spec = _add_dtype_rules(spec, sources.dtype_file)
    return _add_shape_rules(spec, sources.shape_file) if sources.shape_file else Analysis(spec)


def _is_valid(spec: OpSpec) -> bool:
    return not build_program(spec, build_signature(spec), None).errors


def _mark_value_inputs(spec: OpSpec, indices: list[int]) -> OpSpec:
    inputs = [
        port._replace(values=True) if index in indices and port.kind != "dynamic" else port
        for index, port in enumerate(spec.inputs)
    ]
    return replace(spec, inputs=tuple(inputs))


def _add_shape_rules(spec: OpSpec, path: str) -> Analysis:
    location = Location(path)
    try:
        program = load_program(path)
        registration = program.read_registration(spec.name)
        if (function := registration.infer_shape) is None:
            raise CppError(0, f"opreg cannot read the registration of {spec.name}")
        location = program.get_location(function.expression.line)
        spec = _mark_value_inputs(spec, registration.value_inputs)
        derived = derive_shape_rules(
            spec, iter_abstract_runs(spec, program, registration, function)
        )
    except (SymbolicValueError, CppSymbolicValueError):
        derived = None
    except CppError as error:
        return Analysis(spec, error=(get_location(error.line, path), str(error)))
    if derived is None or find_data_dependent_indices(spec, path, registration):
        return Analysis(spec, False, location)
    return (
        Analysis(derived, True, location) if _is_valid(derived) else Analysis(spec, False, location)
    )


def _add_dtype_rules(spec: OpSpec, path: str) -> OpSpec:
    if not (indices := list_open_outputs(spec)):
        return spec
    program = load_program(path)
    registration = program.read_registration(spec.name)
    rules: dict[int, str | None] = {}
    if registration.infer_dtype is not None:
        runs = list(iter_abstract_runs(spec, program, registration, registration.infer_dtype))
        rules = {index: DtypeRuleBuilder(spec, index).build_rule(runs) for index in indices}
    elif registration.copies_first_dtype and spec.inputs and spec.inputs[0].kind == "required":
        rules = dict.fromkeys(indices, f"{build_signature(spec).inputs[0]}.dtype")
    for index, rule in rules.items():
        if rule is not None and _is_valid(candidate := add_dtype_rule(spec, index, rule)):
            spec = candidate
    return spec
