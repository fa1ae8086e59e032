"""Reads the workload files that an op's definition names."""

import os
import warnings
from pathlib import PurePath
from typing import Any

from opreg.infer.importing import resolve_relative_path
from opreg.model.spec import OpSpec
from opreg.model.workload import Workload
from opreg.runtime.operator import Operator
from opreg.support.errors import DefinitionWarning
from opreg.support.name_folding import fold_name
from opreg.workloads.binding import BoundWorkload, bind_workloads
from opreg.workloads.files import read_workloads


def read_own_workloads(spec: OpSpec) -> list[Workload]:
    """Return the op's rows in the files of its `workloads` key, under its qualified name."""
    workloads = []
    for relative_path in spec.workloads:
        path = resolve_relative_path(spec.location.file, relative_path)
        # An invalid row has its `error`, which is reported when the row is bound.
        with warnings.catch_warnings(action="ignore", category=DefinitionWarning):
            rows = read_workloads(path)
        names = {fold_name(spec.name), fold_name(spec.qualified_name)}
        if not any(fold_name(row.op) in names for row in rows):
            # A table may name the op as its directory is named.
            names = set(map(fold_name, PurePath(os.path.abspath(path)).parts))
        workloads += [
            row._replace(op=spec.qualified_name) for row in rows if fold_name(row.op) in names
        ]
    return workloads


def bind_on_any_target(
    operator: Operator[Any], workload: Workload
) -> tuple[str | None, BoundWorkload] | None:
    """Return the first target on which `workload` is valid, and its binding there."""
    for target in (None, *(item.name for item in operator.spec.targets)):
        for bound in bind_workloads(operator, [workload], target):
            if bound.error is None:
                return target, bound
    return None
