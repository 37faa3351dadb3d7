"""Builds a working copy's git repository, with only the objects that the recorded refs and index reach."""

import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..common.filesystem import remove_tree
from ..common.messages import Message
from ..common.text import format_path
from .database import SnapshotDatabase
from .git import NO_USER_CONFIG_ENV, REFRESH_INDEX_COMMAND, GitError, run_git
from .tree import Repository, read_staged_lines

_BUILD_TIMEOUT_SECONDS = 1800
_MAX_REWRITTEN_COMMITS = 2_000
_ISOLATED_ENV = NO_USER_CONFIG_ENV | {"GIT_DEFAULT_REF_FORMAT": "files"}
_PACK_COMMAND = ("pack-objects", "-q", "--revs", "--all", "--indexed-objects", "--delta-base-offset", "--window=0")


class RepositoryBuilder:
    """Recreates `repository` in `directory`.

    Git runs only in the new repository, which uses the original's objects as an alternate until they are packed.
    """

    def __init__(self, database: SnapshotDatabase, repository: Repository, directory: Path) -> None:
        self._database, self.repository, self._directory = database, repository, directory
        self._git_dir = directory / ".git"
        self._display_path = format_path(repository.path).rstrip("/")
        self._env = _ISOLATED_ENV | {"GIT_DIR": str(self._git_dir), "GIT_WORK_TREE": str(directory)}
        self.notes: list[Message] = []

    def build_with_history(self, *, is_remote: bool) -> bool:
        """Build the repository with its history, or return False if its commit no longer exists.

        Reads no file of the work tree. With `is_remote`, the original's objects are not on this machine.
        """
        repository = self.repository
        self._init_repository()
        for name, content_id in repository.state.items():
            self._write_git_file(os.fsdecode(name), self._database.read_content(content_id))
        if repository.pack:
            self._run_git("index-pack", "--stdin", stdin=self._database.read_content(repository.pack))
        elif not is_remote and os.path.isdir(repository.objects):
            self._write_git_file("objects/info/alternates", repository.objects + b"\n")
        existing_ids = self._find_existing_objects([repository.commit, *repository.refs.values()])
        if repository.commit and repository.commit not in existing_ids:
            return False
        refs = {name: object_id for name, object_id in repository.refs.items() if object_id in existing_ids}
        repository = replace(repository, refs=refs)
        if repository.prefix:
            commit = self._rewrite_subdirectory_history() if repository.commit else b""
            refs = {repository.branch: commit} if commit and repository.branch else {}
            for name in repository.state:
                remove_tree(os.fsencode(self._git_dir) + b"/" + name.partition(b"/")[0])
            repository = replace(repository, prefix=b"", commit=commit, refs=refs, state={})
        self.repository = repository
        self._write_git_file("packed-refs", b"".join(b"%s %s\n" % (refs[name], name) for name in sorted(refs)))
        if repository.commit and not repository.branch:
            self._write_git_file("HEAD", repository.commit + b"\n")
        self._stage_lines(read_staged_lines(self._database, repository.index))
        if not repository.pack:
            self._pack_objects()
        (self._git_dir / "objects/info/alternates").unlink(missing_ok=True)
        return True

    def build_without_history(self) -> None:
        """Build a repository with a single commit of the files that are in the directory now."""
        remove_tree(os.fsencode(self._git_dir))
        self._init_repository()
        self._run_git("add", "--all", "--ignore-errors", allow_no_match=True)
        author_options = ("-c", "user.name=Agent Lab", "-c", "user.email=agent-lab@localhost")
        self._run_git(*author_options, "commit", "-q", "--allow-empty", "-m", "Start state")
        self.notes = [
            Message("snapshots.nested-history-missing", path=self._display_path)
            if self._display_path
            else Message("snapshots.history-missing")
        ]

    def check_out_paths(self, paths: set[str]) -> set[str]:
        """Write and return those of `paths` that git tracks. Snapshots omit a key file even if it is tracked."""
        prefix = os.fsdecode(self.repository.path)
        names = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        if names:
            stdin = b"".join(os.fsencode(name) + b"\0" for name in names)
            with suppress(GitError):  # Git fails on the untracked paths, after it has written the others.
                self._run_git("checkout-index", "-q", "-z", "--stdin", stdin=stdin)
        return {prefix + name for name in names if os.path.lexists(self._directory / name)}

    def refresh_index(self) -> None:
        """Record the status of the work tree's files in the index. Plumbing commands do not refresh it themselves."""
        self._run_git(*REFRESH_INDEX_COMMAND, allow_no_match=True)

    def export_pack(self) -> bytes:
        """Return all objects of the built repository as one pack."""
        return self._run_git(*_PACK_COMMAND, "--stdout", "--missing=allow-any", stdin=self._read_operation_heads())

    def _read_operation_heads(self) -> bytes:
        """Return the commits of a merge or rebase in progress, one per line. No ref may reach them."""
        commits = [commit for path in self._git_dir.glob("*_HEAD") for commit in path.read_bytes().split()]
        return b"".join(commit + b"\n" for commit in self._find_existing_objects(commits))

    def _init_repository(self) -> None:
        repository = self.repository
        self._run_git("init", "-q", "--template=", f"--object-format={repository.object_format}")
        self._write_git_file("HEAD", b"ref: %s\n" % (repository.branch or b"refs/heads/main"))
        self._write_git_file("info/exclude", repository.excludes)
        (self._git_dir / "hooks").mkdir()
        for key, value in repository.config.items():
            if (key, value) != (b"core.filemode", b"true"):
                self._run_git("config", "--", key, value)

    def _stage_lines(self, lines: list[bytes]) -> None:
        self._run_git("update-index", "-z", "--index-info", stdin=b"".join(line[2:] + b"\0" for line in lines))
        if sparse_paths := [line.partition(b"\t")[2] + b"\0" for line in lines if line.startswith(b"S")]:
            self._run_git("update-index", "-z", "--skip-worktree", "--stdin", stdin=b"".join(sparse_paths))

    def _pack_objects(self) -> None:
        heads, base_name = self._read_operation_heads(), str(self._git_dir / "objects/pack/pack")
        try:
            self._run_git(*_PACK_COMMAND, "--compression=0", base_name, stdin=heads)
        except GitError:
            # A partial clone never had every object, and git prunes objects that were staged but not committed.
            lines = read_staged_lines(self._database, self.repository.index)
            existing_ids = self._find_existing_objects([line.split()[2] for line in lines])
            (self._git_dir / "index").unlink(missing_ok=True)
            self._stage_lines(
                [line for line in lines if line.split()[2] in existing_ids or line.startswith((b"S", b"H 160000"))]
            )
            self._run_git(*_PACK_COMMAND, "--missing=allow-any", base_name, stdin=heads)
            self.notes.append(
                Message("snapshots.nested-objects-missing", path=self._display_path)
                if self._display_path
                else Message("snapshots.objects-missing")
            )

    def _rewrite_subdirectory_history(self) -> bytes:
        """Rewrite the commits that changed the workspace's subdirectory so that it is their root. Return the last."""
        prefix = self.repository.prefix
        output = self._run_git(
            *("rev-list", "--parents", "--topo-order", "--reverse", f"--max-count={_MAX_REWRITTEN_COMMITS}"),
            *("--header", self.repository.commit, "--", b":(literal)" + prefix),
        )
        commits = [record.partition(b"\n\n") for record in output.split(b"\0") if record]
        id_lists = [header.partition(b"\n")[0].split() for header, _, _ in commits]
        tree_names = b"".join(b"%s:%s\n" % (commit_id, prefix) for commit_id, *_ in id_lists)
        trees = self._run_git("cat-file", "--batch-check=%(objecttype) %(objectname)", stdin=tree_names).splitlines()
        marks: dict[bytes, int] = {}
        script = []
        for (header, _, body), (commit_id, *parent_ids), tree in zip(commits, id_lists, trees, strict=True):
            marks[commit_id] = len(marks) + 1
            message = re.sub(rb"(?m)^    ", b"", body)
            script += [b"reset refs/rewritten", b"commit refs/rewritten", b"mark :%d" % marks[commit_id]]
            script += [*re.findall(rb"(?m)^(?:author|committer) .*", header), b"data %d\n%s" % (len(message), message)]
            parent_marks = [marks[parent_id] for parent_id in parent_ids if parent_id in marks]
            script += [b"%s :%d" % (b"merge" if index else b"from", mark) for index, mark in enumerate(parent_marks)]
            script += [b'M 040000 %s ""' % tree[5:] if tree.startswith(b"tree ") else b"deleteall", b""]
        self.notes.append(Message("snapshots.history-rewritten", path=format_path(prefix)))
        if not marks:
            return b""
        stdin = b"\n".join(script) + b"\n"
        self._run_git("fast-import", "--quiet", "--force", "--date-format=raw-permissive", stdin=stdin)
        last_commit = (self._git_dir / "refs/rewritten").read_bytes().strip()
        (self._git_dir / "refs/rewritten").unlink()
        return last_commit

    def _find_existing_objects(self, object_ids: list[bytes]) -> set[bytes]:
        if not (stdin := b"".join(object_id + b"\n" for object_id in set(object_ids) if object_id)):
            return set()
        return set(self._run_git("cat-file", "--batch-check=%(objectname)", stdin=stdin).splitlines()) & set(object_ids)

    def _write_git_file(self, name: str, data: bytes) -> None:
        (self._git_dir / name).parent.mkdir(exist_ok=True)
        (self._git_dir / name).write_bytes(data)

    def _run_git(self, *arguments: str | bytes, stdin: bytes = b"", allow_no_match: bool = False) -> bytes:
        return run_git(
            self._directory,
            *arguments,
            stdin=stdin,
            env=self._env,
            timeout_seconds=_BUILD_TIMEOUT_SECONDS,
            allow_no_match=allow_no_match,
        )
