"""The names that an op's rules can use."""

from functools import lru_cache

from opreg.infer.rules.nodes import ANY, NONE, TENSOR, Expression, Operation, RuleType, Variable
from opreg.model.attrs import KINDS, Attr, AttrType, parse_attr_type
from opreg.model.dtypes import DTYPES
from opreg.model.signature import Signature
from opreg.model.spec import Arity, OpSpec


class Scope:
    """Starts with the inputs and attrs. The program builder adds dims and lets to `symbols`."""

    def __init__(self, spec: OpSpec, signature: Signature) -> None:
        self._spec = spec
        self._signature = signature
        self.symbols: dict[str, Expression] = {}
        for position, name in enumerate(signature.inputs):
            self.symbols[name] = _make_input_symbol(position, name, spec.inputs[position].kind)
        for position, (name, attr) in enumerate(signature.keywords.items()):
            self.symbols[name] = _make_attr_symbol(position, name, attr.type)

    def get_shape_variable(self, position: int) -> Variable:
        """Return the shape of input `position`, which is None if that input is absent."""
        name, arity = self._signature.inputs[position], self._spec.inputs[position].kind
        return _make_shape_variable(position, name, arity)

    def find_values_variable(self, name: str) -> Variable | None:
        """Return the elements of input `name`, or None unless it declares `values: true`."""
        if name not in self._signature.inputs:
            return None
        position = self._signature.inputs.index(name)
        if not (port := self._spec.inputs[position]).values:
            return None
        kinds = {DTYPES[dtype].kind.removeprefix("u") for dtype in self._spec.dtypes_of(port)}
        scalar = kinds.pop() if kinds in ({"int"}, {"bool"}, {"float"}) else "any"
        return Variable("values", position, name, RuleType(scalar, 1))

    def get_string_choices(self, name: str) -> tuple[str, ...]:
        """Return the strings that attr `name` can equal, or () if they are not a closed set."""
        attr = self._signature.keywords.get(name)
        return _list_string_choices(attr) if attr else ()


@lru_cache(maxsize=1024)
def _make_shape_variable(position: int, name: str, arity: Arity) -> Variable:
    return Variable("shape", position, name, TENSOR.list_type if arity == "dynamic" else TENSOR)


@lru_cache(maxsize=1024)
def _make_input_symbol(position: int, name: str, arity: Arity) -> Expression:
    shape = _make_shape_variable(position, name, arity)
    return Operation("unknown_if_none", (shape,), TENSOR) if arity == "optional" else shape


@lru_cache(maxsize=1024)
def _make_attr_symbol(position: int, name: str, type_text: str) -> Expression:
    attr_type = parse_attr_type(type_text)
    variable = Variable("attr", position, name, _convert_attr_type(attr_type))
    if attr_type.kinds <= KINDS.keys():
        return variable
    return Operation("get_enum_spelling", (variable,), variable.type)  # A dialect's own type.


def _convert_attr_type(attr_type: AttrType) -> RuleType:
    if not attr_type.parts:
        return RuleType(KINDS[attr_type.name].rule_type) if attr_type.name in KINDS else ANY
    part_types = set(map(_convert_attr_type, attr_type.parts)) - {NONE}
    part_type = part_types.pop() if len(part_types) == 1 else ANY
    return part_type.list_type if attr_type.name == "list" else part_type


def _list_string_choices(attr: Attr) -> tuple[str, ...]:
    if not attr.uses:
        return tuple([choice for choice in attr.choices if isinstance(choice, str)])
    enums = [used for used in attr.uses if hasattr(used, "cases") and not used.flags]
    is_closed = len(enums) == len(attr.uses) and "str" not in attr.kinds
    return tuple([case.spelling for enum in enums for case in enum.cases]) if is_closed else ()
