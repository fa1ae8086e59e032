"""Element types: their names, named sets and promotion."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from opreg.support.messages import format_unknown_name, join_words


class DType(NamedTuple):
    """One row of the dtype table."""

    name: str
    kind: str
    """One of bool, int, uint, float, complex, quantized, string and opaque (no values)."""
    bits: int | None
    code: int
    """The number by which an integer attr names this dtype, as in GE's C++ enum."""


# Sets of dtypes are kept in this order, so that equal sets are equal tuples.
DTYPES = {
    row[0]: DType(*row)
    for row in (
        ("float16", "float", 16, 1),
        ("bfloat16", "float", 16, 27),
        ("float32", "float", 32, 0),
        ("float64", "float", 64, 11),
        ("int8", "int", 8, 2),
        ("int16", "int", 16, 6),
        ("int32", "int", 32, 3),
        ("int64", "int", 64, 9),
        ("uint8", "uint", 8, 4),
        ("uint16", "uint", 16, 7),
        ("uint32", "uint", 32, 8),
        ("uint64", "uint", 64, 10),
        ("bool", "bool", 8, 12),
        ("complex32", "complex", 32, 33),
        ("complex64", "complex", 64, 16),
        ("complex128", "complex", 128, 17),
        ("hifloat8", "float", 8, 34),
        ("float8_e5m2", "float", 8, 35),
        ("float8_e4m3fn", "float", 8, 36),
        ("float8_e8m0fnu", "float", 8, 37),
        ("float6_e3m2fn", "float", 6, 38),
        ("float6_e2m3fn", "float", 6, 39),
        ("float4_e2m1fn", "float", 4, 40),
        ("float4_e1m2", "float", 4, 41),
        ("int4", "int", 4, 29),
        ("int2", "int", 2, 31),
        ("uint2", "uint", 2, 32),
        ("uint1", "uint", 1, 30),
        ("qint8", "quantized", 8, 18),
        ("qint16", "quantized", 16, 19),
        ("qint32", "quantized", 32, 20),
        ("quint8", "quantized", 8, 21),
        ("quint16", "quantized", 16, 22),
        ("string", "string", None, 13),
        ("hifloat4", "opaque", 4, 42),
        ("string_ref", "opaque", None, 24),
        ("resource", "opaque", 64, 23),
        ("variant", "opaque", 64, 26),
        ("dual", "opaque", 40, 25),
        ("dual_sub_int8", "opaque", 8, 14),
        ("dual_sub_uint8", "opaque", 8, 15),
        ("undefined", "opaque", None, 28),
    )
}
DTYPE_BY_CODE = {dtype.code: name for name, dtype in DTYPES.items()}
ALL_DTYPES = tuple(DTYPES)

_SORT_KEYS = {name: position for position, name in enumerate(DTYPES)}
_SPELLINGS = {name: name for name in DTYPES} | {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "double": "float64",
    "float8_e8m0": "float8_e8m0fnu",
    "float6_e3m2": "float6_e3m2fn",
    "float6_e2m3": "float6_e2m3fn",
    "float4_e2m1": "float4_e2m1fn",
}
_AMBIGUOUS = {"float": ("float32", "float64"), "int": ("int32", "int64")}


