"""Identifies the project of a working directory."""

import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ..common.filesystem import find_repository
from ..common.hashing import compute_hex_digest
from ..records.project import Project
from ..snapshots.database import open_database
from ..snapshots.git import GitError, run_git
from ..snapshots.tree import find_snapshot
from ..store.store import Store

# The credentials, the port and the `.git` suffix differ between the clones of one repository.
_NETWORK_URL = re.compile(r"(?:\w[\w+]*://)?(?:[^/]*@)?([^/:@\\]{2,})(?::\d+/|[:/])/*(.+?)(?:\.git)?/*")
_MAX_LOCAL_REMOTE_DEPTH = 3


class _RepositoryIdentity(NamedTuple):
    remote: str | None = None
    root_commit: str | None = None


class ProjectResolver:
    """Identifies projects for the runs of `store`. It caches what git reports, so create one per operation."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._repositories: dict[Path, _RepositoryIdentity] = {}
        self._checkouts: dict[str, tuple[Path, str] | None] = {}

    def identify_project(self, directory: str, snapshot_id: str | None = None) -> Project:
        """Return the project of `directory`. If that is gone, `snapshot_id` may still lead to its repository."""
        exists = os.path.isabs(directory) and os.path.isdir(directory)
        path = os.path.realpath(directory) if exists else directory
        if path not in self._checkouts:
            self._checkouts[path] = _find_checkout(Path(path)) if exists else None
        checkout = self._checkouts[path] if exists or not snapshot_id else self._find_former_checkout(snapshot_id)
        git_directory, subdirectory = checkout or (None, "")
        if git_directory and git_directory not in self._repositories:
            self._repositories[git_directory] = _identify_repository(git_directory)
        identity = self._repositories[git_directory] if git_directory else _RepositoryIdentity()
        locations = [path, *([f"{git_directory}\0{subdirectory}"] if git_directory else [])]
        return Project(
            name=PureWindowsPath(directory).name,
            remote=identity.remote,
            root_commit=identity.root_commit,
            subdirectory=subdirectory if any(identity) else "",
            store_id=self._store.masker.compute_digest("store id")[:8],
            locations=tuple(map(_hash_name, locations)),
        )

    def _find_former_checkout(self, snapshot_id: str) -> tuple[Path, str] | None:
        """A removed worktree leaves its repository behind."""
        with open_database(self._store) as database:
            snapshot = find_snapshot(database, snapshot_id)
        for repository in snapshot.repositories if snapshot and not snapshot.is_remote else ():
            if snapshot and not repository.path:
                subdirectory = os.fsencode(snapshot.subdirectory) or repository.prefix
                return Path(os.fsdecode(repository.objects)).parent, subdirectory.decode(errors="replace").strip("/")
        return None


def _hash_name(name: str) -> str:
    return compute_hex_digest(name.encode(errors="replace"))[:12]


def _query_git(directory: Path, *arguments: str) -> list[str]:
    """Return the lines that git prints, or none if it fails. Ownership is not checked, because nothing is executed."""
    with suppress(GitError):
        return os.fsdecode(run_git(directory, "-c", "safe.directory=*", *arguments)).splitlines()
    return []


def _find_checkout(directory: Path) -> tuple[Path, str] | None:
    """Return the git directory that all worktrees of `directory` share, and its path in the work tree."""
    if not find_repository(directory):
        return None
    lines = _query_git(directory, "rev-parse", "--git-common-dir", "--show-prefix")
    if not lines:
        return None
    return (directory / lines[0]).resolve(), os.fsencode("".join(lines[1:])).decode(errors="replace").strip("/")


def _identify_repository(directory: Path, depth: int = 0) -> _RepositoryIdentity:
    root_commit = None
    if _query_git(directory, "rev-parse", "--is-shallow-repository") == ["false"]:
        root_commit = next(iter(_query_git(directory, "rev-list", "--first-parent", "--max-parents=0", "HEAD")), None)
    lines = _query_git(directory, "config", "--local", "--get-regexp", r"^remote\..*\.url$")
    urls = dict(line.partition(" ")[::2] for line in lines)
    url = urls.get("remote.origin.url") or next(iter(urls.values()), "")
    if ":" in url and not url.startswith("file:") and (match := _NETWORK_URL.fullmatch(url)):
        return _RepositoryIdentity(_hash_name(f"{match[1]}/{match[2]}".casefold()), root_commit)
    source = url.removeprefix("file://")
    if os.path.isabs(source) and os.path.isdir(source) and depth < _MAX_LOCAL_REMOTE_DEPTH:
        source_identity = _identify_repository(Path(source), depth + 1)
        return _RepositoryIdentity(source_identity.remote, root_commit or source_identity.root_commit)
    return _RepositoryIdentity(None, root_commit)
