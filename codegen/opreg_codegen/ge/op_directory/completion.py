"""Adds an op directory's InferShape, golden and case tables to its op."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from opreg.define.discovery import CombinedOp, CompletedOp
from opreg.model.spec import OpSpec
from opreg.support.errors import Problem
from opreg.support.name_folding import fold_name
from opreg_codegen.ge.infershape import add_inference
from opreg_codegen.ge.infershape.discovery import read_source
from opreg_codegen.ge.op_directory.golden_index import Registration, find_registrations
from opreg_codegen.ge.op_directory.layout import list_csv_files, list_python_files
from opreg_codegen.ge.op_directory.merging import (
    OpParts,
    group_parts,
    merge_parts,
    refuse_contradictions,
)


def combine_specs(specs: Sequence[OpSpec], root: str) -> Iterator[CombinedOp]:
    """Yield one op for each op directory's definitions among `specs`."""
    for parts in group_parts(specs, root):
        yield CombinedOp(merge_parts(parts), parts.specs, partial(complete_op, parts))


def complete_op(parts: OpParts) -> CompletedOp:
    """Return the op of `parts` with all that its directory gives it. No code of the tree runs."""
    inference = add_inference(merge_parts(parts), parts.directory)
    spec = refuse_contradictions(inference.spec, parts)

    def make_relative(path: str) -> str:
        return os.path.relpath(path, os.path.dirname(spec.location.file)).replace(os.sep, "/")

    golden = find_golden(parts)
    reference = f"{make_relative(golden.location.file)}:{golden.op_name}" if golden else None
    tables = tuple(map(make_relative, list_tables(parts)))
    spec, warnings = replace(spec, reference=reference, workloads=tables), []
    if inference.kind == "unsupported":
        message = f"its InferShape cannot be evaluated, so ranks are unknown: {inference.reason}"
        warnings.append(Problem(inference.location or spec.location, message, spec.name, True))
    return CompletedOp(spec, inference.kind, warnings)


def _list_op_names(parts: OpParts) -> list[str]:
    """Return the folded names by which tests may refer to the op."""
    directory_name = os.path.basename(os.path.abspath(parts.directory))
    return [fold_name(parts.main.name), *[fold_name(directory_name)] * parts.is_only_op]


def find_golden(parts: OpParts) -> Registration | None:
    """Return the registration of the op's golden. A file named golden.py has priority."""
    files = sorted(list_python_files(parts.directory), key=lambda f: not f.endswith("/golden.py"))
    names = _list_op_names(parts)
    goldens = (item for file in files for item in find_registrations(file) if item.role == "golden")
    return next((golden for golden in goldens if fold_name(golden.op_name) in names), None)


def list_tables(parts: OpParts) -> list[str]:
    """Return the op's kernel tables. API tables describe aclnn functions, and not the op."""
    tables = []
    for path in list_csv_files(parts.directory):
        text = fold_name(read_source(path).replace(b"\0", b"").decode(errors="replace"))
        is_kernel_table = "inputshapes" in text and "opname" in text and "apiname" not in text
        patterns = [
            rf"[,;|\t\n][ \"]*{re.escape(name)}[ \"]*[,;|\t\r\n]" for name in _list_op_names(parts)
        ]
        if is_kernel_table and any(re.search(pattern, text) for pattern in patterns):
            tables.append(path)
    return tables
