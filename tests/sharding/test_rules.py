"""The sharding rules that `splits` and `sums` give a node."""

import cProfile
import pstats

import numpy as np
import pytest

import opreg
from opreg.device.tensors import get_tensor_type
from opreg.numerics.cast import widen_array
from opreg.numerics.formatted import get_storage
from opreg.runtime.registry import load_installed_ops
from opreg.sharding import Sharding, partition
from opreg.sharding.local_types import is_shardable
from opreg.support.arguments import flatten_arguments, map_argument
from opreg.testing.cases.generation import CaseGenerator
from opreg_ops import arith, ge, relax
from shardings import get_collective_names, make_arange
from support import T, define_op

OPS = [op.call for dialect in ("ge", "relax") for op in load_installed_ops(dialect).values()]


def shard_dim(dim):
    return Sharding([2], [[]] * dim + [[0]])


def partition_one_dim(function, shapes, dim, operand=0):
    """Shard one dim. Return the sharded dim of each input, and the collectives."""
    graph = opreg.trace(function, *[T("float32", shape) for shape in shapes])
    program = partition(
        graph, inputs=[shard_dim(dim) if i == operand else None for i in range(len(shapes))]
    )
    dims = [len(s.split_axes) - 1 if any(s.split_axes) else None for s in program.input_shardings]
    return dims, get_collective_names(program.graph)


GATHER, SUM = ["all_gather"], ["all_reduce"]


@pytest.mark.parametrize(
    ("function", "shapes", "dim", "dims", "collective_names"),
    [
        (ge.add, [(4, 4), (4, 4)], 1, [1, 1], []),
        (ge.add, [(4, 4), (4,)], 1, [1, 0], []),
        (ge.add, [(4, 4), (4,)], 0, [0, None], []),
        (ge.add, [(4, 4), (1, 4)], 0, [0, None], []),
        (ge.add, [("N", 4), ("N", 4)], 0, [0, 0], []),
        (ge.add, [("N", 4), (1, 4)], 0, [0, None], []),
        (ge.add, [(4, 4), ("N", 4)], 0, [0, None], GATHER),  # N could be 1.
        (ge.add, [(None, 4), (None, 4)], 0, [0, None], SUM + GATHER),
        (arith.addf, [(None, 4), (None, 4)], 0, [0, 0], []),
        (ge.rms_norm, [(4, 4, 4), (4,)], 1, [1, None], []),
        (ge.rms_norm, [(4, 4, 4), (4, 4)], 1, [1, None], GATHER),
        (lambda x: ge.gather_v2(x, np.int32([0, 1]), 0), [(None, 4)], 1, [1], []),
        (ge.swi_glu, [(4, 4)], 1, [1], GATHER),
        (ge.mat_mul_v3, [(4, 4), (4, 4), (4,)], 1, [1, 0, None], SUM),
        (lambda a, b: ge.mat_mul_v3(a, b, transpose_x2=True), [(4, 4), (4, 4)], 1, [1, 1], SUM),
        (lambda a, b: ge.mat_mul_v3(a, b, transpose_x1=True), [(4, 4), (4, 4)], 1, [1, None], []),
        (ge.batch_mat_mul_v3, [(4, 4, 4, 4), (4, 4, 4), (4, 1, 4)], 1, [1, 0, 0], []),
        (lambda x: ge.reduce_sum(x, [0]), [(4, 4)], 0, [0], SUM),
        (lambda x: ge.reduce_sum(x, [0], keep_dims=True), [(4, 4)], 1, [1], []),
        (lambda *x: ge.concat_v2(x, 0), [(4, 4)] * 3, 1, [1, 1, 1], []),
        (lambda *x: ge.concat_v2(x, 0), [(4, 4)] * 2, 0, [0, None], GATHER),
    ],
)
def test_built_in_rules(function, shapes, dim, dims, collective_names):
    assert partition_one_dim(function, shapes, dim) == (dims, collective_names)


@pytest.mark.parametrize(
    ("inputs", "outputs", "rest", "collective_names"),
    [
        (["[N]"], ["[N]"], "", GATHER),
        (["[N]"], ["[N]"], "splits: N", []),
        (["[N]"], ["[N]"], "splits: N\nrequire: N <= 8", []),
        (["[N]"], ["[N]"], "splits: N\nrequire: N % 4 == 0", GATHER),
        (["[N]"], ["[2 * N]"], "splits: N", GATHER),
        (["[N]"], ["[N, N]"], "splits: N", GATHER),
        (["[N]"], ["[N]", "[]"], "splits: N", GATHER),
        (["[N]"], ["[N]", "[]"], "sums: N", SUM),
        (["[N]"], ["[N, N - 1]"], "splits: N", GATHER),
        (["[N]"], [""], "splits: N", GATHER),
        (["[N, N]"], ["[N]"], "splits: N", GATHER),
        (["[N]", "[]"], ["[]"], "sums: N", GATHER),
        (["[N]", "[]"], ["[]"], "sums: [N, x1]", SUM),
    ],
)
def test_operands_are_gathered_unless_contract_allows_sharding(
    inputs, outputs, rest, collective_names
):
    ins, outs = (
        {f"{prefix}{i}": f"float32{shape}" for i, shape in enumerate(shapes)}
        for prefix, shapes in (("x", inputs), ("y", outputs))
    )
    op = define_op(f"inputs: {ins}\noutputs: {outs}\n{rest}")
    assert (
        partition_one_dim(op, [(4,) * shape.count("N") for shape in inputs], 0)[1]
        == collective_names
    )


