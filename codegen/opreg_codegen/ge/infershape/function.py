"""The `infer` function of an op whose InferShape is evaluated for each call.

A size, rank, element or chip that the call leaves open is a symbol, and never GE's -1, with which
many functions compute as if it were a size. See Note [execution paths].
"""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from typing import Any

from opreg.infer.source_functions import InferRequest, SourceFunction
from opreg.model.dims import UNKNOWN, Dim, make_symbol
from opreg.model.formats import ND
from opreg.model.layouts import PERMUTED_FORMATS
from opreg.model.limits import MAX_LIST_LENGTH
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg.model.tensor_type import Shape as PublicShape
from opreg.model.tensor_type import TensorType
from opreg.support.arguments import flatten_argument
from opreg.support.errors import CallError, DefinitionWarning
from opreg_codegen.cpp.arithmetic import Int64
from opreg_codegen.cpp.errors import (
    CppError,
    CppExecutionError,
    CppSymbolicValueError,
    SymbolicValueError,
)
from opreg_codegen.cpp.symbolic import ExecutionPath, Symbolic, iter_paths, make_signed_symbol
from opreg_codegen.ge.infershape import node_values
from opreg_codegen.ge.infershape.context import InferShapeContext, LogMessage, Ports
from opreg_codegen.ge.infershape.discovery import find_data_dependent_outputs
from opreg_codegen.ge.infershape.program import Registration, get_location, load_program
from opreg_codegen.ge.infershape.tensors import (
    UNKNOWN_DIM,
    Shape,
    Tensor,
    raise_unknown_values,
)

MAX_INFERENCE_PATHS = 256
MAX_INFERENCE_STEPS = 200_000
"""No further path is started past this total. One path may take MAX_CPP_STEPS."""
_ANONYMOUS = "?"
"""The prefix of a symbol that stands for something that the caller has no name for."""

type _Outputs = list[list[PublicShape | None] | None]
"""For each output port, the shape of each tensor, or None if their number is not known."""


def find_data_dependent_indices(spec: OpSpec, path: str, registration: Registration) -> set[int]:
    """Return the outputs for which InferShape gives only a bound or a placeholder."""
    names = find_data_dependent_outputs(path)
    marked = {index for index, port in enumerate(spec.outputs) if port.name in names}
    return marked.union(registration.data_dependent_outputs)


class InferShapeFunction(SourceFunction):
    """The InferShape that the C++ file `path` registers for `op_name`, as a function of `spec`."""

    def __init__(self, path: str, op_name: str, spec: OpSpec) -> None:
        self._path, self._op_name, self._spec = path, op_name, spec
        self._attr_keywords = list(build_signature(spec).keywords)[: len(spec.attrs)]
        self._reported_lines: set[int] = set()

    @cached_property
    def _registration(self) -> Registration:
        return load_program(self._path).read_registration(self._op_name)

    @cached_property
    def _data_dependent_indices(self) -> set[int]:
        return find_data_dependent_indices(self._spec, self._path, self._registration)

    def infer_shapes(self, request: InferRequest) -> list[object]:
        outputs: _Outputs = [None] * len(self._spec.outputs)
        try:
            outputs = self._explore_paths(request)
        except (SymbolicValueError, CppSymbolicValueError):
            pass
        except CppError as error:
            if error.line not in self._reported_lines:
                self._reported_lines.add(error.line)
                message = f"cannot evaluate InferShape, so the output ranks are unknown: {error}"
                location = get_location(error.line, self._path)
                warnings.warn(
                    f"{location}: {self._spec.name}: {message}", DefinitionWarning, stacklevel=2
                )
        return [
            shapes if port.kind == "dynamic" or shapes is None else shapes[0]
            for port, shapes in zip(self._spec.outputs, outputs, strict=True)
        ]

    def _explore_paths(self, request: InferRequest) -> _Outputs:
        """Return what all successful paths agree on, or raise CallError if each path fails."""
        program, function = load_program(self._path), self._registration.infer_shape
        if function is None:
            raise CppError(0, f"the file registers no InferShape for {self._op_name}")
        results: list[_Outputs] = []
        failures: list[LogMessage] = []
        remaining_steps = MAX_INFERENCE_STEPS
        for path in iter_paths(MAX_INFERENCE_PATHS):
            if remaining_steps <= 0:
                raise SymbolicValueError("the paths take too many steps")
            context = self._create_context(request, path)
            try:
                if (failure := program.run_function(function, context)) is None:
                    results.append(self._read_outputs(context, function.expression.line))
                else:
                    failures.append(failure._replace(text=f"rejects the call: {failure.text}"))
            except CppExecutionError as error:
                failures.append(LogMessage(error.line, f"is at fault: {error}"))
            remaining_steps -= program.step_count
        if not results:
            location = get_location(failures[0].line, self._path)
            raise CallError(f"{location}: InferShape {failures[0].text}")
        return reduce(lambda left, right: list(map(_merge_ports, left, right)), results)

    def _create_context(self, request: InferRequest, path: ExecutionPath) -> InferShapeContext:
        spec = self._spec

        def create_inputs(index: int) -> list[Tensor]:
            tensors = enumerate(flatten_argument(request.inputs[index]))
            return [
                _convert_input(tensor, f"{_ANONYMOUS}{index}.{i}", path) for i, tensor in tensors
            ]

        def create_outputs(index: int) -> list[Tensor]:
            counts = self._list_tensor_counts(request, index)
            tensor_type = request.outputs[index]
            return [
                Tensor(
                    Shape(),
                    node_values.encode_dtype(tensor_type.dtype, path),
                    *_encode_formats(tensor_type),
                )
                for _ in range(counts[path.choose(("count", index), len(counts))])
            ]

        attrs = [
            node_values.encode_attr(request.attrs[keyword], attr.kinds == {"dtype"})
            for keyword, attr in zip(self._attr_keywords, spec.attrs, strict=True)
        ]
        return InferShapeContext(
            self._op_name,
            Ports(len(spec.inputs), create_inputs),
            Ports(len(spec.outputs), create_outputs),
            attrs + self._registration.private_attrs,
            partial(node_values.choose_chip, spec, request.target, path),
        )

    def _list_tensor_counts(self, request: InferRequest, output_index: int) -> list[int]:
        """Return the candidates for the length of an output, which in GE the caller sets."""
        if self._spec.outputs[output_index].kind != "dynamic":
            return [1]
        if (count := request.tensor_counts[output_index]) is not None:
            return [count]
        counts = [len(argument) for argument in request.inputs if isinstance(argument, tuple)]
        for value in request.attrs.values():
            if isinstance(value, tuple | int) and not isinstance(value, bool):
                counts.append(len(value) if isinstance(value, tuple) else value)
        counts += [len(t.values) for t in request.inputs if isinstance(t, TensorType) and t.values]
        return [count for count in dict.fromkeys([*counts, 1]) if 0 < count <= MAX_LIST_LENGTH]

    def _read_outputs(self, context: InferShapeContext, line: int) -> _Outputs:
        outputs: _Outputs = []
        for index, port in enumerate(self._spec.outputs):
            is_dynamic = port.kind == "dynamic"
            if index in self._spec.refs or (is_dynamic and index not in context.outputs.created):
                outputs.append(None)
                continue
            tensors = context.outputs.get_tensors(index)
            if (
                is_dynamic
                and tensors
                and tensors[0].shape.is_written
                and not tensors[-1].shape.is_written
            ):
                raise CppExecutionError(line, f"it does not set each tensor of {port.name!r}")
            shapes = [_convert_output(tensor.shape, port.name, line) for tensor in tensors]
            if index in self._data_dependent_indices:  # A shape with no -1 is only a bound.
                shapes = [s if s is None or None in s else (None,) * len(s) for s in shapes]
            outputs.append(shapes)
        return outputs


