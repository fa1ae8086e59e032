"""Graph values, their uses, and the blocks that contain nodes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from opreg.model.ir_types import are_compatible
from opreg.model.tensor_type import Shape, TensorType
from opreg.model.traced_dims import to_traced_dtype, to_traced_shape
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr

if TYPE_CHECKING:
    from opreg.graph.nodes import Node


class Value:
    """A tensor or scalar in a graph: an argument of a block, or a result of a node.

    A value has no elements, so Python's operators and conversions raise `CallError` on it.

    Attributes:
        type: The type of the value.
        block: The block that defines the value.
        node: The node that produces the value, or None for a block argument.
        constant_value: The array of a constant that no op has updated in place, otherwise None.
    """

    __slots__ = ("block", "constant_value", "node", "recorded_users", "type")

    def __init__(self, type: TensorType, block: Block, node: Node | None = None) -> None:
        self.type = type
        self.block = block
        self.node: Any = node
        self.constant_value: Any = None
        # A superset of the current users: `uses` and `is_used` remove stale entries lazily.
        self.recorded_users: list[Node] = []

    @property
    def dtype(self) -> str | None:
        """The dtype of `type`. During the trace, comparing an open dtype raises `TypeError`."""
        dtype: str | None = self.type.dtype
        return to_traced_dtype(dtype) if self.block.root.is_being_traced else dtype

    @property
    def shape(self) -> Shape | None:
        """The shape of `type`. During the trace, an undecided comparison raises `TypeError`."""
        shape = self.type.shape
        return to_traced_shape(shape) if self.block.root.is_being_traced else shape

    @property
    def uses(self) -> list[Use]:
        """A new list of the operands that refer to this value."""
        uses = []
        for node in dict.fromkeys(self.recorded_users):
            for port, group in enumerate(node.operand_groups if node.block else ()):
                if group is self:
                    uses.append(Use(node, port, None))
                elif type(group) is tuple:
                    uses += [Use(node, port, i) for i, value in enumerate(group) if value is self]
        self.recorded_users = [use.node for use in uses]
        return uses

    @property
    def is_used(self) -> bool:
        """Whether any node has this value as an operand."""
        users = self.recorded_users
        while users and (users[-1].block is None or self not in users[-1].operands):
            users.pop()
        return bool(users)

    def invalidate_constant(self) -> None:
        """Clear `constant_value`, because an op may update the elements in place."""
        if self.constant_value is not None:
            self.constant_value = None
            self.block.invalidated_constant_count += 1

    def replace_with(self, other: Value) -> None:
        """Replace every use of this value by `other`, except in the node that produces `other`.

        Args:
            other: The replacement.

        Raises:
            CallError: `other` has an incompatible type, or is not visible to a user.
        """
        for use in self.uses:
            if use.node is not getattr(other, "node", None):
                use.set(other)

    def __repr__(self) -> str:
        return f"<Value {self.type}>"

    def _reject_conversion(self, *_: object, **__: object) -> NoReturn:
        raise CallError(f"{self} has no elements while it is traced; only ops can use it")

    __bool__ = __array__ = __float__ = __index__ = __iter__ = __len__ = _reject_conversion

    def _reject_operator(self, *_: object) -> NoReturn:
        raise CallError(f"{self} has no elements while it is traced; call an op on it instead")

    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = _reject_operator
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _reject_operator

    def __getitem__(self, key: object) -> Any:
        raise CallError(f"{self} cannot be indexed; in a forall, pass it in 'ins'")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Value):
            return self is other
        if isinstance(other, Number) or hasattr(other, "__array__"):  # False would be wrong.
            raise CallError(f"{self} cannot be compared while it is traced; use arith.cmpi or cmpf")
        return False

    __hash__ = object.__hash__


class Use(NamedTuple):
    """One operand of a node.

    Attributes:
        node: The node that has the operand.
        port: The index of the input port.
        position: The index within a dynamic input, or None for any other input.
    """

    node: Any
    port: int
    position: int | None

    @property
    def value(self) -> Value:
        """The value that the operand currently refers to."""
        group = self.node.operand_groups[self.port]
        value: Value = group if self.position is None else group[self.position]
        return value

    def set(self, value: Value) -> None:
        """Make the operand refer to `value`.

        Args:
            value: The new operand.

        Raises:
            CallError: `value` has an incompatible type, or is not visible to the node.
        """
        node, port, position = self
        name = f"{node.spec.name}: input {node.spec.inputs[port].name!r}"
        if not isinstance(value, Value) or not are_compatible(value.type, self.value.type):
            raise CallError(
                f"{name} is {self.value.type}, and cannot become {truncate_repr(value)}"
            )
        if not node.block.is_value_visible(value):
            raise CallError(f"{name} cannot become {value}, which is not in its scope")
        groups = list(node.operand_groups)
        if position is None:
            groups[port] = value
        else:
            groups[port] = (*groups[port][:position], value, *groups[port][position + 1 :])
        node.operand_groups = tuple(groups)
        value.recorded_users.append(node)
        node.block.record_edit()


class Block:
    """An ordered list of nodes, with arguments. Each region of a node is one block.

    Args:
        types: The type of each argument.
        enclosing: The block whose values are visible here, until a node takes this as a region.

    Attributes:
        arguments: One value for each of `types`.
        node: The node that has this block as a region, or None.
        edit_count: The number of edits to this block and to the blocks nested in it.
    """

    __slots__ = (
        "_enclosing",
        "arguments",
        "captured_constants",
        "edit_count",
        "gradient_sources",
        "invalidated_constant_count",
        "is_being_traced",
        "next_link",
        "node",
        "previous_link",
    )

    def __init__(self, types: Iterable[TensorType] = (), enclosing: Block | None = None) -> None:
        self.arguments = tuple([Value(argument_type, self) for argument_type in types])
        self.node: Any = None
        self.edit_count = 0
        # The constant for each array that a trace copied, keyed by the array's id and type.
        self.captured_constants: dict[Hashable, Value] = {}
        self.invalidated_constant_count = 0
        # Set only on a root block: whether `opreg.trace` is building it, and the tensors, by id,
        # that require a gradient and were copied into it as constants.
        self.is_being_traced = False
        self.gradient_sources: dict[int, object] = {}
        self._enclosing = enclosing
        # The nodes form a circular doubly linked list with the block as its sentinel.
        self.next_link: Any = self
        self.previous_link: Any = self

    @property
    def nodes(self) -> list[Any]:
        """A new list of the nodes, so the block may be edited while the list is iterated."""
        nodes, node = [], self.next_link
        while node is not self:
            nodes.append(node)
            node = node.next_link
        return nodes

    @property
    def terminator(self) -> Any:
        """The last node if its op is a terminator, otherwise None."""
        last = self.previous_link
        return last if last is not self and "terminator" in last.spec.traits else None

    @property
    def enclosing(self) -> Block | None:
        """The block that contains this block's node, or None for an outermost block."""
        enclosing: Block | None = self.node.block if self.node is not None else self._enclosing
        return enclosing

    @property
    def root(self) -> Block:
        """The outermost block that encloses this one, or this one if none does."""
        block = self
        while (enclosing := block.enclosing) is not None:
            block = enclosing
        return block

    def walk(self) -> Iterator[Any]:
        """Iterate over the nodes in pre-order, including those in regions.

        The block may be edited during the iteration.

        Yields:
            Each node that has not been erased by the time it is reached.
        """
        for node in self.nodes:
            if node.block is not None:
                yield node
                for region in node.regions if node.spec.regions and node.block else ():
                    yield from region.walk()

    def is_value_visible(self, value: Value) -> bool:
        """Return whether this block or an enclosing one, up to an isolated op, defines `value`."""
        block: Block | None = self
        while block is not None and block is not value.block:
            is_isolated = block.node is not None and "isolated" in block.node.spec.traits
            block = None if is_isolated else block.enclosing
        return block is not None and (value.node is None or value.node.block is not None)

    def append(self, node: Node) -> None:
        """Move a node to the end of this block.

        Args:
            node: A node of any block.

        Raises:
            CallError: `node` is erased, or this block is nested in one of its regions.
        """
        node.move_into(self, self)

    def iter_ancestors(self) -> Iterator[Block]:
        """Yield this block, then each enclosing block from the innermost to the outermost."""
        block: Block | None = self
        while block is not None:
            yield block
            block = block.enclosing

    def discard_nodes(self) -> None:
        """Unlink all nodes, recursively, so that they no longer count as users of any value."""
        for node in self.nodes:
            for region in node.regions:
                region.discard_nodes()
            node.unlink_from_block()

    def record_edit(self) -> None:
        """Increment `edit_count` here and in each enclosing block."""
        for block in self.iter_ancestors():
            block.edit_count += 1

    def __repr__(self) -> str:
        return f"<Block({', '.join(str(value.type) for value in self.arguments)})>"
