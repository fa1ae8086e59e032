"""The keys of an op definition and of its parts.

Note [adding a key]
Add a field to the record in `opreg.model`, and a `Key` to that record's table here. The schema,
the builder, `extends`, the decorator, `opreg show --json`, the YAML writer and `opreg diff` all
follow the table, and the Python generator follows the fields. Only the code that gives the key its
effect remains to be written. A new kind of value is a subclass of `ValueType`.
"""

from typing import Annotated, Any, Literal, Required, TypedDict

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt, StrictStr

from opreg.define.key_table import (
    Key,
    KeyTable,
    Record,
    allow_null,
    allow_short_form,
    forbid_extra_keys,
)
from opreg.define.value_types import (
    DOC,
    FLAG,
    FORMATS,
    FUNCTION,
    FUNCTION_MAP,
    INTEGER_RULE,
    NAMES,
    NULL_AS_EMPTY,
    NUMBER_SET,
    RULE_MAP,
    STRING,
    STRING_MAP,
    STRING_RULE,
    AttrValue,
    FunctionName,
    FunctionType,
    NameSet,
    Requirements,
    Rule,
    Sequential,
    Strings,
    Structured,
    ValueType,
    wrap_string,
)
from opreg.model.spec import Effect, Trait, Valid


def _make_section_type(keys: KeyTable, short_key: str = "", short_type: object = str) -> Structured:
    """Return the type of a mapping from names to items, whose short form sets `short_key`."""
    schema: Any = keys.schema
    validator = allow_short_form(schema, short_key, short_type) if short_key else allow_null(schema)
    return Structured(Annotated[dict[StrictStr, Annotated[schema, validator]], NULL_AS_EMPTY])


def _make_list_annotation(item: Any, short_item: Any) -> object:
    """Return the annotation of a list of `item`, for which a lone `short_item` may stand."""
    validator = BeforeValidator(wrap_string, json_schema_input_type=short_item | list[item])
    return Annotated[list[item], validator]


DOC_KEY = Key("doc", DOC, "The description for generated docs.", diff="ignored")
EXTENDS_KEY = Key(
    "extends", Structured(Strings), "Files to inherit from, relative to this one.", field=None
)

_NUMBER_RULE = Rule(StrictStr | StrictInt | StrictFloat)
VALID_KEYS = KeyTable(
    "ValidData",
    Key("min", _NUMBER_RULE, "The least allowed element."),
    Key("max", _NUMBER_RULE, "The greatest allowed element."),
    Key("first", INTEGER_RULE, "The value of the first element."),
    Key("last", INTEGER_RULE, "The value of the last element."),
    Key("sorted", FLAG, "The elements are in ascending order."),
    Key("unique", FLAG, "No element occurs twice."),
    Key("sentinels", NUMBER_SET, "Values that are exempt from min, max and unique."),
)

_KIND_FLAG = Structured(StrictBool)
PORT_KEYS = KeyTable(
    "PortData",
    Key(
        "type",
        Structured(Strings),
        "Dtypes or a type variable, then any shape: T[*B, N].",
        field=None,
    ),
    Key("shape", Structured(StrictStr), 'The shape alone, in quotes: "[*B, N]".', diff="dedicated"),
    Key("optional", _KIND_FLAG, "The port may be None.", field=None),
    Key("dynamic", _KIND_FLAG, "The port is a list of tensors.", field=None),
    Key("formats", FORMATS, "The allowed formats. The default is ND.", diff="dedicated"),
    Key("holds", ValueType(Literal["tensor", "scalar", "any"]), "The kind of value in a graph."),
    Key("declared", FLAG, "Each node specifies the type of this output."),
    Key("undefined", FLAG, "The value may be undefined on some ranks."),
    Key("valid", Record(Valid, VALID_KEYS), "Constraints on the elements of an input."),
    Key("ties", STRING, "For an output of indices, the port with their scores.", diff="ignored"),
    Key("values", FLAG, "Rules may read the elements of this small input.", diff="dedicated"),
    Key("count", INTEGER_RULE, "The number of tensors in a dynamic output.", diff="dedicated"),
    Key("format", STRING_RULE, "A rule that selects one of an output's formats."),
    DOC_KEY,
)

_BOUND = Structured(StrictInt | StrictFloat)
ATTR_KEYS = KeyTable(
    "AttrData",
    Key(
        "type",
        Structured(StrictStr),
        "int, float, bool, str, bytes, dtype, tensor, list[...], a | b.",
        diff="dedicated",
    ),
    Key("required", Structured(StrictBool), "True unless there is a default.", diff="dedicated"),
    Key("default", AttrValue(Any), diff="dedicated"),
    Key("min", _BOUND, diff="dedicated"),
    Key("max", _BOUND, diff="dedicated"),
    Key(
        "storage",
        ValueType(Literal["i8", "i16", "i32", "i64", "index", "f32", "f64", "unit", "result"]),
        "Its representation in IR text.",
    ),
    Key("refers", STRING, "For a symbol, the op that must define it."),
    Key("alias", STRING, "An alternative name in IR text."),
    Key("choices", AttrValue(list[Any]), diff="dedicated"),
    Key("examples", AttrValue(list[Any]), "Values for conformance tests.", diff="ignored"),
    DOC_KEY,
)

REGION_KEYS = KeyTable(
    "RegionData",
    Key("dynamic", _KIND_FLAG, "The region is a list of subgraphs.", field=None),
    DOC_KEY,
    Key("arguments", STRING, "The input whose tensors are its arguments."),
    Key("results", STRING, "The dynamic output that receives its results."),
    Key("loop", FLAG, "Its results are its next arguments."),
)

