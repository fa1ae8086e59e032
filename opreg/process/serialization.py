"""Serializes functions, ops, results and exceptions for another process."""

import io
import pickle
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache, cached_property
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Self

import cloudpickle  # type: ignore[import-untyped]

from opreg.device.backend import Kernel, declare_backend_name
from opreg.graph.nodes import Node
from opreg.model.spec import OpSpec
from opreg.runtime.operator import Operator
from opreg.support.caches import invalidate_caches
from opreg.support.errors import BackendError


def format_error(error: BaseException) -> str:
    """Format an exception as its type name and its message."""
    return f"{type(error).__name__}: {error}"


def serialize_value(value: object) -> bytes:
    """Pickle `value` with its closures, ops and unimportable modules, for `pickle.loads`."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    finally:
        for module in pickler.modules_by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class DeferredValue(NamedTuple):
    """A value that the receiver may never use, so a failure to send it is raised only on use."""

    payload: bytes | None
    failure: str = ""

    @classmethod
    def from_value(cls, value: object) -> Self:
        try:
            return cls(serialize_value(value))
        except Exception as error:
            return cls(None, format_error(error))

    def load_value(self, description: str) -> Any:
        """Return the value, or raise a BackendError that starts with `description`."""
        failure = self.failure
        if self.payload is not None:
            try:
                return pickle.loads(self.payload)
            except Exception as error:
                failure = format_error(error)
        raise BackendError(f"{description} could not be sent to the worker process: {failure}")


class SerializedError(NamedTuple):
    """An exception and its traceback, in a form that every process can unpickle."""

    error: DeferredValue
    summary: str
    traceback_text: str

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        text = "".join(traceback.format_exception(error)).rstrip()
        return cls(DeferredValue.from_value(error), format_error(error), text)

    def load_error(self) -> BaseException:
        """Return the exception, or a RuntimeError with its message if it cannot be unpickled."""
        try:
            error: BaseException = self.error.load_value("the exception")
        except BackendError:
            error = RuntimeError(self.summary)
        error.add_note(f"In the worker process:\n{self.traceback_text}")
        return error


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles an op as its definition and kernels, without the code compiled from them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.modules_by_value: list[ModuleType] = []

    def reducer_override(self, value: Any) -> object:
        if isinstance(value, Operator):
            return _reduce_operator(value)
        if isinstance(value, Node):  # Calling its class would add a node to a graph.
            return object.__new__, (type(value),), value.__getstate__()
        if isinstance(value, FunctionType | type):
            if reduced := _reduce_generated_object(value):
                return reduced
            self._register_if_unimportable(sys.modules.get(value.__module__))
        elif isinstance(value, ModuleType):
            self._register_if_unimportable(value)
        elif cached_names := _get_cached_property_names(value.__class__):
            constructor, arguments, state, *rest = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if type(state) is dict:
                state = {name: item for name, item in state.items() if name not in cached_names}
                return constructor, arguments, state, *rest
        return super().reducer_override(value)

    def _register_if_unimportable(self, module: ModuleType | None) -> None:
        """Pickle `module` by value. cloudpickle refers to every loaded module by name."""
        if module is None or _is_importable(module.__name__):
            return
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            with suppress(ValueError):
                cloudpickle.register_pickle_by_value(module)
                self.modules_by_value.append(module)


def _reduce_generated_object(value: FunctionType | type) -> tuple[object, ...] | None:
    """Reduce an op function, op class or declared class to an attribute of its definition."""
    operator = vars(value).get("bound_operator" if isinstance(value, type) else "operator")
    for attribute in ("call", "node_class") if isinstance(operator, Operator) else ():
        if vars(operator).get(attribute) is value:
            return getattr, (operator, attribute)
    module, declaration = sys.modules.get(value.__module__), vars(value).get("spec")
    is_declared = getattr(declaration, "python_class", None) is value
    if is_declared and getattr(module, value.__name__, None) is not value:
        return getattr, (declaration, "python_class")
    return None


@cache
def _get_cached_property_names(cls: type) -> frozenset[str]:
    """Return the cached properties of an opreg class. They hold compiled code."""
    members = vars(cls).items() if cls.__module__.startswith("opreg.") else ()
    return frozenset(name for name, member in members if isinstance(member, cached_property))


def _is_importable(module: str) -> bool:
    return module != "__main__" and _has_module_spec(module.partition(".")[0], tuple(sys.path))


@cache
def _has_module_spec(package: str, search_path: tuple[str, ...]) -> bool:
    """Return True if a finder locates `package`. `search_path` only keys the cache."""
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


class ImportPath(NamedTuple):
    """The module that defines an op on import, and the name of the op function in it."""

    module: str
    name: str

    def import_operator(self) -> Operator[Any]:
        operator: Operator[Any] = getattr(import_module(self.module), self.name).operator
        return operator


def find_import_path(operator: Operator[Any]) -> ImportPath | None:
    """Return where another process can import this very op, or None."""
    for function in (vars(operator).get("call"), operator.spec.reference):
        module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
        exported = getattr(sys.modules.get(module or ""), name, None)
        if module and getattr(exported, "operator", None) is operator and _is_importable(module):
            return ImportPath(module, name)
    return None


class _OperatorState(NamedTuple):
    spec: OpSpec | None
    """None for an op that the receiver imports."""
    kernels: Mapping[str, Kernel]
    backward: Kernel | None


def _reduce_operator(operator: Operator[Any]) -> tuple[object, ...]:
    # The op's functions may refer to the op, so they are state, which is set after construction.
    if path := find_import_path(operator):
        state = _OperatorState(None, operator.kernels, operator.registered_backward)
        return ImportPath.import_operator, (path,), state, None, None, _set_operator_state
    spec = operator.spec
    contract = {field.name: getattr(spec, field.name) for field in fields(OpSpec) if field.compare}
    arguments = (id(operator), OpSpec(**contract))
    state = _OperatorState(spec, operator.kernels, operator.registered_backward)
    return _create_operator, arguments, state, None, None, _set_operator_state


_operator_copies: dict[tuple[int, str], Operator[Any]] | None = None
"""In a worker, the copy of each of the parent's ops, by its id in the parent and its name."""


def share_operator_copies() -> None:
    """From now on, unpickle each of the parent's ops to one object, however often it is sent."""
    global _operator_copies
    _operator_copies = {}


def _create_operator(sender_id: int, spec: OpSpec) -> Operator[Any]:
    copies = {} if _operator_copies is None else _operator_copies
    return copies.setdefault((sender_id, spec.name), Operator(spec))


def _set_operator_state(operator: Operator[Any], state: _OperatorState) -> None:
    spec, kernels, backward = state
    if spec is not None:
        operator.spec = operator.call.spec = spec
    if backward is not None:
        operator.backward(backward)
    install_kernels(operator, kernels)


def install_kernels(operator: Operator[Any], kernels: Mapping[str, Kernel]) -> None:
    """Give `operator` the kernels that it has in the sending process, by backend name."""
    operator.kernels.update(kernels)
    for name in (*operator.kernels, *operator.spec.kernels):
        declare_backend_name(name)
    invalidate_caches()
