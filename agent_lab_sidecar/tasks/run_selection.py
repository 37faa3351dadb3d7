"""Selects the run that the gate grades."""

from collections.abc import Sequence
from typing import NamedTuple

from ..common.errors import InvalidInputError, NotFoundError, StoreError
from ..common.messages import NO_MESSAGE, Message, join_messages
from ..records.run import Run
from ..records.summary import FileProblem, RunSummary
from ..records.task_aliases import AliasMatch
from ..runs.search import filter_by_variant
from ..store.store import Store
from .checks_lookup import ChecksLookup
lazy from ..store.index import RunIndex
lazy from ..workspace.start_states import StartStates


class RunSelector(NamedTuple):
    """Selects the run `run_id`, or else the latest run of `task_key` and `variant`."""

    run_id: str | None = None
    task_key: str | None = None
    variant: str | None = None


class SelectedRun(NamedTuple):
    """A run, with what was found while selecting it."""

    run: Run
    problems: Sequence[FileProblem] = ()
    has_other_start_state: bool = False


def select_run(store: Store, selector: RunSelector, lookup: ChecksLookup, index: RunIndex | None = None) -> SelectedRun:
    """Return the run of `selector` in `store`. `lookup` matches the runs that have another task key.

    Without `index`, one is opened only to find a latest run, because importing SQLite is slow.
    """
    run_id, task_key, variant = selector
    if run_id and not task_key and not variant:
        return SelectedRun(store.read_run(run_id))
    if task_key and variant and not run_id:
        return _find_latest_run(index or RunIndex(store), task_key, variant, lookup)
    raise InvalidInputError(Message("tasks.invalid-run-selection"))


def _find_latest_run(index: RunIndex, task_key: str, variant: str, lookup: ChecksLookup) -> SelectedRun:
    listing = index.get_task_listing(task_key)
    own_runs = listing.by_task.get(task_key, [])
    # The runs under a prompt key are in the task listing only if that key is `task_key`.
    if not own_runs or any(run.prompt_keys[:1] not in ((), (task_key,)) for run in own_runs):
        listing = index.get_listing()
    runs, ambiguous_ids = _list_matching_runs([run for run in listing.runs if not run.superseded], task_key, lookup)
    task_keys = {None, task_key, *(run.task_key for run in runs)}
    if problems := [problem for problem in listing.problems if problem.task_key in task_keys]:
        message = join_messages(
            problems[0].message,
            Message("tasks.latest-run-unreadable", task_key=task_key),
            Message("tasks.more-unreadable-files", file_count=len(problems) - 1) if problems[1:] else NO_MESSAGE,
        )
        raise StoreError(message, problems[0].remedy)
    if not runs:
        raise NotFoundError(Message("tasks.no-runs", task_key=task_key, directory=index.store.runs_directory))
    variant_runs = filter_by_variant(runs, variant)
    if not variant_runs:
        variants = sorted({run.variant for run in runs})
        raise NotFoundError(Message("tasks.variant-not-found", task_key=task_key, variant=variant, variants=variants))
    if len(variant_runs) > 1 and not variant_runs[-1].updated_at:
        raise InvalidInputError(Message("tasks.latest-run-ambiguous", run_id=variant_runs[-1].id, task_key=task_key))
    latest, has_other_start_state = variant_runs[0], False
    if latest.id in ambiguous_ids:
        raise lookup.build_ambiguity_error(latest.id, latest.task_key, task_key)
    if latest.start_snapshot:
        states, task_state = StartStates(index).identify_states(listing.by_task[latest.task_key])
        has_other_start_state = states.get(latest.id, task_state) != task_state
    return SelectedRun(index.store.read_run(latest.id), listing.problems, has_other_start_state)


def _list_matching_runs(
    runs: Sequence[RunSummary], task_key: str, lookup: ChecksLookup
) -> tuple[list[RunSummary], set[str]]:
    """Return the `runs` that may belong to `task_key`, and the ids of those for which that is ambiguous."""
    aliases = {
        run.id: match
        for run in runs
        if run.task_key != task_key and run.prompt_keys and (match := lookup.match_run(run, task_key)) < AliasMatch.NONE
    }
    own_runs = [run for run in runs if run.task_key == task_key]
    # This store may have given the key to another project than the store that has the checks.
    if aliases and all(run.prompt_keys and lookup.match_run(run, task_key) == AliasMatch.NONE for run in own_runs):
        own_runs = []
    run_ids = {*aliases, *(run.id for run in own_runs)}
    ambiguous_ids = {run_id for run_id, match in aliases.items() if match == AliasMatch.AMBIGUOUS}
    return [run for run in runs if run.id in run_ids], ambiguous_ids
