"""Op interfaces at run time: method lookup, and the base of the interface classes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

from opreg.graph.nodes import Node
from opreg.infer.importing import resolve_function
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import DialectSpec, InterfaceSpec, Method
from opreg.model.names import to_python_name
from opreg.model.spec import OpSpec
from opreg.support.errors import CallError, DefinitionError, Problem
from opreg.support.messages import truncate_repr

type NodeVerifier = Callable[[Node], object]

_interface_classes: dict[InterfaceSpec, type[Interface]] = {}


def accepts_argument_count(function: Callable[..., object], count: int) -> bool:
    """Return whether `function` can be called with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        pass  # A compiled function may have no signature.
    return True


def find_signature_error(function: Callable[..., object], method: Method) -> str | None:
    """Return an error message if `function` cannot implement `method`, otherwise None."""
    names = ["node", *(name for name, _ in method.arguments)]
    if accepts_argument_count(function, len(names)):
        return None
    return f"must take ({', '.join(names)})"


def _find_interface(spec: OpSpec, name: str) -> tuple[InterfaceSpec, DialectSpec]:
    """Return an interface that the op implements, and the dialect that declares it."""
    assert spec.declarations is not None
    interface: InterfaceSpec = spec.declarations.find(name)
    return interface, spec.declarations.get_declaring_dialect(interface)


def find_method(node: Node, interface_name: str, method_name: str) -> Callable[..., Any] | None:
    """Return the op's implementation of a method, or None if the op lacks the interface."""
    spec = node.spec
    if interface_name not in spec.interfaces:
        return None
    key = f"{interface_name}.{method_name}"
    cache: dict[str, Callable[..., object]] = node.bound_operator.methods
    if key not in cache:
        interface, dialect = _find_interface(spec, interface_name)
        method = next(method for method in interface.methods if method.name == method_name)
        override = spec.methods.get(key)
        function = (
            resolve_function(override, spec)
            if override
            else resolve_function(method.default or "", dialect)
        )
        if error := find_signature_error(function, method):
            raise DefinitionError(Problem(spec.location, f"{key} {error}", spec.name))
        cache[key] = function
    return cache[key]


def load_verifiers(spec: OpSpec) -> list[NodeVerifier]:
    """Import the verifiers of the op's interfaces, followed by the op's own."""
    interfaces = [_find_interface(spec, name) for name in spec.interfaces]
    verifiers = [
        resolve_function(interface.verify, dialect)
        for interface, dialect in interfaces
        if interface.verify
    ]
    return [*verifiers, resolve_function(spec.verify, spec)] if spec.verify else verifiers


class Interface:
    """A view of a node through one of the interfaces that its op implements.

    Each interface has a subclass with the interface's methods.

    Args:
        node: The node to view.

    Raises:
        CallError: The node's op does not implement the interface.
    """

    spec: ClassVar[InterfaceSpec]

    def __init_subclass__(cls, spec: InterfaceSpec) -> None:
        cls.spec = spec
        _interface_classes[spec] = cls

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node) or self.spec.qualified_name not in node.spec.interfaces:
            subject = node.spec.qualified_name if isinstance(node, Node) else truncate_repr(node)
            raise CallError(f"{subject} does not implement {self.spec.name}")
        self.node = node

    @classmethod
    def of(cls, node: Node | None) -> Self | None:
        """Cast a node to this interface.

        Args:
            node: Any node, or None.

        Returns:
            The view of the node, or None if its op does not implement the interface.
        """
        is_implemented = isinstance(node, Node) and cls.spec.qualified_name in node.spec.interfaces
        return cls(node) if node and is_implemented else None

    def _call(self, name: str, *arguments: object) -> Any:
        """Call the method `name`. Generated modules use this, so it is part of their format."""
        function = find_method(self.node, self.spec.qualified_name, name)
        assert function is not None
        return function(self.node, *arguments)


def get_python_class(declaration: EnumSpec | ParametricSpec | InterfaceSpec) -> Any:
    """Return the Python class of an enum, attribute, type or interface."""
    if not isinstance(declaration, InterfaceSpec):
        return declaration.python_class
    if declaration not in _interface_classes:
        members: dict[str, object] = {
            to_python_name(method.name): _make_forwarding_method(method)
            for method in declaration.methods
        }
        if callable(declaration.verify):  # A generated module imports it by this name.
            members["verify"] = staticmethod(declaration.verify)
        namespace = {"__doc__": declaration.doc, **members}
        type(declaration.name, (Interface,), namespace, spec=declaration)
    return _interface_classes[declaration]


def _make_forwarding_method(method: Method) -> Callable[..., object]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(to_python_name(name), kind) for name, _ in method.arguments]
    )

    def forward_call(self: Interface, /, *args: object, **kwargs: object) -> object:
        return self._call(method.name, *signature.bind(*args, **kwargs).args)

    forward_call.__doc__ = method.doc
    forward_call.decorated = method.default  # type: ignore[attr-defined]
    return forward_call
