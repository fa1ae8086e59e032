"""Compiles the generated InferShape, InferShapeRange and InferDataType, and runs them."""

import ast
import shutil
import subprocess
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import pytest

import opreg
from opreg.define.output import Output
from opreg.model.dtypes import DTYPES
from opreg.model.formats import FORMATS
from opreg.runtime.registry import load_all_installed_ops
from opreg.support.arguments import flatten_argument, map_argument, unpack_results
from opreg.testing.cases.coverage import Scheduler
from opreg.testing.cases.search import Solver
from opreg.testing.cases.space import SearchSpace
from opreg_codegen.ge import writer
from opreg_codegen.ge.writer.interface import convert_to_ge_spec
from support import T, load_definitions, make_op_yaml

TEST_DIRECTORY = Path(__file__).parent
ATTR_STORAGE_DTYPES = {"int": "int64", "float": "float32", "bool": "bool", "dtype": "int32"}
VALID_CALL_COUNT, MUTATION_COUNT = 12, 12
PERMUTED_FORMATS = ("NHWC", "HWCN", "NDHWC")


class GeTensor(NamedTuple):
    """An input as GE describes it. The range defaults to the shape itself."""

    dtype: str
    shape: list
    format: str = "ND"
    origin_format: str = "ND"
    shape_range: tuple | None = None
    values: tuple | None = None


class GeOutput(NamedTuple):
    dtype_code: int
    shape: list
    min_shape: list
    max_shape: list


def generate_inference(operator, op_id):
    """Return the op's C++ under the name op{op_id}, or None if it has no InferShape."""
    output = Output("")
    writer.write([operator.spec], output)
    text = "".join(t for name, t in output.files.items() if name.endswith("_infershape.cpp"))
    if ".InferShape(" not in text:
        return None
    text = text.replace(f"For{operator.spec.name}", f"For{op_id}")
    return text.replace(f"INFERSHAPE({operator.spec.name})", f"INFERSHAPE(op{op_id})")


TEST_OPS = load_definitions(TEST_DIRECTORY / "rules.yaml")
OPERATORS = [*load_all_installed_ops().values(), *map(TEST_OPS.get_operator, TEST_OPS.specs)]
OP_IDS = {operator.spec.qualified_name: op_id for op_id, operator in enumerate(OPERATORS)}
SOURCES = {
    name: text
    for name, op_id in OP_IDS.items()
    if (text := generate_inference(OPERATORS[op_id], op_id))
}


