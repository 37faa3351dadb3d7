"""agent-lab jobs"""

from contextlib import closing
from typing import NoReturn

import anyio
import click

from ..common.codec import Record
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..jobs.limits import Budget
from ..jobs.state import Job
from ..jobs.store import JobStore
from ..records.summary import RunSummary, summarize_run
from ..store.store import Store
from ..suite.results import SuiteReport
from .job_options import scheduler_option, validate_request
from .options import get_profile_option, max_minutes_option, max_tokens_option, profile_option
from .output import json_option, print_json, print_text
from .progress import format_job_line, print_job
lazy from .job_runner import bind_resume, run_job
lazy from .suite_output import format_suite_report

EXIT_CODES_BY_VERDICT = frozendict({"passed": 0, "failed": 1, "regressed": 1, "could-not-run": 2})


class JobOutput(Record, frozen=True, omit_defaults=True):
    """What `--json` prints when a job has stopped."""

    runs: list[RunSummary]
    job: Job
    report: SuiteReport | None = None


@click.command("jobs")
@click.argument("job_id", metavar="[JOB]", required=False)
@click.option("--cancel", is_flag=True, help="Stop the job, in whichever process it runs.")
@click.option("--trial", "trial_number", type=int, metavar="N", help="With --cancel: stop only this trial.")
@click.option("--resume", is_flag=True, help="Run the trials that have no result yet.")
@profile_option
@scheduler_option
@max_tokens_option
@max_minutes_option
@json_option
def jobs_command(
    job_id: str | None,
    cancel: bool,
    trial_number: int | None,
    resume: bool,
    scheduler_address: str | None,
    max_tokens: int | None,
    max_minutes: float | None,
    as_json: bool,
) -> None:
    """List jobs, or show, cancel or resume one.

    A resumed job exits as the command that started it would.
    """
    if (cancel or resume) and not (job_id and cancel != resume):
        raise InvalidInputError(Message("jobs.cancel-or-resume"))
    if (trial_number is not None and not cancel) or ((max_tokens or max_minutes or scheduler_address) and not resume):
        raise InvalidInputError(Message("jobs.misplaced-option"))
    if get_profile_option() and not resume:
        raise InvalidInputError(Message("cli.profile-without-resume"))
    store = Store()
    with closing(JobStore(store)) as job_store:
        if not job_id:
            page = job_store.get_page()
            text = "\n".join(map(format_job_line, page.jobs)) or Message("jobs.none")
            return print_json(page) if as_json else print_text(text)
        if cancel:
            job_store.request_cancel(job_id, trial_number)
            print_text(Message("jobs.cancel-requested"), err=True)
        job = job_store.read_job(job_id)
    if resume:
        overrides = validate_request(Budget(max_tokens, max_minutes))
        budget = None if overrides == Budget() else job.budget.override(overrides)
        job = anyio.run(run_job, store, bind_resume(job_id, budget), scheduler_address, None, job_id)
        exit_with_job(store, job, as_json=as_json)
    return print_json(job) if as_json else print_job(job)


def exit_with_job(store: Store, job: Job, *, as_json: bool) -> NoReturn:
    """Print the stopped `job` of `store`, and exit. If the job has a report, its verdict decides the exit code."""
    with closing(JobStore(store)) as job_store:
        report = job_store.read_report(job.id, SuiteReport)
    if as_json:
        run_ids = [trial.run_id for trial in job.trials if trial.run_id and store.get_run_path(trial.run_id).exists()]
        print_json(JobOutput([summarize_run(store.read_run(run_id)) for run_id in run_ids], job, report))
    elif report:
        print_text(format_suite_report(report))
    else:
        print_job(job)
    exit_code = 2 if job.state != "finished" else 0
    click.get_current_context().exit(EXIT_CODES_BY_VERDICT[report.verdict] if report else exit_code)
