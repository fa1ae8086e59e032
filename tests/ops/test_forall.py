import json
import random
import threading
import time
from itertools import product

import numpy as np
import pytest
import torch

import opreg
from accumulating_insert import accumulate, overlap_add
from mlir import (
    CASES,
    VERDICTS,
    decode_recorded_value,
    needs_mlir,
    run_mlir_opt,
    run_with_mlir_runner,
)
from opreg import ir
from opreg_ops import arith, core, ge, loops, scf, tensor
from opreg_ops.loops import forall
from support import T, define_op, expect_call_error, expect_error, make_zeros

X = np.arange(24, dtype=np.float32).reshape(4, 6)
LOOP_VERDICTS = [case for case in VERDICTS if "shard.s" not in case["text"]]
LOOP_VERDICTS = [c for c in LOOP_VERDICTS if "scf." in c["text"] or "_slice" in c["text"]]


def load_recorded_program(prefix):
    (path,) = CASES.glob(f"{prefix}*.json")
    return path.with_suffix(".mlir").read_text(), json.loads(path.read_text())


def check_runs(module, case):
    for run in case["runs"]:
        results = ir.run(module, case["entry"], *map(decode_recorded_value, run["inputs"]))
        expected = list(map(decode_recorded_value, run["outputs"]))
        for result, expected_result in zip(
            results if expected[1:] else [results], expected, strict=True
        ):
            np.testing.assert_array_equal(result, expected_result, strict=True)


@pytest.mark.parametrize("name", ["v01", "v02", "v03"])
def test_recorded_programs(name):
    text, case = load_recorded_program(name)
    module = ir.parse(text)
    check_runs(module, case)
    assert ir.to_text(module).strip() == text.strip()
    ir.simplify(module)
    check_runs(ir.parse(ir.to_text(module)), case)


@needs_mlir
@pytest.mark.parametrize("name", ["v01", "v02", "v03"])
def test_results_survive_mlir_canonicalization(name):
    text, case = load_recorded_program(name)
    options = ("--canonicalize", "--cse", "--mlir-print-debuginfo")
    check_runs(ir.parse(run_mlir_opt(ir.to_text(ir.parse(text)), *options)), case)


@pytest.mark.parametrize("name", ["x01", "x02"])
def test_recorded_invalid_programs(name):
    text, case = load_recorded_program(name)
    with pytest.raises(opreg.DefinitionError) as caught:
        ir.parse(text)
    assert [problem.location.line for problem in caught.value.problems] == [case["line"]]


@pytest.mark.parametrize("case", LOOP_VERDICTS, ids=lambda case: case["name"])
def test_verifier_matches_recorded_verdicts(case):
    text = "\n".join(line for line in case["text"].split("\n") if '"shard.grid"' not in line)
    try:
        ir.parse(text)
        verdict = "accept"
    except opreg.DefinitionError as error:
        verdict = "reject"
        assert error.problems[0].location.column
    assert case["opreg"] in (verdict, "either")


def make_random_loop(seed):
    """Tiles of random sizes and strides, some ragged, with arithmetic on each."""
    rng = random.Random(seed)
    rank, dtype = rng.randint(1, 3), rng.choice(["int32", "float32"])
    shape = [rng.randint(2, 7) for _ in range(rank)]
    styles = [rng.choice(["tile", "element", "comb", "whole"]) for _ in shape]
    # MLIR 22 crashes in lowering a slice that drops one dim of size 1 and keeps another.
    steps = [rng.randint(2, size) for size in shape]
    starts = [rng.randint(0, 1) for _ in shape]
    ops = [arith.addi, arith.subi, arith.muli, arith.maxsi, arith.xori]
    chain = rng.choices(ops if dtype == "int32" else [arith.addf, arith.subf, arith.mulf], k=3)
    mirrored = [rng.random() < 0.5 for _ in shape]

    def make_index(style, size, step, index):
        if style == "tile":
            return slice(index, loops.minimum(index + step, size) if size % step else index + step)
        return {"element": index, "comb": slice(index, None, step), "whole": slice(None)}[style]

    def body(*arguments):
        indices, (a, b, out, other) = arguments[:rank], arguments[rank:]
        direct_key = [make_index(*item) for item in zip(styles, shape, steps, indices, strict=True)]
        flip = [m and style == "element" for m, style in zip(mirrored, styles, strict=True)]
        mirrored_key = [
            n - 1 - c if f else c for c, f, n in zip(direct_key, flip, shape, strict=True)
        ]
        tile = a[tuple(mirrored_key)]
        for op, source in zip(chain, (b, out, a), strict=True):
            tile = op(tile, source[tuple(direct_key)])
        out[tuple(direct_key)] = tile
        other[tuple(mirrored_key)] = b[tuple(direct_key)]

    ranges = [
        {
            "tile": range(0, size, step),
            "element": range(start, size, step),
            "comb": range(step),
            "whole": range(1),
        }[style]
        for style, size, step, start in zip(styles, shape, steps, starts, strict=True)
    ]
    numbers = np.random.default_rng(seed)
    arrays = [(numbers.standard_normal(shape) * 1000).astype(dtype) for _ in range(4)]
    return opreg.trace(lambda *v: forall(body, *ranges, ins=v[:2], outs=v[2:]), *arrays), arrays


