"""A view of the file system as a list of mounts, of which the longest matching path applies."""

import os
from collections.abc import Iterable, Sequence

from ..common.codec import Record


class Mount(Record, frozen=True):
    """Shows `source` at `path`, or hides `path` if `source` is None. Both are real paths."""

    path: str
    source: str | None = None
    writable: bool = False


def is_within(path: str, directory: str) -> bool:
    """Return whether the normalized `path` is `directory` or below it."""
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(directory.rstrip(os.sep) + os.sep))


def rebase_path(path: str, directory: str, new_directory: str) -> str:
    """Return `path`, which is within `directory`, at the same position within `new_directory`."""
    return new_directory + path[len(directory) :]


def list_outermost_paths(paths: Iterable[str]) -> list[str]:
    """Return those of `paths` that are not within another."""
    outermost: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split(os.sep)):
        if not (outermost and is_within(path, outermost[-1])):
            outermost.append(path)
    return outermost


def sort_mounts(mounts: Iterable[Mount]) -> list[Mount]:
    """Return `mounts` with each parent before its children. Of several with one path, the last applies."""
    return sorted({mount.path: mount for mount in mounts}.values(), key=lambda mount: len(mount.path))


def find_concealing_mount(mounts: Sequence[Mount], path: str) -> Mount | None:
    """Return the one of the sorted `mounts` that hides or replaces `path`, or None if `path` is visible."""
    mount = next((mount for mount in reversed(mounts) if is_within(path, mount.path)), None)
    return mount if mount and mount.source != mount.path else None


def build_bubblewrap_options(mounts: Sequence[Mount]) -> list[str]:
    """Return the options that add the sorted `mounts` to a bubblewrap command."""
    options, final_options = [], []
    for mount in mounts:
        if mount.source:
            options += ["--bind" if mount.writable else "--ro-bind-try", mount.source, mount.path]
        elif os.path.isfile(mount.path):
            options += ["--ro-bind", os.devnull, mount.path]
        else:
            options += ["--tmpfs", mount.path]
            final_options += ["--remount-ro", mount.path]  # Until then, bubblewrap creates mount points in it.
    return options + final_options
