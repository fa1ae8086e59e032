"""Cases as raw files, for a device on another machine, and the comparison of its outputs."""

from opreg.testing.bundles.reading import compare_bundle, read_manifest
from opreg.testing.bundles.writing import write_bundle

__all__ = ["compare_bundle", "read_manifest", "write_bundle"]
