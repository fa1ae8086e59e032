import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opreg
from opreg_ops import ge, loops
from support import T, define_op, expect_call_error, expect_error, make_zeros

VECTOR = T("float32", ("N",))
add = define_op("inputs: {a: 'float32[N]', b: 'float32[N]'}\noutputs: {y: 'float32[N]'}", np.add)
increment = define_op("inputs: {x: 'float32[N]'}\noutputs: {x: }", lambda x: x + 1)
sum_and_double = define_op(
    """
    inputs: {xs: {type: "float32[N]", dynamic: true}, bias: {type: "float32[N]", optional: true}}
    outputs:
      total: float32[N]
      doubled: {type: "float32[N]", dynamic: true, count: len(xs)}
    """,
    lambda xs, bias: (sum(xs) + (0 if bias is None else bias), [2 * x for x in xs]),
)


@given(st.lists(st.tuples(*[st.integers(0, 99)] * 3), max_size=12), st.lists(st.integers(0, 99)))
def test_graph_matches_eager_execution(program, returned):
    def traced_function(*values):
        values = list(values)
        for kind, left, right in program:
            a, b = values[left % len(values)], values[right % len(values)]
            if kind % 3 == 0:
                total, doubled = sum_and_double([a, b], a if kind % 2 else None)
                values += [total, *doubled]
            else:
                values.append(add(a, b) if kind % 3 == 1 else increment(a))
        return [values[index % len(values)] for index in returned]

    graph = opreg.trace(traced_function, VECTOR, VECTOR)
    inlined = opreg.trace(graph, VECTOR, VECTOR)
    for runner, size in ((graph, 2), (graph, 3), (graph, 2), (inlined, 2)):
        graph_inputs, function_inputs = (
            [np.arange(size, dtype="f4") + k for k in (1, 5)] for _ in range(2)
        )
        np.testing.assert_equal(runner(*graph_inputs), traced_function(*function_inputs))
        np.testing.assert_equal(graph_inputs, function_inputs)


def test_op_class_instance_is_the_node():
    def traced_function(x, gamma):
        node = ge.AddRmsNorm(x, x, gamma, epsilon=1e-5)
        assert (node.x1, node.gamma, node.epsilon) == (x, gamma, 1e-5)
        assert node.inputs.x2 is x
        assert node.outputs.x is node.x is node.outputs[2]
        assert node.y.node is node
        return {"y": node.y, "both": ge.add_rms_norm(node.y, x, gamma)}

    graph = opreg.trace(traced_function, T("float16", ("N", 8)), make_zeros(8, dtype="float16"))
    assert [type(node) for node in graph.nodes] == [ge.AddRmsNorm] * 2
    assert "%3: float32[N, 1], %4: float16[N, 8] = ge.AddRmsNorm(%0, %0, %1, eps" in str(graph)
    assert graph(make_zeros(3, 8, dtype="float16"), make_zeros(8, dtype="float16"))[
        "both"
    ].rstd.shape == (
        3,
        1,
    )


def test_shape_error_is_raised_at_trace_time_if_provable_else_at_run_time():
    with expect_call_error("'b' must have shape [N], where N = N (from a); got [N + 1]"):
        opreg.trace(add, VECTOR, T("float32", ("N + 1",)))
    graph = opreg.trace(add, VECTOR, T("float32", ("M",)))
    assert graph(make_zeros(2), make_zeros(2)).shape == (2,)
    with expect_call_error("'b' must have shape [N]"):
        graph(make_zeros(2), make_zeros(3))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([make_zeros(2)], "takes 2 inputs, got 1"),
        ([make_zeros(2), make_zeros(3)], "input 1 of the graph must be float32[2*N], where N = 2"),
        ([make_zeros(2, dtype="int8"), make_zeros(4)], "must be float32[N]"),
        ([make_zeros(2), "x"], "input 1 of the graph: str 'x' is"),
    ],
)
def test_inputs_must_have_the_traced_types(arrays, message):
    graph = opreg.trace(lambda a, b: a, VECTOR, T("float32", ("2*N",)))
    with expect_call_error(message):
        graph(*arrays)


def test_constant_is_copied_once_and_not_aliased_by_outputs():
    weight = np.float32([1, 2])
    graph = opreg.trace(lambda x: (add(add(x, weight), weight), weight), VECTOR)
    weight[:] = 0
    assert len(graph.constants) == 1
    graph(make_zeros(2))[1][:] = 9
    assert [array.tolist() for array in graph(make_zeros(2))] == [[2, 4], [1, 2]]


def test_call_on_arrays_only_runs_eagerly():
    graph = opreg.trace(lambda x: add(x, add(np.float32([1]), np.float32([2]))), VECTOR)
    assert (len(graph.nodes), graph(make_zeros(1))) == (1, 3)


def test_mutated_constant_is_reset_on_every_run():
    graph = opreg.trace(lambda: increment(opreg.constant(make_zeros(1))))
    assert graph() == graph() == 1


