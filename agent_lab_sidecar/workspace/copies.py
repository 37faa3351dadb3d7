"""Isolated working copies of a snapshot, in which trials and checks run."""

import os
import posixpath
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from ..common.errors import ConflictError, LabError, StoreError, UnavailableError
from ..common.filesystem import remove_tree
from ..common.messages import Message
from ..common.text import format_list, format_path
from ..records.files import DependencyDirectory, IgnoredFileChange, UserEdit, WorkingCopy, is_dependency_in_scope
from ..snapshots.builder import load_scan_cache, save_scan_cache
from ..snapshots.database import CHUNK_BYTES, SnapshotDatabase, open_database
from ..snapshots.dependencies import NODE_MODULES
from ..snapshots.git import GitError
from ..snapshots.git_builder import RepositoryBuilder
from ..snapshots.locks import open_locked_database
from ..snapshots.scanner import ScanCache, Scanner
from ..snapshots.timestamps import get_change_time, wait_for_next_tick
from ..snapshots.tree import Entry, Repository, Snapshot, format_relative_path, load_snapshot, walk_tree
from ..store.store import Store
from . import copy_state
from .dependencies import describe_missing_dependencies, restore_dependencies
from .ignored_files import IgnoredFileCopier
from .restore import restore_matching_paths
from .user_edits import EditHistory, apply_edit
from .user_ignored_files import copy_ignored_changes
from .user_installations import copy_installation
from .user_staging import stage_changes
from .writer import write_entries

_MAX_LIST_LENGTH = 100
_MAX_PATHS_PER_NOTE = 5
_MAX_UNCACHED_ENTRIES = 100


def create_copy(store: Store, snapshot_id: str, directory: Path) -> WorkingCopy:
    """Write the snapshot `snapshot_id` to `directory`, which must be new or empty, and return the copy's record.

    Garbage collection skips the copy until `finalize_copy` is called or this process exits.
    """
    if os.path.lexists(directory) and (not directory.is_dir() or any(directory.iterdir())):
        raise ConflictError(Message("workspace.already-exists", path=directory))
    with open_locked_database(store) as database, _convert_write_errors(directory):
        snapshot = load_snapshot(database, snapshot_id)
        copy_state.acquire_copy(directory)
        try:
            directory.mkdir(exist_ok=True)
            return _populate_copy(store, database, snapshot_id, snapshot, directory)
        except BaseException:
            with suppress(LabError):
                remove_copy(directory)
            raise


def restore_paths(
    store: Store, snapshot_id: str, directory: Path, globs: Iterable[str], user_edits: Sequence[UserEdit] = ()
) -> None:
    """Restore the paths that match `globs`, in the new copy at `directory`, to the snapshot `snapshot_id`.

    `globs` start at the snapshot's working directory. `user_edits` to those paths are applied again.
    """
    with open_locked_database(store) as database, _convert_write_errors(directory):
        snapshot, root = load_snapshot(database, snapshot_id), directory.resolve()
        restore_matching_paths(store, database, snapshot, root, list(globs), user_edits)
        for repository in snapshot.repositories:
            if (work_tree := _get_work_tree(repository, os.fsencode(root))).resolve() == work_tree:
                with suppress(GitError):  # The agent may have deleted the repository.
                    RepositoryBuilder(database, repository, work_tree).refresh_index()


def apply_user_edit(store: Store, edit: UserEdit, directory: Path, history: EditHistory | None = None) -> None:
    """Merge `edit` into the copy at `directory`. Raises ConflictError, and writes nothing, if that is impossible.

    With `history`, an edit that contains the baseline's earlier work is a conflict too.
    """
    with open_locked_database(store) as database, _convert_write_errors(directory):
        apply_edit(database, edit, directory.resolve(), history=history)


def apply_user_staging(store: Store, edit: UserEdit, sources: Sequence[str], copy_id: str, directory: Path) -> None:
    """Stage the changes of `edit` from `sources` in the copy at `directory`, whose snapshot is `copy_id`."""
    if edit.staged_changes:
        with open_locked_database(store) as database, _convert_write_errors(directory):
            stage_changes(database, edit, sources, copy_id)


def copy_user_ignored_files(
    store: Store, after_id: str, changes: Sequence[IgnoredFileChange], directory: Path
) -> list[str]:
    """Copy the files of `changes`, as of the snapshot `after_id`, to the copy at `directory`. Return the failures."""
    if not changes:
        return []
    with open_locked_database(store) as database, _convert_write_errors(directory):
        return copy_ignored_changes(store, database, after_id, changes, directory.resolve())


