"""Records which snapshots were created before and after each turn of a session."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from ..common.codec import encode_json_with_codes
from ..common.hashing import compute_digest
from ..common.messages import Message
from ..common.text import format_path
from ..records.faults import SHARED_DIRECTORY
from ..records.files import FileChange, IgnoredFileChange, RunFiles, UserEdit, is_dependency_in_scope
from ..records.run import Run
from ..records.user_inputs import list_user_inputs
from ..records.v05_messages import migrate_snapshot_problem
from ..store.store import Store
from .attribution import exclude_job_output, may_bypass_sandbox
from .changes import list_agent_changes, list_file_changes
from .database import SnapshotDatabase, open_database
from .dependencies import iter_installations
from .ignored_changes import is_key_file, is_mentioned, iter_written_ignored_files
from .reused_files import iter_reused_versions
from .staged_changes import iter_staged_changes
from .tree import Snapshot, find_snapshot, load_snapshot

Moment = Literal["before", "after"]
TurnFlag = Literal["background-work", "sandboxed", "shared-repository"]
"""At the end of a turn: the agent left a subagent or a job that may write; it had a sandbox throughout; another
session may have written elsewhere in the repository."""
# How long after a log's last event, and how long before its first, a snapshot of that session can have started.
_MAX_LAG_MS = frozendict(before=5_000, after=60_000)
_MAX_LEAD_MS = 1_000
_WRITTEN_PREFIX = "written:"
"""Precedes, in the `moment` column, the path of an ignored file that was written since the previous snapshot."""


def record_turn_snapshot(
    store: Store, session_id: str, turn: int, moment: Moment, snapshot_id: str | None, problem: Message | None = None
) -> None:
    """Record the `snapshot_id` of `turn` at `moment`, or the `problem` that explains why it is missing or unusable.

    A later record for the same turn and moment overrides an earlier one.
    """
    key, encoded_problem = _compute_session_key(session_id), encode_json_with_codes(problem) if problem else None
    with open_database(store, create=True) as database:
        snapshot = find_snapshot(database, snapshot_id) if snapshot_id else None
        time_ms = (snapshot.created_ns if snapshot else time.time_ns()) // 1_000_000
        previous = _find_last_snapshot(database, key, snapshot_id)
        paths = iter_written_ignored_files(database, previous, snapshot) if previous and snapshot else ()
        rows = [(key, turn, _WRITTEN_PREFIX + path, time_ms, snapshot_id, None) for path in paths]
        with database.open_transaction() as connection:
            connection.executemany(
                "INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?)",
                [*rows, (key, turn, moment, time_ms, snapshot_id, encoded_problem)],
            )


def record_turn_flags(store: Store, session_id: str, turn: int, snapshot_id: str, flags: Iterable[TurnFlag]) -> None:
    """Record the `flags` of `turn`, whose end snapshot is `snapshot_id`. Call it before recording that snapshot."""
    key, time_ms = _compute_session_key(session_id), time.time_ns() // 1_000_000
    if rows := [(key, turn, flag, time_ms, snapshot_id) for flag in flags]:
        with open_database(store, create=True) as database, database.open_transaction() as connection:
            connection.executemany("INSERT INTO turns VALUES (?, ?, ?, ?, ?, NULL)", rows)


def find_session_root(store: Store, session_id: str, directory: Path) -> Path | None:
    """Return the root of the last snapshot of `session_id` in `directory`. A run's snapshots must have the same one."""
    with open_database(store) as database:
        snapshot = _find_last_snapshot(database, _compute_session_key(session_id))
    return Path(os.fsdecode(snapshot.origin)) if snapshot and _has_working_directory(snapshot, str(directory)) else None


