"""Checks opreg against a checkout of real REG_OP headers and OpDefs.

    python tools/check_tree.py CHECKOUT [--expected FILE.jsonl.gz]

Every block must be read. Every op must survive a round trip through YAML and one through its own
format, and generate Python that imports, holds an equal spec and passes `mypy --strict`. An OpDef
that is not read is listed, and is not a failure. Each line of the optional FILE is a block as a C++
compiler evaluated it: its `path` in the checkout, and keys that `opreg show --json` must match.
"""

import argparse
import gzip
import json
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from opreg import Operator, OpSpec
from opreg.define.loader import DefinitionLoader
from opreg.define.output import Output
from opreg.define.source_formats import get_source
from opreg_codegen import python, yaml
from opreg_codegen.ge import reader, writer
from opreg_codegen.saving import save_generated_files


def is_match(expected: Any, actual: Any, key: str = "") -> bool:
    """Compare only the keys that `expected` has, dtypes as sets, and floats as GE's float32."""
    if key == "dtypes":
        return set(expected) == set(actual)
    if isinstance(expected, dict):
        return all(is_match(value, actual[name], name) for name, value in expected.items())
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(is_match, expected, actual))
    if type(expected) is not type(actual):
        return False
    return (
        np.float32(expected) == np.float32(actual) if type(actual) is float else expected == actual
    )


def compare_with_expected(checkout: Path, expected_file: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "opreg_codegen", "show", "--json", str(checkout)]
    shown = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["ops"]
    ops_by_key: dict[tuple[str, str], list[Any]] = {}
    for op in shown:
        path = Path(op["file"]).relative_to(checkout).as_posix()
        ops_by_key.setdefault((path, op["name"]), []).append(op)
    with gzip.open(expected_file) as lines:
        cases = [json.loads(line) for line in lines]
    for case in cases:
        path = case.pop("path")
        if not any(is_match(case, op) for op in ops_by_key.get((path, case["name"]), [])):
            yield f"{path}: {case['name']} is missing, or differs from what was expected"
    print(f"compared {len(cases)} blocks with {expected_file.name}")


def check_ge_round_trip(specs: list[OpSpec], directory: Path) -> Iterator[str]:
    """Write ops with distinct names for GE, and yield those that read back changed."""
    output = Output(str(directory))
    writer.write(specs, output)
    reading = DefinitionLoader(keeps_parts=True)
    for name, text in output.files.items():
        reader.READER.read(name, text.encode(), reading)
    read_back = {(get_source(spec).name, spec) for spec in reading.specs}
    for spec in specs:
        if (
            get_source(spec).name in ("REG_OP", "OpDef")
            and (get_source(spec).name, spec) not in read_back
        ):
            yield f"{spec!r} changes in its own format"


def check_generated_code(specs: list[OpSpec], directory: Path) -> Iterator[str]:
    """Generate YAML and Python for ops with distinct names, and yield what does not round-trip."""
    output = Output(str(directory))
    yaml.write(specs, output)
    python.write(specs, output)
    save_generated_files({str(directory / name): text for name, text in output.files.items()})
    from_yaml = DefinitionLoader(keeps_parts=True)
    from_yaml.read(str(directory / "ge.yaml"))
    yield from map(str, from_yaml.problems)
    members = runpy.run_path(str(directory / "ge.py")).values()
    from_python = {member.spec for member in members if isinstance(member, Operator)}
    for route, read_back in (("YAML", set(from_yaml.specs)), ("Python", from_python)):
        yield from (f"{spec!r} changes in {route}" for spec in specs if spec not in read_back)
    mypy = [sys.executable, "-m", "mypy", "--strict", str(directory / "ge.py")]
    process = subprocess.run(
        mypy, cwd=directory.parent, capture_output=True, text=True, check=False
    )
    if process.returncode:
        yield process.stdout + process.stderr


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--expected", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    reading = DefinitionLoader(keeps_parts=True)
    reading.read(str(arguments.checkout))
    unread = [error for error in reading.errors if error.location.file.endswith("_def.cpp")]
    failures = [str(error) for error in reading.errors if error not in unread]
    if arguments.expected:
        failures += compare_with_expected(arguments.checkout, arguments.expected)
    with tempfile.TemporaryDirectory() as temporary_directory:
        # The nth definition of each name goes into the nth module, so that all are covered.
        for index, layer in enumerate(zip_longest(*reading.group_specs_by_name().values())):
            specs, directory = (
                [spec for spec in layer if spec],
                Path(temporary_directory, str(index)),
            )
            failures += [
                *check_ge_round_trip(specs, directory),
                *check_generated_code(specs, directory),
            ]
    summary = f"{len(reading.specs)} ops read, {len(unread)} OpDefs not, {len(failures)} failures"
    print(*unread, *failures, summary, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
