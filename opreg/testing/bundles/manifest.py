"""The stored format of a bundle. The field names are the keys of manifest.json."""

from typing import Annotated, Final, Literal

from pydantic import BaseModel, Field

VERSION: Final = 2
"""The version that is written. Version 1 differs only in its criteria."""
MANIFEST_FILE = "manifest.json"
CHECKSUM_FILE = "SHA256SUMS"
UNSUPPORTED_FILE = "unsupported"
"""The file that a device harness creates in the directory of a case that it declines."""

_FileName = Annotated[str, Field(pattern=r"^case\d+/\w+\.(bin|npz)$")]


class TensorEntry(BaseModel):
    name: str
    file: _FileName
    dtype: str
    format: str
    shape: list[int]
    storage_shape: list[int]


class OutputEntry(TensorEntry):
    """The device writes `file`."""

    golden: _FileName
    criteria: _FileName
    mismatches: int
    """For quantized integers, how many elements may differ from the golden."""
    unit: float
    """For indices with `ties`, the relative difference up to which two scores are tied."""
    mean_ratio: float = 0.25
    """For floats, the allowed mean of error / bound. The default is that of version 1."""


class CaseEntry(BaseModel):
    number: int
    row: str
    scenario: str
    call: str
    attrs: dict[str, object]
    inputs: list[TensorEntry]
    outputs: list[OutputEntry]


class GapEntry(BaseModel):
    """A part of the contract for which the bundle has no case."""

    title: str
    message: str


class Manifest(BaseModel):
    version: Literal[1, 2]
    op: str
    target: str | None
    seed: int
    cases: list[CaseEntry]
    gaps: list[GapEntry] = Field(default=[], exclude_if=lambda gaps: not gaps)


def get_case_directory(number: int) -> str:
    return f"case{number:04}"
