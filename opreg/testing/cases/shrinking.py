"""Generates simpler variants of a failing case."""

from collections.abc import Iterator

from opreg.support.arguments import flatten_arguments
from opreg.testing.cases.generation import CaseGenerator
from opreg.testing.cases.local_search import replace_size
from opreg.testing.cases.records import Case
from opreg.testing.cases.scenarios import CONTIGUOUS, NORMAL_VALUES
from opreg.testing.cases.space import Assignment, SearchSpace

_MAX_STEPPED_SIZE = 128
"""Larger sizes shrink only to the thresholds of kernels, as each run on them is costly."""
_MAX_SIZE_FOR_NEW_MODES = 1024
"""Above this, the reference may be too costly with other attrs than those that were probed."""


def iter_simpler_cases(generator: CaseGenerator, case: Case) -> Iterator[Case]:
    """Yield the valid cases that are one step simpler than `case`. A workload has none."""
    if case.workload:
        return
    solver = generator.solver
    candidates = [
        (case.scenario, assignment)
        for assignment in _iter_simpler_assignments(solver.space, case.assignment)
    ]
    simplest_scenario = case.scenario._replace(values=NORMAL_VALUES, layout=CONTIGUOUS)
    if simplest_scenario != case.scenario:
        candidates.append((simplest_scenario, case.assignment))
    for scenario, assignment in candidates:
        if solver.find_violation(assignment) is None and (
            simpler := generator.try_make_case(case.number, scenario, assignment)
        ):
            yield simpler


def _list_smaller_sizes(size: int) -> list[int]:
    """Return the sizes to try, the cheapest first."""
    if size <= _MAX_STEPPED_SIZE:
        sizes = {1, 2, size // 2, size - 16, size - 2, size - 1}
    else:
        power = 1 << (size - 1).bit_length() - 1
        sizes = {2, 65, power // 8 + 1, power // 2 + 1, power, power + 1}
    return sorted(new for new in sizes if 0 < new < size)


def _iter_simpler_assignments(space: SearchSpace, assignment: Assignment) -> Iterator[Assignment]:
    """Lower a rank, then a size, then reset an attr or omit an optional input."""
    variables = list(dict.fromkeys(space.get_size_variables(assignment)))
    variadic = [v for v in variables if v.role == "dims" and assignment[v]]
    for group in ([variadic] if variadic[1:] else []) + [[variable] for variable in variadic]:
        yield assignment | {variable: assignment[variable][1:] for variable in group}
    sizes = sorted({*flatten_arguments(assignment[v] for v in variables)}, reverse=True)
    for old in sizes:
        for new in _list_smaller_sizes(old):
            yield replace_size(assignment, variables, old, new)
            owners = [v for v in variables if old in flatten_arguments([assignment[v]])]
            if old > _MAX_STEPPED_SIZE and owners[1:] and new == 2:
                yield from (replace_size(assignment, [owner], old, new) for owner in owners)
    if max(sizes, default=0) > _MAX_SIZE_FOR_NEW_MODES:
        return
    for variable, options in space.options.items():
        if (
            variable.role in ("attr", "present")
            and variable not in space.row_variables
            and repr(assignment[variable]) != repr(options[0])
        ):
            yield assignment | {variable: options[0]}
