"""Infers the output types of an imported op by running its fake implementation."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce
from operator import add, floordiv, mod, mul
from typing import Any

import torch
from torch._library import custom_ops, simple_registry
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from opreg.backends.torch import get_torch_dtype
from opreg.device.tensors import get_tensor_type
from opreg.interop.torch.live_op import TorchOpKernel
from opreg.model.tensor_type import TensorType
from opreg.support.arguments import flatten_argument, map_argument, pack_results
from opreg.support.errors import CallError

_SHAPE_KEYS = ("Meta", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
_UNDECIDABLE_ERRORS = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
_SYMPY_OPERATORS = {"Add": add, "Mul": mul, "FloorDiv": floordiv, "Mod": mod, "PythonMod": mod}
_SURROGATE_SIZES = (1, 64)


def has_fake(kernel: TorchOpKernel) -> bool:
    """Return whether torch can compute the op's output types without running it."""
    if not kernel.schema.returns:
        return True
    if definition := custom_ops.OPDEFS.get(kernel.name):
        return definition._abstract_fn is not None  # noqa: SLF001
    return simple_registry.singleton.find(kernel.name).fake_impl.kernel is not None or any(
        kernel.overload.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key))
        for key in _SHAPE_KEYS
    )


@contextmanager
def _enter_fake_mode(shape_env: ShapeEnv) -> Iterator[None]:
    """Enter a new fake mode, hidden from any trace that is in progress."""
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False, shape_env=shape_env)
    logger = logging.getLogger(fake_tensor.__name__)  # It logs each error that a fake raises.
    logger.addFilter(log_filter := lambda record: record.exc_info is None)
    try:
        with _disable_current_modes(), mode:
            yield
    finally:
        logger.removeFilter(log_filter)


class FakeInference:
    """The `infer` function of an imported op."""

    def __init__(self, kernel: TorchOpKernel) -> None:
        self._kernel = kernel

    def __call__(self, /, *inputs: object, **attrs: object) -> object:
        types = self._infer_types(inputs, attrs)
        return None if types is None else pack_results(types)

    def infer_dtypes(
        self, inputs: Sequence[object], attrs: Mapping[str, object]
    ) -> list[str | None]:
        """Return the dtype of each output, or None. The shapes of `inputs` may be invalid."""
        attempts = [
            inputs,
            *(
                [map_argument(partial(_resize_type, n), x) for x in inputs]
                for n in _SURROGATE_SIZES
            ),
        ]
        first_error = None
        for attempt in attempts:
            try:
                types = self._infer_types(attempt, attrs)
            except CallError as error:
                first_error = first_error or error
                continue
            if types is not None:
                dtype_sets = [{item.dtype for item in flatten_argument(group)} for group in types]
                return [dtypes.pop() if len(dtypes) == 1 else None for dtypes in dtype_sets]
        if first_error:
            raise first_error
        return []

    def run_fake(
        self,
        inputs: Sequence[object],
        attrs: Mapping[str, object],
        make_tensor: Callable[[Any], torch.Tensor],
        shape_env: ShapeEnv | None = None,
    ) -> list[Any] | None:
        """Return the fake's value for each output port, or None if it cannot tell.

        Raises:
            CallError: The fake raised.
        """
        try:
            with _enter_fake_mode(shape_env or ShapeEnv()):
                return self._call_op(inputs, attrs, make_tensor)
        except _UNDECIDABLE_ERRORS:
            return None
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise CallError(f"the fake of {self._kernel.name} raised {reason}") from error

    def _call_op(
        self,
        inputs: Sequence[object],
        attrs: Mapping[str, object],
        make_tensor: Callable[[Any], torch.Tensor],
    ) -> list[Any]:
        kernel, tensors = self._kernel, [map_argument(make_tensor, item) for item in inputs]
        arguments = kernel.bind_arguments(tensors, attrs)
        return kernel.collect_outputs(arguments, kernel.call_overload(arguments))

    def _infer_types(self, inputs: Sequence[Any], attrs: Mapping[str, object]) -> list[Any] | None:
        types = [item for argument in inputs for item in flatten_argument(argument)]
        if any(item.shape is None or item.dtype is None for item in types):
            return None
        if types and all(item.is_static for item in types):
            # Meta tensors are several times faster. Fake tensors decide whatever fails on them.
            with suppress(Exception), _disable_current_modes():
                outputs = self._call_op(inputs, attrs, _make_meta_tensor)
                return [map_argument(get_tensor_type, output) for output in outputs]
        sizes = _SymbolicSizes()
        fakes = self.run_fake(inputs, attrs, sizes.make_tensor, sizes.shape_env)
        return fakes and [map_argument(sizes.get_type, fake) for fake in fakes]


def _make_meta_tensor(tensor_type: Any) -> torch.Tensor:
    return torch.empty(tensor_type.shape, dtype=get_torch_dtype(tensor_type.dtype), device="meta")


def _resize_type(size: int, tensor_type: TensorType) -> TensorType:
    rank = 2 if tensor_type.shape is None else len(tensor_type.shape)
    return TensorType(tensor_type.dtype, (size,) * rank)


class _SymbolicSizes:
    """Translates dims to unbacked symbols and back, so that the fake can assume no size."""

    def __init__(self) -> None:
        self.shape_env = ShapeEnv()
        self._sizes_by_dim: dict[object, Any] = {}

    def make_tensor(self, tensor_type: Any) -> torch.Tensor:
        shape = [self._to_size(dim) for dim in tensor_type.shape]
        return torch.empty(shape, dtype=get_torch_dtype(tensor_type.dtype), device="cpu")

    def get_type(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(tensor.dtype, map(self._to_dim, tensor.shape))

    def _to_size(self, dim: object) -> Any:
        if isinstance(dim, int):
            return dim
        if dim is None or dim not in self._sizes_by_dim:
            self._sizes_by_dim[dim] = size = self.shape_env.create_unbacked_symint()
            torch._check(size >= 0)  # noqa: SLF001
        return self._sizes_by_dim[dim]

    def _to_dim(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        dims = {own.node.expr: dim for dim, own in self._sizes_by_dim.items() if dim is not None}

        def convert_expression(expression: Any) -> Any:
            if expression.is_Integer:
                return int(expression)
            if expression in dims:
                return dims[expression]
            operator = _SYMPY_OPERATORS[type(expression).__name__]
            return reduce(operator, map(convert_expression, expression.args))

        with suppress(KeyError):  # The size depends on data, or has an operator that dims lack.
            return convert_expression(size.node.expr)
        return None
