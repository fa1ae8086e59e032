"""The `opreg` command.

SIGTERM keeps its default action, because a Python handler cannot interrupt a native kernel. Code
that creates temporary files uses `unwind_on_sigterm`.
"""

import io
import os
import sys
from importlib import import_module

import click

from opreg.support.errors import OpregError
from opreg.support.messages import format_unknown_name

_COMMANDS = {
    "bundle": "bundle:write_bundles",
    "check": "check:check_definitions",
    "compare": "compare:compare_bundles",
    "conform": "conform:run_conformance",
    "diff": "diff:diff_definitions",
    "gen": "gen:generate_files",
    "list": "list_ops:list_ops",
    "run": "run:run_op",
    "schema": "schema:print_schema",
    "show": "show:show_definitions",
}
"""The module and function of each command. A run imports only the one that it needs."""


class _CommandGroup(click.Group):
    """Commands exit through click, so a SystemExit comes from user code, and is an error."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            ctx.fail(format_unknown_name("command", cmd_name, _COMMANDS))
        module, _, function = _COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), function)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except SystemExit as error:
            import traceback  # Deferred for start-up.

            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise OpregError(
                f"{frame.filename}:{frame.lineno}: {error!r} was raised before "
                f"`opreg {ctx.invoked_subcommand}` had finished"
            ) from None


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="opreg")
def cli() -> None:
    """Check, inspect, compare, generate, run and test operator definitions.

    A PATH is a YAML definition, a vendor file such as a REG_OP header or an OpDef, a Python file of
    decorated ops, a directory to search, or the name of an installed dialect or op, such as ge or
    ge.AddRmsNorm.

    The exit status is 0 if everything was checked and passed, 1 if not, and 2 for wrong usage.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A Chinese doc must print in an ASCII locale.
            stream.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="opreg")
    except OpregError as error:
        sys.exit(str(error))
    except OSError as error:
        prefix = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        sys.exit(f"{prefix}{error.strerror or error}")
    except MemoryError as error:
        sys.exit(f"out of memory: {error}")
