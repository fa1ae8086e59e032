"""Writes the cases of an op as a bundle."""

import hashlib
import math
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from opreg.define.json_values import to_json_value
from opreg.device.tensors import get_named_tensors, get_tensor_type
from opreg.model.workload import Workload
from opreg.numerics.cast import cast
from opreg.numerics.formatted import get_storage, to_format
from opreg.numerics.packing import pack
from opreg.runtime.operator import Op, Operator
from opreg.support.arguments import flatten_arguments
from opreg.support.errors import CallError, OpregError
from opreg.support.messages import format_unknown_name
from opreg.support.termination import unwind_on_sigterm
from opreg.testing.bundles.criteria import encode_criteria
from opreg.testing.bundles.manifest import (
    CHECKSUM_FILE,
    MANIFEST_FILE,
    VERSION,
    CaseEntry,
    GapEntry,
    Manifest,
    OutputEntry,
    TensorEntry,
    get_case_directory,
)
from opreg.testing.bundles.ttk import write_ttk_cases
from opreg.testing.cases.records import Case, HostTensor, MissingCase
from opreg.testing.cases.scenarios import Level
from opreg.testing.context import check_is_op, get_skip_reason, make_generator
from opreg.testing.error_model import MAX_MEAN_RATIO, store_error_model
from opreg.testing.options import ConformOptions
from opreg.testing.report import Outcome

_MAX_SMALL_CASE_ELEMENTS = 2**15


class BundleSummary(NamedTuple):
    case_count: int
    gaps: list[Outcome]


