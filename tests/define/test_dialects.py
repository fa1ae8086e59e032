import abc
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opreg
from mlir import needs_mlir, run_mlir_opt
from opreg import ir
from support import T, expect_call_error, expect_error, load_definitions

BASE = """
dialect: base
enums:
  Mode:
    doc: How to round.
    cases: {nearest: 0, TowardZero: {value: 7, spelling: toward zero, doc: Cut.}}
interfaces:
  Cost:
    verify: helpers:verify_cost
    methods:
      flops: {returns: int}
      seconds: {arguments: {rate: float}, returns: float, default: "helpers:seconds"}
ops:
  Nothing:
"""
CHIP = """
dialect: chip
doc: A chip.
depends: [base]
enums:
  Units: {flags: true, cases: {none: 0, cube: 1, vector: 2, both: 3, dma: 8}}
attributes:
  Tiling:
    parameters:
      sizes: {type: "list[int]", min: 1, storage: i16}
      mode: {type: Mode, default: nearest}
    format: "`<` `[` $sizes `]` (`round` $mode^)? `>`"
types:
  Queue:
    parameters: {depth: {type: int, min: 1}}
ops:
  Open:
    outputs: {queue: Queue}
    effect: stateful
    reference: helpers:open_queue
  Scale:
    inputs: {x: "float32[N]", queue: Queue}
    attrs:
      tiling: Tiling
      mode: {type: Mode, default: toward zero}
      units: {type: Units, default: "cube,dma"}
    outputs: {y: "float32[N]"}
    require: [len(tiling.sizes) == 1, "mode != 'nearest' or N < 3"]
    interfaces:
      Cost: {flops: "helpers:flops"}
    reference: helpers:scale
"""
HELPERS = """
import opreg

class Handle(opreg.Opaque):
    def __init__(self, type):
        self.type = type

def open_queue(*, queue_type):
    return Handle(queue_type)

def scale(x, queue, *, tiling, mode, units):
    return x * queue.type.depth * tiling.sizes[0] + mode.value + units.value

def flops(node):
    return node.x.shape[0]

def seconds(node, rate):
    return flops(node) / rate

def verify_cost(node):
    if flops(node) > 100:
        raise ValueError("it costs too much")
"""
X = np.float32([1, 2, 3])


@pytest.fixture
def definition_path(write):
    write("defs/base.yaml", BASE)
    write("defs/helpers.py", HELPERS)
    return write("defs/chip.yaml", CHIP)


@pytest.fixture(params=["loaded", "generated", "rewritten"])
def dialects(request, definition_path, cli, monkeypatch):
    if request.param == "loaded":
        return opreg.load(definition_path), opreg.load("defs/base.yaml")
    if request.param == "rewritten":
        assert cli("gen", "defs", "--to", "yaml", "-o", "out")[0] == 0
        assert load_definitions("out").specs == load_definitions("defs").specs
        return opreg.load("out/chip.yaml"), opreg.load("out/base.yaml")
    assert cli("gen", "defs", "-o", "out")[0] == 0
    monkeypatch.syspath_prepend("out")
    for name in ("chip", "base"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    return __import__("chip"), sys.modules["base"]


def test_declarations_work_in_calls_graphs_and_text(dialects):
    chip, base = dialects

    def function(x):
        return chip.scale(x, chip.open(queue_type=chip.QueueType(2)), tiling=chip.Tiling([4], 7))

    assert (base.Mode.TOWARD_ZERO.value, str(base.Mode(7))) == (7, "toward zero")
    assert function(X).tolist() == [24, 32, 40]
    text = ir.to_text(opreg.trace(function, X))
    assert (
        '{mode = #base.mode<"toward zero">, tiling = #chip.tiling<[4] round "toward zero">, '
        "units = #chip.units<cube, dma>} : (tensor<3xf32>, !chip.queue<2>) -> tensor<3xf32>"
    ) in text
    module = ir.parse(text)
    assert ir.run(module, "main", X).tolist() == [24, 32, 40]
    opened, scaled = module["main"].nodes
    assert scaled.units == chip.Units.CUBE | chip.Units.DMA and scaled.tiling.sizes == (4,)
    assert (base.Cost.of(opened), base.Cost(scaled).seconds(rate=2.0)) == (None, 1.5)
    with expect_error(opreg.DefinitionError, "chip.Scale: it costs too much"):
        ir.parse(text.replace("3xf32", "300xf32"))
    values = (scaled.tiling, scaled.units, opened.queue.type)
    assert pickle.loads(pickle.dumps(values)) == values


def test_invalid_enum_attribute_and_type_values_are_rejected(definition_path):
    chip = opreg.load(definition_path)
    queue = chip.open(queue_type=chip.QueueType(depth=1))
    assert opreg.get("base.Nothing").spec.dialect == "base"
    for keywords, message in [
        ({"mode": "neerest"}, "must be base.Mode: unknown case 'neerest'; did you mean 'nearest'?"),
        ({"mode": 3}, "no case has the value 3"),
        ({"mode": chip.Units.CUBE}, "must be base.Mode, got Units"),
        ({"mode": "nearest"}, "requires mode != 'nearest' or N < 3"),
        ({"units": 4}, "no case has the value 4"),
        ({"tiling": {"sizes": [1, 2]}}, "requires len(tiling.sizes) == 1"),
        ({"tiling": {"sizes": [40000]}}, "'sizes' must fit in 16 bits"),
        ({"tiling": {"size": [1]}}, "unknown parameter 'size'"),
    ]:
        with expect_call_error(message):
            chip.scale(X, queue, **{"tiling": chip.Tiling([1]), **keywords})
    with expect_call_error("input 'queue' must be a chip.Queue, got float32[3]"):
        chip.scale(X, X, tiling=chip.Tiling([1]))
    with expect_call_error("Queue: 'depth' must be at least 1"):
        chip.QueueType(0)
    with expect_call_error("chip.Open does not implement Cost"):
        opreg.load("defs/base.yaml").Cost(
            opreg.trace(lambda: chip.open(queue_type=queue.type)).nodes[0]
        )


@pytest.mark.usefixtures("shared_mypy_cache")
def test_generated_declarations_are_typed(definition_path, cli, write):
    cli("gen", "defs", "-o", ".")
    use = """
        import base, chip, opreg
        def use(node: opreg.Node) -> str:
            chip.scale(0, 0, tiling=chip.Tiling([1], mode="nearest"), units=chip.Units.CUBE)
            chip.Tiling(sizes="4")
            chip.QueueType(2).deep
            return base.Cost(node).seconds(1.0)
    """
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=normal",
        write("use.py", use),
    ]
    mypy_output = subprocess.run(command, capture_output=True, text=True).stdout
    assert [
        line.partition(": error")[0] for line in mypy_output.splitlines() if ": error" in line
    ] == [f"use.py:{line}" for line in (4, 5, 6)], mypy_output


