"""Selection of the pairs of definitions to compare."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import PurePath

from opreg.define.source_formats import NATIVE_SOURCE, get_source, have_same_format
from opreg.model.names import to_function_name
from opreg.model.spec import OpSpec

type Pair = tuple[OpSpec, OpSpec]


def pair_within_tree(specs: Sequence[OpSpec]) -> Iterator[Pair]:
    """Pair each definition in one tree with the primary definition of its op in another format.

    The primary one is a prototype, or else one of opreg's own. It must be in the same op
    directory, which is the directory of the primary definition or the parent of that.
    """
    for group in _group_by_name(specs).values():
        primaries = (
            [spec for spec in group if get_source(spec).is_prototype]
            or [spec for spec in group if get_source(spec) == NATIVE_SOURCE]
            or group[:1]
        )
        for spec in group:
            candidates = [primary for primary in primaries if not have_same_format(primary, spec)]
            yield from ((primary, spec) for primary in _find_nearest(spec, candidates))


def pair_between_sides(lefts: Sequence[OpSpec], rights: Sequence[OpSpec]) -> Iterator[Pair]:
    """Pair the ops of two sides by name or alias. Among namesakes, pair the most similar."""
    rights_by_name = _group_by_name(rights)
    for name, left_group in _group_by_name(lefts).items():
        right_group = rights_by_name.get(name, [])
        pairs = [
            (left, right) for left in left_group for right in _find_most_similar(left, right_group)
        ]
        yield from pairs
        paired_ids = {id(right) for _, right in pairs}
        for right in right_group:
            if id(right) not in paired_ids:
                yield from ((left, right) for left in _find_most_similar(right, left_group))
    yield from _pair_by_alias(lefts, rights)


def _pair_by_alias(lefts: Sequence[OpSpec], rights: Sequence[OpSpec]) -> Iterator[Pair]:
    """Another ecosystem may spell a name differently, or have one definition for several ops."""

    def get_match_keys(spec: OpSpec) -> list[object]:
        return [*spec.aliases, to_function_name(spec.name)]

    common_names = _group_by_name(lefts).keys() & _group_by_name(rights)
    rights_by_key: dict[object, list[OpSpec]] = {}
    for right in rights:
        for key in get_match_keys(right):
            rights_by_key.setdefault(key, []).append(right)
    for left in lefts:
        matches = {id(r): r for key in get_match_keys(left) for r in rights_by_key.get(key, ())}
        for right in matches.values():
            is_unpaired = {left.name, right.name} - common_names
            if (
                is_unpaired
                and (left.aliases or right.aliases)
                and not have_same_format(left, right)
            ):
                yield left, right


def _group_by_name(specs: Sequence[OpSpec]) -> dict[str, list[OpSpec]]:
    groups: dict[str, list[OpSpec]] = {}
    for spec in specs:
        groups.setdefault(spec.name, []).append(spec)
    return groups


def _get_directory_parts(spec: OpSpec) -> tuple[str, ...]:
    return PurePath(os.path.abspath(spec.location.file)).parent.parts


def _count_common_prefix(left: Sequence[str], right: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(operator.eq, left, right))))


def _select_best(specs: list[OpSpec], score: Callable[[OpSpec], tuple[int, ...]]) -> list[OpSpec]:
    """Return all of `specs` that have the highest score."""
    best_score = max(map(score, specs), default=None)
    return [spec for spec in specs if score(spec) == best_score]


def _find_nearest(spec: OpSpec, primaries: list[OpSpec]) -> list[OpSpec]:
    def get_common_depth(primary: OpSpec) -> int:
        return _count_common_prefix(_get_directory_parts(primary), _get_directory_parts(spec))

    candidates = [p for p in primaries if get_common_depth(p) >= len(_get_directory_parts(p)) - 1]
    return _select_best(candidates, lambda primary: (get_common_depth(primary),))


def _find_most_similar(spec: OpSpec, candidates: list[OpSpec]) -> list[OpSpec]:
    reversed_path = PurePath(spec.location.file).parts[::-1]

    def score_similarity(candidate: OpSpec) -> tuple[int, ...]:
        reversed_candidate_path = PurePath(candidate.location.file).parts[::-1]
        return (
            have_same_format(candidate, spec),
            candidate.dialect == spec.dialect,
            _count_common_prefix(reversed_path, reversed_candidate_path),
            -len(reversed_candidate_path),
            candidate == spec,
        )

    return _select_best(candidates, score_similarity)
