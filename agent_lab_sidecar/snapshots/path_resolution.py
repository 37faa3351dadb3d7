"""Resolves a path in a snapshot as the operating system would, but never outside the snapshot."""

import os
from bisect import bisect_left
from typing import NamedTuple

from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..common.text import format_path
from .database import SnapshotDatabase
from .symlinks import WORKSPACE_PREFIX
from .tree import STORED_KINDS, Entry, Snapshot, read_entries

_MAX_SYMLINKS = 40


class ResolvedPath(NamedTuple):
    """The result of `resolve_path`."""

    entry: Entry | None
    """The entry at the path, or its first ancestor that was not stored. None if the path does not exist."""
    path: str = ""
    """The path from the snapshot's root, without symlinks."""
    symlinks: tuple[str, ...] = ()
    """The paths of the symlinks that were followed."""


def resolve_path(database: SnapshotDatabase, snapshot: Snapshot, path: str) -> ResolvedPath:
    """Resolve `path` from the working directory of `snapshot`. Raises InvalidInputError if it leaves the root."""
    if os.path.isabs(path):
        raise _build_outside_error(path)
    entries, pending_parts = [Entry(b"", "folder", snapshot.tree)], _split_reversed(path)
    if snapshot.subdirectory:
        pending_parts += _split_reversed(format_path(snapshot.subdirectory))
    symlinks: list[str] = []
    while pending_parts and entries[-1].kind in STORED_KINDS:
        part = pending_parts.pop()
        if entries[-1].kind != "folder" or len(symlinks) > _MAX_SYMLINKS:
            return ResolvedPath(None)
        if part == "..":
            if len(entries) == 1:
                raise _build_outside_error(path)
            entries.pop()
        elif part not in ("", "."):
            if not (entry := _find_entry(read_entries(database, entries[-1].content), part)):
                return ResolvedPath(None)
            entries.append(entry)
            if entry.kind == "link":
                symlinks.append(_join_names(entries))
                del entries[1 if entry.content.startswith(WORKSPACE_PREFIX) else -1 :]
                target = format_path(entry.content.removeprefix(WORKSPACE_PREFIX))
                if os.path.isabs(target):
                    raise _build_outside_error(path)
                pending_parts += _split_reversed(target)
    return ResolvedPath(entries[-1], _join_names(entries, *reversed(pending_parts)), tuple(symlinks))


def _build_outside_error(path: str) -> InvalidInputError:
    return InvalidInputError(Message("snapshots.path-outside-workspace", path=repr(path)))


def _split_reversed(path: str) -> list[str]:
    return path.replace(os.sep, "/").split("/")[::-1]


def _join_names(entries: list[Entry], *remaining_parts: str) -> str:
    """Return the path of `entries`, the first of which is the root, followed by `remaining_parts`."""
    return "/".join([*(os.fsdecode(entry.name) for entry in entries[1:]), *remaining_parts])


def _find_entry(entries: list[Entry], name: str) -> Entry | None:
    # A name in which `format_path` escaped bytes does not sort like the stored one, so it needs a linear search.
    if "\\x" not in name:
        index = bisect_left(entries, name.encode(errors="replace"), key=lambda entry: entry.name)
        entries = entries[index : index + 1]
    return next((entry for entry in entries if format_path(entry.name) == name), None)
