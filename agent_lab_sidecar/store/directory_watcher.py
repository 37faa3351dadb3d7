"""Saves a long-lived process from calling `stat` on every file of a directory on every request.

Linux queues an inotify event before the write that caused it returns, so an empty queue proves that nothing changed.
File-watching libraries deliver events later, from a thread, and cannot prove that. Other systems get a full scan.
"""

import os
import stat
import struct
import sys
import weakref
from contextlib import suppress
from pathlib import Path
lazy import ctypes

from .file_signatures import get_signature, is_indexed_name, scan_signatures

# From <sys/inotify.h>: modify, attrib, close_write, moved_from, moved_to, create, delete, delete_self and move_self.
_EVENT_MASK = 0xFCE
_EVENT_HEADER = struct.Struct("iIII")
# ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs. A shared or network directory can change without an event.
_LOCAL_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994, 0x794C7630}


class DirectoryWatcher:
    """Tracks the file signatures of `directory`. It is not thread-safe."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._signatures: dict[str, int] | None = None
        self._watch: _Watch | None = None

    def get_signatures(self) -> dict[str, int]:
        """Return the same result as `scan_signatures` for the directory."""
        watch, self._watch = self._watch, None  # A call that fails midway must not leave a trusted watch.
        changed = watch.read_changed_names() if watch else None
        if self._signatures is None or changed is None:
            # A CLI command calls this only once, so the first call starts no watch.
            watch = None if self._signatures is None else _start_watch(self._directory)
            self._signatures = scan_signatures(self._directory)
        else:
            for name in changed:
                if os.path.lexists(path := f"{self._directory}/{name}"):
                    self._signatures[name] = get_signature(path)
                else:
                    self._signatures.pop(name, None)
        self._watch = watch
        return dict(self._signatures)


class _Watch:
    def __init__(self, directory: Path, descriptor: int, directory_status: os.stat_result) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._directory = directory
        self._descriptor = descriptor
        self._directory_status = directory_status
        self._link_names = {
            name for name in os.listdir(directory) if is_indexed_name(name) and _is_link(f"{directory}/{name}")
        }

    def read_changed_names(self) -> set[str] | None:
        """Return the files that may have changed since the last call, or None if that is unknown."""
        try:
            if not os.path.samestat(self._directory_status, self._directory.stat()):
                return None
            names = self._drain_events()
        except OSError:
            return None
        if "" in names:  # The directory itself changed, or the queue overflowed.
            return None
        changed = set(filter(is_indexed_name, names)) | self._link_names
        self._link_names = {name for name in changed if _is_link(f"{self._directory}/{name}")}
        return changed

    def _drain_events(self) -> set[str]:
        names = set()
        with suppress(BlockingIOError):
            while events := os.read(self._descriptor, 65_536):
                end = 0
                while end < len(events):
                    start = end + _EVENT_HEADER.size
                    end = start + _EVENT_HEADER.unpack_from(events, end)[3]
                    names.add(os.fsdecode(events[start:end].rstrip(b"\0")))
        return names


def _start_watch(directory: Path) -> _Watch | None:
    if sys.platform != "linux":
        return None
    with suppress(OSError, ImportError):
        directory_status = directory.stat()
        libc, statfs_buffer = ctypes.CDLL(None), (ctypes.c_ulong * 64)()
        if libc.statfs(bytes(directory), statfs_buffer) or statfs_buffer[0] not in _LOCAL_FILE_SYSTEMS:
            return None
        if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            return None
        if libc.inotify_add_watch(descriptor, bytes(directory), _EVENT_MASK) >= 0:
            return _Watch(directory, descriptor, directory_status)
        os.close(descriptor)
    return None


def _is_link(path: str) -> bool:
    """A linked file can be written through another path, which causes no event in this directory."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISLNK(status.st_mode) or status.st_nlink > 1
