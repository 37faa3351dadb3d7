"""The durable record of jobs, their trials and their reports, shared by every process that uses the store."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import BaseFileLock, FileLock, Timeout
from msgspec.structs import replace

from ..common.codec import Record, decode_json, decode_message, encode_json, encode_json_with_codes
from ..common.errors import ConflictError, NotFoundError, StoreError
from ..common.filesystem import make_private_directory, write_atomically
from ..common.locks import is_lock_held
from ..common.messages import Message
from ..common.pagination import get_page
from ..common.sqlite import apply_schema, open_connection
from ..records.files import list_edit_snapshots
from ..store.store import Store, require_safe_name
from ..trials.spec import TrialSpec
from .state import Job, JobList, TrialStatus

_BUSY_TIMEOUT_SECONDS = 10
_LOCK_TIMEOUT_SECONDS = 0.2
"""A reader takes a job's lock for a moment, to test whether it is held."""
_FORMAT_VERSION = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, revision INTEGER, head BLOB);
CREATE TABLE IF NOT EXISTS trials (
    job TEXT, number INTEGER, plan BLOB, status BLOB, cancel INTEGER DEFAULT 0, PRIMARY KEY (job, number));
CREATE INDEX IF NOT EXISTS jobs_by_revision ON jobs (revision);
CREATE INDEX IF NOT EXISTS cancelled_trials ON trials (job) WHERE cancel;
PRAGMA user_version = {_FORMAT_VERSION};
"""


def generate_job_id() -> str:
    """Return a new random job id."""
    return f"job-{os.urandom(5).hex()}"


def get_job_file(store: Store, job_id: str, suffix: str) -> Path:
    """Return the path of the file with `suffix` that belongs to `job_id`."""
    return store.root / "jobs" / f"{require_safe_name(job_id, 'job id')}{suffix}"


class JobStore:
    """Every method blocks, and any thread may call it.

    A job is run by the process that holds its lock, which the system releases if that process dies.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._path = store.root / "jobs" / "jobs.db"
        self._connection: sqlite3.Connection | None = None
        self._thread_lock = threading.RLock()

    def lock_job(self, job_id: str) -> BaseFileLock:
        """Lock `job_id` for this process, and clear its cancel requests. The caller releases the returned lock."""
        lock = self._create_lock(job_id)
        try:
            make_private_directory(self._path.parent)
            lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise ConflictError(Message("jobs.already-running", job_id=job_id)) from None
        except OSError as error:
            raise StoreError(Message("common.write-failed", path=lock.lock_file, reason=error.strerror)) from None
        try:
            with self._open_transaction() as connection:
                connection.execute("UPDATE trials SET cancel = 0 WHERE job = ?", (job_id,))
        except BaseException:
            lock.release()
            raise
        return lock

    def create_job(self, job: Job, trials: Sequence[TrialSpec]) -> None:
        """Insert the new `job` with its first `trials`."""
        with self._open_transaction() as connection:
            connection.execute("INSERT INTO jobs VALUES (?, 0, ?)", (job.id, encode_json_with_codes(job)))
            _insert_trials(connection, job.id, trials)

    def add_trials(self, job_id: str, trials: Sequence[TrialSpec]) -> list[TrialStatus]:
        """Append `trials` to `job_id`, and return their initial statuses."""
        with self._open_transaction() as connection:
            return _insert_trials(connection, job_id, trials)

    def save_job(self, job: Job, trials: Sequence[TrialStatus] = ()) -> None:
        """Update `job`, and of its trials only `trials`."""
        with self._open_transaction() as connection:
            connection.execute(
                "UPDATE jobs SET head = ?, revision = (SELECT max(revision) + 1 FROM jobs) WHERE id = ?",
                (encode_json_with_codes(replace(job, trials=())), job.id),
            )
            rows = [(encode_json_with_codes(trial), job.id, trial.number) for trial in trials]
            connection.executemany("UPDATE trials SET status = ? WHERE job = ? AND number = ?", rows)

    def read_job(self, job_id: str) -> Job:
        """Return the job `job_id`. One whose process has died is `interrupted`."""
        job = self._read_as_stored(job_id)
        if job.state != "running" or self._is_locked(job_id):
            return job
        job = self._read_as_stored(job_id)  # Its process may have finished between the read and the lock test.
        if job.state != "running":
            return job
        trials = (replace(trial, state="cut-off") if trial.state == "running" else trial for trial in job.trials)
        return replace(job, state="interrupted", trials=tuple(trials))

    def read_specs(self, job_id: str) -> list[TrialSpec]:
        """Return the specs of the trials of `job_id`, in order."""
        rows = self._select("SELECT plan FROM trials WHERE job = ? ORDER BY number", job_id)
        return [self._decode(data, TrialSpec) for (data,) in rows]

    def list_ids(self) -> list[str]:
        """Return the ids of all jobs, newest first."""
        return [job_id for (job_id,) in self._select("SELECT id FROM jobs ORDER BY rowid DESC")]

    def get_page(self, offset: int = 0, limit: int | None = None) -> JobList:
        """Return at most `limit` jobs from `offset` on, newest first."""
        job_ids = self.list_ids()
        return JobList([self.read_job(job_id) for job_id in get_page(job_ids, offset, limit)], len(job_ids))

    def poll_changes(self, only_job_id: str | None = None) -> Iterator[list[Job]]:
        """Yield the jobs that any process changed since the previous step, forever.

        The first step yields the running jobs. With `only_job_id`, only that job is yielded, and first in any state.
        """
        rows = self._select("SELECT revision, head FROM jobs")
        last_revision = max((revision for revision, _ in rows), default=0)
        jobs = (self._decode(data, Job) for _, data in rows)
        changed_ids = {only_job_id} if only_job_id else {job.id for job in jobs if job.state == "running"}
        running_ids: set[str] = set()
        while True:
            changed_jobs = [self.read_job(job_id) for job_id in changed_ids]
            running_ids = running_ids - changed_ids | {job.id for job in changed_jobs if job.state == "running"}
            yield changed_jobs
            updates = self._select("SELECT revision, id FROM jobs WHERE revision > ?", last_revision)
            last_revision = max((revision for revision, _ in updates), default=last_revision)
            changed_ids = {job_id for _, job_id in updates if only_job_id in (None, job_id)}
            changed_ids |= {job_id for job_id in running_ids if not self._is_locked(job_id)}

    def request_cancel(self, job_id: str, trial_number: int | None = None) -> None:
        """Ask the process that runs `job_id` to cancel the trial `trial_number`, or the whole job."""
        trial_count = len(self.read_job(job_id).trials)
        if trial_number is not None and not 0 < trial_number <= trial_count:
            raise NotFoundError(Message("jobs.trial-not-found", job_id=job_id, trial_number=trial_number))
        with self._open_transaction() as connection:
            query = "UPDATE trials SET cancel = 1 WHERE job = ? AND number = coalesce(?, number)"
            connection.execute(query, (job_id, trial_number))

    def list_cancel_requests(self, job_id: str) -> set[int]:
        """Return the numbers of the trials of `job_id` whose cancellation was requested."""
        return {number for (number,) in self._select("SELECT number FROM trials WHERE job = ? AND cancel", job_id)}

    def write_report(self, job_id: str, report: Record | None) -> None:
        """Store `report` for `job_id`. None removes the stored one."""
        if report is None:
            self._get_report_path(job_id).unlink(missing_ok=True)
        else:
            write_atomically(self._get_report_path(job_id), encode_json_with_codes(report))

    def read_report[ReportT: Record](self, job_id: str, report_type: type[ReportT]) -> ReportT | None:
        """Return the report of `job_id` as `report_type`, or None if it has none."""
        path = self._get_report_path(job_id)
        with suppress(FileNotFoundError):
            return decode_json(path.read_bytes(), report_type, str(path))
        return None

    def close(self) -> None:
        """Close the database. The next call opens it again."""
        with self._thread_lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _get_report_path(self, job_id: str) -> Path:
        return get_job_file(self._store, job_id, ".report.json")

    def _read_as_stored(self, job_id: str) -> Job:
        with self._thread_lock:
            job_rows = self._select("SELECT head FROM jobs WHERE id = ?", job_id)
            trial_rows = self._select("SELECT status FROM trials WHERE job = ? ORDER BY number", job_id)
        if not job_rows:
            raise NotFoundError(Message("jobs.not-found", job_id=job_id))
        trials = tuple(self._decode(data, TrialStatus) for (data,) in trial_rows)
        return replace(self._decode(job_rows[0][0], Job), trials=trials)

    def _decode[T](self, data: bytes, row_type: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=row_type, dec_hook=decode_message)
        except msgspec.DecodeError, UnicodeDecodeError:
            reason = Message("jobs.damaged-row")
            raise StoreError(Message("jobs.database-failed", path=self._path, reason=reason)) from None

    def _create_lock(self, job_id: str) -> BaseFileLock:
        return FileLock(get_job_file(self._store, job_id, ".lock"), mode=0o600, thread_local=False)

    def _is_locked(self, job_id: str) -> bool:
        with self._thread_lock:  # Two concurrent tests would each see the other's.
            return is_lock_held(self._create_lock(job_id))

    def _select(self, query: str, *values: object) -> list[Any]:
        if not self._path.exists():
            return []
        with self._use_connection() as connection:
            return connection.execute(query, values).fetchall()

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._use_connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def _use_connection(self) -> Iterator[sqlite3.Connection]:
        with self._thread_lock:
            try:
                if not self._path.exists():
                    self.close()  # The user deleted it, which is the remedy for a damaged database.
                if not self._connection:
                    connection = open_connection(self._path, create=True, timeout_seconds=_BUSY_TIMEOUT_SECONDS)
                    apply_schema(connection, self._path, _SCHEMA, _FORMAT_VERSION)
                    self._connection = connection
                yield self._connection
            except sqlite3.Error as error:
                raise StoreError(Message("jobs.database-failed", path=self._path, reason=error)) from None


