import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opreg
from support import T, load_definitions, make_op_yaml, make_zeros

NAMES = (
    "from else lambda self cls name type results schema _x __y inputs spec bytes int opreg index"
)
ALL_FEATURES = f"""
dialect: test
ops:
  Reserved:
    inputs: {{{", ".join(f"{name}: float32" for name in NAMES.split())}}}
    attrs: {{{", ".join(f"{name}: {{type: int, default: 1}}" for name in NAMES.split())}}}
  ReservedOutputs:
    attrs:
      bytes: {{type: bytes, default: !!binary /wA=}}
      tuple: {{type: "list[int]", default: []}}
    outputs: {{{", ".join(f"{name}: {{dynamic: true, count: 1}}" for name in NAMES.split())}}}
  Rich:
    types: {{A: any, B: integer, C: "promote(A, B)", U: {{dtypes: floating, attr: to}}}}
    inputs:
      a: {{type: "A[*S, N]", formats: [ND, NCHW], optional: true}}
      b: {{type: "B[]", values: true}}
    attrs:
      to: {{type: dtype, default: float16}}
      mode: {{type: str, choices: [no, "1e-5", "", "it's"], default: "1e-5"}}
      top: {{type: float, default: -.inf, max: .inf}}
      odd: {{type: "list[float]", default: [.nan, 1e30]}}
      both: {{type: int, required: true, default: 3}}
      neither: {{type: int, required: false}}
      table: {{type: tensor, default: {{dtype: bfloat16, shape: [2], data: [1, .nan]}}}}
      named: {{type: named_attrs, default: {{k: [1, a]}}}}
    regions: {{body: , cases: {{dynamic: true}}}}
    outputs: {{a: , c: "C[half]", u: {{type: U, optional: true}}, open: [int8, bool]}}
    let: {{half: N // 2}}
    require: [{{rule: b.value > 0, message: positive}}]
    rows: [{{a: int8 NCHW, b: int8}}]
    targets: {{plain: , "1.0": {{types: {{B: int8}}, rows: [{{b: int8}}], require: [N > 1]}}}}
    effect: stateful
  SoftplusV2: {{}}
  SoftPlusV2: {{}}
  softplus_v2: {{}}
  Tuple: {{}}
  If: {{}}
  _If: {{}}
"""


def generate_module(cli, *arguments):
    assert cli("gen", *arguments)[0] == 0
    return runpy.run_path(f"{arguments[-1]}/test.py")


def list_ops(module):
    return [
        value for value in module.values() if inspect.isfunction(value) and hasattr(value, "spec")
    ]


def test_yaml_and_python_round_trip_specs(write, cli):
    specs = load_definitions(write("ops.yaml", ALL_FEATURES)).specs
    assert len(specs) == 9
    assert [op.spec for op in list_ops(generate_module(cli, "ops.yaml", "-o", "out"))] == specs
    assert cli("gen", "ops.yaml", "--to", "yaml", "-o", "out")[0] == 0
    assert load_definitions("out/test.yaml").specs == specs


def test_reserved_and_colliding_names_are_usable(write, cli):
    module = generate_module(cli, write("ops.yaml", ALL_FEATURES), "-o", "out")
    received_attrs = {}
    module["reserved"].kernel("numpy")(lambda *inputs, **attrs: received_attrs.update(attrs))
    names = list(inspect.signature(module["reserved"]).parameters)
    assert names[:5] == ["from_", "else_", "lambda_", "self", "cls"]
    count = len(NAMES.split())
    module["reserved"](**dict.fromkeys(names[:count], make_zeros(1)), from__=5, type_=6)
    assert (received_attrs["from__"], received_attrs["type_"]) == (5, 6)

    (node,) = opreg.trace(
        lambda *v: list(module["Reserved"](*v, name_=7).outputs), *[T("float32")] * count
    ).nodes
    assert node.results_ is node.inputs.results
    assert node.from_ is node.inputs["from"]
    assert (node.name_, node.attrs.name, node.attrs._x) == (7, 7, 1)
    assert module["softplus_v2"].spec.name == "softplus_v2"


