"""TVM's names for types, dtypes and structs."""

from opreg.model.dtypes import DTYPES
from opreg.model.names import to_class_name, to_function_name
from opreg.model.spec import OpSpec

ALIAS_KEY = "tvm"
"""The key of `OpSpec.aliases` under which an op has the type key of its struct."""

CPP_TYPES = {
    "int": "int64_t",
    "float": "double",
    "bool": "bool",
    "str": "ffi::String",
    "bytes": "ffi::Bytes",
    "dtype": "DLDataType",
    "tensor": "ffi::Tensor",
    "index_map": "tirx::IndexMap",
    "named_attrs": "ffi::Map<ffi::String, ffi::Any>",
    "object": "ffi::Any",
}

_ALTERNATIVE_NAMES = {
    "int": "int long short signed unsigned size_t Int Integer IntImm "
    + " ".join(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "float": "float Float FloatImm",
    "bool": "Bool",
    "str": "string StringImm MemoryScope",
    "dtype": "DataType",
    "tensor": "NDArray",
    "list[int]": "Shape ShapeTuple",
    "object": "ObjectRef",
    # An attr holds only the constant expressions of these types.
    "bool | int | float": "PrimExpr PrimValue",
    "int | float": "IndexExpr",
}
ATTR_TYPES = {
    **{name.rpartition(":")[2]: kind for kind, name in CPP_TYPES.items() if "<" not in name},
    **{name: kind for kind, names in _ALTERNATIVE_NAMES.items() for name in names.split()},
}
"""By the unqualified name of a C++ type that is not a template."""

_DL_CODES = {"int": "kDLInt", "uint": "kDLUInt", "float": "kDLFloat", "bfloat": "kDLBfloat"}
_DL_CODES |= {"complex": "kDLComplex", "bool": "kDLBool"}
DL_TYPES = {
    name: (_DL_CODES.get(name.rstrip("0123456789")) or f"kDLF{name[1:]}", dtype.bits)
    for name, dtype in DTYPES.items()
    if name.rstrip("0123456789") in _DL_CODES
    or (name.startswith("float") and name != "float4_e1m2")
}
"""The DLPack type code and bit width of each dtype that DLPack supports."""


def get_type_key(spec: OpSpec) -> str:
    """Return the type key of the op's struct: its `tvm` alias, or one derived from its name."""
    name = to_class_name(spec.name).strip("_")
    return dict(spec.aliases).get(ALIAS_KEY, f"{spec.dialect}.attrs.{name}Attrs")


def infer_op_name(struct_name: str, type_key: str | None) -> str:
    """Return the qualified op name of a struct, such as relax.gather_nd for GatherNDAttrs."""
    dialect, dot, _ = (type_key or "").partition(".")
    name = to_function_name(struct_name.removesuffix("Node").removesuffix("Attrs") or struct_name)
    return f"{dialect if dot and dialect.isidentifier() else 'relax'}.{name}"
