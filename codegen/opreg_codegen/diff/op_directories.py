"""The findings about the files of op directories other than their definitions.

Only some trees need the case search, the table reader or a worker, so those are imported on use.
"""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opreg.define.source_formats import NATIVE_SOURCE, get_source
from opreg.model.spec import OpSpec
from opreg.runtime.operator import Operator
from opreg.support.errors import DefinitionWarning, Location
from opreg_codegen.diff.binary_configs import compare_binary_config
from opreg_codegen.diff.difference import Difference
from opreg_codegen.ge.op_directory.completion import complete_op, find_golden, list_tables
from opreg_codegen.ge.op_directory.golden_index import find_undefined_names
from opreg_codegen.ge.op_directory.layout import list_binary_configs
from opreg_codegen.ge.op_directory.merging import OpParts, merge_parts

_MIN_PARALLEL_TABLE_COUNT = 16


def has_files_to_compare(parts: OpParts) -> bool:
    return bool(list_tables(parts) or list_binary_configs(parts.directory))


def compare_directory_files(directories: Sequence[OpParts]) -> Iterator[list[Difference]]:
    """Yield the findings about each op's tables, kernel lists and golden, which is not run."""
    table_count = sum(bool(list_tables(parts)) for parts in directories)
    if table_count < _MIN_PARALLEL_TABLE_COUNT:
        return map(_list_differences, directories)
    from opreg.support.forking import map_in_processes

    return map_in_processes(_list_differences, directories)


def _list_differences(parts: OpParts) -> list[Difference]:
    return list(_iter_differences(parts))


def _iter_differences(parts: OpParts) -> Iterator[Difference]:
    name = parts.main.name
    if list_tables(parts):
        # A contradiction of the header is a finding of its own, and must not hide those of rows.
        op_def_only = parts._replace(main=merge_parts(parts), header=None)
        with warnings.catch_warnings(action="ignore", category=DefinitionWarning):
            from opreg_codegen.diff.case_tables import compare_tables

            differences = list(compare_tables(Operator(complete_op(op_def_only).spec)))
        yield from differences
    if get_source(parts.main).is_implementation:
        for path in list_binary_configs(parts.directory):
            yield from compare_binary_config(parts.main, path)
    if golden := find_golden(parts):
        for word, line in find_undefined_names(golden.location.file).items():
            message = f"the golden's file uses the name {word!r}, which it does not define"
            location = Location(golden.location.file, line)
            yield Difference(name, "golden_name", "", word, word, None, message, location, None)


def compare_native_rules(
    pairs: Sequence[tuple[OpSpec, OpSpec]], directories: Sequence[OpParts]
) -> list[Difference]:
    """Compare the rules of each of opreg's own definitions with the InferShape of its pair."""
    parts_by_spec = {id(spec): parts for parts in directories for spec in parts.specs}
    matches = {
        (id(own), id(parts)): (own, parts)
        for pair in pairs
        for own, other in (pair, pair[::-1])
        if get_source(own) == NATIVE_SOURCE and (parts := parts_by_spec.get(id(other)))
    }
    if not matches:
        return []
    from opreg_codegen.diff.shape_rules import compare_shape_rules

    with warnings.catch_warnings(action="ignore", category=DefinitionWarning):
        return [item for match in matches.values() for item in compare_shape_rules(*match)]


def run_goldens(directories: Sequence[OpParts], verdicts: Counter[str]) -> Iterator[Difference]:
    """Yield a finding for each golden that fails or returns other shapes than are inferred."""
    from opreg_codegen.diff.golden_runs import GoldenRunner, RunLimits

    with GoldenRunner(RunLimits()) as runner:
        for parts in directories:
            if (golden := find_golden(parts)) and list_tables(parts):
                spec = complete_op(parts).spec
                location = Location(os.path.abspath(spec.location.file), spec.location.line)
                result = runner.run_golden(replace(spec, location=location))
                verdicts[result.verdict] += 1
                if result.verdict == "failed":
                    yield Difference(
                        *(spec.name, "golden_run", "", "", None, None, result.message),
                        *(golden.location, None),
                    )
