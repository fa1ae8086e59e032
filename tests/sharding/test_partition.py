"""Propagation and partitioning. The oracle is the same graph, run on global tensors."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opreg
import tensor_parallel
from engines import ENGINES, add_to_shared_job, every_engine
from mlir import needs_mlir, run_mlir_opt
from opreg import ir
from opreg.sharding import (
    Sharding,
    assemble,
    local_part,
    merge_reductions,
    partition,
    propagate,
    reshard,
    split,
)
from opreg.support.arguments import flatten_argument
from opreg_ops import arith, ccl, func, ge, loops, relax, shard
from shardings import assert_arrays_equal, draw_shardings, get_collective_names, grids, make_arange
from support import T, define_op, expect_call_error, expect_error

REPLICATED, ROWS, COLUMNS = (Sharding([2], axes) for axes in ([], [[0]], [[], [0]]))


def make_floats(*shape):
    """Return small integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


def check_partition(function, *arrays, types=None, **shardings):
    graph = opreg.trace(function, *(types or arrays))
    program = partition(graph, **shardings)
    assert_arrays_equal(flatten_argument(program.run(*arrays)), flatten_argument(graph(*arrays)))
    return program


def matmul(a, b):
    if a.type.shape[1] == b.type.shape[0]:
        return ge.mat_mul_v3(a, b, ge.reduce_sum(b, [0]))
    return ge.mat_mul_v3(a, b, transpose_x2=True)


def update_in_place(a, b):
    target = ge.add(a, a)
    before = ge.mul(target, a)
    ge.scatter_nd_update(target, np.array([[0, 0]]), np.float32([7]))
    return ge.add(before, target)


STEPS = [
    ge.add,
    ge.mul,
    arith.maximumf,
    matmul,
    matmul,
    update_in_place,
    lambda a, b: ge.mat_mul_v3(a, b, transpose_x1=True),
    lambda a, b: ge.add(a, ge.reduce_sum(b, [0])),
    lambda a, b: ge.add(a, ge.reduce_sum(b, [1], keep_dims=True)),
    lambda a, b: ge.add(a, ge.reduce_sum(b, [0, 1])),
    lambda a, b: relax.permute_dims(a),
    lambda a, b: relax.flip(a, axis=0),
    lambda a, b: ge.concat_v2([a, b], 1),
    lambda a, b: ge.gather_v2(a, np.array([0, 0, 0]), 0),
    lambda a, b: ge.if_(np.True_, [a], then_branch=lambda x: ge.add(x, b), else_branch=lambda x: x)[
        0
    ],
]


@settings(max_examples=120)
@given(st.data(), grids, st.lists(st.sampled_from([4, 8, 5, 7, 3, 1]), min_size=2, max_size=2))
def test_random_graphs_and_annotations_match_global_result(data, grid, sizes):
    arrays = [make_floats(*shape) for shape in (sizes, sizes[::-1], sizes)]
    is_symbolic = data.draw(st.sampled_from([False, False, True]))
    types = [T("float32", [f"n{size}" for size in item.shape]) for item in arrays]

    def draw_sharding(value):
        kinds = ["plain", "plain", "halos", *["offsets"] * value.type.is_static]
        return data.draw(draw_shardings(grid, value.type.shape, kinds))

    def function(*values):
        values = list(values)
        for _ in range(data.draw(st.integers(1, 5))):
            a, b = (data.draw(st.sampled_from(values[::-1])) for _ in range(2))
            try:
                result = data.draw(st.sampled_from(STEPS))(a, b)
                ge.add.infer(result, result)
            except opreg.CallError:
                continue
            if data.draw(st.booleans()):
                result = shard.shard(
                    result, draw_sharding(result), annotate_for_users=data.draw(st.booleans())
                )
            values.append(result)
        return values[-2:]

    graph = opreg.trace(function, *(types if is_symbolic else arrays))
    try:
        expected = graph(*arrays)
    except opreg.CallError:  # Two symbols turned out to differ.
        return
    inputs = [draw_sharding(value) for value in graph.inputs[:2]] + [None]
    outputs = [draw_sharding(graph.outputs[0]), None]
    annotated = propagate(graph, inputs=inputs, outputs=outputs)
    programs = partition(graph, inputs=inputs, outputs=outputs), partition(annotated)
    for actual in (annotated(*arrays), *(program.run(*arrays) for program in programs)):
        for one, other in zip(actual, expected, strict=True):
            scale = np.abs(other).max()  # Past 2 ** 24, the order of a sum matters.
            np.testing.assert_allclose(one, other, atol=1e-5 * scale * (scale > 1e5), strict=True)
    assert programs[0].input_shardings == programs[1].input_shardings
    ir.parse(ir.to_text(programs[0].graph))  # The verifier infers every type again.


