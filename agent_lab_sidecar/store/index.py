"""An index of run summaries. The run files are the source of truth: every call first checks which of them changed."""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from sys import intern

import msgspec

from .. import __version__
from ..common.errors import LabError, StoreError
from ..common.messages import Message
from ..common.text import add_label
from ..records.continuation import is_continuation
from ..records.run import Run
from ..records.summary import FileProblem, RunSummary
from .cache import Cache
from .directory_watcher import DirectoryWatcher
from .file_signatures import ABSENT, UNSTABLE, get_stable_signature, scan_signatures
from .store import Store

# Increment this when the cached values, or the way they are derived, change within a version.
_LAYOUT = 7
# Different logs with the same session id and start time are rare. The bound prevents quadratic time if there are many.
_MAX_CANDIDATES = 8
_ALIASED_PARTITION = "aliased runs"
_INTACT_HEAD = rb'\{\s*"format":\s*\d+,\s*"id":\s*"[^"]*",\s*"taskKey":\s*"([\w.-]+)",\s*"variant"'


class _Entry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    signature: int
    run: RunSummary


class RunListing:
    """The runs at one point in time, newest first. The index returns the same listing until a file changes."""

    def __init__(self, entries: Mapping[str, _Entry], problems: Iterable[FileProblem] = ()) -> None:
        runs = (entry.run for entry in entries.values())
        self.runs = sorted(runs, key=lambda run: (run.updated_at, run.created_at, run.id), reverse=True)
        self.problems = sorted(problems, key=lambda problem: problem.path)
        self._entries = entries

    def get_signature(self, run_id: str) -> int:
        """Return the signature that the file of `run_id` had when it was read."""
        return self._entries[f"{run_id}.json"].signature

    @cached_property
    def by_task(self) -> dict[str, list[RunSummary]]:
        """The runs that are not superseded, by task key. The task with the newest run comes first."""
        tasks: dict[str, list[RunSummary]] = {}
        for run in self.runs:
            if not run.superseded:
                tasks.setdefault(run.task_key, []).append(run)
        return tasks


