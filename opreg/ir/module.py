"""Modules: functions, and the other symbols that they use, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from opreg.graph.builder import Builder, copy_block
from opreg.graph.builtin_ops import (
    FUNCTION_INTERFACE,
    FUNCTION_OP,
    RETURN_OP,
    load_node_class,
    wrap_in_module,
)
from opreg.graph.interfaces import find_method
from opreg.graph.nodes import Node
from opreg.graph.values import Block
from opreg.ir import drawing
from opreg.ir.graph import Graph
from opreg.ir.text.attribute_parser import parse_attribute_text
from opreg.ir.text.attribute_printer import format_attribute
from opreg.ir.text.op_names import OpNamer, PickleOpNamer
from opreg.ir.text.parser import parse_module
from opreg.ir.text.printer import format_module
from opreg.ir.verifier import iter_symbol_uses, verify_block
from opreg.model.dims import Dim
from opreg.model.ir_types import FunctionType, Symbol, Verbatim, erase_symbolic_dims
from opreg.model.tensor_type import TensorType
from opreg.runtime.operator import Op, Operator, make_symbol
from opreg.runtime.registry import AnyOperator, get
from opreg.support.errors import CallError
from opreg.support.gc_tuning import raise_gc_threshold
from opreg.support.messages import format_unknown_name, truncate_repr

# MLIR's types have neither symbolic dims nor values, so these entries of `arg_attrs` hold them.
_DIMS_ATTRIBUTE = "opreg.dims"
_VALUES_ATTRIBUTE = "opreg.values"


class Module:
    """A set of functions and other symbols.

    Iterating gives the names of the functions, and `module[name]` gives one as a graph. The
    constructor copies graphs into a new module, with every symbol that they use.

    Args:
        main: The graph of the function "main".
        **functions: The graphs of further functions, by name.

    Attributes:
        node: The `builtin.module` node.
        block: Its region, which holds the symbol definitions.

    Raises:
        CallError: An argument is not a graph, or two different symbols have the same name.
    """

    def __init__(self, main: Graph | None = None, /, **functions: Graph) -> None:
        functions = functions if main is None else {"main": main, **functions}
        block = Block()
        self._attach_node(wrap_in_module(block))
        _define_symbols(block, [function(graph, name) for name, graph in functions.items()])
        for node in block.nodes[: len(functions)]:  # Print the symbols that they use first.
            block.append(node)
        verify_block(self.node.block, trust_types=True)
        self._verified_edit_count = block.edit_count

    @classmethod
    def from_node(cls, node: Node) -> Self:
        """Wrap a module node without copying it.

        Args:
            node: A verified `builtin.module` node.

        Returns:
            The module.
        """
        module = object.__new__(cls)
        module._attach_node(node)
        return module

    def _attach_node(self, node: Node) -> None:
        self.node = node
        self.block: Block = node.regions[0]
        self._graphs: dict[str, Graph] = {}
        self._verified_edit_count = self.block.edit_count

    def verify(self) -> None:
        """Verify the module, unless it is unchanged since it was last verified.

        Raises:
            DefinitionError: An edit has made the module invalid.
        """
        if self._verified_edit_count != (edit_count := self.block.edit_count):
            verify_block(self.node.block)
            self._verified_edit_count = edit_count

    @property
    def symbols(self) -> dict[str, Symbol]:
        """Every symbol that the module defines, by name."""
        nodes = [node for node in self.block.nodes if "symbol" in node.spec.traits]
        return {
            node.attrs["sym_name"]: make_symbol(node.spec, node.keyword_values) for node in nodes
        }

    def _find_function_nodes(self) -> dict[str, Node]:
        nodes = [node for node in self.block.nodes if FUNCTION_INTERFACE in node.spec.interfaces]
        return {node.attrs["sym_name"]: node for node in nodes}

    def __iter__(self) -> Iterator[str]:
        return iter(self._find_function_nodes())

    def __getitem__(self, name: str) -> Graph:
        graph = self._graphs.get(name)
        if graph is None or graph.block.node.block is not self.block:
            nodes = self._find_function_nodes()
            if name not in nodes:
                raise CallError(format_unknown_name("function", name, nodes))
            graph = self._graphs[name] = _make_function_graph(nodes[name])
        return graph

    def __str__(self) -> str:
        self.verify()
        return format_module(self.node, OpNamer())

    def __repr__(self) -> str:
        return f"<Module of {', '.join(f'@{name}' for name in self.symbols) or 'nothing'}>"

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as text, because pickle would recurse along the nodes, plus the ops it names."""
        self.verify()
        namer = PickleOpNamer()
        text = format_module(self.node, namer)
        return _parse_and_verify, (text, "<text>", namer.user_operators)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return drawing.make_mime_bundle(self.block)


def parse(text: str, file: str = "<text>", *, ops: Iterable[Op[..., Any]] = ()) -> Module:
    """Parse and verify MLIR's generic form.

    Args:
        text: A module, or top-level ops to put in a new module.
        file: The file name for error messages.
        ops: Op functions that take precedence over the installed and loaded ops of their names.

    Returns:
        The module.

    Raises:
        CallError: `text` is not a str, or an item of `ops` is not an op function.
        DefinitionError: The text is malformed or invalid. Each problem has its line and column.
    """
    if not isinstance(text, str):
        raise CallError(
            f"parse: text must be a str, got {type(text).__name__} {truncate_repr(text)}"
        )
    operators = {}
    for op in ops if isinstance(ops, Iterable) else [None]:
        if not isinstance(operator := getattr(op, "operator", None), Operator):
            raise CallError(f"parse: ops must be a list of op functions, got {truncate_repr(ops)}")
        operators[operator.spec.qualified_name] = operator
    return _parse_and_verify(text.removeprefix("\ufeff"), file, operators)