@needs_mlir
def test_random_loops_agree_with_mlir_runner():
    calls = [make_random_loop(seed) for seed in range(40)]
    round_tripped = ir.parse(
        run_mlir_opt(str(ir.Module(**{f"f{i}": c[0] for i, c in enumerate(calls)})))
    )
    for number, ((graph, arrays), expected) in enumerate(
        zip(calls, run_with_mlir_runner(calls), strict=True)
    ):
        for results in (graph(*arrays), ir.run(round_tripped, f"f{number}", *arrays)):
            np.testing.assert_equal([item.view(np.int32) for item in results], expected)


def square_tile(i, j, x, out):
    tile = x[i : i + 2, j : j + 2]
    out[i : i + 2, j : j + 2] = ge.mul(tile, tile)


def test_outs_are_not_modified_and_unwritten_elements_are_kept():
    out = np.full((4, 6), -1, np.float32)
    result = forall(square_tile, range(0, 4, 2), range(0, 4, 2), ins=X, outs=out)
    np.testing.assert_equal(result, np.where(np.arange(6) < 4, X * X, -1))
    assert (out == -1).all()
    for empty in (0, range(3, 1)):
        same = forall(square_tile, empty, 1, ins=X, outs=out)
        assert (same == -1).all() and not np.shares_memory(same, out)


def test_symbolic_size_with_a_partial_last_tile():
    def double_tiles(x):
        def body(i, x, out):
            end = loops.minimum(i + 4, x.size(0))
            out[i:end] = ge.add(x[i:end], x[i:end])

        return forall(body, (0, tensor.dim(x, 0), 4), ins=x, outs=x)

    graph = opreg.trace(double_tiles, T("int32", ("N",)))
    for size, run in product((0, 3, 10), (graph, ir.parse(ir.to_text(graph))["main"])):
        assert run(np.arange(size, dtype=np.int32)).tolist() == list(range(0, 2 * size, 2))


def test_loops_nest():
    def reverse_row(i, x, out):
        def copy_element(j, line, own):
            own[j] = line[5 - j]

        out[3 - i] = forall(copy_element, 6, ins=x[i], outs=out[3 - i])

    np.testing.assert_equal(forall(reverse_row, 4, ins=X, outs=make_zeros(4, 6)), X[::-1, ::-1])


