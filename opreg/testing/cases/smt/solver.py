"""Searches the encoded contract with z3, for the valid call that is nearest to a preferred one."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from random import Random

import z3

from opreg.testing.cases.evaluation import Evaluator
from opreg.testing.cases.local_search import LocalSearch
from opreg.testing.cases.sampling import get_requirements
from opreg.testing.cases.smt.encoding import ContractEncoding
from opreg.testing.cases.smt.symbolic_values import SymbolicList, get_item
from opreg.testing.cases.smt.terms import (
    Boolean,
    Number,
    Script,
    Term,
    compute_remainder,
    conjoin,
    disjoin,
    imply,
    is_at_most,
    is_between,
    is_equal,
    negate,
    subtract,
)
from opreg.testing.cases.smt.variables import Model, Preference, PreferredScalar, Priority
from opreg.testing.cases.space import Assignment, Variable
from opreg.testing.cases.targets import CoverageTarget, SearchFailure, SizeBound

_STEP_LIMIT = 500_000
"""For one check, in z3's own steps, which unlike a timeout are the same on every machine."""
_DISABLED_PROCEDURES = ("arith.nl.nra", "arith.nl.grobner", "arith.nl.horner")
"""These nonlinear procedures take seconds on products of sizes, and rarely decide them."""
_MAX_UNDECIDED_CHECKS = 1
_MAX_REJECTED_SELECTIONS, _MAX_REJECTED_CALLS = 200, 12


class _Session:
    """One z3 solver in a context of its own, which holds the contract."""

    def __init__(self, base: Script, base_text: str) -> None:
        self._context = z3.Context()
        self._solver = z3.SimpleSolver(ctx=self._context)
        self._solver.set("rlimit", _STEP_LIMIT)
        for procedure in _DISABLED_PROCEDURES:
            self._solver.set(procedure, False)
        self._solver.from_string(base_text)
        self._script = Script(base)
        self._literals: list[z3.BoolRef] = []
        self._indices: dict[int, int] = {}

    def add_assertion(self, condition: Boolean) -> None:
        self._script.add_assertion(condition)

    def add_literal(self, condition: Boolean) -> int:
        """Return the index of a new literal that implies `condition`."""
        index = len(self._literals)
        self._script.add_assumption(f"a{index}", condition)
        literal = z3.Bool(f"a{index}", self._context)
        self._literals.append(literal)
        self._indices[literal.get_id()] = index
        return index

    def check(self, assumptions: list[int]) -> Model | list[int] | None:
        """Return a model, or literals that cannot hold together, or None if z3 gave up."""
        if text := self._script.take_text():
            self._solver.from_string(text)
        # `Solver.check` would spend more time on converting the assumptions than on solving.
        literals = (z3.Ast * len(assumptions))(*[self._literals[i].ast for i in assumptions])
        reference = self._context.ref()
        status = z3.Z3_solver_check_assumptions(
            reference, self._solver.solver, len(literals), literals
        )
        if status == z3.Z3_L_FALSE:
            return sorted(self._indices[item.get_id()] for item in self._solver.unsat_core())
        return self._make_model() if status == z3.Z3_L_TRUE else None

    def _make_model(self) -> Model:
        model = self._solver.model()

        @cache
        def get_value(term: Term) -> int:
            value = model.get_interp(z3.Int(term.function, self._context))
            default = min(max(0, term.low), term.high)
            return int(default if value is None else value.as_string())

        return get_value