def apply_user_installation(
    store: Store, start_id: str, edit: UserEdit, installed: DependencyDirectory, directory: Path
) -> None:
    """Add the packages `installed` of `edit` to the copy of the snapshot `start_id` at `directory`.

    Raises UnavailableError if the original no longer has them, or if they depend on the baseline's installations.
    """
    with open_locked_database(store) as database, _convert_write_errors(directory):
        if not copy_installation(store, database, start_id, edit, installed, directory.resolve()):
            packages, number = format_list(installed.packages, _MAX_PATHS_PER_NOTE), edit.prompt_index + 1
            raise UnavailableError(
                Message("workspace.installation-missing", prompt_number=number, path=installed.path, packages=packages)
            )


def remove_incomplete_node_modules(copy: WorkingCopy) -> None:
    """Remove each node_modules of `copy` that lacks packages, because an installer would trust its state files."""
    with _convert_write_errors(Path(copy.path)):
        for missing in copy.missing_dependencies:
            if posixpath.basename(missing.path) == NODE_MODULES:
                remove_tree(os.fsencode(os.path.join(copy.working_directory, missing.path)))


def finalize_copy(directory: Path, ended_ns: int | None = None) -> None:
    """Unlock the copy at `directory`. If it changes after `ended_ns`, by default now, it is never garbage collected."""
    copy_state.mark_finalized(directory, ended_ns or time.time_ns())


def remove_copy(directory: Path) -> None:
    """Remove the copy at `directory`, its lock and marker files, and its trial's directory if that is then empty."""
    with _convert_write_errors(directory):
        try:
            remove_tree(os.fsencode(directory))
        finally:
            copy_state.release_copy(directory)
        copy_state.get_marker_path(directory).unlink(missing_ok=True)
        copy_state.get_lock_path(directory).unlink(missing_ok=True)
    if directory.name == "workspace":
        with suppress(OSError):
            directory.parent.rmdir()


@contextmanager
def _convert_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise StoreError(Message("workspace.write-failed", path=directory, reason=error)) from None


def _populate_copy(
    store: Store, database: SnapshotDatabase, snapshot_id: str, snapshot: Snapshot, directory: Path
) -> WorkingCopy:
    root = os.fsencode(directory.resolve())
    tree = list(walk_tree(database, snapshot.tree))
    non_files = {path + entry.name: entry for path, _, entries in tree for entry in entries if entry.kind != "file"}
    for path, entry in non_files.items():
        if entry.kind == "folder":
            os.mkdir(root + b"/" + path, entry.mode | 0o700)

    cache, notes = ScanCache(), list(snapshot.notes)
    copier = IgnoredFileCopier(store, snapshot, os.fsdecode(root))
    ignored_paths = {os.fsdecode(path) for path, entry in non_files.items() if entry.kind == "ignored"}
    with ThreadPoolExecutor(1) as pool:
        futures = [
            pool.submit(_build_history, store, snapshot, repository, root) for repository in snapshot.repositories
        ]
        for path, content_id, entries in tree:
            cache.directories[path] = write_entries(database, root, path, entries)
            cache.directories[path].content_id = content_id
        for ignored_path in sorted(ignored_paths):
            copier.copy_path(ignored_path)
        missing_dependencies = list(restore_dependencies(database, snapshot, copier, ignored_paths))
    for repository, future in reversed(list(zip(snapshot.repositories, futures, strict=True))):
        builder = RepositoryBuilder(database, repository, _get_work_tree(repository, root))
        if (history_notes := future.result()) is None:
            builder.build_without_history()
        staged_paths = builder.check_out_paths(ignored_paths.intersection(copier.omitted_paths + copier.missing_paths))
        copier.missing_paths = [path for path in copier.missing_paths if path not in staged_paths]
        builder.refresh_index()
        notes += (history_notes or []) + builder.notes
        if staged_paths:
            notes.append(Message("workspace.checked-out-paths", paths=_format_paths(snapshot, sorted(staged_paths))))
    for path, entry in reversed(non_files.items()):
        if entry.kind == "folder":
            os.chmod(root + b"/" + path, entry.mode)
    if _should_cache_scan([entry for _, _, entries in tree for entry in entries]):
        _save_copy_cache(database, os.fsdecode(root), snapshot_id, cache)

    if copier.has_original:
        new_paths = _iter_new_ignored_paths(store, database, snapshot, non_files)
        copier.omitted_paths += [os.fsdecode(path) for path in new_paths if not os.path.lexists(root + b"/" + path)]
    copier.copied_paths.sort()
    copier.omitted_paths.sort()
    notes += _iter_path_notes(snapshot, non_files, copier)
    required_dependencies = tuple(missing for missing in missing_dependencies if is_dependency_in_scope(missing.path))
    notes += (
        describe_missing_dependencies(missing)
        for missing in missing_dependencies
        if missing not in required_dependencies
    )
    missing_paths = [*(missing.path for missing in required_dependencies), *_list_paths(snapshot, copier.missing_paths)]
    return WorkingCopy(
        path=str(directory),
        origin=format_path(snapshot.origin),
        copied_paths=_list_paths(snapshot, copier.copied_paths),
        omitted_paths=_list_paths(snapshot, copier.omitted_paths),
        notes=tuple(notes[:_MAX_LIST_LENGTH]),
        missing=tuple(dict.fromkeys(missing_paths)),
        subdirectory=format_path(snapshot.subdirectory),
        missing_dependencies=required_dependencies,
    )


