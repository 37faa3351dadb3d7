"""Removes unreferenced snapshots and working copies, by age and to fit the size quota."""

import os
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from operator import itemgetter
from pathlib import Path
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from ..common.codec import Record
from ..common.errors import ConflictError, LabError
from ..common.filesystem import remove_tree
from ..common.locks import try_exclusive_lock
from ..common.messages import Message
from ..common.text import format_path
from ..isolation.caches import remove_expired_caches
from ..jobs.store import list_pinned_snapshots
from ..records.summary import RunSummary
from ..snapshots.database import get_database_path, open_database
from ..snapshots.gc import SnapshotCollector, lock_snapshots
from ..snapshots.store import SnapshotStore
from ..store.check_files import get_evidence_path, read_checks, read_evidence, read_run_checks
from ..store.index import RunIndex, RunListing
from ..store.store import Store
from ..workspace import copy_state

CopyState = Literal["removed", "fresh", "in-use", "changed", "checked", "unknown"]
"""A `fresh` copy is removed when it expires or exceeds the quota. A check still needs a `checked` one."""

_DAY_NS = 86_400 * 10**9
# The time that a run or a job has to reference a new snapshot or copy.
_GRACE_NS = 600 * 10**9
_TRASH_PREFIX = ".removing-"


class CopyUsage(Record, frozen=True):
    """The size and the state of one working copy."""

    path: str
    bytes: int
    state: CopyState


class CleanupReport(Record, frozen=True):
    """What the cleanup did, or with `dry_run` what it would do."""

    dry_run: bool
    quota_bytes: int = field(name="capBytes")
    used_bytes: int
    """The size of snapshots and copies after the cleanup."""
    freed_bytes: int
    snapshots_retained: int = field(name="snapshotsKept")
    snapshots_removed: int
    copies: tuple[CopyUsage, ...]
    notes: tuple[Message, ...]


def clean_store(store: Store, *, dry_run: bool) -> CleanupReport:
    """Remove the snapshots and copies in `store` that no run or job needs. With `dry_run`, only report them."""
    return collect_garbage(store, dry_run=dry_run, pinned=list_pinned_snapshots(store))


def collect_garbage(store: Store, *, dry_run: bool, pinned: Iterable[str] = ()) -> CleanupReport:
    """Remove the snapshots and copies of `store` that are unreferenced, and expired or over the quota.

    The snapshot ids in `pinned` count as referenced. With `dry_run`, nothing is removed.
    """
    if not dry_run:
        _remove_temporary_files(store)
        remove_expired_caches(store, time.time_ns() - store.read_settings().snapshots.retention_days * _DAY_NS)
    is_read_only = dry_run or not store.snapshots_directory.is_dir()
    with (
        open_database(store) as database,
        nullcontext(True) if is_read_only else try_exclusive_lock(store.snapshots_directory / "collecting") as acquired,
    ):
        if not acquired:
            raise ConflictError(Message("cleanup.already-running"))
        cleanup = _Cleanup(store, SnapshotCollector(store, database), set(pinned))
        cleanup.select_garbage()
        if not is_read_only:
            cleanup.remove_garbage()
        return cleanup.build_report(dry_run)


def _remove_temporary_files(store: Store) -> None:
    """Remove the files of atomic writes that a crash interrupted."""
    for directory in (store.runs_directory, store.checks_directory, store.texts_directory):
        for path in directory.rglob(f".{'[0-9a-f]' * 12}.tmp"):
            with suppress(OSError):
                if path.stat().st_mtime_ns < time.time_ns() - _GRACE_NS:
                    path.unlink()


