"""Prints a job: its progress on stderr, and its outcome on stdout."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..common.messages import Message
from ..jobs.state import Job, TrialStatus
from .output import escape_for_terminal, print_text

_UNFINISHED_STATES = ("queued", "running")


@contextmanager
def show_job_progress() -> Iterator[Callable[[Job], None]]:
    """Yield a function to call with each new state of a job. The progress bar appears at its first call."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    printed_attempts: dict[int, int] = {}

    def show_progress(job: Job) -> None:
        if not progress.task_ids:
            print_text(Message("jobs.running", job_id=job.id), err=True)
            progress.add_task("")
            progress.start()
        finished_trials = [trial for trial in job.trials if trial.state not in _UNFINISHED_STATES]
        for trial in finished_trials:
            if printed_attempts.get(trial.number) != trial.attempts:
                printed_attempts[trial.number] = trial.attempts
                line = f"[{len(printed_attempts)}/{len(job.trials)}] {_format_state(trial)}: {_format_subject(trial)}"
                console.print(escape_for_terminal(line))
        description = Message(
            "jobs.progress",
            running_count=sum(trial.state == "running" for trial in job.trials),
            call_count=sum(trial.calls for trial in job.trials),
            token_count=job.spent_tokens,
        )
        (task_id,) = progress.task_ids
        progress.update(task_id, total=len(job.trials), completed=len(finished_trials), description=description)

    try:
        yield show_progress
    finally:
        if progress.live.is_started:
            progress.stop()


def format_job_line(job: Job) -> str:
    """Return `job` as one line of a list."""
    counts = ", ".join(f"{count} {state}" for state, count in Counter(map(_format_state, job.trials)).items())
    return f"{job.id}  {job.state}  {counts}  {job.spent_tokens:,} tokens  {job.title}"


def print_job(job: Job) -> None:
    """Print `job` with the result of each trial, and how to resume it."""
    print_text(format_job_line(job))
    for trial in job.trials:
        print_text(f"  {trial.number}. {_format_state(trial)}  {trial.run_id or '-'}  {_format_subject(trial)}")
        result = trial.result
        for failed_check in result.failed_checks if result else ():
            print_text(f"     {failed_check}")
        if result and result.fault:
            print_text(f"     {result.fault.to_message()}")
    if job.state not in ("running", "finished"):
        options = " --max-tokens N --max-minutes N" if job.state == "out-of-budget" else ""
        print_text(Message("jobs.resume-hint", command=f"agent-lab jobs {job.id} --resume{options}"))


def _format_state(trial: TrialStatus) -> str:
    return "passed (unchecked)" if trial.state == "passed" and trial.result and trial.result.unchecked else trial.state


def _format_subject(trial: TrialStatus) -> str:
    return f"{trial.arm or trial.variant}  {trial.title}"