def find_run_files(store: Store, run: Run) -> RunFiles:
    """Return the snapshots around `run`. A session that Agent Lab did not watch has no snapshots and no problem."""
    if not run.turns:
        return RunFiles()
    with open_database(store) as database:
        start, start_problem = _find_turn_snapshot(database, run, run.turns[0].number, "before")
        end, end_problem = _find_turn_snapshot(database, run, run.turns[-1].number, "after")
        if run.turns[-1].reason is None:
            end, end_problem = None, Message("snapshots.turn-not-ended") if start else None
        if not start:
            if end:
                return RunFiles(end=end, problem=start_problem or Message("snapshots.no-start-snapshot"))
            return RunFiles(problem=start_problem or end_problem)
        snapshot = load_snapshot(database, start)
        edits = _list_user_edits(database, run, start)
        files = RunFiles(start, user_edits=edits, subdirectory=format_path(snapshot.subdirectory))
        if not end:
            return replace(files, problem=end_problem or Message("snapshots.no-end-snapshot"))
        if load_snapshot(database, end).origin != snapshot.origin:
            return replace(files, problem=Message("snapshots.root-changed"))
        changes = list_agent_changes(database, start, end, edits)
        if snapshot.subdirectory and not _owns_outside_changes(database, run):
            changes = tuple(change for change in changes if not change.path.startswith("../"))
        if changes and _has_shared_directory(database, run):
            return replace(files, problem=SHARED_DIRECTORY.cause)
        return replace(files, end=end, changes=changes)


def _list_user_edits(database: SnapshotDatabase, run: Run, start_id: str) -> tuple[UserEdit, ...]:
    """Return the edits of `run`. An empty one is retained if a later one reuses a file of its snapshot."""
    edits = list(_iter_user_edits(database, run, load_snapshot(database, start_id)))
    empty_edits = [edit for edit in edits if edit == UserEdit(edit.prompt_index, edit.before, edit.after)]
    versions = iter_reused_versions(database, start_id, edits) if empty_edits else ()
    source_ids = {version.snapshot_id for version in versions}
    return tuple(edit for edit in edits if edit not in empty_edits or edit.before in source_ids)


def _iter_user_edits(database: SnapshotDatabase, run: Run, start: Snapshot) -> Iterator[UserEdit]:
    """Yield what changed under the root of `start` between the turns of `run` while no job of the agent ran."""
    inputs = list_user_inputs(run.prompts, run.commands)
    for previous, turn in pairwise(turn.number for turn in run.turns):
        index = next((index for index, prompt in enumerate(inputs) if prompt.turn == turn), None)
        if index is None and any(prompt.retry and prompt.turn == turn for prompt in run.prompts):
            # A trial sends no retry, so the edit precedes the prompt that was retried.
            index = max(sum(prompt.turn < turn for prompt in inputs) - 1, 0)
        before_id, _ = _find_turn_snapshot(database, run, previous, "after")
        after_id, _ = _find_turn_snapshot(database, run, turn, "before")
        # A turn without a prompt is the agent's reaction to its own background work.
        if index is None or not (before_id and after_id) or "background-work" in _read_flags(database, run, before_id):
            continue
        before, after = load_snapshot(database, before_id), load_snapshot(database, after_id)
        if before.origin == after.origin == start.origin:
            changes = exclude_job_output(list_file_changes(database, before, after), run, turn)
            moves_head = _list_heads(before) != _list_heads(after)
            installations = tuple(
                item for item in iter_installations(database, before, after) if is_dependency_in_scope(item.path)
            )
            staged = tuple(iter_staged_changes(database, before, after))
            ignored = _list_ignored_changes(database, run, turn, start, before, after_id)
            yield UserEdit(index, before_id, after_id, changes, moves_head, installations, staged, ignored)


def _list_ignored_changes(
    database: SnapshotDatabase, run: Run, turn: int, start: Snapshot, before: Snapshot, after_id: str
) -> tuple[IgnoredFileChange, ...]:
    """Return the key files, and the ignored files that `run` mentions, that were written just before `turn`."""
    paths = [
        path for path in _read_written_paths(database, run, after_id) if is_key_file(path) or is_mentioned(run, path)
    ]
    changes = exclude_job_output([FileChange(path, "changed") for path in sorted(paths)], run, turn)
    if not changes:
        return ()
    end_ids = (_find_turn_snapshot(database, run, item.number, "after")[0] for item in run.turns if item.number < turn)
    agent_paths = {path for end_id in end_ids for path in _read_written_paths(database, run, end_id or "")}
    # Any other ignored file may have been built from the agent's changes.
    has_changes = bool(agent_paths or list_file_changes(database, start, before))
    return tuple(
        IgnoredFileChange(change.path, change.path in agent_paths if is_key_file(change.path) else has_changes)
        for change in changes
    )


