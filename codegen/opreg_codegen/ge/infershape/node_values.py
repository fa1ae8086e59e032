"""Converts opreg's attrs, dtypes, formats and unknowns to the values that GE's context holds."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opreg.model.dims import UNKNOWN, make_symbol
from opreg.model.dtypes import DTYPES
from opreg.model.formats import FORMATS
from opreg.model.spec import OpSpec
from opreg_codegen.cpp.arithmetic import ARITHMETIC_TYPES, EnumValue, Float32, Int64, NumberType
from opreg_codegen.cpp.symbolic import ExecutionPath, Symbolic
from opreg_codegen.ge.infershape.tensors import ContinuousVector, Number, Shape, ShapeExpression

_RANKS = (3, 2, 1, 0, 4, 5, 6, 7, 8, 9)
"""The ranks that stand for an unknown one. Ops accept at most 8, so 9 finds their checks."""
_FLOAT_TYPES: dict[str, NumberType] = {"float32": Float32, "float64": float, "bool": bool}


def _encode_element(value: object, is_dtype: bool) -> object:
    if isinstance(value, list | tuple):
        return [_encode_element(item, is_dtype) for item in value]
    if isinstance(value, str):
        return Int64(DTYPES[value].code) if is_dtype else value
    if isinstance(value, float):
        return Float32(value)
    return value if isinstance(value, bool) else Int64(value) if isinstance(value, int) else None


def encode_attr(value: object, is_dtype: bool = False) -> object:
    """Return an attr's value as `RuntimeAttrs` holds it. It is None for an unsupported kind."""
    encoded = _encode_element(value, is_dtype)
    return ContinuousVector(lambda: encoded) if isinstance(encoded, list) else encoded


def encode_dtype(dtype: str | None, path: ExecutionPath) -> Number:
    return Symbolic(UNKNOWN, EnumValue, path) if dtype is None else EnumValue(DTYPES[dtype].code)


def encode_format(name: str) -> EnumValue:
    return EnumValue(FORMATS.index(name))


def find_element_type(dtype: str | None) -> NumberType | None:
    """Return the C++ type of the elements of a tensor, if the evaluator has it."""
    return _FLOAT_TYPES.get(dtype or "") or ARITHMETIC_TYPES.get(f"{dtype}_t")


def make_unranked_shape(text: str, path: ExecutionPath) -> Shape:
    """Return the shape called `text`. Its dims are the symbols `text[0]`, `text[1]` and so on."""

    def get_dims() -> list[Number]:
        rank = _RANKS[path.choose(text, len(_RANKS))]
        return [Symbolic(_make_dim_symbol(f"{text}[{axis}]"), Int64, path) for axis in range(rank)]

    return Shape(expression=ShapeExpression(text, path, get_dims))


_make_dim_symbol = lru_cache(maxsize=1024)(make_symbol)


def choose_chip(spec: OpSpec, target: str | None, path: ExecutionPath) -> Any:
    """Return GE's short SoC version for `target`. Without one, each target of the op is a path."""
    names: Sequence[str] = [target] if target else [candidate.name for candidate in spec.targets]
    if not names:
        return Symbolic(UNKNOWN, str, path)
    name = names[path.choose("target", len(names))]
    return name.upper().replace("ASCEND", "Ascend").replace("KIRIN", "Kirin")
