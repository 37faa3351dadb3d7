"""Applies a user's edit to a working copy, with a three-way merge where the copy differs from what the user edited."""

import os
import stat
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.errors import ConflictError
from ..common.filesystem import read_regular_file, remove_tree
from ..common.globs import GlobSet
from ..common.messages import Message
from ..common.text import format_list
from ..records.files import UserEdit
from ..snapshots.changes import EntryChange, iter_edited_entries
from ..snapshots.database import SnapshotDatabase
from ..snapshots.git import GitError, run_git
from ..snapshots.reused_files import VersionIndex, count_bytes, split_lines
from ..snapshots.symlinks import create_symlink, read_portable_target
from ..snapshots.tree import Entry, format_relative_path, load_snapshot
from .writer import make_directories, write_file


class EditHistory(NamedTuple):
    """The ids of the snapshots that show what the baseline and the trial wrote before an edit."""

    start_id: str
    baseline_ids: Sequence[str]
    trial_ids: Sequence[str]


class _Version(NamedTuple):
    """The content of a file, or the portable target of a symlink."""

    data: bytes
    is_symlink: bool = False
    is_executable: bool = False


class _MergeConflictError(Exception):
    pass


def apply_edit(
    database: SnapshotDatabase,
    edit: UserEdit,
    root: Path,
    protected: GlobSet | None = None,
    history: EditHistory | None = None,
) -> None:
    """Merge `edit` into the copy at the real path `root`. Raises ConflictError, and writes nothing, if that fails.

    With `protected`, only the matching paths are merged, and the user's version resolves a conflict. With `history`,
    it is a conflict if the edit adds work of the baseline that the trial never had.
    """
    changes = [
        change
        for change in iter_edited_entries(database, edit)
        if not protected or protected.matches_path(os.fsdecode(change.path))
    ]
    deleted_paths = {root / os.fsdecode(change.path) for change in changes if not change.new}
    results: list[tuple[EntryChange, _Version | None]] = []
    conflicts, subdirectory = [], load_snapshot(database, edit.after).subdirectory
    renames = {} if protected else _find_renames(database, changes, root, deleted_paths)
    added_lines: dict[bytes, set[bytes]] = {}
    for change in changes:
        base, theirs = _load_version(database, change.old), _load_version(database, change.new)
        try:
            ours = current = _read_version(root, root / os.fsdecode(change.path), deleted_paths)
            if change.path in renames:
                base, ours = renames[change.path]
            if (merged := _merge_versions(base, ours, theirs)) != current:
                results.append((change, merged))
                if history and merged and not merged.is_symlink:
                    added_lines[change.path] = split_lines(merged.data) - split_lines(ours.data if ours else b"")
        except _MergeConflictError:
            conflicts.append(change.path)
            results.append((change, theirs))
    if history and added_lines:
        conflicts += _list_baseline_work(database, history, added_lines)
    if conflicts and not protected:
        paths = format_list(sorted(format_relative_path(path, subdirectory) for path in conflicts))
        raise ConflictError(Message("workspace.edit-conflict", prompt_number=edit.prompt_index + 1, paths=paths))
    # Deletions come first, because a file may replace a directory, or the reverse.
    for change, version in sorted(results, key=lambda result: result[1] is not None):
        _write_version(root, change, version, root / os.fsdecode(subdirectory))


def _find_renames(
    database: SnapshotDatabase, changes: list[EntryChange], root: Path, deleted_paths: set[Path]
) -> dict[bytes, tuple[_Version | None, _Version | None]]:
    """Return the base and our version for both paths of each renamed file whose version in the copy is not the base."""
    renames: dict[bytes, tuple[_Version | None, _Version | None]] = {}
    added_files = {
        path: new for path, old, new in changes if new and not old and not os.path.lexists(root / os.fsdecode(path))
    }
    for path, old, new in changes if added_files else ():
        with suppress(_MergeConflictError):
            if old and not new and (ours := _read_version(root, root / os.fsdecode(path), deleted_paths)):
                base = _load_version(database, old)
                if ours != base and (target := _find_rename_target(database, old, added_files)):
                    renames[path], renames[target] = (ours, ours), (base, ours)
                    del added_files[target]
    return renames


