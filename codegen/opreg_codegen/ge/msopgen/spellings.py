"""msopgen's names for sections, attr types and collections of dtypes."""

PORT_SECTIONS = {"input_desc": "inputs", "output_desc": "outputs"}

_ELEMENT_TYPES = {"int": "int", "float": "float", "bool": "bool", "string": "str"}
_ELEMENT_TYPES |= {"type": "dtype", "tensor": "tensor"}
ATTR_TYPES = {
    **_ELEMENT_TYPES,
    **{f"list_{name}": f"list[{kind}]" for name, kind in _ELEMENT_TYPES.items()},
    "list_list_int": "list[list[int]]",
}

_REAL_DTYPES = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
DTYPE_COLLECTIONS = {
    name: dtypes.split()
    for name, dtypes in {
        "indexnumbertype": "int32 int64",
        "realnumbertype": _REAL_DTYPES,
        "numbertype": f"{_REAL_DTYPES} qint8 quint8 complex32 complex64 complex128 qint32 int2",
        "quantizedtype": "qint8 quint8 qint16 quint16 qint32",
        "basictype": "float32 float64 int32 uint8 int16 int8 complex32 complex64 int64 qint8 "
        "quint8 qint32 qint16 quint16 uint16 complex128 float16 uint32 uint64 int2",
    }.items()
}
"""By lower-case name. Each expands to one row for each dtype, in this order."""