def _read_written_paths(database: SnapshotDatabase, run: Run, snapshot_id: str) -> set[str]:
    flags = _read_flags(database, run, snapshot_id)
    return {flag.removeprefix(_WRITTEN_PREFIX) for flag in flags if flag.startswith(_WRITTEN_PREFIX)}


def _find_last_snapshot(
    database: SnapshotDatabase, session_key: bytes, excluded_id: str | None = None
) -> Snapshot | None:
    rows = database.connection.execute(
        "SELECT snapshot FROM turns WHERE session = ? AND snapshot != ? ORDER BY rowid DESC LIMIT 1",
        (session_key, excluded_id or ""),
    ).fetchall()
    return find_snapshot(database, rows[0][0]) if rows else None


def _list_heads(snapshot: Snapshot) -> list[tuple[bytes, bytes]]:
    return [(repository.branch, repository.commit) for repository in snapshot.repositories if not repository.path]


def _owns_outside_changes(database: SnapshotDatabase, run: Run) -> bool:
    """Return whether the changes outside the working directory count as those of the agent of `run`."""
    snapshot_ids = (_find_turn_snapshot(database, run, turn.number, "after")[0] for turn in run.turns)
    turn_flags = [_read_flags(database, run, snapshot_id or "") for snapshot_id in snapshot_ids]
    if any("shared-repository" in flags for flags in turn_flags):
        return False
    return any("sandboxed" not in flags for flags in turn_flags) or may_bypass_sandbox(run)


def _read_flags(database: SnapshotDatabase, run: Run, snapshot_id: str) -> set[str]:
    rows = database.connection.execute(
        "SELECT moment FROM turns WHERE session = ? AND snapshot = ?",
        (_compute_session_key(run.session.id), snapshot_id),
    )
    return {flag for (flag,) in rows}


def _has_working_directory(snapshot: Snapshot, directory: str) -> bool:
    with suppress(ValueError):  # A log's `cwd` may be an invalid path.
        return Path(os.path.realpath(directory)) == Path(
            os.fsdecode(snapshot.origin), os.fsdecode(snapshot.subdirectory)
        )
    return False


def _compute_session_key(session_id: str) -> bytes:
    return compute_digest(session_id.encode(errors="surrogatepass"))


def _decode_problem(value: bytes | str) -> Message:
    """Decode `value` from the `problem` column. Earlier releases stored TEXT, without a code."""
    return migrate_snapshot_problem(value) if isinstance(value, str) else Message.from_json(msgspec.json.decode(value))


def _has_shared_directory(database: SnapshotDatabase, run: Run) -> bool:
    """Return whether another session may have written to the directory during any turn up to the last of `run`."""
    rows = database.connection.execute(
        "SELECT DISTINCT problem FROM turns WHERE session = ? AND turn <= ? AND problem IS NOT NULL",
        (_compute_session_key(run.session.id), str(run.turns[-1].number)),
    ).fetchall()
    return any(_decode_problem(problem).code == SHARED_DIRECTORY.cause.code for (problem,) in rows)


def _find_turn_snapshot(
    database: SnapshotDatabase, run: Run, turn: int, moment: Moment
) -> tuple[str | None, Message | None]:
    """Return the snapshot id or the problem that was recorded for `turn` at `moment`.

    Another log may have the same session id, so the time and the directory must match too.
    """
    session = run.session
    # The turn is bound as text, because a log may contain a number that exceeds SQLite's 64 bits.
    rows = database.connection.execute(
        "SELECT at, snapshot, problem FROM turns WHERE session = ? AND turn = ? AND moment = ? ORDER BY rowid DESC",
        (_compute_session_key(session.id), str(turn), moment),
    ).fetchall()
    for time_ms, snapshot_id, problem in rows:
        if not session.created_at - _MAX_LEAD_MS <= time_ms <= session.updated_at + _MAX_LAG_MS[moment]:
            continue
        if not snapshot_id:
            return None, _decode_problem(problem) if problem else None
        if not (snapshot := find_snapshot(database, snapshot_id)):
            return None, Message(
                "snapshots.start-expired" if moment == "before" else "snapshots.end-expired", turn=turn
            )
        if session.cwd and _has_working_directory(snapshot, session.cwd):
            return snapshot_id, None
    return None, None
