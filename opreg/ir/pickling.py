"""Pickling and copying of graphs, and of the ops that graphs and modules refer to.

An op is pickled by reference. In the process that pickled it, and so in `copy.deepcopy`, the
reference resolves to the same op. In any other process, a user-defined op resolves to the
user-defined op of its name, and never to an installed one. A pickler that sends ops by value, as
`opreg.spawn` does, overrides this.
"""

import copyreg
import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from opreg.ir.graph import Graph
from opreg.ir.module import Module
from opreg.runtime import registry
from opreg.runtime.operator import Operator
from opreg.runtime.registry import AnyOperator
from opreg.support.errors import DefinitionError

type _Reduction = tuple[Callable[..., Any], tuple[object, ...]]

_tokens: WeakKeyDictionary[AnyOperator, bytes] = WeakKeyDictionary()
_operators: WeakValueDictionary[bytes, AnyOperator] = WeakValueDictionary()


def _reduce_operator(operator: AnyOperator) -> _Reduction:
    name = operator.spec.qualified_name
    if registry.is_installed(operator):
        return registry.find_installed_operator, (name,)
    token = _tokens.setdefault(operator, os.urandom(16))
    _operators[token] = operator
    return _resolve_operator, (name, token, registry.find_user_operator(name) is operator)


def _resolve_operator(name: str, token: bytes, was_latest_definition: bool) -> AnyOperator:
    if (operator := _operators.get(token)) is not None:
        return operator
    if not was_latest_definition:
        raise DefinitionError(
            f"cannot unpickle the op {name!r}: it had been redefined when it was pickled, "
            "so its name refers to a different op"
        )
    if (operator := registry.find_user_operator(name)) is None:
        raise DefinitionError(
            f"cannot unpickle the user-defined op {name!r}; load its definition first"
        )
    return operator


def _reduce_graph(graph: Graph) -> _Reduction:
    return _extract_graph, (Module(graph), graph.output_tree)


def _extract_graph(module: Module, output_tree: object) -> Graph:
    graph = module["main"]
    graph.output_tree = output_tree
    return graph


def register_reducers() -> None:
    """Register the reducers of graphs and ops with `pickle` and `copy`."""
    copyreg.pickle(Graph, _reduce_graph)
    copyreg.pickle(Operator, _reduce_operator)
