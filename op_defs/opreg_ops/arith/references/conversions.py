"""Conversions between dtypes, and their verifiers."""

import opreg
from opreg.model.dtypes import DTYPES
from opreg.model.ir_types import INDEX, is_tensor
from opreg.numerics.storage import NDArray
from opreg_ops.arith.references.common import to_signed, view_as_unsigned


def convert(in_: NDArray, *, output_types: opreg.TensorType, **_: object) -> NDArray:
    if output_types.dtype is None:
        raise opreg.CallError("pick the dtype of the result with out_dtype=...")
    return opreg.cast(
        in_ & 1 if output_types.dtype == "bool" else to_signed(in_), output_types.dtype
    )


def convert_unsigned(in_: NDArray, *, output_types: opreg.TensorType) -> NDArray:
    return convert(view_as_unsigned(in_), output_types=output_types)


def _get_types(node: opreg.Node) -> tuple[opreg.TensorType, opreg.TensorType]:
    return node.operands[0].type, node.results[0].type


def _get_bit_width(value_type: opreg.TensorType) -> int:
    return 1 if value_type.dtype == "bool" else DTYPES[value_type.dtype or ""].bits or 0


def verify_index_cast(node: opreg.Node) -> None:
    source, target = types = _get_types(node)
    if types.count(INDEX) != 1 or any(map(is_tensor, types)):
        raise ValueError(f"it converts between index and an integer, not {source} and {target}")


def verify_no_index(node: opreg.Node) -> None:
    source, target = _get_types(node)
    if target.dtype is None:
        raise ValueError("it needs out_dtype")
    if source == INDEX:
        raise ValueError("convert an index with arith.index_cast")


def verify_widening(node: opreg.Node) -> None:
    verify_no_index(node)
    source, target = _get_types(node)
    if _get_bit_width(target) <= _get_bit_width(source):
        raise ValueError(f"{target.dtype} is not wider than {source.dtype}")


def verify_narrowing(node: opreg.Node) -> None:
    verify_no_index(node)
    source, target = _get_types(node)
    if _get_bit_width(target) >= _get_bit_width(source):
        raise ValueError(f"{target.dtype} is not narrower than {source.dtype}")
