"""What GE's graph headers declare, for the C++ evaluator."""

from opreg.model.dtypes import DTYPE_BY_CODE, DTYPES
from opreg.model.formats import FORMATS
from opreg_codegen.cpp.arithmetic import EnumValue, Int64
from opreg_codegen.cpp.environment import Environment
from opreg_codegen.ge.spellings import DTYPE_BY_TOKEN

GRAPH_ENVIRONMENT = Environment(
    constants={
        **{token: EnumValue(DTYPES[name].code) for token, name in DTYPE_BY_TOKEN.items()},
        **{f"FORMAT_{name}": EnumValue(code) for code, name in enumerate(FORMATS)},
        "DT_MAX": EnumValue(max(DTYPE_BY_CODE) + 1),
        "FORMAT_END": EnumValue(len(FORMATS)),
        "UNKNOWN_DIM": Int64(-1),
        "UNKNOWN_DIM_NUM": Int64(-2),
        "UNKNOWN_SHAPE": [-1],
        "UNKNOWN_RANK": [-2],
    },
    # A default-constructed object evaluates to `{}`, which converts to the attr type's empty value.
    classes=dict.fromkeys(["Tensor", "NamedAttrs", "Bytes"], list),
    enum_types=["DataType", "Format"],
    string_types=["AscendString"],
    namespaces=["ge"],
)
