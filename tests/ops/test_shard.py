"""The shard dialect: its text and verifier, and the meaning of its ops on every engine."""

import json
from functools import cache, partial

import numpy as np
import pytest

import opreg
from engines import add_to_shared_job, every_engine, needs_mpi, run_in_one_job
from mlir import CASES, VERDICTS, needs_mlir, run_mlir_opt
from opreg import ir
from opreg.runtime.registry import load_installed_ops
from opreg.sharding import Sharding, partition, reshard
from opreg_ops import arith, shard
from shardings import assert_arrays_equal, compute_expected_shards, make_arange
from support import T, expect_call_error, expect_error

PAIR = shard.grid(sym_name="pair", shape=[2])
SQUARE = shard.grid(sym_name="square", shape=[2, 2])
WIDE = shard.grid(sym_name="wide", shape=[2, 3])
OPEN = shard.grid(sym_name="open", shape=[2, None])
ALL_OPS = (CASES / "syntax_all_ops.mlir").read_text()
PROGRAMS = [path.stem for path in sorted(CASES.glob("v*_shard_*.json"))]


def get_op_names(graph):
    return [node.spec.name for node in graph.nodes]


def to_lists(result):
    if isinstance(result, tuple | list):
        return list(map(to_lists, result))
    return None if isinstance(result, opreg.Undefined) else result.tolist()


def run_on_grid(grid, function):
    """Return the result of `function` on each rank, which a parsed graph must reproduce."""
    size = 6 if grid is OPEN else int(np.prod(grid.shape))
    graph = opreg.trace(function, T("int32", [2]))
    graph = ir.parse(ir.to_text(graph))["main"]
    eager, parsed = (
        opreg.spawn(lambda rank, f=f: to_lists(f(make_arange(2) + 10 * rank)), size)
        for f in (function, graph)
    )
    assert eager == parsed
    return eager


@needs_mlir
def test_all_22_ops_round_trip_through_mlir_opt():
    ops = {op.spec.qualified_name for op in load_installed_ops("shard").values()}
    module = ir.parse(ALL_OPS)
    assert len(ops) == 22
    assert ops <= {node.spec.qualified_name for node in module.block.walk()}
    assert run_mlir_opt(ir.to_text(module)).strip() == ALL_OPS.strip()


def test_enum_attribute_and_type_print_as_in_mlir():
    kinds = {str(kind): kind.value for kind in shard.ReductionKind}
    assert list(kinds.values()) == [1, 2, 3, 4, 5, 6, 7, 8, 100]
    assert ir.to_text(shard.ReductionKind.BITWISE_OR) == "#shard<partial bitwise_or>"
    assert ir.to_text(shard.GridAxesArray([[0, 1], []])) == "#shard<axisarray[[0, 1], []]>"
    assert ir.to_text(shard.ShardingType()) == "!shard.sharding"
    with expect_call_error("must fit in 16 bits"):
        shard.GridAxesArray([[1 << 15]])


def test_scatter_dim_is_an_alias_of_scatter_axis():
    later = ALL_OPS.replace("scatter_axis", "scatter_dim")
    assert ir.to_text(ir.parse(later)) == ir.to_text(ir.parse(ALL_OPS))


@pytest.mark.parametrize(
    "case",
    [case for case in VERDICTS if '"shard.' in case["text"] and case["opreg"] != "either"],
    ids=lambda case: case["name"],
)
def test_verifier_matches_recorded_verdicts(case):
    if case["opreg"] == "accept":
        assert list(ir.parse(case["text"])) == ["f"]
    else:
        with expect_error(opreg.DefinitionError, "shard."):
            ir.parse(case["text"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x03_all_gather_shape", "must be int32[12], but is declared as int32[8]"),
        ("x05_root_out_of_range", "root has 2 for grid axis 0, of size 2"),
    ],
)
def test_invalid_programs_report_their_line(name, message):
    line = json.loads((CASES / f"{name}.json").read_text())["line"]
    with expect_error(opreg.DefinitionError, f"f.mlir:{line}:", message):
        ir.parse((CASES / f"{name}.mlir").read_text(), "f.mlir")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('index"() <{grid = @g}', 'index"() <{grid = @f}', "must be a shard.grid"),
        ("axes = array<i16: 1>, grid", "axes = array<i16: 2>, grid", "no such axis"),
        ("grid_axes = array<i16: 1, 0>", "grid_axes = array<i16: 1, 1>", "axis"),
        ("axes = array<i16>, grid", "axes = array<i16: 0>, grid", "has 1 value, got 2"),
        ("destination = array<i64: 1>", "destination = array<i64: 1, 0>", "have 1 coordinate"),
        ("source = array<i64: 1>", "source = array<i64: -9223372036854775808>", "0 operands"),
        ("-> tensor<6x6xf32>\n    %15", "-> tensor<?x6xf32>\n    %15", "the result must be"),
        ("-> tensor<6x6xf32>\n    %18", "-> tensor<?x6xf64>\n    %18", "the result must be"),
        ("shift_axis = 1", "shift_axis = 0", "one of grid_axes"),
        ("i64: 0, 1, 3, 6>", "i64: 0, 1, 3, 7>", "offsets end at 7"),
        ("partial max", "partial generic", "generic names no function"),
        (
            "halo_sizes = array<i64: 1, -9223372036854775808>}",
            "halo_sizes = array<i64: 7, -9223372036854775808>}",
            "cannot hold",
        ),
    ],
)
def test_verifier_rejects_invalid_edits(old, new, message):
    assert old in ALL_OPS
    with expect_error(opreg.DefinitionError, message):
        ir.parse(ALL_OPS.replace(old, new))


