"""Computes the set of opreg types that an ODS type constraint allows.

A constraint's predicate is a tree with C++ at the leaves. It is evaluated for all types at once: a
set of types is an int with one bit for each element type in each container (scalar, unranked
tensor, and each rank). A leaf that is not understood may be true or false, so each result is a
lower and an upper bound.
"""

import operator
import re
from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

from opreg.ir.text.types import DTYPE_BY_ELEMENT_TYPE
from opreg.model.dialect import CORE
from opreg.model.dtypes import make_dtype_set
from opreg.model.limits import MAX_RANK
from opreg_codegen.mlir.cpp import strip_qualifiers
from opreg_codegen.mlir.reader.records import Record

_SCALAR, _UNRANKED, _RANK_0 = range(3)
_CONTAINERS = range(_RANK_0 + MAX_RANK + 1)
_DTYPES = {text: dtype for text, dtype in DTYPE_BY_ELEMENT_TYPE.items() if dtype} | {
    "index": "int64"
}

_INTEGER, _FLOAT = r"[su]?i\d+", r"b?f\d.*"
_ELEMENT_CLASSES = {
    "IntegerType": _INTEGER,
    "FloatType": _FLOAT,
    "IndexType": "index",
    "ComplexType": "complex.*",
    "BFloat16Type": "bf16",
}
_ELEMENT_TESTS = {
    "Integer": _INTEGER,
    "SignlessInteger": r"i\d+",
    "SignedInteger": r"si\d+",
    "UnsignedInteger": r"ui\d+",
    "Float": _FLOAT,
    "Index": "index",
    "IntOrIndex": f"{_INTEGER}|index",
    "IntOrFloat": f"{_INTEGER}|{_FLOAT}",
    "IntOrIndexOrFloat": f"{_INTEGER}|index|{_FLOAT}",
    "SignlessIntOrIndex": r"i\d+|index",
    "SignlessIntOrFloat": rf"i\d+|{_FLOAT}",
    "SignlessIntOrIndexOrFloat": rf"i\d+|index|{_FLOAT}",
}
_TENSOR_CLASSES = {
    "TensorType": _CONTAINERS[_UNRANKED:],
    "ShapedType": _CONTAINERS[_UNRANKED:],
    "RankedTensorType": _CONTAINERS[_RANK_0:],
    "UnrankedTensorType": _CONTAINERS[_UNRANKED:_RANK_0],
}
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_SHAPED = r"cast<(?:Shaped|Tensor|RankedTensor)Type>\(\$_self\)"
_ELEMENT_OF = re.compile(
    rf"elementType|{_SHAPED}\.getElementType\(\)|getElementTypeOrSelf\(\$_self\)"
)


class AllowedTypes(NamedTuple):
    """The opreg types that a constraint allows."""

    tensor_dtypes: tuple[str, ...]
    scalar_dtypes: tuple[str, ...]
    has_index: bool
    is_index: bool
    """Whether the only scalar type is `index`."""
    ranks: tuple[int, ...]
    declared_types: tuple[str, ...]
    is_exact: bool
    """False if part of the predicate was not understood, so that the set may be too large."""


class _Bounds(NamedTuple):
    """The bitsets of the types that a predicate certainly allows, and that it may allow."""

    certain: int
    possible: int


