"""Starts or resumes a job from a command, and follows it to its end."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing, nullcontext, suppress

import anyio
from anyio import to_thread

from ..common.concurrency import open_background_group
from ..common.errors import ForbiddenError, LabError
from ..common.messages import Message
from ..jobs.limits import Budget
from ..jobs.scheduler import POLL_INTERVAL_SECONDS
from ..jobs.state import Job
from ..jobs.store import JobStore
from ..service.jobs import JobClient
from ..service.lab import SHUTDOWN_TIMEOUT_SECONDS, Lab
from ..store.store import Store
from .connection import abort_on_event, open_lab_client
from .output import print_text
from .progress import show_job_progress
from .signals import catch_stop_signals
lazy from ..server.client import SidecarStoppedError

type JobStep[T] = Callable[[JobClient], Awaitable[T]]


async def run_job(
    store: Store,
    start: JobStep[Job],
    scheduler_address: str | None,
    prepare: JobStep[object] | None = None,
    job_id: str | None = None,
) -> Job:
    """Call `prepare` and `start` on a Lab for `store`, and return the job when it stops. Ctrl-C cancels it.

    The job runs in a running DSH, unless it is for `scheduler_address` or is forbidden over HTTP. If that DSH or its
    sidecar dies, the job is resumed, as it would be after a crash of a host that this process launched.
    `job_id` is the job that `start` resumes, if any.
    """
    in_process = False
    with catch_stop_signals() as stop_requested, show_job_progress() as show_progress:
        while True:
            context = open_lab_client(store, in_process=in_process, scheduler_address=scheduler_address, job_id=job_id)
            async with context as lab:
                is_remote = not isinstance(lab, Lab)
                async with abort_on_event(stop_requested):
                    if prepare:
                        await prepare(lab.jobs)
                try:
                    # A sidecar would start the job anyway, and it would spend tokens unnoticed.
                    async with nullcontext() if is_remote else abort_on_event(stop_requested):
                        job = await start(lab.jobs)
                except LabError as error:
                    if not is_remote or error.code != ForbiddenError.code:
                        raise
                    in_process = True
                    continue
                with suppress(SidecarStoppedError):
                    job = await _follow_job(lab.jobs, job, stop_requested, show_progress)
            if job.state == "running":
                job = await _wait_until_released(store, job.id)
            if not is_remote or job.state != "interrupted" or stop_requested.is_set():
                return job
            if await to_thread.run_sync(_has_cancel_requests, store, job.id):
                return job  # A resume would run the cancelled trials too.
            print_text(Message("jobs.resuming-after-crash", job_id=job.id), err=True)
            # The user's DSH may be exiting or crashing repeatedly, so the job continues in a host of its own.
            start, prepare, job_id, in_process = bind_resume(job.id), None, job.id, True


def bind_resume(job_id: str, budget: Budget | None = None) -> JobStep[Job]:
    """Return the step that resumes `job_id` with `budget`."""
    return lambda jobs: jobs.resume_job(job_id, budget)


def _has_cancel_requests(store: Store, job_id: str) -> bool:
    with closing(JobStore(store)) as job_store:
        return bool(job_store.list_cancel_requests(job_id))


async def _follow_job(
    jobs: JobClient, job: Job, stop_requested: anyio.Event, show_progress: Callable[[Job], None]
) -> Job:
    async def cancel_on_request() -> None:
        await stop_requested.wait()
        await jobs.cancel_job(job.id)

    show_progress(job)
    async with open_background_group() as task_group, aclosing(jobs.watch_jobs(job.id)) as updates:
        task_group.start_soon(cancel_on_request)
        async for changed_jobs in updates:
            for job in changed_jobs:
                show_progress(job)
    return job


async def _wait_until_released(store: Store, job_id: str) -> Job:
    """A sidecar that is exiting holds the job's lock until its trials have stopped."""
    with closing(JobStore(store)) as job_store:
        deadline = anyio.current_time() + SHUTDOWN_TIMEOUT_SECONDS
        while (job := await to_thread.run_sync(job_store.read_job, job_id)).state == "running":
            if anyio.current_time() > deadline:
                raise SidecarStoppedError(Message("server.sidecar-stopped"))
            await anyio.sleep(POLL_INTERVAL_SECONDS)
        return job
