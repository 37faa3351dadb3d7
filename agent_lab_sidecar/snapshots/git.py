"""Reads a repository's state without writing to it or running any program that its configuration names."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import msgspec

from ..common.errors import UnavailableError
from ..common.globs import GlobSet
from ..common.messages import Message
from ..common.text import format_path
from .database import SnapshotDatabase
from .timestamps import read_stable_signature
from .tree import Repository

NO_USER_CONFIG_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
REFRESH_INDEX_COMMAND = ("update-index", "-q", "--unmerged", "--ignore-missing", "--ignore-submodules", "--refresh")

_SAFE_OPTIONS = ("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}", "-c", "gc.auto=0")
# A partial clone fetches missing objects with a command from its configuration, unless no protocol is allowed.
_OFFLINE_ENV = {"GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
_INHERITED_GIT_VARIABLES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
_RECORDED_CONFIG_KEY = re.compile(rb"user\.(name|email)|core\.(autocrlf|eol|filemode|quotepath)|submodule\..*\.active")
_RECORDED_REF_PREFIXES = (b"refs/heads/", b"refs/tags/", b"refs/remotes/")
_STATE_FILES = ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD")
_STATE_DIRECTORIES = ("rebase-merge", "rebase-apply", "sequencer")
_READ_TIMEOUT_SECONDS = 20
_MAX_STDERR_CHARS = 300


class GitError(UnavailableError):
    """Git could not be started, timed out or failed."""


def run_git(
    directory: Path,
    *arguments: str | bytes,
    stdin: bytes = b"",
    env: dict[str, str] | None = None,
    timeout_seconds: int = _READ_TIMEOUT_SECONDS,
    allow_no_match: bool = False,
) -> bytes:
    """Run git with `arguments` in `directory`, without hooks or network access, and return its stdout.

    `env` is added to the environment. With `allow_no_match`, exit code 1 does not raise GitError.
    """
    inherited_env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name in _INHERITED_GIT_VARIABLES
    }
    try:
        result = subprocess.run(
            ["git", "-C", directory, *_SAFE_OPTIONS, *arguments],
            input=stdin,
            env=inherited_env | _OFFLINE_ENV | (env or {}),
            capture_output=True,
            timeout=timeout_seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitError(Message("snapshots.git-unavailable", reason=format_path(str(error)))) from None
    if result.returncode and not (allow_no_match and result.returncode == 1):
        stderr = format_path(result.stderr).strip()[:_MAX_STDERR_CHARS]
        raise GitError(Message("snapshots.git-failed", command=format_path(arguments[0]), stderr=stderr))
    return result.stdout


def read_if_file(path: Path) -> bytes:
    """Return the contents of `path`, or empty bytes unless it is a readable regular file."""
    with suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return b""


class RepositoryState(msgspec.Struct, frozen=True):
    """A repository's state, with the signatures of the paths that change whenever it does."""

    repository: Repository
    signatures: dict[bytes, int] = msgspec.field(name="marks")


def read_repository(
    database: SnapshotDatabase, work_tree: Path, directory: Path, path: bytes, now_ns: int
) -> RepositoryState | None:
    """Return the state of the repository at `work_tree` as seen from `directory`, or None if it ignores `directory`.

    `path` is the path of `directory` in the snapshot.
    """

    def query_git(*arguments: str, allow_no_match: bool = False) -> bytes:
        env = {"GIT_DIR": str(work_tree / ".git"), "GIT_WORK_TREE": str(work_tree)}
        return run_git(directory, *arguments, env=env, allow_no_match=allow_no_match)

    git_path, common_path, object_format = (
        os.fsdecode(query_git("rev-parse", "--absolute-git-dir", "--git-common-dir", "--show-object-format"))
        .removesuffix("\n")
        .rsplit("\n", 2)
    )
    git_dir, common_dir = Path(git_path), (directory / common_path).resolve()
    config = dict(item.partition(b"\n")[::2] for item in query_git("config", "--list", "-z").split(b"\0"))
    user_dir = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git").expanduser()
    user_rule_file = os.path.expanduser(os.fsdecode(config.get(b"core.excludesfile", b""))) or user_dir / "ignore"
    rule_files = [work_tree / user_rule_file, common_dir / "info" / "exclude"]
    rules = GlobSet().extend(b"\n".join(map(read_if_file, rule_files)))
    index = query_git("ls-files", "--stage", "-t", "-z")

    prefix_parts, parent = directory.relative_to(work_tree).parts, work_tree
    for name in prefix_parts:
        rule_files.append(parent / ".gitignore")
        rules = rules.extend(read_if_file(rule_files[-1]))
        if rules.matches(name, True) and not index:
            return None
        rules, parent = rules.descend(name), parent / name

    ref_lines = query_git("show-ref", "--head", allow_no_match=True).splitlines()
    refs = {name: object_id for object_id, name in (line.split(b" ", 1) for line in ref_lines)}
    state_files = [git_dir / name for name in _STATE_FILES]
    state_files += [file for name in _STATE_DIRECTORIES for file in (git_dir / name).glob("*")]
    state = {file.relative_to(git_dir).as_posix(): read_if_file(file) for file in state_files if file.is_file()}
    if shallow := read_if_file(common_dir / "shallow"):
        state["shallow"] = shallow
    repository = Repository(
        path=path,
        objects=os.fsencode(common_dir / "objects"),
        prefix=os.fsencode("/".join(prefix_parts)),
        object_format=object_format,
        branch=query_git("symbolic-ref", "-q", "HEAD", allow_no_match=True).strip(),
        commit=refs.get(b"HEAD", b""),
        refs={name: object_id for name, object_id in refs.items() if name.startswith(_RECORDED_REF_PREFIXES)},
        index=database.add_content(index),
        config={key: value or b"true" for key, value in config.items() if _RECORDED_CONFIG_KEY.fullmatch(key)},
        excludes=rules.to_bytes(),
        state={os.fsencode(name): database.add_content(data) for name, data in state.items()},
    )
    watched_paths = [work_tree / ".git", git_dir, common_dir, *rule_files, *state_files, Path.home() / ".gitconfig"]
    watched_paths += [git_dir / "HEAD", git_dir / "index", git_dir / "reftable", user_dir / "config"]
    watched_paths += [common_dir / "config", common_dir / "reftable"]
    # Git replaces a ref by renaming a file, which changes the timestamp of the ref's directory.
    watched_paths += [Path(ref_directory) for ref_directory, _, _ in os.walk(common_dir / "refs")]
    return RepositoryState(
        repository, {watched: read_stable_signature(watched, now_ns) for watched in map(os.fsencode, watched_paths)}
    )
