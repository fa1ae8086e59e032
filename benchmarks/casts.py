"""Casts to and from the small floats, beside ml_dtypes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import opreg
from timing import Row, measure_best


def measure_rows() -> Iterator[Row]:
    values = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    for name in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"):
        dtype = opreg.numpy_dtype(name)
        for workload, array, target_dtype, target in (
            ("Decode", values.astype(dtype), np.float32, 0.25),
            ("Encode", values, dtype, 0.6),
        ):
            seconds, peer_seconds = measure_best(
                20, partial(opreg.cast, array, target_dtype), partial(array.astype, target_dtype)
            )
            yield Row(f"{workload} 1M {name}", seconds, "ml_dtypes", peer_seconds, target)
