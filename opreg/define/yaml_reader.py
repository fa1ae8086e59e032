"""The reader of YAML definitions."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from opreg.define import schema
from opreg.define.builder import build_spec
from opreg.define.consistency import find_name_error
from opreg.define.dialect_builder import build_dialect
from opreg.define.discovery import Reader
from opreg.define.loader import DefinitionLoader
from opreg.define.located_data import KeyPath, RawDefinition, find_line
from opreg.define.schema_errors import describe_errors
from opreg.define.type_strings import DTypeSets, parse_dtypes
from opreg.define.yaml_detection import is_definition_file
from opreg.define.yaml_parser import parse_yaml
from opreg.model.dialect import DialectSpec
from opreg.model.dtypes import NAMED_SETS, find_dtype
from opreg.model.spec import OpSpec
from opreg.support.errors import Location, Problem
from opreg.support.messages import format_unknown_name


def _read_file(path: str, content: bytes, loader: DefinitionLoader) -> None:
    for document in parse_yaml(content, path, loader.problems):
        if document is not None:
            _DocumentReader(path, document, loader).read()


class _DocumentReader:
    """Reads one YAML document, which defines one dialect."""

    def __init__(self, path: str, document: Any, loader: DefinitionLoader) -> None:
        self._path, self._document, self._loader = path, document, loader
        self._has_declarations = isinstance(document, dict) and bool(
            schema.DECLARATION_KEYS.intersection(document)
        )

    def read(self) -> None:
        if (header := self._validate_header()) is None:
            return
        sets = self._parse_dtype_sets(header["sets"]) if "sets" in header else {}
        if (scope := self._declare_dialect(header)) is None:
            return
        loader, path = self._loader, self._path
        for name, data in header.get("ops", {}).items():
            data = {} if data is None else data
            location = Location(path, self._document["ops"].lines[name])
            definition = RawDefinition(header["dialect"], name, data, location)
            paths = data.get("extends", header.get("extends")) if isinstance(data, dict) else None
            bases = (
                loader.resolver.resolve_bases(definition, paths, loader.problems) if paths else []
            )
            if bases is not None and (
                spec := build_spec(definition, loader.problems, sets, bases, scope)
            ):
                loader.specs.append(spec)
                if spec.parents:
                    self._check_parents(definition, spec, scope)

    def _report_error(self, path: KeyPath, message: str) -> None:
        location = Location(self._path, find_line(self._document, path, 1))
        self._loader.problems.append(Problem(location, message))

    def _validate_header(self) -> schema.ItemData | None:
        """Validate everything but the ops. Return None if reading cannot continue."""
        file_schema = schema.DialectFileData if self._has_declarations else schema.FileData
        validate = schema.get_validator(file_schema)
        try:
            header = validate(self._document)
        except ValidationError as error:
            for path, message in describe_errors(error, file_schema):
                self._report_error(path, message)
            if any(details["type"] != "extra_forbidden" for details in error.errors()):
                return None
            header = validate(self._document, extra="ignore")
        if name_error := find_name_error("a dialect", header["dialect"]):
            self._report_error(("dialect",), name_error)
            return None
        return header

    def _parse_dtype_sets(self, data: Mapping[str, Sequence[str]]) -> DTypeSets:
        sets: dict[str, tuple[str, ...]] = {}
        for name, words in data.items():
            try:
                if find_dtype(name) or name in NAMED_SETS:
                    raise ValueError(f"{name!r} is already a dtype or a set of them")
                sets[name] = parse_dtypes(words, sets)
            except ValueError as error:
                self._report_error(("sets", name), str(error))
        return sets

    def _declare_dialect(self, header: schema.ItemData) -> DialectSpec | None:
        """Return the declarations in scope for the ops, or None if a dependency failed to load."""
        loader, location = self._loader, Location(self._path, 1)
        if not self._has_declarations:
            doc = header.get("doc", "").strip()
            return loader.declare_dialect(DialectSpec(header["dialect"], doc, location=location))
        definition = RawDefinition(header["dialect"], "", self._document, location)
        dependencies = loader.resolve_dependencies(definition, header.get("depends", []))
        if dependencies is None:
            return None
        return loader.declare_dialect(build_dialect(definition, dependencies, loader.problems))

    def _check_parents(self, definition: RawDefinition, spec: OpSpec, scope: DialectSpec) -> None:
        names = [*self._document["ops"], *(interface.name for interface in scope.interfaces)]
        for qualified_name in spec.parents:
            dialect, _, name = qualified_name.partition(".")
            if dialect == spec.dialect and name not in names:
                message = f"{format_unknown_name('op or interface', name, names)}, in this file"
                self._loader.problems.append(
                    definition.make_diagnostic(["parent"], message, warning=True)
                )


READER = Reader((".yaml", ".yml"), _read_file, is_definition_file)
