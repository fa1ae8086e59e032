"""`opreg schema`."""

import json

import click

from opreg.define.schema import build_json_schema
from opreg_codegen.cli.terminal import print_text


@click.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of YAML definitions, for editors.

    \b
    opreg schema > opreg.schema.json
    """
    print_text(json.dumps(build_json_schema(), indent=2))