def _should_cache_scan(entries: list[Entry]) -> bool:
    """Reading a small copy again is faster than committing its scan cache."""
    return len(entries) > _MAX_UNCACHED_ENTRIES or sum(entry.size for entry in entries) > CHUNK_BYTES


def _save_copy_cache(database: SnapshotDatabase, root: str, snapshot_id: str, cache: ScanCache) -> None:
    """The signatures in `cache` are valid only if the next write gets a later timestamp than the copy's files."""
    written_ns = time.time_ns()
    with database.open_transaction():
        save_scan_cache(database, root, snapshot_id, cache)
    wait_for_next_tick(written_ns)


def _iter_path_notes(snapshot: Snapshot, non_files: dict[bytes, Entry], copier: IgnoredFileCopier) -> Iterator[Message]:
    """Yield a note for each group of paths that is missing from the copy or from the lists in its record."""
    if copier.missing_paths:
        yield Message("workspace.missing-paths", paths=_format_paths(snapshot, copier.missing_paths))
    if unreadable_paths := [path for path, entry in non_files.items() if entry.kind == "unreadable"]:
        yield Message("workspace.unreadable-paths", paths=_format_paths(snapshot, unreadable_paths))
    if special_paths := [path for path, entry in non_files.items() if entry.kind == "special"]:
        yield Message("workspace.special-files", paths=_format_paths(snapshot, special_paths))
    if copier.skipped_repositories:
        yield Message("workspace.skipped-repositories", paths=_format_paths(snapshot, copier.skipped_repositories))
    if copied_paths := copier.copied_paths[_MAX_LIST_LENGTH:]:
        yield Message("workspace.more-copied-paths", paths=_format_paths(snapshot, copied_paths))
    if omitted_paths := copier.omitted_paths[_MAX_LIST_LENGTH:]:
        yield Message("workspace.more-omitted-paths", paths=_format_paths(snapshot, omitted_paths))


def _list_paths(snapshot: Snapshot, paths: Sequence[str]) -> tuple[str, ...]:
    """Return the first of `paths`, relative to the working directory of `snapshot`."""
    return tuple(format_relative_path(os.fsencode(path), snapshot.subdirectory) for path in paths[:_MAX_LIST_LENGTH])


def _format_paths(snapshot: Snapshot, paths: Sequence[str | bytes]) -> Message:
    relative_paths = [format_relative_path(os.fsencode(path), snapshot.subdirectory) for path in paths]
    return format_list(relative_paths, _MAX_PATHS_PER_NOTE)


def _get_work_tree(repository: Repository, root: bytes) -> Path:
    return Path(os.fsdecode(root + b"/" + repository.path))


def _build_history(store: Store, snapshot: Snapshot, repository: Repository, root: bytes) -> list[Message] | None:
    """Build `repository` and return the notes, or None if its history no longer exists.

    Runs in a thread while the files are written, so it opens its own connection.
    """
    with open_database(store) as database:
        builder = RepositoryBuilder(database, repository, _get_work_tree(repository, root))
        with suppress(GitError):
            if builder.build_with_history(is_remote=snapshot.is_remote):
                return builder.notes
    return None


def _iter_new_ignored_paths(
    store: Store, database: SnapshotDatabase, snapshot: Snapshot, non_files: dict[bytes, Entry]
) -> Iterator[bytes]:
    """Yield the ignored paths that were added to the original after `snapshot`, such as the baseline's build output."""
    directories = [b"", *(path for path, entry in non_files.items() if entry.kind == "folder")]
    with suppress(OSError):
        if all(get_change_time(os.lstat(snapshot.origin + b"/" + path)) <= snapshot.created_ns for path in directories):
            return
    origin = os.fsdecode(snapshot.origin)
    with suppress(LabError):
        scanner = Scanner(store, database, origin, load_scan_cache(database, origin), time.time_ns())
        for listing in islice(scanner.iter_listings(), store.read_settings().snapshots.max_files):
            yield from (path for name in listing.scan.ignored_names if (path := listing.path + name) not in non_files)