EXAMPLE_INPUTS = [make_floats(7, tensor_parallel.HIDDEN), *tensor_parallel.WEIGHTS]
EXAMPLE_SHARDS = list(map(split, EXAMPLE_INPUTS, tensor_parallel.program.input_shardings))

# A lambda is pickled by value, so the ranks do not import this module, and with it torch.
get_results = add_to_shared_job(
    {"example": lambda rank: tensor_parallel.program(*(shards[rank] for shards in EXAMPLE_SHARDS))}
)


@every_engine
def test_example_program_matches_numpy_on_every_rank(engine):
    expected = tensor_parallel.compute_with_numpy(*EXAMPLE_INPUTS)
    for actual in get_results(engine)["example"]:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_example_runs_with_one_all_reduce(engine):
    assert get_collective_names(tensor_parallel.program.graph) == ["all_reduce"]
    tensor_parallel.check_engine(engine)


def feed_forward(x, up, down):
    return ge.mat_mul_v3(ge.mul(hidden := ge.mat_mul_v3(x, up), hidden), down)


FEED_FORWARD_INPUTS = make_floats(4, 3), make_floats(3, 6), make_floats(6, 3)


@pytest.mark.parametrize("inputs", [[None, COLUMNS, None], [None, None, ROWS]])
def test_sharding_propagates_between_weights(inputs):
    program = check_partition(feed_forward, *FEED_FORWARD_INPUTS, inputs=inputs)
    assert program.input_shardings == (REPLICATED, COLUMNS, ROWS)
    assert [node.spec.name for node in program.graph.nodes] == [
        *("MatMulV3", "Mul", "MatMulV3", "all_reduce")
    ]


def test_sharded_sum_uses_reduce_scatter():
    program = check_partition(
        feed_forward, *FEED_FORWARD_INPUTS, inputs=[None, COLUMNS, ROWS], outputs=[ROWS]
    )
    assert get_collective_names(program.graph) == ["reduce_scatter"]


def test_data_and_tensor_parallel_together_for_any_batch():
    inputs = [Sharding([2, 2], [[0]]), Sharding([2, 2], [[], [1]]), None]
    types = [T("float32", ["N", 3]), *FEED_FORWARD_INPUTS[1:]]
    program = check_partition(
        feed_forward, make_floats(5, 3), *FEED_FORWARD_INPUTS[1:], types=types, inputs=inputs
    )
    assert get_collective_names(program.graph) == ["all_reduce"]
    assert program.output_shardings == (inputs[0],)
    for batch in (0, 1, 8):
        x = make_floats(batch, 3)
        assert_arrays_equal(
            [program.run(x, *FEED_FORWARD_INPUTS[1:])],
            [(x @ FEED_FORWARD_INPUTS[1]) ** 2 @ FEED_FORWARD_INPUTS[2]],
        )


def test_output_sharding_propagates_back_unless_a_user_needs_replication():
    program = check_partition(lambda x: ge.add(x, x), make_floats(4, 2), outputs=[ROWS])
    assert program.input_shardings == (ROWS,)
    both = check_partition(
        lambda x: (ge.add(x, x), relax.flip(x, axis=0)), make_floats(4, 2), outputs=[ROWS, None]
    )
    assert (both.input_shardings, get_collective_names(both.graph)) == ((REPLICATED,), [])