def _insert_trials(connection: sqlite3.Connection, job_id: str, trials: Sequence[TrialSpec]) -> list[TrialStatus]:
    # A request to cancel every trial is one to cancel the job, so it also applies to a round that is added later.
    query = "SELECT count(*), coalesce(min(cancel), 0) FROM trials WHERE job = ?"
    trial_count, is_cancelled = connection.execute(query, (job_id,)).fetchone()
    statuses = []
    for number, trial in enumerate(trials, trial_count + 1):
        status = TrialStatus(number, trial.task_key, trial.title, trial.variant.key, trial.baseline_id, arm=trial.arm)
        row = job_id, number, encode_json(trial), encode_json(status), is_cancelled
        connection.execute("INSERT INTO trials VALUES (?, ?, ?, ?, ?)", row)
        statuses.append(status)
    return statuses


def list_pinned_snapshots(store: Store) -> set[str]:
    """Return the snapshots that the jobs in `store` need for a resume, until the retention period ends."""
    expiry_ms = (time.time() - store.read_settings().snapshots.retention_days * 86_400) * 1000
    with closing(JobStore(store)) as job_store:
        return {
            snapshot_id
            for job in map(job_store.read_job, job_store.list_ids())
            if job.state == "running" or (job.state != "finished" and job.created_at > expiry_ms)
            for trial in job_store.read_specs(job.id)
            for snapshot_id in (trial.start_snapshot, *list_edit_snapshots(trial.user_edits))
        }
