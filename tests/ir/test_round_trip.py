import copy
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opreg
from mlir import CASES, make_function_text, needs_mlir, run_mlir_opt
from opreg import ir
from opreg.graph.constants import make_content_key
from opreg.model.dtypes import NAMED_SETS
from opreg_ops import arith, func, ge, relax
from support import T, define_op, expect_call_error, expect_error, make_zeros

X = np.float32([1, 2, 3, 4])
TEXT_TRANSFORMS = [str, pytest.param(run_mlir_opt, marks=needs_mlir)]
INTS = st.integers(-(2**63) + 1, 2**63 - 1)
PLAIN = st.recursive(
    st.none() | st.booleans() | INTS | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(min_size=1), inner, max_size=3)
    ),
    max_leaves=6,
)
ATTRS = {
    "int": INTS,
    "float": st.floats(),
    "bool": st.booleans(),
    "str": st.text(),
    "bytes": st.binary(),
    "dtype": st.sampled_from(NAMED_SETS["any"]),
    "list[int]": st.lists(INTS),
    "list[int | None]": st.lists(st.none() | INTS),
    "list[list[int]]": st.lists(st.lists(INTS)),
    "list[float]": st.lists(st.floats()),
    "list[bool]": st.lists(st.booleans()),
    "list[str]": st.lists(st.text()),
    "list[dtype]": st.lists(st.sampled_from(NAMED_SETS["any"])),
    "int | list[int] | None": st.none() | INTS | st.lists(INTS),
    "float | int": st.floats() | INTS,
    "index_map": st.just("(i, j) -> (j, i // 4, i % 4)"),
    "named_attrs": st.dictionaries(st.text(min_size=1), PLAIN, max_size=3),
}
builder = opreg.reg_op("text.every_attr").effect("stateful").attr("maybe", "int | None", 3)
for number, kind in enumerate(ATTRS):
    builder.attr(f"a{number}", kind)
every_attr = builder.register()
KEYWORDS = st.fixed_dictionaries(
    {f"a{number}": values for number, values in enumerate(ATTRS.values())}
    | {"maybe": st.none() | INTS}
)


def canonicalize_attr(value):
    if isinstance(value, opreg.NamedAttrs):
        return sorted((key, canonicalize_attr(item)) for key, item in value.items())
    return list(map(canonicalize_attr, value)) if type(value) is tuple else repr(value)


def check_attr_round_trip(keywords, transform_text):
    graph = opreg.trace(lambda: [every_attr(**call) for call in keywords])
    text = ir.to_text(graph)
    module = ir.parse(transform_text(text))
    for before, after in zip(graph.nodes, module["main"].nodes, strict=True):
        assert canonicalize_attr(tuple(after.attrs)) == canonicalize_attr(tuple(before.attrs))
    assert ir.to_text(module) == text


@given(KEYWORDS)
def test_every_attr_type_round_trips(keywords):
    check_attr_round_trip([keywords], str)


@needs_mlir
@settings(max_examples=6)
@given(st.lists(KEYWORDS, min_size=4, max_size=8))
def test_every_attr_type_round_trips_through_mlir(keywords):
    check_attr_round_trip(keywords, run_mlir_opt)


def make_random_tensor(dtype, shape, rng):
    storage_dtype = opreg.numpy_dtype(dtype)
    if dtype == "string":
        return np.array(rng.choice(["", 'a"\\', "中\n"], shape), storage_dtype)
    bits = 1 if dtype == "bool" else min(opreg.model.dtypes.DTYPES[dtype].bits, 8)
    codes = rng.integers(0, 2**bits, math.prod(shape) * storage_dtype.itemsize, np.uint8)
    return codes.view(storage_dtype).reshape(shape)


@pytest.mark.parametrize("transform_text", TEXT_TRANSFORMS)
def test_constants_of_every_dtype_round_trip_bitwise(transform_text):
    rng = np.random.default_rng(0)
    shapes = [(), (0, 2), (2, 3), (3, 37)]
    arrays = [
        make_random_tensor(dtype, shape, rng)
        for dtype in NAMED_SETS["storable"]
        for shape in shapes
    ]
    arrays += [np.broadcast_to(array[:1, :1], (9, 30)) for array in arrays[3::4]]
    arrays += [np.float32([np.nan, -np.inf, -0.0, 1e-45]), np.complex64([complex(np.inf, 1), 0])]
    arrays.append(opreg.to_format(np.float16(rng.random((3, 20))), "FRACTAL_NZ"))
    text = ir.to_text(opreg.trace(lambda: arrays))
    module = ir.parse(transform_text(text))
    assert list(map(make_content_key, ir.run(module, "main"))) == list(
        map(make_content_key, arrays)
    )
    assert ir.to_text(module) == text