@cache
def load_recorded_program(name):
    case = json.loads((CASES / f"{name}.json").read_text())
    devices = case["runs"][0]["per_device"]
    inputs, outputs = (
        [[t and np.array(t["data"], t["dtype"]) for t in device[side]] for device in devices]
        for side in ("inputs", "outputs")
    )
    return (CASES / f"{name}.mlir").read_text(), inputs, outputs


def run_program(name, rank):
    text, inputs, _ = load_recorded_program(name)
    results = ir.run(ir.parse(text), "f", *inputs[rank])
    results = results if isinstance(results, tuple) else [results]
    return [None if isinstance(item, opreg.Undefined) else item for item in results]


def run_rooted_collectives(rank):
    x, grid_attrs = make_arange(2) + 10 * rank, {"grid": SQUARE, "grid_axes": [1, 0]}
    total = shard.reduce(x, **grid_attrs, root=[1, 0])
    joined = shard.gather(x, **grid_attrs, gather_axis=0, root=[0, 1])
    shard.send(x, grid=SQUARE, grid_axes=[1], destination=[1 - rank % 2])
    return to_lists(
        [
            total,
            shard.broadcast(total, **grid_attrs, root=[1, 0]),
            shard.scatter(joined, **grid_attrs, scatter_axis=0, root=[0, 1]),
            shard.recv(x, grid=SQUARE, grid_axes=[1]),
            shard.all_reduce(x, **grid_attrs, reduction=lambda a, b: a * 100 + b),
        ]
    )


SOURCE = Sharding(SQUARE, [[1, 0]], offsets=[0, 0, 4, 5, 7])
TARGET = Sharding(SQUARE, [[0], [1]], halos=[1, 0, 2, 1])


def run_reshard(rank):
    whole = make_arange(7, 5)
    program = partition(opreg.trace(lambda x: x, whole), inputs=[SOURCE], outputs=[TARGET])
    local = compute_expected_shards(whole, SOURCE)[rank]
    return program(local), reshard(local, SOURCE, TARGET)


def shift_with_mismatched_offsets(rank):
    return shard.shift(
        make_arange(2), grid=SQUARE, grid_axes=[0], shift_axis=0, offset=1 + rank // 2
    )


def get_programs(size):
    actual = {
        name: partial(run_program, name)
        for name in PROGRAMS
        if len(load_recorded_program(name)[1]) == size
    }
    assert actual
    return actual


def assert_as_recorded(name, by_rank):
    for actual, expected in zip(by_rank, load_recorded_program(name)[2], strict=True):
        assert_arrays_equal(actual, expected)


@pytest.mark.parametrize("engine", ["threads", pytest.param("mpi", marks=needs_mpi)])
def test_programs_on_six_ranks(engine):
    programs = get_programs(6)
    for name, by_rank in zip(
        programs, run_in_one_job(engine, 6, [*programs.values()]), strict=True
    ):
        assert_as_recorded(name, by_rank)


get_outcomes = add_to_shared_job(
    get_programs(4)
    | {
        "roots": run_rooted_collectives,
        "moved": run_reshard,
        "faults": shift_with_mismatched_offsets,
    }
)


@every_engine
def test_programs_roots_reshards_and_disagreement_on_four_ranks(engine):
    for name in get_programs(4):
        assert_as_recorded(name, get_outcomes(engine)[name])
    roots, moved, errors = map(get_outcomes(engine).get, ("roots", "moved", "faults"))
    folded = [1211131, 2221232]  # Positions are those of the ranks 0, 2, 1 and 3.
    assert roots == [
        [None, [64, 68], [1, 2], [11, 12], folded],
        [[64, 68], [64, 68], [11, 12], [1, 2], folded],
        [None, [64, 68], [21, 22], [31, 32], folded],
        [None, [64, 68], [31, 32], [21, 22], folded],
    ]
    for shards in zip(*moved, strict=True):
        assert_arrays_equal(shards, compute_expected_shards(make_arange(7, 5), TARGET))
    assert all(isinstance(error, opreg.CommError) and "offset=2" in str(error) for error in errors)


