"""Enumerates the dtype combinations that an op's rows, type variables and rules allow."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import combinations, product
from typing import NamedTuple

from opreg.infer.rules.nodes import Expression, Variable, iter_subexpressions
from opreg.infer.rules.operators import RULE_FAILURES
from opreg.infer.rules.parser import RuleParser
from opreg.infer.rules.python_emitter import PythonEmitter
from opreg.infer.rules.scope import Scope
from opreg.infer.selection import Selector
from opreg.model.attrs import Attr
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import promote_all_dtypes
from opreg.model.formats import ND
from opreg.model.limits import MAX_LIST_LENGTH
from opreg.model.signature import build_signature
from opreg.model.spec import Cell, OpSpec, Port, Row, Target
from opreg.model.syntax import parse_expression

_MAX_CANDIDATES = 16 * MAX_LIST_LENGTH
_MAX_ATTR_COMBINATIONS = 64
_TENSOR_COUNT_SAMPLES = (1, 2, 3, 4)  # A row gives all tensors of a dynamic input one dtype.
_INPUT_ROLES = ("shape", "dtype", "format", "values")
_LIMIT_MESSAGE = f"its dtypes have more than {MAX_LIST_LENGTH:,} combinations"

type _Combination = dict[str, str]
"""A dtype for each port, by its name."""

type _FrozenCombination = tuple[tuple[str, str], ...]

type _RuleEvaluator = Callable[[_Combination, Collection[str]], set[object]]
"""Maps a combination and the absent inputs to the results that a rule can have."""


class Table(NamedTuple):
    """The dtypes and formats that an op allows on one target."""

    rows: list[Row]
    """Each has a cell for every coupled port. A cell without a format allows all of `formats`."""
    dtypes: dict[str, tuple[str, ...]]
    """The dtypes of each port, regardless of the other ports."""
    formats: dict[str, tuple[str, ...]]
    has_coupled_ports: bool
    format_sources: dict[str, str]
    """For each output that keeps the format of an input where it can, that input."""

    def iter_expanded_rows(self) -> Iterator[Row]:
        """Yield the rows with a format in every cell."""
        for row in self.rows:
            ports = {cell.port for cell in row}
            derived = {
                cell.port
                for cell in row
                if not cell.format and self.format_sources.get(cell.port) in ports
            }
            options = {
                cell.port: [cell.format] if cell.format else self.formats[cell.port]
                for cell in row
                if cell.port not in derived
            }
            for choice in product(*options.values()):
                formats = dict(zip(options, choice, strict=True))
                for port in derived:
                    allowed, source_format = self.formats[port], formats[self.format_sources[port]]
                    formats[port] = source_format if source_format in allowed else allowed[0]
                yield tuple([cell._replace(format=formats[cell.port]) for cell in row])


def get_ports_by_name(spec: OpSpec) -> dict[str, Port]:
    """Return the ports by name. A ref appears once, as its input."""
    inputs = {port.name: port for port in spec.inputs}
    return inputs | {port.name: port for port in spec.outputs if port.name not in inputs}


def build_dtype_table(
    spec: OpSpec, target: Target | None = None, extra_ports: Collection[str] = ()
) -> Table:
    """Enumerate the combinations. Raise ValueError if there are more than MAX_LIST_LENGTH.

    The rows include `extra_ports` even if their dtypes are independent of the others.
    """
    return _TableBuilder(spec, target, extra_ports).build_table()


class _TableBuilder:
    def __init__(self, spec: OpSpec, target: Target | None, extra_ports: Collection[str]) -> None:
        self._spec = spec
        self._signature = signature = build_signature(spec)
        self._selector = selector = Selector(spec, signature, target)
        self._scope = Scope(spec, signature)
        self._ports = ports = get_ports_by_name(spec)
        self._dtypes = {name: selector.get_allowed_dtypes(port) for name, port in ports.items()}
        self._optional_inputs: dict[str, None] = {}
        """The optional inputs that a rule about dtypes reads."""
        self._read_inputs: set[str] = set()
        """The inputs whose dtype a rule reads."""
        self._requirements: list[_RuleEvaluator] = []
        for requirement in spec.require + (target.require if target else ()):
            rule = self._parse_rule(requirement.rule)
            if rule and any(variable.role == "dtype" for variable in _list_variables(rule)):
                self._requirements.append(self._compile_rule(rule))
        self._dtype_rules = {
            variable.name: self._compile_rule(rule)
            for variable in spec.types
            if variable.rule and (rule := self._parse_rule(variable.rule))
        }
        self._dtype_keys = {name: self._get_dtype_key(port) for name, port in ports.items()}
        port_counts = Counter(self._dtype_keys.values())
        derived = {
            name
            for variable in spec.types
            if variable.promotes or variable.rule
            for name in (variable.name, *variable.promotes)
        }
        row_ports = {cell.port for row in selector.rows for cell in row}
        constrained = {*extra_ports, *row_ports, *self._read_inputs}
        self._coupled_ports = [
            name
            for name, key in self._dtype_keys.items()
            if name in constrained or port_counts[key] > 1 or key in derived
        ]

    def _get_dtype_key(self, port: Port) -> str:
        """Return a key that ports share if they must have the same dtype."""
        is_shared = (
            isinstance(port.dtype, str) and not self._spec.get_type_variable(port.dtype).per_tensor
        )
        return str(port.dtype) if is_shared else f"port {port.name}"

    def _parse_rule(self, text: str) -> Expression | None:
        """Parse a rule, or return None if it reads a dim or a let, which leave it undecided."""
        try:
            return RuleParser(self._scope).parse(parse_expression(text))
        except ValueError:
            return None

    def _compile_rule(self, rule: Expression) -> _RuleEvaluator:
        """Compile a rule, and record which inputs it couples."""
        inputs, variables = self._spec.inputs, _list_variables(rule)
        read_attrs = {variable.position for variable in variables if variable.role == "attr"}
        attr_samples = [
            _list_attr_samples(attr) if position in read_attrs else (UNKNOWN,)
            for position, attr in enumerate(self._signature.keywords.values())
        ]
        self._read_inputs |= {inputs[v.position].name for v in variables if v.role == "dtype"}
        if math.prod(map(len, attr_samples)) > _MAX_ATTR_COMBINATIONS:
            return _evaluate_undecided
        read_positions = {v.position for v in variables if v.role in _INPUT_ROLES}
        for position, port in enumerate(inputs):
            if port.kind == "optional" and position in read_positions:
                self._optional_inputs[port.name] = None
        reads_dtype_list = any(v.role == "dtype" and v.type.list_depth for v in variables)
        compiled = PythonEmitter().compile_expression(rule, inputs, "rule on dtypes")

        def evaluate_rule(dtypes: _Combination, absent: Collection[str]) -> set[object]:
            formats = [UNKNOWN] * len(inputs)
            shapes = [None if port.name in absent else UNKNOWN for port in inputs]
            results: set[object] = set()
            for tensor_count in _TENSOR_COUNT_SAMPLES if reads_dtype_list else (1,):
                arguments = [
                    (dtypes.get(port.name, UNKNOWN),) * tensor_count
                    if port.kind == "dynamic"
                    else dtypes.get(port.name, UNKNOWN)
                    for port in inputs
                ]
                try:
                    results |= {
                        compiled(attrs, arguments, formats, *shapes)
                        for attrs in product(*attr_samples)
                    }
                except RULE_FAILURES:
                    results.add(UNKNOWN)
            return results

        return evaluate_rule

    def build_table(self) -> Table:
        rows: list[Row] = []
        default_rows: list[Row] = [()] if self._coupled_ports else []
        for declared_row in self._selector.rows or default_rows:
            cells = {cell.port: cell for cell in declared_row}
            for dtypes in self._filter_candidates(list(self._iter_candidates(cells))):
                rows.append(tuple([cells.get(name) or Cell(name, dtypes[name]) for name in dtypes]))
            if len(rows) > MAX_LIST_LENGTH:
                raise ValueError(_LIMIT_MESSAGE)
        formats = {name: port.formats or (ND,) for name, port in self._ports.items()}
        inputs = [port.name for port in self._spec.inputs]
        outputs = [p.name for p in self._spec.outputs if not p.format and p.name not in inputs]
        format_sources = dict.fromkeys(outputs, inputs[0]) if inputs else {}
        return Table(rows, self._dtypes, formats, bool(self._coupled_ports), format_sources)

    def _iter_candidates(self, cells: dict[str, Cell]) -> Iterator[_Combination]:
        options: dict[str, list[str]] = {}
        for name in self._coupled_ports:
            port_dtypes = [cells[name].dtype] if name in cells else self._dtypes[name]
            shared_dtypes = options.get(key := self._dtype_keys[name], self._dtypes[name])
            options[key] = [dtype for dtype in port_dtypes if dtype in shared_dtypes]
        if math.prod(map(len, options.values())) > _MAX_CANDIDATES:
            raise ValueError(_LIMIT_MESSAGE)
        for choice in product(*options.values()):
            dtypes_by_key = dict(zip(options, choice, strict=True))
            yield {name: dtypes_by_key[self._dtype_keys[name]] for name in self._coupled_ports}

    def _filter_candidates(self, candidates: list[_Combination]) -> list[_Combination]:
        """Return the valid candidates, and those needed by calls that omit optional inputs.

        A row cannot mark an input as absent, so such a call adds rows only if no row covers it.
        """
        rows = [dtypes for dtypes in candidates if self._is_allowed(dtypes, ())]
        calls: dict[tuple[str, ...], set[_FrozenCombination]]
        calls = {(): {tuple(dtypes.items()) for dtypes in candidates}}
        remaining_steps = 16 * _MAX_CANDIDATES
        for absent_count in range(1, len(self._optional_inputs) + 1):
            for absent in combinations(self._optional_inputs, absent_count):
                calls[absent] = {_drop_ports(dict(call), absent) for call in calls[absent[:-1]]}
                remaining_steps -= len(calls[absent]) + len(rows)
                if remaining_steps < 0:
                    raise ValueError(_LIMIT_MESSAGE)
                uncovered = calls[absent] - {_drop_ports(row, absent) for row in rows}
                if missing := {call for call in uncovered if self._is_allowed(dict(call), absent)}:
                    rows += [row for row in candidates if _drop_ports(row, absent) in missing]
        return rows

    def _is_allowed(self, dtypes: _Combination, absent: Collection[str]) -> bool:
        bound = {self._dtype_keys[name]: dtype for name, dtype in dtypes.items()}
        for variable in self._spec.types:
            if (dtype := bound.get(variable.name)) is None:
                continue
            operands = [bound[name] for name in variable.promotes if name in bound]
            is_promoted = operands and len(operands) == len(variable.promotes)
            if is_promoted and promote_all_dtypes(operands) != dtype:
                return False
            rule = self._dtype_rules.get(variable.name)
            if rule and not rule(dtypes, absent) & {dtype, UNKNOWN}:
                return False
        return all(requirement(dtypes, absent) != {False} for requirement in self._requirements)


def _list_variables(rule: Expression) -> list[Variable]:
    return [node for node in iter_subexpressions(rule) if isinstance(node, Variable)]


def _drop_ports(dtypes: _Combination, names: Collection[str]) -> _FrozenCombination:
    return tuple([item for item in dtypes.items() if item[0] not in names])


def _evaluate_undecided(dtypes: _Combination, absent: Collection[str]) -> set[object]:
    return {UNKNOWN}


def _list_attr_samples(attr: Attr) -> tuple[object, ...]:
    """Return values that together represent every value of `attr`."""
    can_be_none = "None" in attr.type or (not attr.required and attr.default is None)
    samples = (False, True) if attr.type == "bool" else (UNKNOWN,)
    return (*samples, None) if can_be_none else samples
