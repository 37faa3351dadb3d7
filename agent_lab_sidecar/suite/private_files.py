"""Keeps a suite's own files from its trials when a task's commit contains them."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from ..common.codec import encode_json
from ..common.filesystem import remove_tree
from ..snapshots.git import run_git

_GIT_TIMEOUT_SECONDS = 1800


def list_repository_paths(paths: Iterable[Path], repositories: Collection[Path | None]) -> list[str]:
    """Return each of `paths` that is inside one of `repositories`, relative to that."""
    return sorted(
        {path.relative_to(root).as_posix() for path in paths for root in repositories if root and root in path.parents}
    )


def remove_tracked_paths(checkout: Path, paths: Collection[str]) -> None:
    """Remove the tracked files at or under `paths` from the work tree `checkout`, without changing `git status`."""
    if not (paths and (names := run_git(checkout, "ls-files", "-z", "--", *_make_pathspecs(paths)))):
        return
    run_git(checkout, "update-index", "-z", "--skip-worktree", "--stdin", stdin=names)
    for path in (Path(os.fsdecode(name)) for name in names.split(b"\0")[:-1]):
        if (checkout / path).parent.resolve() == (checkout / path).parent:
            remove_tree(os.fsencode(checkout / path))
            with suppress(OSError):
                for parent in path.parents[:-1]:
                    (checkout / parent).rmdir()


def has_recording(checkout: Path, path: str, run_id: str) -> bool:
    """Return whether the commit of `checkout` has a file at `path`, or an ancestor has the run `run_id` there."""
    pathspecs = _make_pathspecs([path])
    if run_git(checkout, "ls-files", "--", *pathspecs):
        return True
    # An ancestor may have the recording of a removed task with the same name.
    options = ("--max-count=1", "--format=%H", "--full-history", b"-S" + encode_json(run_id))
    return bool(run_git(checkout, "log", *options, "--", *pathspecs, timeout_seconds=_GIT_TIMEOUT_SECONDS))


def _make_pathspecs(paths: Iterable[str]) -> list[str]:
    return [f":(literal){path}" for path in paths]
