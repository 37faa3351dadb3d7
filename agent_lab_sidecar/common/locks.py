"""Shared and exclusive file locks between threads and processes.

They are SQLite transactions on an empty database, which are portable and end with their process. Every release that
shares a store must lock the same way.

`filelock.ReadWriteLock` does not fit. A working copy is locked on one worker thread and unlocked on another, which that
class rejects unless every release is forced. It also creates missing directories, with default permissions, so testing
the lock of a copy that was just removed would recreate the trial's directory.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

lazy from filelock import BaseFileLock, Timeout

from .sqlite import open_connection


def acquire_shared_lock(path: Path) -> sqlite3.Connection:
    """Acquire a shared lock on the file `path`. It is held until the result is closed, which any thread may do."""
    connection = open_connection(path, create=True)
    try:
        connection.execute("BEGIN")
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def try_exclusive_lock(path: Path) -> Iterator[bool]:
    """Yield whether an exclusive lock on the file `path` was acquired. Its directory must exist.

    Never waits, because a waiting writer would block new readers.
    """
    with closing(open_connection(path, create=path.parent.is_dir(), timeout_seconds=0)) as connection:
        try:
            connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
        yield connection.in_transaction


def is_lock_held(lock: BaseFileLock) -> bool:
    """Return whether another owner holds `lock`. On a read-only disk, nobody can."""
    try:
        with lock.acquire(timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)
