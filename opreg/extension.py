"""Everything that a reader or writer plug-in imports. docs/plugins.md has an example."""

from opreg.define.builder import build_spec
from opreg.define.dialect_builder import build_dialect
from opreg.define.discovery import Reader, TreeLayout
from opreg.define.loader import DefinitionLoader
from opreg.define.located_data import LocatedDict, LocatedList, RawDefinition
from opreg.define.output import MARK, Output, Writer, by_file
from opreg.define.source_formats import ASPECTS, Origin, Source
from opreg.model.formatting import port_type_text
from opreg.support.errors import Location, Problem

__all__ = [
    "ASPECTS",
    "MARK",
    "DefinitionLoader",
    "LocatedDict",
    "LocatedList",
    "Location",
    "Origin",
    "Output",
    "Problem",
    "RawDefinition",
    "Reader",
    "Source",
    "TreeLayout",
    "Writer",
    "build_dialect",
    "build_spec",
    "by_file",
    "port_type_text",
]
