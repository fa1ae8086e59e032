"""GE's names for dtypes, dtype sets and attr types."""

from opreg.model.dtypes import DTYPES, NAMED_SETS, find_dtype, make_dtype_set

_IRREGULAR_NAMES = {
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "bfloat16": "BF16",
    "float8_e8m0fnu": "FLOAT8_E8M0",
    "float6_e3m2fn": "FLOAT6_E3M2",
    "float6_e2m3fn": "FLOAT6_E2M3",
    "float4_e2m1fn": "FLOAT4_E2M1",
}
DTYPE_BY_TOKEN = {f"DT_{_IRREGULAR_NAMES.get(name, name.upper())}": name for name in DTYPES}
TOKEN_BY_DTYPE = {name: token for token, name in DTYPE_BY_TOKEN.items()}

DTYPE_SETS = {
    **{name: dtypes for name, dtypes in NAMED_SETS.items() if name.endswith("Type")},
    "FLOAT": ("float16", "bfloat16", "float32"),
    "ALL": make_dtype_set([*NAMED_SETS["BasicType"], "bool", "string", "resource"]),
}

ATTR_TYPES = {
    "Int": "int",
    "Float": "float",
    "Bool": "bool",
    "String": "str",
    "AscendString": "str",
    "Type": "dtype",
    "Tensor": "tensor",
    "Bytes": "bytes",
    "NamedAttrs": "named_attrs",
    "ListInt": "list[int]",
    "ListFloat": "list[float]",
    "ListBool": "list[bool]",
    "ListString": "list[str]",
    "ListAscendString": "list[str]",
    "ListType": "list[dtype]",
    "ListTensor": "list[tensor]",
    "ListNamedAttrs": "list[named_attrs]",
    "ListListInt": "list[list[int]]",
}
SPELLING_BY_ATTR_TYPE = {kind: name for name, kind in ATTR_TYPES.items() if "Ascend" not in name}
OP_DEF_ATTR_TYPES = (
    *("Bool", "Float", "Int", "String"),
    *("ListBool", "ListFloat", "ListInt", "ListListInt"),
)


def repair_dtype(token: str) -> str | None:
    """Return the dtype that a token such as DT_FLOAT32 or `float16` unambiguously means."""
    word = token.lower().removeprefix("dt_")
    return DTYPE_BY_TOKEN.get(token.upper()) or find_dtype(
        word.replace("fp8_", "float8_").replace("fp4x2_", "float4_").replace("_fn", "fn")
    )
