"""Restores the protected paths of a working copy from a snapshot, whatever the agent replaced them with."""

import os
import posixpath
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..common.errors import InvalidInputError, UnavailableError
from ..common.filesystem import remove_tree
from ..common.globs import MATCH_ALL, GlobSet, compile_literal_paths, compile_workspace_globs, normalize_relative_path
from ..common.messages import Message
from ..records.files import UserEdit
from ..snapshots.database import SnapshotDatabase
from ..snapshots.dependencies import is_virtual_env
from ..snapshots.path_resolution import resolve_path
from ..snapshots.scanner import list_directory
from ..snapshots.tree import Snapshot, format_relative_path, read_entries
from ..store.store import Store
from .ignored_files import IgnoredFileCopier
from .user_edits import apply_edit
from .writer import make_directories, write_entries


def restore_matching_paths(
    store: Store,
    database: SnapshotDatabase,
    snapshot: Snapshot,
    directory: Path,
    globs: list[str],
    user_edits: Sequence[UserEdit],
) -> None:
    """Make the paths in `directory` that match the workspace `globs` equal to those in `snapshot` after `user_edits`.

    Raises UnavailableError if a glob names an ignored file that has changed in the original directory.
    """
    subdirectory = os.fsdecode(snapshot.subdirectory)
    named_paths = {path for glob in globs if glob.strip() and (path := normalize_relative_path(glob))}
    real_paths = {posixpath.join(subdirectory, path) for path in named_paths}
    linked_paths = _resolve_symlinks(database, snapshot, named_paths)
    real_paths = real_paths - linked_paths.keys() | set().union(*linked_paths.values())
    prefix = compile_literal_paths([subdirectory]).rules[0].segments if subdirectory else ()
    rules = [rule._replace(segments=prefix + rule.segments) for rule in compile_workspace_globs(globs).rules]
    protected = GlobSet([*rules, *compile_literal_paths(set().union(*linked_paths.values())).rules])
    copier = IgnoredFileCopier(store, snapshot, str(directory))
    _remove_matches(database, snapshot, copier, protected)
    _write_matches(database, snapshot, copier, protected)
    for edit in user_edits if protected.rules else ():
        apply_edit(database, edit, directory, protected)
    if unrestored_paths := [
        path
        for path in copier.omitted_paths + copier.missing_paths
        if any(f"{real_path}/".startswith(f"{path}/") for real_path in real_paths)
    ]:
        path = format_relative_path(os.fsencode(min(unrestored_paths)), snapshot.subdirectory)
        raise UnavailableError(Message("workspace.cannot-restore", path=path))


def _resolve_symlinks(database: SnapshotDatabase, snapshot: Snapshot, paths: set[str]) -> dict[str, set[str]]:
    """Map each of `paths` that has symlinks to those and its target, which a write would change, from the root."""
    linked_paths = {}
    for path in paths:
        with suppress(InvalidInputError):
            if (resolved := resolve_path(database, snapshot, path)).symlinks:
                linked_paths[posixpath.join(os.fsdecode(snapshot.subdirectory), path)] = {
                    resolved.path,
                    *resolved.symlinks,
                }
    return linked_paths


def _get_child_globs(globs: GlobSet, name: str, *, is_ignored: bool) -> GlobSet:
    """Return the globs that apply inside the entry `name`, which are MATCH_ALL if the entry itself matches.

    A leading `**` does not enter an ignored directory: `**/*.py` must not restore all of a .venv.
    """
    if globs.matches(name, True):
        return MATCH_ALL
    return (GlobSet(rule for rule in globs.rules if not rule.is_recursive) if is_ignored else globs).descend(name)


def _remove_matches(
    database: SnapshotDatabase, snapshot: Snapshot, copier: IgnoredFileCopier, protected: GlobSet
) -> None:
    stack = [("", snapshot.tree, protected)]
    while stack:
        path, content_id, globs = stack.pop()
        directory = os.path.join(copier.destination, path)
        stored_entries = {os.fsdecode(entry.name): entry for entry in read_entries(database, content_id)}
        if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(directory, 0o700)
        for name, status in zip(*list_directory(directory), strict=True):
            full_path, entry = os.path.join(directory, name), stored_entries.get(name)
            kind = entry.kind if entry else None
            if name == ".git" or (kind == "ignored" and not copier.can_copy_path(path + name)):
                continue
            is_directory, is_symlink = stat.S_ISDIR(status.st_mode), stat.S_ISLNK(status.st_mode)
            is_ignored = kind == "ignored" or is_symlink or is_virtual_env(full_path)
            child_globs = _get_child_globs(globs, name, is_ignored=is_ignored)
            if not child_globs.rules:
                continue
            if is_directory and entry and kind == "folder":
                stack.append((f"{path}{name}/", entry.content, child_globs))
            elif child_globs is MATCH_ALL:
                remove_tree(os.fsencode(full_path))
            elif is_directory:
                stack.append((f"{path}{name}/", b"", child_globs))
            elif is_symlink and kind not in ("link", "ignored") and os.path.isdir(full_path):
                os.unlink(full_path)  # A new symlink among the parents of a protected path would redirect that path.


def _write_matches(
    database: SnapshotDatabase, snapshot: Snapshot, copier: IgnoredFileCopier, protected: GlobSet
) -> None:
    root = os.fsencode(copier.destination)
    stack = [(b"", snapshot.tree, protected)]
    while stack:
        path, content_id, globs = stack.pop()
        matching_entries = []
        for entry in read_entries(database, content_id):
            child_globs = _get_child_globs(globs, os.fsdecode(entry.name), is_ignored=entry.kind == "ignored")
            if entry.kind == "folder" and child_globs.rules:
                stack.append((path + entry.name + b"/", entry.content, child_globs))
            elif entry.kind == "ignored" and child_globs.rules:
                if child_globs is MATCH_ALL or not os.path.isfile(os.path.join(snapshot.origin, path + entry.name)):
                    make_directories(root, path)
                    copier.copy_path(os.fsdecode(path + entry.name), child_globs)
            elif child_globs is MATCH_ALL:
                matching_entries.append(entry)
        if matching_entries or globs is MATCH_ALL:
            make_directories(root, path)
            write_entries(database, root, path, matching_entries)