def test_value_is_gathered_once_and_never_for_dead_node():
    def function(x, y):
        relax.flip(y, axis=0)
        return relax.flip(x, axis=0), ge.softmax_v2(x, axes=[0])

    program = check_partition(function, make_floats(4, 2), make_floats(4, 2), inputs=[ROWS, ROWS])
    assert get_collective_names(program.graph) == ["all_gather"]


def test_larger_operand_keeps_its_sharding():
    program = check_partition(
        ge.mat_mul_v3, make_floats(2, 4), make_floats(4, 8), inputs=[ROWS, COLUMNS]
    )
    assert program.output_shardings == (COLUMNS,)


def test_propagate_annotates_every_tensor():
    annotated = propagate(
        opreg.trace(feed_forward, *FEED_FORWARD_INPUTS), inputs=[None, COLUMNS, None]
    )
    annotations = [node for node in annotated.nodes if node.spec.name == "shard"]
    assert [node.sharding.node.split_axes.axes for node in annotations] == [
        item.split_axes for item in (REPLICATED, COLUMNS, ROWS, COLUMNS, COLUMNS, REPLICATED)
    ]


def test_a_parsed_module_with_get_sharding_and_a_dynamic_offset():
    grid = shard.grid(sym_name="g", shape=[2])

    def function(x, y):
        sharding = shard.sharding(
            [1], grid=grid, split_axes=[[0]], static_sharded_dims_offsets=[0, None, 4]
        )
        x = shard.shard(x, sharding)
        return arith.subf(x, shard.shard(y, shard.get_sharding(x)))

    x, y = make_floats(4), np.ones(4, np.float32)
    program = partition(ir.parse(ir.to_text(opreg.trace(function, x, y)))["main"])
    assert program.input_shardings == (Sharding(grid, [[0]], offsets=[0, 1, 4]),) * 2
    assert_arrays_equal([program.run(x, y)], [x - y])


def test_dynamic_grid_takes_world_size():
    graph = opreg.trace(
        lambda x: ge.reduce_sum(shard.shard(x, Sharding([None], [[0]])), [0]), make_floats(2)
    )
    graph = opreg.trace(lambda x: graph(x), make_floats(2))
    with expect_call_error("only inside a job"):
        partition(graph)
    assert opreg.spawn(lambda rank: float(partition(graph)(np.float32([rank + 1]))), 2) == [3, 3]


def test_regions_calls_constants_and_scalars_are_replicated():
    flipped = ir.function(opreg.trace(lambda x: relax.flip(x, axis=0), make_floats(4)), "flipped")

    def function(x, index):
        def body(i, source, out):
            out[i] = source[3 - i]

        (called,) = func.call([x], callee=flipped, result_type=[x.type])
        looped = loops.forall(body, 4, ins=ge.add(x, make_floats(4) + 1), outs=x)
        return {"sum": ge.add(called, looped), "index": arith.addi(index, 1)}

    x = make_arange(4, dtype="float32")
    results = partition(opreg.trace(function, x, "index"), inputs=[ROWS, None]).run(x, 5)
    assert_arrays_equal(results.values(), [(2 * x + make_floats(4) + 1)[::-1], np.int64(6)])


def test_mutated_input_stays_replicated():
    def function(x):
        before = shard.shard(x, ROWS)
        ge.scatter_nd_update(x, np.array([[3]]), np.int32([9]))
        return ge.add(before, x)

    x = make_arange(4)
    graph = opreg.trace(function, x)
    assert partition(graph, outputs=[ROWS]).run(x).tolist() == [2, 4, 6, 13]
    assert x.tolist() == [1, 2, 3, 9]
    with expect_call_error("input 0 is updated in place, so it cannot be sharded"):
        partition(graph, inputs=[ROWS])


def test_stateful_result_is_broadcast_from_rank_0():
    body = "inputs: {x: 'int32[N]'}\noutputs: {y: 'int32[N]'}\neffect: stateful\nsplits: N"
    noise = define_op(body, lambda x: x + opreg.communicator().rank)
    program = partition(opreg.trace(noise, make_arange(4)), outputs=[ROWS])
    assert program.run(make_arange(4)).tolist() == [1, 2, 3, 4]


