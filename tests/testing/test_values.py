import numpy as np
import pytest

import opreg
from opreg.infer.validity import ElementBounds, find_element_violation
from opreg.model.workload import WorkloadTensor
from opreg.testing import conform
from opreg.testing.cases.coverage import list_scenario_names
from opreg.testing.cases.valid_values import can_satisfy_bounds
from opreg.testing.cases.values import generate_inputs, list_fallback_distributions
from support import T, define_op

PAIR = define_op("inputs: {a: 'float32[M, N]', b: 'float32[M, N]', c: 'float32[N]'}")


def generate_pair(distribution, seed):
    types = [T("float32", [5, 16]), T("float32", [5, 16]), T("float32", [16])]
    return generate_inputs(PAIR.spec, types, None, distribution, np.random.default_rng(seed))


@pytest.mark.parametrize(
    ("distribution", "has_structure"),
    [
        ("zero rows:0", lambda a, b: not (a + b).any(1).all() and not a.any(0).all() and a.any()),
        ("constant rows:0", lambda a, b: not a.std(1).any() and a.std() > 0),
        (
            "negative rows:0",
            lambda a, b: (
                np.signbit(a).all()
                and a[1].max() == 0
                and not np.exp(a[0]).any()
                and (b >= 0).all()
            ),
        ),
        ("large mean:0", lambda a, b: (a.mean(1) > 500 * a.std(1)).all() and a.std(1).all()),
        ("masked rows:0", lambda a, b: np.isinf(a).all(1).any() and np.isinf(b[0, :13]).all()),
        ("shared special:0", lambda a, b: (np.isneginf(a) & np.isneginf(b)).any()),
    ],
)
def test_structure_occurs_at_every_seed_and_only_in_its_group(distribution, has_structure):
    for seed in range(20):
        a, b, c = generate_pair(distribution, seed)
        assert has_structure(a, b)
        assert np.unique(c).size == c.size and np.abs(c).max() < 6


def define_port(dtype, valid):
    return define_op(f"inputs: {{x: {{type: '{dtype}[N]', valid: {valid}}}}}").spec


@pytest.mark.parametrize(
    ("dtype", "valid", "bounds"),
    [
        (
            "int32",
            "{min: 0, first: 0, last: 900, sorted: true}",
            ElementBounds(0, last=900, first=0),
        ),
        ("int64", "{min: 0, max: 9, sentinels: [-100, -1]}", ElementBounds(0, 9)),
        ("int64", "{min: 0, max: 4, unique: true, sentinels: [-1]}", ElementBounds(0, 4)),
        (
            "int8",
            "{min: -9, max: 30, unique: true, first: 3, last: 5}",
            ElementBounds(-9, 30, 5, 3),
        ),
        ("int32", "{unique: true, sorted: true, first: 2}", ElementBounds(first=2)),
        ("uint8", "{max: 7, sorted: true, sentinels: [255, -1]}", ElementBounds(max=7)),
        ("bfloat16", "{min: 0.1, max: 0.9}", ElementBounds(0.1, 0.9)),
    ],
)
def test_generated_elements_are_valid(dtype, valid, bounds):
    spec = define_port(dtype, valid)
    kinds = ["minimum", "maximum", "sentinels", *list_fallback_distributions(spec, "ties")]
    for size in (2, 3, 7, 30):
        tensor_type = T(dtype, [size])
        assert can_satisfy_bounds(spec.inputs[0], tensor_type, bounds)
        for seed, kind in enumerate(kinds * 4):
            (x,) = generate_inputs(
                spec, [tensor_type], [[bounds]], kind, np.random.default_rng(seed)
            )
            wide = opreg.cast(x, "float64")
            assert find_element_violation(spec.inputs[0], wide, bounds) is None, (kind, x)


