"""Repeats in a working copy what the user staged or unstaged between two turns."""

import os
import posixpath
import tempfile
from collections.abc import Collection
from pathlib import Path

from ..common.errors import ConflictError
from ..common.filesystem import read_regular_file, remove_tree
from ..common.messages import Message
from ..common.text import format_list
from ..records.files import UserEdit
from ..snapshots.database import SnapshotDatabase
from ..snapshots.git import NO_USER_CONFIG_ENV, REFRESH_INDEX_COMMAND, run_git
from ..snapshots.staged_changes import read_index_entries
from ..snapshots.tree import Repository, format_relative_path, load_snapshot
from .writer import make_directories, write_file


def stage_changes(database: SnapshotDatabase, edit: UserEdit, sources: Collection[str], copy_id: str) -> None:
    """Stage the changes of `edit` that have one of `sources`, in the copy whose latest snapshot is `copy_id`.

    Only the copy's own files and objects are staged. Raises ConflictError if the user staged anything else.
    """
    copy, after = load_snapshot(database, copy_id), load_snapshot(database, edit.after)
    pending = {
        posixpath.normpath(posixpath.join(copy.subdirectory, os.fsencode(change.path))): change.source
        for change in edit.staged_changes
        if change.source in sources
    }
    for repository in sorted(copy.repositories, key=lambda repository: repository.path, reverse=True):
        prefix = repository.path
        changes = {path.removeprefix(prefix): pending.pop(path) for path in list(pending) if path.startswith(prefix)}
        if not changes:
            continue
        original = next((other for other in after.repositories if other.path == prefix), None)
        entries = read_index_entries(database, original) if original else {}
        with tempfile.TemporaryDirectory(prefix="agent-lab-") as directory:
            editor = _IndexEditor(repository, Path(os.fsdecode(copy.origin), os.fsdecode(prefix)), Path(directory))
            editor.add_files([path for path, source in changes.items() if source != "index"])
            if rejected := editor.set_entries(
                {path: entries.get(path) for path in changes if changes[path] == "index"}
            ):
                paths = format_list([format_relative_path(prefix + path, copy.subdirectory) for path in rejected])
                raise ConflictError(Message("replay.cannot-stage", prompt_number=edit.prompt_index + 1, paths=paths))
            editor.save_index()


class _IndexEditor:
    """Edits the index of `repository` at `work_tree` in the empty `git_dir`.

    Git must not use the copy's own .git, in which the agent can write a configuration and symlinks.
    """

    def __init__(self, repository: Repository, work_tree: Path, git_dir: Path) -> None:
        self._work_tree, self._git_dir = work_tree, git_dir
        if (work_tree / ".git").resolve() != work_tree / ".git" or not (work_tree / ".git").is_dir():
            raise NotADirectoryError(work_tree / ".git")
        self._run_git("init", "-q", "--template=", f"--object-format={repository.object_format}")
        for key in repository.config.keys() & {b"core.autocrlf", b"core.eol", b"core.filemode"}:
            self._run_git("config", "--", key, repository.config[key])
        (git_dir / "objects/info/alternates").write_bytes(os.fsencode(work_tree / ".git/objects") + b"\n")
        if (index := work_tree / ".git/index").exists():
            (git_dir / "index").write_bytes(read_regular_file(index))
            os.utime(git_dir / "index", ns=(0, index.stat().st_mtime_ns))  # Git rereads the files that are not older.

    def add_files(self, paths: list[bytes]) -> None:
        """Stage the work tree's version of `paths`, or their absence."""
        stdin = b"".join(path + b"\0" for path in paths)
        self._run_git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=stdin)

    def set_entries(self, entries: dict[bytes, list[bytes] | None]) -> list[bytes]:
        """Set or remove `entries`, by path. Return the paths that are unmerged or whose object does not exist."""
        stdin = b"".join(fields[1] + b"\n" for fields in entries.values() if fields)
        object_ids = set(self._run_git("cat-file", "--batch-check=%(objectname)", stdin=stdin).splitlines())
        stdin = b"".join(path + b"\0" for path in entries)
        self._run_git("update-index", "--force-remove", "-z", "--stdin", stdin=stdin)
        stdin = b"".join(b"%s\t%s\0" % (b" ".join(fields), path) for path, fields in entries.items() if fields)
        self._run_git("update-index", "-z", "--index-info", stdin=stdin)
        return [
            path for path, fields in entries.items() if fields and (fields[1] not in object_ids or fields[2] != b"0")
        ]

    def save_index(self) -> None:
        """Write the new objects and the refreshed index to the copy's repository."""
        self._run_git(*REFRESH_INDEX_COMMAND, allow_no_match=True)
        root = os.fsencode(self._work_tree / ".git")
        for source in (
            *self._git_dir.glob("objects/??/*"),
            *self._git_dir.glob("objects/pack/*"),
            *self._git_dir.glob("index"),
        ):
            path = os.fsencode(source.relative_to(self._git_dir).as_posix())
            make_directories(root, path[: path.rfind(b"/") + 1])
            remove_tree(root + b"/" + path)
            write_file(root + b"/" + path, [source.read_bytes()], 0o644, source.stat().st_mtime_ns)

    def _run_git(self, *arguments: str | bytes, stdin: bytes = b"", allow_no_match: bool = False) -> bytes:
        env = NO_USER_CONFIG_ENV | {"GIT_DIR": str(self._git_dir), "GIT_WORK_TREE": str(self._work_tree)}
        return run_git(self._work_tree, *arguments, stdin=stdin, env=env, allow_no_match=allow_no_match)
