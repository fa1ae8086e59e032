import sys
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

import opreg
from kernel_bugs.builtin_ops import make_add_rms_norm_kernel
from opreg.testing import Tolerance, to_html, to_junit
from opreg_ops import ge
from support import define_op, expect_call_error

conform = partial(opreg.testing.conform, level="quick")

NEGATE = "types: {T: [float16, float32]}\ninputs: {x: 'T[*B, N]'}\noutputs: {y: 'T[*B, N]'}\n"


def test_modified_input_is_named():
    assert "input 'x1' was changed" in str(
        conform(ge.add_rms_norm, make_add_rms_norm_kernel("an input changed"))
    )


def test_strict_profiles_fail_early_rounding_unless_overridden():
    reports = {
        profile: conform(
            ge.add_rms_norm, make_add_rms_norm_kernel(), profile=profile, target="ascend310p"
        )
        for profile in ("torch", "onnx", "cann_relative")
    }
    assert all(any("float16" in f.row for f in report.failures) for report in reports.values())
    loose = dict.fromkeys(["y", "rstd"], Tolerance(0.02, 1e-3))
    assert conform(ge.add_rms_norm, make_add_rms_norm_kernel(), profile="torch", outputs=loose).ok
    with expect_call_error("unknown output 'rsdt'; did you mean 'rstd'?"):
        conform(ge.add_rms_norm, "numpy", outputs={"rsdt": "torch"})


@pytest.mark.parametrize(
    ("profile", "uniform_error", "single_error", "passes"),
    [
        ("torch", 1.1e-5, 0, True),
        ("torch", 1.2e-5, 0, False),
        ("onnx", 0.9e-3, 0, True),
        ("onnx", 0, 1.1e-3, False),
        ("cann_relative", 0, 9 * 2**-13, True),
        ("cann_relative", 0, 11 * 2**-13, False),
        ("cann_relative", 1.1 * 2**-13, 0, False),
        ("cann_mixed", 1.9 * 2**-13, 0.009, True),
        ("cann_mixed", 0, 0.011, False),
        ("cann_mixed", 2.1 * 2**-13, 0, False),
    ],
)
def test_profile_enforces_published_threshold(profile, uniform_error, single_error, passes):
    op = define_op("outputs: {y: 'float32[200]'}", lambda: np.ones(200))
    result = np.float32(1 + uniform_error + single_error * np.eye(200)[0])
    assert conform(op, result.copy, profile=profile).ok == passes


def test_indices_may_differ_only_between_tied_scores():
    op = define_op(
        "inputs: {x: 'bfloat16[M, N]'}\nrequire: [N >= 3]\n"
        "outputs: {top: {type: 'int64[M, 2]', ties: x}}",
        lambda x: np.argsort(-x, kind="stable")[:, :2],
    )

    def sort_descending(x):  # Of equal scores, the last comes first.
        return np.argsort(
            np.nan_to_num(x.astype("f4"), nan=-np.inf, neginf=-3.4e38), kind="stable"
        )[:, ::-1]

    assert conform(op, lambda x: sort_descending(x)[:, :2]).ok
    assert not conform(op, lambda x: sort_descending(x)[:, [0, 2]]).ok
    assert "ties" in {
        f.scenario for f in conform(op, lambda x: sort_descending(x)[:, [0, 0]]).failures
    }


def test_cases_cover_rows_optional_inputs_attrs_and_valid_values():
    op = define_op(
        """
        inputs:
          x: (int8 | float16)[N]
          order: {type: "int32[N]", optional: true, valid: {min: 0, max: N - 1, unique: true}}
        attrs: {mode: {type: str, choices: [a, b, c]}, k: {type: int, min: 1, max: 7}}
        outputs: {y: [int8, float16]}
        rows: [{x: int8, y: float16}, {x: float16, y: float16}]
        """,
        lambda x, order, *, mode, k: x,
    )
    calls = []

    def kernel(x, order, *, mode, k):
        assert order is None or sorted(order) == list(range(len(x)))
        calls.append((x, order, mode, k))
        return x.astype(np.float16)

    report = conform(op, kernel)
    assert report.ok, report
    xs, orders, modes, ks = zip(*calls, strict=True)
    assert ({x.dtype.name for x in xs}, set(modes)) == ({"int8", "float16"}, set("abc"))
    assert {order is None for order in orders} == {True, False}
    assert {1, 7} <= set(ks) <= set(range(1, 8))
    assert {0, 1, 37} <= set(map(len, xs))
    assert any(not x.flags.c_contiguous for x in xs)
    assert any(np.isnan(x).any() for x in xs)
    invalid_scenarios = " ".join(o.scenario for o in report.outcomes if o.number is None)
    for rule in ("'k' must be at most", "'mode' must be one of", "valid max", "must have shape"):
        assert rule in invalid_scenarios


def test_invalid_values_reach_only_kernels_that_check_values():
    op = define_op(
        "inputs: {i: {type: 'int32[N]', valid: {min: 0, max: 9}}}\noutputs: {y: 'int32[N]'}",
        np.copy,
    )
    with expect_call_error("input 'i' must be at most 9, but has 10 at [1]"):
        op(np.int32([0, 10]))
    assert conform(op, lambda i: i.copy()).ok
    for report in (
        conform(op, opreg.checks_values(lambda i: i.copy())),
        conform(op, lambda i: i.copy(), checks_calls=True),
    ):
        assert {failure.message for failure in report.failures} == {"the call was not refused"}
    assert conform(op, lambda i: op(i), checks_calls=True).ok


def test_unsupported_cases_are_skips_and_all_skipped_is_not_ok():
    op = define_op(NEGATE, np.negative)

    def make_kernel_for(dtype):
        def kernel(x):
            if x.dtype != dtype:
                raise opreg.UnsupportedError("not this dtype")
            return -x

        return kernel

    report = conform(op, make_kernel_for("float32"))
    assert report.ok
    assert {skip.row for skip in report.skips} == {"float16 -> float16"}
    with opreg.backend(fallback=True):
        for skipped in (
            conform(op, make_kernel_for("int8")),
            conform(op, "torch"),
            conform(define_op(NEGATE), np.negative),
        ):
            assert not skipped.ok
            assert "NOTHING RAN" in str(skipped)
            assert ElementTree.fromstring(to_junit([skipped])).find(".//failure") is not None


def test_reports_escape_error_messages():
    def raise_markup(x):
        raise ValueError("<script>\0]]>&")

    report = conform(define_op(NEGATE, np.negative), raise_markup)
    (suite,) = ElementTree.fromstring(to_junit([report]))
    assert len(suite.findall(".//failure")) == int(suite.get("failures")) == len(report.failures)
    assert "<script>" not in to_html([report])


def test_kernel_that_exits_fails():
    report = conform(define_op(NEGATE, lambda x: -x), lambda x: sys.exit(0))
    assert "SystemExit" in report.failures[0].message
