"""The inputs and attrs of `opreg run`: those on its command line, and random ones for the rest."""

import ast
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import click
import numpy as np

from opreg.define.type_strings import split_type
from opreg.define.yaml_parser import parse_yaml
from opreg.model.attrs import parse_attr_type
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.spec import Port
from opreg.model.tensor_type import TensorType
from opreg.numerics.cast import cast
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument, flatten_arguments, map_argument
from opreg.support.errors import CallError, OpregError
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg_codegen.cli.array_files import load_arrays
from opreg_codegen.cli.input_shapes import choose_shapes, get_dim_names

_MAX_CANDIDATES, _MAX_DTYPE_COMBINATIONS = 2000, 600
_VARIADIC_RANKS = (1, 0, 2)
_PREFERRED_DTYPES = ("float32", "int64", "int32")


class OpArguments:
    """Parses the NAME=VALUE and FILE.npz arguments for one op."""

    def __init__(
        self, operator: Operator[Any], assignments: Sequence[str], target: str | None
    ) -> None:
        self.keywords: dict[str, object] = {}
        self._operator = operator
        self._checker = operator.get_checker(target)
        self._ports = {port.name: port for port in operator.spec.inputs}
        self._inputs: dict[str, Any] = {}
        self._dims: dict[str, object] = {}
        self._dim_names = [name for port in operator.spec.inputs for name in get_dim_names(port)]
        for assignment in assignments:
            self._parse_assignment(assignment)

    def _parse_assignment(self, assignment: str) -> None:
        name, separator, text = assignment.partition("=")
        if not separator or not name.isidentifier():
            if not assignment.lower().endswith(".npz"):
                raise click.UsageError(f"expected NAME=VALUE or FILE.npz, got {assignment!r}")
            for key, array in load_arrays(assignment).items():
                self._add_input(key.partition(".")[0], array)
            return
        attrs = self._operator.signature.keywords
        keyword = next((key for key, attr in attrs.items() if name in (key, attr.name)), None)
        if name in self._ports:
            self._add_input(name, parse_tensor_argument(text))
        elif keyword is not None:
            is_text = parse_attr_type(attrs[keyword].type).name in ("str", "dtype", "index_map")
            self.keywords[keyword] = text if is_text else _parse_value(text)
        elif name in self._dim_names:
            sizes = _parse_value(text)
            if sizes is None or not all(
                type(size) is int and size >= 0 for size in flatten_argument(sizes)
            ):
                raise click.UsageError(f"{name} must be a size or a list of sizes, got {text!r}")
            self._dims[name] = sizes
        else:
            raise self._make_unknown_name_error(name)

    def _make_unknown_name_error(self, name: str) -> click.UsageError:
        known = [*self._ports, *self._operator.signature.keywords, *self._dim_names]
        return click.UsageError(
            format_unknown_name("input, attr or dim", name, dict.fromkeys(known))
        )

    def _add_input(self, name: str, tensor: object) -> None:
        if name not in self._ports:
            raise self._make_unknown_name_error(name)
        if self._ports[name].kind == "dynamic":
            self._inputs.setdefault(name, []).append(tensor)
        elif self._inputs.setdefault(name, tensor) is not tensor:
            raise click.UsageError(f"input {name!r} is given twice")

    def generate_inputs(self, dtype: str | None, seed: int) -> list[object]:
        """Return all inputs in order, with random arrays for types and for omitted inputs."""
        try:
            preferred_dtype = dtype and get_dtype_name(dtype)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--dtype") from None
        arguments = self._find_valid_arguments(preferred_dtype)
        dtypes = [str(getattr(tensor, "dtype", "")) for tensor in flatten_arguments(arguments)]
        if preferred_dtype and preferred_dtype not in dtypes:
            message = f"no random input can be {preferred_dtype}"
            raise click.BadParameter(message, param_hint="--dtype")
        fill_tensor = partial(fill_random, random=np.random.default_rng(seed))
        inputs = [
            argument if self._is_literal(port) else map_argument(fill_tensor, argument)
            for port, argument in zip(self._ports.values(), arguments, strict=True)
        ]
        self._operator.infer(*inputs, **self.keywords)  # Rules may read the values.
        return inputs

    def _is_literal(self, port: Port) -> bool:
        return port.kind != "dynamic" and isinstance(self._inputs.get(port.name), list)

    def _find_valid_arguments(self, preferred_dtype: str | None) -> list[object]:
        first_error = None
        for arguments in itertools.islice(self._iter_candidates(preferred_dtype), _MAX_CANDIDATES):
            try:
                self._operator.infer(*arguments, **self.keywords)
                return arguments
            except CallError as error:
                first_error = first_error or error
        raise first_error or CallError(f"{self._operator.name}: no valid input types were found")

    def _iter_candidates(self, preferred_dtype: str | None) -> Iterator[list[object]]:
        """Yield argument lists with types for the omitted inputs, the most likely first."""
        omitted = [
            port
            for port in self._ports.values()
            if port.name not in self._inputs and port.kind != "optional"
        ]
        choices = {port.dtype: self._list_dtypes(port, preferred_dtype) for port in omitted}
        attrs = self._operator.signature.keywords.items()
        defaults = {name: attr.default for name, attr in attrs if attr.default is not None}
        known_shapes = [
            (self._ports[name], tensor.shape)
            for name, argument in self._inputs.items()
            for tensor in flatten_argument(argument)
            if hasattr(tensor, "shape")
        ]
        for rank in _VARIADIC_RANKS:
            shapes = choose_shapes(
                omitted, known_shapes, defaults | self.keywords | self._dims, rank
            )
            combinations = itertools.product(*choices.values())
            for combination in itertools.islice(combinations, _MAX_DTYPE_COMBINATIONS):
                dtypes = dict(zip(choices, combination, strict=True))
                arguments = dict(self._inputs)
                for port in omitted:
                    tensor_type = TensorType(dtypes[port.dtype], shapes[port.name])
                    is_dynamic = port.kind == "dynamic"
                    arguments[port.name] = [tensor_type] * 2 if is_dynamic else tensor_type
                yield [arguments.get(name) for name in self._ports]

    def _list_dtypes(self, port: Port, preferred_dtype: str | None) -> list[str]:
        allowed = [
            dtype
            for dtype in self._checker.selector.get_allowed_dtypes(port)
            if DTYPES[dtype].kind != "opaque"
        ]
        first = [dtype for dtype in (preferred_dtype or "", *_PREFERRED_DTYPES) if dtype in allowed]
        return list(dict.fromkeys([*first, *allowed]))