formats = opreg.reg_dialect("formats", depends=["arith"])
Side = formats.enum("Side", {"left": -1, "odd one": 4}, format="$value")
Pair = formats.attribute("Pair", {"a": int, "b": Side}, format="`(` $a `->` $b `)`")
Bits = formats.enum("Bits", {"x": 1, "y": 2}, flags=True)
PARAMETERS = {
    "count": int,
    "rates": list[float],
    "name": {"type": str, "default": "x"},
    "grid": list[list[int]],
    "element": "dtype",
    "pair": Pair,
    "on": {"type": bool, "default": False},
    "bits": Bits,
    "held": {"type": "type | None", "required": False},
}
PARAMETRIC_CLASSES = [
    formats.attribute("Keyed", PARAMETERS),
    formats.type(
        "Custom",
        PARAMETERS,
        format="$count `x` $element `[` $grid `]` $rates `,` `<` $bits `>` (`as` $name^)? $pair "
        "(`?` $on^)? (`of` $held^)?",
    ),
]
VALUES = st.fixed_dictionaries(
    {
        "count": st.integers(-9, 9),
        "rates": st.lists(st.floats(allow_nan=False), max_size=2),
        "name": st.sampled_from(["x", "", '">]', "//"]),
        "grid": st.lists(st.lists(st.integers(0, 9), max_size=2), max_size=2),
        "element": st.sampled_from(["float16", "hifloat8", "complex64", "bool"]),
        "pair": st.builds(Pair, st.integers(0, 9), st.sampled_from(Side)),
        "on": st.booleans(),
        "bits": st.integers(0, 3),
        "held": st.sampled_from([None, "index", T("int8", (2, None))]),
    }
)


@given(st.sampled_from(PARAMETRIC_CLASSES), VALUES)
def test_assembly_format_round_trips(parametric_class, values):
    value = parametric_class(**values)
    assert ir.parse_attribute(ir.to_text(value)) == value


@needs_mlir
def test_mlir_opt_preserves_printed_attributes():
    values = {"count": -1, "rates": [], "name": '">', "grid": [[]], "element": "bool", "bits": 3}
    texts = [ir.to_text(cls(**values, pair=Pair(1, "odd one"))) for cls in PARAMETRIC_CLASSES]
    assert (
        texts[1]
        == '!formats<custom -1 x i1[[]] [], <x, y> as "\\22>" #formats<pair(1 -> "odd one")>>'
    )
    assert all(text in run_mlir_opt(f'"x.y"() {{a = {text}}} : () -> ()') for text in texts)


def test_python_interface_works_when_loaded_and_generated(write, cli):
    path = write(
        "costs.py",
        '''
        import abc, opreg
        dialect = opreg.reg_dialect("costs", doc="Costs.")

        @dialect.interface
        class Cost:
            """What an op costs."""

            @abc.abstractmethod
            def flops(node) -> int: ...

            def sources(node, skip: int) -> list[opreg.Value]:
                return node.operands[skip:]

        def flops(node):
            return 5

        @(opreg.reg_op("costs.Op").input("x", "int8").output("y", "int8")
          .implements(Cost, flops=flops))
        def op(x):
            return x
        ''',
    )
    assert "flops() -> int; sources(skip: int) -> list[value]" in cli("show", path)[1]
    assert cli("gen", path, "-o", "out")[0] == 0
    for names in (runpy.run_path(path), runpy.run_path("out/costs.py")):
        graph = opreg.trace(names["op"], T("int8"))
        view = names["Cost"](graph.nodes[0])
        assert (view.flops(), view.sources(0)) == (5, list(graph.inputs))