@pytest.fixture(scope="module")
def run_nodes(tmp_path_factory):
    """Return a function from encoded nodes to the outputs of each, or None for a failed one."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    directory = tmp_path_factory.mktemp("inference")
    (directory / "op/op_host").mkdir(parents=True)
    (directory / writer.RUNTIME_HEADER_NAME).write_text(writer.render_runtime_header(), "utf-8")
    source, executable = directory / "op/op_host/all.cpp", directory / "infer"
    source.write_text("".join([*SOURCES.values(), '#include "driver.h"\n']), "utf-8")
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-D_GLIBCXX_ASSERTIONS"]
    command = ["g++", *flags, f"-I{TEST_DIRECTORY}/double", source, "-o", executable]
    subprocess.run(command, check=True)

    def run_executable(*nodes):
        result = subprocess.run(
            [executable], input="\n".join(nodes), capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        results = map(ast.literal_eval, result.stdout.splitlines())
        return [outputs and [GeOutput(*output) for output in outputs] for outputs in results]

    return run_executable


def encode_sequence(items):
    return [len(items), *items]


def encode_tensor(tensor):
    numbers = [DTYPES[tensor.dtype].code, *map(FORMATS.index, tensor[2:4])]
    for shape in (tensor.shape, *(tensor.shape_range or [tensor.shape] * 2)):
        numbers += encode_sequence(shape)
    data = b"" if tensor.values is None else np.array(tensor.values, tensor.dtype).tobytes()
    return [*numbers, int(tensor.values is not None), *encode_sequence(data)]


def encode_attr(attr, value):
    scalar_type = attr.type.replace("list[", "").rstrip("]")
    if value is None or (scalar_type not in ATTR_STORAGE_DTYPES and attr.type != "str"):
        return [-1, 0]
    if scalar_type == "str":
        return [0, 1, 1, *encode_sequence(str(value).encode())]
    depth = attr.type.count("list")
    numbers = [depth, len(vectors := [[[value]], [value], value][depth])]
    for vector in vectors:
        items = [DTYPES[item].code if scalar_type == "dtype" else item for item in vector]
        data = np.array(items, ATTR_STORAGE_DTYPES[scalar_type]).tobytes()
        numbers += [len(items), *encode_sequence(data)]
    return numbers


def encode_node(name, inputs, outputs, attrs=()):
    """`inputs` has a list of GeTensor per port; `outputs` has (count, format, origin format)."""
    numbers = [len(inputs)]
    for tensors in inputs:
        numbers += [len(tensors), *(n for tensor in tensors for n in encode_tensor(tensor))]
    numbers += [len(attrs), *(n for attr, value in attrs for n in encode_attr(attr, value))]
    numbers.append(len(outputs))
    for count, *formats in outputs:
        numbers += [count, *map(FORMATS.index, formats)]
    return " ".join(map(str, [f"op{OP_IDS[name]}", *numbers]))


def get_origin_format(tensor):
    """Return NCHW for a blocked image, and ND for a rank that the format does not name."""
    if tensor.format in PERMUTED_FORMATS and len(tensor.shape or ()) == len(tensor.format):
        return tensor.format
    return "NCHW" if tensor.format == "NC1HWC0" else "ND"


def to_ge_shape(tensor):
    if tensor.shape is None:
        return [-2]
    dims = [-1 if dim is None else dim for dim in tensor.shape]
    if (origin := get_origin_format(tensor)) not in PERMUTED_FORMATS:
        return dims
    sizes = dict(zip("NCHW" if len(dims) == 4 else "NCDHW", dims, strict=True))
    return [sizes[axis] for axis in origin]


def to_ge_tensor(tensor):
    origin = get_origin_format(tensor)
    return GeTensor(tensor.dtype, to_ge_shape(tensor), tensor.format, origin, None, tensor.values)


def encode_call(name, ge_inputs, attrs, output_types):
    """Return None if GE cannot hold the attrs, as for the other members of a union."""
    operator = OPERATORS[OP_IDS[name]]
    keywords, ge_attrs = operator.signature.keywords, []
    for keyword, attr in zip(
        keywords, convert_to_ge_spec(operator.spec, lambda _: None).attrs, strict=False
    ):
        value = attrs.get(keyword, keywords[keyword].default)
        try:
            ge_attrs.append(
                (attr, attr._replace(min=None, max=None, choices=()).validate_value(value))
            )
        except ValueError:
            return None
    outputs = [
        (len(types), types[0].format, get_origin_format(types[0])) if types else (0, "ND", "ND")
        for types in output_types
    ]
    return encode_node(name, ge_inputs, outputs, ge_attrs)


@cache
def generate_valid_calls(name):
    operator, calls = OPERATORS[OP_IDS[name]], []
    space = SearchSpace(operator.get_checker(None))
    solver, random = Solver(space, 0), Random(0)
    targets = list(Scheduler(solver, 0, "quick", ()).iter_targets())
    dtype_keywords = operator.signature.dtype_keywords.values()
    for target in random.sample(targets, min(len(targets), VALID_CALL_COUNT)):
        if isinstance(assignment := solver.find_assignment(target, random), dict):
            attrs = space.get_keywords(assignment).items()
            keywords = {key: value for key, value in attrs if key not in dtype_keywords}
            calls.append((space.get_input_types(assignment), keywords))
    return calls


def mutate_tensor(tensor, random):
    """Make part of the type unknown, or change it so that the call may become invalid."""
    shape, sample = list(tensor.shape), random.random()
    if sample < 0.5:
        return tensor
    if sample < 0.58 and tensor.values:
        values = [value + random.choice([-1, 1, 3]) for value in tensor.values]
        is_representable = tensor.dtype.startswith("int") and max(values) < 100
        return T(tensor.dtype, shape, tensor.format, values=values) if is_representable else tensor
    if sample < 0.65:
        shape = None
    elif sample < 0.9:
        shape = [None if random.random() < 0.4 else dim for dim in shape]
    elif sample < 0.95:
        shape = [dim + random.choice([0, 1]) for dim in shape]
    else:
        shape = random.choice([shape[1:], [*shape, 2]])
    return T(tensor.dtype, shape, tensor.format)


def mutate_call(inputs, attrs, random):
    mutated_attrs = {
        name: value + random.choice([-2, -1, 1, 2])
        for name, value in attrs.items()
        if type(value) is int
        and abs(value) < 100
        and name != "chosen_count"
        and random.random() < 0.1
    }
    inputs = [map_argument(lambda t: mutate_tensor(t, random), argument) for argument in inputs]
    return inputs, attrs | mutated_attrs


def infer_outputs(operator, inputs, attrs):
    """Return the types of each output's tensors, or None if the call is invalid."""
    try:
        results = operator.infer(*inputs, **attrs)
    except opreg.CallError:
        return None
    return list(map(flatten_argument, unpack_results(operator.spec.outputs, results)))


