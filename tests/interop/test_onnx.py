import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.checker import ValidationError, check_model
from onnx.reference import ReferenceEvaluator
from onnx.shape_inference import InferenceError, infer_shapes

import opreg
from opreg import export_onnx, onnx_evaluator, to_onnx
from opreg.device.tensors import copy_tensor, get_tensor_type
from opreg.interop.onnx.signature import ELEMENT_TYPES
from opreg.numerics.formatted import Formatted
from opreg.runtime.registry import load_installed_ops
from opreg.support.arguments import flatten_arguments, map_argument, unpack_results
from opreg.testing.cases.generation import CaseGenerator
from opreg_ops import arith, ccl, ge, relax
from recorded import RELAX_CASES, make_recorded_array
from support import T, define_op, expect_call_error, expect_error, make_zeros

FLOAT, FLOAT16, INT64 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64


def run(model, *arrays):
    """The model's results, once it has been saved, loaded and checked in full."""
    model = onnx.load_from_string(model.SerializeToString())
    check_model(model, full_check=True)
    feeds = dict(zip((item.name for item in model.graph.input), arrays, strict=True))
    return onnx_evaluator(model, check_shape_annotations=True).run(None, feeds)


def make_model(op, inputs, outputs=("y",), initializers=(), **attributes):
    """A model of one node. `inputs` maps names to an element type and a shape, or to None."""
    to_onnx(op)
    node = helper.make_node(op.spec.name, inputs, outputs, domain=op.spec.dialect, **attributes)
    declared = [helper.make_tensor_value_info(n, *t) for n, t in inputs.items() if t]
    graph = helper.make_graph([node], "g", declared, [], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(op.spec.dialect, 1)])


def assert_same(results, expected):
    for result, expected_array in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (expected_array.dtype, expected_array.shape)
        assert result.tobytes() == expected_array.tobytes()


def export_and_run(op, inputs, attrs):
    """The model of one call and the arrays to feed it. Values that rules read are constants."""
    ports = list(zip(op.spec.inputs, inputs, strict=True))
    arrays = flatten_arguments(item for port, item in ports if not port.values)

    def function(*values):
        values = iter(values)
        argument = [
            x if port.values else map_argument(lambda _: next(values), x) for port, x in ports
        ]
        return list(op.node(*argument, **attrs).outputs)

    return export_onnx(opreg.trace(function, *arrays)), arrays


def test_recorded_relax_cases_give_their_results():
    cases = [case for case in RELAX_CASES if "outputs" in case]
    assert len(cases) > 100
    for case in cases:
        op = getattr(relax, case["op"])
        inputs = [
            map_argument(make_recorded_array, case["inputs"][port.name]) for port in op.spec.inputs
        ]
        model, arrays = export_and_run(op, inputs, case["attrs"])
        assert_same(run(model, *arrays), map(make_recorded_array, case["outputs"]))


GE_OPS = [
    op.call for op in load_installed_ops("ge").values() if not (op.spec.effect or op.spec.regions)
]


@pytest.mark.parametrize("op", GE_OPS, ids=lambda op: op.spec.name)
def test_exported_ge_op_matches_eager_call(op):
    def fits(tensor):
        return type(tensor) is not Formatted and get_tensor_type(tensor).dtype in ELEMENT_TYPES

    cases, count = CaseGenerator(op.operator, 0, None, level="quick"), 0
    for case in filter(
        None, map(cases.generate_case, range(0, min(len(cases.coverage_targets), 40), 3))
    ):
        inputs, attrs = case.call.inputs, case.call.attrs
        expected = op(*[map_argument(copy_tensor, item) for item in inputs], **attrs)
        expected = flatten_arguments(unpack_results(op.spec.outputs, expected))
        if all(map(fits, [*flatten_arguments(inputs), *expected])):
            model, arrays = export_and_run(op, inputs, attrs)
            assert_same(run(model, *arrays), expected)
            count += 1
    assert count or op is ge.trans_data


