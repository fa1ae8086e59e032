import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opreg
from support import T, define_op, expect_call_error, expect_error


def define_shape_op(rule, require="[]"):
    return define_op(f"""
        inputs:
          a: float32[*A]
          b: {{type: "float32[*B]", optional: true}}
        attrs:
          axis: {{type: int, default: -1}}
          axes: {{type: "list[int]", default: [0, -1]}}
          keep: {{type: bool, default: false}}
          mode: {{type: str | None, default: null}}
        outputs:
          y: "float32{rule}"
        require: {require}
    """)


def make_float32_type(*shape):
    return T("float32", shape)


# Each rule, and a NumPy computation of the expected shape.
RULES = {
    "[*broadcast(A, B)]": lambda a, b: np.broadcast_shapes(a.shape, b.shape),
    "[prod(A) + prod(B)]": lambda a, b: np.append(a, b).shape,
    "[*reduce(A, axes, keep)]": lambda a, b: a.sum((0, -1)).shape,
    "[*reduce(A, axis, not keep)]": lambda a, b: a.sum(-1, keepdims=True).shape,
    "[*insert(A, axes, 1)]": lambda a, b: np.expand_dims(a, (0, -1)).shape,
    "[*replace(A, 0, A[0] * 3)]": lambda a, b: a.repeat(3, 0).shape,
    "[*A[::-1], *b.shape]": lambda a, b: np.multiply.outer(a.T, b).shape,
    "[*take(A, [1, 0]), *A[2:]]": lambda a, b: a.swapaxes(0, 1).shape,
    "[ceil_div(A[0], 2), *A[1:]]": lambda a, b: a[::2].shape,
    "[min(A[0], 2), max(A[1] - 1, 0)]": lambda a, b: (len(a[:2]), a[:, 1:].shape[1]),
    "[*[d for d in A if d != 1]]": lambda a, b: a.squeeze().shape,
    "[*(A if A[0] > 1 else B)]": lambda a, b: a.shape if len(a) > 1 else b.shape,
    "[abs(A[0] - A[1]) % 3, a.rank ** 2]": lambda a, b: (abs(len(a) - a.shape[1]) % 3, a.ndim**2),
}
OPS = {rule: define_shape_op(rule) for rule in RULES}
dims = st.sampled_from([0, 1, 2, 3, "N", "M", "N + 1", "2*M", None])


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=60)
@given(st.lists(dims, min_size=2, max_size=3), st.lists(dims, max_size=3), st.data())
def test_symbolic_inference_agrees_with_numpy_after_substitution(rule, a, b, data):
    sizes = {name: data.draw(st.integers(0, 3)) for name in ("N", "M", "unknown")}
    concrete = [[eval(str("unknown" if d is None else d), {}, sizes) for d in s] for s in (a, b)]
    try:
        expected = RULES[rule](*map(np.zeros, concrete))
    except ValueError:
        with expect_call_error():
            OPS[rule].infer(*(make_float32_type(*shape) for shape in concrete))
        return
    assert OPS[rule].infer(*(make_float32_type(*shape) for shape in concrete)).shape == expected
    inferred = OPS[rule].infer(make_float32_type(*a), make_float32_type(*b)).shape
    if inferred is not None:
        for dim, size in zip(inferred, expected, strict=True):
            assert dim is None or eval(str(dim), {}, sizes) == size


@pytest.mark.parametrize(
    ("rule", "a", "b", "expected"),
    [
        ("[*broadcast(A, B)]", ("N", 1, "K"), (4, "M"), ("N", 4, None)),
        ("[*broadcast(A, B)]", ("N", "K"), (4, "K"), (4, "K")),
        ("[prod(A) + prod(B)]", ("N", 2), ("N",), ("3*N",)),
        ("[ceil_div(A[0], 2), *A[1:]]", ("2*N", None), (), ("N", None)),
        ("[*[d for d in A if d != 1]]", ("N", 1), (), None),
        ("[*(A if A[0] > 1 else B)]", ("N", 3), (2, 3), (None, 3)),
    ],
)
def test_inference_keeps_every_decidable_dim(rule, a, b, expected):
    assert OPS[rule].infer(make_float32_type(*a), make_float32_type(*b)).shape == expected


def test_conditions_on_attrs_dtypes_and_presence():
    op = define_shape_op(
        "[1 if b is None else 2, 3 if mode == 'x' else 4, 5 if a.dtype == 'int8' else 6]"
    )
    assert op.infer(make_float32_type()).shape == (1, 4, 6)
    assert op.infer(make_float32_type(), make_float32_type(), mode="x").shape == (2, 3, 6)


