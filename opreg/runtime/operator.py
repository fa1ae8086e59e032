"""The runtime state of one op: its function, kernels and caches."""

from __future__ import annotations

# The first call of an op does not need these (PEP 810; Python 3.12 imports them eagerly).
__lazy_modules__ = [
    "opreg.graph.builder",
    "opreg.graph.node_types",
    "opreg.graph.tracing",
]

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, update_wrapper
from itertools import count
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol, cast
from weakref import WeakValueDictionary

import numpy as np

from opreg.device.backend import Kernel, declare_backend_name
from opreg.device.tensors import copy_tensor, get_tensor_type
from opreg.graph.builder import CAPTURED_UPDATE_MESSAGE, finalize_node, make_result_group
from opreg.graph.constants import capture_constant
from opreg.graph.node_types import infer_node_types
from opreg.graph.nodes import Node
from opreg.graph.scope import Scope, current_scope, enter_scope
from opreg.graph.tracing import trace_regions
from opreg.graph.values import Value
from opreg.infer.checker import Checker
from opreg.infer.importing import resolve_function
from opreg.model.ir_types import INDEX, ScalarType, Symbol
from opreg.model.names import make_unique_name, to_function_name
from opreg.model.signature import Signature, build_signature
from opreg.model.spec import OpSpec, Port
from opreg.model.tensor_type import TensorType
from opreg.runtime.cache_keys import UNCACHEABLE, CacheKey, is_cacheable, make_exact_key
from opreg.runtime.dynamo import (
    COMPILER_SCOPE,
    call_from_compiler,
    get_call_scope,
    load_torch_frontend,
)
from opreg.runtime.generate.functions import SHARED_GLOBALS, FunctionEmitter
from opreg.runtime.inputs import (
    check_complete,
    get_input_types,
    make_unexpected_argument_error,
    normalize_inputs,
)
from opreg.runtime.kernels import check_kernel_signature
from opreg.runtime.parameters import ParameterList
from opreg.runtime.plan_cache import PlanCache
from opreg.runtime.torch_state import needs_dispatcher
from opreg.support.arguments import flatten_argument, flatten_arguments, map_argument, pack_results
from opreg.support.caches import invalidate_caches, put_bounded
from opreg.support.compiling import compile_source
from opreg.support.errors import BackendError, SignatureError

if TYPE_CHECKING:
    from opreg.runtime.gradients import Backward

operators_by_key: WeakValueDictionary[str, Operator[Any]] = WeakValueDictionary()
_key_numbers = count()


class Op[**Parameters, Result](Protocol):
    """An op function: a plain function with these attributes.

    Attributes:
        spec: The op's definition.
        operator: The op's kernels and caches.
    """

    __name__: str
    spec: OpSpec
    operator: Operator[Any]

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Check the call and run it, or add it to the graph that is being traced.

        Args:
            *args: The inputs.
            **kwargs: The attrs, and any inputs that are passed by name.

        Returns:
            One output bare, several as a named tuple, or None for an op without outputs.

        Raises:
            CallError: The call violates the op's contract.
            BackendError: The kernel is missing, fails, or returns results of the wrong type.
        """

    def infer(self, /, *inputs: object, **attrs: object) -> Any:
        """Infer the output types without running the op.

        Args:
            *inputs: A `TensorType` or an array for each input.
            **attrs: The attrs, and optionally `target`, a chip whose limits also apply.

        Returns:
            A `TensorType` in place of each tensor that a call would return.

        Raises:
            CallError: The call would violate the op's contract.
        """

    def node(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Node:
        """Add the op to the graph that is being traced.

        Args:
            *args: The inputs.
            **kwargs: The attrs, and any inputs that are passed by name.

        Returns:
            The new node, an instance of the op's class.

        Raises:
            CallError: No graph is being traced, or the call violates the op's contract.
        """

    def kernel[Function: Kernel](
        self, backend: str, *, contiguous: bool = False, alignment: int | None = None
    ) -> Callable[[Function], Function]:
        """Return a decorator that registers a function as this op's kernel.

        opreg copies an input that does not have the required layout, and writes a ref back.

        Args:
            backend: The backend's name. A new name creates a backend.
            contiguous: Whether the kernel needs row-major inputs without gaps.
            alignment: A power of 2, in bytes, that must divide each input's address.

        Returns:
            A decorator that returns its function unchanged.

        Raises:
            BackendError: The function's parameters do not match the op's inputs and attrs.
        """

    def backward[Function: Kernel](self, function: Function) -> Function:
        """Register the function that computes this op's gradients under torch's autograd.

        Args:
            function: Takes by name any of `grad_OUTPUT`, the inputs, the outputs, the attrs,
                `INPUT_shape`, `INPUT_dtype` and `needs_grad`; only the tensors that it takes are
                saved. It returns a dict of gradients by input name.

        Returns:
            `function` itself.

        Raises:
            BackendError: `function` has a parameter that the op cannot supply.
        """


class _LazyFunctions(dict[str, FunctionType]):
    """An op's generated functions by name, each compiled on its first lookup."""

    def __init__(self, compile_function: Callable[[str], FunctionType]) -> None:
        self._compile_function = compile_function

    def __missing__(self, name: str) -> FunctionType:
        return self.setdefault(name, self._compile_function(name))