def test_indices_have_their_extremes_and_sentinels():
    spec = define_port("int64", "{min: 0, max: 99999, sentinels: [-100]}")

    def generate(kind, seed=0):
        arguments = [T("int64", [12])], [[ElementBounds(0, 99_999)]], kind
        return set(generate_inputs(spec, *arguments, np.random.default_rng(seed))[0])

    assert all({0, 99_999, -100} < generate("normal", seed) for seed in range(20))
    assert [generate(kind) for kind in ("minimum", "maximum", "sentinels")] == [
        {0},
        {99_999},
        {-100},
    ]


def test_workload_ranges_and_values_are_used():
    tensors = (
        WorkloadTensor("float32", (9, 9), value_range=(2, 3), required_values=(-7.5,)),
        WorkloadTensor("float32", (9, 9), value_range=(np.inf, np.inf)),
        WorkloadTensor("float32", (2,), values=(4, 5)),
    )
    types = [T(tensor.dtype, tensor.shape) for tensor in tensors]
    a, b, c = generate_inputs(PAIR.spec, types, None, "normal", np.random.default_rng(0), tensors)
    assert (np.count_nonzero(a == -7.5), np.count_nonzero((a >= 2) & (a <= 3))) == (1, 80)
    assert np.isposinf(b).all() and c.tolist() == [4, 5]


def test_refused_values_are_counted_and_replaced():
    def check_targets(x):
        if ((x < 0) & (x != -100)).any():
            raise opreg.CallError("a target is negative")
        return x

    op = define_op(
        "inputs: {x: {type: 'int64[N]', valid: {min: -100, max: 9}}}\noutputs: {y: 'int64[N]'}",
        check_targets,
    )
    seen = set()
    report = conform(op, lambda x: seen.update(x.tolist()) or x.copy(), level="quick")
    assert report.ok and {-100, 0, 9} < seen
    assert any("a target is negative" in text for o in report.outcomes for text in o.refusals)


@pytest.mark.parametrize(
    ("declaration", "output", "reference", "message"),
    [
        ("sums: M", "float32[N]", lambda x: x.sum(0), None),
        ("splits: N", "float32[M, N]", lambda x: x.cumsum(0), None),
        ("sums: M", "float32[N]", lambda x: x.mean(0), "'sums' is wrong: with dim 0 of 'x' cut"),
        ("sums: M", "int64[N]", lambda x: x.argmin(0), "summed results differ"),
        ("splits: [M, N]", "float32[M, N]", lambda x: x.cumsum(1), "'splits' is wrong: with dim 1"),
    ],
)
def test_sharding_declaration_is_checked(declaration, output, reference, message):
    op = define_op(
        f"inputs: {{x: 'float32[M, N]'}}\noutputs: "
        f"{{y: '{output}'}}\nrequire: [M >= 1]\n{declaration}",
        reference,
    )
    report = conform(op, "numpy", level="quick", max_failures=1)
    assert report.ok == (message is None)
    assert all(f.check == "sharding" and message in f.message for f in report.failures)


def test_narrow_integers_are_extreme_in_all_inputs_at_once():
    spec = define_op("inputs: {a: 'int8[N]', b: 'uint8[N]'}").spec
    types = [T("int8", [9]), T("uint8", [9])]
    a, b = generate_inputs(spec, types, None, "largest magnitude", np.random.default_rng(0))
    assert (set(a), set(b)) == ({-128}, {255})


def test_kernel_that_multiplies_unused_rows_by_zero_fails():
    op = define_op(
        """
        inputs: {x: 'float32[S, D]', length: {type: 'int32[]', valid: {min: 0, max: S}}}
        outputs: {y: 'float32[D]'}
        """,
        lambda x, length: x[:length].sum(0),
    )
    others = [name for name in list_scenario_names() if name != "unused elements"]
    assert conform(op, lambda x, length: x[:length].sum(0), exclude=others).ok

    def kernel(x, length):
        return (np.arange(len(x)) < length).astype(x.dtype) @ x

    (failure,) = conform(op, kernel, exclude=others, max_failures=1).failures
    assert "with NaN in 'x' at [" in failure.message