@pytest.mark.usefixtures("shared_mypy_cache")
def test_mypy_accepts_the_module_and_catches_wrong_calls(write, cli):
    generate_module(cli, write("ops.yaml", ALL_FEATURES), "-o", ".")
    write(
        "use.py",
        """
        import numpy as np
        import test as ops
        from opreg_ops import ge
        x = np.ones(2)
        ge.add_rms_norm(x, x, x, epsilon=1).rstd.sum()
        ge.add_rms_norm(x, x, x, epsilonn=1.0)
        ge.add_rms_norm(x, x, x, epsilon="1")
        ge.distribute_barrier(x, group="world")
        ge.AddRmsNorm(x, x, x, epsilon=None)
        ge.AddRmsNorm(x, x, x).epsilom
        ops.rich(None, 1, both=1, body=print, cases=[], to=np.float16, mode="no")
        ops.rich(None, 1, both=1, body=print, cases=[], mode="yes")
        """,
    )
    command = [sys.executable, "-m", "mypy", "--strict"]
    lines = subprocess.run([*command, "use.py", "test.py"], capture_output=True, text=True).stdout
    flagged = [line.split(": ")[0] for line in lines.splitlines() if ": error:" in line]
    assert flagged == [f"use.py:{line}" for line in (6, 7, 8, 9, 10, 12)], lines


def test_yaml_and_a_decorated_file_give_the_same_api(write, cli):
    write("src/kernels.py", "def scale(x, *, k):\n    return x * k")
    body = "doc: Scales.\ninputs: {x: 'int8[N]'}\nattrs: {k: {type: int, default: 2}}\n"
    write("src/ops.yaml", make_op_yaml(body + "outputs: {y: 'int8[N]'}\nreference: kernels:scale"))
    write(
        "src/my ops.py",
        '''
        import opreg
        @opreg.reg_op("test.Op").input("x", "int8[N]").attr("k", int, 2).output("y", "int8[N]")
        def scale(x, *, k):
            """Scales."""
            return x * k
        ''',
    )
    texts = []
    for source, directory in (("src/ops.yaml", "a"), ("src/my ops.py", "b")):
        assert generate_module(cli, source, "-o", directory)["op"](np.int8([3])) == 6
        assert cli("gen", source, "--to", "yaml", "-o", directory)[0] == 0
        assert opreg.load(f"{directory}/test.yaml")["Op"](np.int8([3])) == 6
        lines = Path(directory, "test.py").read_text().splitlines()
        texts.append(
            [line for line in lines[1:] if "reference=" not in line and "location=" not in line]
        )
    assert texts[0] == texts[1]


special_text = st.lists(
    st.sampled_from(
        ['"""', '"', "'", "\\", "\n", " ", "*/", "}]", "{0}", "<script>", "\r", "\0", "#", ": "]
    )
    | st.text(st.characters(codec="utf-8"), max_size=2)
).map("".join)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(special_text)
def test_special_characters_round_trip(write, cli, text):
    write(
        "ops.py",
        f"import opreg\nopreg.reg_op('test.Op').doc({text!a}).input('x', doc={text!a})"
        f".attr('str', str, {text!a}, choices=[{text!a}]).require('1 > 0', {text!a}).register()",
    )
    op = generate_module(cli, "ops.py", "-o", "out")["op"]
    assert (op.spec.doc, op.spec.attrs[0].default) == (text.strip(), text)
    assert inspect.signature(op).parameters["str"].default == text
    assert "".join(text.split()) in "".join(op.__doc__.split())
    assert cli("gen", "ops.py", "--to", "yaml", "-o", "out")[0] == 0
    assert load_definitions("out/test.yaml").specs == [op.spec]
