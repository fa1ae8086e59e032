import re

import numpy as np
import pytest
import torch

from kernel_bugs.gradients import SUBJECTS
from opreg.testing import conform
from opreg.testing.cases.layouts import LAYOUT_SCENARIOS
from opreg.testing.cases.values import VALUE_SCENARIOS
from support import define_op

UNARY = "inputs: {x: 'float32[M, N]'}\noutputs: {y: 'float32[M, N]'}\nrequire: [N >= 1]"
REDUCTION = UNARY.replace("y: 'float32[M, N]'", "y: 'float32[M]'")
SMALL_SCENARIOS = [scenario.name for scenario in (*VALUE_SCENARIOS, *LAYOUT_SCENARIOS)]
CHECKS = {
    "input gradient written over the upstream gradient": "inputs",
    "gradient written over the saved logits": "inputs",
    "absent upstream gradient not handled": "backward",
}


def conform_torch(op, kernel, **options):
    return conform(op, kernel, **{"arrays": "torch", "gradients": True, "level": "quick"} | options)


@pytest.fixture(autouse=True)
def limit_shrinking(monkeypatch, request):
    if "shrink" not in request.node.name:
        monkeypatch.setattr("opreg.testing.case_runner._MAX_SHRINK_RUNS", 0)


@pytest.mark.parametrize(
    ("subject", "bug"),
    [pytest.param(s, bug.name, id=bug.name) for s in SUBJECTS for bug in s.bugs],
)
def test_planted_bug_is_found(subject, bug):
    options = {"level": "standard"} if "weight" in bug or "sigmoid" in bug else {}
    if "weight" in bug:  # These need many rows, which come after the other scenarios.
        options["exclude"] = SMALL_SCENARIOS
    report = conform_torch(subject.op, subject.make_kernel(bug), max_failures=1, **options)
    assert [failure.check for failure in report.failures] == [CHECKS.get(bug, "gradient")]


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.op.spec.name)
def test_correct_twin_passes(subject):
    report = conform_torch(subject.op, subject.make_kernel())
    assert report.ok, report


@pytest.mark.parametrize(
    ("body", "reference", "kernel"),
    [
        (UNARY, np.abs, torch.abs),
        (UNARY, lambda x: np.sqrt(np.abs(x)), lambda x: x.abs().sqrt()),
        (UNARY, lambda x: np.tanh(x.astype(np.float32)), torch.tanh),
        (
            REDUCTION,
            lambda x: x.max(1),
            lambda x: x.max(1).values.masked_fill(x.isnan().any(1), np.nan),
        ),
        (REDUCTION, lambda x: np.sqrt((x * x).sum(1)), lambda x: x.square().sum(1).sqrt()),
    ],
    ids=["abs", "infinite slope", "float32 reference", "tied maximum", "norm of zeros"],
)
def test_points_without_a_derivative_pass(body, reference, kernel):
    report = conform_torch(define_op(body, lambda x: reference(x)), lambda x: kernel(x))
    assert report.ok, report


def test_gradient_may_share_the_error_of_the_forward_pass():
    op = define_op(
        "inputs: {x: 'bfloat16[M, N]'}\noutputs: {y: 'bfloat16[M]'}\nrequire: [N >= 1]",
        lambda x: np.logaddexp.reduce(x, -1) - x[:, 0],
    )
    others = [name for name in SMALL_SCENARIOS if name != "peaked rows"]
    report = conform_torch(op, lambda x: -x.log_softmax(-1)[:, 0], exclude=others)
    assert report.ok, report


def define_square(backward):
    op = define_op(UNARY, lambda x: x * x)
    op.backward(backward)
    return op


def test_failure_is_localised_and_shrinks():
    def backward(grad_y, x):
        gradient = 2 * x * grad_y
        gradient[2:3, 20:21] *= 1.01
        return {"x": gradient}

    (failure,) = conform(define_square(backward), "numpy", max_failures=1).failures
    assert failure.call == "x=float32[3, 21]"
    pattern = r"'x' is wrong: at x\[2, 20\] it is (\S+), where the derivative .* is (\S+)"
    actual, expected = map(float, re.search(pattern, failure.message).groups())
    assert actual / expected == pytest.approx(1.01, 1e-3)


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize(
    "multiply",
    [lambda a, b: a.astype(np.float32) * b, lambda a, b: a.mul(b)],
    ids=["numpy", "torch"],
)
def test_declared_backward_runs_on_the_arrays_that_it_takes(multiply, factor):
    op = define_square(lambda grad_y, x: {"x": multiply(grad_y, factor * x)})
    report = conform(op, lambda x: x * x, level="quick", max_failures=1)
    assert [failure.check for failure in report.failures] == ["gradient"] * (factor != 2)


def test_gradients_can_be_turned_off():
    op = define_square(lambda grad_y, x: {"x": grad_y})
    assert not conform(op, "numpy", case=0).ok
    assert conform(op, "numpy", case=0, gradients=False).ok
    assert conform(op, "numpy", case=0, exclude=["gradients"]).ok


def test_missing_gradient_is_not_ok():
    op = define_op(UNARY, lambda x: x * x)
    report = conform(op, "numpy", level="quick", gradients=True)
    assert report.verdict == "INCOMPLETE" and "declares no backward" in report.gaps[0].message
    assert conform_torch(op, lambda x: x.detach() * x.detach(), case=0).failures


def test_backward_of_a_ref_takes_the_old_value():
    def square_in_place(x):
        x *= x

    op = define_op("inputs: {x: 'float32[N]'}\noutputs: {x: 'float32[N]'}", square_in_place)
    op.backward(lambda grad_x, x: {"x": 2 * x * grad_x})
    assert conform(op, "numpy", case=0).ok
    assert conform(op, lambda x: x.mul_(x), arrays="torch", case=0).ok
    op.backward(lambda grad_x, x: {"x": 2 * x * x * grad_x})
    assert conform(op, "numpy", case=0).failures[0].check == "gradient"


@pytest.mark.parametrize("is_conjugated", [True, False])
def test_complex_gradient_follows_torchs_convention(is_conjugated):
    op = define_op(UNARY.replace("float32", "complex64"), lambda x: x * x)
    op.backward(lambda grad_y, x: {"x": 2 * (x.conj() if is_conjugated else x) * grad_y})
    assert conform(op, "numpy", case=0).ok == is_conjugated
