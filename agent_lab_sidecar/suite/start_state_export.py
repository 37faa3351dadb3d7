"""Exports a snapshot as files that a commit and a clone preserve exactly. `start_state` is the inverse."""

import os
import posixpath
import re
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.codec import encode_indented
from ..common.errors import InvalidInputError, LimitExceededError
from ..common.filesystem import find_repository
from ..common.globs import GlobSet, compile_ignore_rules
from ..common.messages import Message, join_messages
from ..common.path_rewriting import build_path_rewriter
from ..common.text import format_list, format_path
from ..masking.masker import Masker
from ..records.files import UserEdit
from ..snapshots.changes import iter_edited_entries
from ..snapshots.database import SnapshotDatabase, open_database
from ..snapshots.git import GitError, run_git
from ..snapshots.reused_files import iter_reused_versions
from ..snapshots.symlinks import WORKSPACE_PREFIX
from ..snapshots.tree import Entry, Snapshot, load_snapshot, walk_tree
from ..store.store import Store
from ..workspace.scratch import open_scratch_directory
from .format import GitWorkspace
from .private_files import list_repository_paths
from .start_state import IGNORED_NAMES, MANIFEST_NAME, Manifest, check_out_commit, is_url, walk_files

_MAX_TOTAL_BYTES = 200_000_000
_RESERVED_NAMES = (".gitignore", ".gitattributes", ".gitmodules", MANIFEST_NAME)
"""Git or `apply_overlay` would interpret a file with one of these names, so it is stored under another."""
_DEFAULT_MODES = (0o644, 0o664, 0o666)
_URL_CREDENTIALS = re.compile(r"(?<=^http://)[^/]*@|(?<=^https://)[^/]*@|(?<=\w):[^/@:]*(?=@)")


class FileSelection(NamedTuple):
    """The patterns of --leave-out and --allow, in .gitignore syntax."""

    leave_out: Sequence[str] = ()
    allow: Sequence[str] = ()
    """Files to export even if they appear to contain a secret or a local absolute path."""


class ExportedStartState(NamedTuple):
    """A start state as an optional base commit and files."""

    base: GitWorkspace | None
    files: dict[str, bytes]
    """The overlay if there is a base, and otherwise the entire workspace."""
    notes: list[Message]


class _CommitSource(NamedTuple):
    repository: Path
    """A local repository that contains the commit."""
    location: str
    """The relative path or the URL that the suite file names."""
    note: Message


