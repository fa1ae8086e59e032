"""Loading and validating YAML. Every round has new ops, so no cache has seen them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

import opreg
from corpus import format_yaml, make_ops
from timing import Row, measure_best

ROUNDS = 7


def measure_rows() -> Iterator[Row]:
    for count in (20, 200, 2_000):
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, f"{seed}.yaml") for seed in range(ROUNDS + 1)]
            for seed, path in enumerate(paths, count):
                path.write_text(format_yaml(make_ops(count, seed)))
            opreg_paths, peer_paths = iter(paths), iter(paths)
            seconds, peer_seconds = measure_best(
                ROUNDS,
                lambda files=opreg_paths: opreg.load(next(files)),
                lambda files=peer_paths: yaml.load(next(files).read_bytes(), yaml.CSafeLoader),
            )
        yield Row(
            f"Loading and validating {count:,} ops", seconds, "yaml.load (C)", peer_seconds, 1.5
        )
