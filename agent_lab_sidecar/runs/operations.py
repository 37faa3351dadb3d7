"""Lists, reads, moves and removes runs."""

import re
import shutil

import msgspec

from ..common.codec import Record, decode_json, encode_item_per_line
from ..common.errors import NotFoundError, StoreError
from ..common.filesystem import write_atomically
from ..common.messages import Message, join_messages
from ..common.pagination import get_page
from ..records.run import Run
from ..records.summary import FileProblem, RunSummary, summarize_run
from ..store.check_files import get_evidence_directory
from ..store.index import RunIndex
from ..store.run_format import decode_run
from ..store.write_lock import lock_store
from ..workspace.start_states import StartStates, retain_start_state
from .prompt_search import search_full_prompts
from .search import build_matcher, filter_by_variant


class RunList(Record, frozen=True):
    """One page of runs."""

    runs: list[RunSummary]
    total: int
    """The number of matching runs on all pages."""
    problems: list[FileProblem]


class RemovedRun(Record, frozen=True, omit_defaults=True):
    """Identifies a run that was removed."""

    id: str
    note: Message | None = None
    """Set if no remaining run of its task has the task's start state."""


def list_runs(
    index: RunIndex,
    *,
    search: str = "",
    task_key: str | None = None,
    variant: str | None = None,
    offset: int = 0,
    limit: int | None = None,
) -> RunList:
    """Return the page at `offset` of the runs that match `search`, `task_key` and `variant`, newest first.

    Each term of `search` must occur in the id, task, variant, title, prompt, session id or working directory.
    """
    listing = index.get_listing()
    runs = listing.runs
    if task_key:
        runs = [run for run in runs if run.task_key == task_key]
    if variant:
        runs = filter_by_variant(runs, variant)
    if matcher := build_matcher(search):
        prompt_matches = search_full_prompts(index, listing, runs, search)

        def matches_search(run: RunSummary) -> bool:
            prompt = prompt_matches.get(run.id, run.prompt)
            return matcher(run.id, run.task_key, run.variant, run.title, prompt, run.session_id, run.cwd or "")

        runs = list(filter(matches_search, runs))
    return RunList(get_page(runs, offset, limit), len(runs), listing.problems)


def get_run(index: RunIndex, run_id: str) -> Run:
    """Return the full run `run_id`."""
    return index.store.read_run(run_id)


def remove_run(index: RunIndex, run_id: str) -> RemovedRun:
    """Remove the run `run_id`, even if it is unreadable, and its evidence. `gc` removes snapshots and copies."""
    store = index.store
    with lock_store(store):
        try:
            note = _prepare_removal(index, run_id)
            store.remove_run(run_id)
        except OSError as error:
            path = store.get_run_path(run_id)
            raise StoreError(Message("runs.remove-failed", path=path, reason=error.strerror)) from None
    shutil.rmtree(get_evidence_directory(store, run_id), ignore_errors=True)
    return RemovedRun(run_id, note)


def _prepare_removal(index: RunIndex, run_id: str) -> Message | None:
    """Keep the start state of the task that loses `run_id`, and return a note if no other run has that state."""
    listing = index.get_listing()
    task_key = next((run.task_key for run in listing.runs if run.id == run_id), "")
    if not StartStates(index).prepare_removal(listing.by_task.get(task_key, []), run_id):
        return None
    message = Message("tasks.start-state-without-run", task_key=task_key)
    return join_messages(message, message.get_remedy())


def move_run(index: RunIndex, run_id: str, task_key: str) -> RunSummary:
    """Move the run `run_id` to `task_key`. Only `taskKey` is rewritten, so a 0.4 run file keeps its format."""
    store, path = index.store, index.store.get_run_path(run_id)
    if not re.fullmatch(r"task-[0-9a-f]{12}", task_key) and task_key not in index.get_listing().by_task:
        raise NotFoundError(Message("records.task-not-found", task_key=task_key))
    with lock_store(store):
        previous_key = store.read_run(run_id).task_key
        fields: dict[str, msgspec.Raw] = decode_json(path.read_bytes(), dict[str, msgspec.Raw], str(path))
        data = b"".join(encode_item_per_line(fields | {"taskKey": task_key}))
        moved_run = decode_run(data, str(path))
        if previous_key != task_key:
            _prepare_removal(index, run_id)
        retain_start_state(store, index.get_listing().by_task.get(task_key, []), moved_run)
        write_atomically(path, data)
    return summarize_run(moved_run)