TYPE_VARIABLE_KEYS = KeyTable(
    "VariableData",
    Key("dtypes", Structured(Strings), "The allowed dtypes, or promote(T1, T2)."),
    Key("promote", Sequential(list[StrictStr]), "The variables to promote.", field="promotes"),
    Key("attr", STRING, "The dtype or int attr that determines it."),
    Key("per_tensor", FLAG, "One dtype for each tensor of a dynamic port."),
    Key("rule", STRING_RULE, "A rule that gives the name of the dtype."),
    Key("default", STRING, "The variable that determines it, unless the caller selects a dtype."),
)


@forbid_extra_keys
class RequirementData(TypedDict, total=False):
    rule: Required[StrictStr]
    message: Annotated[StrictStr, Field(description="The error for a call that violates the rule.")]


_Requirement = Annotated[RequirementData, allow_short_form(RequirementData, "rule", str)]
_REQUIRE_KEY = Key(
    "require",
    Requirements(_make_list_annotation(_Requirement, str)),
    "Conditions that every call must meet.",
    diff="dedicated",
)
_ROWS_KEY = Key(
    "rows",
    Structured(list[dict[StrictStr, StrictStr]]),
    "The allowed combinations. Each maps ports to 'dtype' or 'dtype FORMAT'.",
    diff="dedicated",
)

TARGET_KEYS = KeyTable(
    "TargetData",
    Key("types", Structured(dict[StrictStr, Strings]), "Narrower dtype sets, by variable or port."),
    _ROWS_KEY,
    _REQUIRE_KEY,
)


def _expand_interface_names(value: object) -> object:
    """Convert one interface name, or a list of them, to a mapping with no methods."""
    names = wrap_string(value)
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names)
    return value


_Interfaces = Annotated[
    dict[StrictStr, Annotated[dict[StrictStr, FunctionName], NULL_AS_EMPTY]],
    BeforeValidator(
        _expand_interface_names,
        json_schema_input_type=str | list[str] | dict[str, dict[str, str] | None],
    ),
]


@forbid_extra_keys
class ReferenceData(TypedDict, total=False):
    function: Required[FunctionName]
    arrays: Annotated[
        Literal["numpy", "torch"], Field(description="The array library of the function.")
    ]


_REFERENCE = FunctionType(
    Annotated[
        ReferenceData,
        BeforeValidator(
            lambda value: value if isinstance(value, dict) else {"function": value},
            json_schema_input_type=str | ReferenceData,
        ),
    ]
)
_PORTS = _make_section_type(PORT_KEYS, "type", str | list[str])
ATTRS = _make_section_type(ATTR_KEYS, "type")
_TYPE_VARIABLES = _make_section_type(TYPE_VARIABLE_KEYS, "dtypes", str | list[str])
_REGIONS = _make_section_type(REGION_KEYS)
_TARGETS = _make_section_type(TARGET_KEYS)

OP_KEYS = KeyTable(
    "OpData",
    DOC_KEY,
    EXTENDS_KEY,
    Key("types", _TYPE_VARIABLES, "Type variables.", diff="dedicated"),
    Key("inputs", _PORTS, diff="dedicated"),
    Key("attrs", ATTRS, diff="dedicated"),
    Key("regions", _REGIONS, "The subgraphs that the op takes.", diff="dedicated"),
    Key("outputs", _PORTS, "An output named like an input is a ref.", diff="dedicated"),
    Key("let", RULE_MAP, "Names for expressions that rules share.", diff="dedicated"),
    _REQUIRE_KEY,
    _ROWS_KEY,
    Key("targets", _TARGETS, "The restrictions of each chip.", diff="dedicated"),
    Key("effect", ValueType(Effect.__value__), "Never drop or reorder the op.", diff="dedicated"),
    Key("moves_data", FLAG, "The reference receives inputs in their own dtypes."),
    Key("aliases", STRING_MAP, "The op's name in other ecosystems.", diff="ignored"),
    Key("splits", NAMES, "The dims or lets along which ranks can partition the work."),
    Key("sums", NAMES, "The dims whose partial results are summed, and inputs added to the sum."),
    Key("traits", NameSet(_make_list_annotation(Trait, Trait)), "IR traits.", diff="dedicated"),
    Key(
        "parent",
        Structured(Strings),
        "The ops or interfaces of which one must contain the op.",
        field="parents",
        diff="dedicated",
    ),
    Key(
        "interfaces",
        Structured(_Interfaces),
        "The interfaces that the op implements, each with module:function by method.",
        diff="dedicated",
        is_inherited=False,
    ),
    Key("verify", FUNCTION, "module:function that checks a node of the op."),
    Key("infer", FUNCTION, "module:function that returns the output shapes."),
    Key("reference", _REFERENCE, "module:function that computes the op, by default in NumPy."),
    Key("backward", FUNCTION, "module:function that computes the gradients of the inputs."),
    Key("kernels", FUNCTION_MAP, "module:function, by backend."),
    Key(
        "workloads",
        NAMES,
        "Files with calls of the op, which conformance tests cover.",
        diff="ignored",
        is_inherited=False,
    ),
)

ITEM_KEYS = {"inputs": PORT_KEYS, "attrs": ATTR_KEYS, "regions": REGION_KEYS, "outputs": PORT_KEYS}
"""The sections of an op that hold ordered, named items, each with the keys of an item."""
