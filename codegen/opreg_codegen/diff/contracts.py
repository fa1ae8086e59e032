"""Comparison of two specs of one op."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from opreg.define.key_table import KeyTable
from opreg.define.keys import ITEM_KEYS, OP_KEYS
from opreg.define.source_formats import (
    NATIVE_SOURCE,
    are_defaults_different,
    are_kinds_different,
    are_types_different,
    get_comparable_aspects,
    get_exclusive_values,
    get_member_types,
    get_source,
    get_unnamed_outputs,
    have_same_format,
)
from opreg.model.attrs import Attr
from opreg.model.dtypes import ALL_DTYPES
from opreg.model.spec import OpSpec, Port, Region, Requirement, Target
from opreg.support.messages import format_count, join_words, truncate_repr
from opreg_codegen.diff.combinations import (
    Side,
    find_exclusive_combinations,
    get_port_dtypes,
    get_port_formats,
)
from opreg_codegen.diff.difference import Difference
from opreg_codegen.diff.locations import locate_op_item

type _Item = Port | Attr | Region

_KIND_PREFIXES = {"inputs": "port", "outputs": "port", "attrs": "attr", "regions": "region"}
"""The start of `Difference.kind` for each section, in the order of the report."""


class _Change(NamedTuple):
    """A difference, without the op and item that it belongs to."""

    kind: str
    left: object
    right: object
    message: str
    is_breaking: bool = True


def compare_specs(left: OpSpec, right: OpSpec) -> list[Difference]:
    """Return every difference in the comparable aspects. Of two versions, `left` is the older."""
    return _SpecComparator(left, right).find_differences()


class _SpecComparator:
    def __init__(self, left: OpSpec, right: OpSpec) -> None:
        self._left, self._right = left, right
        self._is_same_format = have_same_format(left, right)
        self._are_both_native = get_source(left) == get_source(right) == NATIVE_SOURCE
        self._aspects = get_comparable_aspects(left, right)
        self._differences: list[Difference] = []
        self._port_names: dict[str, str] = {}
        """The right side's name for each port of the left side that both have."""
        self._has_wider_input = False

    def find_differences(self) -> list[Difference]:
        left, right = self._left, self._right
        for section in _KIND_PREFIXES:
            if section in self._aspects:
                for left_item, right_item in self._match_items(section):
                    self._compare_items(section, left_item, right_item)
        if not any(difference.breaking for difference in self._differences):
            self._compare_argument_orders()
        self._compare_combinations(None, None)
        if "targets" in self._aspects:
            self._compare_targets()
        if "require" in self._aspects:
            self._compare_requirements("require", left.require, right.require)
        if "shapes" in self._aspects:
            self._compare_lets()
        if "traits" in self._aspects:
            self._compare_traits()
        if "effect" in self._aspects and left.effect != right.effect:
            message = f"the effect is {left.effect or 'none'}, but {right.effect or 'none'}"
            self._add_difference(_Change("effect", left.effect, right.effect, message), "")
        if self._are_both_native:
            for name, change in _compare_generic_keys(OP_KEYS, left, right):
                self._add_difference(change._replace(message=f"it {change.message}"), name)
        return self._differences

    def _add_difference(
        self, change: _Change, section: str, left_name: str = "", right_name: str = ""
    ) -> None:
        self._differences.append(
            Difference(
                self._left.name,
                change.kind,
                section,
                left_name or right_name,
                change.left,
                change.right,
                change.message,
                locate_op_item(self._left, section, left_name),
                locate_op_item(self._right, section, right_name),
                change.is_breaking,
            )
        )

    def _match_items(self, section: str) -> list[tuple[_Item, _Item]]:
        """Return the items that both sides have, and report missing, renamed and moved ones."""
        lefts: Sequence[_Item] = getattr(self._left, section)
        rights: Sequence[_Item] = getattr(self._right, section)
        prefix, noun = _KIND_PREFIXES[section], section.removesuffix("s")
        has_names = section == "attrs" or "port_names" in self._aspects
        is_ordered = section != "attrs" or "attr_order" in self._aspects
        pairs = (
            _align_items(lefts, rights, is_ordered) if has_names else [*zip_longest(lefts, rights)]
        )
        unnamed: frozenset[str] = frozenset()
        if section == "outputs":
            unnamed = get_unnamed_outputs(self._left) | get_unnamed_outputs(self._right)
            if "ref_order" not in self._aspects:
                pairs, is_ordered = _align_outputs(self._left, self._right), False
        matches = [(left, right) for left, right in pairs if left and right]
        last_matched_index = max((rights.index(right) for _, right in matches), default=-1)
        for left, right in pairs:
            if left and not right:
                message = f"{noun} {left.name} is missing"
                change = _Change(f"{prefix}_missing", left.name, None, message)
                self._add_difference(change, section, left.name)
            elif right and not left:
                is_last = rights.index(right) > last_matched_index or not is_ordered
                is_compatible = _is_optional(right) and is_last and section != "outputs"
                message = f"{noun} {right.name} is not here, but is"
                change = _Change(f"{prefix}_missing", None, right.name, message, not is_compatible)
                self._add_difference(change, section, "", right.name)
            elif left and right and left.name != right.name and has_names:
                if unnamed & {left.name, right.name} and not self._is_same_format:
                    continue
                message = f"{noun} {left.name} is called {right.name}"
                change = _Change(f"{prefix}_renamed", left.name, right.name, message)
                self._add_difference(change, section, left.name, right.name)
        old = tuple(left.name for left, _ in matches)
        new = tuple(left.name for left, _ in sorted(matches, key=lambda m: rights.index(m[1])))
        if is_ordered and old != new:
            message = f"the {section} are in the order {', '.join(old)}, but {', '.join(new)}"
            self._add_difference(_Change(f"{prefix}_order", old, new, message), section)
        return matches

    def _compare_argument_orders(self) -> None:
        """Compare the positional arguments of a format that interleaves inputs and attrs."""
        old, new = (getattr(s.location, "argument_order", ()) for s in (self._left, self._right))
        if self._is_same_format and new[: len(old)] != old:
            message = f"the positional arguments are {', '.join(old)}, but {', '.join(new)}"
            self._add_difference(_Change("port_order", old, new, message), "inputs")

    def _compare_items(self, section: str, left: _Item, right: _Item) -> None:
        changes: list[_Change] = []
        if isinstance(left, Attr) and isinstance(right, Attr):
            changes += self._compare_attrs(left, right)
        elif not isinstance(left, Attr) and not isinstance(right, Attr):
            changes += self._compare_arities(section, left, right)
        if self._are_both_native:
            changes += self._compare_native_keys(section, left, right)
        if isinstance(left, Port) and isinstance(right, Port):
            self._port_names.setdefault(left.name, right.name)
            changes += self._compare_ports(section, left, right)
        for change in changes:
            message = f"{section.removesuffix('s')} {left.name} {change.message}"
            self._add_difference(change._replace(message=message), section, left.name, right.name)

    def _compare_arities(
        self, section: str, left: Port | Region, right: Port | Region
    ) -> Iterator[_Change]:
        if are_kinds_different(section, left.kind, right.kind, self._aspects):
            compatible = (
                ("optional", "required") if section == "outputs" else ("required", "optional")
            )
            yield _Change(
                f"{_KIND_PREFIXES[section]}_kind",
                left.kind,
                right.kind,
                f"is {left.kind}, but {right.kind}",
                (left.kind, right.kind) != compatible,
            )

    def _compare_native_keys(self, section: str, left: _Item, right: _Item) -> Iterator[_Change]:
        """Compare what only opreg's own format can express, such as `valid`."""
        yield from (change for _, change in _compare_generic_keys(ITEM_KEYS[section], left, right))
        old, new = _get_derived_values(self._left, left), _get_derived_values(self._right, right)
        for label in old | new:
            if old.get(label) != new.get(label):
                yield _make_generic_change(label, old.get(label), new.get(label), True)

    def _compare_ports(self, section: str, left: Port, right: Port) -> Iterator[_Change]:
        dtypes = (
            get_port_dtypes(self._left, left, self._right),
            get_port_dtypes(self._right, right, self._left),
        )
        if "dtypes" in self._aspects and (self._is_same_format or ALL_DTYPES not in dtypes):
            yield from self._compare_sets("dtypes", section, *dtypes)
        if "formats" in self._aspects:
            formats = get_port_formats(self._left, left), get_port_formats(self._right, right)
            yield from self._compare_sets("formats", section, *formats)
        rules = (("shape", left.shape, right.shape), ("count", left.count, right.count))
        for key, old, new in rules if "shapes" in self._aspects else ():
            if old != new and (self._is_same_format or (old and new)):
                message = f"has {key} {old or 'any'}, but {new or 'any'}"
                is_breaking = (new if section == "inputs" else old) is not None
                yield _Change(key, old, new, message, is_breaking)
        if "values" in self._aspects and left.values != right.values:
            message = f"has its values {'read, but not' if left.values else 'unread, but read'}"
            yield _Change("values", left.values, right.values, message, right.values)

    def _compare_sets(
        self, kind: str, section: str, old: Sequence[str], new: Sequence[str]
    ) -> Iterator[_Change]:
        """Compare dtypes or formats. The change's values are those that only each side takes."""
        removed, added = get_exclusive_values(self._left, old, self._right, new)
        if removed or added:
            self._has_wider_input |= section == "inputs" and bool(added)
            message = _describe_set_change(
                join_words(removed, "and") if removed else "",
                join_words(added, "and") if added else "",
            )
            # A new result type is compatible if only a new kind of call can produce it.
            is_breaking = bool(removed) or (section == "outputs" and not self._has_wider_input)
            yield _Change(kind, removed, added, message, is_breaking)

    def _compare_attrs(self, left: Attr, right: Attr) -> Iterator[_Change]:
        aspects = self._aspects
        if are_types_different(left, right, aspects):
            is_wider = get_member_types(left, aspects) <= get_member_types(right, aspects)
            message = f"is {left.type}, but {right.type}"
            yield _Change("attr_type", left.type, right.type, message, not is_wider)
        if left.required != right.required and "required" in aspects:
            message = "is required, but optional" if left.required else "is optional, but required"
            yield _Change("attr_required", left.required, right.required, message, right.required)
        if are_defaults_different(left, right, aspects):
            old, new = _format_value(left.default), _format_value(right.default)
            message = f"defaults to {old}, but to {new}"
            yield _Change("attr_default", left.default, right.default, message, not left.required)
        limits = [(attr.min, attr.max, frozenset(attr.choices)) for attr in (left, right)]
        if "limits" in aspects and limits[0] != limits[1]:
            old, new = _format_limits(left), _format_limits(right)
            message = f"takes {old}, but {new}"
            yield _Change("attr_limits", old, new, message, _is_narrower(right, left))

    def _compare_targets(self) -> None:
        old, new = ({t.name: t for t in spec.targets} for spec in (self._left, self._right))
        if not (self._is_same_format or (old and new)):
            return
        # An op that lists no target runs on all of them.
        for name in old | new:
            if name not in new:
                change = _Change(
                    "target_missing", name, None, f"target {name} is missing", bool(new)
                )
                self._add_difference(change, "targets", name)
            elif name not in old:
                message = f"target {name} is not here, but is"
                change = _Change("target_missing", None, name, message, not old)
                self._add_difference(change, "targets", "", name)
            else:
                self._compare_combinations(old[name], new[name])
                if "require" in self._aspects:
                    self._compare_requirements(
                        "targets", old[name].require, new[name].require, name
                    )

    def _compare_combinations(
        self, left_target: Target | None, right_target: Target | None
    ) -> None:
        left, right = Side(self._left, left_target), Side(self._right, right_target)
        is_comparable = self._aspects >= {"inputs", "outputs", "dtypes", "combinations"}
        if not is_comparable or left.constraints == right.constraints:
            return
        section, name = ("targets", left_target.name) if left_target else ("rows", "")
        try:
            removed, added = find_exclusive_combinations(
                left, right, self._port_names, "formats" in self._aspects
            )
        except ValueError as error:
            message = f"the combinations of dtypes are not compared, as {error}, with those"
            self._add_difference(_Change("combinations", None, None, message), section, name, name)
            return
        if removed or added:
            description = _describe_set_change(_summarize_rows(removed), _summarize_rows(added))
            message = f"on {name} it {description}" if name else f"it {description}"
            change = _Change("combinations", removed, added, message, bool(removed))
            self._add_difference(change, section, name, name)

    def _compare_requirements(
        self, section: str, old: Sequence[Requirement], new: Sequence[Requirement], target: str = ""
    ) -> None:
        old_rules, new_rules = ([item.rule for item in side] for side in (old, new))
        subject = f"on {target} it" if target else "it"
        changes = [
            _Change("require", rule, None, f"{subject} requires {rule}, which it does not", False)
            for rule in old_rules
            if rule not in new_rules
        ] + [
            _Change("require", None, rule, f"{subject} does not require {rule}, which it does")
            for rule in new_rules
            if rule not in old_rules
        ]
        for change in changes:
            self._add_difference(change, section, target, target)

    def _compare_lets(self) -> None:
        new_rules = dict(self._right.let)
        for name, old in self._left.let:
            if (new := new_rules.get(name, old)) != old:
                change = _Change("let", old, new, f"{name} is {old}, but {new}")
                self._add_difference(change, "let", name, name)

    def _compare_traits(self) -> None:
        left, right = self._left, self._right
        for field, may_grow in (
            ("traits", False),
            ("parents", bool(left.parents)),  # An op with no parents may be nested anywhere.
            ("interfaces", True),
        ):
            old, new = getattr(left, field), getattr(right, field)
            if set(old) != set(new):
                message = f"the {field} are {join_words(old, 'and')}, but {join_words(new, 'and')}"
                is_breaking = not (may_grow and set(old) < set(new))
                self._add_difference(_Change("traits", old, new, message, is_breaking), field)