@pytest.mark.parametrize("grid", [WIDE, OPEN])
def test_grid_queries(grid):
    def query_grid(x):
        coordinates = shard.process_multi_index(grid=grid)
        return (
            *shard.grid_shape(grid=grid),
            *shard.process_multi_index(grid=grid, axes=[1, 0]),
            shard.process_linear_index(grid=grid),
            *shard.neighbors_linear_indices(coordinates, grid=grid, split_axes=[1]),
            *shard.neighbors_linear_indices(coordinates, grid=grid, split_axes=[1, 0]),
        )

    assert run_on_grid(grid, query_grid) == [
        [2, 3, 0, 0, 0, -1, 1, -1, 3],
        [2, 3, 1, 0, 1, 0, 2, 3, 4],
        [2, 3, 2, 0, 2, 1, -1, 4, 5],
        [2, 3, 0, 1, 3, -1, 4, 0, 1],
        [2, 3, 1, 1, 4, 3, 5, 1, 2],
        [2, 3, 2, 1, 5, 4, -1, 2, -1],
    ]


def test_shard_shape_uses_every_axis_and_leaves_out_halos():
    def query_grid(x):
        coordinates = shard.process_multi_index(grid=WIDE)
        rank = shard.process_linear_index(grid=WIDE)
        halos = shard.sharding([], [2], grid=WIDE, split_axes=[[1, 0]], static_halo_sizes=[1, None])
        offsets = shard.sharding(
            [1], grid=WIDE, split_axes=[[], [1]], static_sharded_dims_offsets=[0, None, 3, 9]
        )
        return (
            *shard.shard_shape([8], halos, coordinates, dims=[None], device=[None, None]),
            *shard.shard_shape([], offsets, [rank], dims=[4, 9], device=[None]),
        )

    assert run_on_grid(WIDE, query_grid) == [[1, 4, 1], [1, 4, 2], [2, 4, 6]] * 2


def test_get_sharding():
    def query_grid(x):
        annotated = shard.shard(x, Sharding(PAIR, [[0]], offsets=[0, 0, 2]))
        return annotated, *shard.shard_shape(
            [], shard.get_sharding(annotated), dims=[2], device=[1]
        )

    assert run_on_grid(PAIR, query_grid) == [[[1, 2], 2], [[11, 12], 2]]
    with expect_call_error("not a result of shard.shard"):
        shard.get_sharding(make_arange(2))


def test_a_root_can_be_an_operand():
    def from_the_other_row(x):
        (column,) = shard.process_multi_index(grid=SQUARE, axes=[1])
        return shard.broadcast(x, [arith.subi(1, column)], grid=SQUARE, grid_axes=[0], root=[None])

    assert run_on_grid(SQUARE, from_the_other_row) == [[21, 22], [11, 12]] * 2


def test_messages_keep_their_order_and_send_returns_its_input():
    def exchange_messages(x):
        (other,) = shard.process_multi_index(grid=PAIR)
        other, grid_attrs = [arith.subi(1, other)], {"grid": PAIR, "grid_axes": [0]}
        sent = [
            shard.send(y, other, **grid_attrs, destination=[None]) for y in (x, arith.addi(x, x))
        ]
        return sent[0], *(shard.recv(x, other, **grid_attrs, source=[None]) for _ in sent)

    assert run_on_grid(PAIR, exchange_messages) == [
        [[1, 2], [11, 12], [22, 24]],
        [[11, 12], [1, 2], [2, 4]],
    ]


def test_inputs_are_cast_before_they_are_reduced():
    def total(rank):
        x, grid_attrs = np.array([100, 100], np.int8), {"grid": PAIR, "grid_axes": [0]}
        return [
            shard.all_reduce(x, **grid_attrs),
            shard.reduce_scatter(x, **grid_attrs, scatter_axis=0, result_dtype="int32"),
            shard.all_reduce(np.array(1.75), **grid_attrs, result_dtype="int8"),
        ]

    assert to_lists(opreg.spawn(total, 2)) == [[[-56, -56], [200], 2]] * 2


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda y: arith.addi(y, y), "input 'lhs' is undefined: shard.reduce gives its result to"),
        (np.asarray, "undefined"),
        (lambda y: y + 1, "undefined"),
        (lambda y: shard.all_reduce(y, grid=PAIR), "undefined"),
        (lambda y: shard.broadcast(y, grid=PAIR, root=[]), "undefined"),
    ],
)
def test_using_an_undefined_result_is_an_error(use, message):
    def on_rank(rank):
        return use(shard.reduce(make_arange(2), grid=PAIR, grid_axes=[0], root=[0]))

    with expect_error(opreg.CommError, "rank 1", message):
        opreg.spawn(on_rank, 2)


