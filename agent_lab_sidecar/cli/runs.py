"""The `list`, `show` and `rm` commands."""

import click

from ..common.codec import encode_json
from ..common.messages import Message
from ..common.text import make_excerpt
from ..records.faults import get_run_fault
from ..records.run import Run
from ..records.summary import RunSummary
from ..runs.operations import get_run, list_runs, remove_run
from ..runs.search import get_age_ms
from ..store.index import RunIndex
from ..store.store import Store
from .formatting import format_age, format_columns, print_problems
from .output import json_option, print_json, print_text


@click.command("list")
@click.option(
    "--search", default="", metavar="WORDS", help="Search the id, task, variant, title, prompt and directory."
)
@click.option("--task", "task_key", metavar="KEY", help="List only this task's runs.")
@click.option("--variant", metavar="KEY", help="List only this variant's runs.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="List only the newest N runs.")
@json_option
def list_command(search: str, task_key: str | None, variant: str | None, limit: int | None, as_json: bool) -> None:
    """List the runs, newest first."""
    run_list = list_runs(RunIndex(Store()), search=search, task_key=task_key, variant=variant, limit=limit)
    print_problems(run_list.problems)
    if as_json:
        print_json(run_list)
    elif run_list.total:
        header = ("RUN", "AGE", "TASK", "VARIANT", "END", "CALLS", "TOKENS", "TITLE")
        print_text(format_columns([header, *map(_format_list_row, run_list.runs)]))
        if len(run_list.runs) < run_list.total:
            print_text(Message("cli.run-page", visible_count=len(run_list.runs), total_count=run_list.total))
    else:
        print_text(Message("cli.no-matching-runs" if search or task_key or variant else "cli.no-runs"))


@click.command("show")
@click.argument("run_id", metavar="RUN")
@json_option
def show_command(run_id: str, as_json: bool) -> None:
    """Show a run: its prompt, calls and final reply. --json includes the calls' full text."""
    run = get_run(RunIndex(Store()), run_id)
    if as_json:
        print_json(run)
    else:
        sections = [_format_fields(run), f"Prompt\n{run.prompt}", _format_calls(run), f"Final reply\n{run.final_text}"]
        print_text("\n\n".join(sections))


@click.command("rm")
@click.argument("run_id", metavar="RUN")
@json_option
def rm_command(run_id: str, as_json: bool) -> None:
    """Remove a run and its stored command results. DSH's session is not removed."""
    removed = remove_run(RunIndex(Store()), run_id)
    if as_json:
        print_json(removed)
    else:
        print_text(Message("cli.run-removed", run_id=removed.id))
        if removed.note:
            print_text(removed.note)


def _format_list_row(run: RunSummary) -> tuple[str, ...]:
    end_state = "superseded" if run.superseded else "could-not-run" if run.fault else run.end_reason or "open"
    metrics = f"{run.stats.tool_calls:,}", f"{run.stats.total_tokens:,}"
    title = make_excerpt(run.title or run.prompt, 60)
    return run.id, format_age(get_age_ms(run.updated_at)), run.task_key, run.variant, end_state, *metrics, title


def _format_fields(run: Run) -> str:
    stats, fault = run.stats, get_run_fault(run)
    fields = [
        ("Run", f"{run.id}  {run.title}"),
        ("Task", run.task_key),
        ("Variant", run.variant),
        ("Session", run.session.id),
        ("Directory", run.session.cwd),
        ("Commands", ", ".join(make_excerpt(command.text, 60) for command in run.commands)),
        ("Replay of", run.replay.baseline_id if run.replay else None),
        ("End", run.end_reason or "open"),
        ("Could not run", fault.to_message() if fault else None),
        ("Calls", Message("cli.call-counts", call_count=stats.tool_calls, failure_count=stats.failures)),
        ("Tokens", Message("cli.token-counts", token_count=stats.total_tokens, cached_count=stats.cache_read_tokens)),
        ("Duration", Message("cli.run-duration", seconds=stats.duration_ms / 1000, step_count=stats.steps)),
        *((change.kind.capitalize(), change.path) for change in run.files.changes or ()),
        *(("Note", note) for note in (*run.notes, run.files.problem)),
    ]
    return format_columns((label, text) for label, text in fields if text)


def _format_calls(run: Run) -> str:
    depths_by_call_id: dict[str | None, int] = {}
    rows = []
    for number, call in enumerate(run.trace, 1):
        depth = depths_by_call_id[call.call_id] = depths_by_call_id.get(call.parent, -1) + 1
        arguments = make_excerpt(call.args if isinstance(call.args, str) else encode_json(call.args).decode(), 100)
        rows.append((str(number), call.outcome, f"{'  ' * min(depth, 10)}{call.name} {arguments}"))
    return f"Calls\n{format_columns(rows)}" if rows else "No calls"