class _Cleanup:
    """The state of one garbage collection."""

    def __init__(self, store: Store, collector: SnapshotCollector, pinned_ids: set[str]) -> None:
        self._store, self._collector, self._pinned_ids = store, collector, pinned_ids
        self._index = RunIndex(store)
        self._now_ns = time.time_ns()
        settings = store.read_settings().snapshots
        self._expiry_ns = self._now_ns - settings.retention_days * _DAY_NS
        self._quota_bytes = settings.quota_megabytes * 1_000_000
        self._copies: dict[Path, CopyUsage] = {}
        self._last_used_ns: dict[Path, int] = {}
        """Only of the copies that may be removed."""
        self._notes: list[Message] = []
        self._initial_database_bytes = _get_file_size(get_database_path(store))

    def select_garbage(self) -> None:
        """Retain everything that is referenced, and then the newest of the rest until the quota is reached."""
        listing, collector = self._index.get_listing(), self._collector
        self._retain_referenced_snapshots(listing)
        self._scan_copies(listing)
        if listing.problems:
            self._notes.append(Message("cleanup.unreadable-run", path=listing.problems[0].path))
        free_bytes = self._quota_bytes - self._initial_database_bytes + collector.measure_unreferenced_bytes()
        free_bytes -= sum(copy.bytes for path, copy in self._copies.items() if path not in self._last_used_ns)
        candidates: list[tuple[int, str | Path]] = [
            (collector.snapshots[snapshot_id].created_ns, snapshot_id)
            for snapshot_id in collector.list_unretained_ids()
        ]
        candidates += [(used_ns, path) for path, used_ns in self._last_used_ns.items()]
        for used_ns, candidate in sorted(candidates, key=itemgetter(0), reverse=True):
            free_bytes = -1 if used_ns < self._expiry_ns else free_bytes
            if isinstance(candidate, Path):
                free_bytes -= self._copies[candidate].bytes
                if free_bytes < 0:
                    self._set_copy_state(candidate, "removed")
            elif free_bytes >= 0:
                added_bytes = collector.retain_snapshot(candidate, free_bytes)
                free_bytes = -1 if added_bytes is None else free_bytes - added_bytes

    def remove_garbage(self) -> None:
        """Remove what `select_garbage` selected, unless it has been referenced or modified since."""
        selected_paths = [path for path, copy in self._copies.items() if copy.state == "removed"]
        for path in selected_paths:
            self._set_copy_state(path, "fresh")
        try:
            for path in self._store.replays_directory.glob(f"{_TRASH_PREFIX}*"):
                self._remove_trash(path)
            for path in selected_paths:
                self._remove_copy(path)
            self._index.get_listing()  # Reads new run files now, so that the listing under the lock is fast.
            with lock_snapshots(self._store):
                self._retain_referenced_snapshots(self._index.get_listing())
                self._collector.remove_snapshots(self._expiry_ns // 1_000_000)
            self._collector.remove_unreferenced_chunks()
        except ConflictError as error:
            self._notes.append(error.to_message())

    def build_report(self, dry_run: bool) -> CleanupReport:
        """Return the report. With `dry_run`, its numbers are estimated from the selection."""
        collector, copies = self._collector, tuple(self._copies.values())
        if dry_run:
            removed_count = len(collector.list_unretained_ids())
            database_bytes = self._initial_database_bytes - collector.get_unreferenced_bytes()
        else:
            removed_count = collector.removed_count
            database_bytes = _get_file_size(get_database_path(self._store))
        freed_bytes = max(self._initial_database_bytes - database_bytes, 0)
        freed_bytes += sum(copy.bytes for copy in copies if copy.state == "removed")
        used_bytes = database_bytes + sum(copy.bytes for copy in copies if copy.state != "removed")
        if used_bytes > self._quota_bytes and not self._notes:
            self._notes.append(Message("cleanup.over-quota"))
        retained_count = len(collector.snapshots) - removed_count
        return CleanupReport(
            dry_run,
            self._quota_bytes,
            used_bytes,
            freed_bytes,
            retained_count,
            removed_count,
            copies,
            tuple(self._notes),
        )

    def _retain_referenced_snapshots(self, listing: RunListing) -> None:
        referenced_ids = self._pinned_ids.union(
            *((run.start_snapshot, run.end_snapshot, *run.intermediate_snapshots) for run in listing.runs)
        )
        open_turn_ids = self._collector.list_open_turn_snapshots()
        for snapshot_id, snapshot in self._collector.snapshots.items():
            cutoff_ns = self._expiry_ns if snapshot_id in open_turn_ids else self._now_ns - _GRACE_NS
            if listing.problems or snapshot_id in referenced_ids or snapshot.created_ns > cutoff_ns:
                self._collector.retain_snapshot(snapshot_id)

    def _scan_copies(self, listing: RunListing) -> None:
        runs_by_copy: dict[str, list[RunSummary]] = {}
        for run in listing.runs:
            # Copies are matched by name, because their paths change when the store is moved.
            if directory := run.replay.copy_path if run.replay else run.cwd:
                runs_by_copy.setdefault(_get_copy_name(directory), []).append(run)
        snapshots = self._collector.snapshots
        pinned_names = {
            _get_copy_name(os.fsdecode(snapshots[snapshot_id].origin))
            for snapshot_id in self._pinned_ids & snapshots.keys()
        }
        for lock_path in sorted(self._store.replays_directory.glob("[!.]*/.workspace.lock")):
            path, name = lock_path.with_name("workspace"), lock_path.parent.name
            size, changed_ns = copy_state.measure_copy(path)
            finalized_ns = copy_state.read_finalized_time(path)
            runs = runs_by_copy.get(name, [])
            state: CopyState = "fresh"
            if (
                copy_state.is_copy_in_use(path)
                or name in pinned_names
                or any(self._pinned_ids.intersection([run.start_snapshot, *run.intermediate_snapshots]) for run in runs)
            ):
                state = "in-use"
            elif listing.problems or (runs and finalized_ns is None):
                state = "unknown"
            elif (finalized_ns and changed_ns > finalized_ns) or any(not run.replay for run in runs):
                state = "changed"
            elif any(_is_directory_needed_by_checks(self._store, run) for run in runs):
                state = "checked"
            elif finalized_ns and finalized_ns < self._now_ns - _GRACE_NS:
                self._last_used_ns[path] = finalized_ns
            elif not finalized_ns and changed_ns < self._now_ns - _DAY_NS:
                self._last_used_ns[path] = changed_ns  # Left by a crash, and unmodified for a day.
            self._copies[path] = CopyUsage(format_path(str(path)), size, state)

    def _remove_copy(self, path: Path) -> None:
        if copy_state.measure_copy(path).changed_ns > self._last_used_ns[path]:
            self._set_copy_state(path, "changed")
            return
        # Renamed first, so that a partially removed copy is neither read nor reported as changed.
        trash_path = self._store.replays_directory / f"{_TRASH_PREFIX}{os.urandom(6).hex()}"
        try:
            with lock_snapshots(self._store):
                if copy_state.is_copy_in_use(path):
                    return
                path.parent.rename(trash_path)
        except OSError as error:
            self._note_removal_error(path, error)
            return
        self._set_copy_state(path, "removed")
        self._remove_trash(trash_path)

    def _remove_trash(self, path: Path) -> None:
        try:
            remove_tree(os.fsencode(path))
        except OSError as error:
            self._note_removal_error(path, error)

    def _note_removal_error(self, path: Path, error: OSError) -> None:
        self._notes.append(Message("cleanup.remove-failed", path=format_path(str(path)), reason=error.strerror))

    def _set_copy_state(self, path: Path, state: CopyState) -> None:
        self._copies[path] = replace(self._copies[path], state=state)


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _get_copy_name(directory: str) -> str:
    """Return the name of the copy that is or contains `directory`, or an empty string."""
    paths = [path for path in (Path(directory), *Path(directory).parents) if path.name == "workspace"]
    # A project may have a directory of that name too, and the store's `replays` may be a symlink.
    return next((path.parent.name for path in (*filter(_is_in_replays_directory, paths), *paths)), "")


def _is_in_replays_directory(path: Path) -> bool:
    return path.parent.parent.name == "replays"


def _is_directory_needed_by_checks(store: Store, run: RunSummary) -> bool:
    """Return whether a check may still read the directory of `run`, which has the files that snapshots ignore."""
    try:
        checks = read_checks(store, run.task_key).checks
        if run.definition:
            checks = read_run_checks(store, store.read_run(run.id, replies=False))
        checks = tuple(check for check in checks if check.depends_on_workspace)
        requests = [] if run.fault else [request for check in checks for request in check.list_evidence_requests()]
        return any(read_evidence(get_evidence_path(store, run.id, request.key)) is None for request in requests) or any(
            not run.end_snapshot or SnapshotStore(store).get_path_kind(run.end_snapshot, path) == "uncovered"
            for check in checks
            for path in check.list_workspace_paths()
        )
    except LabError:
        return True
