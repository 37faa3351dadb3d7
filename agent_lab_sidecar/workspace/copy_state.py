"""Lets garbage collection find out whether a working copy is in use, and whether it has changed since its trial."""

import os
import sqlite3
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.filesystem import write_atomically
from ..common.locks import acquire_shared_lock, try_exclusive_lock
from ..snapshots.scanner import list_directory
from ..snapshots.timestamps import get_change_time, wait_for_next_tick

_locks_by_directory: dict[Path, sqlite3.Connection] = {}


class DiskUsage(NamedTuple):
    """The size of a copy in bytes, and the time of its last change."""

    size: int
    changed_ns: int


def get_lock_path(directory: Path) -> Path:
    """Return the lock file of the copy at `directory`. It is outside the copy, where the agent cannot write."""
    return directory.with_name(f".{directory.name}.lock")


def get_marker_path(directory: Path) -> Path:
    """Return the file that records when the copy at `directory` was finalized."""
    return directory.with_name(f".{directory.name}.sealed")


def acquire_copy(directory: Path) -> None:
    """Mark the copy at `directory` as in use, until `release_copy` is called or this process exits."""
    release_copy(directory)
    _locks_by_directory[directory.resolve()] = acquire_shared_lock(get_lock_path(directory))
    get_marker_path(directory).unlink(missing_ok=True)


def release_copy(directory: Path) -> None:
    """Release this process's lock on the copy at `directory`, if it has one."""
    if lock := _locks_by_directory.pop(directory.resolve(), None):
        lock.close()


def is_copy_in_use(directory: Path) -> bool:
    """Return whether any process has locked the copy at `directory`, or True if that cannot be determined."""
    try:
        with try_exclusive_lock(get_lock_path(directory)) as is_acquired:
            return not is_acquired
    except sqlite3.Error, OSError:
        return True


def mark_finalized(directory: Path, ended_ns: int) -> None:
    """Record that the trial of the copy at `directory` ended at `ended_ns`, and release the copy."""
    try:
        write_atomically(get_marker_path(directory), b"%d" % ended_ns)
        wait_for_next_tick(ended_ns)
    finally:
        release_copy(directory)


def read_finalized_time(directory: Path) -> int | None:
    """Return when the trial of the copy at `directory` ended, in nanoseconds, or None if it was not finalized."""
    with suppress(OSError, ValueError):
        return int(get_marker_path(directory).read_bytes())
    return None


def measure_copy(directory: Path) -> DiskUsage:
    """Return the disk usage of the copy at `directory`. An unreadable subdirectory counts as changed now."""
    size = changed_ns = 0
    queue = [str(directory)] if directory.is_dir() else []
    for path in queue:
        try:
            names, statuses = list_directory(path)
            directory_status = os.lstat(path)
        except OSError:
            changed_ns = time.time_ns()
            continue
        # `git status` rewrites the index, and thereby changes the .git directory, although no file has changed.
        is_git_directory = os.path.basename(path) == ".git"
        if not is_git_directory:
            changed_ns = max(changed_ns, get_change_time(directory_status))
        for name, status in zip(names, statuses, strict=True):
            if stat.S_ISDIR(status.st_mode):
                queue.append(os.path.join(path, name))
                continue
            size += status.st_size
            if not (is_git_directory and name == "index"):
                changed_ns = max(changed_ns, get_change_time(status))
    return DiskUsage(size, changed_ns)
