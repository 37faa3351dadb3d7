"""The stored form of a snapshot: a header, and a tree in which equal directories are shared between snapshots."""

import posixpath
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import field

from ..common.codec import decode_message, encode_msgpack
from ..common.errors import NotFoundError
from ..common.messages import Message
from ..common.text import format_path
from .database import SnapshotDatabase

EntryKind = Literal["file", "folder", "link", "ignored", "unreadable", "special", "private"]
"""Of the last four, only the name is stored. `private` is a .git, the store or DSH's home directory."""
STORED_KINDS = ("file", "folder", "link")


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One entry of a directory."""

    name: bytes
    kind: EntryKind
    content: bytes = b""
    """The content id of a file's data or of a directory's entries. For a symlink, its portable target."""
    mode: int = 0
    size: int = 0
    modified_ns: int = 0


class Repository(msgspec.Struct, frozen=True):
    """The state of a git repository. Its objects are not stored, but read from the original when a copy is created."""

    path: bytes
    """Relative to the snapshot's root: empty, or ending in a slash."""
    objects: bytes
    """The path of the original's object directory."""
    prefix: bytes
    """The workspace's path in the repository, if it is a subdirectory."""
    object_format: str
    branch: bytes
    commit: bytes
    refs: dict[bytes, bytes]
    index: bytes
    """The content id of the list of staged files."""
    config: dict[bytes, bytes]
    excludes: bytes
    """The ignore rules that come from outside the directory."""
    state: dict[bytes, bytes]
    """The content ids of the files in .git that describe a shallow clone, or a merge or rebase in progress."""
    pack: bytes = b""
    """The content id of a pack of the objects, in a snapshot that was exported."""


class Snapshot(msgspec.Struct, frozen=True):
    """The header of a snapshot."""

    origin: bytes
    """The real path of the original directory."""
    created_ns: int = field(name="taken_ns")
    tree: bytes
    """The content id of the root directory's entries."""
    repositories: tuple[Repository, ...] = ()
    notes: tuple[Message, ...] = ()
    is_remote: bool = field(default=False, name="elsewhere")
    """It was created on another machine, so the local directory at `origin` is not its original."""
    subdirectory: bytes = b""
    """The working directory, relative to `origin` and with forward slashes. Empty if it is `origin` itself."""
    dependencies: dict[bytes, bytes] | None = None
    """By path, the content id of each dependency directory's manifest, which is empty after an export.

    None if a release up to 0.6 created the snapshot.
    """


decode_snapshot = msgspec.msgpack.Decoder(Snapshot, dec_hook=decode_message).decode
_decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode


def format_relative_path(path: bytes, subdirectory: bytes) -> str:
    """Return `path`, which is relative to a snapshot's root, relative to its working directory `subdirectory`."""
    return format_path(posixpath.relpath(b"/" + path, b"/" + subdirectory) if subdirectory else path)


def find_snapshot(database: SnapshotDatabase, snapshot_id: str) -> Snapshot | None:
    """Return the snapshot `snapshot_id`, or None if it does not exist."""
    rows = database.connection.execute("SELECT data FROM snapshots WHERE id = ?", (snapshot_id,)).fetchall()
    return decode_snapshot(rows[0][0]) if rows else None


def load_snapshot(database: SnapshotDatabase, snapshot_id: str) -> Snapshot:
    """Return the snapshot `snapshot_id`. Raises NotFoundError if it does not exist."""
    if snapshot := find_snapshot(database, snapshot_id):
        return snapshot
    raise NotFoundError(Message("snapshots.not-found", snapshot_id=snapshot_id))


def save_snapshot(database: SnapshotDatabase, snapshot_id: str, snapshot: Snapshot) -> None:
    """Insert `snapshot` unless `snapshot_id` exists. Call it in a transaction, so that its chunks are saved with it."""
    database.connection.execute(
        "INSERT OR IGNORE INTO snapshots VALUES (?, ?)", (snapshot_id, encode_msgpack(snapshot))
    )


def list_snapshot_ids(database: SnapshotDatabase) -> set[str]:
    """Return the ids of all snapshots in `database`."""
    return {snapshot_id for (snapshot_id,) in database.connection.execute("SELECT id FROM snapshots")}


def read_entries(database: SnapshotDatabase, content_id: bytes) -> list[Entry]:
    """Return the entries of the directory `content_id`, sorted by name."""
    return _decode_entries(database.read_content(content_id)) if content_id else []


def read_staged_lines(database: SnapshotDatabase, index: bytes) -> list[bytes]:
    """Return a repository's `index` as `git ls-files --stage -t` lists it: `TAG MODE OBJECT STAGE`, a tab, the path."""
    return database.read_content(index).split(b"\0")[:-1]


def walk_tree(database: SnapshotDatabase, tree: bytes) -> Iterator[tuple[bytes, bytes, list[Entry]]]:
    """Yield the path, content id and entries of each directory in `tree`, parents first.

    A path is empty for the root, and otherwise ends in a slash.
    """
    stack = [(b"", tree)]
    while stack:
        path, content_id = stack.pop()
        entries = read_entries(database, content_id)
        yield path, content_id, entries
        stack += [(path + entry.name + b"/", entry.content) for entry in entries if entry.kind == "folder"]


def iter_referenced_contents(
    database: SnapshotDatabase, snapshot: Snapshot, visited_directories: set[bytes]
) -> Iterator[bytes]:
    """Yield the content ids that `snapshot` refers to. A directory's id is yielded before the directory is read.

    Skips the directories in `visited_directories`, and adds the others to it.
    """
    for repository in snapshot.repositories:
        yield from (repository.index, repository.pack, *repository.state.values())
    yield from (snapshot.dependencies or {}).values()
    stack = [snapshot.tree]
    while stack:
        if (content_id := stack.pop()) not in visited_directories:
            visited_directories.add(content_id)
            yield content_id
            entries = read_entries(database, content_id)
            yield from (entry.content for entry in entries if entry.kind == "file")
            stack += [entry.content for entry in entries if entry.kind == "folder"]
