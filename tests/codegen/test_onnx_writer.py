import runpy

import onnx

from opreg.runtime.registry import load_all_installed_ops
from support import make_op_yaml


def test_every_installed_op_is_registered_or_named(write, cli):
    specs = [op.spec for op in load_all_installed_ops().values()]
    status, _, err = cli("gen", *{spec.dialect for spec in specs}, "--to", "onnx")
    assert status == 0
    registered = {
        (item.op_domain, item.__name__)
        for dialect in {spec.dialect for spec in specs}
        for item in runpy.run_path(f"{dialect}_onnx.py")["ONNX_OPS"]
    }
    for spec in specs:
        is_named = f" {spec.name}: it is not registered" in err
        assert ((spec.dialect, spec.name) in registered) or is_named
        assert onnx.defs.has(spec.name, spec.dialect) or is_named


def test_onnx_limitations_are_reported(write, cli):
    body = """
        inputs:
          xs: {type: [int8, hifloat8], dynamic: true}
          x: {type: int8, formats: [NCHW]}
        attrs: {axis: "int | list[int]", pads: "list[list[int]]"}
        outputs: {x: }
        effect: stateful
        targets: {chip: }
    """
    _, _, err = cli("gen", write("ops.yaml", make_op_yaml(body)), "--to", "onnx")
    for part in (
        *("no dtype hifloat8", "x can only be ND", "the inputs are x, xs", "no reference"),
        *("axis_int or axis_ints", "JSON", "returns a new x", "no effects", "no targets"),
    ):
        assert part in err
    _, _, err = cli("gen", write("ops.yaml", make_op_yaml("regions: {body: }")), "--to", "onnx")
    assert "ops.yaml:3: warning: Op: it is not registered: an op with subgraphs" in err
