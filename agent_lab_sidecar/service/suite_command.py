"""Runs a suite in the foreground and writes its reports to files, as CI needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio import to_thread

from ..common.concurrency import call_on_event, cancel_on_event, open_background_group
from ..common.errors import LabError, UnavailableError
from ..common.messages import Message
from ..jobs.scheduler import JobScheduler
from ..jobs.state import Job
from ..reports.suite_files import ReportFiles
from ..store.store import Store
from ..suite.estimate import SuiteEstimate
from ..suite.planner import SuitePlanner
from ..suite.request import SuiteRequest, read_resume_state
from ..suite.results import SuiteReport
from .jobs import JobService, mask_errors, open_planner

_PROGRESS_INTERVAL_SECONDS = 0.25
_NO_FILES = ReportFiles(None, None, None, None)


class SuiteListener(NamedTuple):
    """The callbacks through which `run_suite` reports progress."""

    on_estimate: Callable[[SuiteEstimate], None]
    on_note: Callable[[Message], None]
    on_progress: Callable[[Job], None]


@contextmanager
def guard_report_files(
    store: Store, request: SuiteRequest, files: ReportFiles, job_id: str | None, *, dry_run: bool
) -> Iterator[None]:
    """Make `files` say `could-not-run` until the block replaces them, so that no earlier report outlives a crash.

    Rejects `files` that would overwrite `store`, or an input of `request` or of the resumed `job_id`. With `dry_run`,
    nothing is written.
    """
    baseline = request.baseline
    if job_id:
        with suppress(LabError):  # Planning reports it.
            baseline = read_resume_state(store, job_id).options.baseline_directory
    for directory in {baseline, request.baseline}:
        files.require_distinct_paths(store, Path(request.suite), Path(directory) if directory else None)
    files = _NO_FILES if dry_run else files
    files.write_error(LabError(Message("suite-jobs.unfinished")))
    try:
        with mask_errors(store):
            yield
    except LabError as error:
        with suppress(LabError):
            files.write_error(error)
        raise


async def dry_run_suite(
    jobs: JobService, request: SuiteRequest, files: ReportFiles, job_id: str | None
) -> SuiteEstimate:
    """Return the estimate of what `run_suite` would do with `jobs`, `request`, `files` and `job_id`."""
    return await jobs.estimate_job(_bind_planner(jobs, request, files, job_id))


async def run_suite(
    jobs: JobService,
    request: SuiteRequest,
    files: ReportFiles,
    job_id: str | None,
    stop_requested: anyio.Event,
    listener: SuiteListener,
) -> SuiteReport:
    """Run `request` with `jobs`, or resume `job_id`, and write the report to `files`.

    Setting `stop_requested` cancels the job. A job that cannot start for want of a host still has a report.
    """
    store = jobs.index.store
    async with open_planner(_bind_planner(jobs, request, files, job_id)) as planner:
        listener.on_estimate(await to_thread.run_sync(planner.build_estimate))
        if problem := await _validate_planner(jobs, planner, stop_requested, listener):
            report = await to_thread.run_sync(planner.build_unstarted_report, problem)
        else:
            job = await _run_with_progress(jobs, await jobs.open_scheduler(planner, job_id), stop_requested, listener)
            report = await jobs.read_report(job.id)
            if files.output_directory:
                await to_thread.run_sync(planner.export_results, files.output_directory, report)
    baseline = planner.plan.options.baseline_directory
    await to_thread.run_sync(files.write_report, store, store.masker, report, Path(baseline) if baseline else None)
    return report


def _bind_planner(
    jobs: JobService, request: SuiteRequest, files: ReportFiles, job_id: str | None
) -> Callable[[], SuitePlanner]:
    output_paths = [path for path in files if path]
    return partial(
        SuitePlanner, jobs.index, request, is_restricted=jobs.is_restricted, job_id=job_id, output_paths=output_paths
    )


async def _validate_planner(
    jobs: JobService, planner: SuitePlanner, stop_requested: anyio.Event, listener: SuiteListener
) -> Message | None:
    """Return why the job cannot start, unless the cause is the request or the suite."""
    try:
        async with cancel_on_event(stop_requested):
            for note in await planner.validate_plan(jobs.executor, dry_run=False):
                listener.on_note(note)
    except UnavailableError as error:
        return error.to_message()
    return Message("suite-jobs.cancelled-before-start") if stop_requested.is_set() else None


async def _run_with_progress(
    jobs: JobService, scheduler: JobScheduler, stop_requested: anyio.Event, listener: SuiteListener
) -> Job:
    async def report_progress() -> None:
        while True:
            listener.on_progress(scheduler.job)
            await anyio.sleep(_PROGRESS_INTERVAL_SECONDS)

    async with open_background_group() as task_group, call_on_event(stop_requested, scheduler.cancel_job):
        task_group.start_soon(report_progress)
        job = await jobs.run_job(scheduler)
    listener.on_progress(job)
    return job
