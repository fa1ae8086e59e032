"""The schema of a definition file, for pydantic and for editors. `keys` has the keys of an op."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Required, TypedDict

from pydantic import Field, StrictBool, StrictInt, StrictStr, TypeAdapter

from opreg.define.key_table import allow_null, allow_short_form, forbid_extra_keys
from opreg.define.keys import ATTRS, DOC_KEY, EXTENDS_KEY, OP_KEYS
from opreg.define.value_types import NULL_AS_EMPTY, FunctionName, Strings

FORMAT_VERSION = 1

type ItemData = dict[str, Any]
"""Validated data of a mapping whose schema a `KeyTable` generates."""

_Mnemonic = Annotated[StrictStr, Field(description="The keyword that starts it in IR text.")]
_Format = Annotated[StrictStr, Field(description="The syntax after the mnemonic: `<` $value `>`.")]

if TYPE_CHECKING:  # The annotations from key tables exist only at run time.
    type _Doc = str
    type _Extends = list[str]
    type _Parameters = dict[str, ItemData]
    type _Op = ItemData
else:
    _Doc, _Extends = DOC_KEY.annotation, EXTENDS_KEY.annotation
    _Parameters, _Op = ATTRS.annotation, OP_KEYS.schema


@forbid_extra_keys
class CaseData(TypedDict, total=False):
    value: Required[StrictInt]
    spelling: Annotated[StrictStr, Field(description="Its IR text. The default is its name.")]
    doc: _Doc


@forbid_extra_keys
class ParametricData(TypedDict, total=False):
    parameters: _Parameters
    mnemonic: _Mnemonic
    format: _Format
    doc: _Doc


@forbid_extra_keys
class MethodData(TypedDict, total=False):
    arguments: Annotated[
        dict[StrictStr, StrictStr], Field(description="The type of each argument after the node.")
    ]
    returns: StrictStr
    default: Annotated[FunctionName, Field(description="module:function for ops that give none.")]
    doc: _Doc


_Case = Annotated[CaseData, allow_short_form(CaseData, "value", int)]
_Method = Annotated[MethodData, allow_null(MethodData)]
_Parametric = Annotated[ParametricData, allow_null(ParametricData)]


@forbid_extra_keys
class EnumData(TypedDict, total=False):
    cases: Required[dict[StrictStr, _Case]]
    flags: Annotated[StrictBool, Field(description="The cases are bits, and can be combined.")]
    mnemonic: _Mnemonic
    format: _Format
    doc: _Doc


@forbid_extra_keys
class InterfaceData(TypedDict, total=False):
    methods: Annotated[dict[StrictStr, _Method], NULL_AS_EMPTY]
    verify: Annotated[FunctionName, Field(description="module:function that checks each node.")]
    doc: _Doc


@forbid_extra_keys
class DialectData(TypedDict, total=False):
    doc: _Doc
    depends: Annotated[Strings, Field(description="The dialects to load with this one.")]
    enums: dict[StrictStr, EnumData]
    attributes: dict[StrictStr, _Parametric]
    types: dict[StrictStr, _Parametric]
    interfaces: dict[StrictStr, Annotated[InterfaceData, allow_null(InterfaceData)]]
    materializer: Annotated[
        FunctionName, Field(description="module:function that creates a folded constant.")
    ]
    properties: Annotated[StrictBool, Field(description="IR text has the ops' attrs in <{...}>.")]


DECLARATION_KEYS = DialectData.__annotations__.keys() - {"doc"}


@forbid_extra_keys
class _FileHeader(TypedDict, total=False):
    version: Annotated[Literal[1], Field(description="The version of this file format.")]
    dialect: Required[Annotated[StrictStr, Field(description="The namespace of the ops.")]]
    sets: Annotated[dict[StrictStr, Strings], Field(description="Named sets of dtypes.")]
    extends: _Extends


@forbid_extra_keys
class FileData(_FileHeader, total=False):
    """A file with ops only. Each op is validated separately, so that all errors are reported."""

    doc: _Doc
    ops: Required[Annotated[dict[StrictStr, Any], NULL_AS_EMPTY]]


@forbid_extra_keys
class DialectFileData(_FileHeader, DialectData, total=False):
    """A file that declares more than ops."""

    ops: Annotated[dict[StrictStr, Any], NULL_AS_EMPTY]


@forbid_extra_keys
class Definitions(_FileHeader, DialectData, total=False):
    """Operator definitions for opreg."""

    ops: dict[StrictStr, _Op]


def build_json_schema() -> dict[str, object]:
    """Return the JSON Schema of a definition file."""
    schema = TypeAdapter(Definitions).json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


@cache
def get_validator(schema: type) -> Callable[..., ItemData]:
    """Return pydantic's validation function for `schema`, compiled on first use."""
    return TypeAdapter(schema).validator.validate_python