class SnapshotExporter:
    """Exports the snapshot `snapshot_id` of `store` and the user's later edits, without `excluded_paths`.

    A method raises InvalidInputError if a file that `selection` does not allow contains a local absolute path, or a
    secret that `masker` knows.
    """

    def __init__(
        self, store: Store, masker: Masker, snapshot_id: str, excluded_paths: Collection[Path], selection: FileSelection
    ) -> None:
        self._store, self._masker, self._snapshot_id = store, masker, snapshot_id
        with open_database(store) as database:
            self._snapshot = load_snapshot(database, snapshot_id)
        self._origin = Path(os.fsdecode(self._snapshot.origin))
        self._excluded_prefixes = tuple(f"{path}/" for path in list_repository_paths(excluded_paths, [self._origin]))
        self._omitted_globs, self._allowed_globs = map(compile_ignore_rules, selection)

    def export_start_state(self, suite_directory: Path | None) -> ExportedStartState:
        """Return the snapshot as the start state of a task in a suite file in `suite_directory`."""
        snapshot = self._snapshot
        with open_database(self._store) as database, open_scratch_directory(self._store) as checkout:
            base, notes = _check_out_base(snapshot, suite_directory, checkout)
            overlay = _OverlayBuilder(
                database, {path: entry for path, entry in walk_files(checkout) if self._is_exportable(path)}
            )
            for directory, _, entries in walk_tree(database, snapshot.tree):
                for entry in entries:
                    self._add_entry(overlay, directory + entry.name, entry)
            repositories = {}
            for repository in snapshot.repositories:
                path = os.fsdecode(repository.path).rstrip("/") or "."
                if (path == "." and not base) or path in overlay.retained_paths:
                    repositories[path] = format_path(repository.excludes)
            files = self._build_files(overlay, repositories, may_be_empty=bool(base))
        if overlay.ignored_paths:
            notes.append(Message("suite.ignored-files-omitted", paths=format_list(overlay.ignored_paths)))
        if overlay.external_links:
            notes.append(Message("suite.external-links-omitted", paths=format_list(overlay.external_links)))
        return ExportedStartState(base, files, notes)

    def export_edits(self, edits: Sequence[UserEdit]) -> list[tuple[dict[str, bytes], dict[str, bytes]] | None]:
        """Return the old and the new versions of the files of each of `edits`, or None if it has none to export.

        A file of the baseline that an edit copies is in both versions, so that a trial can recognize its lines.
        """
        with open_database(self._store) as database:
            sources = list(iter_reused_versions(database, self._snapshot_id, edits))
            results: list[tuple[dict[str, bytes], dict[str, bytes]] | None] = []
            for edit in edits:
                entries: dict[bytes, tuple[Entry | None, Entry | None]] = {
                    source.path: (source.entry, source.entry) for source in sources if source.snapshot_id == edit.before
                }
                entries |= {change.path: (change.old, change.new) for change in iter_edited_entries(database, edit)}
                old, new = _OverlayBuilder(database, {}), _OverlayBuilder(database, {})
                for path in sorted(entries):
                    for overlay, entry in zip((old, new), entries[path], strict=True):
                        if entry:
                            self._add_entry(overlay, path, entry)
                old_files, new_files = (self._build_files(overlay, {}, may_be_empty=False) for overlay in (old, new))
                is_empty = not (old.retained_paths or new.retained_paths or edit.staged_changes)
                results.append(None if is_empty else (old_files, new_files))
        return results

    def _is_exportable(self, path: str) -> bool:
        return not f"{path}/".startswith(self._excluded_prefixes) and set(path.split("/")).isdisjoint(IGNORED_NAMES)

    def _matches_path(self, globs: GlobSet, path: str, is_directory: bool = False) -> bool:
        """A pattern may start at the root or at the working directory."""
        paths = {path, path.removeprefix(f"{os.fsdecode(self._snapshot.subdirectory)}/")}
        return any(globs.matches_path(candidate, is_directory) for candidate in paths)

    def _add_entry(self, overlay: _OverlayBuilder, encoded_path: bytes, entry: Entry) -> None:
        path = os.fsdecode(encoded_path)
        if self._is_exportable(path) and not self._matches_path(self._omitted_globs, path, entry.kind == "folder"):
            overlay.add_entry(path, entry)

    def _build_files(
        self, overlay: _OverlayBuilder, repositories: dict[str, str], *, may_be_empty: bool
    ) -> dict[str, bytes]:
        manifest = overlay.build_manifest(repositories)
        _reject_private_content(
            {path: data for path, data in overlay.files.items() if not self._matches_path(self._allowed_globs, path)},
            self._masker,
            build_path_rewriter([str(self._origin), str(Path.home())], ""),
        )
        stored_paths = {original: stored for stored, original in manifest.renamed.items()}
        files = {stored_paths.get(path, path): data for path, data in overlay.files.items()}
        # Git cannot store an empty directory, so that gets a manifest too.
        if manifest != Manifest() or not (files or may_be_empty):
            files[MANIFEST_NAME] = encode_indented(manifest)
        return files


class _OverlayBuilder:
    """Collects the differences between a snapshot and a base checkout, which may be empty."""

    def __init__(self, database: SnapshotDatabase, base_entries: dict[str, os.DirEntry[str]]) -> None:
        self._database, self._base_entries = database, base_entries
        self.files: dict[str, bytes] = {}
        self.retained_paths: set[str] = set()
        self.ignored_paths: list[str] = []
        self.external_links: list[str] = []
        self._links: dict[str, str] = {}
        self._modes: dict[str, str] = {}
        self._directories: list[str] = []
        self._total_bytes = 0

    def add_entry(self, path: str, entry: Entry) -> None:
        """Record how the snapshot's `entry` at `path` differs from the base."""
        base_entry = self._base_entries.get(path)
        if entry.kind == "file":
            self._add_file(path, entry, base_entry)
        elif entry.kind == "link":
            self._add_link(path, entry, base_entry)
        elif entry.kind == "folder":
            if not (base_entry and base_entry.is_dir(follow_symlinks=False)):
                self._directories.append(path)
        else:
            # The snapshot has no content for this path, so the base's version stays.
            if base_entry:
                self.retained_paths.update(other for other in self._base_entries if f"{other}/".startswith(f"{path}/"))
            elif entry.kind != "private":
                self.ignored_paths.append(path)
            return
        self.retained_paths.add(path)

    def build_manifest(self, repositories: dict[str, str]) -> Manifest:
        """Return the manifest for the added entries and `repositories`."""
        changed_paths = (*self.files, *self._links, *self._directories)
        if invalid_paths := [path for path in changed_paths if format_path(path) != path]:
            raise InvalidInputError(Message("suite.non-utf8-paths", paths=format_list(invalid_paths)))
        deleted = {path for path in self._base_entries if path not in self.retained_paths or path in self._directories}
        parents = {posixpath.dirname(path) for path in changed_paths}
        renamed = {}
        for path in self.files:
            if posixpath.basename(path).lower() in _RESERVED_NAMES:
                stored_path = f"{path}.stored"
                while stored_path in self.retained_paths:
                    stored_path += "_"
                renamed[stored_path] = path
        return Manifest(
            deleted=tuple(sorted(path for path in deleted if posixpath.dirname(path) not in deleted)),
            renamed=renamed,
            links=self._links,
            directories=tuple(sorted(path for path in self._directories if path not in parents)),
            modes=self._modes,
            repositories=repositories,
        )

    def _add_file(self, path: str, entry: Entry, base_entry: os.DirEntry[str] | None) -> None:
        is_unchanged = (
            base_entry is not None
            and base_entry.is_file(follow_symlinks=False)
            and base_entry.stat().st_size == entry.size
            and base_entry.stat().st_mode & stat.S_IXUSR == entry.mode & stat.S_IXUSR
            and Path(base_entry).read_bytes() == self._database.read_content(entry.content)
        )
        if not is_unchanged:
            self._total_bytes += entry.size
            if self._total_bytes > _MAX_TOTAL_BYTES:
                max_megabytes = _MAX_TOTAL_BYTES // 10**6
                raise LimitExceededError(Message("suite.start-state-too-large", max_megabytes=max_megabytes))
            self.files[path] = self._database.read_content(entry.content)
        if (entry.mode & ~0o111 if is_unchanged else entry.mode) not in _DEFAULT_MODES:
            self._modes[path] = f"{entry.mode & 0o777:03o}"

    def _add_link(self, path: str, entry: Entry, base_entry: os.DirEntry[str] | None) -> None:
        target = os.fsdecode(entry.content)
        if entry.content.startswith(WORKSPACE_PREFIX):
            target = posixpath.relpath(f"/{target[1:]}", f"/{posixpath.dirname(path)}")
        base_target = os.readlink(base_entry) if base_entry and base_entry.is_symlink() else None
        if target == base_target:
            return
        if not os.path.isabs(target):
            self._links[path] = target
        elif base_target is None:
            self.external_links.append(path)


