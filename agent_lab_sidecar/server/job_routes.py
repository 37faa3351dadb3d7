"""The handlers of the routes about jobs."""

import time
from contextlib import aclosing, suppress

from aiohttp import web

from ..common.codec import StrictRecord, encode_localized
from ..jobs.limits import Budget
from ..jobs.state import Job, JobList
from ..replay.request import ReplayEstimate, ReplayRequest
from ..service.lab import Lab
from ..suite.estimate import SuiteEstimate
from ..suite.request import SuiteRequest
from ..suite.results import SuiteReport
from .routing import get_language

KEEP_ALIVE_SECONDS = 15


class CancelRequest(StrictRecord, frozen=True):
    """Asks to stop a job, or one of its trials."""

    trial: int | None = None
    """The number of the trial. Without it, the whole job stops."""


class ResumeRequest(StrictRecord, frozen=True):
    """Asks to continue a stopped job."""

    budget: Budget | None = None
    """A new total, which includes what was already spent."""


async def estimate_replay(lab: Lab, body: ReplayRequest) -> ReplayEstimate:
    """Validate the replay in `body`, and return its expected cost."""
    return await lab.jobs.estimate_replay(body)


async def start_replay(lab: Lab, body: ReplayRequest) -> Job:
    """Start a job for the replay in `body`."""
    return await lab.jobs.start_replay(body)


async def estimate_suite(lab: Lab, body: SuiteRequest) -> SuiteEstimate:
    """Validate the suite that `body` names, and return its expected cost."""
    return await lab.jobs.estimate_suite(body)


async def start_suite(lab: Lab, body: SuiteRequest) -> Job:
    """Start a job for the suite that `body` names."""
    return await lab.jobs.start_suite(body)


def list_jobs(lab: Lab, offset: int = 0, limit: int | None = None) -> JobList:
    """Return at most `limit` jobs from `offset` on."""
    return lab.jobs.job_store.get_page(offset, limit)


async def get_job(lab: Lab, job_id: str) -> Job:
    """Return the job `job_id`."""
    return await lab.jobs.read_job(job_id)


async def get_report(lab: Lab, job_id: str) -> SuiteReport:
    """Return the stored report of `job_id`."""
    return await lab.jobs.read_report(job_id)


async def cancel_job(lab: Lab, job_id: str, body: CancelRequest) -> Job:
    """Request that `job_id`, or its trial in `body`, stops."""
    return await lab.jobs.cancel_job(job_id, body.trial)


async def resume_job(lab: Lab, job_id: str, body: ResumeRequest) -> Job:
    """Continue `job_id` with the budget in `body`."""
    return await lab.jobs.resume_job(job_id, body.budget)


async def stream_events(lab: Lab, request: web.Request, job: str | None = None) -> web.StreamResponse:
    """Answer `request` with a server-sent event per change of any job, or only of the one with the id `job`."""
    if job:
        await lab.jobs.read_job(job)
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await stream.prepare(request)
    language, last_keep_alive_time = get_language(request), 0.0
    with suppress(ConnectionError):
        async with aclosing(lab.jobs.watch_jobs(job)) as updates:
            async for changed_jobs in updates:
                for changed_job in changed_jobs:
                    await stream.write(b"event: job\ndata: " + encode_localized(changed_job, language) + b"\n\n")
                if time.monotonic() - last_keep_alive_time > KEEP_ALIVE_SECONDS:
                    await stream.write(b": keep-alive\n\n")
                    last_keep_alive_time = time.monotonic()
                if not request.transport:
                    break
    return stream
