"""The SQLite database that holds all snapshots.

SQLite stores small files several times faster than a file system does, and its transactions mean that a crash or a
full disk leaves either a complete snapshot or none. It uses a rollback journal, because WAL cannot be read on a
read-only disk.

Data is stored in chunks, by digest. A content id is the concatenation of the digests of a byte string's chunks.
"""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..common.errors import StoreError
from ..common.hashing import compute_digest
from ..common.messages import Message
from ..common.sqlite import apply_schema, open_connection
from ..store.store import Store

CHUNK_BYTES = 1 << 20
DIGEST_BYTES = 32
_MAX_PENDING_BYTES = 16 * CHUNK_BYTES
_FORMAT_VERSION = 1
# `memos` holds the scan caches. In `turns`, `at` is a time in milliseconds, and `moment` may be a TurnFlag.
_SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS chunks (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS snapshots (id TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS memos (folder BLOB PRIMARY KEY, snapshot TEXT NOT NULL, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS turns (
    session BLOB NOT NULL, turn INTEGER NOT NULL, moment TEXT NOT NULL, at INTEGER NOT NULL, snapshot TEXT, problem TEXT
);
CREATE INDEX IF NOT EXISTS turns_by_session ON turns (session);
PRAGMA user_version = {_FORMAT_VERSION};
COMMIT;
"""


def split_digests(content_id: bytes) -> list[bytes]:
    """Return the digests of the chunks that `content_id` refers to, in order."""
    return [content_id[offset : offset + DIGEST_BYTES] for offset in range(0, len(content_id), DIGEST_BYTES)]


class SnapshotDatabase:
    """Reads and writes chunks through `connection`. New chunks are buffered until the next transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._pending_chunks: dict[bytes, bytes] = {}
        self._pending_bytes = 0

    def add_content(self, data: bytes) -> bytes:
        """Add `data` and return its content id, which is empty if `data` is."""
        if not 0 < len(data) <= CHUNK_BYTES:
            offsets = range(0, len(data), CHUNK_BYTES)
            return b"".join(self.add_content(data[offset : offset + CHUNK_BYTES]) for offset in offsets)
        digest = compute_digest(data)
        self._pending_chunks[digest] = data
        self._pending_bytes += len(data)
        if self._pending_bytes > _MAX_PENDING_BYTES:
            with self.open_transaction():
                pass
        return digest

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a write transaction that also saves the buffered chunks. Keep it short: it blocks all other writers."""
        with self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            self.connection.executemany("INSERT OR IGNORE INTO chunks VALUES (?, ?)", self._pending_chunks.items())
            yield self.connection
        self._pending_chunks.clear()
        self._pending_bytes = 0

    def read_content(self, content_id: bytes) -> bytes:
        """Return the data that `content_id` refers to."""
        return b"".join(self.iter_chunks(content_id))

    def iter_chunks(self, content_id: bytes) -> Iterator[bytes]:
        """Yield the chunks that `content_id` refers to, in order."""
        for digest in split_digests(content_id):
            yield self._pending_chunks.get(digest) or self.read_chunks([digest])[digest]

    def read_chunks(self, digests: Collection[bytes]) -> dict[bytes, bytes]:
        """Return the saved chunks with `digests`, by digest. Raises StoreError if one is missing or damaged."""
        query = f"SELECT digest, data FROM chunks WHERE digest IN ({','.join('?' * len(digests))})"
        rows = self.connection.execute(query, tuple(digests)).fetchall()
        chunks = {digest: data for digest, data in rows if compute_digest(data) == digest}
        if len(chunks) < len(set(digests)):
            raise StoreError(Message("snapshots.damaged-chunk"))
        return chunks


def get_database_path(store: Store) -> Path:
    """Return the path of the snapshot database of `store`."""
    return store.snapshots_directory / "contents"


@contextmanager
def open_database(store: Store, *, create: bool = False) -> Iterator[SnapshotDatabase]:
    """Open the snapshot database of `store`, and raise SQLite and OS errors in the block as StoreError.

    Without `create`, a store that has no database reads as empty and is not modified.
    """
    path = get_database_path(store)
    try:
        is_on_disk = create or (path.exists() and path.stat().st_size > 0)
        with closing(open_connection(path if is_on_disk else None, create=create)) as connection:
            apply_schema(connection, path, _SCHEMA, _FORMAT_VERSION)
            yield SnapshotDatabase(connection)
    except (sqlite3.OperationalError, OSError) as error:
        raise StoreError(Message("snapshots.database-unavailable", path=path, reason=error)) from None
    except sqlite3.DatabaseError as error:
        raise StoreError(Message("snapshots.damaged-database", path=path, reason=error)) from None
