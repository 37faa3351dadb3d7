"""The start state of a task: that of its first recording, until the user chooses another.

A state consists of the files that the agent started from, after any setup, and the user's edits between the turns.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..common.codec import Record, decode_json, encode_indented
from ..common.errors import InvalidInputError, LabError, NotFoundError
from ..common.filesystem import write_atomically
from ..common.messages import Message
from ..records.run import Run
from ..records.summary import RunSummary, format_edit_id
from ..snapshots.store import SnapshotStore
from ..store.index import RunIndex
from ..store.store import Store, require_safe_name
lazy from ..snapshots.content_digest import compute_content_digests
lazy from .edit_digest import compute_edit_digest

_StateIds = tuple[str, ...]
"""The id of a start snapshot, followed by the ids of the user's edits."""


class _StartStateFile(Record, frozen=True, omit_defaults=True):
    """The content of `start-states/<task key>.json`."""

    snapshot: str
    user_edits: tuple[str, ...] = ()
    digest: str | None = None
    """Identifies the state after its snapshots are deleted."""


def _get_path(store: Store, task_key: str) -> Path:
    return store.start_states_directory / f"{require_safe_name(task_key, 'task key')}.json"


def _read_start_state(store: Store, task_key: str) -> _StartStateFile | None:
    """An unreadable file counts as absent: the task then has its first start state, and can be given another."""
    with suppress(OSError, InvalidInputError):
        path = _get_path(store, task_key)
        content: _StartStateFile = decode_json(path.read_bytes(), _StartStateFile, str(path))
        return content
    return None


def _write_start_state(store: Store, task_key: str, ids: _StateIds, digest: str | None) -> None:
    write_atomically(_get_path(store, task_key), encode_indented(_StartStateFile(ids[0], ids[1:], digest)))


def _find_first_run(runs: Iterable[RunSummary], stored_ids: set[str]) -> RunSummary | None:
    """Prefer a snapshot in `stored_ids`, from which trials can start, and a run that did not get a chosen directory."""
    return min(
        (run for run in runs if run.start_snapshot),
        key=lambda run: (run.start_snapshot not in stored_ids, _has_start_directory(run), run.created_at, run.id),
        default=None,
    )


def _list_state_ids(runs: Sequence[RunSummary]) -> dict[str, _StateIds]:
    """Return the state of each of `runs` that has one, by run id.

    A trial lists only the edits that it reached, so it gets the later ones from its baseline or a sibling trial.
    """
    runs = sorted((run for run in runs if run.start_snapshot and not _belongs_to_suite(run)), key=_get_creation_time)
    root_ids: dict[str, str] = {}
    edit_ids_by_root: dict[str, tuple[str, ...]] = {}
    for run in runs:
        baseline_id = (run.replay.baseline_id if run.replay and not _has_start_directory(run) else None) or run.id
        root_id = root_ids[run.id] = root_ids.get(baseline_id, baseline_id)
        edit_ids_by_root[root_id] = max(edit_ids_by_root.get(root_id, ()), run.user_edit_ids, key=len)
    return {run.id: (run.start_snapshot or "", *edit_ids_by_root[root_ids[run.id]]) for run in runs}


def retain_start_state(store: Store, runs: Sequence[RunSummary], new_run: Run) -> None:
    """Keep the start state of the task that has `runs` in `store`, even if `new_run` is older than they are."""
    if not new_run.files.start or not any(new_run.session.created_at < run.created_at for run in runs):
        return
    stored_ids, state_ids = SnapshotStore(store).list_ids(), _list_state_ids(runs)
    first = _find_first_run((run for run in runs if run.id in state_ids and not _has_start_directory(run)), stored_ids)
    if first and first.start_snapshot in stored_ids and not _read_start_state(store, new_run.task_key):
        _write_start_state(store, new_run.task_key, state_ids[first.id], None)