def _parse_and_verify(text: str, file: str, operators: Mapping[str, AnyOperator]) -> Module:
    with raise_gc_threshold():
        node = parse_module(text, file, operators)
        verify_block(node.block)
    return Module.from_node(node)


def function(graph: Graph, name: str) -> Symbol:
    """Copy a graph into a function that `func.call` can call.

    Args:
        graph: The body.
        name: The function's name.

    Returns:
        The function's symbol.

    Raises:
        CallError: `graph` is not a graph.
        DefinitionError: An edit has made the graph invalid.
    """
    if not isinstance(graph, Graph):
        raise CallError(f"{name!r} must be a graph from opreg.trace, got {truncate_repr(graph)}")
    graph.verify()
    body = copy_block(graph.block, None, {})
    outputs = tuple(body.terminator.operands)
    body.terminator.erase()
    Builder(body).add_node(load_node_class(RETURN_OP), (outputs,))
    argument_attrs = tuple(map(_make_argument_attrs, graph.input_types))
    symbol: Symbol = load_node_class(FUNCTION_OP).bound_operator.call(
        sym_name=name,
        function_type=FunctionType(
            [erase_symbolic_dims(value.type) for value in body.arguments],
            [erase_symbolic_dims(value.type) for value in outputs],
        ),
        arg_attrs=Verbatim(format_attribute(argument_attrs)) if any(argument_attrs) else None,
        body=body,
    )
    return symbol


def _make_argument_attrs(input_type: TensorType) -> dict[str, object]:
    attrs: dict[str, object] = {}
    if input_type.values is not None:
        attrs[_VALUES_ATTRIBUTE] = input_type.values
    shape = input_type.shape or ()
    if any(isinstance(dim, Dim) for dim in shape):
        attrs[_DIMS_ATTRIBUTE] = tuple("?" if dim is None else str(dim) for dim in shape)
    return attrs


def get_input_types(function: Symbol) -> list[TensorType]:
    """Return a function's input types, with the symbolic dims and values in its `arg_attrs`."""
    return _read_input_types(function.body, function.attrs.get("arg_attrs"), str(function))


def _read_input_types(body: Block, arg_attrs: Verbatim | None, location: str) -> list[TensorType]:
    types = [value.type for value in body.arguments]
    if arg_attrs is None or "opreg." not in arg_attrs.text:
        return types
    all_attrs = parse_attribute_text(arg_attrs.text, "arg_attrs")
    try:
        return [_refine_input_type(*pair) for pair in zip(types, all_attrs, strict=True)]
    except (AttributeError, CallError, TypeError, ValueError) as error:
        raise CallError(f"{location}: arg_attrs do not fit the arguments: {error}") from None


def _refine_input_type(declared: TensorType, attrs: Mapping[str, Any]) -> TensorType:
    if _DIMS_ATTRIBUTE not in attrs and _VALUES_ATTRIBUTE not in attrs:
        return declared
    shape, values = attrs.get(_DIMS_ATTRIBUTE, declared.shape), attrs.get(_VALUES_ATTRIBUTE)
    refined = TensorType(declared.dtype, shape, declared.format, values=values)
    refined = refined.with_explicit_sign(declared.is_explicitly_signed)
    if erase_symbolic_dims(refined) != erase_symbolic_dims(declared):
        raise ValueError(f"{refined} is not {declared}")
    return refined


def _make_function_graph(node: Node) -> Graph:
    get_body = find_method(node, FUNCTION_INTERFACE, "get_body")
    assert get_body is not None
    body: Block = get_body(node)
    types = _read_input_types(body, getattr(node.attrs, "arg_attrs", None), str(node.location))
    output_count = len(body.terminator.operands)
    return Graph(body, 0 if output_count == 1 else tuple(range(output_count)) or None, types)


def _define_symbols(block: Block, symbols: Iterable[Symbol]) -> None:
    """Copy the definitions of `symbols`, and of all symbols that they use, into `block`."""
    builder, worklist = Builder(block), list(symbols)
    originals: dict[str, Symbol] = {}
    copies: dict[str, Symbol] = {}
    for symbol in worklist:
        if originals.setdefault(symbol.name, symbol) != symbol:
            raise CallError(f"two different symbols are called {symbol}; rename one")
        if symbol.name not in copies:
            keyword_values = builder.copy_regions(list(symbol.attrs.values()), {})
            definition = builder.add_node(get(symbol.op).operator.node_class, (), keyword_values)
            copies[symbol.name] = make_symbol(definition.spec, keyword_values)
            nodes = [definition, *(node for body in definition.regions for node in body.walk())]
            worklist += [
                used for node in nodes if not node.is_plain_op for used in iter_symbol_uses(node)
            ]
    _rebind_symbols(block, copies)


def _rebind_symbols(block: Block, symbols: Mapping[str, Symbol]) -> None:
    """Replace each symbol reference in `block` by the symbol of that name in `symbols`."""

    def rebind_value(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(rebind_value, value))
        return symbols[value.name] if isinstance(value, Symbol) else value

    for node in block.walk():
        if not node.is_plain_op and any(
            symbols[used.name] != used for used in iter_symbol_uses(node)
        ):
            node.keyword_values = rebind_value(node.keyword_values)