@pytest.mark.parametrize("name", SOURCES)
def test_cpp_inference_matches_infer(run_nodes, name):
    operator, random = OPERATORS[OP_IDS[name]], Random(name)
    nodes, cases = [], []
    for valid_call in generate_valid_calls(name):
        mutations = [mutate_call(*valid_call, random) for _ in range(MUTATION_COUNT)]
        for inputs, attrs in [valid_call, *mutations]:
            outputs = infer_outputs(operator, inputs, attrs)
            # An invalid node has the outputs of the valid one that it was mutated from.
            output_types = infer_outputs(operator, *valid_call) if outputs is None else outputs
            ge_inputs = [list(map(to_ge_tensor, flatten_argument(item))) for item in inputs]
            if node := encode_call(name, ge_inputs, attrs, output_types):
                nodes.append(node)
                cases.append((inputs, attrs, outputs))
    assert any(outputs is not None for *_, outputs in cases)
    for (inputs, attrs, outputs), actual in zip(cases, run_nodes(*nodes), strict=True):
        expected = outputs and [
            (DTYPES[tensor.dtype or "undefined"].code, to_ge_shape(tensor))
            for tensors in outputs
            for tensor in tensors
        ]
        assert (actual and [output[:2] for output in actual]) == expected, (inputs, attrs)


def widen_to_range(tensor, random):
    """Replace some dims by -1, with a range that contains the dim."""
    if tensor.values is not None:
        return tensor
    dims = [
        (dim, dim, dim)
        if random.random() < 0.4
        else (-1, random.randint(0, dim), random.choice([-1, dim, dim + 1, dim + 7]))
        for dim in tensor.shape
    ]
    shape, low, high = ([entry[column] for entry in dims] for column in range(3))
    return tensor._replace(shape=shape, shape_range=(low, high))


@pytest.mark.parametrize("name", SOURCES)
def test_output_ranges_contain_the_shapes_of_a_valid_call(run_nodes, name):
    operator, random = OPERATORS[OP_IDS[name]], Random(name)
    nodes, expected_shapes = [], []
    for inputs, attrs in generate_valid_calls(name) * 8:
        outputs = infer_outputs(operator, inputs, attrs)
        ge_inputs = [
            [widen_to_range(to_ge_tensor(tensor), random) for tensor in flatten_argument(argument)]
            for argument in inputs
        ]
        if node := encode_call(name, ge_inputs, attrs, outputs):
            nodes.append(node)
            expected_shapes.append([to_ge_shape(t) for tensors in outputs for t in tensors])
    assert nodes
    for node, shapes, outputs in zip(nodes, expected_shapes, run_nodes(*nodes), strict=True):
        for shape, output in zip(shapes, outputs, strict=True):
            if output.shape == [-2] and not output.max_shape:
                continue
            for dim, low, high in zip(shape, output.min_shape, output.max_shape, strict=True):
                assert dim == -1 or (low <= dim and (high == -1 or dim <= high)), node


