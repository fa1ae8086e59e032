"""arith.constant."""

import numpy as np

from opreg.numerics.storage import NDArray


def constant(*, value: object, result_type: object) -> NDArray:
    return np.array(value)
