"""The second phase of a snapshot: stores the listed directories, reading only the files that have changed."""

import os
import stat
import threading
import time
from array import array

from msgspec.structs import replace

from ..common.codec import encode_msgpack
from .database import CHUNK_BYTES
from .scanner import DirectoryScan, Listing, ScannedEntry, Scanner, reraise_if_exhausted
from .symlinks import read_portable_target
from .timestamps import TICK_NS, compute_signature, compute_stable_signature, get_change_time
from .tree import Entry, read_entries

# A file may have become a symlink or a FIFO since it was listed.
READ_FLAGS = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_MAX_READ_ATTEMPTS = 3


class WriteBarrier:
    """Lets an agent start as soon as its working directory is stored, while the rest of its repository is read."""

    def __init__(self) -> None:
        self._is_stored, self._is_settled = False, threading.Event()
        self.released_ns: int | None = None
        """A file that changed after this time may contain the agent's work, so only its name is stored."""

    def mark_stored(self) -> None:
        """Report that the working directory is stored."""
        self._is_stored = True
        self._is_settled.set()

    def close(self) -> None:
        """Report that the snapshot has finished or failed."""
        self._is_settled.set()

    def release_when_stored(self) -> bool:
        """Block until `mark_stored` or `close` is called. Return True for the former, after which writes may start."""
        self._is_settled.wait()
        self.released_ns = self.released_ns or time.time_ns() - TICK_NS
        return self._is_stored


class TreeBuilder:
    """Stores the files and directories that `scanner` listed, except what changed after `barrier` was released."""

    def __init__(self, scanner: Scanner, barrier: WriteBarrier) -> None:
        self._scanner, self._database, self._barrier = scanner, scanner.database, barrier
        self._old_scans = scanner.cache.directories
        self._changed_paths: set[bytes] = set()
        self.scans: dict[bytes, DirectoryScan] = {}
        """The stored directories by path, each with its content id."""

    def store_listings(self, listings: list[Listing]) -> None:
        """Store `listings` in reverse order. Each one's subdirectories must follow it, or be stored already."""
        for listing in reversed(listings):
            path, scan = listing.path, listing.scan
            child_paths = (path + name + b"/" for name, _ in scan.subdirectories)
            if listing.entries is not None:
                scan = self._store_directory(listing, self._build_entries(listing, listing.entries))
            elif any(child in self._changed_paths or child not in self.scans for child in child_paths):
                scan = self._store_directory(listing, read_entries(self._database, scan.content_id))
            if path not in self._old_scans or self._old_scans[path].content_id != scan.content_id:
                self._changed_paths.add(path)
            self.scans[path] = scan

    def _store_directory(self, listing: Listing, entries: list[Entry]) -> DirectoryScan:
        """Store `entries` with the current content ids of the subdirectories, and return the updated scan."""
        stored_entries = []
        for entry in entries:
            if entry.kind != "folder":
                stored_entries.append(entry)
            elif child := self.scans.get(path := listing.path + entry.name + b"/"):
                stored_entries.append(replace(entry, content=child.content_id))
            elif path not in self._scanner.deleted_directories:
                stored_entries.append(Entry(entry.name, "unreadable"))
        stored_entries.sort(key=lambda entry: entry.name)
        scan = replace(listing.scan, content_id=self._database.add_content(encode_msgpack(stored_entries)))
        if len(stored_entries) < len(entries) or any(entry.kind == "unreadable" for entry in stored_entries):
            scan.rules_digest = b""  # Invalidates the cached scan, so that the next snapshot retries.
        return scan

    def _build_entries(self, listing: Listing, scanned_entries: list[ScannedEntry]) -> list[Entry]:
        """Return the entries for `scanned_entries`, reading the changed files, and update the listing's signatures."""
        cached_entries: dict[tuple[bytes, int], Entry] = {}
        if old_scan := self._old_scans.get(listing.path):
            old_signatures = dict(zip(old_scan.names.split(b"/"), array("q", old_scan.signatures), strict=False))
            cached_entries = {
                (entry.name, old_signatures.get(entry.name, 0)): entry
                for entry in read_entries(self._database, old_scan.content_id)
            }
        directory = os.path.join(self._scanner.root, os.fsdecode(listing.path).replace("/", os.sep))
        entries, signatures = [], array("q")
        for decoded_name, kind, status in scanned_entries:
            name = os.fsencode(decoded_name)
            signature = compute_stable_signature(status, self._scanner.now_ns)
            entry = cached_entries.get((name, compute_signature(status)))
            if kind == "folder":
                entry = Entry(name, kind, mode=stat.S_IMODE(status.st_mode))
            elif kind not in ("file", "link"):
                entry = Entry(name, kind)
            elif not entry or entry.kind != "file":  # A symlink's cached target may be portable for another root.
                entry = self._read_entry(directory + decoded_name, name, status)
                if entry and entry.kind == "ignored":
                    listing.scan.rules_digest = b""
            if entry:
                entries.append(entry)
            signatures.append(signature if entry else 0)
        listing.scan.signatures = signatures.tobytes()
        return entries

    def _read_entry(self, path: str, name: bytes, status: os.stat_result) -> Entry | None:
        """Return the entry for the file or symlink at `path`, or None if it was deleted.

        A file that changes during every attempt is `unreadable`, so that a partial write is never stored.
        """
        try:
            for _ in range(_MAX_READ_ATTEMPTS):
                if (released_ns := self._barrier.released_ns) and get_change_time(status) > released_ns:
                    return Entry(name, "ignored")
                if stat.S_ISLNK(status.st_mode):
                    return Entry(name, "link", read_portable_target(path, self._scanner.root))
                if stat.S_ISREG(status.st_mode) and (entry := self._read_file(path, name, status)):
                    return entry
                status = os.lstat(path)
        except FileNotFoundError:
            return None
        except OSError as error:
            reraise_if_exhausted(error)
        return Entry(name, "unreadable")

    def _read_file(self, path: str, name: bytes, before: os.stat_result) -> Entry | None:
        """Store the file at `path` and return its entry, or None if it no longer has the status `before`."""
        content_id, remaining_bytes = b"", before.st_size
        descriptor = os.open(path, READ_FLAGS)
        try:
            while remaining_bytes and (chunk := os.read(descriptor, min(remaining_bytes, CHUNK_BYTES))):
                content_id += self._database.add_content(chunk)
                remaining_bytes -= len(chunk)
            after = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        is_same_file = os.name == "nt" or after.st_ctime_ns == before.st_ctime_ns
        is_modified = (after.st_mtime_ns, after.st_size) != (before.st_mtime_ns, before.st_size)
        if remaining_bytes or is_modified or not is_same_file:
            return None
        return Entry(name, "file", content_id, stat.S_IMODE(before.st_mode), before.st_size, before.st_mtime_ns)
