"""Runs cleanup code on SIGTERM without changing how the signal ends the process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Terminated(BaseException):
    """Unwinds the stack after SIGTERM."""


@contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """On SIGTERM, run the cleanup code inside the block, then let the signal end the process.

    A Python handler cannot interrupt native code, so the block must not call a kernel. This has no
    effect outside the main thread, or if the application has its own handler.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    is_terminated = False

    def handle_sigterm(number: int, frame: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        raise _Terminated

    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_terminated:
            signal.raise_signal(signal.SIGTERM)