def test_indices_divide_as_in_python():
    def body(i, table, out):
        out[i + 5] = table[(i // 3 + 2) * 3 + i % 3]

    table = np.arange(12, dtype=np.int32)
    assert forall(body, range(-5, 5), ins=table, outs=table[:10]).tolist() == list(range(1, 11))


def test_torch_tensors_run_through_the_host():
    result = forall(
        square_tile, range(0, 4, 2), range(0, 6, 2), ins=torch.tensor(X), outs=torch.zeros(4, 6)
    )
    assert torch.equal(result, torch.tensor(X * X))


def write_overlapping(i, x, out):
    out[i : i + 2] = x[i : i + 2]


def write_twice(i, x, out):
    out[i] = x[i]
    out[i, 2:4] = x[i, :2]


def read_reversed(i, x, out):
    out[i] = out[3 - i]


def write_interleaved(i, x, out):
    out[0, i::3] = x[0, i::3]


def read_in_nested_loop(i, x, out):
    def inner(j, outer, own):
        own[j] = outer[(i + 1) % 4, j]

    out[i] = forall(inner, 6, ins=out, outs=x[i])


def read_whole_output(i, x, out):
    out[i] = ge.reduce_sum(out, [0])


def write_out_of_bounds(i, x, out):
    out[i + 1] = x[i]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("body", "count", "message"),
    [
        (write_overlapping, 3, "iterations (0) and (1) both write element [1, 0]"),
        (write_twice, 2, "iteration (0) writes element [0, 2] twice"),
        (write_interleaved, 4, "iterations (0) and (3) both write element [0, 3]"),
        (read_reversed, 4, "iteration (0) reads element [3, 0], which iteration (3) writes"),
        (read_in_nested_loop, 4, "iteration (0) reads element [1, 0], which iteration (1) writes"),
        (read_whole_output, 2, "iteration (0) reads element [1, 0], which iteration (1) writes"),
        (write_out_of_bounds, 4, "from 4 by 1 overruns a dim of size 4, in iteration (3)"),
        (write_overlapping, 4, "extract_slice: the slice of size 2 from 3 by 1 overruns"),
    ],
)
def test_races_and_out_of_bounds_slices_raise(body, count, message, threads):
    with loops.threads(threads), expect_call_error(message):
        forall(body, count, ins=X, outs=X)


def test_reads_of_own_or_unwritten_elements_are_not_races():
    def body(i, out):
        out[i, :3] = ge.add(out[i, :3], out[3, 3:])

    expected = X.copy()
    expected[:3, :3] += X[3, 3:]
    np.testing.assert_equal(forall(body, 3, outs=X), expected)
    assert (forall(write_interleaved, 3, ins=X, outs=make_zeros(4, 6))[0] == X[0]).all()


def test_in_place_update_of_a_shared_tensor_is_rejected():
    add_one = define_op("inputs: {x: float32}\noutputs: {x: }", lambda x: x + 1)
    for body in (
        lambda i, x, out: add_one(x).node and None,
        lambda i, x, out: add_one(out).node and None,
    ):
        with expect_error(
            opreg.DefinitionError, "updates in place a tensor that all iterations share"
        ):
            forall(body, 2, ins=X, outs=X)

    def update_local_tile(i, x, out):
        out[i] = add_one(x[i])

    np.testing.assert_equal(
        forall(update_local_tile, 4, ins=X, outs=X), np.arange(1, 25).reshape(4, 6)
    )
    assert X[0, 0] == 0


def test_a_dynamic_step_must_be_positive():
    graph = opreg.trace(
        lambda n, x: forall(write_out_of_bounds, (0, 3, n), ins=x, outs=x), "index", X
    )
    with expect_call_error("each step must be positive, got [0]"):
        graph(0, X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda i, x, out: x[i], "the body must return None"),
        (lambda i, x, out: x.__setitem__(i, x[i]), "only the loop's own outs"),
        (lambda i, x, out: out.__setitem__(i, x[i, :2]), "cannot fill a slice of shape [6]"),
        (lambda i, x, out: x[i, i, i], "cannot take the index"),
        (lambda i, x, out: x[::-1], "step must be a positive int"),
        (lambda i, x, out: x[2:9], "overruns a dim of size 4"),
        (lambda i, x, out: x[0] if i == 0 else x[1], "cannot be compared while it is traced"),
        (lambda i, x, out: list(x), "has no elements while it is traced"),
        (lambda i, x, out: x[3:1], "has no slice 3:1"),
        (lambda i, x, out: x[0.5], "expected an int or an index"),
    ],
)
def test_invalid_body_is_rejected(body, message):
    with expect_call_error(message):
        forall(body, 4, ins=X, outs=X)


def make_slow_op(seen):
    def reference(x):
        seen.add(threading.get_ident())
        time.sleep(0.003 * (4 - int(x[0]) % 4))  # Later iterations often end first.
        if x.flat[0] in (-3, -2):
            raise opreg.CallError(f"bad tile {x.flat[0]}")
        return x / 7

    return define_op("inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}", reference)


def test_threads_change_neither_a_result_nor_an_error():
    seen = set()
    slow = make_slow_op(seen)
    frames = np.float32(10.0 ** np.random.default_rng(0).integers(0, 7, (12, 3)))
    frames[:, 0] = range(12)

    def sum_frames(frames, threads):
        with loops.threads(threads):
            return forall(
                lambda i, x, out: accumulate(slow(x[i]), out, 0), 12, ins=frames, outs=make_zeros(3)
            )

    serial_result = sum_frames(frames, 1)
    assert len(seen) == 1
    assert sum_frames(frames, 4).tobytes() == serial_result.tobytes() == sum(frames / 7).tobytes()
    assert len(seen) > 2
    frames[5:7, 0] = -3, -2
    with expect_call_error("bad tile -3.0, in iteration (5)"):
        sum_frames(frames, 4)


def test_worker_threads_inherit_the_backend_scope():
    calls = set()
    copy = define_op('inputs: {x: "float32[N]"}\noutputs: {y: "float32[N]"}', np.zeros_like)

    @copy.kernel("forall_device")
    def record_thread(x):
        calls.add(threading.current_thread().name)
        return x.copy()

    def body(i, x, out):
        out[i] = copy(x[i])

    x = np.ones((8, 2**16), np.float32)  # Tiles of this size use threads from the start.
    with opreg.backend("forall_device"), loops.threads(2):
        assert forall(body, 8, ins=x, outs=x).all()
    assert calls and all(name.startswith("opreg-forall") for name in calls)


