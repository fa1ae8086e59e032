"""Imports the generated module of an op family when one of its ops is first used."""

import sys
from collections.abc import Iterator, Mapping
from importlib import import_module

import opreg


class LazyOperators(Mapping[str, opreg.Operator[object]]):
    """The operators of one dialect package, by qualified op name.

    `index` maps each qualified name to the op's family, followed by the names that the package
    exports for the op, its function first.
    """

    def __init__(self, package: str, index: Mapping[str, tuple[str, ...]]) -> None:
        self._package = package
        self._index = index

    def __getitem__(self, qualified_name: str) -> opreg.Operator[object]:
        family, function_name, *_ = self._index[qualified_name]
        operator: opreg.Operator[object] = getattr(
            self._import_family(family), function_name
        ).operator
        return operator

    def __contains__(self, qualified_name: object) -> bool:
        return qualified_name in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def load_attribute(self, name: str) -> object:
        """Implement the package's `__getattr__`, and cache the result in the package."""
        for family, *names in self._index.values():
            if name in names:
                member = getattr(self._import_family(family), name)
                setattr(sys.modules[self._package], name, member)
                return member
        raise AttributeError(f"module {self._package!r} has no attribute {name!r}")

    def _import_family(self, family: str) -> object:
        return import_module(f"{self._package}._generated.{family}")
