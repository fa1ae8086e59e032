"""Writes the type constraints of ports."""

import ast
import re
from functools import lru_cache

from opreg.ir.text.types import ELEMENT_TYPE_BY_DTYPE
from opreg.model.dtypes import ALL_DTYPES, NAMED_SETS
from opreg.model.spec import OpSpec, Port
from opreg.model.syntax import parse_expression
from opreg_codegen.mlir.writer.ods.text import get_namespace, get_record_prefix

_SET_NAMES = {dtypes: name for name, dtypes in reversed(NAMED_SETS.items()) if len(dtypes) > 4}
_WRAPPERS = {"required": "{}", "optional": "Optional<{}>", "dynamic": "Variadic<{}>"}


def format_element_type(dtype: str) -> str:
    """Return the ODS constraint of `dtype`, such as `F32`."""
    text = ELEMENT_TYPE_BY_DTYPE[dtype]
    if text.startswith("!"):
        return f'Opreg_DType<"{dtype}">'
    if narrow := re.fullmatch(r"(u?i)([24])", text):
        return f"{narrow[1].upper()}<{narrow[2]}>"
    return text.upper().replace("COMPLEX", "Complex")


class PortTypes:
    """Formats the constraints of one file, defining each long named set of dtypes once."""

    def __init__(self, dialect: str) -> None:
        self._dialect = dialect
        self._lists: dict[tuple[str, ...], str] = {ALL_DTYPES: "[AnyType]"}
        self.definitions: list[str] = []

    def format_constraint(self, spec: OpSpec, port: Port) -> str:
        """Return the ODS constraint of `port`, adding to `definitions` any set that it names."""
        return _WRAPPERS[port.kind].format(self._format_value_constraint(spec, port))

    def _format_value_constraint(self, spec: OpSpec, port: Port) -> str:
        owner, _, name = port.holds.partition(".")
        if name:
            cpp_class = f"{get_namespace(owner)}::{strip_type_suffix(name)}Type"
            if owner == self._dialect:
                return f"{get_record_prefix(owner)}_{name}Type"
            return f'Opreg_OtherType<"{cpp_class}">'
        if port.holds == "index":
            return "Index"
        dtypes = spec.dtypes_of(port) or ALL_DTYPES
        elements = self._format_dtype_list(dtypes)
        if port.holds == "tensor":
            min_rank, is_fixed = get_rank_bound(port.shape)
            if is_fixed or min_rank:
                bound = "HasAnyRankOfPred<[{}]>" if is_fixed else "HasRankGreaterOrEqualPred<{}>"
                return f"Opreg_TensorOf<{elements}, {bound.format(min_rank)}>"
            return "AnyTensor" if dtypes == ALL_DTYPES else f"TensorOf<{elements}>"
        if port.holds == "any" and dtypes == ALL_DTYPES:
            return "AnyType"
        if "int64" in dtypes and port.holds == "any":  # Such a port accepts an index as int64.
            elements = f"{elements} # [Index]"
        return f"Opreg_{'ScalarOf' if port.holds == 'scalar' else 'ScalarOrTensorOf'}<{elements}>"

    def _format_dtype_list(self, dtypes: tuple[str, ...]) -> str:
        if dtypes not in self._lists:
            self._lists[dtypes] = text = f"[{', '.join(map(format_element_type, dtypes))}]"
            if dtypes in _SET_NAMES:
                self._lists[dtypes] = name = (
                    f"{get_record_prefix(self._dialect)}_{_SET_NAMES[dtypes]}Set"
                )
                self.definitions.append(f"defvar {name} = {text};")
        return self._lists[dtypes]


def strip_type_suffix(name: str) -> str:
    """Return `name` without the suffix "Type", which ODS appends to name the C++ class."""
    return name.removesuffix("Type") or name


@lru_cache(maxsize=1024)
def get_rank_bound(shape: str | None) -> tuple[int, bool]:
    """Return the minimum rank of a shape rule, and whether the rank is fixed."""
    dims = getattr(parse_expression(shape or "[*_]"), "elts", [])
    min_rank = sum(not isinstance(dim, ast.Starred) for dim in dims)
    return min_rank, min_rank == len(dims)