variadic_op = define_op(
    """
    types: {T: {dtypes: any, per_tensor: true}}
    inputs:
      maybe: {type: any, optional: true, formats: [ND, NHWC]}
      many: {type: T, dynamic: true}
      more: {type: any, dynamic: true, holds: any}
    outputs:
      same: {type: "T[*many[i].shape]", dynamic: true, count: len(many)}
      open: {type: [int8, int16], dynamic: true}
    """
)
DIMS = st.lists(st.integers(0, 9) | st.sampled_from([None, "N", "2*N + M"]), max_size=3)
TENSORS = st.builds(T, st.sampled_from([None, *NAMED_SETS["any"]]), st.none() | DIMS)
SCALARS = st.sampled_from(["index", "bool", "int8", "uint64", "bfloat16", "complex64"])


@given(
    st.none() | TENSORS,
    st.lists(TENSORS, max_size=3),
    st.lists(SCALARS | TENSORS, max_size=3),
    st.integers(0, 2),
)
def test_every_type_and_port_kind_round_trips(maybe, many, more, count):
    opreg.runtime.registry.register_operator(variadic_op.operator)

    def traced_function(*values):
        first = None if maybe is None else values[-1]
        return variadic_op(
            first, values[: len(many)], values[len(many) :][: len(more)], open_count=count
        )

    graph = opreg.trace(traced_function, *many, *more, *[maybe] * (maybe is not None))
    text = ir.to_text(graph)
    parsed = ir.parse(text)["main"]
    assert ir.to_text(parsed) == text
    assert parsed.input_types == graph.input_types
    ports = [
        [[len(port) for port in side if type(port) is tuple] for side in (n.inputs, n.outputs)]
        for n in (*graph.nodes, *parsed.nodes)
    ]
    assert ports[0] == ports[1]


@pytest.mark.parametrize("transform_text", TEXT_TRANSFORMS)
def test_round_trip_preserves_results_and_symbolic_input_dims(transform_text):
    def traced_function(x, y):
        norm = ge.add_rms_norm(x, y, X, epsilon=1e-5)
        return relax.split(ge.reduce_sum(norm.y, [0]), indices_or_sections=2), norm.rstd

    graph = opreg.trace(traced_function, *[T("float32", ("N", 4))] * 2)
    module = ir.parse(transform_text(ir.to_text(graph)))
    x = np.float32([X, X * X])
    (first, second), rstd = graph(x, x)
    np.testing.assert_equal(ir.run(module, "main", x, x), (first, second, rstd))
    with expect_call_error("input 1 of the graph must be float32[N, 4], where N = 2"):
        ir.run(module, "main", x, x[:1])
    np.testing.assert_equal(copy.deepcopy(graph)(x, x), graph(x, x))


@pytest.mark.parametrize("transform_text", TEXT_TRANSFORMS)
def test_functions_call_each_other_by_symbol(transform_text):
    square = ir.function(opreg.trace(lambda x: arith.mulf(x, x), X), "my square")

    def call_square(x):
        return func.call([x], callee=square, result_type=[T("float32", (4,))])[0]

    module = ir.parse(
        transform_text(ir.to_text(opreg.trace(lambda x: call_square(call_square(x)), X)))
    )
    assert list(module) == ["my square", "main"]
    assert (
        ir.run(module, "main", X).tolist()
        == (X**4).tolist()
        == call_square(call_square(X)).tolist()
    )
    with expect_call_error("two different symbols are called @my square"):
        ir.Module(**{"my square": opreg.trace(call_square, X)})
    with expect_call_error("unknown function 'mian'; did you mean 'main'?"):
        ir.run(module, "mian")


def test_infinite_recursion_raises():
    module = ir.parse(make_function_text('"func.call"(%x) <{callee = @f}> : (tensor<4xf32>) -> ()'))
    with expect_call_error("<text>:3:1: calls of @f are nested more than 64 deep"):
        ir.run(module, "f", X)


