"""Gives a working copy the ignored files, key files included, that the user wrote between two turns."""

import os
import posixpath
from collections.abc import Iterable
from pathlib import Path

from ..common.filesystem import remove_tree
from ..records.files import IgnoredFileChange
from ..snapshots.database import SnapshotDatabase
from ..snapshots.path_resolution import resolve_path
from ..snapshots.tree import load_snapshot
from ..store.store import Store
from .ignored_files import IgnoredFileCopier
from .writer import make_directories


def copy_ignored_changes(
    store: Store, database: SnapshotDatabase, after_id: str, changes: Iterable[IgnoredFileChange], root: Path
) -> list[str]:
    """Copy the files of `changes` from the original of the snapshot `after_id` to the copy at the real path `root`.

    Returns the paths that may contain the baseline's work, or that have changed or been deleted since that snapshot.
    """
    after, failed_paths = load_snapshot(database, after_id), []
    copier = IgnoredFileCopier(store, after, str(root))
    for change in changes:
        entry, path, _ = resolve_path(database, after, posixpath.normpath(change.path))
        if entry and not change.may_contain_agent_work and copier.can_copy_path(path):
            make_directories(os.fsencode(root), os.fsencode(path[: path.rfind("/") + 1]))
            remove_tree(os.fsencode(root / path))
            copier.copy_path(path)
        if path not in copier.copied_paths:
            failed_paths.append(change.path)
    return failed_paths
