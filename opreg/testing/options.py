"""The options of a conformance run, and their validation."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import NoReturn

from opreg.comm.engines import ENGINES, THREADS
from opreg.model.limits import INT64_MAX, MAX_RANKS
from opreg.model.workload import Workload
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg.testing.cases.scenarios import LEVELS, Level
from opreg.testing.comparison import Profile

DEFAULT_TIMEOUT_SECONDS = 60.0
MAX_TIMEOUT_SECONDS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class ConformOptions:
    """The keywords of `conform`, which documents them. Invalid values raise CallError."""

    seed: int = 0
    target: str | None = None
    level: Level = "standard"
    dims: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    workloads: tuple[Workload, ...] = ()
    exclude: tuple[str, ...] = ()
    gradients: bool | None = None
    profile: Profile = "default"
    outputs: Mapping[str, Profile] = field(default_factory=dict)
    arrays: str | None = None
    device: str | None = None
    contiguous: bool = False
    alignment: int | None = None
    repeatable: bool = True
    checks_calls: bool = False
    ranks: int = 4
    groups: int | None = None
    engine: str = THREADS
    isolate: bool = False
    timeout: float | None = None
    max_failures: int | None = None
    case: int | None = None

    def __post_init__(self) -> None:
        for name, value in (
            ("dims", _normalize_dims(self.dims)),
            ("workloads", _normalize_items("workloads", self.workloads, Workload)),
            ("exclude", _normalize_items("exclude", self.exclude, str)),
            ("outputs", self.outputs or {}),
        ):
            object.__setattr__(self, name, value)
        self._check_cases()
        self._check_execution()
        self._check_job()

    @property
    def group_count(self) -> int:
        """`groups`, or its default for `ranks`."""
        if self.groups is None:
            return 2 if self.ranks > 2 and self.ranks % 2 == 0 else 1
        return self.groups

    def _check_cases(self) -> None:
        if not _is_integer(self.seed, 0):
            _reject_value("the seed", "an integer of 0 or more", self.seed)
        if self.level not in LEVELS:
            raise CallError(format_unknown_name("level", self.level, LEVELS))
        for name, minimum in (("case", 0), ("max_failures", 1)):
            if (value := getattr(self, name)) is not None and not _is_integer(value, minimum):
                _reject_value(name, f"an integer of {minimum} or more", value)
        if not isinstance(self.outputs, Mapping):
            _reject_value("outputs", "a mapping from output names to profiles", self.outputs)

    def _check_execution(self) -> None:
        for name in ("contiguous", "repeatable", "checks_calls", "isolate"):
            if not isinstance(value := getattr(self, name), bool):
                _reject_value(name, "True or False", value)
        if not isinstance(self.gradients, bool | None):
            _reject_value("gradients", "True, False or None", self.gradients)
        for name in ("target", "arrays", "device"):
            if not isinstance(value := getattr(self, name), str | None):
                _reject_value(name, "a name", value)
        alignment, timeout = self.alignment, self.timeout
        if alignment is not None and not (_is_integer(alignment, 1) and alignment.bit_count() == 1):
            _reject_value("alignment", "a number of bytes that is a power of 2", alignment)
        if timeout is None:
            return
        seconds = float(timeout) if isinstance(timeout, Real) else math.nan
        if isinstance(timeout, bool) or not 0 < seconds <= MAX_TIMEOUT_SECONDS:
            _reject_value("timeout", f"over 0 and at most {MAX_TIMEOUT_SECONDS} seconds", timeout)
        if not self.isolate:
            raise CallError("a timeout needs isolation: only a worker process can be interrupted")

    def _check_job(self) -> None:
        if type(self.ranks) is not int or not 1 <= self.ranks <= MAX_RANKS:
            _reject_value("ranks", f"1 to {MAX_RANKS}", self.ranks)
        groups = self.group_count
        if type(groups) is not int or groups < 1 or self.ranks % groups:
            raise CallError(f"{self.ranks} ranks do not form {truncate_repr(groups)} equal groups")
        if self.engine not in ENGINES:
            raise CallError(format_unknown_name("engine", self.engine, ENGINES))


def _reject_value(name: str, expected: str, value: object) -> NoReturn:
    raise CallError(f"{name} must be {expected}, got {truncate_repr(value)}")


def _is_integer(value: object, minimum: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def _normalize_dims(dims: object) -> dict[str, tuple[int, ...]]:
    if dims is None:
        return {}
    if not isinstance(dims, Mapping) or not all(isinstance(name, str) for name in dims):
        _reject_value("dims", "a mapping from dim names to sizes, such as {'H': [4096]}", dims)
    normalized = {}
    for name, value in dims.items():
        sizes = list(value) if isinstance(value, Iterable) else [value]
        if not sizes or not all(_is_integer(size, 0) and size <= INT64_MAX for size in sizes):
            _reject_value(f"dims[{name!r}]", "a list of sizes from 0 to 2**63 - 1", value)
        normalized[name] = tuple(dict.fromkeys(map(int, sizes)))
    return normalized


def _normalize_items[Item](name: str, value: object, item_type: type[Item]) -> tuple[Item, ...]:
    """Return `value`, which is None, one item or an iterable of items, as a tuple."""
    if value is None:
        return ()
    if isinstance(value, item_type):
        return (value,)
    items = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(item, item_type) for item in items):
        expected = "scenario names" if item_type is str else "workloads, as read_workloads returns"
        _reject_value(name, f"a list of {expected}", value)
    return items
