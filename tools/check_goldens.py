"""Runs the goldens of a CANN checkout on their own table rows, and counts the ops that work.

    python tools/check_goldens.py ops-nn --max-elements 65536 --rows 3

An op runs if its smallest valid rows with elements all return the inferred shapes and dtypes.
"""

import argparse
import sys
from collections import Counter

from opreg.define.loader import DefinitionLoader
from opreg_codegen.diff.golden_runs import GoldenRunner, RunLimits

MIN_SHARE = 0.85


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("checkouts", nargs="+", help="trees or op directories")
    parser.add_argument("--max-elements", type=int, default=2**20, help="of a row's tensors")
    parser.add_argument("--rows", type=int, default=sys.maxsize, help="how many rows of each op")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each op")
    parser.add_argument("--exclude", action="append", default=[], help="a glob of directories")
    options = parser.parse_args()
    loader, counts = DefinitionLoader(), Counter[str]()
    for checkout in options.checkouts:
        loader.read(checkout, options.exclude)
    with GoldenRunner(RunLimits(options.max_elements, options.rows), options.timeout) as runner:
        for spec in (loader.get_operator(spec).spec for spec in loader.specs):
            if spec.reference and spec.workloads:
                result = runner.run_golden(spec)
                counts[result.verdict] += 1
                if result.verdict != "ran":
                    print(f"{spec.name}: {result.verdict}: {result.message}", flush=True)
    total = counts["ran"] + counts["failed"] + counts["no valid row"]
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    print(f"{counts['ran']} of {total} ops with a golden, a table and their imports ran")
    return int(counts["ran"] < MIN_SHARE * total or not total)


if __name__ == "__main__":
    sys.exit(main())
