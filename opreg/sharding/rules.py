"""Derives which dims of a node's operands and results can be sharded together.

An op's `splits` and `sums` only name dims. Their locations in one node are found by evaluating the
op's own shape rules with substituted sizes, so the method covers everything that rules can express.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from opreg.graph.nodes import Node
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import DTYPES
from opreg.model.spec import Port
from opreg.model.tensor_type import TensorType
from opreg.numerics.reduction import REDUCTIONS
from opreg.runtime.inputs import get_input_types
from opreg.sharding.local_types import is_shardable
from opreg.sharding.shape_probe import WINDOW_SIZE, DimSizes, ShapeProbe, TensorDim
from opreg.support.arguments import flatten_argument, map_argument

_SAMPLE_SIZES = (720720, 96, 48, 4, 2)  # Highly composite, for rules that require divisibility.


@dataclass(frozen=True, eq=False)
class Loop:
    """One dim of a node's iteration space. Each tensor has at most one dim in a loop."""

    size: int | None
    operands: tuple[TensorDim, ...]
    results: tuple[TensorDim, ...]
    summed_results: frozenset[int]
    """The indices of the results that are sums over the loop."""
    addends: frozenset[int]
    """The indices of the operands that those sums must include only once, such as a bias."""
    is_widened: bool
    """Whether the node must run on float32 so that partial sums cannot overflow."""


def widen_type(tensor: TensorType) -> TensorType:
    """Replace a float dtype that has less range than float32 with float32."""
    dtype = DTYPES.get(tensor.dtype or "")
    if dtype is None or dtype.kind != "float" or dtype.name in ("bfloat16", "float32", "float64"):
        return tensor
    return TensorType.create_unchecked("float32", tensor.shape, tensor.format)


def has_sharding_rule(node: Node) -> bool:
    """Return True if the node's op declares a sharding rule that applies to the node."""
    spec = node.spec
    is_declared = spec.splits or spec.sums or "elementwise" in spec.traits
    is_ranked = all(value.type.shape is not None for value in node.operands + node.results)
    return bool(is_declared) and is_ranked and not (spec.effect or spec.regions or spec.refs)