def _find_rename_target(database: SnapshotDatabase, old: Entry, added_files: dict[bytes, Entry]) -> bytes | None:
    """Return the path in `added_files` that is most similar to `old`, if it is unique and, as in git, at least 50%."""
    if old.kind != "file":
        return None
    old_lines, candidates = split_lines(database.read_content(old.content)), []
    for path, entry in added_files.items():
        if entry.kind == "file":
            lines = split_lines(database.read_content(entry.content))
            similarity = count_bytes(lines & old_lines) / max(count_bytes(lines), count_bytes(old_lines), 1)
            if similarity >= 0.5:
                candidates.append(((similarity, entry.name == old.name), path))
    candidates.sort(reverse=True)
    is_ambiguous = len(candidates) > 1 and candidates[0][0] == candidates[1][0]
    return candidates[0][1] if candidates and not is_ambiguous else None


def _list_baseline_work(
    database: SnapshotDatabase, history: EditHistory, added_lines: dict[bytes, set[bytes]]
) -> list[bytes]:
    """Return the paths whose `added_lines` come from a file of the baseline, unless the trial wrote them too."""
    baseline, trial = (
        VersionIndex(database, history.start_id, ids) for ids in (history.baseline_ids, history.trial_ids)
    )
    return [
        path
        for path, lines in added_lines.items()
        if not all(trial.has_lines(lines & source.added_lines) for source in baseline.find_sources(lines))
    ]


def _load_version(database: SnapshotDatabase, entry: Entry | None) -> _Version | None:
    if not entry:
        return None
    if entry.kind == "link":
        return _Version(entry.content, is_symlink=True)
    return _Version(database.read_content(entry.content), is_executable=bool(entry.mode & stat.S_IXUSR))


def _read_version(root: Path, path: Path, deleted_paths: set[Path]) -> _Version | None:
    """Return the version at `path`, or None if nothing is there once the edit's `deleted_paths` are removed."""
    for parent in reversed(path.relative_to(root).parents[:-1]):
        if os.path.lexists(directory := root / parent) and (directory.is_symlink() or not directory.is_dir()):
            if directory in deleted_paths:
                return None
            raise _MergeConflictError
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return _Version(read_portable_target(str(path), str(root)), is_symlink=True)
        if not stat.S_ISDIR(mode):
            return _Version(read_regular_file(path), is_executable=bool(mode & stat.S_IXUSR))
        if all(parent / name in deleted_paths for parent, _, names in path.walk() for name in names):
            return None
    except FileNotFoundError:
        return None
    except OSError:
        pass
    raise _MergeConflictError


def _merge_versions(base: _Version | None, ours: _Version | None, theirs: _Version | None) -> _Version | None:
    if ours in (base, theirs):
        return theirs
    if not (base and ours and theirs) or base.is_symlink or ours.is_symlink or theirs.is_symlink:
        raise _MergeConflictError
    is_executable = ours.is_executable if base.is_executable == theirs.is_executable else theirs.is_executable
    return _Version(_merge_contents(base.data, ours.data, theirs.data), is_executable=is_executable)


def _merge_contents(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    # Git must not run in the copy, whose configuration the agent can write.
    with tempfile.TemporaryDirectory(prefix="agent-lab-") as directory:
        for name, data in (("ours", ours), ("base", base), ("theirs", theirs)):
            Path(directory, name).write_bytes(data)
        try:
            return run_git(Path(directory), "merge-file", "-p", "ours", "base", "theirs")
        except GitError as error:
            if error.message.code == "snapshots.git-unavailable":
                raise
            raise _MergeConflictError from None


def _write_version(root: Path, change: EntryChange, version: _Version | None, working_directory: Path) -> None:
    encoded_root, parent = os.fsencode(root), change.path[: change.path.rfind(b"/") + 1]
    path = encoded_root + b"/" + change.path
    make_directories(encoded_root, parent)
    remove_tree(path)
    if not (version and change.new):
        with suppress(OSError):  # Like git, remove the directories that become empty.
            for directory in Path(os.fsdecode(change.path)).parents[:-1]:
                if root / directory != working_directory:
                    (root / directory).rmdir()
    elif version.is_symlink:
        create_symlink(path, version.data, encoded_root)
    else:
        mode = change.new.mode
        if version.is_executable != bool(mode & stat.S_IXUSR):
            mode = mode | (mode & 0o444) >> 2 if version.is_executable else mode & ~0o111
        write_file(path, [version.data], mode, time.time_ns())
