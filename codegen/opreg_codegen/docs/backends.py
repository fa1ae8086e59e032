"""Finds the backends that have an op, without importing any code that its definition names."""

from contextlib import suppress
from typing import Any

from opreg.device.backend import REFERENCE, Backend
from opreg.runtime.operator import Operator
from opreg.support.errors import OpregError
from opreg.support.plugins import find_plugins, load_plugin
from opreg_codegen.docs.markdown import format_code


def load_installed_backends() -> dict[str, Backend]:
    """Return the backends that load, whether or not this machine can run their kernels."""
    backends = {}
    for name in find_plugins("backends"):
        with suppress(OpregError):
            backends[name] = load_plugin("backends", name)
    return backends


def describe_backends(operator: Operator[Any], installed: dict[str, Backend]) -> dict[str, str]:
    """Map each backend that has the op to a Markdown description of its function."""
    spec = operator.spec
    kernels: dict[str, object] = {**spec.kernels, **operator.kernels}
    for name, backend in installed.items():
        if name not in kernels:
            with suppress(Exception):  # An error in one plug-in must not hide the others.
                kernels[name] = backend.kernel(spec)
    ordered = {REFERENCE: spec.reference} | dict(sorted(kernels.items()))
    return {
        name: f"The {'reference' if name == REFERENCE else 'kernel'} "
        + format_code(format_function_name(function))
        for name, function in ordered.items()
        if function
    }


def format_function_name(function: object) -> str:
    """Return a "module:function" reference as it is, and the name of a callable."""
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)
