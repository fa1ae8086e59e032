"""Runs goldens on their ops' table rows, in a worker process with an empty working directory."""

import multiprocessing
import os
import sys
import tempfile
import warnings
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Literal, NamedTuple, Self

import numpy as np

import opreg
from opreg.model.spec import OpSpec
from opreg.runtime.operator import Operator
from opreg.support.errors import Location
from opreg.testing import own_workloads
from opreg.workloads.own_files import bind_on_any_target, read_own_workloads

type Verdict = Literal["ran", "failed", "missing module", "no valid row", "too large"]


class RunLimits(NamedTuple):
    """Which rows of an op run: the smallest valid ones that have elements."""

    max_elements: int = 2**20
    row_count: int = 3


class GoldenResult(NamedTuple):
    """The outcome for one op, with the first error and its row."""

    verdict: Verdict
    message: str = ""
    location: Location | None = None


class GoldenRunner:
    """Reuses one worker, and replaces it after a golden crashes or exceeds the timeout."""

    def __init__(self, limits: RunLimits, timeout_seconds: float = 60) -> None:
        self.timeout_seconds, self._limits = timeout_seconds, limits
        self._scratch = tempfile.TemporaryDirectory(prefix="opreg-", ignore_cleanup_errors=True)
        self._worker: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_worker()
        self._scratch.cleanup()

    def run_golden(self, spec: OpSpec) -> GoldenResult:
        """Run the golden of `spec`, whose location must be absolute."""
        _, pipe = self._worker = self._worker or self._start_worker()
        try:
            pipe.send(spec)
            if pipe.poll(self.timeout_seconds):
                result: GoldenResult = pipe.recv()
                return result
            message = f"the golden did not return within {self.timeout_seconds:g} s"
        except (EOFError, OSError):
            message = "the golden crashed its process"
        self._stop_worker()
        return GoldenResult("failed", message)

    def _start_worker(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        pipe, worker_pipe = context.Pipe()
        arguments = (worker_pipe, self._scratch.name, self._limits)
        process = context.Process(target=_serve_requests, args=arguments, daemon=True)
        process.start()
        worker_pipe.close()
        return process, pipe

    def _stop_worker(self) -> None:
        if self._worker is not None:
            (process, pipe), self._worker = self._worker, None
            process.kill()
            process.join()
            pipe.close()


def _serve_requests(pipe: Connection, working_directory: str, limits: RunLimits) -> None:
    sys.path[:] = map(os.path.abspath, sys.path)
    os.chdir(working_directory)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Goldens print, and stdout may be JSON.
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore")
    while True:
        spec = pipe.recv()
        try:
            pipe.send(_run_rows(Operator(spec), limits))
        except opreg.DefinitionError as error:
            pipe.send(GoldenResult("no valid row", str(error)))


def _run_rows(operator: Operator[object], limits: RunLimits) -> GoldenResult:
    rows = read_own_workloads(operator.spec)
    bindings = filter(None, (bind_on_any_target(operator, row) for row in rows))
    valid = sorted(bindings, key=lambda pair: own_workloads.count_elements(pair[1]))
    if not valid:
        invalid = own_workloads.bind_own_workloads(operator, None, rows[:1]).invalid
        return GoldenResult("no valid row", str(invalid[0].error) if invalid else "")
    small = [p for p in valid if 0 < own_workloads.count_elements(p[1]) <= limits.max_elements]
    for target, row in small[: limits.row_count]:
        try:
            with opreg.backend("numpy", target=target), np.errstate(all="ignore"):
                call = own_workloads.generate_call(operator, row, target, np.random.default_rng(0))
                operator.call(*call.inputs, **call.attrs)
        except opreg.OpregError as error:
            is_missing = isinstance(error.__cause__, ModuleNotFoundError)
            reason = str(error).removeprefix(f"{operator.get_checker(target).title}: ")
            message = f"row {row.workload.name}: {reason}"
            verdict: Verdict = "missing module" if is_missing else "failed"
            return GoldenResult(verdict, message, row.workload.location)
    return GoldenResult("ran" if small else "too large")
