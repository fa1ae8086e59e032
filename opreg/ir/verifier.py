"""Verifies the structure of a block, and each node's types by inferring them again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from opreg.graph.builtin_ops import MLIR_DIALECTS
from opreg.graph.interfaces import NodeVerifier, load_verifiers
from opreg.graph.node_types import infer_node_types
from opreg.graph.nodes import Node
from opreg.graph.values import Block, Value
from opreg.ir.node_key import NodeKey, make_node_key
from opreg.model.attrs import iter_leaves
from opreg.model.ir_types import Symbol, are_compatible, erase_symbolic_dims
from opreg.model.limits import MAX_NESTING
from opreg.model.spec import Port
from opreg.model.tensor_type import TensorType
from opreg.runtime.inputs import get_input_types
from opreg.runtime.registry import AnyOperator, is_installed
from opreg.support.arguments import flatten_argument
from opreg.support.errors import CallError, DefinitionError, Location, Problem
from opreg.support.messages import format_count, format_unknown_name, join_words

type _SymbolTable = Mapping[str, Node]

_MAX_DIAGNOSTICS = 100


class _VerifiedKeywords(NamedTuple):
    """The keyword values of a node whose types are correct."""

    normalized: tuple[object, ...]
    original: tuple[object, ...]
    """Kept alive, because its id is part of the cache key."""


def verify_block(block: Block, *, trust_types: bool = False) -> None:
    """Raise a DefinitionError that lists every violation.

    With `trust_types`, the types come from tracing and are not inferred again.
    """
    verifier = _Verifier(trust_types)
    verifier.verify_block(block, set(), None, 0)
    if verifier.diagnostics:
        raise DefinitionError(*sorted(verifier.diagnostics, key=lambda item: item.location))


def iter_symbol_uses(node: Node) -> Iterator[Symbol]:
    """Yield each symbol that the node's attrs refer to."""
    for attr, value in zip(node.spec.attrs, node.keyword_values, strict=False):
        if "symbol" in attr.type:
            yield from (
                leaf for leaf in iter_leaves(flatten_argument(value)) if isinstance(leaf, Symbol)
            )


@lru_cache(maxsize=4096)
def _has_structural_rules(operator: AnyOperator) -> bool:
    spec = operator.spec
    has_placement_rules = spec.parents or {"terminator", "symbol"}.intersection(spec.traits)
    return bool(
        has_placement_rules or spec.regions or any("symbol" in attr.type for attr in spec.attrs)
    )


@lru_cache(maxsize=4096)
def _get_verifiers(operator: AnyOperator) -> list[NodeVerifier]:
    return load_verifiers(operator.spec)


@lru_cache(maxsize=4096)
def _forbids_refined_results(operator: AnyOperator) -> bool:
    """Return whether a result dim must be dynamic if the inferred one is.

    MLIR's verifiers demand that of the ops that opreg ships. Any other op may declare more than
    its rules infer, which is then checked when the node runs.
    """
    return operator.spec.dialect in MLIR_DIALECTS and is_installed(operator)