def test_unconfirmed_result_type_is_checked_at_run_time():
    define_op("inputs: {x: float32}\noutputs: {y: float32}", lambda x: x[x > 0])
    lines = (
        '%0 = "test.Op"(%x) : (tensor<4xf32>) -> tensor<4xf32>',
        '"func.return"(%0) : (tensor<4xf32>) -> ()',
    )
    module = ir.parse(make_function_text(*lines, results="tensor<4xf32>"), "a.mlir")
    ir.run(module, "f", X)
    with expect_call_error(
        "a.mlir:3:1: Op: returned float32[3], but the declared type is float32[4]"
    ):
        ir.run(module, "f", X - 1)


def test_comments_aliases_and_whitespace_do_not_change_the_module():
    clean = (CASES / "v03_forall_two_outputs.mlir").read_text()
    reformatted = '\ufeff// 注释 "quoted" %0 {\n#n = 4 : index\n!row = tensor<3xi32>\n\n' + clean
    reformatted = reformatted.replace("tensor<3xi32>)", "!row )").replace("4 : index}", "#n}")
    reformatted = (
        reformatted.replace("%arg3", "%i.0")
        .replace(" : (", " // why\n\t: (")
        .replace(", ", " ,\n ")
    )
    reformatted = reformatted.replace("<{overflowFlags = #arith.overflow<none>}>", "").replace(
        "%0:2", "%a, %b"
    )
    reformatted = reformatted.replace("%0#0", "%a").replace("%0#1", "%b#0").replace("\n", "\r\n")
    assert ir.to_text(ir.parse(reformatted)).strip() == clean.strip()
    assert ir.to_text(ir.parse(reformatted.replace("\r\n", "\r"))).strip() == clean.strip()
    assert ir.to_text(ir.parse(" ".join(clean.split()))).strip() == clean.strip()


def test_undeclared_attributes_are_preserved():
    notes = '{a = affine_map<(d) -> (d)>, llvm.flag, x.y = #other<"a,}">}'
    line = f'%0 = "arith.negf"(%x) {notes} : (tensor<4xf32>) -> tensor<4xf32> loc("a":1:2)'
    text = "#map = affine_map<(d) -> (d)>\n" + make_function_text(
        line.replace("affine_map<(d) -> (d)>", "#map")
    )
    assert notes in ir.to_text(ir.parse(text))


SIGNED_PROGRAM = """\
"builtin.module"() ({
  "func.func"() <{function_type = (tensor<2xsi32>, si8) -> (tensor<2xsi32>, si8), \
sym_name = "main"}> ({
  ^bb0(%arg0: tensor<2xsi32>, %arg1: si8):
    %0 = "ge.Add"(%arg0, %arg0) : (tensor<2xsi32>, tensor<2xsi32>) -> tensor<2xsi32>
    %1 = "ge.Add"(%arg0, %arg0) : (tensor<2xsi32>, tensor<2xsi32>) -> tensor<2xi32>
    %2 = "ge.Add"(%0, %1) : (tensor<2xsi32>, tensor<2xi32>) -> tensor<2xsi32>
    "text.signed_attrs"() {axis = -1 : si64, count = 2 : ui32, dtype = si16, \
table = dense<[1, 2]> : tensor<2xsi8>} : () -> ()
    "func.return"(%2, %arg1) : (tensor<2xsi32>, si8) -> ()
  }) : () -> ()
}) : () -> ()
"""
signed_attrs = (
    opreg.reg_op("text.signed_attrs")
    .effect("stateful")
    .attr("axis", "int")
    .attr("count", "int")
    .attr("dtype", "dtype")
    .attr("table", "tensor")(lambda *, axis, count, dtype, table: None)
)


@pytest.mark.parametrize("transform_text", TEXT_TRANSFORMS)
def test_explicitly_signed_types_round_trip(transform_text):
    module = ir.parse(transform_text(SIGNED_PROGRAM))
    assert ir.simplify(module) == 0  # The first two sums differ in their result types.
    for program in (module, module["main"], copy.deepcopy(module)):
        assert ir.to_text(program) == SIGNED_PROGRAM
    total, scalar = ir.run(module, "main", np.int32([1, -2]), -3)
    assert (total.dtype, total.tolist(), scalar) == (np.int32, [4, -8], -3)


@pytest.mark.parametrize("text", ["si32", "tensor<?xsi64>", "i32", "tensor<?xi64>"])
def test_signedness_survives_pickling_of_a_type(text):
    assert ir.to_text(pickle.loads(pickle.dumps(ir.parse_attribute(text)))) == text


