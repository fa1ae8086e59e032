"""Formats the command that runs one case again."""

import inspect
import os
import shlex
import warnings
from collections.abc import Callable, Iterator, Sequence

from opreg.device.backend import find_backend
from opreg.model.workload import Workload
from opreg.runtime.registry import load_installed_ops
from opreg.runtime.requirements import LayoutAdapter
from opreg.support.errors import DefinitionError
from opreg.testing.comparison import Tolerance
from opreg.testing.options import ConformOptions
from opreg.testing.task import ConformTask, KernelPath
from opreg.workloads import read_workloads

_VALUE_OPTIONS = (
    "target",
    "level",
    "profile",
    "arrays",
    "device",
    "alignment",
    "ranks",
    "groups",
    "engine",
    "timeout",
)
_FLAG_OPTIONS = ("gradients", "contiguous", "repeatable", "checks_calls")


class ReplayCommand:
    """A shell command or, if the command line cannot name the kernel or workloads, a sentence."""

    def __init__(self, task: ConformTask) -> None:
        self._seed = task.options.seed
        kernel, files = _format_kernel(task), _find_workload_files(task.options.workloads)
        self._arguments: list[str] = []
        if kernel is not None and files is not None:
            self._arguments = ["opreg", "conform", *_format_definition(task), *kernel]
            self._arguments += _format_options(task.options)
            self._arguments += [word for file in files for word in ("--workloads", file)]

    def format_case(self, number: int | None) -> str:
        """Return the command for one case, or with None for all."""
        if self._arguments:
            return shlex.join(self._arguments + ["--case", str(number)] * (number is not None))
        case = "" if number is None else f", case={number}"
        return f"call conform again with seed={self._seed}{case}"


def _format_definition(task: ConformTask) -> Sequence[str]:
    spec = task.operator.spec
    if load_installed_ops(spec.dialect).get(spec.qualified_name) is task.operator:
        return [spec.qualified_name]
    return task.definition_arguments or [spec.location.file, "--op", spec.name]


def _format_kernel(task: ConformTask) -> list[str] | None:
    kernel, kernels = task.kernel, task.operator.kernels
    if isinstance(kernel, KernelPath):
        return ["--kernel", kernel.import_path]
    if isinstance(kernel, str) and (task.definition_arguments or kernel not in kernels):
        return ["--backend", kernel]
    function = kernels[kernel] if isinstance(kernel, str) else kernel
    if (path := _get_import_path(function)) is None:
        return None
    arguments = ["--kernel", path]
    if isinstance(kernel, str) and not task.options.arrays and find_backend(kernel).arrays:
        arguments += ["--arrays", kernel]
    if isinstance(function, LayoutAdapter):  # The import gives the function without it.
        arguments += ["--contiguous"] * function.requirements.contiguous
        if (alignment := function.requirements.alignment) and alignment > 1:
            arguments += ["--alignment", str(alignment)]
    return arguments


def _format_options(options: ConformOptions) -> Iterator[str]:
    defaults = ConformOptions()
    yield from ("--seed", str(options.seed))
    for name in _VALUE_OPTIONS:
        if (value := getattr(options, name)) != getattr(defaults, name):
            yield from (f"--{name}", _format_value(value))
    for name in _FLAG_OPTIONS:
        if (value := getattr(options, name)) != getattr(defaults, name):
            yield f"--{'' if value else 'no-'}{name.replace('_', '-')}"
    for name, profile in options.outputs.items():
        yield from ("--profile", f"{name}={_format_value(profile)}")
    for name, sizes in options.dims.items():
        yield from ("--dim", f"{name}={','.join(map(str, sizes))}")
    for name in options.exclude:
        yield from ("--exclude-scenario", name)


def _format_value(value: object) -> str:
    if isinstance(value, Tolerance):
        return f"{value.rtol},{value.atol}"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _find_workload_files(workloads: Sequence[Workload]) -> list[str] | None:
    """Return the files that contain exactly `workloads`, or None if there are none."""
    files = list(dict.fromkeys(item.location.file for item in workloads if item.location))
    if not all(map(os.path.isfile, files)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            stored = [workload for file in files for workload in read_workloads(file)]
    except DefinitionError:
        return None
    return files if repr(stored) == repr(list(workloads)) else None  # NaN differs from itself.


def _get_import_path(function: Callable[..., object]) -> str | None:
    """Return "module:function" for a top-level function, with the module as a relative path."""
    function = inspect.unwrap(function)
    file = function.__code__.co_filename if inspect.isfunction(function) else ""
    if not os.path.isfile(file) or "<" in function.__qualname__:
        return None
    module = os.path.relpath(file).removesuffix(".py").replace(os.sep, "/")
    return f"{module}:{function.__qualname__}"
