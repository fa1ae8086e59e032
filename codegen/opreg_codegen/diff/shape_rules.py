"""Comparison of a definition's shape rules with the vendor's InferShape, on generated calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

from opreg.infer.checker import Checker
from opreg.infer.selection import Argument
from opreg.model.dims import compare_equal
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg.model.tensor_type import TensorType
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument
from opreg.support.errors import CallError
from opreg.testing.cases.descriptions import CallDescription, describe_assignment
from opreg.testing.cases.generation import CaseGenerator
from opreg.testing.cases.targets import SearchFailure
from opreg_codegen.diff.difference import Difference
from opreg_codegen.diff.locations import locate_op_item
from opreg_codegen.ge.infershape import add_inference
from opreg_codegen.ge.op_directory.merging import OpParts, merge_parts

_MAX_CALL_COUNT = 100


def compare_shape_rules(spec: OpSpec, parts: OpParts) -> Iterator[Difference]:
    """Yield a finding for each output to which `spec` and the InferShape give different shapes."""
    vendor = _make_vendor_checker(spec, parts)
    if vendor is None:
        return
    operator, reported = Operator[object](replace(spec, infer=None)), set[str]()
    for call in _iter_calls(operator):
        attrs = {attr.name: call.attrs[name] for name, attr in operator.signature.keywords.items()}
        keywords = [attrs.get(a.name, a.default) for a in vendor.signature.keywords.values()]
        try:
            vendor_outputs = vendor.infer(call.types, keywords)
        except CallError:
            continue  # An InferShape also rejects what only its kernel lacks, such as empty inputs.
        outputs = operator.get_checker(None).infer(call.types, list(call.attrs.values()))
        for port, own, other in zip(spec.outputs, outputs, vendor_outputs, strict=True):
            if port.name not in reported and _are_shapes_different(own, other):
                reported.add(port.name)
                message = (
                    f"for {_format_call(spec, call)}, output {port.name} has the shape "
                    f"{_format_shapes(own)}, but {_format_shapes(other)}"
                )
                yield Difference(
                    *(spec.name, "infer_shape", "outputs", port.name, port.shape, None, message),
                    *(locate_op_item(spec, "outputs", port.name), vendor.spec.location),
                )


def _make_vendor_checker(spec: OpSpec, parts: OpParts) -> Checker | None:
    """Return a checker that evaluates the InferShape, or None if nothing can be compared."""
    vendor = merge_parts(parts)
    arities = [[p.kind == "dynamic" for p in s.inputs + s.outputs] for s in (spec, vendor)]
    if arities[0] != arities[1] or len(spec.inputs) != len(vendor.inputs):
        return None
    if not spec.is_plain or not any(port.shape for port in spec.outputs):
        return None
    inputs = [
        port._replace(values=own.values)
        for port, own in zip(vendor.inputs, spec.inputs, strict=True)
    ]
    vendor = replace(vendor, inputs=tuple(inputs))
    inference = add_inference(vendor, parts.directory, analyze=False)
    if inference.location is None:
        return None
    # Relative to the InferShape's own file, so that the spec's location is the one to report.
    file_name = str(inference.spec.infer).rpartition("/")[2]
    vendor = replace(inference.spec, infer=file_name, location=inference.location)
    return Checker(vendor, build_signature(vendor))


def _iter_calls(operator: Operator[object]) -> Iterator[CallDescription]:
    generator = CaseGenerator(operator, 0, None, level="quick")
    for number, target in enumerate(generator.coverage_targets[:_MAX_CALL_COUNT]):
        assignment = generator.solver.find_assignment(target, Random(number))
        if not isinstance(assignment, SearchFailure):
            yield describe_assignment(generator.solver.space, assignment)


def _are_shapes_different(own: Argument, other: Argument) -> bool:
    """Ignore absent outputs, and the sizes that either side leaves unknown."""
    pairs = zip(flatten_argument(own), flatten_argument(other), strict=False)
    return any(
        left.shape is not None
        and right.shape is not None
        and (
            len(left.shape) != len(right.shape)
            or any(
                None not in dims and compare_equal(*dims) is False
                for dims in zip(left.shape, right.shape, strict=True)
            )
        )
        for left, right in pairs
    )


def _format_shapes(argument: Argument) -> str:
    tensors: Sequence[TensorType] = flatten_argument(argument)
    return ", ".join(str(list(tensor.shape or ())) for tensor in tensors)


def _format_call(spec: OpSpec, call: CallDescription) -> str:
    pairs = zip(spec.inputs, call.types, strict=True)
    inputs = [f"{port.name} {_format_shapes(argument)}" for port, argument in pairs if argument]
    attrs = list(call.attrs.items())[: len(spec.attrs)]
    return ", ".join([*inputs, *(f"{name}={value!r}" for name, value in attrs)])
