from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import opreg
from opreg import ir
from opreg_ops import arith, func, ge, loops, tensor
from support import T, define_op, expect_call_error, make_zeros

VECTOR = T("float32", (2,))
X = np.float32([1, 2])
log = []
increment_in_place = define_op("inputs: {x: 'float32[N]'}\noutputs: {x: }", lambda x: x + 1)
record = define_op(
    "inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}\neffect: stateful",
    lambda x: log.append(x.tolist()) or x + len(log),
)


def get_op_names(graph):
    return [node.spec.name for node in graph.nodes]


def make_random_function(program, returned):
    """Return a function of two inputs that mixes pure ops, refs, effects, views and regions."""

    def run_branch(values, steps, depth, argument):
        return run_steps([*values, argument], steps, depth)[-1]

    def run_steps(values, steps, depth):
        for position, (kind, left, right) in enumerate(steps):
            a, b = values[left % len(values)], values[right % len(values)]
            if kind == 6 and depth < 2:
                inner = steps[position + 1 :][:3]
                result = ge.if_(
                    np.array(left % 3 > 0),
                    [a],
                    then_branch=partial(run_branch, values, inner, depth + 1),
                    else_branch=lambda a: a,
                )[0]
            elif kind == 7:
                slice_attrs = {"static_offsets": [1], "static_sizes": [2], "static_strides": [-1]}
                result = tensor.extract_slice(a, **slice_attrs)
            elif kind == 4:
                result = opreg.constant(X * (left % 2))
            else:
                result = (
                    [ge.add, arith.mulf][kind % 2](a, b)
                    if kind % 5 < 2
                    else [increment_in_place, record][kind % 2](a)
                )
            values = [*values, result]
        return values

    def traced_function(*inputs):
        values = run_steps(list(inputs), program, 0)
        return [values[index % len(values)] for index in returned]

    return traced_function


def run_and_observe(graph, aliased):
    log.clear()
    first = X.copy()
    inputs = [first, first if aliased else X + 3]
    return [array.tolist() for array in (*graph(*inputs), *inputs)], list(log)


SMALL = st.integers(0, 7)


@given(st.lists(st.tuples(SMALL, SMALL, SMALL), max_size=14), st.lists(SMALL), st.booleans())
def test_passes_preserve_results_effects_and_updates(program, returned, aliased):
    graph = opreg.trace(make_random_function(program * 2, returned), VECTOR, VECTOR)
    expected = run_and_observe(graph, aliased)
    assert run_and_observe(graph, aliased) == expected
    for step in (ir.eliminate_common_subexpressions, ir.fold_constants, ir.eliminate_dead_code) * 2:
        step(graph)
        ir.verify(graph)
        assert run_and_observe(graph, aliased) == expected


def test_constants_are_folded_by_the_reference():
    graph = opreg.trace(lambda x: ge.add(x, ge.mul(opreg.constant(X), X)), VECTOR)
    assert (ir.fold_constants(graph), ir.eliminate_dead_code(graph)) == (1, 2)
    assert get_op_names(graph) == ["Add"]
    assert [array.tolist() for array in graph.constants.values()] == [[1, 4]]


def test_op_folds_through_its_interface():
    def traced_function(i, x):
        size = arith.muli(tensor.dim(x, 1), arith.addi(opreg.constant(0, "index"), 1))
        return arith.addi(arith.muli(1, i), 0), size, tensor.dim(x, 0)

    graph = opreg.trace(traced_function, "index", T("int8", ("N", 5)))
    ir.simplify(graph)
    assert get_op_names(graph) == ["dim"] and graph.outputs[0] is graph.inputs[0]
    assert graph(7, make_zeros(3, 5, dtype="int8")) == (7, 5, 3)


def test_failing_or_large_calls_are_not_folded():
    def traced_function():
        one = opreg.constant(1, "int32")
        return arith.divsi(one, 0), tensor.splat(one, aggregate_type=T("int32", (1000, 1000)))

    graph = opreg.trace(traced_function)
    assert ir.fold_constants(graph) == 0
    with expect_call_error("division by zero"):
        graph()