@needs_mlir
@pytest.mark.parametrize("shape", [(5, 0), (5, 7), ("N", 4)])
def test_mlir_accepts_what_is_propagated_and_partitioned(shape):
    def function(x):
        x = shard.shard(x, Sharding([2, 2], [[1, 0]]))
        return ge.reduce_sum(arith.negf(x), [0]), x

    graph = opreg.trace(function, T("float32", shape))
    outputs = [None, Sharding([2, 2], [[0], [1]], halos=[1, 1, 0, 1])]
    for result in (propagate(graph, outputs=outputs), partition(graph, outputs=outputs).graph):
        back = ir.parse(run_mlir_opt(ir.to_text(result)))["main"]
        assert [node.spec for node in back.nodes] == [node.spec for node in result.nodes]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (ge.gelu, {}, "nothing is sharded"),
        (ge.gelu, {"inputs": ROWS}, "inputs must list a sharding or None"),
        (ge.gelu, {"outputs": [[[0]]]}, "output 0: expected an opreg.sharding.Sharding"),
        (ge.gelu, {"inputs": [ROWS], "outputs": [Sharding([4])]}, "is not on the grid [2]"),
        (ge.gelu, {"inputs": [COLUMNS]}, "input 0: split_axes names 2 dims"),
        (ge.gelu, {"inputs": [Sharding([2], [[0]], offsets=[0, 1, 2])]}, "dims of known size"),
        (ccl.allreduce, {"inputs": [ROWS]}, "ccl.allreduce belongs in the program of one rank"),
        (lambda x: shard.shard(x, shard.get_sharding(x)), {}, "made of constants"),
    ],
)
def test_invalid_arguments_raise(function, options, message):
    with expect_call_error(message):
        partition(opreg.trace(function, T("float32", ["N"])), **options)


def test_two_sums_that_are_added_share_one_all_reduce():
    def function(x, up, down):
        return ge.add(feed_forward(x, up, down), ge.mat_mul_v3(up, down))

    program = check_partition(
        function, make_floats(3, 3), *FEED_FORWARD_INPUTS[1:], inputs=[None, COLUMNS, ROWS]
    )
    assert get_collective_names(program.graph) == ["all_reduce"]


@pytest.mark.parametrize(
    ("combine", "first", "second", "merge_count"),
    [
        (arith.addi, {}, {}, 1),
        (arith.maxsi, {"reduction": "max"}, {"reduction": "max"}, 1),
        (arith.maxsi, {}, {}, 0),
        (arith.addi, {}, {"reduction": "max"}, 0),
        (arith.addi, {}, {"grid_axes": []}, 0),
        (arith.addi, {"result_dtype": "int32"}, {"result_dtype": "int32"}, 0),
        (lambda a, b: arith.muli(arith.addi(a, b), a), {}, {}, 0),
    ],
)
def test_merging_reductions(combine, first, second, merge_count):
    def function(a, b):
        grid_attrs = {"grid": ROWS.grid, "grid_axes": [0]}
        return combine(
            shard.all_reduce(a, **grid_attrs | first), shard.all_reduce(b, **grid_attrs | second)
        )

    def run_rank(rank):
        return graph(np.int8([100, rank]), np.int8([90 - rank, -5]))

    graph = opreg.trace(function, *[T("int8", [2])] * 2)
    before = opreg.spawn(run_rank, 2)
    assert merge_reductions(graph) == merge_count
    assert len(get_collective_names(graph)) == 2 - merge_count
    assert_arrays_equal(opreg.spawn(run_rank, 2), before)


@pytest.mark.parametrize(
    ("sizes", "global_size", "message"),
    [
        ((2, 1), 3, "rank 0 must hold [1], got [2]"),
        ((2, 2), 2, "input 1 of the graph must be float32[N], where N = 4; got float32[2]"),
    ],
)
def test_invalid_shards_of_dynamic_size_do_not_broadcast(sizes, global_size, message):
    program = partition(opreg.trace(ge.add, *[T("float32", ["N"])] * 2), inputs=[ROWS, REPLICATED])
    x, parts = make_floats(3), [slice(0, 1), slice(1, 3)]
    results = opreg.spawn(lambda rank: program(x[parts[rank]], x), 2)
    assert np.concatenate(results).tolist() == (x + x).tolist()
    with expect_error(opreg.CommError, message):
        opreg.spawn(lambda rank: program(make_floats(sizes[rank]), make_floats(global_size)), 2)


