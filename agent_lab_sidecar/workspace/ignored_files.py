"""Copies ignored files from the original directory to a working copy, except those that changed after the snapshot."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ..common.globs import MATCH_ALL, GlobSet
from ..snapshots.database import CHUNK_BYTES
from ..snapshots.dependencies import InstallerFile
from ..snapshots.scanner import list_directory, list_private_directories
from ..snapshots.symlinks import create_symlink, make_portable_target, read_portable_target
from ..snapshots.timestamps import get_change_time, get_latest_write_time
from ..snapshots.tree import Snapshot
from ..snapshots.tree_builder import READ_FLAGS
from ..store.store import Store
from .writer import make_directories, make_directory, write_file

# The files in which installers record the project's absolute path: scripts, and those of an editable install.
_FILE_WITH_PROJECT_PATH = re.compile(
    r"(/(bin|Scripts|\.bin)/[^/]+|\.pth|\.egg-link|/_[^/]*editable[^/]*\.py|/direct_url\.json|/pyvenv\.cfg)$"
)
# Pytest's bytecode contains the original's path for tracebacks, and is rebuilt if it is missing.
_PYTEST_BYTECODE = re.compile(r"-pytest-[^/]*\.pyc$")
# Python discards bytecode that was compiled from a file's old text only if the mtime or size differs.
_MTIME_SHIFT_NS = 2 * 10**9


class _SourceEntry(NamedTuple):
    path: str
    status: os.stat_result
    globs: GlobSet
    """Selects the entries to copy, if this is a directory."""
    has_parent_changed: bool = True
    is_installed: bool = False
    """It is in a virtual environment or in node_modules."""


class IgnoredFileCopier:
    """Copies ignored paths from the original directory of `snapshot` to `destination`, and lists the results."""

    def __init__(self, store: Store, snapshot: Snapshot, destination: str) -> None:
        self.destination = destination
        self._origin, self._snapshot_ns = os.fsdecode(snapshot.origin), snapshot.created_ns
        self._private_directories = list_private_directories(store)
        self.has_original = not snapshot.is_remote and os.path.isdir(self._origin)
        self.copied_paths: list[str] = []
        self.omitted_paths: list[str] = []
        """They changed after the snapshot."""
        self.missing_paths: list[str] = []
        """They no longer exist in the original, or cannot be read."""
        self.skipped_repositories: list[str] = []
        self._created_parents: set[str] = set()

    def copy_path(self, path: str, globs: GlobSet = MATCH_ALL) -> None:
        """Copy the ignored `path`. If it is a directory, copy only the entries that match `globs`."""
        if not (status := self._stat_source(path)):
            self.missing_paths.append(path)
            return
        stack, has_copied = [_SourceEntry(path, status, globs)], False
        created_directories: list[_SourceEntry] = []
        while stack:
            entry = stack.pop()
            if entry.path.endswith("/.git"):
                self.skipped_repositories.append(entry.path)
            elif not stat.S_ISDIR(entry.status.st_mode):
                has_copied |= self._copy_entry(entry)
            elif self.get_source_path(entry.path) not in self._private_directories:
                stack += self._iter_children(entry)
                is_readable = entry.path not in self.missing_paths[-1:]
                if is_readable and make_directory(os.fsencode(os.path.join(self.destination, entry.path))):
                    created_directories.append(entry)
        for entry in reversed(created_directories):
            target = os.path.join(self.destination, entry.path)
            is_unchanged = get_change_time(entry.status) <= self._snapshot_ns
            if is_unchanged or entry.path == path or os.listdir(target):
                os.chmod(target, stat.S_IMODE(entry.status.st_mode))
            else:
                os.rmdir(target)
            has_copied |= is_unchanged
        if has_copied:
            self.copied_paths.append(path)

    def can_copy_path(self, path: str) -> bool:
        """Return whether the original has `path` as a directory, or as a file that is unchanged since the snapshot."""
        status = self._stat_source(path)
        return status is not None and (stat.S_ISDIR(status.st_mode) or not self._has_changed(status, True))

    def copy_reinstalled_file(self, path: str) -> bool:
        """Copy the file or symlink `path` of an installed package although it has changed. Return False on failure."""
        try:
            status = os.lstat(self.get_source_path(path))
        except OSError:
            return False
        self._make_parents(path)
        return self._write_entry(path, status, is_installed=True)

    def write_installer_file(self, path: str, file: InstallerFile) -> None:
        """Write `file`, which the snapshot stored for `path`, with the original's path replaced by the copy's."""
        self._make_parents(path)
        target = os.fsencode(os.path.join(self.destination, path))
        if stat.S_ISLNK(file.mode):
            link_target = make_portable_target(os.fsdecode(file.data), self.get_source_path(path), self._origin)
            create_symlink(target, link_target, os.fsencode(self.destination))
        else:
            data = self._rewrite_paths(file.data) if _FILE_WITH_PROJECT_PATH.search(path) else file.data
            write_file(
                target, [data], stat.S_IMODE(file.mode), file.modified_ns - (data != file.data) * _MTIME_SHIFT_NS
            )

    def _make_parents(self, path: str) -> None:
        if (parent := path[: path.rfind("/") + 1]) not in self._created_parents:
            make_directories(os.fsencode(self.destination), os.fsencode(parent))
            self._created_parents.add(parent)

    def get_source_path(self, path: str) -> str:
        """Return the location of the relative `path` in the original."""
        return os.path.join(self._origin, path.replace("/", os.sep))

    def _stat_source(self, path: str) -> os.stat_result | None:
        """Return the status of `path` in the original, or None if it is missing or a parent is now a symlink."""
        parent = os.path.dirname(self.get_source_path(path))
        with suppress(OSError):
            if self.has_original and os.path.realpath(parent) == parent:
                return os.lstat(self.get_source_path(path))
        return None

    def _iter_children(self, directory: _SourceEntry) -> Iterator[_SourceEntry]:
        source = self.get_source_path(directory.path)
        try:
            names, statuses = list_directory(source)
        except OSError:
            self.missing_paths.append(directory.path)
            return
        has_changed = get_change_time(directory.status) > self._snapshot_ns
        is_installed = directory.is_installed or os.path.basename(source) == "node_modules" or "pyvenv.cfg" in names
        for name, status in zip(names, statuses, strict=True):
            is_directory = stat.S_ISDIR(status.st_mode)
            globs = MATCH_ALL if directory.globs.matches(name, is_directory) else directory.globs.descend(name)
            if (globs is MATCH_ALL or (is_directory and globs.rules)) and not _PYTEST_BYTECODE.search(name):
                yield _SourceEntry(f"{directory.path}/{name}", status, globs, has_changed, is_installed)

    def _copy_entry(self, entry: _SourceEntry) -> bool:
        """Copy `entry` if it is an unchanged file or symlink, and return whether it was copied."""
        path, status = entry.path, entry.status
        if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
            return False
        if self._has_changed(status, entry.has_parent_changed):
            self.omitted_paths.append(path)
            return False
        return self._write_entry(path, status, is_installed=entry.is_installed)

    def _write_entry(self, path: str, status: os.stat_result, *, is_installed: bool) -> bool:
        if stat.S_ISREG(status.st_mode):
            return self._copy_file(path, status, is_installed and bool(_FILE_WITH_PROJECT_PATH.search(path)))
        target = read_portable_target(self.get_source_path(path), self._origin)
        create_symlink(os.fsencode(os.path.join(self.destination, path)), target, os.fsencode(self.destination))
        return True

    def _has_changed(self, status: os.stat_result, has_parent_changed: bool) -> bool:
        if status.st_nlink > 1 and not has_parent_changed:
            # uv and pnpm hard-link files from a cache, so an install in another project updates the ctime here.
            return min(get_latest_write_time(status.st_mtime_ns), get_change_time(status)) > self._snapshot_ns
        return get_change_time(status) > self._snapshot_ns

    def _copy_file(self, path: str, status: os.stat_result, should_rewrite_paths: bool) -> bool:
        target = os.fsencode(os.path.join(self.destination, path))
        try:
            descriptor = os.open(self.get_source_path(path), READ_FLAGS)
        except OSError:
            self.missing_paths.append(path)
            return False
        try:
            mode = stat.S_IMODE(status.st_mode)
            if should_rewrite_paths and status.st_size < CHUNK_BYTES:
                data = os.read(descriptor, CHUNK_BYTES)
                rewritten = self._rewrite_paths(data)
                write_file(target, [rewritten], mode, status.st_mtime_ns - (rewritten != data) * _MTIME_SHIFT_NS)
            else:
                write_file(target, iter(partial(os.read, descriptor, CHUNK_BYTES), b""), mode, status.st_mtime_ns)
            after = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (after.st_mtime_ns, after.st_size) == (status.st_mtime_ns, status.st_size):
            return True
        os.unlink(target)
        self.omitted_paths.append(path)
        return False

    def _rewrite_paths(self, data: bytes) -> bytes:
        """Return `data` with the original's path replaced by the copy's, unless it is binary."""
        if b"\0" in data:
            return data
        replacements = {os.fsencode(self._origin): os.fsencode(self.destination)}
        replacements |= {old.replace(b"\\", b"\\\\"): new.replace(b"\\", b"\\\\") for old, new in replacements.items()}
        pattern = rb"(?<![\w.-])(%s)(?![\w.\x80-\xff-])" % b"|".join(map(re.escape, replacements))
        rewritten = re.sub(pattern, lambda match: replacements[match[1]], data)
        first_line, _, body = rewritten.partition(b"\n")
        shebang = re.fullmatch(rb"#!(.*/python[\d.]*)", first_line)
        if shebang and rewritten != data and " " in self.destination:
            # A shebang's path cannot contain a space. This header is a command to the shell and a string to Python.
            return b"#!/bin/sh\n'''exec' \"%s\" \"$0\" \"$@\"\n' '''\n%s" % (shebang[1], body)
        return rewritten
