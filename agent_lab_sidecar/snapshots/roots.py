"""Decides which directory a snapshot covers, and reduces the snapshot of a repository to its working directory."""

import os
from pathlib import Path

from msgspec.structs import replace

from ..common.codec import encode_msgpack
from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..common.text import format_path
from ..store.store import Store
from .database import SnapshotDatabase
from .scanner import list_private_directories
from .symlinks import expand_target, make_portable_target
from .tree import Snapshot, read_staged_lines, walk_tree


def resolve_root(store: Store, directory: Path) -> Path:
    """Return the real path of `directory`. Raises InvalidInputError if it must not have snapshots in `store`."""
    root = Path(os.path.realpath(directory))
    if not os.path.isdir(root):
        raise InvalidInputError(Message("snapshots.not-a-directory", path=format_path(str(directory))))
    if message := _find_root_problem(root, _list_data_directories(store)):
        raise InvalidInputError(message, Message("snapshots.use-project-directory"))
    return root


def find_work_tree(store: Store, directory: Path) -> Path:
    """Return the root of the repository that contains the real path `directory`, or else `directory`.

    The search ends at the home directory and at the data directories of `store`.
    """
    data_directories = _list_data_directories(store)
    for candidate in (directory, *directory.parents):
        if _find_root_problem(candidate, data_directories):
            break
        if os.path.lexists(candidate / ".git"):
            return candidate
    return directory


def narrow_snapshot(database: SnapshotDatabase, snapshot: Snapshot, excludes: bytes) -> Snapshot:
    """Return `snapshot` with its working directory as the root. Its `tree` must be that directory's.

    `excludes` are the ignore rules that the working directory inherits.
    """
    prefix = snapshot.subdirectory + b"/"
    root = os.path.join(snapshot.origin, os.path.normpath(snapshot.subdirectory))
    repositories = []
    for repository in snapshot.repositories:
        if repository.path.startswith(prefix):
            repositories.append(replace(repository, path=repository.path.removeprefix(prefix)))
        elif not repository.path and all(other.path != prefix for other in snapshot.repositories):
            lines = (line.partition(b"\t") for line in read_staged_lines(database, repository.index))
            index = b"".join(
                b"%s\t%s\0" % (head, path[len(prefix) :]) for head, _, path in lines if path.startswith(prefix)
            )
            repositories.append(
                replace(repository, prefix=snapshot.subdirectory, index=database.add_content(index), excludes=excludes)
            )
    dependencies = {
        path.removeprefix(prefix): content_id
        for path, content_id in (snapshot.dependencies or {}).items()
        if path.startswith(prefix)
    }
    tree = _convert_symlinks(database, snapshot.tree, snapshot.origin, root)
    return replace(
        snapshot, origin=root, subdirectory=b"", tree=tree, repositories=tuple(repositories), dependencies=dependencies
    )


def _convert_symlinks(database: SnapshotDatabase, tree: bytes, old_root: bytes, root: bytes) -> bytes:
    """Return the `tree` of the directory `root` with symlink targets that are portable for it, not for `old_root`."""
    content_ids: dict[bytes, bytes] = {}
    for path, _, entries in reversed(list(walk_tree(database, tree))):
        for index, entry in enumerate(entries):
            if entry.kind == "folder":
                entries[index] = replace(entry, content=content_ids[path + entry.name + b"/"])
            elif entry.kind == "link":
                target, link = expand_target(entry.content, old_root), os.path.join(root, path + entry.name)
                entries[index] = replace(entry, content=make_portable_target(*map(os.fsdecode, (target, link, root))))
        content_ids[path] = database.add_content(encode_msgpack(entries))
    return content_ids[b""]


def _list_data_directories(store: Store) -> set[str]:
    return list_private_directories(store) | {
        os.path.realpath(path) for path in (store.snapshots_directory, store.replays_directory)
    }


def _find_root_problem(root: Path, data_directories: set[str]) -> Message | None:
    if root == root.parent:
        return Message("snapshots.file-system-root", path=format_path(str(root)))
    if Path.home().resolve().is_relative_to(root):
        return Message("snapshots.home-directory", path=format_path(str(root)))
    if str(root) in data_directories:
        return Message("snapshots.data-directory", path=format_path(str(root)))
    return None
