"""Obtains the record dump of a file, and adds its definitions to a loader."""

import json
import os

from opreg.define.loader import DefinitionLoader
from opreg.support.errors import DefinitionError, Location, Problem
from opreg_codegen.mlir import tblgen
from opreg_codegen.mlir.reader.dialects import MALFORMED_RECORD_ERRORS, DumpImporter
from opreg_codegen.mlir.reader.records import RecordDump


def read_file(path: str, content: bytes, loader: DefinitionLoader) -> None:
    """Read a `.td` file or a JSON dump into `loader`, which also receives the diagnostics."""
    spec_count, diagnostic_count = len(loader.specs), len(loader.problems)
    included = None
    try:
        if path.lower().endswith(".td"):
            content, included = tblgen.dump_records(path, content, loader.include, loader.defines)
            loader.vendor_files.update(included)
        document = json.loads(content)
        if not isinstance(document, dict) or "!instanceof" not in document:
            loader.report_error(path, "this is not the output of llvm-tblgen --dump-json")
            return
        DumpImporter(RecordDump(document, path, included), loader).read_dialects()
    except DefinitionError as error:
        loader.problems += error.problems or [Problem(Location(path), str(error))]
    except json.JSONDecodeError as error:
        loader.problems.append(Problem(Location(path, error.lineno), f"bad JSON: {error.msg}"))
    except MALFORMED_RECORD_ERRORS as error:
        loader.report_error(path, f"its records are not those of MLIR's ODS ({error!r})")
    _remove_duplicates(loader, spec_count, diagnostic_count)


def _remove_duplicates(loader: DefinitionLoader, spec_count: int, diagnostic_count: int) -> None:
    """Remove ops and diagnostics that were already read through another file's include."""

    def normalize_location(location: Location) -> tuple[str, int]:
        return os.path.abspath(location.file), location.line

    earlier_ops = {
        (spec.qualified_name, normalize_location(spec.location))
        for spec in loader.specs[:spec_count]
    }
    earlier_diagnostics = {
        (normalize_location(diagnostic.location), *diagnostic[1:])
        for diagnostic in loader.problems[:diagnostic_count]
    }
    loader.specs[spec_count:] = [
        spec
        for spec in loader.specs[spec_count:]
        if (spec.qualified_name, normalize_location(spec.location)) not in earlier_ops
    ]
    loader.problems[diagnostic_count:] = [
        diagnostic
        for diagnostic in dict.fromkeys(loader.problems[diagnostic_count:])
        if (normalize_location(diagnostic.location), *diagnostic[1:]) not in earlier_diagnostics
    ]
