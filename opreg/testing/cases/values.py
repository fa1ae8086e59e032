"""The value scenarios, and the generation of a call's inputs for one of them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from opreg.infer.rules.parser import parse_shape_pattern
from opreg.infer.selection import Argument
from opreg.infer.validity import ElementBounds
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.spec import OpSpec, Port
from opreg.model.tensor_type import TensorType
from opreg.model.workload import WorkloadArgument, WorkloadTensor
from opreg.numerics.cast import cast, make_array
from opreg.numerics.formatted import to_format
from opreg.numerics.storage import NDArray, get_integer_range
from opreg.support.arguments import flatten_argument, flatten_arguments
from opreg.testing.cases.distributions import NON_FINITE_KINDS, ElementSampler, is_narrow_integer
from opreg.testing.cases.records import HostArgument, HostTensor
from opreg.testing.cases.scenarios import NORMAL_VALUES, Scenario, SizeRequirements
from opreg.testing.cases.valid_values import can_satisfy_bounds, draw_valid_array

__all__ = [
    "UNUSED_ELEMENTS",
    "VALUE_SCENARIOS",
    "can_satisfy_bounds",
    "generate_array",
    "generate_inputs",
    "keeps_structure",
    "list_attention_inputs",
    "list_fallback_distributions",
    "make_literal_array",
]

_MAX_GROUPS = 4
_UNSTRUCTURED_KINDS = (NORMAL_VALUES, "positive mean", "bounded")


class _Distribution(NamedTuple):
    """The parsed form of `Scenario.values`."""

    kind: str
    group: str = ""
    """The index of the input group that gets the structure, or "" for all inputs."""
    restriction: str = ""
    """"non-negative" for the inputs that have `valid`, "positive" for all inputs, or ""."""

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*text.split(":"))

    def __str__(self) -> str:
        return ":".join(self).rstrip(":")


def _list_input_groups(spec: OpSpec) -> list[list[Port]]:
    """Group the unconstrained inputs by their shape rule.

    Structure goes to one group at a time: a row of -inf in both the mask and the values of an
    attention, for example, would leave nothing but NaN to compare.
    """
    groups: dict[str | None, list[Port]] = {}
    for port in spec.inputs:
        if not (port.values or port.valid):
            groups.setdefault(port.shape, []).append(port)
    ports = list(groups.values())
    return [flatten_arguments(ports[i::_MAX_GROUPS]) for i in range(min(len(ports), _MAX_GROUPS))]


def _has_group(index: int, kinds: tuple[str, ...], spec: OpSpec) -> bool:
    """Return whether an input of group `index` can have a dtype of one of `kinds`."""
    ports = flatten_arguments(_list_input_groups(spec)[index : index + 1])
    return any(DTYPES[dtype].kind in kinds for port in ports for dtype in spec.dtypes_of(port))


def _iter_group_scenarios(
    name: str, kind: str, dtype_kinds: tuple[str, ...], width: int = 4, *, is_large: bool = False
) -> Iterator[Scenario]:
    for index in range(_MAX_GROUPS):
        yield Scenario(
            name,
            values=str(_Distribution(kind, str(index))),
            requirements=SizeRequirements(min_rank=2, min_rows=3, min_last_dim=width),
            level="standard" if index else "quick",
            applies_to=partial(_has_group, index, dtype_kinds),
            combines_with_large_sizes=is_large,
        )


def _has_valid_input(spec: OpSpec) -> bool:
    return any(port.valid and not port.values for port in spec.inputs)


def _has_sentinels(spec: OpSpec) -> bool:
    return any(port.valid and port.valid.sentinels for port in spec.inputs)


def _has_narrow_input(spec: OpSpec) -> bool:
    dtypes = {dtype for port in spec.inputs if not port.valid for dtype in spec.dtypes_of(port)}
    return any(map(is_narrow_integer, dtypes))


def _has_mask_input(spec: OpSpec) -> bool:
    return any(set(spec.dtypes_of(port)) <= {"bool", "uint8", "int8"} for port in spec.inputs)


_FLOATS, _NUMBERS = ("float",), ("float", "complex", "int", "uint")
_ROWS = SizeRequirements(min_rows=3, min_last_dim=2)
_TILE = SizeRequirements(min_rows=17, min_last_dim=17)
UNUSED_ELEMENTS = Scenario(
    "unused elements", "small", level="standard", case_count=12, applies_to=_has_valid_input
)
"""Its cases have ordinary values, and `check_unused_elements` runs them again."""
VALUE_SCENARIOS = (
    Scenario("tiny values", values="tiny"),
    Scenario("large values", values="spread", requirements=_ROWS),
    Scenario("large values", "small", "spread", level="standard", case_count=6),
    Scenario("huge values", values="huge", requirements=SizeRequirements(min_last_dim=2)),
    Scenario("NaN and infinity", values="special"),
    Scenario("NaN and infinity", values="shared special", requirements=_ROWS, level="standard"),
    *_iter_group_scenarios("NaN and infinity", "shared special", _FLOATS),
    Scenario("ties", values="ties"),
    Scenario("zero rows", values="zeros", level="standard"),
    *_iter_group_scenarios("zero rows", "zero rows", _NUMBERS),
    Scenario("constant rows", values="constants", level="standard"),
    *_iter_group_scenarios("constant rows", "constant rows", _FLOATS),
    *_iter_group_scenarios("negative rows", "negative rows", ("float", "int")),
    *_iter_group_scenarios("large mean", "large mean", _FLOATS, 16),
    *_iter_group_scenarios(
        "masked rows", "masked rows", ("float", "bool", "int", "uint"), 16, is_large=True
    ),
    Scenario("masked rows", values="inverted mask", requirements=_ROWS, applies_to=_has_mask_input),
    Scenario("index extremes", values="minimum", applies_to=_has_valid_input),
    Scenario("index extremes", values="maximum", applies_to=_has_valid_input),
    UNUSED_ELEMENTS,
    *(
        Scenario("integer extremes", values=kind, requirements=_TILE, applies_to=_has_narrow_input)
        for kind in ("largest magnitude", "largest integer")
    ),
    Scenario("peaked rows", values="peak", requirements=_ROWS),
    Scenario("sentinels", values="sentinels", applies_to=_has_sentinels),
)


def list_fallback_distributions(spec: OpSpec, distribution: str) -> list[str]:
    """Return the distributions to try, in order, if the reference refuses `distribution`.

    The first ones keep its structure, and only restrict the signs.
    """
    restrictions = ["", "non-negative", "positive"] if _has_valid_input(spec) else ["", "positive"]
    candidates = [
        str(base._replace(restriction=restriction))
        for base in (_Distribution.parse(distribution), _Distribution(NORMAL_VALUES))
        for restriction in restrictions
    ]
    return [text for text in dict.fromkeys([*candidates, "bounded"]) if text != distribution]


def keeps_structure(original: str, fallback: str) -> bool:
    """Return whether a case with the distribution `fallback` still tests what `original` does."""
    kind, (fallback_kind, _, restriction) = original.split(":")[0], _Distribution.parse(fallback)
    if restriction == "positive" and kind in ("negative rows", "masked rows", "sentinels"):
        return False
    return kind in (fallback_kind, *_UNSTRUCTURED_KINDS)


def _get_static_shape(tensor_type: TensorType) -> tuple[int, ...]:
    return tuple[Any, ...](tensor_type.shape or ())


def make_literal_array(tensor_type: TensorType) -> NDArray:
    """Return the array for a type that carries its values."""
    return make_array(tensor_type.values, tensor_type.dtype or "").reshape(tensor_type.shape)


def generate_array(kind: str, tensor_type: TensorType, random: np.random.Generator) -> NDArray:
    """Draw one tensor that has no `valid` rules from the distribution `kind`."""
    dtype, shape = tensor_type.dtype or "", _get_static_shape(tensor_type)
    return ElementSampler(random).draw_array(kind, dtype, shape, is_positive=False)


def generate_inputs(
    spec: OpSpec,
    types: Sequence[Argument],
    bounds: Sequence[Sequence[ElementBounds] | None] | None,
    distribution: str,
    random: np.random.Generator,
    workload_inputs: Sequence[WorkloadArgument] | None = None,
) -> list[HostArgument]:
    """Generate the inputs of a call.

    Args:
        spec: The op.
        types: The type of each input, with static shapes.
        bounds: The result of `compute_element_bounds`, or None to ignore the `valid` rules.
        distribution: The `values` of a scenario, or one of its fallbacks.
        random: The source of the elements.
        workload_inputs: The workload's description of each input, if the call comes from one.
    """
    generator = _InputGenerator(spec, types, _Distribution.parse(distribution), random)
    inputs: list[HostArgument] = []
    for position, (port, argument) in enumerate(zip(spec.inputs, types, strict=True)):
        port_bounds = bounds[position] if bounds else None
        described = workload_inputs[position] if workload_inputs else None
        descriptions = (described,) if isinstance(described, WorkloadTensor) else described
        tensors: list[HostTensor] = []
        for index, tensor_type in enumerate(flatten_argument(argument)):
            array = generator.generate_tensor(
                port,
                tensor_type,
                port_bounds[index] if port_bounds else None,
                descriptions[index] if descriptions else None,
            )
            is_plain = tensor_type.format == ND
            tensors.append(array if is_plain else to_format(array, tensor_type.format))
        inputs.append(tuple(tensors) if port.kind == "dynamic" else next(iter(tensors), None))
    return inputs


class _InputGenerator:
    """Selects the distribution of each tensor of one call, in port order."""

    def __init__(
        self,
        spec: OpSpec,
        types: Sequence[Argument],
        distribution: _Distribution,
        random: np.random.Generator,
    ) -> None:
        self._distribution, self._random = distribution, random
        self._sampler = ElementSampler(random)
        self._has_float16 = any(tensor.dtype == "float16" for tensor in flatten_arguments(types))
        self._has_structured_float = False
        self._structured_ports = list(spec.inputs)
        if distribution.group:
            self._structured_ports = _list_input_groups(spec)[int(distribution.group)]
        if distribution.kind in NON_FINITE_KINDS:
            # A mask applies to scores, so rows of -inf in the values are not one.
            factors = list_attention_inputs(spec)[: 3 if distribution.kind == "masked rows" else 2]
            self._structured_ports = [p for p in self._structured_ports if p not in factors]

    def generate_tensor(
        self,
        port: Port,
        tensor_type: TensorType,
        bounds: ElementBounds | None,
        description: WorkloadTensor | None,
    ) -> NDArray:
        kind, _, restriction = self._distribution
        dtype, shape = tensor_type.dtype or "", _get_static_shape(tensor_type)
        if description and description.values is not None:
            return make_array(description.values, dtype).reshape(shape)
        if port.values:
            return make_literal_array(tensor_type)
        value_range = description.value_range if description else None
        if bounds:
            narrowed = _narrow_bounds(bounds, value_range)
            bounds = narrowed if can_satisfy_bounds(port, tensor_type, narrowed) else bounds
            restriction = "positive" if kind == "bounded" else restriction
            kind = "minimum" if kind == "peak" else kind
            array = draw_valid_array(port, tensor_type, bounds, kind, restriction, self._random)
        elif value_range and dtype != "string":
            array = _draw_from_range(*value_range, dtype, shape, self._random)
        else:
            own_kind = self._select_kind(port, dtype)
            # With positive other operands, products such as attention scores are negative too.
            is_positive = restriction == "positive" or (
                kind == "negative rows" and own_kind != kind and DTYPES[dtype].kind == "float"
            )
            array = self._sampler.draw_array(own_kind, dtype, shape, is_positive)
        if description and (required := description.required_values[: array.size]):
            indices = self._random.choice(array.size, len(required), replace=False)
            array.reshape(-1)[indices] = make_array(required, dtype)
        return array

    def _select_kind(self, port: Port, dtype: str) -> str:
        kind = self._distribution.kind
        if port not in self._structured_ports:
            return NORMAL_VALUES
        if DTYPES[dtype].kind not in ("float", "complex"):
            return kind
        # The product of two such tensors would overflow or change its sign in a correct kernel too.
        is_single = kind in ("large mean", "negative rows") or (
            kind in ("huge", "spread") and self._has_float16
        )
        if is_single and self._has_structured_float:
            return NORMAL_VALUES
        self._has_structured_float = True
        return kind


def list_attention_inputs(spec: OpSpec) -> list[Port]:
    """Return the first three float inputs, if they have the shapes of an attention.

    Queries and keys stay finite: adding -inf correctly masks their product, and NaN survives it.
    """
    ports = [
        port
        for port in spec.inputs
        if any(DTYPES[dtype].kind == "float" for dtype in spec.dtypes_of(port))
    ][:3]
    patterns = [parse_shape_pattern(port.shape) for port in ports if port.shape]
    if len(patterns) < 3 or len({len(pattern) for pattern in patterns}) > 1 or len(patterns[0]) < 2:
        return []
    query, key, _ = patterns
    has_common_width = query[-1].name == key[-1].name and not query[-1].starred
    is_elementwise = len(query) == 2 and ports[0].shape == ports[1].shape
    return ports if has_common_width and not is_elementwise else []


def _narrow_bounds(bounds: ElementBounds, value_range: tuple[float, float] | None) -> ElementBounds:
    if value_range is None or not np.isfinite(np.array(value_range, float)).all():
        return bounds
    low, high = value_range
    return bounds._replace(
        min=low if bounds.min is UNKNOWN else np.maximum(bounds.min, low),
        max=high if bounds.max is UNKNOWN else np.minimum(bounds.max, high),
    )


def _draw_from_range(
    low: float, high: float, dtype: str, shape: tuple[int, ...], random: np.random.Generator
) -> NDArray:
    """Draw uniformly from a workload's closed range. An end that is not finite occurs as such."""
    if DTYPES[dtype].kind not in ("float", "complex"):
        limits = (0, 1) if dtype == "bool" else get_integer_range(dtype)
        low, high = (int(max(limits[0], min(limits[1], end))) for end in (low, high))
        storage = "i8" if min(low, high) < 0 else "u8"
        return cast(random.integers(min(low, high), max(low, high), shape, storage, True), dtype)
    ends = np.array([low, high], float)
    if not (is_finite := np.isfinite(ends)).any() and str(low) == str(high):
        return cast(np.full(shape, low), dtype)
    start, stop = np.where(is_finite, ends, ends[is_finite].sum() + np.array([-2, 2]))
    weights = random.random(shape)
    values = np.array(start if start == stop else start * (1 - weights) + stop * weights)
    values = np.broadcast_to(values, shape).copy()
    specials = ends[~is_finite][: values.size]
    values.reshape(-1)[random.choice(values.size, specials.size, replace=False)] = specials
    return cast(values, dtype)
