"""Schedules the coverage targets of an op: what its cases must cover together."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations, cycle, islice, product
from random import Random

from opreg.infer.rules.nodes import Require
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg.testing.cases.layouts import LAYOUT_SCENARIOS
from opreg.testing.cases.rotation import Rotation, list_rows, select_main_rows
from opreg.testing.cases.rule_facts import list_references
from opreg.testing.cases.scenarios import (
    ALIGNED,
    EMPTY,
    LARGE,
    LEVELS,
    ONE_ELEMENT,
    REQUESTED_SIZES,
    SMALL,
    TILES,
    UNALIGNED,
    VERY_LARGE,
    WORKLOAD,
    Level,
    Scenario,
)
from opreg.testing.cases.search import Solver
from opreg.testing.cases.sizes import MAX_LARGE_SIZE, THRESHOLDS, bound_from, iter_steps, iter_tiles
from opreg.testing.cases.space import Assignment, Dimension, Variable, filter_valid_values
from opreg.testing.cases.targets import CoverageTarget, SizeBound
from opreg.testing.cases.values import VALUE_SCENARIOS

_GENERAL_SCENARIOS = (SMALL, UNALIGNED, ALIGNED, ONE_ELEMENT, *LAYOUT_SCENARIOS, *VALUE_SCENARIOS)
_SIZE_SCENARIOS = (EMPTY, LARGE, VERY_LARGE, TILES, REQUESTED_SIZES, WORKLOAD)
_POSITIVE_MEAN = "positive mean"
"""Values whose sums grow with the size, and so show an accumulator of too low a precision."""
_LARGE_ATTR_VALUES = (33, 129)
_INSTANCE_ATTR_VALUES, _INSTANCE_SIZES = (4, 8, 16), (32, 64, 128, 256)
"""Kernels are often instantiated for each pair of such an attr value and such a size."""
_EXHAUSTIVE_ROUNDS = 3

# The most cases of each group. Cases that take one dim past an essential threshold have no limit.
_OTHER_ROW_CASES, _QUICK_OTHER_ROW_CASES, _LARGE_ROW_CASES = 200, 20, 24
_STEP_CASES, _TILE_CASES, _ROW_STEP_CASES, _INSTANCE_CASES = 200, 70, 64, 36
_MODE_CASES, _RATIO_MODE_CASES, _MODE_PAIR_CASES = 4, 12, 48


def list_scenario_names() -> list[str]:
    """Return the names that `exclude` accepts."""
    return list(dict.fromkeys(item.name for item in (*_GENERAL_SCENARIOS, *_SIZE_SCENARIOS)))


def get_base_name(scenario: Scenario) -> str:
    """Return the name that excludes `scenario`, which may combine large sizes with another."""
    return LARGE.name if scenario.name.startswith(f"{LARGE.name} with ") else scenario.name


class Scheduler:
    """Lists coverage targets. The search later drops those that the contract forbids."""

    def __init__(self, solver: Solver, seed: int, level: Level, exclude: Collection[str]) -> None:
        self._space, self._random = solver.space, Random(seed)
        self._level, self._exclude = level, exclude
        self._conditions = solver.evaluator.rule.conditions
        is_possible = solver.evaluator.is_possible
        self._rows = list_rows(self._space, self._random, is_possible)
        self.main_rows = select_main_rows(list(filter(is_possible, self._rows)))
        modes = {
            variable: [x for x in self._space.options[variable] if is_possible({variable: x})]
            for variable in self._space.mode_variables
        }
        self._modes = {variable: options for variable, options in modes.items() if options}
        self._scenarios = [
            scenario
            for scenario in _GENERAL_SCENARIOS
            if LEVELS.index(scenario.level) <= LEVELS.index(level)
            and (scenario.applies_to is None or scenario.applies_to(self._space.data_spec))
        ]

    @cached_property
    def _mode_values(self) -> list[Assignment]:
        """One fixed value for each option of each mode that has several."""
        modes = self._modes.items()
        return [{variable: x} for variable, options in modes if options[1:] for x in options]

    def _make_rotation(self) -> Rotation:
        return Rotation(self.main_rows, self._modes, self._random)

    def iter_targets(self) -> Iterator[CoverageTarget]:
        """Yield the targets of the level, the small ones first."""
        yield from self._iter_row_targets()
        yield from self._iter_option_targets()
        yield from self._iter_condition_targets()
        for _ in range(_EXHAUSTIVE_ROUNDS if self._level == "exhaustive" else 1):
            yield from self._iter_scenario_targets()
            yield from self._iter_small_size_targets()
            if self._level != "quick":
                yield from self._iter_mode_pair_targets()
                yield from self._iter_large_attr_targets()
                yield from self._iter_step_targets()
                yield from self._iter_tile_targets()
                yield from self._iter_crossed_size_targets()

    def _iter_row_targets(self) -> Iterator[CoverageTarget]:
        for row in self._rows or [{}]:
            yield CoverageTarget(row, UNALIGNED, is_required=True)

    def _iter_option_targets(self) -> Iterator[CoverageTarget]:
        space, rotation = self._space, self._make_rotation()
        optional = [variable for variable in self._modes if variable.role == "present"]
        free = [variable for variable in optional if self._modes[variable][1:]]
        for subset in product([False, True], repeat=min(len(free), 4)) if free[1:] else ():
            fixed_values = dict(zip(free, cycle(subset), strict=False))
            yield CoverageTarget(fixed_values, UNALIGNED, rotation.take_values())
        for port in (port for port in space.spec.inputs if port.kind == "optional"):
            for variable in (space.get_dtype_variable(port), Variable("format", port.name)):
                for option in space.options[variable] if space.options[variable][1:] else ():
                    fixed_values = {Variable("present", port.name): True, variable: option}
                    yield CoverageTarget(fixed_values, SMALL, is_required=True)
        for variable, options in space.options.items():
            if variable.role in ("dtype", "format") or variable in space.row_variables:
                continue
            for option in options if options[1:] else ():
                is_mode = variable in space.mode_variables
                yield CoverageTarget({variable: option}, SMALL, is_required=is_mode)
                for _ in self.main_rows[: int(is_mode) if self._level == "quick" else None]:
                    yield CoverageTarget({variable: option}, UNALIGNED, rotation.take_values())

    def _iter_condition_targets(self) -> Iterator[CoverageTarget]:
        rotation = self._make_rotation()
        for condition in self._conditions:
            is_required = condition.kind != "boundary"
            yield CoverageTarget({}, SMALL, condition=condition, is_required=is_required)
            if self._level == "quick":
                continue
            modes = self._mode_values if condition.kind == "ratio" else []
            for fixed_values in [{}, *self._sample_items(modes, _RATIO_MODE_CASES)]:
                yield CoverageTarget(fixed_values, UNALIGNED, rotation.take_values(), (), condition)

    def _sample_items[Item](self, items: Sequence[Item], limit: int) -> list[Item]:
        return self._random.sample(items, min(len(items), limit))

    def _iter_scenario_targets(self) -> Iterator[CoverageTarget]:
        """Run each scenario on the main rows, and spread the other rows over the scenarios."""
        for scenario in self._scenarios:
            rotation = self._make_rotation()
            # Each main row should meet both values of a mode.
            count = scenario.case_count * (2 if self._level != "quick" and self._mode_values else 1)
            for _ in range(count):
                yield CoverageTarget({}, scenario, rotation.take_values())
        other_rows = [row for row in self._rows if row not in self.main_rows]
        pairs = list(product(other_rows, self._scenarios))
        limit = _QUICK_OTHER_ROW_CASES if self._level == "quick" else _OTHER_ROW_CASES
        for row, scenario in self._sample_items(pairs, limit):
            yield CoverageTarget({}, scenario, row)

    def _iter_small_size_targets(self) -> Iterator[CoverageTarget]:
        """Make each dim in turn empty, one, and longer than two vectors."""
        rotation = self._make_rotation()
        for dimension in (d for d in self._space.dimensions if d.is_primary):
            for scenario, bound in (
                (EMPTY, SizeBound(dimension, 0, 0)),
                (SMALL, SizeBound(dimension, 1, 1)),
                (UNALIGNED._replace(sizes="small"), bound_from(dimension, 37)),
            ):
                yield CoverageTarget({}, scenario, rotation.take_values(), (bound,))
            rotation.skip_row()

    def _iter_mode_pair_targets(self) -> Iterator[CoverageTarget]:
        rotation = self._make_rotation()
        pairs = [first | second for first, second in combinations(self._mode_values, 2)]
        for fixed_values in self._sample_items([p for p in pairs if len(p) == 2], _MODE_PAIR_CASES):
            yield CoverageTarget(fixed_values, UNALIGNED, rotation.take_values())

    def _iter_large_attr_targets(self) -> Iterator[CoverageTarget]:
        """Give larger values to the int attrs that rules read, such as the k of top-k."""
        rotation = self._make_rotation()
        instances: list[tuple[Assignment, SizeBound]] = []
        for name, attr in self._space.checker.signature.keywords.items():
            variable = Variable("attr", name)
            is_free = not attr.examples and variable not in self._space.row_variables
            if attr.type == "int" and is_free and name in self._space.attrs_in_rules:
                for value in filter_valid_values(attr, _LARGE_ATTR_VALUES):
                    yield CoverageTarget({variable: value}, LARGE, rotation.take_values())
                instances += [
                    (mode | {variable: value}, SizeBound(dimension, size, size))
                    for value in filter_valid_values(attr, _INSTANCE_ATTR_VALUES)
                    for dimension, size in product(self._list_related_dims(name), _INSTANCE_SIZES)
                    for mode in self._mode_values or [{}]
                ]
        for fixed_values, bound in self._sample_items(instances, _INSTANCE_CASES):
            yield CoverageTarget(fixed_values, LARGE, rotation.take_values(), (bound,))

    def _list_related_dims(self, attr_name: str) -> list[Dimension]:
        """Return the single dims that some rule reads together with an attr."""
        program = self._space.checker.rule.program
        rules = [list_references(program, s) for s in program.statements if isinstance(s, Require)]
        names = {name for references in rules if attr_name in references for name in references}
        return [dimension for dimension in self._space.dimensions if dimension.label in names]

    def _make_size_target(
        self, bounds: Iterable[SizeBound], values: Assignment, distribution: str = ""
    ) -> CoverageTarget:
        size_bounds = tuple(bounds)
        scenario = VERY_LARGE if size_bounds[0].low > MAX_LARGE_SIZE else LARGE
        scenario = TILES if size_bounds[1:] else scenario
        distribution = distribution or self._random.choice([scenario.values, _POSITIVE_MEAN])
        return CoverageTarget({}, scenario._replace(values=distribution), values, size_bounds)

    def _limit_tiers[Item](self, items: list[tuple[int, Item]], limit: int) -> list[Item]:
        """Keep tier 0, and up to `limit` items in all, from the lowest tiers and in order."""
        if self._level == "exhaustive":
            limit *= 4
        order = sorted(range(len(items)), key=lambda i: (items[i][0], self._random.random()))
        kept = {i for rank, i in enumerate(order) if rank < limit or not items[i][0]}
        return [item for index, (_, item) in enumerate(items) if index in kept]

    def _iter_step_targets(self) -> Iterator[CoverageTarget]:
        """Take each dim in turn through the thresholds, with the other dims small."""
        steps = [(tier, b) for d in self._space.dimensions for b, tier in iter_steps(d)]
        rotations = {dimension: self._make_rotation() for dimension in self._space.dimensions}
        outermost = [d for d in self._space.dimensions if d.is_primary][:2]
        for bound in sorted(self._limit_tiers(steps, _STEP_CASES), key=lambda bound: bound.low):
            target = self._make_size_target([bound], rotations[bound.dimension].take_values())
            yield target._replace(
                is_grid_limit=bound.low == 65_537 and bound.dimension in outermost
            )
        # What overflows or stagnates depends on the dtype, so each main row gets long dims.
        for dimension in (d for d in self._space.dimensions if d.is_primary):
            for size, _ in product((4104, 70_001), self.main_rows):
                values = rotations[dimension].take_values()
                yield self._make_size_target([bound_from(dimension, size)], values, _POSITIVE_MEAN)

    def _iter_tile_targets(self) -> Iterator[CoverageTarget]:
        rotation, targets = self._make_rotation(), []
        ratios = [condition for condition in self._conditions if condition.kind == "ratio"]
        for bounds, tier, crosses_modes in iter_tiles(self._space.dimensions):
            modes = self._sample_items(self._mode_values, _MODE_CASES) if crosses_modes else []
            for fixed_values in modes or [{}]:
                target = self._make_size_target(bounds, rotation.take_values())
                targets.append((tier + 1, target._replace(fixed_values=fixed_values)))
            for condition in self._sample_items(ratios, int(crosses_modes)):
                target = self._make_size_target(bounds, rotation.take_values())
                targets.append((tier + 2, target._replace(condition=condition)))
        yield from self._limit_tiers(targets, _TILE_CASES)

    def _iter_crossed_size_targets(self) -> Iterator[CoverageTarget]:
        """Give a long dim to each other row, each mode, and the scenarios that ask for one."""
        dimensions = [d for d in self._space.dimensions if d.is_primary]
        other_rows = [row for row in self._rows if row not in self.main_rows]
        rows = self._sample_items(other_rows, _LARGE_ROW_CASES)
        for row, dimension in zip(rows, cycle(dimensions), strict=False):
            yield self._make_size_target([bound_from(dimension, 1031)], row)
        # A kernel may select its path by the dtype and the size together.
        steps = list(product(other_rows, dimensions, (t for t in THRESHOLDS if t <= 4096)))
        for row, dimension, threshold in self._sample_items(steps, _ROW_STEP_CASES):
            yield self._make_size_target([bound_from(dimension, threshold + 3)], row)
        rotation = self._make_rotation()
        pairs = list(product(self._mode_values, dimensions))
        for fixed_values, dimension in self._sample_items(pairs, _LARGE_ROW_CASES):
            target = self._make_size_target([bound_from(dimension, 1031)], rotation.take_values())
            yield target._replace(fixed_values=fixed_values)
        for other in self._scenarios:
            if other.combines_with_large_sizes and other.name not in self._exclude:
                name = f"{LARGE.name} with {other.name}"
                scenario = other._replace(name=name, sizes=LARGE.sizes)
                for dimension in islice(cycle(dimensions), max(len(dimensions), 3)):
                    bounds = (bound_from(dimension, 2056),)
                    yield CoverageTarget({}, scenario, rotation.take_values(), bounds)

    def iter_requested_targets(self, dims: Mapping[str, Sequence[int]]) -> Iterator[CoverageTarget]:
        """Yield targets for the user's sizes: each on each main row, then several together."""
        columns = [
            [
                SizeBound(self._find_dimension(name), size, size)
                for size in _check_sizes(name, sizes)
            ]
            for name, sizes in dims.items()
        ]
        rotation = self._make_rotation()
        for bound, _ in product((b for column in columns for b in column), self.main_rows):
            values = rotation.take_values()
            yield CoverageTarget({}, REQUESTED_SIZES, values, (bound,), None, True, True)
        for index in range(max(map(len, columns)) if columns[1:] else 0):
            bounds = tuple([column[index % len(column)] for column in columns])
            yield CoverageTarget(
                {}, REQUESTED_SIZES, rotation.take_values(), bounds, None, False, True
            )

    def _find_dimension(self, name: str) -> Dimension:
        """Return the dim with this label. The name of a variadic dim means its last axis."""
        by_label = {dimension.label: dimension for dimension in self._space.dimensions}
        if dimension := by_label.get(name) or by_label.get(f"{name}[-1]"):
            return dimension
        raise CallError(f"{self._space.spec.name}: {format_unknown_name('dim', name, by_label)}")


def _check_sizes(name: str, sizes: Sequence[int]) -> Sequence[int]:
    is_list = isinstance(sizes, Sequence) and len(sizes) > 0
    if not is_list or not all(type(size) is int and size >= 0 for size in sizes):
        raise CallError(
            f"dims[{name!r}] must be a list of integers of 0 or more, got {truncate_repr(sizes)}"
        )
    return sizes
