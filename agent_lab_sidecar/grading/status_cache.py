"""Caches the status of every run until one of its dependencies changes."""

import threading
from collections.abc import Iterable
from functools import cache, cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from ..checks.evaluation import evaluate_checks, get_unchecked_status, list_custom_checks
from ..checks.registry import Check
from ..common.codec import encode_json
from ..common.errors import LabError
from ..common.hashing import compute_hex_digest
from ..records.status import Status
from ..records.summary import FileProblem, RunSummary
from ..snapshots.database import get_database_path
from ..snapshots.store import SnapshotStore
from ..store.check_files import get_checks_path, read_checks, read_run_checks
from ..store.directory_watcher import DirectoryWatcher
from ..store.file_signatures import UNSTABLE, get_signature, get_stable_signature
from ..store.index import RunIndex, RunListing
from ..store.store import Store
from .evidence import StatusEvidence


class TaskState(NamedTuple):
    """The content of a task's checks file. The default is that of a task without one."""

    signature: int = 0
    name: str | None = None
    checks: tuple[Check, ...] = ()
    checks_digest: str = ""
    problem: FileProblem | None = None
    definition: str | None = None


_NO_CHECKS_FILE = TaskState()
_OWN_DEFINITION = TaskState(checks_digest="definition")
"""The state for a run that is graded by the checks in its own file."""


class _StatusEntry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A run's status, and the state of its dependencies when it was graded."""

    status: Status
    run_signature: int
    checks_digest: str
    file_signatures: tuple[tuple[str, int], ...]
    """The other paths that the checks read."""
    snapshot_presence: tuple[tuple[str, bool], ...]


