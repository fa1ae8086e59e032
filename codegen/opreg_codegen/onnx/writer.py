"""Writes each dialect as a module that registers its ops with onnx when imported."""

from collections.abc import Sequence

from opreg.define.output import Output, by_file
from opreg.interop.onnx.signature import OnnxSignature, iter_limitations
from opreg.model.spec import OpSpec
from opreg_codegen.python import assign_op_names, emit_dialect_module


def write(specs: Sequence[OpSpec], output: Output) -> None:
    for file_name, ops in by_file(specs, "_onnx.py").items():
        lines = []
        for spec, names in zip(ops, assign_op_names(ops), strict=True):
            try:
                notes = list(iter_limitations(OnnxSignature(spec)))
            except ValueError as error:
                notes = [f"it is not registered: {error}"]
            else:
                lines.append(f"    opreg.to_onnx({names.function}),\n")
                if not spec.reference:
                    notes.append("it has no reference, so onnx.reference cannot run it")
            output.warn(spec, *notes)
        output.files[file_name] = (
            f"{emit_dialect_module(ops, output)}\n\nONNX_OPS = [\n{''.join(lines)}]\n"
            '"""For the `new_ops` of onnx.reference.ReferenceEvaluator."""\n'
        )
