"""Finds the ignored files, key files included, that were written between two snapshots. Only their names are kept."""

import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import suppress

from ..masking.key_file_patterns import KEY_FILE_PATTERNS
from ..records.run import Run
from .database import SnapshotDatabase
from .timestamps import get_change_time
from .tree import Snapshot, format_relative_path, walk_tree

_BINARY_PROBE_BYTES = 8000


def is_key_file(path: str) -> bool:
    """Return whether `path` names a key file."""
    return KEY_FILE_PATTERNS.matches(posixpath.basename(path), False)


def iter_written_ignored_files(database: SnapshotDatabase, old: Snapshot, new: Snapshot) -> Iterator[str]:
    """Yield the ignored key files and text files of `new` that were last written after `old` and before `new`.

    It reads the original directory, so call it right after `new` is created. Ignored directories are not entered.
    """
    for directory, _, entries in walk_tree(database, new.tree):
        for path in (directory + entry.name for entry in entries if entry.kind == "ignored"):
            with suppress(OSError):
                status = os.lstat(source := os.path.join(new.origin, path))
                if stat.S_ISREG(status.st_mode) and old.created_ns < get_change_time(status) <= new.created_ns:
                    relative_path = format_relative_path(path, new.subdirectory)
                    if is_key_file(relative_path) or not _is_binary(source):
                        yield relative_path


def is_mentioned(run: Run, path: str) -> bool:
    """Return whether a prompt, a reply or the arguments of a call of `run` contain the base name of `path`."""
    texts = [prompt.text for prompt in run.prompts] + [reply.text for reply in run.replies]
    return any(posixpath.basename(path) in text for text in (*texts, *(str(call.args) for call in run.trace)))


def _is_binary(path: bytes) -> bool:
    with open(path, "rb") as stream:
        return b"\0" in stream.read(_BINARY_PROBE_BYTES)
