"""The `import` and `export` commands."""

import sys
import time
from pathlib import Path

import click

from ..common.ci_commands import escape_ci_commands_in_json
from ..common.messages import Message
from ..common.text import add_label, make_excerpt
from ..runs.exporter import export_run
from ..runs.importer import ProgressCallback, import_paths
from ..store.store import Store
from .formatting import format_columns
from .output import json_option, print_error, print_json, print_note, print_text


@click.command("import")
@click.argument("paths", nargs=-1, required=True, metavar="PATH|SESSION_ID...")
@json_option
@click.pass_context
def import_command(ctx: click.Context, paths: tuple[str, ...], as_json: bool) -> None:
    """Import DSH session logs, ATIF trajectories and run files, or directories of them.

    A session id is looked up in $DSH_HOME/sessions. If a file cannot be read, the others are still imported and the
    exit code is 2.
    """
    store = Store()
    result = import_paths(store, paths, store.masker, _create_progress_printer())
    if as_json:
        print_json(result)
    else:
        if result.runs:
            rows = [
                (run.id, run.task_key, run.variant, make_excerpt(run.title or run.prompt, 60)) for run in result.runs
            ]
            print_text(format_columns([("RUN", "TASK", "VARIANT", "TITLE"), *rows]))
        for task_key in result.checks:
            print_text(Message("cli.checks-imported", task_key=task_key))
    for note in result.notes:
        print_note(note)
    for problem in result.problems:
        print_error(add_label(problem.file, problem.cause))
    if result.problems:
        ctx.exit(2)


@click.command("export")
@click.argument("run_id", metavar="RUN")
@click.option(
    "--output",
    "-o",
    "output_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write to this file instead of stdout.",
)
@json_option
def export_command(run_id: str, output_path: Path | None, as_json: bool) -> None:
    """Write a run as an ATIF v1.8 trajectory. The output is JSON with or without --json."""
    trajectory = export_run(Store(), run_id)
    if output_path:
        output_path.write_bytes(trajectory)
        print_text(Message("cli.file-written", path=output_path), err=True)
    if as_json or not output_path:
        click.echo(escape_ci_commands_in_json(trajectory), nl=False)


def _create_progress_printer() -> ProgressCallback:
    """Return a callback that redraws one line on a terminal, and otherwise prints a line every few seconds."""
    is_terminal = sys.stderr.isatty()
    interval_seconds = 0.1 if is_terminal else 5
    last_printed_at = time.monotonic()

    def print_progress(processed_count: int, file_count: int) -> None:
        nonlocal last_printed_at
        is_complete = processed_count == file_count
        if file_count > 1 and (is_complete or time.monotonic() - last_printed_at > interval_seconds):
            last_printed_at = time.monotonic()
            message = Message("cli.import-progress", processed_count=processed_count, file_count=file_count)
            click.echo(message + ("\r" if is_terminal and not is_complete else "\n"), err=True, nl=False)

    return print_progress
