"""The two extension points of the job pipeline: which trials to run, and where to run them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..common.codec import Record
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..trials.spec import Attempt, TrialResult, TrialSpec
from ..trials.tool_policy import ExternalTool
from .limits import Budget
from .state import Job, JobKind, TrialStatus


class JobSettings(NamedTuple):
    """What a planner decides about the job as a whole."""

    kind: JobKind
    title: Message
    budget: Budget
    concurrency: int | None
    """None means the executor's capacity. A resumed job keeps its own."""


class PlannedTrial(NamedTuple):
    """A trial of a job, with its progress."""

    spec: TrialSpec
    status: TrialStatus


class TaskRejectedError(InvalidInputError):
    """An executor cannot run the task of `trial`. `setting` names the field of the task that prevents it."""

    def __init__(self, message: Message, trial: TrialSpec, setting: str) -> None:
        super().__init__(message, setting=setting)
        self.trial = trial


class TrialExecutor(Protocol):
    """Runs trials: in local hosts, or on the workers of a cluster."""

    @property
    def capacity(self) -> int:
        """The default number of concurrent trials."""

    @property
    def profile_name(self) -> str | None:
        """The DSH profile of the hosts. None if each machine selects its own."""

    async def list_experiment_tools(self) -> tuple[str, ...]:
        """Return the names that the agent_experiment_* tools have in this executor's hosts."""

    async def validate_trials(self, trials: Sequence[TrialSpec]) -> Sequence[ExternalTool]:
        """Raise a LabError if one of `trials` cannot run, and return their external tools. Calls no model.

        All of `trials` have the same patches.
        """

    async def execute_trial(self, trial: TrialSpec, attempt: Attempt) -> TrialResult:
        """Run, store and grade `trial`, reporting progress to `attempt` and returning early if that is stopped.

        A transient fault in the result gets another attempt. HostDisconnectedError interrupts the whole job.
        """


class TrialPlanner[EstimateT: Record](Protocol):
    """Decides which trials a job runs, round by round. The synchronous methods block, so they run in a thread."""

    @property
    def settings(self) -> JobSettings:
        """The settings of the job."""

    async def validate_plan(self, executor: TrialExecutor, *, dry_run: bool) -> Sequence[Message]:
        """Raise a LabError if `executor` cannot run the plan, and return notes on its external tools.

        With `dry_run`, no code of the plan runs.
        """

    def build_estimate(self) -> EstimateT:
        """Return the expected cost, including what `validate` has found."""

    def prepare_job(self, job_id: str) -> None:
        """Store whatever the trials of `job_id`, or a later resume, need. Called at every start and resume."""

    def plan_trials(self, trials: Sequence[PlannedTrial]) -> Sequence[TrialSpec]:
        """Return the round that follows `trials`, which are all so far. An empty round ends the job."""

    def refresh_trial(self, trial: TrialSpec) -> TrialSpec:
        """Return the spec to execute for `trial`, which an earlier process may have planned."""

    def build_report(self, job: Job, trials: Sequence[PlannedTrial]) -> Record | None:
        """Return the report to store with the ended `job`, if there is more to say than the states of `trials`."""

    def close(self) -> None:
        """Release the planner's temporary files."""
