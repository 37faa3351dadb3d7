"""Digests of the files in snapshots, which are equal whenever the files are, whatever their timestamps."""

import stat
from collections.abc import Iterable

from ..common.codec import encode_msgpack
from ..common.hashing import compute_digest, compute_hex_digest
from ..store.store import Store
from .database import SnapshotDatabase, open_database
from .tree import Entry, find_snapshot, read_entries


def compute_content_digests(store: Store, snapshot_ids: Iterable[str]) -> dict[str, str]:
    """Return the digest of each of `snapshot_ids` that `store` has. It can confirm a guess of a file's content.

    A digest covers the working directory, and the paths, contents and executable bits of the files and symlinks.
    Ignored files, empty directories and git's state are not part of it.
    """
    digests = {}
    directory_digests: dict[bytes, bytes] = {}
    with open_database(store) as database:
        for snapshot_id in snapshot_ids:
            if snapshot := find_snapshot(database, snapshot_id):
                _hash_directories(database, snapshot.tree, directory_digests)
                digests[snapshot_id] = compute_hex_digest(directory_digests[snapshot.tree] + snapshot.subdirectory)[:16]
    return digests


def _hash_directories(database: SnapshotDatabase, tree: bytes, digests: dict[bytes, bytes]) -> None:
    """Add the directories of `tree` to `digests`, by content id. One without files has an empty digest."""
    stack: list[tuple[bytes, list[Entry] | None]] = [(tree, None)]
    while stack:
        content_id, entries = stack.pop()
        if content_id in digests:
            continue
        if entries is None:
            entries = read_entries(database, content_id)
            stack += [(content_id, entries), *((entry.content, None) for entry in entries if entry.kind == "folder")]
            continue
        rows = [
            (entry.name, entry.kind, digests[entry.content], False)
            if entry.kind == "folder"
            else (entry.name, entry.kind, entry.content, bool(entry.mode & stat.S_IXUSR))
            for entry in entries
            if entry.kind in ("file", "link") or (entry.kind == "folder" and digests[entry.content])
        ]
        digests[content_id] = compute_digest(encode_msgpack(rows)) if rows else b""