class _DependencyState:
    """The current state of files and snapshots. Each is read once, however many entries depend on it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._get_signature = cache(get_signature)

    def is_current(self, entry: _StatusEntry, run_signature: int, task: TaskState) -> bool:
        """Return whether `entry` is still valid for the run file with `run_signature` and the checks of `task`."""
        if run_signature == UNSTABLE or entry.run_signature != run_signature:
            return False
        if entry.checks_digest != task.checks_digest:
            return False
        # Most entries have no dependency, and testing for that is faster than creating a generator.
        if entry.file_signatures and any(
            self._get_signature(path) != signature for path, signature in entry.file_signatures
        ):
            return False
        return not entry.snapshot_presence or all(
            (snapshot_id in self._snapshot_ids) == was_present for snapshot_id, was_present in entry.snapshot_presence
        )

    @cached_property
    def _snapshot_ids(self) -> set[str]:
        try:
            return SnapshotStore(self._store).list_ids()
        except LabError:
            return set()


class StatusTable:
    """All runs with their statuses, at one point in time."""

    def __init__(self, listing: RunListing, tasks: dict[str, TaskState], statuses: dict[str, Status]) -> None:
        self.listing = listing
        self.statuses = statuses
        self._tasks = tasks

    def get_task(self, task_key: str) -> TaskState:
        """Return the name and the checks of the task `task_key`."""
        return self._tasks.get(task_key, _NO_CHECKS_FILE)

    @cached_property
    def problems(self) -> list[FileProblem]:
        """The run files and checks files that cannot be read."""
        return [*self.listing.problems, *(task.problem for task in self._tasks.values() if task.problem)]


class _StatusCache:
    """The statuses of one index, in memory and in the index file."""

    def __init__(self, index: RunIndex) -> None:
        self._store = index.store
        self._disk_cache = index.open_cache("verdicts", _StatusEntry)
        self._checks_watcher = DirectoryWatcher(index.store.checks_directory)
        self._lock = threading.Lock()
        self._entries: dict[str, _StatusEntry] = {}
        self._tasks: dict[str, TaskState] = {}
        self._file_signatures: dict[str, int] = {}
        self._table: StatusTable | None = None

    def get_table(self, listing: RunListing) -> StatusTable:
        """Return the statuses of the runs in `listing`. Only runs without a current entry are graded."""
        with self._lock:
            tasks = self._load_tasks(listing)
            if self._table is None:
                self._entries = self._entries or self._disk_cache.load()
            elif (
                self._table.listing is listing
                and tasks == self._tasks
                and all(get_signature(path) == signature for path, signature in self._file_signatures.items())
            ):
                return self._table
            self._tasks = tasks
            self._table = None  # If grading is interrupted, the old table must not be returned for the new tasks.
            self._table = StatusTable(listing, tasks, self._update_statuses(listing))
            return self._table

    def _load_tasks(self, listing: RunListing) -> dict[str, TaskState]:
        tasks = {}
        for file_name, signature in self._checks_watcher.get_signatures().items():
            if (task_key := file_name[: -len(".json")]) in listing.by_task:
                task = self._tasks.get(task_key)
                tasks[task_key] = task if task and task.signature == signature else _read_task(self._store, task_key)
        return tasks

    def _update_statuses(self, listing: RunListing) -> dict[str, Status]:
        statuses: dict[str, Status] = {}
        entries, new_rows = {}, []
        # Read before grading, so that a snapshot that is added or removed meanwhile invalidates this table.
        database_path = str(get_database_path(self._store))
        database_signature = get_stable_signature(database_path)
        dependencies = _DependencyState(self._store)
        for task_key, runs in listing.by_task.items():
            file_task = self._tasks.get(task_key, _NO_CHECKS_FILE)
            for run in runs:
                uses_file = task_key in self._tasks and file_task.definition in (None, run.definition)
                task = _OWN_DEFINITION if run.definition and not uses_file else file_task
                if task.problem or run.fault:
                    statuses[run.id] = "could-not-run"
                elif not task.checks and task is not _OWN_DEFINITION:
                    statuses[run.id] = get_unchecked_status(run)
                else:
                    entry, run_signature = self._entries.get(run.id), listing.get_signature(run.id)
                    if not entry or not dependencies.is_current(entry, run_signature, task):
                        entry = self._grade_run(run, run_signature, task)
                        new_rows.append((run.id, task_key, run_signature, entry))
                    entries[run.id], statuses[run.id] = entry, entry.status
        self._disk_cache.save(new_rows, removed=self._entries.keys() - entries.keys())
        self._entries = entries
        self._file_signatures = _merge_file_signatures(entries.values())
        if any(entry.snapshot_presence for entry in entries.values()):
            self._file_signatures[database_path] = database_signature
        return statuses

    def _grade_run(self, run: RunSummary, run_signature: int, task: TaskState) -> _StatusEntry:
        try:
            evidence = StatusEvidence(self._store, self._store.read_run(run.id))
            checks = read_run_checks(self._store, evidence.run) if task is _OWN_DEFINITION else task.checks
        except LabError:
            run_path = str(self._store.get_run_path(run.id))
            return _StatusEntry("could-not-run", run_signature, task.checks_digest, ((run_path, UNSTABLE),), ())
        status = evaluate_checks(checks, evidence).status
        return _StatusEntry(
            status,
            run_signature,
            task.checks_digest,
            tuple(evidence.file_signatures.items()),
            tuple(evidence.snapshot_presence.items()),
        )


_caches: WeakKeyDictionary[RunIndex, _StatusCache] = WeakKeyDictionary()


def get_status_table(index: RunIndex) -> StatusTable:
    """Return the current status of every run in `index`."""
    status_cache = _caches.get(index) or _caches.setdefault(index, _StatusCache(index))
    return status_cache.get_table(index.get_listing())


def _merge_file_signatures(entries: Iterable[_StatusEntry]) -> dict[str, int]:
    signatures: dict[str, int] = {}
    for entry in entries:
        for path, signature in entry.file_signatures:
            if signatures.setdefault(path, signature) != signature:
                signatures[path] = UNSTABLE  # The file changed between the grading of two runs.
    return signatures


def _read_task(store: Store, task_key: str) -> TaskState:
    path = get_checks_path(store, task_key)
    signature = get_stable_signature(path)
    try:
        checks_file = read_checks(store, task_key)
    except LabError as error:
        return TaskState(UNSTABLE, problem=FileProblem(str(path), error.message, error.remedy, task_key))
    checks = tuple(list_custom_checks(checks_file.checks))
    checks_digest = compute_hex_digest(encode_json(checks))[:16]
    return TaskState(signature, checks_file.name, checks, checks_digest, definition=checks_file.definition)