class SmtSolver:
    """Solves the coverage targets of one op."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._space = evaluator, evaluator.space
        self._encoding = encoding = ContractEncoding(self._space)
        self._conditions = {
            id(condition): encoding.interpreter.encode_condition(condition.expression)
            for condition in evaluator.rule.conditions
        }
        self._script = Script()
        for constraint in encoding.constraints:
            self._script.define_term(constraint.condition)
        self._text = self._script.take_text()

    @cached_property
    def _proof_session(self) -> tuple[_Session, list[int]]:
        """A session for checks whose result does not depend on the earlier ones."""
        session = _Session(self._script, self._text)
        return session, [session.add_literal(c.condition) for c in self._encoding.constraints]

    def find_refutation(self, target: CoverageTarget) -> SearchFailure | None:
        """Return a failure that names the conflicting rules if the contract forbids the target."""
        session, rules = self._proof_session
        core = session.check([*rules, session.add_literal(self._encode_target(target))])
        if not isinstance(core, list):
            return None
        descriptions = [self._encoding.constraints[i].description for i in core if i < len(rules)]
        return SearchFailure("forbidden", "; ".join(dict.fromkeys(descriptions)))

    def solve(
        self, target: CoverageTarget, preferred: Assignment, random: Random
    ) -> Assignment | SearchFailure:
        """Return a valid assignment that reaches the target and keeps much of `preferred`."""
        session = _Session(self._script, self._text)
        for constraint in self._encoding.constraints:
            session.add_assertion(constraint.condition)
        session.add_assertion(self._encode_target(target))
        search = _PreferenceSearch(session, random)
        search.add_preferences(self._iter_general_preferences(target))
        rejected_calls = 0
        violation = self._evaluator.find_violation(preferred, target.condition)
        rule = violation.description if violation else ""
        for _ in range(_MAX_REJECTED_SELECTIONS):
            model = search.find_model(lambda model: self._iter_scalars(preferred, model))
            if model is None:
                is_proof = not search.is_undecided and not rejected_calls
                return SearchFailure(
                    "forbidden" if is_proof else "unreached", rule, search.is_undecided
                )
            assignment = {**self._decode_model(model, preferred), **target.fixed_values}
            if not (violation := self._evaluator.find_violation(assignment, target.condition)):
                return assignment
            rule = violation.description
            if violation.kind == "selection":
                session.add_assertion(negate(self._encode_selection(assignment)))
                continue
            if (rejected_calls := rejected_calls + 1) > _MAX_REJECTED_CALLS:
                break
            repaired = LocalSearch(self._evaluator).repair_assignment(assignment, target, random)
            if isinstance(repaired, dict):
                return repaired
            variables = [v for v in violation.conflict_variables if v in self._encoding.variables]
            values = [self._encoding.variables[v].has_value(assignment[v]) for v in variables]
            session.add_assertion(negate(conjoin(*values)))
        return SearchFailure("unreached", rule)

    def _encode_target(self, target: CoverageTarget) -> Boolean:
        # A value outside an encoded domain is left to the concrete check.
        variables = self._encoding.variables
        fixed = [variables[v].has_value(value) for v, value in target.fixed_values.items()]
        conditions: list[Boolean] = [condition for condition in fixed if condition is not False]
        conditions += map(self._encode_size_bound, target.size_bounds)
        conditions += [self._conditions[id(target.condition)]] if target.condition else []
        return conjoin(*conditions)

    def _encode_size_bound(self, bound: SizeBound) -> Boolean:
        dimension, value = bound.dimension, self._encoding.variables[bound.dimension.variable].value
        tensors = [t for t in self._encoding.tensors if t.port.name in dimension.ports]
        conditions = [
            disjoin(*[tensor.is_present for tensor in tensors if not tensor.tensor_index])
        ]
        if isinstance(value, SymbolicList):
            conditions.append(is_at_most(dimension.min_length, value.length))
        size = self._get_size(value, dimension.axis or 0)
        return conjoin(*conditions, is_between(bound.low, size, bound.high))

    def _get_size(self, sizes: object, axis: int) -> Number:
        if isinstance(sizes, SymbolicList):
            sizes = get_item(sizes.items, subtract(sizes.length, -axis) if axis < 0 else axis)
        return sizes if isinstance(sizes, Term | int) else 0

    def _encode_selection(self, assignment: Assignment) -> Boolean:
        """Return the condition that all that decides the dtypes and formats is as given."""
        space = self._space
        rules = space.checker.rule.program.type_rules.values()
        variables = [Variable("attr", name) for rule in rules for name in rule.context.references]
        variables += [v for v in space.row_variables if v.role == "attr"]
        for port in space.spec.inputs:
            variables += [Variable(role, port.name) for role in ("present", "count")]
            if space.get_tensor_indices(assignment, port):
                variables += [space.get_dtype_variable(port), Variable("format", port.name)]
        encoded = self._encoding.variables
        values = [encoded[v].has_value(assignment[v]) for v in variables if v in encoded]
        return conjoin(*[condition for condition in values if condition is not False])

    def _iter_general_preferences(self, target: CoverageTarget) -> Iterator[Preference]:
        space, encoding = self._space, self._encoding
        min_rank, min_rows, min_last_dim, multiple = get_requirements(target.scenario)
        for port, index, is_present, shape in encoding.tensors:
            if index or space.has_literal_values(port):
                continue
            last = self._get_size(shape, -1)
            conditions = [
                is_at_most(min_rank, shape.length),
                is_at_most(min_rows, self._get_size(shape, -2)),
                is_at_most(min_last_dim, last),
                multiple == 1 or is_equal(compute_remainder(last, multiple), 0),
            ]
            yield from (Preference(Priority.REQUIREMENT, imply(is_present, c)) for c in conditions)
            if port.kind == "dynamic":
                yield Preference(Priority.MODE, is_present)
        for name, attr in space.checker.signature.keywords.items():
            if attr.examples:
                variable = Variable("attr", name)
                values = map(encoding.variables[variable].has_value, space.options[variable])
                yield Preference(Priority.AFFORDABLE, disjoin(*values))

    def _iter_scalars(
        self, preferred: Assignment, model: Model | None
    ) -> Iterator[PreferredScalar]:
        space, encoded = self._space, self._encoding.variables
        options = {v: encoded[v].decode(model) for v in space.options} if model else preferred
        values = [variable for variable in encoded if variable.role == "values"]
        for variable in dict.fromkeys(
            [*space.options, *space.get_size_variables(options), *values]
        ):
            yield from encoded[variable].iter_scalars(preferred[variable], model)

    def _decode_model(self, model: Model, preferred: Assignment) -> Assignment:
        """Return the assignment of `model`. The sizes of absent tensors stay as preferred."""
        space, encoded = self._space, self._encoding.variables
        assignment = preferred | {v: encoded[v].decode(model) for v in space.options}
        assignment |= {v: encoded[v].decode(model) for v in space.get_size_variables(assignment)}
        for variable in (variable for variable in encoded if variable.role == "values"):
            assignment[variable] = encoded[variable].decode(model) or preferred[variable]
        return assignment


class _PreferenceSearch:
    """Drops preferences, the least important of each conflict, until the rest can be met."""

    def __init__(self, session: _Session, random: Random) -> None:
        self._session, self._random = session, random
        self._ranks: dict[int, tuple[Priority, float]] = {}
        """For the literal of each remaining preference: its priority and a tie-breaker."""
        self._fallbacks: dict[int, PreferredScalar] = {}
        self._known_terms: set[Term] = set()
        self._undecided_count = 0

    @property
    def is_undecided(self) -> bool:
        return self._undecided_count > 0

    def add_preferences(self, preferences: Iterable[Preference]) -> None:
        for preference in preferences:
            if isinstance(preference.condition, Term):
                self._add_preference(preference)

    def _add_preference(self, preference: Preference) -> int:
        literal = self._session.add_literal(preference.condition)
        self._ranks[literal] = (preference.priority, self._random.random())
        return literal

    def _add_scalars(self, scalars: Iterable[PreferredScalar]) -> bool:
        """Add the preferences of the scalars that are new, and return whether there were any."""
        new_scalars = [scalar for scalar in scalars if scalar.term not in self._known_terms]
        for scalar in new_scalars:
            self._known_terms.add(scalar.term)
            if scalar.preferred is None:
                self.add_preferences(scalar.list_fallbacks(self._random))
            else:
                exact = Preference(scalar.priority, is_equal(scalar.term, scalar.preferred))
                self._fallbacks[self._add_preference(exact)] = scalar
        return bool(new_scalars)

    def _drop_preference(self, literal: int) -> None:
        del self._ranks[literal]
        if scalar := self._fallbacks.get(literal):
            self.add_preferences(scalar.list_fallbacks(self._random))

    def find_model(
        self, iter_scalars: Callable[[Model | None], Iterable[PreferredScalar]]
    ) -> Model | None:
        """Return a model, or None if there is none or z3 gave up."""
        self._add_scalars(iter_scalars(None))
        while True:
            result = self._session.check(list(self._ranks))
            if result is None:
                self._undecided_count += 1
                if self._undecided_count > _MAX_UNDECIDED_CHECKS or not self._ranks:
                    return None
                for literal in [
                    i for i, rank in self._ranks.items() if rank[0] <= Priority.EXACT_NUMBER
                ]:
                    self._drop_preference(literal)
            elif not isinstance(result, list):
                if not self._add_scalars(iter_scalars(result)):
                    return result
            elif not result:
                return None
            else:
                self._drop_preference(min(result, key=self._ranks.__getitem__))
