"""Finds what the user staged or unstaged between two snapshots."""

import hashlib
from collections.abc import Iterator
from typing import Literal

from ..records.files import StagedChange
from .database import SnapshotDatabase
from .tree import Entry, Repository, Snapshot, format_relative_path, read_entries, read_staged_lines

_SUBMODULE_MODE = b"160000"


def read_index_entries(database: SnapshotDatabase, repository: Repository) -> dict[bytes, list[bytes]]:
    """Return the mode, object id and stage of each file in the index of `repository`, by its path there."""
    lines = (line.partition(b"\t") for line in read_staged_lines(database, repository.index))
    return {path: fields.split()[1:] for fields, _, path in lines if _SUBMODULE_MODE not in fields.split()}


def iter_staged_changes(database: SnapshotDatabase, before: Snapshot, after: Snapshot) -> Iterator[StagedChange]:
    """Yield the index entries that differ between `before` and `after`, in each repository whose HEAD did not move."""
    old_repositories = {repository.path: repository for repository in before.repositories}
    for repository in after.repositories:
        old = old_repositories.get(repository.path)
        if not old or old.commit != repository.commit or old.index == repository.index:
            continue
        old_entries, new_entries = read_index_entries(database, old), read_index_entries(database, repository)
        for name in sorted(old_entries.keys() | new_entries.keys()):
            if (fields := new_entries.get(name)) != old_entries.get(name):
                path = repository.path + name
                source: Literal["before", "after", "index"] = "index"
                if _is_staged(database, repository, fields, _find_entry(database, after, path)):
                    source = "after"
                elif _is_staged(database, repository, fields, _find_entry(database, before, path)):
                    source = "before"
                yield StagedChange(format_relative_path(path, after.subdirectory), source)


def _find_entry(database: SnapshotDatabase, snapshot: Snapshot, path: bytes) -> Entry | None:
    """Return the entry at `path` from the root of `snapshot`, or its ancestor that is no stored directory."""
    entry: Entry | None = Entry(b"", "folder", snapshot.tree)
    for name in path.split(b"/"):
        if entry and entry.kind == "folder":
            entry = next((child for child in read_entries(database, entry.content) if child.name == name), None)
    return entry


def _is_staged(
    database: SnapshotDatabase, repository: Repository, fields: list[bytes] | None, entry: Entry | None
) -> bool:
    """Return whether `git add` of the work tree's `entry` results in the index entry with `fields`."""
    if not (fields and entry):
        return not (fields or entry)
    if entry.kind not in ("file", "link") or fields[2] != b"0":
        return False
    data = entry.content if entry.kind == "link" else database.read_content(entry.content)
    return any(
        hashlib.new(repository.object_format, b"blob %d\0%s" % (len(blob), blob)).hexdigest() == fields[1].decode()
        for blob in (data, data.replace(b"\r\n", b"\n"))
    )
