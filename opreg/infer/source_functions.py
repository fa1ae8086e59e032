"""`infer` functions in another language, which a plug-in evaluates from their source file."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opreg.infer.importing import resolve_relative_path
from opreg.infer.selection import Argument
from opreg.model.spec import OpSpec
from opreg.model.tensor_type import TensorType
from opreg.support.errors import DefinitionError, Problem
from opreg.support.plugins import load_plugin

_PLUGIN_BY_SUFFIX = {".cpp": "cpp", ".cc": "cpp"}


class InferRequest(NamedTuple):
    """One call. Any size, rank or value of an input may be unknown."""

    inputs: Sequence[Argument]
    attrs: Mapping[str, object]
    """By keyword."""
    outputs: Sequence[TensorType]
    """The dtype and format of each output."""
    tensor_counts: Sequence[int | None]
    """For each dynamic output, its length if a rule gives that."""
    target: str | None


class SourceFunction(ABC):
    """The entry-point group `opreg.evaluators` has a subclass for each language.

    Its constructor takes the path of the file, the name that follows it in `infer`, and the spec.
    """

    @abstractmethod
    def infer_shapes(self, request: InferRequest) -> list[object]:
        """Return a shape for each output, or a list of them for a dynamic one. None is unknown.

        Raises:
            CallError: The function rejects the call.
        """


def load_source_function(spec: OpSpec) -> SourceFunction | None:
    """Return the function of `spec.infer` if that is "path/file.cpp:name", and otherwise None."""
    if not isinstance(spec.infer, str):
        return None
    file, _, name = spec.infer.rpartition(":")
    if (plugin := _PLUGIN_BY_SUFFIX.get(os.path.splitext(file)[1])) is None:
        return None
    path = resolve_relative_path(os.path.abspath(spec.location.file), file)
    if not os.path.isfile(path):
        message = f"cannot load {spec.infer}: there is no file {path}"
        raise DefinitionError(Problem(spec.location, message, spec.name))
    function: SourceFunction = load_plugin("evaluators", plugin)(path, name, spec)
    return function
