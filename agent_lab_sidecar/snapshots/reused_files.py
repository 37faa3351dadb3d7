"""Finds the agent's earlier work in a user's edit, as after a rename, a copy or `git stash pop`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..records.files import UserEdit
from .changes import iter_edited_entries, iter_entry_changes
from .database import SnapshotDatabase
from .tree import Entry, load_snapshot

_WORD_CHARACTER = re.compile(rb"[\w\x80-\xff]")


class FileVersion(NamedTuple):
    """A file that differs from the start state."""

    snapshot_id: str
    """The last snapshot that has this version."""
    path: bytes
    entry: Entry
    added_lines: set[bytes]


def split_lines(data: bytes) -> set[bytes]:
    """Return the stripped lines of `data`, except those that have only punctuation."""
    return {line.strip() for line in data.splitlines() if _WORD_CHARACTER.search(line)}


def count_bytes(lines: Iterable[bytes]) -> int:
    """Return the total length of `lines`."""
    return sum(map(len, lines))


class VersionIndex:
    """The versions of the files in the snapshots `snapshot_ids` that differ from the snapshot `start_id`."""

    def __init__(self, database: SnapshotDatabase, start_id: str, snapshot_ids: Sequence[str]) -> None:
        self._versions: list[FileVersion] = []
        self._indexes_by_line: defaultdict[bytes, list[int]] = defaultdict(list)
        start_tree, visited = load_snapshot(database, start_id).tree, set()
        for snapshot_id in reversed(snapshot_ids):
            for path, old, new in iter_entry_changes(database, start_tree, load_snapshot(database, snapshot_id).tree):
                if new and (path, new.content) not in visited:
                    visited.add((path, new.content))
                    lines = _read_lines(database, new) - _read_lines(database, old)
                    for line in lines:
                        self._indexes_by_line[line].append(len(self._versions))
                    self._versions.append(FileVersion(snapshot_id, path, new, lines))
        self._sizes = [count_bytes(version.added_lines) for version in self._versions]

    def has_lines(self, lines: set[bytes]) -> bool:
        """Return whether each of `lines` was added in some version."""
        return all(line in self._indexes_by_line for line in lines)

    def find_sources(self, lines: set[bytes]) -> list[FileVersion]:
        """Return the versions whose added lines share with `lines` at least half the bytes of the smaller set."""
        shared_bytes, size = Counter[int](), count_bytes(lines)
        for line in lines:
            for index in self._indexes_by_line.get(line, ()):
                shared_bytes[index] += len(line)
        return [
            self._versions[index] for index, count in shared_bytes.items() if 2 * count >= min(size, self._sizes[index])
        ]


def iter_reused_versions(database: SnapshotDatabase, start_id: str, edits: Sequence[UserEdit]) -> Iterator[FileVersion]:
    """Yield the file versions, from after the snapshot `start_id`, whose lines one of the later `edits` adds again."""
    for count, edit in enumerate(edits, 1):
        if edit.changes:
            index = VersionIndex(database, start_id, [earlier.before for earlier in edits[:count]])
            for _, old, new in iter_edited_entries(database, edit):
                yield from index.find_sources(_read_lines(database, new) - _read_lines(database, old))


def _read_lines(database: SnapshotDatabase, entry: Entry | None) -> set[bytes]:
    return split_lines(database.read_content(entry.content)) if entry and entry.kind == "file" else set()
