"""Compares a kernel's output with the golden, under a tolerance profile."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opreg.numerics.storage import NDArray
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg.testing.error_model import Criteria, Exemption
from opreg.testing.float64_reference import is_inexact, widen_floats
from opreg.testing.golden import ExpectedOutput, is_equal
from opreg.testing.standards import (
    STANDARDS,
    Criterion,
    Difference,
    Evaluation,
    Tolerance,
    compute_error,
    compute_ratios,
    evaluate_tolerance,
    to_float64,
)

__all__ = ["PROFILES", "Comparator", "Comparison", "Profile", "Tolerance"]

type Profile = str | Tolerance
"""A name in PROFILES, or a Tolerance."""

_MIN_SIZE_FOR_MEAN = 64
LARGEST_FLOATS = {"float16": 65504.0, "bfloat16": 255 * 2.0**120, "float32": 3.4028235e38}


class Comparison(NamedTuple):
    ratio: float
    """The largest ratio of an element's error to its error bound."""
    failure: str | None = None


def _evaluate_default(difference: Difference) -> Evaluation:
    """Apply the output's error model. See Note [lazy error bounds]."""
    expected = difference.expected
    if expected.error_model is None:
        return Evaluation(compute_ratios(difference.error, 0))
    all_criteria = expected.error_model.iter_criteria()
    criteria = next(all_criteria)
    if is_inexact(expected.dtype):  # This decides most comparisons, and needs no rounded golden.
        ratios = np.abs(difference.actual - expected.golden) / criteria.error_bound
        if ratios.max() <= 1 and not _find_mean_violation(ratios, criteria):
            return Evaluation(np.asarray(ratios))
    error = _compute_excess_error(difference)
    while True:
        ratios = compute_ratios(error, criteria.error_bound)
        if is_inexact(expected.dtype):
            failure = _find_mean_violation(ratios, criteria)
        elif (count := np.count_nonzero(ratios)) > criteria.max_mismatches:
            failure = f"{count} elements differ, and rounding explains {criteria.max_mismatches}"
        else:
            failure = None
        worst = ratios.max()
        is_decided = (worst <= 1 and not failure) or worst >= criteria.max_growth
        if is_decided or (looser := next(all_criteria, None)) is None:
            return Evaluation(ratios, failure)
        criteria = looser


def _find_mean_violation(ratios: NDArray, criteria: Criteria) -> str | None:
    if ratios.size < _MIN_SIZE_FOR_MEAN or (mean := ratios.mean()) <= criteria.max_mean_ratio:
        return None
    return (
        f"the errors are systematic: their mean is {mean:.2g} of the error bound, "
        f"over {criteria.max_mean_ratio}"
    )


def _compute_excess_error(difference: Difference) -> NDArray:
    """Return the error that rounding to the output's dtype does not explain."""
    expected, actual, rounded = difference.expected, difference.actual, difference.rounded
    golden = to_float64(expected.golden)
    error = np.fmin(difference.error, compute_error(actual, to_float64(expected.reference)))
    # Near a rounding tie, both neighbors are almost equally far from the golden.
    distance = np.abs(actual - golden)
    error = np.fmin(error, np.fmin(distance, np.abs(distance - np.abs(rounded - golden))))
    if expected.dtype in LARGEST_FLOATS and (is_infinite := np.isinf(actual)).any():
        # A result overflows if it is slightly above a golden that is near the largest float.
        margin = np.maximum(LARGEST_FLOATS[expected.dtype] - np.sign(actual) * golden, 0)
        error = np.where(is_infinite & np.isfinite(golden), np.fmin(error, margin), error)
    return np.asarray(error)


PROFILES: dict[str, Criterion] = {"default": _evaluate_default, **STANDARDS}


def _get_criterion(profile: Profile) -> Criterion:
    if isinstance(profile, Tolerance):
        if not all(0 <= value < math.inf for value in profile):
            raise CallError(
                f"rtol and atol must be finite and at least 0, got {truncate_repr(profile)}"
            )
        return partial(evaluate_tolerance, profile)
    if profile not in PROFILES:
        raise CallError(format_unknown_name("tolerance profile", profile, PROFILES))
    return PROFILES[profile]