def test_missing_interface_method_fails_at_registration():
    @opreg.reg_dialect("strict").interface
    class Named:
        @abc.abstractmethod
        def name(node, short): ...

    with expect_error(
        opreg.DefinitionError, "test_dialects.py:", "implements Named, but lacks 'name'"
    ):
        opreg.reg_op("strict.Op").implements(Named).register()
    with expect_error(opreg.DefinitionError, "Named.name must take (node, short)"):
        opreg.reg_op("strict.Op").implements(Named, name=lambda node: "").register()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depends: [nowhere]", "2: cannot load nowhere: unknown dialect 'nowhere'"),
        ("depends: [test]", "'depends' forms a cycle"),
        ("enum: {}", "unknown key 'enum'; did you mean 'enums'?"),
        ("enums: {E: {cases: {a: 1, b: 1}}}", "'b' has the name, value or spelling of A"),
        ("enums: {E: {cases: {}}}", "E has no cases"),
        ("enums: {E: {cases: {a: x}}}", "must be a number"),
        ("enums: {E: {cases: {a: 3}, flags: true}}", "has a bit that is no case of its own"),
        ("enums: {e: {cases: {a: 1}}}", "'e' must start with a capital"),
        ("enums: {E: {cases: {a: 1}}}\ntypes: {E: }", "3: 'E' is declared twice"),
        ("types: {A: {mnemonic: b}, B: }", "A already has the mnemonic 'b'"),
        ("types: {A: {mnemonic: a b}}", "is no identifier"),
        ("types: {A: {formt: x}}", "unknown key 'formt'; did you mean 'format'?"),
        ("types: {A: {parameters: {shape: int}}}", "every type has a 'shape'"),
        ("types: {A: {parameters: {a: tensor}}}", "parameter 'a' must be int, float"),
        ("types: {A: {parameters: {a: Missing}}}", "unknown attr type 'Missing'"),
        ("types: {A: {parameters: {a: int}, format: ''}}", "it must have $a once, not 0 times"),
        ("types: {A: {parameters: {a: int}, format: $b}}", "unknown parameter '$b'"),
        ("types: {A: {parameters: {a: int}, format: '`<` $a'}}", "`>` is missing"),
        ("types: {A: {parameters: {a: int}, format: 'custom<X>($a)'}}", "unexpected 'custom<X>"),
        ("types: {A: {parameters: {a: int}, format: '(`a` $a^)?'}}", "it needs a default"),
        ("interfaces: {I: {methods: {m: {returns: Value}}}}", "unknown type 'Value'"),
        (
            "types: {A: {parameters: {a: {type: int, default: 0}}, format: '(`k` $a^)? `k`'}}",
            "`k` starts a group, and can also follow it",
        ),
        ("types: {A: {parameters: {a: int | None}}}", "can be None only with `required: false`"),
        ("attributes: {QType: }\ntypes: {Q: }", "two declarations have the class QType"),
        ("interfaces: {I: {methods: {of: }}}", "'of' is reserved"),
        ("materializer: 3", "materializer must be 'module:function'"),
        ("ops: {A: {interfaces: InParallel}}", "unknown interface 'InParallel'"),
        ("ops: {A: {interfaces: FoldOpInterface}}", "implements FoldOpInterface, but lacks 'fold'"),
        ("ops: {A: {interfaces: {FoldOpInterface: {fld: 'a:b'}}}}", "unknown method 'fld'"),
        ("ops: {A: {traits: [puer]}}", "must be 'pure'"),
        ("ops: {A: {traits: pure, effect: stateful}}", "must have no effect and no ref"),
        ("ops: {A: {traits: symbol}}", "must have a str attr 'sym_name'"),
        ("ops: {A: {regions: {r: {arguments: x}}}}", "unknown input 'x'"),
        ("ops: {A: {attrs: {a: {type: str, storage: i16}}}}", "cannot be stored as i16"),
        ("ops: {A: {inputs: {a: 'index[2]'}}}", "has type index, so it cannot have a shape"),
        ("ops: {A: {inputs: {a: 'int8[N]'}, splits: [M]}}", "unknown let or dim of an input 'M'"),
    ],
)
def test_invalid_declaration_is_reported(write, text, message):
    with expect_error(opreg.DefinitionError, message):
        opreg.load(write("test.yaml", f"dialect: test\n{text}\n"))


def test_file_may_have_declarations_only(write, cli):
    write("defs/only.yaml", "dialect: only\nenums: {Kind: {cases: {a: 1}}}\n")
    assert opreg.load("defs").Kind(1).name == "A"
    assert cli("gen", "defs")[1] == "wrote ./only.py\n"