def test_intermediates_are_freed_after_their_last_use():
    results, live_counts = [], []

    def count_live_results(x):
        live_counts.append(sum(reference() is not None for reference in results))
        result = x + 1
        results.append(weakref.ref(result))
        return result

    step = define_op("inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}", count_live_results)
    graph = opreg.trace(lambda x: (step(x), step(step(step(step(x)))))[1], VECTOR)
    graph(make_zeros(1))
    graph(make_zeros(1))
    assert live_counts == [0, 0, 1, 1, 1] * 2


def test_data_dependent_shape_is_checked_on_every_run():
    select_positive = define_op("inputs: {x: float32}\noutputs: {y: float32}", lambda x: x[x > 0])
    graph = opreg.trace(lambda x: add(select_positive(x), np.float32([1])), VECTOR)
    assert graph(np.float32([2, 0])) == 3
    with expect_call_error("'b' must have shape [N]"):
        graph(np.float32([2, 2]))


def test_invalid_uses_of_graph_values_raise():
    leaked = opreg.trace(lambda x: x, VECTOR).inputs[0]
    with expect_call_error("used outside its trace"):
        add(leaked, leaked)
    with expect_call_error("a value of another trace"):
        opreg.trace(lambda x: add(x, leaked), VECTOR)
    with expect_call_error("has no elements while it is traced"):
        opreg.trace(np.exp, VECTOR)
    with expect_call_error("makes a node inside opreg.trace; to run the op, call add_rms_norm"):
        ge.AddRmsNorm(make_zeros(1), make_zeros(1), make_zeros(1))
    with expect_call_error("updates in place an array that the graph captured"):
        opreg.trace(lambda: increment.node(make_zeros(1)))


def test_outputs_share_no_memory_with_inputs_or_each_other():
    x = np.float32([1, 2])
    graph = opreg.trace(lambda a: (a, y := ge.add(a, a), y), T("float32", (2,)))
    for _ in range(2):
        identity, first, second = graph(x)
        assert [identity.tolist(), first.tolist(), second.tolist()] == [[1, 2], [2, 4], [2, 4]]
        assert not np.shares_memory(identity, x)
        assert not np.shares_memory(first, second)


def test_array_modified_during_trace_is_captured_again():
    weight = np.float32([1, 2])

    def traced_function(x):
        x = add(x, weight)
        weight[:] = [10, 20]
        return add(x, weight)

    graph = opreg.trace(traced_function, VECTOR)
    assert graph(make_zeros(2)).tolist() == [11, 22]


def test_captured_array_is_compared_bitwise():
    weight = np.float32([0.0])

    def traced_function(x):
        before = ge.mul(x, weight)
        weight[0] = -0.0
        return before, ge.mul(x, weight)

    results = opreg.trace(traced_function, VECTOR)(np.float32([1]))
    assert np.signbit(results).tolist() == [[False], [True]]


MASKED = np.ma.array(np.float32([1, 999]), mask=[False, True])


@pytest.mark.parametrize(
    "traced_function",
    [
        lambda: opreg.constant(MASKED),
        lambda: opreg.constant([MASKED, MASKED]),
        lambda: opreg.constant(MASKED, T("float32", (2,))),
        lambda: MASKED,
        lambda: loops.forall(lambda i, out: None, 2, outs=MASKED),
    ],
    ids=["constant", "list", "typed", "returned", "forall"],
)
def test_masked_array_is_rejected_as_constant(traced_function):
    with expect_call_error("constant: ", "mask"):
        opreg.trace(traced_function)


def test_constant_keeps_large_integers_exact():
    numbers = [2**63 + 1, 1]
    assert opreg.trace(lambda: opreg.constant(numbers))().tolist() == numbers


@pytest.mark.parametrize("is_inlined", [False, True])
def test_backward_to_captured_parameter_raises(is_inlined):
    weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
    graph = opreg.trace(lambda x: ge.mul(x, weight), VECTOR)
    if is_inlined:
        graph = opreg.trace(graph, VECTOR)
    assert graph(np.float32([1, 1])).tolist() == [2, 3]
    result = graph(torch.ones(2, requires_grad=True))
    assert result.tolist() == [2, 3]
    with expect_error(opreg.BackendError, "a graph that copied a tensor as a constant"):
        result.sum().backward()


def test_backend_scope_reaches_the_threads_of_a_graph_run():
    threads = set()
    op = define_op("inputs: {x: 'float32[M, N]'}\noutputs: {y: 'float32[M, N]'}", lambda x: x * 0)

    @op.kernel("graph_threads")
    def add_one(x):
        threads.add(threading.current_thread())
        threading.Event().wait(0.005)  # Long enough for the loop to choose threads.
        return x + 1

    def body(i, x, out):
        out[i : i + 256] = op(x[i : i + 256])

    x = make_zeros(2048, 512)
    graph = opreg.trace(lambda x: loops.forall(body, range(0, 2048, 256), ins=x, outs=x), x)
    with opreg.backend("graph_threads", fallback=True), loops.threads(2):
        assert (graph(x) == 1).all()
    assert threads - {threading.current_thread()}
