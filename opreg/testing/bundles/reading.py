"""Reads a bundle, and compares the outputs that a device has added with the goldens."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from opreg.model.formats import ND
from opreg.numerics.formatted import Formatted, to_format
from opreg.numerics.packing import unpack
from opreg.numerics.storage import NDArray
from opreg.support.errors import CallError, OpregError
from opreg.testing.bundles.criteria import decode_criteria
from opreg.testing.bundles.manifest import (
    CHECKSUM_FILE,
    MANIFEST_FILE,
    UNSUPPORTED_FILE,
    VERSION,
    CaseEntry,
    Manifest,
    OutputEntry,
    TensorEntry,
    get_case_directory,
)
from opreg.testing.comparison import Comparator, Profile
from opreg.testing.golden import ExpectedOutput
from opreg.testing.report import Outcome, Report, reject_empty_passes


class _BundleReader:
    """Reads the files that opreg wrote to a bundle, and verifies the checksum of each."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        lines = self._read_unverified(CHECKSUM_FILE).decode("utf-8-sig", "replace").splitlines()
        self._checksums = {line[64:].strip(): line[:64] for line in lines}

    def _read_unverified(self, name: str) -> bytes:
        try:
            return (self.directory / name).read_bytes()
        except OSError as error:
            raise self._make_damage_error(name, error.strerror) from None

    def _make_damage_error(self, name: str, cause: object) -> OpregError:
        return OpregError(f"{self.directory / name}: the bundle is damaged: {cause}")

    def read_file(self, name: str) -> bytes:
        content = self._read_unverified(name)
        if name == MANIFEST_FILE:  # A transfer may have converted the line endings.
            content = content.replace(b"\r\n", b"\n")
        if hashlib.sha256(content).hexdigest() != self._checksums.get(name):
            raise self._make_damage_error(name, f"it does not match {CHECKSUM_FILE}")
        return content

    def read_manifest(self) -> Manifest:
        try:
            data = json.loads(self.read_file(MANIFEST_FILE))
            if isinstance(data, dict) and (version := data.get("version")) not in (1, VERSION):
                raise ValueError(f"its version is {version}, and this opreg reads 1 to {VERSION}")
            return Manifest.model_validate(data)
        except ValueError as error:
            raise OpregError(f"{self.directory / MANIFEST_FILE}: {error}") from None

    def read_expected(self, version: int, output: OutputEntry) -> ExpectedOutput:
        content, golden = self.read_file(output.criteria), self.read_file(output.golden)
        try:
            return decode_criteria(version, output, content, _decode_tensor(output, golden))
        except (CallError, KeyError, ValueError) as error:
            raise self._make_damage_error(output.criteria, error) from None


def _decode_tensor(entry: TensorEntry, content: bytes) -> NDArray:
    """Return the elements of a raw file in logical order."""
    storage = unpack(content, entry.dtype, entry.storage_shape)
    if entry.format == ND:
        return storage
    array: NDArray = to_format(Formatted(storage, entry.format, entry.shape), ND)
    return array


def read_manifest(directory: str) -> Manifest:
    return _BundleReader(Path(directory)).read_manifest()


def compare_bundle(
    folder: str | os.PathLike[str],
    *,
    profile: Profile = "default",
    outputs: Mapping[str, Profile] | None = None,
) -> Report:
    """Compare the output files that a device has added to a bundle with the goldens.

    Args:
        folder: The directory of the bundle. The op's definition is not needed.
        profile: The name of a tolerance profile, or a Tolerance.
        outputs: Other profiles for some outputs, by name.

    Returns:
        The outcome of each case. A case without output files is a gap, so the report is not `ok`.

    Raises:
        CallError: A profile or an output name is unknown.
        OpregError: A file of the bundle is missing or does not match its checksum.
    """
    reader = _BundleReader(Path(folder))
    manifest = reader.read_manifest()
    for case in manifest.cases:
        for entry in case.inputs:
            reader.read_file(entry.file)
    names = {entry.name.partition("[")[0] for case in manifest.cases for entry in case.outputs}
    comparator = Comparator(profile, outputs or {}, sorted(names))
    outcomes = [
        _compare_case(reader, manifest.version, case, comparator) for case in manifest.cases
    ]
    outcomes += [Outcome.make_gap(gap.title, gap.message) for gap in manifest.gaps]
    return Report(manifest.op, os.fspath(folder), manifest.seed, reject_empty_passes(outcomes))


def _compare_case(
    reader: _BundleReader, version: int, case: CaseEntry, comparator: Comparator
) -> Outcome:
    outcome = Outcome("passed", case.number, case.row, case.scenario, case.call)
    criteria = [reader.read_expected(version, entry) for entry in case.outputs]
    paths = [reader.directory / entry.file for entry in case.outputs]
    if not any(path.exists() for path in paths):
        if (reader.directory / get_case_directory(case.number) / UNSUPPORTED_FILE).exists():
            return outcome._replace(status="skipped", message="the device does not support it")
        # A case whose dynamic outputs are all empty has no output files, so it is no gap.
        return outcome._replace(
            status="skipped", message="no output was written", is_gap=bool(paths)
        )
    max_ratio = 0.0
    for entry, expected, path in zip(case.outputs, criteria, paths, strict=True):
        try:
            actual = _decode_tensor(entry, path.read_bytes())
        except (CallError, OSError) as error:
            message = f"{path}: {getattr(error, 'strerror', error)}"
            return outcome._replace(status="failed", message=message, check="written")
        ratio, failure = comparator.compare_output(expected, actual)
        if failure:
            message = f"{path}: {failure}"
            return outcome._replace(status="failed", message=message, check="numbers", ratio=ratio)
        max_ratio = max(max_ratio, ratio)
    return outcome._replace(ratio=max_ratio)
