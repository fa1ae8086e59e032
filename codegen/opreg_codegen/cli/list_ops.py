"""`opreg list`."""

# Only op directories need it (PEP 810; Python 3.12 imports it eagerly).
__lazy_modules__ = ["opreg_codegen.ge.op_directory.coverage"]

import json

import click

from opreg.define.loader import DefinitionLoader
from opreg.device.backend import find_backend, get_backend_names
from opreg.runtime.registry import load_all_installed_ops
from opreg.support.errors import OpregError
from opreg_codegen.cli.loading import (
    add_path_options,
    complete_specs,
    exit_if,
    json_option,
    print_diagnostics,
    print_omissions,
    read_paths,
    select_operators,
)
from opreg_codegen.cli.show import format_signature
from opreg_codegen.cli.terminal import print_table, print_text
from opreg_codegen.ge.op_directory.coverage import Coverage, measure_coverage
from opreg_codegen.json_conversion import convert_op_to_json


@click.command("list")
@click.argument("paths", metavar="[PATH...]", nargs=-1)
@click.option(
    "--backends",
    "probe_backends",
    is_flag=True,
    help="Load each op's kernels, which runs their modules, and say which are available and why "
    "the others are not. Without a PATH this is always done.",
)
@json_option
@add_path_options
def list_ops(
    paths: list[str], probe_backends: bool, as_json: bool, exclude: list[str], dialect: str | None
) -> None:
    """List ops, one to a line. Without a PATH, those of the installed dialects.

    The op of a CANN op directory also shows its source of shapes, its golden and its table rows.
    """
    loader = read_paths(paths, exclude, dialect)
    load_errors: list[str] = []
    if not paths:
        probe_backends = True
        for operator in load_all_installed_ops(load_errors).values():
            loader.add_operator(operator)
    for message in load_errors:
        print_text(message, err=True)
    print_diagnostics(loader.errors)
    backends = _find_available_backends(loader) if probe_backends else [[] for _ in loader.specs]
    print_omissions(loader)
    specs = complete_specs(loader, loader.specs)
    coverages = [op and measure_coverage(op) for op in map(loader.find_completion, loader.specs)]
    entries = list(zip(specs, backends, coverages, strict=True))
    if as_json:
        ops = [
            convert_op_to_json(spec)
            | ({"backends": names} if probe_backends else {})
            | ({"coverage": coverage._asdict()} if coverage else {})
            for spec, names, coverage in entries
        ]
        click.echo(json.dumps({"ops": ops}))
    elif entries:
        rows = [
            [
                spec.qualified_name,
                format_signature(spec),
                " ".join(names),
                *_format_coverage(coverage),
                str(spec.location) if paths else "",
            ]
            for spec, names, coverage in entries
        ]
        print_table(
            ["op", "signature", "backends", "shapes", "golden", "cases", "defined at"], rows
        )
    exit_if(loader.errors or load_errors)


def _format_coverage(coverage: "Coverage | None") -> list[str]:
    if coverage is None:
        return ["", "", ""]
    return [coverage.shapes, "yes" if coverage.golden else "no", str(coverage.cases)]


def _find_available_backends(loader: DefinitionLoader) -> list[list[str]]:
    """Return, for each spec, the backends whose kernel loads, and print why the others fail."""
    operators = select_operators(loader)
    available: list[list[str]] = [[] for _ in loader.specs]
    for name in sorted(get_backend_names()):
        try:
            backend = find_backend(name)
        except OpregError as error:
            print_text(error, err=True)
            continue
        for operator, names in zip(operators, available, strict=True):
            spec = operator.spec
            try:
                if name in operator.kernels or backend.kernel(spec):
                    names.append(name)
            except Exception as error:  # An error in a plug-in must not end the listing.
                print_text(f"{spec.qualified_name} is not available on {name!r}: {error}", err=True)
    return available