class TestExport:
    def test_every_value_has_its_type_and_symbols_stay(self):
        gamma = np.linspace(1, 2, 8, dtype=np.float16)

        def block(x):
            y, rstd, _ = ge.add_rms_norm(x, x, gamma, epsilon=1e-3)
            return {"y": relax.concat([y, y]), "rstd": rstd}

        graph = opreg.trace(block, T("float16", ("N", 8)))
        model = export_onnx(graph, input_names=["x"], output_names=["y", "rstd"])
        values = [*model.graph.input, *model.graph.value_info, *model.graph.output]
        assert [helper.printable_value_info(item) for item in values] == [
            "%x[FLOAT16, Nx8]",
            "%AddRmsNorm_0_y[FLOAT16, Nx8]",
            "%AddRmsNorm_0_x[FLOAT16, Nx8]",
            "%y[FLOAT16, 2*Nx8]",
            "%rstd[FLOAT, Nx1]",
        ]
        x = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float16)
        assert_same(run(model, x), graph(x).values())

    def test_outputs_that_are_inputs_constants_or_each_other(self):
        def function(x):
            y = ge.gelu(x)
            return x, np.int8([1]), y, y

        x = np.float32([1, 2])
        graph = opreg.trace(function, x)
        assert_same(run(export_onnx(graph), x), graph(x))
        with expect_error(opreg.BackendError, "Identity takes no float6_e3m2fn"):
            export_onnx(opreg.trace(lambda x: x, T("float6_e3m2fn", ())))

    def test_ref_update_reaches_later_nodes_and_outputs(self):
        def function(var):
            before = ge.add(var, var)
            ge.scatter_nd_update(var, np.int64([[0]]), np.float32([5]))
            ge.scatter_nd_update(var, np.int64([[1]]), np.float32([7]))
            return before, ge.add(var, var)

        var = np.float32([1, 2, 3])
        model = export_onnx(opreg.trace(function, var), input_names=["var"])
        assert [item.tolist() for item in run(model, var)] == [[2, 4, 6], [10, 14, 6], [5, 7, 3]]
        assert (model.graph.output[2].name, var.tolist()) == ("var_updated", [1, 2, 3])

    def test_unused_op_with_an_effect_feeds_an_output(self):
        op = define_op(
            "inputs: {x: 'int8[]'}\noutputs: {y: 'int8[]'}\neffect: stateful", np.negative
        )
        model = export_onnx(opreg.trace(lambda x: (op(x), x)[1], T("int8", ())))
        assert [item.tolist() for item in run(model, np.int8(3))] == [3, -3]
        assert onnx.defs.get_schema("Op", "test").non_deterministic

    def test_optional_outputs_that_the_rule_or_the_kernel_leaves_out(self):
        op = define_op(
            """
            inputs: {x: "int8[]", state: {type: "int8[]", optional: true}}
            outputs:
              state: {optional: true}
              extra: {type: "int8[]", optional: true}
              y: "int8[]"
            """,
            lambda x, state: (None, None, -x),
        )
        model = export_onnx(opreg.trace(lambda x: op(x).y, T("int8", ())))
        assert model.graph.node[0].output == ["", "Op_0_extra", "output_0"]
        check_model(model, full_check=True)
        assert onnx_evaluator(model).run(None, {"input_0": np.int8(3)}) == [-3]
        model.graph.node[0].output[0] = "state"
        with expect_error(InferenceError, "names output 0, which this call does not have"):
            infer_shapes(model)

    def test_several_dynamic_ports_and_open_outputs(self):
        op = define_op(
            """
            inputs:
              a: {type: "int8[]", dynamic: true}
              skipped: {type: int8, optional: true}
              b: {type: [int8, bool], shape: "[]", dynamic: true}
            outputs:
              first: {type: "int8[]", dynamic: true}
              sizes: (int32 | int64)[2]
              second: {type: "int8[]", dynamic: true, count: len(b)}
            """,
            lambda a, skipped, b, *, first_count: (
                a[:first_count],
                np.array([len(a), len(b)]),
                [np.int8(item) for item in b],
            ),
        )
        inputs = [(np.int8(4), np.int8(5)), None, (np.True_, np.int8(6), np.int8(7))]
        inputs = [map_argument(np.asarray, item) for item in inputs]
        model, arrays = export_and_run(op, inputs, {"first_count": 1, "sizes_dtype": "int32"})
        results = run(model, *arrays)
        assert [item.tolist() for item in results] == [4, [2, 3], 1, 6, 7]
        assert results[1].dtype == np.int32

    @pytest.mark.parametrize(
        ("attr_type", "value"),
        [
            ("float", 1 / math.sqrt(128)),
            ("float", 1e300),
            ("list[float]", (0.1, 1 / 3, math.inf)),
            ("list[float]", ()),
            ("list[bool]", (True, False)),
            ("list[str]", ("", "\u4e2d")),
            ("bytes", b"\xff\0"),
            ("dtype", "bfloat16"),
            ("list[list[int]]", ((1,), (), (2, 3))),
            ("named_attrs", opreg.NamedAttrs({"k": (1, "a", opreg.NamedAttrs({"n": None}))})),
            ("index_map", opreg.IndexMap("(i) -> (i // 4, i % 4)")),
            ("float | int | bool", 1),
            ("float | int | bool", True),
            ("int | None", None),
        ],
    )
    def test_attr_round_trips(self, attr_type, value):
        seen = []
        # These names are also members of onnx.reference's base class.
        op = define_op(
            f"attrs: {{op_type: '{attr_type}', run: {{type: int, default: 1}}}}\n"
            "outputs: {y: 'bool[]'}",
            lambda *, op_type, run: seen.append(op_type) or np.array(True),
        )
        run(export_onnx(opreg.trace(lambda: op.node(op_type=value).y)))
        assert list(map(repr, seen)) == [repr(value)]

    def test_enum_is_encoded_as_string(self):
        x, y = np.int32([-1, 1]), np.int32([0, 0])
        model = export_onnx(opreg.trace(lambda x: arith.cmpi(x, y, predicate="ult"), x))
        assert model.graph.node[0].attribute[0].s == b"ult"
        assert run(model, x)[0].tolist() == [False, False]

    def test_declared_attribute_is_json(self, write):
        text = """
            dialect: tiled
            enums: {Order: {cases: {rows: 0, columns: 1}}}
            attributes: {Tile: {parameters: {size: int, order: Order}}}
            ops: {Op: {attrs: {tile: Tile}, outputs: {y: "int64[]"}}}
        """
        op = opreg.load(write("ops.yaml", text))["Op"]
        op.kernel("numpy")(lambda *, tile: np.array(tile.size + tile.order))
        model = export_onnx(opreg.trace(lambda: op.node(tile={"size": 4, "order": "columns"}).y))
        assert json.loads(model.graph.node[0].attribute[0].s) == {"size": 4, "order": "columns"}
        assert run(model) == [5]

    def test_collective_runs_on_each_rank(self):
        graph = opreg.trace(ccl.allreduce, T("float32", (1,)))
        model = export_onnx(graph)
        results = opreg.spawn(lambda rank: run(model, np.float32([rank + 1])), world_size=2)
        assert results == [[3], [3]]

    def test_edited_float_attribute_overrides_exact_copy(self):
        op = define_op("attrs: {k: float}\noutputs: {y: 'float64[]'}", lambda *, k: np.array(k))
        model = export_onnx(opreg.trace(lambda: op.node(k=1 / 3).y))
        model.graph.node[0].attribute[0].f = 1e-5
        assert run(model) == [1e-5]

    def test_tensor_attr_and_its_default(self):
        op = define_op(
            "attrs: {t: {type: tensor, default: {dtype: int8, shape: [1], data: [3]}}}\n"
            "outputs: {y: 'int8[1]'}",
            lambda *, t: t,
        )
        graph = opreg.trace(lambda: (op.node().y, op.node(t=np.int8([4])).y))
        assert run(export_onnx(graph)) == [3, 4]
        default = to_onnx(op).op_schema.attributes["t"].default_value
        assert onnx.numpy_helper.to_array(default.t) == [3]

    @pytest.mark.parametrize("dtype", ELEMENT_TYPES)
    def test_onnx_dtype_round_trips(self, dtype):
        x = np.array([1, 0.0 if "e8m0" not in dtype else 2]).astype(opreg.numpy_dtype(dtype))
        model = export_onnx(opreg.trace(lambda y: relax.concat([x, y]), x))
        argument = x.astype(object) if dtype == "string" else x
        (result,) = run(model, argument)
        assert (result.dtype, result.tolist()) == (argument.dtype, x.tolist() * 2)
        if dtype == "float32":
            assert (model.ir_version, model.opset_import[0].version) == (10, 21)

    def test_domain_can_be_overridden(self):
        graph = opreg.trace(ge.gelu, make_zeros(1))
        model = export_onnx(graph, domains={"ge": "com.acme"})
        assert (model.graph.node[0].domain, run(model, make_zeros(1))) == ("com.acme", [0])
        with expect_error(opreg.BackendError, "Gelu: the domain '' is ONNX's own"):
            export_onnx(graph, domains={"ge": ""})

    @pytest.mark.parametrize(
        ("body", "argument", "message"),
        [
            ("outputs: {y: int8}", T("int8", ()), "the rank of output_0; give Op a shape rule"),
            ("outputs: {y: 'int8[]'}", T("int8"), "the rank of input_0"),
            ("outputs: {y: 'integer[]'}", T("int8", ()), "output_0: its dtype is open"),
            ("outputs: {y: 'int8[]'}", T("qint8", ()), "input_0: ONNX has no dtype qint8"),
            ("outputs: {y: 'qint8[]'}", T("int8", ()), "none of the dtypes of 'y'"),
            ("outputs: {y: {type: 'int8[1]', formats: [NCHW]}}", T("int8", ()), "format NCHW"),
        ],
    )
    def test_unsupported_feature_is_refused(self, body, argument, message):
        with expect_error(opreg.BackendError, message):
            export_onnx(opreg.trace(define_op(f"inputs: {{x: any}}\n{body}"), argument))

    def test_two_ops_of_one_name_and_bad_names_are_refused(self):
        one, other = (define_op("inputs: {x: int8}\noutputs: {y: 'int8[]'}") for _ in range(2))
        graph = opreg.trace(lambda x: one(other(x)), T("int8", ()))
        with expect_error(opreg.BackendError, "two ops called test.Op"):
            export_onnx(graph)
        with expect_call_error("input_names must be a list of 1 name"):
            export_onnx(graph, input_names="x")
        with expect_call_error("must all differ"):
            export_onnx(graph, input_names=["x"], output_names=["x"])


