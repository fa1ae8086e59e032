"""The entry points for testing ops from `opreg.from_torch`. Other ops do not import torch here."""

import sys
from typing import Any

from opreg.model.spec import OpSpec
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_arguments
from opreg.testing.cases.records import Case, HostTensor
from opreg.testing.context import CheckContext
from opreg.testing.options import ConformOptions
from opreg.testing.prepared_op import PreparedOp

_MAX_CHECKED_ELEMENTS = 2**20


def _is_imported(spec: OpSpec) -> bool:
    module = sys.modules.get("opreg.interop.torch.live_op")
    return module is not None and isinstance(spec.kernels.get("torch"), module.TorchOpKernel)


def prepare_imported_op(operator: Operator[Any], options: ConformOptions) -> PreparedOp:
    """Infer what the schema of an imported op does not state. Any other op stays as it is."""
    if not _is_imported(operator.spec) or not operator.spec.is_plain:
        return PreparedOp(operator)
    from opreg.testing.torch_conformance import prepare_op

    return prepare_op(operator, options)


def check_imported_op(context: CheckContext, case: Case, outputs: dict[str, HostTensor]) -> None:
    """Raise CheckError if an imported op contradicts its schema or its fake on `case`."""
    spec, runner = context.operator.spec, context.kernel_runner
    if not _is_imported(spec) or runner.backend != "torch":
        return
    if sum(tensor.size for tensor in flatten_arguments(case.call.inputs)) <= _MAX_CHECKED_ELEMENTS:
        from opreg.testing.torch_checks import check_schema_and_fake

        check_schema_and_fake(spec, case.call, runner.find_device())