def _align_items(
    lefts: Sequence[_Item], rights: Sequence[_Item], is_ordered: bool
) -> list[tuple[_Item | None, _Item | None]]:
    """Pair items by name. Two unmatched items with the same index and type are a rename."""
    rights_by_name = {item.name: item for item in rights}
    left_names = {item.name for item in lefts}
    unmatched = {index: item for index, item in enumerate(rights) if item.name not in left_names}
    pairs: list[tuple[_Item | None, _Item | None]] = []
    for index, left in enumerate(lefts):
        right = rights_by_name.get(left.name)
        is_candidate = right is None and is_ordered and index in unmatched
        if is_candidate and getattr(left, "type", None) == getattr(unmatched[index], "type", None):
            right = unmatched.pop(index)
        pairs.append((left, right))
    return pairs + [(None, item) for item in unmatched.values()]


def _align_outputs(left: OpSpec, right: OpSpec) -> list[tuple[_Item | None, _Item | None]]:
    """Pair the refs by name, and the other outputs by position."""

    def select_outputs(spec: OpSpec, are_refs: bool) -> list[Port]:
        return [port for index, port in enumerate(spec.outputs) if (index in spec.refs) == are_refs]

    return [
        *zip_longest(select_outputs(left, False), select_outputs(right, False)),
        *_align_items(select_outputs(left, True), select_outputs(right, True), is_ordered=False),
    ]


