"""The base of the op classes, whose instances are the nodes of a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

from opreg.graph.scope import current_scope
from opreg.graph.values import Block, Use, Value
from opreg.model.ir_types import Verbatim
from opreg.model.names import make_unique_names, to_python_name
from opreg.model.signature import Signature
from opreg.model.spec import OpSpec
from opreg.support.arguments import flatten_arguments
from opreg.support.errors import CallError, Location
from opreg.support.messages import format_unknown_name, truncate_repr

type Notes = Mapping[str, Verbatim | None]
"""The attributes in IR text that an op does not declare. None stands for a unit attribute."""


class TextAnnotations(NamedTuple):
    """The data in a node's IR text besides its attr values. Nodes with equal text share it."""

    notes: Notes
    attr_spellings: Mapping[str, str]
    """The text of each attr with a type such as `si64`, whose signedness the value lacks."""


NO_ANNOTATIONS = TextAnnotations(MappingProxyType({}), MappingProxyType({}))


class TextSource(NamedTuple):
    """The location and annotations of a node that was parsed from IR text."""

    location: Location | None
    annotations: TextAnnotations


_NO_SOURCE = TextSource(None, NO_ANNOTATIONS)


class NamedItems:
    """A node's inputs, outputs or attrs, accessible by attribute, name or index."""

    def __init__(self, names: Sequence[str], items: Sequence[object]) -> None:
        self.__items = dict(zip(names, items, strict=True))

    def __getattr__(self, name: str) -> Any:
        items = vars(self).get("_NamedItems__items", {})
        for declared_name, item in items.items():
            if name in (declared_name, to_python_name(declared_name)):
                return item
        raise AttributeError(format_unknown_name("name", name, items))

    def __getitem__(self, key: int | str) -> Any:
        return self.__items[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__items.values())

    def __len__(self) -> int:
        return len(self.__items)

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={item!r}' for name, item in self.__items.items())})"