def test_torch_tensors():
    graph, tensors = (
        opreg.trace(feed_forward, *FEED_FORWARD_INPUTS),
        list(map(torch.from_numpy, FEED_FORWARD_INPUTS)),
    )
    expected = (tensors[0] @ tensors[1]) ** 2 @ tensors[2]
    even = partition(graph, inputs=[ROWS, COLUMNS, ROWS], outputs=[ROWS])
    assert torch.equal(even.run(*tensors), expected)
    uneven = partition(graph, inputs=[COLUMNS, COLUMNS, ROWS], outputs=[COLUMNS])
    with opreg.backend("torch", fallback=True):
        assert torch.equal(uneven.run(*tensors), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: local_part(x, ROWS, 0),
        lambda x: assemble([x, x], ROWS),
        lambda x: opreg.spawn(lambda rank: reshard(x, ROWS, REPLICATED), 2)[0],
        lambda x: partition(opreg.trace(ge.gelu, make_floats(4)), inputs=[ROWS]).run(x),
    ],
    ids=["local_part", "assemble", "reshard", "run"],
)
def test_differentiating_through_a_host_copy_raises(function):
    x = torch.ones(4, requires_grad=True)
    loss = function(x).sum() + x.sum()
    with pytest.raises(opreg.BackendError):
        loss.backward()


def test_user_op_with_a_builtin_name_is_not_merged():
    definition = opreg.reg_op("ge.Add").input("a", "int8[N]").input("b", "int8[N]")
    multiply = definition.output("y", "int8[N]")(lambda a, b: a * b)
    all_reduce = partial(shard.all_reduce, grid=ROWS.grid, grid_axes=[0])
    graph = opreg.trace(lambda a, b: multiply(all_reduce(a), all_reduce(b)), *[T("int8", [1])] * 2)
    assert merge_reductions(graph) == 0
    assert opreg.spawn(lambda rank: graph(np.int8([1]), np.int8([3])).item(), 2) == [12, 12]


def test_parsed_result_type_less_static_than_inferred():
    text = ir.to_text(opreg.trace(ge.gelu, make_floats(7))).replace("-> tensor<7x", "-> tensor<?x")
    text = text.replace(": (tensor<7xf32>) -> ()", ": (tensor<?xf32>) -> ()")
    inputs = [Sharding([2], [[0]], offsets=[0, 1, 7])]
    program = partition(ir.parse(text)["main"], inputs=inputs, outputs=[REPLICATED])
    assert_arrays_equal([program.run(make_floats(7))], [ge.gelu(make_floats(7))])


def test_float16_partial_sum_does_not_overflow():
    row = np.float16([[6e4, 6e4, -6e4, -5e4]])
    exact = np.float16([row.astype(np.float64).sum()])
    bias = np.float16([8])
    product = partition(
        opreg.trace(ge.mat_mul_v3, row, row.T, bias),
        inputs=[COLUMNS, ROWS, None],
        outputs=[REPLICATED],
    )
    assert get_collective_names(product.graph) == ["all_reduce"]
    assert_arrays_equal([product.run(row, np.ones_like(row.T), bias)], [exact[None] + bias])
    total = partition(opreg.trace(lambda x: ge.reduce_sum(x, [1]), row), inputs=[COLUMNS])
    assert_arrays_equal([total.run(row)], [exact])


def test_float16_sum_is_gathered_if_op_rejects_float32():
    total = define_op(
        'inputs: {x: "float16[K]"}\noutputs: {y: "float16[]"}\nsums: K',
        lambda x: np.float16(x.astype(np.float64).sum()),
    )
    program = check_partition(total, np.float16([6e4, 6e4, -6e4, -5e4]), inputs=[ROWS])
    assert get_collective_names(program.graph) == ["all_gather"]
