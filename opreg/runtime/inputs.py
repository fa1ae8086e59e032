"""Checks a call's arguments, and normalises its inputs to tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg.device.tensors import (
    DEFAULT_NUMBER_DTYPES,
    NUMBER_DTYPE_KINDS,
    as_tensor,
    get_array_family,
    get_tensor_type,
    try_make_array,
)
from opreg.graph.values import Value
from opreg.infer.checker import Checker
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import DTYPES
from opreg.model.ir_types import Opaque, ScalarType
from opreg.model.signature import Signature
from opreg.model.spec import Port
from opreg.model.tensor_type import TensorType
from opreg.runtime.torch_state import move_literal, read_available_values
from opreg.support.arguments import flatten_argument, flatten_arguments, map_argument
from opreg.support.errors import SignatureError
from opreg.support.messages import format_count, format_unknown_name, join_words, truncate_repr


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING = _Missing()
"""The default of required parameters, so that opreg and not Python reports their absence."""


def make_unexpected_argument_error(
    op_name: str, signature: Signature, extra_inputs: Sequence[object], keywords: Sequence[str]
) -> SignatureError:
    """Make the error for the first unknown keyword or, without one, for too many inputs."""
    if keywords:
        reason = format_unknown_name(
            "input or attr", keywords[0], [*signature.inputs, *signature.keywords]
        )
    else:
        input_count = len(signature.inputs) + len(extra_inputs)
        reason = f"takes {format_count(len(signature.inputs), 'input')}, got {input_count}"
        if signature.keywords:
            reason += "; attrs are passed by keyword"
    return SignatureError(f"{op_name}: {reason}")


def check_complete(checker: Checker, inputs: Sequence[object], keywords: Sequence[object]) -> None:
    """Raise SignatureError if a required input or attr is MISSING."""
    missing = [
        f"input {port.name!r}"
        for port, argument in zip(checker.spec.inputs, inputs, strict=True)
        if argument is MISSING
    ]
    missing += [
        f"attr {attr.name!r}"
        for attr, value in zip(checker.signature.keywords.values(), keywords, strict=True)
        if value is MISSING
    ]
    if missing:
        raise SignatureError(f"{checker.title}: missing {join_words(missing, 'and')}")


def _is_operand(value: object) -> bool:
    return isinstance(value, Opaque) or get_array_family(value) is not None


def are_normalized(ports: Sequence[Port], inputs: Sequence[Any]) -> bool:
    """Return whether `normalize_inputs` would leave every tensor of `inputs` unchanged."""
    return all(
        (argument is None and port.kind == "optional")
        or all(map(_is_operand, argument if port.kind == "dynamic" else [argument]))
        for port, argument in zip(ports, inputs, strict=True)
    )


def normalize_inputs(
    checker: Checker, arguments: Sequence[object], symbolic_types: tuple[type, ...] = ()
) -> list[Any]:
    """Convert each argument to a tensor, a tuple of tensors or None.

    Instances of `symbolic_types` (graph values or tensor types) are accepted as tensors.
    """
    ports = checker.spec.inputs
    inputs = [
        _normalize_argument(checker, port, argument, symbolic_types)
        for port, argument in zip(ports, arguments, strict=True)
    ]
    if not any(isinstance(tensor, _Literal) for tensor in flatten_arguments(inputs)):
        return inputs
    peers = [
        (port, tensor)
        for port, argument in zip(ports, inputs, strict=True)
        for tensor in flatten_argument(argument)
        if not isinstance(tensor, _Literal)
    ]

    def convert_literal(tensor: object) -> object:
        return tensor.to_array(checker, peers) if isinstance(tensor, _Literal) else tensor

    return [map_argument(convert_literal, argument) for argument in inputs]


def _normalize_argument(
    checker: Checker, port: Port, argument: object, symbolic_types: tuple[type, ...]
) -> object:
    if port.kind == "dynamic":
        if not isinstance(argument, list | tuple):
            actual = type(argument).__name__
            raise checker.make_call_error(
                f"input {port.name!r} must be a list of tensors, got {actual}"
            )
        return tuple(_normalize_tensor(checker, port, item, symbolic_types) for item in argument)
    if argument is None and port.kind == "optional":
        return None
    return _normalize_tensor(checker, port, argument, symbolic_types)


def _normalize_tensor(
    checker: Checker, port: Port, value: object, symbolic_types: tuple[type, ...]
) -> object:
    if type(value) is np.ndarray or isinstance(value, (Opaque, *symbolic_types)):
        return value
    is_ref = any(port.name == output.name for output in checker.spec.outputs)
    if isinstance(value, np.ndarray) or (isinstance(value, np.generic) and not is_ref):
        value = as_tensor(value, None)
    elements = flatten_argument(value) if port.values else (value,)
    is_literal = value is not None and all(type(item) in NUMBER_DTYPE_KINDS for item in elements)
    if is_literal and not is_ref:
        return _Literal(port, value)
    if isinstance(value, Value):
        raise checker.make_call_error(
            f"input {port.name!r} is a graph value, used outside its trace"
        )
    if get_array_family(value) is None:
        actual = "None" if value is None else f"{type(value).__name__} {truncate_repr(value)}"
        expected = "an array, as it is updated in place" if is_ref else "a tensor"
        raise checker.make_call_error(f"input {port.name!r} must be {expected}, got {actual}")
    return value


class _Literal:
    """A Python number, or a list of numbers, whose dtype depends on the other inputs."""

    def __init__(self, port: Port, value: object) -> None:
        self._port = port
        self._value = value

    def to_array(self, checker: Checker, peers: Sequence[tuple[Port, object]]) -> object:
        """Convert the literal, given the call's other tensors and their ports."""
        port = self._port
        number_types = map(type, flatten_argument(self._value))
        widest_type = max(number_types, key=list(NUMBER_DTYPE_KINDS).index, default=int)
        candidates = self._get_candidate_dtypes(checker, peers, widest_type)
        for dtype in candidates:
            if DTYPES[dtype].kind not in NUMBER_DTYPE_KINDS[widest_type]:
                continue
            if (array := try_make_array(self._value, dtype)) is not None:
                if port.holds in ("index", "scalar"):
                    return array
                return move_literal(array, [peer for _, peer in peers], port.values)
        expected = join_words(dict.fromkeys(candidates))
        raise checker.make_call_error(
            f"input {port.name!r} must be {expected}, got {truncate_repr(self._value)}"
        )

    def _get_candidate_dtypes(
        self, checker: Checker, peers: Sequence[tuple[Port, object]], number_type: type
    ) -> list[str]:
        """Return the dtypes to try, in order. They never depend on the literal's magnitude."""
        variable = self._port.dtype

        def get_peer_dtypes(variables: Sequence[object]) -> list[str]:
            return [
                get_input_type(checker, port, tensor).dtype or ""
                for port, tensor in peers
                if port.dtype in variables
            ]

        tied_dtypes = get_peer_dtypes([variable])
        if isinstance(variable, str) and tied_dtypes and tied_dtypes[0]:
            return tied_dtypes[:1]
        kinds, allowed = (
            NUMBER_DTYPE_KINDS[number_type],
            checker.selector.get_allowed_dtypes(self._port),
        )
        # As in torch, a number does not widen a tensor with which it is promoted.
        promoted_variables = [
            name
            for declared in checker.spec.types
            if variable in declared.promotes
            for name in declared.promotes
        ]
        promoted_dtypes = [
            dtype
            for dtype in get_peer_dtypes(promoted_variables)
            if dtype in allowed and DTYPES[dtype].kind in kinds
        ]
        by_width = sorted(
            allowed, key=lambda name: (DTYPES[name].kind != kinds[0], -(DTYPES[name].bits or 0))
        )
        preferred = (DEFAULT_NUMBER_DTYPES[number_type], *by_width)
        return promoted_dtypes or [dtype for dtype in preferred if dtype in allowed]


def get_input_type(checker: Checker, port: Port, tensor: object) -> TensorType:
    """Return the type of one input tensor, with its values if the rules read them."""
    try:
        tensor_type = get_tensor_type(tensor)
    except ValueError as error:
        raise checker.make_call_error(f"input {port.name!r}: {error}") from None
    if not port.values or tensor_type.values is not None:
        return tensor_type
    values = read_available_values(tensor.constant_value if isinstance(tensor, Value) else tensor)
    if values is UNKNOWN:
        values = None
    if type(tensor_type) is ScalarType:
        return ScalarType(tensor_type.text, values=values)
    return TensorType.create_unchecked(
        tensor_type.dtype, tensor_type.shape, tensor_type.format, values
    )


def get_input_types(checker: Checker, inputs: Sequence[object]) -> list[Any]:
    """Return `inputs` with each tensor replaced by its type."""
    return [
        argument.type
        if type(argument) is Value and not port.values
        else map_argument(partial(get_input_type, checker, port), argument)
        for port, argument in zip(checker.spec.inputs, inputs, strict=True)
    ]