class _BundleWriter:
    """Writes files as they are produced, so that only one case is in memory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._checksum_lines: list[str] = []

    def write_file(self, name: str, content: bytes) -> None:
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._checksum_lines.append(f"{hashlib.sha256(content).hexdigest()}  {name}\n")

    def write_checksums(self) -> None:
        self.write_file(CHECKSUM_FILE, "".join(self._checksum_lines).encode())


def write_bundle(
    op: Op[..., Any],
    folder: str | os.PathLike[str],
    *,
    seed: int = 0,
    target: str | None = None,
    level: Level = "standard",
    dims: Mapping[str, Sequence[int]] | None = None,
    workloads: Sequence[Workload] = (),
    exclude: Collection[str] = (),
    format: Literal["opreg", "ttk"] = "opreg",
) -> int:
    """Write an op's valid cases as raw files, for a device on another machine.

    Args:
        op: An op function.
        folder: The directory of the bundle. It must be empty or not exist.
        seed: The seed of the cases.
        target: Generate only cases that this chip supports.
        level: As for `conform`.
        dims: Sizes to cover besides the generated ones, by dim name.
        workloads: Calls to cover besides the generated ones.
        exclude: The names of scenarios to omit.
        format: "ttk" writes a case table and offline data for ops-test-kit instead.

    Returns:
        The number of cases. Strided and string cases are omitted, as raw files cannot hold them.

    Raises:
        CallError: The op is a collective, or no case can be generated for it.
        OpregError: `folder` exists and is not an empty directory.
    """
    check_is_op("write_bundle", op)
    collections: dict[str, Any] = {"dims": dims, "workloads": workloads, "exclude": exclude}
    options = ConformOptions(seed=seed, target=target, level=level, **collections)
    return create_bundle(op.operator, Path(folder), options, format).case_count


def create_bundle(
    operator: Operator[Any], directory: Path, options: ConformOptions, format: str
) -> BundleSummary:
    """Write a bundle as `write_bundle` does, and also return its gaps."""
    spec = operator.spec
    if format not in _WRITERS:
        raise CallError(format_unknown_name("bundle format", format, _WRITERS))
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise OpregError(f"{directory}: it exists, and is not replaced")
    if spec.effect == "collective":
        raise CallError(f"{spec.name}: a bundle is for one device, and this is a collective")
    if reason := get_skip_reason(operator, options.target):
        raise CallError(f"{spec.name}: {reason}")
    with _create_directory(directory) as staging:
        return _WRITERS[format](operator, options, staging)


def _iter_storable_cases(
    operator: Operator[Any], options: ConformOptions, gaps: list[Outcome]
) -> Iterator[Case]:
    """Yield each case that raw files can hold, and append what no case reached to `gaps`."""
    generator = make_generator(operator, options)
    is_empty, size_classes = True, set[tuple[str, int]]()
    for number in range(generator.case_count):
        if generator.get_scenario(number).is_strided:
            continue
        if isinstance(case := generator.resolve_case(number), MissingCase):
            if case.is_gap:
                gaps.append(Outcome.make_gap(case.scenario.name, case.message, number, case.row))
        elif _is_storable(case):
            is_optional = not generator.coverage_targets[number].is_required
            if is_optional and options.level != "exhaustive" and _is_redundant(case, size_classes):
                continue
            is_empty = False
            yield case
    if is_empty:
        raise CallError(f"{operator.spec.name}: no valid call was found that raw files can hold")


def _is_redundant(case: Case, size_classes: set[tuple[str, int]]) -> bool:
    """Return whether `case` is large, and earlier ones had each dim in the same power of two."""
    tensors = [*flatten_arguments(case.call.inputs), *(output.golden for output in case.expected)]
    if sum(math.prod(tensor.shape) for tensor in tensors) <= _MAX_SMALL_CASE_ELEMENTS:
        return False
    classes = {(label, size.bit_length()) for label, size in case.sizes.items() if size >= 64}
    is_redundant = classes <= size_classes
    size_classes |= classes
    return is_redundant


def _write_native_bundle(
    operator: Operator[Any], options: ConformOptions, directory: Path
) -> BundleSummary:
    writer, gaps = _BundleWriter(directory), list[Outcome]()
    cases = _iter_storable_cases(operator, options, gaps)
    entries = [_write_case(operator, case, writer) for case in cases]
    manifest = Manifest(
        version=VERSION,
        op=operator.spec.qualified_name,
        target=options.target,
        seed=options.seed,
        cases=entries,
        gaps=[GapEntry(title=gap.title, message=gap.message) for gap in gaps],
    )
    writer.write_file(MANIFEST_FILE, manifest.model_dump_json(indent=1).encode())
    writer.write_checksums()
    return BundleSummary(len(entries), gaps)


def _write_ttk_bundle(
    operator: Operator[Any], options: ConformOptions, directory: Path
) -> BundleSummary:
    gaps = list[Outcome]()
    cases = _iter_storable_cases(operator, options, gaps)
    return BundleSummary(write_ttk_cases(operator, cases, directory), gaps)


_WRITERS = {"opreg": _write_native_bundle, "ttk": _write_ttk_bundle}


def _is_storable(case: Case) -> bool:
    dtypes = [get_tensor_type(tensor).dtype for tensor in flatten_arguments(case.call.inputs)]
    dtypes += [output.dtype for output in case.expected]
    return "string" not in dtypes


def _write_case(operator: Operator[Any], case: Case, writer: _BundleWriter) -> CaseEntry:
    """Write the files of `case`, and return its manifest entry."""
    directory = get_case_directory(case.number)
    inputs, outputs = [], []
    tensors = get_named_tensors(operator.spec.inputs, case.call.inputs)
    for index, (name, tensor) in enumerate(tensors.items()):
        file = f"{directory}/in{_make_file_stem(index, name)}.bin"
        inputs.append(_make_tensor_entry(name, file, tensor))
        writer.write_file(file, pack(tensor).tobytes())
    for index, expected in enumerate(case.expected):
        stem = _make_file_stem(index, expected.name)
        golden = to_format(cast(expected.golden, expected.dtype), expected.format)
        model = store_error_model(expected.error_model) if expected.error_model else None
        entry = OutputEntry(
            **dict(_make_tensor_entry(expected.name, f"{directory}/out{stem}.bin", golden)),
            golden=f"{directory}/golden{stem}.bin",
            criteria=f"{directory}/criteria{stem}.npz",
            mismatches=model.criteria.max_mismatches if model else 0,
            unit=expected.tie_tolerance,
            mean_ratio=MAX_MEAN_RATIO,
        )
        writer.write_file(entry.golden, pack(golden).tobytes())
        writer.write_file(entry.criteria, encode_criteria(expected, model))
        outputs.append(entry)
    return CaseEntry(
        number=case.number,
        row=case.row,
        scenario=case.scenario.name,
        call=case.call.format_arguments(operator),
        attrs={name: to_json_value(value) for name, value in case.call.attrs.items()},
        inputs=inputs,
        outputs=outputs,
    )


def _make_file_stem(index: int, name: str) -> str:
    """Prefix `index`, as two names may differ only in letter case."""
    return f"{index}_{name.replace('[', '_').rstrip(']')}"


def _make_tensor_entry(name: str, file: str, tensor: HostTensor) -> TensorEntry:
    tensor_type = get_tensor_type(tensor)
    return TensorEntry(
        name=name,
        file=file,
        dtype=str(tensor_type.dtype),
        format=str(tensor_type.format),
        shape=list(tensor.shape),
        storage_shape=list(get_storage(tensor).shape),
    )


@contextmanager
def _create_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, which becomes `directory` in one atomic step if the body ends."""
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        unwind_on_sigterm(),
        tempfile.TemporaryDirectory(dir=directory.parent, prefix=".opreg-") as staging,
    ):
        yield Path(staging, "bundle")
        Path(staging, "bundle").replace(directory)
