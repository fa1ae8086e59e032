"""Assigns the records of a dump to dialects, and reads the dialects that the main file defines."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opreg.define.loader import DefinitionLoader
from opreg.define.located_data import LocatedDict, RawDefinition
from opreg.define.source_formats import NATIVE_SOURCE, Origin, get_source
from opreg.model.dialect import CORE, DECLARATION_SECTIONS, DialectSpec, InterfaceSpec
from opreg.runtime import registry
from opreg.support.errors import Location, Problem
from opreg.support.plugins import find_plugins
from opreg_codegen.mlir.cpp import CPP_BODY_REFERENCE, strip_qualifiers, to_identifier
from opreg_codegen.mlir.reader.constraints import ConstraintEvaluator
from opreg_codegen.mlir.reader.declarations import DeclarationReader
from opreg_codegen.mlir.reader.ops import TABLEGEN, OpReader, get_op_name
from opreg_codegen.mlir.reader.records import Record, RecordDump
from opreg_codegen.mlir.reader.unsupported import UnsupportedFeatures

MALFORMED_RECORD_ERRORS = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
"""The exceptions that a record which does not follow ODS's classes can cause."""

_PROPERTIES_FIELD = "usePropertiesForAttributes"


def _get_namespace(record: Record) -> str:
    return record.get_text("cppNamespace").strip(":").removeprefix("mlir").strip(":")


def _get_op_dialect(op: Record) -> str:
    return to_identifier(op["opDialect"]["name"])


