"""Runs an op's reference function on float64 copies of the inputs of one call."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg.device.backend import REFERENCE
from opreg.device.tensors import get_named_tensors
from opreg.graph.scope import current_scope
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.spec import Port
from opreg.numerics.cast import cast
from opreg.numerics.formatted import map_storage
from opreg.numerics.storage import NDArray
from opreg.runtime.backend import backend
from opreg.runtime.operator import Operator
from opreg.support.arguments import map_argument, unpack_results

type InputTransform = Callable[[Port, NDArray], NDArray]
"""Changes the float64 or complex128 copy of a float input, which it may do in place."""


def is_inexact(dtype: str) -> bool:
    return DTYPES[dtype].kind in ("float", "complex")


def get_golden_dtype(dtype: str) -> str:
    return {"float": "float64", "complex": "complex128"}.get(DTYPES[dtype].kind, dtype)


def widen_floats(array: NDArray) -> NDArray:
    """Copy `array`, as float64 or complex128 if its dtype is inexact."""
    dtype = get_dtype_name(array.dtype)
    return cast(array, get_golden_dtype(dtype)) if is_inexact(dtype) else array.copy()


def get_named_outputs(operator: Operator[Any], results: object) -> dict[str, Any]:
    """Map "name", or "name[index]" for a dynamic output, to each tensor that a call returned."""
    ports = operator.spec.outputs
    return get_named_tensors(ports, unpack_results(ports, results))


class Float64Reference:
    """The reference function of one valid call. It is called directly, so nothing is rounded."""

    def __init__(
        self,
        operator: Operator[Any],
        inputs: Sequence[object],
        attrs: Mapping[str, object],
        target: str | None,
        output_dtypes: Mapping[str, str],
    ) -> None:
        self.operator, self.inputs, self.output_dtypes = operator, inputs, output_dtypes
        self._target = target
        with backend(REFERENCE, target=target):
            plan = operator.functions["plan"](current_scope(), *inputs, *attrs.values())
        self._kernel: Callable[..., object] = plan.kernel
        self.attrs: dict[str, object] = plan.binding.kernel_attrs
        """The attrs as the reference function receives them."""

    def compute_outputs(
        self, transform: InputTransform | None = None, attrs: Mapping[str, object] | None = None
    ) -> dict[str, NDArray]:
        """Return the outputs by name, with floats as float64 or complex128.

        Args:
            transform: Applied to each float input that no rule reads.
            attrs: Replaces `self.attrs`.
        """

        def prepare_array(port: Port, array: NDArray) -> NDArray:
            wide = widen_floats(array)
            is_variable = wide.dtype.kind in "fc" and not port.values
            return transform(port, wide) if transform and is_variable else wide

        with backend(REFERENCE, target=self._target), np.errstate(all="ignore"):
            inputs = [
                map_argument(partial(map_storage, partial(prepare_array, port)), argument)
                for port, argument in zip(self.operator.spec.inputs, self.inputs, strict=True)
            ]
            outputs = get_named_outputs(self.operator, self._kernel(*inputs, **attrs or self.attrs))
        return {
            name: _convert_output(outputs[name], dtype)
            for name, dtype in self.output_dtypes.items()
        }

    def try_compute_outputs(
        self, transform: InputTransform | None, attrs: Mapping[str, object] | None = None
    ) -> dict[str, NDArray] | None:
        """Like `compute_outputs`, but return None if the reference fails on the changed values."""
        try:
            return self.compute_outputs(transform, attrs)
        except MemoryError:
            raise
        except Exception:
            return None


def _convert_output(output: object, dtype: str) -> NDArray:
    if dtype == "string":
        return np.asarray(output, np.dtypes.StringDType())
    array = np.asarray(output) if isinstance(output, np.ndarray) else output
    if (
        isinstance(array, np.ndarray)
        and array.dtype == np.float64
        and DTYPES[dtype].kind == "float"
    ):
        return array
    return cast(array, get_golden_dtype(dtype))


def make_inexact_sum_class(error: float, random: np.random.Generator) -> type[NDArray]:
    """Return an array class whose sums have a random relative error of up to `error`.

    The results of NumPy's functions have the same class, so it spreads through a reference.
    """

    class InexactSumArray(np.ndarray):
        def __array_ufunc__(  # type: ignore[override]
            self, ufunc: Any, method: str, *inputs: Any, **keywords: Any
        ) -> Any:
            def unwrap(value: object) -> object:
                return np.asarray(value) if isinstance(value, InexactSumArray) else value

            keywords = {key: map_argument(unwrap, value) for key, value in keywords.items()}
            result = getattr(ufunc, method)(*map(unwrap, inputs), **keywords)
            if not isinstance(result, np.ndarray | np.floating) or result.dtype.kind != "f":
                return result
            if ufunc is np.add and method == "reduce":
                result *= 1 + error * random.uniform(-1, 1, result.shape)
            return result.view(InexactSumArray) if result.ndim else result

    return InexactSumArray