class RunIndex:
    """The summaries of the runs in `store`, cached in memory and in SQLite. Methods are thread-safe, and block."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._watcher = DirectoryWatcher(store.runs_directory)
        self._cache = self.open_cache("runs", _Entry)
        self._entries: dict[str, _Entry] = {}
        self._problems: dict[str, FileProblem] = {}
        self._signatures: dict[str, int] = {}
        self._listing: RunListing | None = None

    def open_cache[T](self, table: str, value_type: type[T]) -> Cache[T]:
        """Return the `table` of the index file, for values of `value_type` that are derived from these runs."""
        store = self.store
        name = "index.sqlite" if store.runs_directory == store.root / "runs" else "index-elsewhere.sqlite"
        return Cache(store.root / name, table, value_type, f"{__version__} {_LAYOUT} {store.runs_directory.absolute()}")

    def list_summaries(self) -> list[RunSummary]:
        """Return the summaries of all runs, newest first."""
        return list(self.get_listing().runs)

    def get_listing(self) -> RunListing:
        """Return the current listing of all runs."""
        with self._lock:
            return self._update_listing(self._watcher.get_signatures())

    def get_task_listing(self, task_key: str) -> RunListing:
        """Return a listing with every problem and at least the runs that have `task_key` as a task or prompt key.

        A new process loads few others. The gate depends on this, so it scans every file and ignores the watcher.
        """
        with self._lock:
            signatures = scan_signatures(self.store.runs_directory)
            if self._listing is None:
                entries = self._cache.load_partition_if_current(task_key, signatures.values())
                aliased = self._cache.load_partition_if_current(_ALIASED_PARTITION, signatures.values())
                if entries and aliased is not None and signatures.keys() >= (entries | aliased).keys():
                    return RunListing(entries | aliased)
            return self._update_listing(signatures)

    def _update_listing(self, signatures: dict[str, int]) -> RunListing:
        if self._listing is None:
            self._entries = self._cache.load_mapped(_intern_strings)
            self._signatures = {name: entry.signature for name, entry in self._entries.items()}
        elif signatures == self._signatures:
            self._signatures = signatures  # This shares the file name strings with the watcher, which saves memory.
            return self._listing
        stale = {name for name, _ in signatures.items() ^ self._signatures.items()}
        entries = self._entries.copy()
        for name in stale:
            entries.pop(name, None)
        problems = {name: problem for name, problem in self._problems.items() if name not in stale}
        for name in stale & signatures.keys():
            signatures[name], result = self._read_file(name)
            if isinstance(result, RunSummary):
                entries[name] = _intern_strings(_Entry(signatures[name], result))
            elif result:
                problems[name] = result
        changed_sessions = {
            _get_session_key(table[name].run) for table in (self._entries, entries) for name in stale & table.keys()
        }
        updated = self._mark_superseded(
            entry for entry in entries.values() if _get_session_key(entry.run) in changed_sessions
        )
        entries |= updated
        self._cache.save(
            ((name, _get_partition(entry.run), entry.signature, entry) for name, entry in updated.items()),
            removed=[name for name in stale if name in self._entries and name not in entries],
        )
        self._entries, self._problems, self._signatures = entries, problems, signatures
        self._listing = RunListing(entries, problems.values())
        return self._listing

    def _read_file(self, name: str) -> tuple[int, RunSummary | FileProblem | None]:
        path = os.path.join(self.store.runs_directory, name)
        signature = get_stable_signature(path)
        try:
            if not os.path.isfile(path):
                raise StoreError(Message("store.not-a-file", path=path))
            run = self.store.read_summary(name[: -len(".json")])
            if name != f"{run.id}.json":
                raise StoreError(Message("store.misnamed-run-file", path=path, run_id=run.id))
        except LabError as error:
            if not os.path.lexists(path):
                return ABSENT, None
            # A StoreError already names its file.
            message = error.message if isinstance(error, StoreError) else add_label(path, error.message)
            remedy = error.remedy or Message("store.repair-file")
            if isinstance(error.__context__, OSError):
                signature = UNSTABLE  # The error may be transient, although the file does not change.
            # A file name that is not UTF-8 contains surrogates, which JSON cannot encode.
            return signature, FileProblem(path.encode(errors="replace").decode(), message, remedy, _read_task_key(path))
        return signature, run

    def _mark_superseded(self, entries: Iterable[_Entry]) -> dict[str, _Entry]:
        sessions = defaultdict(list)
        for entry in entries:
            sessions[_get_session_key(entry.run)].append(entry)
        updated = {}
        for members in sessions.values():
            superseded_ids = self._find_superseded([entry.run for entry in members]) if len(members) > 1 else set()
            for entry in members:
                run = msgspec.structs.replace(entry.run, superseded=entry.run.id in superseded_ids)
                updated[f"{run.id}.json"] = _Entry(entry.signature, run)
        return updated

    def _find_superseded(self, summaries: list[RunSummary]) -> set[str]:
        """Return the ids of those `summaries`, all of one session, that another of them continues."""
        superseded_ids = set()
        candidates: list[Run] = []
        for summary in sorted(summaries, key=lambda run: (run.updated_at, run.id), reverse=True):
            try:
                run = self.store.read_run(summary.id)
            except LabError:
                continue  # The file has just changed, so the next call reads it again.
            if any(is_continuation(candidate, run) for candidate in candidates):
                superseded_ids.add(run.id)
            else:
                superseded_ids.update(candidate.id for candidate in candidates if is_continuation(run, candidate))
                candidates = [candidate for candidate in candidates if candidate.id not in superseded_ids]
                candidates = [*candidates, run][-_MAX_CANDIDATES:]
        return superseded_ids


def _intern_strings(entry: _Entry) -> _Entry:
    """Return `entry` with the strings that many runs share interned, to save memory."""
    run = entry.run
    interned = msgspec.structs.replace(
        run,
        task_key=intern(run.task_key),
        variant=intern(run.variant),
        title=intern(run.title),
        prompt=intern(run.prompt),
        cwd=run.cwd and intern(run.cwd),
        end_reason=run.end_reason and intern(run.end_reason),
        fingerprint=intern(run.fingerprint),
        settings_digest=intern(run.settings_digest),
        instructions_digest=run.instructions_digest and intern(run.instructions_digest),
        on_demand_digests=intern(run.on_demand_digests),
    )
    return _Entry(entry.signature, interned)


def _get_partition(run: RunSummary) -> str:
    return run.task_key if run.prompt_keys in ((), (run.task_key,)) else _ALIASED_PARTITION


def _get_session_key(run: RunSummary) -> tuple[str, int]:
    return run.session_id, run.created_at


def _read_task_key(path: str) -> str | None:
    """Return the task key of the damaged run file at `path`, if its first keys are intact."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            match = re.match(_INTACT_HEAD, file.read(1024))
    except OSError:
        return None
    return match[1].decode() if match else None