class ShardingRule:
    """The loops of a node. They also apply to every node with the same op, types and attrs."""

    def __init__(self, node: Node) -> None:
        self._spec, self._operator = node.spec, node.bound_operator
        self._operands, self._results = node.operands, node.results
        checker = self._operator.get_checker(None)
        input_types = get_input_types(checker, node.operand_groups)
        self._probe = ShapeProbe(checker, input_types, node.keyword_values)
        pairs = zip(self._spec.inputs, input_types, strict=True)
        self._ports = [port for port, argument in pairs for _ in flatten_argument(argument)]
        self._has_long_input = any(
            len(flatten_argument(types)) > WINDOW_SIZE for types in input_types
        )
        self._global_results = self._probe.infer_results({})
        self._allowed: dict[frozenset[tuple[Loop, frozenset[int]]], bool] = {}
        self.loops = self._find_loops()

    def allows_shards(self, shard_sizes: Mapping[Loop, frozenset[int]]) -> bool:
        """Return True if the op accepts all these shard sizes and infers matching result shards."""
        key = frozenset(shard_sizes.items())
        if key not in self._allowed:
            self._allowed[key] = all(
                self._infers_matching_shards(dict(zip(shard_sizes, sizes, strict=True)))
                for sizes in product(*shard_sizes.values())
            )
        return self._allowed[key]

    def _infers_matching_shards(self, loop_sizes: Mapping[Loop, int]) -> bool:
        if self._global_results is None:
            return False
        shapes = [shape.copy() for shape in self._global_results.shapes]
        for loop, size in loop_sizes.items():
            for tensor, dim in loop.results:
                shapes[tensor][dim] = size
        sizes = {dim: size for loop, size in loop_sizes.items() for dim in loop.operands}
        # If an operand's valid range changes, its values index a sharded dim.
        return self._probe.infer_results(sizes) == (shapes, self._global_results.bounds)

    def _find_loops(self) -> list[Loop]:
        loops, visited = [], set[TensorDim]()
        # Each search is linear in the operand count, so their number is bounded for each port.
        search_counts: Counter[tuple[str, int]] = Counter()
        for seed, size in self._probe.sizes.items():
            port_dim = self._ports[seed[0]].name, seed[1]
            if seed not in visited and size not in (0, 1) and search_counts[port_dim] < WINDOW_SIZE:
                search_counts[port_dim] += 1
                if loop := self._find_loop(seed, visited):
                    loops.append(loop)
        return loops

    def _find_loop(self, seed: TensorDim, visited: set[TensorDim]) -> Loop | None:
        """Return the loop that contains `seed`, if it has one, and add its dims to `visited`."""
        spec, probe, size = self._spec, self._probe, self._probe.sizes[seed]
        erased = _erase_candidate_dims(probe, seed)
        samples = (size, size * 2, size // 2) if type(size) is int else ()
        accepted = (
            sample
            for sample in dict.fromkeys([*samples, *_SAMPLE_SIZES])
            if sample > 1 and probe.accepts_sizes(erased | {seed: sample})
        )
        first, second = next(accepted, None), next(accepted, None)
        if first is None or second is None:
            return None
        trials = {sample: erased | {seed: sample} for sample in (first, second)}
        input_names = [port.name for port in spec.inputs]
        is_summed = self._is_named([name for name in spec.sums if name not in input_names], trials)
        if not (is_summed or "elementwise" in spec.traits or self._is_named(spec.splits, trials)):
            return None
        windows = self._get_windows(seed)
        tied_dims = [_find_tied_dims(window, seed, first, second) for window in windows]
        operand_dims = list(dict.fromkeys(dim for dims in tied_dims for dim in dims))
        visited.update(operand_dims)
        result_dims = self._find_result_dims(operand_dims, (first, second))
        if result_dims is None:
            return None
        if not self._are_known_equal(operand_dims) and any(
            window.accepts_sizes(dict.fromkeys(dims, first) | {dim: 1})
            for window, dims in zip(windows, tied_dims, strict=True)
            for dim in dims
        ):
            return None  # One dim could be 1 at run time, and be broadcast to the others.
        return self._make_loop(operand_dims, result_dims, is_summed)

    def _get_windows(self, seed: TensorDim) -> list[ShapeProbe]:
        """Return the calls in which to search for tied dims.

        That search is quadratic in the operand count, so a long dynamic input is searched in
        windows, unless the op's contract depends on its length.
        """
        if self._has_long_input:
            windows = list(self._probe.iter_windows(seed[0]))
            if len({dim for window in windows for dim in window.sizes}) == len(self._probe.sizes):
                return windows
        return [self._probe]

    def _is_named(self, names: Sequence[str], trials: Mapping[int, DimSizes]) -> bool:
        """Return True if an element of one of `names` equals the seed's size in every trial."""
        for name in names:
            matches = []
            for seed_size, sizes in trials.items():
                values = self._probe.evaluate_name(self._operator, name, sizes)
                matches.append({index for index, value in enumerate(values) if value == seed_size})
            if set.intersection(*matches):
                return True
        return False

    def _find_result_dims(
        self, operand_dims: list[TensorDim], samples: Sequence[int]
    ) -> list[TensorDim] | None:
        """Return the result dims that have the size of `operand_dims` for every sample."""
        matches = []
        for sample in samples:
            if (inferred := self._probe.infer_results(dict.fromkeys(operand_dims, sample))) is None:
                return None
            matches.append(
                {
                    (tensor, dim)
                    for tensor, shape in enumerate(inferred.shapes)
                    for dim, size in enumerate(shape)
                    if size == sample
                }
            )
        return sorted(set.intersection(*matches))

    def _are_known_equal(self, dims: list[TensorDim]) -> bool:
        sizes = [self._probe.sizes[dim] for dim in dims]
        return len(dims) == 1 or (sizes[0] is not UNKNOWN and sizes.count(sizes[0]) == len(sizes))

    def _make_loop(
        self, operand_dims: list[TensorDim], result_dims: list[TensorDim], is_summed: bool
    ) -> Loop | None:
        """Return the loop over these dims, or None if sharding it could change the results."""
        ports = self._ports
        sharded_operands = {tensor for tensor, _ in operand_dims}
        sharded_results = {tensor for tensor, _ in result_dims}
        summed_results = frozenset(range(len(self._results))) - sharded_results
        sums = [self._results[tensor] for tensor in summed_results]
        addends = frozenset(
            tensor
            for tensor, port in enumerate(ports)
            if sums and tensor not in sharded_operands and not port.values
        )
        affected = [self._operands[tensor] for tensor in (*sharded_operands, *addends)]
        is_widened = any(widen_type(value.type) != value.type for value in sums)
        is_sound = (
            (len(sharded_operands), len(sharded_results)) == (len(operand_dims), len(result_dims))
            and all(is_shardable(value.type) for value in affected + self._results)
            and not any(_has_positional_values(ports[tensor]) for tensor in sharded_operands)
            and (is_summed or not sums)
            and all(
                DTYPES[value.type.dtype or ""].kind in REDUCTIONS["sum"].dtype_kinds
                for value in sums
            )
            # An operand that `sums` does not name could scale the sum instead of adding to it.
            and all(ports[tensor].name in self._spec.sums for tensor in addends)
            and (not is_widened or self._can_widen())
        )
        if not is_sound:
            return None
        sizes = [self._probe.sizes[dim] for dim in operand_dims]
        sizes += [(self._results[tensor].type.shape or ())[dim] for tensor, dim in result_dims]
        static_sizes = [size for size in sizes if type(size) is int]
        size = static_sizes[0] if len(static_sizes) == len(sizes) else None
        return Loop(
            size, tuple(operand_dims), tuple(result_dims), summed_results, addends, is_widened
        )

    def _can_widen(self) -> bool:
        types = self._probe.infer_types(
            [map_argument(widen_type, port) for port in self._probe.input_types]
        )
        expected = [widen_type(value.type).dtype for value in self._results]
        return types is not None and [tensor.dtype for tensor in types] == expected


def _has_positional_values(port: Port) -> bool:
    """Return True if a rule depends on the elements at fixed indices, which a shard lacks."""
    return port.values or bool(port.valid and (port.valid.first or port.valid.last))


def _erase_candidate_dims(probe: ShapeProbe, seed: TensorDim) -> dict[TensorDim, object]:
    """Map each dim that may have to equal `seed` to UNKNOWN, so that `seed` can vary alone."""
    seed_size = probe.sizes[seed]
    return {
        dim: UNKNOWN
        for dim, size in probe.sizes.items()
        if size != 1 and (size == seed_size or type(size) is not int or type(seed_size) is not int)
    }


def _find_tied_dims(probe: ShapeProbe, seed: TensorDim, first: int, second: int) -> list[TensorDim]:
    """Return `seed` and the dims that must equal it. `first` and `second` are valid sizes."""
    erased = _erase_candidate_dims(probe, seed)
    tied, previous_count = [seed], 0
    while previous_count < len(tied):
        previous_count = len(tied)
        for candidate in [dim for dim in erased if dim not in tied]:
            can_differ = any(
                probe.accepts_sizes(erased | dict.fromkeys(tied, size) | {candidate: other_size})
                for size, other_size in ((first, second), (second, first))
            )
            equal_sizes = dict.fromkeys([*tied, candidate], second)
            if not can_differ and probe.accepts_sizes(erased | equal_sizes):
                tied.append(candidate)
    return tied