def test_indexed_dim_is_not_sharded():
    op = define_op(
        """
        inputs: {x: "int32[N]", at: {type: "int32[]", valid: {min: 0, max: N - 1}}}
        outputs: {y: "int32[N]"}
        splits: N
        """,
        lambda x, at: x * x[at],
    )
    program = partition(
        opreg.trace(op, make_arange(4), T("int32", ())), inputs=[shard_dim(0), None]
    )
    assert program.run(make_arange(4), 1).tolist() == [2, 4, 6, 8]


def test_indexed_dim_is_not_sharded_with_dynamic_sizes():
    op = define_op(
        """
        inputs: {x: "int32[M, N]", at: {type: "int32[]", valid: {min: 0, max: M * N - 1}}}
        outputs: {y: "int32[M, N]"}
        splits: M
        """,
        lambda x, at: x * x.flat[at],
    )
    for shape in [(2, None), (None, None)]:
        program = partition(
            opreg.trace(op, T("int32", shape), T("int32", ())), inputs=[shard_dim(0), None]
        )
        assert program.run(make_arange(2, 2), 1).tolist() == [[2, 4], [6, 8]]


def test_infer_function_locates_result_dims():
    @(
        opreg.reg_op("sharded.Transpose")
        .input("x", "int32[M, N]")
        .output("y", "int32")
        .infer(lambda x: x.shape[::-1])
        .splits("M")
    )
    def transpose(x):
        return x.T

    program = partition(opreg.trace(transpose, make_arange(3, 3)), inputs=[shard_dim(0)])
    assert (program.output_shardings, get_collective_names(program.graph)) == ((shard_dim(1),), [])
    assert program.run(make_arange(3, 3)).tolist() == make_arange(3, 3).T.tolist()


def count_partition_calls(function, shapes, output_count):
    graph = opreg.trace(function, *[T("float32", shape) for shape in shapes])
    with cProfile.Profile() as profile:
        program = partition(graph, outputs=[shard_dim(1)] * output_count)
    assert set(program.input_shardings) == {shard_dim(1)}
    assert get_collective_names(program.graph) == []
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    "make_case",
    [
        lambda n: (lambda *x: relax.concat(x), [(2 + index, 4) for index in range(n)], 1),
        lambda n: (lambda *x: relax.concat(x), [(2, None)] * n, 1),
        lambda n: (lambda x: relax.split(x, indices_or_sections=n), [(2 * n, 4)], n),
    ],
    ids=["operands", "operands of unknown size", "results"],
)
def test_partition_is_linear_in_the_tensor_count_of_a_node(make_case):
    small, large = (count_partition_calls(*make_case(count)) for count in (64, 192))
    assert large < 4 * small


@pytest.mark.parametrize("free_index", [0, 3, 33, -1, -3])
def test_dim_that_is_not_tied_stays_replicated_in_a_long_dynamic_input(free_index):
    free_index %= 40
    op = define_op(
        f"""
        inputs: {{x: {{type: float32, dynamic: true}}}}
        outputs: {{y: "float32[size]"}}
        let:
          size: common(remove([t.shape[0] for t in x], {free_index}))
        splits: size
        """
    )
    expected = [None if index == free_index else 0 for index in range(40)]
    assert partition_one_dim(lambda *x: op(x), [(4,)] * 40, 0, operand=1) == (expected, [])


def assert_close(actual, expected, is_sum):
    if not is_sum and actual.tobytes() == expected.tobytes():
        return None
    actual, expected = widen_array(actual), widen_array(expected)
    if expected.dtype.kind not in "fc":
        return np.testing.assert_array_equal(actual, expected, strict=True)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.02 * scale, strict=True)


@pytest.mark.parametrize(
    "op", [op for op in OPS if op.spec.splits or op.spec.sums], ids=lambda op: op.spec.name
)
def test_each_builtin_rule_holds_on_cases_from_its_contract(op):
    cases, sharded_count = CaseGenerator(op.operator, 2, None, level="quick"), 0
    step = max(len(cases.coverage_targets) // 12, 1)
    for case in filter(None, map(cases.generate_case, range(0, len(cases.coverage_targets), step))):
        pairs = list(zip(op.spec.inputs, case.call.inputs, strict=True))
        arrays = flatten_arguments(argument for port, argument in pairs if not port.values)

        def call(*values, pairs=pairs, attrs=case.call.attrs):
            remaining = iter(values)
            inputs = [
                a if p.values else map_argument(lambda _: next(remaining), a) for p, a in pairs
            ]
            return flatten_arguments([op(*inputs, **attrs)])

        graph = opreg.trace(call, *arrays)
        for position, array in enumerate(arrays):
            for dim in range(array.ndim if is_shardable(get_tensor_type(array)) else 0):
                inputs = [shard_dim(dim) if i == position else None for i in range(len(arrays))]
                program = partition(graph, inputs=inputs)
                if "all_gather" not in (collective_names := get_collective_names(program.graph)):
                    sharded_count += 1
                    for actual, expected in zip(program.run(*arrays), graph(*arrays), strict=True):
                        assert_close(
                            get_storage(actual), get_storage(expected), bool(collective_names)
                        )
    assert sharded_count