def _compare_generic_keys(
    keys: KeyTable, left: object, right: object
) -> Iterator[tuple[str, _Change]]:
    """Yield the name and the change of each differing key that has no dedicated comparison."""
    for field, key in keys.by_field.items():
        old, new = getattr(left, field), getattr(right, field)
        if key.diff == "generic" and not key.type.are_equivalent(old, new):
            is_breaking = key.type.is_breaking_change(old, new)
            yield key.name, _make_generic_change(key.name, old, new, is_breaking)


def _make_generic_change(label: str, old: object, new: object, is_breaking: bool) -> _Change:
    message = f"has {label} {_format_value(old)}, but {_format_value(new)}"
    return _Change("other", old, new, message, is_breaking)


def _get_derived_values(spec: OpSpec, item: _Item) -> dict[str, object]:
    """Return, by label, what an item takes from its declarations or from its type variable."""
    if isinstance(item, Attr):
        return {"uses": item.uses}
    if not isinstance(item, Port) or not isinstance(item.dtype, str):
        return {}
    variable = spec.get_type_variable(item.dtype)
    default_ports = (p.name for p in spec.inputs + spec.outputs if p.dtype == variable.default)
    return {
        "its dtype from": variable.attr or variable.rule,
        "its default dtype from": variable.default and next(default_ports, variable.default),
    }