def make_constant_program(value, tensor_type, blob=None):
    text = make_function_text(
        f'%0 = "arith.constant"() <{{value = {value} : {tensor_type}}}> : () -> {tensor_type}',
        f'"func.return"(%0) : ({tensor_type}) -> ()',
        results=tensor_type,
    )
    metadata = f'{{-# dialect_resources: {{ builtin: {{ "a-b": "{blob}" }} }} #-}}'
    return text if blob is None else f"{text}\n{metadata}"


@pytest.mark.parametrize("transform_text", TEXT_TRANSFORMS)
@pytest.mark.parametrize(
    ("value", "tensor_type", "blob", "expected"),
    [
        ('dense_resource<"a-b">', "tensor<2xf32>", "0x040000000000803F00000040", [1, 2]),
        ('dense_resource<"a-b">', "tensor<2x1xi16>", "0x02000000FFFF0001", [[-1], [256]]),
        ('dense_resource<"a-b">', "tensor<3xi1>", "0x01000000010001", [True, False, True]),
        ("sparse<[[0, 1], [1, 2]], [5, 7]>", "tensor<2x3xi32>", None, [[0, 5, 0], [0, 0, 7]]),
        ("sparse<[[0, 0], [1, 1]], 1.5>", "tensor<2x2xf16>", None, [[1.5, 0], [0, 1.5]]),
        ("sparse<[2, 0], [3, 4]>", "tensor<3xi8>", None, [4, 0, 3]),
        ("sparse<1, 9>", "tensor<2x2xi8>", None, [[0, 0], [0, 9]]),
        ("sparse<>", "tensor<2xf32>", None, [0, 0]),
    ],
)
def test_resource_and_sparse_constants_are_read(value, tensor_type, blob, expected, transform_text):
    module = ir.parse(transform_text(make_constant_program(value, tensor_type, blob)))
    assert ir.run(module, "f", X).tolist() == expected
    assert ir.run(ir.parse(ir.to_text(module)), "f", X).tolist() == expected


@pytest.mark.parametrize(
    ("value", "blob", "message"),
    [
        ("dense_resource<__elided__>", None, "3:35: dense_resource<__elided__> has no blob"),
        ('dense_resource<"a-b">', "0x040000000000803F", "has 4 bytes, but float32[2] needs 8"),
        ('dense_resource<"a-b">', "0x04", "must start with a 4-byte alignment"),
        ('dense_resource<"a-b">', "0xZZ", "pairs of hex digits"),
        ("sparse<[[2]], [1.0]>", None, "the sparse index [2] is outside the shape [2]"),
        ("sparse<[[0], [1]], [1.0]>", None, "the lists do not have the shape [2]"),
        ("opaque<1>", None, "opaque is not supported"),
    ],
)
def test_invalid_resource_or_sparse_constant_names_the_cause(value, blob, message):
    with expect_error(opreg.DefinitionError, message):
        ir.parse(make_constant_program(value, "tensor<2xf32>", blob))


def test_resource_in_undeclared_attribute_is_inlined():
    note = '{my.table = [dense_resource<"a-b"> : tensor<2xi8>]} : () ->'
    text = make_constant_program("1", "i8", "0x010000000307").replace(": () ->", note)
    assert "{my.table = [dense<[3, 7]> : tensor<2xi8>]}" in ir.to_text(ir.parse(text))


@pytest.mark.parametrize("shape", ["[_, _]", "[N, M]"])
def test_declared_result_may_be_more_static_than_inferred(write, shape):
    path = write(
        "ops.yaml",
        f"""
        dialect: refining
        properties: true
        ops:
          copy:
            inputs: {{x: "float32[N, M]"}}
            outputs: {{y: "float32{shape}"}}
        """,
    )
    opreg.load(path)["copy"].kernel("numpy")(lambda x: x.copy())
    text = make_function_text(
        '%0 = "refining.copy"(%x) : (tensor<?x?xf32>) -> tensor<3x2xf32>',
        '"func.return"(%0) : (tensor<3x2xf32>) -> ()',
        inputs="%x: tensor<?x?xf32>",
        results="tensor<3x2xf32>",
    )
    module = ir.parse(text)
    ir.run(module, "f", make_zeros(3, 2))
    with expect_call_error("returned float32[2, 3], but the declared type is float32[3, 2]"):
        ir.run(module, "f", make_zeros(2, 3))