def _check_out_base(
    snapshot: Snapshot, suite_directory: Path | None, checkout: Path
) -> tuple[GitWorkspace | None, list[Message]]:
    """Check out the snapshot's commit into `checkout`, if a clone of the suite's repository can obtain it."""
    root = next((repository for repository in snapshot.repositories if not repository.path), None)
    if not root:
        return None, []
    if root.commit and not root.prefix and not snapshot.is_remote:
        origin, commit = Path(os.fsdecode(snapshot.origin)), root.commit.decode()
        if source := next(_find_commit_sources(origin, suite_directory, commit), None):
            check_out_commit(source.repository, commit, checkout)
            return GitWorkspace(source.location, commit), [source.note]
    return None, [Message("suite.commit-unreachable")]


def _find_commit_sources(origin: Path, suite_directory: Path | None, commit: str) -> Iterator[_CommitSource]:
    """Yield the suite's repository if it contains `commit`, then the remotes of `origin` that do."""
    if suite_directory and (repository := find_repository(suite_directory)):
        refs = _list_containing_refs(repository, commit)
        if any(ref.startswith(("refs/heads/", "refs/remotes/", "refs/tags/")) for ref in refs):
            location = Path(os.path.relpath(repository, suite_directory)).as_posix()
            yield _CommitSource(repository, location, Message("suite.commit-required", commit=commit[:12]))
    remote_refs = (ref for ref in _list_containing_refs(origin, commit) if ref.startswith("refs/remotes/"))
    for remote in dict.fromkeys(ref.split("/")[2] for ref in remote_refs):
        url = format_path(run_git(origin, "config", "--get", f"remote.{remote}.url", allow_no_match=True)).strip()
        if is_url(url) and not url.startswith("file:"):
            url = _URL_CREDENTIALS.sub("", url)
            yield _CommitSource(origin, url, Message("suite.remote-access-required", url=url))


def _list_containing_refs(repository: Path, commit: str) -> list[str]:
    with suppress(GitError):
        output = run_git(repository, "for-each-ref", "--contains", commit, "--format=%(refname)")
        return os.fsdecode(output).splitlines()
    return []


def _reject_private_content(files: dict[str, bytes], masker: Masker, remove_local_paths: Callable[[str], str]) -> None:
    with_secrets, with_local_paths = [], []
    for path, data in files.items():
        text = f"{path}\n{data.decode(errors='replace')}"
        if masker.mask(text) != text:
            with_secrets.append(masker.mask(path))
        if remove_local_paths(text) != text:
            with_local_paths.append(masker.mask(path))
    causes = []
    if with_secrets:
        causes.append(Message("suite.files-contain-secret", paths=format_list(with_secrets)))
    if with_local_paths:
        causes.append(Message("suite.files-contain-local-path", paths=format_list(with_local_paths)))
    if causes:
        raise InvalidInputError(join_messages(*causes), Message("suite.file-selection-hint"))
