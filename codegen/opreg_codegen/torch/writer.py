"""Writes each dialect as a module that registers its ops with torch.library when imported."""

from collections.abc import Sequence

from opreg.define.output import Output, by_file
from opreg.interop.torch.schema import iter_limitations, make_overloads
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg_codegen.python import assign_op_names, emit_dialect_module


def write(specs: Sequence[OpSpec], output: Output) -> None:
    for file_name, ops in by_file(specs, "_torch.py").items():
        lines = []
        for spec, names in zip(ops, assign_op_names(ops), strict=True):
            try:
                make_overloads(spec, build_signature(spec))
            except ValueError as error:
                notes = [f"it is not registered: {error}"]
            else:
                notes = list(iter_limitations(spec))
                lines.append(f"opreg.to_torch({names.function})\n")
            output.warn(spec, *notes)
        output.files[file_name] = f"{emit_dialect_module(ops, output)}\n\n{''.join(lines)}"