def test_rules_about_an_absent_input_are_skipped():
    op = define_shape_op("[*A]", "[b.rank == 1, len(B) == 1]")
    assert op.infer(make_float32_type(2)) == make_float32_type(2)
    with expect_call_error("requires b.rank == 1, but b has shape [2, 2]"):
        op.infer(make_float32_type(2), make_float32_type(2, 2))


def test_requirement_fails_only_if_provably_false():
    op = define_shape_op("[*A]", "[{rule: 'A[0] % 2 == 0', message: pairs are needed}]")
    assert op.infer(make_float32_type("N")) == make_float32_type("N")
    assert op.infer(T("float32")) == T("float32")
    with expect_call_error("pairs are needed (requires A[0] % 2 == 0), but A = [2*N + 1] (from a)"):
        op.infer(make_float32_type("2*N + 1"))


@pytest.mark.parametrize(
    ("rule", "attrs", "message"),
    [
        ("[*remove(A, axis)]", {"axis": 2}, "axis 2 is out of range for rank 2"),
        ("[*remove(A, axes)]", {"axes": [0, -2]}, "name one axis twice"),
        ("[A[0] // axis]", {"axis": 0}, "division by zero"),
        ("[A[0] + axis]", {"axis": -5}, "[-3] is no shape"),
        ("[A[axis]]", {"axis": 7}, "index 7 is out of range for [2, 3]"),
        ("[9 ** axis ** 9]", {"axis": 9}, "the exponent 387420489"),
        ("[*ones(axis)]", {"axis": 10**12}, "outside the limits"),
    ],
)
def test_evaluation_error_raises_call_error(rule, attrs, message):
    with expect_call_error("Op: ", message, "output 'y' is"):
        define_shape_op(rule).infer(make_float32_type(2, 3), **attrs)


class TestPatterns:
    op = staticmethod(
        define_op("""
        inputs:
          x: float32[*B, *D, 2]
          w: float32[*D]
          halves: float32[K // 2, _]
          square: float32[K, K]
        let: {size: prod(D) * K}
        outputs:
          y: float32[*B, size]
    """)
    )

    def test_later_inputs_bind_the_dims_of_earlier_patterns(self):
        types = (
            make_float32_type("N", 5, 3, 4, 2),
            make_float32_type(3, 4),
            make_float32_type(3, 9),
            make_float32_type("K", 6),
        )
        assert self.op.infer(*types).shape == ("N", 5, 72)

    def test_an_unknown_rank_gives_an_unknown_rank(self):
        assert (
            self.op.infer(
                T("float32"), make_float32_type(3), make_float32_type(1, 1), make_float32_type(2, 2)
            ).shape
            is None
        )

    @pytest.mark.parametrize(
        ("position", "shape", "message"),
        [
            (0, (4, 2), "'x' must have shape [*B, *D, 2], where D = [3] (from w); got [4, 2]"),
            (0, (3, 1), "'x' must have shape [*B, *D, 2]; got [3, 1]"),
            (0, (2,), "got [2]"),
            (2, (2, 1), "'halves' must have shape [K // 2, _], where K = 2 (from square)"),
            (3, (2, 3), "'square' must have shape [K, K]; got [2, 3]"),
            (3, (2, 2, 2), "got [2, 2, 2]"),
        ],
    )
    def test_mismatch_names_the_input_that_bound_the_dim(self, position, shape, message):
        types = [
            make_float32_type(3, 2),
            make_float32_type(3),
            make_float32_type(1, 1),
            make_float32_type(2, 2),
        ]
        types[position] = make_float32_type(*shape)
        with expect_call_error(message):
            self.op.infer(*types)


def test_list_attr_determines_a_variadic_length():
    op = define_op("""
        inputs: {x: "float32[*B, *tail]"}
        attrs: {tail: "list[int]"}
        outputs: {y: "float32[*B]"}
    """)
    assert op.infer(make_float32_type(2, 3, 4), tail=[3, 4]).shape == (2,)
    with expect_call_error("tail = [5]"):
        op.infer(make_float32_type(2, 3, 4), tail=[5])


