"""Writes the IRDL file with which a stock mlir-opt verifies ops."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from opreg.define.output import MARK, Output
from opreg.graph.builtin_ops import MLIR_DIALECTS
from opreg.ir.text.cursor import quote_string
from opreg.ir.text.irdl import to_irdl_name
from opreg.ir.text.types import ELEMENT_TYPE_BY_DTYPE
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import CORE, DialectSpec
from opreg.model.spec import OpSpec
from opreg.support.errors import Location, OpregError
from opreg_codegen.mlir.writer.common import make_warnings
from opreg_codegen.mlir.writer.irdl.constraints import ConstraintEmitter, format_symbol_name
from opreg_codegen.mlir.writer.irdl.ops import OpWriter

SUFFIX = ".irdl.mlir"
# From `mlir-opt --show-dialects` of MLIR 22.
_UPSTREAM_DIALECTS = frozenset(
    """acc affine amdgpu amx arm_neon arm_sme arm_sve async bufferization cf complex dlti emitc gpu
    index irdl linalg llvm math memref ml_program mpi nvgpu nvvm omp pdl pdl_interp ptr quant rocdl
    shape smt sparse_tensor spirv test tosa transform ub vector wasmssa x86vector xegpu
    xevm""".split()  # noqa: SIM905
)


def write(specs: Sequence[OpSpec], output: Output) -> None:
    """Add one IRDL file for all the dialects to `output`, as mlir-opt accepts only one."""
    requested = list(output.group_by_dialect(specs, SUFFIX))
    if not requested:
        return
    for _, dialect, _ in requested:
        if not _is_emitted(dialect):
            reason = "IRDL has no terminators" if dialect.name == CORE else "mlir-opt has them"
            output.warn(dialect, f"its ops are left out, as {reason}")
    emitted = [(dialect, ops) for _, dialect, ops in requested if _is_emitted(dialect)]
    dialects = _collect_dialects([dialect for dialect, _ in emitted], output)

    attributes = [
        _format_declarations(dialect, dialect.attr_declarations, dialects, output)
        for dialect in dialects.values()
    ]
    types = [
        _format_declarations(dialect, dialect.types, dialects, output)
        for dialect in dialects.values()
    ]
    if not any(spec.regions for _, ops in emitted for spec in ops):
        types.append(_format_core_types())
    # A dialect has one namespace for its ops, types and attributes, but may be in several modules.
    parts = [
        _format_block("module @types", [_format_block("module @attributes", attributes), *types])
    ]
    parts += [
        _format_dialect(dialect.name, _iter_operations(dialect, ops, dialects, output))
        for dialect, ops in emitted
    ]
    name = requested[0][0] if len(requested) == 1 else f"all{SUFFIX}"
    output.files[name] = "\n".join([f"// {MARK}", *filter(None, parts), ""])


def _is_emitted(dialect: DialectSpec) -> bool:
    return dialect.name not in MLIR_DIALECTS and dialect.name != CORE


def _collect_dialects(roots: Sequence[DialectSpec], output: Output) -> dict[str, DialectSpec]:
    """Return `roots` and the dependencies that the file must declare, and check their names."""
    dialects = {
        dependency.name: dependency
        for root in roots
        for dependency in root.iter_visible_dialects()
        if _is_emitted(dependency)
    }
    dialects |= {root.name: root for root in roots}
    _check_unique_names((name, dialect.location) for name, dialect in dialects.items())
    for dialect in dialects.values():
        if to_irdl_name(dialect.name) in _UPSTREAM_DIALECTS:
            message = "mlir-opt has a dialect of this name, and may crash on a second; rename it"
            output.warn(dialect, message)
    return dialects


def _check_unique_names(names: Iterable[tuple[str, Location]]) -> None:
    owners: dict[str, str] = {}
    for name, location in names:
        if (other := owners.setdefault(to_irdl_name(name), name)) != name:
            raise OpregError(
                f"{location}: {other} and {name} are both {to_irdl_name(name)} in IRDL; rename one"
            )


def _format_block(head: str, parts: Iterable[str]) -> str:
    body = "\n".join(filter(None, parts))
    return body and f"{head} {{\n{indent(body, '  ')}\n}}"


def _format_dialect(name: str, parts: Iterable[str]) -> str:
    return _format_block(f"irdl.dialect @{to_irdl_name(name)}", parts)


def _format_definition(keyword: str, name: str, doc: str, lines: Sequence[str]) -> str:
    head = f"irdl.{keyword} @{format_symbol_name(to_irdl_name(name))}"
    summary = "".join(c if c.isprintable() else " " for c in doc.partition("\n\n")[0])
    comment = f"// {summary}\n" if summary else ""
    return comment + (_format_block(head, lines) or head)


def _format_core_types() -> str:
    """Define core's types. This makes `core.yield` an unknown op of a known dialect."""
    names = [text.partition(".")[2] for text in ELEMENT_TYPE_BY_DTYPE.values() if text[0] == "!"]
    return _format_dialect(CORE, [f"irdl.type @{name}" for name in names])


