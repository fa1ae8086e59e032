"""Checks opreg's evaluation of InferShape against the unit tests of a CANN checkout.

    python tools/check_infershape.py CHECKOUT [--match TEXT] [--verbose]

Each test_*_infershape*.cpp is run in opreg's C++ evaluator, with its own assertions. Each call that
a passing test made is then repeated through the op's `infer`, which uses the derived rules.
experimental/, examples/ and scripts/ are left out. The exit status is 1 if fewer than 80% of the
tested ops agree, or if a repeated call with concrete shapes gives a different shape.
"""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from infershape_tests.replay import has_unknown_inputs, replay_call
from infershape_tests.runner import Result, TestFileRunner

from opreg import DefinitionWarning, OpSpec
from opreg.define.loader import DefinitionLoader
from opreg_codegen.ge import reader
from opreg_codegen.ge.infershape import Inference, add_inference
from opreg_codegen.ge.infershape.discovery import SourceFiles, find_source_files

MIN_AGREEMENT = 0.8
_EXCLUDED_DIRECTORIES = {"experimental", "examples", "scripts", "tests", "common"}
_IGNORED_INSTANCE_COUNTS = re.compile(r"IrInstanceNum\([^,)]*\)\s*\{\s*return")


def read_specs(files: Iterable[Path]) -> dict[str, OpSpec]:
    loader = DefinitionLoader()
    for file in sorted(files):
        reader.READER.read(str(file), file.read_bytes(), loader)
    return {spec.name: spec for spec in reversed(loader.specs)}


def format_counts(verdicts: Iterable[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())


def classify_op(results: list[Result]) -> str:
    verdicts = {result.verdict for result in results}
    if "disagrees" in verdicts or "unsupported" in verdicts:
        return "disagree" if "disagrees" in verdicts else "unsupported"
    if any(result.verdict == "agrees" and result.shape_calls for result in results):
        return "agree"
    return "have no test that runs" if "not run" in verdicts else "have no test"


class TreeCheck:
    def __init__(self, checkout: Path, match: str, is_verbose: bool) -> None:
        self.is_verbose = is_verbose
        self.directories = [
            directory
            for directory in sorted(
                {p.parent for name in ("op_host", "op_graph") for p in checkout.glob(f"*/*/{name}")}
            )
            if _EXCLUDED_DIRECTORIES.isdisjoint(directory.relative_to(checkout).parts)
            and re.search(match, str(directory))
        ]
        self.prototypes = read_specs(checkout.glob("common/inc/op_graph/*.h"))
        self.inferences: dict[str, Inference] = {}
        self.directory_by_op: dict[str, Path] = {}
        for directory in self.directories:
            headers = read_specs(directory.glob("op_graph/*.h"))
            self.prototypes |= headers
            for name, spec in (headers | read_specs(directory.glob("op_host/*_def.cpp"))).items():
                self.directory_by_op[name] = directory
                self.inferences[name] = add_inference(spec, str(directory))
        fakers = [
            file.read_text() for file in checkout.glob("tests/ut/**/infer_shape_context_faker.cpp")
        ]
        uses_input_counts = not any(map(_IGNORED_INSTANCE_COUNTS.search, fakers))
        prototypes = {name: i.spec for name, i in self.inferences.items()} | self.prototypes
        self.runner = TestFileRunner(self.find_sources, prototypes, uses_input_counts)
        self.current_directory = checkout
        self.replay_verdicts: list[str] = []

    def find_sources(self, op_name: str) -> SourceFiles:
        return find_source_files(
            str(self.directory_by_op.get(op_name, self.current_directory)), op_name
        )

    def print_detail(self, text: str) -> None:
        if self.is_verbose:
            print(text)

    def run_tests(self) -> tuple[list[Result], dict[str, list[Result]]]:
        """Return all results, and those of each op."""
        results, results_by_op = [], defaultdict(list)
        for directory in self.directories:
            self.current_directory = directory
            own_ops = [
                name
                for name, path in self.directory_by_op.items()
                if path == self.current_directory
            ]
            for file in sorted(self.current_directory.glob("tests/ut/**/test_*infershape*.cpp")):
                for result in self.runner.run_file(file):
                    results.append(result)
                    for name in result.op_names or own_ops:
                        results_by_op[name].append(result)
                    if result.verdict == "agrees":
                        self.replay_calls(result)
                    elif result.verdict != "out of scope":
                        self.print_detail(
                            f"{result.verdict}: {file}: {result.name}: {result.detail}"
                        )
        return results, results_by_op

    def replay_calls(self, result: Result) -> None:
        for call in result.shape_calls:
            if call.is_successful and call.op_name in self.inferences:
                verdict, detail = replay_call(self.inferences[call.op_name].spec, call)
                if has_unknown_inputs(self.inferences[call.op_name].spec, call):
                    verdict += " with unknowns"
                self.replay_verdicts.append(verdict)
                if not verdict.startswith(("equal", "no valid call")):
                    self.print_detail(f"{verdict}: {call.op_name}: {result.name}: {detail}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--match", default="", help="a regular expression for the op directories")
    parser.add_argument("--verbose", action="store_true", help="list all that does not agree")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DefinitionWarning)
    check = TreeCheck(arguments.checkout.resolve(), arguments.match, arguments.verbose)
    results, results_by_op = check.run_tests()
    inferences = {name: i for name, i in check.inferences.items() if i.kind != "none"}
    verdicts = {name: classify_op(results_by_op[name]) for name in inferences}
    for name, inference in inferences.items():
        if inference.kind == "unsupported":
            check.print_detail(
                f"unsupported at load: {name}: {inference.location}: {inference.reason}"
            )
        if verdicts[name] != "agree":
            check.print_detail(f"op {name} ({inference.kind}): {verdicts[name]}")
    tested = [verdict for verdict in verdicts.values() if verdict != "have no test"]
    agreement = tested.count("agree") / max(len(tested), 1)
    print(
        f"{len(inferences)} ops have an InferShape: "
        f"{format_counts(i.kind for i in inferences.values())}"
    )
    print(f"ops: {format_counts(verdicts.values())}")
    print(f"tests: {format_counts(result.verdict for result in results)}")
    print(f"calls repeated through infer: {format_counts(check.replay_verdicts)}")
    print(f"{tested.count('agree')} of {len(tested)} tested ops agree ({agreement:.1%})")
    return int(agreement < MIN_AGREEMENT or "different" in check.replay_verdicts)


if __name__ == "__main__":
    sys.exit(main())
