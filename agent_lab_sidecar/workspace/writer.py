"""Writes a snapshot's files to a directory."""

import os
import stat
import time
from array import array
from collections.abc import Iterable, Iterator

from ..common.filesystem import remove_tree
from ..snapshots.database import CHUNK_BYTES, DIGEST_BYTES, SnapshotDatabase
from ..snapshots.scanner import DirectoryScan
from ..snapshots.symlinks import create_symlink
from ..snapshots.timestamps import compute_signature, get_change_time
from ..snapshots.tree import Entry

_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_UTIME_SUPPORTS_FD = os.utime in os.supports_fd
_MAX_BATCH_FILES = 400
_MAX_BATCH_BYTES = 8 * CHUNK_BYTES


def write_file(path: bytes, chunks: Iterable[bytes], mode: int, modified_ns: int) -> os.stat_result:
    """Create the file `path` from `chunks` with `mode` and the mtime `modified_ns`, and return its status.

    Fails if `path` exists, so it never writes through a symlink.
    """
    descriptor = os.open(path, _CREATE_FLAGS, mode)
    try:
        for chunk in chunks:
            while (written_bytes := os.write(descriptor, chunk)) < len(chunk):
                chunk = chunk[written_bytes:]
        if _UTIME_SUPPORTS_FD:
            os.utime(descriptor, ns=(modified_ns, modified_ns))
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if _UTIME_SUPPORTS_FD and stat.S_IMODE(status.st_mode) == mode:
        return status
    os.utime(path, ns=(modified_ns, modified_ns))
    os.chmod(path, mode)
    return os.lstat(path)


def make_directory(path: bytes) -> bool:
    """Create the directory `path`, replacing a file or symlink. Return False if the directory already exists."""
    if os.path.isdir(path) and not os.path.islink(path):
        return False
    remove_tree(path)
    os.mkdir(path)
    return True


def make_directories(root: bytes, path: bytes) -> None:
    """Create each directory of `path`, which is empty or ends in a slash, under `root`."""
    directory = root
    for name in path.split(b"/")[:-1]:
        directory += b"/" + name
        make_directory(directory)


def write_entries(database: SnapshotDatabase, root: bytes, path: bytes, entries: list[Entry]) -> DirectoryScan:
    """Write the files and symlinks among `entries` to the directory `path` under `root`.

    With the returned scan in its cache, the copy's first snapshot does not have to read them.
    """
    directory = root + b"/" + path
    names, signatures = [], array("q")
    for batch in _iter_batches([entry for entry in entries if entry.kind == "file"]):
        prefetched = database.read_chunks([entry.content for entry in batch if len(entry.content) == DIGEST_BYTES])
        for entry in batch:
            chunk = prefetched.get(entry.content)
            chunks = (chunk,) if chunk else database.iter_chunks(entry.content)
            status = write_file(directory + entry.name, chunks, entry.mode, entry.modified_ns)
            if get_change_time(status) <= time.time_ns():
                names.append(entry.name)
                signatures.append(compute_signature(status))
    for entry in entries:
        if entry.kind == "link":
            create_symlink(directory + entry.name, entry.content, root)
            names.append(entry.name)
            signatures.append(compute_signature(os.lstat(directory + entry.name)))
    return DirectoryScan(b"/".join(names), signatures.tobytes())


def _iter_batches(files: list[Entry]) -> Iterator[list[Entry]]:
    start = batch_bytes = 0
    for end, entry in enumerate(files, 1):
        batch_bytes += entry.size
        if end == len(files) or end - start == _MAX_BATCH_FILES or batch_bytes > _MAX_BATCH_BYTES:
            yield files[start:end]
            start, batch_bytes = end, 0
