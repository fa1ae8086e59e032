import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from support import T, define_op


@pytest.fixture
def get_backend_name():
    """A function that returns the name of the backend on which its op call ran."""
    op = define_op("outputs: {y: 'int64[]'}", lambda: np.array(0))
    op.kernel("npu")(lambda: np.array(1))
    return lambda *_: ["numpy", "npu"][op()]


def run_in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_thread_inherits_the_backend_of_its_starter(get_backend_name):
    with opreg.backend("npu"):
        assert run_in_thread(get_backend_name) == "npu"
        assert run_in_thread(lambda: run_in_thread(get_backend_name)) == "npu"
    assert run_in_thread(get_backend_name) == "numpy"


def test_thread_subclass_inherits_the_backend_and_is_freed(get_backend_name):
    class Worker(threading.Thread):
        def run(self):
            self.backend_name = get_backend_name()

    worker = Worker()
    with opreg.backend("npu"):
        worker.start()
    worker.join()
    assert worker.backend_name == "npu"
    reference = weakref.ref(worker)
    del worker
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("starts_worker_outside", [False, True])
def test_task_has_the_backend_of_its_submitter(get_backend_name, starts_worker_outside):
    with ThreadPoolExecutor(1) as pool:
        if starts_worker_outside:
            assert pool.submit(get_backend_name).result() == "numpy"
        with opreg.backend("npu"):
            assert list(pool.map(get_backend_name, range(2))) == ["npu", "npu"]
        assert pool.submit(get_backend_name).result() == "numpy"


def test_asyncio_executor_has_the_backend(get_backend_name):
    async def run_in_executor():
        with opreg.backend("npu"):
            return await asyncio.get_running_loop().run_in_executor(None, get_backend_name)

    assert asyncio.run(run_in_executor()) == "npu"


def test_unrelated_thread_keeps_its_own_backend(get_backend_name):
    has_entered, results = threading.Event(), []
    thread = threading.Thread(
        target=lambda: has_entered.wait(30) and results.append(get_backend_name())
    )
    thread.start()
    with opreg.backend("npu"):
        has_entered.set()
        thread.join()
    assert results == ["numpy"]


def test_thread_does_not_add_to_its_starters_trace():
    calls = []
    op = define_op("effect: collective", lambda: calls.append(1))
    with opreg.backend("numpy"), ThreadPoolExecutor(1) as pool:
        graph = opreg.trace(lambda x: pool.submit(op).result() or x, T("float32", (1,)))
    assert (calls, list(graph.nodes)) == ([1], [])
