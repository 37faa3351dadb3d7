"""Creates a snapshot of a directory, or of the repository that contains it."""

import os
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..common.codec import encode_msgpack
from ..common.errors import LimitExceededError
from ..common.messages import Message, join_messages
from ..common.text import format_path
from ..store.store import Store
from .database import SnapshotDatabase
from .locks import open_locked_database
from .roots import narrow_snapshot, resolve_root
from .scanner import DependencyScan, Listing, ScanCache, Scanner
from .timestamps import wait_for_next_tick
from .tree import Snapshot, save_snapshot
from .tree_builder import TreeBuilder, WriteBarrier

_MAX_NOTES = 10


def create_snapshot(store: Store, root: Path, subdirectory: str = "") -> str:
    """Save a snapshot of exactly `root` in `store`, with the working directory `subdirectory`, and return its id."""
    root = resolve_root(store, root)
    with open_locked_database(store) as database:
        return _SnapshotBuilder(store, database, root, subdirectory, WriteBarrier()).store_root()


def create_repository_snapshot(store: Store, work_tree: Path, directory: Path, barrier: WriteBarrier) -> str:
    """Save a snapshot of the repository at `work_tree` for its subdirectory `directory`, and return its id.

    It covers only `directory` if the repository ignores that or exceeds a limit. `barrier` is notified when
    `directory` is stored.
    """
    with open_locked_database(store) as database:
        builder = _SnapshotBuilder(store, database, work_tree, directory.relative_to(work_tree).as_posix(), barrier)
        if snapshot_id := builder.store_repository():
            return snapshot_id
    return create_snapshot(store, directory)


def load_scan_cache(database: SnapshotDatabase, root: str) -> ScanCache:
    """Return the scan cache of the directory `root`, or an empty one if it is missing or invalid."""
    for (data,) in database.connection.execute(
        "SELECT data FROM memos WHERE folder = ?", (os.fsencode(root),)
    ).fetchall():
        with suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(data, type=ScanCache)
    return ScanCache()


def save_scan_cache(database: SnapshotDatabase, root: str, snapshot_id: str, cache: ScanCache) -> None:
    """Save `cache` for the directory `root`. It refers only to contents of `snapshot_id`, and is removed with that."""
    database.connection.execute(
        "INSERT INTO memos VALUES (?, ?, ?) "
        "ON CONFLICT (folder) DO UPDATE SET snapshot = excluded.snapshot, data = excluded.data",
        (os.fsencode(root), snapshot_id, encode_msgpack(cache)),
    )


class _SnapshotBuilder:
    """Creates one snapshot of the real path `root`, whose working directory is `subdirectory`."""

    def __init__(
        self, store: Store, database: SnapshotDatabase, root: Path, subdirectory: str, barrier: WriteBarrier
    ) -> None:
        self._store, self._database, self._barrier = store, database, barrier
        self._root, self._subdirectory = root, os.fsencode(subdirectory)
        self._scanner = Scanner(store, database, str(root), load_scan_cache(database, str(root)), time.time_ns())
        self._tree_builder = TreeBuilder(self._scanner, barrier)
        self._dependencies: dict[bytes, DependencyScan] = {}

    def store_root(self) -> str:
        """Save the snapshot and return its id."""
        listings = self._list_within_limits([])
        self._dependencies = self._scanner.scan_dependencies(listings)
        self._tree_builder.store_listings(listings)
        return self._save_with_cache()

    def store_repository(self) -> str | None:
        """Save the snapshot, starting with the working directory. Return None if the repository does not track that."""
        scanner, prefix = self._scanner, self._subdirectory + b"/"
        if prefix not in scanner.cache.directories:
            directory = self._root / os.fsdecode(self._subdirectory)
            for path, scan in load_scan_cache(self._database, str(directory)).directories.items():
                scanner.cache.directories[prefix + path] = replace(scan, rules_digest=b"")
        listings = self._list_within_limits([], prefix)
        if (inherited_rules := scanner.inherited_rules) is None or b"" not in scanner.repositories:
            return None
        ancestors = [listing for listing in listings if not listing.path.startswith(prefix)]
        self._dependencies = scanner.scan_dependencies(listings)
        self._tree_builder.store_listings(listings[len(ancestors) :])
        if prefix not in self._tree_builder.scans:
            return None
        self._barrier.mark_stored()
        try:
            other_listings = self._list_within_limits(listings)
        except LimitExceededError as error:
            snapshot = narrow_snapshot(self._database, self._build_header(prefix), inherited_rules.to_bytes())
            note = join_messages(Message("snapshots.repository-omitted"), error.to_message())
            return self._save(replace(snapshot, notes=(note, *snapshot.notes)), None)
        self._dependencies |= scanner.scan_dependencies(other_listings)
        self._tree_builder.store_listings(ancestors + other_listings)
        return self._save_with_cache()

    def _list_within_limits(self, earlier_listings: list[Listing], prefix: bytes = b"") -> list[Listing]:
        """Return the scanner's listings for `prefix`.

        Raises LimitExceededError as soon as those under `prefix`, with `earlier_listings`, exceed a limit.
        """
        limits, settings_path = self._store.read_settings().snapshots, self._store.root / "settings.toml"
        path = format_path(str(self._root / os.fsdecode(prefix)))
        listings, file_count, total_bytes = [], 0, 0
        for listing in chain(earlier_listings, self._scanner.iter_listings(prefix)):
            listings.append(listing)
            if listing.path.startswith(prefix):
                file_count += listing.scan.file_count
                total_bytes += listing.scan.total_bytes
            if max(file_count, len(listings) - prefix.count(b"/")) > limits.max_files:
                raise LimitExceededError(
                    Message(
                        "snapshots.too-many-files", path=path, max_files=limits.max_files, settings_path=settings_path
                    )
                )
            if total_bytes > limits.max_megabytes * 1_000_000:
                raise LimitExceededError(
                    Message(
                        "snapshots.too-large",
                        path=path,
                        max_megabytes=limits.max_megabytes,
                        settings_path=settings_path,
                    )
                )
        return listings[len(earlier_listings) :]

    def _build_header(self, tree_path: bytes) -> Snapshot:
        scanner = self._scanner
        return Snapshot(
            os.fsencode(self._root),
            scanner.now_ns,
            self._tree_builder.scans[tree_path].content_id,
            tuple(state.repository for _, state in sorted(scanner.repositories.items())),
            tuple(scanner.notes[:_MAX_NOTES]),
            subdirectory=self._subdirectory,
            dependencies={path: scan.content_id for path, scan in self._dependencies.items() if scan.content_id},
        )

    def _save_with_cache(self) -> str:
        cache = ScanCache(self._tree_builder.scans, self._scanner.repositories, self._dependencies)
        return self._save(self._build_header(b""), cache)

    def _save(self, snapshot: Snapshot, cache: ScanCache | None) -> str:
        snapshot_id = f"snap-{os.urandom(12).hex()}"
        with self._database.open_transaction():
            save_snapshot(self._database, snapshot_id, snapshot)
            if cache:
                save_scan_cache(self._database, str(self._root), snapshot_id, cache)
        wait_for_next_tick(snapshot.created_ns)
        return snapshot_id
