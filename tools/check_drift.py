"""Checks the OpDef reader and `opreg diff` against a checkout of real operators.

    python tools/check_drift.py CHECKOUT [--op-defs FILE.jsonl.gz] [--drift FILE.jsonl]

Each line of --op-defs is an OpDef as a C++ compiler evaluated it. It must be read and agree, or
else be reported. Each line of --drift lists how the header and the OpDef of one op differ, and
`opreg diff` must find all of that. Other findings are printed for manual review.
"""

import argparse
import gzip
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from check_tree import is_match

from opreg.model.dtypes import DTYPE_BY_CODE
from opreg.model.formats import FORMATS
from opreg_codegen.ge.spellings import ATTR_TYPES, DTYPE_BY_TOKEN

KINDS = {1: "optional", 2: "required", 3: "dynamic"}


def run_opreg(*arguments: object) -> tuple[Any, str]:
    command = [sys.executable, "-m", "opreg_codegen", *map(str, arguments), "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    return json.loads(process.stdout), process.stderr


def make_expected_rows(ports: list[Any]) -> list[Any]:
    """Return the rows of `ports`. GE forces a value-dependent or scalar port to ND."""
    columns = {}
    for port in ports:
        is_plain = {"ValueDepend", "Scalar", "ScalarList"} & port.keys() or "Format" not in port
        formats = (
            ["ND"] * len(port["DataType"]) if is_plain else [FORMATS[f] for f in port["Format"]]
        )
        cells = zip(port["DataType"], formats, strict=True)
        columns.setdefault(
            port["name"], [{"dtype": DTYPE_BY_CODE[d], "format": f} for d, f in cells]
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def iter_mismatches(case: Any, op: Any) -> Iterator[str]:
    attrs = [
        {
            "name": attr["name"],
            "type": ATTR_TYPES[attr["type"]],
            "required": attr.get("kind") != 1,
            "default": attr.get("default"),
        }
        for attr in case["attrs"]
    ]
    if not is_match(attrs, op["attrs"]):
        yield "attrs"
    if case["socs"].keys() != op["targets"].keys():
        yield "chips"
        return
    for section in ("inputs", "outputs"):
        ports: dict[str, str] = {}
        for port in (p for config in (case, *case["socs"].values()) for p in config[section]):
            ports.setdefault(port["name"], KINDS[port.get("kind", 2)])
        if list(ports.items()) != [(port["name"], port["kind"]) for port in op[section]]:
            yield section
    for chip, own in {"": case, **case["socs"]}.items():
        merged = {
            (section, port["name"]): port
            for section in ("inputs", "outputs")
            for port in case[section] + own[section]
        }
        rows = (chip and op["targets"][chip]["rows"]) or op["rows"]
        if rows != make_expected_rows(list(merged.values())):
            yield f"the rows of {chip or 'the op'}"


def check_op_defs(checkout: Path, file: Path) -> Iterator[str]:
    with gzip.open(file) as lines:
        cases = [json.loads(line) for line in lines]
    # A search of the checkout would merge each OpDef with its header.
    shown, reported = run_opreg("show", *{checkout / case["file"] for case in cases})
    ops_by_key = {(Path(op["file"]), op["name"]): op for op in shown["ops"]}
    read_count = 0
    for case in cases:
        path = checkout / case["file"]
        if (op := ops_by_key.get((path, case["name"]))) is not None:
            read_count += 1
            yield from (f"{path}: {part} differ" for part in iter_mismatches(case, op))
        elif f"{path}:" not in reported:
            yield f"{path}: neither read nor reported"
    print(f"read {read_count} of {len(cases)} OpDefs")


def make_expected_findings(issue: list[Any]) -> set[tuple[Any, ...]]:
    """Return (kind, item) pairs, with the OpDef's extra dtypes for a dtype difference."""
    match issue:
        case ["dtype_def_wider", _, name, tokens]:
            return {("dtypes", name, frozenset(DTYPE_BY_TOKEN[token] for token in tokens))}
        case ["port_renamed", _, header_names, op_def_names]:
            return {
                ("port_renamed", a)
                for a, b in zip(header_names, op_def_names, strict=True)
                if a != b
            }
        case ["port_count" | "attr_count" as kind, _, header_names, op_def_names]:
            return {
                (kind.replace("count", "missing"), name)
                for name in set(header_names) ^ set(op_def_names)
            }
    return {(issue[0], issue[1])}


def check_drift(checkout: Path, file: Path) -> Iterator[str]:
    expected = {
        (checkout / case["opdef"], finding)
        for case in map(json.loads, file.read_text("utf-8").splitlines())
        for issue in case["issues"]
        for finding in make_expected_findings(issue)
    }
    actual = set()
    for difference in run_opreg("diff", checkout)[0]["differences"]:
        location = difference["right_at"] or difference["left_at"]
        dtypes = [frozenset(difference["right"])] if difference["kind"] == "dtypes" else []
        actual.add(
            key := (Path(location["file"]), (difference["kind"], difference["item"], *dtypes))
        )
        if key not in expected:
            print(f"also found: {location['file']}:{location['line']}: {difference['message']}")
    yield from (f"{path}: not found: {finding}" for path, finding in expected - actual)
    print(f"found {len(expected & actual)} of {len(expected)} differences")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--op-defs", type=Path, metavar="FILE")
    parser.add_argument("--drift", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    failures: list[str] = []
    if arguments.op_defs:
        failures += check_op_defs(arguments.checkout, arguments.op_defs)
    if arguments.drift:
        failures += check_drift(arguments.checkout, arguments.drift)
    print(*failures, f"{len(failures)} failures", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
