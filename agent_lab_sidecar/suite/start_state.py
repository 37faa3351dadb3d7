"""Builds the start directory of a suite task, identically on every machine."""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import field

from ..common.codec import StrictRecord, decode_json
from ..common.errors import InvalidInputError, LimitExceededError
from ..common.filesystem import find_repository, remove_tree
from ..common.globs import normalize_relative_path
from ..common.messages import Message
from ..snapshots.git import NO_USER_CONFIG_ENV, GitError, run_git
from ..snapshots.scanner import list_private_directories
from ..snapshots.symlinks import create_symlink, read_portable_target
from ..store.store import Store

MANIFEST_NAME = ".agent-lab.json"
IGNORED_NAMES = ("__pycache__", ".DS_Store")
_GIT_TIMEOUT_SECONDS = 1800
_REPRODUCIBLE_OPTIONS = ("-c", "core.eol=lf", "-c", f"core.attributesFile={os.devnull}")
_ISOLATED_ENV = NO_USER_CONFIG_ENV | {"GIT_ATTR_NOSYSTEM": "1"}
_FETCH_ENV = {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "GIT_TERMINAL_PROMPT": "0"}
_FIXED_AUTHOR_ENV = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Agent Lab"), ("EMAIL", "agent-lab@localhost"), ("DATE", "2000-01-01T00:00:00Z"))
}


class Manifest(StrictRecord, frozen=True, omit_defaults=True):
    """The parts of a start state that committed files cannot represent. Stored in a workspace's or overlay's root."""

    deleted: tuple[str, ...] = ()
    renamed: dict[str, str] = field(default_factory=dict)
    """Maps a stored path to the original one, for files such as .gitignore that git would interpret."""
    links: dict[str, str] = field(default_factory=dict)
    directories: tuple[str, ...] = field(default=(), name="folders")
    modes: dict[str, str] = field(default_factory=dict)
    """Maps a path to its permission bits in octal."""
    repositories: dict[str, str] = field(default_factory=dict)
    """Maps each directory that becomes a single-commit repository to the ignore rules that it inherited."""


def is_url(repository: str) -> bool:
    """Return whether `repository` is a URL or an scp-style address, as opposed to a local path."""
    return bool(re.match(r"\w[\w+.-]*://|(?:[\w.-]+@)?\w[\w.-]+:", repository))


def fetch_commit(url: str, commit: str, cache_directory: Path) -> str:
    """Fetch `commit` from `url` into the repository at `cache_directory`, and return its full id."""
    if not cache_directory.exists():
        _init_repository(cache_directory, commit)
    arguments = ("fetch", "-q", "--no-tags", "--update-shallow", "--", url, commit)
    run_git(cache_directory, *arguments, env=_FETCH_ENV, timeout_seconds=_GIT_TIMEOUT_SECONDS)
    commit_id = run_git(cache_directory, "rev-parse", "FETCH_HEAD^{commit}").decode().strip()
    run_git(cache_directory, "update-ref", f"refs/fetched/{commit_id}", commit_id)
    return commit_id


def check_out_commit(repository: Path, commit: str, destination: Path) -> str:
    """Make `destination` a repository with one branch at `commit`, and return the commit's full id.

    The objects stay in `repository`, which becomes an alternate.
    """
    common_directory = repository / os.fsdecode(run_git(repository, "rev-parse", "--git-common-dir").rstrip(b"\n"))
    output = run_git(repository, "rev-parse", "-q", "--verify", f"{commit}^{{commit}}", allow_no_match=True)
    if not (commit_id := output.decode().strip()):
        raise InvalidInputError(Message("suite.commit-not-found", repository=repository, commit=commit))
    _init_repository(destination, commit_id)
    objects_directory = (common_directory / "objects").resolve()
    (destination / ".git/objects/info/alternates").write_bytes(os.fsencode(objects_directory) + b"\n")
    if (common_directory / "shallow").exists():
        shutil.copyfile(common_directory / "shallow", destination / ".git/shallow")
    arguments = (*_REPRODUCIBLE_OPTIONS, "reset", "-q", "--hard", commit_id)
    run_git(destination, *arguments, env=_ISOLATED_ENV, timeout_seconds=_GIT_TIMEOUT_SECONDS)
    return commit_id


def apply_overlay(store: Store, source: Path, destination: Path, excluded_paths: Collection[Path]) -> list[str]:
    """Copy `source` into `destination`, without its git history and `excluded_paths`, and apply its manifest.

    Return the paths that were skipped because git ignores them, so that a clone would not contain them.
    """
    manifest, manifest_path = Manifest(), source / MANIFEST_NAME
    if manifest_path.is_file():
        manifest = decode_json(manifest_path.read_bytes(), Manifest, str(manifest_path))
    for path in manifest.deleted:
        remove_tree(os.fsencode(_resolve_entry(destination, path)))
    ignored_paths = _list_ignored_paths(source)
    skipped_paths = {
        *map(str, (*excluded_paths, manifest_path, *(source / path for path in ignored_paths))),
        *list_private_directories(store),
    }
    repositories = dict.fromkeys(_copy_tree(store, source, destination, skipped_paths), "") | manifest.repositories
    for stored_path, original_path in manifest.renamed.items():
        _resolve_entry(destination, stored_path).rename(_clear_entry(destination, original_path))
    for path, target in manifest.links.items():
        create_symlink(os.fsencode(_clear_entry(destination, path)), os.fsencode(target), os.fsencode(destination))
    for path in manifest.directories:
        _clear_entry(destination, path).mkdir()
    for path, mode in manifest.modes.items():
        if not re.fullmatch("[0-7]{3}", mode) or _resolve_entry(destination, path).is_symlink():
            raise InvalidInputError(
                Message("suite.manifest-invalid-mode", manifest=manifest_path, path=path, mode=mode)
            )
        _resolve_entry(destination, path).chmod(int(mode, 8))
    for path in sorted(repositories, key=len, reverse=True):
        # Resolving a child allows the root, and rejects a directory that is itself a symlink.
        directory = _resolve_entry(destination, f"{path}/any").parent
        if not os.path.lexists(directory / ".git"):
            _commit_directory(directory, repositories[path], include_ignored=path in manifest.repositories)
    return [
        path for path in ignored_paths if Path(path).name not in IGNORED_NAMES and source / path not in excluded_paths
    ]


