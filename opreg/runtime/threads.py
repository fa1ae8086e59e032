"""Propagates the backend selection to threads that user code starts.

A new thread has an empty context on Python 3.12, and by default on later versions. An executor's
tasks run in the worker's context on every version. Without propagation, an op called there would
run the reference although the code around it selects a device. Python has no hook for either
event, so `Thread.start` and `ThreadPoolExecutor.submit` are wrapped.
"""

import concurrent.futures
import threading
from collections.abc import Callable
from functools import cache, partial, wraps

from opreg.graph.scope import DEFAULT_SCOPE, Scope, current_scope, enter_scope

_INSTALL_LOCK = threading.Lock()


def _run_in_scope[Result](
    scope: Scope, function: Callable[..., Result], /, *args: object, **kwargs: object
) -> Result:
    with enter_scope(scope):
        return function(*args, **kwargs)


def _wrap_thread_start() -> None:
    original_start = threading.Thread.start

    @wraps(original_start)
    def start(thread: threading.Thread) -> None:
        scope = current_scope().with_recording(None)
        if scope is not DEFAULT_SCOPE and thread.ident is None:
            original_run = thread.run

            def run() -> None:
                vars(thread).pop("run", None)  # It forms a reference cycle.
                # A scope in the thread's own context, as from `Thread(context=...)`, has priority.
                own_scope = current_scope()
                _run_in_scope(scope if own_scope is DEFAULT_SCOPE else own_scope, original_run)

            vars(thread)["run"] = run
        original_start(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]


def _wrap_executor_submit() -> None:
    executor_class = concurrent.futures.ThreadPoolExecutor
    original_submit = executor_class.submit
    # This subclass pickles its tasks for another interpreter.
    isolated_class = getattr(concurrent.futures, "InterpreterPoolExecutor", ())

    @wraps(original_submit)  # type: ignore[arg-type]
    def submit(
        executor: concurrent.futures.ThreadPoolExecutor,
        function: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> concurrent.futures.Future[object]:
        # The default scope is passed too: the worker may have been started in another one.
        if not isinstance(executor, isolated_class):
            function = partial(_run_in_scope, current_scope().with_recording(None), function)
        return original_submit(executor, function, *args, **kwargs)

    executor_class.submit = submit  # type: ignore[method-assign, assignment]


def install_scope_propagation() -> None:
    """Make new threads and submitted tasks inherit the backend selection. This is idempotent."""
    with _INSTALL_LOCK:  # `cache` alone lets concurrent first calls both run.
        _install_wrappers()


@cache
def _install_wrappers() -> None:
    _wrap_thread_start()
    _wrap_executor_submit()
