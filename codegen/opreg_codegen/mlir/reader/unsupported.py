"""Collects the features of a record that opreg cannot represent, for one warning."""

from opreg.support.errors import Location, Problem
from opreg.support.messages import join_words
from opreg_codegen.mlir.reader.records import Record

_CPP_BODY_FIELDS = {
    "verifier": ("hasVerifier", "hasRegionVerifier", "genVerifyDecl", "verify"),
    "attribute verifier": (
        "hasOperationAttrVerify",
        "hasRegionArgAttrVerify",
        "hasRegionResultAttrVerify",
    ),
    "folder": ("hasFolder",),
    "canonicalizer": ("hasCanonicalizer", "hasCanonicalizeMethod"),
    "constant materializer": ("hasConstantMaterializer",),
    "parser and printer": ("hasCustomAssemblyFormat",),
    "builders": ("builders",),
    "extra members": (
        "extraClassDeclaration",
        "extraClassDefinition",
        "extraSharedClassDeclaration",
        "extraTraitClassDeclaration",
    ),
}


class UnsupportedFeatures:
    """The unsupported features of one record, in order and without duplicates."""

    def __init__(self) -> None:
        self._items: dict[str, dict[str, None]] = {}

    def add_feature(self, description: str) -> None:
        """Add one feature. `description` is a noun phrase or a "that" clause."""
        self._items[description] = {}

    def add_names(self, heading: str, *names: str) -> None:
        """List `names` under `heading`, in which "(s)" becomes a singular or plural ending."""
        for name in names:
            self._items.setdefault(heading, {})[name] = None

    def add_cpp_bodies(self, record: Record) -> None:
        """List the C++ code of `record`. A generated record only declares such code."""
        if record.is_generated:
            return
        for name, fields in _CPP_BODY_FIELDS.items():
            if any(map(record.get_text, fields)):
                self.add_names("the C++", name)

    def make_warnings(self, location: Location, name: str) -> list[Problem]:
        """Return one warning that lists all the features, or [] if there are none."""
        parts = [
            f"{description.replace('(s)', 's' * (len(names) > 1))} {join_words(names, 'and')}"
            if names
            else description
            for description, names in self._items.items()
        ]
        message = f"not carried over: {'; '.join(parts)}"
        return [Problem(location, message, name, warning=True)] if parts else []
