"""agent-lab run"""

from pathlib import Path
from typing import Any

import anyio
import click

from ..analysis.gate_types import MAX_REPEATS
from ..jobs.limits import Budget
from ..reports.suite_files import ReportFiles
from ..service.suite_command import SuiteListener, dry_run_suite, guard_report_files, run_suite
from ..store.store import Store
from ..suite.estimate import SuiteEstimate
from ..suite.request import MAX_CONCURRENCY, SuiteRequest
from ..suite.results import SuiteReport
from .connection import abort_on_event, open_in_process_lab
from .job_options import scheduler_option, validate_request
from .jobs import EXIT_CODES_BY_VERDICT
from .options import live_tools_option, max_minutes_option, max_tokens_option, profile_option
from .output import json_option, print_json, print_note, print_text
from .progress import show_job_progress
from .signals import catch_stop_signals
from .suite_output import format_suite_estimate, format_suite_report

_PATH = click.Path(path_type=Path, readable=False)


@click.command("run")
@click.argument("suite", type=_PATH)
@click.option("--task", "tasks", metavar="NAME", multiple=True, help="Run only these tasks. * matches any text.")
@click.option("--variant", "variants", metavar="NAME", multiple=True, help="Run only these, and the baseline.")
@click.option("--repeats", type=click.IntRange(1, MAX_REPEATS), metavar="N", help="Override the suite's repeats.")
@click.option("--recorded-model", is_flag=True, help="Play each task's recording with real tools. Needs no key.")
@live_tools_option
@click.option("--baseline", type=_PATH, metavar="DIR", help="Compare with the --out directory of an earlier job.")
@click.option("--baseline-variant", metavar="NAME", help="Which of that job's variants, if it has several.")
@click.option("--out", type=_PATH, metavar="DIR", help="Write the runs and the verdict here.")
@click.option("--junit", type=_PATH, metavar="FILE", help="Write the verdict as JUnit XML.")
@click.option("--markdown", type=_PATH, metavar="FILE", help="Write the verdict as Markdown.")
@click.option("--html", type=_PATH, metavar="FILE", help="Write the matrix and the comparisons as one HTML file.")
@profile_option
@scheduler_option
@click.option("--concurrency", type=click.IntRange(1, MAX_CONCURRENCY), metavar="N", help="Concurrent trials.")
@max_tokens_option
@max_minutes_option
@click.option("--resume", "job_id", metavar="JOB", help="Resume a job that has stopped.")
@click.option("--dry-run", is_flag=True, help="Validate and estimate the cost, but start nothing.")
@json_option
@click.pass_context
def run_command(
    ctx: click.Context,
    /,
    suite: Path,
    baseline: Path | None,
    out: Path | None,
    junit: Path | None,
    markdown: Path | None,
    html: Path | None,
    scheduler_address: str | None,
    max_tokens: int | None,
    max_minutes: float | None,
    job_id: str | None,
    dry_run: bool,
    as_json: bool,
    **fields: Any,
) -> None:
    """Run a suite's tasks under its variants, and test them against the baseline.

    Exits 0 if the gate passed, 1 if it failed or found a regression, and 2 if it could not run.
    """
    store, files, budget = Store(), ReportFiles(out, junit, markdown, html), Budget(max_tokens, max_minutes)
    request = SuiteRequest(str(suite), baseline=str(baseline) if baseline else None, budget=budget, **fields)
    with guard_report_files(store, request, files, job_id, dry_run=dry_run):
        validate_request(budget)
        outcome = anyio.run(_run_in_lab, store, request, files, job_id, scheduler_address, dry_run)
    if as_json:
        print_json(outcome)
    else:
        print_text(format_suite_report(outcome) if isinstance(outcome, SuiteReport) else format_suite_estimate(outcome))
    ctx.exit(EXIT_CODES_BY_VERDICT[outcome.verdict] if isinstance(outcome, SuiteReport) else 0)


async def _run_in_lab(
    store: Store,
    request: SuiteRequest,
    files: ReportFiles,
    job_id: str | None,
    scheduler_address: str | None,
    dry_run: bool,
) -> SuiteReport | SuiteEstimate:
    with catch_stop_signals() as stop_requested, show_job_progress() as show_progress:
        async with open_in_process_lab(store, scheduler_address, job_id) as lab:
            if dry_run:
                async with abort_on_event(stop_requested):
                    return await dry_run_suite(lab.jobs, request, files, job_id)
            listener = SuiteListener(
                on_estimate=lambda estimate: print_text(format_suite_estimate(estimate), err=True),
                on_note=print_note,
                on_progress=show_progress,
            )
            return await run_suite(lab.jobs, request, files, job_id, stop_requested, listener)
