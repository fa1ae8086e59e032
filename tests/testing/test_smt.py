"""The SMT encoding of a contract, against the compiled rules. A wrong proof would hide a gap."""

from random import Random

import pytest

from opreg.testing.cases.evaluation import Evaluator
from opreg.testing.cases.local_search import LocalSearch
from opreg.testing.cases.sampling import sample_assignment
from opreg.testing.cases.scenarios import SMALL
from opreg.testing.cases.smt.solver import SmtSolver
from opreg.testing.cases.space import SearchSpace
from opreg.testing.cases.targets import CoverageTarget
from support import define_op

HEADER = """
inputs:
  x: "float32[*S]"
  w: {type: "float32[*_, K]", optional: true}
  xs: {type: "float32[*_]", dynamic: true}
attrs:
  a: int
  b: int
  axes: "list[int]"
  flag: bool
  scale: float
  size: "int | list[int] | None"
outputs: {y: "float32[]"}
"""
RULES = [
    "(a - 3) // b == -2 or (S[0] - 4) % b == 1 or ceil_div(a, b) == 2",
    "S[a] > 2 and abs(b) ** 2 < 5",
    "sum(S[a:b]) > 2 or S[::-1][:a] == S[1:]",
    "sum(S[b::2]) > 3 or len(S[a:b:-2]) == 1",
    "len(take(S, axes)) < 2 or max(remove(S, a)) > 3",
    "sum(insert(S, axes, 1)[:2]) > 3",
    "prod(reduce(S, a, flag)) % 2 == 0 and replace(S, b, 7)[0] == 7",
    "sorted(axes) == range(len(axes)) or sorted(S)[0] == S[0] and sum(range(a, 4, b)) > 2",
    "broadcast(S, w.shape) == S",
    "w is None or K == S[-1] and wrap(a, w.rank) == 0",
    "not (K > 3 and flag) and (K < 3 or a > 0)",
    "len(broadcast([t.shape for t in xs])) == 2 or common([t.shape[1:] for t in xs]) == S[1:]",
    "[d for d in S if d % 2 == 0] == S[:1] or any(t.rank == a for t in xs)",
    "floor(S[0] * scale) >= 2 or a / b > 0.75",
    "size is None or (len(size) == 2 if is_list(size) else size > 0)",
    "a in [*axes, b] and min([*S, *ones(b)]) < 3",
]


@pytest.mark.parametrize("rule", RULES)
def test_encoding_accepts_exactly_the_calls_that_the_rule_does(rule):
    op = define_op(f'{HEADER}require: ["{rule}"]')
    space = SearchSpace(op.operator.get_checker(None))
    evaluator, random = Evaluator(space), Random(0)
    solver, local_search = SmtSolver(evaluator), LocalSearch(evaluator)
    verdicts = set()
    for _ in range(20):
        assignment = sample_assignment(space, CoverageTarget({}, SMALL), random)
        variables = [*space.options, *space.get_size_variables(assignment)]
        for variable in random.sample(space.get_size_variables(assignment), 2):
            assignment = local_search.mutate_variable(assignment, variable, random)
        is_valid = evaluator.find_violation(assignment) is None
        target = CoverageTarget({variable: assignment[variable] for variable in variables}, SMALL)
        assert (solver.find_refutation(target) is None) == is_valid, target.fixed_values
        verdicts.add(is_valid)
    assert verdicts == {False, True}
