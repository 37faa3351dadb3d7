"""Opens SQLite databases. Every call on a connection blocks, so none belongs on the event loop."""

import os
import sqlite3
from pathlib import Path, PurePath
from urllib.parse import quote

from .errors import StoreError
from .filesystem import make_private_directory
from .messages import Message

BUSY_TIMEOUT_SECONDS = 60


def open_connection(
    path: Path | None, *, create: bool, timeout_seconds: float = BUSY_TIMEOUT_SECONDS
) -> sqlite3.Connection:
    """Open the database at `path`, or an empty one in memory if that is None. Transactions are explicit.

    With `create`, a missing file is created, readable by the user alone. Any thread may use the connection, one at a
    time. `timeout_seconds` limits the wait for another connection's lock.
    """
    is_new = path is not None and create and not path.exists()
    if path and is_new:
        make_private_directory(path.parent)
    uri = f"{_format_uri(path.absolute())}?mode={'rwc' if create else 'rw'}" if path else ":memory:"
    connection = sqlite3.connect(uri, timeout=timeout_seconds, isolation_level=None, check_same_thread=False, uri=True)
    if path and is_new:
        # Closing any descriptor of a file drops this process's locks on it, so only SQLite may open or create it.
        path.chmod(0o600)
    return connection


def apply_schema(connection: sqlite3.Connection, path: Path, schema: str, format_version: int) -> None:
    """Run the script `schema` if the database is new. It must set `user_version` to `format_version`.

    Raises StoreError if a later release wrote the database at `path`.
    """
    (stored_version,) = connection.execute("PRAGMA user_version").fetchone()
    if stored_version > format_version:
        raise StoreError(Message("common.newer-format", path=path, format_version=stored_version))
    if not stored_version:
        connection.executescript(schema)
    connection.execute("PRAGMA synchronous = NORMAL")


def _format_uri(path: PurePath) -> str:
    """SQLite rejects a host name in a URI, so the server of a Windows network path stays in the path part."""
    return f"file://{'' if path.as_posix().startswith('/') else '/'}{quote(os.fsencode(path.as_posix()), safe='/:')}"
