"""Runs the converters on what torch traces, with a test double of torchair, which needs an NPU."""

import importlib
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

DEFINITIONS = """
dialect: air
ops:
  Pick:
    inputs:
      x: float32[N]
      axes: {type: "int32[_]", values: true}
      from: {type: "float32[N]", optional: true}
    attrs:
      k: int
      eps: {type: float, default: .inf}
      to: {type: dtype, default: bfloat16}
      pads: {type: "list[list[int]]", default: [[1], []]}
      modes: {type: "list[str]", default: ['a"']}
      axis: {type: "int | list[int]"}
    outputs:
      y: float32[N]
      parts: {type: "float32[N]", dynamic: true, count: k}
  Update:
    inputs: {var: "float32[N]"}
    outputs: {var: , old: "float32[N]"}
  Wait:
    inputs: {x: "float32[N]"}
    outputs: {x: }
    effect: collective
  Odd:
    attrs: {table: tensor}
"""


class GeTensor(SimpleNamespace):
    pass


class Attrs:
    def __getattr__(self, name):
        assert name in ("Int", "Float", "DataType", "ListInt", "ListListInt", "ListStr")
        return lambda value: (name, value)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    from opreg_codegen.cli import cli

    folder = tmp_path_factory.mktemp("torchair")
    (folder / "ops.yaml").write_text(DEFINITIONS)
    cli(
        ["gen", str(folder / "ops.yaml"), "--to", "torchair", "-o", str(folder)],
        standalone_mode=False,
    )
    converters, nodes = {}, []

    def custom_op(name, *, inputs, attrs, outputs):
        nodes.append((name, inputs, attrs))
        return tuple(outputs) if outputs[1:] else outputs[0]

    ge = SimpleNamespace(
        custom_op=custom_op,
        attr=Attrs(),
        Tensor=GeTensor,
        Const=lambda value, dtype: ("Const", value, dtype),
        Clone=lambda tensor, dependencies: GeTensor(copy_of=tensor, after=dependencies),
        DataType=SimpleNamespace(DT_INT32=3),
    )
    torchair = SimpleNamespace(
        ge=ge, register_fx_node_ge_converter=lambda op: lambda f: converters.setdefault(op, f)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torchair", torchair)
        patch.syspath_prepend(folder)
        importlib.import_module("air_torchair")
    return converters, nodes


def test_traced_call_becomes_the_ge_op(converted):
    from torch.fx.experimental.proxy_tensor import make_fx

    converters, nodes = converted
    graph = make_fx(
        lambda x: torch.ops.air.pick(x, [0], k=2, to=torch.int8, axis=[1]), tracing_mode="fake"
    )(torch.zeros(3)).graph
    [node] = [item for item in graph.nodes if item.target in converters]
    convert = converters[node.target]
    results = convert("X", *node.args[1:], **node.kwargs, meta_outputs=node.meta["val"])
    assert results == ("y", ("parts", 2))
    name, inputs, attrs = nodes.pop()
    assert (name, inputs) == ("Pick", {"x": "X", "axes": ("Const", [0], 3), "from": None})
    assert list(attrs.items()) == [
        ("k", ("Int", 2)),
        ("eps", ("Float", float("inf"))),
        ("to", ("DataType", 2)),
        ("pads", ("ListListInt", [[1], []])),
        ("modes", ("ListStr", ['a"'])),
        ("axis", ("ListInt", [1])),
    ]


def test_refs_are_returned_as_torch_returns_them(converted):
    converters, nodes = converted
    assert converters[torch.ops.air.update.default]("V") == "old"
    assert nodes.pop() == ("Update", {"var": "V"}, {})
    assert converters[torch.ops.air.wait__pure.default](GeTensor()) == "x"
    assert nodes.pop() == ("Wait", {"x": GeTensor(copy_of=GeTensor(), after=[])}, {})


def test_effect_token_becomes_control_edges(converted):
    from torch._functorch.aot_autograd import aot_function

    converters, nodes = converted
    graphs = []

    def record_graph(module, _):
        graphs.append(module.graph)
        return lambda token, x: (token, x)

    aot_function(lambda x: (torch.ops.air.wait(x + 1), x * 2)[1], record_graph)(torch.zeros(2))
    [node] = [item for item in graphs[0].nodes if item.target in converters]
    token, x = GeTensor(name="token"), GeTensor(name="x")
    results = converters[node.target](token, node.args[1], x, meta_outputs=node.meta["val"])
    assert results == (GeTensor(copy_of=token, after=["x"]), "x")
    assert nodes.pop()[1]["x"].copy_of == GeTensor(copy_of=x, after=[token])


def test_unconvertible_op_is_reported(write, cli):
    _, _, err = cli("gen", write("ops.yaml", DEFINITIONS), "--to", "torchair")
    assert "Pick: GE has no unions, so only calls with axis as list[int] are converted" in err
    assert "Odd: it gets no converter: torch has no attr type for tensor" in err