def test_dialect_materializer_creates_or_declines_constants():
    dialect = opreg.reg_dialect("folding")
    literal = (
        opreg.reg_op("folding.literal")
        .attr("value", "tensor")
        .output("y", "float32", declared=True)
        .traits("constant")
        .register()
    )
    dialect.materializer(lambda array, type: literal(value=array) if array.sum() < 10 else None)
    twice = (
        opreg.reg_op("folding.twice")
        .input("x", "float32[N]")
        .output("y", "float32[N]")(lambda x: 2 * x)
    )
    graph = opreg.trace(lambda: twice(twice(opreg.constant(X))))
    ir.simplify(graph)
    assert [node.spec.qualified_name for node in graph.block.nodes[:-1]] == [
        "folding.literal",
        "folding.twice",
    ]
    assert graph().tolist() == [4, 8]


def test_equal_nodes_merge_into_regions_but_not_out_of_them():
    def traced_function(x, y):
        def build_branch():
            return arith.addf(y, x), ge.mul(x, x)

        first = arith.addf(x, y)
        inner = ge.if_(x, [], then_branch=build_branch, else_branch=build_branch)
        return first, inner, ge.mul(x, x), arith.subf(x, y), arith.subf(y, x)

    graph = opreg.trace(traced_function, VECTOR, VECTOR)
    assert ir.eliminate_common_subexpressions(graph) == 2
    assert get_op_names(graph) == ["addf", "If", "Mul", "subf", "subf"]


def test_pass_on_region_respects_updates_outside_it():
    def traced_function():
        k = opreg.constant(X)
        ge.if_(True, [k], then_branch=increment_in_place, else_branch=increment_in_place)
        return ge.if_(True, [], then_branch=lambda: ge.add(k, k), else_branch=lambda: k)[0]

    graph = opreg.trace(traced_function)
    ir.simplify(graph.nodes[1].then_branch)
    assert graph().tolist() == [4, 6]


def test_fold_does_not_return_a_possibly_aliased_input():
    increment = define_op("inputs: {x: int32}\noutputs: {x: }", lambda x: x + 1)
    one = np.int32([1])
    graph = opreg.trace(lambda a, b: (arith.addi(a, one * 0), increment(b))[0], one, one)
    ir.simplify(graph)
    assert graph(one, one) == 1


def test_cse_distinguishes_signed_zero_attrs():
    scale = define_op(
        "inputs: {x: float32}\nattrs: {by: float}\noutputs: {y: float32}", lambda x, *, by: x * by
    )
    graph = opreg.trace(lambda x: [scale(x, by=by) for by in (0.0, -0.0, 0.0)], VECTOR)
    assert ir.eliminate_common_subexpressions(graph) == 1


def test_dce_keeps_nodes_with_effects():
    def traced_function(x):
        ge.mul(ge.add(x, x), x)
        record(ge.add(x, x))
        increment_in_place(x)
        loops.forall(lambda i, out: None, 2, outs=x)
        loops.forall(lambda i, x: record(x) is None or None, 2, ins=x)
        func.call([x], callee=ir.function(opreg.trace(record, VECTOR), "g"), result_type=[VECTOR])

    graph = opreg.trace(traced_function, VECTOR)
    assert ir.eliminate_dead_code(graph) == 3
    assert get_op_names(graph) == ["Add", "Op", "Op", "forall", "call"]


def test_long_graph_needs_no_recursion():
    def build_chain(x):
        for _ in range(5000):
            x = ge.mul(x, x)
        return x

    module = ir.parse(ir.to_text(opreg.trace(build_chain, VECTOR)))
    assert ir.simplify(module) == 0
    assert ir.run(module, "main", np.float32([0, 1])).tolist() == [0, 1]
    graph = module["main"]
    graph.outputs[0].replace_with(graph.inputs[0])
    assert ir.eliminate_dead_code(module) == 5000
