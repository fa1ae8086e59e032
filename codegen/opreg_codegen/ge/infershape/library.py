"""What the toolkit's headers declare: constants, logging, checks and the platform."""

from collections.abc import Callable
from typing import Any

from opreg.model.dtypes import DTYPE_BY_CODE, DTYPES
from opreg.model.formats import FORMATS
from opreg.model.limits import INT64_MIN
from opreg_codegen.cpp.arithmetic import UNSIGNED_TYPES, EnumValue, Float32, Int64, SizeType
from opreg_codegen.cpp.environment import Environment
from opreg_codegen.cpp.strings import format_message, format_value
from opreg_codegen.cpp.translation_unit import parse_macros
from opreg_codegen.cpp.values import (
    NativeCall,
    NativeFunction,
    NativeObject,
    Pointer,
    apply_operator,
    get_pointee,
    require_integer,
)
from opreg_codegen.ge.environment import GRAPH_ENVIRONMENT
from opreg_codegen.ge.infershape.context import (
    CURRENT_CONTEXT,
    GRAPH_FAILED,
    GRAPH_SUCCESS,
    LogMessage,
)
from opreg_codegen.ge.infershape.helpers import SHARED_HELPERS
from opreg_codegen.ge.infershape.tensors import (
    MAX_DIM_COUNT,
    Shape,
    make_storage_shape,
    make_tensor,
)
from opreg_codegen.ge.spellings import TOKEN_BY_DTYPE

_SILENT_LOGS = [
    f"{prefix}{level}" for prefix in ("OP_LOG", "D_OP_LOG", "OPS_LOG_") for level in "DIW"
]
_ERROR_LOGS = (
    "OP_LOGE",
    "D_OP_LOGE",
    "OPS_LOG_E",
    "OP_LOGE_WITHOUT_REPORT",
    "OP_LOGE_LIBOPAPI_REPORT",
)
_PLACEMENTS = ("kOnDeviceHbm", "kOnHost", "kFollowing")

TOOLKIT_MACROS = parse_macros(
    "".join(
        f"#define {name}(...) 0\n" for name in (*_SILENT_LOGS, "OpLogSub", "REPORT_INNER_ERR_MSG")
    )
    + "".join(f"#define {name} {name}\n" for name in _ERROR_LOGS)
    + """
    #define OP_CHECK_IF(test, log, action) do { if (test) { log; action; } } while (0)
    #define OP_CHECK_NULL_WITH_CONTEXT(context, pointer) \\
        do { if (!(pointer)) { OP_LOGE("", #pointer " is null"); return GRAPH_FAILED; } } while (0)
    #define likely(value) (value)
    #define unlikely(value) (value)
    #define __builtin_expect(value, expected) (value)
    #define __attribute__(attributes)
    #define __FUNCTION__ ""
    #define __func__ ""
    #define __FILE__ ""
    #define __LINE__ 0
    #define not !
    #define and &&
    #define or ||
    """
)
"""They replace a tree's definitions of the same names, which lead to the toolkit's logger."""

TOOLKIT_HEADERS = frozenset({"log.h", "op_impl_registry.h", "op_def_registry.h", "platform_info.h"})
"""Headers that this module models. A tree may have test stubs of the same names."""


def _log_error(call: NativeCall) -> None:
    _, *arguments = call.arguments
    if call.name in _ERROR_LOGS and arguments:
        text = format_message(format_value(arguments[0]), arguments[1:])
    else:  # Such as OP_LOGE_FOR_INVALID_SHAPE(op, input, actual, expected).
        subject = call.name.removeprefix("OP_LOGE_").removeprefix("FOR_").removeprefix("WITH_")
        subject = subject.removesuffix("_WITH_REASON").replace("_", " ").lower()
        text = f"{subject}: {'; '.join(map(format_value, arguments))}"
    CURRENT_CONTEXT.get().errors.append(LogMessage(call.line, text.strip()))