def _format_declarations(
    dialect: DialectSpec,
    declarations: Sequence[EnumSpec | ParametricSpec],
    dialects: dict[str, DialectSpec],
    output: Output,
) -> str:
    _check_unique_names((declaration.mnemonic, dialect.location) for declaration in declarations)
    definitions = []
    for declaration in declarations:
        is_type = isinstance(declaration, ParametricSpec) and declaration.role == "type"
        body = ConstraintEmitter(dialects, "@attributes::" if is_type else "")
        items = ", ".join(f"{name}: {value}" for name, value in _iter_parameters(declaration, body))
        lines = [*body.lines, f"irdl.parameters({items})"] if items else body.lines
        definitions.append(
            _format_definition(
                "type" if is_type else "attribute", declaration.mnemonic, declaration.doc, lines
            )
        )
        output.problems += make_warnings(
            dialect.location, declaration.name, "IRDL", body.unsupported
        )
    return _format_dialect(dialect.name, definitions)


def _iter_parameters(
    declaration: EnumSpec | ParametricSpec, body: ConstraintEmitter
) -> Iterator[tuple[str, str]]:
    if isinstance(declaration, ParametricSpec):
        for index, parameter in enumerate(declaration.parameters):
            may_be_none = not parameter.required and parameter.default is None
            attr = parameter._replace(type=f"{parameter.type} | None") if may_be_none else parameter
            is_valid_name = to_irdl_name(parameter.name) == parameter.name
            yield parameter.name if is_valid_name else f"parameter{index}", body.emit_attr(attr)
    elif declaration.flags:
        body.unsupported.append("which flags there are")
        yield "value", body.emit_value('base "#builtin.string"')
    else:
        yield "value", body.emit_choices(quote_string(case.spelling) for case in declaration.cases)


def _iter_operations(
    dialect: DialectSpec, ops: Sequence[OpSpec], dialects: dict[str, DialectSpec], output: Output
) -> Iterator[str]:
    needs_irdl_text = dialect.properties or dialect.enums or dialect.attributes or dialect.types
    names = [dialect.name, *(spec.name for spec in ops)]
    if needs_irdl_text or any(to_irdl_name(name) != name for name in names):
        message = "IRDL has its own spellings, so print programs with to_text(..., irdl=True)"
        output.warn(dialect, message)
    owners: dict[str, OpSpec] = {}
    for spec in ops:
        if (other := owners.setdefault(to_irdl_name(spec.name), spec)) is not spec:
            message = (
                f"left out, as {other.name} is {to_irdl_name(spec.name)} in IRDL too; rename one"
            )
            output.warn(spec, message)
            continue
        writer = OpWriter(spec, dialect, dialects)
        output.problems += make_warnings(spec.location, spec.name, "IRDL", writer.unsupported)
        yield _format_definition("operation", spec.name, spec.doc, writer.lines)
