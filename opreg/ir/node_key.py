"""The cache key under which the verifier and the printer share work between nodes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from opreg.graph.nodes import Node
from opreg.graph.values import Value
from opreg.support.arguments import flatten_argument

_new_tuple = tuple.__new__  # Skips the Python-level constructor of a named tuple.


class NodeKey(NamedTuple):
    """Equal for nodes that differ only in which values they use and define."""

    node_class: type[Node]
    keywords_id: int
    """The id of `keyword_values`, which equal calls share. The cache must keep that alive."""
    group_sizes: tuple[int, ...] | None
    """The number of values of each port, if the op has an optional or dynamic port."""
    type_texts: tuple[str, ...]
    extra: Hashable
    """Whatever else the cached result depends on."""


def make_node_key(node: Node, values: Sequence[Value], extra: Hashable) -> NodeKey:
    """Create the key of a node whose operands and results are `values`."""
    group_sizes = None
    if node.has_variadic_ports:
        groups = node.operand_groups + node.result_groups
        group_sizes = tuple([len(flatten_argument(group)) for group in groups])
    type_texts = tuple([value.type.text for value in values])
    return _new_tuple(
        NodeKey, (type(node), id(node.keyword_values), group_sizes, type_texts, extra)
    )