def test_backward_through_a_loop_raises():
    def body(i, x, out):
        out[i] = x[i]

    x = torch.ones(2, 3, requires_grad=True)
    result = forall(body, 2, ins=x, outs=torch.zeros(2, 3))
    assert result.tolist() == x.tolist()
    with expect_error(opreg.BackendError, "scf.forall"):
        (result.sum() + x.sum()).backward()


def test_effects_run_in_the_order_of_the_iterations():
    order = []
    record_index = define_op(
        "inputs: {i: index}\neffect: stateful",
        lambda i: time.sleep(0.001 * (5 - i)) or order.append(int(i)),
    )
    with loops.threads(4):
        forall(record_index, 5)
    assert order == [0, 1, 2, 3, 4]


class TestCustomCombiningOp:
    def test_overlapping_updates_accumulate(self):
        frames = np.arange(12, dtype=np.float16).reshape(3, 4)
        assert overlap_add(frames, 2).tolist() == [0, 1, 6, 8, 14, 16, 10, 11]

    def test_text_round_trip_and_interface_methods(self):
        def body(i, x, out):
            accumulate(x[i : i + 1], out, 0)

        graph = opreg.trace(lambda x: forall(body, 4, ins=x, outs=make_zeros(1, 6)), X)
        module = ir.parse(ir.to_text(graph))
        ir.simplify(module)
        np.testing.assert_equal(ir.run(module, "main", X), X.sum(0, keepdims=True))
        (loop,) = module["main"].nodes
        end = core.InParallelOpInterface(loop.region.terminator)
        (combining,) = map(core.ParallelCombiningOpInterface, end.get_yielding_ops())
        assert end.get_parent_result(0) is loop.results[0]
        assert combining.get_iterating_parent() is loop
        assert [use.value for use in combining.get_updated_destinations()] == [
            loop.region.arguments[1]
        ]

    def test_shape_rules_and_parent_are_checked(self):
        with expect_call_error("'dest' must have shape [_, *S]"):
            forall(
                lambda i, x, out: accumulate(x[i : i + 1], out, 0), 4, ins=X, outs=make_zeros(1, 5)
            )
        with expect_call_error("1 rows from 2 overrun 2, in iteration (2)"):
            forall(
                lambda i, x, out: accumulate(x[i : i + 1], out, i), 4, ins=X, outs=make_zeros(2, 6)
            )
        with expect_call_error("it cannot run by itself, but only in core.InParallelOpInterface"):
            accumulate(X, X, 0)
        with expect_error(opreg.DefinitionError, "must be an output argument of its own forall"):
            forall(lambda i, x, out: accumulate(x, x, 0), 1, ins=X, outs=X)
        with expect_error(opreg.DefinitionError, "must be an output argument of its own forall"):
            forall(lambda i, out: forall(lambda j: accumulate(X, out, 0), 2) or None, 1, outs=X)

        def insert_and_accumulate(i, x, out):
            out[i] = x[i]
            accumulate(x[:1], out, 3 - i)

        with expect_call_error("iteration (0) writes it, and iteration (1) updates it"):
            forall(insert_and_accumulate, 4, ins=X, outs=X)
        with expect_call_error("iteration (0) reads it, and iteration (1) updates it"):
            forall(lambda i, out: accumulate(out[i : i + 1], out, 0), 2, outs=X)


def test_in_parallel_verifier_runs_for_every_implementing_op():
    methods = {"get_parent_result": lambda node, idx: None, "get_yielding_ops": lambda node: []}
    two = opreg.reg_op("test.two").graph("a").graph("b").traits("no_terminator")
    two.implements(core.InParallelOpInterface, **methods).register()
    with expect_error(opreg.DefinitionError, "it must have one region of one block, got 2"):
        ir.parse('"test.two"() ({ ^bb0: }, { ^bb0: }) : () -> ()')


def test_the_ops_can_be_called_directly():
    def region(i, out):
        combining = ir.block(
            lambda: tensor.parallel_insert_slice(
                np.float32([7]),
                out,
                [i],
                static_offsets=[None],
                static_sizes=[1],
                static_strides=[1],
            )
        )
        constant = combining.nodes[0]
        constant.move_before(scf.ForallInParallel(region=combining))

    def function(x):
        bounds = {"staticLowerBound": [1], "staticUpperBound": [3], "staticStep": [1]}
        return scf.forall(outputs=[x], region=ir.block(region, "index", x), **bounds)[0]

    assert opreg.trace(function, make_zeros(4))(make_zeros(4)).tolist() == [0, 7, 7, 0]
