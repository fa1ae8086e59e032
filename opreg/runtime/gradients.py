"""Calls an op's backward function, and checks its parameters and results."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from opreg.device.tensors import get_array_family
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.formats import ND
from opreg.model.names import to_python_name
from opreg.model.signature import Signature
from opreg.model.spec import OpSpec
from opreg.model.tensor_type import format_shape
from opreg.numerics.formatted import Formatted
from opreg.support.arguments import flatten_argument, map_argument
from opreg.support.errors import BackendError, OpregError
from opreg.support.messages import format_count, format_unknown_name, truncate_repr

NEEDS_GRAD = "needs_grad"
"""The name of the parameter that receives the names of the inputs whose gradient is needed."""

type _Role = Literal["input", "output", "gradient", "shape", "dtype", "keyword", "needs_grad"]


@dataclass(frozen=True, slots=True)
class TensorPlaceholder:
    """Stands for a tensor of the forward call that was not saved."""

    shape: tuple[Any, ...]
    dtype: Any
    format: str = ND


class _Parameter(NamedTuple):
    """What a parameter of a backward function receives."""

    role: _Role
    port_index: int = 0


class Backward:
    """An op's backward function, whose parameter names say which values it needs.

    Raises:
        BackendError: `function` has a parameter that the op cannot supply.
    """

    def __init__(self, spec: OpSpec, signature: Signature, function: Callable[..., object]) -> None:
        self.function = function
        self.spec = spec
        self.signature = signature
        self.non_differentiable: frozenset[str] = getattr(
            function, "non_differentiable", frozenset()
        )
        port_names = [port.name for port in spec.inputs + spec.outputs]
        for name in self.non_differentiable.difference(port_names):
            reason = format_unknown_name("port", name, port_names)
            raise self.make_error(f"marks an {reason} as non_differentiable")
        self._parameters = self._match_parameters()
        self.saved_inputs = self._get_port_indices("input")
        """The indices of the inputs that the function takes. For a ref, it takes the old value."""
        self.saved_outputs = self._get_port_indices("output")
        self.gradient_outputs = self._get_port_indices("gradient")
        """The indices of the outputs whose gradient the function takes."""

    def make_error(self, reason: str) -> BackendError:
        """Make an error whose message continues "the backward ..."."""
        return BackendError(f"{self.spec.name}: the backward {reason}")

    def _get_port_indices(self, role: _Role) -> frozenset[int]:
        return frozenset(item.port_index for item in self._parameters.values() if item.role == role)

    def _get_available_parameters(self) -> dict[str, _Parameter]:
        """Return every name that can be requested. A port or attr shadows a derived name."""
        inputs = list(enumerate(self.signature.inputs))
        outputs = list(enumerate(to_python_name(port.name) for port in self.spec.outputs))
        return {
            NEEDS_GRAD: _Parameter("needs_grad"),
            **{f"{name}_shape": _Parameter("shape", index) for index, name in inputs},
            **{f"{name}_dtype": _Parameter("dtype", index) for index, name in inputs},
            **{f"grad_{name}": _Parameter("gradient", index) for index, name in outputs},
            **{name: _Parameter("output", index) for index, name in outputs},
            **{name: _Parameter("input", index) for index, name in inputs},
            **dict.fromkeys(self.signature.keywords, _Parameter("keyword")),
        }

    def _match_parameters(self) -> dict[str, _Parameter]:
        try:
            declared = inspect.signature(self.function).parameters
        except (TypeError, ValueError):
            actual = truncate_repr(self.function)
            raise self.make_error(f"must be a Python function, got {actual}") from None
        available = self._get_available_parameters()
        for name, parameter in declared.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise self.make_error(
                    f"receives its arguments by name, but {name!r} is {parameter.kind.description}"
                )
            if name not in available:
                raise self.make_error(f"takes an {format_unknown_name('name', name, available)}")
        return {name: available[name] for name in declared}

    def compute_gradients(
        self,
        inputs: Sequence[object],
        outputs: Sequence[object],
        output_gradients: Sequence[object],
        keywords: Mapping[str, object],
        needs_grad: Collection[str] | None = None,
    ) -> list[Any]:
        """Call the function, and check its results.

        Args:
            inputs: One item per input port. A tensor that the function does not take may be a
                `TensorPlaceholder`.
            outputs: One item per output port, likewise.
            output_gradients: One item per output port.
            keywords: The attrs of the call. An omitted one has its default.
            needs_grad: The Python names of the inputs whose gradient is needed. By default these
                are the floating-point and complex inputs.

        Returns:
            One gradient per input port; None for one that is zero or not needed.

        Raises:
            BackendError: The function fails, or a gradient is missing or has the wrong type.
        """
        names = self.signature.inputs
        needed = frozenset(
            name
            for name, port, argument in zip(names, self.spec.inputs, inputs, strict=True)
            if port.name not in self.non_differentiable
            and (_has_inexact_dtype(argument) if needs_grad is None else name in needs_grad)
        )
        by_port = {"input": inputs, "output": outputs, "gradient": output_gradients}
        arguments: dict[str, object] = {}
        for name, (role, index) in self._parameters.items():
            if role == "keyword":
                arguments[name] = keywords.get(name, self.signature.keywords[name].default)
            elif role == "needs_grad":
                arguments[name] = needed
            elif role in by_port:
                arguments[name] = by_port[role][index]
            else:
                get_property = _get_shape if role == "shape" else _get_dtype
                arguments[name] = map_argument(get_property, inputs[index])
        gradients = self._call_function(arguments)
        return [
            self._check_port_gradient(index, inputs[index], gradients) if name in needed else None
            for index, name in enumerate(names)
        ]

    def _call_function(self, arguments: Mapping[str, object]) -> Mapping[str, object]:
        try:
            gradients = self.function(**arguments)
        except OpregError as error:
            error.add_note(f"This call is in the backward of {self.spec.name}.")
            raise
        except Exception as error:
            raise self.make_error(f"raised {type(error).__name__}: {error}") from error
        if not isinstance(gradients, Mapping):
            actual = type(gradients).__name__
            raise self.make_error(f"must return a dict of gradients by input name, got {actual}")
        for name in gradients:
            if name not in self.signature.inputs:
                reason = format_unknown_name("input", name, self.signature.inputs)
                raise self.make_error(f"returned a gradient for an {reason}")
        return gradients

    def _check_port_gradient(
        self, index: int, argument: Any, gradients: Mapping[str, object]
    ) -> object:
        name = self.signature.inputs[index]
        if name not in gradients:
            raise self.make_error(
                f"returned no gradient for {name!r}, which needs one; return None if it is zero"
            )
        gradient = gradients[name]
        if gradient is None or self.spec.inputs[index].kind != "dynamic":
            return self._check_gradient(name, argument, gradient)
        if not isinstance(gradient, list | tuple) or len(gradient) != len(argument):
            actual = len(gradient) if isinstance(gradient, list | tuple) else _get_type(gradient)
            expected = format_count(len(argument), "gradient")
            raise self.make_error(f"must return a list of {expected} for {name!r}, got {actual}")
        return tuple(
            self._check_gradient(f"{name}[{item}]", tensor, gradient[item])
            if _has_inexact_dtype(tensor)
            else None
            for item, tensor in enumerate(argument)
        )

    def _check_gradient(self, name: str, tensor: Any, gradient: Any) -> object:
        if gradient is None:
            return None
        if get_array_family(gradient) is None:
            raise self.make_error(f"must return a tensor for {name!r}, got {_get_type(gradient)}")
        if gradient.shape != tensor.shape:
            expected, actual = f"shape {format_shape(tensor.shape)}", format_shape(gradient.shape)
        elif gradient.dtype != tensor.dtype:
            expected, actual = f"dtype {tensor.dtype}", str(gradient.dtype)
        elif _get_format(gradient) != _get_format(tensor):
            expected, actual = f"format {_get_format(tensor)}", _get_format(gradient)
        else:
            return gradient
        raise self.make_error(f"must return a gradient of {expected} for {name!r}, got {actual}")


def _get_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape)


def _get_dtype(tensor: Any) -> object:
    return tensor.dtype


def _get_type(value: object) -> str:
    return type(value).__name__


def _get_format(tensor: object) -> str:
    return tensor.format if isinstance(tensor, Formatted | TensorPlaceholder) else ND


def _has_inexact_dtype(argument: object) -> bool:
    """Return whether a tensor of `argument` has a floating-point or complex dtype."""
    return any(
        DTYPES[get_dtype_name(tensor.dtype)].kind in ("float", "complex")
        for tensor in flatten_argument(argument)
    )
