"""Regenerate the Python code of the built-in dialects from their YAML files."""

import sys
from graphlib import TopologicalSorter
from pathlib import Path

import yaml

from opreg.define.loader import DefinitionLoader
from opreg.define.output import Output
from opreg_codegen.python_packages import write_packages
from opreg_codegen.saving import save_generated_files

OPS_DIRECTORY = Path(__file__).resolve().parents[1] / "op_defs/opreg_ops"


def generate_packages() -> Output:
    """Return the generated files without writing them. Exit if a definition has a problem."""
    dependencies = {
        path.parent.name: yaml.safe_load(path.read_bytes()).get("depends", [])
        for path in sorted(OPS_DIRECTORY.glob("*/_dialect.yaml"))
    }
    loader = DefinitionLoader()
    # Dependencies come first, so that they resolve to the YAML and not to stale generated code.
    for dialect in TopologicalSorter(dependencies).static_order():
        loader.read(str(OPS_DIRECTORY / dialect))
    if loader.problems:
        sys.exit("\n".join(map(str, loader.problems)))
    output = Output(str(OPS_DIRECTORY), dialects=loader.dialects)
    write_packages(loader.specs, output)
    return output


if __name__ == "__main__":
    files = generate_packages().files
    save_generated_files({str(OPS_DIRECTORY / name): text for name, text in files.items()})
