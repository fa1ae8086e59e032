"""Host memory for conformance tests: sparse mappings, and the interception of `np.empty`."""

import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from opreg.device.arrays import AllocationHook
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.errors import UnsupportedError

# Python names this flag from 3.13 on.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_INITIALIZES = {"empty": False, "empty_like": False, "zeros": True, "zeros_like": True}
# These packages need arrays that own their memory, or recognise NumPy's functions by identity.
_EXEMPT_PACKAGES = frozenset(["cupy", "jax", "numba", "numpy", "opreg", "scipy", "torch", "triton"])

_active_hook: ContextVar[AllocationHook | None] = ContextVar("opreg_numpy_hook", default=None)


def reserve_host_array(count: int, dtype: str) -> NDArray:
    """Map `count` elements whose pages take memory only once they are written."""
    item_dtype = numpy_dtype(dtype)
    if os.name != "posix":
        raise UnsupportedError("offsets past 2^31 need the sparse mappings of a POSIX system")
    try:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        mapping = mmap.mmap(-1, count * item_dtype.itemsize, flags=flags)
    except (OSError, OverflowError) as error:
        raise UnsupportedError(f"cannot map the memory for offsets past 2^31: {error}") from None
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8).view(item_dtype)


def _read_byte_count(path: str, field: str) -> int:
    """Return a field of a file in /proc that counts KiB."""
    return int(_read_text(path).partition(f"{field}:")[2].split()[0]) * 1024


@contextmanager
def limit_host_memory(byte_count: int) -> Iterator[None]:
    """On Linux, make allocations fail once this process has grown by `byte_count`."""
    import resource  # Windows has no such module.

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _read_byte_count("/proc/self/status", "VmData") + byte_count
    if limits[0] == resource.RLIM_INFINITY or limit < limits[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def get_free_host_bytes() -> int:
    """Return the memory that Linux can provide within the container's limit, or 0 elsewhere."""
    try:
        free_bytes = _read_byte_count("/proc/meminfo", "MemAvailable")
    except (OSError, IndexError):
        return 0
    with suppress(OSError, ValueError):  # The limit is "max" if there is none.
        limit, used = (
            int(_read_text(f"/sys/fs/cgroup/{name}")) for name in ("memory.max", "memory.current")
        )
        return min(free_bytes, limit - used)
    return free_bytes


class _NumpyPatch:
    """Routes lookups of NumPy's allocators through the module's `__getattr__`.

    Unlike an assignment to `np.empty`, this gives a wrapper only to the functions of a kernel
    under test. Other threads, `_EXEMPT_PACKAGES` and import statements get the original.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._originals: dict[str, Any] = {}

    def acquire(self) -> None:
        with self._lock:
            self._user_count += 1
            if self._user_count == 1:
                namespace = vars(np)
                self._originals = {name: namespace[name] for name in [*_INITIALIZES, "__getattr__"]}
                namespace["__getattr__"] = self._get_attribute
                for name in _INITIALIZES:
                    del namespace[name]

    def release(self) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                vars(np).update(self._originals)

    def _get_attribute(self, name: str) -> object:
        if name not in _INITIALIZES:
            return self._originals["__getattr__"](name)
        caller = sys._getframe(1)  # noqa: SLF001
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        is_exempt = package in _EXEMPT_PACKAGES or caller.f_code.co_name == "<module>"
        if is_exempt or _active_hook.get() is None:
            return self._originals[name]
        return partial(_allocate_array, self._originals[name], _INITIALIZES[name])


def _allocate_array(
    allocate: Callable[..., object], initializes: bool, /, *arguments: object, **keywords: object
) -> object:
    array, hook = allocate(*arguments, **keywords), _active_hook.get()
    return hook(array, initializes) if hook and type(array) is np.ndarray else array


_PATCH = _NumpyPatch()


@contextmanager
def intercept_numpy(hook: AllocationHook) -> Iterator[None]:
    """Pass what this thread's functions get from `np.empty` and its kin through `hook`."""
    token = _active_hook.set(hook)
    _PATCH.acquire()
    try:
        yield
    finally:
        _PATCH.release()
        _active_hook.reset(token)


def _read_text(path: str) -> str:
    with open(path, encoding="latin-1") as file:  # Importing pathlib would slow down start-up.
        return file.read()