class ConstraintEvaluator:
    """Evaluates predicates on bitsets with a row per container and a column per element type."""

    def __init__(self, declared: Iterable[str], interfaces: Iterable[str]) -> None:
        """Take the qualified C++ names of the dialects' types and of the type interfaces."""
        self._declared = {_normalize_code(name): name for name in declared}
        self._interfaces = set(map(strip_qualifiers, interfaces))
        self._elements = [*_DTYPES, *self._declared]
        self._row_mask = (1 << len(self._elements)) - 1
        self._column_mask = sum(1 << container * len(self._elements) for container in _CONTAINERS)
        self._all_types = self._row_mask * self._column_mask
        self._unknown = _Bounds(0, self._all_types)
        self._bounds_cache: dict[str, _Bounds] = {}
        self._allowed_cache: dict[str, AllowedTypes] = {}

    def get_allowed_types(self, constraint: Record) -> AllowedTypes:
        """Return the types that `constraint` may allow. Results are cached by predicate."""
        predicate = constraint["predicate"]
        if predicate.name not in self._allowed_cache:
            self._allowed_cache[predicate.name] = self._decode_bounds(self._get_bounds(predicate))
        return self._allowed_cache[predicate.name]

    def _decode_bounds(self, bounds: _Bounds) -> AllowedTypes:
        rows = [
            (bounds.possible >> container * len(self._elements)) & self._row_mask
            for container in _CONTAINERS
        ]
        scalars = self._decode_row(rows[_SCALAR])
        elements = self._decode_row(reduce(operator.or_, rows[_UNRANKED:]))
        return AllowedTypes(
            tensor_dtypes=_to_dtypes(elements),
            scalar_dtypes=_to_dtypes(scalars),
            has_index="index" in scalars,
            is_index=[scalar for scalar in scalars if scalar in _DTYPES] == ["index"],
            ranks=tuple(rank for rank, row in enumerate(rows[_RANK_0:]) if row),
            declared_types=tuple(
                self._declared[name] for name in scalars if name in self._declared
            ),
            is_exact=bounds.certain == bounds.possible,
        )

    def _decode_row(self, row: int) -> list[str]:
        return [element for bit, element in enumerate(self._elements) if row >> bit & 1]

    def _select_scalars(self, pattern: str) -> int:
        return sum(1 << bit for bit, e in enumerate(self._elements) if re.fullmatch(pattern, e))

    def _select_containers(self, containers: Iterable[int]) -> int:
        return sum(self._row_mask << container * len(self._elements) for container in containers)

    def _get_bounds(self, predicate: Record) -> _Bounds:
        if predicate.name not in self._bounds_cache:
            self._bounds_cache[predicate.name] = self._evaluate_predicate(predicate)
        return self._bounds_cache[predicate.name]

    def _evaluate_predicate(self, predicate: Record) -> _Bounds:
        if predicate.is_a("CPred"):
            bitset = self._evaluate_leaf(_normalize_code(predicate["predExpr"])[1:-1])
            return self._unknown if bitset is None else _Bounds(bitset, bitset)
        parts = [self._get_bounds(child) for child in predicate["children"]]
        certain_sets = [part.certain for part in parts]
        possible_sets = [part.possible for part in parts]
        if predicate.is_a("And"):
            return _Bounds(
                reduce(operator.and_, certain_sets, self._all_types),
                reduce(operator.and_, possible_sets, self._all_types),
            )
        if predicate.is_a("Or"):
            return _Bounds(
                reduce(operator.or_, certain_sets, 0), reduce(operator.or_, possible_sets, 0)
            )
        if predicate.is_a("Neg"):
            return _Bounds(self._all_types ^ possible_sets[0], self._all_types ^ certain_sets[0])
        if predicate.is_a("Concat"):
            tests_element_type = _normalize_code(predicate["prefix"]).startswith(
                "[](TypeelementType)"
            )
            return parts[0] if tests_element_type else self._unknown
        subject = _normalize_code(predicate.get_text("replacement"))
        if _ELEMENT_OF.fullmatch(subject):
            return _Bounds(*((bits & self._row_mask) * self._column_mask for bits in parts[0]))
        if subject == "cast<ComplexType>($_self).getElementType()":
            patterns = (
                "|".join(self._decode_row(bits & self._select_scalars(_FLOAT))) for bits in parts[0]
            )
            return _Bounds(*(self._select_scalars(f"complex<({pattern})>") for pattern in patterns))
        return self._unknown

    def _evaluate_leaf(self, code: str) -> int | None:
        """Return the bitset of the types that satisfy `code`, or None if it is not understood."""
        if code in ("true", "false"):
            return self._all_types if code == "true" else 0
        if match := re.fullmatch(r"isa<([\w:,]+)>\(\$_self\)|\$_self\.isa<([\w:,]+)>\(\)", code):
            sets = [self._select_instances(name) for name in (match[1] or match[2]).split(",")]
            return None if None in sets else reduce(operator.or_, filter(None, sets), 0)
        if match := re.fullmatch(r"\$_self\.is(\w+)\((\d*)\)", code):
            if re.fullmatch(r"[BT]?F\d+", match[1]):
                return self._select_scalars(match[1].lower())
            if (pattern := _ELEMENT_TESTS.get(match[1])) is not None:
                width = rf"\D+{match[2]}(\D.*)?" if match[2] else ".*"
                return self._select_scalars(pattern) & self._select_scalars(width)
        if match := re.fullmatch(rf'isOpaqueTypeWithName\(\$_self,"{CORE}","(\w+)"\)', code):
            return self._select_scalars(rf"!{CORE}\.{match[1]}")
        if match := re.fullmatch(rf"{_SHAPED}\.getRank\(\)([=!<>]=|[<>])(\d+)", code):
            compare, bound = _COMPARISONS[match[1]], int(match[2])
            return self._select_containers(
                c for c in _CONTAINERS[_RANK_0:] if compare(c - _RANK_0, bound)
            )
        if re.fullmatch(rf"{_SHAPED}\.hasRank\(\)", code):
            return self._select_instances("RankedTensorType")
        is_container = code == "$_self.hasTrait<ValueSemantics>()"
        return self._select_instances("TensorType") if is_container else None

    def _select_instances(self, name: str) -> int | None:
        if name in self._declared:
            return 1 << self._elements.index(name)
        if name in _TENSOR_CLASSES:
            return self._select_containers(_TENSOR_CLASSES[name])
        if match := re.fullmatch(r"Float(\d\w*)Type", name):
            return self._select_scalars(f"f{match[1]}")
        if strip_qualifiers(name) in self._interfaces:
            return None  # A built-in type may implement the interface.
        return self._select_scalars(_ELEMENT_CLASSES.get(name, ""))


def _normalize_code(code: str) -> str:
    """Remove whitespace and the optional namespaces `::`, `mlir::` and `llvm::`."""
    return "".join(re.sub(r"(?<!\w)(::)?((mlir|llvm)::)?", "", code).split())


def _to_dtypes(elements: Iterable[str]) -> tuple[str, ...]:
    return make_dtype_set(_DTYPES[element] for element in elements if element in _DTYPES)
