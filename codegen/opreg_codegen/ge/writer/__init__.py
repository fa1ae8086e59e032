"""Writes each op as an op directory of a CANN repository."""

from collections.abc import Sequence
from functools import partial

from opreg.define.output import MARK, Output
from opreg.infer.rules.program import build_program
from opreg.model.names import make_unique_names, to_cann_name
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg.support.errors import OpregError
from opreg_codegen.ge.writer.inference import (
    RUNTIME_HEADER_NAME,
    list_data_dependent_outputs,
    render_inference,
    render_runtime_header,
)
from opreg_codegen.ge.writer.interface import convert_to_ge_spec
from opreg_codegen.ge.writer.op_def import render_op_def
from opreg_codegen.ge.writer.prototype import render_prototype


def write(specs: Sequence[OpSpec], output: Output) -> None:
    """Add the header, the OpDef and the inference functions of each op to `output`."""
    _check_unique_names(specs)
    op_names = sorted(spec.name for spec in specs)
    stems = dict(zip(op_names, make_unique_names(map(to_cann_name, op_names)), strict=True))
    for spec in specs:
        warn = partial(output.warn, spec)
        try:
            ge_spec = convert_to_ge_spec(spec, warn)
        except ValueError as error:
            warn(f"nothing is generated: {error}")
            continue
        stem, program = stems[spec.name], build_program(spec, build_signature(spec))
        data_dependent_outputs = list_data_dependent_outputs(program)
        texts = {
            f"op_graph/{stem}_proto.h": render_prototype(ge_spec, stem),
            f"op_host/{stem}_def.cpp": render_op_def(ge_spec, stem, data_dependent_outputs, warn),
            f"op_host/{stem}_infershape.cpp": render_inference(spec, ge_spec, program, warn),
        }
        for name, text in texts.items():
            if text is not None:
                output.files[f"{stem}/{name}"] = f"// {MARK}\n{text}"
                output.file_specs[f"{stem}/{name}"] = [spec]
    if any(name.endswith("_infershape.cpp") for name in output.files):
        output.files[RUNTIME_HEADER_NAME] = f"// {MARK}\n{render_runtime_header()}"
        output.file_specs[RUNTIME_HEADER_NAME] = []


def _check_unique_names(specs: Sequence[OpSpec]) -> None:
    specs_by_name: dict[str, OpSpec] = {}
    for spec in specs:
        if (other := specs_by_name.setdefault(spec.name, spec)) is not spec:
            raise OpregError(
                f"{spec.location}: GE has no dialects, so {other.qualified_name} and "
                f"{spec.qualified_name} would be one op; generate them into separate directories"
            )