def make_dtype_set(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` without duplicates, in the canonical order of DTYPES."""
    return tuple(sorted(set(names), key=_SORT_KEYS.__getitem__))


def _select_by_kind(*kinds: str) -> tuple[str, ...]:
    return tuple(name for name, dtype in DTYPES.items() if dtype.kind in kinds)


_SIGNED = ("int8", "int16", "int32", "int64")
_UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_REAL = _FLOATS + _SIGNED + _UNSIGNED
_COMPLEX = _select_by_kind("complex")

NAMED_SETS = {
    "any": ALL_DTYPES,
    "storable": tuple(name for name, dtype in DTYPES.items() if dtype.kind != "opaque"),
    "floating": _FLOATS,
    "integer": _SIGNED + _UNSIGNED,
    # GE's sets. Note that FloatingDataType has no bfloat16, and BasicType no bool.
    "IndexNumberType": ("int32", "int64"),
    "SignedDataType": _SIGNED,
    "UnsignedDataType": _UNSIGNED,
    "IntegerDataType": _SIGNED + _UNSIGNED,
    "FloatingDataType": ("float16", "float32", "float64"),
    "ComplexDataType": _COMPLEX,
    "QuantifiedType": _select_by_kind("quantized"),
    "UnaryDataType": _FLOATS + _COMPLEX,
    "RealNumberType": _REAL,
    "OrdinaryType": (*_REAL, "bool", *_COMPLEX),
    "NumberType": (*_REAL, *_COMPLEX, "qint8", "qint32", "quint8"),
    "BasicType": _REAL + _COMPLEX + _select_by_kind("quantized"),
}


def find_dtype(spelling: str) -> str | None:
    """Return the dtype that `spelling` names, ignoring case, or None."""
    return _SPELLINGS.get(spelling.lower())


def format_unknown_dtype(spelling: str, other_names: Iterable[str] = ()) -> str:
    """Return the error message for an invalid `spelling`. `other_names` are also suggested."""
    normalized = spelling.lower().removeprefix("dt_")
    if normalized in _AMBIGUOUS:
        return f"dtype {spelling!r} has no width; write {join_words(_AMBIGUOUS[normalized])}"
    if normalized in _SPELLINGS:
        return f"unknown dtype {spelling!r}; did you mean {_SPELLINGS[normalized]!r}?"
    return format_unknown_name("dtype", spelling, [*DTYPES, *other_names])


def get_dtype_name(dtype: object) -> str:
    """Return the name of a string, NumPy, ml_dtypes or torch dtype, or raise ValueError."""
    if isinstance(dtype, str):
        spelling = dtype
    elif isinstance(dtype, type):
        spelling = dtype.__name__
    elif len(fields := getattr(dtype, "names", None) or ()) == 1:
        spelling = next(iter(fields))
    elif getattr(dtype, "kind", None) in ("T", "U"):
        spelling = "string"
    else:
        spelling = str(dtype).removeprefix("torch.")
    name = find_dtype(spelling)
    if name is None:
        raise ValueError(format_unknown_dtype(spelling))
    return name


_PROMOTION_LATTICE = {
    "bool": ("uint8", "int8"),
    "uint8": ("int16",),
    "int8": ("int16",),
    "int16": ("int32",),
    "int32": ("int64",),
    "int64": ("float16", "bfloat16"),
    "float16": ("float32", "complex32"),
    "bfloat16": ("float32",),
    "float32": ("float64", "complex64"),
    "float64": ("complex128",),
    "complex32": ("complex64",),
    "complex64": ("complex128",),
    "uint16": ("complex64",),
    "uint32": ("complex64",),
    "uint64": ("complex128",),
}


def _find_upper_bounds(name: str) -> set[str]:
    return {name}.union(*map(_find_upper_bounds, _PROMOTION_LATTICE.get(name, ())))


def promote_all_dtypes(names: Sequence[str]) -> str | None:
    """Promote `names` from left to right. Return None if a pair has no promotion."""
    result: str | None = names[0]
    for name in names[1:]:
        result = result and promote_dtypes(result, name)
    return result


@lru_cache(maxsize=1024)
def promote_dtypes(left: str, right: str) -> str | None:
    """Return the promotion of two dtypes under GE's rule, or None if there is none.

    The rule equals `torch.promote_types` except for uint16, uint32 and uint64, which promote only
    with themselves, complex64 and complex128.
    """
    bounds = _find_upper_bounds(left) & _find_upper_bounds(right)
    wide_unsigned = {left, right} & {"uint16", "uint32", "uint64"}
    others = {left, right} - wide_unsigned
    if left != right and wide_unsigned and not others & {"complex64", "complex128"}:
        return None
    return next((name for name in bounds if _find_upper_bounds(name) == bounds), None)
