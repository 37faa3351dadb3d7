"""The first phase of a snapshot: lists a directory tree and decides what to store, reading only the ignore rules."""

import errno
import os
import stat
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from ..common.codec import encode_msgpack
from ..common.errors import InvalidInputError, UnavailableError
from ..common.globs import MATCH_ALL, GlobSet
from ..common.messages import Message, join_messages
from ..common.text import format_path
from ..masking.key_file_patterns import KEY_FILE_PATTERNS
from ..store.store import Store, get_dsh_home
from .database import SnapshotDatabase
from .dependencies import NODE_MODULES, ManifestReader, is_virtual_env
from .git import GitError, RepositoryState, read_if_file, read_repository
from .timestamps import are_signatures_current
from .tree import EntryKind, read_staged_lines

type ScannedEntry = tuple[str, EntryKind, os.stat_result]

_SCANDIR_SUPPORTS_FD = os.scandir in os.supports_fd
_KINDS_BY_FILE_TYPE: dict[int, EntryKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class DirectoryScan(msgspec.Struct, array_like=True, gc=False):
    """The state of a directory when it was last stored."""

    names: bytes
    """The names of its entries, joined with slashes."""
    signatures: bytes
    """An array of 64-bit signatures, in the order of `names`."""
    content_id: bytes = b""
    rules_digest: bytes = b""
    git_index: bytes | None = None
    """The content id of the git index, if that affected what was stored."""
    subdirectories: tuple[tuple[bytes, bool], ...] = ()
    """Each name, and whether that directory is ignored except for the files that git tracks."""
    ignored_names: tuple[bytes, ...] = ()
    file_count: int = 0
    total_bytes: int = 0
    dependency_names: tuple[bytes, ...] | None = None
    """The ignored directories with installed packages. None in the cache of a release up to 0.6."""


class DependencyScan(msgspec.Struct, array_like=True):
    """The state of a dependency directory when its manifest was last stored."""

    content_id: bytes
    """Empty if nothing is installed."""
    signatures: dict[bytes, int]


class ScanCache(msgspec.Struct):
    """The results of the last scan of a directory tree, by relative path."""

    directories: dict[bytes, DirectoryScan] = msgspec.field(default_factory=dict, name="folders")
    repositories: dict[bytes, RepositoryState] = {}
    dependencies: dict[bytes, DependencyScan] = {}


@dataclass(slots=True)
class Listing:
    """One scanned directory."""

    path: bytes
    scan: DirectoryScan
    entries: list[ScannedEntry] | None
    """None if the directory is unchanged, in which case `scan` is the cached one."""


class _TrackedPaths:
    """The files in a repository's `index`, and their parents. They are stored even if a rule ignores them."""

    def __init__(self, database: SnapshotDatabase, repository_path: bytes = b"", index: bytes = b"") -> None:
        self._database, self._repository_path, self.index = database, repository_path, index

    @cached_property
    def _sorted_paths(self) -> list[bytes]:
        return [line.partition(b"\t")[2] for line in read_staged_lines(self._database, self.index)]

    def __contains__(self, path: bytes) -> bool:
        path = path.removeprefix(self._repository_path)
        return self._find_lower_bound(path) == path or self._find_lower_bound(path + b"/").startswith(path + b"/")

    def _find_lower_bound(self, path: bytes) -> bytes:
        position = bisect_left(self._sorted_paths, path)
        return self._sorted_paths[position] if position < len(self._sorted_paths) else b""


def reraise_if_exhausted(error: OSError) -> None:
    """Raise UnavailableError if `error` is a lack of file descriptors or memory, which is no reason to omit a file."""
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        raise UnavailableError(Message("snapshots.resources-exhausted", reason=error.strerror))


def list_private_directories(store: Store) -> set[str]:
    """Return the real paths of `store` and of DSH's home directory, which are never stored or copied."""
    return {os.path.realpath(directory) for directory in (store.root, get_dsh_home())}


def list_directory(directory: str) -> tuple[list[str], list[os.stat_result]]:
    """Return the names and the `lstat` results of the entries of `directory`."""
    # With a descriptor, the kernel does not resolve the full path again for each entry.
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) if _SCANDIR_SUPPORTS_FD else None
    try:
        with os.scandir(directory if descriptor is None else descriptor) as entries:
            names, statuses = [], []
            for entry in entries:
                try:
                    statuses.append(entry.stat(follow_symlinks=False))
                except FileNotFoundError:
                    continue
                names.append(entry.name)
            return names, statuses
    finally:
        if descriptor is not None:
            os.close(descriptor)


