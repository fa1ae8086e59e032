"""The checks that run in addition to the comparison with the golden."""

from collections.abc import Callable, Iterable

from opreg.testing.cases.records import Case, HostTensor
from opreg.testing.context import CheckContext
from opreg.testing.gradient_checks import (
    GRADIENTS_SCENARIO,
    check_gradients,
    report_untested_gradients,
)
from opreg.testing.huge_tensors import HUGE_SCENARIO, check_huge_tensors
from opreg.testing.imported_ops import check_imported_op
from opreg.testing.layout_checks import GUARDS_SCENARIO, check_layouts, report_missing_views
from opreg.testing.partitioning import check_sharding_rule
from opreg.testing.report import Outcome
from opreg.testing.state_checks import check_reused_buffers
from opreg.testing.unused_elements import check_unused_elements

type CaseCheck = Callable[[CheckContext, Case, dict[str, HostTensor]], None]
"""Checks a case whose outputs, given by name, match the golden. It raises CheckError to fail it.

It is not applied to collectives.
"""

type OpCheck = Callable[[CheckContext], Iterable[Outcome]]
"""Checks an op after its cases. The timeout applies to each outcome that it yields."""

CASE_CHECKS: tuple[CaseCheck, ...] = (
    check_imported_op,
    check_layouts,
    check_reused_buffers,
    check_unused_elements,
    check_sharding_rule,
    check_gradients,
)

OP_CHECKS: dict[str, OpCheck] = {
    GUARDS_SCENARIO: report_missing_views,
    HUGE_SCENARIO: check_huge_tensors,
    GRADIENTS_SCENARIO: report_untested_gradients,
}
"""By the scenario name under which a crash is reported, and by which `exclude` omits a check."""
