"""Puts files on disk such that neither a full disk nor a kill leaves half of one."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack


def save_whole(files: Mapping[str, bytes]) -> None:
    """Replace each path in one step, and none until all the new contents are on disk."""
    with ExitStack() as cleanup:
        scratches: dict[str, str] = {}
        drafts = {}
        for number, (path, content) in enumerate(files.items()):
            target = os.path.realpath(path)
            if (folder := os.path.dirname(target)) not in scratches:
                os.makedirs(folder, exist_ok=True)
                scratch = tempfile.TemporaryDirectory(dir=folder, prefix=".opreg-")
                scratches[folder] = cleanup.enter_context(scratch)
            drafts[target] = os.path.join(scratches[folder], str(number))
            try:
                _create(drafts[target], content)
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
        for target, draft in drafts.items():
            os.replace(draft, target)


def _create(path: str, content: bytes) -> None:
    """Where the system can, the file has no name until it is complete."""
    try:
        unnamed = os.open(os.path.dirname(path), os.O_WRONLY | os.O_TMPFILE, 0o666)
    except (AttributeError, OSError):
        unnamed = None
    with open(path if unnamed is None else unnamed, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        if unnamed is not None:
            # Only with a folder's descriptor does Python ask the system to follow the link.
            os.link(f"/proc/self/fd/{unnamed}", path, src_dir_fd=unnamed)