class Comparator:
    """Compares outputs under one profile, with overrides by output name."""

    def __init__(
        self, profile: Profile, overrides: Mapping[str, Profile], output_names: Sequence[str]
    ) -> None:
        self._criterion = _get_criterion(profile)
        self._overrides = {name: _get_criterion(value) for name, value in overrides.items()}
        for name in overrides.keys() - set(output_names):
            raise CallError(format_unknown_name("output", name, output_names))

    def compare_output(self, expected: ExpectedOutput, actual: NDArray) -> Comparison:
        """Compare `actual`, which has the expected dtype and is in logical order."""
        if actual.shape != expected.reference.shape:
            shapes = f"{list(actual.shape)}, and the reference's {list(expected.reference.shape)}"
            return Comparison(np.inf, f"output {expected.name!r} has shape {shapes}")
        if not actual.size:
            return Comparison(0)
        criterion = self._overrides.get(expected.name.partition("[")[0], self._criterion)
        with np.errstate(all="ignore"):
            ratios, failure = _evaluate_output(criterion, expected, actual)
        worst = tuple(map(int, np.unravel_index(np.argmax(ratios), ratios.shape)))
        if ratios[worst] > 1:
            failure = (
                f"{np.count_nonzero(ratios > 1)} of {actual.size} elements are out of tolerance"
            )
        if failure is None:
            return Comparison(float(ratios[worst]))
        return Comparison(
            float(ratios[worst]),
            f"output {expected.name!r}: {failure}; the worst is "
            f"{expected.name}[{', '.join(map(str, worst))}] = {_format_element(actual, worst)}, "
            f"where the golden is {_format_element(expected.golden, worst)}",
        )


def _evaluate_output(criterion: Criterion, expected: ExpectedOutput, actual: NDArray) -> Evaluation:
    if expected.scores is not None:
        return Evaluation(np.where(_is_valid_index(expected, actual), 0, np.inf))
    if expected.dtype == "string":
        return Evaluation(np.where(actual == expected.golden, 0, np.inf))
    wide = to_float64(actual)
    if expected.error_model and is_inexact(expected.dtype):
        wide = _replace_exempt_elements(expected, wide)
    return criterion(Difference(expected, actual, wide))


def _replace_exempt_elements(expected: ExpectedOutput, actual: NDArray) -> NDArray:
    """Put the golden in place of each element that is one of the other results that it allows."""
    assert expected.error_model is not None
    golden = expected.golden
    if (is_finite := np.isfinite(golden)).all() or is_equal(actual, golden)[~is_finite].all():
        return actual
    if (exemptions := expected.error_model.find_exemptions()) is None:
        return actual
    is_exempt = (
        (exemptions == Exemption.ANYTHING)
        | (exemptions == Exemption.NAN) & np.isnan(actual)
        | (exemptions == Exemption.ZERO_OR_INFINITY) & ((actual == 0) | np.isinf(actual))
    )
    return np.where(is_exempt, golden, actual)


def _is_valid_index(expected: ExpectedOutput, actual: NDArray) -> NDArray:
    """Return which indices select the same score as the golden's, and are unique in their row."""
    assert expected.scores is not None
    row_shape = (-1, actual.shape[-1] if actual.ndim == expected.scores.ndim else 1)
    scores = expected.scores.reshape(-1, expected.scores.shape[-1])
    indices, golden, reference = (
        array.reshape(row_shape).astype(np.int64)
        for array in (actual, expected.golden, expected.reference)
    )
    actual_scores, golden_scores = (
        np.take_along_axis(scores, array % scores.shape[1], 1) for array in (indices, golden)
    )
    score_error = compute_error(actual_scores, golden_scores)
    is_tied = score_error <= expected.tie_tolerance * np.abs(golden_scores)
    order = indices.argsort(1, kind="stable")
    is_duplicate = np.zeros(indices.shape, bool)
    equals_previous = np.diff(np.take_along_axis(indices, order, 1)) == 0
    np.put_along_axis(is_duplicate, order[:, 1:], equals_previous, 1)
    is_valid: NDArray = is_tied & ~is_duplicate & (indices >= 0) & (indices < scores.shape[1])
    for correct in (golden, reference):
        is_valid |= (indices == correct).all(1, keepdims=True)
    return is_valid.reshape(actual.shape)


def _format_element(array: NDArray, index: tuple[int, ...]) -> str:
    value = widen_floats(np.asarray(array[index], array.dtype)).item()
    return f"{value:.8g}" if isinstance(value, float | complex) else repr(value)
