"""Imports of the Python modules that lie beside definition files.

Note [private modules]
The modules of one directory are imported as members of a synthetic package, so that they shadow no
installed module and two directories can each have a `kernels.py`. Users cannot reload these by
name, so the source of each is recorded, and `unload_modified_modules` unloads a directory's modules
together once any has changed. They are always compiled from source, because a .pyc file is still
considered valid after an edit within the same second that keeps the file size.

A public module, which `sys.path` provides, belongs to the user and is never reloaded here. It is
only tracked, to unload its private importers after a reload and to warn about a missing reload.
"""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import machinery
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import CodeType, ModuleType
from typing import NamedTuple

PRIVATE_PREFIX = "_opreg_folder_"


class _PublicModule(NamedTuple):
    """The state of a public module when a definition first used it."""

    module_spec: ModuleSpec | None
    """Every import and reload creates a new one."""
    file: str
    file_version: tuple[int, int] | None


class _DirectoryState:
    """What has been imported for the definitions in one directory."""

    def __init__(self) -> None:
        self.sources: dict[str, bytes] = {}
        """The source that each private module was compiled from, by file."""
        self.public_modules: dict[str, _PublicModule] = {}
        self.definition_files: set[str] = set()


_directories: dict[str, _DirectoryState] = {}
_private_roots: dict[str, str] = {}
"""The directory of each top-level module or package that is private, by name."""


class _RecordingLoader(machinery.SourceFileLoader):
    """Compiles a private module from source, and records that source."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        _get_state(_private_roots[fullname.partition(".")[0]]).sources[self.path] = source
        return compile(source, self.path, "exec", dont_inherit=True)


class _PrivateModuleFinder:
    """The first entry of `sys.meta_path`. It finds the submodules of private packages."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not path or name.partition(".")[0] not in _private_roots:
            return None
        return next(filter(None, (find_module_spec(name, directory) for directory in path)), None)


class _SiblingFinder:
    """The last entry of `sys.meta_path` while a script runs. It finds the script's siblings."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        module_spec = None if path else find_module_spec(name, self._directory)
        if module_spec is not None:
            _private_roots[name] = self._directory
        return module_spec


def find_module_spec(name: str, directory: str) -> ModuleSpec | None:
    """Find the last component of the module `name` in `directory`, bypassing all import caches."""
    finder = machinery.FileFinder(
        directory,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_RecordingLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    return finder.find_spec(name)


def import_private_module(name: str, directory: str, definition_file: str) -> ModuleType:
    """Import the module `name` of `directory`, on behalf of `definition_file`."""
    qualified_name = f"{create_private_package(directory)}.{name}"
    is_imported = qualified_name in sys.modules
    module = importlib.import_module(qualified_name)
    _get_state(directory).definition_files.add(definition_file)
    if not is_imported:
        _track_public_siblings(directory)
    return module


def import_public_module(name: str, definition_file: str) -> ModuleType:
    """Import the module `name` from `sys.path`, on behalf of `definition_file`."""
    module = importlib.import_module(name)
    state = _get_state(os.path.dirname(definition_file))
    state.definition_files.add(definition_file)
    _track_public_module(state, name, module)
    return module


def execute_script(path: str, source: bytes) -> None:
    """Execute `source` as the private module of the file `path`, even if it was imported before.

    The file's siblings are importable by their plain names meanwhile, as those of a script are.
    """
    file = os.path.abspath(path)
    directory, file_name = os.path.split(file)
    for name, owner in list(_private_roots.items()):
        if owner != directory and find_module_spec(name, directory):
            _unload_root(name)  # Another directory's sibling would shadow this one's.
    name = f"{create_private_package(directory)}.{os.path.splitext(file_name)[0]}"
    module = module_from_spec(ModuleSpec(name, _RecordingLoader(name, file), origin=file))
    module.__file__ = file
    sys.modules[name] = module
    state = _get_state(directory)
    state.sources[file] = source
    state.definition_files.add(file)
    finder = _SiblingFinder(directory)
    sys.meta_path.append(finder)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        sys.modules.pop(name, None)
        raise
    finally:
        sys.meta_path.remove(finder)
    _track_public_siblings(directory)


def unload_modified_modules() -> None:
    """Unload the private modules of each directory with an edited source or a reloaded import."""
    for directory, state in list(_directories.items()):
        reloaded_names = [
            name
            for name, record in state.public_modules.items()
            if getattr(sys.modules.get(name), "__spec__", None) is not record.module_spec
        ]
        if not reloaded_names and all(map(_is_source_current, list(state.sources.items()))):
            continue
        for name in reloaded_names:
            del state.public_modules[name]
        state.sources.clear()
        for name, owner in list(_private_roots.items()):
            if owner == directory:
                _unload_root(name)


def find_outdated_public_modules(path: str) -> Iterator[tuple[str, str]]:
    """Yield a file and a message for each edited public module that definitions in `path` use."""
    for state in list(_directories.values()):
        if not state.public_modules:
            continue
        prefix = os.path.join(os.path.abspath(path), "")
        if not any(os.path.join(file, "").startswith(prefix) for file in state.definition_files):
            continue
        for name, record in state.public_modules.items():
            if _get_file_version(record.file) not in (record.file_version, None):
                message = f"module {name!r} was edited after its import; call importlib.reload"
                yield record.file, message


def _get_state(directory: str) -> _DirectoryState:
    return _directories.setdefault(directory, _DirectoryState())


def create_private_package(directory: str) -> str:
    """Return the name of the private package of `directory`, and create it if necessary."""
    name = PRIVATE_PREFIX + os.fsencode(directory).hex()
    _private_roots[name] = directory
    if _PrivateModuleFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PrivateModuleFinder)
    if name not in sys.modules:
        package = module_from_spec(ModuleSpec(name, None, is_package=True))
        package.__path__ = [directory]
        sys.modules.setdefault(name, package)
    return name


def _unload_root(root: str) -> None:
    _private_roots.pop(root, None)
    for name in list(sys.modules):
        if name.partition(".")[0] == root:
            sys.modules.pop(name, None)


def _track_public_siblings(directory: str) -> None:
    """Track the imported public modules that `directory` provides as an entry of `sys.path`."""
    for name, module in list(sys.modules.items()):
        # Other attribute access would trigger lazily loaded modules.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not isinstance(file, str) or not file.startswith(directory):
            continue
        stem = os.path.join(directory, *name.split("."))
        is_sibling = file in (f"{stem}.py", os.path.join(stem, "__init__.py"))
        if is_sibling and name.partition(".")[0] not in _private_roots:
            _track_public_module(_get_state(directory), name, module)


def _track_public_module(state: _DirectoryState, name: str, module: ModuleType) -> None:
    if name not in state.public_modules and (file := getattr(module, "__file__", None)):
        state.public_modules[name] = _PublicModule(module.__spec__, file, _get_file_version(file))


def _get_file_version(file: str) -> tuple[int, int] | None:
    """Return the modification time and size of `file`, or None if it no longer exists."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _is_source_current(file_and_source: tuple[str, bytes]) -> bool:
    file, source = file_and_source
    try:
        with open(file, "rb") as stream:
            return stream.read() == source
    except OSError:
        return False
