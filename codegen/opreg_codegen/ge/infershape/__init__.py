"""Output shapes and dtypes from the InferShape and InferDataType functions of a CANN tree.

`discovery` finds the files, `program` runs a function of them in the C++ evaluator against the
model of GE in `tensors`, `context` and `library`, `shape_rules` and `dtype_rules` turn simple
functions into rules, and `function` is the `infer` function for the others.
"""

import os
from dataclasses import replace
from typing import Literal, NamedTuple

from opreg.model.spec import OpSpec
from opreg.support.errors import Location
from opreg_codegen.ge.infershape.discovery import find_source_files

type InferenceKind = Literal["rule", "evaluated", "unsupported", "none"]


class Inference(NamedTuple):
    """An op with what its InferShape gives it.

    Attributes:
        spec: The op, with its rules and `infer` function.
        kind: "rule" if rules give the shapes, "evaluated" if the function is run for each call,
            "unsupported" if it has code that opreg cannot evaluate, or "none" if there is none.
        location: The registration of the function, or the unsupported code.
        reason: Why the code is unsupported.
        files: The source files that register functions for the op.
    """

    spec: OpSpec
    kind: InferenceKind = "none"
    location: Location | None = None
    reason: str = ""
    files: tuple[str, ...] = ()


def add_inference(spec: OpSpec, op_directory: str, *, analyze: bool = True) -> Inference:
    """Give `spec` the shapes and dtypes of the functions that its tree registers for it.

    Args:
        spec: An op whose ports and attrs are in GE's order. The path in the resulting `infer` is
            relative to its location.
        op_directory: The directory that has the op's op_host and op_graph directories.
        analyze: Whether to parse the functions now and derive rules. Without it, only the file is
            located, the kind is "evaluated" or "none", and no input gains `values: true`.
    """
    sources = find_source_files(op_directory, spec.name)
    inference = Inference(spec, files=tuple(dict.fromkeys(filter(None, sources))))
    if sources.shape_file is not None:
        directory = os.path.dirname(os.path.abspath(spec.location.file))
        path = os.path.relpath(sources.shape_file, directory).replace(os.sep, "/")
        inference = inference._replace(
            spec=replace(spec, infer=f"{path}:{spec.name}"),
            kind="evaluated",
            location=Location(sources.shape_file),
        )
    if not (analyze and inference.files):
        return inference
    # Deferred, as a load that does not analyze needs no evaluator.
    from opreg_codegen.ge.infershape.analysis import analyze_functions

    analysis = analyze_functions(inference.spec, sources)
    if analysis.error is not None:
        return Inference(analysis.spec, "unsupported", *analysis.error, inference.files)
    kind = "rule" if analysis.has_shape_rules else inference.kind
    return Inference(analysis.spec, kind, analysis.location, "", inference.files)