def test_undefined_operand_raises_in_a_cached_graph():
    def function(x):
        y = shard.shift(x, grid=PAIR, grid_axes=[0], shift_axis=0, offset=-1)
        return arith.addi(y, y)

    graph = opreg.trace(function, make_arange(2))
    for _ in range(3):
        ((first, second),) = run_in_one_job("threads", 2, [lambda rank: graph(make_arange(2))])
        assert first.tolist() == [2, 4]
        assert "brings nothing to rank 1" in str(second)


ON_PAIR = {"grid": PAIR, "grid_axes": [0]}
ON_OPEN = {"grid": OPEN, "grid_axes": [0, 1]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(shard.all_reduce, **ON_PAIR, reduction="generic"), "pass one as the reduction"),
        (partial(shard.all_reduce, **ON_PAIR, reduction="average"), "give a float result_dtype"),
        (partial(shard.all_reduce, **ON_PAIR, reduction="mean"), "unknown case 'mean'"),
        (partial(shard.all_reduce, grid=SQUARE), "is [2, 2], but the job has 2 ranks"),
        (partial(shard.all_slice, **ON_OPEN, slice_axis=0), "cannot be cut into 2 equal pieces"),
        (partial(shard.broadcast, root_dynamic=[-1], **ON_PAIR, root=[None]), "coordinate -1"),
        (partial(shard.broadcast, **ON_OPEN, root=[0, 1]), "outside grid axis 1, of size 1"),
        (
            partial(shard.update_halo, grid=PAIR, split_axes=[[0]], static_halo_sizes=[1, 2]),
            "has size 0 in dim 0, too little for the halo",
        ),
    ],
)
def test_errors_detected_only_at_run_time(call, message):
    with expect_error(opreg.CommError, message):
        opreg.spawn(lambda rank: call(make_arange(3)), 2)


def test_function_reduction_runs_but_cannot_be_printed():
    graph = opreg.trace(partial(shard.all_reduce, **ON_PAIR, reduction=np.hypot), np.ones(1))
    assert to_lists(opreg.spawn(lambda rank: graph(np.array([3.0 + rank])), 2)) == [[5.0]] * 2
    with pytest.raises(opreg.OpregError, match="cannot name code"):
        ir.to_text(graph)


def test_simplify_folds_queries_and_trivial_collectives():
    def function(x):
        annotated = shard.shard(x, Sharding(OPEN, [[0]]))
        return (
            *shard.grid_shape(grid=OPEN),
            *shard.shard_shape([], shard.get_sharding(annotated), dims=[2], device=[0]),
            shard.all_gather(shard.all_reduce(x, grid=OPEN), grid=OPEN, gather_axis=0),
            shard.all_reduce(x, grid=OPEN, result_dtype="int64"),
            shard.shift(x, grid=OPEN, grid_axes=[0], shift_axis=0, offset=0),
        )

    graph = opreg.trace(function, make_arange(2))
    ir.simplify(graph)
    assert get_op_names(graph) == ["sharding", "grid_shape", "shard_shape", "all_reduce", "shift"]
    assert graph.nodes[1].axes == (1,)
    assert '"arith.constant"() <{value = 2 : index}>' in ir.to_text(graph)
    assert to_lists(opreg.spawn(lambda rank: graph(make_arange(2)), 6)[5]) == [
        2,
        3,
        1,
        *[[1, 2]] * 3,
    ]


def test_torch_tensors():
    import torch  # Not at the top: every rank's process imports this module.

    def on_rank(rank):
        x = shard.shard(torch.tensor([1, 2], dtype=torch.bfloat16) + rank, Sharding(PAIR))
        assert shard.get_sharding(x) == Sharding(PAIR)
        total = shard.reduce(x, [1], **ON_PAIR, root=[None], result_dtype="float32")
        with opreg.backend("torch"):
            shared = shard.broadcast(total, **ON_PAIR, root=[1])
        return shared, shard.all_to_all(x, **ON_PAIR, split_axis=0, concat_axis=0)

    shared, exchanged = opreg.spawn(on_rank, 2)[0]
    assert (shared.dtype, shared.tolist()) == (torch.float32, [3, 5])
    assert (exchanged.dtype, exchanged.tolist()) == (torch.bfloat16, [1, 2])


def test_comparing_an_undefined_value_is_an_error():
    value = opreg.Undefined(T("int32", (2,)), "off the root")
    for use in (lambda: value == 1, lambda: value != 1, lambda: len(value), value.tolist):
        with expect_call_error("off the root"):
            use()
