"""Memory that inputs, refs and outputs have in common."""

import numpy as np
import pytest
import torch

import opreg
from support import define_op, expect_call_error, make_zeros

TWO_REFS = "types: {T: any}\ninputs: {a: 'T[N]', b: 'T[N]'}\noutputs: {a: , b: }"
UNARY = "inputs: {x: float32}\noutputs: {y: float32}"

ARRAY_KINDS = pytest.mark.parametrize(
    ("library", "dtype"), [(np, np.float32), (np, np.float16), (torch, torch.float32)]
)


def define_for_both_libraries(definition, kernel):
    op = define_op(definition, kernel)
    op.kernel("torch")(kernel)
    return op


def increment_both(a, b):
    a += 1
    b += 10


@ARRAY_KINDS
def test_overlapping_refs_are_refused_and_left_unchanged(library, dtype):
    op, x = define_for_both_libraries(TWO_REFS, increment_both), library.zeros(4, dtype=dtype)
    for a, b in ((x, x), (x[:3], x[1:]), (x[::2], x[2:])):
        with expect_call_error("inputs 'a' and 'b' are both updated in place, but share memory"):
            op(a, b)
    assert not x.any()


@ARRAY_KINDS
def test_disjoint_views_of_one_array_can_be_refs(library, dtype):
    op, x = define_for_both_libraries(TWO_REFS, increment_both), library.zeros(4, dtype=dtype)
    op(x[:2], x[2:])
    op(x[::2], x[1::2])
    op(x[:0], x[:0])
    assert x.tolist() == [2, 11, 11, 20]


def test_overlap_within_a_dynamic_ref_is_refused():
    op = define_op("inputs: {xs: {dynamic: true}}\noutputs: {xs: }", lambda xs: None)
    x = make_zeros(4)
    with expect_call_error("inputs 'xs[0]' and 'xs[2]' are both updated"):
        op([x[:2], make_zeros(1), x[1:]])


@ARRAY_KINDS
def test_input_that_overlaps_a_ref_is_read_before_the_update(library, dtype):
    def add_sequentially(a, b):
        for index in range(len(a)):
            a[index] += b[index]

    op = define_for_both_libraries(TWO_REFS.replace(", b: }", "}"), add_sequentially)
    x = library.ones(4, dtype=dtype)
    op(x[1:], x[:3])
    assert x.tolist() == [1, 2, 2, 2]


@pytest.mark.parametrize("kernel", [lambda x: x, lambda x: x[...], lambda x: x[1:]])
@pytest.mark.parametrize("name", ["numpy", "torch"])
@pytest.mark.parametrize("library", [np, torch])
def test_output_shares_no_memory_with_an_input(library, name, kernel):
    op, x = define_for_both_libraries(UNARY, kernel), library.arange(4, dtype=library.float32)
    with opreg.backend(name):
        y = op(x)
    assert not np.shares_memory(np.asarray(x), np.asarray(y))
    assert y.tolist() == kernel(x).tolist()


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("alias", ["second output", "input"])
def test_aliasing_is_detected_after_calls_without_it(library, alias):
    # Static output types and an earlier valid call make both fast checks apply.
    def return_pair(x):
        y = x + 1
        return y, x + 1 if not x.any() else y if alias == "second output" else x

    op = define_for_both_libraries(
        "inputs: {x: 'float32[2]'}\noutputs: {y: 'float32[2]', z: 'float32[2]'}", return_pair
    )
    op(library.zeros(2, dtype=library.float32))
    x = library.ones(2, dtype=library.float32)
    y, z = op(x)
    z += 10
    assert (x.tolist(), y.tolist()) == ([1, 1], [2, 2])
