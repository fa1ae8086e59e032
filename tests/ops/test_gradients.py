"""The backward of every built-in op, against finite differences or torch's own derivatives."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial, wraps
from itertools import islice
from random import Random

import pytest
import torch

import opreg
from opreg.backends.torch import TorchArrays
from opreg.infer.importing import resolve_function
from opreg.interop.torch.schema import get_integer_type
from opreg.numerics.formatted import get_storage, map_storage
from opreg.runtime.registry import load_installed_ops
from opreg.support.arguments import flatten_arguments, map_argument, unpack_results
from opreg.testing.cases.generation import CaseGenerator
from opreg_ops._common.torch_formats import to_logical

OPS = [op.call for dialect in ("relax", "ge") for op in load_installed_ops(dialect).values()]
PLAIN_OPS = [op for op in OPS if op.spec.is_plain and not op.spec.effect]
DIFFERENTIABLE_DTYPES = (torch.float16, torch.float32, torch.float64, torch.complex128)
NARROW_DTYPES, WIDE_DTYPES = ("float32", "float8_e5m2", "int8"), ("float64", "complex128")
MAX_CASES = 12


def parametrize_ops(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.spec.qualified_name)


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def list_tensors(arguments):
    return [get_storage(tensor) for tensor in flatten_arguments(arguments)]


def narrow_dtypes(spec, preferred):
    """Restrict each port and type variable to the `preferred` dtypes, if it allows any of them."""

    def narrow(dtypes):
        return tuple(dtype for dtype in dtypes if dtype in preferred) or dtypes

    types = tuple(variable._replace(dtypes=narrow(variable.dtypes)) for variable in spec.types)
    inputs = tuple(
        port if isinstance(port.dtype, str) else port._replace(dtype=narrow(port.dtype))
        for port in spec.inputs
    )
    return opreg.Operator(replace(spec, types=types, inputs=inputs, targets=()))


@cache
def generate_calls(op, dtypes):
    """Return small calls on torch tensors, which differ in their dtypes, inputs and attrs."""
    generator, calls = CaseGenerator(narrow_dtypes(op.spec, dtypes), 0, None, level="quick"), []
    numbers = [n for n in range(generator.case_count) if generator.get_scenario(n).name == "small"]
    Random(0).shuffle(numbers)
    to_torch = partial(map_storage, lambda array: TorchArrays().from_host(array.copy()))
    for case in islice(filter(None, map(generator.generate_case, numbers)), MAX_CASES):
        if all(output.dtype not in ("int4", "hifloat8") for output in case.expected):
            with suppress(opreg.UnsupportedError):  # torch lacks a dtype.
                inputs = [map_argument(to_torch, argument) for argument in case.call.inputs]
                calls.append((inputs, case.call.attrs))
    return calls


def clone_tensor(tensor):
    return map_storage(torch.clone, tensor)


def make_leaves(inputs):
    def make_leaf(tensor):
        return tensor.detach().requires_grad_(tensor.dtype in DIFFERENTIABLE_DTYPES)

    return [map_argument(partial(map_storage, make_leaf), argument) for argument in inputs]


def call_op(op, inputs, attrs):
    """Return the inexact outputs. A ref is updated in a copy."""
    results = op(*[map_argument(clone_tensor, argument) for argument in inputs], **attrs)
    return list(filter(is_inexact, list_tensors(unpack_results(op.spec.outputs, results))))


def compute_gradients(op, inputs, attrs):
    inputs = make_leaves(inputs)
    leaves = [tensor for tensor in list_tensors(inputs) if tensor.requires_grad]
    random, loss = torch.Generator().manual_seed(0), torch.zeros((), requires_grad=True)
    for output in call_op(op, inputs, attrs):
        # These weights are exact in every dtype.
        loss = loss + (output.double() * torch.randint(-4, 5, output.shape, generator=random)).sum()
    return torch.autograd.grad(loss, leaves, materialize_grads=True) if leaves else ()


@cache
def remove_backward(op):
    """Return the op with only its torch kernel, which torch then differentiates itself."""
    kernel = resolve_function(op.spec.kernels["torch"], op.spec)
    operator = opreg.Operator(replace(op.spec, backward=None))
    mark_ports = opreg.non_differentiable(*(p.name for p in op.spec.inputs + op.spec.outputs))
    operator.kernel("torch")(mark_ports(wraps(kernel)(partial(kernel))))
    return operator.call


def test_every_op_of_tensors_has_a_backward():
    assert [op.spec.name for op in PLAIN_OPS if not op.spec.backward] == []


def allows_float64(op):
    return "float64" in op.spec.dtypes_of(op.spec.outputs[0])


@parametrize_ops([op for op in PLAIN_OPS if not allows_float64(op)])
def test_backward_matches_torch_autograd_of_the_forward_formula(op):
    nonzero_count = 0
    for inputs, attrs in generate_calls(op, NARROW_DTYPES):
        if op.spec.name == "AscendQuant":  # torch cannot differentiate a float8 format conversion.
            inputs = [to_logical(inputs[0])]
        expected = compute_gradients(remove_backward(op), inputs, attrs)
        for backend in ("torch", "numpy"):
            with opreg.backend(backend):
                actual = compute_gradients(op, inputs, attrs)
            for actual_gradient, gradient in zip(actual, expected, strict=True):
                is_defined = gradient.isfinite()
                largest = max([0, *gradient[is_defined].abs().tolist()])
                atol = max(largest, 1) * (2**-8 if gradient.dtype == torch.float16 else 2**-14)
                torch.testing.assert_close(
                    actual_gradient[is_defined], gradient[is_defined], rtol=0, atol=atol
                )
                nonzero_count += largest > 0
    assert nonzero_count


@parametrize_ops([op for op in PLAIN_OPS if allows_float64(op)])
def test_gradcheck(op):
    checked_count = 0
    for index, (inputs, attrs) in enumerate(generate_calls(op, WIDE_DTYPES)):
        inputs = make_leaves(inputs)
        leaves = [tensor for tensor in list_tensors(inputs) if tensor.requires_grad]
        if not all(tensor.numel() for tensor in call_op(op, inputs, attrs) + leaves):
            continue

        def compute_outputs(*tensors, inputs=inputs, leaves=leaves, attrs=attrs):
            replacements = dict(zip(map(id, leaves), tensors, strict=True))
            substitute = partial(map_storage, lambda leaf: replacements.get(id(leaf), leaf))
            return tuple(call_op(op, [map_argument(substitute, item) for item in inputs], attrs))

        with opreg.backend("numpy" if index % 2 else "torch"):
            checked_count += torch.autograd.gradcheck(compute_outputs, leaves, fast_mode=True)
    assert checked_count


def to_torch_argument(integer_type, argument):
    if integer_type:
        return argument.flatten().tolist() if integer_type.endswith("[]") else argument.item()
    return list(argument) if isinstance(argument, tuple) else argument


def select_overload(packet, arguments, attrs):
    return getattr(
        packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *arguments, **attrs)
    )


def select_torch_call(op):
    """Return a call that a torch schema can express: all tensors are in format ND."""
    if op.spec.name == "TransData":
        return [torch.randn(2, 3)], {"src_format": "ND", "dst_format": "ND"}
    dtypes = WIDE_DTYPES if allows_float64(op) else NARROW_DTYPES
    # opcheck cannot compare float8 tensors.
    calls = generate_calls(op, ("float32", "int8") if "Quant" in op.spec.name else dtypes)
    inputs, attrs = max(calls, key=lambda call: sum(map(torch.numel, list_tensors(call[0]))) > 0)
    attrs = {name: str(x) if isinstance(x, opreg.IndexMap) else x for name, x in attrs.items()}
    return [map_argument(to_logical, argument) for argument in inputs], attrs


@parametrize_ops(PLAIN_OPS)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck itself reads it.
def test_opcheck(op):
    inputs, attrs = select_torch_call(op)
    # opcheck adds the outputs in place, which fails if a float follows an integer.
    if op.spec.name not in ("AddRmsNormQuant", "DynamicQuant"):
        inputs = make_leaves(inputs)
    arguments = [
        to_torch_argument(get_integer_type(op.spec, port), argument)
        for port, argument in zip(op.spec.inputs, inputs, strict=True)
    ]
    for index in op.spec.refs.values():
        arguments[index] = arguments[index].clone()
    torch.library.opcheck(select_overload(opreg.to_torch(op), arguments, attrs), arguments, attrs)


@parametrize_ops([op for op in PLAIN_OPS if op.spec.name in ("AddRmsNormQuant", "DynamicQuant")])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile itself reads it.
def test_compiled_gradients_that_opcheck_cannot_compare(op):
    inputs, attrs = select_torch_call(op)
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True)
    compiled.spec = op.spec
    expected = compute_gradients(op, inputs, attrs)
    assert expected[0].any()
    torch.testing.assert_close(compute_gradients(compiled, inputs, attrs), expected)