def test_range_bounds_need_not_satisfy_the_requirements(run_nodes):
    """N is 1 and 7 at the bounds, which are odd; the third dim decreases as N grows."""
    x = GeTensor("float32", [-1, -1], shape_range=([2, 1], [-1, 7]))
    [[y]] = run_nodes(encode_node("test.Halve", [[x]], [(1, "ND", "ND")]))
    assert (y.shape, y.min_shape, y.max_shape) == ([-1, -1, -1], [2, 0, 3], [-1, 3, 9])


def test_range_of_an_input_of_unknown_rank_does_not_fail_the_node(run_nodes):
    x = GeTensor("float32", [-2], shape_range=([0], [-1]))
    [[y]] = run_nodes(encode_node("test.Halve", [[x]], [(1, "ND", "ND")]))
    assert y.shape == [-1, -1, -1]


@pytest.mark.parametrize(
    ("x_shape", "x_formats", "y_formats", "expected"),
    [
        ([1, 4, 6, 3], ("NHWC", "NHWC"), ("NHWC", "NHWC"), [1, 8, 12, 3]),
        ([1, 4, 6, 3], ("NC1HWC0", "NHWC"), ("NC1HWC0", "NHWC"), [1, 8, 12, 3]),
        ([1, 4, 6, 3], ("NHWC", "NHWC"), ("ND", "ND"), [1, 8, 12, 3]),  # Not yet propagated.
        ([1, 4, 6, 3], ("NHWC", "NHWC"), ("NCHW", "NCHW"), [1, 3, 8, 12]),
        ([1, 3, 4, 6], ("NCHW", "NCHW"), ("NHWC", "NHWC"), [1, 8, 12, 3]),
        ([4, 6, 3, 1], ("HWCN", "HWCN"), ("HWCN", "HWCN"), [8, 12, 3, 1]),
    ],
)
def test_dims_follow_the_origin_format(run_nodes, x_shape, x_formats, y_formats, expected):
    x = GeTensor("float32", x_shape, *x_formats)
    outputs = [(1, *y_formats), (1, "ND", "ND")]
    [[y, channel_sums]] = run_nodes(encode_node("test.Upsample", [[x]], outputs))
    assert (y.shape, y.max_shape, channel_sums.shape) == (expected, expected, [3])


def test_volume_dims_follow_the_origin_format(run_nodes):
    x = GeTensor("float32", [2, 7, 4, 6, 3], "NDHWC", "NDHWC")
    [[y]] = run_nodes(encode_node("test.PoolVolume", [[x]], [(1, "NDHWC", "NDHWC")]))
    assert y.shape == [2, 1, 4, 6, 3]


def test_port_without_image_formats_ignores_the_origin_format(run_nodes):
    x = GeTensor("float32", [1, 4, 6, 3], "NHWC", "NHWC")
    [[y]] = run_nodes(encode_node("test.DropLastDim", [[x]], [(1, "NHWC", "NHWC")]))
    assert y.shape == [1, 4, 6]


def test_every_op_with_declarative_rules_is_translated():
    specs = [operator.spec for operator in OPERATORS]
    names = {
        spec.qualified_name
        for spec in specs
        if spec.dialect in ("ge", "relax", "test") and not (spec.regions or spec.infer)
    }
    assert names - SOURCES.keys() == {"relax.layout_transform"}


def test_python_infer_function_gives_a_warning_and_no_infer_shape(write, cli):
    body = "inputs: {x: int8}\noutputs: {y: int8}\ninfer: rules:pooled"
    status, _, err = cli("gen", write("ops.yaml", make_op_yaml(body)), "--to", "ge")
    assert status == 0
    assert "no InferShape is generated: its rule is the Python function rules:pooled" in err
    assert "InferShapeFor" not in Path("op/op_host/op_infershape.cpp").read_text()
