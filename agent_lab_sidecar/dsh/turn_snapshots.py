"""Creates and records the snapshots that the shim requests before and after each turn of a user's session."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import anyio
import msgspec
from anyio import to_thread

from ..common.codec import Record, encode_json_with_codes
from ..common.errors import LabError, NotFoundError
from ..common.messages import Message
from ..records.faults import SHARED_DIRECTORY
from ..snapshots.attribution import may_job_edit_files, may_write_files
from ..snapshots.store import SnapshotStore
from ..snapshots.tree_builder import WriteBarrier
from ..snapshots.turn_index import TurnFlag, find_session_root, record_turn_flags, record_turn_snapshot
from ..store.store import Store
from .rpc import RpcConnection

_FULL_SNAPSHOT_WAIT_SECONDS = 1.0
"""For this long after a turn's start, which the model's reply usually takes anyway, a tool waits for all files."""


class _SnapshotRequest(Record, frozen=True):
    session_id: str
    turn: int
    phase: Literal["before", "after"]
    cwd: str


class _SnapshotResult(Record, frozen=True):
    snapshot: str | None
    problem: Message | None


class _SnapshotReport(_SnapshotRequest, frozen=True):
    """A request and its result, with what the shim observed in the meantime."""

    snapshot: str | None
    problem: Message | None
    timed_out: bool
    """Whether a tool ran before the snapshot finished."""
    other_session_calls: tuple[tuple[str, Any], ...] = ()
    """The names and arguments of the tools that other sessions called in the directory during the turn."""
    outside_calls: tuple[tuple[str, str, Any], ...] = ()
    """The same for sessions in other directories, each preceded by that directory."""
    sandbox_modes: tuple[str | None, ...] = ()
    """The modes in which the session's own tools were called."""
    running_jobs: tuple[str, ...] = ()
    """The commands of the session's background jobs at the end of the turn."""
    has_running_subagent: bool = False


class TurnSnapshots:
    """Handles the shim's `turn.*` methods."""

    def __init__(self, store: Store, rpc: RpcConnection) -> None:
        self._store = store
        self._record_lock = anyio.Lock()
        self._pending_snapshots: dict[_SnapshotRequest, tuple[WriteBarrier, float]] = {}
        """Each one's barrier, and the earliest time at which that is released."""
        rpc.register_handler("turn.createSnapshot", self._handle_create_snapshot)
        rpc.register_handler("turn.waitUntilWritable", self._handle_wait_until_writable)
        rpc.register_handler("turn.recordSnapshot", self._handle_record_snapshot)

    async def wait_until_recorded(self) -> None:
        """Wait until every snapshot that the shim has reported is in the turn index."""
        async with self._record_lock:
            pass

    async def _handle_create_snapshot(self, request: _SnapshotRequest) -> msgspec.Raw:
        barrier = WriteBarrier()
        self._pending_snapshots[request] = barrier, anyio.current_time() + _FULL_SNAPSHOT_WAIT_SECONDS
        try:
            await self.wait_until_recorded()
            result = await to_thread.run_sync(self._create_snapshot, request, barrier, abandon_on_cancel=True)
        finally:
            self._pending_snapshots.pop(request, None)
            barrier.close()
        # The shim copies the result into its report, and the problem must still have its code then.
        return msgspec.Raw(encode_json_with_codes(result))

    async def _handle_wait_until_writable(self, request: _SnapshotRequest) -> bool:
        """Return True as soon as writes cannot affect the pending snapshot, or False if it must finish first."""
        if request not in self._pending_snapshots:
            return False
        barrier, release_time = self._pending_snapshots[request]
        await anyio.sleep_until(release_time)
        return await to_thread.run_sync(barrier.release_when_stored, abandon_on_cancel=True)

    def _create_snapshot(self, request: _SnapshotRequest, barrier: WriteBarrier) -> _SnapshotResult:
        snapshots, directory = SnapshotStore(self._store), Path(request.cwd)
        try:
            if not snapshots.is_enabled_for(directory):
                return _SnapshotResult(None, Message("dsh.snapshots-disabled"))
            root = find_session_root(self._store, request.session_id, directory)
            return _SnapshotResult(snapshots.create(directory, root, barrier), None)
        except LabError as error:
            return _SnapshotResult(None, error.to_message())

    async def _handle_record_snapshot(self, report: _SnapshotReport) -> None:
        snapshot_id, problem = report.snapshot, report.problem
        if report.timed_out and snapshot_id:
            snapshot_id, problem = None, Message("dsh.snapshot-timed-out")
        if any(may_write_files(*call) for call in report.other_session_calls):
            problem = SHARED_DIRECTORY.cause
        async with self._record_lock:
            # Another process may hold the database's write lock, and that must not delay the exit of this one.
            await to_thread.run_sync(self._record_snapshot, report, snapshot_id, problem, abandon_on_cancel=True)

    def _record_snapshot(self, report: _SnapshotReport, snapshot_id: str | None, problem: Message | None) -> None:
        if snapshot_id and report.phase == "after":
            with suppress(NotFoundError):
                flags = list(self._iter_flags(report, snapshot_id))
                record_turn_flags(self._store, report.session_id, report.turn, snapshot_id, flags)
        record_turn_snapshot(self._store, report.session_id, report.turn, report.phase, snapshot_id, problem)

    def _iter_flags(self, report: _SnapshotReport, snapshot_id: str) -> Iterator[TurnFlag]:
        if report.has_running_subagent or any(map(may_job_edit_files, report.running_jobs)):
            yield "background-work"
        snapshots = SnapshotStore(self._store)
        if snapshots.get_subdirectory(snapshot_id):
            if set(report.sandbox_modes) <= {"read-only", "workspace-write"}:
                yield "sandboxed"
            root = snapshots.get_origin(snapshot_id)
            directories = {cwd for cwd, *call in report.outside_calls if may_write_files(*call)}
            if any(Path(os.path.realpath(directory)).is_relative_to(root) for directory in directories):
                yield "shared-repository"
