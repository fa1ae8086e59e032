"""References that are a vendor's goldens, named as "path/golden.py:op_name"."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg.device.backend import Kernel
from opreg.graph.scope import current_scope
from opreg.infer.importing import resolve_relative_path
from opreg.infer.selection import Argument
from opreg.model.layouts import PERMUTED_FORMATS, get_logical_order
from opreg.model.spec import OpSpec
from opreg.model.tensor_type import TensorType
from opreg.model.workload import Element
from opreg.numerics.cast import cast
from opreg.support.arguments import pack_results, unpack_results
from opreg.support.errors import DefinitionError, Problem
from opreg.support.plugins import load_plugin


class GoldenCall(NamedTuple):
    """One call, as a golden or an input hook receives it."""

    inputs: Sequence[object]
    """Arrays in the call's dtypes and their format's axis order. The callee may change them."""
    input_types: Sequence[Argument]
    attrs: Sequence[object]
    """The value of each attr, in order."""
    outputs: Sequence[Argument]
    target: str | None
    name: str = ""
    value_ranges: Sequence[tuple[Element, Element] | None] = ()


class GoldenFile(ABC):
    """The entry point `golden` of the group `opreg.evaluators` is a subclass.

    Its constructor takes the path of the file, the name that follows it, and the spec. Both
    methods raise BackendError, with the location, if the vendor's code fails.
    """

    @abstractmethod
    def compute_outputs(self, call: GoldenCall) -> list[object]:
        """Return one result for each output."""

    @abstractmethod
    def repair_inputs(self, call: GoldenCall) -> Sequence[object]:
        """Return the generated inputs of `call` as the op's input hook changes them, if any."""


def load_golden_file(spec: OpSpec) -> GoldenFile:
    """Return the golden of a spec that `has_golden_file`. Its file is not imported yet."""
    file, _, name = str(spec.reference).rpartition(":")
    path = resolve_relative_path(os.path.abspath(spec.location.file), file)
    if not os.path.isfile(path):
        message = f"cannot load {spec.reference}: there is no file {path}"
        raise DefinitionError(Problem(spec.location, message, spec.name))
    golden: GoldenFile = load_plugin("evaluators", "golden")(path, name, spec)
    return golden


def make_golden_kernel(spec: OpSpec) -> Kernel:
    """Return the reference function that calls the golden of `spec`."""
    return partial(_run_golden, load_golden_file(spec), spec)


def _run_golden(
    golden: GoldenFile,
    spec: OpSpec,
    /,
    *inputs: object,
    input_types: Sequence[Argument],
    output_types: object,
    **attrs: object,
) -> object:
    arrays = list(map(_restore_dtype, inputs, input_types))
    outputs: Any = unpack_results(spec.outputs, output_types)
    call = GoldenCall(arrays, input_types, list(attrs.values()), outputs, current_scope().target)
    types = list(map(_add_shape, input_types, arrays))
    results = golden.compute_outputs(to_storage_order(call._replace(input_types=types)))
    return pack_results(to_logical_order(results, outputs))


def to_storage_order(call: GoldenCall) -> GoldenCall:
    """Transpose the arrays and types of formats such as NHWC, which opreg orders as NCHW."""
    return call._replace(
        inputs=_transpose(call.inputs, call.input_types, is_inverse=True),
        input_types=_transpose(call.input_types, call.input_types, is_inverse=True),
        outputs=_transpose(call.outputs, call.outputs, is_inverse=True),
    )


def to_logical_order(arrays: Sequence[object], types: Sequence[Argument]) -> list[Any]:
    """Invert `to_storage_order` for `arrays`."""
    return list(_transpose(arrays, types, is_inverse=False))


def _transpose(item: Any, item_type: Any, is_inverse: bool) -> Any:
    if item is None or not item_type:
        return item
    if not isinstance(item_type, TensorType):
        return type(item)(map(partial(_transpose, is_inverse=is_inverse), item, item_type))
    format = item_type.format
    if format not in PERMUTED_FORMATS or len(item.shape or ()) != len(format):
        return item
    order = get_logical_order(format)
    axes = [order.index(axis) for axis in range(len(order))] if is_inverse else order
    if isinstance(item, TensorType) and item.shape:
        return TensorType(item.dtype, [item.shape[axis] for axis in axes], format)
    return np.ascontiguousarray(np.transpose(item, axes))


def _restore_dtype(argument: Any, argument_type: Argument) -> object:
    """Copy an input that was widened for a reference, in the dtype that the caller passed."""
    if isinstance(argument_type, tuple):
        return list(map(_restore_dtype, argument, argument_type))
    return argument_type and np.array(cast(np.asarray(argument), argument_type.dtype), order="C")


def _add_shape(argument_type: Any, argument: Any) -> Any:
    if isinstance(argument_type, tuple):
        return tuple(map(_add_shape, argument_type, argument))
    return argument_type and TensorType(argument_type.dtype, argument.shape, argument_type.format)
