"""The locations of files in a CANN tree and in its op directories."""

import glob
import os
from collections.abc import Collection, Iterator

from opreg.define.discovery import Omission

_DEFINITION_DIRECTORIES = frozenset({"op_host", "op_graph", "op_kernel_aicpu", "op_proto"})
_TREE_MARKERS = frozenset({"version.cmake", "version.info", "classify_rule.yaml"})
_OP_OMISSIONS = (
    *(Omission(name, has_stubs=True) for name in ("tests", "examples")),
    *map(Omission, ("op_kernel", "op_api", "docs", "op_host/op_api", "op_host/config")),
)
_TREE_OMISSIONS = tuple(
    Omission(name, has_stubs=True) for name in ("tests", "scripts/opgen", "common/stub")
)
_TABLE_PATTERNS = ("tests/st/**/*.csv", "tests/ttk/**/ttk_*.csv", "tests/assets/*.csv")
_GOLDEN_PATTERNS = ("tests/assets/*.py", "tests/golden/*.py")


def list_omissions(entry_names: Collection[str]) -> tuple[Omission, ...]:
    """Return what a search omits below a directory that has these entries."""
    if not _DEFINITION_DIRECTORIES.isdisjoint(entry_names):
        return _OP_OMISSIONS
    is_tree = "CMakeLists.txt" in entry_names and not _TREE_MARKERS.isdisjoint(entry_names)
    return _TREE_OMISSIONS if is_tree else ()


def find_op_directory(file: str) -> str | None:
    """Return the op directory of a definition file, as a prefix of its path, or None."""
    directory = os.path.dirname(file)
    for _ in range(2):  # An OpDef may be in a chip's subdirectory, such as op_host/arch35.
        directory, name = os.path.split(directory)
        if name in _DEFINITION_DIRECTORIES:
            return directory or os.curdir
    return None


def _iter_matches(op_directory: str, patterns: Collection[str]) -> Iterator[str]:
    for pattern in patterns:
        for path in sorted(glob.glob(pattern, root_dir=op_directory, recursive=True)):
            if os.path.isfile(full_path := os.path.join(op_directory, path)):
                yield os.path.normpath(full_path)


def list_csv_files(op_directory: str) -> list[str]:
    """Return the files that may be case tables."""
    return list(_iter_matches(op_directory, _TABLE_PATTERNS))


def list_python_files(op_directory: str) -> list[str]:
    """Return the files that may register a golden or an input hook."""
    return list(_iter_matches(op_directory, _GOLDEN_PATTERNS))


def list_binary_configs(op_directory: str) -> list[str]:
    """Return the lists of precompiled kernels. The parent directory of each is named for a chip."""
    return list(_iter_matches(op_directory, ["op_host/config/*/*_binary.json"]))