class CheckedNode:
    """The outcome of checking a node, which all nodes with the same key share."""

    __slots__ = ("keyword_values", "result_types")

    def __init__(self, keyword_values: tuple[object, ...], result_types: Sequence[object]) -> None:
        self.keyword_values = keyword_values
        self.result_types = tuple(result_types)


class Operator[Result]:
    """The state behind an op function and its op class. Code is compiled on first use.

    Only generated modules create one directly.

    Args:
        spec: The op's definition.
        outputs: The named tuple class of the results; by default it is generated.
    """

    def __init__(self, spec: OpSpec, outputs: type[Result] | None = None) -> None:
        self.spec = spec
        self.kernels: dict[str, Kernel] = {}
        """The kernels from `op.kernel`, by backend name."""
        self.registered_backward: Kernel | None = None
        """The function from `op.backward`, which has priority over the definition's."""
        self._backward: Backward | None = None
        self.methods: dict[str, Callable[..., Any]] = {}
        """The interface methods that have been looked up."""
        self._checked_nodes: dict[CacheKey, CheckedNode] = {}
        self._literal_arrays: dict[CacheKey, dict[int, object]] = {}
        """For inputs that include Python numbers: their arrays, by input index."""
        self._checkers: dict[str | None, Checker] = {}
        self._globals: dict[str, object] = {}
        if outputs is not None:
            self.outputs_class = outputs
        for backend_name in spec.kernels:
            declare_backend_name(backend_name)

    @cached_property
    def name(self) -> str:
        """The name of the op function."""
        return to_function_name(self.spec.name)

    @cached_property
    def signature(self) -> Signature:
        return build_signature(self.spec)

    @cached_property
    def parameters(self) -> ParameterList:
        return ParameterList(self.spec, self.signature)

    @cached_property
    def key(self) -> str:
        """The op's key in `operators_by_key`: a constant by which traced code can name it."""
        key = f"{self.spec.qualified_name}#{next(_key_numbers)}"
        operators_by_key[key] = self
        return key

    @cached_property
    def takes_only_tensors(self) -> bool:
        """Whether the op has no subgraph, scalar or opaque port, so that torch can dispatch it."""
        spec = self.spec
        holds_tensors = all(port.holds in ("tensor", "any") for port in spec.inputs + spec.outputs)
        return holds_tensors and not (spec.regions or spec.parents or "terminator" in spec.traits)

    @cached_property
    def call_with_arguments(self) -> Callable[..., Any]:
        """Calls the op with the inputs and keywords all by position, and MISSING for a default."""
        self._globals |= {"__call": self.call, "__defaults": [*self.parameters.defaults.values()]}
        return self.functions["call_with_arguments"]

    @cached_property
    def functions(self) -> Mapping[str, Callable[..., Any]]:
        """The functions of `FunctionEmitter`, by name."""
        return _LazyFunctions(self._compile_function)

    @cached_property
    def plan_cache(self) -> PlanCache:
        return PlanCache(self)

    @cached_property
    def call(self) -> Op[..., Result]:
        """The op function. Its first call replaces its code with the generated code."""
        self._globals |= _STUB_GLOBALS | {"__compile_call": self.compile_call}
        # Dynamo caches by code object, so each op has its own.
        code = _call_uncompiled.__code__
        constants = tuple([self.key if item == "KEY" else item for item in code.co_consts])
        code = code.replace(co_consts=constants)
        function: Any = FunctionType(code, self._globals, self.name)
        # torch.compile(function) compiles this copy, whose code no call replaces.
        copy = FunctionType(code, self._globals, self.name)
        vars(function).update(_torchdynamo_orig_callable=copy, _torchdynamo_wrapper_id=id(function))
        function.__qualname__ = self.name
        function.__doc__ = self.spec.doc
        function.__signature__ = self.parameters.make_python_signature()
        function.spec, function.operator = self.spec, self
        function.infer, function.node = self.infer, self.node
        function.kernel, function.backward = self.kernel, self.backward
        return cast("Op[..., Result]", function)

    def typed[**Parameters](
        self, declaration: Callable[Parameters, Result]
    ) -> Op[Parameters, Result]:
        """Return `call` with the name and signature of `declaration`, whose body never runs.

        Generated modules use this decorator, so its name is part of their format.
        """
        update_wrapper(self.call, declaration)
        del self.call.__signature__  # type: ignore[attr-defined]
        self.name = declaration.__name__
        return cast("Op[Parameters, Result]", self.call)

    @cached_property
    def outputs_class(self) -> Any:
        from opreg.runtime.generate.modules import compile_outputs_class  # Deferred for start-up.

        return compile_outputs_class(self.spec)

    @cached_property
    def node_class(self) -> type[Node]:
        from opreg.runtime.generate.modules import compile_node_class  # Deferred for start-up.

        return compile_node_class(self.spec, self.signature, self)

    def get_checker(self, target: str | None) -> Checker:
        """Return the checker of the op's contract on the chip `target`."""
        if (checker := self._checkers.get(target)) is None:
            checker = Checker(self.spec, self.signature, target)
            put_bounded(self._checkers, target, checker)
        return checker

    def kernel[Function: Kernel](
        self, backend: str, *, contiguous: bool = False, alignment: int | None = None
    ) -> Callable[[Function], Function]:
        """Implement `Op.kernel`."""
        if not isinstance(backend, str):
            raise BackendError(f"{self.spec.name}: write @op.kernel('name'), with a backend's name")

        def register_function(function: Function) -> Function:
            from opreg.runtime.requirements import apply_requirements  # Deferred for start-up.

            try:
                check_kernel_signature(function, self.signature)
            except ValueError as error:
                raise BackendError(f"{self.spec.name}: the {backend!r} kernel {error}") from None
            self.kernels[backend] = apply_requirements(self.spec, function, contiguous, alignment)
            declare_backend_name(backend)
            invalidate_caches()
            return function

        return register_function

    def backward[Function: Kernel](self, function: Function) -> Function:
        """Implement `Op.backward`."""
        self._backward = self._make_backward(function)
        self.registered_backward = function
        return function

    def _make_backward(self, function: Kernel) -> Backward:
        from opreg.runtime.gradients import Backward  # Deferred for start-up.

        return Backward(self.spec, self.signature, function)

    def get_backward(self) -> Backward | None:
        """Return the op's backward, importing it on first use, or None if it has none."""
        if self._backward is None and self.spec.backward:
            function = resolve_function(self.spec.backward, self.spec)
            self._backward = self._make_backward(function)
        return self._backward

    def infer(self, /, *inputs: object, **attrs: Any) -> Any:
        """Implement `Op.infer`."""
        keyword = make_unique_name("target", [*self.signature.inputs, *self.signature.keywords])
        target = attrs.pop(keyword, None) or current_scope().target
        arguments, keywords = self.parameters.bind_arguments(inputs, attrs)
        return self.pack_outputs(self.infer_types(target, [*arguments, *keywords]))

    def node(self, /, *inputs: object, **attrs: object) -> Node:
        """Implement `Op.node`."""
        arguments, keywords = self.parameters.bind_arguments(inputs, attrs)
        return self.node_class.build_from_arguments(*arguments, *keywords)

    def infer_types(self, target: str | None, arguments: Sequence[object]) -> list[Any]:
        """Return the type of each output, given the inputs and then the keywords."""
        checker, input_count = self.get_checker(target), len(self.spec.inputs)
        inputs, keywords = arguments[:input_count], arguments[input_count:]
        check_complete(checker, inputs, keywords)
        tensors = normalize_inputs(checker, inputs, (TensorType, Value))
        return checker.infer(get_input_types(checker, tensors), keywords)

    def pack_outputs(self, results: Sequence[object]) -> Any:
        """Return one result per output as the op function returns them."""
        return self.outputs_class(*results) if len(results) > 1 else pack_results(results)

    def compile_call(self) -> Callable[..., object]:
        """Give the op function its generated code, and return it."""
        function = cast("FunctionType", self.call)
        if function.__code__.co_filename == _call_uncompiled.__code__.co_filename:
            defaults, input_count = list(self.parameters.defaults.items()), len(self.spec.inputs)
            function.__defaults__ = tuple(default for _, default in defaults[:input_count])
            function.__kwdefaults__ = dict(defaults[input_count:])
            function.__code__ = self.functions["call"].__code__.replace(co_name=self.name)
        return function

    def _compile_function(self, name: str) -> FunctionType:
        self._globals |= SHARED_GLOBALS | {
            "__operator": self,
            "__functions": self.functions,
            "__find_plan": self.plan_cache.plans.get,
            "__add_plan": self.plan_cache.add_plan,
            "__find_checked_node": self._checked_nodes.get,
        }
        if len(self.spec.outputs) > 1:
            self._globals["__Outputs"] = self.outputs_class
        if name in ("trace", "build"):
            self._globals |= {
                "__Node": self.node_class,
                "__finalize_node": finalize_node,
                "__make_result_group": make_result_group,
            }
        source = FunctionEmitter(self.spec, self.signature, self.key).emit_function(name)
        namespace = compile_source(source, f"{name} of {self.spec.qualified_name}", self._globals)
        return cast("FunctionType", namespace[name])

    # The remaining methods are the slow paths of the generated functions.

    def make_unexpected_argument_error(
        self, extra_inputs: Sequence[object], keywords: Sequence[str]
    ) -> SignatureError:
        name = self.spec.name
        return make_unexpected_argument_error(name, self.signature, extra_inputs, list(keywords))

    def needs_dispatcher(self, inputs: Sequence[object]) -> bool:
        """Return whether the call must become a torch op, because torch traces or transforms it."""
        return needs_dispatcher(inputs) and self.takes_only_tensors

    def dispatch_call(self, inputs: Sequence[object], keywords: Sequence[object]) -> object:
        """Run the call as a torch op."""
        return load_torch_frontend().dispatch_call(self, [*inputs, *keywords])

    def call_slow_path(self, inputs: Sequence[object], keywords: Sequence[object]) -> object:
        """Normalise `inputs` and call again, or raise the error that describes them."""
        if self.needs_dispatcher(inputs):
            return self.dispatch_call(inputs, keywords)
        target = current_scope().target
        # Axes and bounds are mostly Python numbers that repeat from call to call.
        key = (
            target,
            *[(x.dtype,) if type(x) is np.ndarray else make_exact_key(x) for x in inputs],
        )
        arrays = self._literal_arrays.get(key)
        if arrays is not None:
            tensors = [arrays.get(index, argument) for index, argument in enumerate(inputs)]
        else:
            checker = self.get_checker(target)
            check_complete(checker, inputs, keywords)
            tensors = normalize_inputs(checker, inputs)
            if UNCACHEABLE not in key:
                arrays = {i: tensor for i, tensor in enumerate(tensors) if tensor is not inputs[i]}
                for array in flatten_arguments(arrays.values()):
                    array.flags.writeable = False
                put_bounded(self._literal_arrays, key, arrays)
        return self.call(*tensors, **dict(zip(self.signature.keywords, keywords, strict=True)))

    def can_run_eagerly(self, inputs: Sequence[object]) -> bool:
        """Return whether a call inside a trace can run now, its result being a constant."""
        has_graph_value = any(isinstance(tensor, Value) for tensor in flatten_arguments(inputs))
        block = current_scope().recording
        # A region may run any number of times.
        updates_in_region = self.spec.refs and block is not None and block.enclosing is not None
        return self.spec.is_plain and not (has_graph_value or updates_in_region or self.spec.effect)

    def call_untraced(self, inputs: Sequence[object], keywords: Sequence[object]) -> object:
        with enter_scope(current_scope().with_recording(None)):
            return self.call_slow_path(inputs, keywords)

    def define_symbol(self, keywords: Sequence[object]) -> Symbol:
        """Check a call of an op that defines a symbol, and return that symbol."""
        checker = self.get_checker(None)
        check_complete(checker, (), keywords)
        return make_symbol(self.spec, infer_node_types(checker, (), keywords)[0])

    def capture_inputs(
        self, scope: Scope, inputs: Sequence[object], keywords: Sequence[object]
    ) -> list[object]:
        """Convert every input to a value of the graph that is being traced."""
        checker, block = self.get_checker(scope.target), scope.recording
        assert block is not None
        check_complete(checker, inputs, keywords)
        pairs = list(
            zip(self.spec.inputs, normalize_inputs(checker, inputs, (Value,)), strict=True)
        )
        ref_indices = self.spec.refs.values()
        for index, (port, argument) in enumerate(pairs):
            for tensor in flatten_argument(argument):
                if isinstance(tensor, Value) and not block.is_value_visible(tensor):
                    raise checker.make_call_error(
                        f"input {port.name!r} is a value of another trace"
                    )
                if not isinstance(tensor, Value) and index in ref_indices:
                    raise checker.make_call_error(f"input {port.name!r} {CAPTURED_UPDATE_MESSAGE}")
        peer_types = {port.dtype: value.type for port, value in pairs if isinstance(value, Value)}

        def capture_tensor(port: Port, tensor: object) -> Value:
            scalar_type = _get_scalar_type(port, tensor, peer_types.get(port.dtype))
            return capture_constant(block, tensor, scalar_type)

        return [map_argument(partial(capture_tensor, port), argument) for port, argument in pairs]

    def check_node(
        self,
        key: CacheKey,
        target: str | None,
        inputs: Sequence[object],
        keywords: Sequence[object],
    ) -> CheckedNode:
        """Check a node whose `key` is not in the cache, tracing its regions."""
        checker = self.get_checker(target)
        check_complete(checker, inputs, keywords)
        input_types = get_input_types(checker, inputs)
        if self.spec.regions:
            keywords = trace_regions(checker, input_types, keywords)
        keyword_values, result_types = infer_node_types(checker, input_types, keywords)
        checked = CheckedNode(tuple(map(_copy_tensor_attr, keyword_values)), result_types)
        if is_cacheable(key):
            put_bounded(self._checked_nodes, key, checked)
        return checked