class DumpImporter:
    """Adds the dialects and ops of a dump to a loader. It implements `RecordResolver`."""

    def __init__(self, dump: RecordDump, loader: DefinitionLoader) -> None:
        self._dump, self._loader = dump, loader
        self._dialect_records = {
            to_identifier(record["name"]): record for record in dump.get_records("Dialect")
        }
        self._ops = dump.get_records("Op")
        self._owners: dict[Record, str] = {}
        self._assign_dialects()
        self._declarations: dict[str, DeclarationReader] = {}
        self._uses: dict[str, dict[str, None]] = {}
        """For each dialect, the others whose declarations its ops use."""
        self._types = {
            record.get_text("cppType"): record
            for record in dump.get_records("TypeDef")
            if record["dialect"]["name"] != "builtin"
        }
        interfaces = [record["cppInterfaceName"] for record in dump.get_records("TypeInterface")]
        self.constraints = ConstraintEvaluator(self._types, interfaces)

    def _get_main_dialect_names(self) -> list[str]:
        return [name for name, record in self._dialect_records.items() if record.is_in_main_file]

    def _assign_dialects(self) -> None:
        """Find each declaration's dialect; for an enum or interface, by namespace or file."""
        dump, owners = self._dump, self._owners
        for record in dump.get_records("AttrOrTypeDef"):
            owners[record] = to_identifier(record["dialect"]["name"])
            if record.is_a("EnumAttr"):
                owners.setdefault(record["enum"], owners[record])
        fallback_dialects = self._get_main_dialect_names()
        fallback_dialects += [_get_op_dialect(op) for op in reversed(self._ops)]
        interfaces = [
            candidate for candidate in dump.get_records("OpInterface") if not candidate.is_anonymous
        ]
        for record in dump.get_records("EnumInfo") + interfaces:
            if record in owners or record.is_a("DeclareInterfaceMethods"):
                continue
            namespace = _get_namespace(record)
            namespace_dialects = [
                name
                for name, candidate in self._dialect_records.items()
                if _get_namespace(candidate)
                and f"{namespace}::".startswith(f"{_get_namespace(candidate)}::")
            ]
            if namespace_dialects or (
                fallback_dialects and (record.is_in_main_file or record.is_a("EnumInfo"))
            ):
                owners[record] = (namespace_dialects or fallback_dialects)[0]
            elif record.is_in_main_file:
                namespace_name = to_identifier(namespace.rpartition("::")[2].lower())
                owners[record] = self._loader.dialect or namespace_name or CORE

    def read_dialects(self) -> None:
        """Read each dialect that has an op, or a record in the main file."""
        ops: dict[str, list[Record]] = {}
        for op in self._ops:
            ops.setdefault(_get_op_dialect(op), []).append(op)
        names = self._get_main_dialect_names()
        names += [name for record, name in self._owners.items() if record.is_in_main_file]
        names = [*names, *ops] or [name for name in self._dialect_records if name != "builtin"]
        for name in dict.fromkeys(names):
            self._read_dialect(name, ops.get(name, []))
        for record in self._dump.get_records("Interface"):
            if record.is_in_main_file and not (record.is_anonymous or record.is_a("OpInterface")):
                message = "left out, as only ops have interfaces in opreg"
                self._loader.problems.append(
                    Problem(record.location, message, record.name, warning=True)
                )

    def _read_dialect(self, name: str, ops: Sequence[Record]) -> None:
        record, diagnostics = self._dialect_records.get(name), self._loader.problems
        depends = []
        if record and (dependency_names := record.opreg_keys.get("depends")):
            definition = RawDefinition(name, "", {}, record.location)
            dependencies = self._loader.resolve_dependencies(definition, dependency_names)
            if dependencies is None:
                return
            depends = dependencies
        self._get_declaration_reader(name, depends)
        readers = {}
        for op in ops:
            with self._report_errors(op):
                readers[op] = OpReader(op, name, self)
        scope = self._declare_dialect(name)
        for op, reader in readers.items():
            with self._report_errors(op):
                self._loader.specs += filter(None, [reader.build_op(scope, diagnostics)])

    @contextmanager
    def _report_errors(self, op: Record) -> Iterator[None]:
        try:
            yield
        except MALFORMED_RECORD_ERRORS as error:
            message = f"cannot read the record {op.name}: {error}"
            self._loader.problems.append(Problem(op.location, message, op.get_text("opName")))

    def _get_declaration_reader(
        self, name: str, depends: Sequence[DialectSpec] = ()
    ) -> DeclarationReader:
        if name not in self._declarations:
            records = [record for record, owner in self._owners.items() if owner == name]
            self._declarations[name] = DeclarationReader(name, records, self._dump)
            self._declarations[name].read_declarations(depends)
        return self._declarations[name]

    def _declare_dialect(self, name: str) -> DialectSpec:
        """Add a dialect to the loader, after any uninstalled dialect that it uses."""
        declarations, record = self._get_declaration_reader(name), self._dialect_records.get(name)
        unsupported = UnsupportedFeatures()
        depends = {dependency.name: dependency for dependency in declarations.spec.depends}
        uses = self._uses.pop(name, {})
        dependency_names = record["dependentDialects"] if record and not record.is_generated else []
        for other in dict.fromkeys([*map(self._resolve_dialect_class, dependency_names), *uses]):
            if other in find_plugins("dialects"):
                depends[other] = registry.dialect(other)
            elif other in uses:
                depends[other] = self._declare_dialect(other)
            else:
                unsupported.add_names("the dependency on", other)
        dialect_location = (record or declarations.records[0]).location
        is_generated = bool(record and record.is_generated)
        has_materializer = record and record["hasConstantMaterializer"]
        spec = declarations.spec._replace(
            doc=record.doc if record else "",
            depends=tuple(depends.values()),
            materializer=CPP_BODY_REFERENCE if has_materializer else None,
            properties=bool(
                record and record.opreg_keys.get("properties", record[_PROPERTIES_FIELD] != 0)
            ),
            location=Origin.of(
                *dialect_location[:2],
                NATIVE_SOURCE if is_generated else TABLEGEN,
                _make_line_table(declarations, dialect_location),
            ),
        )
        if record:
            unsupported.add_cpp_bodies(record)
        self._loader.problems += declarations.diagnostics + unsupported.make_warnings(
            dialect_location, name
        )
        return self._loader.declare_dialect(self._merge_with_earlier(spec))

    def _merge_with_earlier(self, dialect: DialectSpec) -> DialectSpec:
        """Merge `dialect` with the part of it that an earlier file included."""
        earlier = self._loader.dialects.get(dialect.name)
        if earlier is None or not get_source(earlier) == get_source(dialect) == TABLEGEN:
            return dialect
        del self._loader.dialects[dialect.name]
        known = {item.name for item in (*dialect.declarations, *dialect.depends)}
        merged_sections = {
            key: getattr(dialect, key)
            + tuple(e for e in getattr(earlier, key) if e.name not in known)
            for key in (*DECLARATION_SECTIONS, "depends")
        }
        # A file with only enums has no record of the dialect.
        return (dialect if dialect.name in self._dialect_records else earlier)._replace(
            **merged_sections
        )

    def _resolve_dialect_class(self, cpp_class: str) -> str:
        for name, record in self._dialect_records.items():
            if record.name.replace("_", "") == strip_qualifiers(cpp_class):
                return name
        *namespaces, class_name = cpp_class.strip().split("::")
        is_top_level = not namespaces or namespaces[-1] in ("", "mlir")
        return (class_name.removesuffix("Dialect") if is_top_level else namespaces[-1]).lower()

    def resolve_declaration(self, user_dialect: str, record: Record) -> str | None:
        """Return the qualified name of `record`, if `user_dialect` can refer to it."""
        owner = self._owners.get(record)
        name = self._get_declaration_reader(owner).get_qualified_name(record) if owner else None
        if owner is None or name is None or owner == user_dialect:
            return name
        if owner in find_plugins("dialects") and registry.dialect(owner).find(name) is None:
            return None
        if user_dialect in self._uses.get(owner, ()):
            return None  # Two dialects cannot depend on each other.
        self._uses.setdefault(user_dialect, {})[owner] = None
        return name

    def resolve_type(self, user_dialect: str, cpp_type: str) -> str | None:
        """Return the qualified name of the dialect type whose C++ class is `cpp_type`."""
        return self.resolve_declaration(user_dialect, self._types[cpp_type])

    def resolve_interface(self, user_dialect: str, record: Record) -> str | None:
        """Resolve an op's interface by name, as its trait is often a copy of the record."""
        key = (_get_namespace(record), record["cppInterfaceName"])
        for candidate in self._get_declaration_reader(user_dialect).records:
            if (
                candidate.is_a("OpInterface")
                and (_get_namespace(candidate), candidate["cppInterfaceName"]) == key
            ):
                return self.resolve_declaration(user_dialect, candidate)
        core_interface = None if key[0] else registry.dialect(CORE).find(key[1])
        return core_interface.qualified_name if isinstance(core_interface, InterfaceSpec) else None

    def resolve_op_class(self, user_dialect: str, cpp_class: str) -> str | None:
        """Return the qualified name of the op of `cpp_class`. Record `X_AddOp` has `AddOp`."""
        class_name = strip_qualifiers(cpp_class)
        matching_ops = [
            op for op in self._ops if class_name in (op.name, op.name.partition("_")[2])
        ]
        names = [f"{_get_op_dialect(op)}.{get_op_name(op)}" for op in matching_ops]
        own = [name for name in names if name.startswith(f"{user_dialect}.")]
        return next(iter(own or names), "builtin.module" if class_name == "ModuleOp" else None)


def _make_line_table(declarations: DeclarationReader, dialect_location: Location) -> LocatedDict:
    """Return the line of each declaration in the dialect's own file, for `opreg diff`."""
    data = LocatedDict()
    for section in DECLARATION_SECTIONS:
        data.put(section, LocatedDict(), dialect_location.line)
    for (section, name), location in declarations.locations.items():
        if location.file == dialect_location.file:
            data[section].put(name, None, location.line)
    return data
