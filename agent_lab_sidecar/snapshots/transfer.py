"""The format in which snapshots are sent to another store."""

import os
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..common.codec import decode_message, encode_msgpack
from ..common.errors import InvalidInputError
from ..common.hashing import compute_digest
from ..common.messages import Message
from ..store.store import Store
from .database import SnapshotDatabase, split_digests
from .git import GitError
from .git_builder import RepositoryBuilder
from .locks import open_locked_database
from .tree import Repository, Snapshot, iter_referenced_contents, load_snapshot, save_snapshot


class _Manifest(msgspec.Struct):
    hostname: str
    base_id: str | None
    snapshots: dict[str, Snapshot]


class _Transfer(msgspec.Struct, array_like=True):
    manifest: bytes
    manifest_digest: bytes
    chunks: list[bytes]
    """They need no checksum, because the snapshots refer to them by digest."""


def export_snapshots(store: Store, snapshot_ids: Iterable[str], base_id: str | None) -> bytes:
    """Encode the snapshots `snapshot_ids` of `store`. See `SnapshotStore.export_snapshots` for `base_id`."""
    with open_locked_database(store) as database:
        snapshots = {}
        for snapshot_id in sorted(set(snapshot_ids) - {base_id}):
            snapshot = load_snapshot(database, snapshot_id)
            if snapshot.dependencies:  # A manifest contains ignored files, which are never sent.
                snapshot = replace(snapshot, dependencies=dict.fromkeys(snapshot.dependencies, b""))
            if base_id:
                snapshots[snapshot_id] = replace(snapshot, is_remote=True)
            else:
                repositories = tuple(_add_pack(database, snapshot, repository) for repository in snapshot.repositories)
                snapshots[snapshot_id] = replace(snapshot, repositories=repositories)
        manifest = _Manifest(socket.gethostname(), base_id, snapshots)
        chunks = [database.read_content(digest) for digest in set(_iter_required_digests(database, manifest))]
    encoded_manifest = encode_msgpack(manifest)
    return encode_msgpack(_Transfer(encoded_manifest, compute_digest(encoded_manifest), chunks))


def import_snapshots(store: Store, data: bytes) -> list[str]:
    """Add the snapshots that `export_snapshots` encoded as `data` to `store`, all or none, and return their ids."""
    try:
        transfer = msgspec.msgpack.decode(data, type=_Transfer)
        if compute_digest(transfer.manifest) != transfer.manifest_digest:
            raise InvalidInputError(Message("snapshots.damaged-transfer"))
        manifest = msgspec.msgpack.decode(transfer.manifest, type=_Manifest, dec_hook=decode_message)
    except msgspec.DecodeError:
        raise InvalidInputError(Message("snapshots.invalid-transfer")) from None
    is_remote = manifest.hostname != socket.gethostname()
    with open_locked_database(store) as database:
        received_digests = {database.add_content(chunk) for chunk in transfer.chunks}
        # Stops at the first missing digest, before the iterator tries to read that chunk as a directory.
        if not all(digest in received_digests for digest in _iter_required_digests(database, manifest)):
            raise InvalidInputError(Message("snapshots.damaged-transfer"))
        with database.open_transaction():
            for snapshot_id, snapshot in manifest.snapshots.items():
                save_snapshot(database, snapshot_id, replace(snapshot, is_remote=snapshot.is_remote or is_remote))
    return list(manifest.snapshots)


def _iter_required_digests(database: SnapshotDatabase, manifest: _Manifest) -> Iterator[bytes]:
    """Yield the digests of the chunks that the snapshots of `manifest` refer to and that its base does not."""
    visited_directories: set[bytes] = set()

    def iter_digests(snapshot: Snapshot) -> Iterator[bytes]:
        for content_id in iter_referenced_contents(database, snapshot, visited_directories):
            yield from split_digests(content_id)

    base_digests: set[bytes] = set()
    if manifest.base_id and manifest.snapshots:
        # Only the base's tree is the same in both stores: exporting it added packs to its repositories.
        base = load_snapshot(database, manifest.base_id)
        base_digests.update(iter_digests(replace(base, repositories=(), dependencies=None)))
    for snapshot in manifest.snapshots.values():
        yield from (digest for digest in iter_digests(snapshot) if digest not in base_digests)


def _add_pack(database: SnapshotDatabase, snapshot: Snapshot, repository: Repository) -> Repository:
    """Return `repository` as a working copy would have it, with a pack of its objects if they still exist."""
    if repository.pack:
        return repository
    with tempfile.TemporaryDirectory(prefix="agent-lab-") as scratch_directory, suppress(GitError):
        builder = RepositoryBuilder(database, repository, Path(os.path.realpath(scratch_directory)))
        if builder.build_with_history(is_remote=snapshot.is_remote):
            return replace(builder.repository, pack=database.add_content(builder.export_pack()))
    return repository
