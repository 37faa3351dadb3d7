"""Finds the files and symlinks that differ between two snapshots."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from ..records.files import FileChange, UserEdit, list_edit_snapshots
from .database import SnapshotDatabase
from .path_resolution import resolve_path
from .tree import STORED_KINDS, Entry, Snapshot, format_relative_path, load_snapshot, read_entries


class EntryChange(NamedTuple):
    """A changed path. An entry is None if the path is neither a file nor a symlink in that snapshot."""

    path: bytes
    """Relative to the root of the compared trees."""
    old: Entry | None
    new: Entry | None

    def to_file_change(self, subdirectory: bytes) -> FileChange:
        """Return the change with its path relative to the working directory `subdirectory`."""
        return _build_change(
            format_relative_path(self.path, subdirectory), existed=bool(self.old), exists=bool(self.new)
        )


def list_agent_changes(
    database: SnapshotDatabase, start_id: str, end_id: str, user_edits: Sequence[UserEdit]
) -> tuple[FileChange, ...]:
    """Return the changes from the snapshot `start_id` to `end_id` that are not due to `user_edits`, sorted by path."""
    snapshots = [load_snapshot(database, name) for name in (start_id, *list_edit_snapshots(user_edits), end_id)]
    edited_paths = {change.path for edit in user_edits for change in edit.changes}
    changes = [
        item for item in list_file_changes(database, snapshots[0], snapshots[-1]) if item.path not in edited_paths
    ]
    kinds_by_path: dict[str, list[str]] = {}
    for old, new in batched(snapshots, 2, strict=True) if edited_paths else ():
        for change in list_file_changes(database, old, new):
            if change.path in edited_paths:
                kinds_by_path.setdefault(change.path, []).append(change.kind)
    for path, kinds in kinds_by_path.items():
        existed, exists = kinds[0] != "added", kinds[-1] != "deleted"
        if existed or exists:
            changes.append(_build_change(path, existed=existed, exists=exists))
    return tuple(sorted(changes, key=lambda change: change.path))


def list_file_changes(database: SnapshotDatabase, old: Snapshot, new: Snapshot) -> tuple[FileChange, ...]:
    """Return the changes from `old` to `new`, sorted by their paths, which are relative to the working directory.

    If the snapshots have different working directories, only the contents of those are compared.
    """
    if old.subdirectory == new.subdirectory:
        subdirectory, trees = new.subdirectory, [old.tree, new.tree]
    else:
        subdirectory, trees = b"", [_get_subtree(resolve_path(database, side, ".").entry) for side in (old, new)]
    changes = (change.to_file_change(subdirectory) for change in iter_entry_changes(database, *trees))
    return tuple(sorted(changes, key=lambda change: change.path))


def iter_entry_changes(database: SnapshotDatabase, old_tree: bytes, new_tree: bytes) -> Iterator[EntryChange]:
    """Yield the changes from `old_tree` to `new_tree`, except to paths that either ignores."""
    stack = [(b"", old_tree, new_tree)]
    while stack:
        path, *trees = stack.pop()
        old_entries, new_entries = ({entry.name: entry for entry in read_entries(database, tree)} for tree in trees)
        for name in old_entries.keys() | new_entries.keys():
            old, new = old_entries.get(name), new_entries.get(name)
            if (old and old.kind not in (*STORED_KINDS, "special")) or (new and new.kind in ("ignored", "private")):
                continue
            if new and new.kind == "unreadable":
                # Making a file unreadable must not hide that it was changed.
                yield EntryChange(path + name, old, new)
                continue
            if _get_subtree(old) != _get_subtree(new):
                stack.append((path + name + b"/", _get_subtree(old), _get_subtree(new)))
            if (old_key := _get_file_key(old)) != (new_key := _get_file_key(new)):
                yield EntryChange(path + name, old if old_key else None, new if new_key else None)


def iter_edited_entries(database: SnapshotDatabase, edit: UserEdit) -> Iterator[EntryChange]:
    """Yield the changes of `edit` with their entries. The paths are relative to the snapshots' root."""
    before, after = load_snapshot(database, edit.before), load_snapshot(database, edit.after)
    paths = {change.path for change in edit.changes}
    for change in iter_entry_changes(database, before.tree, after.tree):
        is_readable = not change.new or change.new.kind != "unreadable"
        if is_readable and format_relative_path(change.path, after.subdirectory) in paths:
            yield change


def _build_change(path: str, *, existed: bool, exists: bool) -> FileChange:
    return FileChange(path, "changed" if existed and exists else "added" if exists else "deleted")


def _get_file_key(entry: Entry | None) -> tuple[str, bytes, int] | None:
    """Return the fields by which a file or symlink `entry` is compared, or None for any other."""
    return (entry.kind, entry.content, entry.mode) if entry and entry.kind in ("file", "link") else None


def _get_subtree(entry: Entry | None) -> bytes:
    return entry.content if entry and entry.kind == "folder" else b""
