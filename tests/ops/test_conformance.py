"""Every built-in op on the cases generated from its contract. New ops are included by default."""

import re

import numpy as np
import pytest
import torch

import opreg
from opreg.device.tensors import get_tensor_type
from opreg.model.dims import Dim
from opreg.numerics.formatted import get_storage
from opreg.runtime.registry import load_installed_ops
from opreg.support.arguments import flatten_arguments, map_argument, unpack_results
from opreg.testing.cases.generation import CaseGenerator
from support import T

OPS = [op.call for dialect in ("relax", "ge") for op in load_installed_ops(dialect).values()]
STANDARD_LEVEL_OPS = ("AddRmsNorm",)
parametrize_ops = pytest.mark.parametrize(
    "op",
    [op for op in OPS if op.spec.is_plain and not op.spec.effect],
    ids=lambda op: op.spec.qualified_name,
)


def flatten_results(op, results):
    return flatten_arguments(unpack_results(op.spec.outputs, results))


@parametrize_ops
def test_results_have_inferred_types_and_do_not_alias_inputs(op):
    cases, seen = CaseGenerator(op.operator, 1, None, level="quick"), set()
    # The first cases are the dtype rows, of which some ops have hundreds.
    for case in filter(None, map(cases.generate_case, range(cases.case_count)[-150:])):
        inputs, attrs = case.call
        refs = [inputs[position] for position in op.spec.refs.values()]
        arrays = [
            get_storage(x) for x in flatten_arguments(inputs) if not any(x is ref for ref in refs)
        ]
        for array in arrays:
            array.flags.writeable = False
        results = flatten_results(op, op(*inputs, **attrs))
        assert list(map(get_tensor_type, results)) == flatten_results(
            op, op.infer(*inputs, **attrs)
        )
        for result in results:
            assert not any(np.shares_memory(get_storage(result), array) for array in arrays)
        if case.number % 5 == 0:
            check_symbolically(op, inputs, attrs, results)
        seen.add(case.scenario.name)
    assert seen >= {"empty", "one element"}


def check_symbolically(op, inputs, attrs, results):
    """With a symbol for each distinct size, whatever is inferred must hold for those sizes."""
    sizes = {}

    def make_symbolic_type(tensor):
        tensor_type = get_tensor_type(tensor)
        sizes.update({f"n{size}": size for size in tensor_type.shape})
        return T(tensor_type.dtype, [f"n{size}" for size in tensor_type.shape], tensor_type.format)

    ports = zip(op.spec.inputs, inputs, strict=True)
    types = [
        argument if port.values else map_argument(make_symbolic_type, argument)
        for port, argument in ports
    ]
    for inferred, result in zip(
        flatten_results(op, op.infer(*types, **attrs)), results, strict=True
    ):
        for dim, size in zip(inferred.shape or (), result.shape, strict=inferred.shape is not None):
            assert (dim.substitute(sizes) if isinstance(dim, Dim) else dim) in (size, None)


@parametrize_ops
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_torch_kernel_conforms(op, device, conform):
    # On CUDA, torch adds the updates of a scatter in whatever order its threads arrive.
    is_repeatable = device == "cpu" or op.spec.name not in (
        "scatter_elements",
        "scatter_nd",
        "index_put",
    )
    level = "standard" if device == "cuda" or op.spec.name in STANDARD_LEVEL_OPS else "quick"
    with torch.device(device):
        report = conform(op, "torch", repeatable=is_repeatable, level=level, gradients=False)
    assert all("torch has no dtype" in skip.message for skip in report.skips)


@pytest.mark.parametrize("op", load_installed_ops("ccl").values(), ids=lambda op: op.spec.name)
def test_the_torch_kernel_of_a_collective_conforms(op, conform):
    report = conform(op.call, "torch", ranks=2, level="quick")
    # The reference refuses a num_workers other than the size of the job, and that is counted.
    reasons = r"torch has no dtype|the reference refused .* num_workers is [^2], but"
    assert all(re.search(reasons, skip.message) for skip in report.skips)


def test_op_with_regions_is_skipped_with_a_reason():
    report = opreg.testing.conform(opreg.get("scf.forall"), "numpy")
    assert not report.ok
    assert "an op with regions" in report.skips[0].message
