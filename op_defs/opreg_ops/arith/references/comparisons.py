"""Comparisons and selection."""

import numpy as np

from opreg.numerics.storage import NDArray
from opreg_ops.arith.references.common import BinaryFunction, to_signed, view_as_unsigned

_COMPARISONS: dict[str, BinaryFunction] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def compare_integers(lhs: NDArray, rhs: NDArray, *, predicate: object) -> NDArray:
    name = str(predicate)
    operands = map(view_as_unsigned if name.startswith("u") else to_signed, (lhs, rhs))
    return np.asarray(_COMPARISONS[name[-2:]](*operands))


def compare_floats(lhs: NDArray, rhs: NDArray, *, predicate: object, fastmath: object) -> NDArray:
    name, has_nan = str(predicate), np.isnan(lhs) | np.isnan(rhs)
    if name in ("true", "false"):
        return np.full(lhs.shape, name == "true")
    ordered_result = name == "ord" if name in ("ord", "uno") else _COMPARISONS[name[1:]](lhs, rhs)
    return np.where(has_nan, name.startswith("u"), ordered_result)


def select(condition: NDArray, true_value: NDArray, false_value: NDArray) -> NDArray:
    return np.where(condition, true_value, false_value)