class TestInference:
    def norm(self, x2=(FLOAT16, ["N", 8]), gamma=(FLOAT16, [8]), **attributes):
        inputs = {"x1": (FLOAT16, ["N", 8]), "x2": x2, "gamma": gamma}
        return make_model(ge.add_rms_norm, inputs, ["y", "rstd", "x"], **attributes)

    def test_rule_gives_types_and_shapes(self):
        model = infer_shapes(self.norm(), strict_mode=True)
        assert [helper.printable_value_info(item) for item in model.graph.value_info] == [
            "%y[FLOAT16, Nx8]",
            "%rstd[FLOAT, Nx1]",
            "%x[FLOAT16, Nx8]",
        ]

    @pytest.mark.parametrize(
        ("wrong", "message"),
        [
            ({"gamma": (FLOAT, [8])}, "gamma is float32, but x1 set T to float16"),
            ({"gamma": (INT64, [8])}, "input 'gamma' must be float16"),
            ({"gamma": (TensorProto.UINT4, [8])}, "no dtype for ONNX's UINT4"),
            ({"gamma": (FLOAT16, [7])}, "AddRmsNorm: "),
            ({"x2": (FLOAT16, ["N + 1", 8])}, "AddRmsNorm: "),
            ({"epsilon": -1.0}, "attr 'epsilon' must be at least 0"),
        ],
    )
    def test_invalid_call_fails_inference(self, wrong, message):
        with expect_error(InferenceError, message):
            check_model(self.norm(**wrong), full_check=True)

    def test_wrong_declared_output_fails(self):
        for element_type, shape in ((FLOAT16, [4, 1]), (FLOAT, [4, 2])):
            model = self.norm()
            model.graph.output.append(helper.make_tensor_value_info("rstd", element_type, shape))
            with pytest.raises(InferenceError, match="differ"):
                check_model(model, full_check=True)

    def test_schema_alone_checks_attributes_and_arity(self):
        with expect_error(ValidationError, "Unrecognized attribute: epsilom"):
            check_model(self.norm(epsilom=1.0))
        with expect_error(ValidationError, "Required attribute 'axis' is missing"):
            check_model(make_model(relax.flip, {"x": (FLOAT, [1])}))
        with expect_error(ValidationError, "input size 1"):
            check_model(make_model(ge.add, {"x": (FLOAT, [1])}))

    def test_union_needs_one_member_and_a_count_its_outputs(self):
        x = {"x": (FLOAT, [4])}
        for op, attributes, message in [
            (relax.expand_dims, {}, "axis_int or axis_ints is missing"),
            (relax.expand_dims, {"axis_int": 0, "axis_ints": [0]}, "give only one of"),
            (relax.split, {"indices_or_sections_int": 2}, "must have 2 outputs, not 1"),
        ]:
            with expect_error(InferenceError, message):
                infer_shapes(make_model(op, x, **attributes))

    def test_constants_unknown_dims_and_foreign_names(self):
        axes = onnx.numpy_helper.from_array(np.int64([1]), "axes")
        inputs = {"x": (FLOAT, ["batch-size", 3, None, "a b"]), "axes": None}
        (y,) = infer_shapes(make_model(ge.reduce_sum, inputs, initializers=[axes])).graph.value_info
        dims = [dim.dim_param for dim in y.type.tensor_type.shape.dim]
        assert (dims[0], dims[1][:3], dims[2]) == ("batch-size", "unk", "a b")

    def test_input_of_unknown_type_is_no_error(self):
        assert not infer_shapes(make_model(ge.gelu, {"x": None})).graph.value_info


