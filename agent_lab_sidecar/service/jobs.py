"""The job pipeline: estimate, start, watch, cancel and resume, the same for every planner and executor."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Protocol

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup, TaskStatus

from ..common.codec import Record
from ..common.errors import ConflictError, ForbiddenError, LabError, NotFoundError, UnavailableError
from ..common.messages import Message
from ..jobs.limits import Budget
from ..jobs.protocols import TrialExecutor, TrialPlanner
from ..jobs.scheduler import JobScheduler
from ..jobs.state import Job, JobKind
from ..jobs.store import JobStore
from ..replay.planner import ReplayPlanner, plan_replay
from ..replay.request import ReplayEstimate, ReplayRequest
from ..store.index import RunIndex
from ..store.store import Store
from ..suite.estimate import SuiteEstimate
from ..suite.request import SuiteRequest
from ..suite.results import SuiteReport
from .background import log_errors
lazy from ..suite.planner import SuitePlanner

POLL_INTERVAL_SECONDS = 0.1
POLL_DELAY_SECONDS_PER_TRIAL = 0.0002
"""An update holds its whole job, so sending a large one at every poll would take the processor from its trials."""


class JobClient(Protocol):
    """The methods of JobService that a command can also call in a running sidecar."""

    async def estimate_replay(self, request: ReplayRequest) -> ReplayEstimate:
        """Validate `request`, and return its expected cost."""

    async def start_replay(self, request: ReplayRequest) -> Job:
        """Start a job for `request`."""

    async def resume_job(self, job_id: str, budget: Budget | None) -> Job:
        """Continue the stopped job `job_id`, with the new `budget` if there is one."""

    async def cancel_job(self, job_id: str, trial_number: int | None = None) -> Job:
        """Request that `job_id`, or only its trial `trial_number`, stops."""

    def watch_jobs(self, job_id: str) -> AsyncGenerator[list[Job]]:
        """Yield the changes to `job_id` until it stops."""


class JobService:
    """Runs jobs with one executor, as tasks of one task group."""

    def __init__(
        self, index: RunIndex, executor: TrialExecutor | None, task_group: TaskGroup, *, is_restricted: bool
    ) -> None:
        """Without `executor`, jobs can only be read and cancelled. `is_restricted` is set for requests over HTTP."""
        self.index, self.job_store, self.is_restricted = index, JobStore(index.store), is_restricted
        self._executor, self._task_group = executor, task_group
        self._schedulers: set[JobScheduler] = set()
        self._task_end_events: set[anyio.Event] = set()
        self._is_cancelling = False

    @property
    def executor(self) -> TrialExecutor:
        """The executor. Raises UnavailableError if there is none."""
        if not self._executor:
            raise UnavailableError(Message("service.host-required"))
        return self._executor

    async def estimate_replay(self, request: ReplayRequest) -> ReplayEstimate:
        """Validate `request`, and return its expected cost."""
        return await self.estimate_job(await self._plan_replay(request))

    async def start_replay(self, request: ReplayRequest) -> Job:
        """Start a job for `request`."""
        return await self.start_job(await self._plan_replay(request))

    async def estimate_suite(self, request: SuiteRequest) -> SuiteEstimate:
        """Validate `request`, and return its expected cost."""
        return await self.estimate_job(partial(SuitePlanner, self.index, request, is_restricted=self.is_restricted))

    async def start_suite(self, request: SuiteRequest) -> Job:
        """Start a job for `request`."""
        return await self.start_job(partial(SuitePlanner, self.index, request, is_restricted=self.is_restricted))

    async def estimate_job[EstimateT: Record](self, create_planner: Callable[[], TrialPlanner[EstimateT]]) -> EstimateT:
        """Return the estimate of the planner from `create_planner`, after a dry run."""
        executor = self.executor
        with mask_errors(self.index.store):
            async with open_planner(create_planner) as planner:
                await planner.validate_plan(executor, dry_run=True)
                return await to_thread.run_sync(planner.build_estimate)

    async def start_job(self, create_planner: Callable[[], TrialPlanner[Record]], job_id: str | None = None) -> Job:
        """Validate the planner from `create_planner`, and run it in the background as a new job, or as `job_id`."""
        executor = self.executor

        async def run_job(task_status: TaskStatus[Job]) -> None:
            with ExitStack() as stack:
                self._task_end_events.add(ended := anyio.Event())
                stack.callback(self._task_end_events.remove, ended)
                stack.callback(ended.set)
                async with open_planner(create_planner) as planner:
                    await planner.validate_plan(executor, dry_run=False)
                    scheduler = await self.open_scheduler(planner, job_id)
                    task_status.started(scheduler.job)
                    stack.enter_context(log_errors())  # Until here, the caller gets the error.
                    await self.run_job(scheduler)

        with mask_errors(self.index.store):
            job: Job = await self._task_group.start(run_job)
        return job

    async def open_scheduler(self, planner: TrialPlanner[Record], job_id: str | None) -> JobScheduler:
        """Lock a new job, or `job_id`, for the validated `planner`. The caller must pass the result to `run_job`."""
        scheduler = JobScheduler(self.job_store, planner, self.executor)
        await scheduler.open_job(job_id)
        return scheduler

    async def run_job(self, scheduler: JobScheduler) -> Job:
        """Run the job of `scheduler` to its end."""
        self._schedulers.add(scheduler)
        if self._is_cancelling:
            scheduler.cancel_job()
        try:
            return await scheduler.run_job()
        finally:
            self._schedulers.remove(scheduler)

    async def resume_job(self, job_id: str, budget: Budget | None) -> Job:
        """Continue the stopped job `job_id`, with the new `budget` if there is one."""
        job = await self.read_job(job_id)
        if job.state in ("running", "finished"):
            raise ConflictError(Message("jobs.nothing-to-resume", job_id=job_id, state=job.state))
        if self.is_restricted and job.profile not in (None, self.executor.profile_name):
            raise ForbiddenError(Message("executors.job-of-other-profile", job_id=job_id, profile=job.profile))
        planners: dict[JobKind, Callable[[], TrialPlanner[Record]]] = {
            "replay": lambda: ReplayPlanner.from_job(job, self.job_store.read_specs(job_id), budget),
            "suite": lambda: SuitePlanner.from_job(self.index, job, budget, is_restricted=self.is_restricted),
        }
        return await self.start_job(planners[job.kind], job_id)

    async def read_job(self, job_id: str) -> Job:
        """Return the job `job_id`."""
        return await to_thread.run_sync(self.job_store.read_job, job_id)

    async def read_report(self, job_id: str) -> SuiteReport:
        """Return the report that `job_id` stored when it last stopped."""
        job = await self.read_job(job_id)
        if report := await to_thread.run_sync(self.job_store.read_report, job_id, SuiteReport):
            return report
        raise NotFoundError(Message("jobs.report-not-found", job_id=job_id, state=job.state))

    async def cancel_job(self, job_id: str, trial_number: int | None = None) -> Job:
        """Request that `job_id`, or only its trial `trial_number`, stops, in whichever process runs it."""
        await to_thread.run_sync(self.job_store.request_cancel, job_id, trial_number)
        return await self.read_job(job_id)

    async def watch_jobs(self, job_id: str | None = None) -> AsyncGenerator[list[Job]]:
        """Yield the jobs that changed, after every poll. With `job_id`, yield only that job, until it stops."""
        changes = self.job_store.poll_changes(job_id)
        while True:
            jobs = await to_thread.run_sync(changes.__next__)
            yield jobs
            if job_id and jobs and jobs[-1].state != "running":
                return
            trial_count = sum(len(job.trials) for job in jobs)
            await anyio.sleep(max(POLL_INTERVAL_SECONDS, trial_count * POLL_DELAY_SECONDS_PER_TRIAL))

    def cancel_running_jobs(self) -> None:
        """Cancel the jobs that this process runs, and those that it is about to start."""
        self._is_cancelling = True
        for scheduler in self._schedulers:
            scheduler.cancel_job()

    async def wait_until_idle(self) -> None:
        """Return when the jobs that this process runs in the background have stopped and removed their files."""
        for ended in list(self._task_end_events):
            await ended.wait()

    async def _plan_replay(self, request: ReplayRequest) -> Callable[[], ReplayPlanner]:
        experiment_tools = await self.executor.list_experiment_tools()
        return lambda: plan_replay(self.index, self.index.store.masker, request, experiment_tools)


@asynccontextmanager
async def open_planner[PlannerT: TrialPlanner[Record]](
    create_planner: Callable[[], PlannerT],
) -> AsyncIterator[PlannerT]:
    """Call `create_planner` in a thread, and close its result when the block ends."""
    planner = await to_thread.run_sync(create_planner)
    try:
        yield planner
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(planner.close)


@contextmanager
def mask_errors(store: Store) -> Iterator[None]:
    """Mask the secrets of `store` in a LabError from the block, which may quote a request or a suite file."""
    try:
        yield
    except LabError as error:
        error.message, error.remedy = store.masker.mask_all((error.message, error.remedy))
        raise
