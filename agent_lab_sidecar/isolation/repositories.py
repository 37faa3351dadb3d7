"""Finds the other directories on this machine that have a project's later commits. It runs no git command."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..common.filesystem import find_repository
from ..snapshots.git import read_if_file

_REMOTE_SECTION = re.compile(r'^\[remote "[^\n]*((?:\n(?!\[)[^\n]*)*)', re.MULTILINE)
_LOCAL_URL = re.compile(r'^\s*url\s*=\s*"?(?:file://)?([/.][^"\r\n]*)', re.MULTILINE)


def list_related_directories(directories: Iterable[str]) -> set[str]:
    """Return the git directories of `directories`, and their repositories' other work trees and local remotes."""
    related: set[str] = set()
    visited: set[Path] = set()
    stack = [Path(directory) for directory in directories]
    while stack:
        work_tree = find_repository(stack.pop())
        if work_tree and work_tree not in visited:
            visited.add(work_tree)
            git_directory = _find_common_directory(work_tree)
            clones = [path for path in _list_clones(work_tree, git_directory) if path != work_tree]
            related.update(map(str, (git_directory, *clones)))
            stack += (clone for clone in clones if os.path.lexists(clone / ".git"))
    return related


def _read_text(path: Path) -> str:
    return os.fsdecode(read_if_file(path)).strip()


def _resolve_path(base: Path, path: str) -> Path:
    return Path(os.path.realpath(base / path.replace("\0", "")))


def _find_common_directory(work_tree: Path) -> Path:
    git_directory = _resolve_path(work_tree, _read_text(work_tree / ".git").removeprefix("gitdir: ") or ".git")
    return _resolve_path(git_directory, _read_text(git_directory / "commondir"))


def _list_clones(work_tree: Path, git_directory: Path) -> Iterator[Path]:
    paths = [git_directory]
    with suppress(OSError):
        for linked in (git_directory / "worktrees").iterdir():
            paths.append(_resolve_path(linked, _read_text(linked / "gitdir")))
    for line in _read_text(git_directory / "objects/info/alternates").splitlines():
        paths.append(_resolve_path(git_directory / "objects", line).parent)
    for section in _REMOTE_SECTION.findall(_read_text(git_directory / "config")):
        paths += (_resolve_path(work_tree, url.strip()) for url in _LOCAL_URL.findall(section))
    return (path.parent if path.name == ".git" else path for path in paths)
