"""OpSpec: the contract of one op, independent of its source format.

To add a field, see Note [adding a key] in `opreg.define.keys`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self

from opreg.model.attrs import Attr
from opreg.model.dialect import DialectSpec, Function
from opreg.model.dtypes import ALL_DTYPES, make_dtype_set, promote_dtypes
from opreg.support.errors import Location

type Arity = Literal["required", "optional", "dynamic"]
type Effect = Literal["collective", "stateful"]
Trait = Literal[
    "pure",
    "terminator",
    "no_terminator",
    "isolated",
    "symbol",
    "symbol_table",
    "constant",
    "elementwise",
    "commutative",
]


class Valid(NamedTuple):
    """Constraints on the elements of an input.

    Attributes:
        min: The rule for the least allowed element. It may give a list, with one bound for each
            index along the last axis.
        max: The rule for the greatest allowed element, in the same form.
        last: The rule for the value of the last element.
        sorted: Whether the elements are in ascending order.
        unique: Whether no element occurs twice.
        first: The rule for the value of the first element.
        sentinels: Values that are allowed outside `min` and `max`, and may repeat under `unique`.
    """

    min: str | None = None
    max: str | None = None
    last: str | None = None
    sorted: bool = False
    unique: bool = False
    first: str | None = None
    sentinels: tuple[int | float, ...] = ()


class Port(NamedTuple):
    """An input or output of an op."""

    name: str
    dtype: str | tuple[str, ...] = ALL_DTYPES
    """The name of a type variable, or a set of dtypes that is independent of the other ports."""
    shape: str | None = None
    """A rule such as "[*B, N]"; None allows any shape."""
    kind: Arity = "required"
    formats: tuple[str, ...] = ()
    values: bool = False
    """Whether rules may read this input's elements."""
    count: str | None = None  # type: ignore[assignment]
    """The rule for the number of tensors in a dynamic output."""
    doc: str = ""
    format: str | None = None
    """The rule that selects one of an output's formats."""
    valid: Valid | None = None
    ties: str | None = None
    """For an output of indices along the last axis: the port with the scores, which may tie."""
    holds: str = "tensor"
    """The kind of value: "tensor", "scalar", "index", "any", or a dialect's qualified type."""
    declared: bool = False
    """Whether each node specifies this output's type, which the rules then only check."""
    undefined: bool = False
    """Whether an output may be `Undefined` on some ranks, or an input accepts such a value."""

    def make_ref_output(self) -> "Port":
        """Return the output that updates this input in place, before its own keys are applied."""
        return self._replace(values=False, doc="", valid=None)


class TensorValue(NamedTuple):
    """The default of a tensor attr, with its elements flattened."""

    dtype: str
    shape: tuple[int, ...]
    data: tuple[float | str | bytes, ...]


class Region(NamedTuple):
    """A subgraph that the op takes."""

    name: str
    kind: Arity = "required"
    doc: str = ""
    arguments: str | None = None
    """The input whose tensors are its arguments. If set, tracing also traces a function passed."""
    results: str | None = None
    """The dynamic output whose types are those of the yielded values."""
    loop: bool = False
    """Whether the yielded values are the arguments of the next iteration."""


class TypeVariable(NamedTuple):
    """A dtype that several ports share."""

    name: str
    dtypes: tuple[str, ...] = ALL_DTYPES
    promotes: tuple[str, ...] = ()
    """The variables whose promotion determines this one."""
    attr: str | None = None
    """The attr that determines this one."""
    per_tensor: bool = False
    """Whether it stands for a list of dtypes, one for each tensor of a dynamic port."""
    rule: str | None = None
    """The rule that determines this one."""
    default: str | None = None
    """The variable that determines this one, unless the caller selects an output's dtype."""


class Cell(NamedTuple):
    """The dtype and format that one row requires of one port."""

    port: str
    dtype: str
    format: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype} {self.format}" if self.format else self.dtype


type Row = tuple[Cell, ...]


class Requirement(NamedTuple):
    """A condition that every call must meet, with the error message for a violation."""

    rule: str
    message: str = ""


