"""Removes snapshots and unreferenced chunks while other processes continue to create and read snapshots."""

import math
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ..common.errors import ConflictError
from ..common.locks import try_exclusive_lock
from ..common.messages import Message
from ..store.store import Store
from .database import CHUNK_BYTES, SnapshotDatabase, get_database_path, split_digests
from .locks import get_gc_lock_path
from .tree import decode_snapshot, iter_referenced_contents, list_snapshot_ids, load_snapshot

_WAIT_SECONDS = 10.0
_MAX_BATCH_BYTES = 16 * CHUNK_BYTES
_MAX_BATCH_ROWS = 5_000
_VACUUM_BATCH_PAGES = 1_000


@contextmanager
def lock_snapshots(store: Store) -> Iterator[None]:
    """Keep snapshots of `store` from being created or copied. Hold it briefly: a user's turn may be waiting."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        with try_exclusive_lock(get_gc_lock_path(store)) as is_acquired:
            if is_acquired:
                yield
                return
        time.sleep(0.05)
    raise ConflictError(Message("snapshots.in-use"))


def _sleep_between_batches() -> None:
    """Sleep for longer than SQLite's maximum retry interval, so that a waiting connection gets the lock."""
    time.sleep(0.11)


class SnapshotCollector:
    """A mark-and-sweep collector: a chunk in `database` is unreferenced until a snapshot that uses it is retained."""

    def __init__(self, store: Store, database: SnapshotDatabase) -> None:
        self._store, self._database = store, database
        self._visited_directories: set[bytes] = set()
        self._retained_ids: set[str] = set()
        self._unreferenced_sizes = {digest: 0 for (digest,) in database.connection.execute("SELECT digest FROM chunks")}
        rows = database.connection.execute("SELECT id, data FROM snapshots").fetchall()
        self.snapshots = {snapshot_id: decode_snapshot(data) for snapshot_id, data in rows}
        self.removed_count = 0

    def list_open_turn_snapshots(self) -> set[str]:
        """Return the snapshot ids of sessions whose last turn has not ended, and that may have no run yet."""
        last_rows = "SELECT max(rowid) FROM turns GROUP BY session"
        open_sessions = f"SELECT session FROM turns WHERE moment = 'before' AND rowid IN ({last_rows})"
        rows = self._database.connection.execute(f"SELECT snapshot FROM turns WHERE session IN ({open_sessions})")
        return {snapshot_id for (snapshot_id,) in rows}

    def retain_snapshot(self, snapshot_id: str, max_bytes: float = math.inf) -> int | None:
        """Retain the snapshot `snapshot_id`, and return the bytes that this adds to the retained data.

        If that would exceed `max_bytes`, return None and do not retain it.
        """
        if snapshot_id in self._retained_ids:
            return 0
        sizes = self._unreferenced_sizes
        content_ids = iter_referenced_contents(self._database, self.snapshots[snapshot_id], self._visited_directories)
        digests = {digest for content_id in content_ids for digest in split_digests(content_id) if digest in sizes}
        added_bytes = sum(sizes[digest] for digest in digests)
        if added_bytes > max_bytes:
            self._visited_directories.clear()
            return None
        for digest in digests:
            del sizes[digest]
        self._retained_ids.add(snapshot_id)
        return added_bytes

    def measure_unreferenced_bytes(self) -> int:
        """Read the sizes of the unreferenced chunks, and return their sum.

        Until this is called every size is 0, which avoids reading the chunks that must be retained anyway.
        """
        for digest in self._unreferenced_sizes:
            rows = self._database.connection.execute(
                "SELECT length(data) FROM chunks WHERE digest = ?", (digest,)
            ).fetchall()
            self._unreferenced_sizes[digest] = rows[0][0] if rows else 0
        return self.get_unreferenced_bytes()

    def get_unreferenced_bytes(self) -> int:
        """Return the total measured size of the chunks that are still unreferenced."""
        return sum(self._unreferenced_sizes.values())

    def list_unretained_ids(self) -> Collection[str]:
        """Return the ids of the snapshots that have not been retained."""
        return self.snapshots.keys() - self._retained_ids

    def remove_snapshots(self, expiry_ms: int) -> None:
        """Delete the unretained snapshots, stale scan caches, and turn rows before `expiry_ms` that have no snapshot.

        The caller must hold `lock_snapshots`.
        """
        snapshot_ids = self.list_unretained_ids()
        with self._database.open_transaction() as connection:
            connection.executemany(
                "DELETE FROM snapshots WHERE id = ?", [(snapshot_id,) for snapshot_id in snapshot_ids]
            )
            cache_rows = connection.execute("SELECT folder FROM memos").fetchall()
            stale_rows = [(directory,) for (directory,) in cache_rows if not os.path.isdir(directory)]
            connection.executemany("DELETE FROM memos WHERE folder = ?", stale_rows)
            connection.execute("DELETE FROM memos WHERE snapshot NOT IN (SELECT id FROM snapshots)")
            connection.execute(
                "DELETE FROM turns WHERE at < ? AND coalesce(snapshot, '') NOT IN (SELECT id FROM snapshots)",
                (expiry_ms,),
            )
        self.removed_count = len(snapshot_ids)

    def remove_unreferenced_chunks(self) -> None:
        """Delete the unreferenced chunks and shrink the file, in batches between which other processes can write."""
        connection = self._database.connection
        connection.execute("PRAGMA secure_delete = OFF")  # Zeroing would need as much free disk space as it frees.
        while self._unreferenced_sizes:
            with lock_snapshots(self._store):
                self._retain_new_snapshots()
                batch: list[tuple[bytes]] = []
                batch_bytes = 0
                while self._unreferenced_sizes and batch_bytes < _MAX_BATCH_BYTES and len(batch) < _MAX_BATCH_ROWS:
                    digest, size = self._unreferenced_sizes.popitem()
                    batch.append((digest,))
                    batch_bytes += size
                with self._database.open_transaction():
                    connection.executemany("DELETE FROM chunks WHERE digest = ?", batch)
            _sleep_between_batches()
        self._shrink_file()

    def _shrink_file(self) -> None:
        connection = self._database.connection
        # SQLite truncates the file after it commits a vacuum. If the process dies in between, the excess belongs to
        # no page, and only the next vacuum that has a page to free removes it.
        ((used_bytes,),) = connection.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        if (path := get_database_path(self._store)).exists() and path.stat().st_size > used_bytes:
            with self._database.open_transaction():
                connection.execute("CREATE TABLE free_page (unused)")
                connection.execute("DROP TABLE free_page")
        while (
            connection.execute("PRAGMA freelist_count").fetchone()[0]
            and connection.execute("PRAGMA auto_vacuum").fetchone()[0]
        ):
            connection.executescript(f"PRAGMA incremental_vacuum({_VACUUM_BATCH_PAGES})")
            _sleep_between_batches()

    def _retain_new_snapshots(self) -> None:
        """A snapshot created since the collection started may refer to a chunk that was unreferenced then."""
        for snapshot_id in list_snapshot_ids(self._database) - self._retained_ids:
            self.snapshots[snapshot_id] = load_snapshot(self._database, snapshot_id)
            self.retain_snapshot(snapshot_id)