def _format_dtype(code: Any) -> str:
    is_known = isinstance(code, int) and code in DTYPE_BY_CODE
    return TOKEN_BY_DTYPE[DTYPE_BY_CODE[code]] if is_known else "?"


def _format_layout(code: Any) -> str:
    return FORMATS[code] if isinstance(code, int) and code < len(FORMATS) else "?"


def format_object(value: object) -> str:
    """Implement `ToString`. The evaluator does not tell a dtype from a format, so it gives both."""
    if isinstance(value, EnumValue):
        return f"{_format_dtype(value)} (or {_format_layout(value)}, if a format)"
    if isinstance(value, list):
        return f"[{', '.join(map(format_object, value))}]"
    return str(get_pointee(value) if isinstance(value, Pointer) else value)


def _get_dtype_size(code: object) -> int:
    """Return the size in bytes, or GE's encoding of a size that is not whole bytes."""
    bits = DTYPES[DTYPE_BY_CODE[require_integer(code)]].bits
    return -1 if bits is None else 1000 + bits if bits % 8 else bits // 8


class PlatformInfoManager(NativeObject):
    def GetPlatformInfoWithOutSocVersion(self, platform: Any, optional_info: Any) -> int:
        chip = CURRENT_CONTEXT.get().get_chip()
        platform["str_info"]["short_soc_version"] = optional_info["soc_version"] = chip
        return GRAPH_SUCCESS


def make_environment(
    *,
    constants: dict[str, object] | None = None,
    classes: dict[str, Callable[..., object]] | None = None,
    functions: dict[str, Any] | None = None,
) -> Environment:
    """Return the environment of an InferShape. The arguments add to it, or replace its names."""
    log_error = NativeFunction(_log_error, is_logging=True)
    return Environment(
        constants={
            **GRAPH_ENVIRONMENT.constants,
            **dict.fromkeys(["GRAPH_SUCCESS", "SUCCESS"], GRAPH_SUCCESS),
            **dict.fromkeys(["GRAPH_FAILED", "FAILED"], GRAPH_FAILED),
            "GRAPH_PARAM_INVALID": UNSIGNED_TYPES[32](50331649),
            **{name: EnumValue(code) for code, name in enumerate(_PLACEMENTS)},
            "kMaxDimNum": SizeType(MAX_DIM_COUNT),
            "kInvalidDimValue": Int64(INT64_MIN),
            **(constants or {}),
        },
        classes={
            "Shape": Shape,
            "StorageShape": make_storage_shape,
            "StorageFormat": lambda origin=0, storage=0, *_: [origin, storage],
            "ExpandDimsType": lambda: None,
            "Tensor": make_tensor,
            "PlatformInfo": lambda: {"str_info": {"short_soc_version": ""}},
            "OptionalInfo": lambda: {"soc_version": ""},
            **(classes or {}),
        },
        functions={
            **SHARED_HELPERS,
            **dict.fromkeys(_ERROR_LOGS, log_error),
            **dict.fromkeys(["DataTypeToSerialString", "DataTypeToAscendString"], _format_dtype),
            **dict.fromkeys(["FormatToSerialString", "FormatToAscendString"], _format_layout),
            **dict.fromkeys(["GetOpInfo", "GetSafeStr"], lambda name: ""),
            "ToString": format_object,
            "GetSizeByDataType": _get_dtype_size,
            "GetPrimaryFormat": lambda code: apply_operator("&", code, 0xFF),
            "Instance": PlatformInfoManager,
            **(functions or {}),
        },
        function_families=dict.fromkeys(["OP_LOGE_FOR_", "OP_LOGE_WITH_"], log_error),
        number_types={
            **dict.fromkeys(["graphStatus", "Status"], UNSIGNED_TYPES[32]),
            "float32_t": Float32,
            "float64_t": float,
        },
        enum_types=GRAPH_ENVIRONMENT.enum_types,
        string_types=GRAPH_ENVIRONMENT.string_types,
        namespaces=["ge", "gert", "fe", "Base"],
    )


INFERSHAPE_ENVIRONMENT = make_environment()
