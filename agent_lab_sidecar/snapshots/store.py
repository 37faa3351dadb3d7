"""Creates and reads snapshots. The gate imports this module, so modules that are slow to load are imported lazily."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from ..common.errors import InvalidInputError
from ..common.messages import Message
from ..records.files import FileChange, UserEdit
from ..store.store import Store
from .changes import list_agent_changes
from .database import open_database
from .path_resolution import resolve_path
from .tree import EntryKind, Snapshot, find_snapshot, format_relative_path, list_snapshot_ids, load_snapshot, walk_tree
lazy from .builder import create_repository_snapshot, create_snapshot
lazy from .roots import find_work_tree, resolve_root
lazy from .transfer import export_snapshots, import_snapshots
lazy from .tree_builder import WriteBarrier

PathKind = Literal["file", "folder", "absent", "uncovered"]


class SnapshotStore:
    """The snapshots of `store`. Every method blocks, and raises NotFoundError if it needs a missing snapshot.

    Paths are relative to a snapshot's working directory, so those in the rest of its repository start with `../`.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def is_enabled_for(self, directory: Path) -> bool:
        """Return whether the settings allow snapshots of `directory`."""
        real_path, excluded_paths = Path(os.path.realpath(directory)), self._list_excluded_directories()
        ancestors = [path for path in (real_path, *real_path.parents) if os.path.exists(path)]
        # Compares file identities, because a symlink or another letter case can name the same directory.
        return self.store.read_settings().snapshots.enabled and not any(
            ancestor.samefile(path) for path in excluded_paths for ancestor in ancestors
        )

    def create(self, directory: Path, root: Path | None = None, barrier: WriteBarrier | None = None) -> str:
        """Create a snapshot for the working directory `directory`, and return its id.

        It covers `root`, by default the enclosing repository, unless that ignores `directory`, exceeds a limit or
        contains an excluded directory. With `barrier`, writes can start before the rest of `root` is stored.

        The id is new even if no file has changed, because the creation time decides which ignored files a copy gets.
        """
        directory = resolve_root(self.store, directory)
        root = root or find_work_tree(self.store, directory)
        if root == directory or any(path.resolve().is_relative_to(root) for path in self._list_excluded_directories()):
            return create_snapshot(self.store, directory)
        return create_repository_snapshot(self.store, root, directory, barrier or WriteBarrier())

    def create_exact(self, root: Path, subdirectory: str = "") -> str:
        """Create a snapshot of exactly `root`, whose working directory is `subdirectory`, and return its id."""
        return create_snapshot(self.store, root, subdirectory)

    def exists(self, snapshot_id: str) -> bool:
        """Return whether the snapshot `snapshot_id` exists."""
        with open_database(self.store) as database:
            return find_snapshot(database, snapshot_id) is not None

    def list_ids(self) -> set[str]:
        """Return the ids of all snapshots."""
        with open_database(self.store) as database:
            return list_snapshot_ids(database)

    def get_origin(self, snapshot_id: str) -> Path:
        """Return the directory that the snapshot `snapshot_id` was created from."""
        return Path(os.fsdecode(self._load_snapshot(snapshot_id).origin))

    def get_subdirectory(self, snapshot_id: str) -> str:
        """Return the working directory of the snapshot `snapshot_id`, relative to its origin."""
        return os.fsdecode(self._load_snapshot(snapshot_id).subdirectory)

    def get_commit(self, snapshot_id: str) -> str | None:
        """Return the HEAD commit of the root repository in the snapshot `snapshot_id`, if it has one."""
        repositories = self._load_snapshot(snapshot_id).repositories
        return next((repository.commit.decode() for repository in repositories if not repository.path), "") or None

    def list_paths(self, snapshot_id: str) -> tuple[str, ...]:
        """Return the sorted paths of the files and symlinks in the snapshot `snapshot_id`."""
        return tuple(self._list_paths(snapshot_id, ("file", "link")))

    def list_ignored_paths(self, snapshot_id: str) -> list[str]:
        """Return the sorted paths of the ignored files, directories and key files in the snapshot `snapshot_id`."""
        return self._list_paths(snapshot_id, ("ignored",))

    def get_path_kind(self, snapshot_id: str, path: str) -> PathKind:
        """Return the kind of `path` in the snapshot `snapshot_id`. An `uncovered` path may or may not have existed."""
        with open_database(self.store) as database:
            entry = resolve_path(database, load_snapshot(database, snapshot_id), path).entry
        if entry is None:
            return "absent"
        return "file" if entry.kind == "file" else "folder" if entry.kind == "folder" else "uncovered"

    def read_file(self, snapshot_id: str, path: str) -> bytes | None:
        """Return the contents of `path` in the snapshot `snapshot_id`, or None unless it is a stored file."""
        with open_database(self.store) as database:
            entry = resolve_path(database, load_snapshot(database, snapshot_id), path).entry
            return database.read_content(entry.content) if entry and entry.kind == "file" else None

    def list_changes(self, old_id: str, new_id: str, user_edits: Sequence[UserEdit] = ()) -> tuple[FileChange, ...]:
        """Return the files and symlinks that differ between the snapshots `old_id` and `new_id`, sorted by path.

        Differences that are due only to the `user_edits` between the snapshots are omitted.
        """
        with open_database(self.store) as database:
            return list_agent_changes(database, old_id, new_id, user_edits)

    def export_snapshots(self, snapshot_ids: Iterable[str], base_id: str | None = None) -> bytes:
        """Encode the snapshots `snapshot_ids` for `import_snapshots` in another store. Ignored files are not sent.

        Without `base_id`, each snapshot is self-contained and includes its git history. With the id of a snapshot that
        both stores have, only the chunks that it lacks are sent, without git history, and the snapshots are marked
        as remote.
        """
        return export_snapshots(self.store, snapshot_ids, base_id)

    def import_snapshots(self, data: bytes) -> list[str]:
        """Add the snapshots that `export_snapshots` encoded as `data`, and return their ids, which do not change.

        Raises InvalidInputError if `data` is damaged, and NotFoundError if this store lacks the base snapshot.
        """
        return import_snapshots(self.store, data)

    def _list_excluded_directories(self) -> list[Path]:
        """Return the existing directories of the `excludeFolders` setting."""
        settings = self.store.read_settings().snapshots
        paths = [os.path.expanduser(path.strip()) for path in settings.excluded_directories if path.strip()]
        if relative_paths := [path for path in paths if not os.path.isabs(path)]:
            raise InvalidInputError(Message("snapshots.relative-excluded-directory", path=repr(relative_paths[0])))
        return [Path(path) for path in paths if os.path.exists(path)]

    def _list_paths(self, snapshot_id: str, kinds: tuple[EntryKind, ...]) -> list[str]:
        with open_database(self.store) as database:
            snapshot = load_snapshot(database, snapshot_id)
            return sorted(
                format_relative_path(path + entry.name, snapshot.subdirectory)
                for path, _, entries in walk_tree(database, snapshot.tree)
                for entry in entries
                if entry.kind in kinds
            )

    def _load_snapshot(self, snapshot_id: str) -> Snapshot:
        with open_database(self.store) as database:
            return load_snapshot(database, snapshot_id)