def _parse_value(text: str) -> object:
    """Parse `text` as YAML, and "None" as Python does."""
    documents = [None] if text == "None" else parse_yaml(text.encode(errors="replace"), "", [])
    return _to_plain_lists(documents[0]) if documents else text


def _to_plain_lists(value: object) -> object:
    return [_to_plain_lists(item) for item in value] if isinstance(value, list) else value


def parse_tensor_argument(text: str) -> Any:
    """Parse an input's VALUE: a .npy file, numbers, or a static type to fill at random."""
    if text.lower().endswith(".npy"):
        return load_arrays(text)[""]
    if not text[:1].isalpha() or text in ("true", "false"):
        return _parse_value(text)
    try:
        words, shape = split_type(text)
        if any(map(str.isalpha, shape or "")):
            raise ValueError("the dims of an input must be numbers")
        tensor_type = TensorType(words[0], ast.literal_eval(shape or "None"))
        if tensor_type.is_static:
            return tensor_type
    except (CallError, SyntaxError, TypeError, ValueError) as error:
        raise click.UsageError(f"{truncate_repr(text)}: {error}") from None
    raise click.UsageError(
        f"{truncate_repr(text)} is no .npy file, number or type such as float32[2,4]"
    )


def fill_random(tensor: object, random: np.random.Generator) -> Any:
    """Return a random array if `tensor` is a type, and otherwise `tensor` itself."""
    if not isinstance(tensor, TensorType):
        return tensor
    shape = [size for size in tensor.shape or () if isinstance(size, int)]
    # NumPy limits the bytes of the 64-bit samples, ignoring dims of size 0.
    if 8 * math.prod(filter(None, shape)) > sys.maxsize:
        raise OpregError(f"cannot generate a random {tensor}: it is too large for an array")
    if DTYPES[tensor.dtype or ""].kind in ("float", "complex"):
        return cast(random.standard_normal(shape), tensor.dtype)
    return cast(random.integers(0, 2, shape), tensor.dtype)  # Also valid as indices and flags.