def test_patterns_and_shapes_apply_to_each_tensor_of_a_dynamic_port():
    op = define_op("""
        inputs: {xs: {type: "float32[_, N]", dynamic: true}}
        outputs:
          joined: float32[sum(x.shape[0] for x in xs), N]
          parts: {type: "float32[xs[i].shape[0], i]", dynamic: true, count: len(xs)}
    """)
    assert op.infer([make_float32_type("M", 4), make_float32_type(2, "K")]) == (
        make_float32_type("M + 2", 4),
        (make_float32_type("M", 0), make_float32_type(2, 1)),
    )
    with expect_call_error("each tensor of input 'xs' must have shape [_, N]; got [2, 5]"):
        op.infer([make_float32_type(1, 4), make_float32_type(2, 5)])


class TestValues:
    op = staticmethod(
        define_op(
            """
            inputs:
              x: float32[*S]
              axes: {type: "(int32 | int64)[_]", values: true}
            outputs:
              y: float32[*remove(S, axes.values)]
            """,
            lambda x, axes: x.sum(tuple(axes)),
        )
    )

    def test_values_are_part_of_the_cache_key(self):
        x, axes = np.ones((2, 3), np.float32), np.array([0])
        assert self.op(x, axes).shape == (3,)
        axes[0] = 1
        assert self.op(x, axes).shape == (2,)
        assert self.op(x, [0, 1]) == 6

    def test_inference_uses_known_values(self):
        assert self.op.infer(make_float32_type("N", 3), T("int64", (1,), values=[1])).shape == (
            "N",
        )
        assert self.op.infer(make_float32_type("N", 3), np.array([0])).shape == (3,)
        assert self.op.infer(make_float32_type("N", 3), T("int64", (1,))).shape == (None,)
        assert self.op.infer(make_float32_type("N", 3), T("int64", ("K",))).shape is None

    def test_graph_infers_from_constants_and_checks_other_values_at_run_time(self):
        graph = opreg.trace(
            lambda x, axes: (self.op(x, np.array([1])), self.op(self.op(x, axes), [0])),
            make_float32_type("N", 3),
            T("int64", (1,)),
        )
        assert [value.shape for value in graph.outputs] == [("N",), ()]
        x = np.ones((2, 3), np.float32)
        for axis in (0, 1, 0):
            assert graph(x, np.array([axis]))[1] == 6
        with expect_call_error("axis 2 is out of range"):
            graph(x, np.array([2]))


class TestInferFunction:
    def define_op(self, function, shape=""):
        builder = opreg.reg_op("test.Inferred").input("x", "float32").attr("k", int, 2)
        return builder.output("y", f"float32{shape}").infer(function)(lambda x, *, k: x.repeat(k))

    def test_function_accepts_symbolic_dims(self):
        op = self.define_op(lambda x, *, k: (x.shape[0] * k,))
        assert op.infer(make_float32_type("N"), k=3).shape == ("3*N",)
        assert op.infer(make_float32_type(None)).shape is op.infer(T("float32")).shape is None
        assert op(np.ones(2, np.float32)).shape == (4,)

    def test_value_error_is_deferred_until_sizes_are_known(self):
        def infer_short_shape(x, *, k):
            if x.shape[0] > 4:
                raise ValueError("too long")
            return T("float32", [x.shape[0] * k])

        assert self.define_op(infer_short_shape).infer(make_float32_type("N")).shape is None
        with expect_call_error("Inferred: too long"):
            self.define_op(infer_short_shape)(np.ones(5, np.float32))

    def test_invalid_result_raises_definition_error(self):
        with expect_error(opreg.DefinitionError, "returned (3,), which its shape rule contradicts"):
            self.define_op(lambda x, *, k: (3,), "[4]").infer(make_float32_type(2))
        with expect_error(opreg.DefinitionError, "returned 3, not one shape for each output"):
            self.define_op(lambda x, *, k: 3).infer(make_float32_type(2))


def test_data_dependent_dim_keeps_the_rank():
    op = define_op("inputs: {x: 'int8[*S]'}\noutputs: {y: 'int64[_, len(S)]'}", np.argwhere)
    assert str(op.infer(T("int8", (2, "N")))) == "int64[?, 2]"
    assert op(np.int8([[0, 1], [1, 1]])).shape == (3, 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("inputs: {x: 'int8[2 * N]'}", "an input must have it as a dim by itself"),
        (
            "attrs: {mode: {type: str, choices: [sum, max]}}\nrequire: [\"mode != 'smu'\"]",
            "unknown value of mode 'smu'; did you mean 'sum'?",
        ),
    ],
)
def test_unbound_dim_and_unknown_choice_are_definition_errors(body, message):
    with expect_error(opreg.DefinitionError, message):
        define_op(body)
