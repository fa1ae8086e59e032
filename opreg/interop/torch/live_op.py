"""Calls a registered torch op with the arguments of an op function."""

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS

from opreg.backends.torch import get_torch_dtype
from opreg.interop.torch.function_schema import Argument, FunctionSchema
from opreg.interop.torch.translation import ENUM_CHOICES
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec
from opreg.support.arguments import flatten_arguments, pack_results
from opreg.support.errors import BackendError


class TorchOpKernel:
    """The torch kernel of an imported op. It is pickled by the name of the torch op.

    Args:
        schema: The torch op's schema.
        spec: A contract with the schema's inputs, attrs and refs, in any order.
        return_ports: For each return of the schema, the name of its output in `spec`.
        modules: The modules whose import registers the torch op.
    """

    def __init__(
        self,
        schema: FunctionSchema,
        spec: OpSpec,
        return_ports: Sequence[str],
        modules: Sequence[str],
    ) -> None:
        self.schema = schema
        self.return_ports = return_ports
        self.name = f"{schema.namespace}::{schema.name}"
        self._inputs, self._outputs = spec.inputs, spec.outputs
        keywords = build_signature(spec).keywords
        self._keyword_names = {attr.name: name for name, attr in keywords.items()}
        self._modules = modules
        self._libraries = sorted(torch.ops.loaded_libraries)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "overload"}

    @cached_property
    def overload(self) -> Any:
        """The `OpOverload`. In another process, this first loads what registers it."""
        name, _, overload_name = self.schema.name.partition(".")
        namespace = getattr(torch.ops, self.schema.namespace)
        for module in self._modules:
            if not hasattr(namespace, name) and module not in sys.modules:
                import_module(module)
        for library in self._libraries:
            if not hasattr(namespace, name):
                torch.ops.load_library(library)  # type: ignore[no-untyped-call]
        if not hasattr(namespace, name):
            raise BackendError(
                f"{self.name} is not registered in this process; define it in an importable module"
            )
        return getattr(getattr(namespace, name), overload_name or "default")

    @property
    def has_backward(self) -> bool:
        """Whether a backward is registered. An autograd kernel of aten does not show that."""
        if definition := OPDEFS.get(self.name):
            return definition._backward_fn is not None  # noqa: SLF001
        has_kernel = self.overload.has_kernel_for_dispatch_key(torch.DispatchKey.Autograd)
        return bool(has_kernel) and self.schema.namespace != "aten"

    def __call__(self, /, *inputs: object, **attrs: object) -> object:
        arguments = self.bind_arguments(inputs, attrs)
        return pack_results(self.collect_outputs(arguments, self.call_overload(arguments)))

    def bind_arguments(
        self, inputs: Sequence[object], attrs: Mapping[str, object]
    ) -> dict[str, Any]:
        """Return torch's value for each argument of the schema, by name."""
        values = {port.name: value for port, value in zip(self._inputs, inputs, strict=True)}
        values |= {name: attrs.get(keyword) for name, keyword in self._keyword_names.items()}
        return {
            argument.name: _convert_argument(argument, values.get(argument.name))
            for argument in self.schema.arguments
        }

    def call_overload(self, arguments: Mapping[str, object]) -> list[Any]:
        """Call the torch op, and return one item for each return of the schema."""
        declared = self.schema.arguments
        positional = [arguments[item.name] for item in declared if not item.is_keyword_only]
        keywords = {item.name: arguments[item.name] for item in declared if item.is_keyword_only}
        results = self.overload(*positional, **keywords)
        return [results] if len(self.schema.returns) == 1 else list(results or ())

    def collect_outputs(self, arguments: Mapping[str, Any], results: Sequence[Any]) -> list[Any]:
        """Return one item for each output port. That of a ref is its argument."""
        by_name = dict(zip(self.return_ports, results, strict=True))
        input_names = {port.name for port in self._inputs}
        outputs = []
        for port in self._outputs:
            value = arguments[port.name] if port.name in input_names else by_name[port.name]
            if port.kind == "dynamic":
                value = tuple(value or ())
            elif not isinstance(value, torch.Tensor | None):
                value = torch.tensor(value, dtype=get_torch_dtype(port.dtype[0]), device="cpu")
            outputs.append(value)
        return outputs


def _convert_argument(argument: Argument, value: Any) -> object:
    if isinstance(value, tuple | list):
        is_absent = argument.is_tensor and not value and argument.modifiers[-1] == "?"
        return None if is_absent else [_convert_argument(argument, item) for item in value]
    if isinstance(value, str) and argument.base_type == "ScalarType":
        return get_torch_dtype(value)
    if isinstance(value, str) and argument.base_type in ENUM_CHOICES:
        return getattr(torch, value)
    return value


def list_tensors(value: object) -> list[torch.Tensor]:
    """Return the tensors of one argument or return of a torch op."""
    items = flatten_arguments([tuple(value) if isinstance(value, list) else value])
    return [item for item in items if isinstance(item, torch.Tensor)]