class _Verifier:
    def __init__(self, trust_types: bool) -> None:
        self.diagnostics: list[Problem] = []
        self._trust_types = trust_types
        self._type_cache: dict[NodeKey, _VerifiedKeywords] = {}

    def _report_error(self, node: Node, message: str) -> None:
        if len(self.diagnostics) < _MAX_DIAGNOSTICS:
            location = node.location or Location("<graph>")
            self.diagnostics.append(Problem(location, message, node.spec.qualified_name))

    def verify_block(
        self, block: Block, visible: set[Value], symbols: _SymbolTable | None, depth: int
    ) -> None:
        """Verify a block in which the values `visible` from enclosing blocks may be used."""
        nodes, owner, diagnostics = block.nodes, block.node, self.diagnostics
        if owner is not None:
            if "symbol_table" in owner.spec.traits:
                symbols = self._build_symbol_table(nodes)
            if block.terminator is None and "no_terminator" not in owner.spec.traits:
                self._report_error(owner, "its region must end with a terminator")
        local_values = list(block.arguments)
        visible.update(local_values)
        for node in nodes:
            error_count = len(diagnostics)
            operands, results = node.operand_groups, node.result_groups
            if node.has_variadic_ports:
                operands, results = tuple(node.operands), tuple(node.results)
            if not visible.issuperset(operands):
                self._report_error(
                    node,
                    "an operand is not defined before this use, or "
                    "is defined outside an isolated region",
                )
            if _has_structural_rules(node.bound_operator):
                self._verify_placement(node)
                if symbols is not None:
                    self._verify_symbol_uses(node, symbols)
                self._verify_regions(node, visible, symbols, depth)
            if len(diagnostics) == error_count and not self._trust_types:
                self._verify_types(node, operands, results)
            if len(diagnostics) == error_count and (node.spec.verify or node.spec.interfaces):
                self._run_op_verifiers(node)
            visible.update(results)
            local_values += results
        visible.difference_update(local_values)

    def _verify_regions(
        self, node: Node, visible: set[Value], symbols: _SymbolTable | None, depth: int
    ) -> None:
        if node.regions and depth >= MAX_NESTING:
            self._report_error(node, f"regions are nested more than {MAX_NESTING} deep")
            return
        is_isolated = "isolated" in node.spec.traits
        for region in node.regions:
            self.verify_block(region, set() if is_isolated else visible, symbols, depth + 1)

    def _build_symbol_table(self, nodes: list[Node]) -> _SymbolTable:
        table: dict[str, Node] = {}
        for node in nodes:
            if "symbol" in node.spec.traits:
                name = node.attrs["sym_name"]
                if isinstance(name, str) and table.setdefault(name, node) is not node:
                    self._report_error(node, f"the symbol @{name} is defined twice")
        return table

    def _verify_placement(self, node: Node) -> None:
        spec, parent = node.spec, node.parent
        if "terminator" in spec.traits and node is not node.block.terminator:
            self._report_error(node, "a terminator must be the last op of its block")
        parent_names = (parent.spec.qualified_name, *parent.spec.interfaces) if parent else ()
        if spec.parents and set(spec.parents).isdisjoint(parent_names):
            actual = parent_names[0] if parent_names else "a graph"
            self._report_error(node, f"its parent must be {join_words(spec.parents)}, not {actual}")
        if "symbol" in spec.traits and not (parent and "symbol_table" in parent.spec.traits):
            self._report_error(node, "a symbol must be defined directly in a module")

    def _verify_symbol_uses(self, node: Node, symbols: _SymbolTable) -> None:
        for symbol in iter_symbol_uses(node):
            if symbol.name not in symbols:
                candidates = [f"@{name}" for name in symbols]
                self._report_error(node, format_unknown_name("symbol", str(symbol), candidates))
            elif not symbol.op:
                self._report_error(node, f"the definition of {symbol} is not valid")

    def _verify_types(
        self, node: Node, operands: tuple[Value, ...], results: tuple[Value, ...]
    ) -> None:
        """Infer the result types again, and normalize the keyword values that the parser gave."""
        constant_ids = None
        if node.reads_input_values:
            constant_ids = tuple([id(value.constant_value) for value in operands])
        key = make_node_key(node, operands + results, constant_ids)
        if (cached := self._type_cache.get(key)) is not None:
            node.keyword_values = cached.normalized
            return
        checker, original = node.bound_operator.get_checker(None), node.keyword_values
        try:
            input_types = get_input_types(checker, node.operand_groups)
            normalized, inferred = infer_node_types(checker, input_types, original)
            for port, types, group in zip(
                node.spec.outputs, inferred, node.result_groups, strict=True
            ):
                _check_result_types(node, port, flatten_argument(types), flatten_argument(group))
        except CallError as error:
            self._report_error(node, str(error).removeprefix(f"{checker.title}: "))
            return
        node.keyword_values = tuple(normalized)
        if not node.spec.regions:
            self._type_cache[key] = _VerifiedKeywords(node.keyword_values, original)

    def _run_op_verifiers(self, node: Node) -> None:
        """Run the op's verifiers. An error's second argument may be the offending node."""
        verifiers = _get_verifiers(node.bound_operator)
        try:
            for verify in verifiers:
                verify(node)
        except (CallError, ValueError) as error:
            message, *details = error.args or ("its verifier rejected it",)
            subject = details[0] if details and isinstance(details[0], Node) else node
            self._report_error(subject, str(message))
        except Exception as error:
            self._report_error(node, f"its verifier raised {type(error).__name__}: {error}")


def _check_result_types(
    node: Node, port: Port, inferred_types: Sequence[TensorType], results: Sequence[Value]
) -> None:
    if len(inferred_types) != len(results):
        expected = format_count(len(inferred_types), "value")
        raise CallError(f"output {port.name!r} has {expected}, got {len(results)}")
    for inferred, result in zip(inferred_types, results, strict=True):
        declared = result.type
        if inferred.text != declared.text and not _allows_declared_type(
            node, port, inferred, declared
        ):
            raise CallError(
                f"output {port.name!r} must be {inferred}, but is declared as {declared}"
            )


def _allows_declared_type(
    node: Node, port: Port, inferred: TensorType, declared: TensorType
) -> bool:
    if "elementwise" in node.spec.traits:
        expected = erase_symbolic_dims(inferred).with_explicit_sign(False)
        return expected == erase_symbolic_dims(declared).with_explicit_sign(False)
    if not are_compatible(inferred, declared):
        return False
    if not port.shape or port.declared or not _forbids_refined_results(node.bound_operator):
        return True
    dim_pairs = zip(inferred.shape or (), declared.shape or (), strict=False)
    return all(type(dim) is int or type(declared_dim) is not int for dim, declared_dim in dim_pairs)