class Node:
    """One call of an op in a graph. Creating a node adds it to the graph that is being traced.

    Each op has a subclass, with a property for each of its ports and attrs.

    Attributes:
        spec: The definition of the op.
        bound_operator: The op's `Operator`.
        block: The block that contains the node, or None once it is erased.
        operand_groups: For each input port: a value, a tuple of values if the port is dynamic, or
            None if it is optional and absent. Edit operands through `Use.set`.
        result_groups: The same for each output port.
        keyword_values: The value of each keyword of the op's signature: attrs, then regions, then
            the keywords that select output types. Nodes with equal keywords may share the tuple.
    """

    # Ports and attrs share this namespace, and one that collides with a member gets a trailing
    # underscore. So a new member needs a name of several words that no port would have.
    __slots__ = (
        "block",
        "keyword_values",
        "next_link",
        "operand_groups",
        "previous_link",
        "result_groups",
        "text_source",
    )

    spec: ClassVar[OpSpec]
    bound_operator: ClassVar[Any]
    # Derived from `spec` once per class, because passes read them for every node.
    ref_input_indices: ClassVar[tuple[int, ...]]
    is_plain_op: ClassVar[bool]
    needs_finalization: ClassVar[bool]
    has_variadic_ports: ClassVar[bool]
    reads_input_values: ClassVar[bool]

    block: Any
    operand_groups: tuple[Any, ...]
    result_groups: tuple[Any, ...]
    keyword_values: tuple[Any, ...]
    next_link: Node | Block
    previous_link: Node | Block
    text_source: TextSource  # Unset on a traced node; read it through `location` and `notes`.

    def __init_subclass__(cls, operator: Any) -> None:
        spec: OpSpec = operator.spec
        cls.bound_operator, cls.spec, operator.node_class = operator, spec, cls
        cls.ref_input_indices = tuple(spec.refs.values())
        cls.is_plain_op = spec.is_plain
        cls.needs_finalization = needs_finalization(spec)
        cls.has_variadic_ports = any(port.kind != "required" for port in spec.inputs + spec.outputs)
        cls.reads_input_values = any(port.values for port in spec.inputs)
        slots = ("operand_groups", "keyword_values", "result_groups")
        for slot, names in zip(slots, get_member_names(spec, operator.signature), strict=True):
            for index, name in enumerate(names):
                setattr(cls, name, _make_member_property(slot, index))

    @classmethod
    def build_from_arguments(cls, *arguments: object) -> Self:
        """Check a call, and add its node to the graph that is being traced.

        Args:
            *arguments: One for each input, then one for each keyword of the op's signature.

        Returns:
            The new node.

        Raises:
            CallError: No graph is being traced, or the call violates the op's contract.
        """
        scope = current_scope()
        if scope.recording is None:
            raise CallError(
                f"{cls.spec.name}: an op class makes a node inside opreg.trace; "
                f"to run the op, call {cls.bound_operator.name}"
            )
        node: Self = cls.bound_operator.functions["build"](scope, *arguments)
        return node

    _build = build_from_arguments  # The name that generated modules call, part of their format.

    @property
    def inputs(self) -> NamedItems:
        """The operands, by input port."""
        return NamedItems([port.name for port in self.spec.inputs], self.operand_groups)

    @property
    def outputs(self) -> NamedItems:
        """The results, by output port."""
        return NamedItems([port.name for port in self.spec.outputs], self.result_groups)

    @property
    def attrs(self) -> NamedItems:
        """The attr values."""
        names = [attr.name for attr in self.spec.attrs]
        return NamedItems(names, self.keyword_values[: len(names)])

    @property
    def operands(self) -> list[Value]:
        """The values of all inputs, in one flat list."""
        if self.has_variadic_ports:
            return flatten_arguments(self.operand_groups)
        return list(self.operand_groups)

    @property
    def results(self) -> list[Value]:
        """The values of all outputs, in one flat list."""
        if self.has_variadic_ports:
            return flatten_arguments(self.result_groups)
        return list(self.result_groups)

    @property
    def regions(self) -> list[Block]:
        """The block of each region, in one flat list."""
        if not self.spec.regions:
            return []
        return [
            region for region in flatten_arguments(self.region_groups) if isinstance(region, Block)
        ]

    @property
    def region_groups(self) -> tuple[object, ...]:
        """For each declared region: a block or a Python function, a tuple of them, or None."""
        return self.keyword_values[len(self.spec.attrs) :][: len(self.spec.regions)]

    @property
    def parent(self) -> Any:
        """The node whose region contains this node, or None."""
        return self.block and self.block.node

    @property
    def location(self) -> Location | None:
        """The location of the node in IR text, or None if it was not parsed."""
        return getattr(self, "text_source", _NO_SOURCE).location

    @property
    def notes(self) -> Notes:
        """The attributes in IR text that the op does not declare."""
        return self.text_annotations.notes

    @property
    def text_annotations(self) -> TextAnnotations:
        """The `notes`, and the attrs that are printed as they were read."""
        return getattr(self, "text_source", _NO_SOURCE).annotations

    def copy_source_from(self, original: Node) -> None:
        """Give this node the `location` and `notes` of `original`."""
        if hasattr(original, "text_source"):
            self.text_source = original.text_source

    def uses(self, input: str) -> list[Use]:
        """Return the operands of one input port.

        Args:
            input: The name of the port.

        Returns:
            One `Use` for each of the port's values.

        Raises:
            CallError: The op has no such input.
        """
        names = [port.name for port in self.spec.inputs]
        if input not in names:
            raise CallError(f"{self.spec.name}: {format_unknown_name('input', input, names)}")
        port = names.index(input)
        if type(group := self.operand_groups[port]) is tuple:
            return [Use(self, port, position) for position in range(len(group))]
        return [] if group is None else [Use(self, port, None)]

    def erase(self) -> None:
        """Remove the node from its block.

        Raises:
            CallError: A result of the node is still used.
        """
        for result in self.results:
            if result.is_used:
                user = result.uses[0].node.spec.name
                raise CallError(f"{self.spec.name} cannot be erased, as {user} uses its result")
        for region in self.regions:
            region.discard_nodes()
        self.unlink_from_block()

    def move_before(self, other: Node) -> None:
        """Move the node to just before another.

        Args:
            other: A node of any block.

        Raises:
            CallError: Either node is erased, or `other` is nested in a region of this node.
        """
        if not isinstance(other, Node) or other.block is None:
            raise CallError(f"{self.spec.name} cannot be moved before {truncate_repr(other)}")
        if other is not self:
            self.move_into(other.block, other)

    def move_into(self, block: Block, successor: Node | Block) -> None:
        """Move the node before `successor` in `block`, or to its end if that is `block` itself."""
        if self.block is None:
            raise CallError(f"cannot move {self.spec.name}: the node is erased")
        if any(ancestor.node is self for ancestor in block.iter_ancestors()):
            raise CallError(f"cannot move {self.spec.name} into its own region")
        self.unlink_from_block()
        predecessor = successor.previous_link
        self.block, self.previous_link, self.next_link = block, predecessor, successor
        predecessor.next_link = successor.previous_link = self
        for result in self.results:
            result.block = block
        block.record_edit()

    def unlink_from_block(self) -> None:
        """Remove the node from its block without checking that its results are unused."""
        if self.block is not None:
            self.previous_link.next_link = self.next_link
            self.next_link.previous_link = self.previous_link
            self.block.record_edit()
            self.block = None
            del self.next_link, self.previous_link

    def __repr__(self) -> str:
        return f"<{self.spec.qualified_name}{self.inputs} {self.attrs} -> {self.outputs}>"


def needs_finalization(spec: OpSpec) -> bool:
    """Return whether a new node of the op must be passed to `finalize_node`."""
    return bool(spec.refs or spec.regions or spec.effect == "stateful" or "constant" in spec.traits)


def _make_member_property(slot: str, index: int) -> property:
    return property(lambda node: getattr(node, slot)[index])


_NODE_MEMBER_NAMES = frozenset([*vars(Node), *Node.__annotations__])


def get_member_names(spec: OpSpec, signature: Signature) -> tuple[list[str], list[str], list[str]]:
    """Return the node's attribute names for the inputs, the keywords and the outputs."""
    outputs = [to_python_name(port.name) for port in spec.outputs]
    names = make_unique_names(
        [*signature.inputs, *signature.keywords, *outputs], _NODE_MEMBER_NAMES
    )
    first_keyword, first_output = len(signature.inputs), len(names) - len(outputs)
    return names[:first_keyword], names[first_keyword:first_output], names[first_output:]
