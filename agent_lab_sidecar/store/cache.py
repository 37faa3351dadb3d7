"""Caches values derived from files in SQLite, across processes. Losing a value costs only time."""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from zlib import crc32

import msgspec

from ..common.codec import decode_message, encode_msgpack
from ..common.sqlite import open_connection

_BUSY_TIMEOUT_SECONDS = 1
_NON_CORRUPTION_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR,
}


class Cache[T]:
    """A table of values by name. Each value belongs to a partition, such as its task, that can be loaded separately."""

    def __init__(self, path: Path, table: str, value_type: type[T], version: str) -> None:
        """`version` identifies the source files and the deriving code. Values of another version are dropped."""
        self._path = path
        self._table = table
        self._decode = msgspec.msgpack.Decoder(value_type, dec_hook=decode_message).decode
        self._version = _hash_text(version)

    def load(self) -> dict[str, T]:
        """Return all values by name."""
        return self.load_mapped(lambda value: value)

    def load_mapped[R](self, transform: Callable[[T], R]) -> dict[str, R]:
        """Return `transform(value)` by name, without holding all values in memory."""

        def read_rows(connection: sqlite3.Connection) -> dict[str, R]:
            rows = connection.execute(f"SELECT name, value, crc FROM {self._table}")
            return {name: transform(value) for name, value in self._decode_rows(rows)}

        return self._read_table(read_rows) or {}

    def load_partition_if_current(self, partition: str, signatures: Collection[int]) -> dict[str, T] | None:
        """Return at least the values of `partition`, or None unless the table's file signatures equal `signatures`."""

        def read_rows(connection: sqlite3.Connection) -> dict[str, T] | None:
            query = f"SELECT count(*), coalesce(sum(checksum - partition_hash), 0) FROM {self._table}"
            if connection.execute(query).fetchone() != (len(signatures), sum(map(_truncate_signature, signatures))):
                return None
            query = f"SELECT name, value, crc FROM {self._table} WHERE partition_hash = ?"
            return dict(self._decode_rows(connection.execute(query, (_hash_text(partition),))))

        return self._read_table(read_rows)

    def save(self, rows: Iterable[tuple[str, str, int, T]], removed: Iterable[str] = ()) -> None:
        """Store `rows` of (name, partition, file signature, value), and delete the names in `removed`."""
        table = self._table
        # The checksum covers the signature and the partition, so a corrupt row cannot leave its partition silently.
        encoded_rows = [
            (
                name,
                _hash_text(partition),
                _hash_text(partition) + _truncate_signature(signature),
                data := encode_msgpack(value),
                crc32(data),
            )
            for name, partition, signature, value in rows
        ]
        removed_rows = [(name,) for name in removed]

        def write_rows(connection: sqlite3.Connection) -> None:
            connection.execute("BEGIN IMMEDIATE")
            if not self._has_current_version(connection):
                for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                    connection.execute(f'DROP TABLE "{name}"')
                connection.execute(f"PRAGMA user_version = {self._version}")
            connection.execute(
                f"CREATE TABLE IF NOT EXISTS {table} (name TEXT PRIMARY KEY, partition_hash, checksum, value, crc)"
            )
            connection.execute(f"CREATE INDEX IF NOT EXISTS {table}_partitions ON {table} (partition_hash, checksum)")
            connection.executemany(f"DELETE FROM {table} WHERE name = ?", removed_rows)
            connection.executemany(f"REPLACE INTO {table} VALUES (?, ?, ?, ?, ?)", encoded_rows)
            connection.execute("COMMIT")

        if encoded_rows or removed_rows:
            with suppress(OSError):
                self._run_operation(write_rows, create=True)

    def _decode_rows(self, rows: Iterable[tuple[str, bytes, int]]) -> Iterator[tuple[str, T]]:
        """SQLite has no checksums, so each row has its own."""
        for name, data, crc in rows:
            if not isinstance(name, str) or not isinstance(data, bytes) or crc32(data) != crc:
                raise msgspec.DecodeError(f"Row {name!r} of the table {self._table} does not match its CRC")
            yield name, self._decode(data)

    def _has_current_version(self, connection: sqlite3.Connection) -> bool:
        return bool(connection.execute("PRAGMA user_version").fetchone()[0] == self._version)

    def _read_table[R](self, read_rows: Callable[[sqlite3.Connection], R]) -> R | None:
        def read_if_current(connection: sqlite3.Connection) -> R | None:
            connection.execute("BEGIN")
            exists = connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (self._table,)).fetchone()
            return read_rows(connection) if exists and self._has_current_version(connection) else None

        return self._run_operation(read_if_current, create=False)

    def _run_operation[R](self, operation: Callable[[sqlite3.Connection], R], *, create: bool) -> R | None:
        """Run `operation` on a new connection, since the file may be deleted at any time. Delete a corrupt file."""
        try:
            connection = open_connection(self._path, create=create, timeout_seconds=_BUSY_TIMEOUT_SECONDS)
            with closing(connection):
                return operation(connection)
        except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _NON_CORRUPTION_CODES:
                with suppress(OSError):
                    self._path.unlink()
            return None


def _hash_text(text: str) -> int:
    return crc32(text.encode(errors="replace")) >> 1


def _truncate_signature(signature: int) -> int:
    """Return the low 40 bits, so that SQLite can sum millions of signatures without overflow."""
    return signature & 0xFF_FFFF_FFFF
