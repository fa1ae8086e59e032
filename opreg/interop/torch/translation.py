"""Translates a torch function schema to an op's contract, for C++ sources and live ops alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opreg.define.builder import build_spec
from opreg.define.located_data import LocatedDict, RawDefinition
from opreg.define.source_formats import ASPECTS, Origin, Source
from opreg.interop.torch.function_schema import Argument, FunctionSchema, NamedConstant, SchemaError
from opreg.model.names import make_unique_name
from opreg.model.spec import OpSpec
from opreg.support.errors import Location, Problem

_STATED_ASPECTS = {"inputs", "outputs", "attrs", "port_names", "attr_types", "dtype_attrs"}
_STATED_ASPECTS |= {"unions", "required", "defaults", "absent_defaults", "float64"}
TORCH_SOURCE = Source("torch schema", ASPECTS - _STATED_ASPECTS)

ENUM_CHOICES = {
    "Layout": ["strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"],
    "MemoryFormat": ["contiguous_format", "preserve_format", "channels_last", "channels_last_3d"],
}
"""The types that become a str attr, whose value names a member of the module `torch`."""

_ATTR_TYPES = {
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), "int"),
    **dict.fromkeys(("float", "SymFloat"), "float"),
    **dict.fromkeys(("bool", "SymBool"), "bool"),
    **dict.fromkeys(("str", "Device", "Dimname", *ENUM_CHOICES), "str"),
    "Scalar": "int | float",
    "ScalarType": "dtype",
}
_RETURN_DTYPES = {"int": "int64", "float": "float64", "bool": "bool", "str": "string"}
_DTYPES_BY_CODE = (
    *("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
    *("complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16"),
    *[""] * 7,
    *("float8_e5m2", "float8_e4m3fn", "", "", "uint16", "uint32", "uint64"),
)
_NAMED_DEFAULTS = {"float": "float32", "long": "int64", "complex": "complex64", "Mean": 1}
_PORT_KEYS: dict[tuple[str, ...], dict[str, object]] = {
    (): {},
    ("?",): {"optional": True},
    **dict.fromkeys([("[]",), ("[]", "?"), ("?", "[]")], {"dynamic": True}),  # noqa: RUF024
}


class Translation(NamedTuple):
    """The contract that a schema states."""

    spec: OpSpec
    return_ports: tuple[str, ...]
    """For each return of the schema, the name of its output."""


def translate_schema(
    schema: FunctionSchema,
    dialect: str,
    location: Location,
    problems: list[Problem],
    get_line: Callable[[int], int] | None = None,
) -> Translation | None:
    """Build the spec of a schema.

    Args:
        schema: The schema.
        dialect: The op's dialect.
        location: Where the schema is written.
        problems: Receives every error and warning.
        get_line: Maps an offset in the schema's text to a line of the file.

    Returns:
        The translation, or None after an error.
    """
    data = LocatedDict()
    origin = Origin.of(location.file, location.line, TORCH_SOURCE, data)
    origin.argument_order = tuple(a.name for a in schema.arguments if not a.is_keyword_only)
    definition = RawDefinition(dialect, schema.name, data, origin)
    translator = _Translator(definition, schema, get_line or (lambda offset: location.line))
    return_ports = translator.add_items()
    origin.unnamed_outputs = frozenset(translator.unnamed_outputs)
    problems += translator.problems
    if not all(problem.warning for problem in translator.problems):
        return None
    data["aliases"] = {"torch": f"{dialect}::{schema.name}"}
    spec = build_spec(definition, problems)
    return Translation(spec, return_ports) if spec else None


def find_aliased_arguments(schema: FunctionSchema, result: Argument) -> list[Argument]:
    """Return the arguments with which the return `result` is declared to share memory."""
    return [
        argument
        for argument in schema.arguments
        if argument.is_tensor and argument.alias_sets & result.alias_sets
    ]


class _Translator:
    def __init__(
        self, definition: RawDefinition, schema: FunctionSchema, get_line: Callable[[int], int]
    ) -> None:
        self.problems: list[Problem] = []
        self.unnamed_outputs: list[str] = []
        self._definition, self._schema, self._get_line = definition, schema, get_line

    def add_items(self) -> tuple[str, ...]:
        """Add the ports and attrs to the definition, and return the output of each return."""
        schema = self._schema
        return_ports: list[str] = []
        for argument in schema.arguments:
            try:
                self._add_argument(argument)
            except SchemaError as error:
                self._report_problem(error.offset, str(error))
        for index, result in enumerate(schema.returns):
            try:
                return_ports.append(self._add_return(index, result, return_ports))
            except SchemaError as error:
                self._report_problem(error.offset, str(error))
        for argument in schema.arguments:
            if argument.is_tensor and argument.is_written and argument.name not in return_ports:
                self._add_item("outputs", argument.name, _get_port_keys(argument), argument)
        has_tensors = any(argument.is_tensor for argument in schema.arguments)
        if has_tensors and "outputs" not in self._definition.data and not schema.returns:
            message = "it returns nothing and writes no tensor; mark any that it writes as Tensor!"
            self._report_problem(0, message, warning=True)
        return tuple(return_ports)

    def _report_problem(self, offset: int, message: str, warning: bool = False) -> None:
        location = Location(self._definition.location.file, self._get_line(offset))
        self.problems.append(Problem(location, message, self._schema.name, warning))

    def _add_item(self, section: str, name: str, keys: object, argument: Argument) -> None:
        if problem := self._definition.add(section, name, keys, self._get_line(argument.offset)):
            self.problems.append(problem)

    def _add_argument(self, argument: Argument) -> None:
        name, offset = argument.name, argument.offset
        subject = f"argument {name!r} has type {argument.type_text}"
        if argument.is_tensor and argument.modifiers in _PORT_KEYS:
            self._add_item("inputs", name, _get_port_keys(argument), argument)
            if argument.modifiers == ("?", "[]"):
                message = f"{subject}, and is read as Tensor[]: a dynamic input cannot hold None"
                self._report_problem(offset, message, warning=True)
        elif argument.base_type in _ATTR_TYPES:
            if argument.is_written and "[]" in argument.modifiers:
                raise SchemaError(offset, f"{subject} and is written, but only a tensor can be")
            self._add_item("attrs", name, _make_attr_keys(argument), argument)
        elif argument.modifiers[-1:] == ("?",) and not argument.base_type.startswith("Tensor"):
            message = f"{subject}, which no attr can have; it is omitted, and always None"
            self._report_problem(offset, message, warning=True)
        else:
            raise SchemaError(offset, f"{subject}, which no input or attr can have")

    def _add_return(self, index: int, result: Argument, earlier_ports: Sequence[str]) -> str:
        schema, keys = self._schema, _make_output_keys(index, result)
        aliased = find_aliased_arguments(schema, result)
        is_ref = (
            len(aliased) == 1
            and result.is_written
            and aliased[0].is_written
            and aliased[0].modifiers == result.modifiers
            and aliased[0].name not in earlier_ports
        )
        if is_ref:
            name = aliased[0].name
        else:
            used_names = {*earlier_ports, *(argument.name for argument in schema.arguments)}
            name = result.name or ("output" if len(schema.returns) == 1 else f"output{index}")
            name = make_unique_name(f"{name}_out" if name in used_names else name, used_names)
            if not result.name:
                self.unnamed_outputs.append(name)
        if aliased and not is_ref:
            message = f"output {name!r} is a view of {aliased[0].name!r} in torch, and a copy here"
            self._report_problem(result.offset, message, warning=True)
        self._add_item("outputs", name, keys, result)
        return name


def _get_port_keys(argument: Argument) -> dict[str, object]:
    return dict(_PORT_KEYS.get(argument.modifiers, {}))


def _make_output_keys(index: int, result: Argument) -> dict[str, object]:
    if result.is_tensor and result.modifiers in ((), ("?",), ("[]",)):
        return _get_port_keys(result)
    dtype = _RETURN_DTYPES.get(_ATTR_TYPES.get(result.base_type, ""))
    if dtype and not result.modifiers:
        return {"type": dtype, "holds": "scalar"}
    if dtype and result.modifiers == ("[]",):
        return {"type": f"{dtype}[_]"}
    message = f"return {index} has type {result.type_text}, which no output can have"
    raise SchemaError(result.offset, message)


def _make_attr_keys(argument: Argument) -> dict[str, object]:
    type_text = _ATTR_TYPES[argument.base_type]
    for modifier in argument.modifiers:
        type_text = f"{type_text} | None" if modifier == "?" else f"list[{type_text}]"
    keys: dict[str, object] = {"type": type_text, "required": not argument.has_default}
    if argument.base_type in ENUM_CHOICES:
        keys["choices"] = ENUM_CHOICES[argument.base_type]
    if (default := argument.default) is not None:
        if argument.length and not isinstance(default, list):
            default = [default] * argument.length
        keys["default"] = default = _convert_default(default, argument)
        if argument.base_type == "ScalarType" and type(default) is int:  # A vendor's dtype.
            keys["type"] = type_text.replace("dtype", "dtype | int")
    elif argument.has_default and "?" not in argument.modifiers:
        keys["type"] = f"{type_text} | None"
    return keys


def _convert_default(value: object, argument: Argument) -> object:
    attr_type = _ATTR_TYPES[argument.base_type]
    if isinstance(value, list):
        return [_convert_default(item, argument) for item in value]
    if isinstance(value, NamedConstant):
        if value not in (*_NAMED_DEFAULTS, *ENUM_CHOICES.get(argument.base_type, ())):
            message = f"argument {argument.name!r} has the unknown default {value}"
            raise SchemaError(argument.offset, message)
        return _NAMED_DEFAULTS.get(value, str(value))
    if type(value) is int:
        names = _DTYPES_BY_CODE if attr_type == "dtype" else ENUM_CHOICES.get(argument.base_type)
        if names and 0 <= value < len(names):
            return names[value] or value
        if attr_type == "bool" and value in (0, 1):
            return bool(value)
    return value
