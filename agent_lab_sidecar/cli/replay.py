"""agent-lab replay"""

from pathlib import Path
from typing import Any

import anyio
import click

from ..common.messages import Message
from ..jobs.limits import DEFAULT_CONCURRENCY, Budget
from ..replay.request import ReplayEstimate, ReplayRequest
from ..service.jobs import JobClient
from ..store.store import Store
from ..trials.spec import DEFAULT_TIMEOUT_MINUTES
from .connection import connect_to_lab
from .job_options import scheduler_option, validate_request
from .job_runner import run_job
from .jobs import exit_with_job
from .options import (
    live_tools_option,
    max_minutes_option,
    max_tokens_option,
    profile_option,
    split_tool_names,
    start_directory_option,
)
from .output import json_option, print_json, print_text


@click.command("replay")
@click.argument("runs", metavar="RUN...", nargs=-1)
@click.option("--task", "tasks", metavar="KEY", multiple=True, help="Also replay this task from its start state.")
@click.option("--variant", "variants", metavar="KEY", multiple=True, help="provider/model@effort[#preset].")
@click.option("--repeats", type=int, default=1, metavar="N", help="Trials per run and variant.")
@click.option("--prompt", "prompts", metavar="TEXT", multiple=True, help="Replace the prompts; give one per turn.")
@click.option("--system-prompt", metavar="TEXT", help="Append this to the system prompt.")
@start_directory_option
@click.option("--setup", metavar="CMD", multiple=True, help="Run this in each copy first, such as `npm ci`.")
@click.option("--recorded-model", is_flag=True, help="Let the recorded replies drive the real tools. Needs no key.")
@click.option("--from-step", type=int, metavar="N", help="Play N steps from the recording, then call the model.")
@click.option(
    "--recorded-tools",
    metavar="NAMES",
    multiple=True,
    callback=split_tool_names,
    help="Answer these tools from the recording: a,b.",
)
@live_tools_option
@click.option(
    "--timeout",
    "timeout_minutes",
    type=float,
    default=DEFAULT_TIMEOUT_MINUTES,
    metavar="MINUTES",
    show_default=True,
    help="The timeout of each trial.",
)
@profile_option
@scheduler_option
@click.option(
    "--concurrency",
    type=int,
    metavar="N",
    help=f"Concurrent trials. By default {DEFAULT_CONCURRENCY}, or with --scheduler the workers' threads.",
)
@max_tokens_option
@max_minutes_option
@click.option("--dry-run", is_flag=True, help="Validate and estimate the cost, but start nothing.")
@json_option
def replay_command(
    workspace: Path | None,
    scheduler_address: str | None,
    max_tokens: int | None,
    max_minutes: float | None,
    dry_run: bool,
    as_json: bool,
    **fields: Any,
) -> None:
    """Run a recorded task again, in a copy of the files as they were before it.

    Exits 0 if every trial ran, whether or not it passed its checks, and 2 if one could not.
    """
    store = Store()
    fields["prompts"] = fields["prompts"] or None
    workspace_path = str(workspace.resolve()) if workspace else None
    request = validate_request(
        ReplayRequest(**fields, workspace=workspace_path, budget=Budget(max_tokens, max_minutes))
    )
    for run_id in request.runs:
        store.read_run(run_id)  # A mistyped id need not wait for DSH to start.

    async def print_estimate(jobs: JobClient) -> ReplayEstimate:
        estimate = await jobs.estimate_replay(request)
        summary = Message(
            "replay.estimate", trial_count=estimate.trials, tokens=estimate.tokens, seconds=estimate.duration_ms / 1000
        )
        print_text("\n".join((summary, *estimate.notes)), err=as_json or not dry_run)
        return estimate

    async def estimate_only() -> None:
        async with connect_to_lab(store, scheduler_address=scheduler_address) as lab:
            estimate = await print_estimate(lab.jobs)
            if as_json:
                print_json(estimate)

    if dry_run:
        anyio.run(estimate_only)
    else:
        job = anyio.run(run_job, store, lambda jobs: jobs.start_replay(request), scheduler_address, print_estimate)
        exit_with_job(store, job, as_json=as_json)
