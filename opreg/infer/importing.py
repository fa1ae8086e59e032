"""Imports of the functions that a definition names as "module:function"."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opreg.model.dialect import DialectSpec, Function
from opreg.model.spec import OpSpec
from opreg.support.errors import DefinitionError, Problem
from opreg.support.messages import format_suggestion
from opreg.support.private_modules import (
    find_module_spec,
    import_private_module,
    import_public_module,
)


def resolve_relative_path(file: str, relative_path: str) -> str:
    """Return the normalized path that `relative_path` names from the directory of `file`."""
    path = os.path.join(os.path.dirname(file), relative_path)
    normalized_path = os.path.normpath(path)
    # After a symbolic link, ".." leads to the parent of the link's target.
    if os.pardir in relative_path and os.path.exists(path):
        real_path = os.path.realpath(path)
        if real_path != os.path.realpath(normalized_path):
            return real_path
    return normalized_path


def find_module_directory(module: str, definition_file: str) -> str | None:
    """Return the directory of `module` if it is found relative to `definition_file`, else None."""
    relative_path, _, name = module.rpartition("/")
    directory = resolve_relative_path(os.path.abspath(definition_file), relative_path)
    *packages, leaf_name = name.split(".")
    module_spec = find_module_spec(leaf_name, os.path.join(directory, *packages))
    return directory if module_spec and module_spec.loader else None


def _import_module(module: str, definition_file: str) -> ModuleType:
    definition_file = os.path.abspath(definition_file)
    directory = find_module_directory(module, definition_file)
    if directory is None:
        return import_public_module(module, definition_file)
    return import_private_module(module.rpartition("/")[2], directory, definition_file)


def resolve_function(function: Function, spec: OpSpec | DialectSpec) -> Callable[..., Any]:
    """Return the callable for `function` of `spec`, importing its module if it is a name.

    Raises:
        DefinitionError: The import fails, or the name is missing or not callable.
    """
    if not isinstance(function, str):
        return function
    module_name, _, name = function.rpartition(":")

    def make_error(reason: str) -> DefinitionError:
        message = f"cannot load {function}: {reason}"
        return DefinitionError(Problem(spec.location, message, spec.name))

    try:
        module = _import_module(module_name, spec.location.file)
    except (Exception, SystemExit) as error:
        raise make_error(f"{type(error).__name__}: {error}") from error
    target: object = module
    try:
        for attribute in name.split("."):
            target = getattr(target, attribute)
    except AttributeError:
        raise make_error(
            f"the module has no {name!r}{format_suggestion(name, vars(module))}"
        ) from None
    if not callable(target):
        raise make_error(f"it is a {type(target).__name__}, not a function")
    # `reg_op` binds the name of the decorated function to the op that it defines.
    op_spec = getattr(target, "spec", None)
    if isinstance(op_spec, OpSpec) and op_spec.reference and op_spec.reference != function:
        return resolve_function(op_spec.reference, op_spec)
    # `DialectBuilder.interface` replaces the methods of the decorated class with forwarders.
    return getattr(target, "decorated", None) or target
