"""The input and output types of a suite's regression gate."""

import math
from collections import Counter
from typing import Literal

from msgspec import field

from ..common.codec import Record
from ..common.errors import InvalidInputError
from ..common.messages import Message

TrialOutcome = Literal["passed", "failed", "could-not-run"]
Verdict = Literal["passed", "failed", "regressed", "could-not-run"]
TaskFinding = Literal["violated", "regressed", "could-not-run", "suspect", "improved", "flaky", "failing", "passing"]

MAX_REPEATS = 1000


class GatePolicy(Record, frozen=True, kw_only=True):
    """The tasks and variants of a suite run, and the conditions for passing.

    It is hashed into stored job digests, so the keys, their order and their defaults must not change.
    """

    tasks: tuple[str, ...]
    candidates: tuple[str, ...]
    """The variants under test: all except the baseline."""
    repeats: int
    baseline: str | None = None
    """If the stored variant is also a candidate, it needs a different name here and in the results."""
    stored_repeats: int | None = None
    """The `repeats` of the earlier suite run that the baseline's trials come from, if any. They are never rerun."""
    min_pass_rate: float | None = None
    """Over all of a candidate's tasks. If unset, it is 1 for tasks with no baseline and does not apply to the rest."""
    max_token_increase: float | None = None
    """Relative to the baseline: 0.2 allows an increase of 20%."""
    max_time_increase: float | None = None

    def __post_init__(self) -> None:
        if not self.tasks:
            raise InvalidInputError(Message("analysis.no-tasks"))
        if not self.candidates:
            raise InvalidInputError(Message("analysis.no-candidates"))
        if (name := _find_duplicate(self.tasks)) is not None:
            raise InvalidInputError(Message("analysis.duplicate-task", name=name))
        if (name := _find_duplicate((*self.candidates, self.baseline))) is not None:
            raise InvalidInputError(Message("analysis.duplicate-variant", name=name))
        for repeats in (self.repeats, self.stored_repeats):
            if repeats is not None and not 1 <= repeats <= MAX_REPEATS:
                raise InvalidInputError(Message("analysis.invalid-repeats", repeats=repeats, max_repeats=MAX_REPEATS))
        if self.min_pass_rate is not None and not 0 <= self.min_pass_rate <= 1:
            raise InvalidInputError(Message("analysis.invalid-min-pass-rate", value=str(self.min_pass_rate)))
        limits = {"maxTokenIncrease": self.max_token_increase, "maxTimeIncrease": self.max_time_increase}
        for key, limit in limits.items():
            if limit is not None and not -1 < limit < math.inf:
                # The value is passed as a string, because JSON cannot represent NaN or infinity.
                raise InvalidInputError(Message("analysis.invalid-cost-limit", key=key, value=str(limit)))
        if self.baseline is None and (self.stored_repeats or any(limit is not None for limit in limits.values())):
            raise InvalidInputError(Message("analysis.baseline-required"))


def _find_duplicate(names: tuple[str | None, ...]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


class TrialSlot(Record, frozen=True, gc=False):
    """Identifies one trial of a suite run. It is stored and hashed, like `GatePolicy`."""

    task: str
    variant: str
    repeat: int
    """A 0-based index that continues across rounds, so that the three fields identify a trial uniquely."""


class GateTrial(TrialSlot, frozen=True, gc=False):
    """The result of one trial. It is stored, so its keys and defaults must not change."""

    outcome: TrialOutcome
    hard_violation: bool = False
    tokens: int = 0
    duration_ms: int = 0


class TrialEstimate(Record, frozen=True):
    """The number of trials that a suite run requires."""

    minimum: int = field(name="least")
    expected: int
    """The mean if there is no regression and the mean pass rate is 0.8."""
    maximum: int = field(name="most")


class TrialCounts(Record, frozen=True):
    """The outcomes of one task under one variant."""

    passed: int
    failed: int
    not_run: int
    """The required trials that could not run or were never started."""
    hard_violations: int


class TaskVerdict(Record, frozen=True):
    """The finding for one task under one candidate."""

    task: str
    variant: str
    finding: TaskFinding
    trials: TrialCounts
    baseline: TrialCounts | None


class RateDifference(Record, frozen=True):
    """The candidate's mean pass rate minus the baseline's, with a 95% confidence interval. All values are fractions."""

    baseline_rate: float
    rate: float
    estimate: float
    low: float
    high: float


class CostChange(Record, frozen=True):
    """The mean cost per trial of both variants, with all tasks weighted equally."""

    baseline: float
    candidate: float
    change: float | None
    """The relative change: 0.2 is an increase of 20%. None if `baseline` is 0."""
    over_limit: bool


class CandidateVerdict(Record, frozen=True, kw_only=True):
    """The verdict on one candidate over all tasks."""

    variant: str
    verdict: Verdict
    reasons: tuple[Message, ...]
    """The reasons for `verdict`. If they state `difference`, one element equals `describe_difference(difference)`."""
    caveats: tuple[Message, ...]
    """The limitations of the evidence."""
    pass_rate: float | None
    """Over the configured repeats. None if no trial ran."""
    difference: RateDifference | None
    suite_regressed: bool
    detectable_drop: float | None
    """The minimum drop in the mean pass rate that is detected with a power of about 80%, if there is one."""
    tokens: CostChange | None
    duration_ms: CostChange | None


class GateVerdict(Record, frozen=True):
    """The result of the gate. `verdict` is the most severe verdict of any candidate."""

    verdict: Verdict
    baseline: str | None
    candidates: tuple[CandidateVerdict, ...]
    tasks: tuple[TaskVerdict, ...]
    """One for each candidate and task."""
