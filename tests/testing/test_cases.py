"""The sizes, modes and gaps of generated cases."""

import sys
from random import Random

import numpy as np
import pytest

import opreg
from opreg.model.workload import Workload, WorkloadTensor
from opreg.testing import conform
from opreg.testing.cases.generation import CaseGenerator
from opreg.testing.cases.records import Case
from opreg.testing.cases.targets import SearchFailure
from support import define_op, expect_call_error

MATRIX = "inputs: {x: 'float32[M, K]'}\noutputs: {y: 'float32[M, K]'}\n"
MODE = "attrs: {mode: {type: int, default: 0, choices: [0, 1]}}\n"


def search_calls(body, level="quick", seed=0):
    """Return the attrs and input shapes of each case, without running a reference."""
    generator = CaseGenerator(define_op(body).operator, seed, None, level=level)
    space, calls = generator.solver.space, []
    for number, target in enumerate(generator.coverage_targets):
        result = generator.solver.find_assignment(target, Random(number))
        if isinstance(result, SearchFailure):
            assert result.reason == "forbidden", (target.describe(), result)
            continue
        call = space.get_keywords(result)
        for port, argument in zip(space.spec.inputs, space.get_input_types(result), strict=True):
            call[port.name] = getattr(argument, "shape", argument)
            call[f"{port.name}.dtype"] = getattr(argument, "dtype", None)
        calls.append(call)
    return calls


def test_each_dim_reaches_and_passes_each_threshold():
    calls = search_calls(
        "types: {T: [float16, float32]}\n"
        "inputs: {a: 'T[*B, M, K]', b: 'T[K, _]'}\noutputs: {y: 'T[*B, M]'}",
        "standard",
    )
    thresholds = [64, 128, 256, 512, 1024, 2048, 4096, 8192, 32_768, 65_536, 131_072]
    for name, axis, rank in (("a", -1, 2), ("a", -2, 2), ("a", -3, 3), ("b", -1, 2)):
        sizes = [(c[name][axis], c["a.dtype"]) for c in calls if len(c[name]) >= rank]
        assert {size for size, _ in sizes} >= {t + step for t in thresholds for step in (0, 1)}
        assert {dtype for size, dtype in sizes if size > 65_536} == {"float16", "float32"}
    assert any(min(*c["a"][-2:], c["b"][-1]) > 64 for c in calls)
    assert max(np.prod(c["a"]) for c in calls) < 2**22


def test_sizes_meet_rare_dtypes_and_related_attrs():
    calls = search_calls(
        "types: {T: [float16, bfloat16, float32, float64]}\ninputs: {x: 'T[E]'}\n"
        "attrs: {k: {type: int, min: 1}, flag: bool}\noutputs: {y: 'T[k]'}\nrequire: [k <= E]",
        "standard",
    )
    sizes = [call["x"][0] for call in calls if call["x.dtype"] == "float64"]
    assert {size.bit_length() for size in sizes if size % 2} >= set(range(6, 14))
    assert {c["flag"] for c in calls if (c["k"], c["x"]) == (4, (256,))} == {False, True}


def test_dims_beside_a_long_one_stay_short():
    calls = search_calls(
        "inputs: {q: 'float16[H]', k: 'float16[G, S]'}\noutputs: {y: 'float16[H]'}\n"
        "require: [S >= 1 and G >= 1 and H >= G and H % G == 0]",
        "standard",
    )
    assert max(call["q"][0] for call in calls if call["k"][1] > 2048) <= 64


def test_ragged_tiles_of_two_inputs_meet_each_mode():
    calls = search_calls(
        "inputs: {q: 'float16[L, D]', k: 'float16[S, D]'}\nattrs: {causal: bool}\n"
        "outputs: {y: 'float16[L, D]'}",
        "standard",
    )
    lengths = [(c["causal"], c["q"][0], c["k"][0]) for c in calls]
    tiles = {(causal, np.sign(q - k)) for causal, q, k in lengths if min(q, k) > 128 and q % 16}
    assert tiles == {(causal, sign) for causal in (False, True) for sign in (-1, 0, 1)}