def _encode_formats(tensor_type: TensorType) -> tuple[int, int]:
    """Return the origin and storage formats. A blocked format has the origin of opreg's shapes."""
    storage, origin = tensor_type.format, ND
    if storage in PERMUTED_FORMATS or storage in ("NCL", "DHWCN"):
        origin = storage
    elif storage != ND and not storage.startswith("FRACTAL_NZ"):
        origin = {4: "NCHW", 5: "NCDHW"}.get(tensor_type.rank or 0, ND)
    return node_values.encode_format(origin), node_values.encode_format(storage)


def _convert_shape(dims: PublicShape | None, name: str, path: ExecutionPath) -> Shape:
    if dims is None:
        return node_values.make_unranked_shape(name, path)
    sizes = [
        make_symbol(f"{name}[{axis}]") if dim is None else dim for axis, dim in enumerate(dims)
    ]
    return Shape([size if isinstance(size, int) else Symbolic(size, Int64, path) for size in sizes])


def _convert_input(tensor_type: TensorType, name: str, path: ExecutionPath) -> Tensor:
    def get_values() -> Sequence[object]:
        element_type = node_values.find_element_type(tensor_type.dtype)
        if element_type is not None and tensor_type.values is not None:
            return list(map(element_type, tensor_type.values))
        sizes: Any = tensor_type.shape
        if element_type is None or not tensor_type.is_static or math.prod(sizes) > MAX_LIST_LENGTH:
            return raise_unknown_values()
        is_integer = isinstance(element_type(0), int)
        return [
            Symbolic(
                make_signed_symbol(f"{name}={i}") if is_integer else UNKNOWN, element_type, path
            )
            for i in range(math.prod(sizes))
        ]

    return Tensor(
        _convert_shape(tensor_type.shape, name, path),
        node_values.encode_dtype(tensor_type.dtype, path),
        *_encode_formats(tensor_type),
        get_values,
        lambda: _convert_shape(tensor_type.storage_shape, name, path),
    )


def _convert_output(shape: Shape, port_name: str, line: int) -> PublicShape | None:
    if not shape.is_written or shape.expression:
        return None
    dims: list[int | Dim | None] = []
    for dim in shape.dims:
        if isinstance(dim, Symbolic):
            dim.check_defined()
            is_named = isinstance(dim.size, int | Dim) and _ANONYMOUS not in str(dim.size)
            dims.append(dim.size if is_named else None)  # type: ignore[arg-type]
        else:
            dims.append(None if dim == UNKNOWN_DIM else int(dim))
    if dims == [-2]:
        return None
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise CppExecutionError(
            line, f"it gives {port_name!r} the shape {shape}, with a negative dim"
        )
    return tuple(dims)


def _merge_ports(
    left: list[PublicShape | None] | None, right: list[PublicShape | None] | None
) -> list[PublicShape | None] | None:
    if left is None or right is None or len(left) != len(right):
        return None
    return list(map(_merge_shapes, left, right))


def _merge_shapes(left: PublicShape | None, right: PublicShape | None) -> PublicShape | None:
    if left is None or right is None or len(left) != len(right):
        return None
    return tuple([dim if dim == other else None for dim, other in zip(left, right, strict=True)])