def walk_files(directory: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield each entry under `directory` except .git, with its relative path. A parent precedes its children."""
    stack = [""]
    while stack:
        with os.scandir(directory / (prefix := stack.pop())) as listing:
            entries = sorted((entry for entry in listing if entry.name != ".git"), key=lambda entry: entry.name)
        for entry in entries:
            yield prefix + entry.name, entry
            if entry.is_dir(follow_symlinks=False):
                stack.append(f"{prefix}{entry.name}/")


def compute_content_digest(directory: Path) -> str:
    """Return a digest of the paths, contents, symlink targets and executable bits under `directory`."""
    hasher = hashlib.sha256()
    for path, entry in walk_files(directory):
        content = read_portable_target(entry.path, str(directory)) if entry.is_symlink() else b""
        if entry.is_file(follow_symlinks=False):
            with open(entry, "rb") as file:
                content = hashlib.file_digest(file, "sha256").digest() + bytes([entry.stat().st_mode & stat.S_IXUSR])
        hasher.update(b"%s\0%d\0%s" % (os.fsencode(path), len(content), content))
    return hasher.hexdigest()


def _init_repository(directory: Path, commit: str) -> None:
    """The length of `commit` selects the hash algorithm."""
    directory.mkdir(exist_ok=True)
    object_format = f"--object-format={'sha256' if len(commit) == 64 else 'sha1'}"
    run_git(directory, "init", "-q", "--template=", "--initial-branch=main", object_format, env=_ISOLATED_ENV)


def _commit_directory(directory: Path, ignore_rules: str, *, include_ignored: bool) -> None:
    """`include_ignored` is for a promoted directory, which contains an ignored file only if git tracked it."""
    _init_repository(directory, "")
    (directory / ".git/info").mkdir()
    (directory / ".git/info/exclude").write_bytes(ignore_rules.encode())
    add_options = ("--all", "--force") if include_ignored else ("--all",)
    for arguments in (
        (*_REPRODUCIBLE_OPTIONS, "-c", f"core.excludesFile={os.devnull}", "add", *add_options),
        ("commit", "-q", "--allow-empty", "-m", "Start state"),
    ):
        run_git(directory, *arguments, env=_ISOLATED_ENV | _FIXED_AUTHOR_ENV, timeout_seconds=_GIT_TIMEOUT_SECONDS)


def _list_ignored_paths(directory: Path) -> list[str]:
    """Return no paths if git ignores `directory` itself, because then it is not expected to come from a clone."""
    with suppress(GitError):
        if find_repository(directory) and not run_git(directory, "check-ignore", ".", allow_no_match=True):
            output = run_git(directory, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
            return [path.rstrip("/") for path in os.fsdecode(output).split("\0")[:-1] if path != "./"]
    return []


def _copy_tree(store: Store, source: Path, destination: Path, skipped_paths: set[str]) -> list[str]:
    """Return the relative paths of the directories that had a .git entry, which is not copied."""
    limits = store.read_settings().snapshots
    stack, repositories, file_count, total_bytes = [Path()], [], 0, 0
    while stack:
        with os.scandir(source / (prefix := stack.pop())) as listing:
            entries = [
                entry for entry in listing if entry.path not in skipped_paths and entry.name not in IGNORED_NAMES
            ]
        for entry in entries:
            target = destination / prefix / entry.name
            file_count += 1
            total_bytes += entry.stat(follow_symlinks=False).st_size
            if file_count > limits.max_files or total_bytes > limits.max_megabytes * 10**6:
                raise LimitExceededError(
                    Message(
                        "suite.workspace-too-large",
                        path=source,
                        max_files=limits.max_files,
                        max_megabytes=limits.max_megabytes,
                    )
                )
            if entry.name.lower() == ".git":
                repositories.append(prefix.as_posix())
            elif entry.is_dir(follow_symlinks=False):
                if target.is_symlink() or not target.is_dir():
                    target.unlink(missing_ok=True)
                    target.mkdir()
                stack.append(prefix / entry.name)
            else:
                remove_tree(os.fsencode(target))
                if entry.is_symlink():
                    link_target = read_portable_target(entry.path, str(source))
                    create_symlink(os.fsencode(target), link_target, os.fsencode(destination))
                elif entry.is_file():
                    shutil.copy2(entry.path, target)
    return repositories


def _resolve_entry(workspace: Path, path: str) -> Path:
    """Return the location of the manifest entry `path`, which must be inside `workspace` and outside .git."""
    normalized = normalize_relative_path(path)
    target = workspace / path
    if not normalized or normalized == "." or {".git", ".."} & set(path.lower().split("/")) or "\0" in path:
        raise InvalidInputError(Message("suite.manifest-invalid-path", manifest=MANIFEST_NAME, path=repr(path)))
    if target.parent.resolve() != target.parent:
        raise InvalidInputError(Message("suite.manifest-path-in-symlink", manifest=MANIFEST_NAME, path=repr(path)))
    return target


def _clear_entry(workspace: Path, path: str) -> Path:
    """Create the parents of the manifest entry `path`, remove whatever is there, and return its location."""
    target = _resolve_entry(workspace, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_tree(os.fsencode(target))
    return target