@pytest.mark.parametrize(
    ("rule", "is_expected"),
    [
        ("K in [80, 192] and M == 3", lambda sizes: sizes == {(3, 80), (3, 192)}),
        ("K == 128256", lambda sizes: (1, 128_256) in sizes),
        ("M > 65535", lambda sizes: min(sizes)[0] == 65_536),
        ("K <= 777", lambda sizes: 777 in {k for _, k in sizes}),
        ("K % 256 == 0 and M % 256 == 0", lambda sizes: any(m and k > 256 for m, k in sizes)),
        ("K == 3 * M + 1 and M % 7 == 5", lambda sizes: len(sizes) > 1),
    ],
)
def test_constants_of_rules_are_reached(rule, is_expected):
    assert is_expected({call["x"] for call in search_calls(f"{MATRIX}require: ['{rule}']")})


def test_head_counts_differ_but_divide_in_each_layout():
    calls = search_calls(
        """
        inputs: {q: "float16[*Q]", k: "float16[*K]"}
        attrs: {layout: {type: str, default: BND}, heads: {type: int, min: 1}}
        outputs: {y: "float16[*Q]"}
        let: {axis: 1 if layout == 'BND' else 0}
        require:
          - layout in ['BND', 'ND'] and len(Q) == len(layout) and len(K) == len(Q)
          - Q[axis] == heads and K[axis] >= 1 and heads % K[axis] == 0
          - Q[-1] in [64, 96] and K[-1] == Q[-1]
        """
    )
    assert {(c["layout"], len(c["q"])) for c in calls} == {("BND", 3), ("ND", 2)}
    assert {c["q"][-1] for c in calls} == {64, 96}
    assert {c["heads"] // c["k"][-2] for c in calls if c["k"][-2] > 1} >= {1, 2, 3}


def test_list_attrs_of_a_fixed_length_and_empty_tensor_lists_are_found():
    calls = search_calls(
        """
        inputs: {x: "float32[N, H]", scales: {type: "float32[N]", dynamic: true}}
        attrs: {ksize: {type: "list[int]", min: 1}}
        outputs: {y: "float32[N, H - ksize[9] + 1]"}
        require: ["len(ksize) == 10 and ksize[:2] == [1, 7]", "len(scales) in [0, 6]"]
        """
    )
    assert {len(call["scales"]) for call in calls} == {0, 6}
    assert len({call["ksize"] for call in calls}) > 1


def test_offsets_that_no_rule_reads_are_drawn_at_any_length():
    op = define_op(
        """
        inputs:
          x: float32[N]
          ends: {type: "int64[G]", values: true, valid: {min: 0, max: N, sorted: true, last: N}}
        outputs: {y: "float32[N]"}
        """,
        lambda x, ends: x.copy(),
    )
    generator = CaseGenerator(op.operator, 0, None, level="quick")
    cases = filter(None, map(generator.generate_case, range(generator.case_count)))
    assert max(len(set(case.call.inputs[1])) for case in cases) > 8


def test_forbidden_mode_is_no_gap():
    op = define_op(MATRIX + MODE + "require: [mode == 0 or K % 4 == 2 and K % 2 == 1]")
    op.kernel("numpy")(lambda x, *, mode: x * 2)
    assert conform(op, "numpy", level="quick").ok


def test_mode_that_needs_huge_sizes_is_a_gap():
    op = define_op(MATRIX + MODE + "require: [mode == 0 or K > 9000000]", lambda x, *, mode: x * 2)
    report = conform(op, "numpy", level="quick")
    assert report.verdict == "INCOMPLETE"
    assert "with mode=1 is too large" in report.gaps[0].message


def test_mode_that_the_reference_refuses_is_a_gap():
    def double(x, *, mode):
        if mode:
            raise opreg.CallError("mode 1 is not written yet")
        return x * 2

    (gap,) = conform(define_op(MATRIX + MODE, double), "numpy", level="quick").gaps
    assert "with mode=1" in gap.message
    assert "not written yet" in gap.message


def test_contradictory_rules_are_named():
    op = define_op(MATRIX + "require: [M >= 1, K > M, K % 2 == 0, K < 2]", np.copy)
    message = conform(op, "numpy", level="quick").gaps[0].message
    assert all(f"requires {rule}" in message for rule in ("M >= 1", "K > M", "K < 2"))


def test_report_with_only_empty_tensors_is_not_ok():
    op = define_op(MATRIX + "require: [M == 0 or K > 9000000]", lambda x: x * 2)
    assert not conform(op, np.zeros_like, level="quick").ok


def sum_pairs(x):
    assert x.size <= 4096
    return np.add.outer(x, x).sum(0)


def copy_in_loop(x):
    assert x.size <= 100_000
    return np.array([np.float64(item) for item in x for _ in range(4)])[::4]


@pytest.mark.parametrize(("reference", "least_size"), [(sum_pairs, 1025), (copy_in_loop, 4097)])
def test_costly_reference_stops_the_sizes_without_a_gap(reference, least_size):
    op = define_op("inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}", reference)
    generator, outer_trace = CaseGenerator(op.operator, 0, None), sys.gettrace()
    results = list(map(generator.resolve_case, range(generator.case_count)))
    assert max(case.sizes["N"] for case in results if isinstance(case, Case)) >= least_size
    missing = [result for result in results if not isinstance(result, Case)]
    assert {(result.reason, result.is_gap) for result in missing} == {("budget", False)}
    assert sys.gettrace() is outer_trace


def test_rows_pass_the_grid_limit_even_if_they_are_long():
    body = "inputs: {x: 'int8[M, N]'}\noutputs: {y: 'int8[M]'}\nrequire: [N > 0 and N % 128 == 0]"
    generator = CaseGenerator(define_op(body, lambda x: x[:, 0].copy()).operator, 0, None)
    targets = generator.coverage_targets
    number = next(n for n, target in enumerate(targets) if target.is_grid_limit)
    assert generator.resolve_case(number).sizes == {"M": 65_537, "N": 128}
    for seed in range(20):
        assignment = generator.solver.find_assignment(targets[number], Random(seed))
        assert max(generator.solver.evaluator.count_elements(assignment)) == 65_537 * 128


def test_case_does_not_depend_on_earlier_cases():
    op = define_op(MATRIX + "require: ['K % M == 5 and K in [77, 131, 200]']", np.copy)
    forward, backward = (CaseGenerator(op.operator, 3, None, level="quick") for _ in range(2))
    numbers = range(0, forward.case_count, 2)

    def get_bytes(generator, number):
        case = generator.generate_case(number)
        return case and (case.sizes, case.call.inputs[0].tobytes())

    expected = [get_bytes(forward, number) for number in numbers]
    assert [get_bytes(backward, number) for number in reversed(numbers)] == expected[::-1]
    assert len(set(map(repr, expected))) > 10


def test_requested_sizes_run_or_are_gaps():
    op = define_op(MATRIX + "require: [K % 2 == 0]", np.copy)
    dims = {"K": [7168, 7, 2**50], "M": [300]}
    generator = CaseGenerator(op.operator, 0, None, level="quick", dims=dims)
    numbers = [
        n for n in range(generator.case_count) if "requested" in generator.get_scenario(n).name
    ]
    first, odd, huge, *_, together, _, _ = map(generator.resolve_case, numbers)
    assert (first.sizes["K"], together.sizes) == (7168, {"M": 300, "K": 7168})
    assert (odd.reason, odd.is_gap, huge.reason, huge.is_gap) == (
        "invalid workload",
        True,
        "too large",
        True,
    )
    assert "K % 2 == 0" in odd.message
    with expect_call_error("unknown dim 'N'"):
        CaseGenerator(op.operator, 0, None, dims={"N": [1]})
    with expect_call_error("did you mean 'large sizes'"):
        CaseGenerator(op.operator, 0, None, exclude=["large size"])


def test_workload_runs_as_given_unless_it_is_too_large():
    body = MATRIX.replace("]'}", "]', bias: {type: 'float32[K]', optional: true}}", 1)
    op = define_op(body, lambda x, bias: x.copy())
    shapes = [(5, 333), (2**24, 2**24)]
    workloads = [Workload("Op", (WorkloadTensor("float32", shape), None), {}) for shape in shapes]
    generator = CaseGenerator(op.operator, 0, None, level="quick", workloads=workloads)
    case, missing = map(generator.resolve_case, range(generator.case_count)[-2:])
    assert (case.call.inputs[0].shape, case.sizes) == ((5, 333), {"M": 5, "K": 333})
    assert (missing.reason, missing.is_gap) == ("too large", True)


def test_large_failure_shrinks_to_its_threshold():
    def copy_on_grid(x):
        assert len(x) <= 65_535
        return x.copy()

    report = conform(define_op(MATRIX, np.copy), copy_on_grid, max_failures=1)
    assert report.failures[0].call == "x=float32[65536, 1]"
