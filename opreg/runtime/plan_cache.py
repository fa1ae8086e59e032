"""One op's bounded caches of bindings and plans."""

from collections.abc import Sequence
from weakref import WeakSet

from opreg.graph.scope import Scope
from opreg.numerics.formatted import Formatted
from opreg.runtime.binding import Binding, DispatcherPlan, OperatorState, Plan
from opreg.runtime.cache_keys import CacheKey, PlanKeyLayout, is_cacheable
from opreg.runtime.inputs import are_normalized, check_complete
from opreg.support.arguments import flatten_arguments
from opreg.support.caches import put_bounded, register_invalidation_callback

_filled_caches: "WeakSet[PlanCache]" = WeakSet()


def _clear_caches() -> None:
    while _filled_caches:
        cache = _filled_caches.pop()
        cache.plans.clear()
        cache.bindings.clear()


register_invalidation_callback(_clear_caches)


class PlanCache:
    """See Note [plan cache keys]. The generated code reads `plans` directly."""

    def __init__(self, operator: OperatorState) -> None:
        self.plans: dict[CacheKey, Plan] = {}
        self.bindings: dict[CacheKey, Binding] = {}
        self._layout = PlanKeyLayout.from_signature(operator.signature)
        self._operator = operator

    def add_plan(
        self, key: CacheKey, inputs: Sequence[object], keywords: Sequence[object]
    ) -> Plan | None:
        """Check and plan a call whose key is new; return None if `inputs` are not normalised."""
        layout = self._layout
        binding = self.bindings.get(key[layout.binding])
        if binding is None:
            if self._operator.needs_dispatcher(inputs):
                return DispatcherPlan(self._operator, keywords)
            scope = key[0]
            assert isinstance(scope, Scope)
            checker = self._operator.get_checker(scope.target)
            if not are_normalized(checker.spec.inputs, inputs):
                return None
            tensors = flatten_arguments(inputs)
            formats = tuple([tensor.format for tensor in tensors if type(tensor) is Formatted])
            binding_key, may_cache = key[layout.binding] + formats, is_cacheable(key)
            binding = self.bindings.get(binding_key)
            if binding is None:
                check_complete(checker, inputs, keywords)
                binding = Binding(self._operator, scope, inputs, keywords)
                if may_cache:
                    _filled_caches.add(self)
                    put_bounded(self.bindings, binding_key, binding)
            if formats or not may_cache:
                return binding.make_plan(key[layout.rule_arguments])
        plan = binding.make_plan(key[layout.rule_arguments])
        put_bounded(self.plans, key, plan)
        return plan
