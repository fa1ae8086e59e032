"""The wrappers through which new threads inherit the backend selection."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from opreg.runtime import threads


def test_concurrent_first_calls_wrap_thread_start_once(monkeypatch):
    calls = []

    def wrap_slowly():
        calls.append(threading.get_ident())
        time.sleep(0.05)

    monkeypatch.setattr(threads, "_wrap_thread_start", wrap_slowly)
    monkeypatch.setattr(threads, "_wrap_executor_submit", lambda: None)
    monkeypatch.setattr(threads, "_install_wrappers", cache(threads._install_wrappers.__wrapped__))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: threads.install_scope_propagation(), range(4)))
    assert len(calls) == 1
