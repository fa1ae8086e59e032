"""The objects with which the cases of one op are generated, run and compared."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opreg.device.backend import REFERENCE, find_backend
from opreg.runtime.kernels import find_kernel
from opreg.runtime.operator import Operator
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr
from opreg.testing.cases.generation import CaseGenerator
from opreg.testing.comparison import Comparator
from opreg.testing.execution import KernelRunner
from opreg.testing.options import ConformOptions
from opreg.testing.own_workloads import needs_workloads, plan_own_workloads
from opreg.testing.ranks import CollectiveCaseGenerator, JobConfig
from opreg.workloads.binding import bind_workloads


class CheckContext(NamedTuple):
    """What a check can use. It exists only in the process that runs the kernel."""

    operator: Operator[Any]
    options: ConformOptions
    generator: CaseGenerator
    kernel_runner: KernelRunner
    comparator: Comparator


def check_is_op(caller: str, op: object) -> None:
    if not isinstance(getattr(op, "operator", None), Operator):
        raise CallError(
            f"{caller} takes an op function, such as opreg.get(...) gives; got {truncate_repr(op)}"
        )


def get_skip_reason(operator: Operator[Any], target: str | None) -> str | None:
    """Return why no cases can be generated for an op, or None if they can."""
    if not operator.spec.is_plain:
        return "no cases can be made for an op with regions, symbols or values other than tensors"
    if operator.spec.effect not in (None, "collective"):
        return f"ops with the effect {operator.spec.effect!r} cannot be tested"
    if not find_kernel(operator.get_checker(target), operator.kernels, find_backend(REFERENCE)):
        return "the op has no reference to compare with"
    return None


def make_job_config(operator: Operator[Any], options: ConformOptions) -> JobConfig | None:
    """Return the job in which a collective is tested, or None for any other op."""
    if operator.spec.effect != "collective":
        return None
    return JobConfig(options.ranks, options.group_count, options.engine)


def make_generator(operator: Operator[Any], options: ConformOptions) -> CaseGenerator:
    """Return the generator of the op's cases. It omits workloads that violate the contract."""
    own = plan_own_workloads(operator, options.target, options.level).cases
    workloads = [
        bound.workload._replace(inputs=bound.inputs, attrs=bound.attrs, name=bound.title)
        for bound in [*own, *bind_workloads(operator, options.workloads, options.target)]
        if bound.error is None
    ]
    arguments = (operator, options.seed, options.target)
    keywords: dict[str, Any] = {"level": options.level, "dims": options.dims}
    keywords |= {"workloads": workloads, "exclude": options.exclude}
    keywords["only_workloads"] = needs_workloads(operator.spec)
    keywords["is_replay"] = options.case is not None
    if job := make_job_config(operator, options):
        return CollectiveCaseGenerator(*arguments, job, **keywords)
    return CaseGenerator(*arguments, **keywords)


def make_kernel_runner(
    operator: Operator[Any], kernel: str | Callable[..., object], options: ConformOptions
) -> KernelRunner:
    return KernelRunner(operator, kernel, options)


def make_comparator(operator: Operator[Any], options: ConformOptions) -> Comparator:
    output_names = [port.name for port in operator.spec.outputs]
    return Comparator(options.profile, options.outputs, output_names)