class Scanner:
    """Scans the directory `root` at the time `now_ns`. `cache` is the result of the previous scan."""

    def __init__(self, store: Store, database: SnapshotDatabase, root: str, cache: ScanCache, now_ns: int) -> None:
        self.database, self.root, self.cache, self.now_ns = database, root, cache, now_ns
        self._private_directories = list_private_directories(store)
        self.repositories: dict[bytes, RepositoryState] = {}
        self.deleted_directories: set[bytes] = set()
        """Those that were deleted after their parent was listed."""
        self.notes: list[Message] = []
        self.inherited_rules: GlobSet | None = None
        """The ignore rules from above the last `prefix` of `iter_listings`. None if it is ignored or missing."""
        self._pending_directories = [(b"", root, *self._load_enclosing_repository())]

    def iter_listings(self, prefix: bytes = b"") -> Iterator[Listing]:
        """Yield the listing of each readable directory that no earlier call has listed, parents first.

        With `prefix`, only that directory, its ancestors and its descendants are listed.
        """
        stack, self._pending_directories = self._pending_directories, []
        while stack:
            path, directory, rules, tracked = pending = stack.pop()
            if not (path.startswith(prefix) or prefix.startswith(path)):
                self._pending_directories.append(pending)
                continue
            if path == prefix and rules is not MATCH_ALL:
                self.inherited_rules = rules
            try:
                names, statuses = list_directory(directory)
            except OSError as error:
                reraise_if_exhausted(error)
                if not path:
                    raise InvalidInputError(
                        Message("snapshots.unreadable-root", path=format_path(directory), reason=error.strerror)
                    ) from None
                if isinstance(error, FileNotFoundError):
                    self.deleted_directories.add(path)
                continue
            if ".git" in names:
                rules, tracked = self._load_repository(Path(directory), Path(directory), path) or (rules, tracked)
            if ".gitignore" in names and rules is not MATCH_ALL:
                rules = rules.extend(read_if_file(Path(directory, ".gitignore")))
            listing = self._build_listing(path, directory, names, statuses, rules, tracked)
            yield listing
            for encoded_name, is_ignored in listing.scan.subdirectories:
                name = os.fsdecode(encoded_name)
                child_rules = MATCH_ALL if is_ignored else rules.descend(name)
                stack.append((path + encoded_name + b"/", directory + os.sep + name, child_rules, tracked))

    def scan_dependencies(self, listings: list[Listing]) -> dict[bytes, DependencyScan]:
        """Store the manifest of each dependency directory in `listings`, unless the cached one is current."""
        scans = {}
        for path in (listing.path + name for listing in listings for name in listing.scan.dependency_names or ()):
            scan = self.cache.dependencies.get(path)
            if not (scan and are_signatures_current(scan.signatures, self.now_ns)):
                reader = ManifestReader(os.path.join(self.root, os.fsdecode(path)), self.now_ns)
                manifest = reader.read_manifest()
                data = encode_msgpack(manifest) if manifest.packages or manifest.files else b""
                scan = DependencyScan(self.database.add_content(data), reader.signatures)
            scans[path] = scan
        return scans

    def _build_listing(
        self,
        path: bytes,
        directory: str,
        names: list[str],
        statuses: list[os.stat_result],
        rules: GlobSet,
        tracked: _TrackedPaths,
    ) -> Listing:
        # `compute_signature` is inlined: a call per file would add a tenth to the time of an unchanged snapshot.
        signatures = [hash((s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino, s.st_mode)) for s in statuses]
        scan = DirectoryScan(os.fsencode("/".join(names)), array("q", signatures).tobytes(), rules_digest=rules.digest)
        if (
            (cached := self.cache.directories.get(path))
            and (cached.names, cached.signatures, cached.rules_digest) == (scan.names, scan.signatures, rules.digest)
            and cached.git_index in (None, tracked.index)
            and cached.dependency_names is not None
        ):
            return Listing(path, cached, None)

        entries: list[ScannedEntry] = []
        subdirectories, dependency_names = [], []
        for name, status in zip(names, statuses, strict=True):
            kind = _KINDS_BY_FILE_TYPE.get(stat.S_IFMT(status.st_mode), "special")
            is_directory, is_ignored = kind == "folder", False
            full_path = directory + os.sep + name
            if name == ".git" or (is_directory and full_path in self._private_directories):
                kind = "private"
            elif (
                kind != "special"
                and KEY_FILE_PATTERNS.matches(name, is_directory)
                # A package directory such as `com.acme.env` only looks like a key file.
                and (not is_directory or name.startswith("."))
            ):
                kind = "ignored"
            elif kind != "special" and (
                rules.matches(name, is_directory) or (is_directory and is_virtual_env(full_path))
            ):
                scan.git_index, is_ignored = tracked.index, True
                if path + os.fsencode(name) not in tracked:
                    kind = "ignored"
                    if is_directory and (name == NODE_MODULES or is_virtual_env(full_path)):
                        dependency_names.append(os.fsencode(name))
            if kind == "folder":
                subdirectories.append((os.fsencode(name), is_ignored))
            elif kind in ("file", "link"):
                scan.file_count += 1
                scan.total_bytes += status.st_size
            entries.append((name, kind, status))
        scan.subdirectories, scan.dependency_names = tuple(subdirectories), tuple(dependency_names)
        scan.ignored_names = tuple(os.fsencode(name) for name, kind, _ in entries if kind == "ignored")
        return Listing(path, scan, entries)

    def _load_enclosing_repository(self) -> tuple[GlobSet, _TrackedPaths]:
        """Return the ignore rules and tracked paths of the repository that the root is a subdirectory of, if any."""
        root = Path(self.root)
        for work_tree in (root, *root.parents):
            if str(work_tree) in self._private_directories:
                break
            if os.path.lexists(work_tree / ".git"):
                if work_tree != root and (result := self._load_repository(work_tree, root, b"")):
                    return result
                break
        return GlobSet(), _TrackedPaths(self.database)

    def _load_repository(self, work_tree: Path, directory: Path, path: bytes) -> tuple[GlobSet, _TrackedPaths] | None:
        """Record the repository at `work_tree` for `directory`, and return its ignore rules and tracked paths."""
        state = self.cache.repositories.get(path)
        is_cached = state and os.fsencode(work_tree / ".git") in state.signatures
        if not (state and is_cached and are_signatures_current(state.signatures, self.now_ns)):
            try:
                state = read_repository(self.database, work_tree, directory, path, self.now_ns)
            except GitError as error:
                note = Message("snapshots.git-state-not-recorded", path=format_path(str(work_tree)))
                self.notes.append(join_messages(note, error.to_message()))
                return None
        if not state:
            return None
        self.repositories[path] = state
        return GlobSet().extend(state.repository.excludes), _TrackedPaths(self.database, path, state.repository.index)
