"""Python implementations of the builder classes in CANN's op_def.h.

A method whose name starts with a capital is called from C++ under that name. `ignored_methods` are
the build settings, of current and earlier CANN releases, which do not affect an op's contract.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from opreg.model.attrs import parse_attr_type
from opreg.model.dtypes import DTYPE_BY_CODE
from opreg.model.formats import FORMATS
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg_codegen.cpp.constants import convert_attr_value
from opreg_codegen.cpp.environment import Environment
from opreg_codegen.cpp.stdlib import elide_braces, make_enum_vector
from opreg_codegen.cpp.values import NativeObject, require_string
from opreg_codegen.ge.columns import ChipConfig, Column, ColumnSource, PortColumns, PortKey
from opreg_codegen.ge.environment import GRAPH_ENVIRONMENT
from opreg_codegen.ge.spellings import ATTR_TYPES, OP_DEF_ATTR_TYPES

# The enumerators of Option, FollowType and CommentSection, in the order of their values.
_OPTIONS = ("IGNORE", "OPTIONAL", "REQUIRED", "DYNAMIC", "VIRTUAL")
_FOLLOW_TYPES = ("ALL", "DTYPE", "FORMAT", "SHAPE")
_SECTIONS = ("CATEGORY", "BRIEF", "CONSTRAINTS", "RESTRICTIONS", "SEE", "THIRDPARTYFWKCOMPAT")
_FORMAT_BY_CODE = dict(enumerate(FORMATS))


class _Builder(NativeObject):
    def call_method(self, name: str, arguments: list[object], line: int) -> object:
        if not self.has_method(name):
            methods = [*filter(self.has_method, dir(self)), *self.ignored_methods]
            raise ValueError(format_unknown_name("call", name, methods))
        self.call_line = line
        return getattr(self, name)(*arguments) or self


def _make_column(value: object, name_by_code: Mapping[int, str], is_list: bool) -> Column | None:
    """Convert a vector of dtypes or formats. `{DT_MAX}` and `{FORMAT_END}` leave it unspecified."""
    if isinstance(value, list):
        codes = make_enum_vector(value)
        if codes == [max(name_by_code) + 1]:
            return None
        names = [name_by_code[c] for c in codes if isinstance(c, int) and c in name_by_code]
        if len(names) == len(codes):
            return Column(tuple(names), is_list)
    raise ValueError(f"expected a list of GE's dtypes or formats, got {truncate_repr(value)}")


def _check_compatible(field: str, old: ColumnSource, new: ColumnSource) -> None:
    if isinstance(old, Column) and isinstance(new, Column) and old.is_list != new.is_list:
        raise ValueError(f"a port cannot have both a column and a list of {field}")


class OpParamDef(_Builder):
    ignored_methods = (
        *("UnknownShapeFormat", "DataTypeForBinQuery", "FormatForBinQuery", "Version"),
        *("AutoContiguous", "IgnoreContiguous", "InitValue", "OutputShapeDependOnCompute"),
        *("NeedCompile", "ReshapeType"),
    )

    def __init__(self, port: PortColumns) -> None:
        self.port = port

    def _set_dtypes(self, dtypes: ColumnSource) -> None:
        _check_compatible("dtypes", self.port.dtypes, dtypes)
        self.port.dtypes = dtypes

    def _set_formats(self, formats: ColumnSource) -> None:
        _check_compatible("formats", self.port.formats, formats)
        self.port.formats = formats

    def ParamType(self, option: int) -> None:
        if _OPTIONS[option] in ("IGNORE", "VIRTUAL"):
            raise ValueError(f"opreg has no {_OPTIONS[option]} ports")
        self.port.kind = _OPTIONS[option].lower()

    def DataType(self, dtypes: object) -> None:
        self._set_dtypes(_make_column(dtypes, DTYPE_BY_CODE, is_list=False))

    def DataTypeList(self, dtypes: object) -> None:
        self._set_dtypes(_make_column(dtypes, DTYPE_BY_CODE, is_list=True))

    def Format(self, formats: object) -> None:
        self._set_formats(_make_column(formats, _FORMAT_BY_CODE, is_list=False))

    def FormatList(self, formats: object) -> None:
        self._set_formats(_make_column(formats, _FORMAT_BY_CODE, is_list=True))

    def ValueDepend(self, option: int, scope: int = 0) -> None:
        self.port.is_value_dependency = _OPTIONS[option] in ("OPTIONAL", "REQUIRED")

    def Follow(self, input_name: object, follow_type: int = 0) -> None:
        if _FOLLOW_TYPES[follow_type] in ("ALL", "DTYPE"):
            self._set_dtypes(require_string(input_name))
        if _FOLLOW_TYPES[follow_type] in ("ALL", "FORMAT"):
            self._set_formats(require_string(input_name))

    def Scalar(self) -> None:
        self.port.is_scalar = True

    ScalarList = Scalar

    def To(self, dtype_or_input: object) -> None:
        if isinstance(dtype_or_input, str):
            self._set_dtypes(dtype_or_input)
        else:
            self.DataTypeList([dtype_or_input])

    def Comment(self, text: object) -> None:
        self.port.doc = require_string(text)


class OpAttrDef(_Builder):
    ignored_methods = ("Version",)

    def __init__(self, line: int) -> None:
        self.declaration_line = line
        self.data: dict[str, object] = {"required": True}

    def call_method(self, name: str, arguments: list[object], line: int) -> object:
        """Handle the methods that are named after an attr type, such as `Int(default)`."""
        if name not in OP_DEF_ATTR_TYPES:
            return super().call_method(name, arguments, line)
        self.data["type"] = attr_type = ATTR_TYPES[name]
        for default in arguments:
            if attr_type.count("list") == 1 and isinstance(default, list):
                default = elide_braces(default)
            self.data["default"] = convert_attr_value(default, parse_attr_type(attr_type))
        return self

    def AttrType(self, option: int) -> None:
        self.data["required"] = _OPTIONS[option] != "OPTIONAL"

    def Comment(self, text: object) -> None:
        self.data["doc"] = require_string(text)


class _PortOwner(_Builder):
    def __init__(self) -> None:
        self.ports: dict[PortKey, PortColumns] = {}

    def _get_port(self, section: str, name: object) -> OpParamDef:
        key = PortKey(section, require_string(name))
        return OpParamDef(self.ports.setdefault(key, PortColumns(self.call_line)))

    def Input(self, name: object) -> OpParamDef:
        return self._get_port("inputs", name)

    def Output(self, name: object) -> OpParamDef:
        return self._get_port("outputs", name)


class OpAICoreConfig(_PortOwner):
    """The ports that one chip overrides."""

    ignored_methods = (
        *("DynamicCompileStaticFlag", "DynamicFormatFlag", "DynamicRankSupportFlag"),
        *("DynamicShapeSupportFlag", "NeedCheckSupportFlag", "PrecisionReduceFlag"),
        *("ExtendCfgInfo", "AsyncFlag", "HeavyOpFlag", "OpPattern", "RangeLimitValue"),
        "SlicePatternValue",
    )

    def copy(self) -> OpAICoreConfig:
        config = OpAICoreConfig()
        config.ports = {key: replace(port) for key, port in self.ports.items()}
        return config


class OpAICoreDef(_Builder):
    ignored_methods = (
        *("SetTiling", "SetCheckSupport", "SetOpSelectFormat", "SetOpSupportInfo"),
        *("SetOpSpecInfo", "SetParamGeneralize", "LaunchWithZeroEleOutputTensors"),
        *("SetGenSimplifiedKey", "SetTilingParse", "SetCompileInfoCreator"),
        *("SetCompileInfoDeleter", "OpTilingPost", "OpCheckPost"),
    )

    def __init__(self) -> None:
        self.chips: dict[str, ChipConfig] = {}

    def AddConfig(self, chip: object, config: object = None) -> None:
        if config is not None and not isinstance(config, OpAICoreConfig):
            raise ValueError(
                f"the config of {chip} must be an OpAICoreConfig, got {truncate_repr(config)}"
            )
        ports = {} if config is None else config.copy().ports
        self.chips[require_string(chip)] = ChipConfig(self.call_line, ports)


class OpAICPUDef(_Builder):
    ignored_methods = (
        *("Engine", "FlagPartial", "ComputeCost", "FlagAsync", "OpKernelLib", "KernelSo"),
        *("FunctionName", "UserDefined", "ExtendCfgInfo"),
    )


class OpMC2Def(_Builder):
    ignored_methods = ("HcclServerType",)
    has_group = False

    def HcclGroup(self, attr_names: object) -> None:
        self.has_group = True


class OpDef(_PortOwner):
    ignored_methods = (
        *("SetInferShape", "SetInferShapeRange", "SetInferDataType"),
        *("FormatMatchMode", "EnableFallBack", "SetWorkspaceFlag", "OpProtoPost"),
    )

    def __init__(self) -> None:
        super().__init__()
        self.attrs: dict[str, OpAttrDef] = {}
        self.doc_paragraphs: list[str] = []
        self.ai_core, self.mc2 = OpAICoreDef(), OpMC2Def()
        self._has_cpu_kernel = False

    @property
    def is_cpu_only(self) -> bool:
        return self._has_cpu_kernel and not self.ai_core.chips

    def Attr(self, name: object) -> OpAttrDef:
        return self.attrs.setdefault(require_string(name), OpAttrDef(self.call_line))

    def Comment(self, section: int, text: object) -> None:
        if _SECTIONS[section] != "CATEGORY":
            self.doc_paragraphs.append(require_string(text))

    def AICore(self) -> OpAICoreDef:
        return self.ai_core

    def AICPU(self) -> OpAICPUDef:
        self._has_cpu_kernel = True
        return OpAICPUDef()

    HostCPU = AICPU

    def MC2(self) -> OpMC2Def:
        return self.mc2


OP_DEF_ENVIRONMENT = Environment(
    constants={
        **GRAPH_ENVIRONMENT.constants,
        **{
            name: value
            for enumerators in (_OPTIONS, _FOLLOW_TYPES, _SECTIONS)
            for value, name in enumerate(enumerators)
        },
        "TILING": 1,
    },
    classes={"OpAICoreConfig": lambda chip="": OpAICoreConfig()},
    enum_types=GRAPH_ENVIRONMENT.enum_types,
    string_types=GRAPH_ENVIRONMENT.string_types,
    namespaces=GRAPH_ENVIRONMENT.namespaces,
)
"""What op_def.h declares."""