class Target(NamedTuple):
    """The restrictions of one chip. They narrow the op, and their rows replace the op's."""

    name: str
    types: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Dtype sets, by the name of a type variable or port."""
    rows: tuple[Row, ...] = ()
    require: tuple[Requirement, ...] = ()


_FUNCTIONS = {"holds_functions": True}
"""The metadata of an OpSpec field that holds a function, or a mapping of functions."""


@dataclass(frozen=True, kw_only=True, repr=False)
class OpSpec:
    """The contract of an op. Each field holds the definition key of the same name.

    Equality and hashing ignore the location, the dialect's declarations and the functions.
    """

    dialect: str
    name: str
    doc: str = ""
    types: tuple[TypeVariable, ...] = ()
    inputs: tuple[Port, ...] = ()
    attrs: tuple[Attr, ...] = ()
    regions: tuple[Region, ...] = ()
    outputs: tuple[Port, ...] = ()
    let: tuple[tuple[str, str], ...] = ()
    require: tuple[Requirement, ...] = ()
    rows: tuple[Row, ...] = ()
    targets: tuple[Target, ...] = ()
    effect: Effect | None = None
    moves_data: bool = False
    """Whether the op only moves data, so that its reference receives inputs in their own dtypes."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Pairs of an ecosystem and the op's name there, sorted by ecosystem."""
    splits: tuple[str, ...] = ()
    """The named dims along which the work can be partitioned, and the results concatenated."""
    sums: tuple[str, ...] = ()
    """The named dims along which the work can be partitioned, and the partial results summed.

    An input that is named here is a term of that sum, as a bias is.
    """
    traits: tuple[Trait, ...] = ()
    parents: tuple[str, ...] = ()
    """The ops or interfaces, by qualified name, of which one must contain a node of the op."""
    interfaces: tuple[str, ...] = ()
    methods: Mapping[str, Function] = field(
        default_factory=dict, compare=False, metadata=_FUNCTIONS
    )
    """The implemented methods, by "dialect.Interface.method". Others use their default."""
    verify: Function | None = field(default=None, compare=False, metadata=_FUNCTIONS)
    infer: Function | None = field(default=None, compare=False, metadata=_FUNCTIONS)
    reference: Function | None = field(default=None, compare=False, metadata=_FUNCTIONS)
    reference_arrays: Literal["torch"] | None = field(default=None, compare=False)
    """The array library in which the reference is written, or None for NumPy."""
    backward: Function | None = field(default=None, compare=False, metadata=_FUNCTIONS)
    kernels: Mapping[str, Function] = field(
        default_factory=dict, compare=False, metadata=_FUNCTIONS
    )
    workloads: tuple[str, ...] = field(default=(), compare=False)
    """The files with calls of the op for conformance tests, relative to its location."""
    declarations: DialectSpec | None = field(default=None, compare=False)
    """The declarations of the op's dialect, if its source format has any."""
    location: Location = field(default=Location("<unknown>"), compare=False)

    def __repr__(self) -> str:
        return f"<OpSpec {self.qualified_name} at {self.location}>"

    @property
    def qualified_name(self) -> str:
        """The name with its dialect, such as "ge.Add"."""
        return f"{self.dialect}.{self.name}"

    @property
    def functions(self) -> list[Function]:
        """Every function that the definition gives, as a callable or as "module:function"."""
        functions: list[Function] = []
        for value in _get_function_fields(self):
            if value:
                functions += value.values() if isinstance(value, Mapping) else [value]
        return functions

    def map_functions(self, transform: Callable[[Function], Function | None]) -> Self:
        """Return a copy of the spec with each of its functions replaced.

        Args:
            transform: Returns the replacement of a function, or None to remove it.
        """
        changes: dict[str, Any] = {}
        for name, value in zip(_FUNCTION_FIELDS, _get_function_fields(self), strict=True):
            if isinstance(value, Mapping):
                changes[name] = {key: new for key, old in value.items() if (new := transform(old))}
            elif value:
                changes[name] = transform(value)
        return replace(self, **changes)

    @cached_property
    def refs(self) -> dict[int, int]:
        """For each output that is an input updated in place, the index of that input."""
        input_indices = {port.name: index for index, port in enumerate(self.inputs)}
        return {
            index: input_indices[port.name]
            for index, port in enumerate(self.outputs)
            if port.name in input_indices
        }

    @property
    def has_inferred_dtypes(self) -> bool:
        """Whether `infer` also selects the outputs' dtypes, as the fake of a torch op does."""
        return hasattr(self.infer, "infer_dtypes")

    @property
    def has_golden_file(self) -> bool:
        """Whether the reference is a vendor's golden, which computes in the call's own dtypes."""
        return isinstance(self.reference, str) and self.reference.rpartition(":")[0].endswith(".py")

    @property
    def is_plain(self) -> bool:
        """Whether the op is a function of tensors and attrs, with no structural role in the IR."""
        return not (
            self.traits not in ((), ("pure",), ("commutative",))
            or self.regions
            or self.parents
            or any(p.holds != "tensor" or p.declared for p in self.inputs + self.outputs)
            or any("symbol" in attr.type for attr in self.attrs)
        )

    def get_type_variable(self, name: str) -> TypeVariable:
        """Return a type variable.

        Args:
            name: The name of one of `types`.
        """
        return next(variable for variable in self.types if variable.name == name)

    def dtypes_of(self, port: Port) -> tuple[str, ...]:
        """Return every dtype that a port can have, ignoring rows and targets.

        Args:
            port: One of the op's inputs or outputs.
        """
        return self._get_variable_dtypes(port.dtype) if isinstance(port.dtype, str) else port.dtype

    def _get_variable_dtypes(self, name: str) -> tuple[str, ...]:
        variable = self.get_type_variable(name)
        if not variable.promotes:
            return variable.dtypes
        results, *others = (set(self.get_type_variable(part).dtypes) for part in variable.promotes)
        for other in others:
            results = {dtype for a in results for b in other if (dtype := promote_dtypes(a, b))}
        return make_dtype_set(results.intersection(variable.dtypes))


_FUNCTION_FIELDS = [item.name for item in fields(OpSpec) if item.metadata.get("holds_functions")]
_get_function_fields = attrgetter(*_FUNCTION_FIELDS)
