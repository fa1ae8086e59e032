"""`opreg show`."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import click

import opreg
from opreg.define.keys import OP_KEYS
from opreg.define.value_types import NAMES, NameSet
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import DialectSpec, InterfaceSpec
from opreg.model.formatting import (
    describe_attr,
    describe_port,
    describe_region,
    format_dtypes,
    format_type_variable,
    port_type_text,
)
from opreg.model.spec import OpSpec, Port
from opreg_codegen.cli.loading import (
    add_path_options,
    complete_specs,
    exit_on_errors,
    json_option,
    op_option,
    print_diagnostics,
    read_paths,
    select_specs,
)
from opreg_codegen.cli.programs import is_program, make_program_json, read_programs
from opreg_codegen.cli.terminal import print_table, print_text
from opreg_codegen.json_conversion import convert_dialect_to_json, convert_op_to_json

if TYPE_CHECKING:
    from opreg.ir import Module

type _DrawingFormat = Literal["mermaid", "dot"]

_PORT_SUFFIXES = {"required": "", "optional": "?", "dynamic": "[]"}


@click.command("show")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@op_option
@click.option("--draw", type=click.Choice(["mermaid", "dot"]), help="Draw a .mlir program.")
@click.option("--simplify", is_flag=True, help="Fold, merge and drop a program's nodes first.")
@json_option
@add_path_options
def show_definitions(
    paths: list[str],
    op_names: list[str],
    draw: _DrawingFormat | None,
    simplify: bool,
    as_json: bool,
    exclude: list[str],
    dialect: str | None,
) -> None:
    """Show the full contract of each op, or a .mlir program that uses those ops.

    \b
    opreg show ge.AddRmsNorm
    opreg show vendor/ --op RmsNorm --json
    opreg show program.mlir ops.yaml --simplify --draw dot
    """
    loader = read_paths([path for path in paths if not is_program(path)], exclude, dialect)
    if programs := list(filter(is_program, paths)):
        modules = read_programs(programs, loader)
        print_diagnostics(loader.problems)
        _print_programs(modules, draw, simplify, as_json)
        return exit_on_errors(loader)
    if draw or simplify:
        raise click.UsageError("--draw and --simplify are for a .mlir program")
    if op_names:
        plain_names = {None, *(name.rpartition(".")[2] for name in op_names)}
        loader.problems = [problem for problem in loader.problems if problem.op in plain_names]
    print_diagnostics(loader.problems)
    specs = complete_specs(loader, select_specs(loader, op_names))
    dialects = [declared for declared in loader.dialects.values() if not declared.is_bare]
    if as_json:
        document = {
            "ops": list(map(convert_op_to_json, specs)),
            "dialects": list(map(convert_dialect_to_json, dialects)),
        }
        click.echo(json.dumps(document))
    else:
        shows_only_ops = bool(op_names) or (len(specs) == 1 and not os.path.exists(paths[0]))
        for declared in () if shows_only_ops else dialects:
            _print_dialect(declared)
        for spec in specs:
            _print_op(spec)
    return exit_on_errors(loader)


def format_signature(spec: OpSpec) -> str:
    """Return a one-line signature, such as "(x, bias?; limit?) -> y"."""

    def format_ports(ports: Sequence[Port]) -> str:
        return ", ".join(port.name + _PORT_SUFFIXES[port.kind] for port in ports)

    attrs = ", ".join(attr.name + "?" * (not attr.required) for attr in spec.attrs)
    parameters = "; ".join(filter(None, [format_ports(spec.inputs), attrs]))
    return f"({parameters}) -> {format_ports(spec.outputs) or '()'}"


def _print_programs(
    modules: Mapping[str, "Module"], draw: _DrawingFormat | None, simplify: bool, as_json: bool
) -> None:
    for module in modules.values() if simplify else ():
        opreg.ir.simplify(module)
    if as_json:
        click.echo(json.dumps({"programs": [make_program_json(*item) for item in modules.items()]}))
        return
    for module in modules.values():
        print_text((opreg.ir.draw(module, draw) if draw else str(module)).rstrip("\n"))


def _print_section_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print_table(header, rows)
        print_text()


def _print_dialect(dialect: DialectSpec) -> None:
    print_text(f"dialect {dialect.name}", bold=True)
    lines = [dialect.doc, *(f"depends on {dependency.name}" for dependency in dialect.depends)]
    lines += ["materializes constants"] * bool(dialect.materializer)
    print_text("\n".join(filter(None, lines)) + "\n")
    rows = [
        [declaration.name, *_describe_declaration(declaration), declaration.doc.partition("\n")[0]]
        for declaration in dialect.declarations
    ]
    _print_section_table(["name", "role", "members", "text", "doc"], rows)


def _describe_declaration(declaration: InterfaceSpec | EnumSpec | ParametricSpec) -> list[str]:
    """Return the cells of the columns role, members and text."""
    if isinstance(declaration, InterfaceSpec):
        methods = [
            f"{method.name}({', '.join(map(': '.join, method.arguments))}) -> {method.returns}"
            for method in declaration.methods
        ]
        return ["interface", "; ".join(methods), ""]
    text = f"{declaration.mnemonic} {declaration.format}"
    if isinstance(declaration, EnumSpec):
        cases = ", ".join(f"{case.spelling} = {case.value}" for case in declaration.cases)
        return ["flags" if declaration.flags else "enum", cases, text]
    parameters = [f"{parameter.name}: {parameter.type}" for parameter in declaration.parameters]
    return [declaration.role, ", ".join(parameters), text]


def _print_op(spec: OpSpec) -> None:
    print_text(f"{spec.qualified_name}{format_signature(spec)}", bold=True)
    print_text(f"{spec.location}\n" + f"\n{spec.doc}\n" * bool(spec.doc))
    _print_parameters(spec)
    if lines := list(_iter_property_lines(spec)):
        print_text("\n".join(lines) + "\n")
    _print_dtype_rows(spec)


def _print_parameters(spec: OpSpec) -> None:
    refs = {spec.outputs[index].name for index in spec.refs}

    def make_port_row(role: str, port: Port) -> list[str]:
        notes = ", ".join(describe_port(port, port.name in refs))
        return [port.name, role, port_type_text(port), notes, port.doc]

    rows = [make_port_row("input", port) for port in spec.inputs]
    rows += [
        [attr.name, "attr", attr.type, ", ".join(describe_attr(attr)), attr.doc]
        for attr in spec.attrs
    ]
    rows += [
        [region.name, "subgraph", "", ", ".join(describe_region(region)), region.doc]
        for region in spec.regions
    ]
    rows += [make_port_row("output", port) for port in spec.outputs]
    _print_section_table(["name", "role", "type", "notes", "doc"], rows)


def _iter_property_lines(spec: OpSpec) -> Iterator[str]:
    yield from (f"{variable.name} is {format_type_variable(variable)}" for variable in spec.types)
    yield from (f"{name} = {rule}" for name, rule in spec.let)
    yield from (f"requires {requirement.rule}" for requirement in spec.require)
    for target in spec.targets:
        limits = [f"{name} is {format_dtypes(dtypes)}" for name, dtypes in target.types]
        limits += [f"requires {requirement.rule}" for requirement in target.require]
        yield f"on {target.name}: {'; '.join(limits)}" if limits else f"on {target.name}"
    fields = [key.field for key in OP_KEYS if key.type is NAMES or isinstance(key.type, NameSet)]
    lists = {field: getattr(spec, field) for field in (*fields, "parents", "interfaces") if field}
    lists["aliases"] = [f"{name} in {ecosystem}" for ecosystem, name in spec.aliases]
    yield from (f"{key}: {', '.join(items)}" for key, items in lists.items() if items)
    keys = ("effect", "verify", "infer", "reference", "reference_arrays", "backward")
    values = {key: getattr(spec, key) for key in keys}
    values |= {f"kernel for {name}": kernel for name, kernel in spec.kernels.items()}
    for key, value in values.items():
        if value:
            yield f"{key}: {getattr(value, '__name__', value)}"


def _print_dtype_rows(spec: OpSpec) -> None:
    tables = [("", spec.rows), *((target.name, target.rows) for target in spec.targets)]
    ports = list(dict.fromkeys(port.name for port in spec.inputs + spec.outputs))
    lines = []
    for target_name, rows in tables:
        for row in rows:
            cells = {cell.port: str(cell) for cell in row}
            lines.append([target_name, *(cells.get(port, "") for port in ports)])
    _print_section_table(["target", *ports], lines)
