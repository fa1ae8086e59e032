"""DialectSpec: the declarations of a dialect other than its ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg.support.errors import Location

if TYPE_CHECKING:  # Deferred for start-up time: most programs use no declaration.
    from opreg.model.declared import EnumSpec, ParametricSpec

type Function = str | Callable[..., Any]
"""A function itself, or "module:function" for one that is imported on first use."""

type Declaration = EnumSpec | ParametricSpec | InterfaceSpec

DECLARATION_SECTIONS = {
    "enums": "enum",
    "attributes": "attribute",
    "types": "type",
    "interfaces": "interface",
}
"""The fields of DialectSpec and keys of a file that hold declarations, each with its singular.

A declaration can name only those of its own section and of earlier ones.
"""

CORE = "core"
"""The dialect whose interfaces every other can use without depending on it."""


class Method(NamedTuple):
    """A method of an op interface. Its function takes the node, and then the arguments."""

    name: str
    arguments: tuple[tuple[str, str], ...] = ()
    """The name and type of each argument after the node."""
    returns: str = "any"
    default: Function | None = None
    doc: str = ""


class InterfaceSpec(NamedTuple):
    """The declaration of an op interface."""

    dialect: str
    name: str
    methods: tuple[Method, ...] = ()
    verify: Function | None = None
    """Takes each node that implements the interface, and raises ValueError if it is invalid."""
    doc: str = ""

    @property
    def qualified_name(self) -> str:
        """The name with its dialect."""
        return f"{self.dialect}.{self.name}"


class DialectSpec(NamedTuple):
    """The declarations of a dialect. Each field holds the definition key of the same name."""

    name: str
    doc: str = ""
    depends: tuple[DialectSpec, ...] = ()
    enums: tuple[EnumSpec, ...] = ()
    attributes: tuple[ParametricSpec, ...] = ()
    types: tuple[ParametricSpec, ...] = ()
    interfaces: tuple[InterfaceSpec, ...] = ()
    materializer: Function | None = None
    """Takes a folded array and its type, adds a constant node, and returns its result."""
    properties: bool = False
    """Whether IR text has its ops' attrs in `<{...}>`, as it does for the dialects of MLIR."""
    location: Location = Location("<unknown>")

    def __repr__(self) -> str:
        return f"<DialectSpec {self.name} at {self.location}>"

    # The inherited tuple methods recurse through `depends`, in exponential time for diamonds.
    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, DialectSpec)
            and self.location == other.location
            and self.has_same_declarations(other)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.name, self.location))

    def has_same_declarations(self, other: DialectSpec) -> bool:
        """Return whether both dialects and their dependencies are equal, apart from locations.

        Args:
            other: The dialect to compare with.
        """

        def flatten_dependencies(root: DialectSpec) -> list[tuple[object, ...]]:
            return [
                (dialect._replace(depends=())[:-1], [d.name for d in dialect.depends])
                for dialect in root.iter_visible_dialects()
            ]

        return self is other or flatten_dependencies(self) == flatten_dependencies(other)

    @property
    def declarations(self) -> tuple[Declaration, ...]:
        """The declarations of all sections."""
        return sum(_get_sections(self), ())

    @property
    def attr_declarations(self) -> tuple[EnumSpec | ParametricSpec, ...]:
        """The enums and attributes, which share a namespace of mnemonics and can type an attr."""
        return (*self.enums, *self.attributes)

    @property
    def is_bare(self) -> bool:
        """Whether it has only a name and a doc."""
        return not (self.declarations or self.depends or self.materializer or self.properties)

    def iter_visible_dialects(self) -> Iterator[DialectSpec]:
        """Yield this dialect, then its transitive dependencies in breadth-first order."""
        visited_names = {self.name}
        queue = [self]
        for dialect in queue:
            yield dialect
            for dependency in dialect.depends:
                if dependency.name not in visited_names:
                    visited_names.add(dependency.name)
                    queue.append(dependency)

    def find(self, name: str) -> Any:
        """Look up a declaration in this dialect and its dependencies.

        Args:
            name: "Name" or "dialect.Name".

        Returns:
            The first declaration of that name, or None.
        """
        items = (item for dialect in self.iter_visible_dialects() for item in dialect.declarations)
        return next((item for item in items if name in (item.name, item.qualified_name)), None)

    def get_declaring_dialect(self, declaration: InterfaceSpec) -> DialectSpec:
        """Return the dialect that declares an interface.

        Args:
            declaration: An interface of this dialect or of a dependency.
        """
        return next(
            dialect
            for dialect in self.iter_visible_dialects()
            if dialect.name == declaration.dialect
        )


_get_sections = attrgetter(*DECLARATION_SECTIONS)

METHOD_TYPES = {
    "int": "int",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "tensor": "opreg.Tensor",
    "type": "opreg.TensorType",
    "value": "opreg.Value",
    "use": "opreg.Use",
    "node": "opreg.Node",
    "block": "opreg.Block",
    "any": "typing.Any",
    "None": "None",
}
"""The types of a method's signature, also inside lists and unions, with their annotations."""