class StartStates:
    """Compares the start states of the runs in `index`, for one operation."""

    def __init__(self, index: RunIndex) -> None:
        self._store, self._cache = index.store, index.open_cache("start_states", str)

    def identify_states(self, runs: Sequence[RunSummary]) -> tuple[dict[str, str], str | None]:
        """Return the start state of each of one task's `runs` by run id, and the task's own, which may have no run.

        A run without a snapshot is omitted, and so is a suite's trial, whose definition covers its start state.
        """
        if not (state_ids := _list_state_ids(runs)):
            return {}, None
        chosen = _read_start_state(self._store, runs[0].task_key)
        chosen_ids = (chosen.snapshot, *chosen.user_edits) if chosen else ()
        distinct_ids = set(filter(None, (*state_ids.values(), chosen_ids)))
        if len(distinct_ids) == 1:
            state = " ".join(distinct_ids.pop())
            return dict.fromkeys(state_ids, state), state
        digests = self._compute_digests(distinct_ids, runs)
        if chosen and chosen.digest:
            digests[chosen_ids] = chosen.digest
        first = _find_first_run((run for run in runs if run.id in state_ids), self._stored_ids)
        task_ids = chosen_ids or (state_ids[first.id] if first else ())
        return {run_id: digests[ids] for run_id, ids in state_ids.items()}, digests[task_ids]

    def select_baseline(self, runs: Sequence[RunSummary]) -> RunSummary:
        """Return the run that replays of the task with `runs`, which are sorted newest first, start from.

        It has the task's start state, if any run does. A recorded session is preferred, then the trial that reached the
        most edits, and then the newest.
        """
        states, task_state = self.identify_states(runs)
        candidates = [run for run in runs if states.get(run.id) == task_state] or runs
        baseline = max(candidates, key=lambda run: (not run.replay, len(run.user_edit_ids) if run.replay else 0))
        if _has_start_directory(baseline) and len(set(states.values())) == 1:
            # A chosen directory may hold the solution, so it never becomes the start state by default.
            return next((run for run in runs if not run.replay), baseline)
        return baseline

    def save_state(self, runs: Sequence[RunSummary], run: RunSummary) -> None:
        """Make the state of `run`, one of a task's `runs`, the task's. The store's lock must be held."""
        ids = _list_state_ids(runs)[run.id]
        digest = self._compute_digests([ids], runs)[ids]
        _write_start_state(self._store, run.task_key, ids, digest if ids[0] in self._digests else None)

    def prepare_removal(self, runs: Sequence[RunSummary], run_id: str) -> bool:
        """Keep the start state of the task with `runs` once it loses `run_id`. The store's lock must be held.

        Return whether only runs of other start states remain.
        """
        states, task_state = self.identify_states(runs)
        remaining_states = {state for other_id, state in states.items() if other_id != run_id}
        if run_id not in states:
            return False
        if not remaining_states:
            _get_path(self._store, runs[0].task_key).unlink(missing_ok=True)
            return False
        chosen = _read_start_state(self._store, runs[0].task_key)
        if states[run_id] == task_state and (not chosen.digest if chosen else remaining_states != {task_state}):
            self.save_state(runs, next(run for run in runs if run.id == run_id))
        return task_state not in remaining_states

    def _compute_digests(self, states: Collection[_StateIds], runs: Sequence[RunSummary]) -> dict[_StateIds, str]:
        """Return the digest of each of `states`. A missing or damaged snapshot equals only itself."""
        digests: dict[str, str] = {}
        if snapshot_ids := ({ids[0] for ids in states} - self._digests.keys()) & self._stored_ids:
            with suppress(LabError):
                digests |= compute_content_digests(self._store, snapshot_ids)
        edit_ids = {edit_id for ids in states for edit_id in ids[1:]} - self._digests.keys()
        for run in runs:
            if not edit_ids.isdisjoint(run.user_edit_ids):
                edit_ids.difference_update(run.user_edit_ids)
                with suppress(LabError):
                    for edit in self._store.read_run(run.id, replies=False).files.user_edits:
                        digests[format_edit_id(edit)] = compute_edit_digest(self._store, edit)
        self._digests.update(digests)
        self._cache.save((key, "", 0, digest) for key, digest in digests.items())
        return {ids: " ".join(filter(None, (self._digests.get(key, key) for key in ids))) for ids in states}

    @cached_property
    def _digests(self) -> dict[str, str]:
        return self._cache.load()

    @cached_property
    def _stored_ids(self) -> set[str]:
        try:
            return SnapshotStore(self._store).list_ids()
        except LabError:
            return set()


def _get_creation_time(run: RunSummary) -> int:
    return run.created_at


def _has_start_directory(run: RunSummary) -> bool:
    return bool(run.replay and run.replay.has_start_directory)


def _belongs_to_suite(run: RunSummary) -> bool:
    return not _has_start_directory(run) and bool(run.definition or (run.replay and run.replay.kind == "suite"))


def find_baseline(index: RunIndex, task_key: str) -> RunSummary:
    """Return the run in `index` that replays of `task_key` start from. It must have the task's start state."""
    if not (runs := index.get_listing().by_task.get(task_key)):
        raise NotFoundError(Message("records.task-not-found", task_key=task_key))
    start_states = StartStates(index)
    states, task_state = start_states.identify_states(runs)
    if states and task_state not in states.values():
        raise InvalidInputError(Message("tasks.start-state-without-run", task_key=task_key))
    return start_states.select_baseline(runs)
