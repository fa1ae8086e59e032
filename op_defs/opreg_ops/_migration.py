"""Resolves the function names in definitions and modules that 0.1.0 generated from built-in ops.

Those files name functions such as "opreg_ops.references.norms:rms_norm". _migration.json maps each
such module and function to its current name, both relative to `opreg_ops`.
"""

import json
import sys
from collections.abc import Mapping
from functools import partial
from importlib.resources import files
from pkgutil import resolve_name
from types import ModuleType


def load_migrations() -> dict[str, dict[str, str]]:
    text = files("opreg_ops").joinpath("_migration.json").read_text("utf-8")
    migrations: dict[str, dict[str, str]] = json.loads(text)
    return migrations


def register_moved_modules(package: str) -> None:
    """Make the modules that `package` had in 0.1.0 importable."""
    for relative_name, functions in load_migrations().items():
        if (name := f"opreg_ops.{relative_name}").startswith(f"{package}."):
            sys.modules[name] = module = ModuleType(name)
            vars(module)["__getattr__"] = partial(_load_moved_function, functions)


def _load_moved_function(functions: Mapping[str, str], name: str) -> object:
    if name not in functions:
        raise AttributeError(name)
    return resolve_name(f"opreg_ops.{functions[name]}")
