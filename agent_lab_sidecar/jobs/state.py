"""The state of a job and of its trials, as it is stored and served."""

from typing import Literal

from ..common.codec import Record
from ..common.messages import Message
from ..trials.spec import TrialResult
from .limits import Budget

JobKind = Literal["replay", "suite"]
JobState = Literal["running", "finished", "could-not-run", "cancelled", "out-of-budget", "interrupted"]
TrialState = Literal["queued", "running", "passed", "failed", "could-not-run", "cancelled", "cut-off"]
DECIDED_STATES = ("passed", "failed")
"""A trial in one of these states never runs again."""


class TrialStatus(Record, frozen=True):
    """The progress of one trial of a job."""

    number: int
    task_key: str
    title: str
    variant: str
    baseline_id: str | None
    state: TrialState = "queued"
    attempts: int = 0
    tokens: int = 0
    """Summed over all attempts."""
    calls: int = 0
    session_id: str | None = None
    run_id: str | None = None
    result: TrialResult | None = None
    arm: str | None = None
    """The variant's name in a suite."""


class Job(Record, frozen=True):
    """A set of trials that share a budget."""

    id: str
    kind: JobKind
    title: Message
    created_at: int
    budget: Budget
    concurrency: int
    state: JobState = "running"
    spent_tokens: int = 0
    spent_ms: int = 0
    trials: tuple[TrialStatus, ...] = ()
    profile: str | None = None
    """The DSH profile that it last ran with, which is the default for a resume."""


class JobList(Record, frozen=True):
    """One page of jobs."""

    jobs: list[Job]
    total: int