def test_function_attribute_reference_is_resolved():
    node = helper.make_node("flip", ["x"], ["y"], domain="relax")
    node.attribute.append(helper.make_attribute_ref("axis", onnx.AttributeProto.INT))
    opsets = [helper.make_opsetid("relax", 1)]
    function = helper.make_function("f", "F", ["x"], ["y"], [node], opsets, ["axis"])
    evaluator = ReferenceEvaluator(function, new_ops=[to_onnx(relax.flip)])
    x = np.arange(4).reshape(2, 2)
    for axis in (0, 1):
        assert_same(evaluator.run(None, {"x": x}, {"axis": axis}), [np.flip(x, axis).copy()])


def test_new_process_runs_custom_and_standard_add(write):
    model = export_onnx(opreg.trace(lambda x: ge.add(x, x), make_zeros(1)), output_names=["twice"])
    model.graph.node.append(helper.make_node("Add", ["twice", "twice"], ["y"]))
    write("model.onnx", model.SerializeToString())
    program = """
import numpy as np, opreg
opreg.to_onnx(opreg.get("ge.Mul"))
import onnx
print(opreg.onnx_evaluator(onnx.load("model.onnx")).run(["y"], {"input_0": np.float32([3])})[0])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[12.]\n", "")


def test_missing_onnx_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with expect_error(opreg.BackendError, "the extra 'onnx'"):
        to_onnx(ge.gelu)


@pytest.mark.parametrize("attr_type", ["tensor", "list[tensor]"])
def test_ir_version_covers_the_dtypes_of_tensor_attrs(attr_type):
    op = define_op(
        f"inputs: {{x: 'float32[N]'}}\nattrs: {{table: '{attr_type}'}}\n"
        "outputs: {y: 'float32[N]'}"
    )
    table = opreg.cast([1, 0], "float4_e2m1fn")
    value = table if attr_type == "tensor" else [table]
    model = opreg.export_onnx(opreg.trace(lambda x: op(x, table=value), T("float32", (3,))))
    assert model.ir_version >= 11  # onnx.proto: FLOAT4E2M1 was added in IR version 11.
    onnx.checker.check_model(model)
