"""`conform`: the Python interface of conformance testing."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from opreg.comm.engines import THREADS
from opreg.model.workload import Workload
from opreg.runtime.operator import Op
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr
from opreg.testing.cases.scenarios import Level
from opreg.testing.comparison import Profile
from opreg.testing.context import check_is_op
from opreg.testing.options import ConformOptions
from opreg.testing.parallel import run_tasks
from opreg.testing.report import Report
from opreg.testing.task import ConformTask, distribute_dims


def conform(
    op: Op[..., Any],
    kernel: str | Callable[..., object],
    *,
    seed: int = 0,
    target: str | None = None,
    level: Level = "standard",
    dims: Mapping[str, Iterable[int]] | None = None,
    workloads: Iterable[Workload] | None = None,
    exclude: Iterable[str] | None = None,
    gradients: bool | None = None,
    profile: Profile = "default",
    outputs: Mapping[str, Profile] | None = None,
    arrays: str | None = None,
    device: str | None = None,
    contiguous: bool = False,
    alignment: int | None = None,
    repeatable: bool = True,
    checks_calls: bool = False,
    ranks: int = 4,
    groups: int | None = None,
    engine: str = THREADS,
    isolate: bool | None = None,
    timeout: float | None = None,
    max_failures: int | None = None,
    case: int | None = None,
) -> Report:
    """Test a kernel against the op's contract and reference, on generated cases.

    Args:
        op: An op function.
        kernel: The name of a backend, or a function with the op's parameters.
        seed: The seed of the cases.
        target: Generate only cases that this chip supports.
        level: "quick" runs small cases only. "exhaustive" adds contiguous tensors past 2**31
            elements, and more seeds.
        dims: Sizes to cover besides the generated ones, by dim name.
        workloads: Calls to cover besides the generated ones. Those of other ops are omitted.
        exclude: The names of scenarios to omit. The report lists them.
        gradients: Whether to check gradients. By default, if the op declares a backward.
        profile: The name of a tolerance profile, or a Tolerance.
        outputs: Other profiles for some outputs, by name.
        arrays: The backend whose arrays the kernel takes, if it has none of its own.
        device: The device of those arrays, such as "cuda:1".
        contiguous: Whether the kernel needs contiguous inputs.
        alignment: The alignment in bytes that the kernel needs of its inputs.
        repeatable: Whether two runs must agree bit for bit.
        checks_calls: Whether `kernel` validates its own arguments. It then receives the invalid
            calls directly, and must raise.
        ranks: For a collective, the size of the job.
        groups: How many equal groups its ranks form: by default 2, if each then has several.
        engine: Where its kernel runs: threads, mpi or torch. The reference runs on threads.
        isolate: Whether to run the kernel in a worker process, so that a crash or a hang fails one
            case. By default, only if `timeout` is given.
        timeout: The seconds that each case may take in the worker; by default 60.
        max_failures: Stop after this many failures.
        case: Run only the case of this number.

    Returns:
        The outcome of each case. A kernel that fails or raises gives a report that is not `ok`.

    Raises:
        CallError: An argument is invalid.
        BackendError: The backend is unknown, or the kernel cannot be sent to the worker.
        DefinitionError: The reference or the kernel cannot be imported.
    """
    keywords = {name: value for name, value in locals().items() if name not in ("op", "kernel")}
    task = _make_task("conform", op, kernel, keywords)
    return run_tasks([task], reports_import_errors=False)[0]


def conform_all(
    ops: Iterable[Op[..., Any]],
    kernel: str | Callable[..., object],
    *,
    jobs: int = 1,
    **options: Any,
) -> list[Report]:
    """Test several ops, by default in worker processes, as `opreg conform` does.

    Args:
        ops: Op functions.
        kernel: The name of a backend, or a function that fits every op.
        jobs: The number of ops that run at the same time.
        **options: The keywords of `conform`. `isolate` is True by default.

    Returns:
        The report of each op, in the order of `ops`. A reference or kernel that cannot be imported
        fails its own op.

    Raises:
        CallError: An argument is invalid.
        BackendError: The backend is unknown, or the kernel cannot be sent to the worker.
    """
    options = {"isolate": True} | options
    if type(jobs) is not int or jobs < 1:
        raise CallError(f"jobs must be an integer of 1 or more, got {truncate_repr(jobs)}")
    if jobs > 1 and not options["isolate"]:
        raise CallError("jobs needs isolation: ops run in parallel only in worker processes")
    tasks = [_make_task("conform_all", op, kernel, options) for op in ops]
    if not tasks:
        raise CallError("conform_all needs at least one op")
    shared = tasks[0].options
    dims = distribute_dims(shared.dims, [task.operator for task in tasks], shared.target)
    tasks = [
        task._replace(options=replace(shared, dims=op_dims))
        for task, op_dims in zip(tasks, dims, strict=True)
    ]
    return run_tasks(tasks, jobs)


def _make_task(
    caller: str, op: Op[..., Any], kernel: str | Callable[..., object], keywords: dict[str, Any]
) -> ConformTask:
    check_is_op(caller, op)
    if not isinstance(kernel, str) and not callable(kernel):
        raise CallError(
            f"kernel must be a backend's name or a function, got {truncate_repr(kernel)}"
        )
    if keywords["isolate"] is None:
        keywords = keywords | {"isolate": keywords.get("timeout") is not None}
    return ConformTask(op.operator, kernel, ConformOptions(**keywords))
