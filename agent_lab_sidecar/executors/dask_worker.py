"""The part of a job that runs on a Dask worker. The coordinator calls the module's functions on its event loop."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from ..common.codec import Record
from ..common.concurrency import open_task_group
from ..common.errors import LabError
from ..common.filesystem import write_atomically
from ..common.messages import Message
from ..records.faults import Fault
from ..records.run import Run
from ..snapshots.store import SnapshotStore
from ..store.store import Store
from ..trials.spec import Attempt, StopReason, TrialResult, TrialSpec
from ..trials.tool_policy import ExternalTool
from ..workspace.scratch import open_scratch_directory
from .local import LocalExecutor, open_local_executor
from .run_transfer import RunPayload, pack_run

LEASE_SECONDS = 15
"""A worker that gets no call for this long stops its trials and hosts, because nobody counts their tokens."""
_POLL_TIMEOUT_SECONDS = 5

logger = logging.getLogger(__name__)


class LeaseExpiredError(Exception):
    """The worker has ended the session."""


class TrialProgress(Record, frozen=True):
    """The state of an attempt on a worker. The last one has the result and the run."""

    token_count: int
    call_count: int
    session_id: str | None
    result: TrialResult | None = None
    payload: RunPayload | None = None


@dataclass
class _RunningTrial:
    spec: TrialSpec
    attempt: Attempt
    result: TrialResult | None = None
    changed: anyio.Event = field(default_factory=anyio.Event)


class WorkerSession:
    """Everything that one worker does for one coordinator. `run` owns its tasks, hosts and files."""

    _executor: LocalExecutor
    _task_group: TaskGroup
    _directory: Path

    def __init__(self, profile_name: str | None) -> None:
        self._store, self._profile_name = Store(), profile_name
        self._trials: dict[str, _RunningTrial] = {}
        self._closed = anyio.Event()
        self.started = anyio.Event()
        self.last_call_time = time.monotonic()

    async def run(self) -> None:
        """Serve calls until `close`, or until the lease expires. Then stop the trials and the hosts."""
        resources = ExitStack()
        try:
            self._directory = await to_thread.run_sync(resources.enter_context, open_scratch_directory(self._store))
            async with (
                open_local_executor(self._store, self._profile_name) as self._executor,
                open_task_group() as self._task_group,
            ):
                self.started.set()
                while not self.is_closed():
                    with anyio.move_on_after(1):
                        await self._closed.wait()
                self._closed.set()
                for trial in self._trials.values():
                    trial.attempt.stop("cancelled")
        finally:
            self._closed.set()
            self.started.set()
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(resources.close)

    def is_closed(self) -> bool:
        """Return whether the session was closed, or its lease has expired."""
        return self._closed.is_set() or time.monotonic() - self.last_call_time >= LEASE_SECONDS

    async def close(self) -> None:
        """Make `run` return."""
        self._closed.set()

    async def renew_lease(self) -> None:
        """Do nothing. Every call renews the lease."""

    async def has_snapshot(self, snapshot_id: str) -> bool:
        """Return whether the worker's store has `snapshot_id`."""
        return await to_thread.run_sync(SnapshotStore(self._store).exists, snapshot_id)

    async def receive_snapshots(self, data: bytes) -> None:
        """Import the exported snapshots in `data`."""
        await to_thread.run_sync(SnapshotStore(self._store).import_snapshots, data)

    async def receive_files(self, files: dict[str, tuple[bytes, int]]) -> list[str]:
        """Write `files`, which maps relative paths to contents and modes, and return their absolute paths."""
        return await to_thread.run_sync(lambda: [self._write_file(name, *file) for name, file in files.items()])

    async def receive_run(self, run: Run) -> None:
        """Store `run`, unless the worker's store has it."""
        if not self._store.get_run_path(run.id).exists():
            await to_thread.run_sync(self._store.write_run, run)

    async def validate_trials(self, trials: Sequence[TrialSpec]) -> Sequence[ExternalTool]:
        """Validate `trials` in the worker's host, and return their external tools."""
        return await self._executor.validate_trials(trials)

    async def start_attempt(self, spec: TrialSpec, job_id: str, name: str, is_last: bool, run_id: str | None) -> None:
        """Start an attempt of `spec`. The other parameters are the fields of the coordinator's Attempt."""
        attempt = Attempt(job_id, name, is_last, run_id, on_change=lambda: trial.changed.set())
        trial = self._trials[name] = _RunningTrial(spec, attempt)
        self._task_group.start_soon(self._execute_trial, trial)

    async def poll_attempt(self, name: str) -> TrialProgress:
        """Return the progress of the attempt `name` as soon as it changes, or after a timeout."""
        trial = self._trials[name]
        with anyio.move_on_after(_POLL_TIMEOUT_SECONDS):
            await trial.changed.wait()
        trial.changed = anyio.Event()
        attempt, result, payload = trial.attempt, trial.result, None
        if result:
            del self._trials[name]
            if result.run_id:
                payload = await to_thread.run_sync(pack_run, self._store, result.run_id, trial.spec.start_snapshot)
        return TrialProgress(attempt.token_count, attempt.call_count, attempt.session_id, result, payload)

    async def stop_attempt(self, name: str, reason: StopReason) -> None:
        """Stop the attempt `name` with `reason`, if it still runs."""
        if name in self._trials:
            self._trials[name].attempt.stop(reason)

    async def _execute_trial(self, trial: _RunningTrial) -> None:
        try:
            trial.result = await self._executor.execute_trial(trial.spec, trial.attempt)
        except LabError as error:
            trial.result = TrialResult("could-not-run", trial.attempt.run_id, Fault.from_error(error))
        except Exception as error:
            logger.exception("A trial of %s failed", trial.attempt.job_id)
            fault = Fault.from_message(Message("jobs.trial-crashed", error=repr(error)))
            trial.result = TrialResult("could-not-run", fault=fault)
        trial.changed.set()

    def _write_file(self, name: str, data: bytes, mode: int) -> str:
        path = self._directory / name
        write_atomically(path, data)
        path.chmod(mode | 0o600)
        return str(path)


_sessions: dict[str, WorkerSession] = {}


async def create_session(key: str, profile_name: str | None) -> None:
    """Create the session `key`, whose hosts use the profile `profile_name`, or else that of the plugin."""
    _sessions[key] = WorkerSession(profile_name)


async def run_session(key: str) -> None:
    """Run the session `key` to its end. The call continues on the worker even if the coordinator dies."""
    try:
        await _sessions[key].run()
    finally:
        del _sessions[key]


async def call_session(key: str, method: str, *arguments: Any) -> Any:
    """Renew the lease of the session `key`, and call its `method` with `arguments`."""
    if session := _sessions.get(key):
        session.last_call_time = time.monotonic()
        await session.started.wait()
    if not session or session.is_closed():
        raise LeaseExpiredError
    return await getattr(session, method)(*arguments)