def _describe_set_change(removed: str, added: str) -> str:
    phrases = [
        removed and f"takes {removed}, which it lacks",
        added and f"lacks {added}, which it takes",
    ]
    return ", and ".join(filter(None, phrases))


def _summarize_rows(rows: Sequence[str]) -> str:
    if not rows:
        return ""
    return f"{format_count(len(rows), 'combination')} ({rows[0]}{'; ...' if rows[1:] else ''})"


def _format_value(value: object) -> str:
    if type(value) is tuple:
        return f"[{', '.join(map(_format_value, value))}]"
    return "nothing" if value is None else truncate_repr(value)


def _format_limits(attr: Attr) -> str:
    phrases = [join_words(map(repr, attr.choices))] if attr.choices else []
    bounds = (("at least", attr.min), ("at most", attr.max))
    phrases += [f"{relation} {bound}" for relation, bound in bounds if bound is not None]
    return " and ".join(phrases) or "any value"


def _is_optional(item: _Item) -> bool:
    return not item.required if isinstance(item, Attr) else item.kind == "optional"


def _is_narrower(new: Attr, old: Attr) -> bool:
    if new.min is not None and (old.min is None or new.min > old.min):
        return True
    if new.max is not None and (old.max is None or new.max < old.max):
        return True
    return bool(new.choices) and not (old.choices and set(old.choices) <= set(new.choices))
