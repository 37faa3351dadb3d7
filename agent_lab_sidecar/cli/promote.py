"""The `promote` command."""

from pathlib import Path

import click

from ..common.messages import Message
from ..replay.request import ReplayRequest
from ..store.index import RunIndex
from ..store.store import Store
from ..suite.promotion import promote_run
from ..suite.start_state_export import FileSelection
from .job_options import validate_request
from .options import start_directory_option
from .output import json_option, print_json, print_note, print_text


@click.command("promote")
@click.argument("run_id", metavar="RUN")
@click.option(
    "--suite",
    "suite_path",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The suite to add the task to. It is created if it does not exist.",
)
@click.option("--name", "task_name", metavar="NAME", help="The task's name. By default, the first words of its title.")
@start_directory_option
@click.option("--setup", metavar="CMD", multiple=True, help="A setup command. By default, inferred from the lockfiles.")
@click.option(
    "--leave-out", "exclude_patterns", metavar="PATTERN", multiple=True, help="Exclude these files (.gitignore syntax)."
)
@click.option(
    "--allow",
    "allow_patterns",
    metavar="PATTERN",
    multiple=True,
    help="Include these files even if they appear to contain a secret.",
)
@json_option
def promote_command(
    run_id: str,
    suite_path: Path,
    task_name: str | None,
    workspace: Path | None,
    setup: tuple[str, ...],
    exclude_patterns: tuple[str, ...],
    allow_patterns: tuple[str, ...],
    as_json: bool,
) -> None:
    """Add a run to a suite as a task that can be committed: prompts, start state, checks and recording."""
    validate_request(ReplayRequest(setup=setup))
    store, selection = Store(), FileSelection(exclude_patterns, allow_patterns)
    result = promote_run(RunIndex(store), store.masker, run_id, suite_path, task_name, workspace, selection, setup)
    for note in result.notes:
        print_note(note)
    if as_json:
        print_json(result)
    else:
        tasks_directory = (suite_path.parent / result.directory).parent
        print_text(Message("cli.task-promoted", task=result.task, suite_path=suite_path, directory=tasks_directory))
