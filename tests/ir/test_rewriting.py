import numpy as np
import pytest

import opreg
from opreg import ir
from opreg_ops import ge
from support import T, expect_call_error, expect_error, make_zeros

VECTOR = T("float32", (2,))
X = np.float32([1, 2])


@pytest.fixture
def graph():
    return opreg.trace(lambda x, y: ge.mul(ge.add(x, x), y), VECTOR, VECTOR)


def test_uses_and_results_follow_edits(graph):
    (x, y), (add, mul) = graph.inputs, graph.nodes
    assert graph(X, X).tolist() == [2, 8]
    assert [(use.node, use.port) for use in x.uses] == [(add, 0), (add, 1)]
    add.uses("x2")[0].set(y)
    assert [use.node for use in y.uses] == [mul, add]
    with ir.before(add):
        ir_value = ge.mul(x, np.float32([10, 10]))
    ir.replace(add, ir_value)
    assert (add.block, [use.node for use in y.uses]) == (None, [mul])
    assert graph(X, X).tolist() == [10, 40]


def test_replace_with_skips_the_producer_of_the_replacement(graph):
    add, mul = graph.nodes
    with ir.before(mul):
        doubled = ge.add(add.y, add.y)
    add.y.replace_with(doubled)
    assert graph(X, X).tolist() == [4, 16]


def test_block_may_be_edited_during_walk(graph):
    visited = []
    for node in graph.block.walk():
        visited.append(node.spec.name)
        if node.spec.name == "Add":
            ir.replace(node.y.uses[0].node, node.y)
    assert visited == ["Add", "yield"]


def test_invalid_edits_raise(graph):
    add, mul = graph.nodes
    with expect_call_error("Add cannot be erased, as Mul uses its result"):
        add.erase()
    with expect_call_error("not in its scope"):
        add.y.replace_with(opreg.trace(lambda x: x, VECTOR).inputs[0])
    with ir.before(mul):
        other = opreg.constant(make_zeros(3))
    with expect_call_error("is float32[2], and cannot become <Value float32[3]>"):
        ir.replace(add, other)
    assert graph(X, X).tolist() == [2, 8]
    mul.move_before(add)
    with expect_error(opreg.DefinitionError, "ge.Mul: an operand is not defined before this use"):
        graph(X, X)


def test_node_cannot_move_when_erased_or_into_its_own_region():
    graph = opreg.trace(
        lambda x: (ge.add(x, x), ge.if_(x, [x], then_branch=ge.gelu, else_branch=ge.gelu))[1], X
    )
    add, branch = graph.nodes
    with expect_call_error("cannot move If into its own region"):
        branch.then_branch.append(branch)
    add.erase()
    with expect_call_error("cannot move Add: the node is erased"):
        add.move_before(branch)
