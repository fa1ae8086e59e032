"""The result of testing one op. `Report.verdict` alone decides whether it passed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from opreg.support.messages import format_count
from opreg.testing.cases.scenarios import EMPTY

MAX_SHOWN_FAILURES = 3
"""How many failures of an op are shrunk and printed."""
_MAX_SHOWN_REASONS = 8
"""How many distinct reasons for gaps, and for skips, are printed."""
EVERY_CASE = "every case"
"""The scenario of an outcome that applies to the whole op."""

type Status = Literal["passed", "failed", "skipped"]
type Check = str
type Verdict = Literal["ok", "FAILED", "INCOMPLETE", "NOTHING RAN"]


class Outcome(NamedTuple):
    """The result of one case.

    Attributes:
        status: "passed", "failed" or "skipped".
        number: The number of a valid case. None for an invalid call, and for the whole op.
        row: The dtypes and formats of the inputs and outputs.
        scenario: The kind of sizes and values, such as "unaligned".
        call: The types of the inputs and the values of the attrs.
        message: Why the case failed or was skipped.
        check: The check that failed, such as "numbers", "inputs", "crash" or "timeout".
        ratio: The largest ratio of an element's error to its error bound.
        replay: The command that runs this case again.
        is_gap: Whether the case was skipped although the kernel did not decline it.
        sizes: The label and size of each dim, before any shrinking.
        refusals: The reference's error for each set of values that it refused for this case.
    """

    status: Status
    number: int | None
    row: str
    scenario: str
    call: str = ""
    message: str = ""
    check: Check = ""
    ratio: float | None = None
    replay: str = ""
    is_gap: bool = False
    sizes: tuple[tuple[str, int], ...] = ()
    refusals: tuple[str, ...] = ()

    @classmethod
    def make_gap(
        cls, scenario: str, message: str, number: int | None = None, row: str = ""
    ) -> Self:
        """Return a skip for a part of the contract that was not tested."""
        return cls("skipped", number, row, scenario, message=message, is_gap=True)

    @property
    def title(self) -> str:
        """The number, row and scenario, as one line."""
        description = ", ".join(filter(None, [self.row, self.scenario]))
        return description if self.number is None else f"case {self.number} ({description})"

    def __str__(self) -> str:
        details = [self.call, self.message, self.replay and f"replay: {self.replay}"]
        return "\n".join([self.title, *filter(None, details)]).replace("\n", "\n    ")


def reject_empty_passes(outcomes: list[Outcome]) -> list[Outcome]:
    """Replace the passes with one gap if no case failed and only empty tensors passed."""
    scenarios = {outcome.scenario for outcome in outcomes if outcome.status == "passed"}
    if scenarios != {EMPTY.name} or any(outcome.status == "failed" for outcome in outcomes):
        return outcomes
    skips = [outcome for outcome in outcomes if outcome.status == "skipped"]
    return [Outcome.make_gap(EVERY_CASE, "no case with elements has run"), *skips]


@dataclass
class Report:
    """The outcomes of one op. It is true if `ok`, and prints as a summary with the first failures.

    Attributes:
        op: The qualified name of the op.
        backend: The backend, function or bundle that was tested.
        seed: The seed of the cases.
        outcomes: One for each valid case, invalid call and gap.
        seconds: The duration of the test.
        excluded: The scenarios that `exclude` omitted.
        over_budget_count: The number of cases that were not generated, because the reference would
            exceed its budget of time or memory. They are not gaps.
        contract: For an op from `from_torch`, the inferred contract that the cases cover.
    """

    op: str
    backend: str
    seed: int
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: float = 0
    excluded: list[str] = field(default_factory=list)
    over_budget_count: int = 0
    contract: str = ""

    def _filter_outcomes(self, status: Status) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    @property
    def passed(self) -> list[Outcome]:
        """The valid cases that passed."""
        return [
            outcome for outcome in self._filter_outcomes("passed") if outcome.number is not None
        ]

    @property
    def failures(self) -> list[Outcome]:
        """The valid cases that failed, and the invalid calls that were not rejected correctly."""
        return self._filter_outcomes("failed")

    @property
    def skips(self) -> list[Outcome]:
        """The cases that the kernel declined with `UnsupportedError`, and the gaps."""
        return self._filter_outcomes("skipped")

    @property
    def gaps(self) -> list[Outcome]:
        """The parts of the contract that were not tested, although the kernel did not decline."""
        return [outcome for outcome in self.outcomes if outcome.is_gap]

    @property
    def largest_sizes(self) -> dict[str, int]:
        """The largest size of each dim among the cases that passed."""
        sizes: dict[str, int] = {}
        for outcome in self.passed:
            for label, size in outcome.sizes:
                sizes[label] = max(size, sizes.get(label, 0))
        return sizes

    @property
    def refusals(self) -> list[str]:
        """The reference's error for each set of values that it refused, and that was replaced."""
        return [message for outcome in self.outcomes for message in outcome.refusals]

    @property
    def verdict(self) -> Verdict:
        """The first that applies of "FAILED", "NOTHING RAN", "INCOMPLETE" and "ok"."""
        if self.failures:
            return "FAILED"
        if not self.passed:
            return "NOTHING RAN"
        return "INCOMPLETE" if self.gaps else "ok"

    @property
    def ok(self) -> bool:
        """Whether a valid case passed, and there is no failure and no gap."""
        return self.verdict == "ok"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def summary(self) -> str:
        """The verdict and the counts, as one line."""
        rejected_count = len(self._filter_outcomes("passed")) - len(self.passed)
        counts = (
            f"{len(self.passed)} passed, {len(self.failures)} failed, {len(self.skips)} skipped"
        )
        if rejected_count:
            counts += f", {format_count(rejected_count, 'invalid call')} refused"
        return f"{self.op} on {self.backend}: {self.verdict} ({counts})"

    def select_shown_failures(self) -> list[Outcome]:
        """Return the failures that are shrunk and printed: first one of each check, in order."""
        failures = self.failures
        first_indices: dict[str, int] = {}
        for index, failure in enumerate(failures):
            first_indices.setdefault(failure.check, index)
        indices = dict.fromkeys([*first_indices.values(), *range(len(failures))])
        return [failures[index] for index in sorted(list(indices)[:MAX_SHOWN_FAILURES])]

    def format_coverage(self) -> list[str]:
        """Return one line each for the largest sizes, refused values and excluded scenarios."""
        lines = [f"inferred contract: {self.contract}"] if self.contract else []
        if sizes := self.largest_sizes:
            text = ", ".join(f"{label}={size}" for label, size in sizes.items())
            if count := self.over_budget_count:
                text += f" ({format_count(count, 'larger case')} over the reference's budget)"
            lines.append(f"largest sizes: {text}")
        if refusals := self.refusals:
            most_common = Counter(refusals).most_common(1)[0][0]
            count_text = format_count(len(refusals), "set")
            lines.append(f"the reference refused {count_text} of values, such as: {most_common}")
        if self.excluded:
            lines.append(f"excluded: {', '.join(self.excluded)}")
        return lines

    def __str__(self) -> str:
        failures = self.failures
        lines = list(map(str, self.select_shown_failures()))
        if len(failures) > MAX_SHOWN_FAILURES:
            rows = Counter(outcome.row or "other checks" for outcome in failures).most_common(8)
            lines.append("failures: " + "; ".join(f"{count} in {row}" for row, count in rows))
        declined = [outcome for outcome in self.skips if not outcome.is_gap]
        lines += _format_reasons(self.gaps, "not tested") + _format_reasons(declined, "skipped")
        return "\n  ".join([self.summary, *lines, *self.format_coverage()])

    __repr__ = __str__


def _format_reasons(outcomes: list[Outcome], label: str) -> list[str]:
    """Return a line for each of the first distinct messages, with its count."""
    reasons = list(Counter(outcome.message for outcome in outcomes).items())
    lines = [f"{count} {label}: {reason}" for reason, count in reasons[:_MAX_SHOWN_REASONS]]
    if other_count := sum(count for _, count in reasons[_MAX_SHOWN_REASONS:]):
        lines.append(f"{other_count} {label} for other reasons; --html and --junit list all")
    return lines