def _call_uncompiled(*inputs: object, **attrs: object) -> object:
    """Serve as the code of an op function until its first call, with that op's globals."""
    if get_call_scope() is COMPILER_SCOPE:
        return call_from_compiler("KEY", inputs, attrs)
    return globals()["__compile_call"]()(*inputs, **attrs)


_STUB_GLOBALS = {
    "__builtins__": globals()["__builtins__"],
    "get_call_scope": get_call_scope,
    "COMPILER_SCOPE": COMPILER_SCOPE,
    "call_from_compiler": call_from_compiler,
}


def make_symbol(spec: OpSpec, keywords: Sequence[Any]) -> Symbol:
    """Make the symbol that a call of `spec` with these keyword values defines."""
    names = [declaration.name for declaration in spec.attrs + spec.regions]
    attrs = dict(zip(names, keywords, strict=False))
    return Symbol(attrs["sym_name"], spec.qualified_name, attrs)


def _get_scalar_type(port: Port, tensor: Any, peer_type: TensorType | None) -> TensorType | None:
    """Return the type of a rank-0 constant, if `port` or `peer_type` makes it a scalar."""
    if isinstance(tensor, Value) or port.holds == "tensor" or tensor.shape != ():
        return None
    dtype = get_tensor_type(tensor).dtype
    expected = {"index": INDEX, "scalar": ScalarType(dtype)}.get(port.holds, peer_type)
    return expected if isinstance(expected, ScalarType) and expected.dtype == dtype else None


def _copy_tensor_attr(value: object) -> object:
    """Copy the arrays in an attr value, so that later changes to them do not reach the node."""
    return tuple(map(_copy_tensor_attr, value)) if type(value) is tuple else copy_tensor(value)
